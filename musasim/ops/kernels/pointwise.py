"""One generated kernel for all elementwise work, which with no arithmetic is the strided copy."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from musasim.interface.device import DeviceProperties
from musasim.interface.errors import UsageError
from musasim.interface.kernel import Cost, In, Kernel, Out, Scalar
from musasim.ops.context import Context
from musasim.ops.dtypes import C_NAMES, FLOAT64, Array, DType
from musasim.ops.kernels import layout
from musasim.ops.kernels.expr import Expr
from musasim.ops.kernels.layout import MAX_ACCESS_BYTES, SMALL, THREADS, View
from musasim.ops.kernels.source import DIVISOR, source
from musasim.ops.kernels.walk import COMMON_RANK, bytes_moved, make_walk, walk_type, walk_views
from musasim.ops.tensor import Tensor

MAX_INPUTS = 16
# An odd length this long is worth a second launch for its last few elements.
MIN_SPLIT_LENGTH = 1 << 18
# The twin works in pieces whose intermediate arrays stay in the CPU's cache.
TWIN_PIECE = 1 << 16
# A broadcast input up to this size is likely to be a weight, such as a bias or rotary angles.
MAX_LASTING_BYTES = 1 << 16
MIN_UNROLLED_EXTENT = 16


class _Access(NamedTuple):
    """A thread's loads from one view, or its stores."""

    pack: int
    depth: int
    lasting: bool


