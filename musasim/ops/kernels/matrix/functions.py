"""Matmuls and convolutions, as operators call them.

Every tensor may be a view with any strides, which is how transposes and channels-last are given.
"""

from __future__ import annotations

from collections.abc import Sequence

from musasim.interface.errors import UsageError
from musasim.ops.context import Context
from musasim.ops.dtypes import BOOL, INT8, UINT8, Shape
from musasim.ops.kernels.layout import View
from musasim.ops.kernels.matrix.candidates import multiply
from musasim.ops.kernels.matrix.epilogue import BoundEpilogue, Epilogue
from musasim.ops.kernels.matrix.gemm import ConvGeometry, GemmProblem, sum_type
from musasim.ops.kernels.matrix.walk import compacted, moved, split
from musasim.ops.tensor import Tensor


def matmul(
    ctx: Context,
    out: Tensor | View,
    a: Tensor | View,
    b: Tensor | View,
    *,
    a_zero: Tensor | View | None = None,
    b_zero: Tensor | View | None = None,
    epilogue: Epilogue | None = None,
) -> None:
    """[..., M, K] times [..., K, N], whose leading axes broadcast to out's.

    Bytes may have zero points: a_zero broadcasts to [..., M, 1], and b_zero to [..., 1, N].
    """
    multiply(ctx, matmul_as_gemm(View.of(out), View.of(a), View.of(b), a_zero, b_zero, epilogue))


def convolution(
    ctx: Context,
    out: Tensor | View,
    x: Tensor | View,
    w: Tensor | View,
    *,
    strides: Sequence[int],
    dilations: Sequence[int],
    starts: Sequence[int],
    groups: int = 1,
    transposed: bool = False,
    x_zero: Tensor | View | None = None,
    w_zero: Tensor | View | None = None,
    epilogue: Epilogue | None = None,
) -> None:
    """x is [N, C, *spatial] and w is [O, C / groups, *taps], or [C, O / groups, *taps] transposed.

    `starts` are the leading pads; out's extents imply the others. x_zero is one value, and w_zero
    one or [O].
    """
    window = ConvGeometry(tuple(strides), tuple(dilations), tuple(starts), transposed)
    views = View.of(out), View.of(x), View.of(w)
    multiply(ctx, convolution_as_gemm(*views, window, groups, x_zero, w_zero, epilogue))


def matmul_as_gemm(
    out: View,
    a: View,
    b: View,
    a_zero: Tensor | View | None = None,
    b_zero: Tensor | View | None = None,
    epilogue: Epilogue | None = None,
) -> GemmProblem:
    _check_types(a, b, a_zero, b_zero)
    if min(len(view.shape) for view in (out, a, b)) < 2 or a.shape[-1] != b.shape[-2]:
        raise UsageError(f"cannot multiply {list(a.shape)} by {list(b.shape)}")
    *batch, rows, columns = out.shape
    if (a.shape[-2], b.shape[-1]) != (rows, columns):
        raise UsageError(f"{list(a.shape)} times {list(b.shape)} is not {list(out.shape)}")
    b = b.broadcast_to((*batch, *b.shape[-2:]))
    a_zeros = _spread(a_zero, (*batch, rows, 1), out.shape)
    b_zeros = _spread(b_zero, (*batch, 1, columns), out.shape)
    # Batch axes that b does not have are more rows of one GEMM.
    rank = len(batch)
    while rank and not any(view and view.strides[rank - 1] for view in (b, b_zeros)):
        rank -= 1
    if out.size:
        b = b.permute([*range(rank), -2, -1])
    return GemmProblem(
        a=a.broadcast_to((*batch, *a.shape[-2:])),
        b=b,
        out=out,
        finish=BoundEpilogue.of(epilogue, out.shape, sum_type(a.dtype), out.dtype),
        a_zero=a_zeros,
        b_zero=b_zeros,
    )


def convolution_as_gemm(
    out: View,
    x: View,
    w: View,
    window: ConvGeometry,
    groups: int = 1,
    x_zero: Tensor | View | None = None,
    w_zero: Tensor | View | None = None,
    epilogue: Epilogue | None = None,
) -> GemmProblem:
    _check_types(x, w, x_zero, w_zero)
    _check_convolution(out, x, w, window, groups)

    def grouped(view: View) -> View:
        """[N, C, *spatial] as [groups, N, *spatial, C / groups]."""
        return moved(moved(split(view, 1, groups), 2, -1), 1, 0)

    spatial = range(3, 3 + len(window.steps))
    weights = split(w, 0, groups).permute([0, *spatial, *((1, 2) if window.transposed else (2, 1))])
    x_zeros = _spread(x_zero, (1,) * len(out.shape), out.shape)
    w_zeros = _spread(w_zero, (*out.shape[:1], *out.shape[2:], out.shape[1]), None)
    problem = GemmProblem(
        a=grouped(x),
        b=weights,
        out=grouped(out),
        finish=BoundEpilogue.of(epilogue, out.shape, sum_type(x.dtype), out.dtype).rearranged(
            grouped
        ),
        window=window,
        a_zero=x_zeros and grouped(x_zeros),
        b_zero=w_zeros and grouped(moved(w_zeros, -1, 1)),
    )
    return problem.without_window()


def _spread(zero: Tensor | View | None, allowed: Shape, shape: Shape | None) -> View | None:
    if zero is None:
        return None
    return compacted(View.of(zero).broadcast_to(allowed)).broadcast_to(shape or allowed)


def _check_types(
    a: View, b: View, a_zero: Tensor | View | None, b_zero: Tensor | View | None
) -> None:
    are_bytes = {a.dtype, b.dtype} <= {INT8, UINT8}
    if a.dtype == BOOL or (a.dtype != b.dtype and not are_bytes):
        raise UsageError(f"cannot multiply {a.dtype} by {b.dtype}; cast them to one number type")
    for view, zero in ((a, a_zero), (b, b_zero)):
        if zero is not None and (not are_bytes or zero.dtype != view.dtype):
            raise UsageError(
                f"a zero point is int8 or uint8, like its tensor, not {zero.dtype} for {view.dtype}"
            )


def _check_convolution(out: View, x: View, w: View, window: ConvGeometry, groups: int) -> None:
    ranks = {len(view.shape) - 2 for view in (out, x, w)}
    ranks |= {len(window.steps), len(window.dilations), len(window.pads)}
    fits = len(ranks) == 1 and ranks != {0} and groups > 0 and x.shape[0] == out.shape[0]
    if fits:
        whole, parted = (x, out) if window.transposed else (out, x)
        fits = (whole.shape[1], parted.shape[1]) == (w.shape[0], w.shape[1] * groups)
    if not fits or w.shape[0] % groups or min(*window.steps, *window.dilations) < 1:
        raise UsageError(
            f"a convolution of {list(x.shape)} with {list(w.shape)} in {groups} groups, with "
            f"strides {list(window.steps)} and dilations {list(window.dilations)}, "
            f"does not give {list(out.shape)}"
        )
