"""The self-test's cases: every kernel, on its plain path and its tuned ones.

Each variant is a compilation, so a case reuses variants where it can.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import Generator

from musasim.ops import kernels
from musasim.ops.context import Context
from musasim.ops.dtypes import (
    BFLOAT16,
    BOOL,
    C_NAMES,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    Array,
    DType,
    convert,
    is_float,
    kind_of,
    lowest_and_highest,
)
from musasim.ops.kernels import detection, routing
from musasim.ops.kernels.expr import Expr, apply, cast, dequantize, operand, quantize, select
from musasim.ops.kernels.functions import FUNCTIONS
from musasim.ops.kernels.layout import View
from musasim.ops.kernels.linear import blocks
from musasim.ops.operators.experts import EXPERTS
from musasim.ops.tensor import Tensor

CaseFunction = Callable[[Context, Generator], object]


@dataclass(frozen=True)
class KernelCase:
    """Some kernel launches, each of which the self-test compares with its NumPy twin."""

    name: str
    run: CaseFunction
    """Makes its inputs with `Context.constant`, and calls kernel functions."""
    tolerance: float = 1.0
    """Scales the error allowed in floats. Integers must be equal."""


CASES: list[KernelCase] = []


def case(run: CaseFunction) -> CaseFunction:
    CASES.append(KernelCase(run.__name__.replace("_", " "), run))
    return run


def random(ctx: Context, rng: Generator, shape: Sequence[int], dtype: DType = FLOAT32) -> Tensor:
    values = rng.standard_normal(shape) if is_float(dtype) else rng.integers(-100, 100, shape)
    return ctx.constant(convert(values > 0 if dtype == BOOL else values, dtype))


def edge_values(dtype: DType) -> Array:
    """The values at which implementations tend to differ."""
    if is_float(dtype):
        values = [0, -0.0, 0.3, -0.5, 1, -1, 1.5, 2.5, -3, 7, -100, 300, 1e10, 1e-6]
        return convert(np.array([*values, np.inf, -np.inf, np.nan]), dtype)
    ends = np.array(lowest_and_highest(dtype), dtype)
    return np.append(np.array([0, 1, -1, 2, -2, 3, -7, 7, 8, 31, 32, 64, 100]).astype(dtype), ends)


def edge_value_pairs() -> Array:
    return np.array(list(itertools.product(edge_values(FLOAT32), repeat=2)))


def _all_at_once(ctx: Context, results: Sequence[Expr], dtype: DType) -> None:
    """One kernel, with a result in each row, on every pair of awkward values."""
    expr = results[0]
    for row, result in enumerate(results[1:], 1):
        expr = select(apply("equal", operand(2, INT32), row), result, expr)
    values = edge_values(dtype)
    rows = np.arange(len(results), dtype=INT32)[:, None, None]
    inputs = [ctx.constant(each) for each in (values[:, None], values, rows)]
    out = ctx.empty((len(results), len(values), len(values)), expr.dtype)
    kernels.elementwise(ctx, out, expr, inputs)


def _functions_and_casts(dtype: DType, ctx: Context, rng: Generator) -> None:
    args = operand(0, dtype), operand(1, dtype)
    results = [
        apply(name, *args[: function.arity])
        for name, function in FUNCTIONS.items()
        if kind_of(dtype) in function.kinds
    ]
    results += [cast(args[0], other) for other in C_NAMES]
    _all_at_once(ctx, [cast(result, dtype) for result in results], dtype)


for _dtype in C_NAMES:
    CASES.append(KernelCase(f"functions of {_dtype}", partial(_functions_and_casts, _dtype)))


@case
def broadcasting(ctx: Context, rng: Generator) -> None:
    x, row, column = (operand(number, FLOAT16) for number in range(3))
    inputs = [random(ctx, rng, shape, FLOAT16) for shape in ((3, 37, 72), (72,), (37, 1))]
    out = ctx.empty((3, 37, 72), FLOAT16)
    kernels.elementwise(ctx, out, apply("relu", x * row + column).widened(), inputs)
    shapes = (2, 1, 3, 1, 2, 1), (1, 3, 1, 2, 1, 2)
    inputs = [random(ctx, rng, shape, INT64) for shape in shapes]
    out = ctx.empty((2, 3, 3, 2, 2, 2), INT64)
    kernels.elementwise(ctx, out, 1 - operand(0, INT64) * operand(1, INT64), inputs)


@case
def a_long_odd_array(ctx: Context, rng: Generator) -> None:
    resident = ctx.properties.processors * ctx.properties.threads_per_processor
    x = random(ctx, rng, [4 * resident + 1001], FLOAT64)
    kernels.elementwise(ctx, ctx.empty(x.shape, x.dtype), -operand(0, x.dtype), [x])
    indices = ctx.constant(rng.integers(-500, 500, resident // 4 + 3))
    table = random(ctx, rng, (500, 128), UINT8)
    kernels.gather(ctx, ctx.empty((indices.size, 128), UINT8), table, indices, 0)


@case
def several_rows_a_thread(ctx: Context, rng: Generator) -> None:
    resident = ctx.properties.processors * ctx.properties.threads_per_processor
    for rows, width in ((resident // 40 + 1, 81), (35, resident // 14 * 8)):
        x, row = random(ctx, rng, (rows, width), FLOAT16), random(ctx, rng, [width])
        total = cast(cast(operand(0, FLOAT16), FLOAT32) + operand(1, FLOAT32), FLOAT16)
        kernels.elementwise(ctx, x, total, [x, row])


@case
def quantisation(ctx: Context, rng: Generator) -> None:
    x = ctx.constant(rng.integers(-600, 600, (40, 64)).astype(FLOAT32) / 4)
    scale, zero = ctx.constant(np.float32(0.5)), random(ctx, rng, (40, 1), INT8)
    rest = operand(1, FLOAT32), operand(2, INT8)
    small = ctx.empty(x.shape, INT8)
    kernels.elementwise(ctx, small, quantize(operand(0, FLOAT32), *rest), [x, scale, zero])
    kernels.elementwise(ctx, x, dequantize(operand(0, INT8), *rest), [small, scale, zero])


@case
def transposes(ctx: Context, rng: Generator) -> None:
    for dtype, shape, axes in (
        (FLOAT16, (136, 72), (1, 0)),
        (FLOAT32, (2, 67, 3, 35), (2, 3, 0, 1)),
        (FLOAT16, (2, 131, 191), (0, 2, 1)),
        (FLOAT16, (200, 67), (1, 0)),
        (UINT8, (259, 301), (1, 0)),
        (UINT8, (3, 80, 48), (0, 2, 1)),
        (INT64, (35, 50), (1, 0)),
        (FLOAT16, (70_000, 3), (1, 0)),
    ):
        view = View.of(random(ctx, rng, shape, dtype)).permute(axes)
        kernels.copy(ctx, ctx.empty(view.shape, dtype), view)
    upturned = View.of(random(ctx, rng, (131, 191), FLOAT16)).slice(0, 130, 131, -1).permute((1, 0))
    kernels.copy(ctx, ctx.empty(upturned.shape, FLOAT16), upturned)


@case
def slices_and_pads(ctx: Context, rng: Generator) -> None:
    x, out = random(ctx, rng, (4, 5, 6)), ctx.empty((4, 9, 6), FLOAT32)
    backwards = View.of(x).slice(1, 4, 3, -2)
    kernels.raster(ctx, out, [(View.of(out).slice(1, 1, 3, 3), backwards)])
    for mode in ("constant", "reflect", "edge", "wrap"):
        padded = ctx.empty((7, 4, 9), FLOAT32)
        kernels.pad(ctx, padded, x, (1, -1, 3), (2, 0, 0), mode=mode, value=7)
    wide = random(ctx, rng, (9, 128))
    kernels.pad(ctx, ctx.empty((12, 128), FLOAT32), wide, (1, 0), (2, 0), mode="edge")
    kernels.trilu(ctx, ctx.empty(x.shape, x.dtype), x, -1, upper=True)


@case
def ranges(ctx: Context, rng: Generator) -> None:
    kernels.arange(ctx, ctx.empty([700], FLOAT16), -3, 0.25)
    kernels.arange(ctx, ctx.empty([700], INT64), 2**60 + 1, -3)


@case
def gathers(ctx: Context, rng: Generator) -> None:
    x = random(ctx, rng, (3, 7, 5, 64), FLOAT16)
    indices = ctx.constant(rng.integers(-5, 5, (3, 4, 2)).astype(INT32))
    kernels.gather(ctx, ctx.empty((3, 3, 4, 2, 5, 64), x.dtype), x, indices, 1)
    kernels.gather(ctx, ctx.empty((3, 7, 5, 3, 4, 2), x.dtype), x, indices, -1)
    kernels.gather_nd(ctx, ctx.empty((3, 4, 64), x.dtype), x, indices, 1)
    resident = ctx.properties.processors * ctx.properties.threads_per_processor
    table, rows = (
        random(ctx, rng, (9, 701), FLOAT16),
        ctx.constant(rng.integers(-9, 9, resident // 600)),
    )
    kernels.gather(ctx, ctx.empty((rows.size, 701), FLOAT16), table, rows, 0)
    indices = ctx.constant(rng.integers(-7, 7, (2, 9, 5, 33)))
    kernels.gather_elements(ctx, ctx.empty(indices.shape, x.dtype), x, indices, 1)


def _reduce(ctx: Context, x: Tensor, axes: Sequence[int], kind: str) -> None:
    kept = [extent for axis, extent in enumerate(x.shape) if axis not in axes]
    kernels.reduce(ctx, ctx.empty(kept, x.dtype), x, axes, kind)


@case
def rows_around_each_warp_size(ctx: Context, rng: Generator) -> None:
    for length in (1, 2, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 257):
        x = ctx.constant(rng.standard_normal((3, length)).astype(FLOAT32) - 1000)
        _reduce(ctx, x, [1], "sum")
        _reduce(ctx, x, [1], "max")
        kernels.softmax(ctx, ctx.empty(x.shape, x.dtype), x, 1)
        kernels.cumsum(ctx, ctx.empty(x.shape, x.dtype), x, 1)
        kernels.arg_reduce(ctx, ctx.empty([3], INT64), x, 1, largest=True)


@case
def reductions(ctx: Context, rng: Generator) -> None:
    for dtype, shape, axes, kind in (
        (FLOAT16, (3, 80_003), [1], "mean"),
        (FLOAT16, (700, 264), [0], "sum"),
        (FLOAT16, (2, 2100, 24), [1], "mean"),
        (FLOAT32, (9000, 12), [0], "sum"),
        (BFLOAT16, (5, 6, 7, 3), [1, 3], "l2"),
        (FLOAT64, (70_000, 2), [1], "sum_square"),
        (INT8, (40, 5, 64), [0], "min"),
        (INT32, (7, 9), [1], "mean"),
        (INT64, (7, 9), [0], "prod"),
        (BOOL, (40, 2), [1], "max"),
    ):
        _reduce(ctx, random(ctx, rng, shape, dtype), axes, kind)
    _reduce(ctx, ctx.constant(edge_value_pairs()), [1], "max")


@case
def running_sums(ctx: Context, rng: Generator) -> None:
    for dtype, shape in ((INT32, (2, 20_001, 1)), (FLOAT16, (2, 601, 37))):
        x = random(ctx, rng, shape, dtype)
        for exclusive, reverse in ((False, True), (True, False)):
            out = ctx.empty(shape, dtype)
            kernels.cumsum(ctx, out, x, 1, exclusive=exclusive, reverse=reverse)


@case
def softmaxes(ctx: Context, rng: Generator) -> None:
    for dtype, shape, log in (
        (FLOAT16, (9, 4099, 1), False),
        (BFLOAT16, (70, 24, 1), True),
        (FLOAT32, (2, 12_000, 1), False),
        (FLOAT16, (3, 12_001, 1), False),
        (FLOAT16, (3, 8400, 1), True),
        (FLOAT32, (1, 70_001, 1), False),
        (FLOAT32, (2, 50_257, 1), True),
        (FLOAT64, (3, 21, 45), False),
    ):
        values = rng.standard_normal(shape) * 3
        values[0, 1::2] = -np.inf
        x = ctx.constant(convert(values, dtype))
        kernels.softmax(ctx, ctx.empty(shape, dtype), x, 1, log=log)
    # Only the wider rows are enough to take the path that holds them in registers.
    for rows in (ctx.constant(np.tile(edge_value_pairs(), times)) for times in (1, 2)):
        for log in (False, True):
            kernels.softmax(ctx, ctx.empty(rows.shape, FLOAT32), rows, 1, log=log)


@case
def layer_norms(ctx: Context, rng: Generator) -> None:
    x, residual = (random(ctx, rng, (37, 384), FLOAT16) for _ in range(2))
    scale, bias = (random(ctx, rng, [384], FLOAT16) for _ in range(2))
    kernels.layer_norm(ctx, ctx.empty(x.shape, x.dtype), x, scale, bias, 1, 1e-5, residual=residual)
    out, total = (ctx.empty(x.shape, x.dtype) for _ in range(2))
    rows = {key: ctx.constant(rng.permutation(37).astype(INT32)) for key in ("sources", "targets")}
    added = {"residual": residual, "shift": random(ctx, rng, [384]), "total": total}
    kernels.layer_norm(
        ctx, out, x, random(ctx, rng, [384]), None, 1, 1e-5, rms=False, **added, **rows
    )
    # Three warps to a row, and rows whose packs lie at every distance from their weights'.
    for shape in ((5, 768), (9, 301), (3, 9001)):
        x, scale, bias = (random(ctx, rng, each, FLOAT16) for each in (shape, *[shape[1:]] * 2))
        kernels.layer_norm(ctx, ctx.empty(shape, FLOAT16), x, scale, bias, 1, 1e-5)
    level = ctx.constant(np.repeat(rng.standard_normal((20, 1)), 96, 1).astype(FLOAT16))
    kernels.layer_norm(ctx, ctx.empty(level.shape, FLOAT16), level, None, None, 1, 1e-12)
    large = ctx.constant(np.full((3, 64), 8000, FLOAT16))
    kernels.layer_norm(ctx, ctx.empty((3, 64), FLOAT16), large, None, None, 1, 0, rms=True)
    for sizes in ((3, 4, 5), (9, 3, 67), (2, 3, 12_001), (2, 1, 70_001)):
        x, scale = random(ctx, rng, sizes), random(ctx, rng, sizes[1:])
        out, mean, inverse = (ctx.empty(each, FLOAT32) for each in (sizes, sizes[:1], sizes[:1]))
        kernels.layer_norm(ctx, out, x, scale, None, 1, 1e-5, mean=mean, inverse_deviation=inverse)


@case
def group_norms(ctx: Context, rng: Generator) -> None:
    for dtype, shape, groups in ((FLOAT16, (2, 1001, 40), 4), (FLOAT32, (3, 5, 7), 7)):
        x = ctx.constant(convert(rng.standard_normal(shape) + 100, dtype))
        mean, inverse = (ctx.empty((shape[0], shape[-1]), FLOAT32) for _ in range(2))
        kernels.group_statistics(ctx, mean, inverse, x, groups, 1e-5)


@case
def top_elements(ctx: Context, rng: Generator) -> None:
    for dtype, shape, k, largest in (
        (FLOAT16, (9, 4096, 1), 8, True),
        (FLOAT16, (1, 80_000, 1), 5, True),
        (INT64, (2, 20, 7), 20, False),
        (INT16, (2, 700, 3), 300, True),
    ):
        x = random(ctx, rng, shape, dtype)
        values, indices = (ctx.empty((shape[0], k, shape[2]), each) for each in (dtype, INT64))
        kernels.top_k(ctx, values, indices, x, 1, largest=largest)
    x = ctx.constant(rng.choice(edge_values(FLOAT32), (4, 150)))
    for k, largest in ((100, True), (150, False)):
        values, indices = ctx.empty((4, k), FLOAT32), ctx.empty((4, k), INT64)
        kernels.top_k(ctx, values, indices, x, 1, largest=largest)
    kernels.arg_reduce(ctx, ctx.empty([150], INT32), x, 0, largest=False, last=True)


@case
def pools(ctx: Context, rng: Generator) -> None:
    pool = partial(kernels.pool, ctx, window=(3, 3), strides=(2, 2), starts=(1, 1), ends=(1, 0))
    x, out = random(ctx, rng, (2, 33, 32, 64), FLOAT16), ctx.empty((2, 17, 16, 64), FLOAT16)
    pool(out, x, "max", dilations=(1, 1), channels_last=True)
    x, out = random(ctx, rng, (2, 3, 9, 11)), ctx.empty((2, 3, 5, 5), FLOAT32)
    for include in (False, True):
        pool(out, x, "average", dilations=(1, 2), count_include_pad=include)
    x = ctx.constant(rng.choice(edge_values(FLOAT32), (2, 2, 4, 5, 6)))
    out, indices = (ctx.empty((2, 2, 4, 3, 3), each) for each in (FLOAT32, INT64))
    pool = partial(pool, window=(2, 1, 2), strides=(1, 2, 2), starts=(1, 0, 0), ends=(0, 0, 0))
    for column_major in (False, True):
        pool(out, x, "max", dilations=(1, 1, 1), indices=indices, column_major=column_major)


@case
def resizes(ctx: Context, rng: Generator) -> None:
    x, out = random(ctx, rng, (2, 2, 10, 6)), ctx.empty((2, 2, 4, 15), FLOAT32)
    resize = partial(kernels.resize, ctx, out, x, (1, 1, 0.4, 2.5))
    resize()
    resize(mode="cubic", antialias=True)
    region = (0, 1), (0, 1), (0.2, 1.3), (0.1, 0.8)
    resize(mode="linear", coordinates="tf_crop_and_resize", roi=region, extrapolation=9)
    resident = ctx.properties.processors * ctx.properties.threads_per_processor
    for shape, scales in (((2, 5, 7, 16), (1, 2, 3, 1)), ((resident // 50, 5, 7), (1, 4, 3))):
        out = ctx.empty(np.multiply(shape, scales).tolist(), FLOAT16)
        kernels.resize(ctx, out, random(ctx, rng, shape, FLOAT16), scales, mode="linear")


@case
def grid_samples(ctx: Context, rng: Generator) -> None:
    for dtype, mode, axes in ((FLOAT32, "cubic", 2), (FLOAT16, "linear", 3), (INT32, "nearest", 2)):
        x = random(ctx, rng, (2, 3, *(5, 4, 1)[:axes]), dtype)
        points = rng.uniform(-2.5, 2.5, (2, *[4] * axes, axes))
        points.flat[:3] = np.nan, np.inf, -1e30
        grid, out = ctx.constant(points.astype(FLOAT32)), ctx.empty((2, 3, *[4] * axes), dtype)
        for padding, align in itertools.product(("zeros", "border", "reflection"), (False, True)):
            kernels.grid_sample(ctx, out, x, grid, mode=mode, padding=padding, align_corners=align)


@case
def cache_writes(ctx: Context, rng: Generator) -> None:
    cache, update = (random(ctx, rng, (3, 2, rows, 24), FLOAT16) for rows in (7, 3))
    for places, circular in ((None, False), ([4, 0, 2], False), ([6, 19, -1], True)):
        given = None if places is None else ctx.constant(places)
        kernels.tensor_scatter(
            ctx, ctx.empty(cache.shape, FLOAT16), cache, update, given, 2, circular
        )


@case
def suppression(ctx: Context, rng: Generator) -> None:
    # Whole numbers give equal scores, empty boxes, and overlaps that lie on the threshold.
    boxes = ctx.constant(rng.integers(0, 9, (2, 300, 4)).astype(FLOAT32))
    scores = ctx.constant(rng.choice([*range(20), np.nan], (2, 2, 300)).astype(FLOAT32))
    for centred, lowest in ((False, -np.inf), (True, 19)):
        selected = ctx.empty((2, 2, 16), INT64)
        detection.suppress(
            ctx, selected, boxes, scores, max_overlap=0.25, min_score=lowest, centred=centred
        )


@case
def regions_of_interest(ctx: Context, rng: Generator) -> None:
    corners = rng.uniform(-6, 30, (12, 4))
    corners[0], corners[1, 2] = np.nan, 1e4
    images = ctx.constant(rng.integers(0, 2, 12))
    for dtype, maximum in ((FLOAT32, False), (FLOAT16, True)):
        x, regions = random(ctx, rng, (2, 3, 9, 11), dtype), ctx.constant(corners.astype(dtype))
        for samples, half_pixel in ((0, True), (2, False)):
            out = ctx.empty((12, 3, 2, 3), dtype)
            detection.roi_align(
                ctx,
                out,
                x,
                regions,
                images,
                maximum=maximum,
                samples=samples,
                scale=0.5,
                half_pixel=half_pixel,
            )


@case
def experts(ctx: Context, rng: Generator) -> None:
    # The first expert fills several tiles, and the last is never chosen.
    for count in (150, 20):
        choices = ctx.constant(rng.choice([0, 0, 0, 1, 2], (count, 2)))
        tiles = routing.most_tiles(choices.size, 4, 32)
        slots, tokens, owners = (ctx.empty(s, INT32) for s in (choices.shape, (tiles, 32), [tiles]))
        routing.route(ctx, slots, tokens, owners, choices, 4)
    weights = rng.standard_normal((4 * 20, 40))
    for dtype, bits in ((FLOAT16, 0), (FLOAT32, 4)):
        x, out = random(ctx, rng, (tiles, 32, 40), dtype), ctx.empty((tiles, 32, 20), dtype)
        stored = blocks.quantized(weights, bits) if bits else [weights.astype(dtype)]
        values, codings = (*map(ctx.constant, stored), None)[:2]
        plain = cast(operand(0, FLOAT32), dtype)
        EXPERTS.launch(ctx, out, x, values, codings, owners, experts=4, bits=bits, epilogue=plain)
