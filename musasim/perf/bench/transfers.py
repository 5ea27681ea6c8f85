"""Times launches and copies through the interface."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np

from musasim.interface.errors import UnsupportedError
from musasim.interface.kernel import Kernel
from musasim.interface.memory import DeviceBuffer
from musasim.interface.rank import Rank
from musasim.interface.stream import Memory
from musasim.perf.bench.cases import Case

NOTHING = Kernel("nothing", [], 'extern "C" __global__ void nothing() {}', lambda: None)
_LAUNCHES = 100
_ROUNDS = 5


def time_launch(rank: Rank, case: Case) -> float | None:
    """The host's seconds to queue an empty kernel, or a graph of one. None if it cannot."""
    device = rank.device()
    stream = device.stream
    device.load(NOTHING)
    with ExitStack() as stack:

        def queue() -> None:
            stream.launch(NOTHING, grid=1, block=1)

        work = queue
        if case.op == "graph_launch":
            try:
                work = stack.enter_context(stream.capture(queue)).launch
            except UnsupportedError:
                return None

        def burst() -> None:
            for _ in range(_LAUNCHES):
                work()

        return _median_seconds(rank, burst, before=stream.synchronize) / _LAUNCHES


def time_copy(rank: Rank, case: Case) -> float | None:
    """From the call until the host knows that it is done. None without a second GPU for it."""
    device, (nbytes,) = rank.device(), case.shape
    others = [other for other in rank.devices if other is not device]
    if case.kind == "p2p" and not others:
        return None
    with ExitStack() as stack:

        def on(gpu: int) -> DeviceBuffer:
            buffer = stack.enter_context([device, *others][gpu].alloc(nbytes))
            buffer.device.stream.fill(buffer, 1)
            buffer.device.synchronize()
            return buffer

        def host() -> Memory:
            if case.op.endswith("pageable"):
                return np.ones(nbytes, np.uint8)
            return stack.enter_context(device.alloc_pinned(nbytes))

        pairs: list[tuple[Memory, Memory]] = []
        if "h2d" in case.op:
            pairs.append((on(0), host()))
        if "d2h" in case.op:
            pairs.append((host(), on(0)))
        pairs = pairs or [(on(case.kind == "p2p"), on(0))]
        streams = [stack.enter_context(device.create_stream()) for _ in pairs]

        def copy() -> None:
            for stream, pair in zip(streams, pairs, strict=True):
                stream.copy(*pair)
            for stream in streams:
                stream.synchronize()

        return _median_seconds(rank, copy, before=device.synchronize)


def _median_seconds(rank: Rank, work: Callable[[], None], before: Callable[[], None]) -> float:
    times = []
    for _ in range(1 + _ROUNDS):
        before()
        start = rank.now()
        work()
        times.append(rank.now() - start)
    return statistics.median(times[1:])
