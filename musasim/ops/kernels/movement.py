"""Data movement: strided copies, and what is made of them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from musasim.interface.errors import UsageError
from musasim.interface.kernel import Cost, In, Kernel, Out, Scalar
from musasim.ops.context import Context
from musasim.ops.dtypes import BOOL, INT64, Array, DType, convert
from musasim.ops.kernels.expr import Number, apply, operand, select
from musasim.ops.kernels.indexing import remap
from musasim.ops.kernels.layout import (
    SMALL,
    THREADS,
    View,
    as_bits,
    ceil_div,
    divisor,
    grid_for,
    index_type,
    merge_axes,
    pack_size,
    require_like,
    strided,
)
from musasim.ops.kernels.lines import MIN_RAGGED_PACKS
from musasim.ops.kernels.pointwise import elementwise
from musasim.ops.kernels.source import DIVISOR, record, source, struct
from musasim.ops.kernels.walk import make_walk, walk_axes, walk_type
from musasim.ops.keywords import require_known
from musasim.ops.tensor import Tensor

PAD_MODES = ("constant", "reflect", "edge", "wrap")
# Narrower planes would leave most of a tile's threads idle.
MIN_TRANSPOSE_EXTENT = 12
PLANE = struct(
    rows=INT64,
    columns=INT64,
    x_size=INT64,
    x_row=INT64,
    out_column=INT64,
    tiles=(DIVISOR, 2),
    rows_first=BOOL,
)


def copy(ctx: Context, destination: Tensor | View, source: Tensor | View) -> None:
    """Copy between views of one type that do not overlap. The source broadcasts."""
    require_like(destination, destination.shape, source.dtype)
    to, origin = (
        View(as_bits(view.tensor), view.shape, view.strides, view.offset)
        for view in (View.of(destination), View.of(source).broadcast_to(destination.shape))
    )
    # In the destination's order, so that writes run along memory.
    order = sorted(range(len(to.shape)), key=lambda axis: -abs(to.strides[axis]))
    to, origin = to.permute(order), origin.permute(order)
    extents, (to_strides, strides) = merge_axes(to.shape, to.strides, origin.strides)
    if to.size >= SMALL and to_strides[-1] == 1 and abs(strides[-1]) > 1 and 1 in strides:
        dense = strides.index(1)
        if min(extents[-1], extents[dense]) >= MIN_TRANSPOSE_EXTENT:
            to = View(to.tensor, tuple(extents), tuple(to_strides), to.offset)
            origin = View(origin.tensor, tuple(extents), tuple(strides), origin.offset)
            _transpose(ctx, to, origin, dense)
            return
    elementwise(ctx, to, operand(0, to.dtype), [origin])


def fill(ctx: Context, out: Tensor | View, value: Number | Array) -> None:
    if out.size:
        copy(ctx, out, ctx.constant(convert(np.asarray(value), out.dtype).reshape(())))


def raster(ctx: Context, out: Tensor, regions: Sequence[tuple[View, View]]) -> None:
    """Zeros, then for each region in turn a copy to a view of `out` from a view of a source."""
    fill(ctx, out, 0)
    for destination, origin in regions:
        copy(ctx, destination, origin)


def pad(
    ctx: Context,
    out: Tensor,
    x: Tensor,
    starts: Sequence[int],
    ends: Sequence[int],
    *,
    mode: str = "constant",
    value: Number | Array = 0,
) -> None:
    """Add elements before and after each axis. Negative counts crop, before anything is added."""
    require_known("unknown padding mode", [mode], PAD_MODES)
    axes = list(zip(x.shape, starts, ends, strict=True))
    require_like(out, [sum(axis) for axis in axes], x.dtype)
    kept = [range(max(-start, 0), extent + min(end, 0)) for extent, start, end in axes]
    if not out.size:
        return
    if mode != "constant":
        if not all(kept):
            raise UsageError(f"{mode} padding needs elements to repeat, but {x} has none left")
        tables = [
            np.pad(np.arange(inside.start, inside.stop), (max(start, 0), max(end, 0)), mode)  # type: ignore[call-overload]
            if start or end
            else None
            for inside, (_, start, end) in zip(kept, axes, strict=True)
        ]
        remap(ctx, out, x, tables)
        return
    if max([*starts, *ends], default=0) > 0:
        fill(ctx, out, value)
    if all(kept):
        to, origin = View.of(out), View.of(x)
        for axis, inside in enumerate(kept):
            to = to.slice(axis, max(starts[axis], 0), len(inside))
            origin = origin.slice(axis, inside.start, len(inside))
        copy(ctx, to, origin)


def trilu(ctx: Context, out: Tensor, x: Tensor, k: int, *, upper: bool) -> None:
    """Keep the elements on and above diagonal `k`, or on and below it; the rest become 0."""
    if x.ndim < 2:
        raise UsageError(f"a triangle needs two axes or more, but got {x}")
    require_like(out, x.shape, x.dtype)
    if not out.size:
        return
    rows, columns = x.shape[-2:]
    index = index_type(rows + columns)
    diagonal = np.arange(rows, dtype=index)[:, None] + max(-rows, min(int(k), columns))
    inputs = [as_bits(x), ctx.constant(np.arange(columns, dtype=index)), ctx.constant(diagonal)]
    keep = apply("greater_equal" if upper else "less_equal", operand(1, index), operand(2, index))
    elementwise(ctx, as_bits(out), select(keep, operand(0, inputs[0].dtype), 0), inputs)


class _Side(NamedTuple):
    pack: int
    early: int = 0
    """The multiple that a line of a tile is moved back to start at, or 0 if it stays."""


def _side(view: View, packs: int, length: int, *jumps: int) -> _Side:
    """For lines that are best started at a multiple of so many packs."""
    widest = pack_size([view.tensor])
    unit = math.gcd(packs * widest, length, view.offset, *jumps)
    if unit < packs * widest and length >= MIN_RAGGED_PACKS * widest > MIN_RAGGED_PACKS:
        return _Side(widest, packs * widest)
    return _Side(math.gcd(unit, widest))


def _transpose(ctx: Context, to: View, origin: View, dense: int) -> None:
    """`to` is dense along its last axis, the plane's rows; `origin` along `dense`, its columns."""
    rows, columns = to.shape[-1], to.shape[dense]
    others = [axis for axis in range(len(to.shape) - 1) if axis != dense]
    extents = [to.shape[axis] for axis in others]
    strides = [[view.strides[axis] for axis in others] for view in (to, origin)]
    sides = (
        _side(origin, 1, columns, origin.strides[-1], *strides[1]),
        _side(to, 2, rows, to.strides[dense], *strides[0]),
    )
    tile = 32 if to.dtype.itemsize == 8 else 64
    rank = max(len(others), 2)
    walk = make_walk(extents, strides, [to.offset, origin.offset], rank)
    row_tiles = ceil_div(rows + max(sides[1].early - 1, 0), tile)
    column_tiles = ceil_div(columns, tile)
    plane = record(
        PLANE,
        rows=rows,
        columns=columns,
        x_size=origin.tensor.size,
        x_row=origin.strides[-1],
        out_column=to.strides[dense],
        # The shorter side goes first, so that blocks that run together cover whole lines of it.
        tiles=[divisor(count) for count in sorted([row_tiles, column_tiles])],
        rows_first=row_tiles < column_tiles,
    )
    index = index_type(to.size, to.tensor.size, origin.tensor.size)
    ctx.launch(
        _transpose_kernel(to.dtype, sides, tile, rank, index),
        to.tensor,
        origin.tensor,
        walk,
        plane,
        grid=grid_for(ctx.properties, int(walk["count"]) * row_tiles * column_tiles, 1),
        block=THREADS,
    )


