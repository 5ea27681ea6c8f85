"""Attention as its kernel takes it, and the same in NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from musasim.interface.errors import UsageError
from musasim.ops.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array, widen
from musasim.ops.kernels.layout import View
from musasim.ops.kernels.matrix.epilogue import BoundEpilogue, Epilogue
from musasim.ops.kernels.matrix.walk import reader
from musasim.ops.kernels.tuning.history import Outline
from musasim.ops.tensor import Tensor

TYPES = (FLOAT16, BFLOAT16, FLOAT32)
MAX_HEAD_DIM = 256


@dataclass(frozen=True)
class Place:
    """A `lead` that is known only at run time: where the first query stands among the keys."""

    value: View
    """An int64."""
    expected: Callable[[], int]
    """What it will be at the next launch, for the cost alone."""
    window: int | None = None
    """A query sees no more keys than this, counted back from its own."""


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
    """A query sees no key that lies more than so many places after it."""
    place: Place | None = None

    @property
    def window(self) -> int | None:
        return self.place.window if self.place else None

    @property
    def operations(self) -> int:
        return 2 * (self.q.size + self.out.size) * self.k.shape[-2]

    @property
    def outline(self) -> Outline:
        structure = self.q.dtype, self.scores.expr, self.q.shape[-1], self.v.shape[-1]
        return Outline(structure, self.k.shape[-2:-1], math.prod(self.out.shape[:-1]))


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
    is_uniform = q.dtype in TYPES and q.dtype == k.dtype == v.dtype
    if not is_uniform or not keys or not 0 < head <= MAX_HEAD_DIM >= value:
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


def twin(problem: Attention) -> Callable[[Sequence[Array | None], Sequence[Array | None]], Array]:
    readers = [reader(view) for view in (problem.q, problem.k, problem.v)]
    read_q_bias, read_v_bias = (reader(x, compact=True) for x in problem.biases or (None, None))
    read_place = reader(problem.place.value if problem.place else None)
    adjust = problem.scores.twin(FLOAT32)
    fixed_lead, window, nan_as_zero = problem.lead, problem.window, problem.nan_as_zero

    def compute(inputs: Sequence[Array | None], operands: Sequence[Array | None]) -> Array:
        q, k, v = (read(x) for read, x in zip(readers, inputs, strict=False))
        lead = fixed_lead
        if inputs[5] is not None:
            lead = read_place(inputs[5]).item()
            k, v = (x[..., : lead + q.shape[-2], :] for x in (k, v))
        with np.errstate(all="ignore"):
            if inputs[3] is not None:
                q = (widen(q) + read_q_bias(inputs[3])).astype(q.dtype)
            products = widen(q) @ widen(k).mT
            scores = np.broadcast_to(adjust(products, operands), products.shape)
            if lead is not None:
                ages = lead + np.arange(q.shape[-2])[:, None] - np.arange(k.shape[-2])
                scores = np.where((ages >= 0) & (ages < (window or np.inf)), scores, -np.inf)
            weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
            total = weights.sum(axis=-1, keepdims=True)
            mixed: Array = weights @ widen(v) / total + read_v_bias(inputs[4])
        return np.where(np.isnan(total), 0, mixed) if nan_as_zero else mixed

    return compute
