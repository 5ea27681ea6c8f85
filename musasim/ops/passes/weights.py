"""Gives quantised weights, and all of a decoder's, to the kernels that read them by rows."""

from __future__ import annotations

from musasim.ops.dtypes import BFLOAT16, FLOAT16, FLOAT32
from musasim.ops.kernels import expr as ex
from musasim.ops.kernels.linear.blocks import BLOCK
from musasim.ops.kernels.linear.gemv import GROUP, MAX_FUSED_DEPTH
from musasim.ops.operators.decoding import CACHED_ATTENTION
from musasim.ops.operators.indexing import GATHER
from musasim.ops.operators.linear import MATMUL
from musasim.ops.operators.reductions import LAYER_NORM
from musasim.ops.operators.rotary import ROTARY
from musasim.ops.operators.weights import EMBEDDING, LINEAR
from musasim.ops.passes.program import Program, producer, rebuilt
from musasim.ops.passes.stored_weights import (
    Stored,
    as_floats,
    as_quantized,
    as_quantized_already,
    sources_of,
)
from musasim.ops.registry import Operand
from musasim.ops.values import Step, Value


def store_by_rows(program: Program, bits: int) -> None:
    """With `bits`, float weights are quantised. Those of a decoder's plans come out the same."""
    decodes = any(step.operator is CACHED_ATTENTION for step in program.steps())
    repeated = {step.operands[1] for step in program.steps() if _is_recurrent(program, step)}

    def stored(weights: Value, transposed: bool) -> Stored | None:
        is_matrix = weights.constant and weights.ndim == 2 and weights.size
        if not is_matrix or weights.dtype not in (FLOAT16, BFLOAT16, FLOAT32):
            return None
        sources = sources_of(weights, transposed)
        if already := as_quantized_already(sources):
            return already
        if bits and sources[0].shape[1] >= BLOCK:
            return as_quantized(sources, bits)
        return as_floats(sources, weights.dtype) if decodes or weights in repeated else None

    def matmul(program: Program, step: Step) -> Operand | None:
        if step.operator is not MATMUL or not (found := stored(step.operands[1], True)):
            return None
        inputs = step.inputs[0], None, found.values, found.codings, None, None, *step.inputs[4:]
        return LINEAR.result(*inputs, bits=found.bits, epilogue=step.attributes["epilogue"])

    def embedding(program: Program, step: Step) -> Operand | None:
        if step.operator is not GATHER or step.attributes["axis"] or _has_angles(program, step):
            return None
        table, indices = step.operands
        if not (found := stored(table, False)) or found.values is table:
            return None
        if not found.bits:
            return rebuilt(step, [found.values, indices])
        how = {"bits": found.bits, "depth": table.shape[1], "dtype": table.dtype}
        return EMBEDDING.result(indices, found.values, found.codings, **how)

    program.rewrite(matmul, embedding)
    program.rewrite(_fuse_gate)
    program.rewrite(_fuse_norm)


def _is_recurrent(program: Program, step: Step) -> bool:
    """Whether it is one of several products of 16-bit weights with one vector each."""
    if step.operator is not MATMUL or len(step.operands) != 2:
        return False
    x, weights = step.operands
    return x.size == x.shape[-1] and x.dtype.itemsize == 2 and len(program.users(weights)) > 1


def _has_angles(program: Program, step: Step) -> bool:
    """Rotary embeddings look up their cosines and sines, which are no weights."""
    return any(
        (user.operator in (ROTARY, CACHED_ATTENTION) and user.inputs[0] is not step.outputs[0])
        or (user.operator.view is not None and _has_angles(program, user))
        for user in program.users(step.outputs[0])
    )


def _is_plain_gemv(step: Step) -> bool:
    if step.operator is not LINEAR or step.inputs[1]:
        return False
    x = step.operands[0]
    return x.size == x.shape[-1] <= MAX_FUSED_DEPTH and x.size % GROUP == 0


def _fuse_gate(program: Program, step: Step) -> Operand | None:
    """A gated MLP's two products of one vector, of which one is in the other's epilogue."""
    if not _is_plain_gemv(step) or len(step.inputs) != 7:
        return None
    other = producer(step.inputs[6], LINEAR)
    if not other or len(other.inputs) != 6 or not program.has_one_user(other.outputs[0]):
        return None
    forms = [[x and (x.shape, x.dtype) for x in each.inputs[1:6]] for each in (step, other)]
    same_bits = other.attributes["bits"] == step.attributes["bits"]
    if other.inputs[0] is not step.inputs[0] or forms[0] != forms[1] or not same_bits:
        return None
    second = other.attributes["epilogue"].substitute({0: ex.operand(1, FLOAT32)})
    epilogue = step.attributes["epilogue"].substitute({0: ex.operand(0, FLOAT32), 1: second})
    return rebuilt(step, [*step.inputs[:4], *other.inputs[2:4]], epilogue=epilogue.widened())


def _fuse_norm(program: Program, step: Step) -> Operand | None:
    norm = producer(step.inputs[0], LAYER_NORM) if _is_plain_gemv(step) else None
    if norm is None or not is_rms_norm(norm):
        return None
    return rebuilt(step, [*norm.inputs[:2], *step.inputs[2:]], epsilon=norm.attributes["epsilon"])


def is_rms_norm(norm: Step) -> bool:
    """Along the last axis, with a gain for each place on it and nothing else."""
    x, gain, *others = norm.inputs
    if x is None or gain is None or any(others) or len(norm.outputs) > 1:
        return False
    along_rows = norm.attributes["axis"] == x.ndim - 1 and gain.shape[-1:] == (gain.size,)
    return bool(norm.attributes["rms"]) and along_rows and gain.size == x.shape[-1]
