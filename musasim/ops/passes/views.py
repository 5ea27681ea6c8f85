"""Rearranges reshapes and transpositions, so that they stay strides and take no copy."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from musasim.ops.dtypes import is_float
from musasim.ops.kernels import expr as ex
from musasim.ops.kernels.layout import View, merge_axes
from musasim.ops.limits import MAX_AXES
from musasim.ops.operators.elementwise import cast, combine
from musasim.ops.operators.linear import MATMUL
from musasim.ops.operators.movement import (
    CONCAT,
    RESHAPE,
    STRIDED,
    TRANSPOSE,
    reshape,
    slice_,
    transpose,
)
from musasim.ops.operators.reductions import REDUCE
from musasim.ops.operators.sampling import RESIZE
from musasim.ops.operators.windows import POOL
from musasim.ops.passes.program import Program, cast_source, producer, rebuilt
from musasim.ops.registry import Operand
from musasim.ops.tensor import Storage, Tensor
from musasim.ops.values import Step, Value


def view_chain(value: Value) -> list[Value]:
    """What a value is a view of, and each view of that on the way to it."""
    chain = [value]
    while not chain[0].constant and chain[0].step and chain[0].step.operator.view:
        chain.insert(0, chain[0].step.operands[0])
    return chain


def viewed_as(source: Operand, chain: Sequence[Value]) -> Operand:
    """Take the views of a `view_chain` of another source, of the same shape."""
    for view in filter(None, (value.step for value in chain[1:])):
        source = rebuilt(view, [source])
    return source


def split_axes(coarse: Sequence[int], fine: Sequence[int]) -> list[range] | None:
    """The axes of `fine` that each of `coarse` became, if a reshape between them only splits."""
    groups, start = [], 0
    for axis, extent in enumerate(coarse):
        stop = len(fine) if axis == len(coarse) - 1 else start + 1
        while stop < len(fine) and math.prod(fine[start:stop]) < extent:
            stop += 1
        if not start < stop <= len(fine) or math.prod(fine[start:stop]) != extent:
            return None
        groups.append(range(start, stop))
        start = stop
    return groups or None


def split_alike(value: Value, groups: Sequence[range], fine: Sequence[int]) -> Operand:
    """Split the last axes of a value as `groups` does, so that it broadcasts as before."""
    shape: list[int] = []
    for extent, group in zip(value.shape[::-1], groups[::-1], strict=False):
        shape[:0] = [1 if extent == 1 else fine[axis] for axis in group]
    return reshape(value, shape)


def split_before_transpose(program: Program, step: Step) -> Operand | None:
    """PyTorch joins batch and heads round a transposition, and then splits them again."""
    swap = producer(step.inputs[0], TRANSPOSE) if step.operator is RESHAPE else None
    joining = producer(swap.inputs[0], RESHAPE) if swap else None
    fine = step.outputs[0].shape
    if not swap or not joining or not (groups := split_axes(swap.outputs[0].shape, fine)):
        return None
    order = [axis for before in np.argsort(swap.attributes["perm"]) for axis in groups[before]]
    split = reshape(joining.operands[0], [fine[axis] for axis in order])
    return transpose(split, np.argsort(order).tolist())


def keep_batch_axes(program: Program, step: Step) -> Operand | None:
    """ONNX's Gemm takes matrices, so exporters flatten the rows round it."""
    product = producer(step.inputs[0], MATMUL) if step.operator is RESHAPE else None
    if not product or not program.has_one_user(step.operands[0]) or any(product.inputs[2:4]):
        return None
    (a, b, *extras), shape = product.operands, step.outputs[0].shape
    is_flat = a.ndim == b.ndim == 2 < len(shape) and all(extra.ndim < 2 for extra in extras)
    if not is_flat or shape[-1] != b.shape[-1] or not producer(a, RESHAPE):
        return None
    return rebuilt(product, [reshape(a, (*shape[:-1], a.shape[-1])), *product.inputs[1:]])


def copy_once(program: Program, step: Step) -> Operand | None:
    """One copy in place of one for each transposition, or for each part of a concatenation."""
    if step.operator is TRANSPOSE and program.has_one_user(step.operands[0]):
        return transposed_copy(step.operands[0], step.attributes["perm"])
    return joined_view(step.operands, step.attributes["axis"]) if step.operator is CONCAT else None


