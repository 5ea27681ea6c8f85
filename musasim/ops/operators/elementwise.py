"""Elementwise operators. Each is an expression from which one kernel is generated."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from musasim.checks import require_range
from musasim.interface.errors import UsageError
from musasim.ops import kernels
from musasim.ops.context import Context
from musasim.ops.dtypes import FLOAT16, FLOAT32, FLOAT64, INT64, compute_type, is_float, supported
from musasim.ops.kernels import expr as ex
from musasim.ops.kernels.expr import Expr
from musasim.ops.kernels.functions import FUNCTIONS
from musasim.ops.kernels.layout import SMALL, View
from musasim.ops.operators import checks
from musasim.ops.operators.movement import reshape
from musasim.ops.registry import Operand, OperandLike, as_operand, builtin
from musasim.ops.tensor import Tensor
from musasim.ops.values import Spec, Value, constant


def _infer(*inputs: Operand, expr: Expr) -> Spec:
    return checks.broadcast(*(given.shape for given in inputs)), expr.dtype


def _reads_in_order(index: int, view: View) -> bool:
    """A real transposition is faster through the copy kernel's tiles."""
    strides = [stride for n, stride in zip(view.shape, view.strides, strict=True) if n > 1]
    return view.size <= SMALL or view.shape[-1] == 1 or abs(strides[-1]) <= 2


@builtin(_infer, takes_view=_reads_in_order, writes_view=True)
def ELEMENTWISE(context: Context, out: Tensor, *inputs: Tensor | View, expr: Expr) -> None:
    kernels.elementwise(context, out, expr, inputs)


def combine(build: Callable[..., Expr], *inputs: OperandLike) -> Operand:
    """The expression that `build` makes of one element of each input, with broadcasting."""
    operands = _typed_operands(inputs)
    elements = [ex.operand(number, given.dtype) for number, given in enumerate(operands)]
    return ELEMENTWISE.result(*operands, expr=build(*elements))


def scalar_of(given: Operand | None) -> float | None:
    """The number in a constant of one element."""
    if isinstance(given, Value) and given.constant and given.size == 1:
        return float(given.numpy().item())
    return None


def _typed_operands(inputs: tuple[OperandLike, ...]) -> list[Operand]:
    """A Python number takes the type of the last tensor beside it, or else of the widest number."""
    numbers = [type(given) in (bool, int, float) for given in inputs]
    tensors = [as_operand(g) for g, plain in zip(inputs, numbers, strict=True) if not plain]
    if not tensors:
        return [constant(number) for number in np.array(inputs)]
    remaining = iter(tensors)
    return [
        checks.typed_as(given, tensors[-1].dtype) if plain else next(remaining)
        for given, plain in zip(inputs, numbers, strict=True)
    ]


def _unary(name: str, doc: str | None = None) -> Callable[[OperandLike], Operand]:
    def call(x: OperandLike, /) -> Operand:
        return combine(functools.partial(ex.apply, name), x)

    call.__name__, call.__qualname__, call.__doc__ = name, name, doc
    return call


def _binary(name: str, doc: str | None = None) -> Callable[[OperandLike, OperandLike], Operand]:
    def call(a: OperandLike, b: OperandLike, /) -> Operand:
        if FUNCTIONS[name].is_test or not (_outside_float16(a, b) or _outside_float16(b, a)):
            return combine(functools.partial(ex.apply, name), a, b)

        def rounded_once(*elements: Expr) -> Expr:
            return ex.cast(ex.apply(name, *(ex.cast(e, FLOAT32) for e in elements)), FLOAT16)

        wide = (checks.typed_as(given, FLOAT32) for given in (a, b))
        return combine(rounded_once, *wide)

    call.__name__, call.__qualname__, call.__doc__ = name, name, doc
    return call


