"""Profiles from TOML files, with `extends` and overrides."""

from __future__ import annotations

import functools
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from musasim.checks import require_type, suggestion
from musasim.hardware.document import (
    Entry,
    entries_of,
    faults_of,
    fitted_format,
    measured_of,
    typed,
)
from musasim.hardware.migrations import MIGRATIONS
from musasim.hardware.migrations.servers import format_1_server
from musasim.hardware.migrations.stored import Stored
from musasim.hardware.mistakes import idle_keys, refuse_misspelling, unit_slip
from musasim.hardware.parameters import IMPLEMENTATIONS, NAMED_SECTIONS, SECTIONS
from musasim.hardware.profile import OVERRIDE, Profile, Provenance
from musasim.hardware.remarks import remark
from musasim.hardware.schema import field_for, fields_of
from musasim.hardware.toml import error_context, read_toml
from musasim.interface.errors import UsageError

FORMAT = 3
MAX_IMPLEMENTATIONS = 1000
UNREAD_MARK = ".musasim-profile-unread"
"""A sweep puts this beside a point's profile, to learn whether the program loaded it."""
_BUILT_IN = Path(__file__).parent / "profiles"


class CommandLineOverrides(dict[str, object]):
    """Overrides from a command line. They may not add an implementation: no kernel would use it."""


def parse_set_options(assignments: Iterable[str]) -> CommandLineOverrides:
    """What `--set KEY=VALUE` options say."""
    pairs = []
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise UsageError(
                f"--set takes KEY=VALUE, as in 'nic.link_rate=100 Gb/s', not {assignment!r}"
            )
        pairs.append((key.strip(), value.strip()))
    return CommandLineOverrides(set_once(pairs))


def set_once(pairs: Iterable[tuple[str, object]]) -> dict[str, object]:
    """Profile keys with their values. A key may come again only with the same value."""
    values: dict[str, object] = {}
    for key, value in pairs:
        if key in values and _parse(key, value) != _parse(key, values[key]):
            raise UsageError(f"{key} is set twice, to {values[key]} and to {value}; keep one")
        values[key] = value
    return values


@functools.cache
def built_in_names() -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in _BUILT_IN.glob("*.toml")))


def load_profile(
    which: str | os.PathLike[str] | Profile, overrides: Mapping[str, object] | None = None
) -> Profile:
    """A built-in profile by name, or a file, with some parameters changed.

    A setting that has no effect, given the others, is taken with a `ProfileWarning`.
    """
    if not isinstance(which, str | os.PathLike | Profile):
        raise UsageError(f"a profile is a name such as 's5000' or a file's path, not {which!r}")
    require_type("overrides", overrides or {}, Mapping, 'as in {"nic.link_rate": "100 Gb/s"}')
    base, keys = (which, []) if isinstance(which, Profile) else _load(os.fspath(which))
    profile = base
    if overrides:
        profile = overridden(base, overrides)
        keys += changed_keys(overrides, base, profile)
    for key, reason in idle_keys(profile).items() if keys else ():
        if key in keys:
            remark(f"{key} has no effect: {reason}")
    return profile


def overridden(base: Profile, overrides: Mapping[str, object]) -> Profile:
    """With these values, each checked by itself."""
    entries = {key: Entry(key, value, OVERRIDE, is_bare=True) for key, value in overrides.items()}
    given = {entry.key: entry.value for entry in _migrated(Stored(entries, base))}
    values = {key: _parse(key, value) for key, value in given.items()}
    for key, value in given.items():
        if slip := unit_slip(key, value, _built_in("s5000")):
            raise UsageError(slip)
    for name in sorted(_new_implementations(base, values)):
        known = dict.fromkeys((*IMPLEMENTATIONS, *base.implementation))
        if isinstance(overrides, CommandLineOverrides) and name not in known:
            raise UsageError(
                f"unknown implementation {name!r}. {suggestion(name, known)} "
                "One of your own starts as a table in a profile's file."
            )
        refuse_misspelling("implementation", name, known)
        # It was taken to be like another. The values that are not set must stay so.
        like = msgspec.structs.asdict(base.implementation_of(name))
        values = {f"implementation.{name}.{key}": value for key, value in like.items()} | values
    return _changed(base, values, dict.fromkeys(values, OVERRIDE))


def stored_value(key: str, value: object) -> object:
    """A file's value, fit for overrides. A likely slip of the unit only gets a remark here."""
    with suppress(UsageError):  # `overridden` migrates a retired key, and refuses the rest.
        if slip := unit_slip(key, value, _built_in("s5000")):
            remark(slip)
            return field_for(key).format(_parse(key, value))
    return value


def changed_keys(keys: Collection[str], before: Profile, after: Profile) -> list[str]:
    if not keys:
        return []
    old, new = dict(before.parameters()), dict(after.parameters())
    return [key for key in keys if old.get(key) != new.get(key)]


def profile_files(which: str | os.PathLike[str]) -> list[Path]:
    """A profile's file and those that it extends, as far as they can be read."""
    paths: list[Path] = []
    with suppress(UsageError):
        for path, _ in _chain(os.fspath(which)):
            paths.append(path)
    return paths


def _load(which: str) -> tuple[Profile, list[str]]:
    """Also the keys that the file itself changes to no effect. Overrides may give them one."""
    if which in built_in_names():
        return _built_in(which), []
    if which == os.environ.get("MUSASIM_SIM"):
        with suppress(OSError, ValueError):
            Path(which).with_name(UNREAD_MARK).unlink()
    chain = list(_chain(which))
    profile, root = None, ""
    keys: list[str] = []
    for path, document in reversed(chain):
        if path.parent == _BUILT_IN:
            profile, root = _built_in(path.stem), path.stem
            if any(fitted_format(document) == 1 for _, document in chain):
                profile = format_1_server(profile, _built_in("ideal-400g"))
            continue
        with error_context(path):
            profile, keys = _apply(profile, document, path, root)
    assert profile is not None
    return profile, keys


