"""Each operator against onnxruntime, on random shapes, types, attributes and opsets."""

import math

import numpy as np
import pytest
from hypothesis import HealthCheck, given, reject, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from onnx import helper

from tests.ops.onnx_builder import Builder, by_onnxruntime
from tests.support import require_reference

require_reference("onnxruntime")

from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors  # noqa: E402

FLOATS = (np.float32, np.float16, np.float64)
WIDE_INTEGERS = (np.int32, np.int64)
INTEGERS = (*WIDE_INTEGERS, np.int8, np.uint8, np.int16, np.uint32, np.uint64)
ALL = (*FLOATS, *INTEGERS, np.bool_)
TOLERANCES = {"float16": 4e-3, "float32": 2e-5, "float64": 1e-6}
REFUSALS = (ort_errors.NotImplemented, ort_errors.InvalidGraph, ort_errors.Fail)
CASES = {}


class Draws:
    """Random arguments for one model."""

    def __init__(self, data):
        self.draw = data.draw
        self.random = np.random.default_rng(self.draw(st.integers(0, 2**32)))
        self.opset = self.pick(21, 18, 13, 11, 10, 7)
        self.g = Builder(self.opset)

    def since(self, opset):
        self.opset = self.g.opsets[""] = max(self.opset, opset)

    def pick(self, *choices):
        return self.draw(st.sampled_from(choices))

    def ints(self, low, high, count=None):
        if count is None:
            return self.draw(st.integers(low, high))
        return [self.ints(low, high) for _ in range(count)]

    def shape(self, lowest=1, highest=4, side=1):
        return list(
            self.draw(
                hnp.array_shapes(min_dims=lowest, max_dims=highest, min_side=side, max_side=6)
            )
        )

    def broadcastable(self, count):
        shapes = hnp.mutually_broadcastable_shapes(
            num_shapes=count, max_dims=4, min_side=0, max_side=5
        )
        return self.draw(shapes).input_shapes

    def axis(self, rank):
        return self.ints(-rank if self.opset >= 11 else 0, rank - 1)

    def axes(self, rank):
        axes = self.draw(st.permutations(range(rank)))[: self.ints(1, rank)]
        return [axis - rank * (self.opset >= 11 and self.pick(0, 1)) for axis in axes]

    def values(self, shape, dtype=np.float32, low=-3, high=3):
        if np.dtype(dtype).kind == "f":
            return np.asarray(self.random.uniform(low, high, shape)).astype(dtype)
        low = max(low, 0) if np.dtype(dtype).kind in "ub" else low
        return np.asarray(self.random.integers(low, high, shape, endpoint=True)).astype(dtype)

    def tensor(self, *arguments, **options):
        return self.g.feed(self.values(*arguments, **options))

    def operand(self, *arguments, **options):
        """An input or a constant, which take different roads through a plan."""
        return self.pick(self.g.feed, self.g.weight)(self.values(*arguments, **options))

    def listed(self, kind, inputs, since, lists, **attributes):
        """A node whose lists are attributes in older opsets, and inputs from `since` on."""
        if self.opset >= since:
            return self.g.node(kind, *inputs, *map(np.int64, lists.values()), **attributes)
        return self.g.node(kind, *inputs, **lists, **attributes)

    def window(self, dilated=True):
        rank = self.ints(1, 3)
        extents = self.ints(1, 3, rank)
        attributes = {"kernel_shape": extents, "strides": self.ints(1, 3, rank)}
        dilations = [1] * rank
        if auto_pad := self.pick(None, None, "VALID", "SAME_UPPER", "SAME_LOWER"):
            attributes["auto_pad"] = auto_pad
            # onnxruntime crops, where a stride longer than the window makes SAME's pad negative.
            attributes["strides"] = list(map(min, attributes["strides"], extents))
        else:
            attributes["pads"] = [self.ints(0, extent - 1) for extent in extents * 2]
            if dilated:
                dilations = attributes["dilations"] = self.ints(1, 2, rank)
        sizes = [(k - 1) * d + self.ints(1, 5) for k, d in zip(extents, dilations, strict=True)]
        return sizes, attributes


