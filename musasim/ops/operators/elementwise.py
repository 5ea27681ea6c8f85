"""Operators on each element alone. All are expressions, for one generated kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Protocol

import numpy as np
from numpy.typing import DTypeLike

from musasim.interface.errors import UsageError, require_range
from musasim.ops import kernels
from musasim.ops.context import Context
from musasim.ops.dtypes import FLOAT64, INT64, compute_type, convert, is_float, supported
from musasim.ops.kernels import expr as ex
from musasim.ops.kernels.expr import Expr
from musasim.ops.kernels.layout import SMALL, View
from musasim.ops.operators.checks import (
    broadcast,
    require_broadcasts_to,
    require_choice,
    require_float,
    require_rank,
)
from musasim.ops.operators.movement import reshape
from musasim.ops.registry import Operand, OperandLike, as_operand, builtin
from musasim.ops.tensor import Tensor
from musasim.ops.values import Spec, Value, constant


def _infer(*inputs: Operand, expr: Expr) -> Spec:
    return broadcast(*(given.shape for given in inputs)), expr.dtype


def _reads_in_order(index: int, view: View) -> bool:
    """A real transposition is faster through the copy kernel's tiles."""
    strides = [stride for n, stride in zip(view.shape, view.strides, strict=True) if n > 1]
    return view.size <= SMALL or not strides or abs(strides[-1]) <= 2


@builtin(_infer, takes_view=_reads_in_order)
def ELEMENTWISE(context: Context, out: Tensor, *inputs: Tensor | View, expr: Expr) -> None:
    kernels.elementwise(context, out, expr, inputs)


def combine(build: Callable[..., Expr], *inputs: OperandLike) -> Operand:
    """The expression that `build` makes of one element of each input, with broadcasting."""
    operands = _typed(inputs)
    elements = [ex.operand(number, given.dtype) for number, given in enumerate(operands)]
    return ELEMENTWISE.result(*operands, expr=build(*elements))


def scalar_of(given: Operand | None) -> float | None:
    """The number in a constant of one element."""
    if isinstance(given, Value) and given.constant and given.size == 1:
        return float(given.numpy().item())
    return None


def _typed(inputs: tuple[OperandLike, ...]) -> list[Operand]:
    """A Python number takes the type of the last tensor beside it, or else of the widest number."""
    numbers = [type(given) in (bool, int, float) for given in inputs]
    tensors = [as_operand(g) for g, plain in zip(inputs, numbers, strict=True) if not plain]
    if not tensors:
        return [constant(number) for number in np.array(inputs)]
    remaining = iter(tensors)
    return [
        _number(given, tensors) if plain else next(remaining)
        for given, plain in zip(inputs, numbers, strict=True)
    ]


def _number(number: OperandLike, beside: list[Operand]) -> Operand:
    dtype = beside[-1].dtype
    converted = convert(np.asarray(number), dtype)
    if not is_float(dtype) and converted.item() != number:
        raise UsageError(f"{number!r} is not a {dtype} value; cast the tensor first")
    return constant(converted)


class Unary(Protocol):
    def __call__(self, x: OperandLike, /) -> Operand: ...


class Binary(Protocol):
    def __call__(self, a: OperandLike, b: OperandLike, /) -> Operand: ...


def _function(name: str) -> Callable[..., Operand]:
    def call(*inputs: OperandLike) -> Operand:
        return combine(functools.partial(ex.apply, name), *inputs)

    call.__name__ = call.__qualname__ = name
    return call


abs_: Unary = _function("abs")
acos: Unary = _function("acos")
acosh: Unary = _function("acosh")
asin: Unary = _function("asin")
asinh: Unary = _function("asinh")
atan: Unary = _function("atan")
atanh: Unary = _function("atanh")
ceil: Unary = _function("ceil")
cos: Unary = _function("cos")
cosh: Unary = _function("cosh")
erf: Unary = _function("erf")
erfc: Unary = _function("erfc")
erfinv: Unary = _function("erfinv")
exp: Unary = _function("exp")
expm1: Unary = _function("expm1")
floor: Unary = _function("floor")
hard_swish: Unary = _function("hardswish")
is_nan: Unary = _function("isnan")
log: Unary = _function("log")
log1p: Unary = _function("log1p")
logical_not: Unary = _function("not")
neg: Unary = _function("neg")
reciprocal: Unary = _function("reciprocal")
relu: Unary = _function("relu")
round_: Unary = _function("round")
round_away: Unary = _function("round_away")
rsqrt: Unary = _function("rsqrt")
sigmoid: Unary = _function("sigmoid")
sign: Unary = _function("sign")
silu: Unary = _function("silu")
sin: Unary = _function("sin")
sinh: Unary = _function("sinh")
softplus: Unary = _function("softplus")
sqrt: Unary = _function("sqrt")
square: Unary = _function("square")
tan: Unary = _function("tan")
tanh: Unary = _function("tanh")

