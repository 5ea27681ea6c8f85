"""3x3 convolutions by Winograd's method, which trades multiplications for traffic.

Tiles of 2x2 outputs take 4 multiplications for every 9, and those of 4x4 take 2.25. The method is
from Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks".
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from musasim.interface.kernel import Cost, In, Kernel, Out, Scalar
from musasim.ops.context import Context
from musasim.ops.dtypes import FLOAT16, FLOAT32, Array, DType, Shape, widen
from musasim.ops.kernels.layout import View, ceil_div, index_type
from musasim.ops.kernels.matrix.epilogue import BoundEpilogue
from musasim.ops.kernels.matrix.gemm import GemmProblem
from musasim.ops.kernels.matrix.launch import InputBuffer, launch, output_vector_width
from musasim.ops.kernels.matrix.twins import gemm_twin, take_or_zero
from musasim.ops.kernels.matrix.walk import (
    Divisor,
    access,
    bytes_of,
    moved,
    reader,
    record,
    vector_width,
    walk,
)
from musasim.ops.kernels.source import Definition, source

IMPLEMENTATION = "musasim-winograd"
THREADS = 128
# A thread holds a whole patch for each of its channels.
MAX_VECTOR_WIDTHS = {2: 4, 4: 2}
# With fewer channels the transforms cost more than they save.
MIN_CHANNELS = 32
MANY_CHANNELS, MANY_ROWS = 128, 1024

# Where each tile's polynomials are evaluated, besides at infinity. These round 2.4 times less than
# the usual 0, 1, -1, 2 and -2.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}


class _Matrices(NamedTuple):
    images: Array
    filters: Array
    outputs: Array


class _Patches(NamedTuple):
    """How many there are along each axis of an image."""

    down: int
    across: int
    dilation: int


@functools.cache
def _matrices(tile: int) -> _Matrices:
    """Toom-Cook's, scaled by powers of two so that transformed values keep about their size."""

    def powers(count: int) -> Array:
        return np.vstack([np.vander(_POINTS[tile], count, increasing=True), np.eye(count)[-1]])

    images, filters = np.linalg.inv(powers(tile + 2)).T.round(12), powers(3)
    a, b = (2 ** np.log2(np.linalg.norm(m, axis=1)[:, None]).round() for m in (images, filters))
    scaled = images / a, filters / b, (powers(tile) * a * b).T
    return _Matrices(*(matrix.astype(FLOAT32) for matrix in scaled))


def winograd_tiles(problem: GemmProblem) -> tuple[int, ...]:
    """The sides worth trying. The larger makes four values of each weight, so it needs rows."""
    window = problem.window
    suits = (
        window is not None
        and not window.transposed
        and (problem.taps, window.steps) == ((3, 3), (1, 1))
        and window.dilations[0] == window.dilations[1] <= min(problem.out.shape[2:4])
        and problem.batches == 1
        # bfloat16 has too few digits for the transforms' differences.
        and problem.a.dtype in (FLOAT16, FLOAT32)
        and min(problem.a.shape[-1], problem.columns) >= MIN_CHANNELS
        and problem.a.size > 0
    )
    return () if not suits else (2, 4) if problem.rows >= MANY_ROWS else (2,)


def likely_to_gain(problem: GemmProblem) -> bool:
    """On the SIMT cores. On the tensor cores it seldom does."""
    return min(problem.a.shape[-1], problem.columns) >= MANY_CHANNELS and problem.rows >= MANY_ROWS


