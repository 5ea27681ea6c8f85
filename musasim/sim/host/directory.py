"""Simulated hosts' names and addresses, and who listens on which port."""

from __future__ import annotations

import itertools
from collections import deque
from ipaddress import IPv4Address
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from musasim.checks import require_range
from musasim.interface.errors import ChannelError
from musasim.interface.resource import Resource
from musasim.model.topology import Topology, host_name

if TYPE_CHECKING:
    from musasim.sim.host.rank import SimRank

# The range that is set aside for benchmarks.
_FIRST_ADDRESS = IPv4Address("198.18.0.1")
_FIRST_FREE_PORT = 32768

Pending = TypeVar("Pending", bound=Resource)


class Listening(Resource, Generic[Pending]):
    """A port, with the connections that wait there to be taken."""

    def __init__(self, rank: SimRank, port: int) -> None:
        super().__init__(rank)
        self.rank, self.port = rank, port
        self._backlog: deque[Pending] = deque()

    def _offer(self, connection: Pending) -> None:
        self._backlog.append(connection)
        self.rank.task.wake()

    def _take(self, what: str, timeout: float | None) -> Pending:
        self._require_open()
        self.rank.task.wait(lambda: self._backlog, f"{what} to port {self.port}", timeout)
        return self._backlog.popleft()

    def _release(self) -> None:
        self.rank.world.directory.withdraw(self)
        for connection in self._backlog:
            connection.close()


def nic_address(nic: int) -> IPv4Address:
    return _FIRST_ADDRESS + nic


class Directory:
    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._listeners: dict[tuple[type, str, int], Listening[Any]] = {}
        self._dialling: list[SimRank] = []

    def resolve(self, caller: SimRank, name: str) -> int:
        """The NIC that a host's name or a NIC's address leads to."""
        topology = self._topology
        if name in ("localhost", "127.0.0.1", "::1"):
            return caller.first_nic
        for nic in range(topology.hosts * topology.nics_per_host):
            if name in (host_name(nic // topology.nics_per_host), str(nic_address(nic))):
                return nic
        last = host_name(topology.hosts - 1)
        raise ChannelError(f"no simulated host is called {name!r}; they are node0 to {last}")

    def host_of(self, caller: SimRank, name: str) -> str:
        return host_name(self.resolve(caller, name) // self._topology.nics_per_host)

    def free_port(self, kind: type, host: str, port: int) -> int:
        require_range("a port", port, 0, 65535)
        if (kind, host, port) in self._listeners:
            raise ChannelError(f"Couldn't listen to port {port}: it is in use; choose another")
        ports = itertools.count(port or _FIRST_FREE_PORT)
        return next(port for port in ports if (kind, host, port) not in self._listeners)

    def publish(self, listener: Listening[Any]) -> None:
        self._listeners[type(listener), listener.rank.host, listener.port] = listener
        for rank in self._dialling:
            rank.task.wake()

    def withdraw(self, listener: Listening[Any]) -> None:
        del self._listeners[type(listener), listener.rank.host, listener.port]

    def find(self, kind: type, host: str, port: int) -> Listening[Any] | None:
        return self._listeners.get((kind, host, port))

    def await_listener(
        self, caller: SimRank, kind: type, host: str, port: int, timeout: float | None
    ) -> Listening[Any]:
        self._dialling.append(caller)
        try:
            caller.task.sync()
            what = f"a listener at {host}:{port}"
            caller.task.wait(lambda: self.find(kind, host, port), what, timeout)
        except TimeoutError:
            raise ChannelError(f"Couldn't connect to {host}:{port}: nobody listens") from None
        finally:
            self._dialling.remove(caller)
        return self._listeners[kind, host, port]
