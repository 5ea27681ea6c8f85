"""The table of what each ONNX operator means in each opset."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from musasim.interface.errors import UsageError
from musasim.ops.limits import LONGEST_LIST
from musasim.ops.values import Value

Meaning: TypeAlias = Callable[..., Any]
"""Takes a node's inputs and its attributes; and, if it names `outputs`, which of those are used."""
SomeMeaning = TypeVar("SomeMeaning", bound=Meaning)

OLDEST_OPSET = 7
NEWEST_OPSET = 29
MEANINGS: defaultdict[str, dict[int, Meaning]] = defaultdict(dict)


def means(*names: str, since: int = 1) -> Callable[[SomeMeaning], SomeMeaning]:
    """Make a function the meaning of operators from an opset on, until a later one is given."""

    def enter(function: SomeMeaning) -> SomeMeaning:
        for name in names:
            MEANINGS[name][since] = function
        return function

    return enter


def find(name: str, opset: int) -> Meaning | None:
    versions = MEANINGS.get(name, {})
    return versions.get(max((since for since in versions if since <= opset), default=0))


def numbers(given: Any) -> Any:
    """An attribute as it is, or the list in an input that has taken an attribute's place."""
    if not isinstance(given, Value):
        return given
    if given.size > LONGEST_LIST:
        raise UsageError(f"a list of {given.size} numbers is past the limit of {LONGEST_LIST}")
    return given.numpy().reshape(-1).tolist()


def number(given: Any) -> Any:
    if isinstance(given, Value) and given.size != 1:
        raise UsageError(f"expected one number, but got {given}")
    return numbers(given)[0] if isinstance(given, Value) else given