@functools.cache
def _built_in(name: str) -> Profile:
    """Its file may name others as `parts`. Later ones win, key by key, and its own over all."""
    path = _BUILT_IN / f"{name}.toml"
    own = read_toml(path, FORMAT)
    parts = [read_toml(_BUILT_IN / f"{part}.toml", FORMAT) for part in own.pop("parts", ())]
    document: dict[str, Any] = {}
    for part in (*parts, own):
        _merge(document, part, part.pop("sources", {}))
    base = _built_in(document["extends"]) if "extends" in document else None
    return _apply(base, document, path)[0]


def _merge(document: dict[str, Any], part: dict[str, Any], sources: dict[str, str]) -> None:
    """Each part has its own short names for sources, so they are spelt out here."""
    for key, item in part.items():
        if isinstance(item, list):
            document[key] = [*document.get(key, ()), *item]
        elif not isinstance(item, dict):
            document[key] = item
        elif "value" not in item:
            _merge(document.setdefault(key, {}), item, sources)
        else:
            source = item.get("source")
            document[key] = item | ({"source": sources[source]} if source in sources else {})


def _chain(which: str) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Each file from `which` to the one that extends none, or to a built-in one."""
    folder, seen, where = Path(), set(), ""
    while which not in built_in_names():
        path = folder / Path(os.path.expanduser(which))  # noqa: PTH111 - this one never raises
        if not os.path.isfile(path):  # noqa: PTH113 - nor does this
            near = list(built_in_names())
            with suppress(OSError, ValueError):
                near += (str(file) for file in path.parent.glob("*.toml"))
            hint = suggestion(which[:200], near)
            raise UsageError(f"{where}no profile or file is called {which[:200]!r}. {hint}")
        if path.resolve() in seen:
            raise UsageError(f"{path} extends itself; remove one `extends` from the circle")
        seen.add(path.resolve())
        document = read_toml(path, FORMAT)
        yield path, document
        if "extends" not in document:
            return
        folder, where = path.parent, f"{path}: "
        with error_context(path):
            which = typed(document, "extends", str, "")
    yield _BUILT_IN / f"{which}.toml", {}


def _apply(
    base: Profile | None, document: dict[str, Any], path: Path, root: str = ""
) -> tuple[Profile, list[str]]:
    """The profile that one file makes of its base, and the keys that it changes to no effect."""
    entries = list(entries_of(document, path.name))
    given = set_once((entry.key, entry.value) for entry in entries)
    measured = tuple(measured_of(document))
    if path.parent != _BUILT_IN:
        by_key = {entry.key: entry for entry in entries}
        entries = _migrated(Stored(by_key, base, root, measured, fitted_format(document)))
        given = {entry.key: entry.value for entry in entries}
    values = {key: _parse(key, value) for key, value in given.items()}
    # A value with a stated provenance is a record, which holds whether or not it is in use.
    bare = [entry.key for entry in entries if entry.is_bare]
    base = base or _from_nothing(values)
    if path.parent != _BUILT_IN:
        for key, value in given.items():
            stored_value(key, value)
        # `calibrate` names an implementation after the user's data, however that spells it.
        for name in _new_implementations(base, values) & _new_implementations(base, bare):
            refuse_misspelling("implementation", name, [*IMPLEMENTATIONS, *base.implementation])
    profile = _changed(base, values, {entry.key: entry.provenance for entry in entries})
    profile = msgspec.structs.replace(
        profile,
        name=path.stem,
        description=typed(document, "description", str, ""),
        measured=measured or profile.measured,
        faults=(*profile.faults, *faults_of(document)),
    )
    return profile, changed_keys(idle_keys(profile).keys() & bare, base, profile)


def _migrated(stored: Stored) -> list[Entry]:
    for migrate in MIGRATIONS:
        migrate(stored)
    return list(stored.entries.values())


def _parse(key: str, value: object) -> object:
    field = field_for(key)
    with error_context(key):
        return field.parse(value)


def _new_implementations(base: Profile, keys: Iterable[str]) -> set[str]:
    """The implementations that these keys name and `base` lacks."""
    new = {key.split(".")[1] for key in keys if key.startswith("implementation.")}
    new -= base.implementation.keys()
    if len(new) + len(base.implementation) > MAX_IMPLEMENTATIONS:
        raise UsageError(f"a profile may have {MAX_IMPLEMENTATIONS:,} implementations at most")
    return new


def _changed(base: Profile, values: dict[str, object], origins: dict[str, Provenance]) -> Profile:
    changed = base.with_values(values, OVERRIDE)
    changed = msgspec.structs.replace(changed, provenance=base.provenance | origins)
    if base.measured and list(changed.parameters()) != list(base.parameters()):
        # Other hardware was measured, so every result is now an extrapolation.
        return msgspec.structs.replace(changed, measured=(), outgrown=base.measured)
    return changed


def _from_nothing(values: dict[str, object]) -> Profile:
    sections: dict[str, Any] = {prefix: {} for prefix in NAMED_SECTIONS}
    for prefix, kind in SECTIONS.items():
        needed = [n for n, field in fields_of(kind).items() if field.default is msgspec.NODEFAULT]
        for name in needed:
            if f"{prefix}.{name}" not in values:
                raise UsageError(f'add `extends = "s5000"`, or else a value for {prefix}.{name}')
        sections[prefix] = kind(**{name: values[f"{prefix}.{name}"] for name in needed})
    return Profile(name="", description="", provenance={}, **sections)
