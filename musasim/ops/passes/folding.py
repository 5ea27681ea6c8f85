"""Folds a BatchNorm into a convolution's weights, and removes steps that do nothing."""

from __future__ import annotations

import dataclasses
import operator

import numpy as np

from musasim.ops.dtypes import DType, compute_type, is_float
from musasim.ops.operators import elementwise as each
from musasim.ops.operators.elementwise import ELEMENTWISE, scalar_of
from musasim.ops.operators.linear import CONV, DECONV, MATMUL, epilogue_for
from musasim.ops.operators.movement import PAD, RESHAPE, TRANSPOSE, reshape, transpose
from musasim.ops.passes.program import (
    Program,
    arguments,
    content,
    either_order,
    producer,
    rebuilt,
)
from musasim.ops.registry import Operand
from musasim.ops.values import Step, Value

MAX_FOLDED_GAIN = 64


def simplify(program: Program, step: Step) -> Operand | None:
    """Drop what changes nothing; join reshapes, transpositions, and a pad to its convolution."""
    result = step.outputs[0]
    if step.operator is RESHAPE and (inner := producer(step.inputs[0], RESHAPE)):
        return reshape(inner.operands[0], result.shape)
    if step.operator is TRANSPOSE and (inner := producer(step.inputs[0], TRANSPOSE)):
        order = inner.attributes["perm"]
        return transpose(inner.operands[0], [order[axis] for axis in step.attributes["perm"]])
    source = _uncast(result, result.dtype)
    for same in (source, source and _uncast(source, result.dtype)):
        if same and same.dtype == result.dtype:
            return same
    if step.operator is RESHAPE and (between := producer(step.inputs[0], ELEMENTWISE)):
        undone = producer(between.inputs[0], RESHAPE) if len(between.inputs) == 1 else None
        is_round_trip = undone and undone.operands[0].shape == result.shape
        if undone and is_round_trip and program.has_one_user(step.operands[0]):
            return rebuilt(between, undone.inputs)
    if step.operator is CONV and (padded := _fold_padding(step)):
        return padded
    for x, factor in either_order(result, "mul"):
        if x.shape == result.shape and scalar_of(factor) == 1:
            return x
    return None


def fold_constants(program: Program, step: Step) -> Operand | None:
    """A step that another rule has left with constants alone."""
    if len(step.outputs) > 1 or not all(value.constant for value in step.operands):
        return None
    result = rebuilt(step, step.inputs)
    return result if isinstance(result, Value) and result.constant else None


def fold_into_convolution(program: Program, step: Step) -> Operand | None:
    """A convolution, shifted and scaled by channel, is one with other weights and another bias."""
    result = step.outputs[0]
    if step.operator is not ELEMENTWISE or not is_float(result.dtype):
        return None
    difference = arguments(result, "sub")
    pairs = [(x, by, "sub") for x, by in ([difference] if difference else [])]
    pairs += [(x, by, name) for name in ("add", "mul") for x, by in either_order(result, name)]
    for x, by, function in pairs:
        conv = producer(x, CONV, DECONV)
        if conv is None or not program.has_one_user(x) or not _is_per_channel(by, x):
            continue
        source, weights, _, _, *biases = conv.inputs
        assert weights is not None
        bias: Operand | None = biases[0] if biases else None
        plain = conv.attributes["epilogue"] == epilogue_for(x.dtype, bias is not None)
        if not plain or not weights.constant or (bias is not None and not _is_per_channel(bias, x)):
            continue
        folded: Operand = weights
        if function == "mul":
            if not _can_scale_weights(by):
                continue
            folded = _scaled(conv, weights, by)
            bias = None if bias is None else each.mul(bias, by)
        elif function == "sub":
            bias = each.neg(by) if bias is None else each.sub(bias, by)
        else:
            bias = by if bias is None else each.add(bias, by)
        inputs = [source, folded, None, None, *([] if bias is None else [bias])]
        return rebuilt(conv, inputs, epilogue=epilogue_for(x.dtype, bias is not None))
    return None


