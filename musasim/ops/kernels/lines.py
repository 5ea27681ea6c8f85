"""Shares out the lines of an [outer, length, inner] array among teams of threads (lines.h)."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from musasim.interface.device import DeviceProperties
from musasim.interface.kernel import Kernel
from musasim.ops.context import Context
from musasim.ops.dtypes import INT64, Array, DType
from musasim.ops.kernels.layout import (
    SMALL,
    THREADS,
    ceil_div,
    divisor,
    grid_for,
    index_type,
    next_power_of_two,
    pack_size,
)
from musasim.ops.kernels.source import DIVISOR, Definition, record, struct
from musasim.ops.tensor import Tensor

LINES = struct(count=INT64, length=INT64, span=INT64, inner=DIVISOR, parts=DIVISOR)
MAX_TEAM = 1024
SHUFFLE_LANES = 32
# Small blocks spread a few rows over more multiprocessors.
ROW_THREADS = 128
# The loads that a lane has in flight; narrow ones take twice as many to keep the memory busy.
IN_FLIGHT = 4
# Neighbouring packs of columns that a block takes at least, so that it reads whole cache lines.
COLUMNS_TOGETHER = 16
# Lines are cut into parts until each multiprocessor has this many blocks...
BLOCKS_PER_MULTIPROCESSOR = 4
# ...or a lane has no more than this many loads to make, which a second launch would outweigh.
MIN_LOADS = 16
MIN_RAGGED_PACKS = 16


class Style(NamedTuple):
    """What lines.h must know when it is compiled."""

    rows: bool
    threads: int
    warp_size: int
    in_flight: int
    ragged: int
    """The pack, if it does not divide the rows; otherwise 0."""
    index_type: DType
    lanes: int = 0
    """A team's size, if it is compiled in."""

    @property
    def implementation(self) -> str:
        """A team's lanes wait for each other: along rows by shuffles, along columns at barriers."""
        return "musasim-lines" if self.rows else "musasim-lines-columns"

    def definitions(self) -> dict[str, Definition]:
        return {
            "Index": self.index_type,
            "Lines": LINES,
            "IN_FLIGHT": self.in_flight,
            "LANES": self.lanes,
            "RAGGED": self.ragged,
            "ROWS": self.rows,
            "THREADS": self.threads,
            "WARP_SIZE": self.warp_size,
        }


