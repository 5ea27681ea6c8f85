"""How much of a kernel's traffic a GPU's last-level cache serves."""

from __future__ import annotations

import itertools
import math
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

from musasim.hardware.parameters import Gpu

# Enough for a model whose weights fit in a cache; they bound the work of one look-up.
_MAX_RANGES, _MAX_OVERLAPS = 1024, 64
_NUMBER = attrgetter("number")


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


@dataclass(eq=False, slots=True)
class _Range:
    start: int
    stop: int
    overlaps: set[_Range] = field(default_factory=set)
    """The known ranges that share a byte with it, itself among them."""
    launch: _Launch | None = None
    """Its last use, until a later use of all of it."""


@dataclass(eq=False, slots=True)
class _Launch:
    number: int
    nbytes: float
    held: dict[_Range, float] = field(default_factory=dict)
    """The bytes that it moved of each range that it was the last to use."""


class Cache:
    """Least recently used, by whole buffers."""

    def __init__(self, chip: Gpu) -> None:
        self._chip = chip
        self._counter = itertools.count()
        self._ranges: dict[tuple[int, int], _Range] = {}
        """The least recently used first."""
        self._numbers: list[int] = []
        """Of the launches that still hold a range, in order."""
        self._held_bytes: list[float] = []
        """For each of those launches, the sum of what it holds."""

    def run(self, nbytes: float, accesses: Sequence[Access]) -> Misses:
        """A launch's misses. Its bytes divide among its buffers by size.

        A byte that is read hits if little has moved since its last use: on average half of that
        launch, all that came between, and half of this one. A write needs nothing from memory.
        """
        total = sum(stop - start for start, stop, _ in accesses)
        if not total:
            return misses_if_repeated(self._chip, nbytes)
        ranges = [self._range(start, stop) for start, stop, _ in accesses]
        ages = self._take(ranges)
        missed, waits, launch = 0.0, [], _Launch(next(self._counter), nbytes)
        for (start, stop, reads), used, age in zip(accesses, ranges, ages, strict=True):
            share = (stop - start) / total
            absent = miss_share(self._chip, age + nbytes / 2 if reads else nbytes)
            missed += share * absent
            waits += [absent] * reads
            used.launch, launch.held[used] = launch, min(stop - start, share * nbytes)
        self._numbers.append(launch.number)
        self._held_bytes.append(sum(launch.held.values()))
        while len(self._ranges) > _MAX_RANGES:
            self._drop(next(iter(self._ranges.values())))
        if not waits:
            return Misses(missed, 0.0)
        return Misses(missed, max(waits) if self._chip.misses_overlap else sum(waits) / len(waits))

    def _range(self, start: int, stop: int) -> _Range:
        """A plan uses the same ranges again and again, so their overlaps are found once."""
        if (found := self._ranges.pop((start, stop), None)) is None:
            found = _Range(start, stop)
            others = [r for r in self._ranges.values() if r.start < stop and start < r.stop]
            for old in others[:-_MAX_OVERLAPS]:
                self._drop(old)
            found.overlaps = set(others[-_MAX_OVERLAPS:])
            for other in (found, *found.overlaps):
                other.overlaps.add(found)
        self._ranges[start, stop] = found
        return found

    def _take(self, ranges: Sequence[_Range]) -> list[float]:
        """The bytes moved since each range's last use. That use is then forgotten."""
        uses = [{other.launch for other in each.overlaps if other.launch} for each in ranges]
        for each in ranges:
            for other in each.overlaps:
                if other.launch and each.start <= other.start and other.stop <= each.stop:
                    self._forget(other)
        return list(map(self._age, uses))

    def _age(self, launches: set[_Launch]) -> float:
        least = math.inf
        for launch in sorted(launches, key=_NUMBER, reverse=True):
            if (later := sum(self._held_bytes[bisect(self._numbers, launch.number) :])) >= least:
                break
            least = min(least, later + launch.nbytes / 2)
        return least

    def _drop(self, old: _Range) -> None:
        self._forget(old)
        del self._ranges[old.start, old.stop]
        for other in old.overlaps - {old}:
            other.overlaps.remove(old)

    def _forget(self, used: _Range) -> None:
        if (launch := used.launch) is None:
            return
        used.launch, index = None, bisect(self._numbers, launch.number) - 1
        del launch.held[used]
        self._held_bytes[index] = sum(launch.held.values())
        if not launch.held:
            del self._numbers[index], self._held_bytes[index]
