"""Attention is found however it is exported, images stay channels-last, and no answer changes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from musasim import ops
from tests.ops.onnx_builder import Builder, by_onnxruntime, cosine

BATCH, TOKENS, HEADS, WIDTH = 2, 7, 2, 16


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


@pytest.fixture(scope="module")
def steps(rank):
    """The steps that launch something, once the answers have been checked in both precisions."""

    def steps(g, *outputs):
        model = g.model(*outputs)
        expected = by_onnxruntime(model, g.feeds)
        with ops.Model(rank, model, precision="fp16") as loaded:
            for ours, theirs in zip(loaded.run(g.feeds).values(), expected, strict=True):
                assert cosine(np.nan_to_num(ours), np.nan_to_num(theirs)) > 0.999
        with ops.Model(rank, model) as loaded:
            for ours, theirs in zip(loaded.run(g.feeds).values(), expected, strict=True):
                bound = 1e-4 * np.nanmax(np.abs(theirs))
                np.testing.assert_allclose(ours, theirs, atol=bound, strict=True)
            return [step.operator for step in loaded.plan(g.feeds).profile()]

    return steps


def projections(g, width=WIDTH):
    x = g.feed(normal(BATCH, TOKENS, WIDTH))

    def project(seed, perm):
        y = g.Add(normal(width, seed=seed), g.MatMul(x, normal(WIDTH, width, seed=seed) / 4))
        return g.Transpose(g.Reshape(y, [BATCH, TOKENS, HEADS, -1]), perm=perm)

    return project(1, [0, 2, 1, 3]), project(2, [0, 2, 3, 1]), project(3, [0, 2, 1, 3])


def joined(g, weights, v):
    return g.Reshape(g.Transpose(g.MatMul(weights, v), perm=[0, 2, 1, 3]), [BATCH, TOKENS, -1])


def bert(g, q, k):
    mask = g.feed(np.where(normal(BATCH, 1, 1, TOKENS) > 1, np.finfo("f4").min, 0).astype("f4"))
    return g.Softmax(g.Add(g.Div(g.MatMul(q, k), 2.83), mask))


def gpt2(g, q, k):
    return g.Softmax(g.Where(np.tri(TOKENS, dtype=bool), g.Mul(g.MatMul(q, k), 0.35), -1e4))


def unguarded(g, q, k):
    """The first row is masked whole, so its weights are NaN."""
    mask = np.where(np.tri(TOKENS, k=-1), 0, -np.inf).astype("f4")
    return g.Softmax(g.Add(g.MatMul(g.Mul(q, 0.6), g.Mul(k, 0.6)), mask))


def pytorch(g, q, k):
    flat = g.Reshape(g.Transpose(k, perm=[0, 1, 3, 2]), [BATCH * HEADS, TOKENS, -1])
    k = g.Reshape(g.Transpose(flat, perm=[0, 2, 1]), [BATCH, HEADS, -1, TOKENS])
    weights = unguarded(g, q, k)
    return g.Where(g.IsNaN(weights), 0.0, weights)


@pytest.mark.parametrize("weigh", [bert, gpt2, pytorch, unguarded])
def test_a_layers_attention_takes_two_launches(steps, weigh):
    g = Builder()
    q, k, v = projections(g)
    assert steps(g, joined(g, weigh(g, q, k), v)) == ["matmul", "attention"]


@pytest.mark.parametrize(
    "weigh",
    [
        lambda g, q, k: g.Softmax(g.MatMul(q, k), axis=2),
        lambda g, q, k: g.LogSoftmax(g.MatMul(q, k)),
        lambda g, q, k: g.Sqrt(gpt2(g, q, k)),
        lambda g, q, k: g.Mul(gpt2(g, q, k), normal(HEADS, 1, 1)),
    ],
)
def test_what_only_looks_like_attention_is_left_alone(steps, weigh):
    g = Builder()
    q, k, v = projections(g)
    assert "attention" not in steps(g, joined(g, weigh(g, q, k), v))


def test_weights_that_are_also_an_output_are_stored(steps):
    g = Builder()
    q, k, v = projections(g)
    weights = gpt2(g, q, k)
    assert "softmax" in steps(g, joined(g, weights, v), weights)


def test_a_head_too_wide_for_one_kernel_takes_three(steps):
    g = Builder()
    q, k, v = projections(g, width=HEADS * 136)
    assert "softmax" in steps(g, joined(g, gpt2(g, q, k), v))


def test_keys_may_be_shared_among_heads_and_differ_in_number(steps):
    g = Builder()
    q, k, v = (g.feed(normal(*shape)) for shape in [(3, 5, 8), (1, 9, 8), (9, 4)])
    weights = g.Softmax(g.MatMul(q, g.Transpose(k, perm=[0, 2, 1])))
    assert steps(g, g.Relu(g.MatMul(weights, v))) == ["attention", "elementwise"]


def convolve(g, x, inputs, outputs, rank=2, group=1, side=3):
    w = normal(outputs, inputs // group, *[side] * rank) / (side**rank * inputs / group) ** 0.5
    return g.Conv(x, w, normal(outputs), pads=[side // 2] * 2 * rank, group=group)


def test_a_network_is_never_transposed_between_its_convolutions(steps):
    g = Builder()
    x = g.Relu(convolve(g, g.feed(normal(2, 3, 9, 8)), 3, 8))
    x = g.MaxPool(g.Pad(x, [0, 0, 0, 1, 0, 0, 1, 0]), kernel_shape=[2, 2])
    gate = g.Sigmoid(convolve(g, g.GlobalAveragePool(x), 8, 8, side=1))
    x = g.Concat(g.Mul(x, gate), convolve(g, x, 8, 8, group=8), axis=1)
    x = g.ConvTranspose(g.Slice(x, [4], [12], [1]), normal(8, 3, 2, 2), strides=[2, 2], group=2)
    assert "transpose" not in steps(g, g.Flatten(g.GlobalMaxPool(x)))


LAYERS = [
    lambda g, x, rank: convolve(g, x, 4, 4, rank),
    lambda g, x, rank: convolve(g, x, 4, 4, rank, group=4),
    lambda g, x, rank: g.Add(x, convolve(g, x, 4, 4, rank, group=2, side=1)),
    lambda g, x, rank: g.Mul(x, g.feed(normal(5))),
    lambda g, x, rank: g.Add(x, g.feed(normal(2, 4, *[5] * rank))),
    lambda g, x, rank: g.Sub(x, g.ReduceMean(x, [1])),
    lambda g, x, rank: g.Softmax(x, axis=1),
    lambda g, x, rank: g.AveragePool(x, kernel_shape=[2] * rank, pads=[1] * rank + [0] * rank),
    lambda g, x, rank: g.Slice(g.Concat(x, x, axis=-1), [7], [2], [-1], [-1]),
    lambda g, x, rank: g.Pad(x, [0, 1, *[1] * rank, 0, -1, *[-1] * rank], mode="edge"),
    lambda g, x, rank: g.ConvTranspose(x, normal(4, 4, *[1] * rank)),
]


@given(st.integers(1, 3), st.lists(st.sampled_from(LAYERS), min_size=1, max_size=4))
def test_any_mix_of_layers_keeps_its_answer(steps, axes, layers):
    g = Builder()
    x = first = convolve(g, g.feed(normal(2, 3, *[5] * axes)), 3, 4, axes)
    for layer in layers:
        x = layer(g, x, axes)
    assert "conv" in steps(g, convolve(g, x, 4, 2, axes), first)


@pytest.mark.parametrize(("a_type", "b_type"), [(np.uint8, np.int8), (np.int8, np.uint8)])
@pytest.mark.parametrize("zero", [None, [0, 127, 255] * 32])
def test_constant_bytes_are_recoded_once_and_not_at_every_run(rank, a_type, b_type, zero):
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 256, (64, 128)).astype(a_type), rng.integers(0, 256, (128, 96))
    b, zero = b.astype(b_type), zero and np.array(zero).astype(b_type)
    g = Builder()
    with ops.Model(rank, g.model(g.MatMulInteger(g.feed(a), b, None, zero))) as loaded:
        (got,) = loaded.run(g.feeds).values()
        assert loaded.plan(g.feeds).launches == 1
    np.testing.assert_array_equal(
        got, a.astype(int) @ (b.astype(int) - (0 if zero is None else zero))
    )
