"""ONNX's recurrent layers, unrolled: one GEMM for all the inputs, then each time step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from musasim.interface.errors import UnsupportedError, UsageError
from musasim.ops.graph import count_unrolled
from musasim.ops.kernels import expr as ex
from musasim.ops.kernels.expr import Expr
from musasim.ops.limits import MAX_UNROLL
from musasim.ops.operators import creation, indexing, linear, movement, quantization
from musasim.ops.operators import elementwise as each
from musasim.ops.operators.checks import require_choice, require_rank
from musasim.ops.readers.onnx.converters import converts
from musasim.ops.registry import Operand
from musasim.ops.values import Value

Activation: TypeAlias = Callable[[Expr], Expr]
Cell: TypeAlias = Callable[[Operand, Operand], Operand]
"""Takes one time's weighted input and the states, which are stacked with the hidden one first."""

_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_ACTIVATIONS: dict[str, Activation] = {
    **{name: functools.partial(ex.apply, name) for name in ("relu", "sigmoid", "tanh")},
    "hardsigmoid": lambda x: ex.clip(x * 0.2 + 0.5, 0, 1),
}


@converts("RNN")
def _rnn(*inputs: Any, **options: Any) -> list[Operand]:
    def cell(r: Operand, bias: Operand, functions: Sequence[Activation]) -> tuple[Operand, Cell]:
        (f,) = functions
        return _summed(bias), lambda x, h: each.combine(f, each.add(_linear(h, r), x))

    return _layer(cell, ["Tanh"], 1, *inputs, **options)


@converts("GRU")
def _gru(*inputs: Any, linear_before_reset: int = 0, **options: Any) -> list[Operand]:
    def cell(r: Operand, bias: Operand, functions: Sequence[Activation]) -> tuple[Operand, Cell]:
        f, g = (functools.partial(each.combine, function) for function in functions)
        x_bias, h_bias = movement.split(bias, 2)
        biases = movement.split(h_bias, 3)
        r_gates, r_candidate = movement.split(r, [2 * r.shape[1], r.shape[1]])

        def step(x: Operand, h: Operand) -> Operand:
            # In the order update, reset, candidate.
            given = movement.split(x, 3, -1)
            product = _linear(h, r if linear_before_reset else r_gates)
            sums = movement.split(product, 3 if linear_before_reset else 2, -1)
            keep, reset = (f(each.add(each.add(sums[n], biases[n]), given[n])) for n in (0, 1))
            if linear_before_reset:
                recurrent = each.mul(each.add(sums[2], biases[2]), reset)
            else:
                recurrent = _linear(each.mul(h, reset), r_candidate, biases[2])
            candidate = g(each.add(recurrent, given[2]))
            return each.add(each.mul(each.sub(1, keep), candidate), each.mul(keep, h))

        return x_bias, step

    return _layer(cell, ["Sigmoid", "Tanh"], 1, *inputs, **options)


@converts("LSTM")
def _lstm(*inputs: Any, input_forget: int = 0, **options: Any) -> list[Operand]:
    def cell(
        r: Operand, bias: Operand, functions: Sequence[Activation], peepholes: Operand | None = None
    ) -> tuple[Operand, Cell]:
        f, g, h_function = functions
        weights = movement.split(peepholes, 3) if peepholes else []

        def update(is_hidden: Expr, c: Expr, *terms: Expr) -> Expr:
            # In the order input, output, forget, candidate.
            sums = [terms[which] + terms[4 + which] for which in range(4)]

            def gate(which: int, c: Expr) -> Expr:
                return f(sums[which] + terms[8 + which] * c if weights else sums[which])

            keep = ex.constant(1, c.dtype) - gate(0, c) if input_forget else gate(2, c)
            c = keep * c + gate(0, c) * g(sums[3])
            return ex.select(is_hidden, gate(1, c) * h_function(c), c).widened()

        def step(x: Operand, states: Operand) -> Operand:
            """One launch gives both states, after a GEMM that has no epilogue."""
            h, c = movement.split(states, 2)
            terms = *movement.split(_linear(h, r), 4, -1), *movement.split(x, 4, -1), *weights
            return each.combine(update, np.array([[[True]], [[False]]]), c, *terms)

        return _summed(bias), step

    return _layer(cell, ["Sigmoid", "Tanh", "Tanh"], 2, *inputs, **options)


