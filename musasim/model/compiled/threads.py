"""What a compiled kernel costs, from the counts of what its threads do."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from musasim.hardware.parameters import Gpu, Implementation
from musasim.hardware.profile import Profile
from musasim.interface.kernel import Cost
from musasim.model.cache import Access, Cache, Misses
from musasim.model.compiled import footprints
from musasim.model.compiled.counts import WORD, Counts
from musasim.model.kernel import GpuWork, Terms, kernel_times, peak_rate
from musasim.model.links import Demands, LinkKind

# Waits and queues add in quadrature: a queue lengthens each wait as it fills.
_OVERLAP = 2
_SPECIAL_LATENCY = 5
"""What a special function adds to a warp's time, in other instructions. An fp64 one adds 1."""
_MIN_REGISTERS, _MAX_REGISTERS = 32, 255


class CountedKernel:
    """The kernel model of `kernel.py`, with terms that are counted rather than declared."""

    def __init__(self, profile: Profile, counts: Counts) -> None:
        self._chip = chip = profile.gpu
        self._counts = counts
        efficiency = profile.implementation_of("musasim").memory_efficiency
        self._code = Implementation(memory_efficiency=efficiency, overlap=_OVERLAP)
        self._cycle = 2 * chip.fp32_lanes * chip.processors / chip.fp32_rate
        self._turns = math.ceil(counts.blocks / chip.processors)
        self._resident = min(resident_blocks(chip, counts), self._turns)
        self._traffic = footprints.traffic(chip, counts, self._resident)
        self._priced = functools.cache(self._price)

    def work(self, gpu: int, cache: Cache, pointers: Sequence[int]) -> GpuWork:
        """`pointers` are the launch's arguments that point to memory."""
        accesses = []
        for region in self._counts.regions:
            base = 0 if region.pointer is None else pointers[region.pointer]
            accesses.append(Access(base + region.low, base + region.high, not region.is_written))
        misses = cache.run(self._traffic.distinct, accesses)
        return self._priced(gpu, round(misses.of_bytes, 3))

    def _price(self, gpu: int, cold: float) -> GpuWork:
        """`cold` is the share of its distinct bytes that the cache lacks."""
        chip, counts, traffic = self._chip, self._counts, self._traffic
        from_memory = cold * traffic.distinct + traffic.refetched
        streamed = 1 - traffic.scattered_reads - traffic.scattered_writes
        scatter = (
            streamed
            + traffic.scattered_reads / chip.gather_efficiency
            + traffic.scattered_writes / chip.scatter_efficiency
        )
        moved = traffic.loaded + traffic.stored
        requested = (
            moved
            + traffic.load_requests * chip.cache_read_overhead
            + traffic.store_requests * chip.cache_write_overhead
        )
        missed = min(1, from_memory / moved) if moved else 0
        nbytes = from_memory * scatter + requested * (1 - missed * streamed)

        units = self._units()
        busy = max(units.values())
        waits = self._waits(missed)
        terms = Terms(nbytes, math.hypot(busy, waits))
        misses = Misses(from_memory * scatter / nbytes if nbytes else 0, 0)
        times = kernel_times(chip, self._code, terms, misses)
        # These queues are apart from the rest, and only the longest counts.
        floors = {
            "block starts": self._turns * chip.block_interval,
            "atomic contention": counts.blocks * self._contention(),
        }
        limits = {
            "launch": times.latency,
            "memory" if misses.of_bytes > 0.5 else "cache": times.memory,
            "latency": waits,
            **units,
            **floors,
        }
        bound = max(limits, key=limits.__getitem__)
        share = min(1, counts.blocks / chip.processors)
        demands: Demands = {LinkKind.GPU_MULTIPROCESSORS + gpu: busy * share}
        if chip.memory_bandwidth < math.inf:
            demands[LinkKind.GPU_MEMORY + gpu] = times.memory * chip.memory_bandwidth
        return GpuWork(times.latency, max(times.seconds, *floors.values()), bound, demands)

    def _units(self) -> dict[str, float]:
        """How long each unit of the busiest multiprocessor is in use."""
        chip, counts, cycle = self._chip, self._counts, self._cycle
        each, warp = counts.instructions, chip.warp_size
        warps = math.ceil(counts.threads / warp)
        matrix = Cost(bytes=0, precision=counts.matrix_type, matrix=True)
        matrix_rate = peak_rate(chip, matrix) * chip.sustained_share
        per_block = {
            "instructions": each.issued * warp / chip.issue_lanes * cycle,
            "fp32": each.fp32 * warp / chip.fp32_lanes * cycle,
            "fp64": each.fp64 * warp * 2 * chip.processors / chip.fp64_rate,
            "integer": each.integer * warp / chip.integer_lanes * cycle,
            "special functions": each.special * warp / chip.special_lanes * cycle,
            "tensor cores": each.matrix_operations * chip.processors / matrix_rate,
            "L1/shared memory": each.wavefronts * cycle,
            "barriers": counts.chain.barriers * warps * chip.barrier_cycles * cycle,
        }
        # A kernel whose instructions are mostly of one kind is bound by that kind.
        if per_block["fp32"] > per_block["instructions"] / 2:
            per_block["fp32"] = max(per_block["fp32"], per_block.pop("instructions"))
        return {unit: seconds * self._turns for unit, seconds in per_block.items()}

    def _waits(self, missed: float) -> float:
        """The time of all the waves, if no block ever queued for anything."""
        chip, counts, chain = self._chip, self._counts, self._counts.chain
        beyond = footprints.first_level_misses(chip, counts, self._resident)
        far = chip.cache_latency + missed * (chip.memory_latency - chip.cache_latency)
        near = chain.shared_loads + chain.barriers + float(chain.loads @ (1 - beyond))
        each = counts.instructions
        slowness = 1 + (_SPECIAL_LATENCY * each.special + each.fp64) / each.issued
        block = (
            chain.instructions * slowness * chip.instruction_cycles * self._cycle
            + near * chip.shared_latency
            + float(chain.loads @ beyond) * far
            + chain.nanoseconds * 1e-9
        )
        waves = math.ceil(self._turns / self._resident)
        slowest = block * counts.longest_chain / chain.instructions
        return max(waves * (block + chip.block_latency), slowest)

    def _contention(self) -> float:
        integer, real = self._counts.contended_passes
        return max(integer * self._chip.atomic_time, real * self._chip.real_atomic_time)


def resident_blocks(chip: Gpu, counts: Counts) -> int:
    """How many blocks a multiprocessor can hold."""
    threads = math.ceil(counts.threads / chip.warp_size) * chip.warp_size
    registers = min(max(counts.frame_bytes // WORD, _MIN_REGISTERS), _MAX_REGISTERS)
    limits = (
        chip.blocks_per_processor,
        chip.threads_per_processor // threads,
        chip.shared_memory // max(counts.shared_bytes, 1),
        chip.registers // (threads * registers),
    )
    return max(1, min(limits))
