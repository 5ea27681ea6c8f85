"""A GPU."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

from numpy.typing import ArrayLike

from musasim.interface.blas import Blas
from musasim.interface.kernel import Cost, Estimate, Kernel
from musasim.interface.memory import DeviceBuffer, HostBuffer, IpcHandle
from musasim.interface.pci import PciPlace
from musasim.interface.resource import Resource
from musasim.interface.stream import Stream


@dataclass(frozen=True, kw_only=True)
class DeviceProperties:
    """What the driver tells of a GPU. Sizes are in bytes, and `processors` are multiprocessors."""

    name: str
    dialect: str
    """`mu` (MUSA) or `cu` (CUDA)."""
    arch: str
    """The compiler's name for it, such as `mp_31` or `sm_90`."""
    memory: int
    cache: int
    processors: int
    warp_size: int
    threads_per_block: int
    threads_per_processor: int
    shared_memory: int
    """The most bytes that one block may use."""
    max_block: tuple[int, int, int]
    max_grid: tuple[int, int, int]
    dmabuf: bool
    integrated: bool
    pci: PciPlace


class Device(Resource, ABC):
    """A GPU. Listing it costs nothing; its context is made at first use."""

    ordinal: int
    properties: DeviceProperties
    times_are_real: bool
    """Whether timing two kernels tells which is the faster on hardware."""
    weighs_tilings = False
    """Whether `estimate` tells which of two tilings is the faster, and not just two methods."""
    memory_is_on_host = False
    """Whether each byte that is written takes a byte of the host's own memory."""
    kernels_run_on_cpu = False
    """Whether the CPU runs each thread of a kernel's source, so that large launches are slow."""

    @abstractmethod
    def free_memory(self) -> int:
        """The bytes that can still be allocated."""

    @abstractmethod
    def counters(self) -> dict[str, int]:
        """Its memory and PCIe errors since the driver loaded, less those that cannot be read."""

    @abstractmethod
    def throttling(self) -> tuple[str, ...] | None:
        """Why heat or its power supply lowers its clocks just now; None if the driver cannot tell.

        Running at its power limit is normal, and is not listed.
        """

    @abstractmethod
    def alloc(self, nbytes: int) -> DeviceBuffer:
        """Device memory, aligned to 256 bytes, with unspecified content."""

    @abstractmethod
    def alloc_pinned(self, nbytes: int) -> HostBuffer:
        """Host memory that copies reach at full speed, and asynchronously."""

    @abstractmethod
    def upload(self, values: ArrayLike) -> DeviceBuffer:
        """A new buffer that holds an array's bytes."""

    @abstractmethod
    def open_ipc(self, handle: IpcHandle) -> DeviceBuffer:
        """Map another rank's buffer. Close the mapping before its owner frees the memory."""

    @abstractmethod
    def borrow(self, address: int, nbytes: int, owner: object) -> DeviceBuffer:
        """Another library's memory on this real GPU. `owner` is held until the buffer closes."""

    @property
    @abstractmethod
    def stream(self) -> Stream:
        """The default stream. Like any other, it is ordered with the rest by events alone."""

    @abstractmethod
    def create_stream(self) -> Stream:
        """A new stream, whose work may overlap that of the others."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for the work on all of this device's streams."""

    @abstractmethod
    def load(self, *kernels: Kernel) -> None:
        """Compile kernels now, side by side, so that no launch has to."""

    @property
    @abstractmethod
    def blas(self) -> Blas | None:
        """The vendor's BLAS, where it loads."""

    @abstractmethod
    def estimate(self, cost: Cost) -> Estimate | None:
        """What a launch would take if repeated alone, where the device has a model of itself."""
