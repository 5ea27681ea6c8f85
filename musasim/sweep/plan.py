"""What a sweep runs: a command, and the axes of its grid."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

PROFILE_AXIS = "sim"
# The results' own columns.
RESERVED = ("status", "error", "simulated")
USUAL_METRICS = (
    *("busbw_gb_s", "bandwidth", "gbps", "median", "mean", "value", "time_us"),
    *("output_tokens_per_s", "tokens_per_s_per_gpu"),
)
PLACEHOLDER = re.compile(r"\{\{[\w.-]+\}\}|\{([^{}]+)\}")

Value = str | bool | int | float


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
class SweepPlan:
    title: str
    path: Path
    """The sweep file."""
    words: tuple[str, ...]
    is_program: bool
    sim: str | None
    overrides: Mapping[str, Value]
    axes: tuple[Axis, ...]
    metric: str | None
    timeout: float
    workloads: Sequence[str] | None = None
    """Names of axes, where the file lists them."""
    baseline: Mapping[str, str] = field(default_factory=dict)
    """The values that the file gives, by the name of their axis."""

    @property
    def folder(self) -> Path:
        """Where points run."""
        return self.path.resolve().parent

    def points(self) -> list[dict[str, Value]]:
        names = [axis.name for axis in self.axes]
        combinations = product(*(axis.values for axis in self.axes))
        return [dict(zip(names, values, strict=True)) for values in combinations]

    @property
    def has_profile(self) -> bool:
        return self.sim is not None or bool(self.varied_profiles)

    @property
    def varied_profiles(self) -> list[str]:
        """The ways in which the grid picks each point's profile."""
        placed = any(f"{{{PROFILE_AXIS}}}" in word for word in self.words)
        named = [] if self.is_program else option_values(self.words, "--sim")[1]
        keys = [axis.key for axis in self.axes]
        axes = [PROFILE_AXIS] * (not (placed and named)) + ["--sim"] * (not self.is_program)
        return [*(f"--sim {text}" for text in named), *(key for key in axes if key in keys)]


def option_values(words: Iterable[str], option: str) -> tuple[list[str], list[str]]:
    """A command line without that option, and the option's values."""
    rest: list[str] = []
    values: list[str] = []
    for word in (remaining := iter(words)):
        if word.startswith(f"{option}="):
            values.append(word.partition("=")[2])
        elif word == option and (value := next(remaining, None)) is not None:
            values.append(value)
        else:
            rest.append(word)
    return rest, values


def as_text(value: object) -> str:
    """A value as a command line or a label has it."""
    return str(value).lower() if isinstance(value, bool) else str(value)
