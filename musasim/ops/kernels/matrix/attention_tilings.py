"""The tiles that attention may be cut into, with the likeliest first."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from musasim.interface.device import DeviceProperties
from musasim.ops.dtypes import FLOAT32, DType
from musasim.ops.kernels.layout import MAX_ACCESS_BYTES, View, ceil_div, next_power_of_two
from musasim.ops.kernels.matrix.attention_problem import Attention
from musasim.ops.kernels.matrix.packing import MIN_COPY_BYTES
from musasim.ops.kernels.matrix.tilings import (
    REGISTERS,
    Fragment,
    capability,
    fragment_for,
    has_async_copies,
)
from musasim.ops.kernels.matrix.walk import access, vector_width

HEAD_STEP = 32
SIMT_LANES, REGISTER_LANES = 8, 4
# Queries and keys; with scores in registers, also a warp's queries, and the slices.
FRAGMENT_TILES = ((128, 64), (64, 64), (64, 128), (32, 128), (32, 64), (32, 32))
REGISTER_TILES = (
    (128, 32, 32, 1),
    (64, 64, 16, 1),
    (64, 32, 16, 1),
    (96, 128, 16, 2),
    (64, 128, 16, 1),
    (32, 128, 16, 2),
    (32, 32, 16, 1),
)
# The outputs that a warp's registers can hold.
MAX_WARP_SUMS = 4096
# A thread's registers beside its tiles. Warps of 32 queries are faster if masks get none.
OTHER_REGISTERS, MASK_REGISTERS = 26, 8
# Small tiles of opaque fragments let a multiprocessor run this many threads.
RESIDENT_THREADS = 512
# With blocks for fewer of the multiprocessors than this, smaller tiles are likely to be faster.
MIN_BUSY_SHARE = 0.7


@dataclass(frozen=True)
class AttentionTiling:
    """How many queries a block has, and how many keys it takes at a time."""

    queries: int
    keys: int
    fragment: Fragment | None = None
    warp_queries: int = 0
    """If not 0, scores stay in registers, and a warp has so many queries."""
    slices: int = 1
    """How many warps share each query, and split the keys."""

    def __str__(self) -> str:
        name = f"{'units' if self.fragment else 'plain'} {self.queries}x{self.keys}"
        return f"{name} by {self.warp_queries}/{self.slices}" if self.warp_queries else name

    def lanes(self, properties: DeviceProperties) -> int:
        """The threads that share a row of scores."""
        if self.warp_queries:
            return REGISTER_LANES
        return properties.warp_size // self.fragment[0] if self.fragment else SIMT_LANES

    def threads(self, properties: DeviceProperties) -> int:
        if self.warp_queries:
            return self.queries // self.warp_queries * self.slices * properties.warp_size
        return self.queries * self.lanes(properties)

    def padded(self, view: View) -> int:
        step = HEAD_STEP // 2 if self.warp_queries else HEAD_STEP
        return ceil_div(view.shape[-1], step) * step

    def copies_directly(self, properties: DeviceProperties, problem: Attention) -> bool:
        """Whether keys and values come by asynchronous copies, into two stages."""
        in_words = all(
            access(view) == "PACKED" and run_of(view) * view.dtype.itemsize >= MIN_COPY_BYTES
            for view in (problem.k, problem.v)
        )
        return bool(self.fragment) and has_async_copies(properties) and in_words

    def sums_pitch(self, problem: Attention) -> int:
        return max(self.keys, self.padded(problem.v), self.padded(problem.q) // 2) + 8

    def workspace_bytes(self, problem: Attention) -> int:
        if self.fragment and not self.warp_queries:
            return self.queries * self.sums_pitch(problem) * FLOAT32.itemsize
        widths = [self.padded(problem.q), *([] if self.fragment else [self.keys])]
        return self.queries * _line_bytes(widths, problem.q.dtype)

    def stage_bytes(self, problem: Attention) -> int:
        widths = self.padded(problem.q), self.padded(problem.v)
        return self.keys * _line_bytes(widths, problem.q.dtype)

    def shared_bytes(self, properties: DeviceProperties, problem: Attention) -> int:
        stages = 1 + (self.copies_directly(properties, problem) and problem.k.shape[-2] > self.keys)
        joined = (self.slices - 1) * self.queries * (self.padded(problem.v) + 2 * REGISTER_LANES)
        staged = self.workspace_bytes(problem) + stages * self.stage_bytes(problem)
        return max(staged, joined * FLOAT32.itemsize)

    def resident_blocks(self, properties: DeviceProperties, problem: Attention) -> int:
        """The compiler is held to the registers that let a multiprocessor run so many."""
        head, value, threads = (
            self.padded(problem.q),
            self.padded(problem.v),
            self.threads(properties),
        )
        if not self.warp_queries:
            is_small = bool(self.fragment) and max(self.keys, head, value) <= 64
            return max(RESIDENT_THREADS // threads * is_small, 1)
        # A query's scores and outputs take a register each; its weights and its own values, half.
        row = 1.5 * self.keys / self.slices + value + head / 2
        masks = MASK_REGISTERS * (self.warp_queries == 16 and bool(problem.scores.operands))
        registers = self.warp_queries * row / properties.warp_size + OTHER_REGISTERS + masks
        shared = self.workspace_bytes(problem) + 2 * self.stage_bytes(problem)
        return max(
            min(int(REGISTERS / (threads * registers)), properties.shared_memory // shared), 1
        )

    def fits(self, properties: DeviceProperties, problem: Attention) -> bool:
        views = problem.q, problem.k, problem.v
        across = max(next_power_of_two(self.padded(view)) // run_of(view) for view in views)
        return (
            self.threads(properties) % across == 0
            and self.shared_bytes(properties, problem) <= properties.shared_memory
            and self.warp_queries * self.padded(problem.v) <= MAX_WARP_SUMS
        )

    def is_mostly_empty(self, problem: Attention) -> bool:
        pairs = (self.queries, problem.q.shape[-2]), (self.keys, problem.k.shape[-2])
        return any(tile >= 2 * max(extent, 32) for tile, extent in pairs)


def has_known_layouts(properties: DeviceProperties) -> bool:
    """Whether the vendor says which values of a matrix instruction each thread holds."""
    return properties.dialect == "cu" and capability(properties) >= 80


def tensor_core_tilings(properties: DeviceProperties, problem: Attention) -> list[AttentionTiling]:
    if not (fragment := fragment_for(properties, problem.q.dtype)):
        return []
    tiles = REGISTER_TILES if has_known_layouts(properties) else FRAGMENT_TILES
    blocks = (AttentionTiling(queries, keys, fragment, *rest) for queries, keys, *rest in tiles)
    filling = _rows(problem) / (MIN_BUSY_SHARE * properties.processors)
    return sorted(
        (block for block in blocks if block.fits(properties, problem)),
        key=lambda block: (block.is_mostly_empty(problem), max(block.queries, filling)),
    )


def simt_tilings(properties: DeviceProperties, problem: Attention) -> list[AttentionTiling]:
    blocks = [AttentionTiling(32, 64), AttentionTiling(16, 32), AttentionTiling(16, 8)]
    if _rows(problem) < 32 * properties.processors:
        blocks[:2] = blocks[1::-1]
    return [block for block in blocks if block.fits(properties, problem)]


def run_of(view: View) -> int:
    """The values that one access to its rows takes."""
    return vector_width(view, MAX_ACCESS_BYTES // view.dtype.itemsize)


def _rows(problem: Attention) -> int:
    return problem.out.size // problem.out.shape[-1]


def _line_bytes(widths: Sequence[int], dtype: DType) -> int:
    return sum(width * dtype.itemsize + MAX_ACCESS_BYTES for width in widths)
