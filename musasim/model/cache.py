"""How much of a kernel's traffic a GPU's last-level cache serves."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from musasim.hardware.parameters import Gpu

# Enough for a model whose weights fit in a cache; it bounds the work of one look-up.
_MAX_RANGES = 1024


class Access(NamedTuple):
    """A range of addresses that a launch reads, or only writes."""

    start: int
    stop: int
    reads: bool


class Misses(NamedTuple):
    """The shares of a launch's traffic that the cache lacks: floats, or arrays for many."""

    of_bytes: Any
    of_reads: Any
    """By buffers, whatever their size: a kernel waits as long for its bias as for its weights."""


ALL_MISSED = Misses(1.0, 1.0)


def misses_if_repeated(chip: Gpu, nbytes: float) -> Misses:
    share = miss_share(chip, nbytes)
    return Misses(share, share)


def miss_share(chip: Gpu, working_set: float) -> float:
    """A logistic curve over the logarithm of the working set."""
    if not chip.cache:
        return 1.0
    beyond = math.log(max(working_set, 1) / (chip.cache * chip.cache_reach))
    return (1 + math.tanh(chip.cache_edge * beyond / 2)) / 2


class Cache:
    """Least recently used, by whole buffers."""

    def __init__(self, chip: Gpu) -> None:
        self._chip = chip
        self._launches = 0
        # A row for each range, the newest first: its start, its stop, the bytes of it that were
        # moved, all that its launch moved, and minus that launch's number.
        self._held = np.empty((0, 5))

    def run(self, nbytes: float, accesses: Sequence[Access]) -> Misses:
        """A launch's misses. Its bytes divide among its buffers by size.

        A byte that is read hits if little has moved since its last use: on average half of that
        launch, all that came between, and half of this one. A write needs nothing from memory.
        """
        total = sum(stop - start for start, stop, _ in accesses)
        if not total:
            return misses_if_repeated(self._chip, nbytes)
        self._launches += 1
        missed, waits, rows = 0.0, [], {}
        for (start, stop, reads), age in zip(accesses, self._take(accesses), strict=True):
            share = (stop - start) / total
            absent = miss_share(self._chip, age + nbytes / 2 if reads else nbytes)
            missed += share * absent
            waits += [absent] * reads
            moved = min(stop - start, share * nbytes)
            rows[start, stop] = start, stop, moved, nbytes, -self._launches
        self._held = np.concatenate([list(rows.values()), self._held[:_MAX_RANGES]])
        if not waits:
            return Misses(missed, 0.0)
        return Misses(missed, max(waits) if self._chip.misses_overlap else sum(waits) / len(waits))

    def _take(self, accesses: Sequence[Access]) -> list[float]:
        """The bytes moved since each range's last use. That use is then forgotten."""
        starts, stops, _ = np.array(accesses, np.float64).T[:, :, None]
        first, last, moved, by_its_launch, launch = self._held.T
        kept = ~((starts <= first) & (last <= stops)).any(axis=0)
        moved = moved * kept
        by_later_launches = (moved.cumsum() - moved)[launch.searchsorted(launch)]
        self._held = self._held[kept]
        overlaps = (first < stops) & (starts < last)
        ages = np.where(overlaps, by_later_launches + by_its_launch / 2, np.inf)
        return ages.min(axis=1, initial=np.inf).tolist()  # type: ignore[no-any-return]
