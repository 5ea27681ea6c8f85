"""Reads and writes one typed field of a profile, by the annotations that describe it."""

from __future__ import annotations

import functools
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, get_args, get_origin

import msgspec

from musasim.hardware.parameters import NAMED_SECTIONS, SECTIONS
from musasim.hardware.units import format_quantity, parse_quantity
from musasim.interface.errors import UsageError, suggestion


@dataclass(frozen=True)
class Field:
    annotation: Any
    kind: Any
    """The annotation without its constraints."""
    dimension: str
    meaning: str
    default: object
    """`msgspec.NODEFAULT` if it must be given."""

    def parse(self, value: object) -> Any:
        """The value that a file or a command line means, checked."""
        if get_origin(self.kind) is Literal or self.kind is bool:
            return self._choose(value)
        if self.kind in (int, float):
            number = parse_quantity(value, self.dimension)
            value = int(number) if self.kind is int and number.is_integer() else number
        try:
            return msgspec.convert(value, self.annotation)
        except msgspec.ValidationError as error:
            raise UsageError(f"{self.format(value)} will not do: {self._rule(error)}") from None

    def format(self, value: object) -> str:
        if isinstance(value, bool):
            return str(value).lower()
        if isinstance(value, int | float) and self.dimension != "number":
            return format_quantity(value, self.dimension)
        return f"{value:.6g}" if isinstance(value, float) else str(value)

    def _choose(self, value: object) -> object:
        choices = {self.format(choice): choice for choice in get_args(self.kind) or (True, False)}
        text = str(value).strip().lower()
        if text not in choices and all(choice.isdigit() for choice in choices):
            with suppress(UsageError):
                text = f"{parse_quantity(value, 'size'):.15g}"
        if text not in choices:
            raise UsageError(f"{value!r} is not one of: {', '.join(choices)}")
        return choices[text]

    def _rule(self, error: msgspec.ValidationError) -> str:
        if bound := re.search(r"([<>]=?) (\S+)$", str(error)):
            words = {">": "more than", ">=": "at least", "<": "less than", "<=": "at most"}
            return f"it must be {words[bound[1]]} {self.format(float(bound[2]))}"
        return "it must be a whole number" if self.kind is int else "it must be text"


@functools.cache
def fields_of(struct: type[msgspec.Struct]) -> dict[str, Field]:
    fields = {}
    for field in msgspec.structs.fields(struct):
        annotated = hasattr(field.type, "__metadata__")
        kind, *notes = get_args(field.type) if annotated else (field.type,)
        dimension = next((note.extra["dimension"] for note in notes if note.extra), "number")
        meaning = next((note.description for note in notes if note.description), "")
        fields[field.name] = Field(field.type, kind, dimension, meaning, field.default)
    return fields


def field_for(key: str) -> Field:
    """The parameter with this dotted key."""
    *path, name = str(key).split(".")
    section = None
    if len(path) == 1:
        section = SECTIONS.get(path[0])
    elif len(path) == 2:
        section = NAMED_SECTIONS.get(path[0])
    if section is not None and name in fields_of(section):
        return fields_of(section)[name]
    sections = SECTIONS | {f"{prefix}.NAME": kind for prefix, kind in NAMED_SECTIONS.items()}
    keys = [f"{prefix}.{name}" for prefix, kind in sections.items() for name in fields_of(kind)]
    raise UsageError(
        f"unknown key {key!r}. {suggestion(key, keys)} `musasim profile s5000` lists them all."
    )
