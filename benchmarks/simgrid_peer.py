"""Time one traffic pattern in SimGrid, as a peer for benchmarks/versus_simgrid.py.

It runs under Debian's Python with python3-simgrid 3.32, and prints one JSON object. BYTES is the
whole buffer for `ring`, and one pair's message for `alltoall`.
"""

import argparse
import json
import random

LINK_BYTES_PER_S = 400e9 / 8
LINK_LATENCY_S = 1e-6
# Plain max-min sharing. The defaults model TCP: correction factors, a window, and ack traffic.
ENGINE_OPTIONS = (
    "--log=root.thresh:warning",
    "--cfg=network/model:CM02",
    "--cfg=network/TCP-gamma:0",
    "--cfg=network/crosstraffic:0",
)


def parser():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", choices=("ring", "alltoall"))
    parser.add_argument("hosts", type=int)
    parser.add_argument("bytes", type=int)
    parser.add_argument("--random", action="store_true", help="sizes of 0.25 to 1.75 times that")
    parser.add_argument("--slow", type=int, metavar="HOST", help="its link runs at half rate")
    parser.add_argument("--eager", action="store_true", help="update every flow at every event")
    return parser


def pairs(arguments):
    hosts = range(arguments.hosts)
    if arguments.pattern == "ring":
        return [(host, (host + 1) % len(hosts)) for host in hosts]
    return [(source, target) for source in hosts for target in hosts if source != target]


def rounds(arguments):
    """For each lock-step round, the size of each pair's message."""
    hosts, is_ring = arguments.hosts, arguments.pattern == "ring"
    size = arguments.bytes // hosts if is_ring else arguments.bytes
    count = hosts if is_ring else hosts * (hosts - 1)
    draw = random.Random(0).random
    for _ in range(2 * (hosts - 1) if is_ring else 1):
        if arguments.random:
            yield [int(size * (0.25 + 1.5 * draw())) + 1 for _ in range(count)]
        else:
            yield [size] * count


def build_star(simgrid, count, slow):
    """Join `count` hosts to a non-blocking switch, each by one full-duplex link."""
    zone = simgrid.NetZone.create_star_zone("star")
    hosts = []
    for index in range(count):
        host = zone.create_host(f"host{index}", 1e9).seal()
        rate = LINK_BYTES_PER_S / (2 if index == slow else 1)
        link = zone.create_split_duplex_link(f"link{index}", rate)
        link.set_latency(LINK_LATENCY_S).seal()
        uplink = simgrid.LinkInRoute(link, simgrid.LinkInRoute.Direction.UP)
        zone.add_route(host.netpoint, None, None, None, [uplink], True)
        hosts.append(host)
    zone.seal()
    return hosts


def main():
    import simgrid

    arguments = parser().parse_args()
    updates = "Full" if arguments.eager else "Lazy"
    engine = simgrid.Engine(["simgrid_peer", *ENGINE_OPTIONS, f"--cfg=network/optim:{updates}"])
    hosts = build_star(simgrid, arguments.hosts, arguments.slow)
    flows = [(hosts[source], hosts[target]) for source, target in pairs(arguments)]
    # No actors: in Python they are threads, and switching them would dominate the time.
    for sizes in rounds(arguments):
        send = simgrid.Comm.sendto_async
        comms = [send(*flow, size) for flow, size in zip(flows, sizes, strict=True)]
        engine.run()
        comms.clear()  # Held until here, so that none is released while it is under way.
    print(json.dumps({"seconds": engine.clock}))


if __name__ == "__main__":
    main()
