"""The self-test's uses of the matrix kernels. Sizes leave ragged tiles along every axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.random import Generator

from musasim.interface.errors import UnsupportedError
from musasim.ops.context import Context
from musasim.ops.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    INT32,
    INT64,
    UINT8,
    DType,
    Shape,
    is_float,
)
from musasim.ops.kernels.expr import apply, cast, operand, select
from musasim.ops.kernels.layout import View
from musasim.ops.kernels.matrix import flash_attention
from musasim.ops.kernels.matrix.attention_problem import as_attention
from musasim.ops.kernels.matrix.blas import blas_gemm, suits_blas
from musasim.ops.kernels.matrix.candidates import multiply
from musasim.ops.kernels.matrix.depthwise import depthwise_convolution, patches
from musasim.ops.kernels.matrix.epilogue import Epilogue
from musasim.ops.kernels.matrix.functions import convolution_as_gemm, matmul_as_gemm
from musasim.ops.kernels.matrix.gemm import ConvGeometry, GemmProblem, sum_type
from musasim.ops.kernels.matrix.halo import halo_convolution, halo_tilings
from musasim.ops.kernels.matrix.phases import phased_convolution
from musasim.ops.kernels.matrix.tiled import tiled_gemm
from musasim.ops.kernels.matrix.tilings import Tiling, simt_tilings, tensor_core_tilings
from musasim.ops.kernels.matrix.unfold import unfolded_convolution
from musasim.ops.kernels.matrix.walk import moved, reader
from musasim.ops.kernels.matrix.winograd import winograd_convolution
from musasim.ops.kernels.movement import fill
from musasim.ops.selftest.cases import KernelCase

ProblemFactory = Callable[[Context, Generator], GemmProblem]
Implementation = Callable[[Context, GemmProblem], None]
# Written before each variant, so that none passes on what the one before it left.
STALE = 99


def _random(ctx: Context, rng: Generator, shape: Sequence[int], dtype: DType) -> View:
    if is_float(dtype):
        return View.of(ctx.constant(rng.standard_normal(shape).astype(dtype)))
    return View.of(ctx.constant(rng.integers(0, 256, shape).astype(dtype)))


def _laid_out(make: Callable[[Shape], View], shape: Shape, innermost: int) -> View:
    """A view of that shape, whose axis `innermost` is the last in memory."""
    rest = [extent for axis, extent in enumerate(shape) if axis != innermost % len(shape)]
    return moved(make((*rest, shape[innermost])), -1, innermost)


def _bias_residual_relu(bias: View, residual: View) -> Epilogue:
    wide = sum_type(bias.dtype)
    terms = operand(0, wide), *(cast(operand(number, bias.dtype), wide) for number in (1, 2))
    return Epilogue(apply("relu", terms[0] + terms[1]) + terms[2], [bias, residual])


def matrices(
    dtype: DType,
    rows: Shape,
    depth: int,
    columns: int,
    *,
    b_batch: Shape = (),
    b_type: DType | None = None,
    transposed: str = "",
    fused: bool = False,
    zeros: bool = False,
) -> ProblemFactory:
    """`transposed` names those of a, b and out (`c`) that are column-major."""

    def make(ctx: Context, rng: Generator) -> GemmProblem:
        def matrix(name: str, shape: Shape, of: DType) -> View:
            innermost = -2 if name in transposed else -1
            return _laid_out(partial(_random, ctx, rng, dtype=of), shape, innermost)

        result = INT32 if dtype.itemsize == 1 else dtype
        a = matrix("a", (*rows, depth), dtype)
        b = matrix("b", (*b_batch, depth, columns), b_type or dtype)
        out, residual = (matrix("c", (*rows, columns), result) for _ in range(2))
        epilogue = _bias_residual_relu(_random(ctx, rng, [columns], result), residual)
        a_zero = _random(ctx, rng, (rows[-1], 1), a.dtype) if zeros else None
        b_zero = _random(ctx, rng, [columns], b.dtype) if zeros else None
        return matmul_as_gemm(out, a, b, a_zero, b_zero, epilogue if fused else None)

    return make


def images(
    dtype: DType,
    shape: Shape,
    features: int,
    taps: Shape,
    *,
    step: int = 1,
    dilation: int = 1,
    groups: int = 1,
    transposed: bool = False,
    channels_last: bool = True,
    w_type: DType | None = None,
) -> ProblemFactory:
    """A convolution with uneven padding and an epilogue. Bytes have zero points."""

    def make(ctx: Context, rng: Generator) -> GemmProblem:
        def image(extents: Shape, of: DType, innermost: int = 1) -> View:
            random = partial(_random, ctx, rng, dtype=of)
            return _laid_out(random, extents, innermost if channels_last else -1)

        rank, result = len(taps), INT32 if dtype.itemsize == 1 else dtype
        window = ConvGeometry((step,) * rank, (dilation,) * rank, (1, 2, 0)[:rank], transposed)
        outputs = [n * step + 1 if transposed else n // step + 1 for n in shape[2:]]
        ends = (shape[1], features // groups) if transposed else (features, shape[1] // groups)
        w = image((*ends, *taps), w_type or dtype, innermost=0 if ends[1] == 1 else 1)
        out, residual = (image((shape[0], features, *outputs), result) for _ in range(2))
        epilogue = _bias_residual_relu(_random(ctx, rng, (features, *[1] * rank), result), residual)
        x_zero = _random(ctx, rng, (), dtype) if result != dtype else None
        w_zero = _random(ctx, rng, [features], w.dtype) if result != dtype else None
        x = image(shape, dtype)
        return convolution_as_gemm(out, x, w, window, groups, x_zero, w_zero, epilogue)

    return make


def non_finite(make: ProblemFactory, *, weight: float | None = None) -> ProblemFactory:
    """With both infinities and a NaN among a's values, and perhaps nine weights of this size."""

    def make_non_finite(ctx: Context, rng: Generator) -> GemmProblem:
        problem = make(ctx, rng)
        a, b = (rng.standard_normal(view.tensor.size) for view in (problem.a, problem.b))
        a[[0, a.size // 2, -1]] = np.inf, np.nan, -np.inf
        if weight is not None:
            reader(problem.b)(b)[..., 1, 0] = weight
        left, right = (
            View(ctx.constant(values.astype(view.dtype)), view.shape, view.strides, view.offset)
            for view, values in ((problem.a, a), (problem.b, b))
        )
        return replace(problem, a=left, b=right)

    return make_non_finite


def _tiled(ctx: Context, problem: GemmProblem, tensor_cores: bool, like: Shape) -> None:
    """With the tiling nearest to `like` that the device has, or with every one."""
    tilings = (tensor_core_tilings if tensor_cores else simt_tilings)(ctx.properties, problem)
    if not tilings:
        raise UnsupportedError(f"it has no tensor cores for {problem.a.dtype}")

    def distance(tiling: Tiling) -> tuple[int, int]:
        return abs(tiling.m - like[0]) + abs(tiling.n - like[1]), tiling.k

    for tiling in [min(tilings, key=distance)] if like else tilings:
        fill(ctx, problem.out, STALE)
        tiled_gemm(ctx, problem, tiling)


def simt(*like: int) -> Implementation:
    return partial(_tiled, tensor_cores=False, like=like)


def tensor_cores(*like: int) -> Implementation:
    return partial(_tiled, tensor_cores=True, like=like)


def _depthwise(ctx: Context, problem: GemmProblem) -> None:
    found = sorted(patches(ctx.properties, problem), key=lambda patch: (patch.span, patch.run))
    for patch in dict.fromkeys((found[0], found[-1])):
        fill(ctx, problem.out, STALE)
        depthwise_convolution(ctx, problem, patch)


def _halo(ctx: Context, problem: GemmProblem, stages: int = 1) -> None:
    """With the smallest tiling, of that many stages if there is one."""
    if not (tilings := halo_tilings(ctx.properties, problem)):
        raise UnsupportedError(f"it has no tensor cores for {problem.a.dtype}")
    halo_convolution(ctx, problem, min(tilings, key=lambda t: (t.stages != stages, t.m, t.n)))


def _winograd(ctx: Context, problem: GemmProblem, tile: int = 4) -> None:
    winograd_convolution(ctx, problem, tile, multiply)


def _library(ctx: Context, problem: GemmProblem) -> None:
    blas = ctx.device.blas
    if blas is None or not suits_blas(blas, problem):
        raise UnsupportedError("the vendor's BLAS is not here, or does not take this GEMM")
    blas_gemm(ctx, problem, blas)


def _attention(
    dtype: DType,
    keys: int,
    head: int,
    on_tensor_cores: bool,
    ctx: Context,
    rng: Generator,
    *,
    biased: bool = False,
    lead: int | None = None,
    every_tile: bool = False,
) -> None:
    queries = 37

    def heads(length: int, leap: float = 1) -> View:
        values = rng.standard_normal((2, length, 2, head))
        values[0, 64:] *= leap
        return View.of(ctx.constant(values.astype(dtype))).permute([0, 2, 1, 3])

    # One row is masked whole, and another until its last keys.
    seen = rng.random((queries, keys)) < 0.8
    seen[0], seen[1, :-3] = False, False
    masked = select(operand(1, BOOL), operand(0, FLOAT32) * head**-0.5, -np.inf)
    # One text's later scores leave its earlier ones far behind.
    views = heads(queries), heads(queries), heads(keys, leap=8), heads(keys)
    biases = [_random(ctx, rng, (2, 1, head), FLOAT32).tensor for _ in range(2 * biased)]
    # The mask is read singly if its rows are ragged, and in runs once they are padded.
    for padding in {0, -keys % 4}:
        mask = View.of(ctx.constant(np.pad(seen, [(0, 0), (0, padding)]))).slice(1, 0, keys)
        scores = Epilogue(masked, [mask])
        problem = as_attention(*views, scores, on_tensor_cores, biases)
        candidates = flash_attention.candidates(ctx.properties, problem)
        found = [candidate for candidate in candidates if candidate.plain != on_tensor_cores]
        if not found:
            raise UnsupportedError(f"it has no tensor cores for {dtype}")
        for candidate in found if every_tile and not padding else found[:1]:
            fill(ctx, problem.out, STALE)
            candidate.queue(ctx, replace(problem, lead=lead))


CASES: list[KernelCase] = []


def _add(name: str, implementation: Implementation, make: ProblemFactory) -> None:
    CASES.append(KernelCase(name, lambda ctx, rng: implementation(ctx, make(ctx, rng))))


_IMAGE, _LINE, _VOLUME = (2, 16, 9, 7), (3, 6, 19), (1, 8, 4, 5, 3)
_DEPTHWISE_FLOAT16 = images(FLOAT16, _IMAGE, 16, (3, 3), groups=16)
_NARROW_GROUPS = images(FLOAT16, (3, 32, 9, 7), 32, (3, 3), groups=8)
_WINOGRAD_FLOAT16 = images(FLOAT16, _IMAGE, 8, (3, 3))
_WINOGRAD_FLOAT32 = images(FLOAT32, _IMAGE, 5, (3, 3), channels_last=False)

_add("matmul float32, every tile", simt(), matrices(FLOAT32, (133,), 70, 132, fused=True))
_add(
    "matmul float64, batched and transposed",
    simt(16, 16),
    matrices(FLOAT64, (2, 3, 17), 9, 5, b_batch=(3,), transposed="abc"),
)
_add("matmul int64", simt(4, 32), matrices(INT64, (5,), 67, 3))
_add("matmul of no depth", simt(16, 16), matrices(FLOAT16, (2,), 0, 3, fused=True))
_add(
    "matmul of bytes with zero points",
    simt(32, 32),
    matrices(UINT8, (2, 19), 21, 6, b_type=INT8, zeros=True),
)
_add("matmul float16, every tile", tensor_cores(), matrices(FLOAT16, (133,), 328, 136, fused=True))
_add(
    "matmul float16, in bands",
    tensor_cores(32, 32),
    matrices(FLOAT16, (2, 300), 16, 296, b_batch=(2,), transposed="b"),
)
_add(
    "matmul bfloat16, unaligned",
    tensor_cores(64, 64),
    matrices(BFLOAT16, (70,), 37, 35, transposed="ac", fused=True),
)
_add("matmul of bytes of two kinds", tensor_cores(32, 32), matrices(INT8, (9,), 7, 5, b_type=UINT8))
_add("matmul int8", tensor_cores(128, 128), matrices(INT8, (70,), 208, 72, transposed="b"))
_add(
    "matmul of bytes with zero points, on tensor cores",
    tensor_cores(32, 32),
    matrices(UINT8, (2, 37), 301, 40, b_type=INT8, zeros=True),
)
for dtype, rows, transposed, fused in [
    (FLOAT16, (33,), "", True),
    (FLOAT32, (33,), "ac", False),
    (BFLOAT16, (3, 33), "b", False),
    (FLOAT64, (3, 33), "bc", True),
]:
    make = matrices(dtype, rows, 40, 24, b_batch=rows[:-1], transposed=transposed, fused=fused)
    _add(f"library {dtype}, transposed {transposed or 'nothing'}", _library, make)

_add(
    "convolution float32",
    simt(64, 64),
    images(FLOAT32, _IMAGE, 20, (3, 2), step=2, groups=2, channels_last=False),
)
_add("convolution 3-D", simt(32, 32), images(FLOAT32, _VOLUME, 4, (2, 3, 2), dilation=2))
_add(
    "convolution 1-D, transposed",
    simt(16, 16),
    images(FLOAT32, _LINE, 9, (4,), step=3, groups=3, transposed=True, channels_last=False),
)
_add("convolution of bytes", simt(16, 16), images(INT8, _LINE, 5, (3,), w_type=UINT8))
_add("convolution float16", tensor_cores(128, 64), images(FLOAT16, _IMAGE, 48, (3, 3), groups=2))
_add(
    "convolution float16, of three planes",
    tensor_cores(64, 64),
    images(FLOAT16, (1, 3, 15, 12), 24, (5, 5), step=2, channels_last=False),
)
_add(
    "convolution float16, transposed",
    tensor_cores(64, 32),
    images(FLOAT16, _IMAGE, 8, (3, 4), step=2, transposed=True),
)
_add(
    "convolution of bytes, on tensor cores",
    tensor_cores(64, 64),
    images(INT8, (2, 20, 6, 5), 12, (3, 3), w_type=UINT8),
)
_add("halo float16, in bundles", _halo, _NARROW_GROUPS)
_add("halo bfloat16, strided", _halo, images(BFLOAT16, (2, 48, 9, 7), 40, (3, 2), step=2, groups=2))
_add("halo float16, deep", partial(_halo, stages=2), images(FLOAT16, (2, 136, 5, 4), 40, (3, 3)))
_add(
    "unfolded convolution",
    partial(unfolded_convolution, multiply=simt(16, 16)),
    images(FLOAT16, (2, 8, 5, 4), 128, (3, 2), step=2),
)
_add("depthwise float16", _depthwise, _DEPTHWISE_FLOAT16)
_add(
    "depthwise 3-D, multiplied",
    _depthwise,
    images(FLOAT32, _VOLUME, 16, (2, 2, 2), step=2, groups=8, channels_last=False),
)
_add(
    "depthwise of a wide window",
    _depthwise,
    images(FLOAT32, (1, 4, 3, 50), 4, (2, 11), dilation=4, groups=4),
)
_add("depthwise of bytes", _depthwise, images(UINT8, _LINE, 6, (3,), dilation=2, groups=6))
_add("winograd float16", _winograd, _WINOGRAD_FLOAT16)
_add("winograd float32", _winograd, _WINOGRAD_FLOAT32)
_add(
    "winograd in small tiles, dilated",
    partial(_winograd, tile=2),
    images(FLOAT16, _IMAGE, 8, (3, 3), dilation=2),
)
_add(
    "transposed convolution in phases",
    partial(phased_convolution, multiply=tensor_cores(32, 32)),
    images(FLOAT16, (2, 16, 4, 3), 8, (3, 2), step=2, transposed=True),
)

_add("non-finite winograd float16", _winograd, non_finite(_WINOGRAD_FLOAT16, weight=6e4))
for name, implementation, make in [
    ("winograd float32", _winograd, _WINOGRAD_FLOAT32),
    ("matmul", simt(16, 16), matrices(FLOAT32, (19,), 21, 6)),
    ("matmul, on tensor cores", tensor_cores(32, 32), matrices(FLOAT16, (19,), 44, 24)),
    ("convolution", tensor_cores(64, 64), images(FLOAT16, (1, 3, 9, 7), 8, (3, 3))),
    ("halo", _halo, _NARROW_GROUPS),
    ("depthwise", _depthwise, _DEPTHWISE_FLOAT16),
]:
    _add(f"non-finite {name}", implementation, non_finite(make))

for name, run in [
    ("float32", partial(_attention, FLOAT32, 70, 20, False)),
    ("float16, on tensor cores", partial(_attention, FLOAT16, 277, 32, True, biased=True)),
    ("float16, causal", partial(_attention, FLOAT16, 277, 32, True, biased=True, lead=112)),
    ("float16, every tile", partial(_attention, FLOAT16, 264, 26, True, lead=240, every_tile=True)),
    ("float16, wide", partial(_attention, FLOAT16, 40, 160, True)),
    ("bfloat16, on tensor cores", partial(_attention, BFLOAT16, 67, 44, True)),
]:
    # The tolerance is doubled because the softmax is rounded to the values' type before the sum.
    CASES.append(KernelCase(f"attention {name}", run, tolerance=2))
