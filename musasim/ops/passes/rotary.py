"""Finds rotary embeddings, and fuses them and the heads' norms into attention or one launch."""

from __future__ import annotations

from musasim.ops.dtypes import is_float
from musasim.ops.operators.decoding import CACHED_ATTENTION
from musasim.ops.operators.linear import ATTENTION
from musasim.ops.operators.movement import (
    CONCAT,
    RESHAPE,
    SLICE,
    STRIDED,
    TRANSPOSE,
    concat,
    expand,
    reshape,
    split,
)
from musasim.ops.operators.reductions import LAYER_NORM, REDUCE
from musasim.ops.operators.rotary import ROTARY
from musasim.ops.passes.program import Program, arguments, either_order, producer, rebuilt
from musasim.ops.passes.views import joined_view, view_chain
from musasim.ops.passes.weights import is_rms_norm
from musasim.ops.registry import Operand
from musasim.ops.values import Step, Value


def recognise_rotary(program: Program, step: Step) -> Operand | None:
    """x * cos + concat(-x[half:], x[:half]) * sin, as Hugging Face's models spell it."""
    result = step.outputs[0]
    for straight, crossed in either_order(result, "add"):
        for turned, sin in either_order(crossed, "mul"):
            for x, cos in either_order(straight, "mul"):
                fits = x.shape == result.shape and cos.shape[-1:] == sin.shape[-1:] == x.shape[-1:]
                for interleaved in (False, True):
                    if fits and is_float(x.dtype) and _is_quarter_turn(turned, x, interleaved):
                        return ROTARY.result(x, cos, sin, interleaved=interleaved)
    return None


def _is_quarter_turn(turned: Value, x: Value, interleaved: bool) -> bool:
    """GPT-J pairs neighbours instead: it stacks -x[1::2] and x[::2], and flattens them."""
    joined = producer(_unreshaped(turned), CONCAT)
    if joined is None or len(joined.operands) != 2 or turned.shape != x.shape or x.shape[-1] % 2:
        return False
    *leading, last = map(range, x.shape)
    half = len(last) // 2
    if {part.shape for part in joined.operands} != {(*x.shape[:-1], half, *[1] * interleaved)}:
        return False
    first, low = map(_unreshaped, joined.operands)
    (high,) = arguments(first, "neg") or (None,)
    halves = (last[1::2], last[::2]) if interleaved else (last[half:], last[:half])
    return joined.attributes["axis"] == x.ndim - 1 + interleaved and all(
        (cut := producer(part, SLICE))
        and cut.inputs[0] is x
        and cut.attributes["ranges"] == (*leading, columns)
        for part, columns in zip((high, low), halves, strict=True)
    )


def _unreshaped(value: Value) -> Value:
    return step.operands[0] if (step := producer(value, RESHAPE)) else value


def join_rotations(program: Program) -> None:
    """Queries and keys that lie side by side in one product turn in one launch."""
    for step in program.steps():
        if step.operator is not ATTENTION:
            continue
        q, k = (view_chain(x)[0] for x in step.operands[:2])
        for axis in range(-q.ndim, -1) if q is not k and producer(q, ROTARY, CONCAT) else ():
            if both := _joined(q, k, axis):
                parts = split(both, [q.shape[axis], k.shape[axis]], axis)
                program.replace(q, parts[0])
                program.replace(k, parts[1])
                break


