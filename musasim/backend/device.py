"""The checks on a device's calls."""

from __future__ import annotations

from abc import abstractmethod
from functools import cached_property
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

from musasim.backend.memory import MAX_ALLOCATION, DeviceAllocation, HostAllocation
from musasim.checks import require_range, require_type
from musasim.interface.blas import Blas
from musasim.interface.communicator import Communicator
from musasim.interface.device import Device, DeviceProperties
from musasim.interface.errors import UnsupportedError
from musasim.interface.kernel import Cost, Estimate, Kernel
from musasim.interface.memory import DeviceBuffer, HostBuffer, IpcHandle, as_array
from musasim.interface.resource import Resource
from musasim.interface.stream import Stream
from musasim.interface.vendor import RdmaOptions

if TYPE_CHECKING:
    from musasim.backend.rank import BaseRank


class BaseDevice(Device):
    def __init__(self, rank: Resource, ordinal: int, properties: DeviceProperties) -> None:
        super().__init__(rank)
        self.ordinal = ordinal
        self.properties = properties
        self.times_are_real = getattr(rank, "backend", None) == "hardware"
        self.kernels_run_on_cpu = getattr(rank, "is_emulated", False)
        self._default_stream: Stream | None = None

    def __str__(self) -> str:
        return f"GPU {self.ordinal} ({self.properties.name})"

    def alloc(self, nbytes: int) -> DeviceBuffer:
        self._require_open()
        require_range("an allocation's size", nbytes, 1, MAX_ALLOCATION)
        return DeviceBuffer(self._alloc(int(nbytes)))

    def alloc_pinned(self, nbytes: int) -> HostBuffer:
        self._require_open()
        require_range("an allocation's size", nbytes, 1, MAX_ALLOCATION)
        return HostBuffer(self._alloc_pinned(int(nbytes)))

    def upload(self, values: ArrayLike) -> DeviceBuffer:
        array = as_array(values)
        buffer = self.alloc(max(array.nbytes, 1))[: array.nbytes]
        buffer.write(array)
        return buffer

    def open_ipc(self, handle: IpcHandle) -> DeviceBuffer:
        self._require_open()
        require_type("the handle", handle, IpcHandle, "get one from DeviceBuffer.ipc_handle()")
        whole = DeviceBuffer(self._open_ipc(handle.token))
        return whole[handle.offset : handle.offset + handle.nbytes]

    def borrow(self, address: int, nbytes: int, owner: object) -> DeviceBuffer:
        self._require_open()
        require_range("an address", address, 1, 2**64 - 1)
        require_range("an allocation's size", nbytes, 1, MAX_ALLOCATION)
        return DeviceBuffer(self._borrow(address, nbytes, owner))

    def _borrow(self, address: int, nbytes: int, owner: object) -> DeviceAllocation:
        raise UnsupportedError(f"no other library has memory on {self}; upload a copy")

    @property
    def stream(self) -> Stream:
        if self._default_stream is None or self._default_stream.closed:
            self._default_stream = self.create_stream()
        return self._default_stream

    def create_stream(self) -> Stream:
        self._require_open()
        return self._create_stream()

    def load(self, *kernels: Kernel) -> None:
        self._require_open()
        for kernel in kernels:
            require_type("each argument of load", kernel, Kernel)

    @cached_property
    def blas(self) -> Blas | None:
        return None

    def estimate(self, cost: Cost) -> Estimate | None:
        return None

    @abstractmethod
    def _alloc(self, nbytes: int) -> DeviceAllocation: ...

    @abstractmethod
    def _alloc_pinned(self, nbytes: int) -> HostAllocation: ...

    @abstractmethod
    def _open_ipc(self, token: bytes) -> DeviceAllocation: ...

    @abstractmethod
    def _create_stream(self) -> Stream: ...

    @abstractmethod
    def _communicator(
        self, rank: BaseRank, ranks: tuple[int, ...], rdma: RdmaOptions
    ) -> Communicator: ...
