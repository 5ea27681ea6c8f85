"""What a kernel function works through: it asks for tensors, and launches kernels on them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from musasim.interface.device import Device
from musasim.interface.kernel import Kernel
from musasim.interface.stream import Extent, Stream
from musasim.ops.dtypes import supported
from musasim.ops.pool import Pool
from musasim.ops.tensor import Storage, Tensor


class Context(ABC):
    """A kernel function sees shapes and types, never values or addresses.

    So a context may run each launch at once, or record them all, place the tensors by their
    lifetimes and replay the launches later.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self.properties = device.properties

    def empty(self, shape: Sequence[int], dtype: DTypeLike) -> Tensor:
        """A tensor with unspecified content, for a result or for scratch."""
        dtype = supported(dtype)
        nbytes = max(math.prod(map(int, shape)), 0) * dtype.itemsize
        return Tensor(shape, dtype, self._storage(nbytes))

    @abstractmethod
    def constant(self, values: ArrayLike) -> Tensor:
        """A tensor with these values, which no kernel may write."""

    @abstractmethod
    def launch(
        self, kernel: Kernel, *args: object, grid: Extent, block: Extent, shared_bytes: int = 0
    ) -> None:
        """As `Stream.launch`, with tensors for buffers. An `Out` may be written only in part."""

    @abstractmethod
    def _storage(self, nbytes: int) -> Storage: ...


class EagerContext(Context):
    """Queues each launch at once, on one stream. Closing it frees its tensors."""

    def __init__(self, device: Device, stream: Stream | None = None) -> None:
        super().__init__(device)
        self.stream = stream or device.stream
        self.pool = Pool(self.stream)

    def constant(self, values: ArrayLike) -> Tensor:
        array = np.asarray(values)
        tensor = self.empty(array.shape, array.dtype)
        tensor.write(array.astype(tensor.dtype, copy=False))
        return tensor

    def launch(
        self, kernel: Kernel, *args: object, grid: Extent, block: Extent, shared_bytes: int = 0
    ) -> None:
        plain = [arg.buffer if isinstance(arg, Tensor) else arg for arg in args]
        self.stream.launch(kernel, *plain, grid=grid, block=block, shared_bytes=shared_bytes)

    def close(self) -> None:
        self.pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _storage(self, nbytes: int) -> Storage:
        return self.pool.storage(nbytes)
