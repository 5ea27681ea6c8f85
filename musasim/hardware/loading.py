"""Profiles from TOML files, with `extends` and overrides."""

from __future__ import annotations

import functools
import os
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from musasim.files import read_text
from musasim.hardware.faults import Fault
from musasim.hardware.parameters import NAMED_SECTIONS, SECTIONS
from musasim.hardware.profile import Coverage, Profile, Provenance
from musasim.hardware.schema import field_for, fields_of
from musasim.interface.errors import UsageError, require_type, suggestion

FORMAT = 1
LARGEST_FILE = 1 << 20
_BUILT_IN = Path(__file__).parent / "profiles"
_TOP_LEVEL = ("format", "extends", "description", "sources", "measured", "faults")


def built_in_names() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.toml"))


def load_profile(
    which: str | os.PathLike[str] | Profile, overrides: Mapping[str, object] | None = None
) -> Profile:
    """A built-in profile by name, or a file, with some parameters changed."""
    if not isinstance(which, str | os.PathLike | Profile):
        raise UsageError(f"a profile is a name such as 's5000' or a file's path, not {which!r}")
    require_type("overrides", overrides or {}, Mapping, 'as in {"nic.link_rate": "100 Gb/s"}')
    profile = which if isinstance(which, Profile) else _load(os.fspath(which), Path(), ())
    for key, value in (overrides or {}).items():
        field = field_for(key)
        with _blaming(key):
            profile = _changed(profile, key, field.parse(value), Provenance("assumed", "--set"))
    return profile


def _load(which: str, folder: Path, chain: tuple[Path, ...]) -> Profile:
    if which in built_in_names():
        return _built_in(which)
    path = folder / Path(os.path.expanduser(which))  # noqa: PTH111 - this one never raises
    if not os.path.isfile(path):  # noqa: PTH113 - nor does this
        near = [*built_in_names(), *(str(file) for file in path.parent.glob("*.toml"))]
        raise UsageError(f"no profile or file is called {which!r}. {suggestion(which, near)}")
    if path.resolve() in chain:
        raise UsageError(f"{path} extends itself; remove one `extends` from the circle")
    return _read(path, (*chain, path.resolve()))


@functools.cache
def _built_in(name: str) -> Profile:
    return _read(_BUILT_IN / f"{name}.toml", ())


def _read(path: Path, chain: tuple[Path, ...]) -> Profile:
    text = read_text(path, LARGEST_FILE)
    with _blaming(path):
        try:
            # Text that was copied from a web page brings these along.
            document = tomllib.loads(text.replace("\N{NO-BREAK SPACE}", " "))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise UsageError(
                f'not valid TOML: {error}. A line reads like this: link_rate = "400 Gb/s"'
            ) from None
        _check_format(document)
        values = dict(_values(document, Provenance("assumed", path.name)))
        if "extends" in document:
            profile = _load(_typed(document, "extends", str), path.parent, chain)
        else:
            profile = _from_nothing({key: value for key, (value, _) in values.items()})
        for key, (value, provenance) in values.items():
            profile = _changed(profile, key, value, provenance)
        for name in ("measured", "faults"):
            if isinstance(document.get(name), dict):
                raise UsageError(f"each of {name} starts with [[{name}]], in two pairs of brackets")
        measured = _typed(document, "measured", tuple[Coverage, ...], ())
        faults = _typed(document, "faults", list[dict[str, Any]], [])
        return msgspec.structs.replace(
            profile,
            name=path.stem,
            description=_typed(document, "description", str, ""),
            measured=measured or profile.measured,
            faults=(*profile.faults, *map(_fault, faults)),
        )


def _changed(profile: Profile, key: str, value: object, provenance: Provenance) -> Profile:
    changed = profile.with_values({key: value}, provenance)
    if profile.measured and list(changed.parameters()) != list(profile.parameters()):
        # Other hardware was measured, so every result is now an extrapolation.
        return msgspec.structs.replace(changed, measured=(), outgrown=profile.measured)
    return changed


def _check_format(document: dict[str, Any]) -> None:
    if "format" not in document:
        raise UsageError(f"add `format = {FORMAT}` as its first line")
    if str(document["format"]) != str(FORMAT):
        raise UsageError(
            f"it has format {document['format']!r}, and this release reads format {FORMAT}; "
            "a later format needs a later musasim"
        )


def _values(
    document: dict[str, Any], unstated: Provenance
) -> Iterator[tuple[str, tuple[object, Provenance]]]:
    sources = _typed(document, "sources", dict[str, str], {})
    for key, entry in _flatten({k: v for k, v in document.items() if k not in _TOP_LEVEL}):
        if "." not in key and (hint := suggestion(key, _TOP_LEVEL)).startswith("Did"):
            raise UsageError(f"unknown key {key!r}. {hint}")
        field = field_for(key)
        with _blaming(key):
            if not isinstance(entry, dict):
                yield key, (field.parse(entry), unstated)
                continue
            stated = msgspec.structs.asdict(unstated) | entry
            value = field.parse(stated.pop("value"))
            if len(stated) > 2:
                raise UsageError("its table takes `value`, `kind` and `source`, and no more")
            provenance = _typed({"provenance": stated}, "provenance", Provenance)
            source = sources.get(provenance.source, provenance.source)
            yield key, (value, Provenance(provenance.kind, source))


def _flatten(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, entry in table.items():
        if isinstance(entry, dict) and "value" not in entry and prefix.count(".") < 2:
            yield from _flatten(entry, f"{prefix}{name}.")
        elif isinstance(entry, dict) and "value" not in entry:
            raise UsageError(f"{prefix}{name} has no `value`")
        else:
            yield prefix + name, entry


def _from_nothing(values: dict[str, object]) -> Profile:
    sections: dict[str, Any] = {prefix: {} for prefix in NAMED_SECTIONS}
    for prefix, kind in SECTIONS.items():
        needed = [n for n, field in fields_of(kind).items() if field.default is msgspec.NODEFAULT]
        for name in needed:
            if f"{prefix}.{name}" not in values:
                raise UsageError(f'add `extends = "s5000"`, or else a value for {prefix}.{name}')
        sections[prefix] = kind(**{name: values[f"{prefix}.{name}"] for name in needed})
    return Profile(name="", description="", provenance={}, **sections)


def _fault(table: dict[str, Any]) -> Fault:
    fields = fields_of(Fault)
    if "kind" not in table:
        raise UsageError('each of [[faults]] needs a `kind`, such as "link_down"')
    values = {}
    for name, value in table.items():
        if name not in fields:
            raise UsageError(f"a fault has no {name!r}. {suggestion(name, fields)}")
        with _blaming(f"a fault's {name}"):
            values[name] = value if name == "kind" else fields[name].parse(value)
    return Fault(**values)


def _typed(document: dict[str, Any], key: str, kind: Any, default: object = None) -> Any:
    try:
        return msgspec.convert(document.get(key, default), kind)
    except msgspec.ValidationError as error:
        raise UsageError(f"{key}: {error}") from None


@contextmanager
def _blaming(where: object) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None
