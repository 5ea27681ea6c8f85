"""Operator fusion, which keeps intermediate results out of device memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from musasim.ops.dtypes import BFLOAT16, FLOAT32, compute_type, is_float
from musasim.ops.kernels import expr as ex
from musasim.ops.kernels.expr import Expr
from musasim.ops.operators.elementwise import ELEMENTWISE, cast, scalar_of
from musasim.ops.operators.linear import (
    CONV,
    GEMM_OPERATORS,
    MATMUL,
    can_fuse_epilogue,
    operations_of,
)
from musasim.ops.operators.movement import RESHAPE, reshape
from musasim.ops.passes.program import Program, cast_source, producer, rebuilt
from musasim.ops.passes.views import view_chain, viewed_as
from musasim.ops.registry import Operand
from musasim.ops.values import Step, Value

MAX_OPERANDS = 10
MAX_EXPRESSION_LENGTH = 64
# A broadcast result is computed again for every copy, which pays only for a short expression.
MAX_RECOMPUTED_OPERATIONS = 4
# A shallower GEMM is bound by memory, where our own kernel beats the library and a second pass.
MIN_ROUNDED_DEPTH = 192
_KEEP_INFINITIES = {"add", "sub", "mul", "neg", "gelu", "gelu_tanh", "silu", "hardswish"}


def fuse_elementwise(program: Program, step: Step) -> Operand | None:
    if step.operator is not ELEMENTWISE:
        return None
    for value in step.operands:
        inner = producer(value, ELEMENTWISE)
        if inner is None or not (program.has_one_user(value) or _is_outer(inner)):
            continue
        is_broadcast = value.size < step.outputs[0].size
        if is_broadcast and inner.attributes["expr"].operations > MAX_RECOMPUTED_OPERATIONS:
            continue
        expr, operands = _inlined(step, value, inner.attributes["expr"], inner.operands)
        if len(operands) <= MAX_OPERANDS and len(expr.instructions) <= MAX_EXPRESSION_LENGTH:
            return ELEMENTWISE.result(*operands, expr=expr)
    return None


def inline_scalars(program: Program, step: Step) -> Operand | None:
    """Compile in round numbers. Others stay operands, so that layers can share their kernels."""
    if step.operator is not ELEMENTWISE:
        return None
    literals = {
        value: ex.constant(value.numpy().reshape(()), value.dtype)
        for value in step.operands
        if _is_inlinable(value)
    }
    operands = [value for value in step.operands if value not in literals]
    if not literals or not operands:
        return None
    expr = renumbered(step.attributes["expr"], step.operands, operands, literals)
    return reshape(ELEMENTWISE.result(*operands, expr=expr), step.outputs[0].shape)


def hoist_over_reshape(program: Program, step: Step) -> Operand | None:
    """Do elementwise work before a reshape, if the step before the reshape can take it on."""
    if step.operator is not ELEMENTWISE:
        return None
    result = step.outputs[0]
    for value in step.operands:
        reshaping = producer(value, RESHAPE)
        if reshaping is None or value.shape != result.shape or not program.has_one_user(value):
            continue
        source = reshaping.operands[0]
        if not producer(source, ELEMENTWISE, *GEMM_OPERATORS) or not program.has_one_user(source):
            continue
        moved = [
            source if other is value else _reshaped_alike(other, result.shape, source.shape)
            for other in step.operands
        ]
        if all(other is not None for other in moved):
            return reshape(rebuilt(step, moved), result.shape)
    return None


def narrow_early(program: Program, step: Step) -> Operand | None:
    """A cast to fewer bits goes before views, into the elementwise step that computes them."""
    result = step.outputs[0]
    chain = view_chain(cast_source(result) or result)
    source = chain[0]
    if len(chain) < 2 or source.nbytes <= result.nbytes or source.size != result.size:
        return None
    if not producer(source, ELEMENTWISE) or not all(map(program.has_one_user, chain)):
        return None
    return viewed_as(cast(source, result.dtype), chain)


def fuse_epilogue(program: Program, step: Step) -> Operand | None:
    """Fuse a bias, a residual or an activation into a GEMM's or a convolution's epilogue."""
    if step.operator is not ELEMENTWISE:
        return None
    for value in step.operands:
        gemm = producer(value, *GEMM_OPERATORS)
        if not gemm or value.shape != step.outputs[0].shape or not program.has_one_user(value):
            continue
        epilogue = gemm.attributes["epilogue"]
        accumulator, extras = Value((), epilogue.operands[0]), filter(None, gemm.inputs[4:])
        expr, operands = _inlined(step, value, epilogue, [accumulator, *extras])
        if 0 in expr.operands and can_fuse_epilogue(expr, operands[1:]):
            return rebuilt(gemm, [*gemm.inputs[:4], *operands[1:]], epilogue=expr)
    return None


def round_sums(program: Program, step: Step, *, narrowed: bool) -> Operand | None:
    """Let a deep GEMM's epilogue take 16-bit sums, which the vendor's BLAS can leave in place.

    A model of 16-bit floats may round them anyway. In one that was `narrowed`, a sum that overflows
    must show in the result, or else make no difference to it.
    """
    if step.operator not in (MATMUL, CONV):
        return None
    a, epilogue = step.operands[0], step.attributes["epilogue"]
    wide, result = compute_type(a.dtype), step.outputs[0]
    if wide == a.dtype or epilogue.operands.get(0) != wide or result.dtype != a.dtype:
        return None
    is_deep = (operations_of(step) or 0) >= 2 * MIN_ROUNDED_DEPTH * result.size
    parts = epilogue.instructions
    functions = {part.op for part in parts} - {"operand", "constant", "cast"}
    if narrowed:
        is_safe = functions <= _KEEP_INFINITIES or functions <= {"add", "relu"}
    else:
        sums = parts.index(ex.operand(0, wide).instructions[0])
        is_safe = all((p.op, p.dtype) == ("cast", a.dtype) for p in parts if sums in p.args)
    if not (is_deep and functions and is_safe):
        return None
    rounded = epilogue.substitute({0: ex.cast(ex.operand(0, a.dtype), wide)})
    return rebuilt(step, step.inputs, epilogue=rounded)


def is_sum_of_operands(expr: Expr, count: int) -> bool:
    """Whether it adds that many floats, each once, rounding to nothing but its own type."""
    types = expr.dtype, compute_type(expr.dtype)
    ops = [part.op for part in expr.instructions if part.dtype in types]
    is_all = len(ops) == len(expr.instructions) and set(ops) <= {"operand", "add", "cast"}
    return is_all and is_float(expr.dtype) and ops.count("add") + 1 == ops.count("operand") == count


def renumbered(
    expr: Expr, old: Sequence[Value], new: Sequence[Value], given: dict[Value, Expr] | None = None
) -> Expr:
    """An expression over the operands `old`, as one over `new` and the `given` expressions."""
    given = given or {}
    return expr.substitute(
        {
            number: given[value] if value in given else ex.operand(new.index(value), value.dtype)
            for number, value in enumerate(old)
        }
    )


def _is_outer(step: Step) -> bool:
    """Whether each user had better compute it again, as a causal mask with padding in it."""
    varying = (x for x in step.operands if not x.constant)
    is_small = all(x.size < step.outputs[0].size and x.dtype.itemsize <= 4 for x in varying)
    return is_small and step.attributes["expr"].operations <= MAX_RECOMPUTED_OPERATIONS


def _inlined(step: Step, value: Value, expr: Expr, inputs: list[Value]) -> tuple[Expr, list[Value]]:
    """An elementwise step's expression and operands, with `value` replaced by `expr(inputs)`."""
    operands = list(dict.fromkeys([*inputs, *(x for x in step.operands if x is not value)]))
    computed = {value: renumbered(expr, inputs, operands)}
    return renumbered(step.attributes["expr"], step.operands, operands, computed), operands


def _is_inlinable(value: Value) -> bool:
    number = scalar_of(value)
    if number is None or not is_float(value.dtype):
        return number in (-1, 0, 1)
    with np.errstate(over="ignore"):
        short = float(np.array(number).astype(FLOAT32).astype(BFLOAT16))
    # A larger whole number is likely to be an extent, which changes with the model's input.
    return short == number and (abs(number) <= 8 or math.isinf(number))


def _reshaped_alike(value: Value, old: Sequence[int], new: Sequence[int]) -> Operand | None:
    """Reshape `value` to broadcast to `new` as it does to `old`, or return None if none does."""
    if value.size == 1:
        return reshape(value, ())
    if value.size == math.prod(old):
        return reshape(value, new)
    aligned = (*[1] * (len(old) - value.ndim), *value.shape)
    varying = [axis for axis, extent in enumerate(aligned) if extent != 1]
    if len(varying) != 1:
        return None
    before = math.prod(old[: varying[0]])
    for axis, extent in enumerate(new):
        if extent == value.size and math.prod(new[:axis]) == before:
            return reshape(value, (extent, *[1] * (len(new) - axis - 1)))
    return None
