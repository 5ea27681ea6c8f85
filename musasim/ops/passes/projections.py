"""Makes one GEMM of projections that read one tensor, and leaves their biases to attention."""

from __future__ import annotations

import numpy as np

from musasim.ops.dtypes import FLOAT32, INT32, Array
from musasim.ops.kernels.expr import Expr
from musasim.ops.kernels.layout import View, strided
from musasim.ops.kernels.matrix.walk import compacted
from musasim.ops.operators.creation import full
from musasim.ops.operators.decoding import CACHED_ATTENTION
from musasim.ops.operators.elementwise import ELEMENTWISE, cast
from musasim.ops.operators.indexing import gather
from musasim.ops.operators.linear import ATTENTION, MATMUL, epilogue_for
from musasim.ops.operators.movement import CONCAT, concat, reshape, slice_
from musasim.ops.operators.reductions import LAYER_NORM
from musasim.ops.operators.rotary import ROTARY
from musasim.ops.passes.fusion import is_sum_of_operands
from musasim.ops.passes.program import Program, producer, rebuilt
from musasim.ops.passes.views import view_chain
from musasim.ops.passes.weights import is_rms_norm
from musasim.ops.registry import Operand
from musasim.ops.tensor import Storage, Tensor
from musasim.ops.values import Step, Value

# A score that a mask replaces with less than this has no weight, whatever is added to the others.
MAX_MASKED_SCORE = -1e4


def join_gates(program: Program) -> None:
    """A gated MLP's two projections meet in one elementwise step. Decoders have their own way."""
    steps = program.steps()
    if any(step.operator is CACHED_ATTENTION for step in steps):
        return
    for step in steps:
        if step.operator is ELEMENTWISE:
            _join_alike(program, [v for v in step.operands if program.has_one_user(v)])


def join_projections(program: Program) -> None:
    """Queries, keys and values that come from one tensor are slices of one wider product."""
    for step in program.steps():
        if step.operator in (ATTENTION, CACHED_ATTENTION):
            _join_alike(program, [_before_rotation(value) for value in step.operands[:3]])


def _before_rotation(value: Value) -> Value:
    """Looks through a whole or partial rotary embedding, and a norm of each head before it."""
    source = view_chain(value)[0]
    joining = producer(source, CONCAT)
    if not (turning := producer(joining.operands[0] if joining else source, ROTARY)):
        return source
    source = view_chain(turning.operands[0])[0]
    norm = producer(source, LAYER_NORM)
    if norm and is_rms_norm(norm) and len(chain := view_chain(norm.operands[0])) > 1:
        return chain[0]
    return source


def _projection(value: Value) -> Step | None:
    """The product with constant weights and biases that gives a value."""
    step = producer(value, MATMUL)
    if step is None or any(step.inputs[2:4]):
        return None
    _, weights, *extras = step.operands
    by_column = all(e.constant and e.shape[-1:] == (e.size,) == value.shape[-1:] for e in extras)
    return step if weights.constant and weights.ndim == 2 and by_column else None


def _join_alike(program: Program, values: list[Value]) -> None:
    groups: dict[object, dict[Step, None]] = {}
    for projection in filter(None, map(_projection, values)):
        x, weights, *extras = projection.operands
        epilogue: Expr = projection.attributes["epilogue"]
        is_affine = len(extras) < 2 and is_sum_of_operands(epilogue, 1 + len(extras))
        key = x, weights.dtype, epilogue.dtype, is_affine or (epilogue, len(extras))
        groups.setdefault(key, {})[projection] = None
    for group in groups.values():
        if len(group) > 1:
            _join(program, list(group))


