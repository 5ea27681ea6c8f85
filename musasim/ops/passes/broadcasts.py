"""Keeps masks, positions and biases that exporters repeat for each sample at their own size."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from musasim.ops.dtypes import BOOL, Array
from musasim.ops.operators.elementwise import ELEMENTWISE
from musasim.ops.operators.indexing import GATHER, GATHER_ND
from musasim.ops.operators.movement import EXPAND, RESHAPE, reshape, tile
from musasim.ops.passes import folding
from musasim.ops.passes.program import Program, content, rebuilt
from musasim.ops.passes.views import split_axes
from musasim.ops.registry import Operand
from musasim.ops.values import Step, Value, constant


def drop_repeats(program: Program) -> None:
    unit_of = functools.cache(_unit)
    rule = functools.partial(_before_repeating, unit_of=unit_of)
    program.rewrite(_gather_in_order, rule, folding.simplify, folding.fold_constants)


def _before_repeating(
    program: Program, step: Step, unit_of: Callable[[Value], Operand]
) -> Operand | None:
    result = step.outputs[0]
    if step.operator is GATHER and step.attributes["axis"] == 0 and result.size:
        table, indices = step.operands
        unit = unit_of(indices)
        return None if unit is indices else _tiled(rebuilt(step, [table, unit]), result.shape)
    if step.operator is not ELEMENTWISE or not result.size:
        return None
    units = [unit_of(value) for value in step.operands]
    for place, (value, unit) in enumerate(zip(step.operands, units, strict=True)):
        if 0 < unit.ndim < result.ndim and 1 < unit.shape[0] < value.shape[0]:
            units[place] = value
    if units == step.operands:
        return None
    periods = sorted({unit.shape[0] for unit in units if unit.ndim == result.ndim} - {1})
    if len(periods) < 2:
        return _tiled(rebuilt(step, units), result.shape)
    if len(periods) > 2 or periods[1] % periods[0]:
        return None
    # As with a mask for each window of an image, where images and windows share an axis.
    split = [
        reshape(unit, (-1, min(unit.shape[0], periods[0]), *unit.shape[1:]))
        if unit.ndim == result.ndim
        else unit
        for unit in units
    ]
    computed = rebuilt(step, split)
    return _tiled(reshape(computed, (-1, *computed.shape[2:])), result.shape)


def _tiled(unit: Operand, shape: Sequence[int]) -> Operand:
    return tile(unit, [whole // part for whole, part in zip(shape, unit.shape, strict=True)])


def _unit(value: Value) -> Operand:
    """What the value is tiled from. Only its first axis may have a period other than 1."""
    source = value
    while source.step and source.step.operator is RESHAPE:
        source = source.step.operands[0]
    if source.step and source.step.operator is EXPAND:
        repeated = source.step.operands[0]
        kept = (*[1] * (source.ndim - repeated.ndim), *repeated.shape)
        if (shape := _unit_shape(value.shape, source.shape, kept)) and shape != value.shape:
            return reshape(repeated, shape)
    # A bias or a gain keeps its length, so that layers are alike whatever their weights.
    is_vector = value.size == max(value.shape, default=1) and value.dtype != BOOL
    if is_vector or (array := content(value)) is None:
        return value
    unit = _without_repeats(array)
    return value if unit.shape == value.shape else constant(unit.copy())


def _unit_shape(shape: Sequence[int], fine: Sequence[int], kept: Sequence[int]) -> tuple[int, ...]:
    """For `kept` expanded to `fine` and reshaped to `shape`. Empty if that is no tiling."""
    axes = [(extent, part) for extent, part in zip(fine, kept, strict=True) if extent > 1]
    groups = split_axes([n for n in shape if n > 1], [extent for extent, _ in axes])
    if not groups:
        return ()
    unit: list[int] = []
    for extent in shape:
        parts = [axes[axis][1] for axis in groups.pop(0)] if extent > 1 else []
        period, varies = math.prod(parts), [part > 1 for part in parts]
        if varies != sorted(varies) or (period not in (1, extent) and (unit or len(shape) < 3)):
            return ()
        unit.append(period)
    return tuple(unit)


def _without_repeats(array: Array) -> Array:
    bits = array.view(f"u{array.itemsize}")
    for axis, extent in enumerate(bits.shape):
        lines = bits.swapaxes(0, axis)
        periods = range(1, extent) if axis == 0 and bits.ndim > 2 else [1]
        for period in (period for period in periods if extent % period == 0):
            if np.array_equal(lines[period:], lines[:-period]):
                bits = lines[:period].swapaxes(0, axis)
                break
    return bits.view(array.dtype)


def _gather_in_order(program: Program, step: Step) -> Operand | None:
    """Hugging Face's models index their padding mask with every coordinate in turn."""
    if step.operator not in (GATHER, GATHER_ND) or step.attributes.get("batch_dims"):
        return None
    (x, indices), result = step.operands, step.outputs[0]
    if not 0 < x.size == result.size or (given := content(indices)) is None:
        return None
    is_nd = step.operator is GATHER_ND
    extents = x.shape[: indices.shape[-1]] if is_nd else [x.shape[step.attributes["axis"]]]
    in_order = np.moveaxis(np.indices(extents), 0, -1).ravel()
    return reshape(x, result.shape) if np.array_equal(given.ravel(), in_order) else None
