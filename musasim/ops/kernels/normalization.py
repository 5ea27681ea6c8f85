"""Softmax and layer norm, which read a line once if a block's registers can hold it."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from musasim.interface.errors import UsageError
from musasim.interface.kernel import Cost, In, Kernel, Out, Scalar
from musasim.ops.context import Context
from musasim.ops.dtypes import INT32, Array, DType, compute_type, convert, is_float, widen
from musasim.ops.kernels import layout
from musasim.ops.kernels.expr import cast, operand
from musasim.ops.kernels.layout import MAX_ACCESS_BYTES, SMALL, THREADS
from musasim.ops.kernels.lines import (
    LINES,
    MAX_TEAM,
    SHUFFLE_LANES,
    Style,
    Teams,
    as_lines,
    assign_teams,
    row_pack,
)
from musasim.ops.kernels.matrix.tilings import has_async_copies
from musasim.ops.kernels.movement import fill
from musasim.ops.kernels.pointwise import TWIN_PIECE, elementwise
from musasim.ops.kernels.source import Definition, source
from musasim.ops.tensor import Tensor

# The registers, in bytes, that a lane gives to its share of a line.
HELD_BYTES = 128
# With more packs than this, a lane's weights would take registers from other rows' loads.
MAX_EARLY_PACKS = 2
# Shared memory that a staged row leaves for joining lanes, and for the driver.
JOIN_BYTES = 10 << 10


class _Passes(NamedTuple):
    """How a kernel built on held.h goes over its lines."""

    pack: int
    held: int
    full: int
    staged: bool
    style: Style

    def definitions(self) -> dict[str, Definition]:
        return {
            "PACK": self.pack,
            "HELD": self.held,
            "FULL": self.full,
            "STAGED": self.staged,
            "BLOCKS": max(MAX_TEAM // self.style.threads, 1),
            **self.style.definitions(),
        }

    def reads(self, passes: int) -> int:
        return 1 if self.held or self.staged else passes


class _Norm(NamedTuple):
    dtype: DType
    result: DType
    weight: DType
    statistic: DType
    total: DType | None
    statistics: bool
    rms: bool
    residual: bool
    scale: bool
    bias: bool
    shift: bool
    sources: bool
    targets: bool


def softmax(ctx: Context, out: Tensor, x: Tensor, axis: int, *, log: bool = False) -> None:
    _, length, inner = sizes = layout.around(x.shape, axis)
    _require_floats("softmax", x)
    layout.require_like(out, x.shape, x.dtype)
    if x.size:
        passes, teams = _plan(ctx, sizes, x.dtype, row_pack([x, out], length) if inner == 1 else 1)
        teams.launch(ctx, _softmax_kernel(x.dtype, log, passes), out, x)


def layer_norm(
    ctx: Context,
    out: Tensor,
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    axis: int,
    epsilon: float,
    *,
    rms: bool = False,
    residual: Tensor | None = None,
    mean: Tensor | None = None,
    inverse_deviation: Tensor | None = None,
    shift: Tensor | None = None,
    total: Tensor | None = None,
    sources: Tensor | None = None,
    targets: Tensor | None = None,
) -> None:
    """Normalise x + shift + residual over all axes from `axis` on, then apply `scale` and `bias`.

    Those two broadcast to `x`. `mean` and `inverse_deviation` are outputs, with a value a row,
    and `total` receives the sum. `shift` is one row, in the type that arithmetic on x is done in.
    For each row of the sum, `sources` has its row in x, and `targets` its row in `out`.
    """
    rows = layout.around(x.shape, axis)[0]
    row_shape = x.shape[axis:]
    weights = [each for each in (scale, bias) if each is not None]
    statistics = [each for each in (mean, inverse_deviation) if each is not None]
    _require_floats("layer norm", out, x, *weights, *statistics)
    layout.require_like(out, x.shape, out.dtype)
    layout.require_like(residual or x, x.shape, x.dtype)
    for each in statistics:
        layout.require_like(each.reshape([rows]), [rows], statistics[0].dtype)
    if not x.size:
        for each in statistics:
            fill(ctx, each, math.nan)
        return

    wide = compute_type(x.dtype)
    fused = all(_is_row(each, row_shape) and each.dtype == weights[0].dtype for each in weights)
    result = out if fused else ctx.empty(x.shape, wide)
    given = (scale, bias) if fused else (None, None)
    norm = _Norm(
        x.dtype,
        result.dtype,
        weights[0].dtype if weights else x.dtype,
        statistics[0].dtype if statistics else wide,
        None if total is None else total.dtype,
        bool(statistics),
        rms,
        *(each is not None for each in (residual, *given, shift, sources, targets)),
    )
    length = math.prod(row_shape)
    # Rows of weights stay in the cache, so two accesses to a pack of them do no harm.
    aligned = [row.alignment // row.dtype.itemsize for row in (*given, shift) if row]
    pack = layout.pack_size([x, result, residual, total], length, *aligned)
    if pack * x.dtype.itemsize < 8 and not any((residual, shift, total, sources, targets)):
        pack = math.gcd(row_pack([x, result], length), *aligned)
    passes, teams = _plan(ctx, (rows, length, 1), x.dtype, pack, residual is not None)
    outputs, inputs = (result, mean, inverse_deviation, total), (x, residual, *given, shift)
    kernel = _layer_norm_kernel(norm, passes)
    teams.launch(ctx, kernel, *outputs, *inputs, sources, targets, epsilon, 1 / length)
    if not fused:
        y = operand(0, wide)
        if scale is not None:
            y = y * cast(operand(1, scale.dtype), wide)
        if bias is not None:
            y = y + cast(operand(len(weights), bias.dtype), wide)
        elementwise(ctx, out, cast(y, out.dtype), [result, *weights])


def _require_floats(what: str, *tensors: Tensor) -> None:
    for tensor in tensors:
        if not is_float(tensor.dtype):
            raise UsageError(f"{what} takes floats, not {tensor.dtype}; cast it first")


def _is_row(weight: Tensor, row_shape: Sequence[int]) -> bool:
    matches = all(n == m for n, m in zip(weight.shape[::-1], row_shape[::-1], strict=False))
    return matches and weight.size == math.prod(row_shape)


def _plan(
    ctx: Context, sizes: tuple[int, int, int], dtype: DType, pack: int, summed: bool = False
) -> tuple[_Passes, Teams]:
    """If `summed`, a line is the sum of two arrays' lines."""
    device, (_, length, inner) = ctx.properties, sizes
    tuned = math.prod(sizes) >= SMALL
    pack = pack if tuned else 1
    max_held = HELD_BYTES // (pack * compute_type(dtype).itemsize)
    plan = functools.partial(assign_teams, device, sizes, pack=pack)
    nbytes = (length + pack) * dtype.itemsize
    # Registers hold 16-bit floats at twice their size, so shared memory takes over sooner.
    max_lanes = THREADS if dtype.itemsize == 2 else 2 * THREADS
    if (
        inner == 1
        and length // pack > max_lanes * max_held
        and not summed
        and pack * dtype.itemsize == MAX_ACCESS_BYTES
        and nbytes + JOIN_BYTES <= device.shared_memory
        and has_async_copies(device)
    ):
        # While one block waits for its row, others on its multiprocessor compute.
        blocks = device.shared_memory // (nbytes + JOIN_BYTES)
        teams = plan(loads=1, max_lanes=max(MAX_TEAM >> blocks.bit_length() - 1, THREADS))
        teams = teams.compiled_in(device, layout.ceil_div(length, teams.lanes * pack))
        style = teams.style._replace(in_flight=2)
        return _Passes(pack, 0, 0, True, style), replace(teams, shared_bytes=nbytes)

    # Two arrays keep enough loads in flight with a pack a lane, which takes the fewest registers.
    is_wide = summed and length > 2 * SHUFFLE_LANES * pack
    loads = min(layout.ceil_div(length, THREADS * pack), max_held) if is_wide else max_held
    teams = plan(loads=loads, max_lanes=MAX_TEAM)
    # Of a ragged row, one to three packs are handed out loose.
    ragged = bool(teams.style.ragged)
    packs = length // pack - ragged
    held = layout.ceil_div(packs, teams.lanes)
    if not tuned or held > max_held:
        return _Passes(pack, 0, 0, False, teams.style), teams
    teams = teams.compiled_in(device, held)
    full = (packs - 2 * ragged) // teams.lanes if teams.style.lanes else 0
    return _Passes(pack, held, full, False, teams.style), teams