def elementwise(
    ctx: Context, out: Tensor | View, expr: Expr, inputs: Sequence[Tensor | View]
) -> None:
    """Write `expr` of the inputs, which broadcast to the shape of `out`."""
    if len(inputs) > MAX_INPUTS:
        raise UsageError(f"one kernel takes at most {MAX_INPUTS} inputs, not {len(inputs)}")
    dtypes = tuple(each.dtype for each in inputs)
    expr.require_operands(dtypes)
    if expr.dtype != out.dtype:
        raise UsageError(f"the expression gives {expr.dtype}, but the output is {out.dtype}")
    views = [View.of(out), *(View.of(each).broadcast_to(out.shape) for each in inputs)]
    if not out.size:
        return
    extents, strides = layout.merge_axes(out.shape, *(view.strides for view in views))
    tail = out.size % MAX_ACCESS_BYTES
    if len(extents) == 1 and out.size >= MIN_SPLIT_LENGTH and tail:
        for start, count in ((0, out.size - tail), (out.size - tail, tail)):
            parts = [
                View(view.tensor, (count,), (step,), view.offset + start * step)
                for view, (step,) in zip(views, strides, strict=True)
            ]
            elementwise(ctx, parts[0], expr, parts[1:])
        return

    tuned = out.size >= SMALL
    rank = len(extents) if tuned else max(len(extents), COMMON_RANK)
    packs = _packs(views, extents[-1], strides) if tuned else (1,) * len(views)
    loads = [pack * view.dtype.itemsize for pack, view in zip(packs, views, strict=True)]
    axis, unroll = _unrolling(ctx.properties, extents, strides, loads, out.size // packs[0])
    # Rounding keeps packs whole, and along a long axis each warp's stores in whole sectors.
    is_long = unroll > 1 and extents[axis] >= 8 * MAX_ACCESS_BYTES * unroll
    multiple = MAX_ACCESS_BYTES if is_long else packs[0] if axis == len(extents) - 1 else 1
    apart = layout.ceil_div(extents[axis], unroll * multiple) * multiple
    threads = out.size // extents[axis] * apart // packs[0]
    accesses = tuple(
        _Access(pack, unroll if steps[axis] else 1, _is_lasting(view, steps) and pack > 1)
        for view, steps, pack in zip(views, strides, packs, strict=True)
    )
    index = layout.index_type(out.size, *(view.tensor.size for view in views))
    ctx.launch(
        _kernel(expr, dtypes, accesses, rank, len(extents) - 1 - axis, index),
        *(view.tensor for view in views),
        threads,
        np.array(layout.divisor(apart), DIVISOR)[()],
        make_walk(extents, strides, [view.offset for view in views], rank),
        grid=layout.grid_for(ctx.properties, threads),
        block=THREADS,
    )


def _is_lasting(view: View, strides: Sequence[int]) -> bool:
    return not all(strides) and view.tensor.nbytes <= MAX_LASTING_BYTES


def _unrolling(
    device: DeviceProperties,
    extents: Sequence[int],
    strides: Sequence[Sequence[int]],
    loads: Sequence[int],
    packs: int,
) -> tuple[int, int]:
    """The axis along which a thread takes several packs, and how many.

    They share the arithmetic of their indices, and the inputs that are broadcast along that axis.
    """

    def shared(axis: int) -> int:
        return sum(size for size, steps in zip(loads, strides, strict=True) if not steps[axis])

    # Along the last axis, a thread's packs would leave its neighbours short runs.
    axes = [axis for axis, extent in enumerate(extents[:-1]) if extent >= MIN_UNROLLED_EXTENT]
    axis = max(axes or [extents.index(max(extents))], key=shared)
    if not strides[0][axis]:
        return len(extents) - 1, 1
    widest = max(size for size, steps in zip(loads, strides, strict=True) if steps[axis])
    if widest >= MAX_ACCESS_BYTES:
        # One whole pack keeps the memory busy, so more pay only by what they share.
        most = 4 if shared(axis) > 2 * widest else 2 if shared(axis) >= widest else 1
        unroll = min(layout.unroll_for(device, packs, 1), most)
    else:
        unroll = layout.unroll_for(device, packs, widest)
    return (axis, unroll) if unroll > 1 else (len(extents) - 1, 1)


def _packs(views: Sequence[View], width: int, strides: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """How many elements each view gives to one access."""
    if strides[0][-1] != 1 or any(steps[-1] not in (0, 1) for steps in strides):
        return (1,) * len(views)
    dense = [(view, steps) for view, steps in zip(views, strides, strict=True) if steps[-1]]
    jumps = [jump for view, steps in dense for jump in (view.offset, *steps[:-1])]
    # What is broadcast stays in the cache, so two accesses to a pack of it do no harm.
    streamed = [view.tensor for view, steps in dense if all(steps)]
    aligned = (view.tensor.alignment // view.dtype.itemsize for view, _ in dense)
    pack = layout.pack_size([views[0].tensor, *streamed], width, *jumps, *aligned)
    return tuple(pack if steps[-1] else 1 for steps in strides)


@functools.lru_cache(maxsize=4096)
def _kernel(
    expr: Expr,
    dtypes: tuple[DType, ...],
    accesses: tuple[_Access, ...],
    rank: int,
    axis: int,
    index: DType,
) -> Kernel:
    walk = walk_type(len(accesses), rank)
    precision = "float64" if any(step.dtype == FLOAT64 for step in expr.instructions) else "float32"

    def code() -> str:
        listed, arguments = "", []
        for n, (dtype, (pack, depth, lasting)) in enumerate(
            zip(dtypes, accesses[1:], strict=True), 1
        ):
            load = "load_lasting" if lasting else "load_pack"
            listed += f" DO({n}, {C_NAMES[dtype]}, {load}, {pack}, {depth})"
            arguments.append(f"x{n}[u % {depth}].at[e % {pack}]")
        macros = f"#define INPUTS(DO){listed}\n#define ARGUMENTS {', '.join(arguments)}\n"
        return macros + expr.device_function("compute", dtypes)

    def twin(*args: Any) -> None:
        out, *inputs = walk_views(args[-1], *args[:-3])
        for piece in _pieces(out.shape):
            out[piece] = expr.evaluate([_unbroadcast(each[piece]) for each in inputs])

    def cost(*args: Any) -> Cost:
        return Cost(
            bytes=bytes_moved(args[-1], (expr.dtype, *dtypes)),
            operations=expr.operations * int(args[-1]["count"]),
            precision=precision,
        )

    text = source(
        "elementwise.mu",
        code,
        Result=expr.dtype,
        Index=index,
        Walk=walk,
        VIEWS=len(accesses),
        PACK=accesses[0].pack,
        UNROLL=accesses[0].depth,
        AXIS=axis,
        THREADS=THREADS,
    )
    params = [Out(expr.dtype), *map(In, dtypes), Scalar(index), Scalar(DIVISOR), Scalar(walk)]
    return Kernel("elementwise", params, text, twin, cost)


def _pieces(shape: Sequence[int]) -> Iterator[tuple[Any, ...]]:
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= TWIN_PIECE)
    step = TWIN_PIECE // math.prod(shape[axis + 1 :])
    for leading in np.ndindex(*shape[:axis]):
        for start in range(0, shape[axis], step):
            yield (*leading, slice(start, start + step))


def _unbroadcast(values: Array) -> Array:
    """Without its repeats, so that work on a scalar or a row is done once."""
    return values[tuple(slice(None if stride else 1) for stride in values.strides)]