def _outside_float16(number: OperandLike, beside: OperandLike) -> bool:
    """Whether taking a float16 tensor's type would make a Python number infinite, or lose it."""
    if not isinstance(number, int | float) or getattr(beside, "dtype", None) != FLOAT16:
        return False
    is_lost = 0 < abs(number) < 2**-14 or 65504 < abs(number) < math.inf
    return is_lost and not isinstance(number, np.generic)


abs_ = _unary("abs")
acos = _unary("acos")
acosh = _unary("acosh")
asin = _unary("asin")
asinh = _unary("asinh")
atan = _unary("atan")
atanh = _unary("atanh")
ceil = _unary("ceil")
cos = _unary("cos")
cosh = _unary("cosh")
erf = _unary("erf")
erfc = _unary("erfc", "1 - erf(x).")
erfinv = _unary("erfinv", "The inverse of erf.")
exp = _unary("exp")
expm1 = _unary("expm1", "exp(x) - 1, precise near 0.")
floor = _unary("floor")
hard_swish = _unary("hardswish", "x * clip(x / 6 + 0.5, 0, 1).")
is_nan = _unary("isnan")
log = _unary("log", "The natural logarithm.")
log1p = _unary("log1p", "log(1 + x), precise near 0.")
logical_not = _unary("not")
neg = _unary("neg")
reciprocal = _unary("reciprocal")
relu = _unary("relu", "max(x, 0).")
round_ = _unary("round", "To the nearest whole number, and halves to the even one.")
round_away = _unary("round_away", "To the nearest whole number, and halves away from 0.")
rsqrt = _unary("rsqrt", "1 / sqrt(x).")
sigmoid = _unary("sigmoid", "1 / (1 + exp(-x)).")
sign = _unary("sign", "-1, 0 or 1.")
silu = _unary("silu", "x * sigmoid(x).")
sin = _unary("sin")
sinh = _unary("sinh")
softplus = _unary("softplus", "log(1 + exp(x)).")
sqrt = _unary("sqrt")
square = _unary("square")
tan = _unary("tan")
tanh = _unary("tanh")

add = _binary("add")
atan2 = _binary("atan2", "The angle of the point (b, a), from -pi to pi.")
bitwise_and = _binary("bitwise_and")
bitwise_or = _binary("bitwise_or")
bitwise_xor = _binary("bitwise_xor")
div = _binary("div", "a / b. Integers truncate toward 0.")
equal = _binary("equal")
floor_div = _binary("floor_div", "a / b, rounded down.")
fmod = _binary("fmod", "The remainder of a / b, with the sign of a.")
greater = _binary("greater")
greater_equal = _binary("greater_equal")
left_shift = _binary("left_shift", "a << b.")
less = _binary("less")
less_equal = _binary("less_equal")
logical_and = _binary("and")
logical_or = _binary("or")
logical_xor = _binary("xor")
maximum = _binary("max", "The larger of a and b. NaN is kept.")
minimum = _binary("min", "The smaller of a and b. NaN is kept.")
mod = _binary("mod", "The remainder of a / b, with the sign of b.")
mul = _binary("mul")
mul_silu = _binary("mul_silu", "a * silu(b).")
not_equal = _binary("not_equal")
right_shift = _binary("right_shift", "a >> b. A signed type keeps its sign.")
squared_difference = _binary("squared_difference", "(a - b) ** 2.")
sub = _binary("sub")


def power(base: OperandLike, exponent: OperandLike) -> Operand:
    """In the base's type. The exponent may have another."""
    base = _typed_operands((base, exponent))[0]
    exponent = as_operand(exponent)
    if exponent.ndim <= base.ndim:
        known = scalar_of(exponent)
        if known == 2:
            return square(base)
        if known == 3:
            return combine(lambda x: (x * x * x).widened(), base)

    def build(x: Expr, y: Expr) -> Expr:
        if is_float(x.dtype):
            wide = compute_type(x.dtype)
        else:
            wide = x.dtype if x.dtype == y.dtype else FLOAT64 if is_float(y.dtype) else INT64
        return ex.cast(ex.apply("pow", ex.cast(x, wide), ex.cast(y, wide)), x.dtype)

    return combine(build, base, exponent)