@dataclass(frozen=True)
class Teams:
    style: Style
    pack: int
    lanes: int
    parts: int
    span: int
    """The length of every part but the last."""
    lines: Any
    """The kernel's argument."""
    grid: int
    block: tuple[int, int]
    shared_bytes: int = 0

    def launch(self, ctx: Context, kernel: Kernel, *args: object) -> None:
        """Launch a kernel whose last argument is its `Lines`."""
        ctx.launch(
            kernel,
            *args,
            self.lines,
            grid=self.grid,
            block=self.block,
            shared_bytes=self.shared_bytes,
        )

    def compiled_in(self, device: DeviceProperties, loads: int) -> Teams:
        """For whole rows that take a lane so many loads: teams whose size the kernel knows."""
        lanes, count = self.lanes, int(self.lines["count"])
        # Warps that join through shared memory, all with all, need not be a power of two.
        if device.warp_size == SHUFFLE_LANES < lanes <= THREADS and not self.style.ragged:
            needed = ceil_div(self.span, self.pack * loads)
            lanes = ceil_div(needed, SHUFFLE_LANES) * SHUFFLE_LANES
        teams = max(ROW_THREADS // lanes, 1)
        grid = grid_for(device, count, teams)
        if not self.style.rows or grid * teams < count:
            return self
        style = self.style._replace(lanes=lanes, threads=lanes * teams)
        return replace(self, style=style, lanes=lanes, grid=grid, block=(lanes, teams))


def row_pack(tensors: Sequence[Tensor], length: int) -> int:
    """For kernels that take ragged rows: a pack that need not divide them, if they are long."""
    widest = pack_size(tensors)
    return widest if length >= MIN_RAGGED_PACKS * widest else pack_size(tensors, length)


def assign_teams(
    device: DeviceProperties,
    shape: tuple[int, int, int],
    *,
    pack: int = 1,
    loads: int = 4,
    max_lanes: int = THREADS,
    split: bool = False,
    min_loads: int = MIN_LOADS,
) -> Teams:
    """Teams whose lanes make about `loads` loads each, or fewer where the GPU has lanes to spare.

    A pack lies along a row, or across columns. With `split`, a few long lines are cut into parts.
    """
    outer, length, inner = shape
    rows = inner == 1
    steps, count = (ceil_div(length, pack), outer) if rows else (length, outer * inner // pack)
    narrow, ragged = pack <= 2, pack if rows and length % pack else 0
    blocks = device.processors * BLOCKS_PER_MULTIPROCESSOR
    together, max_threads, part_loads = 1, min(max_lanes, device.threads_per_block), min_loads
    if not rows:
        widest = COLUMNS_TOGETHER * (4 if narrow else 1)
        together, max_threads = min(next_power_of_two(inner // pack), widest), THREADS
        if narrow:
            blocks *= 2
        elif fewer := _without_parts(device, count, length, together, min_loads):
            together, loads, split = fewer, 2 * IN_FLIGHT, False
            max_threads *= 2 if length * together > THREADS * loads else 1
        else:
            part_loads = loads
    spare = device.processors * device.threads_per_processor // (2 * count)
    # Lanes come in powers of two, and rounding this up would take more than there are.
    spare = next_power_of_two(spare + 1) // 2
    # A ragged row leaves under four packs loose, and at least one.
    wanted = max(ceil_div(steps - 2 * bool(ragged), loads), min(steps, spare, THREADS), 4 * ragged)
    lanes = min(next_power_of_two(wanted), max_threads // together)

    threads = max(lanes * together, THREADS)
    parts = 1
    if split and steps >= 2 * lanes * min_loads:
        room = blocks // ceil_div(count * lanes, threads)
        parts = max(1, min(room, steps // (lanes * part_loads)))
    span = ceil_div(steps, parts) * (pack if rows else 1)
    parts = ceil_div(length, span)
    # Shuffles need whole warps.
    teams = min(threads // lanes, max(next_power_of_two(count * parts), device.warp_size // lanes))
    lines = record(
        LINES,
        count=outer * parts * inner,
        length=length,
        span=span,
        inner=divisor(inner),
        parts=divisor(parts),
    )
    size = outer * length * inner
    # A short column's time is that of its batches of loads, one after another.
    is_short = not rows and IN_FLIGHT < ceil_div(span, lanes) < 2 * MIN_LOADS
    in_flight = 1 if size < SMALL else 2 * IN_FLIGHT if narrow or is_short else IN_FLIGHT
    return Teams(
        Style(rows, threads, device.warp_size, in_flight, ragged, index_type(size)),
        pack,
        lanes,
        parts,
        span,
        lines,
        grid_for(device, count * parts, teams),
        (lanes, teams) if rows else (teams, lanes),
    )


def _without_parts(
    device: DeviceProperties, packs: int, length: int, together: int, max_loads: int
) -> int:
    """How many packs of whole columns a block should take, or 0 if the columns are too long.

    Blocks as narrow as a sector can fill the GPU without parts, which need a second launch.
    """
    together = min(max(next_power_of_two(packs // device.processors + 1), 2), together)
    if 2 * packs >= together * device.processors:
        max_loads *= 2
    return together if length * together <= 2 * THREADS * max_loads else 0


def as_lines(flat: Array, lines: Any) -> Array:
    """For twins: a buffer as [outer, however many, inner]."""
    inner = int(lines["inner"]["value"])
    outer = int(lines["count"]) // (inner * int(lines["parts"]["value"]))
    return flat.reshape(outer, -1, inner)


def parts_of(lines: Any) -> Iterator[tuple[int, slice]]:
    """For twins: each part's number, and its range along the line."""
    span = int(lines["span"])
    for part in range(int(lines["parts"]["value"])):
        yield part, slice(part * span, (part + 1) * span)
