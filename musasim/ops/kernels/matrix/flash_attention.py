"""Attention in one kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from musasim.interface.device import DeviceProperties
from musasim.interface.errors import UnsupportedError
from musasim.interface.kernel import Cost
from musasim.ops.context import Context
from musasim.ops.dtypes import BFLOAT16, FLOAT32, INT64, DType, Shape
from musasim.ops.kernels.expr import operand
from musasim.ops.kernels.layout import View, ceil_div
from musasim.ops.kernels.matrix.attention_problem import (
    MAX_HEAD_DIM,
    TYPES,
    Attention,
    Place,
    as_attention,
    twin,
)
from musasim.ops.kernels.matrix.attention_tilings import (
    AttentionTiling,
    run_of,
    simt_tilings,
    tensor_core_tilings,
)
from musasim.ops.kernels.matrix.epilogue import BoundEpilogue, Epilogue
from musasim.ops.kernels.matrix.launch import InputBuffer, launch
from musasim.ops.kernels.matrix.tilings import fragment_definitions
from musasim.ops.kernels.matrix.walk import Divisor, access, bytes_of, vector_width, walk
from musasim.ops.kernels.source import Definition
from musasim.ops.kernels.tuning.tuner import Candidate, choose
from musasim.ops.tensor import Tensor

# Without tensor cores, wider heads are left to two GEMMs.
MAX_SIMT_HEAD_DIM = 128
MAX_VECTOR_WIDTH = 4
# Attention whose place varies is tuned as if it were this.
TUNED_PLACE = 1024
# Roughly, the instructions that turn a score into a weight.
SOFTMAX_OPERATIONS = 8


def can_fuse_attention(dtype: DType, keys: Shape, values: Shape) -> bool:
    """Whether `attention` suits keys and values of this type and these shapes."""
    widest = MAX_SIMT_HEAD_DIM if dtype == FLOAT32 else MAX_HEAD_DIM
    return dtype in TYPES and keys[-2] > 0 and 0 < keys[-1] <= widest >= values[-1]


def attention(
    ctx: Context,
    out: Tensor | View,
    q: Tensor | View,
    k: Tensor | View,
    v: Tensor | View,
    *,
    scores: Epilogue | None = None,
    nan_as_zero: bool = False,
    biases: Sequence[Tensor] = (),
    lead: int | Place | None = None,
) -> None:
    """softmax(scores(q k^T)) v, for q [..., S, D], k [..., T, D] and v [..., T, E].

    `scores` does the scaling and masking; its operands broadcast to [..., S, T]. With
    `nan_as_zero`, a row whose softmax is NaN, as when it is masked whole, gives zeros.
    `biases` are float32 rows to add to every query and to every value. A query sees no key more
    than `lead` places after its own. If that is a `Place`, `scores` has no operands.
    """
    views = View.of(out), View.of(q), View.of(k), View.of(v)
    problem = as_attention(*views, scores, nan_as_zero, biases)
    if isinstance(lead, Place):
        problem, tuned = replace(problem, place=lead), replace(problem, lead=TUNED_PLACE)
    else:
        problem = tuned = replace(problem, lead=lead)
    if out.size:
        choose(ctx, tuned, candidates(ctx.properties, tuned), tuned.outline).queue(ctx, problem)


def candidates(properties: DeviceProperties, problem: Attention) -> list[Candidate[Attention]]:
    blocks = tensor_core_tilings(properties, problem)
    blocks += simt_tilings(properties, problem)[: 1 if blocks else 2]
    if not blocks:
        raise UnsupportedError(f"{properties.name} has too little shared memory for attention")
    return [
        Candidate(
            str(block),
            partial(fused_attention, block=block),
            plain=not block.fragment,
            unlikely=bool(block.fragment) and block.is_mostly_empty(problem),
        )
        for block in blocks
    ]


def fused_attention(ctx: Context, problem: Attention, block: AttentionTiling) -> None:
    q, k, v, out = problem.q, problem.k, problem.v, problem.out
    queries, keys = q.shape[-2], k.shape[-2]
    tiles, threads = ceil_div(queries, block.queries), block.threads(ctx.properties)
    batches, head, value = math.prod(out.shape[:-2]), block.padded(q), block.padded(v)
    blocks = batches * tiles
    lead = 0 if problem.place else keys if problem.lead is None else problem.lead
    lanes = block.lanes(ctx.properties)
    run = math.gcd(MAX_VECTOR_WIDTH, block.keys // lanes)
    is_wide = bool(block.fragment) and not block.warp_queries
    q_bias, v_bias = problem.biases or (None, None)
    scale, finish = _scale_apart(problem.scores)
    definitions: dict[str, Definition] = {
        "T": q.dtype,
        "QUERIES": block.queries,
        "KEYS": block.keys,
        "LANES": lanes,
        "SLICES": block.slices,
        "HEAD": head,
        "VALUE": value,
        "RUN": run,
        "OUT_RUN": vector_width(out, MAX_VECTOR_WIDTH * (1 + is_wide)),
        "SUMS_PITCH": block.sums_pitch(problem),
        "WORKSPACE_BYTES": block.workspace_bytes(problem),
        "ASYNC_COPIES": block.copies_directly(ctx.properties, problem),
        "RESIDENT_BLOCKS": block.resident_blocks(ctx.properties, problem),
        "WHOLE_HEADS": (head, value) == (q.shape[-1], v.shape[-1]),
        "SCALE": f"{scale!r}f",
        "MASKED": bool(finish.operands),
        "BY_KEY": sum(1 << i for i, mask in enumerate(finish.operands) if not mask.strides[-2]),
        "BIASES": bool(problem.biases),
        "PLACED": problem.place is not None,
        "WINDOWED": problem.window is not None,
        "NAN_AS_ZERO": problem.nan_as_zero,
        "TENSOR_CORES": block.fragment is not None,
        "IN_REGISTERS": bool(block.warp_queries),
        "PTX_TYPE": '"bf16"' if q.dtype == BFLOAT16 else '"f16"',
    }
    if is_wide and block.fragment:
        definitions |= fragment_definitions(ctx.properties, block.fragment, q.dtype)
    for name, view in zip("QKV", (q, k, v), strict=True):
        definitions[f"{name}_RUN"] = run_of(view)
        definitions[f"{name}_ACCESS"] = access(view)
    launch(
        ctx,
        "fused_attention",
        "attention.mu",
        problem={
            "tiles": Divisor(tiles),
            "batches": Divisor(batches),
            "queries": queries,
            "keys": keys,
            "lead": lead,
            "window": problem.window or 0,
            "head": q.shape[-1],
            "value": v.shape[-1],
            "masks_in_runs": all(_is_in_runs(view, run) for view in problem.scores.operands),
            "q_step": q.strides[-2],
            "k_step": k.strides[-2],
            "v_step": v.strides[-2],
            "q": walk(q),
            "k": walk(k),
            "v": walk(v),
            "q_bias": walk(q_bias),
            "v_bias": walk(v_bias),
        },
        inputs=[
            *(InputBuffer(view, view.dtype) for view in (q, k, v)),
            *(InputBuffer(view, FLOAT32) for view in (q_bias, v_bias)),
            InputBuffer(problem.place.value if problem.place else None, INT64),
        ],
        out=out,
        finish=finish,
        sums=FLOAT32,
        compute=twin(problem),
        cost=_cost(problem, block, threads),
        largest_index=max(q.size, k.size, v.size, out.size),
        grid=blocks,
        block=threads,
        shared_bytes=block.shared_bytes(ctx.properties, problem),
        definitions=definitions,
    )


def _cost(problem: Attention, block: AttentionTiling, threads: int) -> Cost | Callable[..., Cost]:
    q, k, v, out = problem.q, problem.k, problem.v, problem.out
    queries, keys, batches = q.shape[-2], k.shape[-2], math.prod(out.shape[:-2])
    window, widths, dtype = problem.window or math.inf, block.padded(q) + block.padded(v), q.dtype
    other_bytes, key_bytes = bytes_of(q, out, *problem.scores.operands), bytes_of(k, v) // keys

    def seen(first: int, rows: int) -> range:
        return range(int(max(first + 1 - window, 0)), min(first + rows, keys))

    def cost(lead: int) -> Cost:
        spans = [seen(lead + first, block.queries) for first in range(0, queries, block.queries)]
        steps = sum(ceil_div(span.stop, block.keys) - span.start // block.keys for span in spans)
        depth, scores = len(seen(lead, queries)), batches * steps * block.queries * block.keys
        return Cost(
            bytes=other_bytes + depth * key_bytes,
            operations=2 * scores * widths,
            precision=dtype.name if block.fragment else FLOAT32.name,
            matrix=block.fragment is not None,
            tiles=batches * len(spans),
            depth=depth,
            chain=2 * max(map(len, spans)) * block.queries * widths / threads,
            reloads=batches * steps * block.keys * widths * dtype.itemsize,
            finishing=scores * (SOFTMAX_OPERATIONS + problem.scores.expr.operations),
            implementation="musasim-tiled-attention",
        )

    if problem.place is None:
        return cost(keys if problem.lead is None else problem.lead)
    expected = problem.place.expected
    return lambda *_: cost(min(expected(), keys - queries))


def _is_in_runs(mask: View, run: int) -> bool:
    """Whether its rows can be read in whole runs, of which the last may reach past the keys."""
    if access(mask) != "PACKED":
        return access(mask) == "REPEATED" or mask.shape[-1] % run == 0
    extra = -mask.shape[-1] % run
    if mask.span()[1] + extra >= mask.tensor.size:
        return False
    return vector_width(mask.slice(-1, 0, mask.shape[-1] + extra), run) == run


def _scale_apart(scores: BoundEpilogue) -> tuple[float, BoundEpilogue]:
    """Scores that are only scaled are left as they are, and the exponential takes the factor."""
    expr = scores.on_sums(FLOAT32)
    while expr.op in ("mul", "div") and expr.dtype == FLOAT32:
        left, right = expr.args
        if expr.op == "mul" and not left.operands:
            left, right = right, left
        if right.operands:
            break
        expr = left
    if expr == operand(0, FLOAT32) and not scores.operands:
        scale = float(scores.on_sums(FLOAT32).evaluate([np.ones((), FLOAT32)]))
        if 0 < scale <= 1:
            return scale, BoundEpilogue(expr, ())
    return 1.0, scores
