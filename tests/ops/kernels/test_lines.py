"""The kernels that work along lines: reductions, running sums, normalisation and ranking."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from musasim import UsageError
from musasim.ops import kernels
from musasim.ops.dtypes import BFLOAT16

NAN, INF = math.nan, math.inf
EXTENTS = st.sampled_from([1, 2, 3, 8, 31, 32, 33, 127, 129, 264, 4100, 70_000])
SHAPES = st.lists(EXTENTS, min_size=1, max_size=4).filter(lambda shape: math.prod(shape) < 300_000)
REDUCTIONS = {
    "sum": np.sum,
    "mean": np.mean,
    "max": np.max,
    "min": np.min,
    "l1": lambda x, axes: np.abs(x).sum(axes),
    "l2": lambda x, axes: np.sqrt(np.square(x).sum(axes)),
    "sum_square": lambda x, axes: np.square(x).sum(axes),
}


def normal(shape, dtype="f4"):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def with_ties(shape):
    return np.round(normal(shape) * 4)


def any_axis(data, x):
    return data.draw(st.integers(-x.ndim, x.ndim - 1))


@given(SHAPES, st.sampled_from(list(REDUCTIONS)), st.data())
def test_reductions_over_any_axes(check, shape, kind, data):
    x = with_ties(shape)
    axes = tuple(data.draw(st.sets(st.integers(-x.ndim, -1))))
    check(kernels.reduce, REDUCTIONS[kind](x.astype(float), axes).astype("f4"), x, axes, kind)


@pytest.mark.parametrize(
    ("kind", "dtype", "values", "expected"),
    [
        ("max", "f4", [-INF, -INF], -INF),
        ("min", "f4", [INF, INF], INF),
        ("max", "f4", [1, NAN, 2], NAN),
        ("min", "f2", [NAN, 1], NAN),
        ("max", "i8", [-(2**63), -(2**62) - 1], -(2**62) - 1),
        ("mean", "f2", [60_000] * 100, 60_000),
        ("l2", "f2", [3000, 4000], 5000),
        ("sum", BFLOAT16, [1] * 1024, 1024),
        ("mean", "i4", [2**31 - 1] * 2, 2**31 - 1),
        ("mean", "i4", [-3, -4], -3),
        ("l2", "i4", [30_000_000, 40_000_000], 50_000_000),
        ("prod", "i4", [2, -3, 4], -24),
        ("min", bool, [True, False], False),
        ("sum", "f4", [], 0),
        ("prod", "f4", [], 1),
        ("mean", "f4", [], NAN),
        ("max", "f4", [], -INF),
        ("min", "u1", [], 255),
        ("max", bool, [], False),
    ],
)
def test_reductions_at_their_edges(check, kind, dtype, values, expected):
    x, expected = np.array([values] * 2, dtype), np.array([expected] * 2, dtype)
    check(kernels.reduce, expected, x, [1], kind)
    check(kernels.reduce, expected, x.T, [0], kind)


@given(SHAPES, st.booleans(), st.booleans(), st.data())
def test_running_sums(check, shape, exclusive, reverse, data):
    x = with_ties(shape)
    axis = any_axis(data, x)
    sums = np.flip(np.flip(x, axis).cumsum(axis), axis) if reverse else x.cumsum(axis)
    check(kernels.cumsum, sums - x * exclusive, x, axis, exclusive=exclusive, reverse=reverse)


@given(SHAPES, st.booleans(), st.data())
def test_softmax_of_very_negative_values(check, shape, log, data):
    x = normal(shape) - 1000
    axis = any_axis(data, x)
    expected = (special.log_softmax if log else special.softmax)(x.astype(float), axis)
    check(kernels.softmax, expected.astype("f4"), x, axis, log=log, tolerance=1e-4)


@pytest.mark.parametrize(("dtype", "gap"), [("f2", 10), ("f4", 18), ("f8", 40)])
def test_log_softmax_keeps_a_tiny_probability(call, dtype, gap):
    x = np.array([0, -gap, -gap], dtype)
    got = call(kernels.softmax, x, x, 0, log=True)
    assert float(got[0]) == pytest.approx(-2 * math.exp(-gap), rel=1e-3, abs=0)


@given(SHAPES, st.booleans(), st.sampled_from(["row", "scalar", "whole"]), st.data())
def test_layer_norm(gpu_context, check, shape, rms, weights, data):
    x, residual = normal([2, *shape])
    axis = any_axis(data, x)
    scale, bias = normal([2, *{"row": shape[axis:], "scalar": [1], "whole": shape}[weights]])
    axes = tuple(range(x.ndim)[axis:])
    total = (x + residual).astype(float)
    centred = total - total.mean(axes, keepdims=True) * (not rms)
    inverse = 1 / np.sqrt(np.square(centred).mean(axes, keepdims=True) + 0.01)
    statistic = gpu_context.empty(inverse.shape, "f4")
    expected = (centred * inverse * scale + bias).astype("f4")
    options = {"rms": rms, "residual": residual, "inverse_deviation": statistic}
    check(kernels.layer_norm, expected, x, scale, bias, axis, 0.01, **options)
    np.testing.assert_allclose(statistic.numpy(), inverse, rtol=1e-5)


@given(EXTENTS, st.sampled_from([(1, 1), (3, 1), (4, 10), (1, 24)]), st.sampled_from([0, 1000]))
def test_group_statistics(gpu_context, check, pixels, channels, offset):
    groups, width = channels
    x = normal((2, pixels, groups * width)) + offset
    grouped = x.reshape(2, pixels, groups, width).astype(float)
    mean, variance = (np.repeat(f(grouped, (1, 3)), width, 1) for f in (np.mean, np.var))
    inverse = gpu_context.empty(mean.shape, "f4")
    check(kernels.group_statistics, mean.astype("f4"), inverse, x, groups, 0.01)
    np.testing.assert_allclose(inverse.numpy(), 1 / np.sqrt(variance + 0.01), rtol=1e-3)


def test_norms_neither_overflow_nor_cancel(check):
    x = np.full((1, 64), 8000, "f2")
    check(kernels.layer_norm, np.ones_like(x), x, None, None, 1, 1e-5, rms=True)
    x = np.array([[9999, 10_001] * 32], "f4")
    check(kernels.layer_norm, x - 10_000, x, None, None, 1, 0)


@given(SHAPES, st.booleans(), st.sampled_from([0, 1, 3, 20, 129, 5000]), st.data())
def test_top_k_puts_the_lower_index_first(gpu_context, check, shape, largest, k, data):
    x = with_ties(shape)
    axis = any_axis(data, x)
    order = np.argsort(-x if largest else x, axis, kind="stable")
    order = np.take(order, np.arange(min(k, shape[axis])), axis)
    indices = gpu_context.empty(order.shape, "i8")
    check(kernels.top_k, np.take_along_axis(x, order, axis), indices, x, axis, largest=largest)
    np.testing.assert_array_equal(indices.numpy(), order)


@pytest.mark.parametrize(
    ("dtype", "ascending"),
    [
        ("f2", [-INF, -1, 0, INF, NAN]),
        ("f8", [-INF, 1, 1 + 1e-15, INF, NAN]),
        ("i8", [-(2**63), -1, 2**62, 2**62 + 1, 2**63 - 1]),
        ("u1", [0, 1, 127, 128, 255]),
    ],
)
def test_top_k_orders_a_type_from_end_to_end(gpu_context, check, dtype, ascending):
    values = np.array(ascending, dtype)
    indices, x = gpu_context.empty([5], "i4"), values[[3, 0, 4, 2, 1]]
    check(kernels.top_k, values, indices, x, 0, largest=False, tolerance=0)
    check(kernels.top_k, values[::-1], indices, x, 0, tolerance=0)


@given(SHAPES, st.booleans(), st.booleans(), st.booleans(), st.data())
def test_arg_reductions(check, shape, largest, last, nans, data):
    x = with_ties(shape)
    x[(x == 5) & nans] = NAN
    axis = any_axis(data, x)
    find = np.argmax if largest else np.argmin
    expected = shape[axis] - 1 - find(np.flip(x, axis), axis) if last else find(x, axis)
    check(kernels.arg_reduce, expected, x, axis, largest=largest, last=last)


def test_empty_tensors_pass_through(check):
    for shape in ((0, 3), (3, 0)):
        x = np.zeros(shape, "f4")
        check(kernels.softmax, x, x, 1)
        check(kernels.cumsum, x, x, 1)
        check(kernels.layer_norm, x, x, None, None, 1, 0)


def test_impossible_requests_are_refused(gpu_context, call):
    x = np.zeros((2, 3), "f4")
    with pytest.raises(UsageError, match="has no axis 2"):
        call(kernels.softmax, x, x, 2)
    with pytest.raises(UsageError, match="name one twice"):
        call(kernels.reduce, x[0], x, [0, -2], "sum")
    with pytest.raises(UsageError, match="no top 4"):
        call(kernels.top_k, np.zeros((2, 4), "f4"), gpu_context.empty((2, 4), "i8"), x, 1)
    with pytest.raises(UsageError, match="is empty"):
        call(kernels.arg_reduce, np.zeros(2, "i8"), x[:, :0], 1, largest=True)
