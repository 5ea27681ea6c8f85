"""Finds the operators that exporters spell out in small steps: softmax, norms and activations."""

from __future__ import annotations

import math

import numpy as np

from musasim.ops.dtypes import FLOAT16, FLOAT32, Array, Shape, compute_type, is_float
from musasim.ops.kernels import expr as ex
from musasim.ops.operators.elementwise import ELEMENTWISE, scalar_of
from musasim.ops.operators.reductions import LAYER_NORM, REDUCE, log_softmax, normalize, softmax
from musasim.ops.passes.program import (
    Program,
    arguments,
    cast_source,
    content,
    either_order,
    producer,
    rebuilt,
)
from musasim.ops.registry import Operand
from musasim.ops.values import Step, Value

# Each activation, by the one function in it that is not arithmetic.
_ACTIVATIONS = {"erf": "gelu", "tanh": "gelu_tanh", "sigmoid": "silu"}
_ARITHMETIC = {"operand", "add", "sub", "mul", "div", "square", "neg"}
_SAMPLES = np.concatenate([np.linspace(-6, 6, 49), [-300, -20, 20, 300]]).astype(FLOAT32)
_TOLERANCES = {FLOAT32: 1e-6, FLOAT16: 1e-3}


def recognise(program: Program) -> None:
    program.rewrite(_softmax, _normalisation, cast_in_norm, _scale_and_bias)
    _activations(program)


def _softmax(program: Program, step: Step) -> Operand | None:
    """exp(s) / sum(exp(s)), or s - log(sum(exp(s))), where s is x - max(x) along one axis."""
    result = step.outputs[0]
    if quotient := arguments(result, "div"):
        (shifted,), total = arguments(quotient[0], "exp") or (None,), quotient[1]
    elif (difference := arguments(result, "sub")) and (log := arguments(difference[1], "log")):
        shifted, total = difference[0], log[0]
    else:
        return None
    x, largest = arguments(shifted, "sub") or (None, None)
    summed, axes = _reduction(total, "sum")
    if x is None or len(axes) != 1 or arguments(summed, "exp") != [shifted]:
        return None
    if _reduction(largest, "max") != (x, axes):
        return None
    return softmax(x, axes[0]) if quotient else log_softmax(x, axes[0])


def _normalisation(program: Program, step: Step) -> Operand | None:
    """d / sqrt(mean(d * d) + epsilon), where d is x - mean(x) for a layer norm."""
    result = step.outputs[0]
    for centred, variance_plus in _over_square_root(result):
        for variance, small in either_order(variance_plus, "add"):
            epsilon, (squares, axis) = scalar_of(small), _trailing_mean(variance)
            factors = arguments(squares, "square") or arguments(squares, "mul") or ()
            if epsilon is None or set(factors) != {centred} or centred.shape != result.shape:
                continue
            x, mean = arguments(centred, "sub") or (None, None)
            if x is not None and _trailing_mean(mean) == (x, axis):
                return normalize(x, None, None, axis, epsilon)[0]
            return normalize(centred, None, None, axis, epsilon, rms=True)[0]
    return None


def _over_square_root(value: Value) -> list[tuple[Value, Value]]:
    """Every pair (a, b) for which the value is a / sqrt(b)."""
    if (quotient := arguments(value, "div")) and (root := arguments(quotient[1], "sqrt")):
        return [(quotient[0], root[0])]
    matches = []
    for factor, inverse in either_order(value, "mul"):
        divisors = arguments(inverse, "reciprocal")
        if (quotient := arguments(inverse, "div")) and scalar_of(quotient[0]) == 1:
            divisors = quotient[1:]
        if root := arguments(divisors[0], "sqrt") if divisors else arguments(inverse, "rsqrt"):
            matches.append((factor, root[0]))
    return matches


def _trailing_mean(value: Value | None) -> tuple[Value | None, int]:
    """For a mean over all axes from some axis on: what it is the mean of, and that axis."""
    x, axes = _reduction(value, "mean")
    if x is None or not axes or axes != tuple(range(axes[0], x.ndim)) or not is_float(x.dtype):
        return None, 0
    return x, axes[0]


