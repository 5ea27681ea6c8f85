"""What a model's earlier plans were tuned to, which its plans for other shapes take over."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

# Within this factor of a tuned size, the same kernel is taken to be the fastest...
MAX_SAME_RATIO = 2
# ...and past this one, the kernels compiled for it are no longer good enough.
MAX_RATIO = 8


@dataclass(frozen=True)
class Outline:
    """A problem, with what may change from one input to the next set apart."""

    structure: Hashable
    widths: tuple[int, ...]
    """The extents that weights usually fix."""
    rows: int

    def ratios(self, other: Outline) -> tuple[float, float]:
        """By what factor the two differ in their widths, and in their rows."""
        widths = math.prod(map(_ratio, self.widths, other.widths))
        return widths, _ratio(self.rows, other.rows)


@dataclass(frozen=True)
class Tuned:
    outline: Outline
    best: str
    compiled: frozenset[str]
    """The candidates that were run, and were right."""


def nearest(history: Iterable[Tuned], outline: Outline) -> Tuned | None:
    """A layer's own earlier tuning, if it has any, is not passed over for another layer's."""
    alike = [tuned for tuned in history if tuned.outline.structure == outline.structure]
    alike = [tuned for tuned in alike if tuned.outline.widths == outline.widths] or alike
    near = (tuned for tuned in alike if max(outline.ratios(tuned.outline)) <= MAX_RATIO)
    return min(near, key=lambda tuned: outline.ratios(tuned.outline), default=None)


def _ratio(a: int, b: int) -> float:
    return max(a, b, 1) / max(min(a, b), 1)
