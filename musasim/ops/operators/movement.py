"""Operators that only move data. In a plan most become strides for the kernel that reads them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from musasim.interface.errors import UsageError
from musasim.ops import kernels
from musasim.ops.context import Context
from musasim.ops.dtypes import Shape
from musasim.ops.kernels.layout import View, dense_strides, merge_axes
from musasim.ops.kernels.movement import PAD_MODES
from musasim.ops.limits import MAX_AXES, MAX_RESAMPLED_AXIS
from musasim.ops.operators import checks
from musasim.ops.registry import Infer, Operand, OperandLike, Operator, as_operand, builtin
from musasim.ops.tensor import Tensor
from musasim.ops.values import Spec


def _view_operator(infer: Infer) -> Callable[[Callable[..., View | None]], Operator]:
    def define(view: Callable[..., View | None]) -> Operator:
        def launch(context: Context, out: Tensor, x: Tensor, **attributes: Any) -> None:
            if out.size:
                source = view(View.of(x), **attributes)
                assert source is not None
                kernels.copy(context, out, source)

        return Operator(view.__name__.lower(), infer, launch, view=view)

    return define


@_view_operator(lambda x, shape: (shape, x.dtype))
def RESHAPE(x: View, shape: Shape) -> View | None:
    """None if the new shape joins axes that do not follow each other in memory."""
    if not x.size:
        return View(x.tensor, shape, dense_strides(shape))
    extents, (steps,) = merge_axes(x.shape, x.strides)
    runs = zip(extents, steps, strict=True)
    left, step = 1, 0
    strides = []
    for extent in shape:
        if left == 1 and extent > 1:
            left, step = next(runs)
        if left % extent:
            return None
        left //= extent
        strides.append(left * step)
    return View(x.tensor, shape, tuple(strides), x.offset)


@_view_operator(lambda x, perm: ([x.shape[axis] for axis in perm], x.dtype))
def TRANSPOSE(x: View, perm: Shape) -> View:
    return x.permute(perm)


@_view_operator(lambda x, ranges: ([len(indices) for indices in ranges], x.dtype))
def SLICE(x: View, ranges: tuple[range, ...]) -> View:
    for axis, indices in enumerate(ranges):
        x = x.slice(axis, indices.start, len(indices), indices.step)
    return x


@_view_operator(lambda x, shape: (shape, x.dtype))
def EXPAND(x: View, shape: Shape) -> View:
    return x.broadcast_to(shape)


@_view_operator(lambda x, shape, **_: (shape, x.dtype))
def STRIDED(x: View, shape: Shape, strides: Shape, offset: int) -> View | None:
    """Any view of a dense tensor's elements, for passes. None if the input is not dense."""
    is_dense = merge_axes(x.shape, x.strides)[1] == [[1]]
    return View(x.tensor, shape, strides, x.offset + offset) if is_dense else None


VIEW_OPERATORS = (RESHAPE, TRANSPOSE, SLICE, EXPAND)


def reshape(x: OperandLike, shape: Iterable[int]) -> Operand:
    """One extent may be -1."""
    x, given = as_operand(x), checks.whole_numbers(shape)
    rest = math.prod(extent for extent in given if extent != -1)
    found = tuple(x.size // rest if extent == -1 and rest else extent for extent in given)
    if given.count(-1) > 1 or min(found, default=0) < 0 or math.prod(found) != x.size:
        raise UsageError(f"the shape {list(x.shape)} cannot become {list(given)}")
    return x if found == x.shape else RESHAPE.result(x, shape=found)


def flatten(x: OperandLike, axis: int = 1) -> Operand:
    """Two axes: all before `axis`, and the rest."""
    x = as_operand(x)
    axis = axis if axis == x.ndim else checks.one_axis(axis, x.ndim)
    return reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def squeeze(x: OperandLike, axes: int | Iterable[int] | None = None) -> Operand:
    """Drop these axes of extent 1, by default all such."""
    x = as_operand(x)
    ones = [axis for axis, extent in enumerate(x.shape) if extent == 1]
    dropped = checks.some_axes(ones if axes is None else axes, x.ndim)
    if not set(dropped) <= set(ones):
        raise UsageError(f"the axes {list(dropped)} of {list(x.shape)} are not all of extent 1")
    return reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in dropped])


def unsqueeze(x: OperandLike, axes: int | Iterable[int]) -> Operand:
    """`axes` are the new axes' places in the result."""
    x, given = as_operand(x), checks.whole_numbers(axes)
    rank = x.ndim + len(given)
    added, kept = set(checks.some_axes(given, rank)), iter(x.shape)
    return reshape(x, [1 if axis in added else next(kept) for axis in range(rank)])


def transpose(x: OperandLike, perm: Iterable[int] | None = None) -> Operand:
    """By default the axes are reversed."""
    x = as_operand(x)
    order = checks.some_axes(range(x.ndim)[::-1] if perm is None else perm, x.ndim)
    if len(order) != x.ndim:
        raise UsageError(f"{list(order)} is not an order of the axes of {list(x.shape)}")
    return x if order == tuple(range(x.ndim)) else TRANSPOSE.result(x, perm=order)


