"""Operators along whole axes: reductions, running sums, softmax and normalisation."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Protocol

from musasim.interface.errors import UsageError
from musasim.ops import kernels
from musasim.ops.context import Context
from musasim.ops.dtypes import DType, Shape, compute_type
from musasim.ops.operators import checks
from musasim.ops.operators import elementwise as each
from musasim.ops.operators.movement import reshape, squeeze
from musasim.ops.registry import Operand, OperandLike, Operator, as_operand, builtin
from musasim.ops.tensor import Tensor
from musasim.ops.values import Spec


def _infer_reduce(x: Operand, *, axes: Shape, kind: str, wide: bool = False) -> Spec:
    """With `wide`, the result of 16-bit floats is left in float32."""
    shape = [1 if axis in axes else extent for axis, extent in enumerate(x.shape)]
    return shape, compute_type(x.dtype) if wide else x.dtype


@builtin(_infer_reduce)
def REDUCE(context: Context, out: Tensor, x: Tensor, *, axes: Shape, kind: str, **_: bool) -> None:
    kernels.reduce(context, out, x, axes, kind)


class Reduction(Protocol):
    def __call__(
        self, x: OperandLike, axes: int | Iterable[int] | None = None, *, keepdims: bool = False
    ) -> Operand: ...


def _reduction(kind: str, result: str) -> Reduction:
    def reduce(
        x: OperandLike, axes: int | Iterable[int] | None = None, *, keepdims: bool = False
    ) -> Operand:
        x = as_operand(x)
        if kind not in ("max", "min"):
            checks.require_numbers(reduce.__name__, x)
        found = tuple(sorted(checks.some_axes(axes, x.ndim)))
        reduced = REDUCE.result(x, axes=found, kind=kind)
        return reduced if keepdims else squeeze(reduced, found)

    reduce.__name__ = reduce.__qualname__ = f"reduce_{kind}"
    reduce.__doc__ = f"The {result} over these axes, by default all. `keepdims` leaves them as 1."
    return reduce


reduce_l1: Reduction = _reduction("l1", "sum of magnitudes")
reduce_l2: Reduction = _reduction("l2", "root of the sum of squares")
reduce_max: Reduction = _reduction("max", "largest")
reduce_mean: Reduction = _reduction("mean", "mean")
reduce_min: Reduction = _reduction("min", "smallest")
reduce_prod: Reduction = _reduction("prod", "product")
reduce_sum: Reduction = _reduction("sum", "sum")
reduce_sum_square: Reduction = _reduction("sum_square", "sum of squares")


CUMSUM = Operator("cumsum", lambda x, **_: (x.shape, x.dtype), kernels.cumsum)
SOFTMAX = Operator("softmax", lambda x, **_: (x.shape, x.dtype), kernels.softmax)


def cumsum(
    x: OperandLike, axis: int = 0, *, exclusive: bool = False, reverse: bool = False
) -> Operand:
    """Running sums. `exclusive` leaves each element out of its own; `reverse` starts at the end."""
    x = as_operand(x)
    checks.require_numbers("cumsum", x)
    axis = checks.one_axis(axis, x.ndim)
    return CUMSUM.result(x, axis=axis, exclusive=bool(exclusive), reverse=bool(reverse))


def softmax(x: OperandLike, axis: int = -1) -> Operand:
    x = as_operand(x)
    checks.require_float("softmax", x)
    return SOFTMAX.result(x, axis=checks.one_axis(axis, x.ndim), log=False)


def log_softmax(x: OperandLike, axis: int = -1) -> Operand:
    x = as_operand(x)
    checks.require_float("log_softmax", x)
    return SOFTMAX.result(x, axis=checks.one_axis(axis, x.ndim), log=True)


def _infer_norm(
    x: Operand,
    *others: Operand | None,
    axis: int,
    dtype: DType,
    statistics: DType | None,
    total: DType | None = None,
    **_: Any,
) -> list[Spec]:
    specs: list[Spec] = [(x.shape, dtype)]
    if statistics is not None:
        specs += [((*x.shape[:axis], *[1] * (x.ndim - axis)), statistics)] * 2
    return specs if total is None else [*specs, (x.shape, total)]


@builtin(_infer_norm)
def LAYER_NORM(
    context: Context,
    out: Tensor,
    *tensors: Any,
    axis: int,
    epsilon: float,
    rms: bool,
    dtype: DType,
    statistics: DType | None,
    total: DType | None = None,
) -> None:
    """Inputs: x, scale, bias, residual; passes may add the kernel's shift, sources and targets.

    Before them come two more outputs with `statistics`, and one with `total`.
    """
    outputs = ["mean", "inverse_deviation"] * (statistics is not None)
    outputs += ["total"] * (total is not None)
    names = *outputs, "x", "scale", "bias", "residual", "shift", "sources", "targets"
    given = dict(zip(names, tensors, strict=False))
    kernels.layer_norm(context, out, axis=axis, epsilon=epsilon, rms=rms, **given)


def _infer_group_statistics(x: Operand, **_: float) -> list[Spec]:
    return [((x.shape[0], *[1] * (x.ndim - 2), x.shape[-1]), compute_type(x.dtype))] * 2


@builtin(_infer_group_statistics)
def GROUP_STATISTICS(context: Context, *tensors: Tensor, groups: int, epsilon: float) -> None:
    """For each channel of channels-last images, its group's mean and inverse deviation."""
    mean, factor, x = tensors
    kernels.group_statistics(context, mean, factor, x, groups, epsilon)


