"""Products and convolutions, against definitions that share no code with them."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import musasim
from musasim.ops.dtypes import BFLOAT16
from musasim.ops.kernels import matrix
from musasim.ops.kernels.expr import apply, operand
from musasim.ops.kernels.layout import View
from musasim.ops.kernels.matrix.candidates import candidates, multiply
from musasim.ops.kernels.matrix.epilogue import Epilogue
from musasim.ops.kernels.matrix.functions import convolution_as_gemm, matmul_as_gemm
from musasim.ops.kernels.matrix.gemm import ConvGeometry
from musasim.ops.kernels.matrix.phases import has_phases, phased_convolution
from musasim.ops.kernels.matrix.ragged import aligned_gemm
from musasim.ops.kernels.matrix.winograd import winograd_convolution

FLOATS = [np.float16, BFLOAT16, np.float32, np.float64]
INTEGERS = [np.int32, np.int64, np.uint32, np.uint64]
BYTES = [np.int8, np.uint8]
seeds = st.integers(0, 2**32 - 1)


@pytest.fixture(scope="module")
def ctx(gpu_context):
    return gpu_context


def whole_numbers(rng, shape, dtype):
    """Values whose sums are exact in every type."""
    if dtype in BYTES:
        return rng.integers(0, 256, shape).astype(dtype)
    return rng.integers(0 if np.dtype(dtype).kind == "u" else -2, 3, shape).astype(dtype)


def shuffled(ctx, rng, values):
    """A view of the values, which lie in memory in some other axis order."""
    order = rng.permutation(values.ndim)
    return View.of(ctx.constant(values.transpose(order).copy())).permute(np.argsort(order))


def read(view):
    flat = view.tensor.numpy().reshape(-1)
    return np.lib.stride_tricks.as_strided(
        flat, view.shape, np.multiply(view.strides, flat.itemsize)
    )


def every_answer(ctx, problem, out):
    for candidate in candidates(ctx, problem):
        out.tensor.write(np.full(out.tensor.shape, 77, out.dtype))
        candidate.queue(ctx, problem)
        yield read(out)


def defined_convolution(x, w, shape, window, groups):
    out = np.zeros(shape)
    each_in, each_out = x.shape[1] // groups, shape[1] // groups
    walked, reached = (x.shape, shape) if window.transposed else (shape, x.shape)
    for place, tap in itertools.product(np.ndindex(walked[2:]), np.ndindex(w.shape[2:])):
        other = np.multiply(place, window.steps) + np.multiply(tap, window.dilations) - window.pads
        if (other < 0).any() or (other >= reached[2:]).any():
            continue
        for group in range(groups):
            ins = slice(group * each_in, (group + 1) * each_in)
            outs = slice(group * each_out, (group + 1) * each_out)
            if window.transposed:
                out[:, outs, *other] += x[:, ins, *place] @ w[ins, :, *tap]
            else:
                out[:, outs, *place] += x[:, ins, *other] @ w[outs, :, *tap].T
    return out


@settings(max_examples=120)
@given(seeds, st.sampled_from(FLOATS + INTEGERS + BYTES))
def test_every_candidate_gives_the_matrix_product(ctx, seed, dtype):
    rng = np.random.default_rng(seed)
    batch = rng.integers(1, 4, rng.integers(0, 4))
    rows, depth, columns = rng.choice([1, 3, 8, 12, 16], 3)
    depth *= rng.random() > 0.1
    a_batch, b_batch = (np.where(rng.random(len(batch)) < 0.6, batch, 1) for _ in "ab")
    b_type = BYTES[rng.integers(2)] if dtype in BYTES else dtype
    a = whole_numbers(rng, (*a_batch, rows, depth), dtype)
    b = whole_numbers(rng, (*b_batch, depth, columns), b_type)
    a_zero, b_zero = np.zeros(()), np.zeros(())
    zeros = [None, None]
    if dtype in BYTES and rng.random() < 0.7:
        a_zero = whole_numbers(rng, (*a_batch, rows, 1) if rng.random() < 0.5 else (), dtype)
        b_zero = whole_numbers(rng, (*b_batch, 1, columns) if rng.random() < 0.5 else (), b_type)
        zeros = [ctx.constant(a_zero), ctx.constant(b_zero)]
    wanted = (a.astype(float) - a_zero) @ (b.astype(float) - b_zero)
    out = shuffled(ctx, rng, np.zeros(wanted.shape, np.int32 if dtype in BYTES else dtype))
    problem = matmul_as_gemm(out, shuffled(ctx, rng, a), shuffled(ctx, rng, b), *zeros)
    for answer in every_answer(ctx, problem, out):
        np.testing.assert_array_equal(answer.astype(float), wanted)


@settings(max_examples=150)
@given(seeds, st.sampled_from([np.float16, np.float32, np.float64, *BYTES]), st.booleans())
def test_every_candidate_gives_the_convolution(ctx, seed, dtype, transposed):
    rng = np.random.default_rng(seed)
    rank, groups, images = rng.integers(1, 4), rng.choice([1, 1, 2, 8]), rng.integers(1, 3)
    each_in, each_out = rng.choice([1, 1, 3, 8], 2)
    inputs, outputs = rng.integers(1, 8 - rank, (2, rank))
    steps, dilations, taps = rng.integers(1, [[3], [3], [4]], (3, rank))
    pads = rng.integers(-1, 3, rank)
    if rng.random() < 0.2:
        taps, pads = np.ones(rank, int), np.zeros(rank, int)
    window = ConvGeometry(*(tuple(map(int, part)) for part in (steps, dilations, pads)), transposed)
    w_type = BYTES[rng.integers(2)] if dtype in BYTES else dtype
    channels = (groups * each_in, each_out) if transposed else (groups * each_out, each_in)
    x = whole_numbers(rng, (images, groups * each_in, *inputs), dtype)
    w = whole_numbers(rng, (*channels, *taps), w_type)
    shape = (images, groups * each_out, *outputs)
    centred, zeros = [x.astype(float), w.astype(float)], [None, None]
    if dtype in BYTES and not transposed:
        x_zero, w_zero = whole_numbers(rng, (), dtype), whole_numbers(rng, channels[:1], w_type)
        centred = [centred[0] - x_zero, (centred[1].T - w_zero).T]
        zeros = [ctx.constant(x_zero), ctx.constant(w_zero)]
    sums = np.int32 if dtype in BYTES else dtype
    bias = whole_numbers(rng, (shape[1], *[1] * rank), sums)
    residual = whole_numbers(rng, shape, sums)
    epilogue = matrix.Epilogue(
        apply("relu", operand(0, sums) + operand(1, sums)) - operand(2, sums),
        [ctx.constant(bias), shuffled(ctx, rng, residual)],
    )
    wanted = np.maximum(defined_convolution(*centred, shape, window, groups) + bias, 0) - residual
    out = shuffled(ctx, rng, np.zeros(shape, sums))
    views = out, shuffled(ctx, rng, x), shuffled(ctx, rng, w)
    problem = convolution_as_gemm(*views, window, int(groups), *zeros, epilogue)
    for answer in every_answer(ctx, problem, out):
        np.testing.assert_array_equal(answer, wanted)


@pytest.mark.parametrize(
    ("dtype", "tile", "error"),
    [(np.float16, 2, 7e-4), (np.float16, 4, 2e-3), (np.float32, 2, 0), (np.float32, 4, 1e-6)],
)
@given(seed=seeds)
@settings(max_examples=6)
def test_winograd_gives_the_convolution(ctx, dtype, tile, error, seed):
    """The error is a root mean square, relative to that of a sum with all its terms."""
    rng = np.random.default_rng(seed)
    x = whole_numbers(rng, (2, 32, *rng.integers(1, 7, 2)), dtype)
    w, shape = whole_numbers(rng, (33, 32, 3, 3), dtype), (2, 33, *rng.integers(1, 7, 2))
    pads, dilation = tuple(map(int, rng.integers(-1, 3, 2))), int(rng.integers(1, 4))
    window = ConvGeometry((1, 1), (dilation, dilation), pads, transposed=False)
    out = shuffled(ctx, rng, np.zeros(shape, dtype))
    problem = convolution_as_gemm(out, shuffled(ctx, rng, x), shuffled(ctx, rng, w), window)
    winograd_convolution(ctx, problem, tile, multiply)
    errors = read(out).astype(float) - defined_convolution(x, w, shape, window, 1)
    assert np.sqrt(np.mean(errors**2)) <= error * 2 * np.sqrt(w[0].size)


@pytest.mark.parametrize("tile", [2, 4])
@pytest.mark.parametrize(
    ("dtype", "pixel", "weight"),
    [
        (np.float32, np.inf, 1),
        (np.float16, -np.inf, 1),
        (np.float32, np.nan, 1),
        (np.float16, 2**-10, 2**15),
        (np.float32, 2.0**127, 0.125),
    ],
)
def test_winograd_is_finite_wherever_the_convolution_is(ctx, tile, dtype, pixel, weight):
    rng, shape, window = (
        np.random.default_rng(0),
        (1, 32, 7, 6),
        ConvGeometry((1, 1), (1, 1), (1, 1), False),
    )
    x, w = np.zeros(shape, dtype), np.full((32, 32, 3, 3), weight, dtype)
    x[0, 3, 2, 1:3] = pixel
    out = shuffled(ctx, rng, np.zeros(shape, dtype))
    problem = convolution_as_gemm(out, shuffled(ctx, rng, x), shuffled(ctx, rng, w), window)
    winograd_convolution(ctx, problem, tile, multiply)
    expected = np.zeros(shape)
    expected[:, :, 1:4, :4] = np.array([1, 2, 2, 1]) * pixel * weight
    rounding = 40 * np.finfo(dtype).eps * abs(np.nan_to_num(pixel * weight, neginf=0, posinf=0))
    allowed = 0 if tile == 2 else float(rounding)
    np.testing.assert_allclose(read(out), expected, rtol=0, atol=allowed)


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(("rows", "dtype"), [(8, np.float16), (8, np.float32), (3, np.float16)])
@pytest.mark.parametrize("columns", [2049, 2050, 2055])
def test_odd_rows_are_written_whole_by_aligned_gemms(ctx, biased, rows, dtype, columns):
    rng, parts = np.random.default_rng(0), []
    shapes = (3, rows, 16), (columns, 16), (columns,)
    a, b, bias = values = [whole_numbers(rng, shape, np.float16) for shape in shapes]
    left, right, term = (View.of(ctx.constant(each)) for each in values)
    out = View.of(ctx.constant(np.full((3, rows, columns), 99, dtype)))
    added = Epilogue(operand(0, term.dtype) + operand(1, term.dtype), [term]) if biased else None
    problem = matmul_as_gemm(out, left, right.permute([1, 0]), epilogue=added)
    aligned_gemm(ctx, problem, lambda ctx, part: parts.append(part) or multiply(ctx, part))
    np.testing.assert_array_equal(read(out), a @ b.T + biased * bias)
    assert parts[0].columns % 8 == 0
    if rows == 8 and not biased:
        assert all(step * out.dtype.itemsize % 16 == 0 for step in parts[0].out.strides[:-1])


@given(seed=seeds)
@settings(max_examples=20)
def test_the_phases_give_the_transposed_convolution(ctx, seed):
    rng = np.random.default_rng(seed)
    steps, groups = (2, int(rng.integers(1, 4))), int(rng.integers(1, 3))
    x = whole_numbers(rng, (2, 4, *rng.integers(1, 6, 2)), np.float16)
    w = whole_numbers(rng, (4, 3, *(steps + rng.integers(0, 3, 2))), np.float16)
    shape = (2, 3 * groups, *rng.integers(3, 12, 2))
    window = ConvGeometry(steps, (1, 1), tuple(map(int, rng.integers(-1, 3, 2))), transposed=True)
    out = shuffled(ctx, rng, np.full(shape, 99, np.float16))
    problem = convolution_as_gemm(out, shuffled(ctx, rng, x), shuffled(ctx, rng, w), window, groups)
    assert has_phases(problem)
    phased_convolution(ctx, problem, multiply)
    np.testing.assert_array_equal(read(out), defined_convolution(x, w, shape, window, groups))


@given(seeds, st.sampled_from([np.float16, np.float32, np.int32]), st.booleans())
@settings(max_examples=12)
def test_a_split_depth_gives_the_same_sums(ctx, seed, dtype, windowed):
    rng = np.random.default_rng(seed)
    shapes = (
        [(2, 512, 4), (3, 512, 2), (2, 3, 4)] if windowed else [(2, 3, 1024), (1024, 4), (2, 3, 4)]
    )
    a, b, residual = (whole_numbers(rng, shape, dtype) for shape in shapes)
    out, *factors = (shuffled(ctx, rng, values) for values in (residual * 0, a, b))
    epilogue = matrix.Epilogue(
        operand(1, dtype) - operand(0, dtype), [shuffled(ctx, rng, residual)]
    )
    if windowed:
        window = ConvGeometry((1,), (1,), (1,), transposed=False)
        problem = convolution_as_gemm(out, *factors, window, epilogue=epilogue)
        wanted = defined_convolution(a.astype(float), b, out.shape, window, 1)
    else:
        problem, wanted = matmul_as_gemm(out, *factors, epilogue=epilogue), a.astype(float) @ b
    (parted,) = (found for found in candidates(ctx, problem) if found.name == "split 8")
    parted.queue(ctx, problem)
    np.testing.assert_array_equal(read(out), residual - wanted)


@pytest.mark.parametrize("groups", [1, 2])
def test_vast_padding_takes_no_memory(ctx, groups):
    far = 2**30
    x, w = np.full((1, 2, 1, 1), 3, "f4"), np.ones((2, 2 // groups, 3, 3), "f4")
    out = ctx.empty((1, 2, 3, 3), np.float32)
    window = {"strides": [far] * 2, "dilations": [far] * 2, "starts": [far] * 2}
    matrix.convolution(ctx, out, ctx.constant(x), ctx.constant(w), groups=groups, **window)
    np.testing.assert_array_equal(out.numpy()[0, 1], np.outer([1, 1, 0], [1, 1, 0]) * 6 / groups)


def test_more_batches_than_a_grid_has_rows(ctx):
    a = ctx.constant(np.arange(70_000, dtype="f4").reshape(-1, 1, 1))
    out = ctx.empty(a.shape, a.dtype)
    matrix.matmul(ctx, out, a, a)
    np.testing.assert_array_equal(out.numpy(), a.numpy() ** 2)


def test_float16_is_summed_in_float32(ctx):
    a = ctx.constant(np.array([[60000, 60000, -60000, -59968]], np.float16))
    out = ctx.empty((1, 1), np.float16)
    matrix.matmul(ctx, out, a, ctx.constant(np.ones((4, 1), np.float16)))
    assert out.numpy() == 32


def test_a_long_sum_of_bytes_is_exact(ctx):
    a = ctx.constant(np.full((1, 4099), 255, np.uint8))
    out = ctx.empty((1, 1), np.int32)
    matrix.matmul(ctx, out, a, a.reshape((4099, 1)))
    assert out.numpy() == 4099 * 255 * 255


def test_an_empty_output_launches_nothing(ctx):
    out = ctx.empty((0, 3), np.float32)
    matrix.matmul(ctx, out, ctx.empty((0, 2), np.float32), ctx.empty((2, 3), np.float32))
    assert out.numpy().shape == (0, 3)


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (np.ones((2, 3), "f4"), np.ones((4, 2), "f4"), r"cannot multiply \[2, 3\] by \[4, 2\]"),
        (np.ones((2, 3), "f4"), np.ones((3, 2), "f2"), "cast them"),
        (np.ones((5, 3), "f4"), np.ones((3, 2), "f4"), r"is not \[2, 2\]"),
    ],
)
def test_operands_that_do_not_fit_are_refused(ctx, a, b, message):
    with pytest.raises(musasim.UsageError, match=message):
        matrix.matmul(ctx, ctx.empty((2, 2), np.float32), ctx.constant(a), ctx.constant(b))


def test_a_convolution_with_the_wrong_channels_is_refused(ctx):
    x, w, out = (ctx.empty(shape, np.float32) for shape in [(1, 4, 5), (2, 3, 1), (1, 2, 5)])
    with pytest.raises(musasim.UsageError, match="does not give"):
        matrix.convolution(ctx, out, x, w, strides=[1], dilations=[1], starts=[0])
