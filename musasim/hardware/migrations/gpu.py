"""Kernels fitted in an earlier format keep the built-in values that they were fitted beside."""

from __future__ import annotations

import tomllib
from importlib.resources import files

from msgspec import structs

from musasim.hardware.migrations.stored import Stored
from musasim.hardware.parameters import Implementation
from musasim.hardware.profile import Provenance
from musasim.hardware.schema import field_for

_LACKED: dict[int, dict[str, object]] = {
    1: {"gpu.sustained_share": 1.0, "gpu.boost_credit": 0.0},
    2: {"gpu.misses_overlap": False, "gpu.weighs_tilings": False},
}
"""For each earlier format, the values that turn off the next one's mechanisms."""
_NOT_OF_KERNELS = ("gpu.pcie", "gpu.rdma", "gpu.uncached", "gpu.send", "gpu.read", "gpu.misaligned")


def migrate(stored: Stored) -> None:
    """Format 1 had no power limit, and one peak for all types of 8 bits."""
    entries = stored.entries
    fitted = (key for key, entry in entries.items() if entry.provenance.kind == "fitted")
    if stored.fitted_format and any(map(_is_of_the_gpu, fitted)):
        kept: set[str] = set()
        for number in _LACKED:
            if number >= stored.fitted_format:
                kept |= _keep_built_in_values(stored, number, kept)
    rate = entries.get("gpu.int8_rate")
    if rate and (stored.fitted_format == 1 or not stored.base) and "gpu.fp8_rate" not in entries:
        entries["gpu.fp8_rate"] = rate._replace(key="gpu.fp8_rate")


def _is_of_the_gpu(key: str) -> bool:
    return key.startswith(("implementation.", "gpu.")) and not key.startswith(_NOT_OF_KERNELS)


def _keep_built_in_values(stored: Stored, number: int, settled: set[str]) -> set[str]:
    """Returns the keys that this format knows. Those `settled` by an earlier one stay."""
    from musasim.hardware.loader import load_profile

    text = (files(__package__) / f"format_{number}_gpus.toml").read_text("utf-8")
    old = tomllib.loads(text).get(stored.root)
    if old is None or stored.base is None:
        return set()
    values = {f"gpu.{key}": value for key, value in old.get("gpu", {}).items()} | _LACKED[number]
    for name, stated in old.get("implementation", {}).items():
        whole = structs.asdict(Implementation(**stated))
        values |= {f"implementation.{name}.{key}": value for key, value in whole.items()}
    for name in old.get("lacked", ()):
        own, parent = f"implementation.{name}.", f"implementation.{name.rpartition('-')[0]}."
        is_stated = any(key.startswith(own) for key in stored.entries)
        for key, default in structs.asdict(Implementation()).items():
            entry = stored.entries.get(parent + key)
            inherited = field_for(entry.key).parse(entry.value) if entry else values[parent + key]
            values[own + key] = default if is_stated else inherited
    # A file between this one and the built-in profile may have changed a value on purpose.
    built_in, base = dict(load_profile(stored.root).parameters()), dict(stored.base.parameters())
    origin = Provenance("assumed", f"the built-in value in format {number}")
    settled = settled | stored.entries.keys()
    for key, value in values.items():
        if key not in settled and value != base.get(key) == built_in.get(key):
            stored.set(key, value, origin)
    return set(values)