def _reduction(value: Value | None, kind: str) -> tuple[Value | None, Shape]:
    step = producer(value, REDUCE)
    if step is None or step.attributes["kind"] != kind:
        return None, ()
    return step.operands[0], step.attributes["axes"]


def cast_in_norm(program: Program, step: Step) -> Operand | None:
    """A norm computes in float32, whatever it reads and writes, so it needs no casts round it."""
    result = step.outputs[0]
    if step.operator is LAYER_NORM and len(step.outputs) == 1 and not any(step.inputs[3:]):
        x = cast_source(step.operands[0])
        is_widened = x and compute_type(x.dtype) == step.operands[0].dtype != x.dtype
        return rebuilt(step, [x, *step.inputs[1:]]) if is_widened else None
    norm = producer(cast_source(result), LAYER_NORM)
    if norm and len(norm.outputs) == 1 and program.has_one_user(norm.outputs[0]):
        types = {compute_type(value.dtype) for value in (norm.operands[0], result)}
        rounds_once = FLOAT32 in (norm.outputs[0].dtype, result.dtype) and types == {FLOAT32}
        return rebuilt(norm, norm.inputs, dtype=result.dtype) if rounds_once else None
    return None


def _scale_and_bias(program: Program, step: Step) -> Operand | None:
    for function, slot in (("mul", 1), ("add", 2)):
        for normalised, other in either_order(step.outputs[0], function):
            norm = producer(normalised, LAYER_NORM)
            if norm is None or len(norm.outputs) > 1 or any(norm.inputs[slot:3]):
                continue
            row = normalised.shape[norm.attributes["axis"] :]
            along_rows = other.shape[-len(row) :] == row and other.size == math.prod(row)
            # PyTorch exports a group norm as an instance norm with a scale of 1 and a bias of 0.
            given = content(other) if other.shape == (*normalised.shape[1:2], 1) else None
            if given is not None and normalised.ndim == 3 and (given == (function == "mul")).all():
                return normalised
            if along_rows and other.ndim <= normalised.ndim and program.has_one_user(normalised):
                inputs = [*norm.inputs]
                inputs[slot] = other
                return LAYER_NORM.result(*inputs, **norm.attributes)
    return None


def _activations(program: Program) -> None:
    """Recognise GELU and SiLU by sampling, since exporters order their arithmetic differently.

    A chain of arithmetic around one smooth function is smooth, so samples identify it.
    """
    chains: dict[Value, tuple[Value, Array, frozenset[str]]] = {}
    for step in program.steps():
        result = step.outputs[0]
        if step.operator is not ELEMENTWISE or result.dtype not in _TOLERANCES:
            continue
        expr = step.attributes["expr"]
        functions = frozenset(part.op for part in expr.instructions) - _ARITHMETIC
        varying = [value for value in step.operands if scalar_of(value) is None]
        points = _SAMPLES.astype(result.dtype)
        known = {value: chains.get(value, (value, points, frozenset())) for value in varying}
        roots = {root for root, _, _ in known.values()}
        if len(roots) != 1 or not functions <= _ACTIVATIONS.keys():
            continue
        root = roots.pop()
        samples = expr.evaluate(
            [known[v][1] if v in known else v.numpy().reshape(()) for v in step.operands]
        )
        functions = functions.union(*(used for _, _, used in known.values()))
        if len(functions) == 1 and root.shape == result.shape:
            activation = ex.apply(_ACTIVATIONS[min(functions)], ex.operand(0, result.dtype))
            error = np.abs(samples - activation.evaluate([points]))
            if np.all(error <= _TOLERANCES[result.dtype] * (1 + np.abs(_SAMPLES))):
                replacement = ELEMENTWISE.result(root, expr=activation)
                assert isinstance(replacement, Value)
                program.replace(result, replacement)
                continue
        chains[result] = (root, samples, functions)
