"""Strided views of tensors, and the index arithmetic that launches share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from musasim.checks import misuse
from musasim.interface.device import DeviceProperties
from musasim.interface.errors import UsageError
from musasim.ops.dtypes import FLOAT64, INT32, INT64, Array, DType, Shape
from musasim.ops.tensor import Tensor

THREADS = 256
MAX_ACCESS_BYTES = 16
BYTES_IN_FLIGHT = 32
MAX_LOADS_IN_FLIGHT = 8
# Half of int32's range, so that an index may step a whole grid past its end.
MAX_SHORT_INDEX = 2**30
# Below this many elements a launch's fixed cost hides any tuning, so one plain variant serves all.
SMALL = 1024


@dataclass(frozen=True)
class View:
    """Elements of a tensor: `offset`, plus each coordinate times its stride, in elements."""

    tensor: Tensor
    shape: Shape
    strides: Shape
    offset: int = 0

    def __post_init__(self) -> None:
        first, last = self.span()
        if self.size and (min(self.shape, default=0) < 0 or first < 0 or last >= self.tensor.size):
            raise misuse("out of bounds", f"elements {first} to {last} lie outside {self.tensor}")

    @staticmethod
    def of(whole: Tensor | View) -> View:
        if isinstance(whole, View):
            return whole
        return View(whole, whole.shape, dense_strides(whole.shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    def span(self) -> tuple[int, int]:
        """The lowest and highest flat index that the view reaches."""
        first = last = self.offset
        for extent, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                first += (extent - 1) * stride
            else:
                last += (extent - 1) * stride
        return first, last

    def permute(self, axes: Sequence[int]) -> View:
        shape = tuple(self.shape[axis] for axis in axes)
        return View(self.tensor, shape, tuple(self.strides[axis] for axis in axes), self.offset)

    def slice(self, axis: int, start: int, count: int, step: int = 1) -> View:
        """`count` elements along `axis`, from `start` on. `step` may be negative."""
        shape, strides = list(self.shape), list(self.strides)
        offset = self.offset + start * strides[axis]
        shape[axis] = count
        strides[axis] *= step if count > 1 else 1
        return View(self.tensor, tuple(shape), tuple(strides), offset)

    def broadcast_to(self, shape: Sequence[int]) -> View:
        added = len(shape) - len(self.shape)
        if added < 0 or any(
            n not in (1, m) for n, m in zip(self.shape, shape[added:], strict=True)
        ):
            raise UsageError(f"shape {list(self.shape)} does not broadcast to {list(shape)}")
        kept = (0 if n == 1 else step for n, step in zip(self.shape, self.strides, strict=True))
        return View(self.tensor, tuple(shape), (*[0] * added, *kept), self.offset)


def require_like(tensor: Tensor | View, shape: Sequence[int], dtype: DType) -> None:
    if tensor.shape != tuple(shape) or tensor.dtype != dtype:
        got = f"{tensor.dtype} {list(tensor.shape)}"
        raise UsageError(f"the kernel needs {dtype} {list(shape)} here, but got {got}")


def as_bits(tensor: Tensor) -> Tensor:
    """As unsigned integers, so that a kernel that only moves data needs one variant a width."""
    bits = np.dtype(f"u{tensor.dtype.itemsize}")
    return Tensor(tensor.shape, bits, tensor.storage, tensor.offset)


def precision_of(dtype: DType) -> str:
    """The `Cost.precision` of scalar work on `dtype`. Integers go at about float32's rate."""
    return "float64" if dtype == FLOAT64 else "float32"


def dense_strides(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def around(shape: Sequence[int], axis: int) -> tuple[int, int, int]:
    """A shape as three extents: all before `axis`, `axis` itself, and all after it."""
    if not -len(shape) <= axis < len(shape):
        raise UsageError(f"shape {list(shape)} has no axis {axis}")
    axis %= len(shape)
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def merge_axes(shape: Sequence[int], *strides: Sequence[int]) -> tuple[list[int], list[list[int]]]:
    """The fewest axes, at least one, that walk several views of one shape in the same order."""
    extents: list[int] = []
    merged: list[list[int]] = [[] for _ in strides]
    for axis, extent in enumerate(shape):
        if extent == 1:
            continue
        pairs = list(zip(merged, strides, strict=True))
        if extents and all(kept[-1] == given[axis] * extent for kept, given in pairs):
            extents[-1] *= extent
            for kept, given in pairs:
                kept[-1] = given[axis]
        else:
            extents.append(extent)
            for kept, given in pairs:
                kept.append(given[axis])
    return (extents, merged) if extents else ([1], [[1] for _ in strides])


def strided(flat: Array, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Array:
    """A twin's view of a buffer. NumPy checks that it stays inside."""
    size = flat.itemsize
    steps = [stride * size for stride in strides]
    return np.ndarray(shape, flat.dtype, flat.view(np.uint8).data, offset * size, steps)


def padded(values: Sequence[Any], length: int, filler: Any = 0) -> list[Any]:
    """`values`, lengthened to fill an array in a struct."""
    return [*values, *[filler] * (length - len(values))]


def ceil_div(count: int, by: int) -> int:
    return -(-count // by)


def next_power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def divisor(value: int) -> tuple[int, int, int]:
    """A `Divisor`: dividing an int32 by it takes a multiplication and a shift."""
    value = max(value, 1)
    shift = (value - 1).bit_length()
    magic = ((1 << 32) * ((1 << shift) - value)) // value + 1
    return (value, magic, shift) if shift < 32 else (value, 0, 31)


def index_type(*sizes: int) -> DType:
    """The type of `Index` in a kernel whose indices stay below these sizes."""
    return INT32 if max(sizes) <= MAX_SHORT_INDEX else INT64


def pack_size(tensors: Sequence[Tensor | None], *extents: int) -> int:
    """The most elements that one access may take from each tensor, dividing every extent."""
    given = [tensor for tensor in tensors if tensor is not None]
    widest = MAX_ACCESS_BYTES // max(tensor.dtype.itemsize for tensor in given)
    aligned = (tensor.alignment // tensor.dtype.itemsize for tensor in given)
    return math.gcd(widest, *aligned, *extents)


def unroll_for(properties: DeviceProperties, packs: int, pack_bytes: int) -> int:
    """The packs that a thread loads at once: enough to keep the memory busy, and the GPU full."""
    # A quarter of the threads that fit keep it full, when each has several loads in flight.
    room = 4 * packs // (properties.processors * properties.threads_per_processor)
    most = min(BYTES_IN_FLIGHT // pack_bytes, MAX_LOADS_IN_FLIGHT, room)
    return 1 << max(most.bit_length() - 1, 0)


def grid_for(properties: DeviceProperties, count: int, per_block: int = THREADS) -> int:
    """Blocks for `count` items, within the device's limit: the kernel must loop over the rest."""
    most = min(properties.max_grid[0], MAX_SHORT_INDEX // max(per_block, THREADS))
    return max(1, min(ceil_div(count, per_block), most))
