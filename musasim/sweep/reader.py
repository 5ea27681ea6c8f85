"""Reads a sweep file, and refuses its mistakes before any point runs."""

from __future__ import annotations

import math
import os
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from musasim.checks import require_names, suggestion
from musasim.hardware.loader import built_in_names, set_once
from musasim.hardware.mistakes import refuse_misspelling
from musasim.hardware.schema import field_for
from musasim.hardware.toml import convert, error_context, read_toml
from musasim.hardware.units import parse_quantity
from musasim.interface.errors import UsageError
from musasim.sweep.plan import (
    PLACEHOLDER,
    PROFILE_AXIS,
    RESERVED,
    USUAL_METRICS,
    Axis,
    SweepPlan,
    Value,
    as_text,
    option_values,
)

FORMAT = 1
MAX_POINTS = 100_000
MAX_AXES = 64
MAX_COMMAND_CHARACTERS = 200_000_000
"""Characters in the command lines and settings of all points together."""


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
    workloads: list[str] | None = None
    baseline: dict[str, Any] = {}


class _Range(msgspec.Struct, forbid_unknown_fields=True):
    first: int | float = msgspec.field(name="from")
    last: int | float = msgspec.field(name="to")
    step: int | float | None = None
    factor: int | float | None = None


def load_plan(
    path: Path,
    commands: Collection[str],
    sim: str | None = None,
    overrides: Mapping[str, object] | None = None,
) -> SweepPlan:
    """`commands` are the names that `command` may start with. The rest go over the file's own."""
    document = read_toml(path, FORMAT)
    with error_context(path):
        file: _File = convert(document, _File)
        words, fixed_sim = _words(file, commands)
        grid = list(_flatten(file.grid))
        if len(grid) > MAX_AXES:
            raise UsageError(f"its grid has more keys than the limit of {MAX_AXES}")
        settings = {**set_once(_flatten(file.set)), **(overrides or {})}
        axes = tuple(_axis(key, values) for key, values in grid)
        plan = SweepPlan(
            title=file.title or path.stem,
            path=path,
            words=words,
            is_program=file.program is not None,
            sim=_absolute_profile(sim) or fixed_sim,
            overrides={key: _value(key, value) for key, value in settings.items()},
            axes=axes,
            metric=file.metric,
            timeout=_seconds(file.timeout),
            workloads=file.workloads and [_named(axes, key).name for key in file.workloads],
            baseline=dict(_baseline(_named(axes, k), v) for k, v in _flatten(file.baseline)),
        )
        if not plan.has_profile:
            plan = replace(plan, sim=_absolute_profile(os.environ.get("MUSASIM_SIM")))
        _check(plan)
    return plan


def _absolute_profile(sim: str | None) -> str | None:
    """A profile that the shell named is found from its folder, and not from the sweep file's."""
    if not sim or sim in built_in_names():
        return sim or None
    return str(Path(os.path.expanduser(sim)).absolute())  # noqa: PTH111 - this one never raises


def _words(file: _File, commands: Collection[str]) -> tuple[tuple[str, ...], str | None]:
    """The command line, and the profile that it or the file names for every point."""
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
        return tuple(words), file.sim
    if words[0] not in [name.split()[0] for name in commands] and "{" not in words[0]:
        hint = suggestion(words[0], commands)
        raise UsageError(f"unknown command {words[0]!r}. {hint} Your own goes under `program`.")
    rest, named = option_values(words, "--sim")
    if any(map(PLACEHOLDER.search, named)):
        return tuple(words), file.sim
    if len(profiles := sorted({*named, *filter(None, [file.sim])})) > 1:
        raise UsageError(f"it names the profiles {' and '.join(profiles)}; keep one")
    return tuple(rest), profiles[0] if profiles else None


def _flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads an unquoted dotted key as nested tables."""
    for name, entry in table.items():
        if isinstance(entry, dict) and entry and not entry.keys() & {"from", "to", "step"}:
            yield from _flatten(entry, f"{prefix}{name}.")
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


def _named(axes: Sequence[Axis], key: str) -> Axis:
    for axis in axes:
        if key in (axis.key, axis.name):
            return axis
    raise UsageError(f"the grid has no key {key!r}. {suggestion(key, [axis.key for axis in axes])}")


def _baseline(axis: Axis, given: object) -> tuple[str, str]:
    """The axis's name, and that value as the grid spells it."""
    meaning = field_for(axis.key).parse if axis.is_profile_key else as_text
    for value in axis.values:
        if meaning(value) == meaning(_value(axis.key, given)):
            return axis.name, as_text(value)
    raise UsageError(f"the baseline's {axis.key} is {given}, which is not in the grid; add it")


