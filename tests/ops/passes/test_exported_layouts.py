"""Exports that move data in several steps, or stay in 16 bits, take the launches that they need."""

import numpy as np
import pytest

from musasim import ops
from musasim.ops.operators.weights import LINEAR
from tests.ops.onnx_builder import Builder, by_onnxruntime, largest_error
from tests.ops.passes.exported import (
    BATCH,
    HEADS,
    TOKENS,
    WIDTH,
    attended,
    heads,
    linear,
    norm,
    normal,
)


def conv(g, x, inputs, outputs, taps=1):
    weights = normal(outputs, inputs, taps, taps) / taps / inputs**0.5
    return g.Relu(g.Conv(x, weights, normal(outputs), pads=[taps // 2] * 4))


@pytest.mark.parametrize(
    ("corners", "copies"),
    [
        ([(0, 0), (1, 0), (0, 1), (1, 1)], 1),
        ([(0, 0), (0, 1), (1, 0), (1, 1)], 1),
        ([(0, 0), (1, 1), (0, 1), (1, 0)], 4),
        ([(0, 0), (0, 1), (1, 0)], 3),
    ],
)
def test_patches_merge_in_one_copy_if_they_lie_evenly(launches, corners, copies):
    g = Builder()
    x = g.feed(normal(2, 4, 6, 8))
    parts = [g.Slice(x, list(corner), [9, 9], [1, 2], [2, 2]) for corner in corners]
    assert len(launches(g, g.Concat(*parts, axis=3))) == copies


@pytest.mark.parametrize(("middle", "copies"), [((2, 6, 4, 5), 1), ((2, 3, 8, 5), 2)])
def test_transpositions_with_a_reshape_between_are_one_if_the_axes_divide(launches, middle, copies):
    g = Builder()
    x = g.Transpose(g.feed(normal(2, 12, 2, 5)), perm=[0, 2, 1, 3])
    assert len(launches(g, g.Transpose(g.Reshape(x, list(middle)), perm=[3, 2, 0, 1]))) == copies


@pytest.mark.parametrize("colours", [1, 3, 4])
def test_an_image_stays_channels_last_from_its_stem_to_its_pool(launches, colours):
    g = Builder()
    x = conv(g, g.feed(normal(2, colours, 6, 6)), colours, 16, 3)
    x = g.Reshape(g.Transpose(g.Reshape(x, [2, 2, 8, 6, 6]), perm=[0, 2, 1, 3, 4]), [2, 16, 6, 6])
    x = g.Resize(conv(g, g.Slice(x, [8], [16], [1]), 8, 8), None, np.float32([1, 1, 2, 2]))
    y = linear(g, g.Flatten(g.GlobalAveragePool(conv(g, x, 8, WIDTH))), 8)
    expected = ["elementwise", "conv", "strided", "conv", "resize", "conv", "reduce", "matmul"]
    assert launches(g, y) == expected


def test_flattened_projections_leave_their_residual_to_the_norm(launches):
    g = Builder()
    x = norm(g, g.feed(normal(BATCH, TOKENS, WIDTH)))
    for seed in range(2):
        y = g.Gemm(
            g.Reshape(norm(g, x), [-1, WIDTH]), normal(WIDTH, WIDTH) / 6, normal(WIDTH, seed=seed)
        )
        x = g.Add(x, g.Reshape(y, [BATCH, TOKENS, WIDTH]))
    assert launches(g, norm(g, x)) == ["layer_norm", *["layer_norm", "matmul"] * 2, "layer_norm"]


def test_scaled_queries_and_keys_with_no_bias_share_a_projection(launches):
    g = Builder()
    x = norm(g, g.feed(normal(BATCH, TOKENS, WIDTH)))
    q, k = (
        g.Transpose(g.Reshape(each, [BATCH, TOKENS, HEADS, -1]), perm=[0, 2, 1, 3])
        for each in (g.Div(linear(g, x, WIDTH, 1), 3.0), g.MatMul(x, normal(WIDTH, WIDTH) / 6))
    )
    expected = ["layer_norm", "matmul", "attention", "matmul"]
    assert launches(g, attended(g, q, k, heads(g, x, 3))) == expected


@pytest.mark.parametrize(("gain", "is_folded"), [(0.5, True), (1e-7, False), (1e5, False)])
def test_a_layer_scale_goes_into_weights_that_can_hold_it(rank, launches, gain, is_folded):
    g = Builder()
    x = g.feed(normal(BATCH, WIDTH))
    y = g.Mul(linear(g, x, WIDTH), gain * normal(WIDTH, seed=5))
    launches(g, y)
    with ops.Model(rank, g.model(y)) as model:
        assert model.plan(g.feeds).weight_bytes == 4 * WIDTH * (WIDTH + 2 - is_folded)


def test_a_product_of_weights_is_computed_once(launches):
    g = Builder()
    table = g.Sigmoid(linear(g, normal(TOKENS, WIDTH), WIDTH))
    assert launches(g, g.Add(g.feed(normal(BATCH, TOKENS, WIDTH)), table)) == ["elementwise"]


def test_a_half_precision_export_has_no_casts_round_its_norm(rank):
    g = Builder()
    x = g.Cast(g.feed(100 * normal(TOKENS, WIDTH).astype("f2")), to=1)
    scaled = g.Div(x, g.Sqrt(g.Add(g.ReduceMean(g.Mul(x, x), [-1]), 1e-6)))
    y = g.Mul(g.Cast(scaled, to=10), normal(WIDTH).astype("f2"))
    model = g.model(g.Add(g.MatMul(y, normal(WIDTH, WIDTH).astype("f2")), g.Cast(x, to=10)))
    with ops.Model(rank, model) as loaded:
        plan = loaded.plan(g.feeds)
        assert largest_error(plan.run()[0], by_onnxruntime(model, g.feeds)[0]) < 2e-3
        assert [step.operator for step in plan.profile()] == ["layer_norm", "matmul"]


@pytest.mark.parametrize("groups", [1, 4, 16])
@pytest.mark.parametrize("gain", [1, 2])
def test_a_group_norm_as_pytorch_exports_it_stays_channels_last(launches, groups, gain):
    g = Builder()
    rows = g.Reshape(conv(g, g.feed(normal(2, 3, 6, 6)), 3, 16), [0, groups, -1])
    rows = g.InstanceNormalization(rows, np.full(groups, gain, "f"), np.zeros(groups, "f"))
    x = g.Add(g.Mul(g.Reshape(rows, [2, 16, 6, 6]), normal(16, 1, 1)), normal(16, 1, 1, seed=1))
    steps = launches(g, conv(g, g.Mul(x, g.Sigmoid(x)), 16, 8))
    expected = ["conv", "group_statistics", "group_statistics", "elementwise", "conv", "transpose"]
    assert gain != 1 or steps[1:] == expected


@pytest.mark.parametrize(
    ("kind", "gates", "how"), [("LSTM", 4, {}), ("GRU", 3, {"linear_before_reset": 1})]
)
def test_a_recurrent_step_is_a_gemm_and_one_more_launch(launches, kind, gates, how):
    g = Builder()
    weights = [normal(1, gates * 8, 8, seed=seed) / 3 for seed in (1, 2)]
    x, bias = g.feed(normal(5, 2, 8)), normal(1, gates * 16)
    y = g.node(kind, x, *weights, bias, hidden_size=8, **how)
    found = launches(g, linear(g, y, 8, depth=8))
    assert found == ["elementwise", *["matmul", "elementwise"] * 5, "matmul"]


def test_a_roll_along_two_axes_is_one_gather(launches):
    g = Builder()
    x = linear(g, g.feed(normal(2, 4, 6, WIDTH)), WIDTH)
    for axis in (1, 2):
        x = g.Concat(g.Slice(x, [1], [9], [axis]), g.Slice(x, [0], [1], [axis]), axis=axis)
    y = g.MatMul(g.Transpose(x, perm=[0, 2, 1, 3]), normal(WIDTH, 8))
    assert launches(g, y) == ["elementwise", "matmul", "gather", "matmul"]


def test_a_last_resize_or_concatenation_writes_float32(launches):
    g = Builder()
    x = norm(g, g.feed(normal(2, 3, 4, WIDTH)))
    grown = g.Resize(linear(g, x, 8), None, np.float32([1, 1, 2, 2]), mode="linear")
    joined = g.Concat(linear(g, x, 8, 1), linear(g, x, 16, 2), axis=3)
    assert sorted(launches(g, grown, joined)) == ["layer_norm", *["matmul"] * 3, "resize"]


def test_a_convolution_adds_some_channels_where_they_lie(launches):
    g = Builder()
    x = g.Slice(conv(g, g.feed(normal(2, 3, 6, 6)), 3, 16, 3), [8], [16], [1])
    y = conv(g, g.Add(x, conv(g, x, 8, 8, 3)), 8, 8)
    assert launches(g, y) == ["elementwise", "conv", "conv", "conv", "transpose"]


def test_a_resize_comes_before_a_cast_to_integers(run):
    g = Builder()
    x = g.feed(np.float32([[[[0.9, 2.9]]]]))
    grown = g.Resize(x, None, np.float32([1, 1, 2, 2]), mode="linear")
    (y,) = run(g.model(g.Cast(grown, to=7)), g.feeds)
    assert y.tolist() == [[[[0, 1, 2, 2]] * 2]]


def test_a_convolution_adds_one_element_of_an_input(launches):
    g = Builder()
    y = g.Add(conv(g, g.feed(normal(2, 8, 4, 4)), 8, 8), g.Gather(g.feed(normal(5)), np.array(3)))
    assert launches(g, y) == ["elementwise", "conv"]


@pytest.mark.parametrize(("side", "copies"), [(6, 0), (5, 1)])
def test_a_skip_is_stored_where_it_is_joined(launches, side, copies):
    g = Builder()
    skip = conv(g, g.feed(normal(2, 3, side, side)), 3, 8, 3)
    low = conv(g, g.MaxPool(skip, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1), 8, 8)
    up = g.ConvTranspose(low, normal(8, 8, 2, 2), strides=[2, 2], pads=[0, 0, *[6 - side] * 2])
    assert launches(g, conv(g, g.Concat(skip, up, axis=1), 16, 8)).count("concat") == copies


def test_one_samples_recurrent_steps_stream_one_copy_of_their_weights(rank, launches):
    g = Builder()
    weights = [normal(1, 256, 64, seed=seed) / 8 for seed in (1, 2)]
    y = g.LSTM(g.feed(normal(5, 1, 64)), *weights, hidden_size=64)
    assert launches(g, y).count("matmul") == 5
    with ops.Model(rank, g.model(y), precision="fp16") as model:
        steps = [stage.step for stage in model.plan(g.feeds)._stages]
    products = [step for step in steps if step.operator is LINEAR]
    assert (len(products), len({step.inputs[2] for step in products})) == (4, 1)
