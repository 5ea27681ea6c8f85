"""One vector times a matrix, which is nearly all the time of a decoded token."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from musasim.interface.device import DeviceProperties
from musasim.interface.kernel import Cost, In, Kernel, Out, Scalar
from musasim.ops.context import Context
from musasim.ops.dtypes import C_NAMES, FLOAT32, INT32, Array, DType, widen
from musasim.ops.kernels.expr import Expr
from musasim.ops.kernels.layout import MAX_ACCESS_BYTES, ceil_div, next_power_of_two
from musasim.ops.kernels.linear.blocks import Matrix, Unpacked
from musasim.ops.kernels.source import source
from musasim.ops.tensor import Tensor

TEAM = 32
GROUP = 8
# A vector this long fits the shared memory of any GPU.
MAX_FUSED_DEPTH = 8192


@dataclass(frozen=True)
class Schedule:
    """A block's threads, a multiprocessor's blocks, and a team's rows and 16-byte loads a lane."""

    threads: int
    blocks: int
    rows: int
    loads: int


def schedule_for(properties: DeviceProperties, matrices: Sequence[Matrix]) -> Schedule:
    """The fastest on an H100 or H200, for the layers of Llamas with 1B and 8B parameters.

    Small blocks spread evenly, but each stages all of x. Codes need two rows to share that cost.
    """
    first = matrices[0]
    if first.bits:
        return Schedule(256, 2, 2, 16) if len(matrices) == 1 else Schedule(256, 4, 1, 4)
    row_bytes = first.nbytes // first.rows
    share = ceil_div(first.rows, properties.processors)
    if row_bytes <= 4096 and first.values.dtype != FLOAT32 and share > 16:
        # With few rows, blocks of four leave the busiest multiprocessor fewer than blocks of eight.
        is_uneven = len(matrices) == 1 and share <= 32 and -share % 8 >= 4
        return Schedule(128, 12, 1, 4) if is_uneven else Schedule(256, 6, 1, 4)
    if share <= 16 and 8192 < row_bytes < 16384:
        # Each team has one row, so the time goes with its steps.
        return Schedule(128, 4, 1, 16)
    threads = min(max(next_power_of_two(first.stored_depth // 32), 128), 512)
    return Schedule(threads, 1024 // threads, 1, 8)


def takes(properties: DeviceProperties, matrix: Matrix) -> bool:
    fits = shared_bytes(matrix) <= properties.shared_memory
    return fits and matrix.stored_depth % GROUP == 0


def shared_bytes(matrix: Matrix) -> int:
    """For x, which takes at most 4 bytes a value, and for each team's sum of squares."""
    return 4 * (matrix.stored_depth + 2 * TEAM)


def gemv(
    ctx: Context,
    out: Tensor,
    x: Tensor,
    matrices: Sequence[Matrix],
    epilogue: Expr,
    operands: Sequence[Tensor] = (),
    *,
    gain: Tensor | None = None,
    epsilon: float = 0,
) -> None:
    """With a `gain`, x is RMS-normalised first. The weights must never change.

    The epilogue takes the float32 sums of the first matrix and of the second, which is alike or
    absent, and then the operands: each one value, or one for each row.
    """
    first, depth = matrices[0], x.size
    schedule = schedule_for(ctx.properties, matrices)
    chunk = min(first.block, 8 * MAX_ACCESS_BYTES // first.bits) if first.bits else GROUP
    turns = ceil_div(first.stored_depth // chunk, TEAM)
    wide_chunks = 2 if first.values.dtype == FLOAT32 else 1
    steps = ceil_div(turns, max(schedule.loads // (schedule.rows * len(matrices) * wide_chunks), 1))
    per_block = schedule.rows * schedule.threads // TEAM
    resident = min(schedule.blocks, ctx.properties.shared_memory // shared_bytes(first))
    rounds = ceil_div(first.rows, per_block * resident * ctx.properties.processors)
    grid = ceil_div(first.rows, per_block * rounds)
    dtypes = [FLOAT32, FLOAT32, *(operand.dtype for operand in operands)]
    listed = " ".join(
        f"X({number}, {C_NAMES[operand.dtype]}, {int(operand.size > 1)})"
        for number, operand in enumerate(operands)
    )
    text = source(
        "linear/gemv.mu",
        lambda: f"#define OPERANDS(X) {listed}\n{epilogue.device_function('epilogue', dtypes)}",
        X=x.dtype,
        Gain=(gain or x).dtype,
        W=first.values.dtype,
        Out=out.dtype,
        DEPTH=depth,
        STORED_DEPTH=first.stored_depth,
        CHUNK=chunk,
        DIGITS=3 if x.dtype == FLOAT32 else 2,
        NORM=gain is not None,
        MATRICES=len(matrices),
        THREADS=schedule.threads,
        BLOCKS=ceil_div(grid, ctx.properties.processors),
        ROWS=schedule.rows,
        LOADS=ceil_div(turns, steps),
        WARP_SIZE=ctx.properties.warp_size,
        **first.definitions(),
    )
    stored: list[DType] = [first.values.dtype, first.codings.dtype if first.codings else FLOAT32]
    inputs = [x.dtype, (gain or x).dtype, *stored, *stored, *dtypes[2:]]
    params = [Out(out.dtype), Scalar(INT32), Scalar(FLOAT32), *map(In, inputs)]
    moved = sum(each.nbytes for each in (out, x, gain, *matrices, *operands) if each is not None)
    cost = Cost(
        bytes=moved,
        operations=2 * len(matrices) * first.rows * depth,
        depth=depth,
        implementation="musasim-gemv-quantized" if first.bits else "musasim-gemv",
    )
    buffers = [buffer for matrix in matrices for buffer in (matrix.values, matrix.codings)]
    ctx.launch(
        Kernel("gemv", params, text, _Twin(matrices, depth, epilogue), cost),
        *(out, first.rows, epsilon, x, gain, *[*buffers, None, None][:4], *operands),
        grid=grid,
        block=schedule.threads,
        shared_bytes=shared_bytes(first),
    )


class _Twin:
    def __init__(self, matrices: Sequence[Matrix], depth: int, epilogue: Expr) -> None:
        self._weights = [Unpacked(matrix.reader(depth)) for matrix in matrices]
        self._epilogue = epilogue

    def __call__(
        self, out: Array, _: int, epsilon: float, x: Array, gain: Array | None, *rest: Any
    ) -> None:
        x = widen(x)
        if gain is not None:
            x = x * widen(gain) / np.sqrt(x @ x / len(x) + epsilon)
        sums = [read(*rest[2 * i : 2 * i + 2]) @ x for i, read in enumerate(self._weights)]
        out[:] = self._epilogue.evaluate([sums[0], sums[-1], *rest[4:]])
