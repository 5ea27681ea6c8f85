"""The server's end of one thread's link. The other is in emu/client/link.cpp."""

from __future__ import annotations

import mmap
import os
import socket
import struct
from contextlib import suppress
from typing import Any

import msgspec

from musasim.bridge.procfs import BUSY_STATES, probe

# The mailbox's first words, of 8 bytes each.
_TIME, _END, _COMPUTING, _INTERRUPTED, _HEADER_WORDS = range(5)
_MESSAGES = 8 * _HEADER_WORDS
_CALLING = 1 << 32
_LENGTH = struct.Struct("I")
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_decode, _encode = msgspec.msgpack.Decoder().decode, msgspec.msgpack.Encoder().encode


class Link:
    def __init__(self, connection: socket.socket) -> None:
        """Raises OSError or ValueError if the thread has gone already."""
        self.socket = connection
        greeting, descriptors, _, _ = socket.recv_fds(connection, 128, 2)
        try:
            mailbox, self.lifeline = descriptors
            pid, tid, node = greeting.partition(b"\0")[0].decode(errors="replace").split(" ", 2)
            self.pid, self.tid, self.node = int(pid), int(tid), node
            self._mailbox = mmap.mmap(mailbox, 0)
            # This also refuses a pid of 0 or less, by which a signal would reach a whole group.
            self._stat = os.open(f"/proc/{self.pid}/task/{self.tid}/stat", os.O_RDONLY)
        except (OSError, ValueError):
            for descriptor in descriptors:
                os.close(descriptor)
            raise
        os.close(mailbox)
        self.closed = False
        header = memoryview(self._mailbox)[:_MESSAGES]
        self._words, self._times = header.cast("Q"), header.cast("d")
        self._taken = 0

    @property
    def time(self) -> float:
        """The thread's clock, which it moves on by reading it."""
        return self._times[_TIME]

    @property
    def is_calling(self) -> bool:
        return self._words[_END] >= _CALLING

    @property
    def has_messages(self) -> bool:
        return self._words[_END] % _CALLING > self._taken

    @property
    def is_computing(self) -> bool:
        return bool(self._words[_COMPUTING])

    @property
    def is_interrupted(self) -> bool:
        return bool(self._words[_INTERRUPTED])

    def take(self) -> tuple[list[list[Any]], bool]:
        """The new messages, and whether the last awaits a reply."""
        is_calling, end = divmod(self._words[_END], _CALLING)
        messages, at = [], _MESSAGES + self._taken
        while at < _MESSAGES + end:
            start = at + _LENGTH.size
            at = start + _LENGTH.unpack_from(self._mailbox, at)[0]
            messages.append(_decode(self._mailbox[start:at]))
        self._taken = end
        return messages, bool(is_calling)

    def reply(self, result: object, time: float) -> None:
        data = _encode(result if isinstance(result, tuple) else (result,))
        self._mailbox[_MESSAGES : _MESSAGES + len(data)] = data
        self._times[_TIME] = time
        self._words[_END] = self._taken = 0
        try:
            self.socket.send(_LENGTH.pack(len(data)))
        except OSError:
            self.closed = True

    def answer_bell(self) -> None:
        try:
            self.closed |= not self.socket.recv(4096)
        except OSError:
            self.closed = True

    def is_running(self) -> bool:
        """Whether it will go on with no help from anyone."""
        fields = self._status()
        return bool(fields) and (chr(fields[0]) in BUSY_STATES or self.is_computing)

    def cpu_seconds(self) -> float:
        user_and_system = self._status().split()[11:13]
        return sum(map(int, user_and_system)) / _TICKS_PER_SECOND

    def probe(self) -> None:
        if self._status():
            probe(self.pid, self.tid)

    def close(self) -> None:
        self.closed = True
        self.socket.close()
        os.close(self._stat)

    def _status(self) -> bytes:
        """Linux's fields from the state on, or nothing once the thread has ended."""
        with suppress(OSError):
            fields = os.pread(self._stat, 512, 0).rpartition(b") ")[2]
            return b"" if fields[:1] in b"ZX" else fields
        return b""
