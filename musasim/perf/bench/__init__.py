"""GPU benchmarks: launches, copies and operators, as measurement rows."""

from __future__ import annotations

from dataclasses import replace

from musasim.interface.rank import Rank
from musasim.measurements.rows import GpuRow
from musasim.perf.bench.cases import COPIES, LIBRARY, Case

REPEATS = 20
DRIVER_FACTS = (
    *("dialect", "arch", "memory", "cache", "processors", "warp_size", "shared_memory"),
    "threads_per_processor",
)
"""What each row records of the chip. Calibration sets the profile's keys of these names."""


def measure(rank: Rank, case: Case) -> tuple[GpuRow, str | None] | None:
    """The row, and what bounds it where a model can tell. None if this host cannot do it."""
    from musasim.perf.bench.library import time_library
    from musasim.perf.bench.transfers import time_copy, time_launch
    from musasim.perf.bench.workloads import time_operator

    nbytes, bound = None, None
    if case.kind == "launch":
        seconds, method = time_launch(rank, case), "the host's time to queue it"
    elif case.kind in COPIES:
        seconds, method = time_copy(rank, case), "from the call to the end of the wait"
    elif case.implementation == LIBRARY:
        seconds, method = time_library(rank.device(), case), "through PyTorch, call after call"
    else:
        steps = time_operator(rank, case, REPEATS)
        seconds = sum(step.seconds for step in steps)
        method = f"{'cold' if case.is_cold else 'warm'} cache; graph replay"
        nbytes = round(sum(step.bytes for step in steps))
        bound = max(steps, key=lambda step: step.seconds).bound
    if seconds is None:
        return None
    row, properties = as_row(case, seconds), rank.device().properties
    return replace(
        row,
        gpu=properties.name,
        bytes=row.bytes or nbytes,
        notes=method,
        simulated=rank.backend != "hardware",
        **{f"gpu_{name}": getattr(properties, name) for name in DRIVER_FACTS},
    ), bound


def as_row(case: Case, seconds: float) -> GpuRow:
    is_copy = case.kind in COPIES
    return GpuRow(
        dataset="bench",
        kind=case.kind,
        implementation=case.implementation,
        op=case.op,
        shape=None if is_copy else "x".join(map(str, case.shape)) or None,
        dtype=case.dtype,
        bytes=case.shape[0] if is_copy else None,
        metric="time",
        value=float(f"{seconds * 1e6:.6g}"),
        unit="us",
    )
