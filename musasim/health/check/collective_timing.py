"""The model's time for a collective row, on the server that the row most likely came from."""

from __future__ import annotations

import re
from dataclasses import replace
from math import inf
from typing import Any, NamedTuple

from msgspec import structs

from musasim.calibration.collectives.model import MODEL, measured_seconds
from musasim.calibration.collectives.runs import STATED, other_hardware
from musasim.hardware.loader import load_profile
from musasim.hardware.parameters import Library
from musasim.hardware.profile import Profile
from musasim.measurements.logs.deepep_log import ROUND_TRIP, token_bytes
from musasim.measurements.rows import CollectiveRow
from musasim.model.collectives.library import library_for

_RACK = re.compile(r"GB[23]00", re.IGNORECASE)
# For a GPU with no built-in profile, the one whose library and NICs are nearest. a100's switch
# does not reduce, so it suits the rest.
_NEAREST_PROFILE = {"b200": r"B[23]00", "h100": r"H[128]00|H20\b", "a100": ""}
_NEVER = 1e9
_PROTOCOLS: dict[str | None, dict[str, float]] = {
    "simple": {"ll_efficiency": 0.0, "ll128_efficiency": 0.0},
    "ll128": {"ll_efficiency": 0.0, "simple_latency": _NEVER},
    "ll": {"ll128_efficiency": 0.0, "simple_latency": _NEVER, "nvls_efficiency": 0.0},
}
_TIMES = ("call_time", "step_time", "network_step_time", "proxy_time", "nvls_time")
NO_LATENCY: dict[str, Any] = dict.fromkeys(_TIMES, 0.0) | {"network_ramp_size": 0.0, "knee": 1.0}
"""Changes to a library that leave only the time of the bytes."""
NO_BYTES: dict[str, Any] = {
    **dict.fromkeys(("gpu_link_efficiency", "network_efficiency"), _NEVER),
    "channel_rate": inf,
    "knee": 1.0,
}
"""Those that make it choose the algorithm and protocol of the lowest latency."""


class Timing(NamedTuple):
    seconds: float
    latency: float
    limit: str
    bus_bytes: float
    """The bytes that nccl-tests' busbw counts."""
    row_bytes: float
    """Those that the row's own bandwidth counts. 0 if the row is a time."""

    def figure(self, seconds: float) -> float:
        """What the row would show for such a time, in base units. It is its own inverse."""
        return self.row_bytes / seconds if self.row_bytes else seconds


def timing(profile: Profile, row: CollectiveRow, **library_changes: Any) -> Timing | None:
    """None if there is no model of the row."""
    if row.operation == ROUND_TRIP:
        return _round_trip(profile, row, library_changes)
    [solved] = MODEL.solve(profile, [row])
    if solved is None or not solved.task.volume * solved.task.bus_factor:
        return None
    task = solved.task
    library = library_for(profile, task.operation) or Library()
    # A library that is not known to have several protocols has no others to exclude.
    has_protocols = library.ll_efficiency and library.ll128_efficiency
    protocol = _PROTOCOLS.get(row.forced_protocol, {}) if has_protocols else {}
    price = solved.price(structs.replace(library, **protocol | library_changes))
    row_bytes = 0 if row.quantity == "time" else measured_seconds(row, task) * row.si
    bus_bytes = task.volume * task.bus_factor
    return Timing(price.seconds, price.latency, price.bottleneck, bus_bytes, row_bytes)


def _round_trip(profile: Profile, row: CollectiveRow, changes: dict[str, Any]) -> Timing | None:
    hidden = round(((row.bytes or 0) - 16) / (3 + 1 / 32))
    if hidden < 1 or row.quantity != "time":
        return None
    out, back = (
        timing(profile, replace(row, operation=name, bytes=token_bytes(hidden)[name]), **changes)
        for name in ("ll_dispatch", "ll_combine")
    )
    if out is None or back is None:
        return None
    seconds, latency = out.seconds + back.seconds, out.latency + back.latency
    return Timing(seconds, latency, back.limit, out.bus_bytes + back.bus_bytes, 0)


def usual_server(row: CollectiveRow) -> Profile:
    """The GPU's built-in profile, or else its own links with the nearest profile's library."""
    if (name := MODEL.built_in(row)) and not is_rack(row):
        return load_profile(name)
    text = f"{row.gpu} {row.intra_link}"
    name = next(name for name, gpus in _NEAREST_PROFILE.items() if re.search(gpus, text, re.I))
    base = load_profile(name)
    return structs.replace(other_hardware(base, row), library=base.library, name="a usual server")


def is_rack(row: CollectiveRow) -> bool:
    return bool(_RACK.search(row.gpu or ""))


def with_domain(profile: Profile, row: CollectiveRow) -> Profile:
    """A job that outgrows an NVLink domain is taken to use equal parts of the fewest."""
    limit = row.domain_gpus or profile.mtlink.domain_gpus
    if not limit:
        return profile
    server, ranks = max(profile.host.gpus, row.gpus_per_node or 0), row.ranks or 0
    sizes = range(server, max(limit, server) + 1, server)
    size = (
        sizes[-1] if ranks <= limit else max((n for n in sizes if ranks % n == 0), default=server)
    )
    return profile.with_values({"mtlink.domain_gpus": size}, STATED)


def uses_network(profile: Profile, row: CollectiveRow) -> bool:
    domain = with_domain(profile, row).mtlink.domain_gpus
    return bool(row.rdma_only) or (row.nodes or 1) > max(domain // profile.host.gpus, 1)
