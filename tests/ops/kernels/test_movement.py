import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import musasim
from musasim import CheckError, UsageError
from musasim.ops import kernels
from musasim.ops.context import EagerContext
from musasim.ops.kernels import View


def numbered(shape, dtype="f4"):
    return np.arange(math.prod(shape)).reshape(shape).astype(dtype)


def transpose(ctx, out, x, axes):
    kernels.copy(ctx, out, View.of(x).permute(axes))


@given(st.lists(st.sampled_from([0, 1, 2, 13, 16, 68]), max_size=3), st.data())
def test_transposes(check, shape, data):
    x = numbered((2, *shape))
    axes = data.draw(st.permutations(range(x.ndim)))
    check(transpose, x.transpose(axes), x, axes, tolerance=0)


def test_a_transpose_with_more_tiles_than_a_grid_is_high(check):
    x = np.tile(np.arange(3, dtype="f2"), (2_200_000, 1))
    check(transpose, x.T, x, (1, 0))


@given(st.integers(0, 9), st.integers(0, 99), st.sampled_from([-3, -1, 1, 2]))
def test_slices_of_a_tensor_that_is_not_aligned(check, skip, start, step):
    x = numbered([skip + 4000], "u2")
    expected = x[skip:].reshape(40, 100)[:, start::step]

    def cut(ctx, out, x):
        rows = View.of(x.part(skip, (40, 100)))
        kernels.copy(ctx, out, rows.slice(1, start, out.shape[1], step))

    check(cut, expected, x)


def test_a_raster_is_zero_where_no_region_writes(check):
    def raster(ctx, out, x):
        kernels.raster(ctx, out, [(View(out, (3, 2), (2, 1), 1), View(x, (3, 2), (1, 3)))])

    check(raster, np.array([0, 1, 4, 2, 5, 3, 6, 0], "f4"), numbered((2, 3)) + 1)


def test_a_view_stays_inside_its_tensor(gpu_context):
    x = gpu_context.empty((2, 3), "f4")
    for strides, offset in (((3, 1), 1), ((-3, 1), 2)):
        with pytest.raises(CheckError, match="lie outside"):
            View(x, (2, 3), strides, offset)


@given(
    array_shapes(min_dims=1, max_dims=5, min_side=3, max_side=4),
    st.sampled_from(["constant", "reflect", "edge", "wrap"]),
    st.data(),
)
def test_pads_crop_first(check, shape, mode, data):
    x = numbered(shape)
    counts = st.lists(st.sampled_from([0, 0, -1, 1, 5]), min_size=x.ndim, max_size=x.ndim)
    starts, ends = data.draw(counts), data.draw(counts)
    sides = list(zip(starts, ends, strict=True))
    cropped = x[tuple(slice(max(-start, 0), min(end, 0) or None) for start, end in sides)]
    expected = np.pad(cropped, np.maximum(sides, 0), mode)
    check(kernels.pad, expected, x, starts, ends, mode=mode)


def test_padding_nothing(check, call):
    empty = np.zeros(0, "i8")
    check(kernels.pad, np.full(3, 2**62 + 1), empty, [1], [2], value=2**62 + 1)
    with pytest.raises(UsageError, match="none left"):
        call(kernels.pad, np.zeros(3, "i8"), empty, [1], [2], mode="edge")


@pytest.mark.parametrize("k", [-(2**40), -1, 0, 2, 2**40])
def test_triangles(check, k):
    x = numbered((2, 3, 4)) + 1
    check(kernels.trilu, np.triu(x, max(-9, min(k, 9))), x, k, upper=True)
    check(kernels.trilu, np.tril(x, max(-9, min(k, 9))), x, k, upper=False)


def test_ranges(check):
    check(kernels.arange, np.arange(2**60, 2**60 - 30, -3), 2**60, -3)
    check(kernels.arange, np.arange(3000).astype("f2"), 0, 1, tolerance=0)


@given(array_shapes(max_dims=4), array_shapes(min_dims=0, min_side=0), st.data())
def test_gather(check, shape, picks, data):
    x = numbered(shape)
    axis = data.draw(st.integers(-x.ndim, x.ndim - 1))
    indices = np.array(np.random.default_rng(0).integers(-shape[axis], shape[axis], picks))
    check(kernels.gather, np.take(x, indices, axis), x, indices, axis)


def test_gather_elements_with_fewer_indices_than_elements(check):
    x, indices = numbered((3, 4, 5)), np.random.default_rng(0).integers(-4, 4, (2, 7, 3), "i4")
    check(kernels.gather_elements, np.take_along_axis(x[:2, :, :3], indices, 1), x, indices, -2)


def test_gather_nd(check):
    x, indices = numbered((2, 3, 4, 5)), np.array([[[1, -1], [0, 2]], [[-1, 0], [1, 1]]])
    check(kernels.gather_nd, x[indices[..., 0], indices[..., 1]], x, indices)
    check(kernels.gather_nd, x[[[0], [1]], indices[..., 0], indices[..., 1]], x, indices, 1)


@pytest.mark.parametrize("function", [kernels.gather, kernels.gather_elements])
@pytest.mark.parametrize("index", [3, -4, 2**32 + 1])
def test_an_index_out_of_range_is_an_error_or_a_zero(gpu_options, function, index):
    def program(rank):
        with EagerContext(rank.device(0)) as ctx:
            out = ctx.constant(np.ones(1, "f4"))
            function(ctx, out, ctx.constant(np.ones(3, "f4")), ctx.constant([index]), 0)
            return out.numpy().tolist()

    if "sim" in gpu_options:
        with pytest.raises(CheckError, match=f"index {index} lies outside an axis of 3"):
            musasim.run(program, **gpu_options)
    else:
        assert musasim.run(program) == [[0]]