def cast(x: OperandLike, dtype: DTypeLike) -> Operand:
    """A float becomes an integer by truncating."""
    x = as_operand(x)
    return x if x.dtype == supported(dtype) else combine(lambda e: ex.cast(e, dtype), x)


def where(condition: OperandLike, if_true: OperandLike, if_false: OperandLike) -> Operand:
    """The condition is bool, and all three broadcast."""
    return combine(ex.select, as_operand(condition), *_typed_operands((if_true, if_false)))


def clip(
    x: OperandLike, low: OperandLike | None = None, high: OperandLike | None = None
) -> Operand:
    """A bound of None is open."""
    if low is None:
        return as_operand(x) if high is None else minimum(x, high)
    return maximum(x, low) if high is None else combine(ex.clip, x, low, high)


def relu6(x: OperandLike) -> Operand:
    """clip(x, 0, 6)."""
    return combine(lambda e: ex.clip(e, 0, 6), x)


def leaky_relu(x: OperandLike, alpha: float = 0.01) -> Operand:
    """alpha * x where x is negative, and x elsewhere."""
    return _in_float32("leaky_relu", lambda e: _leaky_relu(e, alpha), x)


def prelu(x: OperandLike, slope: OperandLike) -> Operand:
    """The slope broadcasts from the last axis, so one for each of NCHW's channels is [C, 1, 1]."""
    x, slope = _typed_operands((x, slope))
    checks.require_broadcasts_to("the slope", slope, x.shape)
    return combine(_leaky_relu, x, slope)


def hard_sigmoid(x: OperandLike, alpha: float = 0.2, beta: float = 0.5) -> Operand:
    """clip(alpha * x + beta, 0, 1)."""
    return _in_float32("hard_sigmoid", lambda e: ex.clip(e * alpha + beta, 0, 1), x)


def gelu(x: OperandLike, approximate: str = "none") -> Operand:
    """By erf, or with `approximate="tanh"` by tanh."""
    checks.require_choice("approximation", approximate, ("none", "tanh"))
    return _unary("gelu" if approximate == "none" else "gelu_tanh")(x)


def swish(x: OperandLike, alpha: float = 1.0) -> Operand:
    """x * sigmoid(alpha * x)."""
    if alpha == 1:
        return silu(x)
    return _in_float32("swish", lambda e: e * ex.apply("sigmoid", e * alpha), x)


def fuse(x: OperandLike, activation: int) -> Operand:
    """MNN's activation by number: 0 ReLU, 1 ReLU6, 2 sigmoid, 3 tanh."""
    require_range("the activation's number", activation, 0, 3)
    return (relu, relu6, sigmoid, tanh)[activation](x)


def scale(x: OperandLike, factor: OperandLike, bias: OperandLike | None = None) -> Operand:
    """x[n, c, ...] * factor[c] + bias[c]."""
    x = as_operand(x)
    scaled = mul(x, by_channel(factor, x))
    return scaled if bias is None else add(scaled, by_channel(bias, x))


def by_channel(given: OperandLike, x: Operand) -> Operand:
    """One value for each of x's channels, shaped to broadcast along axis 1."""
    given = as_operand(given)
    checks.require_rank("a tensor with channels", x, 2, 16)
    if given.size != x.shape[1]:
        raise UsageError(f"expected a value for each of {x.shape[1]} channels, not {given.size}")
    return reshape(given, (given.size, *[1] * (x.ndim - 2)))


def _leaky_relu(x: Expr, slope: Expr | float) -> Expr:
    return ex.select(ex.apply("less", x, 0), x * slope, x)


def _in_float32(name: str, build: Callable[[Expr], Expr], x: OperandLike) -> Operand:
    """Evaluate a formula of several steps so that a 16-bit float is rounded only once."""
    x = as_operand(x)
    checks.require_float(name, x)
    return combine(lambda e: ex.cast(build(ex.cast(e, compute_type(e.dtype))), e.dtype), x)