def matrix_transpose(x: Operand) -> Operand:
    """Swap the last two axes. A vector stays as it is."""
    return transpose(x, (*range(x.ndim - 2), -1, -2)) if x.ndim > 1 else x


def channels_last_order(rank: int) -> Shape:
    return 0, *range(2, rank), 1


def to_channels_last(x: Operand) -> Operand:
    return transpose(x, channels_last_order(x.ndim)) if x.ndim > 2 else x


def to_channels_first(x: Operand) -> Operand:
    return transpose(x, (0, -1, *range(1, x.ndim - 1))) if x.ndim > 2 else x


def slice_(
    x: OperandLike,
    starts: Iterable[int],
    ends: Iterable[int],
    axes: Iterable[int] | None = None,
    steps: Iterable[int] | None = None,
) -> Operand:
    """Negative bounds count from the end, and all are clamped."""
    x, starts, ends = as_operand(x), checks.whole_numbers(starts), checks.whole_numbers(ends)
    axes = checks.some_axes(range(len(starts)) if axes is None else axes, x.ndim)
    steps = (1,) * len(starts) if steps is None else checks.whole_numbers(steps)
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        raise UsageError("a slice has a start, an end and a step other than 0 for each of its axes")
    whole = tuple(range(extent) for extent in x.shape)
    ranges = list(whole)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        # Going backwards from before the first element, ONNX starts at it; Python gives nothing.
        ranges[axis] = whole[axis][max(start, -x.shape[axis]) : end : step]
    return x if tuple(ranges) == whole else SLICE.result(x, ranges=tuple(ranges))


