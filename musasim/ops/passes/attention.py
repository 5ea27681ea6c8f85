"""Finds attention in an exported transformer, and makes one launch of it."""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from musasim.ops.dtypes import BOOL, FLOAT32, Shape, is_float
from musasim.ops.kernels import expr as ex
from musasim.ops.kernels.expr import Expr
from musasim.ops.kernels.matrix import can_fuse_attention
from musasim.ops.kernels.matrix.flash_attention import MAX_VECTOR_WIDTH
from musasim.ops.operators.checks import broadcast
from musasim.ops.operators.elementwise import ELEMENTWISE, scalar_of, where
from musasim.ops.operators.linear import ATTENTION, MATMUL
from musasim.ops.operators.movement import EXPAND, RESHAPE, TRANSPOSE, pad, reshape, transpose
from musasim.ops.operators.reductions import SOFTMAX
from musasim.ops.passes.fusion import renumbered
from musasim.ops.passes.program import Program, arguments, content, either_order, producer, rebuilt
from musasim.ops.passes.projections import only_shifts
from musasim.ops.passes.views import split_alike, split_axes, view_chain, viewed_as
from musasim.ops.registry import Operand
from musasim.ops.values import Step, Value

MIN_SKIPPED_KEYS = 32
# Models mask with the least number of their type, which is this in float16.
MAX_HIDDEN_SCORE = -65504
# The most scores that are worked out on the host, to find which are masked.
MAX_PROBED = 1 << 25


def _swapped(x: Value) -> Operand:
    return transpose(x, [*range(x.ndim - 2), -1, -2])


def scale_after_matmul(program: Program, step: Step) -> Operand | None:
    """PyTorch scales queries and keys before it multiplies them, which takes two launches."""
    if step.operator is not MATMUL or any(factor.constant for factor in step.operands[:2]):
        return None
    epilogue: Expr = step.attributes["epilogue"]
    for place, factor in enumerate(step.operands[:2]):
        chain = view_chain(factor)
        source = chain[0]
        quotient = arguments(source, "div")
        for x, by in [quotient] if quotient else either_order(source, "mul"):
            scale = scalar_of(by)
            # Only a modest scale, since a larger one may be there to keep the sums in range.
            if not scale or not is_float(x.dtype) or not 2**-8 <= abs(scale) <= 2**8:
                continue
            if x.shape == source.shape and all(map(program.has_one_user, chain)):
                inputs: list[Operand | None] = [*step.inputs]
                inputs[place] = viewed_as(x, chain)
                sums = ex.operand(0, epilogue.operands[0])
                scaled = epilogue.substitute({0: sums / scale if quotient else sums * scale})
                return MATMUL.result(*inputs, epilogue=scaled)
    return None


def zero_rows_after_matmul(program: Program, step: Step) -> Operand | None:
    """ONNX's Attention zeroes the weights of a query whose keys are all masked.

    Zeroing its output does the same, and lets the scores stay in one kernel, in float32.
    """
    guard = producer(step.operands[0], ELEMENTWISE) if step.operator is MATMUL else None
    if guard is None or len(guard.operands) != 3 or len(step.operands) != 2:
        return None
    is_masked, zero, weights = guard.operands
    if is_masked.dtype != BOOL or is_masked.shape[-1:] != (1,) or not producer(weights, SOFTMAX):
        return None
    selects = ex.select(ex.operand(0, BOOL), *(ex.operand(n, weights.dtype) for n in (1, 2)))
    fits = weights.shape == guard.outputs[0].shape and min(weights.ndim, step.operands[1].ndim) > 1
    if guard.attributes["expr"] != selects or not fits or scalar_of(zero) != 0:
        return None
    return where(is_masked, 0, MATMUL.result(weights, *step.inputs[1:], **step.attributes))


def split_scores(program: Program, step: Step) -> Operand | None:
    """Shifted windows split the scores' batch to add a mask. Split it before the GEMM instead."""
    product = producer(step.inputs[0], MATMUL) if step.operator is RESHAPE else None
    if product is None or not program.has_one_user(product.outputs[0]):
        return None
    coarse, fine = product.outputs[0].shape, step.outputs[0].shape
    groups = split_axes(coarse[:-2], fine[:-2]) if coarse[-2:] == fine[-2:] else None
    if not groups or any(factor.constant for factor in product.operands[:2]):
        return None
    groups += [range(len(fine) - 2, len(fine) - 1), range(len(fine) - 1, len(fine))]
    factors = (_split_batch(factor, groups, fine) for factor in product.operands[:2])
    others = (value and split_alike(value, groups, fine) for value in product.inputs[2:])
    return rebuilt(product, [*factors, *others])


