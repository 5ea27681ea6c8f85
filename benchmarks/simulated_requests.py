"""What single requests and the checks cost on the simulator, as ratios to a peer in the same run.

A ratio is the median over many short pairs of CPU times, since a shared machine changes speed from
second to second. The exit status is 1 on a miss.
"""

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial

import numpy as np
import simpy

import musasim
from musasim import InOut, Kernel, Op

ROUNDS = 61
REQUESTS = 2000
Measure = Callable[[], float]


def bare_timeout() -> float:
    def process(env: simpy.Environment) -> Iterator[simpy.Event]:
        for _ in range(10 * REQUESTS):
            yield env.timeout(1)

    env = simpy.Environment()
    env.process(process(env))
    start = time.process_time()
    env.run()
    return (time.process_time() - start) / (10 * REQUESTS)


def single_request(depth: int, *, gpu: bool = False, checks: bool = True) -> float:
    """A signalled 4 KiB write, with its bytes moved and its completion polled."""

    def program(rank: musasim.Rank) -> float:
        nic, peer = rank.nic(), 1 - rank.index
        with rank.device().alloc(4096) if gpu else rank.alloc_host(4096) as buffer:
            region, cq = nic.register(buffer), nic.completion_queue()
            qp = nic.queue_pair(cq)
            rank.connect(qp, peer)
            remote = rank.exchange(peer, region.remote)
            start = time.process_time()
            for _ in range(REQUESTS // depth if rank.index == 0 else 0):
                for _ in range(depth):
                    qp.post_send(Op.WRITE, region, remote)
                cq.wait(depth)
            seconds = time.process_time() - start
            rank.barrier()
        return seconds / REQUESTS

    return musasim.run(program, ranks=2, sim="s5000", checks=checks)[0]


def launches(*, checks: bool) -> float:
    """Small kernels that pass a buffer between two streams, so that checking is all the work."""
    kernel = Kernel("negate", [InOut(np.float32)], "", lambda x: np.negative(x, out=x))
    with musasim.open(sim="s5000", checks=checks) as rank, ExitStack() as stack:
        device = rank.device()
        buffer = stack.enter_context(device.upload(np.ones(256, np.float32)))
        streams = device.create_stream(), device.create_stream()
        start = time.process_time()
        for index in range(REQUESTS // 5):
            streams[index % 2].launch(kernel, buffer, grid=1, block=256)
            streams[1 - index % 2].wait(streams[index % 2].record())
        device.synchronize()
        return time.process_time() - start


def comparisons() -> Iterator[tuple[str, float, Measure, Measure]]:
    for depth in (1, 100):
        for memory, gpu in (("host", False), ("GPU", True)):
            what = f"a request, {memory} memory, {depth} at a time"
            checked = partial(single_request, depth, gpu=gpu)
            yield f"{what} / a simpy timeout", 25, checked, bare_timeout
            yield f"{what}, checked / unchecked", 2, checked, partial(checked, checks=False)
    unchecked = partial(launches, checks=False)
    yield (
        "launches on two streams, checked / unchecked",
        2,
        partial(launches, checks=True),
        unchecked,
    )


def main() -> int:
    missed = False
    for name, target, ours, peer in comparisons():
        ratio = statistics.median(ours() / peer() for _ in range(ROUNDS))
        missed |= ratio > target
        verdict = "MISSED" if ratio > target else "met"
        print(f"{name:<64}{ratio:6.2f}   at most {target:<4} {verdict}", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
