"""Runs a float32 model in float16, where that saves time and is safe.

Products take and give float16, and what is computed from their results is stored in float16.
Arithmetic inside a kernel stays in float32, and so do sums, masks and the model's own inputs
and outputs.
"""

from __future__ import annotations

from collections.abc import Sequence

from musasim.ops.dtypes import FLOAT16, FLOAT32
from musasim.ops.kernels import expr as ex
from musasim.ops.kernels.expr import Expr
from musasim.ops.operators import indexing, movement, reductions, sampling, windows
from musasim.ops.operators.elementwise import ELEMENTWISE, cast
from musasim.ops.operators.products import PRODUCTS
from musasim.ops.passes.program import Program
from musasim.ops.registry import Operand
from musasim.ops.values import Step, Value, steps_behind

# These pick among their first input's elements, or average them, so they take it as it comes.
_TYPE_KEEPING = {
    movement.RESHAPE,
    movement.TRANSPOSE,
    movement.SLICE,
    movement.EXPAND,
    movement.TRILU,
    movement.PAD,
    indexing.GATHER,
    indexing.GATHER_ELEMENTS,
    indexing.GATHER_ND,
    indexing.TOP_K,
    indexing.ARG_REDUCE,
    reductions.SOFTMAX,
    sampling.RESIZE,
    windows.POOL,
}
_BOUNDED_REDUCTIONS = ("mean", "max", "min")
LARGE_TABLE = 1 << 16


def in_float16(program: Program) -> Program:
    narrowed: dict[Value, Operand] = {}
    for step in program.steps():
        inputs = [value and narrowed.get(value, value) for value in step.inputs]
        results = _narrow(program, step, inputs)
        narrowed.update(zip(step.outputs, results, strict=True))
        _label(results, step)
    outputs = [cast(narrowed.get(value, value), value.dtype) for value in program.outputs]
    for output, original in zip(outputs, program.outputs, strict=True):
        if original.step is not None:
            _label([output], original.step)
    return Program([value for value in outputs if isinstance(value, Value)])


def round_once(program: Program, step: Step) -> Operand | None:
    """Drop the roundings between the steps that a product's epilogue has taken on."""
    if step.operator not in PRODUCTS:
        return None
    epilogue = step.attributes["epilogue"]
    if (widened := epilogue.widened()) == epilogue:
        return None
    return step.operator.result(*step.inputs, **{**step.attributes, "epilogue": widened})


def _narrow(program: Program, step: Step, inputs: list[Operand | None]) -> Sequence[Operand]:
    operator, attributes = step.operator, dict(step.attributes)
    if operator is ELEMENTWISE:
        expr = _over(attributes["expr"], inputs)
        changed = expr != attributes["expr"]
        if changed and expr.dtype == FLOAT32 and not _needs_range(program, step.outputs[0]):
            expr = ex.cast(expr, FLOAT16)
        return operator.results(*inputs, expr=expr)
    first = step.operands[0] if step.operands else None
    if first is None or first.dtype != FLOAT32:
        return operator.results(*_restored(step, inputs), **attributes)
    if operator in PRODUCTS:
        inputs[:2] = [_half(given) for given in inputs[:2]]
        epilogue = _over(attributes["epilogue"], [None, *inputs[4:]])
        attributes["epilogue"] = ex.cast(epilogue, FLOAT16)
    elif operator is reductions.LAYER_NORM:
        attributes["dtype"] = FLOAT16 if attributes["dtype"] == FLOAT32 else attributes["dtype"]
    elif operator is indexing.GATHER and first.constant and first.size >= LARGE_TABLE:
        inputs[0] = _half(first) if first.ndim == 2 else first
    elif operator is movement.CONCAT and any(g and g.dtype == FLOAT16 for g in inputs):
        inputs = [_half(given) for given in inputs]
    elif operator not in _TYPE_KEEPING and not _is_bounded_reduction(step):
        inputs = _restored(step, inputs)
    return operator.results(*inputs, **attributes)


def _over(expr: Expr, inputs: Sequence[Operand | None]) -> Expr:
    """The same arithmetic, on operands that may have been narrowed."""
    return expr.substitute(
        {
            number: ex.cast(ex.operand(number, given.dtype), expr.operands[number])
            for number, given in enumerate(inputs)
            if given is not None and number in expr.operands
        }
    )


def _needs_range(program: Program, value: Value) -> bool:
    """Squares that are summed and masked scores pass float16's largest value, 65,504."""
    users = program.users(value)
    while len(users) == 1 and users[0].operator is movement.RESHAPE:
        users = program.users(users[0].outputs[0])
    wide = (reductions.REDUCE, reductions.SOFTMAX, reductions.CUMSUM)
    return all(user.operator in wide for user in users)


def _is_bounded_reduction(step: Step) -> bool:
    return step.operator is reductions.REDUCE and step.attributes["kind"] in _BOUNDED_REDUCTIONS


def _half(given: Operand | None) -> Operand | None:
    return given and cast(given, FLOAT16)


def _restored(step: Step, inputs: Sequence[Operand | None]) -> list[Operand | None]:
    pairs = zip(inputs, step.inputs, strict=True)
    return [cast(given, was.dtype) if given and was else None for given, was in pairs]


def _label(results: Sequence[Operand], original: Step) -> None:
    values = [value for value in results if isinstance(value, Value)]
    for step in steps_behind(values, lambda v: v.constant or bool(v.step and v.step.nodes)):
        step.nodes = original.nodes