def _split_batch(matrices: Value, groups: list[range], fine: Shape) -> Operand:
    return split_alike(matrices, groups, (*fine[:-2], *matrices.shape[-2:]))


def fuse_attention(program: Program, step: Step) -> Operand | None:
    """A GEMM, whose epilogue has the scale and the masks; a softmax; and another GEMM."""
    if step.operator is not MATMUL or not program.has_one_user(step.operands[0]):
        return None
    weights, v = step.operands[:2]
    nan_as_zero: bool | None = False
    if between := producer(weights, ELEMENTWISE):
        weights, nan_as_zero = between.operands[0], _zeroes_nan(between)
    softmax = producer(weights, SOFTMAX)
    if nan_as_zero is None or not softmax or not program.has_one_user(weights):
        return None
    scores = softmax.operands[0]
    joining = producer(scores, RESHAPE)
    whole = joining.operands[0] if joining and program.has_one_user(joining.operands[0]) else scores
    product = producer(whole, MATMUL)
    over_keys = softmax.attributes == {"axis": scores.ndim - 1, "log": False}
    if not product or not over_keys or not program.has_one_user(scores):
        return None
    values: Operand = v
    if whole is not scores:
        groups = split_axes(scores.shape, whole.shape)
        if not groups or whole.shape[-2:] != scores.shape[-2:] or v.ndim > scores.ndim:
            return None
        if step.outputs[0].shape[:-2] != scores.shape[:-2] or len(groups[-1]) + len(groups[-2]) > 2:
            return None
        values = _split_batch(v, groups, whole.shape)
    q, keys, *masks = product.operands
    k = _swapped(keys)
    if not q.dtype == k.dtype == v.dtype or not can_fuse_attention(v.dtype, k.shape, v.shape):
        return None
    epilogue: Expr = step.attributes["epilogue"]
    is_plain = epilogue == ex.cast(ex.operand(0, epilogue.operands[0]), epilogue.dtype)
    adjust, masks = _without_scalars(product.attributes["epilogue"], masks)
    mixed = ATTENTION.result(
        *(q, k, values, *masks),
        scores=adjust.unrounded(),
        nan_as_zero=nan_as_zero,
        order=tuple(range(max(whole.ndim, v.ndim))),
        dtype=epilogue.dtype if is_plain else epilogue.operands[0],
    )
    mixed = reshape(mixed, step.outputs[0].shape)
    return mixed if is_plain else ELEMENTWISE.result(mixed, *step.operands[2:], expr=epilogue)


def _without_scalars(epilogue: Expr, operands: list[Value]) -> tuple[Expr, list[Value]]:
    """Every layer has the same scale, so it may be compiled in."""
    sums = Value((), epilogue.operands[0])
    scalars = {
        value: ex.constant(value.numpy().reshape(()), value.dtype)
        for value in operands
        if value.constant and value.size == 1
    }
    rest = [value for value in operands if value not in scalars]
    return renumbered(epilogue, [sums, *operands], [sums, *rest], scalars), rest


def _zeroes_nan(step: Step) -> bool | None:
    """Whether a step that passes numbers on as they are turns NaN to 0. None for any other step."""
    expr: Expr = step.attributes["expr"]
    harmless = {"operand", "constant", "cast", "isnan", "select"}
    if len(step.operands) > 1 or not all(
        part.op in harmless and (is_float(part.dtype) or (part.dtype, part.op) == (BOOL, "isnan"))
        for part in expr.instructions
    ):
        return None
    samples = np.array([0, 0.25, 1, np.nan], step.operands[0].dtype)
    *numbers, nan = np.broadcast_to(expr.evaluate([samples]), samples.shape).astype(float)
    if numbers != [0, 0.25, 1] or not (nan == 0 or np.isnan(nan)):
        return None
    return bool(nan == 0)


def share_heads(program: Program, step: Step) -> Operand | None:
    """Grouped queries repeat each head's keys and values. Attention can read them in place."""
    if step.operator is not ATTENTION or (order := step.attributes["order"]) != tuple(
        sorted(order)
    ):
        return None
    q, k, v, *masks = step.operands
    joinings = [producer(value, RESHAPE) for value in (k, v)]
    repeated = [j.operands[0] for j in joinings if j and producer(j.operands[0], EXPAND)]
    if len(repeated) < 2 or not q.shape[:-2] == k.shape[:-2] == v.shape[:-2]:
        return None
    keys, values = repeated
    groups = split_axes(k.shape, keys.shape)
    if not groups or len(groups[-1]) + len(groups[-2]) > 2 or values.shape[:-1] != keys.shape[:-1]:
        return None
    split = [_split_batch(x, groups, keys.shape) if x.ndim > 1 else x for x in (q, *masks)]
    inputs = split[0], keys, values, *split[1:]
    return reshape(rebuilt(step, inputs, order=tuple(range(keys.ndim))), step.outputs[0].shape)


