"""Runs a float32 model in float16 or bfloat16, where that saves time and is safe.

GEMMs take and give the narrow type, and what is computed from their results is stored in it.
Arithmetic inside a kernel stays in float32, and so do the model's own inputs and outputs, and
the values that `ranges` finds.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from musasim.ops.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from musasim.ops.kernels import expr as ex
from musasim.ops.kernels.expr import Expr
from musasim.ops.operators import indexing, movement, reductions, sampling, windows
from musasim.ops.operators.decoding import CACHED_ATTENTION
from musasim.ops.operators.elementwise import ELEMENTWISE, cast
from musasim.ops.operators.experts import EXPERTS
from musasim.ops.operators.linear import ATTENTION, GEMM_OPERATORS, MATMUL
from musasim.ops.operators.rotary import ROTARY
from musasim.ops.passes.program import Program, rebuilt
from musasim.ops.passes.ranges import RangeAnalysis, Risk, summed_or_final
from musasim.ops.registry import Operand
from musasim.ops.values import Step, Value, attribute_to_nodes

# These pick among their first input's elements, average them or turn them, so they keep its type.
_TYPE_PRESERVING = {
    *movement.VIEW_OPERATORS,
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
    ROTARY,
}
_BOUNDED_REDUCTIONS = ("mean", "max", "min")
MIN_FLOAT16_TABLE_SIZE = 1 << 16


class Precision(NamedTuple):
    """The type that a float32 model's GEMMs run in, and the bits of their weights if quantised."""

    dtype: DType = FLOAT32
    bits: int = 0


PRECISIONS = {
    "fp32": Precision(),
    "fp16": Precision(FLOAT16),
    "bf16": Precision(BFLOAT16),
    "int8": Precision(FLOAT16, 8),
    "int4": Precision(FLOAT16, 4),
}


def in_16_bits(program: Program, narrow: DType) -> Program:
    narrowed: dict[Value, Operand] = {}
    risks, summed = RangeAnalysis(), summed_or_final(program)
    for step in program.steps():
        inputs = [value and narrowed.get(value, value) for value in step.inputs]
        if _multiplies_in_float32(step, inputs, risks):
            risks.visit(step, Risk.LARGE)
            results = step.operator.results(*_cast_back(step, inputs), **step.attributes)
        else:
            at_risk = bool(risks.visit(step))
            results = _narrow(step, inputs, narrow, at_risk, step.outputs[0] in summed)
        narrowed.update(zip(step.outputs, results, strict=True))
        attribute_to_nodes(results, step.nodes)
    outputs = [cast(narrowed.get(value, value), value.dtype) for value in program.outputs]
    for output, original in zip(outputs, program.outputs, strict=True):
        if original.step is not None:
            attribute_to_nodes([output], original.step.nodes)
    return Program(outputs)


def round_once(program: Program, step: Step) -> Operand | None:
    """Drop the roundings between fused steps, where an overflow could not be seen."""
    if step.operator not in (ELEMENTWISE, *GEMM_OPERATORS):
        return None
    key = "expr" if step.operator is ELEMENTWISE else "epilogue"
    if (widened := step.attributes[key].widened()) == step.attributes[key]:
        return None
    return rebuilt(step, step.inputs, **{key: widened})


def _multiplies_in_float32(
    step: Step, inputs: Sequence[Operand | None], risks: RangeAnalysis
) -> bool:
    """Integers must stay exact. An outer product, as of rotary angles, has no sums to speed up."""
    if step.operator not in GEMM_OPERATORS:
        return False
    factors = step.operands[:2]
    is_outer = step.operator is MATMUL and factors[0].shape[-1] == 1
    unrounded = all(given and given.dtype == FLOAT32 for given in inputs[:2])
    return (is_outer and unrounded) or any(Risk.INTEGER in risks.of(factor) for factor in factors)


def _narrow(
    step: Step, inputs: list[Operand | None], narrow: DType, at_risk: bool, summed: bool
) -> Sequence[Operand]:
    def narrowed(given: Operand | None) -> Operand | None:
        return given and cast(given, narrow)

    operator, attributes = step.operator, dict(step.attributes)
    if operator is ELEMENTWISE:
        expr = with_operand_types(attributes["expr"], inputs)
        changed = expr != attributes["expr"]
        if changed and expr.dtype == FLOAT32 and not (at_risk or summed):
            expr = ex.cast(expr, narrow)
        return operator.results(*inputs, expr=expr)
    first = step.operands[0] if step.operands else None
    if first is None or first.dtype != FLOAT32:
        return operator.results(*_cast_back(step, inputs), **attributes)
    if operator in GEMM_OPERATORS:
        inputs[:2] = [narrowed(given) for given in inputs[:2]]
        epilogue = with_operand_types(attributes["epilogue"], [None, *inputs[4:]])
        attributes["epilogue"] = epilogue if at_risk else ex.cast(epilogue, narrow)
    elif operator is reductions.LAYER_NORM:
        attributes["dtype"] = narrow if attributes["dtype"] == FLOAT32 else attributes["dtype"]
    elif operator is EXPERTS:
        inputs[:2] = narrowed(inputs[0]), inputs[1] if attributes["bits"] else narrowed(inputs[1])
        attributes["epilogue"] = ex.cast(attributes["epilogue"], narrow)
    elif operator is CACHED_ATTENTION:
        inputs[:3] = map(narrowed, inputs[:3])
    elif at_risk:
        inputs = _cast_back(step, inputs)
    elif operator is ATTENTION:
        inputs = [*map(narrowed, inputs[:3]), *_cast_back(step, inputs)[3:]]
        attributes["dtype"] = narrow
    elif operator is indexing.GATHER and first.constant and first.size >= MIN_FLOAT16_TABLE_SIZE:
        inputs[0] = narrowed(first) if first.ndim == 2 else first
    elif operator is movement.CONCAT and any(g and g.dtype == narrow for g in inputs):
        mixed = any(given and given.dtype == FLOAT32 for given in inputs)
        inputs = _cast_back(step, inputs) if mixed and summed else [narrowed(g) for g in inputs]
    elif operator is reductions.REDUCE and (summed or not _is_bounded_reduction(step)):
        attributes["wide"] = True
    elif operator not in _TYPE_PRESERVING and not _is_bounded_reduction(step):
        inputs = _cast_back(step, inputs)
    return operator.results(*inputs, **attributes)


def with_operand_types(expr: Expr, inputs: Sequence[Operand | None]) -> Expr:
    """The same arithmetic, on operands that may have been narrowed."""
    return expr.substitute(
        {
            number: ex.cast(ex.operand(number, given.dtype), expr.operands[number])
            for number, given in enumerate(inputs)
            if given is not None and number in expr.operands
        }
    )


def _is_bounded_reduction(step: Step) -> bool:
    return step.operator is reductions.REDUCE and step.attributes["kind"] in _BOUNDED_REDUCTIONS


def _cast_back(step: Step, inputs: Sequence[Operand | None]) -> list[Operand | None]:
    pairs = zip(inputs, step.inputs, strict=True)
    return [cast(given, was.dtype) if given and was else None for given, was in pairs]
