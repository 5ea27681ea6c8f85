"""The `library` tables of format 1, which scaled the time of musasim's own schedules.

A fitted table is held to the algorithm and the chunks that it was fitted over, and every later
mechanism is turned off in it. An efficiency above 1 there says that fewer bytes were sent.
"""

from __future__ import annotations

from typing import Any

from musasim.hardware.migrations.stored import Stored
from musasim.hardware.parameters import LIBRARIES, Library
from musasim.hardware.profile import Provenance
from musasim.hardware.remarks import remark
from musasim.hardware.schema import field_for, fields_of
from musasim.hardware.units import parse_quantity

_MIGRATED = Provenance("assumed", "as in format 1")
_RATES = {"gpu_link": "mtlink.rate", "network": "nic.link_rate"}
_FORMAT_1 = {"algorithm": "hierarchical", "chunk_size": 256.0, "memory_traffic": 0.0}
_ALLTOALL_PEERS_PER_STEP = 4
_NEGLIGIBLE_EXCESS = 1.02


def migrate(stored: Stored) -> None:
    for operation in LIBRARIES:
        table = f"library.{operation}."
        is_fitted = stored.fitted_format == 1 and table + "peer_time" in stored.entries
        if floor := stored.entries.pop(table + "ramp_floor", None):
            stored.set(table + "ll_efficiency", floor.value, floor.provenance)
        if peer := stored.entries.pop(table + "peer_time", None):
            peer_time = field_for(table + "step_time").parse(peer.value)
            peers = _ALLTOALL_PEERS_PER_STEP if operation == "alltoall" and not is_fitted else 1
            step_time = _value(stored, table + "step_time") + peers * peer_time
            stored.set(table + "step_time", step_time, peer.provenance)
        if is_fitted:
            _hold_to_format_1(stored, operation)
    if stored.fitted_format == 1 or stored.root:
        _limit_to_one(stored)


def _hold_to_format_1(stored: Stored, operation: str) -> None:
    table = f"library.{operation}."
    values = {name: field.default for name, field in fields_of(Library).items()} | _FORMAT_1
    values["network_ramp_size"] = _value(stored, table + "ramp_size")
    if operation in ("dispatch", "combine"):
        stored.entries.pop(table + "overlap", None)  # These took one step.
    for link in _RATES:
        entry = stored.entries.get(f"{table}{link}_efficiency")
        if entry and (efficiency := parse_quantity(entry.value, "number")) > 1:
            stored.set(entry.key, 1.0, entry.provenance)
            stored.set(f"{table}{link}_traffic", 1 / efficiency, entry.provenance)
    for name, value in values.items():
        if table + name not in stored.entries:
            stored.set(table + name, value, _MIGRATED)


def _limit_to_one(stored: Stored) -> None:
    """A typed efficiency that beats a link says that the link is faster than the profile's."""
    for link, rate in _RATES.items():
        keys = {f"library.{name}.{link}_efficiency" for name in LIBRARIES} & stored.entries.keys()
        own = {key: parse_quantity(stored.entries[key].value, "number") for key in sorted(keys)}
        excess = max(own.values(), default=1.0)
        if excess > _NEGLIGIBLE_EXCESS:
            stored.set(rate, _value(stored, rate) * excess, _MIGRATED)
            remark(f"an efficiency is at most 1, so {rate} is multiplied by {excess:g} instead")
        else:
            excess = 1.0
        for key, value in own.items():
            if value > 1 or excess > 1:
                stored.set(key, min(value / excess, 1.0), stored.entries[key].provenance)


def _value(stored: Stored, key: str) -> Any:
    """The file's own value, or else its base's."""
    if key in stored.entries:
        return field_for(key).parse(stored.entries[key].value)
    return dict(stored.base.parameters() if stored.base else ()).get(key, field_for(key).default)
