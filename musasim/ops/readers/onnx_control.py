"""Branches, loops and sequences. All are settled when a model is planned, and leave only steps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from musasim.interface.errors import UsageError, require_range
from musasim.ops.dtypes import INT64
from musasim.ops.graph import Graph
from musasim.ops.limits import LONGEST_LIST, MOST_REPEATS
from musasim.ops.operators.checks import one_axis
from musasim.ops.operators.movement import concat, slice_, split, squeeze, stack
from musasim.ops.readers.lists import number, numbers
from musasim.ops.readers.onnx_table import means
from musasim.ops.registry import Operand
from musasim.ops.values import Value, constant

Items: TypeAlias = tuple[Operand, ...]


@dataclass(frozen=True)
class Subgraph:
    graph: Graph
    parameters: Sequence[str]
    captured: Sequence[str]
    """The values that it reads from the graphs around it."""

    def trace(self, outer: Mapping[str, Value], *arguments: Value) -> list[Value]:
        given = {name: outer[name] for name in self.captured}
        return self.graph.trace(given | dict(zip(self.parameters, arguments, strict=True)))


def branch(
    outer: Mapping[str, Value], condition: Value, *, then_branch: Subgraph, else_branch: Subgraph
) -> list[Value]:
    return (then_branch if number(condition) else else_branch).trace(outer)


def loop(
    outer: Mapping[str, Value], trips: Value | None, go: Value | None, *state: Value, body: Subgraph
) -> list[Operand]:
    """Unrolled. It gives the last state, then the body's other outputs from every turn."""
    condition, size = go or constant(True), len(state)
    most = MOST_REPEATS + 1 if trips is None else number(trips)
    turns: list[list[Value]] = []
    while len(turns) < most and number(condition):
        if len(turns) == MOST_REPEATS:
            raise UsageError(f"it repeats more often than the limit of {MOST_REPEATS}")
        condition, *results = body.trace(outer, constant(len(turns), INT64), condition, *state)
        state = tuple(results[:size])
        turns.append(results[size:])
    if turns or len(body.graph.outputs) == 1 + size:
        return [*state, *(stack(parts, 0) for parts in zip(*turns, strict=True))]
    # Only the body knows the shapes that it would have given.
    unused = body.trace(outer, constant(0, INT64), condition, *state)[1 + size :]
    return [*state, *(slice_(stack([part], 0), [0], [0]) for part in unused)]


CONTROL: dict[str, Any] = {"If": branch, "Loop": loop}


@means("SequenceConstruct", "SequenceEmpty")
def _construct(*items: Value, dtype: int = 0) -> list[Items]:
    return [items]


@means("SplitToSequence")
def _split(
    x: Value, sizes: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Items]:
    if sizes is not None and sizes.ndim:
        return [tuple(split(x, numbers(sizes), axis))]
    starts = range(0, x.shape[one_axis(axis, x.ndim)], 1 if sizes is None else number(sizes))
    require_range("the number of parts", len(starts), 0, LONGEST_LIST)
    parts = (slice_(x, [start], [start + starts.step], [axis]) for start in starts)
    return [tuple(part if sizes or keepdims else squeeze(part, axis) for part in parts)]


@means("SequenceAt")
def _at(items: Items, place: Value) -> list[Operand]:
    return [items[number(place)]]


@means("SequenceInsert")
def _insert(items: Items, item: Value, place: Value | None = None) -> list[Items]:
    index = len(items) if place is None else number(place)
    require_range("the position", index, -len(items), len(items))
    return [(*items[:index], item, *items[index:])]


@means("SequenceLength")
def _length(items: Items) -> Operand:
    return constant(len(items), INT64)


@means("ConcatFromSequence")
def _join(items: Items, *, axis: int, new_axis: int = 0) -> Operand:
    return stack(items, axis) if new_axis else concat(items, axis)