def winograd_convolution(
    ctx: Context, problem: GemmProblem, tile: int, multiply: Callable[[Context, GemmProblem], None]
) -> None:
    assert problem.window is not None
    _, images, height, width, columns = problem.out.shape
    dilation, matrices = problem.window.dilations[0], _matrices(tile)
    down, across = (ceil_div(n, tile * dilation) * dilation for n in (height, width))
    patches = _Patches(down, across, dilation)
    pixels, filters = problem.a.permute([1, 2, 3, 4]), problem.b.permute([4, 1, 2, 3])
    b = _transform(ctx, filters, matrices.filters, _Patches(1, 1, 1), (0, 0))
    a = _transform(ctx, pixels, matrices.images, patches, problem.window.pads)
    sums = _planes(ctx, (*a.shape[:2], columns), a.dtype, like=problem.out)
    as_they_are = BoundEpilogue.of(None, sums.shape, FLOAT32, a.dtype)
    multiply(ctx, GemmProblem(a=a, b=moved(b, 1, 2), out=sums, finish=as_they_are))

    run = min(output_vector_width(problem.out, problem.finish), MAX_VECTOR_WIDTHS[tile])
    read, finish = reader(sums), problem.finish.twin(FLOAT32)
    unfinished = BoundEpilogue.of(None, problem.out.shape, FLOAT32, FLOAT32)
    direct_sums = gemm_twin(replace(problem, finish=unfinished))

    @np.errstate(all="ignore")
    def compute(inputs: Sequence[Array | None], operands: Sequence[Array | None]) -> Array:
        tiles = _mixed(matrices.outputs, widen(read(inputs[0])))
        tiles = tiles.reshape(
            tile, tile, images, -1, dilation, across // dilation, dilation, columns
        )
        whole = tiles.transpose(2, 3, 0, 4, 5, 1, 6, 7)
        totals = whole.reshape(1, images, tile * down, -1, columns)[:, :, :height, :width]
        if not (finite := np.isfinite(totals)).all():
            finite = finite.reshape(-1, run).all(1).repeat(run).reshape(totals.shape)
            totals = np.where(finite, totals, direct_sums([*inputs[1:], None, None], []))
        return finish(totals, operands)

    launch(
        ctx,
        "winograd_outputs",
        "winograd_outputs.mu",
        problem={
            **_grid(sums, patches, run),
            "height": height,
            "width": width,
            "sums": walk(sums.permute([1, 2])),
            "direct": {
                **_edges(pixels, problem.window.pads),
                "channels": pixels.shape[-1],
                "images": walk(pixels),
                "filters": walk(filters),
            },
        },
        inputs=[
            InputBuffer(sums, sums.dtype),
            *(InputBuffer(v, v.dtype, seldom=True) for v in (pixels, filters)),
        ],
        out=problem.out,
        finish=problem.finish,
        sums=FLOAT32,
        compute=compute,
        cost=Cost(
            bytes=bytes_of(sums, problem.out, *problem.finish.operands),
            operations=2 * tile * sums.size + problem.finish.expr.operations * problem.out.size,
            implementation=IMPLEMENTATION,
        ),
        largest_index=max(sums.size, pixels.size, filters.size),
        grid=ceil_div(sums.shape[1] * columns // run, THREADS),
        block=THREADS,
        definitions={"RUN": run, "T": pixels.dtype, **_definitions(tile, matrices.outputs)},
    )


def _transform(
    ctx: Context, images: View, matrix: Array, patches: _Patches, pads: Sequence[int]
) -> View:
    """[images, height, width, channels] as [places, images x patches, channels]."""
    (count, _, _, channels), (side, span), tile = images.shape, matrix.shape, len(matrix) - 2
    shape = side**2, count * patches.down * patches.across, channels
    planes = _planes(ctx, shape, images.dtype, like=images)
    is_packed = access(images) == "PACKED"
    run = vector_width(images, MAX_VECTOR_WIDTHS[tile]) if is_packed else 1
    index = index_type(planes.size, images.tensor.size)
    walks = {"source": walk(images), "transformed": walk(planes.permute([1, 2]))}
    problem = record({**_grid(planes, patches, run), **_edges(images, pads), **walks}, index)
    read, write = reader(images), reader(planes)

    @np.errstate(all="ignore")
    def twin(_: object, values: Array, out: Array) -> None:
        taken = widen(read(values))
        for axis in (1, 0):
            whole, phase = np.divmod(np.arange(patches[axis]), patches.dilation)
            at = (np.arange(span)[:, None] + tile * whole) * patches.dilation + phase - pads[axis]
            taken = take_or_zero(taken, at, 1 + axis)
        write(out)[...] = _mixed(matrix, taken.transpose(1, 3, 0, 2, 4, 5)).reshape(shape)

    kernel = Kernel(
        "winograd_inputs",
        [Scalar(problem.dtype), In(images.dtype), Out(images.dtype)],
        source(
            "matrix/winograd_inputs.mu",
            Index=index,
            Problem=problem.dtype,
            T=images.dtype,
            RUN=run,
            THREADS=THREADS,
            ACCESS="PACKED" if is_packed else "STRIDED",
            **_definitions(tile, matrix),
        ),
        twin,
        Cost(
            bytes=bytes_of(images, planes),
            operations=2 * tile * planes.size,
            implementation=IMPLEMENTATION,
        ),
    )
    grid = ceil_div(shape[1] * channels // run, THREADS)
    ctx.launch(kernel, problem, images.tensor, planes.tensor, grid=grid, block=THREADS)
    return planes


def _definitions(tile: int, matrix: Array) -> dict[str, Definition]:
    rows = (", ".join(f"{value}f" for value in row) for row in matrix.tolist())
    text = "{{" + "}, {".join(rows) + "}}"
    return {"TILE": tile, "TO": len(matrix), "FROM": matrix.shape[1], "MATRIX": text}


def _mixed(matrix: Array, squares: Array) -> Array:
    """Squares transformed along both axes. A zero of the matrix leaves out even an infinity."""
    matrix = np.kron(matrix, matrix)
    rows = squares.reshape(matrix.shape[1], -1)
    if np.isfinite(rows).all():
        return np.asarray(matrix @ rows)
    return np.stack([(line[line != 0, None] * rows[line != 0]).sum(0) for line in matrix])


def _edges(images: View, pads: Sequence[int]) -> dict[str, int]:
    return {"height": images.shape[1], "width": images.shape[2], "top": pads[0], "left": pads[1]}


def _planes(ctx: Context, shape: Shape, dtype: DType, like: View) -> View:
    """[places, patches, channels], with the channels innermost only if they are so in `like`."""
    order = [0, 1, 2] if access(like) == "PACKED" else [0, 2, 1]
    return View.of(ctx.empty([shape[axis] for axis in order], dtype)).permute(order)


def _grid(planes: View, patches: _Patches, run: int) -> dict[str, object]:
    return {
        "patches": Divisor(planes.shape[1]),
        "runs": Divisor(planes.shape[2] // run),
        **{name: Divisor(count) for name, count in patches._asdict().items()},
        "plane": planes.strides[0],
    }
