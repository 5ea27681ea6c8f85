"""ONNX's Resize. The host works out each axis's taps from the shapes; the GPU applies them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from musasim.interface.errors import UsageError
from musasim.interface.kernel import Cost, In, Kernel, Out, Scalar
from musasim.ops.context import Context
from musasim.ops.dtypes import BOOL, INT64, Array, DType, convert, is_float, sampling_type
from musasim.ops.kernels.expr import apply, cast, operand, select
from musasim.ops.kernels.indexing import remap
from musasim.ops.kernels.layout import (
    SMALL,
    THREADS,
    around,
    ceil_div,
    divisor,
    grid_for,
    index_type,
    pack_size,
    precision_of,
    unroll_for,
)
from musasim.ops.kernels.pointwise import elementwise
from musasim.ops.kernels.source import DIVISOR, record, source, struct
from musasim.ops.keywords import require_known
from musasim.ops.tensor import Tensor

MODES = ("nearest", "linear", "cubic")
COORDINATES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
)
ROUNDINGS: dict[str, Callable[[Array], Any]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
# With more taps than this along an axis, a pass along each of two beats one pass over both.
MAX_JOINT_TAPS = 4
PLANES = struct(
    threads=INT64,
    outer=INT64,
    lengths=(INT64, 2),
    taps=(INT64, 2),
    inner=DIVISOR,
    outputs=(DIVISOR, 2),
)


def resize(
    ctx: Context,
    out: Tensor,
    x: Tensor,
    scales: Sequence[float],
    *,
    mode: str = "nearest",
    coordinates: str = "half_pixel",
    nearest: str = "round_prefer_floor",
    roi: Sequence[tuple[float, float]] | None = None,
    cubic_a: float = -0.75,
    exclude_outside: bool = False,
    antialias: bool = False,
    extrapolation: float = 0.0,
) -> None:
    """Resample `x` to the shape of `out`. `scales` and `roi` have an entry for every axis."""
    for name, choices in ((mode, MODES), (coordinates, COORDINATES), (nearest, ROUNDINGS)):
        require_known("unknown way to resize", [name], choices)
    if not x.ndim == out.ndim == len(scales) or out.dtype != x.dtype or (out.size and not x.size):
        raise UsageError(f"{x} cannot be resized to {out} by the scales {list(scales)}")
    if not out.size:
        return
    moved: dict[int, Array] = {}
    for axis, (length, count) in enumerate(zip(x.shape, out.shape, strict=True)):
        region = (0, 1) if roi is None or coordinates != "tf_crop_and_resize" else tuple(roi[axis])
        if not (0 < scales[axis] < math.inf and all(map(math.isfinite, region))):
            raise UsageError(f"axis {axis} needs a finite scale above 0 and a finite region")
        if length != count or scales[axis] != 1 or region != (0, 1):
            moved[axis] = _positions(coordinates, length, count, float(scales[axis]), region)

    if mode == "nearest" or not moved:
        tables = [
            np.clip(ROUNDINGS[nearest](_snapped(moved[axis])), 0, length - 1)
            if axis in moved
            else None
            for axis, length in enumerate(x.shape)
        ]
        remap(ctx, out, x, tables)
    else:
        weigh = _triangle if mode == "linear" else functools.partial(cubic_weights, a=cubic_a)
        taps = {}
        for axis, at in moved.items():
            stretch = max(1 / scales[axis], 1) if antialias else 1
            radius = 1 if mode == "linear" else 2
            taps[axis] = _taps(at, x.shape[axis], weigh, radius, stretch, exclude_outside)
        _interpolate(ctx, out, x, taps)
    if coordinates == "tf_crop_and_resize":
        for axis, at in moved.items():
            _overwrite(ctx, out, axis, (at < 0) | (at > x.shape[axis] - 1), extrapolation)


def cubic_weights(distance: Array, a: float) -> Array:
    """Keys's cubic convolution kernel."""
    d = np.abs(distance)
    near = ((a + 2) * d - (a + 3)) * d * d + 1
    far = a * (d - 1) * (d - 2) * (d - 2)
    return np.where(d <= 1, near, np.where(d < 2, far, 0))


def _triangle(distance: Array) -> Array:
    return np.asarray(np.maximum(1 - np.abs(distance), 0))


def _positions(
    coordinates: str, length: int, count: int, scale: float, region: Sequence[float]
) -> Array:
    """Where along the input each output lies."""
    i = np.arange(count, dtype=float)
    match coordinates:
        case "asymmetric":
            return i / scale
        case "tf_half_pixel_for_nn":
            return (i + 0.5) / scale
        case "align_corners":
            return i * (length - 1) / max(count - 1, 1)
        case "tf_crop_and_resize":
            start, end = map(float, region)
            if count == 1:
                return i + (start + end) / 2 * (length - 1)
            offsets: Array = i * (end - start) * (length - 1) / (count - 1)
            return start * (length - 1) + offsets
        case "pytorch_half_pixel" if count == 1:
            return i
        case "half_pixel_symmetric":
            return length / 2 * (1 - count / (scale * length)) + (i + 0.5) / scale - 0.5
    return (i + 0.5) / scale - 0.5


def _snapped(at: Array) -> Array:
    """Scales come as float32, so 17 / 1.7 falls just short of 10; take it as the 10 it means."""
    halves = np.round(at * 2) / 2
    slack = np.minimum((np.abs(at) + 1) * np.finfo(np.float32).eps, 1e-3)
    return np.where(np.abs(at - halves) <= slack, halves, at)


