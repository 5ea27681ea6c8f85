"""Where the members' calls meet. Once all have arrived, a collective is one flow on the network."""

from __future__ import annotations

from functools import cached_property, lru_cache, partial, reduce
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from musasim.backend.communicator import CollectiveCall, name_ranks
from musasim.checks import misuse
from musasim.interface.errors import DeviceError, MusasimError
from musasim.model.links import LinkKind, split
from musasim.sim.core.engine import Timer
from musasim.sim.core.memory import locate
from musasim.sim.core.network import Flow
from musasim.sim.core.vector_clock import START, Clock, join
from musasim.sim.gpu.collective_values import move_values
from musasim.sim.verbs.retries import ack_timeout

if TYPE_CHECKING:
    from musasim.model.collectives.calls import CollectiveWork
    from musasim.sim.core.world import World
    from musasim.sim.gpu.communicator import SimCommunicator

REMOTE_ERROR = 6
"""The libraries' status for a failure of the network or of another rank."""
_RETRY_SECONDS = 7 * ack_timeout(20)
"""How long NCCL retries on a dead link, by its defaults for NCCL_IB_RETRY_CNT and _TIMEOUT."""
_MAX_CACHED_SENDS = 4096

Pair = tuple[int, int] | None
"""The sender and the receiver of a send. None stands for all the members."""
Sends = tuple[tuple[int, int], ...]
"""Each a receiver, and its bytes."""


class SendGroup:
    """The sends that one member queues together."""

    def __init__(self, clique: Clique, sender: int, sends: Sends) -> None:
        self._work_of, self._sends = partial(clique.send_work, sender), sends

    def work(self, receiver: int, nbytes: int) -> CollectiveWork:
        """One of several sends goes no faster than the library moves them together."""
        alone = self._work_of(((receiver, nbytes),))
        if len(self._sends) == 1:
            return alone
        together, largest = self._together
        seconds = together.seconds * nbytes / largest
        return alone._replace(latency=together.latency, seconds=max(alone.seconds, seconds))

    @cached_property
    def _together(self) -> tuple[CollectiveWork, int]:
        return self._work_of(self._sends), max(1, *(nbytes for _, nbytes in self._sends))


class Arrival(NamedTuple):
    member: SimCommunicator
    call: CollectiveCall
    clock: Clock
    share: float
    """Its part of the multiprocessors: one kernel serves all the calls in a group."""
    sends: SendGroup

    def __str__(self) -> str:
        call, member = self.call, self.member
        text = f"{call.operation} of {call.nbytes} bytes"
        if call.reduction:
            text += f" ({call.reduction} of {call.dtype})"
        if call.operation in ("broadcast", "reduce"):
            text += f" with root {call.peer}"
        return f"rank {member.ranks[member.index]}'s {text} at {call.line}"


class Clique:
    """What the members of one communicator share."""

    def __init__(self, world: World, ranks: tuple[int, ...]) -> None:
        self.world = world
        self.ranks = ranks
        self.gpus: tuple[int, ...] = ()
        self.pending: dict[tuple[Pair, int], Rendezvous] = {}
        self.failure: MusasimError | None = None
        """Once set, no call can succeed, and each member gets a copy of it."""
        self.send_work = lru_cache(_MAX_CACHED_SENDS)(self._send_work)

    def _send_work(self, sender: int, sends: Sends) -> CollectiveWork:
        gpus = self.gpus
        among_gpus = [(gpus[sender], gpus[receiver], nbytes) for receiver, nbytes in sends]
        return self.world.library_model.exchange(gpus, among_gpus)

    def arrive(self, pair: Pair, number: int, arrival: Arrival) -> None:
        if self.failure:
            arrival.member.finish_call(START)
            return
        if (pair, number) not in self.pending:
            self.pending[pair, number] = Rendezvous(self, pair, number)
        self.pending[pair, number].add(arrival)

    def fail(self, failure: MusasimError) -> None:
        self.failure = failure
        pending, self.pending = self.pending, {}
        for rendezvous in pending.values():
            rendezvous.abort()

    def check_faults(self) -> None:
        for rendezvous in list(self.pending.values()):
            if not self.failure:
                rendezvous.check_faults()


