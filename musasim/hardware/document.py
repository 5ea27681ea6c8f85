"""The tables of one profile file, as checked entries, measured ranges and faults."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple, get_args

from musasim.checks import require_names, suggestion
from musasim.hardware.faults import Fault
from musasim.hardware.mistakes import refuse_misspelling
from musasim.hardware.parameters import FIXED_NAMES, LIBRARIES, NAMED_SECTIONS, SECTIONS
from musasim.hardware.profile import Coverage, Provenance, ProvenanceKind
from musasim.hardware.schema import field_for, fields_of
from musasim.hardware.toml import convert, error_context
from musasim.interface.errors import UsageError

_HEADER = ("format", "extends", "description")
_TOP_LEVEL = (*_HEADER, "sources", "measured", "faults")
_PERFTEST_TOOLS = [
    f"ib_{verb}_{test}" for verb in ("send", "write", "read", "atomic") for test in ("bw", "lat")
]
_MAX_SOURCES_SPELLCHECKED = 100


class Entry(NamedTuple):
    key: str
    value: object
    """As written, with its unit."""
    provenance: Provenance
    is_bare: bool
    """Whether it states no provenance. `calibrate` always states one."""


def entries_of(document: dict[str, Any], file_name: str) -> Iterator[Entry]:
    sources = typed(document, "sources", dict[str, str], {})
    spellchecked = sources if len(sources) < _MAX_SOURCES_SPELLCHECKED else ()
    for key, table in _flatten({k: v for k, v in document.items() if k not in _TOP_LEVEL}):
        with error_context(key):
            kind = typed(table, "kind", str, "assumed")
            source = typed(table, "source", str, file_name)
            require_names("kind", [kind], get_args(ProvenanceKind))
            refuse_misspelling("source", source, spellchecked)
        provenance = Provenance(kind, sources.get(source, source))
        yield Entry(key, table["value"], provenance, len(table) == 1)


def fitted_format(document: dict[str, Any]) -> int | None:
    """Its format, if it was calibrated. People also type an old format in new files."""
    tables = list(document.values())
    for table in tables:
        if isinstance(table, dict):
            if table.get("kind") == "fitted":
                return int(document["format"])
            tables += table.values()
    return None


def measured_of(document: dict[str, Any]) -> Iterator[Coverage]:
    for table in _tables(document, "measured"):
        with error_context("measured"):
            coverage: Coverage = convert(table, Coverage)
            refuse_misspelling("tool or operation", coverage.what, [*_PERFTEST_TOOLS, *LIBRARIES])
        yield coverage


def faults_of(document: dict[str, Any]) -> Iterator[Fault]:
    fields = fields_of(Fault)
    for table in _tables(document, "faults"):
        require_names("fault field", table, fields)
        if "kind" not in table:
            raise UsageError('each of [[faults]] needs a `kind`, such as "link_down"')
        values = {}
        for name, value in table.items():
            with error_context(f"a fault's {name}"):
                values[name] = value if name == "kind" else fields[name].parse(value)
        yield Fault(**values)


def typed(table: dict[str, Any], key: str, kind: Any, default: object) -> Any:
    with error_context(key):
        return convert(table.get(key, default), kind)


def _tables(document: dict[str, Any], name: str) -> Any:
    if isinstance(document.get(name), dict):
        raise UsageError(f"each of {name} starts with [[{name}]], in two pairs of brackets")
    return typed(document, name, list[dict[str, Any]], [])


def _flatten(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Each dotted key, with a table that has its `value`."""
    for name, entry in table.items():
        key = prefix + name
        section, *rest = key.split(".")
        if isinstance(entry, dict | list):
            require_names("table", [section], [*SECTIONS, *NAMED_SECTIONS, *_TOP_LEVEL])
        if not isinstance(entry, dict):
            if not rest and "Did" in suggestion(key, _TOP_LEVEL):
                require_names("key", [key], _TOP_LEVEL)
            if name in _HEADER:
                raise UsageError(f"move `{name}` above the first [table]")
            yield key, {"value": entry}
        elif len(rest) < (2 if section in NAMED_SECTIONS else 1):
            what = "operation" if section == "library" else section
            require_names(what, rest, FIXED_NAMES.get(section, rest))
            yield from _flatten(entry, f"{key}.")
        else:
            if "value" not in entry:
                field_for(key)
            with error_context(key):
                require_names("key", entry, ("value", "kind", "source"))
                if "value" not in entry:
                    raise UsageError("its table has no `value`")
            yield key, entry
