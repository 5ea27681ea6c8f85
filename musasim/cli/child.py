"""Runs the user's command as a shell would: it gets our signals, and we give its status."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

# As a shell gives them.
CANNOT_EXECUTE, NOT_FOUND, KILLED_BY_SIGNAL = 126, 127, 128


def run_child(
    command: list[str],
    variables: Mapping[str, str],
    keep_stdout_clear: bool,
    wait: Callable[[subprocess.Popen[bytes]], int],
) -> int:
    output = sys.stderr if keep_stdout_clear else None
    with _signals_passed_on() as pass_on_to:
        try:
            # Descriptors stay open, for make's job server and for launchers such as mpirun.
            child = subprocess.Popen(command, env=variables, stdout=output, close_fds=False)
        except OSError as error:
            print(f"musasim: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
            return NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_EXECUTE
        pass_on_to(child)
        status = wait(child)
    return status if status >= 0 else KILLED_BY_SIGNAL - status


@contextmanager
def _signals_passed_on() -> Iterator[Callable[[subprocess.Popen[bytes]], None]]:
    """The command decides what a signal means. One that comes while it starts is kept for it."""
    child: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def on_signal(number: int, _frame: object) -> None:
        if child is None:
            early.append(number)
        elif number != signal.SIGINT or not os.isatty(0):  # a terminal sends it Ctrl-C itself
            child.send_signal(number)

    def pass_on_to(started: subprocess.Popen[bytes]) -> None:
        nonlocal child
        child = started
        for number in early:
            started.send_signal(number)

    # A signal that we were told to ignore, as by nohup, stays ignored for the command too.
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    heeded = (number for number in numbers if signal.getsignal(number) != signal.SIG_IGN)
    earlier = {number: signal.signal(number, on_signal) for number in heeded}
    try:
        yield pass_on_to
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
