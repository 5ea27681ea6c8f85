"""Figures that no hardware could have given."""

from __future__ import annotations

import math
import re

from musasim.interface.verbs import MTUS
from musasim.measurements.rows import (
    SMALL_MESSAGE,
    UNITS,
    CollectiveRow,
    GpuRow,
    JobRow,
    PerftestRow,
    Row,
)

_GBPS = UNITS["Gb/s"][1]
_MAX_MESSAGE = 2**32
# Bounds far beyond today's hardware, so that they only catch slips of unit or typing.
_MAX_LINK_GBPS = 1600
_MIN_NIC_LATENCY = 50e-9
_RANGES = {
    "bandwidth": (1e-3, 1e15),
    "time": (1e-9, 1e6),
    "rate": (1e-3, 1e10),
    "throughput": (1.0, 1e18),
    "memory": (1.0, 1e14),
}
_MAX_COLLECTIVE_RATE = 1e14
# A tool's clock is calibrated at start-up, and may be a little out.
CLOCK_ERROR = 1.02


def why_impossible(row: Row) -> str | None:
    """Why this row cannot be a measurement, or None."""
    if math.isnan(row.value):
        return "it has no value"
    low, high = _RANGES[row.quantity]
    if not low <= row.si <= high:
        return f"{row.metric} of {row.value:g} {row.unit} is impossible"
    if isinstance(row, PerftestRow):
        return _impossible_perftest(row)
    if isinstance(row, JobRow):
        return None
    if row.ranks == 0:
        return "0 ranks is impossible"
    if isinstance(row, GpuRow) and re.search(r"(^|[x,*])\s*-\d", row.shape or ""):
        return f"a shape of {row.shape} is impossible"
    return _impossible_collective(row) if isinstance(row, CollectiveRow) else None


def moved_nothing(row: Row) -> bool:
    """Whether the run transferred no data. Small messages can print 0.00 at a healthy rate."""
    if not isinstance(row, PerftestRow):
        return False
    is_large = (row.bytes or math.inf) > SMALL_MESSAGE
    return row.iterations == 0 or (row.value == 0 and row.quantity != "time" and is_large)


def _impossible_perftest(row: PerftestRow) -> str | None:
    if row.bytes is not None and not 0 < row.bytes <= _MAX_MESSAGE:
        return f"a message of {row.bytes} bytes is impossible"
    if row.mtu is not None and row.mtu not in MTUS and row.connection != "RawEth":
        return f"an RDMA MTU of {row.mtu} is impossible; give the path's, 256 to 4096"
    if row.qps == 0 or row.link_gbps == 0:
        return "0 queue pairs, or a link of 0 Gb/s, is impossible"
    if any(math.isinf(extreme or 0) for extreme in (row.peak_gbps, row.min_us, row.max_us)):
        return "an infinite peak, minimum or maximum is impossible"
    if row.tool and ("_lat" in row.tool) != (row.quantity == "time"):
        return f"{row.tool} does not measure {row.metric}"
    figure = f"{row.value:g} {row.unit}"
    if row.quantity == "time" and row.si < _MIN_NIC_LATENCY:
        return f"a latency of {figure} is impossible"
    size = row.bytes or 0
    bytes_a_second = {"bandwidth": row.si, "rate": row.si * size, "time": size / row.si}
    ports = row.qps or 1 if row.tool == "osu_mbw_mr" else 2 if row.dual_port else 1
    capacity = (row.link_gbps or _MAX_LINK_GBPS) * _GBPS * ports * (1 + row.bidirectional)
    # Two MPI ranks on one host use no link.
    may_be_local = (row.tool or "").startswith("osu_") and row.link_gbps is None
    if bytes_a_second[row.quantity] <= capacity * CLOCK_ERROR or may_be_local:
        return None
    if row.quantity != "bandwidth":
        figure += f" at {size} bytes"
    if row.link_gbps is None:
        return f"{figure} is impossible: it is faster than any link; check the unit"
    return f"{figure} is impossible on a {row.link_gbps:g} Gb/s link; check the unit and link rate"


def _impossible_collective(row: CollectiveRow) -> str | None:
    if math.isinf(row.in_place_us or 0):
        return "an infinite in-place time is impossible"
    if 0 in (row.nodes, row.gpus_per_node) or (row.nics_per_node == 0 and (row.nodes or 1) > 1):
        return "0 nodes, or 0 GPUs or NICs a node, is impossible"
    if row.ranks and row.nodes and row.nodes > row.ranks:
        return f"{row.ranks} ranks cannot fill {row.nodes} nodes"
    if row.ranks and row.nodes and row.ranks > row.nodes * (row.gpus_per_node or row.ranks):
        return f"{row.ranks} ranks do not fit on {row.nodes} nodes of {row.gpus_per_node} GPUs"
    is_timed = row.quantity == "time" and row.ranks != 1
    if is_timed and (row.bytes or 0) > _MAX_COLLECTIVE_RATE * row.si:
        return f"{row.bytes} bytes in {row.value:g} {row.unit} is impossible; check the unit"
    return None
