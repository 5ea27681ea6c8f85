"""How much of a kernel's traffic a GPU's last-level cache serves."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from musasim.hardware.parameters import Gpu

# Enough for a model whose weights fit in a cache; it bounds the work of one look-up.
_MOST_LAUNCHES = 400
_SURELY_MISSED = 0.999


class Access(NamedTuple):
    """A range of addresses that a launch reads, or only writes."""

    start: int
    stop: int
    reads: bool


def miss_share(chip: Gpu, working_set: float) -> float:
    """A logistic curve over the logarithm of the working set."""
    if not chip.cache:
        return 1.0
    beyond = math.log(max(working_set, 1) / (chip.cache * chip.cache_reach))
    return (1 + math.tanh(chip.cache_edge * beyond / 2)) / 2


class _Held(NamedTuple):
    start: int
    stop: int
    nbytes: float
    """Those of the range that were moved."""


class _Launch(NamedTuple):
    nbytes: float
    held: list[_Held]
    """Its buffers, less those that a later launch has used."""


class Cache:
    """Least recently used, by whole buffers."""

    def __init__(self, chip: Gpu) -> None:
        self._chip = chip
        self._newest_first: list[_Launch] = []

    def run(self, nbytes: float, accesses: Sequence[Access]) -> float:
        """The share of a launch's bytes that miss. They divide among its buffers by size.

        A byte that is read hits if little has moved since its last use: on average half of that
        launch, all that came between, and half of this one. A write needs nothing from memory.
        """
        total = sum(stop - start for start, stop, _ in accesses)
        if not total:
            return miss_share(self._chip, nbytes)
        missed, held = 0.0, []
        for (start, stop, reads), age in zip(accesses, self._take(accesses), strict=True):
            share = (stop - start) / total
            missed += share * miss_share(self._chip, age + nbytes / 2 if reads else nbytes)
            held.append(_Held(start, stop, min(stop - start, share * nbytes)))
        self._newest_first.insert(0, _Launch(nbytes, list(dict.fromkeys(held))))
        return missed

    def _take(self, accesses: Sequence[Access]) -> list[float]:
        """The bytes moved since each range's last use. Forgets that use, and what is long gone."""
        ages = [math.inf] * len(accesses)
        kept, between = [], 0.0
        for launch in self._newest_first[:_MOST_LAUNCHES]:
            others = []
            for held in launch.held:
                replaced = False
                for index, (start, stop, _) in enumerate(accesses):
                    if held.start < stop and start < held.stop:
                        ages[index] = min(ages[index], between + launch.nbytes / 2)
                        replaced |= start <= held.start and held.stop <= stop
                if not replaced:
                    others.append(held)
            if others:
                kept.append(_Launch(launch.nbytes, others))
                between += sum(held.nbytes for held in others)
            if between > self._chip.cache and miss_share(self._chip, between) > _SURELY_MISSED:
                break
        self._newest_first = kept
        return ages
