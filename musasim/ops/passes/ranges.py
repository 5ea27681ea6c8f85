"""Finds the values that float16 cannot be trusted to hold, by their sources and by their users."""

from __future__ import annotations

import enum
import functools
import math
import operator
from collections.abc import Iterable, Mapping

import numpy as np

from musasim.interface.errors import UsageError
from musasim.ops.dtypes import FLOAT16, is_float
from musasim.ops.kernels.expr import Expr
from musasim.ops.operators import movement, reductions
from musasim.ops.operators.decoding import CACHED_ATTENTION
from musasim.ops.operators.elementwise import ELEMENTWISE, scalar_of
from musasim.ops.operators.linear import ATTENTION, GEMM_OPERATORS
from musasim.ops.operators.rotary import ROTARY
from musasim.ops.passes.program import Program, producer
from musasim.ops.values import Step, Value, upstream_steps


class Risk(enum.Flag):
    """What a float may hold that float16 would spoil."""

    NONE = 0
    TINY = enum.auto()
    """A floor such as 1e-10, which would become 0."""
    LARGE = enum.auto()
    """A mask such as -1e9, which would overflow, or a position that has been scaled."""
    INTEGER = enum.auto()
    """Integers, which would be rounded past 2,048."""


_LIMITS = np.finfo(FLOAT16)
# The results of these functions fit float16, whatever their arguments.
_BOUNDED_FUNCTIONS = {"sin", "cos", "atan", "tanh", "sigmoid", "erf", "sign", "log", "log1p"}
# After any other function, such as a mask's multiplication, values no longer count as integers.
_INTEGER_PRESERVING = {"cast", "select", "add", "sub", "neg", "abs", "min", "max", "relu"}
_ACTIVATIONS = {"relu", "gelu", "gelu_tanh", "silu", "hardswish"}
_SUMMING = (reductions.REDUCE, reductions.SOFTMAX, reductions.CUMSUM)
PASS_THROUGH = (ELEMENTWISE, *movement.VIEW_OPERATORS, movement.CONCAT, movement.PAD)


def summed_or_final(program: Program) -> set[Value]:
    """The values that reach nothing but sums and softmaxes, and those that end the model.

    Squares and masked scores are among them, even where the mask is an input or a weight.
    """
    summed: set[Value] = set()
    last: set[Value] = set()
    for value in (value for step in reversed(program.steps()) for value in step.outputs):
        users = program.users(value)
        if all(user.operator is movement.RESHAPE and user.outputs[0] in last for user in users):
            last.add(value)
        elif not _is_activation(value) and all(
            user.operator in _SUMMING
            or (user.operator in PASS_THROUGH and user.outputs[0] in summed)
            for user in users
        ):
            summed.add(value)
    return summed | last


def _is_activation(value: Value) -> bool:
    """One that a global pool averages is as safe in float16 as any other."""
    step = producer(value, ELEMENTWISE)
    ops = [part.op for part in step.attributes["expr"].instructions if part.args] if step else []
    return bool(_ACTIVATIONS.intersection(ops[-1:])) or ops[-2:] == ["max", "min"]


class RangeAnalysis:
    """Tracks integers, and scalars that float16 cannot hold, into the values computed from them."""

    def __init__(self) -> None:
        self._found: dict[Value, Risk] = {}

    def of(self, value: Value) -> Risk:
        if value.constant and value not in self._found:
            for step in upstream_steps([value], self._found.__contains__):
                self.visit(step)
            if value.step is None:
                self._found[value] = _of_weight(value)
        return self._found.get(value, Risk.NONE)

    def visit(self, step: Step, added: Risk = Risk.NONE) -> Risk:
        """Record the risk in a step's results. Steps must be visited in topological order."""
        risk = self._propagate(step) | added
        if step.operator is ELEMENTWISE and step.outputs[0].constant:
            # A BatchNorm's epsilon is lost in the weights that it is folded into.
            risk &= ~Risk.TINY
        for value in step.outputs:
            self._found[value] = risk if is_float(value.dtype) else Risk.NONE
        return risk

    def _propagate(self, step: Step) -> Risk:
        attributes = step.attributes
        if step.operator is ELEMENTWISE:
            folded = step.outputs[0].constant
            risks = [self.of(x) if folded else self._of_operand(x) for x in step.operands]
            return _of_expression(attributes["expr"], dict(enumerate(risks)))
        if step.operator in GEMM_OPERATORS:
            extras = {number: self.of(x) for number, x in enumerate(step.inputs[4:], 1) if x}
            return _of_expression(attributes["epilogue"], extras)
        if step.operator is ROTARY:
            return self.of(step.operands[0])
        if step.operator in (ATTENTION, CACHED_ATTENTION):
            return _any(map(self.of, step.operands[:3]))
        if step.operator is reductions.LAYER_NORM:
            return Risk.NONE
        if step.operator is reductions.SOFTMAX and not attributes["log"]:
            return Risk.NONE
        filler = _of_number(attributes["value"]) if step.operator is movement.PAD else Risk.NONE
        return _any(map(self.of, step.operands)) | filler

    def _of_operand(self, value: Value) -> Risk:
        """Judge a scalar by its value, since an attention's scale is computed from an extent."""
        number = scalar_of(value)
        return self.of(value) if number is None else _of_number(number)


def _of_expression(expr: Expr, operands: Mapping[int, Risk]) -> Risk:
    risks: list[Risk] = []
    for part in expr.instructions:
        risk = _any(risks[arg] for arg in part.args)
        if not is_float(part.dtype) or part.op in _BOUNDED_FUNCTIONS:
            risk = Risk.NONE
        elif part.op == "operand":
            risk = operands.get(part.value, Risk.NONE)
        elif part.op == "constant":
            risk = _of_number(float(part.evaluate([])))
        elif part.op == "cast" and not is_float(source := expr.instructions[part.args[0]].dtype):
            risk = Risk.INTEGER if source.itemsize > 1 else Risk.NONE
        elif Risk.INTEGER in risk and part.op not in _INTEGER_PRESERVING:
            risk = risk & ~Risk.INTEGER | Risk.LARGE
        risks.append(risk)
    return risks[-1]


def _of_weight(value: Value) -> Risk:
    """Only scalars are read, since a timing-only plan must work without the weights."""
    try:
        number = scalar_of(value) if is_float(value.dtype) else None
    except UsageError:
        return Risk.NONE  # Its file is missing, which a plan that needs it will report.
    return _of_number(number or 0)


def _of_number(number: float) -> Risk:
    if 0 < abs(number) < float(_LIMITS.smallest_normal):
        return Risk.TINY
    return Risk.LARGE if float(_LIMITS.max) < abs(number) < math.inf else Risk.NONE


def _any(risks: Iterable[Risk]) -> Risk:
    return functools.reduce(operator.or_, risks, Risk.NONE)
