"""Attention in one kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from musasim.interface.device import DeviceProperties
from musasim.interface.errors import UnsupportedError, UsageError
from musasim.interface.kernel import Cost
from musasim.ops.context import Context
from musasim.ops.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array, DType, Shape, widen
from musasim.ops.kernels.layout import MAX_ACCESS_BYTES, View, ceil_div, next_power_of_two
from musasim.ops.kernels.matrix.epilogue import BoundEpilogue, Epilogue
from musasim.ops.kernels.matrix.launch import InputBuffer, launch
from musasim.ops.kernels.matrix.packing import MIN_COPY_BYTES
from musasim.ops.kernels.matrix.tilings import (
    Fragment,
    fragment_definitions,
    fragment_for,
    has_async_copies,
)
from musasim.ops.kernels.matrix.walk import Divisor, access, bytes_of, reader, vector_width, walk
from musasim.ops.kernels.source import Definition
from musasim.ops.kernels.tuning.history import Outline
from musasim.ops.kernels.tuning.tuner import Candidate, choose
from musasim.ops.tensor import Tensor

TYPES = (FLOAT16, BFLOAT16, FLOAT32)
MAX_HEAD_DIM = 128
HEAD_STEP = 32
MAX_VECTOR_WIDTH = 4
SIMT_LANES = 8
# Small tiles are held to the registers that let a multiprocessor run this many threads.
RESIDENT_THREADS = 512


@dataclass(frozen=True)
class Attention:
    """q, k, v and out have the same leading axes, and so do the operands of `scores`."""

    q: View
    k: View
    v: View
    out: View
    scores: BoundEpilogue
    nan_as_zero: bool
    biases: tuple[View, ...] = ()
    """None, or what is added to q and to out: float32, and the same for every query."""
    lead: int | None = None

    @property
    def operations(self) -> int:
        return 2 * (self.q.size + self.out.size) * self.k.shape[-2]

    @property
    def outline(self) -> Outline:
        structure = self.q.dtype, self.scores.expr, self.q.shape[-1], self.v.shape[-1]
        return Outline(structure, self.k.shape[-2:-1], math.prod(self.out.shape[:-1]))


@dataclass(frozen=True)
class AttentionTiling:
    """How many queries a block has, and how many keys it takes at a time."""

    queries: int
    keys: int
    fragment: Fragment | None = None

    def __str__(self) -> str:
        return f"{'units' if self.fragment else 'plain'} {self.queries}x{self.keys}"

    def threads(self, properties: DeviceProperties) -> int:
        lanes = properties.warp_size // self.fragment[0] if self.fragment else SIMT_LANES
        return self.queries * lanes

    def copies_directly(self, properties: DeviceProperties, problem: Attention) -> bool:
        """Whether keys and values come by asynchronous copies, into two stages."""
        in_words = all(
            access(view) == "PACKED" and _run(view) * view.dtype.itemsize >= MIN_COPY_BYTES
            for view in (problem.k, problem.v)
        )
        return bool(self.fragment) and has_async_copies(properties) and in_words

    def sums_pitch(self, problem: Attention) -> int:
        return max(self.keys, _padded(problem.v), _padded(problem.q) // 2) + 8

    def workspace_bytes(self, problem: Attention) -> int:
        if self.fragment:
            return self.queries * self.sums_pitch(problem) * FLOAT32.itemsize
        widths = _padded(problem.q) + self.keys
        return self.queries * (widths * problem.q.dtype.itemsize + 2 * MAX_ACCESS_BYTES)

    def shared_bytes(self, properties: DeviceProperties, problem: Attention) -> int:
        widths = _padded(problem.q) + _padded(problem.v)
        stage = self.keys * (widths * problem.q.dtype.itemsize + 2 * MAX_ACCESS_BYTES)
        is_double = self.copies_directly(properties, problem) and problem.k.shape[-2] > self.keys
        return self.workspace_bytes(problem) + (1 + is_double) * stage


def can_fuse_attention(dtype: DType, keys: Shape, values: Shape) -> bool:
    """Whether `attention` takes keys and values of this type and these shapes."""
    return dtype in TYPES and keys[-2] > 0 and 0 < keys[-1] <= MAX_HEAD_DIM >= values[-1]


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
    lead: int | None = None,
) -> None:
    """softmax(scores(q k^T)) v, for q [..., S, D], k [..., T, D] and v [..., T, E].

    `scores` does the scaling and masking; its operands broadcast to [..., S, T]. With
    `nan_as_zero`, a row whose softmax is NaN, as when it is masked whole, gives zeros.
    `biases` are float32 rows to add to every query and to every value. With `lead`, `scores`
    must mask all keys that lie more than so many places after their query.
    """
    views = View.of(out), View.of(q), View.of(k), View.of(v)
    problem = as_attention(*views, scores, nan_as_zero, biases)
    if out.size:
        # The tuner's masks are random, so with a lead each tiling would give another answer.
        best = choose(ctx, problem, candidates(ctx.properties, problem), problem.outline)
        best.queue(ctx, replace(problem, lead=lead))


def as_attention(
    out: View,
    q: View,
    k: View,
    v: View,
    scores: Epilogue | None,
    nan_as_zero: bool,
    biases: Sequence[Tensor] = (),
) -> Attention:
    *batch, queries, value = out.shape
    keys, head = k.shape[-2:]
    if not can_fuse_attention(q.dtype, k.shape, v.shape) or not q.dtype == k.dtype == v.dtype:
        raise UsageError(
            f"attention takes keys and values of one float type, at most {MAX_HEAD_DIM} wide, "
            f"not {k.dtype} {list(k.shape)} and {v.dtype} {list(v.shape)}; use matmul and softmax"
        )
    return Attention(
        q.broadcast_to((*batch, queries, head)),
        k.broadcast_to((*batch, keys, head)),
        v.broadcast_to((*batch, keys, value)),
        out,
        BoundEpilogue.of(scores, (*batch, queries, keys), FLOAT32, FLOAT32),
        nan_as_zero,
        tuple(View.of(bias).broadcast_to((*batch, queries, bias.shape[-1])) for bias in biases),
    )


def candidates(properties: DeviceProperties, problem: Attention) -> list[Candidate[Attention]]:
    rows = problem.out.size // problem.out.shape[-1]
    blocks = []
    if fragment := fragment_for(properties, problem.q.dtype):
        sizes = [(128, 64), (64, 64), (64, 128), (32, 128)]
        if rows < 64 * properties.processors or problem.q.shape[-2] <= 32:
            sizes.reverse()
        sizes += [(32, 64), (32, 32)]
        blocks += [AttentionTiling(queries, keys, fragment) for queries, keys in sizes]
    plain = [AttentionTiling(32, 64), AttentionTiling(16, 32), AttentionTiling(16, 8)]
    if rows < 32 * properties.processors:
        plain[:2] = plain[1::-1]

    def fits(block: AttentionTiling) -> bool:
        lines = (
            next_power_of_two(_padded(x)) // _run(x) for x in (problem.q, problem.k, problem.v)
        )
        has_room = block.shared_bytes(properties, problem) <= properties.shared_memory
        return has_room and max(lines) <= block.threads(properties)

    def is_mostly_empty(block: AttentionTiling) -> bool:
        pairs = (block.queries, problem.q.shape[-2]), (block.keys, problem.k.shape[-2])
        return any(tile >= 2 * max(extent, 32) for tile, extent in pairs)

    blocks = sorted(filter(fits, blocks), key=is_mostly_empty)
    blocks += list(filter(fits, plain))[: 1 if blocks else 2]
    if not blocks:
        raise UnsupportedError(f"{properties.name} has too little shared memory for attention")
    return [
        Candidate(
            str(block),
            partial(fused_attention, block=block),
            plain=not block.fragment,
            unlikely=bool(block.fragment) and is_mostly_empty(block),
        )
        for block in blocks
    ]


def fused_attention(ctx: Context, problem: Attention, block: AttentionTiling) -> None:
    q, k, v, out = problem.q, problem.k, problem.v, problem.out
    queries, keys = q.shape[-2], k.shape[-2]
    tiles, threads = ceil_div(queries, block.queries), block.threads(ctx.properties)
    blocks = math.prod(out.shape[:-2]) * tiles
    lead = keys if problem.lead is None else problem.lead
    seen = (min(tile * block.queries + lead, keys) for tile in range(1, tiles + 1))
    steps = sum(ceil_div(count, block.keys) for count in seen)
    score_count = blocks // tiles * steps * block.queries * block.keys
    run = math.gcd(MAX_VECTOR_WIDTH, block.keys * block.queries // threads)
    is_small = bool(block.fragment) and max(block.keys, _padded(q), _padded(v)) <= 64
    q_bias, v_bias = problem.biases or (None, None)
    definitions: dict[str, Definition] = {
        "T": q.dtype,
        "QUERIES": block.queries,
        "KEYS": block.keys,
        "HEAD": _padded(q),
        "VALUE": _padded(v),
        "RUN": run,
        "OUT_RUN": vector_width(out, MAX_ACCESS_BYTES // 2 if block.fragment else MAX_VECTOR_WIDTH),
        "SUMS_PITCH": block.sums_pitch(problem),
        "WORKSPACE_BYTES": block.workspace_bytes(problem),
        "ASYNC_COPIES": block.copies_directly(ctx.properties, problem),
        "RESIDENT_BLOCKS": max(RESIDENT_THREADS // threads * is_small, 1),
        "WHOLE_HEADS": (_padded(q), _padded(v)) == (q.shape[-1], v.shape[-1]),
        "BIASES": bool(problem.biases),
        "NAN_AS_ZERO": problem.nan_as_zero,
        "TENSOR_CORES": block.fragment is not None,
    }
    if block.fragment:
        definitions |= fragment_definitions(ctx.properties, block.fragment, q.dtype)
    for name, view in zip("QKV", (q, k, v), strict=True):
        definitions[f"{name}_RUN"] = _run(view)
        definitions[f"{name}_ACCESS"] = access(view)
    readers, adjust = [reader(view) for view in (q, k, v)], problem.scores.twin(FLOAT32)
    read_q_bias, read_v_bias = (reader(view, compact=True) for view in (q_bias, v_bias))
    nan_as_zero, dtype = problem.nan_as_zero, q.dtype

    def compute(inputs: Sequence[Array | None], operands: Sequence[Array | None]) -> Array:
        left, right, values = (widen(read(x)) for read, x in zip(readers, inputs, strict=False))
        with np.errstate(all="ignore"):
            if inputs[3] is not None:
                left = widen((left + read_q_bias(inputs[3])).astype(dtype))
            products = left @ right.mT
            scores = np.broadcast_to(adjust(products, operands), products.shape)
            weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
            total = weights.sum(axis=-1, keepdims=True)
            mixed: Array = weights @ values / total + read_v_bias(inputs[4])
        return np.where(np.isnan(total), 0, mixed) if nan_as_zero else mixed

    launch(
        ctx,
        "fused_attention",
        "attention.mu",
        problem={
            "tiles": Divisor(tiles),
            "queries": queries,
            "keys": keys,
            "lead": lead,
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
        ],
        out=out,
        finish=problem.scores,
        sums=FLOAT32,
        compute=compute,
        cost=Cost(
            bytes=bytes_of(q, k, v, out, *problem.scores.operands),
            operations=2 * score_count * (_padded(q) + _padded(v)),
            precision=q.dtype.name if block.fragment else FLOAT32.name,
            matrix=block.fragment is not None,
            tiles=blocks,
            depth=keys,
            implementation="musasim-tiled-attention",
        ),
        largest_index=max(q.size, k.size, v.size, out.size),
        grid=blocks,
        block=threads,
        shared_bytes=block.shared_bytes(ctx.properties, problem),
        definitions=definitions,
    )


def _is_in_runs(mask: View, run: int) -> bool:
    """Whether its rows can be read in whole runs, of which the last may reach past the keys."""
    if access(mask) != "PACKED":
        return access(mask) == "REPEATED" or mask.shape[-1] % run == 0
    extra = -mask.shape[-1] % run
    if mask.span()[1] + extra >= mask.tensor.size:
        return False
    return vector_width(mask.slice(-1, 0, mask.shape[-1] + extra), run) == run


def _run(view: View) -> int:
    return vector_width(view, MAX_ACCESS_BYTES // view.dtype.itemsize)


def _padded(view: View) -> int:
    return ceil_div(view.shape[-1], HEAD_STEP) * HEAD_STEP
