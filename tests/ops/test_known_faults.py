"""Sixteen kinds of fault that GPU inference backends have shipped, each across our operators."""

import ml_dtypes
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from musasim import ops
from tests.ops.onnx_builder import Builder, by_onnxruntime

INF, NAN = np.inf, np.nan
HALVES = [np.float16, ml_dtypes.bfloat16]
PAST_A_GRID = 65_536 + 3


def f32(*values):
    return np.array(values, np.float32)


def i64(*values):
    return np.array(values, np.int64)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.fixture(scope="module")
def one(run):
    """The outputs of one node. Arrays are inputs, and anything else is a constant."""

    def one(kind, *inputs, outputs=1, oracle=False, **attributes):
        g = Builder(opset=23)
        names = [g.feed(x) if isinstance(x, np.ndarray) else x for x in inputs]
        results = np.atleast_1d(g.node(kind, *names, outputs=outputs, **attributes)).tolist()
        model = g.model(*results)
        got = run(model, g.feeds)
        if oracle:
            for ours, theirs in zip(got, oracle(model, g.feeds), strict=True):
                np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4, strict=True)
        return got[0] if outputs == 1 else got

    return one


def by_reference(model, inputs):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, inputs)


def same(got, expected):
    np.testing.assert_array_equal(got.astype(np.float64), expected, strict=False)
    assert got.shape == np.shape(expected) or np.ndim(expected) == 0


def by_rows(count):
    """Every family, on `count` small samples: its kind, inputs and attributes."""
    rows, images = normal(count, 2), normal(count, 2, 2, 2)
    pair, filters = f32(1, 2), normal(2, 2, 1, 1)
    indices = np.arange(count)[::-1].copy()
    return {
        "unary": ("Tanh", [rows], {}),
        "binary": ("Add", [rows, pair], {}),
        "select": ("Where", [rows > 0, rows, pair], {}),
        "batch_norm": ("BatchNormalization", [rows, pair, pair, pair, pair], {}),
        "layer_norm": ("LayerNormalization", [rows * 100, pair], {"epsilon": 1.0}),
        "softmax": ("Softmax", [rows], {}),
        "softmax_inner": ("Softmax", [images], {"axis": 1}),
        "reduce": ("ReduceSum", [rows, [1]], {}),
        "arg_max": ("ArgMax", [rows], {"axis": 1}),
        "top_k": ("TopK", [rows, [1]], {"outputs": 2}),
        "cumsum": ("CumSum", [rows, 1], {}),
        "transpose": ("Transpose", [images], {"perm": [0, 1, 3, 2]}),
        "concat": ("Concat", [rows, rows], {"axis": 1}),
        "slice": ("Slice", [rows, [1], [2], [1]], {}),
        "pad": ("Pad", [rows, [0, 1, 0, 1]], {"mode": "edge"}),
        "tile": ("Tile", [rows, [1, 2]], {}),
        "trilu": ("Trilu", [images], {}),
        "gather": ("Gather", [normal(max(count, 1), 2), indices], {}),
        "gather_elements": ("GatherElements", [rows, (rows > 0).astype(np.int64)], {"axis": 1}),
        "gather_nd": ("GatherND", [normal(max(count, 1), 2), indices[:, None]], {}),
        "matmul": ("MatMul", [images, images], {}),
        "gemm": ("Gemm", [rows, normal(2, 3)], {}),
        "conv": ("Conv", [images, filters], {}),
        "depthwise": ("Conv", [images, normal(2, 1, 2, 2)], {"group": 2}),
        "deconv": ("ConvTranspose", [images, filters], {}),
        "pool": ("MaxPool", [images], {"kernel_shape": [2, 2]}),
        "global_pool": ("GlobalAveragePool", [images], {}),
        "resize": ("Resize", [images, None, f32(1, 1, 2, 1)], {"mode": "linear"}),
        "grid_sample": ("GridSample", [images, normal(count, 1, 1, 2)], {}),
        "quantize": ("QuantizeLinear", [rows, 0.125], {}),
    }


@pytest.fixture(scope="module")
def many_rows():
    return by_rows(PAST_A_GRID)


@pytest.mark.parametrize("family", by_rows(1))
def test_a_batch_may_be_longer_than_a_grid(one, many_rows, family):
    kind, inputs, attributes = many_rows[family]
    one(kind, *inputs, oracle=by_onnxruntime, **attributes)


def test_the_last_of_65536_rows_is_normalised(one):
    x = np.full((65_536, 2), 3, np.float32)
    parameters = [f32(value, value) for value in (2, 1, 1, 4)]
    same(one("BatchNormalization", x, *parameters, epsilon=0.0), np.full(x.shape, 3))