add: Binary = _function("add")
atan2: Binary = _function("atan2")
bitwise_and: Binary = _function("bitwise_and")
bitwise_or: Binary = _function("bitwise_or")
bitwise_xor: Binary = _function("bitwise_xor")
div: Binary = _function("div")
equal: Binary = _function("equal")
floor_div: Binary = _function("floor_div")
fmod: Binary = _function("fmod")
greater: Binary = _function("greater")
greater_equal: Binary = _function("greater_equal")
left_shift: Binary = _function("left_shift")
less: Binary = _function("less")
less_equal: Binary = _function("less_equal")
logical_and: Binary = _function("and")
logical_or: Binary = _function("or")
logical_xor: Binary = _function("xor")
maximum: Binary = _function("max")
minimum: Binary = _function("min")
mod: Binary = _function("mod")
mul: Binary = _function("mul")
mul_silu: Binary = _function("mul_silu")
not_equal: Binary = _function("not_equal")
right_shift: Binary = _function("right_shift")
squared_difference: Binary = _function("squared_difference")
sub: Binary = _function("sub")


def power(base: OperandLike, exponent: OperandLike) -> Operand:
    """In the base's type. The exponent may have another."""
    base = _typed((base, exponent))[0]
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
    return combine(ex.select, as_operand(condition), *_typed((if_true, if_false)))


def clip(
    x: OperandLike, low: OperandLike | None = None, high: OperandLike | None = None
) -> Operand:
    if low is None:
        return as_operand(x) if high is None else minimum(x, high)
    return maximum(x, low) if high is None else combine(ex.clip, x, low, high)


def relu6(x: OperandLike) -> Operand:
    return combine(lambda e: ex.clip(e, 0, 6), x)


def leaky_relu(x: OperandLike, alpha: float = 0.01) -> Operand:
    return _in_float32("leaky_relu", lambda e: _rectified(e, alpha), x)


def prelu(x: OperandLike, slope: OperandLike) -> Operand:
    """The slope broadcasts from the last axis, so one for each of NCHW's channels is [C, 1, 1]."""
    x, slope = _typed((x, slope))
    require_broadcasts_to("the slope", slope, x.shape)
    return combine(_rectified, x, slope)


def hard_sigmoid(x: OperandLike, alpha: float = 0.2, beta: float = 0.5) -> Operand:
    return _in_float32("hard_sigmoid", lambda e: ex.clip(e * alpha + beta, 0, 1), x)


def gelu(x: OperandLike, approximate: str = "none") -> Operand:
    require_choice("approximation", approximate, ("none", "tanh"))
    return _function("gelu" if approximate == "none" else "gelu_tanh")(x)


def swish(x: OperandLike, alpha: float = 1.0) -> Operand:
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
    require_rank("a tensor with channels", x, 2, 16)
    if given.size != x.shape[1]:
        raise UsageError(f"expected a value for each of {x.shape[1]} channels, not {given.size}")
    return reshape(given, (given.size, *[1] * (x.ndim - 2)))


def _rectified(x: Expr, slope: Expr | float) -> Expr:
    return ex.select(ex.apply("less", x, 0), x * slope, x)


def _in_float32(name: str, build: Callable[[Expr], Expr], x: OperandLike) -> Operand:
    """A formula of several steps, which a 16-bit float passes through with one rounding."""
    x = as_operand(x)
    require_float(name, x)
    return combine(lambda e: ex.cast(build(ex.cast(e, compute_type(e.dtype))), e.dtype), x)
