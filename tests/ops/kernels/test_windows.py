"""Pooling against a plain loop; resizing and sampling against ONNX's reference."""

import itertools

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from onnx import helper
from onnx.reference import ReferenceEvaluator

from musasim.ops import kernels

WINDOW_AXIS = st.tuples(*(st.integers(*ends) for ends in [(1, 6), *[(1, 3)] * 3, (0, 2), (0, 2)]))


def normal(shape):
    return np.random.default_rng(0).standard_normal(shape, "f4")


def reference(operator, inputs, **attributes):
    node = helper.make_node(operator, list(inputs), ["y"], **attributes)
    return ReferenceEvaluator(node).run(None, inputs)[0]


@given(st.lists(WINDOW_AXIS, min_size=1, max_size=3), st.booleans(), st.booleans())
def test_pools(gpu_context, check, axes, ceil, include):
    windows = []
    for extent, taps, stride, dilation, start, end in axes:
        span = (taps - 1) * dilation + 1
        firsts = range(-start, extent + end - span + (stride if ceil else 1), stride)
        places = [range(at, min(at + span, extent + end), dilation) for at in firsts]
        inside = [[at for at in each if 0 <= at < extent] for each in places]
        count = [*inside, []].index([])
        assume(count)
        windows.append(list(zip(inside, places, strict=True))[:count])
    extents, *settings = zip(*axes, strict=True)
    options = dict(zip(("window", "strides", "dilations", "starts", "ends"), settings, strict=True))

    x = np.round(normal((2, 4, *extents)) * 2) - 9
    numbers = np.arange(x.size).reshape(x.shape)
    shape = (2, 4, *map(len, windows))
    maxima, averages, where = np.zeros(shape, "f4"), np.zeros(shape, "f4"), np.zeros(shape, "i8")
    for output in np.ndindex(shape):
        inside, places = zip(*(w[i] for w, i in zip(windows, output[2:], strict=True)), strict=True)
        picked = (*output[:2], *np.ix_(*inside))
        maxima[output], where[output] = x[picked].max(), numbers[picked].flat[x[picked].argmax()]
        averages[output] = x[picked].sum() / np.prod([*map(len, places if include else inside)])

    indices = gpu_context.empty(shape, "i8")
    check(kernels.pool, maxima, x, "max", indices=indices, **options)
    np.testing.assert_array_equal(indices.numpy(), where)
    check(kernels.pool, averages, x, "average", count_include_pad=include, **options)
    last = np.moveaxis(maxima, 1, -1), np.moveaxis(x, 1, -1)
    check(kernels.pool, *last, "max", channels_last=True, **options)


def test_a_maximum_keeps_nan_and_minus_infinity(check):
    x = np.array([[[-np.inf, -np.inf, np.nan, 1, 1, np.nan]]], "f4")
    options = {"window": [2], "strides": [2], "dilations": [1], "starts": [0], "ends": [0]}
    check(kernels.pool, np.array([[[-np.inf, np.nan, np.nan]]], "f4"), x, "max", **options)


@given(
    st.lists(st.sampled_from([0.25, 0.625, 1, 1.5, 2]), min_size=1, max_size=3),
    st.sampled_from(["nearest", "linear", "cubic"]),
    st.sampled_from(
        ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
    ),
    st.sampled_from(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
    st.booleans(),
    st.booleans(),
)
def test_resize(check, scales, mode, coordinates, nearest, antialias, exclude_outside):
    x, scales = normal((4, 8, 5)[: len(scales)]), np.array(scales, "f4")
    both = {"mode": mode}
    if mode != "nearest":
        both |= {"antialias": antialias, "exclude_outside": exclude_outside}
    inputs = {"x": x, "roi": None, "scales": scales}
    theirs = {"coordinate_transformation_mode": coordinates, "nearest_mode": nearest}
    expected = reference("Resize", inputs, **both, **theirs)
    ours = {"coordinates": coordinates, "nearest": nearest}
    check(kernels.resize, expected, x, scales.tolist(), **both, **ours)


def test_a_crop_extrapolates_and_integers_are_rounded(check):
    x, expected = np.array([0, 10, 255], "u1"), np.array([9, 0, 8, 132, 9], "u1")
    options = {"mode": "linear", "coordinates": "tf_crop_and_resize", "extrapolation": 9}
    check(kernels.resize, expected, x, [5 / 3], roi=[(-0.375, 1.125)], **options)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("extents", [(5,), (3, 4), (2, 3, 2)])
def test_grid_sample(check, mode, extents):
    x = normal((2, 2, *extents))
    grid = 1.5 * normal((2, *[1] * (len(extents) - 1), 6, len(extents)))
    for padding, align in itertools.product(["zeros", "border", "reflection"], [False, True]):
        if (mode, padding) == ("cubic", "border"):
            continue  # The reference differs from onnxruntime and PyTorch; see the next test.
        both = {"mode": mode, "align_corners": align}
        expected = reference("GridSample", {"x": x, "grid": grid}, padding_mode=padding, **both)
        check(kernels.grid_sample, expected, x, grid, padding=padding, **both)


def test_a_border_repeats_the_edge_under_each_cubic_tap(check):
    x, grid = np.array([[[0, 32, 0]]], "f4"), np.array([[[-1.5], [-9]]], "f4")
    options = {"mode": "cubic", "padding": "border", "align_corners": True}
    check(kernels.grid_sample, np.array([[[-3, 0]]], "f4"), x, grid, **options)


@pytest.mark.parametrize("tenths", [6, 12, 17, 24])
def test_a_scale_that_float32_cannot_hold_still_lands_on_whole_places(check, tenths):
    x, options = np.arange(20), {"coordinates": "asymmetric", "nearest": "floor"}
    expected = np.arange(2 * tenths) * 10 // tenths
    check(kernels.resize, expected, x, [float(np.float32(tenths / 10))], **options)
