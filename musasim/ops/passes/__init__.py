"""The optimisation passes that run between tracing a model and lowering it to launches."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from musasim.ops.dtypes import FLOAT32
from musasim.ops.passes import (
    attention,
    broadcasts,
    convolutions,
    folding,
    fusion,
    layout,
    projections,
    rotary,
    views,
    weights,
)
from musasim.ops.passes.non_finite import separate_non_finite_filters
from musasim.ops.passes.norms import fuse_into_norms
from musasim.ops.passes.precision import Precision, in_16_bits, round_once
from musasim.ops.passes.program import Program
from musasim.ops.passes.recognition import cast_in_norm, recognise
from musasim.ops.passes.sums import widen_sums
from musasim.ops.values import Value


def optimise(
    outputs: Sequence[Value], *, precision: Precision, has_weights: bool = False
) -> Program:
    program = Program(outputs)
    if has_weights:
        program.rewrite(separate_non_finite_filters)
    # These look for the small steps that the model's file has, so they come before any fusion.
    program.rewrite(folding.simplify, views.split_before_transpose, views.keep_batch_axes)
    broadcasts.drop_repeats(program)
    recognise(program)
    program.rewrite(rotary.recognise_rotary, attention.zero_rows_after_matmul)
    program = widen_sums(program)
    program.rewrite(
        folding.fold_into_convolution, folding.fold_layer_scale, attention.scale_after_matmul
    )
    program.rewrite(convolutions.join_shortcut, fusion.inline_scalars, fusion.fuse_elementwise)
    if narrowed := precision.dtype != FLOAT32:
        program = in_16_bits(program, precision.dtype)
    projections.join_gates(program)
    fuse = fusion.fuse_elementwise, fusion.fuse_epilogue
    for _ in range(2):
        # Hoisting moves a step to where this pass has already been, so it runs twice.
        program.rewrite(
            *fuse,
            fusion.hoist_over_reshape,
            fusion.narrow_early,
            attention.split_scores,
            folding.simplify,
        )
    if narrowed:
        program.rewrite(round_once)
    # These read the epilogues that fusion has made, and hide the axis order that it relies on.
    program.rewrite(attention.fuse_attention, convolutions.embed_patches)
    program.rewrite(folding.simplify, attention.share_heads, attention.store_transposed)
    attention.skip_masked_keys(program)
    program.rewrite(attention.align_masks, rotary.fuse_rotary, rotary.fuse_head_norms)
    projections.join_projections(program)
    program.rewrite(projections.defer_biases)
    rotary.join_rotations(program)
    weights.store_by_rows(program, precision.bits)
    layout.arrange(program)
    program.rewrite(views.widen_early, views.pool_by_slices)
    # Where transpositions have cancelled, more may fuse.
    program.rewrite(*fuse, cast_in_norm)
    fuse_into_norms(program)
    program.rewrite(folding.simplify, views.copy_once)
    views.reduce_in_place(program)
    if narrowed:
        program.rewrite(round_once)
    program.rewrite(partial(fusion.round_sums, narrowed=narrowed))
    return program
