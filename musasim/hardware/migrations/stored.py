"""What a migration is given."""

from __future__ import annotations

from dataclasses import dataclass

from musasim.hardware.document import Entry
from musasim.hardware.profile import Coverage, Profile, Provenance
from musasim.hardware.schema import field_for


@dataclass
class Stored:
    """The settings of a file, or overrides, whose keys are not checked yet."""

    entries: dict[str, Entry]
    base: Profile | None
    root: str = ""
    """The built-in profile at the end of the file's chain of `extends`, if there is one."""
    measured: tuple[Coverage, ...] = ()
    fitted_format: int | None = None
    """The format of any fitted values, which need that format's built-in ones beside them."""

    def set(self, key: str, value: object, provenance: Provenance) -> None:
        """`value` is in base units, or is text with its unit."""
        self.entries[key] = Entry(key, field_for(key).format(value), provenance, is_bare=False)
