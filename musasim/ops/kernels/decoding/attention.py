"""Attention over a KV cache that stays on the GPU, with the new keys written into it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from musasim.interface.errors import UnsupportedError
from musasim.interface.kernel import Cost, In, InOut, Kernel, Out, Param, Scalar, Scratch
from musasim.ops.context import Context
from musasim.ops.dtypes import FLOAT32, INT32, INT64, UINT32, Array, widen
from musasim.ops.kernels.expr import operand
from musasim.ops.kernels.layout import View, ceil_div, next_power_of_two
from musasim.ops.kernels.matrix.attention_problem import Place
from musasim.ops.kernels.matrix.epilogue import Epilogue
from musasim.ops.kernels.matrix.flash_attention import attention
from musasim.ops.kernels.matrix.walk import reader, with_axis
from musasim.ops.kernels.source import Definition, record, source, struct
from musasim.ops.tensor import Tensor

TEAM, APPEND_TEAMS = 32, 4
# For one token: a block's threads, and the keys that each has in flight.
THREADS, LOADS = 512, 4
MAX_RUN = 8
MAX_SPLITS = 32
# Joining the splits takes about as long as this many rounds of loads.
JOINING_ROUNDS = 2
_STRIDES = struct(offset=INT32, token=INT32, head=INT32)
_PROBLEM = struct(
    capacity=INT32, window=INT32, scale=FLOAT32, epsilon=FLOAT32, q=_STRIDES, k=_STRIDES, v=_STRIDES
)


@dataclass(frozen=True, kw_only=True)
class NewTokens:
    """q, k and v are [heads, tokens, size], and `places` says where they go in the cache, in a row.

    With gains, the heads of q and k are RMS-normalised. With cosines and sines, [tokens, size or
    half of it], they are then rotated.
    """

    q: View
    k: View
    v: View
    places: Tensor
    q_gain: Tensor | None = None
    k_gain: Tensor | None = None
    epsilon: float = 0
    cosines: Tensor | None = None
    sines: Tensor | None = None
    interleaved: bool = False


def cached_attention(
    ctx: Context,
    out: Tensor,
    new: NewTokens,
    keys: Tensor,
    values: Tensor,
    arrivals: Tensor,
    *,
    scale: float,
    window: int,
    length: Callable[[], int],
) -> None:
    """`out` is [tokens, heads, size], and the caches [shared heads, capacity, size].

    A token sees the last `window` keys, its own among them. `arrivals` is a zero uint32 for each
    head, and is left so. `length()` is the keys cached so far, for the cost alone.
    """
    (heads, tokens, size), (shared_heads, capacity, _) = new.q.shape, keys.shape
    run, window = math.gcd(size, MAX_RUN), min(window, capacity)
    if size % 2 or size > run * TEAM:
        raise UnsupportedError(
            f"a cached head is a multiple of 2 wide up to {2 * TEAM}, of 4 up to {4 * TEAM} or "
            f"of 8 up to {8 * TEAM}, not {size}"
        )
    strides = {
        name: _strides(view) for name, view in zip("qkv", (new.q, new.k, new.v), strict=True)
    }
    problem = record(
        _PROBLEM, capacity=capacity, window=window, scale=scale, epsilon=new.epsilon, **strides
    )
    gain, angle = (new.q_gain or out).dtype, (new.cosines or out).dtype
    definitions: dict[str, Definition] = {
        "Problem": _PROBLEM,
        "X": new.q.dtype,
        "T": keys.dtype,
        "Gain": gain,
        "Angle": angle,
        "SIZE": size,
        "NORM": new.q_gain is not None,
        "ROTARY": new.cosines is not None,
        "ANGLES": new.cosines.size // tokens if new.cosines else 0,
        "INTERLEAVED": new.interleaved,
    }
    tensors = [view.tensor for view in (new.q, new.k, new.v)]
    args = problem, new.places, *tensors, new.q_gain, new.k_gain, new.cosines, new.sines
    inputs = map(In, [INT64, *[new.q.dtype] * 3, gain, gain, angle, angle])
    params: list[Param] = [Scalar(_PROBLEM), *inputs, *[InOut(keys.dtype)] * 2]
    twins, row_bytes = (
        _Twins(new, keys.shape, scale, window),
        2 * shared_heads * size * keys.dtype.itemsize,
    )
    if tokens > 1:
        queries = ctx.empty(out.shape, new.q.dtype)
        counts = {"THREADS": APPEND_TEAMS * TEAM, "HEADS": heads, "SHARED_HEADS": shared_heads}
        text = source("decoding/append.mu", **counts, **definitions)
        cost = Cost(bytes=2 * (tokens * row_bytes + queries.nbytes))
        ctx.launch(
            Kernel("append_to_cache", [*params, Out(queries.dtype)], text, twins.append, cost),
            *(*args, keys, values, queries),
            grid=(ceil_div(2 * shared_heads + heads, APPEND_TEAMS), tokens),
            block=APPEND_TEAMS * TEAM,
        )
        grouped = tokens, shared_heads, heads // shared_heads, size
        mixed, q = (View.of(x.reshape(grouped)).permute((1, 2, 0, 3)) for x in (out, queries))
        k, v = (with_axis(View.of(cache), 1) for cache in (keys, values))
        place = Place(
            View.of(new.places.part(0, [1])), length, window if window < capacity else None
        )
        attention(ctx, mixed, q, k, v, scores=Epilogue(operand(0, FLOAT32) * scale), lead=place)
        return

    splits = min(max(ctx.properties.processors // heads, 1), MAX_SPLITS)
    text = source(
        "decoding/attention.mu",
        Out=out.dtype,
        GROUP=heads // shared_heads,
        RUN=run,
        LANES=next_power_of_two(size // run),
        THREADS=THREADS,
        LOADS=LOADS,
        **definitions,
    )
    out_bytes = out.nbytes

    def cost_now(*_: object) -> Cost:
        seen = min(length() + 1, window)
        rounds = ceil_div(seen * next_power_of_two(size // run), THREADS * LOADS)
        return Cost(
            bytes=seen * row_bytes + 2 * out_bytes,
            operations=4 * heads * seen * size,
            depth=min(rounds, ceil_div(rounds, splits) + JOINING_ROUNDS),
            reloads=seen * row_bytes * heads // shared_heads,
            implementation="musasim-cached-attention",
        )

    params += [Out(out.dtype), Scratch(FLOAT32), InOut(UINT32)]
    parts = ctx.empty((heads, splits, size + 2), FLOAT32) if splits > 1 else None
    ctx.launch(
        Kernel("cached_attention", params, text, twins.attend, cost_now),
        *(*args, keys, values, out, parts, arrivals),
        grid=(heads, 1, splits),
        block=THREADS,
    )


def _strides(view: View) -> tuple[int, int, int]:
    return view.offset, view.strides[1], view.strides[0]


class _Twins:
    """Both take the arguments of heads.h's NEW_TOKENS, then the caches."""

    def __init__(self, new: NewTokens, cache: tuple[int, ...], scale: float, window: int) -> None:
        self._q, self._k, self._v = map(reader, (new.q, new.k, new.v))
        self._epsilon, self._interleaved = new.epsilon, new.interleaved
        self._cache, self._scale, self._window = cache, scale, window

    def append(self, _: object, places: Array, *args: Any) -> None:
        args[9][:] = self._appended(places, *args[:9]).swapaxes(0, 1).reshape(-1)

    def attend(self, _: object, places: Array, *args: Any) -> None:
        queries, end = self._appended(places, *args[:9]) * self._scale, int(places[0]) + 1
        start = max(end - self._window, 0)
        k, v = (widen(x.reshape(self._cache)[:, start:end]) for x in args[7:9])
        scores = queries.reshape(len(k), -1, k.shape[-1]) @ k.mT
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        args[9][:] = (weights @ v / weights.sum(axis=-1, keepdims=True)).reshape(-1)

    def _appended(self, places: Array, *args: Any) -> Array:
        """Fills the cache, and gives the queries."""
        q, k, v, q_gain, k_gain, cosines, sines, keys, values = args
        places = np.minimum(places, self._cache[1] - 1)
        keys.reshape(self._cache)[:, places] = self._prepared(self._k(k), k_gain, cosines, sines)
        values.reshape(self._cache)[:, places] = self._v(v)
        return self._prepared(self._q(q), q_gain, cosines, sines)

    def _prepared(self, x: Array, gain: Array | None, cosines: Array | None, sines: Array) -> Array:
        x = widen(x)
        if gain is not None:
            x = x * widen(gain) / np.sqrt((x * x).mean(axis=-1, keepdims=True) + self._epsilon)
        if cosines is None:
            return x
        (heads, tokens, size), axis = x.shape, -1 if self._interleaved else -2
        pairs = (size // 2, -1) if self._interleaved else (-1, size // 2)
        cos, sin = (widen(angles).reshape(tokens, *pairs) for angles in (cosines, sines))
        paired = x.reshape(heads, tokens, *pairs)
        signs = np.array([-1, 1] if self._interleaved else [[-1], [1]], FLOAT32)
        turned: Array = paired * cos + np.flip(paired, axis) * (sin * signs)
        return turned.reshape(x.shape)