@converts("com.microsoft.DynamicQuantizeLSTM")
def _quantized_lstm(x: Value, w: Value, r: Value, *rest: Any, **options: Any) -> list[Operand]:
    """The weights are transposed. Unlike onnxruntime, we leave the activations as floats."""
    *others, w_scale, w_zero, r_scale, r_zero = rest

    def real(coded: Value, *coding: Value) -> Operand:
        rows = movement.transpose(coded, (0, 2, 1))
        by_row = (movement.reshape(given, (coded.shape[0], -1, 1)) for given in coding)
        scale, zero = (movement.expand(given, (*rows.shape[:2], 1)) for given in by_row)
        return quantization.dequantize(rows, scale, zero, axis=2, block_size=rows.shape[2])

    return _lstm(x, real(w, w_scale, w_zero), real(r, r_scale, r_zero), *others, **options)


def _layer(
    make_cell: Callable[..., tuple[Operand, Cell]],
    default_activations: list[str],
    state_count: int,
    x: Operand,
    w: Operand,
    r: Operand,
    bias: Operand | None = None,
    lengths: Operand | None = None,
    *rest: Operand | None,
    direction: str = "forward",
    layout: int = 0,
    hidden_size: int = 0,
    activations: Sequence[str] = (),
    **unsupported: Any,
) -> list[Operand]:
    """`make_cell` gives the input's bias too. `rest` has the first states, then further weights."""
    require_choice("direction", direction, _BACKWARDS)
    require_rank("its input", x, 3, 3)
    backwards = _BACKWARDS[direction]
    names = activations or default_activations * len(backwards)
    unknown = [name for name in names if name.lower() not in _ACTIVATIONS]
    if unknown or unsupported:
        raise UnsupportedError(f"musasim lacks this layer's {', '.join([*unknown, *unsupported])}")
    functions = [_ACTIVATIONS[name.lower()] for name in names]
    x = movement.transpose(x, (1, 0, 2)) if layout else x
    (times, batch, _), (_, sums, hidden) = x.shape, r.shape
    if not 1 <= times <= MAX_UNROLL:
        raise UsageError(f"its sequence has {times} steps, not 1 to {MAX_UNROLL}")
    count_unrolled(times * len(backwards))
    if hidden_size not in (0, hidden):
        raise UsageError(f"its hidden_size is {hidden_size}, but its weights are {r}")
    bias = bias or creation.full((len(backwards), 2 * sums), 0, x.dtype)
    zeros = creation.full((batch, hidden), 0, x.dtype)
    initial_states, weights = (*rest, None, None)[:state_count], filter(None, rest[state_count:])
    by_direction = [w, r, bias, *weights]
    results = []
    for index, backward in enumerate(backwards):
        own_w, own_r, own_bias, *extras = (indexing.gather(given, index) for given in by_direction)
        own_functions = functions[index * len(default_activations) :][: len(default_activations)]
        x_bias, cell = make_cell(own_r, own_bias, own_functions, *extras)
        states = [indexing.gather(h, index, layout) if h else zeros for h in initial_states]
        results.append(_unrolled(cell, _linear(x, own_w, x_bias), states, lengths, backward))
    sequences, *final_states = zip(*results, strict=True)
    y = movement.stack(sequences, 1)
    y = movement.transpose(y, (2, 0, 1, 3)) if layout else y
    return [y, *(movement.stack(states, layout) for states in final_states)]


def _unrolled(
    cell: Cell, x: Operand, states: list[Operand], lengths: Operand | None, backward: bool
) -> list[Operand]:
    """Every hidden state, then the last states. Past its length, a sequence gives zeros."""
    order = -1 if backward else 1
    stacked, history = movement.stack(states, 0), []
    for time in range(x.shape[0])[::order]:
        new = cell(indexing.gather(x, time), stacked)
        if lengths is None:
            history.append(stacked := new)
        else:
            pick = functools.partial(each.where, each.greater(movement.unsqueeze(lengths, 1), time))
            history.append(pick(new, 0))
            stacked = pick(new, stacked)
    # A plan stores each step's states in their place in the concatenation.
    whole = movement.concat(history[::order])
    hidden = movement.slice_(whole, [0], whole.shape[:1], steps=[len(states)])
    return [hidden, *(indexing.gather(stacked, which) for which in range(len(states)))]


def _summed(biases: Operand) -> Operand:
    return each.add(*movement.split(biases, 2))


def _linear(x: Operand, weights: Operand, bias: Operand | None = None) -> Operand:
    return linear.gemm(x, weights, bias, transpose_b=True)
