"""Which experts a mixture-of-experts layer's tokens go to."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from musasim.interface.errors import UsageError, require_range
from musasim.interface.schedule import Integers

MOST_RANKS = 4096
_MOST_DRAWS = 1 << 22


@dataclass(frozen=True, kw_only=True)
class Routing:
    tokens: int = 128
    """On each rank."""
    top_k: int = 8
    experts: int | None = None
    """By default about 256: the same number, at least one, on each rank."""
    skew: float = 0.0
    """Zipf's exponent: the k-th most popular expert has a weight of k to the power of -skew."""

    def __post_init__(self) -> None:
        require_range("--tokens", self.tokens, 1, 1 << 20)
        require_range("--top-k", self.top_k, 1, self.experts or 128)
        if self.experts is not None:
            require_range("--experts", self.experts, 1, 1 << 16)
        if not 0 <= self.skew <= 10:
            raise UsageError(f"--skew lies between 0 (even) and 10, not {self.skew}")


@functools.lru_cache(maxsize=8)
def route(routing: Routing, ranks: int, seed: int) -> Integers:
    """How many messages rank i dispatches to rank j. Each token picks `top_k` distinct experts."""
    require_range("the number of ranks in dispatch or combine", ranks, 1, MOST_RANKS)
    experts = routing.experts or ranks * max(1, round(256 / ranks))
    chance = np.random.default_rng(seed)
    weights = chance.permutation(np.arange(1, experts + 1) ** -float(routing.skew))
    home = np.arange(experts) * ranks // experts
    counts = np.zeros((ranks, ranks), np.int64)
    batch = max(1, _MOST_DRAWS // experts)
    for rank in range(ranks):
        for done in range(0, routing.tokens, batch):
            # The first to ring of exponential clocks are a weighted draw without replacement.
            shape = min(batch, routing.tokens - done), experts
            clocks = chance.standard_exponential(shape, np.float32) / weights
            chosen = np.argpartition(clocks, routing.top_k - 1)[:, : routing.top_k]
            counts[rank] += np.bincount(home[chosen].ravel(), minlength=ranks)
    counts.flags.writeable = False
    return counts
