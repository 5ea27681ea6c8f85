"""What a kernel or a copy costs a GPU."""

from __future__ import annotations

import functools
import math
import sys
from typing import Any, NamedTuple

import numpy as np

from musasim import dtypes
from musasim.hardware.parameters import Gpu
from musasim.hardware.profile import Profile
from musasim.interface.kernel import Cost, Estimate
from musasim.model.cache import ALL_MISSED, Misses, misses_if_repeated
from musasim.model.links import Demands, LinkKind
from musasim.model.topology import Topology

_NARROW_RATES = ("int8_rate", "fp8_rate", "fp4_rate")


class GpuWork(NamedTuple):
    """A fixed latency, then `seconds` of work, which takes longer if its links are shared."""

    latency: float
    seconds: float
    bound: str
    demands: Demands

    @property
    def estimate(self) -> Estimate:
        return Estimate(self.latency + self.seconds, self.bound)


class Terms(NamedTuple):
    """A cost on one chip, as numbers. Each is a float, or an array of many launches' values."""

    bytes: Any
    at_peak: Any
    """The seconds that its operations would take at the type's peak rate."""
    matrix: Any = 0
    narrow: Any = 0
    """1 if the tensor cores multiply 8 bits or fewer, else 0."""
    tiles: Any = 0
    depth: Any = 0
    chain: Any = 0
    reloads: Any = 0
    scatter: Any = 0
    contention: Any = 0
    gathers: Any = 0
    finishing: Any = 0
    operands: Any = 0


class KernelTimes(NamedTuple):
    latency: Any
    seconds: Any
    """All but the latency. The rest are its parts, which overlap."""
    memory: Any
    compute: Any
    busy: Any
    """How long it occupies all the multiprocessors."""
    throttled: Any


def kernel_work(
    profile: Profile, cost: Cost, gpu: int = 0, misses: Misses | None = None
) -> GpuWork:
    """By default the cache holds what it would if the kernel repeated."""
    chip, code = profile.gpu, profile.implementation_of(cost.implementation)
    misses = (misses or misses_if_repeated(chip, cost.bytes)) if cost.cached else ALL_MISSED
    times = kernel_times(chip, code, terms_of(chip, cost), misses)
    limits = {
        "launch": times.latency,
        "memory" if misses.of_bytes > 0.5 else "cache": times.memory,
        "compute": times.compute,
        "power": times.throttled,
    }
    demands: Demands = {LinkKind.GPU_MULTIPROCESSORS + gpu: max(times.busy, times.throttled)}
    if chip.memory_bandwidth < math.inf:
        demands[LinkKind.GPU_MEMORY + gpu] = times.memory * chip.memory_bandwidth
    return GpuWork(times.latency, times.seconds, max(limits, key=limits.__getitem__), demands)


def kernel_times(chip: Gpu, code: Any, terms: Terms, misses: Misses) -> KernelTimes:
    """The kernel model. `code` is an `Implementation`, or has an array for each of its fields."""
    is_array = isinstance(terms.bytes, np.ndarray)
    larger: Any = np.maximum if is_array else max
    smaller: Any = np.minimum if is_array else min

    on_tensor_cores = smaller(1, code.matrix_efficiency * code.eight_bit_factor**terms.narrow)
    efficiency = terms.matrix * on_tensor_cores + (1 - terms.matrix) * code.vector_efficiency
    busy = (
        terms.at_peak / efficiency
        + (terms.reloads + terms.scatter * code.scatter_loss) / code.reload_rate
        + terms.finishing / code.finish_rate
        + (terms.tiles * code.tile_time + terms.gathers * code.gather_time) / chip.processors
        + terms.operands * code.operand_time / chip.processors
    )
    # A last wave of tiles leaves multiprocessors idle, unless the code then turns to smaller tiles.
    idle = -terms.tiles % chip.processors / larger(terms.tiles, 1)
    in_turn = (
        terms.depth * code.depth_time
        + terms.chain * code.chain_time
        + terms.contention * code.contention_time
    )
    compute = busy * (1 + code.tail_loss * idle) + in_turn

    missed, waited_for = misses
    from_memory = missed / (chip.memory_bandwidth * code.memory_efficiency)
    from_cache = (1 - missed) / (chip.cache_bandwidth * code.cache_efficiency)
    memory = terms.bytes * (from_memory + from_cache)

    # The two overlap only in part when they are alike.
    longer = larger(memory, compute)
    ratio = smaller(memory, compute) / larger(longer, sys.float_info.min)
    both = longer * (1 + ratio**code.overlap) ** (1 / code.overlap)
    throttled = terms.matrix * terms.at_peak / chip.sustained_share - chip.boost_credit
    seconds = waited_for * chip.miss_latency + larger(both, throttled)
    return KernelTimes(
        chip.kernel_latency + code.latency, seconds, memory, compute, busy, throttled
    )


