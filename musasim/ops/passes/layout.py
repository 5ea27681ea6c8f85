"""Puts weights and images in the order that the GEMM kernels read fastest.

A convolution becomes a channels-last one between two transpositions. The second sinks through the
steps that follow, until it meets the next convolution's first and they cancel.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from musasim.ops.dtypes import INT8, INT16, UINT8, Shape
from musasim.ops.kernels import expr as ex
from musasim.ops.kernels.layout import MAX_ACCESS_BYTES, next_power_of_two
from musasim.ops.operators import movement
from musasim.ops.operators.elementwise import ELEMENTWISE
from musasim.ops.operators.linear import CONV, DECONV, MATMUL, inverse
from musasim.ops.operators.movement import (
    CONCAT,
    PAD,
    RESHAPE,
    SLICE,
    TRANSPOSE,
    reshape,
    transpose,
)
from musasim.ops.operators.reductions import GROUP_STATISTICS, LAYER_NORM, REDUCE
from musasim.ops.operators.sampling import RESIZE
from musasim.ops.operators.windows import POOL
from musasim.ops.passes import folding
from musasim.ops.passes.program import Program, cast_source, producer, rebuilt
from musasim.ops.passes.views import transposed_copy, view_chain
from musasim.ops.registry import Operand, as_operand
from musasim.ops.values import Step, Value

# The attributes that have an entry for each axis.
_BY_AXIS = {SLICE: ["ranges"], PAD: ["starts", "ends"], RESIZE: ["shape", "scales"]}


def arrange(program: Program) -> None:
    program.rewrite(_match_signedness, _column_major_weights)
    # One convolution alone would only gain a transposition of its result.
    if sum(step.operator in (CONV, DECONV) for step in program.steps()) > 1:
        program.rewrite(_convolve_channels_last, _sink_transpose, folding.simplify)
        program.rewrite(_pad_colours)
    else:
        program.rewrite(lambda _, s: _sink_transpose(_, s) if s.operator is REDUCE else None)


def _match_signedness(program: Program, step: Step) -> Operand | None:
    """Tensor cores need both factors signed or both unsigned, so convert constant weights."""
    if step.operator not in (MATMUL, CONV):
        return None
    (a, b), (a_zero, b_zero, *extras) = step.operands[:2], step.inputs[2:]
    if a.dtype == b.dtype or not b.constant or (b_zero and not b_zero.constant):
        return None
    shift = {UINT8: 128, INT8: -128}[a.dtype]
    recode = ex.cast(ex.cast(ex.operand(0, b.dtype), INT16) + shift, a.dtype)
    weights, zero = (
        ELEMENTWISE.result(given, expr=recode)
        for given in (b, b_zero or as_operand(np.zeros((), b.dtype)))
    )
    return rebuilt(step, [a, weights, a_zero, zero, *extras])


def _column_major_weights(program: Program, step: Step) -> Operand | None:
    """Transpose 8-bit or unaligned weights once, or the GEMM would repack them at every run."""
    if step.operator is not MATMUL or "filters" in step.attributes:
        return None
    a, b = step.operands[:2]
    size = b.dtype.itemsize
    if not b.constant or size > 2 or (size == 2 and b.shape[-1] * size % MAX_ACCESS_BYTES == 0):
        return None
    order = (*range(b.ndim - 2), b.ndim - 1, b.ndim - 2)
    return rebuilt(step, [a, transpose(b, order), *step.inputs[2:]], filters=order)


def _convolve_channels_last(program: Program, step: Step) -> Operand | None:
    if step.operator not in (CONV, DECONV) or "channels_last" in step.attributes:
        return None
    x, w = step.operands[:2]
    taps = range(2, w.ndim)
    filters: Shape = (1, *taps, 0) if step.operator is DECONV else (0, *taps, 1)
    if step.operator is CONV and w.shape[1] == 1 < step.attributes["group"]:
        filters = (*taps, 1, 0)
    images = [value and as_channels_last(value, x.ndim) for value in (x, *step.inputs[4:])]
    inputs = images[0], transpose(w, filters), *step.inputs[2:4], *images[1:]
    return movement.to_channels_first(rebuilt(step, inputs, channels_last=True, filters=filters))


def _sink_transpose(program: Program, step: Step) -> Operand | None:
    """Move a transposition from channels-last past a step, which then runs channels-last."""
    result = step.outputs[0]
    if step.operator is RESHAPE:
        return _shuffle_channels_last(result)
    if step.operator is LAYER_NORM:
        return _group_norm_channels_last(step)
    sources = [x for x in step.operands if x.ndim == result.ndim and _is_transposed_image(x)]
    if not sources or len(step.outputs) > 1:
        return None
    order, options = movement.channels_last_order(result.ndim), step.attributes
    changed: dict[str, Any]
    if step.operator is ELEMENTWISE and any(value.size == result.size for value in sources):
        changed = {}
    elif step.operator is POOL and not options.get("channels_last"):
        changed = {"channels_last": True}
    elif step.operator is REDUCE:
        changed = {"axes": tuple(sorted(map(order.index, options["axes"])))}
    elif step.operator is CONCAT:
        changed = {"axis": order.index(options["axis"])}
    elif step.operator is RESIZE and (options["roi"] or result.shape[1] % 8):
        return None  # Class scores end a model, and are cheaper to transpose before they grow.
    elif step.operator in _BY_AXIS:
        names = _BY_AXIS[step.operator]
        changed = {name: tuple(options[name][axis] for axis in order) for name in names}
    else:
        return None
    inputs = [value and as_channels_last(value, result.ndim) for value in step.inputs]
    return movement.to_channels_first(rebuilt(step, inputs, **changed))


def _shuffle_channels_last(result: Value) -> Operand | None:
    """A channel shuffle takes a copy anyway, which may as well keep the channels last."""
    if not any(x.shape == result.shape and _is_transposed_image(x) for x in view_chain(result)):
        return None
    copy = transposed_copy(result, movement.channels_last_order(result.ndim))
    return copy and movement.to_channels_first(copy)


def _group_norm_channels_last(norm: Step) -> Operand | None:
    """A group norm is traced as a layer norm of rows that each hold some whole channels."""
    rows, result, options = norm.operands[0], norm.outputs[0], norm.attributes
    image = (producer(rows, RESHAPE) or norm).operands[0]
    is_plain = len(norm.operands) == len(norm.outputs) == 1 and not options["rms"]
    if not is_plain or options["axis"] != 2 or not _is_transposed_image(image) or not rows.size:
        return None
    if rows.shape[0] != image.shape[0] or image.shape[1] % rows.shape[1]:
        return None
    x = as_channels_last(image, image.ndim)
    statistics = GROUP_STATISTICS.results(x, groups=rows.shape[1], epsilon=options["epsilon"])
    mean, factor = (ex.operand(number, statistics[0].dtype) for number in (1, 2))
    scaled = (ex.cast(ex.operand(0, x.dtype), mean.dtype) - mean) * factor
    normalised = ELEMENTWISE.result(x, *statistics, expr=ex.cast(scaled, result.dtype))
    return reshape(movement.to_channels_first(normalised), result.shape)


def _pad_colours(program: Program, step: Step) -> Operand | None:
    """Tensor cores read whole words, so the launch that narrows an image also pads its pixels."""
    if step.operator is not CONV or step.attributes["group"] != 1 or "channels" in step.attributes:
        return None
    x, filters = step.operands[:2]
    planes, channels = producer(x, TRANSPOSE), x.shape[-1]
    source = cast_source(planes.operands[0]) if planes else None
    if not planes or not source or x.dtype.itemsize != 2 or not 0 < channels < 8:
        return None
    colours = movement.split(rebuilt(planes, [source]), channels, -1)
    padded = max(next_power_of_two(channels), 2)
    place, chosen = ex.operand(channels, UINT8), ex.constant(0, source.dtype)
    for number in range(channels):
        chosen = ex.select(
            ex.apply("equal", place, number), ex.operand(number, source.dtype), chosen
        )
    pixels = ELEMENTWISE.result(
        *colours, np.arange(padded, dtype=UINT8), expr=ex.cast(chosen, x.dtype)
    )
    longer = movement.pad(filters, [0, padded - channels], axes=[-1])
    return rebuilt(step, [pixels, longer, *step.inputs[2:]], channels=channels)


def _is_transposed_image(value: Value) -> bool:
    step = producer(value, TRANSPOSE)
    order = inverse(movement.channels_last_order(value.ndim))
    return value.ndim > 2 and step is not None and step.attributes["perm"] == order


def as_channels_last(value: Value, rank: int) -> Operand:
    if value.ndim == rank and _is_transposed_image(value):
        assert value.step is not None
        return value.step.operands[0]
    return movement.to_channels_last(reshape(value, (*[1] * (rank - value.ndim), *value.shape)))