def fold_layer_scale(program: Program, step: Step) -> Operand | None:
    """A gain on each column of a projection goes into its weights, unless they could vanish."""
    for y, gain in either_order(step.outputs[0], "mul"):
        for sums, *biases in [list(terms) for terms in either_order(y, "add")] or [[y]]:
            product = producer(sums, MATMUL)
            if not product or not all(map(program.has_one_user, (y, sums))):
                continue
            x, weights, *own = product.operands
            is_plain = product.attributes["epilogue"] == epilogue_for(y.dtype, bool(own))
            rows = [gain, *own, *biases]
            by_column = all(row.constant and row.shape == sums.shape[-1:] for row in rows)
            is_stored = weights.constant and not (
                weights.step and weights.step.operator is ELEMENTWISE
            )
            if not (is_plain and by_column and is_stored and is_float(y.dtype)):
                continue
            peak = 1 if (given := content(gain)) is None else np.abs(given).max(initial=0)
            if 1 / MAX_FOLDED_GAIN <= peak <= MAX_FOLDED_GAIN and _can_scale_weights(gain):
                factors = [x, each.mul(weights, gain), None, None]
                scaled = rebuilt(product, [*factors, *(each.mul(bias, gain) for bias in own)])
                return each.add(scaled, each.mul(biases[0], gain)) if biases else scaled
    return None


def _uncast(value: Value, dtype: DType) -> Value | None:
    """What a value is cast from, if only by way of types that lose nothing of `dtype`."""
    step = producer(value, ELEMENTWISE)
    parts = step.attributes["expr"].instructions if step and len(step.inputs) == 1 else ()
    exact = {(op, each) for op in ("operand", "cast") for each in (dtype, compute_type(dtype))}
    return step.inputs[0] if step and parts and exact >= {(p.op, p.dtype) for p in parts} else None


def _fold_padding(conv: Step) -> Operand | None:
    """TensorFlow's exporters pad with zeros first, which a convolution can do at no cost."""
    padding = producer(conv.inputs[0], PAD)
    if padding is None or conv.inputs[2] is not None:
        return None
    starts, ends = padding.attributes["starts"], padding.attributes["ends"]
    with_zeros = padding.attributes["mode"] == "constant" and padding.attributes["value"] == 0
    if not with_zeros or min(starts + ends) < 0 or any(starts[:2] + ends[:2]):
        return None
    window = conv.attributes["window"]
    starts = tuple(map(operator.add, window.starts, starts[2:]))
    ends = tuple(map(operator.add, window.ends, ends[2:]))
    window = dataclasses.replace(window, starts=starts, ends=ends)
    return rebuilt(conv, [padding.inputs[0], *conv.inputs[1:]], window=window)


def _is_per_channel(given: Operand, x: Value) -> bool:
    if not isinstance(given, Value) or not given.constant or given.ndim > x.ndim:
        return False
    aligned = (*[1] * (x.ndim - given.ndim), *given.shape)
    return given.size == aligned[1] and aligned[1] in (1, x.shape[1])


def _can_scale_weights(factors: Value) -> bool:
    """Scaled 16-bit weights may leave their range, and infinite ones would add up to NaN."""
    if compute_type(factors.dtype) != factors.dtype:
        return False
    return (given := content(factors)) is None or bool(np.isfinite(given).all())


def _scaled(conv: Step, weights: Value, factors: Value) -> Operand:
    if factors.size == 1:
        return each.mul(weights, reshape(factors, ()))
    if conv.operator is CONV:
        return each.mul(weights, reshape(factors, (factors.size, *[1] * (weights.ndim - 1))))
    groups, (inputs, outputs, *window) = conv.attributes["group"], weights.shape
    grouped = reshape(weights, (groups, inputs // groups, outputs, *window))
    factor = reshape(factors, (groups, 1, outputs, *[1] * len(window)))
    return reshape(each.mul(grouped, factor), weights.shape)
