"""Channels between the ranks of a job, made when first used.

Each direction is a connection of its own, dialled by its sender. So either rank may be first, and
neither waits for the other to send.
"""

from __future__ import annotations

import hmac
import socket
import struct
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from musasim.interface.channel import Channel
from musasim.interface.errors import ChannelError
from musasim.interface.resource import Resource
from musasim.real import tcp
from musasim.real.deadline import Deadline

TOKEN_BYTES = 16
_HELLO = struct.Struct(f"!{TOKEN_BYTES}sI?")
"""The job's token, the caller's rank, and whether the channel is the internal one."""


@dataclass(frozen=True)
class Directory:
    """Where each rank listens. The token tells this job's callers from strays."""

    token: bytes
    addresses: Sequence[tuple[str, int]]


class Mesh(Resource):
    def __init__(self, index: int, listener: socket.socket, directory: Directory) -> None:
        super().__init__()
        self._index = index
        self._listener = listener
        self._directory = directory
        self._hellos: dict[socket.socket, bytes] = {}
        self._callers: dict[tuple[int, bool], socket.socket] = {}
        listener.setblocking(False)

    def channel(self, owner: Resource, peer: int, internal: bool) -> Channel:
        host, port = self._directory.addresses[peer]
        family, address = tcp.resolve(host, port)[0]
        deadline = Deadline(None)
        try:
            outgoing = tcp.connect(family, address, port, None, deadline)
        except (ConnectionRefusedError, ConnectionResetError):
            # The peer has ended, but what it sent can still be read.
            return _RankChannel(owner, self, (peer, internal), None)
        except OSError as error:
            raise ChannelError(
                f"cannot reach rank {peer} at {host}:{port}: {tcp.reason(error)}"
            ) from None
        with suppress(OSError):
            outgoing.sendall(_HELLO.pack(self._directory.token, self._index, internal))
            # Our end shows on other connections, and must not reach the peer before this does.
            tcp.await_acknowledgement(outgoing, deadline)
        return _RankChannel(owner, self, (peer, internal), outgoing)

    def caller(
        self, key: tuple[int, bool], outgoing: socket.socket | None, deadline: Deadline
    ) -> socket.socket | None:
        """A peer's connection to us, or None if it hangs up on `outgoing` without making one."""
        gone = outgoing is None
        while True:
            self._admit()
            if key in self._callers or gone:
                return self._callers.get(key)
            assert outgoing is not None
            watched = [self._listener, outgoing, *self._hellos]
            gone = outgoing.fileno() in deadline.wait(watched, f"data from rank {key[0]}")

    def _admit(self) -> None:
        while caller := tcp.next_caller(self._listener, "a connection from another rank"):
            self._hellos[tcp.tuned(caller)] = b""
        for connection in list(self._hellos):
            self._read_hello(connection)

    def _read_hello(self, connection: socket.socket) -> None:
        try:
            more = connection.recv(_HELLO.size - len(self._hellos[connection]))
        except BlockingIOError:
            return
        except OSError:
            more = b""
        self._hellos[connection] += more
        if more and len(self._hellos[connection]) < _HELLO.size:
            return
        hello = self._hellos.pop(connection)
        if more:
            token, peer, internal = _HELLO.unpack(hello)
            ours = hmac.compare_digest(token, self._directory.token)
            if ours and self._callers.setdefault((peer, internal), connection) is connection:
                return
        connection.close()

    def _release(self) -> None:
        for connection in (self._listener, *self._hellos, *self._callers.values()):
            connection.close()


class _RankChannel(tcp.SocketChannel):
    def __init__(
        self, owner: Resource, mesh: Mesh, key: tuple[int, bool], outgoing: socket.socket | None
    ) -> None:
        super().__init__(owner, f"rank {key[0]}", outgoing)
        self._mesh = mesh
        self._key = key
        self._caller: socket.socket | None = None

    def _incoming(self, deadline: Deadline) -> socket.socket | None:
        if self._caller is None:
            self._caller = self._mesh.caller(self._key, self._outgoing, deadline)
        return self._caller

    def _release(self) -> None:
        # Hanging up first frees a peer that is itself waiting to finish its writes.
        if self._caller is not None:
            self._caller.close()
        super()._release()