def _taps(
    at: Array,
    length: int,
    weigh: Callable[[Array], Array],
    radius: int,
    stretch: float,
    exclude_outside: bool,
) -> tuple[Array, Array]:
    """Each output's places in the input, and their weights. Antialiasing stretches the filter."""
    reach = math.ceil(radius * stretch)
    places = np.floor(at)[:, None] + np.arange(1 - reach, reach + 1)
    weights = weigh((places - at[:, None]) / stretch)
    if exclude_outside:
        weights[(places < 0) | (places >= length)] = 0
    totals = weights.sum(1, keepdims=True)
    return np.clip(places, 0, length - 1), weights / np.where(totals == 0, 1, totals)


def _interpolate(
    ctx: Context, out: Tensor, x: Tensor, taps: dict[int, tuple[Array, Array]]
) -> None:
    wide = sampling_type(x.dtype)
    # Shrinking first keeps the intermediate tensors small.
    order = sorted(taps, key=lambda axis: (out.shape[axis] / x.shape[axis], -axis))
    while order:
        axes = [order.pop(0)]
        is_next = order and abs(order[0] - axes[0]) == 1
        if is_next and max(taps[axis][0].shape[1] for axis in (*axes, order[0])) <= MAX_JOINT_TAPS:
            axes = sorted([*axes, order.pop(0)])
        shape = [(out if axis in axes else x).shape[axis] for axis in range(x.ndim)]
        result = out if not order and is_float(out.dtype) else ctx.empty(shape, wide)
        _resample(ctx, result, x, axes, [taps[axis] for axis in axes], wide)
        x = result
    if x is not out:
        elementwise(ctx, out, cast(apply("round", operand(0, wide)), out.dtype), [x])


def _resample(
    ctx: Context,
    out: Tensor,
    x: Tensor,
    axes: list[int],
    taps: list[tuple[Array, Array]],
    wide: DType,
) -> None:
    """One launch, along one axis or two neighbours."""
    outer, inner = around(x.shape, axes[0])[0], around(x.shape, axes[-1])[2]
    places, weights = zip(*[(np.zeros((1, 1)), np.ones((1, 1))), *taps][-2:], strict=True)
    counts = tuple(each.shape[1] for each in places)
    pack = pack_size([out, x], inner) if out.size >= SMALL else 1
    together = min(unroll_for(ctx.properties, out.size // pack, pack * wide.itemsize), outer)
    threads = ceil_div(outer, together) * (out.size // outer // pack)
    planes = record(
        PLANES,
        threads=threads,
        outer=outer,
        lengths=[1, *(x.shape[axis] for axis in axes)][-2:],
        taps=counts,
        inner=divisor(inner),
        outputs=[divisor(len(each)) for each in places],
    )
    index = index_type(out.size, x.size, sum(each.size for each in places))
    known = counts if out.size >= SMALL and max(counts) <= MAX_JOINT_TAPS else None
    ctx.launch(
        _kernel(x.dtype, out.dtype, wide, known, pack, together, index),
        out,
        x,
        ctx.constant(np.concatenate(places, None).astype(index)),
        ctx.constant(np.concatenate(weights, None).astype(wide)),
        planes,
        grid=grid_for(ctx.properties, threads),
        block=THREADS,
    )


def _overwrite(ctx: Context, out: Tensor, axis: int, outside: Array, value: float) -> None:
    if outside.any():
        mask = ctx.constant(outside.reshape(-1, *[1] * (out.ndim - axis - 1)))
        filler = ctx.constant(convert(np.asarray(value), out.dtype))
        choice = select(operand(0, BOOL), operand(1, out.dtype), operand(2, out.dtype))
        elementwise(ctx, out, choice, [mask, filler, out])


@functools.cache
def _kernel(
    dtype: DType,
    result: DType,
    wide: DType,
    taps: tuple[int, ...] | None,
    pack: int,
    together: int,
    index: DType,
) -> Kernel:
    @np.errstate(all="ignore")
    def twin(out: Array, x: Array, places: Array, weights: Array, planes: Any) -> None:
        values = convert(x, wide).reshape(-1, *planes["lengths"], planes["inner"]["value"])
        start = 0
        for outputs, count in zip(planes["outputs"]["value"], planes["taps"], strict=True):
            total = np.zeros((len(values), outputs, *values.shape[2:]), wide)
            for tap in range(count):
                column = slice(start + tap, start + outputs * count, count)
                weight = weights[column, None, None]
                np.add(total, weight * values[:, places[column]], out=total, where=weight != 0)
            values, start = total.swapaxes(1, 2), outputs * count
        out[:] = convert(values, result).ravel()

    def cost(out: Any, x: Any, places: Any, weights: Any, planes: Any) -> Cost:
        return Cost(
            bytes=out.nbytes + x.nbytes + places.nbytes + weights.nbytes,
            operations=2 * (out.nbytes // result.itemsize) * int(planes["taps"].prod()),
            precision=precision_of(wide),
        )

    row_taps, column_taps = taps or ("Index(planes.taps[0])", "Index(planes.taps[1])")
    text = source(
        "interpolate.mu",
        T=dtype,
        Result=result,
        Wide=wide,
        Index=index,
        Planes=PLANES,
        ROW_TAPS=row_taps,
        COLUMN_TAPS=column_taps,
        PACK=pack,
        PLANES=together,
        THREADS=THREADS,
    )
    params = [Out(result), In(dtype), In(index), In(wide), Scalar(PLANES)]
    return Kernel("interpolate", params, text, twin, cost)