@pytest.mark.parametrize("flipped", [False, True])
def test_there_may_be_more_tiles_than_a_grid_is_high(one, flipped):
    x = np.tile(np.arange(3, dtype=np.float16), (2_200_000, 1))
    x = np.ascontiguousarray(x.T) if flipped else x
    np.testing.assert_array_equal(one("Transpose", x), x.T)


@pytest.mark.parametrize("flipped", [False, True])
def test_a_product_may_have_more_tiles_than_a_grid_is_high(one, flipped):
    tall, wide = np.ones((8_500_000, 1), np.float32), f32([2])
    tall[-1] = 3
    got = one("MatMul", wide, tall.T) if flipped else one("MatMul", tall, wide)
    np.testing.assert_array_equal(got.ravel(), 2 * tall.ravel())


@pytest.mark.slow
def test_offsets_pass_32_bits(rank):
    table = np.zeros((65_537, 32_768), np.uint8)
    table[-1] = 7
    x = ops.to_device(rank.device(), table)
    last, sevens = ops.to_device(rank.device(), i64(65_536)), np.full((1, 32_768), 7)
    same(ops.gather(x, last).numpy(), sevens)
    same(ops.gather_nd(x, ops.reshape(last, (1, 1))).numpy(), sevens)
    same(ops.gather_elements(x, ops.expand(last, (1, 32_768))).numpy(), sevens)
    same(ops.slice(x, [-1, 1], [65_537, 32_768], steps=[1, 2]).numpy(), sevens[:, ::2])
    same(ops.pad(x, [-65_536, 0, 0, 0]).numpy(), sevens)
    assert ops.reduce_max(x, 1).numpy()[-2:].tolist() == [0, 7]
    assert ops.arg_max(ops.reshape(x, (-1,))).numpy().tolist() == [2**31]


@pytest.mark.slow
def test_every_element_past_2_to_the_31_is_computed(one):
    got = one("Add", np.zeros((3, 2**30), np.uint8), np.uint8(1))
    assert (got.shape, got.min(), got.max()) == ((3, 2**30), 1, 1)


@pytest.mark.parametrize("dtype", HALVES)
def test_sums_of_16_bit_floats_are_kept_in_float32(one, dtype):
    large, ones = np.full((1, 64), 8000, dtype), np.ones((1, 4096), dtype)
    signs = np.resize(np.array([1, -1], dtype), (1, 64))
    same(one("RMSNormalization", large, np.ones(64, dtype)), np.ones((1, 64)))
    same(one("LayerNormalization", large * signs, np.ones(64, dtype)), signs)
    same(one("ReduceMean", large), large[:, :1])
    same(one("ReduceL2", large), 8 * large[:, :1])
    same(one("GlobalAveragePool", large[None]), large[None, :, :1])
    same(one("AveragePool", large[None], kernel_shape=[64]), large[None, :, :1])
    for kind in ("ReduceSum", "ReduceL1", "ReduceSumSquare"):
        same(one(kind, ones), [[4096]])
    assert one("CumSum", ones, 1)[0, -1] == 4096
    same(one("MatMul", ones, ones.T), [[4096]])
    same(one("Conv", ones[..., None], ones[..., None]), [[[4096]]])
    same(one("ConvTranspose", ones[..., None], ones.T[..., None]), [[[4096]]])
    same(one("Softmax", np.zeros(2**17, dtype)), 2.0**-17)


@pytest.mark.parametrize("length", [3, 33, 1000, 70_000])
def test_no_maximum_starts_from_zero(one, length):
    x = -1000 - np.arange(length, dtype=np.float32)
    for kind in ("Softmax", "LogSoftmax", "ReduceMax", "ArgMax"):
        one(kind, x, oracle=by_onnxruntime)
    one("Softmax", np.stack([x, x], 1), axis=0, oracle=by_onnxruntime)
    same(one("ReduceMin", -x), [1000])
    same(one("ReduceMax", x.astype(np.int32)), [-1000])
    same(one("TopK", x, [1], outputs=2)[0], [-1000])
    same(one("GlobalMaxPool", x[None, None]), [[[-1000]]])
    assert one("MaxPool", x[None, None], kernel_shape=[2], pads=[1, 1]).max() == -1000


@pytest.mark.parametrize("dtype", [np.float32, np.float64, *HALVES])
def test_no_extreme_starts_from_a_finite_value(one, dtype):
    low = np.full(2, -INF, dtype)
    same(one("ReduceMax", low), [-INF])
    same(one("ReduceMin", -low), [INF])
    same(one("GlobalMaxPool", low[None, None]), [[[-INF]]])
    values, places = one("MaxPool", low[None, None], kernel_shape=[2], outputs=2)
    assert (values.item(), places.item()) == (-INF, 0)
    assert one("ArgMax", low, select_last_index=1).item() == 1
    assert one("ArgMin", -low).item() == 0
    assert one("TopK", low, [2], outputs=2)[1].tolist() == [0, 1]
    same(one("Clip", low, None, np.ones((), dtype)), low)


