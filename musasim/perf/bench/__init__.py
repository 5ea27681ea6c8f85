"""GPU benchmarks: launches, copies and operators, as measurement rows."""

from __future__ import annotations

from musasim.interface.device import DeviceProperties
from musasim.interface.rank import Rank
from musasim.perf.bench.cases import Case
from musasim.perf.measurements.rows import GpuRow

OURS = "musasim"
REPEATS = 20


def measure(rank: Rank, case: Case) -> tuple[GpuRow, str | None] | None:
    """The row, and what bounds it where a model can tell. None if this host cannot do it."""
    from musasim.perf.bench.transfers import time_copy, time_launch
    from musasim.perf.bench.workloads import time_operator

    shape, nbytes, bound = None, None, None
    if case.kind == "launch":
        seconds, method = time_launch(rank, case), "the host's time to queue it"
    elif case.kind in ("copy", "p2p"):
        seconds, method = time_copy(rank, case), "from the call to the end of the wait"
        (nbytes,) = case.shape
    else:
        steps = time_operator(rank, case, REPEATS)
        seconds, method = sum(step.seconds for step in steps), "warm cache; graph replay"
        shape, nbytes = "x".join(map(str, case.shape)), round(sum(step.bytes for step in steps))
        bound = max(steps, key=lambda step: step.seconds).bound
    if seconds is None:
        return None
    properties = rank.device().properties
    row = GpuRow(
        dataset="bench",
        gpu=properties.name,
        kind=case.kind,
        implementation=OURS,
        op=case.op,
        shape=shape,
        dtype=case.dtype,
        bytes=nbytes,
        metric="time",
        value=float(f"{seconds * 1e6:.6g}"),
        unit="us",
        notes=f"{method}; {describe(properties)}",
        simulated=rank.backend != "hardware",
    )
    return row, bound


def describe(properties: DeviceProperties) -> str:
    """What the driver tells, as the profile keys that calibration sets from it."""
    keys = "dialect", "arch", "memory", "cache", "processors", "warp_size", "shared_memory"
    keys += ("threads_per_processor",)
    return " ".join(f"gpu.{key}={getattr(properties, key)}" for key in keys)
