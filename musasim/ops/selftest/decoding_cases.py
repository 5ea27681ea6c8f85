"""The self-test's cases for decoding and for quantised weights."""

from __future__ import annotations

from functools import partial

import numpy as np
from numpy.random import Generator

from musasim.ops.context import Context
from musasim.ops.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, INT64, UINT8, UINT32, DType
from musasim.ops.kernels import expr as ex
from musasim.ops.kernels.decoding.attention import NewTokens, cached_attention
from musasim.ops.kernels.decoding.next_token import next_token, settings_words
from musasim.ops.kernels.layout import View, ceil_div
from musasim.ops.kernels.linear.blocks import Matrix
from musasim.ops.kernels.linear.gemm import quantized_gemm, tilings
from musasim.ops.kernels.linear.gemv import gemv
from musasim.ops.kernels.linear.lookup import quantized_lookup
from musasim.ops.kernels.matrix.epilogue import Epilogue
from musasim.ops.selftest.cases import KernelCase, random

# The bits of a code, the codes of a block, and whether there are zero points. No bits are floats.
Format = tuple[int, int, bool]
_FLOATS = 0, 0, False


def _matrix(
    ctx: Context, rng: Generator, rows: int, depth: int, dtype: DType, form: Format
) -> Matrix:
    bits, block, has_zero_points = form
    if not bits:
        return Matrix(ctx.constant((rng.standard_normal((rows, depth)) / depth**0.5).astype(dtype)))
    blocks = rows, ceil_div(depth, block)
    codes = rng.integers(0, 256, (*blocks, block * bits // 8), UINT8)
    scales = rng.uniform(-4, 4, blocks) / 2**bits / depth**0.5
    codings = [scales, rng.uniform(0, 2**bits, blocks)][: 1 + has_zero_points]
    return Matrix(ctx.constant(codes), ctx.constant(np.stack(codings, -1).astype(dtype)), bits)


def _gemv(
    ctx: Context, rng: Generator, *, rows: int, depth: int, dtype: DType, form: Format, gated: bool
) -> None:
    """Either a gated MLP's first half, or a projection with a residual and a scalar."""
    x, out = random(ctx, rng, [depth], dtype), ctx.empty([rows], dtype)
    matrices = [_matrix(ctx, rng, rows, depth, dtype, form) for _ in range(1 + gated)]
    first, second = ex.operand(0, FLOAT32), ex.operand(1, FLOAT32)
    if gated:
        gate, gain = ex.apply("mul_silu", first, second), random(ctx, rng, [depth], dtype)
        gemv(ctx, out, x, matrices, ex.cast(gate, dtype), gain=gain, epsilon=0.25)
    else:
        total = first + ex.cast(ex.operand(2, dtype), FLOAT32) + ex.operand(3, FLOAT32)
        operands = random(ctx, rng, [rows], dtype), random(ctx, rng, [])
        gemv(ctx, out, x, matrices, ex.cast(total, dtype), operands)


def _gemm(
    ctx: Context, rng: Generator, *, depth: int, dtype: DType, form: Format, tile: int
) -> None:
    tiling = tilings(ctx.properties, dtype)[tile]
    rows, columns = tiling.m + 3, tiling.n + 8 - depth % 2
    x, bias = random(ctx, rng, [rows, depth], dtype), random(ctx, rng, [columns])
    epilogue = Epilogue(ex.operand(0, FLOAT32) + ex.operand(1, FLOAT32), [bias])
    weights = _matrix(ctx, rng, columns, depth, dtype, form)
    quantized_gemm(ctx, ctx.empty([rows, columns], dtype), x, weights, epilogue, tiling)


def _lookups(ctx: Context, rng: Generator) -> None:
    for depth, dtype, form in (64, FLOAT16, (4, 32, True)), (37, FLOAT32, (8, 16, False)):
        indices = ctx.constant(rng.integers(-50, 50, (3, 20)))
        table = _matrix(ctx, rng, 50, depth, dtype, form)
        quantized_lookup(ctx, ctx.empty((3, 20, depth), dtype), table, indices)


def _attention(
    ctx: Context,
    rng: Generator,
    *,
    tokens: int,
    size: int,
    dtype: DType,
    angles: int = 0,
    interleaved: bool = False,
    normed: bool = False,
) -> None:
    """From an empty cache to one that is split, and then a window of it."""
    heads, shared_heads, capacity = 4, 2, 1400
    projected = View.of(random(ctx, rng, (tokens, heads + 2 * shared_heads, size), dtype))
    by_head = projected.permute((1, 0, 2))
    keys, values = (random(ctx, rng, (shared_heads, capacity, size), dtype) for _ in "kv")
    q_gain, k_gain = (random(ctx, rng, [size], dtype) if normed else None for _ in "qk")
    cosines, sines = (random(ctx, rng, (tokens, angles)) if angles else None for _ in "cs")
    arrivals = ctx.constant(np.zeros(heads, UINT32))
    for first, window in (0, capacity), (70, capacity), (capacity - tokens, capacity), (900, 33):
        new = NewTokens(
            q=by_head.slice(0, 0, heads),
            k=by_head.slice(0, heads, shared_heads),
            v=by_head.slice(0, heads + shared_heads, shared_heads),
            places=ctx.constant(np.arange(first, first + tokens)),
            q_gain=q_gain,
            k_gain=k_gain,
            epsilon=0.25,
            cosines=cosines,
            sines=sines,
            interleaved=interleaved,
        )
        out, scale = ctx.empty((tokens, heads, size), dtype), 0.5 / size**0.5
        cached_attention(
            ctx, out, new, keys, values, arrivals, scale=scale, window=window, length=int
        )


def _next_tokens(ctx: Context, rng: Generator) -> None:
    token, place = ctx.empty([1], INT64), ctx.constant(np.array([5]))

    def choose(logits: np.typing.ArrayLike, *settings: float) -> None:
        temperature, top_k, top_p = settings
        words = ctx.constant(settings_words(temperature, int(top_k), top_p, 7))
        next_token(ctx, ctx.empty([3], INT32), ctx.constant(logits), words, token, place)

    for count, dtype in (33001, FLOAT32), (9000, FLOAT16):
        logits = (3 * rng.standard_normal(count)).astype(dtype)
        for settings in (0, 0, 1), (1, 0, 1), (9, 5, 1), (2, 0, 0.3), (5, 40, 0.5), (1, 10**6, 1):
            choose(logits, *settings)
        choose(np.minimum(logits, 1), 0, 0, 1)
        logits[count // 2] = np.nan
        choose(logits, 1, 0, 1)


_GEMVS = [
    ("float16", 4300, 128, FLOAT16, _FLOATS, False),
    ("float16, gated", 70, 2056, FLOAT16, _FLOATS, True),
    ("bfloat16", 37, 4104, BFLOAT16, _FLOATS, False),
    ("float32, gated", 37, 576, FLOAT32, _FLOATS, True),
    ("4-bit, gated", 70, 2048, FLOAT16, (4, 32, True), True),
    ("4-bit, many rows", 17001, 64, FLOAT16, (4, 64, True), False),
    ("4-bit float32, odd", 37, 100, FLOAT32, (4, 16, False), True),
    ("8-bit", 37, 4608, BFLOAT16, (8, 32, False), False),
    ("8-bit float32", 37, 600, FLOAT32, (8, 128, True), False),
]
_GEMMS = [
    ("4-bit float16", 128, FLOAT16, (4, 32, True), 0),
    ("8-bit bfloat16", 200, BFLOAT16, (8, 16, False), 1),
    ("4-bit float16, odd", 301, FLOAT16, (4, 128, False), -1),
    ("4-bit float32", 96, FLOAT32, (4, 32, False), 0),
    ("8-bit float32, odd", 131, FLOAT32, (8, 32, True), -1),
]
CASES = [
    *(
        KernelCase(
            f"gemv {name}", partial(_gemv, rows=n, depth=k, dtype=dtype, form=form, gated=gated)
        )
        for name, n, k, dtype, form, gated in _GEMVS
    ),
    *(
        KernelCase(
            f"quantised gemm {name}", partial(_gemm, depth=k, dtype=dtype, form=form, tile=tile)
        )
        for name, k, dtype, form, tile in _GEMMS
    ),
    KernelCase("quantised embeddings", _lookups),
    KernelCase(
        "cached attention float16", partial(_attention, tokens=1, size=64, dtype=FLOAT16, angles=32)
    ),
    KernelCase(
        "cached attention bfloat16, normalised",
        partial(_attention, tokens=1, size=128, dtype=BFLOAT16, angles=128, normed=True),
    ),
    KernelCase(
        "cached attention float32, odd", partial(_attention, tokens=1, size=22, dtype=FLOAT32)
    ),
    KernelCase(
        "cached attention of a prompt",
        partial(
            _attention, tokens=3, size=80, dtype=FLOAT32, angles=40, interleaved=True, normed=True
        ),
    ),
    KernelCase(
        "cached attention of a prompt, float16",
        partial(_attention, tokens=35, size=20, dtype=FLOAT16, angles=10),
        tolerance=2,
    ),
    KernelCase("next tokens", _next_tokens),
]