def split(x: OperandLike, parts: int | Iterable[int], axis: int = 0) -> list[Operand]:
    """Into parts of these sizes, or into so many equal ones, of which the last may be smaller."""
    x = as_operand(x)
    extent = x.shape[checks.one_axis(axis, x.ndim)]
    if isinstance(parts, Iterable):
        sizes = checks.whole_numbers(parts)
    else:
        each = -(-extent // max(parts, 1))
        sizes = tuple(max(0, min(each, extent - part * each)) for part in range(parts))
    if min(sizes, default=-1) < 0 or sum(sizes) != extent:
        raise UsageError(f"an axis of {extent} cannot be split into {parts}")
    cuts = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [slice_(x, [start], [end], [axis]) for start, end in cuts]


def expand(x: OperandLike, shape: Iterable[int]) -> Operand:
    """Broadcast against a shape."""
    x = as_operand(x)
    found = checks.broadcast(x.shape, checks.whole_numbers(shape))
    return x if found == x.shape else EXPAND.result(x, shape=found)


def tile(x: OperandLike, repeats: Iterable[int]) -> Operand:
    """`repeats` has a count for each axis."""
    x, repeats = as_operand(x), checks.whole_numbers(repeats)
    if len(repeats) != x.ndim or min(repeats, default=0) < 0:
        raise UsageError(f"{list(repeats)} is not a count for each axis of {list(x.shape)}")
    spread: list[int] = []
    repeated: list[int] = []
    for extent, count in zip(x.shape, repeats, strict=True):
        spread += [extent] if count == 1 else [1, extent]
        repeated += [extent] if count == 1 else [count, extent]
    shape = [extent * count for extent, count in zip(x.shape, repeats, strict=True)]
    return reshape(expand(reshape(x, spread), repeated), shape)


def depth_to_space(x: Operand, blocksize: int, mode: str = "DCR") -> Operand:
    checks.require_choice("mode", mode, ("DCR", "CRD"))
    checks.require_rank("its input", x, 4, 4)
    (count, depth, height, width), side = x.shape, blocksize
    channels = depth // side**2
    if mode == "DCR":
        split, perm = (side, side, channels), (0, 3, 4, 1, 5, 2)
    else:
        split, perm = (channels, side, side), (0, 1, 4, 2, 5, 3)
    moved = transpose(reshape(x, (count, *split, height, width)), perm)
    return reshape(moved, (count, channels, height * side, width * side))


def space_to_depth(x: Operand, blocksize: int, mode: str = "DCR") -> Operand:
    checks.require_choice("mode", mode, ("DCR", "CRD"))
    checks.require_rank("its input", x, 4, 4)
    (count, channels, height, width), side = x.shape, blocksize
    blocks = reshape(x, (count, channels, height // side, side, width // side, side))
    moved = transpose(blocks, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return reshape(moved, (count, channels * side**2, height // side, width // side))


def _infer_concat(*parts: Operand, axis: int) -> Spec:
    first = parts[0].shape
    extent = sum(part.shape[axis] for part in parts)
    return (*first[:axis], extent, *first[axis + 1 :]), parts[0].dtype


@builtin(_infer_concat, takes_view=lambda index, view: True)
def CONCAT(context: Context, out: Tensor, *parts: Tensor | View, axis: int) -> None:
    start = 0
    for part in parts:
        kernels.copy(context, View.of(out).slice(axis, start, part.shape[axis]), part)
        start += part.shape[axis]


def concat(parts: Iterable[OperandLike], axis: int = 0) -> Operand:
    operands = [as_operand(part) for part in parts]
    if not operands:
        raise UsageError("concat needs at least one part")
    checks.require_one_type("concat", *operands)
    axis = checks.one_axis(axis, operands[0].ndim)
    if len({(p.ndim, p.shape[:axis], p.shape[axis + 1 :]) for p in operands}) > 1:
        shapes = ", ".join(str(list(part.shape)) for part in operands)
        raise UsageError(f"the shapes {shapes} must differ along axis {axis} alone")
    filled = [part for part in operands if part.shape[axis]] or operands[:1]
    return filled[0] if len(filled) == 1 else CONCAT.result(*filled, axis=axis)


def stack(parts: Iterable[OperandLike], axis: int) -> Operand:
    return concat([unsqueeze(part, axis) for part in parts], axis)


def _infer_pad(x: Operand, *, starts: Shape, ends: Shape, **_: Any) -> Spec:
    return [sum(parts) for parts in zip(x.shape, starts, ends, strict=True)], x.dtype


PAD = Operator("pad", _infer_pad, kernels.pad)


def pad(
    x: OperandLike,
    pads: Iterable[int],
    mode: str = "constant",
    value: float = 0,
    axes: Iterable[int] | None = None,
) -> Operand:
    """`pads` lists all starts, then all ends. A negative one crops.

    `mode` is "constant", "reflect", "edge" or "wrap".
    """
    x, pads = as_operand(x), checks.whole_numbers(pads)
    checks.require_choice("padding mode", mode, PAD_MODES)
    axes = checks.some_axes(axes, x.ndim)
    if len(pads) != 2 * len(axes):
        raise UsageError(f"{len(axes)} axes take {2 * len(axes)} pads, not {len(pads)}")
    starts, ends = [0] * x.ndim, [0] * x.ndim
    for place, axis in enumerate(axes):
        starts[axis], ends[axis] = pads[place], pads[place + len(axes)]
        kept = x.shape[axis] + min(starts[axis], 0) + min(ends[axis], 0)
        if mode != "constant" and kept <= 0 < x.shape[axis] + starts[axis] + ends[axis]:
            raise UsageError(f"axis {axis} has no element left to repeat in mode {mode!r}")
    if mode != "constant" and max(pads, default=0) > MAX_RESAMPLED_AXIS:
        raise UsageError(
            f"a pad of {max(pads)} in mode {mode!r} is past the limit of {MAX_RESAMPLED_AXIS}"
        )
    if not any(pads):
        return x
    return PAD.result(x, starts=tuple(starts), ends=tuple(ends), mode=mode, value=value)


TRILU = Operator("trilu", lambda x, **_: (x.shape, x.dtype), kernels.trilu)


def trilu(x: OperandLike, k: int = 0, *, upper: bool = True) -> Operand:
    """Keep what lies on diagonal `k` of the last two axes and above it, or below it."""
    x = as_operand(x)
    checks.require_rank("trilu's input", x, 2, MAX_AXES)
    return TRILU.result(x, k=max(-x.shape[-2], min(k, x.shape[-1])), upper=bool(upper))


@dataclass(frozen=True)
class Region:
    """A strided copy of `size` elements. Offsets and strides count elements of flat tensors."""

    size: Sequence[int]
    source_strides: Sequence[int]
    destination_strides: Sequence[int]
    source_offset: int = 0
    destination_offset: int = 0


@builtin(lambda *sources, shape, regions: (shape, sources[0].dtype))
def RASTER(
    context: Context, out: Tensor, *sources: Tensor, shape: Shape, regions: tuple[Region, ...]
) -> None:
    pairs = [
        (
            View(out, tuple(r.size), tuple(r.destination_strides), r.destination_offset),
            View(source, tuple(r.size), tuple(r.source_strides), r.source_offset),
        )
        for source, r in zip(sources, regions, strict=True)
    ]
    kernels.raster(context, out, pairs)


def raster(shape: Iterable[int], regions: Iterable[tuple[OperandLike, Region]]) -> Operand:
    """A tensor of zeros, into which each region is copied from its source."""
    pairs = [(as_operand(source), region) for source, region in regions]
    if not pairs:
        raise UsageError("raster needs at least one region")
    sources = [source for source, _ in pairs]
    checks.require_one_type("raster", *sources)
    for _, region in pairs:
        counts = {len(region.size), len(region.source_strides), len(region.destination_strides)}
        if len(counts) > 1 or min(region.size, default=0) < 0:
            raise UsageError(f"{region} needs a count and two strides for each axis")
    placements = tuple(region for _, region in pairs)
    return RASTER.result(*sources, shape=checks.whole_numbers(shape), regions=placements)