def terms_of(chip: Gpu, cost: Cost) -> Terms:
    return Terms(
        cost.bytes,
        cost.operations / peak_rate(chip, cost),
        cost.matrix,
        cost.matrix and _rate_key(native_type(chip, cost.precision)) in _NARROW_RATES,
        cost.tiles,
        cost.depth,
        cost.chain,
        cost.reloads,
        cost.scatter,
        cost.contention,
        cost.gathers,
        cost.finishing,
        cost.operands,
    )


def throttled_seconds(chip: Gpu, cost: Cost) -> float:
    """The least time of a kernel on a GPU that has long been at its power limit."""
    return cost.matrix * cost.operations / (peak_rate(chip, cost) * chip.sustained_share)


def peak_rate(chip: Gpu, cost: Cost) -> float:
    if not cost.matrix and cost.precision != "float64":
        return chip.fp32_rate
    rate: float = getattr(chip, _rate_key(native_type(chip, cost.precision)))
    return rate


def native_type(chip: Gpu, dtype: str) -> str:
    """The type in which the tensor cores multiply `dtype`: a wider one, if the chip lacks it."""
    if _rate_key(dtype) == "fp4_rate" and not chip.fp4_rate:
        dtype = "float8"
    return "float16" if _rate_key(dtype) == "fp8_rate" and not chip.fp8_rate else dtype


@functools.cache
def _rate_key(dtype: str) -> str:
    found = dtypes.find(dtype)
    if found is None or found.short not in ("fp64", "fp32", "tf32", "fp8", "fp4"):
        return "int8_rate" if found and found.bits <= 8 else "fp16_rate"
    return f"{found.short}_rate"


def copy_work(
    topology: Topology, source: int | None, target: int | None, nbytes: int, *, pinned: bool = True
) -> GpuWork:
    """A copy between two GPUs, by number, or between one and host memory (None)."""
    profile, chip = topology.profile, topology.profile.gpu
    if source is not None and target is not None:
        if source == target:
            return kernel_work(profile, Cost(bytes=2 * nbytes), source)
        demands = topology.gpu_to_gpu(source, target, nbytes)
        seconds = topology.bottleneck(demands)[0] / profile.mtlink.copy_efficiency
        return GpuWork(profile.mtlink.latency, seconds, "GPU link", demands)

    inward = source is None
    gpu = (target if inward else source) or 0
    framed = topology.pcie_bytes(nbytes, read=inward)
    demands = {
        LinkKind.GPU_COPIES + gpu: nbytes,
        (LinkKind.GPU_COPY_IN if inward else LinkKind.GPU_COPY_OUT) + gpu: nbytes,
        (LinkKind.GPU_PCIE_IN if inward else LinkKind.GPU_PCIE_OUT) + gpu: framed,
        (LinkKind.SWITCH_DOWN if inward else LinkKind.SWITCH_UP) + topology.switch(gpu): framed,
        topology.host_memory(gpu): nbytes,
    }
    seconds = topology.bottleneck(demands)[0]
    staged = nbytes / (chip.pageable_to_device if inward else chip.pageable_from_device)
    if not pinned and staged > seconds:
        return GpuWork(chip.copy_latency, staged, "pageable memory", demands)
    return GpuWork(chip.copy_latency, seconds, "PCIe", demands)
