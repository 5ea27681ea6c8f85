"""A GPU's parameters, and the efficiency of each implementation of kernels on it."""

from __future__ import annotations

from math import inf
from typing import Annotated, Literal

from msgspec import Meta

from musasim.hardware.parameters.quantities import (
    Bandwidth,
    Block,
    Count,
    Factor,
    Fraction,
    Gain,
    OperationRate,
    Section,
    Share,
    Size,
    Time,
    about,
)
from musasim.hardware.parameters.server import MemoryPort

RateOrNone = Annotated[float, Meta(ge=0, extra={"dimension": "operation rate"})]


class Gpu(MemoryPort, frozen=True, kw_only=True):
    name: Annotated[str, about("what the driver calls it")] = "Simulated GPU"
    dialect: Annotated[Literal["mu", "cu"], about("mu for MUSA, cu for CUDA")] = "mu"
    arch: Annotated[str, about("the compiler's name for it")] = "mp_31"
    memory: Annotated[Size, about("memory that programs can allocate")] = 80 << 30
    cache: Annotated[Size, about("last-level cache")] = 0
    processors: Annotated[Count, about("multiprocessors")] = 64
    warp_size: Annotated[Count, about("threads in a warp")] = 32
    threads_per_processor: Annotated[Count, about("resident threads")] = 2048
    shared_memory: Annotated[Size, about("shared memory for one block")] = 48 << 10
    memory_bandwidth: Annotated[Bandwidth, about("peak, reads plus writes")]
    memory_bus_width: Annotated[Count, about("in bits, as the driver reports it")] = 640
    cache_bandwidth: Annotated[Bandwidth, about("for a working set inside the cache")] = inf
    cache_reach: Annotated[Gain, about("the working set, in caches, that half misses")] = 1.0
    cache_edge: Annotated[Factor, about("how sharply misses rise there")] = 1e3
    fp64_rate: Annotated[OperationRate, about("peak, vector units")] = inf
    fp32_rate: Annotated[OperationRate, about("peak, vector units, 32 bits or fewer")] = inf
    tf32_rate: Annotated[OperationRate, about("peak, tensor cores")] = inf
    fp16_rate: Annotated[OperationRate, about("peak, tensor cores; bfloat16 too")] = inf
    int8_rate: Annotated[OperationRate, about("peak, tensor cores")] = inf
    fp8_rate: Annotated[RateOrNone, about("peak, tensor cores; 0: FP8 runs as float16")] = 0.0
    fp4_rate: Annotated[RateOrNone, about("peak, tensor cores; 0: FP4 runs as FP8")] = 0.0
    sustained_share: Annotated[Share, about("of those peaks, that the power limit allows")] = 1.0
    boost_credit: Annotated[Time, about("what a kernel gains before that limit acts")] = 0.0
    launch_time: Annotated[Time, about("the host's time to queue a kernel")] = 0.0
    graph_launch_time: Annotated[Time, about("the host's time to queue a graph")] = 0.0
    kernel_latency: Annotated[Time, about("the device's fixed time for each kernel")] = 0.0
    miss_latency: Annotated[Time, about("more, if nothing that it reads is in the cache")] = 0.0
    misses_overlap: Annotated[bool, about("whether one missing input costs all of that")] = False
    weighs_tilings: Annotated[bool, about("whether the model picks a tiling, or a rule")] = False
    copy_call_time: Annotated[Time, about("the host's time to queue a copy")] = 0.0
    copy_latency: Annotated[Time, about("fixed time for a copy over PCIe")] = 0.0
    sync_latency: Annotated[Time, about("until a waiting host sees that work is done")] = 0.0
    pinned_to_device: Annotated[Bandwidth, about("copy rate from pinned memory")] = inf
    pinned_from_device: Annotated[Bandwidth, about("copy rate to pinned memory")] = inf
    pinned_both_ways: Annotated[Bandwidth, about("the sum of both directions")] = inf
    pageable_to_device: Annotated[Bandwidth, about("copy rate from pageable memory")] = inf
    pageable_from_device: Annotated[Bandwidth, about("copy rate to pageable memory")] = inf
    driver_launch_time: Annotated[Time, about("at most, to queue a kernel from C")] = 1.0
    # What only compiled kernels are priced by. The defaults are an H200's.
    registers: Annotated[Count, about("in a multiprocessor")] = 1 << 16
    blocks_per_processor: Annotated[Count, about("resident blocks")] = 32
    first_cache: Annotated[Block, about("L1 cache and shared memory together")] = 256 << 10
    fp32_lanes: Annotated[Count, about("in a multiprocessor; they give the clock")] = 128
    integer_lanes: Annotated[Count, about("likewise, for logic and shifts")] = 64
    special_lanes: Annotated[Count, about("likewise, for roots and exponentials")] = 16
    issue_lanes: Annotated[Count, about("likewise, for all instructions")] = 128
    instruction_cycles: Annotated[Gain, about("between a warp's instructions")] = 3.0
    barrier_cycles: Annotated[Gain, about("a multiprocessor's, for each warp")] = 2.0
    block_interval: Annotated[Time, about("between a multiprocessor's starts of blocks")] = 79e-9
    block_latency: Annotated[Time, about("until a new block takes an old one's place")] = 180e-9
    shared_latency: Annotated[Time, about("of a load from shared memory or L1")] = 16e-9
    cache_latency: Annotated[Time, about("of a load from the last-level cache")] = 143e-9
    memory_latency: Annotated[Time, about("of a load from memory")] = 384e-9
    cache_read_overhead: Annotated[Size, about("what a request adds to its sectors")] = 12
    cache_write_overhead: Annotated[Size, about("likewise, for a store or an atomic")] = 64
    gather_efficiency: Annotated[Share, about("of memory's rate, for random loads")] = 0.72
    scatter_efficiency: Annotated[Share, about("likewise, for stores and atomics")] = 0.48
    atomic_time: Annotated[Time, about("for each atomic on one 512-byte range")] = 0.78e-9
    real_atomic_time: Annotated[Time, about("for each floating-point one on a sector")] = 1.79e-9
    dmabuf: Annotated[bool, about("whether the driver exports dma-bufs")] = True
    dmabuf_pcie_mapping: Annotated[bool, about("whether it takes the PCIe mapping flag")] = True
    peer_memory: Annotated[bool, about("whether a peer-memory module is loaded")] = True


