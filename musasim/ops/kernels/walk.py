"""Several views of one shape, as a kernel's argument. walk.h reads it on the device."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from musasim.ops.dtypes import INT64, Array, DType
from musasim.ops.kernels.layout import divisor, padded, strided
from musasim.ops.kernels.source import DIVISOR, struct

# Kernels that are not tuned pad every walk to this many axes, so that one variant serves them.
COMMON_RANK = 4
SECTOR = 32
"""Device memory is read in pieces of at least this many bytes."""


@functools.cache
def walk_type(views: int, rank: int) -> DType:
    return struct(
        count=INT64, extents=(DIVISOR, rank), offsets=(INT64, views), strides=(INT64, (views, rank))
    )


def make_walk(
    extents: Sequence[int], strides: Sequence[Sequence[int]], offsets: Sequence[int], rank: int
) -> Any:
    """The argument, which lists the axes from the last to the first."""
    fields = (
        math.prod(extents),
        [divisor(extent) for extent in padded(extents[::-1], rank, 1)],
        list(offsets),
        [padded(steps[::-1], rank) for steps in strides],
    )
    return np.array(fields, walk_type(len(strides), rank))[()]


def walk_axes(walk: Any) -> tuple[list[int], list[list[int]], list[int]]:
    """The extents, strides and offsets that a walk was made from, with its padding."""
    extents = walk["extents"]["value"][::-1].tolist()
    return extents, walk["strides"][:, ::-1].tolist(), walk["offsets"].tolist()


def walk_views(walk: Any, *buffers: Array) -> list[Array]:
    """For twins: each buffer as the walk sees it."""
    extents, strides, offsets = walk_axes(walk)
    return [
        strided(flat, extents, steps, offset)
        for flat, steps, offset in zip(buffers, strides, offsets, strict=True)
    ]


def bytes_moved(walk: Any, dtypes: Sequence[DType]) -> int:
    """Broadcast elements count once, and scattered ones with the sectors that they lie in."""
    extents, strides, _ = walk_axes(walk)
    total = 0
    for steps, dtype in zip(strides, dtypes, strict=True):
        axes = [(n, abs(step)) for n, step in zip(extents, steps, strict=True) if step and n > 1]
        gap = min((step for _, step in axes), default=1) * dtype.itemsize
        total += math.prod(n for n, _ in axes) * min(gap, SECTOR)
    return total
