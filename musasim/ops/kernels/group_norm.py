"""The statistics of a group norm with channels last, which elementwise work then applies."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from musasim.interface.errors import UsageError
from musasim.interface.kernel import Cost, In, Kernel, Out, Scalar
from musasim.ops.context import Context
from musasim.ops.dtypes import FLOAT64, Array, DType, compute_type, is_float, widen
from musasim.ops.kernels.layout import divisor, pack_size, precision_of, require_like
from musasim.ops.kernels.lines import IN_FLIGHT, LINES, Style, as_lines, assign_teams, parts_of
from musasim.ops.kernels.movement import fill
from musasim.ops.kernels.source import DIVISOR, source
from musasim.ops.tensor import Tensor


def group_statistics(
    ctx: Context, mean: Tensor, inverse: Tensor, x: Tensor, groups: int, epsilon: float
) -> None:
    """For each sample and channel of x [N, ..., C]: its group's mean and inverse deviation."""
    if x.ndim < 2 or groups < 1 or x.shape[-1] % groups or not is_float(x.dtype):
        raise UsageError(f"the last axis of {x} does not form {groups} equal groups of floats")
    batch, channels, wide = x.shape[0], x.shape[-1], compute_type(x.dtype)
    for out in (mean, inverse):
        require_like(out.reshape((batch, channels)), (batch, channels), wide)
    if not x.size:
        fill(ctx, mean, math.nan)
        fill(ctx, inverse, math.nan)
        return

    pack, sizes = pack_size([x], channels), (batch, math.prod(x.shape[1:-1]), channels)
    # A second launch follows in any case, so short parts cost nothing more.
    pieces = assign_teams(ctx.properties, sizes, pack=pack, split=True, min_loads=IN_FLIGHT)
    moments = [ctx.empty((batch, pieces.parts, channels), wide) for _ in range(2)]
    pieces.launch(ctx, _moments_kernel(x.dtype, pack, pieces.style), *moments, x)

    width = channels // groups
    teams = assign_teams(ctx.properties, (batch * groups, pieces.parts * width, 1))
    kernel = _joining_kernel(wide, teams.style)
    divisors = np.array([divisor(groups), divisor(width)], DIVISOR)
    teams.launch(ctx, kernel, mean, inverse, *moments, epsilon, *divisors, pieces.lines)


@functools.cache
def _moments_kernel(dtype: DType, pack: int, style: Style) -> Kernel:
    wide = compute_type(dtype)

    @np.errstate(all="ignore")
    def twin(means: Array, squares: Array, x: Array, lines: Any) -> None:
        for part, span in parts_of(lines):
            values = widen(as_lines(x, lines)[:, span])
            as_lines(means, lines)[:, part] = values.mean(1, FLOAT64)
            as_lines(squares, lines)[:, part] = values.var(1, FLOAT64) * values.shape[1]

    def cost(means: Any, squares: Any, x: Any, lines: Any) -> Cost:
        return Cost(
            bytes=x.nbytes + 2 * means.nbytes,
            operations=4 * (x.nbytes // dtype.itemsize),
            precision=precision_of(wide),
            implementation=style.implementation,
        )

    text = source("moments.mu", T=dtype, Wide=wide, PACK=pack, **style.definitions())
    return Kernel("moments", [Out(wide), Out(wide), In(dtype), Scalar(LINES)], text, twin, cost)


@functools.cache
def _joining_kernel(wide: DType, style: Style) -> Kernel:
    @np.errstate(all="ignore")
    def twin(means: Array, inverses: Array, part_means: Array, squares: Array, *rest: Any) -> None:
        epsilon, groups, width, pieces, _ = rest
        counts = [[[len(range(pieces["length"])[span])]] for _, span in parts_of(pieces)]
        shares = np.array(counts) / (pieces["length"] * width["value"])
        shape = -1, len(counts), groups["value"], width["value"]
        mean = (shares * part_means.reshape(shape)).sum((1, 3), keepdims=True)
        spread = shares * np.square(part_means.reshape(shape) - mean)
        spread += squares.reshape(shape) / (pieces["length"] * width["value"])
        inverse = 1 / np.sqrt(spread.sum((1, 3), keepdims=True) + epsilon)
        means[:], inverses[:] = (np.repeat(each, width["value"]) for each in (mean, inverse))

    def cost(*args: Any) -> Cost:
        return Cost(
            bytes=sum(each.nbytes for each in args[:4]), implementation=style.implementation
        )

    scalars = map(Scalar, (wide, DIVISOR, DIVISOR, LINES, LINES))
    params = [Out(wide), Out(wide), In(wide), In(wide), *scalars]
    text = source("group_statistics.mu", Wide=wide, **style.definitions())
    return Kernel("group_statistics", params, text, twin, cost)
