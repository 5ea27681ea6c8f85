"""A simulated communicator, as one rank sees it: its calls take turns to meet the others'."""

from __future__ import annotations

from collections import Counter, deque
from copy import copy
from typing import TYPE_CHECKING, cast

from musasim.backend.communicator import BaseCommunicator, CollectiveCall
from musasim.backend.rank import BaseRank
from musasim.backend.stream import BaseStream
from musasim.interface.errors import UnsupportedError, UsageError
from musasim.interface.vendor import RdmaOptions
from musasim.model.kernel import GpuWork
from musasim.sim.core.vector_clock import START, Clock, join
from musasim.sim.gpu.commands import BufferUse, Command
from musasim.sim.gpu.rendezvous import Arrival, Clique, SendGroup

if TYPE_CHECKING:
    from musasim.sim.gpu.device import SimDevice
    from musasim.sim.gpu.stream import SimStream

_NO_WORK = GpuWork(0.0, 0.0, "", {})


class SimCommunicator(BaseCommunicator):
    device: SimDevice
    library = "a model of the vendor's library"
    _clique: Clique

    def __init__(
        self, rank: BaseRank, device: SimDevice, ranks: tuple[int, ...], rdma: RdmaOptions
    ) -> None:
        if rdma.nics:
            raise UnsupportedError("the simulated library uses every NIC; set host.nics instead")
        self._turns: deque[SimStream] = deque()
        self._reached: dict[SimStream, tuple[Command, Clock]] = {}
        self._counts: Counter[object] = Counter()
        self._unfinished = 0
        self._clock: Clock = START
        self._knows_of_failure = False
        super().__init__(rank, device, ranks, rdma)

    def enqueue(self, stream: SimStream) -> None:
        """A stream takes one of our commands. They run in this order, whatever their streams."""
        self._turns.append(stream)

    def require_working(self) -> None:
        self._require_open()
        if self._clique.failure:
            self.device.rank.task.raise_pending()
            self._knows_of_failure = True
            raise copy(self._clique.failure)

    def reach(self, stream: SimStream, command: Command, clock: Clock) -> None:
        """A stream has finished all the work before this command."""
        self._reached[stream] = command, clock
        self._start_next()

    def finish_call(self, clock: Clock) -> None:
        """`clock` is of the members whose bytes the call received."""
        failure, device = self._clique.failure, self.device
        if failure and not self._knows_of_failure:
            self._knows_of_failure = True
            # A lost GPU reports itself.
            if not device.world.faults.is_active("gpu_lost", device.number):
                device.rank.task.fail(copy(failure))
        self._clock = join(self._clock, clock)
        self._unfinished -= 1
        if not self._unfinished:
            stream = self._turns.popleft()
            del self._reached[stream]
            stream.finish_collective(self._clock)
            self._start_next()

    def _start_next(self) -> None:
        if self._unfinished or not self._turns or self._turns[0] not in self._reached:
            return
        command, clock = self._reached[self._turns[0]]
        self._unfinished, self._clock = len(command.calls), START
        sends = tuple(
            (cast(int, call.peer), call.nbytes)
            for call in command.calls
            if call.operation == "send"
        )
        group = SendGroup(self._clique, self.index, sends)
        for call in command.calls:
            members = None
            if call.operation in ("send", "receive"):
                ends = self.index, cast(int, call.peer)
                members = ends if call.operation == "send" else ends[::-1]
            # Sends and receives match in order for each pair, and collectives in order for all.
            sequence = members, members and call.operation
            self._counts[sequence] += 1
            arrival = Arrival(self, call, clock, 1 / len(command.calls), group)
            self._clique.arrive(members, self._counts[sequence], arrival)

    def _new_id(self) -> bytes:
        world = self.device.world
        world.cliques.append(Clique(world, self.ranks))
        return (len(world.cliques) - 1).to_bytes(8)

    def _join(self, unique_id: bytes) -> None:
        self.device.require_alive()
        self._clique = self.device.world.cliques[int.from_bytes(unique_id)]
        gpus = self._rank._all_gather(self.ranks, self.device.number)
        if gpus.count(self.device.number) > 1:
            raise UsageError(f"two members of {self} use {self.device}; each needs its own GPU")
        self._clique.gpus = tuple(gpus)

    def _queue(self, calls: list[CollectiveCall], stream: BaseStream) -> None:
        launch_time = self.device.world.profile.gpu.launch_time
        cast("SimStream", stream).submit([self._command(calls)], launch_time)

    def _command(self, calls: list[CollectiveCall]) -> Command:
        uses = [BufferUse(call.source, True, False) for call in calls if call.source is not None]
        uses += [BufferUse(call.result, False, True) for call in calls if call.result is not None]
        name = " + ".join(dict.fromkeys(call.operation for call in calls))
        return Command(
            name, _NO_WORK, uses, lambda: None, calls[0].line, communicator=self, calls=calls
        )

    def _release(self) -> None:
        self.device.drain()
