"""Operators whose indices are read when a model is planned, like any other shape arithmetic.

Exporters use them for masks and assignments to slices, where the indices follow from shapes.
"""

from __future__ import annotations

import math

import numpy as np

from musasim.interface.errors import UnsupportedError, UsageError
from musasim.ops.dtypes import INT64, Array
from musasim.ops.limits import check_host_memory
from musasim.ops.operators.checks import one_axis, require_indices
from musasim.ops.operators.indexing import gather
from musasim.ops.operators.movement import concat, reshape
from musasim.ops.readers.onnx_table import means
from musasim.ops.registry import Operand
from musasim.ops.values import Value, constant


@means("NonZero")
def _non_zero(x: Value) -> Operand:
    check_host_memory("the indices", x.size * x.ndim * INT64.itemsize)
    return constant(np.argwhere(x.numpy()).T, INT64)


@means("ScatterND")
def _scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Operand:
    require_indices("ScatterND", indices)
    depth = indices.shape[-1]
    if updates.shape != (*indices.shape[:-1], *x.shape[depth:]) or depth > x.ndim:
        raise UsageError(f"the updates {updates} do not fit {x} at the indices {indices}")
    coordinates = indices.numpy().reshape(math.prod(indices.shape[:-1]), depth).T
    return _replaced(x, tuple(coordinates), updates, reduction)


@means("ScatterElements", "Scatter")
def _scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Operand:
    require_indices("ScatterElements", indices)
    if updates.shape != indices.shape or indices.ndim != x.ndim:
        raise UsageError(f"the updates {updates} do not fit {x} at the indices {indices}")
    coordinates = list(np.indices(indices.shape, sparse=True))
    coordinates[one_axis(axis, x.ndim)] = indices.numpy()
    return _replaced(x, tuple(coordinates), updates, reduction)


def _replaced(x: Value, coordinates: tuple[Array, ...], updates: Value, reduction: str) -> Operand:
    """A scatter is a gather, from the old rows followed by the new ones."""
    if reduction != "none":
        raise UnsupportedError(f"musasim scatters without a reduction, not with {reduction!r}")
    outer, row = x.shape[: len(coordinates)], x.shape[len(coordinates) :]
    old, places = math.prod(outer), np.broadcast(*coordinates)
    check_host_memory("the indices", old * INT64.itemsize)
    sources = np.arange(old, dtype=INT64).reshape(outer)
    sources[coordinates] = np.arange(old, old + places.size).reshape(places.shape)
    rows = concat([reshape(x, (old, *row)), reshape(updates, (places.size, *row))])
    return gather(rows, sources)