def _batches(lines: Array) -> Iterator[slice]:
    """A few lines at a time, so that a twin's intermediate arrays stay small."""
    step = max(TWIN_PIECE * len(lines) // lines.size, 1)
    return (slice(start, start + step) for start in range(0, len(lines), step))


def _softmax(values: Array, log: bool) -> Any:
    shifted = values - values.max(1, keepdims=True)
    terms = np.exp(shifted)
    if not log:
        return terms / terms.sum(1, keepdims=True)
    is_peak = shifted == 0
    terms[is_peak] = 0
    others = is_peak.sum(1, terms.dtype, keepdims=True) - 1 + terms.sum(1, keepdims=True)
    return shifted - np.log1p(others)


@functools.cache
def _softmax_kernel(dtype: DType, log: bool, passes: _Passes) -> Kernel:
    @np.errstate(all="ignore")
    def twin(out: Array, x: Array, lines: Any) -> None:
        out, x = as_lines(out, lines), as_lines(x, lines)
        for some in _batches(x):
            out[some] = convert(_softmax(widen(x[some]), log), dtype)

    def cost(out: Any, x: Any, lines: Any) -> Cost:
        return Cost(
            bytes=(1 + passes.reads(2)) * x.nbytes,
            operations=14 * (x.nbytes // dtype.itemsize),
            precision=layout.precision_of(dtype),
            implementation=passes.style.implementation,
        )

    text = source(
        "softmax.mu",
        T=dtype,
        Wide=compute_type(dtype),
        LOG=log,
        **passes.definitions(),
    )
    return Kernel("softmax", [Out(dtype), In(dtype), Scalar(LINES)], text, twin, cost)


@functools.cache
def _layer_norm_kernel(norm: _Norm, passes: _Passes) -> Kernel:
    wide, total = compute_type(norm.dtype), norm.dtype if norm.total is None else norm.total

    @np.errstate(all="ignore")
    def twin(out: Array, means: Any, inverses: Any, totals: Any, x: Array, *rest: Any) -> None:
        residual, scale, bias, shift, sources, targets, epsilon, _, lines = rest
        x = as_lines(x, lines)
        for some in _batches(x):
            values = widen(x[sources[some] if norm.sources else some])
            if norm.shift:
                values = values + shift[:, None]
            if norm.residual:
                values = values + widen(as_lines(residual, lines)[some])
            if norm.total is not None:
                as_lines(totals, lines)[some] = convert(values, norm.total)
                values = widen(as_lines(totals, lines)[some])
            mean = np.zeros((), wide) if norm.rms else values.mean(1, keepdims=True)
            values = values - mean
            inverse = 1 / np.sqrt(np.square(values).mean(1, keepdims=True) + epsilon)
            values *= inverse
            if norm.scale:
                values *= convert(scale, wide)[:, None]
            if norm.bias:
                values += convert(bias, wide)[:, None]
            as_lines(out, lines)[targets[some] if norm.targets else some] = convert(
                values, out.dtype
            )
            for to, result in ((means, mean), (inverses, inverse)):
                if to is not None:
                    as_lines(to, lines)[some] = convert(result, to.dtype)

    def cost(*args: Any) -> Cost:
        x = args[4]
        once = sum(each.nbytes for each in (*args[:4], *args[6:11]) if each is not None)
        return Cost(
            bytes=once + passes.reads(2) * (1 + norm.residual) * x.nbytes,
            operations=8 * (x.nbytes // norm.dtype.itemsize),
            precision=layout.precision_of(wide),
            implementation=passes.style.implementation,
        )

    text = source(
        "layer_norm.mu",
        T=norm.dtype,
        Wide=wide,
        Result=norm.result,
        Weight=norm.weight,
        Statistic=norm.statistic,
        RMS=norm.rms,
        RESIDUAL=norm.residual,
        SCALE=norm.scale,
        BIAS=norm.bias,
        SHIFT=norm.shift,
        SOURCES=norm.sources,
        TARGETS=norm.targets,
        STATISTICS=norm.statistics,
        EARLY=0 < passes.held <= MAX_EARLY_PACKS,
        TOTAL=norm.total is not None,
        Total=total,
        **passes.definitions(),
    )
    outputs = map(Out, (norm.result, norm.statistic, norm.statistic, total))
    inputs = map(In, (norm.dtype, norm.dtype, norm.weight, norm.weight, wide, INT32, INT32))
    params = [*outputs, *inputs, Scalar(wide), Scalar(wide), Scalar(LINES)]
    return Kernel("layer_norm", params, text, twin, cost)