def _joined(x: Value, y: Value, axis: int) -> Operand | None:
    """Their concatenation, by steps that each do the work of one of x's and one of y's."""
    if len({(v.shape[:axis], v.shape[axis + 1 :], v.ndim) for v in (x, y)}) > 1:
        return None
    q, k = (producer(v, ROTARY, CONCAT) for v in (x, y))
    if not q or not k:
        return _side_by_side([x, y], axis)
    if (q.operator, q.attributes, len(q.inputs)) != (k.operator, k.attributes, len(k.inputs)):
        return None
    if q.operator is CONCAT:  # As when only a part of each head turns.
        parts = [_joined(a, b, axis) for a, b in zip(q.operands, k.operands, strict=True)]
        return rebuilt(q, parts) if all(parts) and q.attributes["axis"] == x.ndim - 1 else None
    angles, sources = q.operands[1:], [q.operands[0], k.operands[0]]
    if angles != k.operands[1:] or any(t.ndim >= -axis and t.shape[axis] > 1 for t in angles):
        return None
    if not (norms := _head_norms(*sources)):
        both = _side_by_side(sources, axis)
        return both and rebuilt(q, [both, *angles])
    sources, gains, epsilon = norms
    if not all(g.constant for g in gains) or not (both := _side_by_side(sources, axis)):
        return None
    by_head = concat(
        expand(reshape(gain, [-1]), (v.shape[axis], *[1] * (-axis - 2), gain.size))
        for gain, v in zip(gains, sources, strict=True)
    )
    squares = REDUCE.result(both, axes=(x.ndim - 1,), kind="sum_square", wide=True)
    return rebuilt(q, [both, *angles, by_head, squares], epsilon=epsilon)


def _side_by_side(parts: list[Value], axis: int) -> Value | None:
    """Their concatenation, if it takes no copy."""
    both = joined_view(parts, parts[0].ndim + axis)
    return both if isinstance(both, Value) and producer(both, STRIDED) else None


def fuse_rotary(program: Program, step: Step) -> Operand | None:
    if step.operator is not CACHED_ATTENTION or len(step.inputs) > 4:
        return None
    q, k = (producer(x, ROTARY) for x in step.inputs[:2])
    if not q or not k or q.inputs[1:] != k.inputs[1:] or q.attributes != k.attributes:
        return None
    x, cos, sin = q.operands
    by_token = cos.shape[-2:-1] == x.shape[-2:-1] and cos.size == x.shape[-2] * cos.shape[-1]
    if not by_token or (cos.shape, cos.dtype) != (sin.shape, sin.dtype):
        return None
    if not x.dtype == k.operands[0].dtype == step.operands[2].dtype:
        return None
    return rebuilt(step, [x, k.inputs[0], *step.inputs[2:], cos, sin], **q.attributes)


def fuse_head_norms(program: Program, step: Step) -> Operand | None:
    """Qwen3 normalises each head of the queries and of the keys before it rotates them."""
    if step.operator is not CACHED_ATTENTION or len(step.inputs) != 6:
        return None
    if not (norms := _head_norms(*step.operands[:2])):
        return None
    sources, gains, epsilon = norms
    return rebuilt(step, [*sources, *step.inputs[2:], *gains], epsilon=epsilon)


def _head_norms(*heads: Value) -> tuple[list[Value], list[Value], float] | None:
    """If all come from RMS norms that differ only in their gains: inputs, gains and epsilon."""
    found = [each for each in map(_before_norm, heads) if each]
    gains = [norm.operands[1] for _, norm in found]
    kinds = {(norm.operands[1].dtype, norm.attributes["epsilon"]) for _, norm in found}
    if len(found) < len(heads) or len(kinds) > 1:
        return None
    return [x for x, _ in found if isinstance(x, Value)], gains, kinds.pop()[1]


def _before_norm(heads: Value) -> tuple[Operand, Step] | None:
    """The heads as they would be with no norm, and that norm."""
    if norm := producer(heads, LAYER_NORM):
        x = norm.operands[0]
        return (x, norm) if is_rms_norm(norm) and x.dtype == heads.dtype else None
    view = producer(heads, RESHAPE, TRANSPOSE)
    if view is None or view.operands[0].shape[-1:] != heads.shape[-1:]:
        return None
    if view.operator is TRANSPOSE and view.attributes["perm"][-1] != heads.ndim - 1:
        return None
    found = _before_norm(view.operands[0])
    return found and (rebuilt(view, [found[0]]), found[1])
