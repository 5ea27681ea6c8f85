"""Further operators that exporters and optimisers emit, each composed of the core ones."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from musasim.interface.errors import UsageError
from musasim.ops.dtypes import FLOAT32, compute_type
from musasim.ops.operators import creation, indexing, movement, products, quantization, reductions
from musasim.ops.operators import elementwise as each
from musasim.ops.operators.checks import one_axis, require_choice
from musasim.ops.operators.einsum import einsum
from musasim.ops.operators.windows import average_pool
from musasim.ops.readers import onnx_layers, onnx_operators, onnx_places  # noqa: F401 - the table
from musasim.ops.readers.lists import number
from musasim.ops.readers.onnx_table import MEANINGS, means
from musasim.ops.registry import Operand
from musasim.ops.values import Value

BY_DEFINITION = frozenset(
    {
        "AffineGrid",
        "Attention",
        "BlackmanWindow",
        "CausalConvWithState",
        "Celu",
        "CenterCropPad",
        "Elu",
        "GeGLU",
        "GroupedMatMul",
        "HammingWindow",
        "HannWindow",
        "MeanVarianceNormalization",
        "Mish",
        "NegativeLogLikelihoodLoss",
        "RotaryEmbedding",
        "Selu",
        "Shrink",
        "SoftmaxCrossEntropyLoss",
        "Softsign",
        "SwiGLU",
        "ThresholdedRelu",
    }
)
"""These run as the graph of other operators by which ONNX defines them."""


@means("Mean")
def _mean(*inputs: Operand) -> Operand:
    return each.div(functools.reduce(each.add, inputs), len(inputs))


@means("BitwiseNot")
def _bitwise_not(x: Value) -> Operand:
    return each.bitwise_xor(x, ~np.zeros((), x.dtype))


@means("IsInf")
def _is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Operand:
    found = creation.full(x.shape, False, np.bool_)
    for wanted, infinity in ((detect_negative, -math.inf), (detect_positive, math.inf)):
        found = each.logical_or(found, each.equal(x, infinity)) if wanted else found
    return found


@means("Einsum")
def _einsum(*inputs: Value, equation: str) -> Operand:
    return einsum(equation, *inputs)


@means("InstanceNormalization")
def _instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Operand:
    return reductions.group_norm(x, scale.size, scale, bias, epsilon)


@means("GroupNormalization")
def _group_norm(
    x: Value, *factors: Value, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Operand:
    """Before opset 21 the scale and the bias were by group."""
    by_channel = [
        movement.expand(movement.reshape(given, (-1, 1)), (given.size, x.shape[1] // given.size))
        for given in factors
    ]
    return reductions.group_norm(x, num_groups, by_channel[0], by_channel[1], epsilon)


@means("LpNormalization")
def _lp_norm(x: Value, *, axis: int = -1, p: int = 2) -> Operand:
    require_choice("norm", str(p), ("1", "2"))
    wide = each.cast(x, compute_type(x.dtype))
    norm = (reductions.reduce_l1 if p == 1 else reductions.reduce_l2)(wide, axis, keepdims=True)
    return each.cast(each.where(each.equal(norm, 0), 0, each.div(wide, norm)), x.dtype)


@means("LRN")
def _local_response_norm(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Operand:
    wide = each.cast(x, compute_type(x.dtype))
    planes = movement.reshape(wide, (x.shape[0], 1, x.shape[1], math.prod(x.shape[2:])))
    pads = ((size - 1) // 2, 0, size // 2, 0)
    mean = average_pool(each.square(planes), (size, 1), pads=pads, count_include_pad=True)
    divisor = each.power(each.add(each.mul(movement.reshape(mean, x.shape), alpha), bias), beta)
    return each.cast(each.div(wide, divisor), x.dtype)


@means("ReduceLogSum")
def _log_sum(x: Value, *axes: Any, **how: Any) -> Operand:
    wide = each.cast(x, compute_type(x.dtype))
    return each.cast(each.log(_reduced("ReduceSum", wide, *axes, **how)), x.dtype)


@means("ReduceLogSumExp")
def _log_sum_exp(x: Value, *axes: Any, **how: Any) -> Operand:
    wide = each.cast(x, compute_type(x.dtype))
    largest = _reduced("ReduceMax", wide, *axes, **{**how, "keepdims": 1})
    shift = each.where(each.equal(each.abs_(largest), math.inf), 0, largest)
    total = each.log(_reduced("ReduceSum", each.exp(each.sub(wide, shift)), *axes, **how))
    return each.cast(each.add(total, movement.reshape(shift, total.shape)), x.dtype)


def _reduced(name: str, *inputs: Any, **attributes: Any) -> Operand:
    result: Operand = MEANINGS[name][1](*inputs, **attributes)
    return result


means("DepthToSpace")(movement.depth_to_space)
means("SpaceToDepth")(movement.space_to_depth)


@means("OneHot")
def _one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Operand:
    count, axis = int(number(depth)), one_axis(axis, indices.ndim + 1)
    places = movement.unsqueeze(each.cast(indices, np.int64), axis)
    places = each.where(each.less(places, 0), each.add(places, count), places)
    classes = movement.reshape(creation.arange(0, count), (count, *[1] * (indices.ndim - axis)))
    off, on = (indexing.gather(values, np.int64(which)) for which in (0, 1))
    return each.where(each.equal(places, classes), on, off)


@means("com.microsoft.Gelu", "com.microsoft.BiasGelu")
def _bias_gelu(*terms: Operand) -> Operand:
    return each.gelu(_total(terms))


@means("com.microsoft.FastGelu")
def _fast_gelu(*terms: Operand | None) -> Operand:
    return each.gelu(_total(terms), "tanh")


@means("com.microsoft.QuickGelu")
def _quick_gelu(x: Value, *, alpha: float = 1.702) -> Operand:
    return each.swish(x, alpha)


@means("com.microsoft.SkipLayerNormalization")
def _skip_layer_norm(
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    outputs: Sequence[bool],
    epsilon: float = 1e-12,
) -> list[Operand]:
    if any(outputs[1:3]):
        raise UsageError("its statistics are for training alone")
    total = _total([x, bias, skip])
    return [reductions.layer_norm(total, scale, shift, epsilon=epsilon), *[total] * 3]


@means("com.microsoft.MatMulIntegerToFloat")
def _scaled_matmul(a: Operand, b: Value, a_scale: Operand, b_scale: Value, *rest: Any) -> Operand:
    a_zero, b_zero, bias = (*rest, None, None, None)[:3]
    sums = each.cast(products.matmul(a, b, a_zero, b_zero), FLOAT32)
    return _total([each.mul(sums, each.mul(a_scale, b_scale)), bias])


@means("com.microsoft.DynamicQuantizeMatMul")
def _dynamic_matmul(x: Value, b: Value, b_scale: Value, *rest: Value | None) -> Operand:
    a, a_scale, a_zero = quantization.dynamic_quantize(x)
    return _scaled_matmul(a, b, a_scale, b_scale, a_zero, *rest)


def _on_real_values(function: Any) -> Any:
    """An operator on groups of (values, scale, zero point), then the result's scale and zero."""

    def meaning(*inputs: Any, channels_last: int = 0, **attributes: Any) -> Operand:
        groups = (len(inputs) - 1) // 3
        scale_and_zero = inputs[3 * groups :]
        real = [quantization.dequantize(*inputs[3 * n : 3 * n + 3]) for n in range(groups)]
        if channels_last:
            real = [movement.transpose(x, (0, -1, *range(1, x.ndim - 1))) for x in real]
        result = function(*real, **attributes)
        if channels_last:
            result = movement.transpose(result, (0, *range(2, result.ndim), 1))
        return quantization.quantize(result, *scale_and_zero, dtype=inputs[0].dtype)

    return meaning