def _join(program: Program, projections: list[Step]) -> None:
    """One that lacks the bias of the others, as Whisper's keys do, gets zeros."""
    fullest = max(projections, key=lambda step: len(step.operands))
    extras = (
        concat(
            reshape(step.operands[place], [-1])
            if place < len(step.operands)
            else full(step.outputs[0].shape[-1:], 0, extra.dtype)
            for step in projections
        )
        for place, extra in enumerate(fullest.operands[2:], 2)
    )
    weights = concat([step.operands[1] for step in projections], 1)
    joined = rebuilt(fullest, [fullest.operands[0], weights, None, None, *extras])
    start = 0
    for step in projections:
        result = step.outputs[0]
        program.replace(result, slice_(joined, [start], [start + result.shape[-1]], [-1]))
        start += result.shape[-1]


def defer_biases(program: Program, step: Step) -> Operand | None:
    """Attention adds its inputs' biases, so that the vendor's BLAS needs no pass of its own.

    The values' bias passes through an average unchanged. The keys' adds the same to all of a
    query's scores, which the softmax takes away again.
    """
    if step.operator is not ATTENTION or "biased" in step.attributes:
        return None
    chains = [view_chain(value) for value in step.operands[:3]]
    inside = {step, *(value.step for chain in chains for value in chain[1:])}
    if not only_shifts(step.attributes["scores"]) or not all(
        inside.issuperset(program.users(value)) and value not in program.outputs
        for chain in chains
        for value in chain
    ):
        return None
    biased = {each: None for chain in chains if (each := _biased_projection(chain[0]))}
    biases = []
    for chain in chains:
        bias = full(chain[-1].shape[-1:], 0, FLOAT32)
        if (projection := chain[0].step) in biased:
            if (columns := _columns(chain)) is None:
                return None
            bias = gather(reshape(cast(projection.operands[2], FLOAT32), [-1]), columns)
        biases.append(bias)
    if not biased or any(value in chain for chain in chains for value in step.operands[3:]):
        return None
    for projection in biased:
        plain = epilogue_for(projection.outputs[0].dtype)
        program.replace(
            projection.outputs[0], rebuilt(projection, projection.inputs[:4], epilogue=plain)
        )
    return rebuilt(step, [*step.inputs, biases[0], biases[2]], biased=True)


def _biased_projection(value: Value) -> Step | None:
    step = _projection(value)
    if step is None or len(step.operands) != 3 or step.operands[0].dtype != value.dtype:
        return None
    return step if is_sum_of_operands(step.attributes["epilogue"], 2) else None


def _columns(chain: list[Value]) -> Array | None:
    """The product's column for each element of the last view, if all its rows have the same."""
    width = chain[0].shape[-1]
    view: View | None = View.of(Tensor([width], INT32, Storage(width * INT32.itemsize)))
    view = view and view.broadcast_to(chain[0].shape)
    for value in chain[1:]:
        assert value.step and value.step.operator.view
        view = view and value.step.operator.view(view, **value.step.attributes)
    if (
        view is None
        or not view.size
        or (view := compacted(view)).shape[-2:]
        != (
            1,
            chain[-1].shape[-1],
        )
    ):
        return None
    return strided(np.arange(width, dtype=INT32), view.shape, view.strides, view.offset).copy()


def only_shifts(scores: Expr) -> bool:
    """Whether adding one number to all of a row's products adds one number to all its scores."""
    parts = scores.instructions
    varies: list[bool] = []
    for part in parts:
        varying = [arg for arg in part.args if varies[arg]]
        varies.append(bool(varying) or (part.op, part.value) == ("operand", 0))
        if not varying or part.op in ("add", "sub") or (part.op, part.dtype) == ("cast", FLOAT32):
            continue
        other = parts[
            part.args[-1] if varying[0] != part.args[-1] else part.args[len(part.args) - 2]
        ]
        while other.op == "cast":
            other = parts[other.args[0]]
        if other.op != "constant" or not (
            part.op == "mul"
            or (part.op == "div" and varying[0] == part.args[0])
            or (part.op == "select" and float(other.evaluate([])) <= MAX_MASKED_SCORE)
        ):
            return False
    return True
