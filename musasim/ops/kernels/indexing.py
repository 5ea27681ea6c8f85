"""Gathers, and writing to a cache. Negative indices count from the end.

An index that is out of range gives zeros on a GPU, and an error on the simulator.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from musasim.interface.errors import CheckError, UsageError
from musasim.interface.kernel import Cost, In, Kernel, Out, Scalar
from musasim.ops.context import Context
from musasim.ops.dtypes import BOOL, INT32, INT64, Array, DType
from musasim.ops.kernels.layout import (
    SMALL,
    THREADS,
    around,
    as_bits,
    dense_strides,
    divisor,
    grid_for,
    index_type,
    merge_axes,
    pack_size,
    padded,
    require_like,
    strided,
    unroll_for,
)
from musasim.ops.kernels.source import DIVISOR, record, source, struct
from musasim.ops.kernels.walk import COMMON_RANK, SECTOR, make_walk, walk_axes, walk_type
from musasim.ops.tensor import Tensor

IMPLEMENTATION = "musasim-gather"
"""Each load waits for another, of its index."""
SCATTER = struct(
    packs=INT64, rows=INT64, outer=DIVISOR, length=DIVISOR, inner=DIVISOR, circular=BOOL
)


def gather(ctx: Context, out: Tensor, x: Tensor, indices: Tensor, axis: int) -> None:
    """The slices of `x` along `axis` that `indices` names, as `numpy.take`."""
    outer, extent, inner = around(x.shape, axis)
    _gather(ctx, out, x, indices, (outer, indices.size, inner), [extent], 0)


def gather_nd(ctx: Context, out: Tensor, x: Tensor, indices: Tensor, batch_dims: int = 0) -> None:
    """The last axis of `indices` holds coordinates along the axes that follow the batch axes."""
    stop = batch_dims + (indices.shape[-1] if indices.ndim else 0)
    batch = x.shape[:batch_dims]
    if not batch_dims < stop <= x.ndim or indices.shape[:-1][:batch_dims] != batch:
        raise UsageError(f"{indices} cannot index {x} after {batch_dims} batch axes")
    chosen = math.prod(indices.shape[batch_dims:-1])
    sizes = math.prod(batch), chosen, math.prod(x.shape[stop:])
    _gather(ctx, out, x, indices, sizes, x.shape[batch_dims:stop], chosen * indices.shape[-1])


def gather_elements(ctx: Context, out: Tensor, x: Tensor, indices: Tensor, axis: int) -> None:
    """As `numpy.take_along_axis`, but `indices` may be smaller than `x` along the other axes."""
    _, extent, stride = around(x.shape, axis)
    axis %= x.ndim
    if indices.ndim != x.ndim or any(
        indices.shape[other] > x.shape[other] for other in range(x.ndim) if other != axis
    ):
        raise UsageError(f"{indices} cannot index {x} along axis {axis}")
    require_like(out, indices.shape, x.dtype)
    if not _has_work(out, x, indices):
        return
    strides = [0 if other == axis else step for other, step in enumerate(dense_strides(x.shape))]
    extents, merged = merge_axes(out.shape, strides)
    rank = max(len(extents), COMMON_RANK)
    out, x = as_bits(out), as_bits(x)
    ctx.launch(
        _elements_kernel(x.dtype, indices.dtype, rank, index_type(out.size, x.size)),
        out,
        x,
        indices,
        make_walk(extents, merged, [0], rank),
        extent,
        stride,
        grid=grid_for(ctx.properties, out.size),
        block=THREADS,
    )


def tensor_scatter(
    ctx: Context,
    out: Tensor,
    cache: Tensor,
    update: Tensor,
    places: Tensor | None,
    axis: int,
    circular: bool,
) -> None:
    """The cache, with each sample's update written along `axis` from its place on."""
    if not out.size:
        return
    outer, length, inner = around(cache.shape, axis)
    pack = pack_size([out, cache, update], inner)
    scatter = record(
        SCATTER,
        packs=out.size // pack,
        rows=update.shape[axis],
        outer=divisor(outer // cache.shape[0]),
        length=divisor(length),
        inner=divisor(inner // pack),
        circular=circular,
    )
    out, cache, update = map(as_bits, (out, cache, update))
    kernel = _scatter_kernel(out.dtype, pack, index_type(out.size))
    grid = grid_for(ctx.properties, out.size // pack)
    ctx.launch(kernel, out, cache, update, places, scatter, grid=grid, block=THREADS)


def remap(ctx: Context, out: Tensor, x: Tensor, tables: Sequence[Array | None]) -> None:
    """Gather along each axis that has a table of coordinates, which must lie inside `x`."""
    # Neighbours without tables are one axis.
    axes: list[tuple[int, int, Array | None]] = []
    for extent, stride, table in zip(out.shape, dense_strides(x.shape), tables, strict=True):
        if table is None and axes and axes[-1][2] is None:
            extent *= axes.pop()[0]
        axes.append((extent, stride, table))
    rank = max(len(axes), COMMON_RANK)
    axes = padded(axes[::-1], rank, (1, 0, None))[::-1]
    index = index_type(out.size, x.size)
    joined = np.zeros(0, index)
    starts = []
    for _, _, table in axes:
        starts.append(-1 if table is None else joined.size)
        joined = joined if table is None else np.append(joined, table.astype(index))
    pack = pack_size([out, x], axes[-1][0]) if starts[-1] < 0 and out.size >= SMALL else 1
    out, x = as_bits(out), as_bits(x)
    kernel = _remap_kernel(x.dtype, pack, rank, index)
    layout = record(
        kernel.params[-1].dtype,
        count=out.size,
        extents=[divisor(extent) for extent, _, _ in axes],
        strides=[stride for _, stride, _ in axes],
        tables=starts,
    )
    grid = grid_for(ctx.properties, out.size // pack)
    ctx.launch(kernel, out, x, ctx.constant(joined), layout, grid=grid, block=THREADS)


def _has_work(out: Tensor, x: Tensor, indices: Tensor) -> bool:
    if indices.dtype not in (INT32, INT64):
        raise UsageError(f"indices are int32 or int64, not {indices.dtype}")
    if out.size and not x.size:
        raise UsageError(f"{x} is empty, so no index can lie inside it")
    return out.size > 0


def _gather(
    ctx: Context,
    out: Tensor,
    x: Tensor,
    indices: Tensor,
    sizes: tuple[int, int, int],
    extents: Sequence[int],
    index_step: int,
) -> None:
    _, chosen, inner = sizes
    require_like(out.reshape(sizes), sizes, x.dtype)
    if not _has_work(out, x, indices):
        return
    pack = pack_size([out, x], inner) if out.size >= SMALL else 1
    packs = out.size // pack
    unroll = unroll_for(ctx.properties, packs, pack * x.dtype.itemsize)
    out, x = as_bits(out), as_bits(x)
    index = index_type(out.size, x.size, indices.size)
    is_long = unroll > 1 and inner >= 2 * THREADS * pack
    kernel = _gather_kernel(x.dtype, indices.dtype, len(extents), pack, unroll, is_long, index)
    lookup = record(
        kernel.params[-1].dtype,
        packs=packs,
        inner=divisor(inner // pack),
        chosen=divisor(chosen),
        index_step=index_step,
        extents=list(extents),
    )
    grid = grid_for(ctx.properties, packs, THREADS * unroll)
    ctx.launch(kernel, out, x, indices, lookup, grid=grid, block=THREADS)


def require_inside(indices: Array, first: int, stop: int) -> None:
    """For twins, which report what a GPU lets pass."""
    for index in (int(indices.min()), int(indices.max())):
        if not first <= index < stop:
            message = f"index {index} lies outside an axis of {stop} elements; fix the indices"
            raise CheckError(f"out of bounds: {message}", "out of bounds")


def _inside(indices: Array, extent: int) -> Array:
    """The indices as int64, counted from the start."""
    require_inside(indices, -extent, extent)
    return np.asarray(indices.astype(INT64) % extent)


def _fetched(pieces: int, nbytes: int, available: int) -> int:
    """Bytes read for scattered pieces: whole sectors, but nothing twice."""
    return min(pieces * max(nbytes, SECTOR), available)


@functools.cache
def _gather_kernel(
    dtype: DType, position: DType, depth: int, pack: int, unroll: int, is_long: bool, index: DType
) -> Kernel:
    def twin(out: Array, x: Array, indices: Array, lookup: Any) -> None:
        chosen, inner = int(lookup["chosen"]["value"]), int(lookup["inner"]["value"]) * pack
        extents = lookup["extents"].tolist()
        coordinates = indices.reshape(-1, chosen, depth)
        rows = np.arange(out.size // (chosen * inner))[:, None]
        for axis, extent in enumerate(extents):
            rows = rows * extent + _inside(coordinates[..., axis], extent)
        np.take(x.reshape(-1, inner), rows.ravel(), 0, out.reshape(-1, inner), "clip")

    def cost(out: Any, x: Any, indices: Any, lookup: Any) -> Cost:
        row = int(lookup["inner"]["value"]) * pack * dtype.itemsize
        read = _fetched(out.nbytes // row, row, x.nbytes)
        return Cost(bytes=out.nbytes + indices.nbytes + read, implementation=IMPLEMENTATION)

    lookup = struct(
        packs=INT64, inner=DIVISOR, chosen=DIVISOR, index_step=INT64, extents=(INT64, depth)
    )
    text = source(
        "gather.mu",
        T=dtype,
        Position=position,
        Index=index,
        Lookup=lookup,
        DEPTH=depth,
        PACK=pack,
        UNROLL=unroll,
        LONG=is_long,
        THREADS=THREADS,
    )
    return Kernel("gather", [Out(dtype), In(dtype), In(position), Scalar(lookup)], text, twin, cost)


@functools.cache
def _elements_kernel(dtype: DType, position: DType, rank: int, index: DType) -> Kernel:
    def twin(out: Array, x: Array, indices: Array, walk: Any, extent: int, stride: int) -> None:
        extents, (strides,), _ = walk_axes(walk)
        at = _inside(indices, int(extent)).reshape(extents) * stride
        for coordinates, step in zip(np.indices(extents, sparse=True), strides, strict=True):
            at += coordinates * step
        out[:] = x[at.ravel()]

    def cost(out: Any, x: Any, indices: Any, *_: Any) -> Cost:
        read = _fetched(out.nbytes // dtype.itemsize, dtype.itemsize, x.nbytes)
        return Cost(bytes=out.nbytes + indices.nbytes + read, implementation=IMPLEMENTATION)

    walk = walk_type(1, rank)
    text = source("gather_elements.mu", T=dtype, Position=position, Index=index, Walk=walk)
    params = [Out(dtype), In(dtype), In(position), Scalar(walk), Scalar(INT64), Scalar(INT64)]
    return Kernel("gather_elements", params, text, twin, cost)


@functools.cache
def _scatter_kernel(dtype: DType, pack: int, index: DType) -> Kernel:
    def twin(out: Array, cache: Array, update: Any, places: Any, scatter: Any) -> None:
        outer, length, inner = (int(scatter[key]["value"]) for key in ("outer", "length", "inner"))
        out[:] = cache
        if update is None:
            return
        samples = out.reshape(-1, outer, length, inner * pack)
        for number, new in enumerate(update.reshape(len(samples), outer, -1, inner * pack)):
            rows = np.arange(scatter["rows"]) + (0 if places is None else places[number])
            if not scatter["circular"]:
                require_inside(rows, 0, length)
            samples[number][:, rows % length] = new

    params = [Out(dtype), In(dtype), In(dtype), In(INT64), Scalar(SCATTER)]
    text = source("tensor_scatter.mu", T=dtype, Index=index, Scatter=SCATTER, PACK=pack)
    return Kernel("tensor_scatter", params, text, twin, lambda out, *_: Cost(bytes=2 * out.nbytes))


@functools.cache
def _remap_kernel(dtype: DType, pack: int, rank: int, index: DType) -> Kernel:
    def twin(out: Array, x: Array, tables: Array, axes: Any) -> None:
        extents = axes["extents"]["value"].tolist()
        picked = {
            axis: tables[start : start + extents[axis]]
            for axis, start in enumerate(axes["tables"])
            if start >= 0
        }
        reach = [picked[axis].max() + 1 if axis in picked else n for axis, n in enumerate(extents)]
        values = strided(x, reach, axes["strides"].tolist())
        for axis in reversed(picked):
            values = np.take(values, picked[axis], axis)
        out[:] = values.ravel()

    def cost(out: Any, x: Any, *_: Any) -> Cost:
        read = _fetched(out.nbytes // (pack * dtype.itemsize), pack * dtype.itemsize, x.nbytes)
        return Cost(bytes=out.nbytes + read, implementation=IMPLEMENTATION)

    axes = struct(count=INT64, extents=(DIVISOR, rank), strides=(INT64, rank), tables=(INT64, rank))
    text = source("remap.mu", T=dtype, Index=index, Axes=axes, PACK=pack)
    return Kernel("remap", [Out(dtype), In(dtype), In(index), Scalar(axes)], text, twin, cost)