@functools.cache
def _transpose_kernel(
    dtype: DType, sides: tuple[_Side, _Side], tile: int, rank: int, index: DType
) -> Kernel:
    def twin(out: Array, x: Array, walk: Any, plane: Any) -> None:
        extents, (to_strides, strides), (to_offset, offset) = walk_axes(walk)
        shape = [*extents, plane["columns"], plane["rows"]]
        to = strided(out, shape, [*to_strides, plane["out_column"], 1], to_offset)
        to[...] = strided(x, shape, [*strides, 1, plane["x_row"]], offset)

    def cost(out: Any, x: Any, walk: Any, plane: Any) -> Cost:
        return Cost(
            bytes=2 * dtype.itemsize * int(walk["count"] * plane["rows"] * plane["columns"]),
            implementation="musasim-transpose",
        )

    walk = walk_type(2, rank)
    text = source(
        "transpose.mu",
        T=dtype,
        Index=index,
        Walk=walk,
        Plane=PLANE,
        READ_PACK=sides[0].pack,
        MARGIN=sides[0].early,
        WRITE_PACK=sides[1].pack,
        HALO=sides[1].early,
        TILE=tile,
        THREADS=THREADS,
    )
    params = [Out(dtype), In(dtype), Scalar(walk), Scalar(PLANE)]
    return Kernel("transpose", params, text, twin, cost)
