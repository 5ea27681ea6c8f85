"""How long a windowed stream or a ping-pong takes, in closed form.

A stream is a closed loop: the CPU posts, the NIC serves one message after another, and each
completion returns a round trip later and reopens the window. Its time is the longest chain of
such steps, which is either every message at the slower stage's pace, or one lane's stalls.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from musasim.hardware.links import Demands, add
from musasim.hardware.rdma import Message, MessageCost, message_cost
from musasim.hardware.topology import Topology
from musasim.interface.verbs import FETCHES, RECEIVED

ENDLESS = 10**12
"""The iterations to assume for a stream that runs by the clock."""


@dataclass(frozen=True, kw_only=True)
class Window:
    lanes: int = 1
    iterations: int = ENDLESS
    depth: int = 128
    signal_every: int = 1
    post_list: int = 1
    max_reads: int = 16
    cpu_share: float = 1.0
    """How much of the posting thread these lanes get."""


class StreamTime(NamedTuple):
    """A stream with the links to itself takes `lead + busy + tail` seconds."""

    lead: float
    busy: float
    tail: float
    limit: str

    @property
    def seconds(self) -> float:
        return self.lead + self.busy + self.tail


def mean_cost(
    topology: Topology,
    message: Message,
    connections: tuple[int, ...],
    addresses: Iterable[tuple[int, int]],
) -> MessageCost:
    """The cost of the average message, over each (local, remote) address that a stream uses."""
    line = max(topology.profile.gpu.line, topology.profile.host.line)
    kinds = Counter((local % line, remote % line) for local, remote in addresses)
    demands: Demands = {}
    paces: dict[str, float] = {}
    for offsets, count in kinds.items():
        share = count / kinds.total()
        cost = message_cost(topology, message, connections, *offsets)
        paces[cost.limit] = paces.get(cost.limit, 0.0) + share * cost.pace
        for link, amount in cost.demands.items():
            add(demands, link, share * amount)
    limit = max(paces, key=paces.__getitem__)
    return cost._replace(demands=demands, pace=sum(paces.values()), limit=limit)


def post_time(topology: Topology, post_list: int = 1) -> float:
    """The CPU's time for each request."""
    host = topology.profile.host
    return host.post_time * (1 + (post_list - 1) * host.listed_post_share) / post_list


def stream_time(
    topology: Topology, message: Message, cost: MessageCost, window: Window
) -> StreamTime:
    post = post_time(topology, window.post_list) / window.cpu_share
    step = max(post, cost.pace)
    fixed = cost.round_trip + min(post, cost.pace)
    count, total = window.iterations, window.lanes * window.iterations
    candidates = {"CPU posting" if post > cost.pace else cost.limit: total * step}

    most_reads = window.lanes * window.max_reads
    read_stall = 0.0
    if message.op in FETCHES and window.depth > window.max_reads:
        read_stall = max(0.0, cost.outbound + cost.inbound + cost.pace - most_reads * step)

    def burst(messages: int) -> float:
        return messages * step + (messages - 1) // most_reads * read_stall

    candidates["outstanding reads (latency)"] = burst(total)
    if count > window.depth:
        # Only a signalled completion reopens the window, and only by whole lists.
        signal = max(window.signal_every, window.post_list)
        refill = window.depth // signal * signal
        stalls = -(-(count - window.depth) // refill)
        # After a stall, this many messages go before the one whose completion ends the next.
        critical = signal - window.depth % signal
        last = count - window.depth - (stalls - 1) * refill
        one_lane = burst(signal) + stalls * fixed + (stalls - 1) * burst(critical) + burst(last)
        # The last lane starts behind the others' first bursts.
        head_start = (window.lanes - 1) * count / (stalls + 1) * step
        candidates["window (latency)"] = head_start + one_lane

    limit = max(candidates, key=candidates.__getitem__)
    lead = cost.doorbell + min(post, cost.pace)
    return StreamTime(lead, candidates[limit], cost.outbound + cost.inbound, limit)


def ping_pong_time(topology: Topology, message: Message, cost: MessageCost) -> float:
    """One end's part of a round trip: all of it for a read or atomic, else until the peer sees."""
    started = post_time(topology) + cost.doorbell + cost.pace + cost.outbound
    if message.op in FETCHES:
        return started + cost.inbound
    return started + (topology.profile.nic.completion_latency if message.op in RECEIVED else 0.0)