def case(function):
    CASES[function.__name__] = function
    return function


@case
def unary(d):
    d.since(20)
    anywhere = "Abs Neg Floor Ceil Round Sign Exp Sin Cos Atan Sinh Cosh Tanh Asinh Erf Sigmoid"
    within_one = ("Log", "Sqrt", "Reciprocal", "Asin", "Acos", "Atanh", "Tan")
    kind = d.pick(*anywhere.split(), "Relu", "Softplus", "HardSwish", "Gelu", "IsNaN", *within_one)
    bounds = (0.05, 0.95) if kind in within_one else (-3, 3)
    return d.g.node(kind, d.tensor(d.shape(0, side=0), d.pick(*FLOATS), *bounds))


@case
def activation(d):
    shape, alpha = d.shape(), d.pick(0.3, -0.5, 2.0)
    x = d.tensor(shape)
    match d.pick("LeakyRelu", "HardSigmoid", "Elu", "Selu", "PRelu", "Clip"):
        case "PRelu":
            return d.g.PRelu(x, d.operand(shape[d.ints(0, len(shape)) :]))
        case "Clip" if d.opset >= 11:
            return d.g.Clip(x, d.pick(None, -1.0, 2.0), d.pick(None, 1.5))
        case "Clip":
            return d.g.Clip(x, min=alpha)
        case kind:
            return d.g.node(kind, x, alpha=alpha)


@case
def binary(d):
    d.since(18)
    kind = d.pick(
        "Add", "Sub", "Mul", "Div", "Max", "Min", "Mod", "Pow", "Less", "GreaterOrEqual", "Equal"
    )
    dtype, (left, right) = d.pick(*FLOATS, *INTEGERS), d.broadcastable(2)
    options = {"fmod": int(dtype in FLOATS or d.pick(0, 1))} if kind == "Mod" else {}
    a = d.tensor(left, dtype, 1 if kind == "Pow" else -9, 9)
    return d.g.node(kind, a, d.operand(right, dtype, 1, 3), **options)