def store_transposed(program: Program, step: Step) -> Operand | None:
    """Attention writes its heads side by side, where the next product reads them."""
    if step.operator is not TRANSPOSE or not program.has_one_user(step.operands[0]):
        return None
    joining = producer(step.operands[0], RESHAPE)
    mixed = (joining or step).operands[0]
    attention = producer(mixed, ATTENTION)
    groups = split_axes(step.operands[0].shape, mixed.shape)
    if attention is None or not groups or not program.has_one_user(mixed):
        return None
    axes = (axis for before in step.attributes["perm"] for axis in groups[before])
    order = tuple(attention.attributes["order"][axis] for axis in axes)
    return reshape(rebuilt(attention, attention.inputs, order=order), step.outputs[0].shape)


def skip_masked_keys(program: Program) -> None:
    """Under a causal mask, attention need not visit the keys that lie ahead of its queries."""
    band_of = functools.cache(_band)

    def rule(program: Program, step: Step) -> Operand | None:
        if step.operator is not ATTENTION or "lead" in step.attributes:
            return None
        q, k, v, *masks = step.operands
        if not (band := band_of(step.attributes["scores"], q.shape[-2], k.shape[-2], *masks)):
            return None
        if band.scale is None:
            return rebuilt(step, step.inputs, lead=band.lead)
        return rebuilt(step, [q, k, v], lead=band.lead, scores=ex.operand(0, FLOAT32) * band.scale)

    program.rewrite(rule)


class _Band(NamedTuple):
    lead: int
    """How far ahead a score may have any weight, whatever the product and any flags are."""
    scale: float | None
    """If all scores up to there are the product times this, so that no mask need be read."""


def _band(scores: Expr, queries: int, keys: int, *masks: Value) -> _Band | None:
    unknown = [mask for mask in masks if not mask.constant]
    shape = broadcast((queries, keys), *(mask.shape for mask in masks if mask.constant))
    if len(unknown) == len(masks) or any(mask.dtype != BOOL for mask in unknown):
        return None
    # Only then does a score that is -inf for one product stay so for all.
    if not only_shifts(scores):
        return None
    if not 0 < math.prod(shape) << len(unknown) <= MAX_PROBED:
        return None
    known = {mask: array for mask in masks if (array := content(mask)) is not None}
    if len(known) + len(unknown) < len(masks):
        return None
    least, most = np.full(shape, np.inf, FLOAT32), np.full(shape, -np.inf, FLOAT32)
    first = np.zeros((), scores.operands.get(0, FLOAT32))
    for flags in itertools.product((False, True), repeat=len(unknown)):
        given = known | dict(zip(unknown, map(np.array, flags), strict=True))
        probed = scores.evaluate([first, *(given[mask] for mask in masks)])
        least, most = np.minimum(least, probed), np.maximum(most, probed)
    # A finite mask hides a key only beside one that is sure to score far more.
    with np.errstate(all="ignore"):
        is_outscored = most - least.max(-1, keepdims=True) <= MAX_HIDDEN_SCORE
    seen = (most != -np.inf) & ~is_outscored
    rows, columns = np.nonzero(seen.reshape(-1, queries, keys).any(0))
    lead = int((columns - rows).max(initial=0))
    inside = np.tri(queries, keys, lead, BOOL)
    if not unknown and not most[..., inside].any():
        slopes = scores.evaluate([first + 1, *(known[mask] for mask in masks)])
        slopes = np.broadcast_to(slopes, shape)[..., inside]
        if slopes.min() == slopes.max():
            return _Band(lead, float(slopes.max()))
    return _Band(lead, None) if min(queries, keys - lead) > MIN_SKIPPED_KEYS else None


def align_masks(program: Program, step: Step) -> Operand | None:
    """Pad the rows of constant masks, so that attention reads them in whole runs."""
    if step.operator is not ATTENTION:
        return None
    keys = step.operands[1].shape[-2]
    inputs: list[Operand] = [*step.operands[:3]]
    for mask in step.operands[3:]:
        is_ragged = mask.constant and keys > 1 and mask.shape[-1:] == (keys,)
        inputs.append(pad(mask, [0, -keys % MAX_VECTOR_WIDTH], axes=[-1]) if is_ragged else mask)
    return None if inputs == step.operands else rebuilt(step, inputs)
