"""A request on its way through the simulator."""

from __future__ import annotations

from typing import TYPE_CHECKING

from musasim.interface.queues import Operands
from musasim.interface.verbs import Op, RemoteMemory, Status
from musasim.sim.engine import Timer
from musasim.sim.ordering import Clock

if TYPE_CHECKING:
    from musasim.sim.queue_pair import SimQueuePair
    from musasim.sim.queues import SimRegion
    from musasim.sim.traffic import Traffic


class Request(Timer):
    """It is its own timer, since it only ever waits for one thing."""

    traffic: Traffic
    offsets: tuple[int, int]
    """Of the local and the remote address, within a cache line."""
    remote: RemoteMemory | None = None
    wr_id = 0
    signaled = True
    immediate = 0
    operands: Operands = (0, 0)
    inline_data: bytes | None = None
    fingerprint: object = None
    """Of a host buffer as it was posted."""
    line = ""
    inbound = 0.0
    status = Status.SUCCESS

    def __init__(
        self,
        qp: SimQueuePair,
        op: Op,
        region: SimRegion,
        address: int,
        nbytes: int,
        serial: int,
        clock: Clock,
    ) -> None:
        self.qp = qp
        self.op = op
        self.region = region
        self.address = address
        self.nbytes = nbytes
        self.serial = serial
        self.clock = clock
