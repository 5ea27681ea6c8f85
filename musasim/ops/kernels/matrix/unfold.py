"""A convolution as im2col and a plain GEMM, which the vendor's BLAS can then run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from musasim.interface.kernel import Cost
from musasim.ops.context import Context
from musasim.ops.dtypes import Array, is_float
from musasim.ops.kernels.layout import MAX_ACCESS_BYTES, THREADS, View, grid_for, merge_axes
from musasim.ops.kernels.matrix.epilogue import BoundEpilogue
from musasim.ops.kernels.matrix.gemm import GemmProblem
from musasim.ops.kernels.matrix.launch import InputBuffer, launch
from musasim.ops.kernels.matrix.tiled import image_fields
from musasim.ops.kernels.matrix.twins import windows_of
from musasim.ops.kernels.matrix.walk import Divisor, access, bytes_of, reader, vector_width
from musasim.ops.tensor import Storage, Tensor

# With fewer columns, or more bytes, writing the matrix costs more than the faster GEMM saves...
MIN_COLUMNS = 128
MAX_UNFOLDED_BYTES = 64 << 20
# ...unless the windows overlap so little that the matrix is at most this many times the input.
MAX_GROWTH = 3


def as_plain_gemm(problem: GemmProblem) -> GemmProblem | None:
    """The GEMM that would follow, on a matrix that has no memory yet, if it is worth trying."""
    a, b, size = problem.a, problem.b, problem.a.dtype.itemsize
    nbytes, run = problem.rows * problem.depth * size, MAX_ACCESS_BYTES // size
    if not problem.window or problem.window.transposed or not is_float(a.dtype) or not a.size:
        return None
    most = max(MAX_UNFOLDED_BYTES, MAX_GROWTH * bytes_of(a))
    if problem.batches > 1 or problem.columns < MIN_COLUMNS or nbytes > most:
        return None
    _, (steps,) = merge_axes(b.shape[1:-1], b.strides[1:-1])
    if access(a) != "PACKED" or vector_width(a, run) < run or len(steps) > 1:
        return None
    rows = Tensor((*problem.out.shape[:-1], problem.depth), a.dtype, Storage(nbytes))
    weights = View(b.tensor, (1, problem.depth, b.shape[-1]), (0, *steps, b.strides[-1]), b.offset)
    return replace(problem, a=View.of(rows), b=weights, window=None)


def unfolded_convolution(
    ctx: Context, problem: GemmProblem, multiply: Callable[[Context, GemmProblem], None]
) -> None:
    a, window, plain = problem.a, problem.window, as_plain_gemm(problem)
    assert window is not None and plain is not None
    rows, run = View.of(ctx.empty(plain.a.shape, a.dtype)), MAX_ACCESS_BYTES // a.dtype.itemsize
    read, taps, shape = reader(a), problem.taps, rows.shape

    def compute(inputs: Sequence[Array | None], operands: Sequence[Array | None]) -> Array:
        return windows_of(read(inputs[0]), taps, shape[2:-1], window).reshape(shape)

    launch(
        ctx,
        "unfold",
        "unfold.mu",
        problem={
            "count": rows.size // run,
            "runs": Divisor(problem.depth // run),
            "a": image_fields(problem),
        },
        inputs=[InputBuffer(a, a.dtype)],
        out=rows,
        finish=BoundEpilogue.of(None, shape, a.dtype, a.dtype),
        sums=a.dtype,
        compute=compute,
        cost=Cost(bytes=bytes_of(a, rows)),
        largest_index=problem.largest_index,
        grid=grid_for(ctx.properties, rows.size // run),
        block=THREADS,
        definitions={"RUN": run, "SPATIAL": len(taps), "TRANSPOSED": False, "A_ALONG_DEPTH": True},
    )
    multiply(ctx, replace(plain, a=rows))
