"""The rotary position embedding, as one launch."""

from __future__ import annotations

import numpy as np

from musasim.ops import kernels
from musasim.ops.context import Context
from musasim.ops.dtypes import compute_type
from musasim.ops.kernels import expr as ex
from musasim.ops.kernels.layout import View
from musasim.ops.kernels.matrix.walk import split, with_axis
from musasim.ops.registry import builtin
from musasim.ops.tensor import Tensor


@builtin(
    lambda x, *_, **__: (x.shape, x.dtype),
    takes_view=lambda index, view: index > 3 or view.strides[-1] == 1,
    writes_view=True,
)
def ROTARY(
    context: Context,
    out: Tensor | View,
    *inputs: Tensor | View,
    interleaved: bool,
    epsilon: float = 0,
) -> None:
    """Turns pairs along x's last axis: its neighbours if `interleaved`, or else its two halves.

    Inputs: x, cosines, sines. The last two broadcast, with an angle for each pair or each value.
    Passes may add the gains of an RMS norm that comes first, and each row's sum of squares.
    """
    last, half = len(out.shape) - 1, out.shape[-1] // 2
    pair_axis = last + interleaved

    def paired(given: Tensor | View) -> View:
        view = View.of(given).broadcast_to((*out.shape[:-1], given.shape[-1]))
        if view.shape[-1] in (1, half):
            return with_axis(view, pair_axis)
        return split(view, last, half if interleaved else 2)

    if not out.size:
        return
    wide = compute_type(out.dtype)
    signs = context.constant(np.array([-1, 1] if interleaved else [[-1], [1]], wide))
    views = [View.of(signs), *map(paired, inputs)]
    views += [view.slice(pair_axis, 1, 2, -1) for view in (views[1], *views[4:5])]
    sign, x, cos, sin, *others = (
        ex.cast(ex.operand(number, view.dtype), wide) for number, view in enumerate(views)
    )
    if len(others) == 1:
        turned = x * cos + others[0] * sign * sin
    else:
        gain, squares, partner, partners_gain = others
        factor = ex.apply("rsqrt", squares * (1 / out.shape[-1]) + epsilon)
        turned = (x * gain * cos + partner * partners_gain * sign * sin) * factor
    kernels.elementwise(context, paired(out), ex.cast(turned, out.dtype), views)
