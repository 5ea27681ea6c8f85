"""The steps of one plan, with the pattern matching and rewriting that passes use."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from musasim.interface.errors import UsageError
from musasim.ops.dtypes import Array, is_float
from musasim.ops.kernels import expr as ex
from musasim.ops.operators.elementwise import ELEMENTWISE
from musasim.ops.registry import Operand, Operator
from musasim.ops.values import Step, Value, upstream_steps

Rule: TypeAlias = Callable[["Program", Step], Operand | None]
"""Gives what should take the place of the step's first output, or None to leave it."""


class Program:
    """A private copy of the steps behind some outputs, with equal steps merged.

    Steps on constants are not part of it. A rule builds its replacement by calling operators.
    """

    def __init__(self, results: Iterable[Operand]) -> None:
        outputs = [value for value in results if isinstance(value, Value)]
        copies: dict[Value, Value] = {}
        distinct: dict[object, Step] = {}
        for step in upstream_steps(outputs):
            inputs = [value and copies.get(value, value) for value in step.inputs]
            copy = Step(step.operator, inputs, step.attributes)
            copy.nodes = step.nodes
            copy = distinct.setdefault(copy.key(), copy)
            copies.update(zip(step.outputs, copy.outputs, strict=True))
        self.outputs = [copies.get(value, value) for value in outputs]
        self._users: dict[Value, list[Step]] = {}
        self._live: set[Step] = set()
        self._add_steps(self.outputs)

    def steps(self) -> list[Step]:
        """The steps in topological order."""
        return upstream_steps(self.outputs)

    def users(self, value: Value) -> list[Step]:
        return list(dict.fromkeys(self._users.get(value, ())))

    def has_one_user(self, value: Value) -> bool:
        """Whether the value need never be stored, if its one user computes it instead."""
        return len(self.users(value)) == 1 and value not in self.outputs

    def rewrite(self, *rules: Rule) -> None:
        """Apply the first matching rule to each step in order, and again to its replacement."""
        for step in self.steps():
            current: Step | None = step
            while current is not None and current in self._live:
                results = (rule(self, current) for rule in rules)
                new = next((result for result in results if result is not None), None)
                if new is None:
                    break
                assert isinstance(new, Value)
                self.replace(current.outputs[0], new)
                current = new.step

    def replace(self, old: Value, new: Operand) -> None:
        """`new` must not be computed from `old`. Steps that nothing needs any more are dropped."""
        assert isinstance(new, Value)
        assert (old.shape, old.dtype) == (new.shape, new.dtype), f"{new} cannot replace {old}"
        added = self._add_steps([new])
        for user in self._users.pop(old, ()):
            user.inputs[user.inputs.index(old)] = new
            self._users.setdefault(new, []).append(user)
        self.outputs = [new if value is old else value for value in self.outputs]
        dropped = self._drop_unused(old)
        nodes = tuple(dict.fromkeys(node for step in dropped[::-1] for node in step.nodes))
        # A dropped view may have only finished the work of a node whose own step stays.
        feeding = {value.step for step in added for value in step.operands}.difference(added)
        kept = {node for step in feeding if step for node in step.nodes}
        kept -= {node for step in dropped if not step.operator.view for node in step.nodes}
        for step in added:
            step.nodes = step.nodes or tuple(node for node in nodes if node not in kept) or nodes

    def _add_steps(self, values: Sequence[Value]) -> list[Step]:
        added = upstream_steps(values, lambda value: value.constant or value.step in self._live)
        for step in added:
            self._live.add(step)
            for value in step.operands:
                self._users.setdefault(value, []).append(step)
        return added

    def _drop_unused(self, value: Value) -> list[Step]:
        dropped: list[Step] = []
        pending = [value.step]
        while pending:
            step = pending.pop()
            if step is None or step not in self._live:
                continue
            if any(self._users.get(out) or out in self.outputs for out in step.outputs):
                continue
            self._live.remove(step)
            dropped.append(step)
            for operand in step.operands:
                self._users[operand].remove(step)
                pending.append(operand.step)
        return dropped


def producer(value: Value | None, *operators: Operator) -> Step | None:
    """The step that computes a value at run time, if its operator is one of these."""
    if value is None or value.constant or value.step is None:
        return None
    return value.step if value.step.operator in operators else None


def arguments(value: Value | None, function: str) -> list[Value] | None:
    """If a value is just this elementwise function of other values, those values."""
    if (step := producer(value, ELEMENTWISE)) is None:
        return None
    expr = step.attributes["expr"]
    if expr.op != function or any(arg.op != "operand" for arg in expr.args):
        return None
    return [step.operands[arg.value] for arg in expr.args]


def cast_source(value: Value) -> Value | None:
    """If a value, constant or not, is just floats of another type cast, those floats."""
    if (step := value.step) is None or step.operator is not ELEMENTWISE:
        return None
    source = step.operands[0]
    is_cast = step.attributes["expr"] == ex.cast(ex.operand(0, source.dtype), value.dtype)
    return source if is_cast and is_float(source.dtype) and source.shape == value.shape else None


def content(value: Value) -> Array | None:
    """A constant's values. If its file is missing, a plan that needs it will report that."""
    try:
        return value.numpy() if value.constant else None
    except UsageError:
        return None


def either_order(value: Value | None, function: str) -> list[tuple[Value, Value]]:
    """The arguments of a commutative function, both ways round; or nothing."""
    found = arguments(value, function)
    return [(found[0], found[1]), (found[1], found[0])] if found else []


def rebuilt(step: Step, inputs: Iterable[Operand | None], **changes: Any) -> Operand:
    """The result of the step's operator on other inputs, with some attributes changed."""
    return step.operator.result(*inputs, **{**step.attributes, **changes})
