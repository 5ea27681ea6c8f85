"""Finds rotary embeddings, and fuses them and the heads' norms into attention over a cache."""

from __future__ import annotations

from musasim.ops.dtypes import is_float
from musasim.ops.operators.decoding import CACHED_ATTENTION
from musasim.ops.operators.linear import ATTENTION
from musasim.ops.operators.movement import CONCAT, RESHAPE, SLICE, TRANSPOSE, split
from musasim.ops.operators.reductions import LAYER_NORM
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
                if fits and is_float(x.dtype) and _is_half_turn(turned, x):
                    return ROTARY.result(x, cos, sin, interleaved=False)
    return None


def _is_half_turn(turned: Value, x: Value) -> bool:
    joined = producer(turned, CONCAT)
    if joined is None or len(joined.operands) != 2 or turned.shape != x.shape or x.shape[-1] % 2:
        return False
    (high,), low = arguments(joined.operands[0], "neg") or (None,), joined.operands[1]
    *leading, last = map(range, x.shape)
    halves = (high, last[len(last) // 2 :]), (low, last[: len(last) // 2])
    return all(
        (cut := producer(half, SLICE))
        and cut.inputs[0] is x
        and cut.attributes["ranges"] == (*leading, columns)
        for half, columns in halves
    )


def join_rotations(program: Program) -> None:
    """Queries and keys that lie side by side in one product turn in one launch."""
    for step in program.steps():
        if step.operator is not ATTENTION:
            continue
        q, k = (producer(view_chain(x)[0], ROTARY) for x in step.operands[:2])
        if not q or not k or q is k or (q.inputs[1:], q.attributes) != (k.inputs[1:], k.attributes):
            continue
        x, y = q.operands[0], k.operands[0]
        for axis in range(-x.ndim, -1):
            by_head = any(t.ndim >= -axis and t.shape[axis] > 1 for t in q.operands[1:])
            alike = len({(v.shape[:axis], v.shape[axis + 1 :]) for v in (x, y)}) == 1
            if alike and not by_head and (both := joined_view([x, y], x.ndim + axis)):
                turned = rebuilt(q, [both, *q.inputs[1:]])
                parts = split(turned, [x.shape[axis], y.shape[axis]], axis)
                program.replace(q.outputs[0], parts[0])
                program.replace(k.outputs[0], parts[1])
                break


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
    q, k = map(_before_norm, step.operands[:2])
    if not q or not k:
        return None
    gains, epsilon = [q[1].operands[1], k[1].operands[1]], q[1].attributes["epsilon"]
    if gains[0].dtype != gains[1].dtype or k[1].attributes["epsilon"] != epsilon:
        return None
    return rebuilt(step, [q[0], k[0], *step.inputs[2:], *gains], epsilon=epsilon)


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
