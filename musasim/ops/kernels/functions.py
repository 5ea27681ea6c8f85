"""The elementwise functions: each in device source and in NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from musasim.ops.dtypes import Array

FLOATS = "f"
INTEGERS = "iu"
NUMBERS = "fiu"
BOOLEANS = "b"
ANY = "fiub"


@dataclass(frozen=True)
class Function:
    kinds: str
    """The kinds of type that it takes, in NumPy's letters. All its arguments have one type."""
    source: str
    """Of `{a}` and `{b}`, whose type is `{T}`; `{f}` is the suffix of C's function for it."""
    twin: Callable[..., Any]
    operations: int = 1
    """Roughly, the instructions that a GPU spends on it."""
    is_test: bool = False
    """Whether it gives a bool, and not its arguments' type."""
    quick: str = ""
    """Source in float32 for an expression that ends in 16 bits, which may be less exact."""

    @property
    def arity(self) -> int:
        return 2 if "{b}" in self.source else 1


def _special(name: str) -> Callable[[Array], Any]:
    def twin(x: Array) -> Any:
        from scipy import special

        return getattr(special, name)(x)

    return twin


def _from_libm(name: str, twin: Callable[..., Any], operations: int) -> Function:
    return Function(FLOATS, name + "{f}({a})", twin, operations)


def _rounding(name: str, twin: Callable[..., Any]) -> Function:
    source = "Limits<{T}>::is_float ? {T}(" + name + "{f}({a})) : {a}"
    return Function(NUMBERS, source, lambda x: twin(x) if x.dtype.kind == "f" else x)


def _test(kinds: str, source: str, twin: Callable[..., Any]) -> Function:
    return Function(kinds, source, twin, is_test=True)


def _round_away(x: Array) -> Any:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _sigmoid(x: Array) -> Any:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def _gelu(x: Array) -> Any:
    return 0.5 * x * (1 + _special("erf")(x * math.sqrt(0.5)))


def _gelu_tanh(x: Array) -> Any:
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _floor_divide(a: Array, b: Array) -> Any:
    return np.floor(a / b) if a.dtype.kind == "f" else a // b


def _power(base: Array, exponent: Array) -> Any:
    if base.dtype.kind != "i":
        return np.power(base, exponent)
    # NumPy refuses negative exponents, whose powers truncate to 0 unless the base is 1 or -1.
    negative = exponent < 0
    return np.power(base, np.where(negative, exponent & 1, exponent)) * (
        ~negative | (np.abs(base) == 1)
    )


