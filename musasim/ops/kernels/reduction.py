"""Reductions and running sums. 16-bit floats are summed in float32, and integers in 64 bits."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from musasim.interface.errors import UsageError
from musasim.interface.kernel import Cost, In, Kernel, Out, Scalar
from musasim.ops import dtypes
from musasim.ops.context import Context
from musasim.ops.dtypes import BOOL, FLOAT32, FLOAT64, INT64, UINT64, Array, DType
from musasim.ops.kernels import layout
from musasim.ops.kernels.expr import Expr, Number, apply, cast, operand
from musasim.ops.kernels.functions import FUNCTIONS
from musasim.ops.kernels.layout import SMALL, THREADS
from musasim.ops.kernels.lines import (
    LINES,
    Style,
    Teams,
    as_lines,
    assign_teams,
    parts_of,
    row_pack,
)
from musasim.ops.kernels.movement import fill
from musasim.ops.kernels.source import source
from musasim.ops.keywords import require_known
from musasim.ops.tensor import Tensor

# For each kind: the function applied to every element first, if any, and the one that joins two.
KINDS = {
    "sum": (None, "add"),
    "mean": (None, "add"),
    "max": (None, "max"),
    "min": (None, "min"),
    "prod": (None, "mul"),
    "l1": ("abs", "add"),
    "l2": ("square", "add"),
    "sum_square": ("square", "add"),
}
LOADS = 4
RUN = 4
# To a thread, since each one's total has a place in shared memory.
MAX_COLUMNS = 8
# From about here a block cannot have all of a column's loads in flight, and waits once more.
LONG_COLUMN = 512


def reduce(ctx: Context, out: Tensor, x: Tensor, axes: Sequence[int], kind: str) -> None:
    """Reduce over `axes`. `out` may keep or drop them; with no axes, each element stands alone."""
    require_known("unknown reduction", [kind], KINDS)
    terms = math.prod(layout.around(x.shape, axis)[1] for axis in axes)
    reduced = {axis % x.ndim for axis in axes}
    if len(reduced) < len(axes):
        raise UsageError(f"the axes {list(axes)} name one twice")
    kept = [extent for axis, extent in enumerate(x.shape) if axis not in reduced]
    layout.require_like(out.reshape(kept), kept, out.dtype)
    first, join = KINDS[kind]
    total = _total_type(x.dtype, kind)
    prepare = cast(operand(0, x.dtype), total)
    prepare = apply(first, prepare) if first else prepare
    finish = operand(0, total)
    if kind == "mean":
        finish = finish / operand(1, total)
    finish = cast(apply("sqrt", finish) if kind == "l2" else finish, out.dtype)
    if not x.size:
        fill(ctx, out, finish.evaluate([_identity(join, total), np.zeros((), total)]))
        return

    # Each pass takes a run of neighbouring axes, or what the parts of the pass before left.
    shape = list(x.shape)
    runs = _runs(x.shape, reduced)
    while runs:
        run = runs[-1]
        sizes = math.prod(shape[: run.start]), math.prod(shape[run]), math.prod(shape[run.stop :])
        pack, teams = _plan(ctx, x, sizes)
        shape[run] = [teams.parts, *[1] * (run.stop - run.start - 1)]
        if teams.parts == 1:
            runs.pop()
        result = ctx.empty(shape, total) if runs else out
        ending = operand(0, total) if runs else finish
        kernel = _reduce_kernel(prepare, join, ending, pack, teams.style)
        teams.launch(ctx, kernel, result, x, _identity(join, total), np.array(terms).astype(total))
        x, prepare = result, operand(0, total)


def cumsum(
    ctx: Context,
    out: Tensor,
    x: Tensor,
    axis: int,
    *,
    exclusive: bool = False,
    reverse: bool = False,
) -> None:
    """Running sums along `axis`; `exclusive` leaves each element out of its own."""
    outer, _, inner = sizes = layout.around(x.shape, axis)
    layout.require_like(out, x.shape, x.dtype)
    if x.dtype == BOOL:
        raise UsageError("a running sum takes numbers, not bool; cast it first")
    if not x.size:
        return
    total = dtypes.compute_type(x.dtype)
    teams = assign_teams(ctx.properties, sizes, loads=RUN, split=True)
    carries = None
    if teams.parts > 1:
        sums, carries = (ctx.empty((outer, teams.parts, inner), total) for _ in range(2))
        prepare = cast(operand(0, x.dtype), total)
        summing = _reduce_kernel(prepare, "add", operand(0, total), 1, teams.style)
        teams.launch(ctx, summing, sums, x, 0, 0)
        cumsum(ctx, carries, sums, 1, exclusive=True, reverse=reverse)
    teams.launch(ctx, _scan_kernel(x.dtype, teams.style), out, x, carries, exclusive, reverse)


def arange(ctx: Context, out: Tensor, start: Number, delta: Number) -> None:
    """start + i * delta, for each flat index i."""
    if out.size:
        kernel = _arange_kernel(out.dtype, layout.index_type(out.size))
        ends = (
            dtypes.convert(np.asarray(value), dtypes.compute_type(out.dtype))
            for value in (start, delta)
        )
        grid = layout.grid_for(ctx.properties, out.size)
        ctx.launch(kernel, out, *ends, out.size, grid=grid, block=THREADS)


def _total_type(dtype: DType, kind: str) -> DType:
    if dtypes.is_float(dtype) or kind in ("max", "min"):
        return dtypes.compute_type(dtype)
    return FLOAT64 if kind == "l2" else UINT64 if dtype.kind == "u" else INT64


def _identity(join: str, total: DType) -> Array:
    lowest, highest = dtypes.lowest_and_highest(total)
    return np.array({"add": 0, "mul": 1, "max": lowest, "min": highest}[join], total)


def _runs(shape: Sequence[int], reduced: set[int]) -> list[slice]:
    """The runs of reduced axes, at least one. An axis of one element breaks no run."""
    runs: list[slice] = []
    for axis in sorted(reduced):
        joins = runs and math.prod(shape[runs[-1].stop : axis]) == 1
        runs.append(slice(runs.pop().start if joins else axis, axis + 1))
    return runs or [slice(len(shape), len(shape) + 1)]


def _plan(ctx: Context, x: Tensor, sizes: tuple[int, int, int]) -> tuple[int, Teams]:
    _, length, inner = sizes
    pack = row_pack([x], length) if inner == 1 else layout.pack_size([x], inner, MAX_COLUMNS)
    pack = pack if x.size >= SMALL else 1
    return pack, assign_teams(ctx.properties, sizes, pack=pack, loads=LOADS, split=True)


@functools.cache
def _reduce_kernel(prepare: Expr, join: str, finish: Expr, pack: int, style: Style) -> Kernel:
    dtype, total = prepare.operands[0], prepare.dtype
    ufunc: Any = FUNCTIONS[join].twin

    def code() -> str:
        joined = apply(join, operand(0, total), operand(1, total))
        return (
            prepare.device_function("prepare", [dtype])
            + joined.device_function("join", [total, total])
            + finish.device_function("finish", [total, total])
        )

    def twin(out: Array, x: Array, identity: Any, terms: Any, lines: Any) -> None:
        out, x = as_lines(out, lines), as_lines(x, lines)
        # NumPy sums pairwise only along rows; down a long column float32 would drift.
        exact = FLOAT64 if total == FLOAT32 and join == "add" and not style.rows else total
        for part, span in parts_of(lines):
            with np.errstate(all="ignore"):
                totals = ufunc.reduce(prepare.evaluate([x[:, span]]), 1, exact).astype(total)
            out[:, part] = finish.evaluate([totals, terms])

    def cost(out: Any, x: Any, identity: Any, terms: Any, lines: Any) -> Cost:
        operations = (prepare.operations + 1) * (x.nbytes // dtype.itemsize)
        return Cost(
            bytes=out.nbytes + x.nbytes,
            operations=operations,
            depth=not style.rows and int(lines["span"]) >= LONG_COLUMN,
            precision=layout.precision_of(total),
            implementation=style.implementation,
        )

    text = source(
        "reduce.mu",
        code,
        T=dtype,
        Total=total,
        Result=finish.dtype,
        PACK=pack,
        **style.definitions(),
    )
    params = [Out(finish.dtype), In(dtype), Scalar(total), Scalar(total), Scalar(LINES)]
    return Kernel("reduce", params, text, twin, cost)


@functools.cache
def _scan_kernel(dtype: DType, style: Style) -> Kernel:
    total = dtypes.compute_type(dtype)
    exact = FLOAT64 if dtypes.is_float(dtype) else total

    @np.errstate(all="ignore")
    def twin(
        out: Array, x: Array, carries: Any, exclusive: bool, reverse: bool, lines: Any
    ) -> None:
        out, x = as_lines(out, lines), as_lines(x, lines)
        direction = slice(None, None, -1 if reverse else 1)
        for part, span in parts_of(lines):
            sums = np.cumsum(x[:, span][:, direction].astype(exact), 1, exact)
            if exclusive:
                sums = np.concatenate([np.zeros_like(sums[:, :1]), sums[:, :-1]], 1)
            if carries is not None:
                sums += as_lines(carries, lines)[:, part, None]
            out[:, span] = dtypes.convert(sums[:, direction], dtype)

    def cost(out: Any, x: Any, *_: Any) -> Cost:
        operations = 4 * (x.nbytes // dtype.itemsize)
        return Cost(
            bytes=2 * x.nbytes,
            operations=operations,
            precision=layout.precision_of(total),
            implementation=style.implementation,
        )

    text = source("scan.mu", T=dtype, Total=total, RUN=RUN, **style.definitions())
    params = [Out(dtype), In(dtype), In(total), Scalar(BOOL), Scalar(BOOL), Scalar(LINES)]
    return Kernel("scan", params, text, twin, cost)


@functools.cache
def _arange_kernel(dtype: DType, index: DType) -> Kernel:
    step = dtypes.compute_type(dtype)

    @np.errstate(all="ignore")
    def twin(out: Array, start: Any, delta: Any, count: int) -> None:
        out[:] = start + np.arange(count).astype(step) * delta

    text = source("arange.mu", T=dtype, Step=step, Index=index)
    return Kernel(
        "arange",
        [Out(dtype), Scalar(step), Scalar(step), Scalar(INT64)],
        text,
        twin,
        lambda out, *_: Cost(bytes=out.nbytes),
    )
