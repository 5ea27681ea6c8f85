"""An all-reduce on 10,240 simulated GPUs, with ECMP and one slow link, against one on 1,024.

Targets: at most 2 GiB of memory and 15 times the time; the aim is 10 s. Whole processes.
"""

import json
import os
import subprocess
import sys
import time

COMMAND = (
    "-m musasim collective all_reduce --sim s5000 -b 1G --json "
    "--set fabric.routing=ecmp --set fabric.slow_links=1"
)


def measure(nodes, implementation):
    start = time.perf_counter()
    options = ["--nodes", str(nodes), "--implementation", implementation]
    command = [sys.executable, *COMMAND.split(), *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        (row,) = json.load(process.stdout)["rows"]
        usage = os.wait4(process.pid, 0)[2]
    cpu, mebibytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
    print(
        f"{implementation}, {row['ranks']} GPUs: {row['time_us']:.0f} us simulated; "
        f"{time.perf_counter() - start:.1f} s, {cpu:.2f} s of CPU, {mebibytes:.0f} MiB"
    )
    return cpu, mebibytes


def main():
    met = True
    for implementation in ("vendor", "musasim"):
        (small, _), (large, mebibytes) = (measure(n, implementation) for n in (128, 1280))
        print(f"{implementation}: {large / small:.1f} times the CPU time")
        met &= large <= 15 * small and mebibytes <= 2048
    print("All targets met." if met else "A target was missed.")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
