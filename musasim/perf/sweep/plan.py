"""A sweep file, checked."""

from __future__ import annotations

import math
import os
import shlex
import tomllib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import msgspec

from musasim.files import read_text
from musasim.hardware.schema import field_for
from musasim.hardware.units import parse_quantity
from musasim.interface.errors import UsageError, suggestion

FORMAT = 1
LARGEST_FILE = 1 << 20
MOST_POINTS = 100_000
PROFILE_AXIS = "sim"
# The results' own columns.
RESERVED = ("status", "error", "simulated")

Value = str | bool | int | float


class _File(msgspec.Struct, kw_only=True):
    format: int
    title: str | None = None
    command: str | list[str] | None = None
    program: str | list[str] | None = None
    sim: str | None = None
    metric: str | None = None
    timeout: str | float = "1 h"
    set: dict[str, Any] = {}
    grid: dict[str, Any] = {}


class _Range(msgspec.Struct, forbid_unknown_fields=True):
    first: int | float = msgspec.field(name="from")
    last: int | float = msgspec.field(name="to")
    step: int | float | None = None
    factor: int | float | None = None


@dataclass(frozen=True)
class Axis:
    key: str
    """A profile key, an option, `sim`, or the name of a {placeholder} in the command."""
    values: tuple[Value, ...]

    @property
    def name(self) -> str:
        """Its column in the results."""
        return self.key.lstrip("-")

    @property
    def is_option(self) -> bool:
        return self.key.startswith("-")

    @property
    def is_profile_key(self) -> bool:
        return "." in self.key and not self.is_option


@dataclass(frozen=True, kw_only=True)
class Plan:
    title: str
    folder: Path
    """The sweep file's, where points run."""
    words: tuple[str, ...]
    is_program: bool
    sim: str | None
    overrides: Mapping[str, Value]
    axes: tuple[Axis, ...]
    metric: str | None
    timeout: float

    def points(self) -> list[dict[str, Value]]:
        names = [axis.name for axis in self.axes]
        combinations = product(*(axis.values for axis in self.axes))
        return [dict(zip(names, values, strict=True)) for values in combinations]

    @property
    def has_profile(self) -> bool:
        return self.sim is not None or any(axis.key == PROFILE_AXIS for axis in self.axes)


def load_plan(
    path: Path,
    commands: Collection[str],
    sim: str | None = None,
    overrides: Mapping[str, object] | None = None,
) -> Plan:
    """`commands` are the names that `command` may start with. The rest go over the file's own."""
    text = read_text(path, LARGEST_FILE)
    try:
        file = _decode(text)
        words, named_sim = _words(file, commands)
        plan = Plan(
            title=file.title or path.stem,
            folder=path.resolve().parent,
            words=words,
            is_program=file.program is not None,
            sim=sim or file.sim or named_sim or os.environ.get("MUSASIM_SIM") or None,
            overrides={key: _value(key, v) for key, v in _flat({**file.set, **(overrides or {})})},
            axes=tuple(_axis(key, values) for key, values in _flat(file.grid)),
            metric=file.metric,
            timeout=_seconds(file.timeout),
        )
        _check(plan)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    return plan


def as_text(value: object) -> str:
    """A value as a command line or a label has it."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def _decode(text: str) -> _File:
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        hint = 'Text and quantities need straight quotes: "nic.link_rate" = ["400 Gb/s"]'
        raise UsageError(f"not valid TOML: {error}. {hint}") from None
    if not isinstance(document.get("format"), int):
        raise UsageError(f"add `format = {FORMAT}` as its first line, without quotes")
    if document["format"] != FORMAT:
        raise UsageError(
            f"it has format {document['format']!r}, and this release reads format {FORMAT}"
        )
    for key in document.keys() - set(_File.__struct_fields__):
        raise UsageError(f"unknown key {key!r}. {suggestion(key, _File.__struct_fields__)}")
    try:
        return msgspec.convert(document, _File)
    except msgspec.ValidationError as error:
        raise UsageError(str(error)) from None


def _words(file: _File, commands: Collection[str]) -> tuple[tuple[str, ...], str | None]:
    """The command line, and the profile that it named with --sim."""
    if (file.command is None) == (file.program is None):
        raise UsageError('give either command = "ib_write_bw ..." or program = "yours.py ..."')
    given = file.command or file.program or []
    try:
        words = shlex.split(given) if isinstance(given, str) else list(given)
    except ValueError as error:
        raise UsageError(f"cannot split the command line: {error}") from None
    if file.command is not None and words[:1] == ["musasim"]:
        del words[0]
    if not words:
        raise UsageError("the command line is empty")
    if file.program is not None:
        return tuple(words), None
    if words[0] not in commands and "{" not in words[0]:
        hint = suggestion(words[0], commands)
        raise UsageError(f"unknown command {words[0]!r}. {hint} Your own goes under `program`.")
    for index, word in enumerate(words):
        if word.startswith("--sim=") and "{" not in word:
            return (*words[:index], *words[index + 1 :]), word.removeprefix("--sim=")
        if word == "--sim" and words[index + 1 :] and "{" not in words[index + 1]:
            return (*words[:index], *words[index + 2 :]), words[index + 1]
    return tuple(words), None


def _flat(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads an unquoted dotted key as nested tables."""
    for name, entry in table.items():
        if isinstance(entry, dict) and entry and not entry.keys() & {"from", "to"}:
            yield from _flat(entry, f"{prefix}{name}.")
        else:
            yield prefix + name, entry