@case
def bits_and_logic(d):
    d.since(18)
    kind = d.pick("And", "Or", "Xor", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitShift")
    dtype = d.pick(*INTEGERS) if "Bit" in kind else np.bool_
    options = {"direction": d.pick("LEFT", "RIGHT")} if kind == "BitShift" else {}
    return d.g.node(kind, *(d.tensor(s, dtype, -3, 3) for s in d.broadcastable(2)), **options)


@case
def where(d):
    d.since(9)
    dtype, (first, *others) = d.pick(*ALL), d.broadcastable(3)
    return d.g.Where(d.tensor(first, np.bool_), *(d.operand(shape, dtype) for shape in others))


@case
def cast(d):
    to = np.dtype(d.pick(*ALL))
    x = d.tensor(d.shape(0), d.pick(*ALL), 0 if to.kind == "u" else -100, 100)
    return d.g.Cast(x, to=helper.np_dtype_to_tensor_dtype(to))


@case
def reduce(d):
    kind = "Reduce" + d.pick(
        "Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp"
    )
    shape = d.shape()
    exact = kind in ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL1")
    x = d.tensor(shape, d.pick(*FLOATS, *WIDE_INTEGERS * exact), -2 if exact else -1, 1)
    lists = d.pick({}, {"axes": d.axes(len(shape))}, {"axes": d.axes(len(shape))})
    return d.listed(kind, [x], 13 if kind == "ReduceSum" else 18, lists, keepdims=d.pick(0, 1))


@case
def along_an_axis(d):
    shape = d.shape()
    match d.pick("Softmax", "LogSoftmax", "ArgMax", "ArgMin", "CumSum", "TopK"):
        case "Softmax" | "LogSoftmax" as kind:
            axis = d.pick(None, d.axis(len(shape))) if len(shape) > 1 else 0
            return d.g.node(kind, d.tensor(shape, d.pick(*FLOATS)), axis=axis)
        case "CumSum":
            d.since(14)
            x = d.tensor(shape, d.pick(np.float32, *WIDE_INTEGERS))
            return d.g.CumSum(x, d.axis(len(shape)), exclusive=d.pick(0, 1), reverse=d.pick(0, 1))
        case "TopK":
            d.since(11)
            x, axis = d.tensor(shape, d.pick(np.float32, *WIDE_INTEGERS)), d.axis(len(shape))
            return d.g.TopK(x, [d.ints(1, shape[axis])], axis=axis, largest=d.pick(0, 1), outputs=2)
        case kind:
            x = d.tensor(shape, d.pick(np.float32, np.int32))
            last = d.pick(0, 1) if d.opset >= 12 else None
            axis, keepdims = d.axis(len(shape)), d.pick(0, 1)
            return d.g.node(kind, x, axis=axis, keepdims=keepdims, select_last_index=last)


@case
def normalisation(d):
    shape, dtype, epsilon = d.shape(3), d.pick(np.float32, np.float16), d.pick(0.01, 0.5)
    x = d.tensor(shape, dtype)
    kind = d.pick("Layer", "RMS", "Batch", "Instance") + "Normalization"
    if kind[0] in "BI":
        count = 4 if kind[0] == "B" else 2
        parameters = [d.operand(shape[1], dtype, 0.5, 2) for _ in range(count)]
        return d.g.node(kind, x, *parameters, epsilon=epsilon)
    d.since(23)
    axis = d.axis(len(shape))
    parameters = [
        d.operand(shape[axis:], dtype) for _ in range(1 if kind[0] == "R" else d.ints(1, 2))
    ]
    outputs = d.pick(1, 3) if kind[0] == "L" and dtype == np.float32 else 1
    return d.g.node(kind, x, *parameters, axis=axis, epsilon=epsilon, outputs=outputs)


@case
def slices(d):
    shape = d.shape(side=0)
    axes = d.axes(len(shape))
    lists = {name: [d.pick(d.ints(-8, 8), 2**40) for _ in axes] for name in ("starts", "ends")}
    lists["axes"] = axes
    if d.opset >= 10:
        lists["steps"] = [d.pick(1, 2, -1, -3) for _ in axes]
    return d.listed("Slice", [d.tensor(shape, d.pick(*ALL))], 10, lists)


@case
def movement(d):
    shape, dtype = d.shape(), d.pick(*ALL)
    x, rank = d.tensor(shape, dtype), len(shape)
    axis = d.axis(rank)
    match d.pick(
        "Transpose", "Concat", "Split", "Tile", "Expand", "Reshape", "Flatten", "Unsqueeze"
    ):
        case "Transpose":
            return d.g.Transpose(x, perm=d.pick(None, d.draw(st.permutations(range(rank)))))
        case "Concat":
            shape[axis] = d.ints(0, 3)
            return d.g.Concat(x, d.operand(shape, dtype), x, axis=axis)
        case "Split":
            first = d.ints(0, shape[axis])
            sizes = {"split": [first, shape[axis] - first]}
            return d.listed("Split", [x], 13, sizes, axis=axis, outputs=2)
        case "Tile":
            return d.g.Tile(x, d.ints(0, 3, rank))
        case "Expand":
            d.since(8)
            return d.g.Expand(x, [2, *(d.pick(1, n) if n > 1 else d.ints(1, 3) for n in shape)])
        case "Reshape":
            return d.g.Reshape(x, d.pick([0, -1], [-1], [1, math.prod(shape)]))
        case "Flatten":
            return d.g.Flatten(x, axis=axis)
        case "Unsqueeze":
            return d.listed("Unsqueeze", [x], 13, {"axes": d.axes(rank)})


@case
def pad(d):
    shape, mode = d.shape(), d.pick("constant", "reflect", "edge", "wrap")
    d.since(19 if mode == "wrap" else 7)
    pads = [d.ints(-(n > 2), n - 1) if mode == "constant" else d.ints(0, n - 1) for n in shape * 2]
    if d.opset < 11:
        return d.g.Pad(d.tensor(shape), pads=pads, mode=mode, value=1.5)
    dtype = d.pick(np.float32, np.int64, np.uint8)
    return d.g.Pad(d.tensor(shape, dtype), pads, d.pick(None, dtype(7)), mode=mode)


@case
def gathers(d):
    d.since(13)
    shape = d.shape(2)
    x, axis = d.operand(shape, d.pick(*ALL)), d.axis(len(shape))
    indices = (d.pick(*WIDE_INTEGERS), -shape[axis], shape[axis] - 1)
    match d.pick("Gather", "GatherElements", "GatherND", "Trilu"):
        case "Gather":
            return d.g.Gather(x, d.operand(d.shape(0, 2), *indices), axis=axis)
        case "GatherElements":
            return d.g.GatherElements(
                x, d.tensor([d.ints(1, n) for n in shape], *indices), axis=axis
            )
        case "GatherND":
            batch = d.pick(0, 1)
            indexed = shape[batch : batch + d.ints(1, len(shape) - batch)]
            rows = [d.values([*shape[:batch], 3], np.int64, -n, n - 1) for n in indexed]
            return d.g.GatherND(x, d.g.feed(np.stack(rows, -1)), batch_dims=batch)
        case "Trilu":
            d.since(14)
            return d.g.Trilu(x, d.ints(-7, 7), upper=d.pick(0, 1))


@case
def products(d):
    (m, k, n), dtype = d.ints(1, 20, 3), d.pick(*FLOATS)
    if d.pick(0, 1):
        flip_a, flip_b = d.pick(0, 1), d.pick(0, 1)
        a, b = (
            d.tensor((k, m) if flip_a else (m, k), dtype),
            d.operand((n, k) if flip_b else (k, n), dtype),
        )
        c = d.operand(d.pick((), (n,), (m, 1), (m, n)), dtype)
        factors = {"alpha": d.pick(1.0, 0.5), "beta": d.pick(1.0, 0.0, -2.0)}
        return d.g.Gemm(a, b, c, transA=flip_a, transB=flip_b, **factors)
    d.since(9)
    dtype, (left, right) = d.pick(dtype, np.int32), d.broadcastable(2)
    if 0 in (*left, *right):
        reject()
    a = d.tensor(d.pick((*left, m, k), (k,)), dtype)
    return d.g.MatMul(a, d.operand(d.pick((*right, k, n), (k,)), dtype))


@case
def convolutions(d):
    (sizes, window), (group, inputs, outputs) = d.window(), d.ints(1, 3, 3)
    dtype, extents = d.pick(np.float32, np.float16), window["kernel_shape"]
    x = d.tensor([d.ints(1, 2), group * inputs, *sizes], dtype)
    bias = d.pick(None, d.operand(group * outputs, dtype))
    if d.pick(0, 1):
        w = d.operand([group * outputs, inputs, *extents], dtype)
        return d.g.Conv(x, w, bias, group=group, **window)
    if "auto_pad" not in window:
        window["output_padding"] = [d.ints(0, stride - 1) for stride in window["strides"]]
    w = d.operand([group * inputs, outputs, *extents], dtype)
    return d.g.ConvTranspose(x, w, bias, group=group, **window)


@case
def pools(d):
    kind = d.pick("MaxPool", "AveragePool")
    sizes, window = d.window(dilated=d.opset >= (10 if kind == "MaxPool" else 19))
    if d.opset >= 10 and "auto_pad" not in window:
        window["ceil_mode"] = d.pick(0, 1)
    x = d.tensor([d.ints(1, 2), d.ints(1, 3), *sizes], d.pick(np.float32, np.float16))
    if kind == "AveragePool":
        return d.g.AveragePool(x, count_include_pad=d.pick(0, 1), **window)
    d.since(8)
    return d.g.MaxPool(x, outputs=d.pick(1, 2), storage_order=d.pick(0, 1), **window)


@case
def resize(d):
    sizes, mode = d.ints(2, 7, 2), d.pick("nearest", "linear", "cubic")
    x = d.tensor([1, 2, *sizes])
    scales = np.array([1, 1, *(d.pick(0.5, 0.75, 1.2, 1.5, 2, 3) for _ in sizes)], np.float32)
    if d.opset <= 10 and mode != "cubic":
        d.since(10)
        return d.g.Resize(x, scales, mode=mode)
    d.since(19)
    how = {
        "mode": mode,
        "nearest_mode": d.pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    }
    how["coordinate_transformation_mode"] = d.pick("half_pixel", "asymmetric", "pytorch_half_pixel")
    if mode == "cubic":
        how |= {"cubic_coeff_a": d.pick(-0.75, -0.5), "exclude_outside": d.pick(0, 1)}
    if d.pick(0, 1):
        return d.g.Resize(x, None, scales, **how)
    if d.pick(0, 1):
        how["coordinate_transformation_mode"] = "align_corners"
    return d.g.Resize(x, None, None, [1, 2, *d.ints(2, 12, 2)], **how)


@case
def grid_sample(d):
    d.since(20)
    rank, mode = d.pick((2, "linear"), (2, "nearest"), (2, "cubic"), (3, "linear"), (3, "nearest"))
    x = d.tensor([2, 2, *d.ints(2, 5, rank)])
    grid = d.tensor([2, *d.ints(1, 4, rank), rank], np.float32, -1.6, 1.6)
    padding = d.pick("zeros", "border", "reflection")
    return d.g.GridSample(x, grid, mode=mode, padding_mode=padding, align_corners=d.pick(0, 1))


@case
def quantisation(d):
    d.since(13)
    shape, dtype = d.shape(2), d.pick(np.uint8, np.int8)
    axis = d.axis(len(shape))
    spread = d.pick((), shape[axis])
    parameters = d.operand(spread, np.float32, 0.01, 0.1), d.operand(spread, dtype, -99, 99)
    match d.pick("Quantize", "Dequantize", "Dynamic"):
        case "Quantize":
            return d.g.QuantizeLinear(d.tensor(shape), *parameters, axis=axis)
        case "Dequantize":
            return d.g.DequantizeLinear(d.tensor(shape, dtype, -128, 127), *parameters, axis=axis)
        case "Dynamic":
            return d.g.DynamicQuantizeLinear(d.tensor(shape, np.float32, d.pick(-3, 1)), outputs=3)


@case
def integer_products(d):
    d.since(10)
    # Small weights, since onnxruntime's kernels for some CPUs saturate pairs of products.
    weights, (m, k, n) = (d.pick(np.uint8, np.int8), -60, 60), d.ints(1, 9, 3)
    zeros = d.operand((), np.uint8, 0, 255), d.operand((), *weights)
    if d.pick(0, 1):
        kinds, window = ("MatMulInteger", "QLinearMatMul"), {}
        a, b, bias = d.tensor((2, m, k), np.uint8, 0, 255), d.operand((k, n), *weights), []
    else:
        kinds, (sizes, window) = ("ConvInteger", "QLinearConv"), d.window()
        a = d.tensor((1, k, *sizes), np.uint8, 0, 255)
        b, bias = (
            d.operand((n, k, *window["kernel_shape"]), *weights),
            [d.operand(n, np.int32, -999, 999)],
        )
    if d.pick(0, 1):
        return d.g.node(kinds[0], a, b, *zeros, **window)
    by_column = np.float32(2.0) ** d.values(d.pick((), n), np.int8, -6, -4)
    scaled = (a, 0.25, zeros[0], b, by_column, zeros[1], 2.0, np.uint8(100))
    return d.g.node(kinds[1], *scaled, *bias, **window)


@pytest.mark.parametrize("name", CASES)
@settings(suppress_health_check=[HealthCheck.too_slow, HealthCheck.filter_too_much])
@given(data=st.data())
def test_it_agrees(run, name, data):
    draws = Draws(data)
    model = draws.g.model(*np.atleast_1d(CASES[name](draws)).tolist())
    try:
        expected = by_onnxruntime(model, draws.g.feeds)
    except REFUSALS:
        reject()
    for ours, theirs in zip(run(model, draws.g.feeds), expected, strict=True):
        tolerance = TOLERANCES.get(theirs.dtype.name, 0)
        scale = np.abs(theirs[np.isfinite(theirs)], dtype=float).max(initial=1)
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance * scale, strict=True)


