"""A strided transposed convolution, as an ordinary one for each phase of its outputs.

Outputs a stride apart meet the same taps: with a stride of 2 in two axes, a quarter of them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from musasim.ops.context import Context
from musasim.ops.dtypes import Shape
from musasim.ops.kernels.layout import View, ceil_div
from musasim.ops.kernels.matrix.gemm import GemmProblem

MAX_PHASES = 16


def has_phases(problem: GemmProblem) -> bool:
    window = problem.window
    if window is None or not window.transposed or problem.has_zero_points or not problem.a.size:
        return False
    axes = zip(window.steps, problem.taps, problem.out.shape[2:-1], strict=True)
    is_full = all(step <= min(taps, outputs) for step, taps, outputs in axes)
    return is_full and max(window.dilations) == 1 < math.prod(window.steps) <= MAX_PHASES


def phased_convolution(
    ctx: Context, problem: GemmProblem, multiply: Callable[[Context, GemmProblem], None]
) -> None:
    window = problem.window
    assert window is not None
    for phase in np.ndindex(window.steps):
        b, pads = problem.b, []
        for axis, step in enumerate(window.steps, 1):
            ahead, first = divmod(phase[axis - 1] + window.pads[axis - 1], step)
            taps = ceil_div(b.shape[axis] - first, step)
            b = b.slice(axis, first + (taps - 1) * step, taps, -step)
            pads.append(taps - 1 - ahead)
        own = partial(_outputs_of, phase, window.steps)
        plain = replace(window, steps=window.dilations, pads=tuple(pads), transposed=False)
        finish = problem.finish.rearranged(own)
        part = replace(problem, b=b, out=own(problem.out), finish=finish, window=plain)
        multiply(ctx, part.without_window())


def _outputs_of(phase: Shape, steps: Shape, view: View) -> View:
    for axis, (first, step) in enumerate(zip(phase, steps, strict=True), 2):
        view = view.slice(axis, first, ceil_div(view.shape[axis] - first, step), step)
    return view