def _value(key: str, value: object) -> Value:
    if not isinstance(value, Value) or (isinstance(value, float) and not math.isfinite(value)):
        raise UsageError(f"{key}: {value!r} is not text, a finite number, true or false")
    return value


def _axis(key: str, given: object) -> Axis:
    if isinstance(given, dict):
        given = _steps(key, given)
    values = [_value(key, value) for value in (given if isinstance(given, list) else [given])]
    if not values:
        raise UsageError(f"{key} has no values")
    if len(set(map(as_text, values))) < len(values):
        raise UsageError(f"{key} has one value twice")
    return Axis(key, tuple(values))


def _steps(key: str, table: dict[str, Any]) -> list[int | float]:
    example = f"{key}: write a range as {{from = 1, to = 64, factor = 2}}, or with a step"
    try:
        span = msgspec.convert(table, _Range)
    except msgspec.ValidationError:
        units = 'It takes plain numbers; list quantities, as in ["100 Gb/s", "200 Gb/s"]'
        raise UsageError(f"{example}. {units}") from None
    step = 1 if span.step is None else span.step
    grows = step > 0 if span.factor is None else span.factor > 1 and span.first > 0
    if not grows or None not in (span.step, span.factor):
        raise UsageError(example)
    values: list[int | float] = []
    value = span.first
    while value <= span.last:
        values.append(value)
        if len(values) > MOST_POINTS:
            raise UsageError(f"{key} has more values than the limit of {MOST_POINTS:,} points")
        value = value * span.factor if span.factor else value + step
        if isinstance(value, float):
            value = float(f"{value:.12g}")
    return values


def _seconds(timeout: str | float) -> float:
    seconds = parse_quantity(timeout, "time") if isinstance(timeout, str) else timeout
    if not seconds > 0:
        raise UsageError('timeout must be more than 0, as in "10 min"')
    return seconds


def _check(plan: Plan) -> None:
    if not plan.axes:
        raise UsageError('add a [grid], with a line such as "nic.link_rate" = ["200 Gb/s", ...]')
    count = math.prod(len(axis.values) for axis in plan.axes)
    if count > MOST_POINTS:
        raise UsageError(f"its {count:,} points are more than the limit of {MOST_POINTS:,}")
    names = [axis.name for axis in plan.axes]
    for axis in plan.axes:
        if names.count(axis.name) > 1 or axis.name in (*RESERVED, ""):
            raise UsageError(f"the column name {axis.name!r} is taken; use another {{placeholder}}")
        is_placed = any(f"{{{axis.key}}}" in word for word in plan.words)
        if not (axis.is_option or axis.is_profile_key or axis.key == PROFILE_AXIS or is_placed):
            raise UsageError(
                f'{axis.key!r} would change nothing. For an option write "--{axis.key}", '
                f"or put {{{axis.key}}} in the command line"
            )
    profile_keys = [*plan.overrides, *(axis.key for axis in plan.axes if axis.is_profile_key)]
    for key in profile_keys:
        field_for(key)
    # Our commands say for themselves whether --set needs --sim; a program would ignore it.
    if profile_keys and plan.is_program and not plan.has_profile:
        raise UsageError(f'{profile_keys[0]} needs the simulator; add sim = "s5000"')