def contributed_operators():
    """What onnxruntime's optimiser and quantiser write, in its own domain."""
    g, random = Builder(opset=17), np.random.default_rng(0)
    x, row = g.feed(random.standard_normal((2, 3, 8), np.float32)), random.random(8, np.float32)
    images = g.feed(random.integers(0, 256, (1, 2, 4, 4), np.uint8))
    matrix, zero = random.integers(-60, 60, (8, 8), np.int8), np.uint8(100)
    coded, result = (images, 0.03125, zero), (0.0625, zero)
    rows = (g.Reshape(images, [4, 8]), 0.03125, zero)
    calls = [
        ("Gelu", [x], {}),
        ("BiasGelu", [x, row], {}),
        ("FastGelu", [x, row], {}),
        ("QuickGelu", [x], {}),
        ("SkipLayerNormalization", [x, g.Relu(x), row, row, row], {"epsilon": 1e-3}),
        ("DynamicQuantizeMatMul", [x, matrix, row, np.zeros(8, np.int8), row], {}),
        ("MatMulIntegerToFloat", [rows[0], matrix, 0.5, row, zero], {}),
        (
            "QGemm",
            [*rows, matrix, 0.015625, np.int8(0), np.arange(8, dtype=np.int32), *result],
            {"transB": 1},
        ),
        ("QLinearAdd", [*coded, *coded, *result], {}),
        ("QLinearMul", [*coded, *coded, *result], {}),
        ("QLinearWhere", [np.arange(4) > 1, *coded, images, *result, *result], {}),
        ("QLinearConcat", [*result, *coded, *coded], {"axis": 1}),
        ("QLinearSoftmax", [*coded, 1 / 256, np.uint8(0)], {"axis": 1, "opset": 13}),
        ("QLinearSigmoid", [*coded, *result], {}),
        ("QLinearLeakyRelu", [*coded, *result], {"alpha": 0.3}),
        ("QLinearAveragePool", [*coded, *result], {"kernel_shape": [3, 3]}),
        ("QLinearGlobalAveragePool", [*coded, *result], {"channels_last": 1}),
        ("QuantizeLinear", [x, *result], {}),
        ("DequantizeLinear", [*coded], {}),
    ]
    outputs = [g.node(kind, *inputs, domain="com.microsoft", **how) for kind, inputs, how in calls]
    return g, [*outputs, g.SimplifiedLayerNormalization(x, row)]


def test_onnxruntimes_own_operators_agree(run):
    g, outputs = contributed_operators()
    model = g.model(*outputs)
    for name, ours, theirs in zip(
        outputs, run(model, g.feeds), by_onnxruntime(model, g.feeds), strict=True
    ):
        # A quantised result may round a half the other way.
        tolerance = 1 if theirs.dtype == np.uint8 else 1e-4
        np.testing.assert_allclose(ours, theirs, 1e-5, tolerance, err_msg=name, strict=True)