for _name in ("Add", "Mul", "Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool"):
    means(f"com.microsoft.QLinear{_name}")(_on_real_values(MEANINGS[_name][1]))
means("com.microsoft.QLinearSoftmax")(
    _on_real_values(
        lambda x, opset, axis=-1: MEANINGS["Softmax"][13 if opset >= 13 else 1](x, axis=axis)
    )
)
for _name in ("QuantizeLinear", "DequantizeLinear"):
    means(f"com.microsoft.{_name}")(MEANINGS[_name][1])


@means("com.microsoft.QLinearConcat")
def _quantized_concat(scale: Value, zero_point: Value, *groups: Value, axis: int) -> Any:
    return _on_real_values(MEANINGS["Concat"][1])(*groups, scale, zero_point, axis=axis)


@means("com.microsoft.QGemm")
def _quantized_gemm(*inputs: Any, alpha: float = 1.0, transA: int = 0, transB: int = 0) -> Operand:
    a, a_scale, a_zero, b, b_scale, b_zero = inputs[:6]
    bias, scale, zero_point = (*inputs[6:], None, None, None)[:3]
    a, b = movement.transpose(a) if transA else a, movement.transpose(b) if transB else b
    sums = each.cast(_total([products.matmul(a, b, a_zero, b_zero), bias]), FLOAT32)
    real = each.mul(sums, each.mul(each.mul(a_scale, b_scale), alpha))
    return real if scale is None else quantization.quantize(real, scale, zero_point)


def _total(terms: Sequence[Operand | None]) -> Operand:
    return functools.reduce(each.add, [term for term in terms if term is not None])
