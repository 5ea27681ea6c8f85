"""A simulated GPU, as one rank sees it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from musasim.backend.device import BaseDevice
from musasim.backend.rank import BaseRank
from musasim.hardware.faults import FaultKind
from musasim.interface.blas import BLAS
from musasim.interface.communicator import Communicator
from musasim.interface.device import DeviceProperties
from musasim.interface.errors import DeviceError, OutOfMemoryError, UsageError
from musasim.interface.kernel import Cost, Estimate
from musasim.interface.vendor import RdmaOptions
from musasim.model.kernel import kernel_work
from musasim.sim.core.memory import SimDeviceAllocation, SimHostAllocation
from musasim.sim.gpu.blas import SimBlas
from musasim.sim.gpu.commands import checked_cost
from musasim.sim.gpu.stream import SimStream

if TYPE_CHECKING:
    from musasim.sim.host.rank import SimRank

# The driver's own error numbers.
OUT_OF_MEMORY, DEVICE_UNAVAILABLE = 2, 46


class SimDevice(BaseDevice):
    memory_is_on_host = True
    number: int
    """Across the cluster."""

    def __init__(self, rank: SimRank, ordinal: int) -> None:
        self.rank = rank
        self.world = world = rank.world
        self.number = rank.first_device + ordinal
        self.streams: dict[SimStream, None] = {}
        self.stream_numbers: Iterator[int] = itertools.count()
        chip = world.profile.gpu
        self.weighs_tilings = chip.weighs_tilings
        properties = DeviceProperties(
            name=chip.name,
            dialect=chip.dialect,
            arch=chip.arch,
            memory=chip.memory,
            cache=chip.cache,
            processors=chip.processors,
            warp_size=chip.warp_size,
            threads_per_block=1024,
            threads_per_processor=chip.threads_per_processor,
            shared_memory=chip.shared_memory,
            max_block=(1024, 1024, 64),
            max_grid=(2**31 - 1, 65535, 65535),
            dmabuf=self.offers_dmabuf(),
            integrated=False,
            pci=world.topology.pci_place(self.number, nic=False),
        )
        super().__init__(rank, ordinal, properties)

    def free_memory(self) -> int:
        self._require_open()
        self.rank.peek("free memory")
        self.require_alive()
        if self.has_fault("out_of_memory"):
            return 0
        return self.properties.memory - self.world.memory_in_use[self.number]

    def counters(self) -> dict[str, int]:
        self._require_open()
        self.rank.peek("a GPU's counters")
        self.require_alive()
        return {"ecc_uncorrected": self.world.faults.onsets["ecc_error", self.number]}

    def throttling(self) -> tuple[str, ...]:
        self._require_open()
        self.rank.peek("a GPU's clocks")
        return ("thermal slowdown",) if self.has_fault("gpu_throttled") else ()

    def synchronize(self) -> None:
        self._require_open()
        self.require_alive()
        for stream in list(self.streams):
            stream.synchronize()

    @cached_property
    def blas(self) -> SimBlas | None:
        profile = self.world.profile
        return SimBlas(profile.gpu.dialect) if BLAS in profile.implementation else None

    def estimate(self, cost: Cost) -> Estimate:
        return kernel_work(self.world.profile, checked_cost(cost, "the cost to estimate")).estimate

    def offers_dmabuf(self) -> bool:
        return self.world.profile.gpu.dmabuf and not self.has_fault("no_dmabuf")

    def has_fault(self, kind: FaultKind) -> bool:
        if not self.world.faults.planned:
            return False
        self.rank.task.sync()
        return self.world.faults.is_active(kind, self.number)

    def require_alive(self) -> None:
        if self.has_fault("gpu_lost"):
            raise DeviceError(
                f"{self} failed with DEVICE_UNAVAILABLE ({DEVICE_UNAVAILABLE}): the GPU is lost, "
                "with all that was on it; use another",
                DEVICE_UNAVAILABLE,
            )

    def drain(self) -> None:
        """Wait for queued work before memory goes, as the driver does."""
        for device in self.rank.gpus:
            for stream in list(device.streams):
                stream.drain()

    def _alloc(self, nbytes: int) -> SimDeviceAllocation:
        self.rank.task.sync()
        if nbytes > (free := self.free_memory()):
            raise OutOfMemoryError(
                f"cannot allocate {nbytes} bytes on {self}: {free} of {self.properties.memory} "
                "are free. Free some memory, or use another GPU",
                OUT_OF_MEMORY,
            )
        self.world.memory_in_use[self.number] += nbytes
        return SimDeviceAllocation(self, self.world.new_storage(nbytes, self.number, watched=True))

    def _alloc_pinned(self, nbytes: int) -> SimHostAllocation:
        self.require_alive()
        return SimHostAllocation(self.rank, nbytes, self)

    def _open_ipc(self, token: bytes) -> SimDeviceAllocation:
        self.require_alive()
        owner = self.world.exported.get(int.from_bytes(token))
        domain = self.world.topology.domain_gpus
        if owner is None or owner.device.number // domain != self.number // domain:
            raise UsageError(
                "the IPC handle names no memory on this host: it was freed, or its rank is "
                "elsewhere. Simulated ranks share a host with ranks_per_host"
            )
        if owner.device.rank is self.rank:
            raise UsageError("a rank cannot open its own IPC handle; use the buffer itself")
        return SimDeviceAllocation(self, owner.storage, mapped=True)

    def _create_stream(self) -> SimStream:
        self.require_alive()
        return SimStream(self)

    def _communicator(
        self, rank: BaseRank, ranks: tuple[int, ...], rdma: RdmaOptions
    ) -> Communicator:
        from musasim.sim.gpu.communicator import SimCommunicator

        return SimCommunicator(rank, self, ranks, rdma)
