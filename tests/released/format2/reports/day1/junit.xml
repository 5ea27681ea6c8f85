<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="musasim accept">
  <testsuite name="hosts" time="0.000" tests="3" failures="0" errors="0">
    <testcase classname="accept.hosts" name="cluster" />
    <testcase classname="accept.hosts" name="node0" />
    <testcase classname="accept.hosts" name="node1" />
  </testsuite>
  <testsuite name="doctor" time="0.001" tests="3" failures="0" errors="0">
    <testcase classname="accept.doctor" name="cluster" />
    <testcase classname="accept.doctor" name="node0" />
    <testcase classname="accept.doctor" name="node1" />
  </testsuite>
  <testsuite name="gpu" time="0.062" tests="3" failures="1" errors="0">
    <testcase classname="accept.gpu" name="cluster" />
    <testcase classname="accept.gpu" name="node0">
      <failure message="GPU 7 of node0: arithmetic at 8.78 of 17.54 Top/s; memory at 663.9 of 1328 GB/s; GEMM at 219.1 of 437 TFLOP/s. Check its cooling, its power supply, and its clock and power limits.">GPU 7 of node0: arithmetic at 8.78 of 17.54 Top/s; memory at 663.9 of 1328 GB/s; GEMM at 219.1 of 437 TFLOP/s. Check its cooling, its power supply, and its clock and power limits.</failure>
    </testcase>
    <testcase classname="accept.gpu" name="node1" />
  </testsuite>
  <testsuite name="matrix" time="11.003" tests="3" failures="2" errors="0">
    <testcase classname="accept.matrix" name="cluster" />
    <testcase classname="accept.matrix" name="node0">
      <failure message="NIC mlx5_2 of node0 or NIC mlx5_2 of node1: 4 slow or failed cells; node0 mlx5_2 GPU 2 to node1 mlx5_2 GPU 2: 185 of 370 Gb/s. Run `musasim doctor` there; check its cable, its switch port and its error counters.">NIC mlx5_2 of node0 or NIC mlx5_2 of node1: 4 slow or failed cells; node0 mlx5_2 GPU 2 to node1 mlx5_2 GPU 2: 185 of 370 Gb/s. Run `musasim doctor` there; check its cable, its switch port and its error counters.</failure>
    </testcase>
    <testcase classname="accept.matrix" name="node1">
      <failure message="NIC mlx5_2 of node0 or NIC mlx5_2 of node1: 4 slow or failed cells; node0 mlx5_2 GPU 2 to node1 mlx5_2 GPU 2: 185 of 370 Gb/s. Run `musasim doctor` there; check its cable, its switch port and its error counters.">NIC mlx5_2 of node0 or NIC mlx5_2 of node1: 4 slow or failed cells; node0 mlx5_2 GPU 2 to node1 mlx5_2 GPU 2: 185 of 370 Gb/s. Run `musasim doctor` there; check its cable, its switch port and its error counters.</failure>
    </testcase>
  </testsuite>
  <testsuite name="collectives" time="0.000" tests="3" failures="0" errors="0">
    <testcase classname="accept.collectives" name="cluster">
      <system-out>the cluster: there are not two sound hosts for a collective.</system-out>
    </testcase>
    <testcase classname="accept.collectives" name="node0" />
    <testcase classname="accept.collectives" name="node1" />
  </testsuite>
</testsuites>
