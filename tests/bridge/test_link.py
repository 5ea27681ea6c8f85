"""The greeting by which a thread joins. Its pid is the one that the server later signals."""

import os
import socket
import threading

import pytest

from musasim.bridge.link import Link


@pytest.fixture
def greet(tmp_path):
    """Gives the link, or None if it was refused and its descriptors were closed."""

    def greet(pid):
        (tmp_path / "mailbox").write_bytes(bytes(4096))
        lifeline, its_end = os.pipe()
        ours, theirs = socket.socketpair()
        with (
            ours,
            theirs,
            (tmp_path / "mailbox").open("r+b") as mailbox,
            os.fdopen(its_end, "wb", 0) as end,
        ):
            greeting = f"{pid} {threading.get_native_id()} 1".encode()
            socket.send_fds(theirs, [greeting], [mailbox.fileno(), lifeline])
            os.close(lifeline)
            try:
                return Link(ours)
            except OSError:
                with pytest.raises(BrokenPipeError):
                    end.write(b".")
                return None

    return greet


def test_a_living_thread_joins(greet):
    link = greet(os.getpid())
    assert (link.pid, link.node) == (os.getpid(), "1")
    link.close()
    os.close(link.lifeline)


@pytest.mark.parametrize("pid", [0, -1])
def test_a_pid_that_names_a_group_is_refused(greet, pid):
    assert greet(pid) is None
