"""Launch contexts, through which a kernel function allocates tensors and launches kernels."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from musasim.interface.device import Device
from musasim.interface.kernel import Cost, Kernel
from musasim.interface.stream import Extent, Stream
from musasim.ops.dtypes import supported
from musasim.ops.memory_pool import MemoryPool
from musasim.ops.tensor import Storage, Tensor

if TYPE_CHECKING:
    from musasim.ops.kernels.tuning.history import Tuned

Method: TypeAlias = tuple[Cost, ...]
"""One way to compute a step, as the costs of its launches."""

Choice: TypeAlias = tuple[Method, Sequence[Method]]
"""The method that the tuner chose, and all that it compared."""


def under_each_method(costs: Sequence[Cost], choice: Choice | None) -> list[Method]:
    """What these launches' costs would be if the tuner had chosen each method."""
    chosen, methods = choice or ((), [()])
    rest = list(costs)
    for cost in chosen:
        if cost not in rest:  # The tuner weighed a stand-in, such as attention at a fixed place.
            return [tuple(costs)]
        rest.remove(cost)
    return [(*rest, *method) for method in methods]


class Context(ABC):
    """A kernel function sees shapes and types, never values or addresses.

    So a context may run each launch at once, or record them all, place the tensors by their
    lifetimes and replay the launches later.
    """

    history: Sequence[Tuned] = ()
    """The tuning of a model's earlier plans, which this context may take over."""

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

    def note_methods(self, chosen: Method, methods: Sequence[Method]) -> None:  # noqa: B027
        """Record the methods that the tuner compared by estimated time, and the one it chose."""

    def note_tuned(self, tuned: Tuned) -> None:  # noqa: B027
        """Record what the tuner found by timing, now or in an earlier process."""

    @abstractmethod
    def _storage(self, nbytes: int) -> Storage: ...


class EagerContext(Context, AbstractContextManager["EagerContext"]):
    """Queues each launch at once, on one stream. Closing it frees its tensors."""

    def __init__(self, device: Device, stream: Stream | None = None) -> None:
        super().__init__(device)
        self.stream = stream or device.stream
        self.pool = MemoryPool(self.stream)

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

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _storage(self, nbytes: int) -> Storage:
        return self.pool.storage(nbytes)


class PendingLaunch(NamedTuple):
    """A launch whose buffers are still tensors."""

    kernel: Kernel
    args: tuple[object, ...]
    grid: Extent
    block: Extent
    shared_bytes: int

    def storages(self) -> Iterator[Storage]:
        return (arg.storage for arg in self.args if isinstance(arg, Tensor))


class Recording(Context):
    """Records launches for replay. Its tensors have device memory only if `memory` is given."""

    def __init__(self, device: Device, memory: Context | None = None) -> None:
        super().__init__(device)
        self._memory = memory
        self._launches: list[PendingLaunch] = []
        self._choice: Choice | None = None

    @property
    def kernels(self) -> list[Kernel]:
        return list(dict.fromkeys(each.kernel for each in self._launches))

    @property
    def costs(self) -> list[Cost]:
        return [each.kernel.cost_of(each.args) for each in self._launches]

    @property
    def methods(self) -> list[Method]:
        """The launches' costs under each method of a nested choice, such as Winograd's GEMM."""
        return under_each_method(self.costs, self._choice)

    def note_methods(self, chosen: Method, methods: Sequence[Method]) -> None:
        self._choice = self._choice or (chosen, methods)

    def constant(self, values: ArrayLike) -> Tensor:
        array = np.asarray(values)
        if self._memory is None:
            return self.empty(array.shape, array.dtype)
        return self._memory.constant(array)

    def launch(
        self, kernel: Kernel, *args: object, grid: Extent, block: Extent, shared_bytes: int = 0
    ) -> None:
        self._launches.append(PendingLaunch(kernel, args, grid, block, shared_bytes))

    def replay(self, ctx: Context, repeats: int = 1) -> None:
        for kernel, args, grid, block, shared_bytes in self._launches * repeats:
            ctx.launch(kernel, *args, grid=grid, block=block, shared_bytes=shared_bytes)

    def _storage(self, nbytes: int) -> Storage:
        return self._memory._storage(nbytes) if self._memory else Storage(nbytes)
