"""How much of a kernel's traffic a GPU's last-level cache serves."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from musasim.hardware.parameters import Gpu

# Enough for the tensors of a large model that fit in a cache; it bounds a launch's cost.
_MOST_REMEMBERED = 1024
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


class Cache:
    """Least recently used, by whole buffers."""

    def __init__(self, chip: Gpu) -> None:
        self._chip = chip
        # Each range and the bytes of it that were moved, the newest first.
        self._held: list[tuple[int, int, float]] = []

    def run(self, nbytes: float, accesses: Sequence[Access]) -> float:
        """The share of a launch's bytes that miss. They divide among its buffers by size.

        A buffer's working set is the launch's own bytes and, if it is read, all that other work
        has moved since it was last used. A write needs nothing from memory.
        """
        total = sum(stop - start for start, stop, _ in accesses)
        if not total:
            return miss_share(self._chip, nbytes)
        ages, others = self._look_up(accesses)
        missed, own = 0.0, []
        for (start, stop, reads), age in zip(accesses, ages, strict=True):
            share = (stop - start) / total
            missed += share * miss_share(self._chip, nbytes + age if reads else nbytes)
            own.append((start, stop, min(stop - start, share * nbytes)))
        self._held = [*dict.fromkeys(own), *others]
        return missed

    def _look_up(
        self, accesses: Sequence[Access]
    ) -> tuple[list[float], list[tuple[int, int, float]]]:
        """The bytes moved since each access's last use, and what stays beside these accesses."""
        ages = [math.inf] * len(accesses)
        others, newer = [], 0.0
        for held in self._held[:_MOST_REMEMBERED]:
            first, last, nbytes = held
            replaced = False
            for index, (start, stop, _) in enumerate(accesses):
                if first < stop and start < last:
                    ages[index] = min(ages[index], newer)
                    replaced |= start <= first and last <= stop
            if not replaced:
                others.append(held)
                newer += nbytes
                if newer > self._chip.cache and miss_share(self._chip, newer) > _SURELY_MISSED:
                    break
        return ages, others