def _steps(key: str, table: dict[str, Any]) -> list[int | float]:
    example = f"{key}: write a range as {{from = 1, to = 64, factor = 2}}, or with a step"
    with error_context(key):
        require_names("key", table, _Range.__struct_encode_fields__)
    try:
        span = msgspec.convert(table, _Range)
    except msgspec.ValidationError:
        units = 'It takes plain numbers; list quantities, as in ["100 Gb/s", "200 Gb/s"]'
        raise UsageError(f"{example}. {units}") from None
    step = 1 if span.step is None else span.step
    grows = step > 0 if span.factor is None else span.factor > 1 and span.first > 0
    if not grows or math.isnan(span.last) or None not in (span.step, span.factor):
        raise UsageError(example)
    values: list[int | float] = []
    value = span.first
    while value <= span.last:
        values.append(value)
        if len(values) > MAX_POINTS or not math.isfinite(span.last):
            raise UsageError(f"{key} has more values than the limit of {MAX_POINTS:,} points")
        value = value * span.factor if span.factor else value + step
        if isinstance(value, float):
            value = float(f"{value:.12g}")
    return values


def _seconds(timeout: str | float) -> float:
    seconds = parse_quantity(timeout, "time") if isinstance(timeout, str) else timeout
    if not seconds > 0:
        raise UsageError('timeout must be more than 0, as in "10 min"')
    return seconds


def _check(plan: SweepPlan) -> None:
    if not plan.axes:
        raise UsageError('add a [grid], with a line such as "nic.link_rate" = ["200 Gb/s", ...]')
    count = math.prod(len(axis.values) for axis in plan.axes)
    if count > MAX_POINTS:
        raise UsageError(f"its {count:,} points are more than the limit of {MAX_POINTS:,}")
    line = " ".join(plan.words)
    longest = (max(len(as_text(value)) for value in axis.values) for axis in plan.axes)
    size = len(line) + len(repr(plan.overrides)) + (line.count("{") + 1) * sum(longest)
    if size * count > MAX_COMMAND_CHARACTERS:
        raise UsageError(
            f"its points' command lines pass the limit of {MAX_COMMAND_CHARACTERS:,} characters"
        )
    _check_names(plan)
    profile_keys = [*plan.overrides, *(axis.key for axis in plan.axes if axis.is_profile_key)]
    for key in profile_keys:
        field_for(key)
        if profile_keys.count(key) > 1:
            raise UsageError(f"{key} is in the grid, and is also set for every point; keep one")
    if len(profiles := [*plan.varied_profiles, *filter(None, [plan.sim])]) > 1:
        raise UsageError(f"it takes the profile from {' and from '.join(profiles)}; keep one")
    # Our commands say for themselves whether --set needs --sim; a program would ignore it.
    if profile_keys and plan.is_program and not plan.has_profile:
        raise UsageError(f'{profile_keys[0]} needs the simulator; add sim = "s5000"')
    if plan.metric and not plan.is_program:
        refuse_misspelling("metric", plan.metric, [*USUAL_METRICS, "algbw_gb_s", "in_place_us"])


def _check_names(plan: SweepPlan) -> None:
    names, keys = [axis.name for axis in plan.axes], [axis.key for axis in plan.axes]
    for word in plan.words:
        # A program's argument may be code, or a shell's ${VARIABLE}, whose braces are its own.
        is_code = plan.is_program and re.search(r"""[\s'"$()]""", word)
        for name in PLACEHOLDER.findall(word):
            if name not in keys and re.fullmatch(r"[^\W\d][\w.-]*", name) and not is_code:
                raise UsageError(
                    f"the grid has no values for {{{name}}}. {suggestion(name, keys)} "
                    f"For the braces themselves write {{{{{name}}}}}."
                )
    for axis in plan.axes:
        if names.count(axis.name) > 1 or axis.name in (*RESERVED, ""):
            raise UsageError(f"the column name {axis.name!r} is taken; use another {{placeholder}}")
        is_placed = any(f"{{{axis.key}}}" in word for word in plan.words)
        if not (axis.is_option or axis.is_profile_key or axis.key == PROFILE_AXIS or is_placed):
            refuse_misspelling("grid key", axis.key, [PROFILE_AXIS])
            raise UsageError(
                f'{axis.key!r} would change nothing. For an option write "--{axis.key}", '
                f"or put {{{axis.key}}} in the command line"
            )
