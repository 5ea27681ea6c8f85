"""Checks of arguments, and the parts of their messages."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import functools
import math
import operator
import os
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any, TypeVar

from musasim.interface.errors import CheckError, UsageError

Record = TypeVar("Record", bound=type)
MAX_SECONDS = 2**32
"""Seconds that a sleep or a pattern may last."""
_NOT_THE_USERS = (__file__.rsplit(os.sep, 1)[0] + os.sep, contextlib.__file__)


def user_line(frame: FrameType | None = None) -> str:
    """`file:line` of the innermost caller outside this package."""
    frame = frame or sys._getframe(1)
    while (file := frame.f_code.co_filename).startswith(_NOT_THE_USERS) and frame.f_back:
        frame = frame.f_back
    return f"{file}:{frame.f_lineno}"


def misuse(check: str, message: str, line: str | None = None) -> CheckError:
    """A failed check, blamed on `line`, or else on the user's current one."""
    return CheckError(f"{line or user_line()}: {check}: {message}", check)


def suggestion(name: str, choices: Iterable[str]) -> str:
    """The sentence that follows "unknown X": the nearest choice, or else the choices."""
    known = list(choices)
    folded = {choice.casefold(): choice for choice in known}
    typed = str(name).casefold()
    if near := difflib.get_close_matches(typed, folded, cutoff=0.5):
        # Of equally near ones, the first letters are the least likely to be mistyped.
        nearest = max(
            near,
            key=lambda one: (
                difflib.SequenceMatcher(None, one, typed).ratio(),
                len(os.path.commonprefix([one, typed])),  # noqa: RUF071 - these are not paths
            ),
        )
        return f"Did you mean {folded[nearest]!r}?"
    shown = ", ".join(known[:12]) + (", ..." if len(known) > 12 else "")
    return f"Choose from: {shown}." if known else "There is none to choose from."


def shown(value: object) -> str:
    """A value for a message. Python refuses to print an integer of thousands of digits."""
    if isinstance(value, int) and value.bit_length() > 256:
        return f"a number of {value.bit_length()} bits"
    return repr(value)


def require_names(what: str, names: Iterable[str], known: Iterable[str]) -> None:
    """Refuse a name that is not among the known ones, with the nearest that is."""
    known = list(known)
    for name in names:
        if name not in known:
            raise UsageError(f"unknown {what} {name!r}. {suggestion(name, known)}")


def suggests_fields(record: Record) -> Record:
    """Makes a dataclass answer a misspelt keyword with its nearest field."""
    initialise = vars(record)["__init__"]
    fields = [field.name for field in dataclasses.fields(record)]

    @functools.wraps(initialise)
    def checked(self: object, *values: Any, **named: Any) -> None:
        try:
            initialise(self, *values, **named)
        except TypeError:
            require_names(f"{record.__name__} field", named, fields)
            raise

    record.__init__ = checked  # type: ignore[misc]
    return record


def require_range(what: str, value: int, low: int, high: int) -> None:
    """Refuse anything but a whole number from `low` to `high`."""
    if not hasattr(value, "__index__") or not low <= value <= high:
        raise UsageError(f"{what} must be a whole number from {low} to {high}, not {shown(value)}")


def require_type(what: str, value: object, kind: type, fix: str = "") -> None:
    if not isinstance(value, kind):
        got = "None" if value is None else type(value).__name__
        raise UsageError(f"{what} must be of type {kind.__name__}, not {got}{fix and '; '}{fix}")


def require_callable(what: str, value: object) -> None:
    if not callable(value):
        raise UsageError(f"{what} must be a function, not {value!r}; pass it without calling it")


def as_seconds(what: str, value: float, most: float = math.inf) -> float:
    """A time as a plain float: a NumPy float32 would take a clock down to its own precision."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if 0 <= value <= most:
            return float(value)
    limit = f", up to {most}" if most < math.inf else ""
    raise UsageError(f"{what} is zero or more seconds{limit}, not {shown(value)}")


def byte_range(index: slice, nbytes: int, owner: object) -> tuple[int, int]:
    """The offset and length of a slice. Unlike a list's, it is never clipped to fit."""
    if not isinstance(index, slice) or index.step not in (None, 1):
        raise UsageError(f"take a range of bytes from {owner}, as in [start:stop]")
    try:
        start = 0 if index.start is None else operator.index(index.start)
        stop = nbytes if index.stop is None else operator.index(index.stop)
    except TypeError:
        raise UsageError(
            f"a range of bytes has whole ends, not {index.start!r} and {index.stop!r}"
        ) from None
    if not 0 <= start <= stop <= nbytes:
        raise misuse("out of bounds", f"bytes {start} to {stop} lie outside {owner}")
    return start, stop - start
