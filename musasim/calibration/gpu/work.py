"""The work that a GPU row describes."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from musasim import dtypes, launch
from musasim.hardware.profile import Profile
from musasim.interface.blas import BLAS, DEFAULT_TILE
from musasim.interface.errors import MusasimError
from musasim.interface.kernel import Cost
from musasim.measurements.rows import GpuRow
from musasim.model.kernel import copy_work
from musasim.model.links import Demands, add
from musasim.model.topology import Topology
from musasim.perf.bench.cases import COPIES, LIBRARY, OURS, Case
from musasim.perf.bench.library import library_launches

Timer: TypeAlias = Callable[[Profile], tuple[float, str]]

_MODELLED_TYPES = {"fp64", "fp32", "tf32", "fp16", "bf16", "fp8", "fp4", "int8", "uint8"}
_ARRAYS = {"fill": 1, "add": 3, "mul": 3, "triad": 3, "fused_exp_add": 3}
"""How many an elementwise operator moves, where that is not two."""
_STREAMING = 1 << 30
"""The bytes of a bandwidth test that does not state its size."""
_SECTOR = 64
_COPIES: dict[str, list[tuple[int | None, int | None]]] = {
    "h2d": [(None, 0)],
    "d2h": [(0, None)],
    "h2d_d2h": [(None, 0), (0, None)],
    "d2d": [(0, 0)],
    "peer_copy": [(0, 1)],
    "peer_copy_bidir": [(0, 1), (1, 0)],
}


class RowWork(NamedTuple):
    """Either kernels, by one of several methods, or the time of a launch or a copy."""

    methods: Sequence[tuple[Cost, ...]] = ()
    time: Timer | None = None
    nbytes: float = 0
    """What a bandwidth counts."""
    operations: float = 0
    costs: tuple[Cost, ...] = ()
    """The launches whose implementations the row measures."""


def work_of(profile: Profile, row: GpuRow) -> RowWork | None:
    """None if the row does not say enough. The profile gives the chip that kernels are laid on."""
    if row.kind == "launch":
        return _launch(row.op or "")
    if row.kind in COPIES:
        return _copy(profile, row)
    extents = extents_of(row)
    is_of_unknown_type = row.dtype and not short_type(row)
    if 0 in extents or (is_of_unknown_type and row.kind not in ("elementwise", "reduce", "cache")):
        return None
    case = Case(row.kind or "", row.op or "", extents, short_type(row))
    if row.implementation == LIBRARY:
        return _library(row, case)
    if row.implementation == OURS and (methods := _our_methods(profile, case.warm)):
        operations = sum(cost.operations for cost in methods[0])
        if row.kind == "gemm":
            operations = 2 * math.prod(extents)
        return RowWork(methods, None, row.bytes or 0, operations, sum(methods, ()))
    describe = {"gemm": _gemm, "attention": _attention}.get(row.kind or "", _streaming)
    found = describe(row, extents)
    if found is None:
        return None
    cost, nbytes = found
    costs: tuple[Cost, ...] = (cost,)
    if row.kind == "gemm" and re.search("bias|add", row.op or ""):
        # A BLAS adds to its output, so a plain kernel first puts the addend there.
        costs = (cost, Cost(bytes=2 * math.prod(extents[:-1]) * _type_of(row).itemsize))
    return RowWork([costs], None, nbytes, cost.operations, (cost,))


def _library(row: GpuRow, case: Case) -> RowWork | None:
    stored = dtypes.find(row.stored_dtype or "")
    launches = library_launches(case, stored.name if stored else None)
    if not launches or (row.stored_dtype and not stored):
        return None
    own = tuple(cost for cost in launches if cost.implementation.startswith(BLAS))
    operations = 2 * math.prod(case.shape) if row.kind == "gemm" else 0
    return RowWork([launches], None, sum(cost.bytes for cost in own), operations, own)


def _launch(op: str) -> RowWork | None:
    def time(profile: Profile) -> tuple[float, str]:
        chip = profile.gpu
        seconds = chip.graph_launch_time if op.startswith("graph") else chip.launch_time
        return seconds + (chip.kernel_latency + chip.sync_latency) * op.endswith("sync"), "launch"

    return RowWork(time=time) if "launch" in op else None


def _copy(profile: Profile, row: GpuRow) -> RowWork | None:
    op, nbytes = row.op or "", row.bytes
    routes = _COPIES.get(op.removesuffix("_pinned").removesuffix("_pageable"))
    if not routes or not nbytes or (row.kind == "p2p" and profile.host.gpus < 2):
        return None
    pinned = not op.endswith("_pageable")

    def time(profile: Profile) -> tuple[float, str]:
        topology, chip = Topology(profile, 1), profile.gpu
        works = [copy_work(topology, *route, nbytes, pinned=pinned) for route in routes]
        together: Demands = {}
        for work in works:
            for link, amount in work.demands.items():
                add(together, link, amount)
        seconds = max(topology.bottleneck(together)[0], *(work.seconds for work in works))
        # Our own figures run from the call to the end of the wait; others', on the device alone.
        host = (chip.copy_call_time + chip.sync_latency) * (row.implementation == OURS)
        return host + works[0].latency + seconds, works[0].bound

    return RowWork(time=time, nbytes=nbytes * len(routes))


def extents_of(row: GpuRow) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", row.shape or "")))


def short_type(row: GpuRow) -> str | None:
    """Such as `fp16` for `float16` or `half`. None if it is unstated or has no model."""
    found = dtypes.find(row.dtype or "")
    return found.short if found and found.short in _MODELLED_TYPES else None


def _type_of(row: GpuRow) -> dtypes.ElementType:
    return dtypes.BY_NAME[short_type(row) or "fp32"]


def _cost(row: GpuRow, nbytes: float, operations: float = 0) -> Cost:
    precision = _type_of(row).name
    return Cost(
        bytes=nbytes,
        operations=operations,
        precision=precision,
        matrix=row.kind in ("gemm", "attention") and precision not in ("float32", "float64"),
        implementation=re.sub(r"[^\w-]", "_", row.implementation or OURS),
    )


def _gemm(row: GpuRow, extents: tuple[int, ...]) -> tuple[Cost, float] | None:
    if len(extents) not in (3, 4):
        return None
    batch, m, n, k = (1, *extents)[-4:]
    size = _type_of(row).itemsize
    stated = row.tile_m and row.tile_n
    down, across = row.tile_m or DEFAULT_TILE, row.tile_n or DEFAULT_TILE
    tiles = batch * math.ceil(m / down) * math.ceil(n / across)
    cost = replace(
        _cost(row, batch * (m * k + k * n + m * n) * size, 2 * batch * m * n * k),
        tiles=tiles,
        depth=k if stated else 0,
        reloads=tiles * (down + across) * k * size if stated else 0,
    )
    return cost, cost.bytes


def _attention(row: GpuRow, extents: tuple[int, ...]) -> tuple[Cost, float] | None:
    if len(extents) != 4:
        return None
    nbytes = 4 * math.prod(extents) * _type_of(row).itemsize
    return _cost(row, nbytes, 4 * math.prod(extents) * extents[2]), nbytes


def _streaming(row: GpuRow, extents: tuple[int, ...]) -> tuple[Cost, float] | None:
    if row.kind not in ("elementwise", "reduce") and row.op != "repeated_read":
        return None
    size = _type_of(row).itemsize
    arrays = 1 if row.kind == "reduce" else _ARRAYS.get(row.op or "", 2)
    nbytes = row.bytes or (math.prod(extents) * size * arrays if extents else 0)
    if not nbytes and row.quantity != "bandwidth":
        return None
    traffic = nbytes = nbytes or _STREAMING
    if row.input_stride:
        # Memory is fetched in whole sectors, however little of each is wanted.
        traffic = nbytes // 2 * (1 + min(row.input_stride, _SECTOR // size))
    lines = extents[0] if row.kind == "reduce" and extents else 0
    return replace(_cost(row, traffic), tiles=lines), nbytes


_planned: dict[tuple[object, ...], Sequence[tuple[Cost, ...]]] = {}


def _our_methods(profile: Profile, case: Case) -> Sequence[tuple[Cost, ...]]:
    """The launches of each method that our runtime weighs for a case of `musasim bench`."""
    from musasim.perf.bench.workloads import has_workload, time_operator

    chip = profile.gpu
    limits = chip.processors, chip.warp_size, chip.shared_memory, chip.weighs_tilings
    key = case, chip.dialect, chip.arch, limits, BLAS in profile.implementation
    if key not in _planned and has_workload(case):
        try:
            with launch.open(sim=profile, timing_only=True, checks=False) as rank:
                steps = time_operator(rank, case, 1)
        except MusasimError:
            steps = []
        combinations = itertools.product(*(step.methods for step in steps))
        _planned[key] = [sum(each, ()) for each in combinations if each]
    return _planned.get(key, [])
