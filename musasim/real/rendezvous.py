"""How the processes that a launcher started find each other, and share their results.

Every rank calls rank 0, which hands out the directory. Rank 0 is found by $MUSASIM_ROOT; else on
one host by a Unix socket named after the job; else at the host that the launcher names; else
through a note in the home folder, which clusters share.
"""

from __future__ import annotations

import hashlib
import itertools
import math
import os
import secrets
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from musasim.interface.channel import Channel
from musasim.interface.errors import ChannelError, DeadlineError, UsageError
from musasim.interface.rank import Rank
from musasim.interface.resource import Resource
from musasim.real import results, tcp
from musasim.real.deadline import Deadline
from musasim.real.launchers import Place
from musasim.real.mesh import TOKEN_BYTES, Directory, Mesh
from musasim.real.rank import RealRank

Result = TypeVar("Result")
_PORTS = range(20000, 30000)
"""Below Linux's ephemeral ports."""
_GREETING_TIMEOUT = 5.0
_MEND = "set MUSASIM_ROOT=HOST[:PORT] to rank 0's host, in every rank"
_meetings = itertools.count()


class Meeting(Resource):
    """This process's part in one run of a launcher's job."""

    def __init__(self, place: Place) -> None:
        super().__init__()
        self._place = place
        self._root = _root(place)
        self._name = _digest(f"{place.job} {place.size} {next(_meetings)}")
        self._links: dict[int, Channel] = {}
        self._local = place.one_host and self._root is None
        with ExitStack() as undo:
            undo.callback(self.close)
            listener = tcp.listening_socket(0, "127.0.0.1" if self._local else None)
            undo.enter_context(listener)
            port = listener.getsockname()[1]
            directory = self._join(port) if place.index else self._host(port)
            self._mesh = Mesh(place.index, listener, directory)
            undo.pop_all()

    def rank(self) -> RealRank:
        return RealRank(self._place.index, self._place.size, self._place.local_index, self._mesh)

    def run(self, program: Callable[[Rank], Result]) -> list[Result]:
        try:
            with self.rank() as rank:
                result = program(rank)
            outcome: bytes | str = results.dumps(result)
        except Exception as error:
            self._tell(f"rank {self._place.index} failed: {type(error).__name__}: {error}")
            raise
        if self._place.index:
            self._tell(outcome)
            outcomes = [self._hear(0) for _ in range(self._place.size)]
        else:
            outcomes = self._collect(outcome)
        mine = self._place.index
        return [result if at == mine else results.loads(data) for at, data in enumerate(outcomes)]

    def _collect(self, outcome: bytes | str) -> list[Any]:
        try:
            outcomes = [outcome, *map(self._hear, range(1, self._place.size))]
        except ChannelError as error:
            self._tell(str(error))
            raise
        for each in outcomes:
            self._tell(each)
        return outcomes

    def _tell(self, outcome: bytes | str) -> None:
        """Send a result, or the text of a failure, to whoever is still there."""
        data = outcome if isinstance(outcome, bytes) else b""
        for link in self._links.values():
            with suppress(ChannelError):
                link.send_value(len(data) if isinstance(outcome, bytes) else outcome)
                link.send(data)

    def _hear(self, peer: int) -> bytes:
        # Ranks may finish far apart, and one that dies closes its link.
        heading = self._links[peer].recv_value(timeout=math.inf)
        if not isinstance(heading, int):
            raise ChannelError(str(heading))
        return self._links[peer].recv(heading)

    def _host(self, port: int) -> Directory:
        deadline = Deadline(None)
        addresses = {0: ("127.0.0.1", port)}
        with self._listen() as listener:
            while missing := sorted(set(range(self._place.size)) - set(addresses)):
                awaited = f"ranks {missing[:8]} to join the job; if they are running, {_MEND}"
                connection = tcp.accept(listener, deadline, awaited)
                link = tcp.SocketChannel(self, "a joining rank", connection)
                try:
                    host = "127.0.0.1" if self._local else tcp.peer_address(connection)[0]
                    name, index, their_port = link.recv_value(timeout=_GREETING_TIMEOUT)
                except (ChannelError, OSError, TypeError, ValueError):
                    name = index = None
                if name == self._name and index in missing:
                    link.peer = f"rank {index}"
                    self._links[index], addresses[index] = link, (host, their_port)
                else:
                    link.close()
        token = secrets.token_bytes(TOKEN_BYTES)
        listed = [addresses[index] for index in sorted(addresses)]
        for joined in self._links.values():
            joined.send_value((token, listed))
        return Directory(token, listed)

    def _join(self, port: int) -> Directory:
        deadline = Deadline(None)
        connection = self._call(deadline)
        link = self._links[0] = tcp.SocketChannel(self, "rank 0", connection)
        try:
            root = "127.0.0.1" if self._local else tcp.peer_address(connection)[0]
            link.send_value((self._name, self._place.index, port))
            token, addresses = link.recv_value()
        except (ChannelError, DeadlineError, ConnectionResetError) as error:
            raise ChannelError(f"the job did not assemble: {error}; see rank 0's output") from None
        # Rank 0, and ranks that reached it by loopback, are on the host where we found it.
        listed = [(root if host.startswith("127.") else host, at) for host, at in addresses]
        return Directory(token, listed)

    @contextmanager
    def _listen(self) -> Iterator[socket.socket]:
        if self._local:
            with socket.socket(socket.AF_UNIX) as listener:
                try:
                    listener.bind(f"\0musasim-{self._name}")
                except OSError:
                    raise ChannelError(f"another job here has this one's name; {_MEND}") from None
                listener.listen(socket.SOMAXCONN)
                yield listener
        elif self._root:
            with tcp.listening_socket(self._root[1], None) as listener:
                yield listener
        else:
            with tcp.listening_socket(0, None) as listener, self._note(listener.getsockname()[1]):
                yield listener

    def _call(self, deadline: Deadline) -> socket.socket:
        if self._root:
            return tcp.dial(*self._root, None, deadline)
        while True:
            with suppress(OSError, ValueError):
                if not self._local:
                    # Listing the folder makes NFS forget that the note was missing.
                    list(self._note_path.parent.iterdir())
                    host, port = self._note_path.read_text().split(" ")
                    return tcp.dial(host, int(port), None, deadline)
                with ExitStack() as undo:
                    connection = undo.enter_context(socket.socket(socket.AF_UNIX))
                    connection.connect(f"\0musasim-{self._name}")
                    undo.pop_all()
                return connection
            if not deadline.pause(tcp.RETRY_PAUSE):
                raise deadline.error(f"rank 0 to open the job; if it is running, {_MEND}")

    @property
    def _note_path(self) -> Path:
        return Path.home() / ".cache" / "musasim" / "jobs" / self._name

    @contextmanager
    def _note(self, port: int) -> Iterator[None]:
        draft = self._note_path.with_suffix(".draft")
        try:
            draft.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(f"{socket.gethostname()} {port}")
            draft.replace(self._note_path)
        except OSError as error:
            raise ChannelError(f"cannot write {draft}: {error.strerror}; {_MEND}") from None
        try:
            yield
        finally:
            self._note_path.unlink(missing_ok=True)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _root(place: Place) -> tuple[str, int] | None:
    """Rank 0's TCP address, where it is known and needed."""
    port = _PORTS[int(_digest(place.job), 16) % len(_PORTS)]
    if setting := os.environ.get("MUSASIM_ROOT"):
        host, colon, text = setting.partition(":")
        if not host or (colon and not (text.isdecimal() and 0 < int(text) < 65536)):
            raise UsageError(f"MUSASIM_ROOT is HOST or HOST:PORT, not {setting!r}")
        return host, int(text) if colon else port
    if place.root_host and not (place.one_host and place.job):
        return place.root_host, port
    if not place.job:
        raise UsageError(f"{place.launcher} does not say where rank 0 is; {_MEND}")
    return None