def test_nan_is_never_lost(one):
    a, b = f32(NAN, 1, 2), f32(1, NAN, 3)
    same(one("Max", a, b), [NAN, NAN, 3])
    same(one("Min", a, b), [NAN, NAN, 2])
    same(one("Clip", a, 0.0, 1.5), [NAN, 1, 1.5])
    for kind in ("Relu", "LeakyRelu", "HardSigmoid", "HardSwish", "Softplus", "Sign", "Sigmoid"):
        assert np.isnan(one(kind, a)).tolist() == [True, False, False], kind
    for length, place in ((3, 0), (3, 2), (5000, 1), (5000, 4999)):
        x = np.ones((1, 1, length), np.float32)
        x[..., place] = NAN
        for kind in ("ReduceMax", "ReduceMin", "GlobalMaxPool", "Softmax"):
            assert np.isnan(one(kind, x)).all(), kind
        assert np.isnan(one("MaxPool", x, kernel_shape=[length])).all()


def test_nan_survives_an_activation_fused_into_a_product(run):
    g = Builder()
    y = g.Relu(g.MatMul(g.feed(f32([NAN], [1])), f32([1, -1])))
    same(run(g.model(y), g.feeds)[0], [[NAN, NAN], [1, 0]])


@pytest.mark.parametrize(("length", "k"), [(5, 3), (300, 40), (5000, 7), (5000, 2500)])
def test_of_equal_values_the_first_comes_first(one, length, k):
    x = f32(2, 2, 2, 3, 4) if length == 5 else np.round(normal(length))
    for largest, keys in ((1, -x), (0, x)):
        values, indices = one("TopK", x, [k], outputs=2, largest=largest)
        same(indices, np.argsort(keys, kind="stable")[:k])
        same(values, x[indices])
    for kind in ("ArgMax", "ArgMin"):
        one(kind, np.sign(x), oracle=by_onnxruntime)
        one(kind, np.sign(x), select_last_index=1, oracle=by_onnxruntime)
    one("MaxPool", x[None, None], kernel_shape=[3], outputs=2, oracle=by_onnxruntime)


@pytest.mark.parametrize(
    ("kind", "shapes", "extra", "expected"),
    [
        ("MatMul", [(2, 0), (0, 3)], [], np.zeros((2, 3))),
        ("Gemm", [(2, 0), (0, 3)], [f32(1, 2, 3)], [[1, 2, 3]] * 2),
        ("Conv", [(1, 0, 2), (3, 0, 1)], [f32(1, 2, 3)], [[[1, 1], [2, 2], [3, 3]]]),
        ("Pad", [(2, 0)], [[0, 1, 0, 2], 5.0], np.full((2, 3), 5)),
        ("ReduceSum", [(2, 0)], [[1]], [[0], [0]]),
        ("ReduceL2", [(2, 0)], [[1]], [[0], [0]]),
        ("ReduceProd", [(2, 0)], [[1]], [[1], [1]]),
        ("ReduceMax", [(2, 0)], [[1]], [[-INF], [-INF]]),
        ("ReduceMin", [(2, 0)], [[1]], [[INF], [INF]]),
    ],
)
def test_empty_inputs_still_write_their_output(rank, kind, shapes, extra, expected):
    g = Builder()
    model = g.model(g.node(kind, *(g.feed(np.zeros(s, np.float32)) for s in shapes), *extra))
    with ops.Model(rank, model) as loaded:
        plan = loaded.plan(g.feeds)
        plan.outputs[0].write(np.full(np.shape(expected), 99, np.float32))
        plan.launch()
        same(plan.read()[0], expected)


@pytest.mark.parametrize("family", by_rows(1))
def test_a_batch_may_be_empty(one, family):
    results = []
    for count in (0, 1):
        kind, inputs, attributes = by_rows(count)[family]
        result = one(kind, *inputs, **attributes)
        results.append(result[0] if isinstance(result, list) else result)
    assert results[0].shape == (0, *results[1].shape[1:])
    assert results[0].dtype == results[1].dtype


def test_each_end_has_its_own_pad(one):
    x, window = f32([[1, 2, 3, 4]]), {"kernel_shape": [3], "pads": [0, 2]}
    same(one("AveragePool", x, **window), [[[2, 3, 3.5, 4]]])
    counted = one("AveragePool", x, count_include_pad=1, **window)
    np.testing.assert_allclose(counted, [[[2, 3, 7 / 3, 4 / 3]]], rtol=1e-6)
    image, filters = normal(1, 2, 6, 7), normal(2, 2, 3, 3)
    uneven = {"pads": [0, 2, 1, 0], "dilations": [2, 1], "oracle": by_onnxruntime}
    for kind in ("MaxPool", "AveragePool"):
        one(kind, image, kernel_shape=[3, 3], **uneven)
    for kind in ("Conv", "ConvTranspose"):
        one(kind, image, filters, **uneven)
        one(kind, image, filters[:, :1], group=2, **uneven)
    one(
        "ConvInteger",
        (image > 0).view(np.uint8),
        (filters > 0).view(np.uint8),
        np.uint8(1),
        **uneven,
    )