def normalize(
    x: OperandLike,
    scale: OperandLike | None,
    bias: OperandLike | None,
    axis: int,
    epsilon: float,
    *,
    rms: bool = False,
    statistics: DType | None = None,
) -> list[Operand]:
    """The result and, in the type `statistics` if given, the mean and the inverse deviation."""
    x = as_operand(x)
    scale = None if scale is None else as_operand(scale)
    bias = None if bias is None else as_operand(bias)
    checks.require_float("a normalisation", x, scale, bias)
    checks.require_broadcasts_to("the scale", scale, x.shape)
    checks.require_broadcasts_to("the bias", bias, x.shape)
    dtype = scale.dtype if rms and scale is not None else x.dtype
    options = {"axis": checks.one_axis(axis, x.ndim), "epsilon": float(epsilon), "rms": rms}
    inputs = x, scale, bias, None
    return list(LAYER_NORM.results(*inputs, **options, dtype=dtype, statistics=statistics))


def layer_norm(
    x: OperandLike,
    scale: OperandLike | None = None,
    bias: OperandLike | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
) -> Operand:
    """Over all axes from `axis` on."""
    return normalize(x, scale, bias, axis, epsilon)[0]


def rms_norm(
    x: OperandLike, scale: OperandLike | None = None, axis: int = -1, epsilon: float = 1e-5
) -> Operand:
    """As `layer_norm`, but no mean is subtracted. The result has the scale's type."""
    return normalize(x, scale, None, axis, epsilon, rms=True)[0]


def group_norm(
    x: OperandLike,
    groups: int,
    scale: OperandLike | None = None,
    bias: OperandLike | None = None,
    epsilon: float = 1e-5,
) -> Operand:
    """Each sample in so many groups of channels. The scale and the bias are by channel."""
    x = as_operand(x)
    if x.ndim < 2 or groups < 1 or x.shape[1] % groups:
        raise UsageError(f"the channels of {list(x.shape)} do not form {groups} equal groups")
    rows = reshape(x, (x.shape[0], groups, x.size // max(x.shape[0] * groups, 1)))
    result = reshape(layer_norm(rows, epsilon=epsilon), x.shape)
    if scale is not None:
        result = each.mul(result, each.by_channel(scale, x))
    return result if bias is None else each.add(result, each.by_channel(bias, x))


def batch_norm(
    x: OperandLike,
    scale: OperandLike,
    bias: OperandLike,
    mean: OperandLike,
    variance: OperandLike,
    epsilon: float = 1e-5,
) -> Operand:
    """By channel, with given statistics."""
    x = as_operand(x)
    checks.require_float("batch_norm", x)
    if x.ndim == 1:
        return squeeze(batch_norm(reshape(x, (x.size, 1)), scale, bias, mean, variance, epsilon), 1)
    wide = compute_type(x.dtype)
    scale, bias, mean, variance = (
        each.cast(each.by_channel(given, x), wide) for given in (scale, bias, mean, variance)
    )
    factor = each.div(scale, each.sqrt(each.add(variance, float(epsilon))))
    # Subtracting first keeps the precision of inputs that lie far from 0 and near their mean.
    centred = each.sub(each.cast(x, wide), mean)
    return each.cast(each.add(each.mul(centred, factor), bias), x.dtype)