class Rendezvous:
    """One collective, or one send and its receive."""

    def __init__(self, clique: Clique, pair: Pair, number: int) -> None:
        self._clique, self._world = clique, clique.world
        self._pair, self._number = pair, number
        self._members = pair or range(len(clique.ranks))
        self._arrivals: list[Arrival] = []
        self._flow = Flow(self._finish)
        self._is_flowing = False
        self._start_timer, self._retry_timer = Timer(), Timer()
        self._is_stalled = False

    def __str__(self) -> str:
        arrived = {arrival.member.index for arrival in self._arrivals}
        missing = [self._clique.ranks[at] for at in self._members if at not in arrived]
        first = self._arrivals[0]
        others = f", with {len(arrived) - 1} more," if len(arrived) > 1 else ""
        awaited = name_ranks(missing) if missing else "a link"
        return f"{first}{others} waits for {awaited}: it is call {self._number} on {first.member}"

    def add(self, arrival: Arrival) -> None:
        arrivals = self._arrivals
        arrivals.append(arrival)
        if self._signature(arrival.call) != self._signature(arrivals[0].call):
            self._clique.fail(_mismatch(f"{arrival} meets {arrivals[0]}", arrival))
        elif len(arrivals) == len(self._members):
            arrivals.sort(key=lambda each: each.member.index)
            try:
                self._wait_latency()
            except MusasimError as error:
                self._clique.fail(error)
        elif len(arrivals) == 1 and self._world.faults.active:
            self.check_faults()

    def abort(self) -> None:
        self._stop()
        for arrival in self._arrivals:
            arrival.member.finish_call(START)

    def check_faults(self) -> None:
        world, clique, faults = self._world, self._clique, self._world.faults
        for at in self._members:
            rank = world.ranks[clique.ranks[at]]
            if rank.task.killed:
                return self._fail_remotely(f"{rank} is dead")
            if faults.is_active("gpu_lost", clique.gpus[at]):
                return self._fail_remotely(f"the GPU of {rank} is lost")
        dead_link = None
        for link in self._flow.claim.demands:
            kind, nic = split(link)
            if kind in (LinkKind.WIRE_IN, LinkKind.WIRE_OUT):
                if faults.is_active("retries_exhausted", nic):
                    return self._fail_link(link)
                dead_link = link if faults.is_down(nic) else dead_link
        if dead_link is None:
            self._retry_timer.cancel()
        elif not self._is_stalled:
            give_up = partial(self._fail_link, dead_link)
            self._retry_timer = world.engine.call_at(world.engine.now + _RETRY_SECONDS, give_up)
        self._is_stalled = dead_link is not None
        return None

    def _signature(self, call: CollectiveCall) -> object:
        """What all the members' calls must have in common."""
        if self._pair:
            return call.nbytes
        nbytes = None if call.operation == "all_to_all" else call.nbytes
        return call.operation, nbytes, call.dtype, call.reduction, call.peer

    def _work(self) -> CollectiveWork:
        model, gpus = self._world.library_model, self._clique.gpus
        arrivals, call = self._arrivals, self._arrivals[0].call
        if self._pair:
            send = next(each for each in arrivals if each.call.operation == "send")
            return send.sends.work(self._pair[1], call.nbytes)
        if call.operation != "all_to_all":
            in_place = all(arrival.call.is_in_place for arrival in arrivals)
            return model.work(call.operation, call.nbytes, gpus, in_place=in_place)
        sent = np.array([arrival.call.send_sizes for arrival in arrivals])
        expected = np.array([arrival.call.receive_sizes for arrival in arrivals]).T
        for i, j in np.argwhere(sent != expected)[:1]:
            message = f"{arrivals[i]} sends {sent[i, j]} bytes where {arrivals[j]} expects"
            raise _mismatch(f"{message} {expected[i, j]}", arrivals[j])
        if sent.min() == sent.max():
            return model.work("alltoall", call.nbytes, gpus)
        return model.exchange(gpus, [(gpus[i], gpus[j], sent[i, j]) for i, j in np.argwhere(sent)])

    def _wait_latency(self) -> None:
        world, work = self._world, self._work()
        demands = dict(work.demands)
        for arrival in self._arrivals:
            if (link := LinkKind.GPU_MULTIPROCESSORS + arrival.member.device.number) in demands:
                demands[link] *= arrival.share
        seconds = max(work.seconds, world.topology.bottleneck(demands)[0])
        claim = world.network.claim(demands, seconds, world.network.time_weight(1 / work.weight))

        def start() -> None:
            self._is_flowing = True
            world.network.start(self._flow, claim, 1.0)
            if world.faults.active:
                self.check_faults()

        latency = world.jittered(work.latency)
        self._start_timer = world.engine.call_at(world.engine.now + latency, start)

    def _finish(self) -> None:
        self._stop()
        calls = [arrival.call for arrival in self._arrivals]
        try:
            for call in calls:
                for buffer in call.buffers:
                    locate(buffer, call.line)
            if calls[0].buffers and not self._world.timing_only:
                move_values(calls)
        except MusasimError as error:
            self._clique.fail(error)
            return
        del self._clique.pending[self._pair, self._number]
        senders = (each.clock for each in self._arrivals if each.call.source is not None)
        # Joining is quadratic in the members, and matters only if they reach each other's memory.
        shares_memory = self._world.exported or self._world.queue_pairs
        clock = reduce(join, senders, START) if shares_memory else START
        for arrival in self._arrivals:
            arrival.member.finish_call(START if arrival.call.result is None else clock)

    def _stop(self) -> None:
        self._start_timer.cancel()
        self._retry_timer.cancel()
        if self._is_flowing:
            self._is_flowing = False
            self._world.network.stop(self._flow)

    def _fail_link(self, link: int) -> None:
        self._fail_remotely(f"retries were exhausted on the {self._world.topology.name(link)}")

    def _fail_remotely(self, cause: str) -> None:
        first = self._arrivals[0]
        message = f"{first} failed: {cause}. Close {first.member}, and make another"
        self._clique.fail(DeviceError(message, REMOTE_ERROR))


def _mismatch(message: str, arrival: Arrival) -> MusasimError:
    fix = f"the members of {arrival.member} must make matching calls in the same order"
    return misuse("mismatched collective", f"{message}; {fix}", arrival.call.line)
