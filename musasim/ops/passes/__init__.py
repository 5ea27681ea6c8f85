"""What is done to a model's steps between tracing them and launching them."""

from __future__ import annotations

from collections.abc import Sequence

from musasim.ops.passes import folding, fusion
from musasim.ops.passes.precision import in_float16
from musasim.ops.passes.program import Program
from musasim.ops.passes.recognition import recognise
from musasim.ops.values import Value


def optimise(outputs: Sequence[Value], *, float16: bool) -> Program:
    program = Program(outputs)
    # These look for the small steps that the model's file has, so they come before any fusion.
    program.rewrite(folding.simplify)
    recognise(program)
    program.rewrite(folding.fold_into_convolution)
    program.rewrite(fusion.inline_scalars, fusion.fuse_elementwise)
    if float16:
        program = in_float16(program)
    for _ in range(2):
        # Hoisting puts a step where the sweep has already been.
        program.rewrite(fusion.fuse_elementwise, fusion.fuse_epilogue, fusion.hoist_over_reshape)
    program.rewrite(fusion.fuse_residual, folding.simplify)
    return program
