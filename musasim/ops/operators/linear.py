"""Matmuls and convolutions.

A step's inputs are two factors, their two zero points, and then the operands of its `epilogue`:
an expression whose operand 0 is the sum of products, applied before the result is stored.

Passes may add `filters`, the order that the second factor's axes have been put in, and
`channels_last`, which holds for a convolution's input, its result and its epilogue's operands.
If they pad its input, `channels` is how many that had before.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from musasim.interface.errors import UsageError
from musasim.ops.context import Context
from musasim.ops.dtypes import FLOAT64, INT8, INT32, UINT8, DType, Shape, compute_type, is_float
from musasim.ops.kernels import expr as ex
from musasim.ops.kernels import matrix
from musasim.ops.kernels.expr import Expr
from musasim.ops.kernels.layout import View
from musasim.ops.limits import MAX_AXES
from musasim.ops.operators import checks, windows
from musasim.ops.operators.movement import (
    channels_last_order,
    matrix_transpose,
    reshape,
    squeeze,
    unsqueeze,
)
from musasim.ops.operators.weights import LINEAR
from musasim.ops.operators.windows import AUTO_PADS, PerAxis, Window
from musasim.ops.registry import Operand, OperandLike, Operator, as_operand, builtin
from musasim.ops.tensor import Tensor
from musasim.ops.values import Spec, Step

BYTES = (INT8, UINT8)
MAX_EPILOGUE_OPERANDS = 6
MAX_EPILOGUE_LENGTH = 48


def inverse(order: Sequence[int]) -> Shape:
    return tuple(np.argsort(order).tolist())


def _original_shape(b: Operand, filters: Shape) -> Shape:
    return tuple(b.shape[axis] for axis in inverse(filters)) or b.shape


def _original_view(tensor: Tensor | View, order: Shape) -> View:
    """The view that undoes a transposition by `order`, if there was one."""
    return View.of(tensor).permute(inverse(order)) if order else View.of(tensor)


def _infer_matmul(
    a: Operand, b: Operand, *others: Operand | None, epilogue: Expr, filters: Shape = ()
) -> Spec:
    *batch, _, columns = _original_shape(b, filters)
    return (*checks.broadcast(a.shape[:-2], tuple(batch)), a.shape[-2], columns), epilogue.dtype


def _has_unit_stride(index: int, view: View) -> bool:
    return index > 1 or 1 in view.strides[-2:]


@builtin(_infer_matmul, takes_view=_has_unit_stride, writes_view=True)
def MATMUL(
    context: Context, out: Tensor, *inputs: Any, epilogue: Expr, filters: Shape = ()
) -> None:
    a, b, a_zero, b_zero, *extras = inputs
    b = _original_view(b, filters)
    fused = matrix.Epilogue(epilogue, tuple(extras))
    matrix.matmul(context, out, a, b, a_zero=a_zero, b_zero=b_zero, epilogue=fused)


def _convolution(name: str, *, transposed: bool) -> Operator:
    def infer(x: Operand, w: Operand, *others: Any, window: Window, **options: Any) -> Spec:
        shape = _original_shape(w, options.get("filters", ()))
        channels = shape[1] * options["group"] if transposed else shape[0]
        if options.get("channels_last"):
            return (x.shape[0], *window.output, channels), options["epilogue"].dtype
        return (x.shape[0], channels, *window.output), options["epilogue"].dtype

    def launch(context: Context, out: Tensor, *inputs: Any, window: Window, **options: Any) -> None:
        x, w, x_zero, w_zero, *extras = inputs
        order = channels_last_order(len(out.shape)) if options.get("channels_last") else ()
        extras = [_original_view(View.of(extra).broadcast_to(out.shape), order) for extra in extras]
        matrix.convolution(
            context,
            _original_view(out, order),
            _original_view(x, order),
            _original_view(w, options.get("filters", ())),
            strides=window.strides,
            dilations=window.dilations,
            starts=window.starts,
            groups=options["group"],
            transposed=transposed,
            x_zero=x_zero,
            w_zero=w_zero,
            epilogue=matrix.Epilogue(options["epilogue"], tuple(extras)),
        )

    return Operator(
        name,
        infer,
        launch,
        takes_view=lambda index, view: index == 0 or (index > 3 and {*view.strides[-1:]} <= {0, 1}),
        writes_view=True,
        folds=False,
    )


CONV = _convolution("conv", transposed=False)
DECONV = _convolution("deconv", transposed=True)
GEMM_OPERATORS = (MATMUL, CONV, DECONV)


def _infer_attention(
    q: Operand, k: Operand, v: Operand, *others: Operand, order: Shape, dtype: DType, **_: Any
) -> Spec:
    shape = (*checks.broadcast(q.shape[:-2], k.shape[:-2], v.shape[:-2]), q.shape[-2], v.shape[-1])
    return [shape[axis] for axis in order], dtype


def _has_dense_rows(index: int, view: View) -> bool:
    return index > 2 or view.strides[-1] == 1


@builtin(_infer_attention, takes_view=_has_dense_rows, folds=False)
def ATTENTION(
    context: Context,
    out: Tensor,
    *inputs: Any,
    scores: Expr,
    nan_as_zero: bool,
    order: Shape,
    dtype: DType,
    causal_keys: int | None = None,
    biased: bool = False,
    lead: int | None = None,
) -> None:
    """Inputs: q, k, v, then the operands of `scores`. The result is transposed by `order`.

    If `scores` is a causal mask, `causal_keys` is its window. It only serves to count operations.
    An operand's rows may be padded. With `biased`, the last two inputs are q's and v's biases.
    """
    q, k, v, *extras = inputs
    extras, biases = (extras[:-2], extras[-2:]) if biased else (extras, [])
    masks = [View.of(mask) for mask in extras]
    masks = [m.slice(-1, 0, min(m.shape[-1], k.shape[-2])) if m.shape else m for m in masks]
    epilogue, result = matrix.Epilogue(scores, masks), _original_view(out, order)
    matrix.attention(
        context, result, q, k, v, scores=epilogue, nan_as_zero=nan_as_zero, biases=biases, lead=lead
    )


def operations_of(step: Step) -> int | None:
    """Twice the multiply-adds in the definition of a GEMM or of attention; else None.

    A kernel may do more, in the padding of its tiles, or fewer, as Winograd's does.
    """
    result = step.outputs[0]
    if step.operator is ATTENTION:
        q, k, v = step.operands[:3]
        queries, keys, window = q.shape[-2], k.shape[-2], step.attributes.get("causal_keys")
        seen: float = (
            float(np.minimum(keys - np.arange(queries), window).mean()) if window else keys
        )
        return round(2 * result.size // v.shape[-1] * seen * (q.shape[-1] + v.shape[-1]))
    if step.operator is LINEAR:
        return (4 if step.inputs[4] else 2) * result.size * step.operands[0].shape[-1]
    if step.operator not in GEMM_OPERATORS:
        return None
    a, b = step.operands[:2]
    if step.operator is MATMUL:
        return 2 * result.size * a.shape[-1]
    _, channels, *taps = _original_shape(b, step.attributes.get("filters", ()))
    filter_size: int = step.attributes.get("channels", channels) * math.prod(taps)
    return 2 * (result if step.operator is CONV else a).size * filter_size


def can_fuse_epilogue(epilogue: Expr, operands: Sequence[Operand]) -> bool:
    """Whether a GEMM kernel should take on this epilogue, which costs it registers."""
    length = len(epilogue.instructions)
    return len(operands) <= MAX_EPILOGUE_OPERANDS and length <= MAX_EPILOGUE_LENGTH


def epilogue_for(dtype: DType, biased: bool = False) -> Expr:
    """The sum, plus operand 1 if `biased`, rounded once to `dtype`."""
    total = ex.operand(0, compute_type(dtype))
    return ex.cast(total + ex.cast(ex.operand(1, dtype), total.dtype) if biased else total, dtype)


def matmul(
    a: OperandLike,
    b: OperandLike,
    a_zero_point: OperandLike | None = None,
    b_zero_point: OperandLike | None = None,
) -> Operand:
    """As NumPy's. Bytes give int32, and may have zero points: by row of `a`, by column of `b`."""
    a, b = as_operand(a), as_operand(b)
    a_zero, b_zero = _zero_point("matmul", a_zero_point, a), _zero_point("matmul", b_zero_point, b)
    dtype = _result_type("matmul", a, b)
    checks.require_rank("a factor", a, 1, MAX_AXES)
    checks.require_rank("a factor", b, 1, MAX_AXES)
    rows = unsqueeze(a, 0) if a.ndim == 1 else a
    columns = unsqueeze(b, 1) if b.ndim == 1 else b
    _require_same_k(rows, columns)
    a_zero = None if a_zero is None else by_row(a_zero)
    checks.require_broadcasts_to("a's zero point", a_zero, (*rows.shape[:-1], 1))
    one_row = (*columns.shape[:-2], 1, columns.shape[-1])
    checks.require_broadcasts_to("b's zero point", b_zero, one_row)
    product = MATMUL.result(rows, columns, a_zero, b_zero, epilogue=epilogue_for(dtype))
    return squeeze(product, [-2] * (a.ndim == 1) + [-1] * (b.ndim == 1))


