"""Convolutions whose groups have one input channel each, which are no work for tensor cores."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from musasim.interface.device import DeviceProperties
from musasim.interface.kernel import Cost
from musasim.ops.context import Context
from musasim.ops.dtypes import Array
from musasim.ops.kernels.layout import View, ceil_div, grid_for
from musasim.ops.kernels.matrix.gemm import GemmProblem
from musasim.ops.kernels.matrix.launch import launch, output_vector_width
from musasim.ops.kernels.matrix.twins import gemm_twin
from musasim.ops.kernels.matrix.walk import Divisor, access, vector_width, walk

AXES = 3
THREADS = 128
# A thread holds the inputs that its outputs share in registers.
MAX_SHARED_INPUTS = 80
# With more, a thread waits for each line of the window in turn, unless its patch is `unrolled`.
LINES_UNROLLED = 3
MAX_UNROLLED_TAPS = 49
# Roughly, the share of those waits that is left then.
UNROLLED_WAIT = 0.7


@dataclass(frozen=True)
class Patch:
    """One thread's outputs: `run` channels at `span` neighbouring places."""

    run: int
    span: int
    unrolled: bool = False
    """Whether it asks for a tall window all at once, which takes many registers."""

    def __str__(self) -> str:
        return f"depthwise {self.run}x{self.span}{' unrolled' * self.unrolled}"


def is_depthwise(problem: GemmProblem) -> bool:
    return (
        problem.window is not None
        and not problem.window.transposed
        and len(problem.taps) <= AXES
        and problem.a.shape[-1] == 1 < problem.batches
        and problem.a.size > 0
    )


def patches(properties: DeviceProperties, problem: GemmProblem) -> list[Patch]:
    """The largest first, unless they would leave the GPU short of threads."""
    assert problem.window is not None
    step, dilation = problem.window.steps[-1], problem.window.dilations[-1]
    out, finish = _by_channel(problem.out), problem.finish.rearranged(_by_channel)
    longest = output_vector_width(out, finish)
    longest = min(vector_width(_by_channel(view), longest) for view in (problem.a, problem.b))
    found = [
        Patch(run, span)
        for span in (4, 2)
        for run in dict.fromkeys((longest, max(longest // 2, 1)))
        if run * ((span - 1) * step + (problem.taps[-1] - 1) * dilation + 1) <= MAX_SHARED_INPUTS
    ] or [Patch(longest, 1)]
    filling = properties.processors * properties.threads_per_processor // 4
    found.sort(key=lambda patch: -min(out.size // (patch.run * patch.span), filling))
    is_tall = math.prod(problem.taps[:-1]) > LINES_UNROLLED
    if is_tall and math.prod(problem.taps) <= MAX_UNROLLED_TAPS and max(step, dilation) <= 2:
        found += [Patch(min(longest, 2), span, unrolled=True) for span in (1, 2, 4)]
    return found


def depthwise_convolution(ctx: Context, problem: GemmProblem, patch: Patch) -> None:
    a, b, window = problem.a, problem.b, problem.window
    assert window is not None
    out, finish = _by_channel(problem.out), problem.finish.rearranged(_by_channel)
    axes = [
        {
            "outputs": Divisor(problem.out.shape[2 + axis]),
            "inputs": a.shape[2 + axis],
            "step": window.steps[axis],
            "dilation": window.dilations[axis],
            "pad": window.pads[axis],
            "stride": a.strides[2 + axis],
            "weight_stride": b.strides[1 + axis],
        }
        for axis in range(len(problem.taps))
    ]
    absent = {**dict.fromkeys(axes[0], 0), "outputs": Divisor(1), "inputs": 1}
    taps = [1] * (AXES - len(axes)) + list(problem.taps)
    spans = ceil_div(out.shape[-2], patch.span)
    count = math.prod(out.shape[:-2]) * spans * problem.batches // patch.run
    whole, lines = gemm_twin(problem), math.prod(taps[:-1])
    at_once = patch.unrolled or lines <= LINES_UNROLLED
    loads = count * lines * ((patch.span - 1) * window.steps[-1] + 2 * taps[-1])

    def compute(inputs: Sequence[Array | None], operands: Sequence[Array | None]) -> Array:
        return whole(inputs, operands).swapaxes(0, -1)

    launch(
        ctx,
        "depthwise_convolution",
        "depthwise.mu",
        problem={
            "axes": [absent] * (AXES - len(axes)) + axes,
            "runs": Divisor(problem.batches // patch.run),
            "spans": Divisor(spans),
            "images": Divisor(a.shape[1]),
            "count": count,
            "a_offset": a.offset,
            "image_stride": a.strides[1],
            "a_channel_stride": a.strides[0],
            "b_offset": b.offset,
            "multiple_stride": b.strides[-1],
            "b_channel_stride": b.strides[0],
            "a_zero": walk(problem.a_zero and _by_channel(problem.a_zero)),
            "b_zero": walk(problem.b_zero and _by_channel(problem.b_zero)),
        },
        inputs=problem.inputs,
        out=out,
        finish=finish,
        sums=problem.sums,
        compute=compute,
        cost=Cost(
            bytes=problem.bytes,
            operations=problem.operations,
            precision=problem.sums.name,
            depth=(lines > LINES_UNROLLED) * math.prod(taps) * (UNROLLED_WAIT if at_once else 1),
            chain=2 * math.prod(taps) * patch.run * patch.span,
            gathers=loads,
            finishing=out.size * finish.expr.operations,
            implementation="musasim-depthwise",
        ),
        largest_index=problem.largest_index,
        grid=grid_for(ctx.properties, count, THREADS),
        block=THREADS,
        definitions={
            "A": a.dtype,
            "B": b.dtype,
            "A_ACCESS": access(_by_channel(a)),
            "B_ACCESS": access(_by_channel(b)),
            "ZERO_POINTS": problem.has_zero_points,
            "CHANNELS_INNERMOST": access(out) == "PACKED",
            **dict(zip(("TAPS_DEEP", "TAPS_DOWN", "TAPS_ACROSS"), taps, strict=True)),
            "LINES_UNROLLED": lines if at_once else 1,
            "STEP": window.steps[-1],
            "DILATION": window.dilations[-1],
            "RUN": patch.run,
            "SPAN": patch.span,
        },
    )


def _by_channel(view: View) -> View:
    """With the groups as its columns."""
    last = len(view.shape) - 1
    return view.permute([last, *range(1, last), 0])
