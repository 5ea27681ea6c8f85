"""A GEMM with long rows of an odd length, as logits have, run as an aligned one and its edges.

cuBLAS is six times slower if either the number of columns or the start of a row is misaligned.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from musasim.ops.context import Context
from musasim.ops.kernels.layout import MAX_ACCESS_BYTES, View, merge_axes
from musasim.ops.kernels.matrix.gemm import GemmProblem

MIN_COLUMNS = 2048
# The 16-bit values in one access.
RUN = MAX_ACCESS_BYTES // 2


def is_ragged(problem: GemmProblem) -> bool:
    is_odd = problem.columns >= MIN_COLUMNS and problem.columns % RUN > 0
    is_plain = not problem.batch_rank and problem.b.strides[0] == problem.out.strides[-1] == 1
    return is_odd and is_plain and problem.a.dtype.itemsize == 2


def aligned_gemm(
    ctx: Context, problem: GemmProblem, multiply: Callable[[Context, GemmProblem], None]
) -> None:
    middle, left = _staggered(problem) or (_columns(problem, 0, problem.columns // RUN * RUN), 0)
    multiply(ctx, middle)
    multiply(ctx, _columns(problem, 0, left))
    multiply(ctx, _columns(problem, middle.columns, problem.columns - middle.columns))


def _columns(problem: GemmProblem, start: int, count: int) -> GemmProblem:
    def cut(view: View) -> View:
        return view.slice(-1, start, count)

    finish = problem.finish.rearranged(cut)
    return replace(problem, b=cut(problem.b), out=cut(problem.out), finish=finish)


def _staggered(problem: GemmProblem) -> tuple[GemmProblem, int] | None:
    """Batches of the rows that are misaligned alike, each from a column at which it is aligned.

    That spares a pass through aligned scratch. The number is the last batch's first column.
    """
    a, b, out = problem.a, problem.b, problem.out
    (rows, *more), ((a_step, *_), (step, *_)) = merge_axes(
        out.shape[:-1], a.strides[:-1], out.strides[:-1]
    )
    run = MAX_ACCESS_BYTES // out.dtype.itemsize
    parts, shift = run // math.gcd(run, step), -step % run
    if more or rows % parts or problem.finish.operands:
        return None
    left, lines = (parts - 1) * shift, (parts, rows // parts)
    width = (problem.columns - left) // RUN * RUN
    a = replace(a, shape=(*lines, problem.depth), strides=(a_step, parts * a_step, a.strides[-1]))
    b = replace(b, shape=(parts, problem.depth, width), strides=(shift * b.strides[1], *b.strides))
    out = replace(out, shape=(*lines, width), strides=(step + shift, parts * step, 1))
    return replace(problem, a=a, b=b, out=out), left