class Implementation(Section, frozen=True, kw_only=True):
    """How near one family of kernels, such as the vendor's BLAS, comes to the GPU's peaks."""

    memory_efficiency: Annotated[Share, about("share of the memory's peak")] = 1.0
    vector_efficiency: Annotated[Share, about("share of the vector units' peak")] = 1.0
    matrix_efficiency: Annotated[Share, about("share of the tensor cores' peak")] = 1.0
    eight_bit_factor: Annotated[Gain, about("that share for 8 bits or fewer, over it")] = 1.0
    cache_efficiency: Annotated[Share, about("share of the cache's bandwidth")] = 1.0
    latency: Annotated[Time, about("fixed time for each call, beyond any kernel's")] = 0.0
    tile_time: Annotated[Time, about("a multiprocessor's fixed time for each tile")] = 0.0
    depth_time: Annotated[Time, about("the wait for each term that a tile adds up")] = 0.0
    chain_time: Annotated[Time, about("the wait for each operation of one thread")] = 0.0
    reload_rate: Annotated[Bandwidth, about("all tiles' loads from the cache")] = inf
    scatter_loss: Annotated[Fraction, about("share of touched lines' unused bytes loaded")] = 1.0
    contention_time: Annotated[Time, about("a cache line's time for each load in its queue")] = 0.0
    gather_time: Annotated[Time, about("a multiprocessor's time to locate a row of input")] = 0.0
    finish_rate: Annotated[OperationRate, about("all tiles' work on their finished sums")] = inf
    operand_time: Annotated[Time, about("a multiprocessor's, for each value in that work")] = 0.0
    tail_loss: Annotated[Fraction, about("share of a last wave's idle places that is lost")] = 1.0
    overlap: Annotated[Factor, about("1: memory and compute times add; more: they overlap")] = 1e3


IMPLEMENTATIONS = (
    *("musasim", "blas", "musasim-lines", "musasim-lines-columns", "musasim-pool"),
    *("musasim-gather", "musasim-transpose", "musasim-depthwise", "musasim-tiled"),
    *("musasim-winograd", "musasim-gemv", "musasim-gemv-quantized", "musasim-cached-attention"),
    *("musasim-sampling", "musasim-tiled-halo", "musasim-tiled-quantized"),
    *(f"musasim-tiled-{name}" for name in ("product", "convolution", "attention", "plain")),
    *(f"blas-{name}" for name in ("attention", "grouped", "quantize")),
)
"""The names of our kernels and the vendor's. Users' kernels and measurements bring more."""
