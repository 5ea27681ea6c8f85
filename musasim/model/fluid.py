"""When the last of many flows ends, under weighted max-min sharing. It knows no hardware."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from musasim.collectives.schedule import Integers

Floats: TypeAlias = NDArray[np.float64]
TOLERANCE = 2e-3
_INTERVAL = 0.25
"""The share of the remaining time for which one set of rates holds."""
_STAGGER_INTERVALS = 12
_MAX_EXACT_USES = 1 << 17
_NEARLY_FULL = 0.8
_TIE = 1 + 1e-3


class Flows(NamedTuple):
    work: Floats
    cap: Floats
    """The most work a second."""
    weight: Floats
    start: Floats
    tail: Floats
    """From the end of its work until it counts as ended."""

    def take(self, rows: NDArray[np.bool_]) -> Flows:
        return Flows(*(column[rows] for column in self))


class Uses(NamedTuple):
    """A row for each link that each flow crosses."""

    flow: Integers
    link: Integers
    seconds: Floats
    """The link's time for one unit of the flow's work."""

    @classmethod
    def joined(cls, parts: Sequence[Uses]) -> Uses:
        flow, link, seconds = map(np.concatenate, zip(*parts, strict=True))
        return cls(flow, link, seconds)

    def of(self, kept: NDArray[np.bool_]) -> Uses:
        """For some of the flows, which are numbered afresh."""
        rows = kept[self.flow]
        return Uses((np.cumsum(kept) - 1)[self.flow[rows]], self.link[rows], self.seconds[rows])

    def total(self, per_flow: Floats, links: int = 1) -> Floats:
        totals = np.bincount(self.link, self.seconds * per_flow[self.flow], links)
        return totals.astype(np.float64, copy=False)

    def least(self, per_link: Floats, ceiling: Floats) -> Floats:
        """For each flow, the least value among its links."""
        least = ceiling.copy()
        np.minimum.at(least, self.flow, per_link[self.link])
        return least


def last_end(flows: Flows, uses: Uses) -> float:
    """Usually good to TOLERANCE. Of small random networks, 3% miss by 1 to 3%.

    It does not stop at each flow's end. Rates are shared out for whole intervals, in which a flow
    asks for no more than it has left, so what it frees goes to the others. It stops when the
    fullest link's backlog, a lower bound, meets the end at equal shares, an upper one. Flows of
    one size meet it at once.
    """
    now = float(flows.start.min())
    stagger = float(flows.start.max()) - now
    if len(uses.link) > _MAX_EXACT_USES:
        # In a large step, links with time to spare hardly change when the fullest ones finish.
        load = uses.total(flows.work)
        rows = (load + stagger >= _NEARLY_FULL * load.max())[uses.link]
        uses = Uses(*(column[rows] for column in uses))
    end = 0.0
    while flows.work.size:
        work, cap, weight = flows.work, flows.cap, flows.weight
        start = np.maximum(flows.start, now)
        alone = start + work / cap
        end = max(end, float((alone + flows.tail).max()))
        share = 1 / np.maximum(uses.total(weight), 1e-300)
        shared = start + work / (weight * uses.least(share, cap / weight))
        earliest = max(now + uses.total(work).max(), alone.max())
        latest = float(shared.max())
        if latest - earliest <= TOLERANCE * latest:
            return max(end, float((np.minimum(shared, earliest) + flows.tail).max()))

        interval = _INTERVAL * (earliest - now)
        if (waiting := start[start > now]).size:
            # A link cannot make up later for the time before its flows had started.
            interval = min(interval, max(waiting.min() - now, stagger / _STAGGER_INTERVALS))
        interval = max(interval, TOLERANCE * latest / 2)
        wanted = np.minimum(work, cap * np.maximum(now + interval - start, 0))
        left = work - interval * fair_rates(wanted / interval, weight, uses)
        now += interval
        end = max(end, min(now, earliest) + float(flows.tail.min()))
        going = left > 1e-9 * work
        flows, uses = flows._replace(work=left).take(going), uses.of(going)
    return end


def end_times(
    occupancy: Floats, alone: Floats, start: Floats, endless: NDArray[np.bool_]
) -> Floats:
    """When each of a few flows ends. Each has a row of its seconds on every link.

    A flow takes at least `alone`. An `endless` one starts again at once, and ends at infinity.
    """
    fullest = occupancy.max(axis=1)
    if len(alone) == 1:
        end: Floats = start + np.maximum(alone, fullest)
        return end
    flow, link = np.nonzero(occupancy)
    uses = Uses(flow, link, occupancy[flow, link])
    weight = 1 / np.where(fullest > 0, fullest, alone)
    cap = 1 / np.where(endless, alone + start, alone)
    start, left = np.where(endless, 0, start), np.where(endless, np.inf, 1.0)
    now, ends = 0.0, np.full(len(alone), np.inf)
    while (np.isinf(ends) & ~endless).any():
        going = (start <= now) & np.isinf(ends)
        rates = fair_rates(cap[going], weight[going], uses.of(going))
        due = np.where(start > now, start, np.inf)
        due[going] = now + left[going] / rates
        left[going] -= rates * (due.min() - now)
        now = due.min()
        ends[going & (due <= now * (1 + 1e-12))] = now
    return ends


def add_padded(first: Floats, second: Floats) -> Floats:
    """The sum of two arrays, the shorter taken to end in zeros."""
    shorter, longer = sorted((first, second), key=len)
    total = longer.copy()
    total[: len(shorter)] += shorter
    return total


def fair_rates(cap: Floats, weight: Floats, uses: Uses) -> Floats:
    """Each pass settles every link that none of its flows has a tighter limit than."""
    rates = np.zeros_like(cap)
    rising = np.arange(len(cap))
    room = np.ones(uses.link.max(initial=0) + 1)
    while rising.size:
        level = room / np.maximum(uses.total(weight, len(room)), 1e-300)
        own_level = cap / weight
        reached = uses.least(level, own_level)
        unsettled = np.zeros(len(room), bool)
        unsettled[uses.link[reached[uses.flow] * _TIE < level[uses.link]]] = True
        settled = reached >= own_level
        settled[uses.flow[~unsettled[uses.link]]] = True
        rate = np.where(settled, reached * weight, 0.0)
        rates[rising] = rate
        room = np.maximum(room - uses.total(rate, len(room)), 0.0)
        going = ~settled
        rising, cap, weight, uses = rising[going], cap[going], weight[going], uses.of(going)
    return rates