def by_row(given: OperandLike) -> Operand:
    given = as_operand(given)
    return reshape(given, (given.size, 1)) if given.ndim == 1 and given.size > 1 else given


def gemm(
    a: OperandLike,
    b: OperandLike,
    c: OperandLike | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Operand:
    """alpha * a @ b + beta * c, where b is a matrix."""
    a, b = as_operand(a), as_operand(b)
    extras = [] if c is None or beta == 0 else [as_operand(c)]
    checks.require_numbers("gemm", a)
    checks.require_one_type("gemm", a, b, *extras)
    checks.require_rank("a", a, 1, MAX_AXES)
    checks.require_rank("b", b, 2, 2)
    a = matrix_transpose(a) if transpose_a else a
    b = matrix_transpose(b) if transpose_b else b
    rows = unsqueeze(a, 0) if a.ndim == 1 else a
    _require_same_k(rows, b)
    shape = (*a.shape[:-1], b.shape[1])
    sums = ex.operand(0, INT32 if a.dtype in BYTES else compute_type(a.dtype))
    whole = float(alpha).is_integer() and float(beta).is_integer()
    wide = sums.dtype if is_float(a.dtype) or whole else FLOAT64
    total = _scaled(ex.cast(sums, wide), alpha)
    for extra in extras:
        checks.require_broadcasts_to("c", extra, shape)
        total += _scaled(ex.cast(ex.operand(1, a.dtype), wide), beta)
    product = MATMUL.result(rows, b, None, None, *extras, epilogue=ex.cast(total, a.dtype))
    return reshape(product, shape)


def conv(
    x: OperandLike,
    w: OperandLike,
    bias: OperandLike | None = None,
    *,
    strides: PerAxis = None,
    pads: PerAxis = None,
    dilations: PerAxis = None,
    group: int = 1,
    auto_pad: str = "NOTSET",
    x_zero_point: OperandLike | None = None,
    w_zero_point: OperandLike | None = None,
) -> Operand:
    """x is [N, C, ...] and w [O, C / group, ...]. Bytes give int32, and may have zero points."""
    x, w = as_operand(x), as_operand(w)
    x_zero, w_zero = _zero_point("conv", x_zero_point, x), _zero_point("conv", w_zero_point, w)
    dtype = _result_type("conv", x, w)
    _require_filters(x, w, group, transposed=False)
    window = windows.sliding_window(x.shape[2:], w.shape[2:], strides, pads, dilations, auto_pad)
    x_zero = None if x_zero is None else reshape(x_zero, ())
    w_zero = None if w_zero is None else reshape(w_zero, (-1,))
    checks.require_broadcasts_to("the weights' zero point", w_zero, w.shape[:1])
    extras = _bias(bias, w.shape[0], x.ndim, dtype)
    epilogue = epilogue_for(dtype, bool(extras))
    return CONV.result(x, w, x_zero, w_zero, *extras, window=window, group=group, epilogue=epilogue)


def conv_transpose(
    x: OperandLike,
    w: OperandLike,
    bias: OperandLike | None = None,
    *,
    strides: PerAxis = None,
    pads: PerAxis = None,
    dilations: PerAxis = None,
    group: int = 1,
    auto_pad: str = "NOTSET",
    output_padding: PerAxis = None,
    output_shape: Iterable[int] | None = None,
) -> Operand:
    """x is [N, C, ...] and w [C, O / group, ...]. Given `output_shape`, the pads follow from it."""
    x, w = as_operand(x), as_operand(w)
    dtype = _result_type("conv_transpose", x, w)
    checks.require_choice("auto_pad", auto_pad or "NOTSET", AUTO_PADS)
    _require_filters(x, w, group, transposed=True)
    rank = x.ndim - 2
    extents = windows.per_axis("the kernel's shape", w.shape[2:], rank, 1)
    strides = windows.per_axis("strides", strides, rank, 1)
    dilations = windows.per_axis("dilations", dilations, rank, 1)
    pads = windows.per_axis("pads", None if auto_pad == "VALID" else pads, 2 * rank, 0)
    added = windows.per_axis("output_padding", output_padding, rank, 0)
    wanted = checks.whole_numbers(output_shape or ())[-rank:]
    if not wanted and auto_pad.startswith("SAME"):
        wanted = tuple(size * stride for size, stride in zip(x.shape[2:], strides, strict=True))
    wanted = wanted and windows.per_axis("output_shape", wanted, rank, 0)
    placed = []
    for axis, size in enumerate(x.shape[2:]):
        span = windows.dilated_extent(extents[axis], dilations[axis])
        full = strides[axis] * (size - 1) + span + added[axis]
        if wanted:
            start, end = windows.split_padding(max(full - wanted[axis], 0), auto_pad)
            placed.append((start, end, wanted[axis]))
        else:
            placed.append((pads[axis], pads[axis + rank], full - pads[axis] - pads[axis + rank]))
    starts, ends, output = zip(*placed, strict=True)
    window = Window(extents, strides, dilations, starts, ends, output)
    extras = _bias(bias, w.shape[1] * group, x.ndim, dtype)
    epilogue = epilogue_for(dtype, bool(extras))
    return DECONV.result(x, w, None, None, *extras, window=window, group=group, epilogue=epilogue)


def _scaled(term: Expr, factor: float) -> Expr:
    return term if factor == 1 else term * factor


def _zero_point(what: str, given: OperandLike | None, factor: Operand) -> Operand | None:
    if given is None:
        return None
    zero = checks.typed_as(given, factor.dtype) if factor.dtype in BYTES else None
    if zero is None or zero.dtype != factor.dtype:
        raise UsageError(f"a zero point of {what} has its factor's type, which is int8 or uint8")
    return zero


def _result_type(what: str, a: Operand, b: Operand) -> DType:
    if a.dtype in BYTES and b.dtype in BYTES:
        return INT32
    checks.require_numbers(what, a)
    checks.require_one_type(what, a, b)
    return a.dtype


def _require_same_k(a: Operand, b: Operand) -> None:
    if a.shape[-1] != b.shape[-2]:
        raise UsageError(f"{list(a.shape)} times {list(b.shape)}: the inner extents differ")


def _require_filters(x: Operand, w: Operand, group: int, *, transposed: bool) -> None:
    checks.require_rank("a convolution's input", x, 3, 5)
    checks.require_rank("its weights", w, x.ndim, x.ndim)
    channels = w.shape[0] if transposed else w.shape[1] * group
    if group < 1 or w.shape[0] % group or x.shape[1] != channels:
        raise UsageError(
            f"weights of shape {list(w.shape)}, in {group} group(s), "
            f"do not fit an input of shape {list(x.shape)}"
        )


def _bias(bias: OperandLike | None, channels: int, rank: int, dtype: DType) -> list[Operand]:
    if bias is None:
        return []
    bias = checks.typed_as(bias, dtype)
    if bias.size != channels or bias.dtype != dtype:
        raise UsageError(f"the bias must be {channels} {dtype} values, not {bias}")
    return [reshape(bias, (channels, *[1] * (rank - 2)))]
