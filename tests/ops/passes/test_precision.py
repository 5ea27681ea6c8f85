"""What float16 cannot hold stays in float32, and the rest does not."""

import numpy as np
import onnx
import pytest

import musasim
from musasim import ops
from tests.ops.onnx_builder import Builder, by_onnxruntime

FLOAT, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64
POSITIONS = np.arange(6000, 6008)
FREQUENCIES = np.float32(1e4 ** -np.linspace(0, 1, 8))
# The second row is hidden whole.
KEPT = np.float32([[1, 1, 0, 0, 1, 1, 0, 0], [0] * 8])


def normal(*shape):
    return np.random.default_rng([len(shape), *shape]).standard_normal(shape, np.float32)


def product(g, x=None):
    """A [2, 8] value that float16 holds. Given `x`, it keeps that from being a model's output."""
    return g.MatMul(x or g.feed(normal(2, 8)), normal(8, 8) / 4)


def rotary(g):
    return g.Cos(g.MatMul(FREQUENCIES[:, None], g.Cast(g.feed(POSITIONS[None]), to=FLOAT)))


def rotary_by_einsum(g):
    angles = g.Einsum(g.feed(np.float32(POSITIONS)), FREQUENCIES, equation="i,j->ij")
    return product(g, g.Sin(g.Concat(angles, product(g), axis=0)))


def coordinates(g):
    places = g.Cast(g.feed(POSITIONS.reshape(4, 2)), to=FLOAT)
    return g.Cos(g.MatMul(g.Transpose(places), normal(4, 8) / 4))


def scaled_positions(g):
    angles = g.Mul(g.Cast(g.feed(POSITIONS), to=FLOAT), 0.7)
    return product(g, g.Cos(g.Gather(g.Add(product(g), angles), [1, 0])))


def hidden(g):
    return g.Mul(g.Sub(1.0, g.feed(KEPT)), -1e9)


def less_its_maximum(g, x):
    return g.Sub(x, g.ReduceMax(x, [-1]))


def mask_then_maximum(g):
    return product(g, g.Exp(less_its_maximum(g, g.Add(product(g), hidden(g)))))


def folded_mask(g):
    mask = g.Where(KEPT > 0, 0.0, -1e9)
    return product(g, g.Exp(less_its_maximum(g, g.Add(product(g), mask))))


def mask_as_a_bias(g):
    scores = g.Gemm(g.feed(normal(2, 8)), normal(8, 8), hidden(g))
    return product(g, g.Exp(less_its_maximum(g, scores)))


def mask_as_an_input(g):
    scores = g.Add(product(g), g.feed((1 - KEPT) * -1e9))
    return g.Softmax(g.Transpose(less_its_maximum(g, scores)), axis=0)


def mask_beside_a_product(g):
    return g.Softmax(g.Concat(product(g), g.feed((1 - KEPT) * -1e9), axis=0))


def mask_as_padding(g):
    padded = g.Pad(product(g), [0, 0, 1, 0], -1e9)
    return product(g, g.Exp(less_its_maximum(g, padded)))


def floor_before_a_logarithm(g):
    energy = g.MatMul(g.feed(KEPT), np.abs(normal(8, 8)))
    return g.MatMul(g.Log(g.Transpose(g.Max(energy, 1e-10))), normal(2, 8))


@pytest.mark.parametrize(
    "build",
    [
        rotary,
        rotary_by_einsum,
        coordinates,
        scaled_positions,
        mask_then_maximum,
        folded_mask,
        mask_as_a_bias,
        mask_as_an_input,
        mask_beside_a_product,
        mask_as_padding,
        floor_before_a_logarithm,
    ],
)
def test_it_agrees_with_float32(run, build):
    g = Builder()
    model = g.model(build(g))
    (got,), (expected,) = run(model, g.feeds, precision="fp16"), by_onnxruntime(model, g.feeds)
    np.testing.assert_allclose(got, expected, atol=0.01 * np.abs(expected).max(), equal_nan=False)


def test_integers_beside_a_product_stay_exact(run):
    g, ids = Builder(), np.int64([[2049], [70_000]])
    rows = g.Concat(product(g), g.Cast(g.feed(ids), to=FLOAT), axis=1)
    model = g.model(g.Cast(g.Gather(rows, [8], axis=1), to=INT64))
    np.testing.assert_array_equal(run(model, g.feeds, precision="fp16")[0], ids)


@pytest.mark.parametrize(
    "factor",
    [
        lambda g: g.Cast(g.feed(np.ones((2, 8), np.uint8)), to=FLOAT),
        lambda g: g.Mul(product(g), g.Cast(g.feed(np.int64(KEPT)), to=FLOAT)),
        lambda g: g.Softmax(g.Add(product(g), hidden(g))),
        lambda g: g.Mul(product(g), g.Cos(g.Cast(g.feed(POSITIONS), to=FLOAT))),
    ],
    ids=["pixels", "masked", "softmax", "rotated"],
)
def test_the_next_product_is_still_in_float16(simulated, factor):
    g = Builder()
    model = g.model(g.MatMul(factor(g), normal(8, 4096)))
    with ops.Model(simulated, model, precision="fp16") as loaded:
        assert loaded.plan(g.feeds).weight_bytes < 2.5 * 8 * 4096


def test_timing_alone_needs_no_scalar_weight(tmp_path):
    g = Builder()
    model = g.model(g.Gemm(g.feed(normal(2, 8)), normal(8, 1), normal(1)))
    onnx.save(
        model, tmp_path / "m.onnx", save_as_external_data=True, location="w", size_threshold=0
    )
    (tmp_path / "w").unlink()
    with (
        musasim.open(sim="s5000", timing_only=True) as rank,
        ops.Model(rank, tmp_path / "m.onnx", precision="fp16") as loaded,
    ):
        assert loaded.plan(g.feeds).time() > 0