def transposed_copy(value: Value, perm: Sequence[int]) -> Operand | None:
    """If the value is a reshape that takes a copy, its transposition as a copy from its source."""
    if not (joining := producer(value, RESHAPE)) or not value.size:
        return None
    root, view = _located(joining.operands[0])
    if _reshaped(view, value.shape):
        return None
    ends = np.cumprod([1, *value.shape]).tolist()
    cuts = sorted({*ends, *np.cumprod(merge_axes(view.shape, view.strides)[0]).tolist()})
    if len(cuts) > MAX_AXES or any(b % a for a, b in itertools.pairwise(cuts)):
        return None
    fine = _reshaped(view, [b // a for a, b in itertools.pairwise(cuts)])
    assert fine is not None
    order = [n for axis in perm for n in range(cuts.index(ends[axis]), cuts.index(ends[axis + 1]))]
    return reshape(_as_value(root, fine.permute(order)), [value.shape[axis] for axis in perm])


def joined_view(parts: Sequence[Value], axis: int) -> Operand | None:
    """The concatenation of views of one tensor, as one view of it, if they lie evenly."""
    roots, views = zip(*map(_located, parts), strict=True)
    first: View = views[0]
    others = [other for other, extent in enumerate(first.shape) if other != axis and extent > 1]
    if len({(r, *(v.strides[n] for n in others)) for r, v in zip(roots, views, strict=True)}) > 1:
        return None
    starts = np.concatenate([v.offset + v.strides[axis] * np.arange(v.shape[axis]) for v in views])
    shape, strides, total = list(first.shape), list(first.strides), len(starts)
    del shape[axis], strides[axis]
    while len(starts) > 1:
        steps = np.diff(starts)
        run = 1 + int(np.argmax(np.append(steps != steps[0], True)))
        if (
            steps[0] < 1
            or len(starts) % run
            or (np.diff(starts.reshape(-1, run)) != steps[0]).any()
        ):
            return None
        shape.insert(axis, run)
        strides.insert(axis, int(steps[0]))
        starts = starts[::run]
    if len(shape) > MAX_AXES or not first.size:
        return None
    whole = _as_value(roots[0], View(first.tensor, tuple(shape), tuple(strides), first.offset))
    return reshape(whole, (*first.shape[:axis], total, *first.shape[axis + 1 :]))


def reduce_in_place(program: Program) -> None:
    """Reduce all of a tensor's rows where they lie, if that moves less than a copy of some."""
    results: dict[object, Operand] = {}
    for step in program.steps():
        x = step.operands[0] if step.operator is REDUCE else None
        if x is None or step.attributes["axes"] != (x.ndim - 1,) or not x.size:
            continue
        (root, view), width = _located(x), x.shape[-1]
        jumps = [stride * (n > 1) for n, stride in zip(x.shape[:-1], view.strides, strict=False)]
        is_rows = not any(n % width for n in (root.size, view.offset, *jumps))
        is_dense = merge_axes(view.shape, view.strides)[1] == [[1]]
        if is_dense or not is_rows or view.strides[-1] != 1 or root.size > 3 * x.size:
            continue
        key = root, width, step.attributes["kind"], step.outputs[0].dtype
        if key not in results:
            results[key] = rebuilt(step, [reshape(root, (-1, width))], axes=(1,))
        strides, shape = (*(jump // width for jump in jumps), 1), step.outputs[0].shape
        own = STRIDED.result(
            results[key], shape=shape, strides=strides, offset=view.offset // width
        )
        program.replace(step.outputs[0], own)


def pool_by_slices(program: Program, step: Step) -> Operand | None:
    """A U-Net pools its skips. Slices let them be stored in the concatenations that they join."""
    if step.operator is not POOL or step.attributes["kind"] != "max" or len(step.outputs) > 1:
        return None
    x, window = step.operands[0], step.attributes["window"]
    others = {user.operator for user in program.users(x) if user is not step}
    is_halving = {*window.extents, *window.strides} == {2} and set(window.dilations) == {1}
    sides = tuple(2 * count for count in window.output)
    if others != {CONCAT} or not step.attributes.get("channels_last") or not is_halving:
        return None
    if any(window.starts) or x.shape[1:-1] != sides:
        return None
    axes = range(1, x.ndim - 1)
    corners = [slice_(x, at, sides, axes, window.strides) for at in np.ndindex(window.extents)]
    return combine(
        lambda *taps: functools.reduce(functools.partial(ex.apply, "max"), taps), *corners
    )


def widen_early(program: Program, step: Step) -> Operand | None:
    """A model's last cast takes no pass of its own, if a resize or a concatenation can write it."""
    result = step.outputs[0]
    narrow = cast_source(result)
    moving = producer(narrow, RESIZE, CONCAT)
    if not narrow or not moving or narrow.nbytes >= result.nbytes or result not in program.outputs:
        return None
    if moving.operator is RESIZE:
        gains = 4 * moving.operands[0].size <= result.size
    else:
        places = map(_located, moving.operands)
        gains = all(v.strides[-1] == 1 and not producer(root, RESHAPE) for root, v in places)
    if not gains or not is_float(result.dtype) or not program.has_one_user(narrow):
        return None
    return rebuilt(moving, [cast(part, result.dtype) for part in moving.operands])


def _located(value: Value) -> tuple[Value, View]:
    """The last value on the way that a plan stores densely, and where in it this one lies."""
    view: View | None = None
    for each in view_chain(value):
        if view and each.step and each.step.operator.view:
            view = each.step.operator.view(view, **each.step.attributes)
        if view is None:
            root, view = each, View.of(Tensor(each.shape, each.dtype, Storage(each.nbytes)))
    assert view is not None
    return root, view


def _reshaped(view: View, shape: Sequence[int]) -> View | None:
    assert RESHAPE.view is not None
    return RESHAPE.view(view, tuple(shape))


def _as_value(root: Value, view: View) -> Operand:
    return STRIDED.result(root, shape=view.shape, strides=view.strides, offset=view.offset)
