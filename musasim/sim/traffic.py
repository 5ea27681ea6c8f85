"""Like messages from one rank to one place, served in order as one flow on the network."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING

from musasim.hardware.rdma import Message, MessageCost, message_cost
from musasim.sim.network import Flow
from musasim.sim.request import Request
from musasim.sim.sharing import Claim

if TYPE_CHECKING:
    from musasim.sim.queue_pair import SimQueuePair
    from musasim.sim.world import World

_RECOUNT_EVERY = 1024
HEADER_WEIGHT = 64


def share_weight(message: Message, lanes: int) -> float:
    """NICs take turns by queue pair, so each gets an equal rate of bytes from a full link."""
    return lanes / (message.size + HEADER_WEIGHT)


class Traffic:
    """The queue pairs at work pool their fetch windows and their allowances of reads."""

    def __init__(self, world: World, message: Message) -> None:
        self._world = world
        self._network = world.network
        self._message = message
        self._queue: deque[Request] = deque()
        self._flow = Flow(self._served)
        self._lanes: dict[SimQueuePair, int] = {}
        self._prices: dict[tuple[int, int], tuple[Claim, MessageCost]] = {}
        self._admitted = 0
        self._reads: set[Request] = set()
        self._held_reads: deque[Request] = deque()
        self.outstanding = 0

    def admit(self, qp: SimQueuePair) -> None:
        lanes = self._lanes
        if qp not in lanes or (len(lanes) > 1 and not self.outstanding):
            if not self.outstanding:
                lanes.clear()
            self._prices.clear()
        self.outstanding += 1
        self._admitted = lanes[qp] = self._admitted + 1
        if not self._admitted % _RECOUNT_EVERY and len(lanes) > 1:
            self._forget_idle_lanes()

    def enqueue(self, request: Request) -> None:
        self._queue.append(request)
        if len(self._queue) == 1:
            self._start(request)

    def enqueue_read(self, request: Request) -> None:
        self._held_reads.append(request)
        self._release_reads()

    def read_ended(self, request: Request) -> None:
        self._reads.discard(request)
        self._release_reads()

    def withdraw(self, qp: SimQueuePair) -> None:
        """Drop the requests of a queue pair that has stopped."""
        self._held_reads = deque(request for request in self._held_reads if request.qp is not qp)
        self._reads = {request for request in self._reads if request.qp is not qp}
        serving = bool(self._queue) and self._queue[0].qp is qp
        self._queue = deque(request for request in self._queue if request.qp is not qp)
        if serving:
            self._network.stop(self._flow)
            if self._queue:
                self._start(self._queue[0])
        self._release_reads()

    def _release_reads(self) -> None:
        held = self._held_reads
        while held and len(self._reads) < held[0].qp.max_reads * len(self._lanes):
            self._reads.add(held[0])
            self.enqueue(held.popleft())

    def _start(self, request: Request) -> None:
        claim, self._cost = self._prices.get(request.offsets) or self._price(request.offsets)
        self._network.start(self._flow, claim, 1.0)

    def _served(self) -> None:
        queue = self._queue
        request, cost = queue.popleft(), self._cost
        if queue:
            offsets = queue[0].offsets
            claim, self._cost = self._prices.get(offsets) or self._price(offsets)
            self._network.extend(self._flow, claim, 1.0)
        else:
            self._network.stop(self._flow)
        request.qp.served(request, cost)

    def _price(self, offsets: tuple[int, int]) -> tuple[Claim, MessageCost]:
        connections = tuple(qp.connection for qp in self._lanes)
        cost = message_cost(self._world.topology, self._message, connections, *offsets)
        weight = share_weight(self._message, len(connections))
        price = self._prices[offsets] = self._network.claim(cost.demands, cost.pace, weight), cost
        return price

    def _forget_idle_lanes(self) -> None:
        recent = self._admitted - _RECOUNT_EVERY - self.outstanding
        for qp, last in list(self._lanes.items()):
            if last < recent and not qp.outstanding:
                del self._lanes[qp]
                self._prices.clear()
