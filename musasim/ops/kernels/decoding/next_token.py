"""Sampling on the GPU, so that the logits never travel to the host."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from musasim.interface.kernel import Cost, In, InOut, Kernel, Out, Scalar, Scratch
from musasim.ops.context import Context
from musasim.ops.dtypes import FLOAT32, INT32, INT64, UINT32, Array, widen
from musasim.ops.kernels.layout import ceil_div, pack_size
from musasim.ops.kernels.source import source, struct
from musasim.ops.tensor import Tensor

SETTINGS = struct(temperature=FLOAT32, top_p=FLOAT32, top_k=UINT32, seed=UINT32, arrivals=UINT32)
MAX_BLOCKS = 32
_CUTOFF_PASSES = 3
# A pass's barriers and its scan of the bins take about as long as this many logits of each thread.
_PASS_OVERHEAD = 16
_STEPS_PER_NAT = 1 << 19
_MAX_GAP = (1 << 24) - 1


def settings_words(temperature: float, top_k: int, top_p: float, seed: int) -> Array:
    """A temperature of 0 is greedy, and a `top_k` of 0 keeps all."""
    return np.array([(temperature, top_p, top_k, seed, 0)], SETTINGS).view(UINT32)


def sampling_passes(temperature: float, top_k: int, top_p: float) -> int:
    """How often one block reads all the logits, once the largest is known."""
    return bool(temperature) * (
        1 + _CUTOFF_PASSES * bool(top_k) + (1 + _CUTOFF_PASSES) * (top_p < 1)
    )


def next_token(
    ctx: Context,
    choices: Tensor,
    logits: Tensor,
    settings: Tensor,
    token: Tensor,
    place: Tensor,
    passes: Callable[[], int] = int,
) -> None:
    """Write the choice to `token`, and to `choices` at `place`, which wraps and then grows by 1.

    In `choices` it is -1 if the logits overflowed. `passes()` is the settings' `sampling_passes`,
    for the cost alone.
    """
    threads, run = min(1024, ctx.properties.threads_per_block), pack_size([logits], logits.size)
    blocks = min(ceil_div(logits.size, threads * run), MAX_BLOCKS)
    text = source(
        "decoding/next_token.mu",
        Logit=logits.dtype,
        Settings=SETTINGS,
        RUN=run,
        THREADS=threads,
    )
    params = [Out(INT32), In(logits.dtype), Scalar(INT32), InOut(UINT32), Out(INT64)]
    params += [InOut(INT64), Scratch(UINT32), Scalar(INT32)]
    parts = ctx.empty((blocks, 2), UINT32)
    args = choices, logits, logits.size, settings, token, place, parts, choices.size
    nbytes, each = logits.nbytes, ceil_div(logits.size, threads) + _PASS_OVERHEAD

    def cost(*_: object) -> Cost:
        return Cost(bytes=nbytes, depth=passes() * each, implementation="musasim-sampling")

    ctx.launch(Kernel("next_token", params, text, _twin, cost), *args, grid=blocks, block=threads)


def _twin(
    choices: Array, logits: Array, _: int, words: Array, token: Array, place: Array, *__: object
) -> None:
    logits, settings = widen(logits), words.view(SETTINGS)[0]
    best = int(logits.argmax())
    if not np.isfinite(logits[best]):
        best = -1
    elif settings["temperature"] > 0:
        log_weights = (logits - logits[best]) * (1 / settings["temperature"])
        kept = _kept(log_weights, int(settings["top_k"]), float(settings["top_p"]))
        stream = _mixed(_mixed(words[3:4]) + place.astype(UINT32))
        uniform = ((_mixed(_mixed(kept.astype(UINT32)) ^ stream) >> 9) + 0.5) / (1 << 23)
        best = int(kept[(log_weights[kept] - np.log(-np.log(uniform))).argmax()])
    choices[place[0] % len(choices)], token[0] = best, max(best, 0)
    place += 1


def _kept(log_weights: Array, top_k: int, top_p: float) -> Array:
    """The tokens that may be drawn. One that ties with the last of them is kept too."""
    gaps = np.minimum(-log_weights * _STEPS_PER_NAT, _MAX_GAP).astype(INT32)
    ordered = np.sort(gaps)
    if top_k:
        ordered = ordered[ordered <= ordered[:top_k][-1]]
    if top_p < 1:
        masses = np.exp(-ordered / _STEPS_PER_NAT).cumsum()
        ordered = ordered[: masses.searchsorted(top_p * masses[-1]) + 1]
    return np.flatnonzero(gaps <= ordered[-1])


def _mixed(x: Array) -> Array:
    """MurmurHash3's finaliser."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return np.asarray(x ^ x >> 16)