def test_ceil_mode_adds_no_window_of_padding_alone(one):
    x = f32([[1, 2, 3, 4, 5]])
    window = {"kernel_shape": [2], "strides": [2], "pads": [1, 1], "ceil_mode": 1}
    same(one("AveragePool", x, **window), [[[1, 2.5, 4.5]]])
    same(one("AveragePool", x, count_include_pad=1, **window), [[[0.5, 2.5, 4.5]]])
    same(one("MaxPool", x, **window), [[[1, 3, 5]]])
    same(one("MaxPool", x, outputs=2, **window)[1], [[[0, 2, 4]]])


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_indices_count_from_the_end(one, dtype):
    x, indices = f32([1, 2, 3], [4, 5, 6]), np.array([-1, 0], dtype)
    same(one("Gather", x, indices, axis=-1), [[3, 1], [6, 4]])
    same(one("Gather", x, dtype(-2), axis=-1), [2, 5])
    same(one("GatherElements", x, indices[:, None], axis=-1), [[3], [4]])
    same(one("GatherND", x, np.array([[-1, -3], [0, -1]], dtype)), [4, 3])


def test_axes_count_from_the_end(one):
    x = normal(2, 3, 4)
    by_attribute = ("Softmax", "LogSoftmax", "ArgMax", "ArgMin", "Flatten")
    for kind, inputs, attributes in [
        *((kind, [x], {"axis": -2}) for kind in by_attribute),
        ("Concat", [x, x], {"axis": -2}),
        ("Split", [x, [1, 2]], {"axis": -2, "outputs": 2}),
        ("TopK", [x, [2]], {"axis": -2, "outputs": 2}),
        ("LayerNormalization", [x, x[0]], {"axis": -2}),
        ("QuantizeLinear", [x, f32(0.125, 0.25, 0.5)], {"axis": -2}),
        ("CumSum", [x, -2], {}),
        ("ReduceMean", [x, [-1, -3]], {}),
        ("Unsqueeze", [x, [-1, -3]], {}),
        ("Squeeze", [x[:, :1], [-2]], {}),
        ("Slice", [x, [-1], [-9], [-2], [-1]], {}),
        ("Pad", [x, [1, 2], None, [-2]], {}),
        ("Resize", [x, None, f32(2)], {"axes": [-1]}),
    ]:
        one(kind, *inputs, oracle=by_reference, **attributes)


@pytest.mark.parametrize("n", [warp + step for warp in (32, 64, 128) for step in (-1, 0, 1)])
def test_rows_near_any_warp_size_are_read_whole(one, n):
    x = np.tile(np.arange(1, n + 1, dtype=np.float32), (3, 1))
    same(one("ReduceSum", x, [1]), [[n * (n + 1) / 2]] * 3)
    same(one("CumSum", x, 1), x.cumsum(1))
    same(one("ArgMax", x, axis=1), [[n - 1]] * 3)
    same(one("TopK", x, [2], outputs=2)[0], [[n, n - 1]] * 3)
    same(one("MatMul", x, np.ones(n, np.float32)), [n * (n + 1) / 2] * 3)
    one("Softmax", x, oracle=by_onnxruntime)
    one("LayerNormalization", x, x[0] / n, oracle=by_onnxruntime)


def test_host_values_reach_kernels_in_any_place(rank, run):
    g = Builder()
    mask = g.feed(f32(0, 1, 1))
    extent = g.Cast(g.Gather(g.Shape(mask), 0), to=1)
    outputs = [
        g.Sub(1.0, mask),
        g.Sub(extent, mask),
        g.Where(np.array([True, False, True]), extent, mask),
        g.Concat(g.Unsqueeze(extent, [0]), mask, axis=0),
        g.Gather(g.Concat(g.Shape(mask), [7], axis=0), g.Cast(mask, to=7)),
        g.MatMul(f32(1, 2, 3), mask),
    ]
    got = [y.tolist() for y in run(g.model(*outputs), g.feeds)]
    assert got == [[1, 0, 0], [3, 2, 2], [3, 1, 3], [3, 0, 1, 1], [3, 7, 7], 5]
    on_device = ops.to_device(rank.device(), g.feeds[mask])
    assert ops.sub(1, on_device).numpy().tolist() == [1, 0, 0]
    assert ops.sub(f32(1, 2, 3), on_device).numpy().tolist() == [1, 1, 2]
