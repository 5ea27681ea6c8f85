"""GEMMs by the vendor's BLAS. An epilogue then takes a launch of its own."""

from __future__ import annotations

from dataclasses import replace

from musasim.interface.blas import Blas, BlasKernel, Gemm, Matrices, gemm_cost
from musasim.interface.kernel import In, Out, Scratch
from musasim.ops.context import Context
from musasim.ops.dtypes import UINT8, Array, is_float
from musasim.ops.kernels.expr import cast, operand
from musasim.ops.kernels.layout import MAX_ACCESS_BYTES, View, merge_axes
from musasim.ops.kernels.matrix.epilogue import BoundEpilogue
from musasim.ops.kernels.matrix.gemm import GemmProblem
from musasim.ops.kernels.matrix.twins import gemm_twin
from musasim.ops.kernels.matrix.walk import (
    access,
    bytes_of,
    in_order_of,
    memory_order,
    reader,
    vector_width,
)
from musasim.ops.kernels.pointwise import MAX_INPUTS, elementwise
from musasim.ops.tensor import Storage, Tensor


def suits_blas(blas: Blas, problem: GemmProblem) -> bool:
    if problem.window or not problem.depth or not is_float(problem.a.dtype):
        return False
    if len(problem.finish.operands) >= MAX_INPUTS:
        return False
    gemm = _gemm(_bare(None, problem))
    return gemm is not None and blas.supports(gemm)


def blas_gemm(ctx: Context, problem: GemmProblem, blas: Blas) -> None:
    bare = _bare(ctx, problem)
    gemm = _gemm(bare)
    assert gemm is not None
    a, b, out = (_from_first(view) for view in (bare.a, bare.b, bare.out))
    compute, write = gemm_twin(replace(bare, a=a, b=b, out=out)), reader(out)

    def twin(left: Array, right: Array, result: Array, workspace: Array) -> None:
        write(result)[...] = compute([left, right, None, None], [])

    cost = gemm_cost(gemm.rows, gemm.columns, gemm.depth, a.dtype.name, batch=gemm.batches)
    cost = replace(cost, bytes=bytes_of(a, b, out))
    params = [In(a.dtype), In(b.dtype), Out(out.dtype), Scratch(UINT8)]
    kernel = BlasKernel(f"{blas.name} gemm", params, "", twin, cost, gemm=gemm)
    workspace = ctx.empty((blas.workspace,), UINT8)
    ctx.launch(kernel, a.tensor, b.tensor, out.tensor, workspace, grid=1, block=1)
    if bare.out is not problem.out:
        order = memory_order(problem.out)
        inputs = [view.permute(order) for view in (bare.out, *problem.finish.operands)]
        elementwise(ctx, problem.out.permute(order), problem.finish.on_sums(out.dtype), inputs)


def _bare(ctx: Context | None, problem: GemmProblem) -> GemmProblem:
    """With no epilogue: as it is if it has none, or else into out or scratch of its order."""
    out, expr = problem.out, problem.finish.expr
    stored, fits = expr.operands.get(0, problem.sums), _writes_directly(problem)
    if (
        fits
        and expr == cast(operand(0, stored), out.dtype)
        and out.dtype in (problem.a.dtype, problem.sums)
    ):
        return replace(problem, finish=BoundEpilogue(expr, ()))
    dtype = stored if stored == problem.a.dtype else problem.sums
    if fits and dtype == out.dtype and access(out) == "PACKED":
        view = replace(out)  # The epilogue then works in place, on what the cache still holds.
    elif ctx is None:
        view = in_order_of(out, Tensor(out.shape, dtype, Storage(out.size * dtype.itemsize)))
    else:
        view = in_order_of(out, ctx.empty(out.shape, dtype))
    return replace(problem, out=view, finish=BoundEpilogue.of(None, out.shape, problem.sums, dtype))


def _writes_directly(problem: GemmProblem) -> bool:
    """Not if out's strides are beyond the library, or misalign rows that scratch would align."""
    out, run = problem.out, MAX_ACCESS_BYTES // problem.out.dtype.itemsize
    is_misaligned = problem.columns % run == 0 and vector_width(out, run) < run
    return not is_misaligned and _gemm(problem) is not None


def _gemm(problem: GemmProblem) -> Gemm | None:
    """As one batch of plain matrices, if the strides allow."""
    a, b, out, rank = problem.a, problem.b, problem.out, problem.batch_rank
    b_strides = (*b.strides[:rank], *[0] * (len(out.shape) - 1 - rank))
    extents, strides = merge_axes(out.shape[:-1], a.strides[:-1], b_strides, out.strides[:-1])
    axes = [axis for axis in zip(extents, *strides, strict=True) if axis[0] > 1]
    rows = axes.pop() if axes and not axes[-1][2] else (1, 0, 0, 0)
    if len(axes) > 1:
        return None
    batches = axes[0] if axes else (1, 0, 0, 0)
    left = _matrices(a, batches[1], (rows[0], rows[1]))
    right = _matrices(b, batches[2], (problem.depth, b.strides[-2]))
    result = _matrices(out, batches[3], (rows[0], rows[3]))
    if left is None or right is None or result is None or min(batches[1:]) < 0:
        return None
    return Gemm(
        batches=batches[0],
        rows=rows[0],
        columns=problem.columns,
        depth=problem.depth,
        a=left,
        b=right,
        out=result,
    )


def _matrices(view: View, batch_step: int, rows: tuple[int, int]) -> Matrices | None:
    columns = view.shape[-1], view.strides[-1]
    for by_columns, (lines, line_step), (length, step) in (
        (False, rows, columns),
        (True, columns, rows),
    ):
        line_step = line_step if lines > 1 else length
        if (step == 1 or length == 1) and line_step >= length:
            return Matrices(
                dtype=view.dtype, line_step=line_step, batch_step=batch_step, by_columns=by_columns
            )
    return None


def _from_first(view: View) -> View:
    """The same elements, in a tensor that starts at the first."""
    rest = view.tensor.part(view.offset, (view.tensor.size - view.offset,))
    return View(rest, view.shape, view.strides)
