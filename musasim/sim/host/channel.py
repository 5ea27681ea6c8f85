"""Simulated out-of-band channels: a fixed latency, and no limit on rate."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING

from musasim.backend.channel import MAX_READ_BYTES, BaseChannel, as_bytes
from musasim.checks import require_range
from musasim.interface.channel import Listener
from musasim.interface.errors import ChannelError
from musasim.sim.core.vector_clock import START, Clock, join
from musasim.sim.host.directory import Listening

if TYPE_CHECKING:
    from musasim.sim.host.all_gather import Gathered
    from musasim.sim.host.rank import SimRank


class SimChannel(BaseChannel):
    _peer: SimChannel

    def __init__(self, rank: SimRank, name: str) -> None:
        super().__init__(rank)
        self._rank = rank
        self._name = name
        self._inbox = bytearray()
        self._clock: Clock = START
        self._last_arrival = 0.0
        self._hung_up = False
        self.gathered: deque[Gathered] = deque()
        """The results of all-gathers, which go round the channel to save decoding them."""

    def __str__(self) -> str:
        return f"the channel to {self._name}"

    def send(self, data: bytes) -> None:
        self._require_open()
        data = as_bytes(data)
        if self._hung_up:
            raise ChannelError(f"{self._name} has closed the connection")
        self._rank.act(0.0)
        self._transmit(data)

    def recv(self, nbytes: int, *, timeout: float | None = None) -> bytes:
        self._require_open()
        require_range("a read's length", nbytes, 0, MAX_READ_BYTES)
        task = self._rank.task
        what = f"{nbytes} bytes from {self._name}"
        task.wait(lambda: len(self._inbox) >= nbytes or self._hung_up, what, timeout)
        if len(self._inbox) < nbytes:
            raise ChannelError(
                f"{self._name} closed the connection after {len(self._inbox)} of {nbytes} bytes"
            )
        task.clock = join(task.clock, self._clock)
        data = bytes(self._inbox[:nbytes])
        del self._inbox[:nbytes]
        return data

    def peer_closed(self) -> bool:
        return self._rank.poll(self, lambda: self._hung_up and not self._inbox)

    def _transmit(self, data: bytes | None) -> None:
        world, task = self._rank.world, self._rank.task
        sent = max(task.time, world.engine.now)
        latency = world.jittered(world.profile.host.channel_latency)
        self._last_arrival = max(self._last_arrival, sent + latency)
        clock = task.clock
        world.engine.call_at(self._last_arrival, lambda: self._peer._arrive(data, clock))

    def _arrive(self, data: bytes | None, clock: Clock) -> None:
        if data is None:
            self._hung_up = True
        else:
            self._inbox += data
            self._clock = clock
        self._rank.task.wake()

    def _release(self) -> None:
        self._transmit(None)


def channel_pair(first: SimRank, second: SimRank) -> tuple[SimChannel, SimChannel]:
    ends = SimChannel(first, str(second)), SimChannel(second, str(first))
    ends[0]._peer, ends[1]._peer = ends[1], ends[0]
    for end in ends:
        if end._rank.closed:
            end.close()
    return ends


class SimListener(Listening[SimChannel], Listener):
    def connect_from(self, caller: SimRank) -> SimChannel:
        theirs, ours = channel_pair(caller, self.rank)
        self._offer(ours)
        return theirs

    def accept(self, *, timeout: float | None = None) -> SimChannel:
        return self._take("a connection", timeout)
