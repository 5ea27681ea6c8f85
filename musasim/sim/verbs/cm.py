"""Simulated rdma_cm: queue pairs connected by address."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from musasim.interface.errors import ChannelError, UsageError
from musasim.interface.nic import CmConnection, CmListener
from musasim.interface.queues import QueuePair
from musasim.interface.verbs import PathConfig
from musasim.sim.host.directory import Listening

if TYPE_CHECKING:
    from musasim.sim.verbs.nic import SimNic
    from musasim.sim.verbs.queue_pair import SimQueuePair

_RETRYING = ("ack_timeout", "retries", "rnr_retries", "rnr_timer")


class SimCmConnection(CmConnection):
    """A caller knows its `destination`: a host, a port and a NIC. The callee knows its caller."""

    nic: SimNic

    def __init__(self, nic: SimNic, destination: tuple[str, int, int] | None = None) -> None:
        super().__init__(nic, 1)
        self.qp: SimQueuePair | None = None
        self.caller: SimCmConnection | None = None
        self._destination = destination
        self._rejected = False
        self._path = PathConfig()

    def establish(self, *, path: PathConfig | None = None, timeout: float | None = None) -> None:
        self._require_open()
        qp, rank = self.qp, self.nic.rank
        if qp is None:
            raise UsageError("make a queue pair `via` this connection before you establish it")
        if path is not None:
            self._path = PathConfig(**{name: getattr(path, name) for name in _RETRYING})
        rank.sleep(rank.world.profile.host.channel_latency)
        if self._destination is None:
            self._accept(qp, cast(SimCmConnection, self.caller))
            return
        host, port, nic = self._destination
        listener = cast(SimCmListener | None, rank.world.directory.find(SimCmListener, host, port))
        if listener is not None:
            listener.ask(self, nic)
            rank.task.wait(lambda: qp.peer or self._rejected, f"{host}:{port} to accept", timeout)
        if qp.peer is None:
            cause = "nobody listens" if listener is None else "it was rejected"
            raise ChannelError(f"Couldn't connect to {host}:{port} by rdma_cm: {cause}")

    def reject(self) -> None:
        self._rejected = True
        self.nic.rank.task.wake()

    def _accept(self, qp: QueuePair, caller: SimCmConnection) -> None:
        if caller.closed or caller.qp is None or caller.qp.closed:
            raise ChannelError("the peer gave up its rdma_cm connection before it was accepted")
        qp.connect(caller.qp.address, self._path)
        caller.qp.connect(qp.address, caller._path)
        caller.nic.rank.task.wake()

    def _release(self) -> None:
        if self.caller is not None:
            self.caller.reject()
        if self.qp is not None:
            self.qp.stop()


class SimCmListener(Listening[SimCmConnection], CmListener):
    def ask(self, caller: SimCmConnection, nic: int) -> None:
        connection = SimCmConnection(self.rank.nics[nic - self.rank.first_nic])
        connection.caller = caller
        self._offer(connection)

    def request(self, *, timeout: float | None = None) -> SimCmConnection:
        return self._take("an rdma_cm connection", timeout)