FUNCTIONS: dict[str, Function] = {
    "abs": Function(NUMBERS, "absolute({a})", np.abs),
    "neg": Function(NUMBERS, "-wrapping({a})", np.negative),
    "sign": Function(NUMBERS, "sign_of({a})", np.sign, 2),
    "square": Function(NUMBERS, "wrapping({a}) * wrapping({a})", np.square),
    "relu": Function(NUMBERS, "maximum({a}, {T}(0))", lambda x: np.maximum(x, 0)),
    "floor": _rounding("floor", np.floor),
    "ceil": _rounding("ceil", np.ceil),
    "round": _rounding("rint", np.rint),
    "round_away": _rounding("round", _round_away),
    "reciprocal": Function(FLOATS, "{T}(1) / {a}", np.reciprocal, 8),
    "sqrt": _from_libm("sqrt", np.sqrt, 8),
    "rsqrt": Function(FLOATS, "{T}(1) / sqrt{f}({a})", lambda x: 1 / np.sqrt(x), 16),
    "exp": _from_libm("exp", np.exp, 8),
    "expm1": _from_libm("expm1", np.expm1, 20),
    "log": _from_libm("log", np.log, 20),
    "log1p": _from_libm("log1p", np.log1p, 24),
    "sin": _from_libm("sin", np.sin, 20),
    "cos": _from_libm("cos", np.cos, 20),
    "tan": _from_libm("tan", np.tan, 24),
    "asin": _from_libm("asin", np.arcsin, 24),
    "acos": _from_libm("acos", np.arccos, 24),
    "atan": _from_libm("atan", np.arctan, 24),
    "sinh": _from_libm("sinh", np.sinh, 20),
    "cosh": _from_libm("cosh", np.cosh, 16),
    "tanh": _from_libm("tanh", np.tanh, 16),
    "asinh": _from_libm("asinh", np.arcsinh, 40),
    "acosh": _from_libm("acosh", np.arccosh, 40),
    "atanh": _from_libm("atanh", np.arctanh, 32),
    "erf": _from_libm("erf", _special("erf"), 24),
    "erfc": _from_libm("erfc", _special("erfc"), 40),
    "erfinv": _from_libm("erfinv", _special("erfinv"), 32),
    "sigmoid": Function(FLOATS, "sigmoid({a})", _sigmoid, 20, quick="quick_sigmoid({a})"),
    "silu": Function(
        FLOATS,
        "{a} * sigmoid({a})",
        lambda x: x * _sigmoid(x),
        21,
        quick="{a} * quick_sigmoid({a})",
    ),
    "softplus": Function(
        FLOATS,
        "maximum({a}, {T}(0)) + log1p{f}(exp{f}(-absolute({a})))",
        lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))),
        36,
    ),
    "hardswish": Function(
        FLOATS,
        "{a} * minimum(maximum({a} * {T}(1.0 / 6) + {T}(0.5), {T}(0)), {T}(1))",
        lambda x: x * np.clip(x * (1 / 6) + 0.5, 0, 1),
        5,
    ),
    "gelu": Function(
        FLOATS,
        "{T}(0.5) * {a} * (1 + erf{f}({a} * {T}(0.7071067811865476)))",
        _gelu,
        28,
        quick="quick_gelu({a})",
    ),
    "gelu_tanh": Function(
        FLOATS,
        "{T}(0.5) * {a} * (1 + tanh{f}("
        "{T}(0.7978845608028654) * ({a} + {T}(0.044715) * {a} * {a} * {a})))",
        _gelu_tanh,
        24,
        quick="{a} * quick_sigmoid({a} * (1.5957691f + 0.071354816f * {a} * {a}))",
    ),
    "isnan": _test(NUMBERS, "{a} != {a}", np.isnan),
    "not": _test(BOOLEANS, "!{a}", np.logical_not),
    "add": Function(NUMBERS, "wrapping({a}) + wrapping({b})", np.add),
    "sub": Function(NUMBERS, "wrapping({a}) - wrapping({b})", np.subtract),
    "mul": Function(NUMBERS, "wrapping({a}) * wrapping({b})", np.multiply),
    "div": Function(NUMBERS, "truncated_quotient({a}, {b})", _divide, 8),
    "floor_div": Function(NUMBERS, "floored_quotient({a}, {b})", _floor_divide, 10),
    "fmod": Function(NUMBERS, "truncated_rest({a}, {b})", np.fmod, 24),
    "mod": Function(NUMBERS, "floored_rest({a}, {b})", np.mod, 28),
    "pow": Function(NUMBERS, "power({a}, {b})", _power, 60),
    "max": Function(ANY, "maximum({a}, {b})", np.maximum, 2),
    "min": Function(ANY, "minimum({a}, {b})", np.minimum, 2),
    "atan2": Function(FLOATS, "atan2{f}({a}, {b})", np.arctan2, 40),
    "squared_difference": Function(
        NUMBERS,
        "(wrapping({a}) - wrapping({b})) * (wrapping({a}) - wrapping({b}))",
        lambda a, b: np.square(a - b),
        2,
    ),
    # The quick sigmoid flushes tiny results to zero, which would make NaN of an infinite `a`.
    "mul_silu": Function(FLOATS, "{a} * {b} * sigmoid({b})", lambda a, b: a * b * _sigmoid(b), 22),
    "equal": _test(ANY, "{a} == {b}", np.equal),
    "not_equal": _test(ANY, "{a} != {b}", np.not_equal),
    "less": _test(ANY, "{a} < {b}", np.less),
    "less_equal": _test(ANY, "{a} <= {b}", np.less_equal),
    "greater": _test(ANY, "{a} > {b}", np.greater),
    "greater_equal": _test(ANY, "{a} >= {b}", np.greater_equal),
    "and": _test(BOOLEANS, "{a} && {b}", np.logical_and),
    "or": _test(BOOLEANS, "{a} || {b}", np.logical_or),
    "xor": _test(BOOLEANS, "{a} != {b}", np.logical_xor),
    "bitwise_and": Function(INTEGERS, "{a} & {b}", np.bitwise_and),
    "bitwise_or": Function(INTEGERS, "{a} | {b}", np.bitwise_or),
    "bitwise_xor": Function(INTEGERS, "{a} ^ {b}", np.bitwise_xor),
    "left_shift": Function(INTEGERS, "shift_left({a}, {b})", np.left_shift, 2),
    "right_shift": Function(INTEGERS, "shift_right({a}, {b})", np.right_shift, 2),
}
"""`round` takes halves to even. `div` and `fmod` truncate; `floor_div` and `mod` round down."""
