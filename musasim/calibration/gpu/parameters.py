"""Which GPU parameters a calibration fits, within what bounds, and which of them are shared."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from musasim.calibration.least_squares import value_of
from musasim.hardware.profile import Profile, Provenance
from musasim.interface.blas import BLAS
from musasim.interface.kernel import Cost


class Bounds(NamedTuple):
    low: float
    high: float
    guess: float
    """Where a fit starts if the profile says nothing of the parameter."""


def _time(guess: float) -> Bounds:
    return Bounds(1e-8, 1e-3, guess)


def _rate(guess: float) -> Bounds:
    return Bounds(1e8, 1e14, guess)


CHIP = {
    "gpu.kernel_latency": _time(2e-6),
    "gpu.cache_bandwidth": _rate(3e12),
    "gpu.cache_reach": Bounds(0.1, 4, 1.0),
    "gpu.cache_edge": Bounds(5, 30, 6.0),
}
HOST = {
    "gpu.launch_time": _time(5e-6),
    "gpu.graph_launch_time": _time(1e-5),
    "gpu.copy_latency": _time(5e-6),
    "gpu.sync_latency": _time(2e-6),
    "gpu.pinned_to_device": _rate(5e10),
    "gpu.pinned_from_device": _rate(5e10),
    "gpu.pinned_both_ways": _rate(1e11),
    "gpu.pageable_to_device": _rate(1e10),
    "gpu.pageable_from_device": _rate(1e10),
    "mtlink.copy_efficiency": Bounds(0.01, 1, 0.8),
    "mtlink.latency": _time(5e-6),
}
COLD = {"gpu.miss_latency": _time(5e-7)}
POWER = {"gpu.sustained_share": Bounds(0.1, 1, 0.65), "gpu.boost_credit": _time(1e-4)}
IMPLEMENTATION = {
    "memory_efficiency": Bounds(0.01, 1, 0.8),
    "cache_efficiency": Bounds(0.01, 1, 1.0),
    "vector_efficiency": Bounds(0.001, 1, 0.6),
    "matrix_efficiency": Bounds(0.001, 1, 0.6),
    "eight_bit_factor": Bounds(0.1, 10, 1.0),
    "latency": _time(1e-6),
    "tile_time": Bounds(1e-9, 1e-4, 2e-7),
    "depth_time": Bounds(1e-11, 1e-5, 3e-9),
    "reload_rate": _rate(1e13),
    "overlap": Bounds(1, 20, 3.0),
}
"""What is fitted of an implementation that `_FAMILIES` does not list."""
_ALL = IMPLEMENTATION | {
    "finish_rate": Bounds(1e10, 1e16, 3e13),
    "tail_loss": Bounds(0.02, 1, 0.7),
    "scatter_loss": Bounds(0.01, 1, 0.3),
    "gather_time": Bounds(1e-12, 1e-6, 1e-9),
    "chain_time": Bounds(1e-12, 1e-6, 1e-9),
    "contention_time": Bounds(1e-12, 1e-6, 1e-9),
    "operand_time": Bounds(1e-13, 1e-7, 4e-11),
}

_GENERAL, _LINES, _GEMV = "musasim", "musasim-lines", "musasim-gemv"
_GEMM, _CONVOLUTION = "musasim-tiled-product", "musasim-tiled-convolution"
_STREAMING = {"memory_efficiency": _GENERAL, "overlap": _GENERAL}
_SMALL_TILES = _STREAMING | {"latency": _GEMM}
_TILES = _SMALL_TILES | dict.fromkeys(
    ("tile_time", "depth_time", "reload_rate", "finish_rate", "tail_loss"), _GEMM
)
_TILES |= dict.fromkeys(("contention_time", "operand_time"), _GEMM)
_LIKE_LINES = {"memory_efficiency": _LINES, "latency": _LINES}
_FAMILIES: dict[str, tuple[str, dict[str, str]]] = {
    _GENERAL: ("vector_efficiency matrix_efficiency", _STREAMING),
    _LINES: ("cache_efficiency", _LIKE_LINES),
    "musasim-lines-columns": ("latency depth_time", {"memory_efficiency": _GENERAL}),
    "musasim-pool": ("memory_efficiency cache_efficiency latency", {}),
    "musasim-transpose": ("latency", _LIKE_LINES),
    "musasim-gather": ("", _LIKE_LINES | {"latency": "musasim-transpose"}),
    "musasim-winograd": ("memory_efficiency cache_efficiency latency", {}),
    "musasim-depthwise": (
        "vector_efficiency latency depth_time chain_time gather_time finish_rate",
        _STREAMING,
    ),
    _GEMM: ("", _TILES | {"matrix_efficiency": _CONVOLUTION}),
    _CONVOLUTION: ("matrix_efficiency latency scatter_loss gather_time", _TILES),
    "musasim-tiled-plain": (
        "vector_efficiency depth_time",
        _TILES | {"scatter_loss": _CONVOLUTION},
    ),
    "musasim-tiled-halo": ("matrix_efficiency latency reload_rate finish_rate depth_time", _TILES),
    "musasim-tiled-quantized": ("matrix_efficiency latency depth_time finish_rate", _TILES),
    _GEMV: ("memory_efficiency cache_efficiency latency depth_time", {}),
    f"{_GEMV}-quantized": (
        "vector_efficiency latency depth_time overlap",
        {"memory_efficiency": _GEMV},
    ),
    "musasim-cached-attention": ("latency depth_time reload_rate", _STREAMING),
    "musasim-sampling": ("latency depth_time", {}),
    "musasim-tiled-attention": (
        "vector_efficiency matrix_efficiency latency tile_time depth_time chain_time reload_rate "
        "finish_rate tail_loss",
        _STREAMING,
    ),
    BLAS: (
        "memory_efficiency cache_efficiency vector_efficiency matrix_efficiency eight_bit_factor "
        "latency tile_time tail_loss overlap",
        {},
    ),
    f"{BLAS}-attention": (
        "memory_efficiency matrix_efficiency latency tile_time finish_rate",
        {},
    ),
    f"{BLAS}-grouped": ("memory_efficiency matrix_efficiency eight_bit_factor", {}),
    f"{BLAS}-quantize": ("vector_efficiency", {}),
}
"""For our kernels and the vendor's: the parameters that each has to itself, and whose value it
takes for others. A parameter that is not listed did not lower the error on models left out."""
ASSUMED = {
    "musasim-lines-columns": {"depth_time": 1e-6},
    "musasim-cached-attention": {"depth_time": 4e-7},
    _GEMV: {"overlap": 1.0},
    f"{BLAS}-attention": {"overlap": 1.0, "tail_loss": 0.3},
    f"{BLAS}-quantize": {"overlap": 1.0},
}
"""Where these start, and stay if they are not fitted. Fitting the vendor's attention's raised the
error on a GPU that was left out."""


def implementation_parameters(costs: Iterable[Cost]) -> tuple[dict[str, Bounds], dict[str, str]]:
    """The keys that these launches can fit, and for each shared key the one that it follows."""
    affected = dict.fromkeys((cost.implementation, key) for cost in costs for key in _affects(cost))
    fitted, shared = {}, {}
    for name, key in affected:
        own, others = _FAMILIES.get(name, (" ".join(IMPLEMENTATION), {}))
        if (owner := name if key in own.split() else others.get(key)) is None:
            continue
        # The parameters of kernels that were not measured stay as they are.
        owner = owner if (owner, key) in affected else name
        fitted[f"implementation.{owner}.{key}"] = _ALL[key]
        if owner != name:
            shared[f"implementation.{name}.{key}"] = f"implementation.{owner}.{key}"
    return fitted, shared


def with_shared_values(profile: Profile, shared: dict[str, str]) -> Profile:
    values = {key: value_of(profile, owner) for key, owner in shared.items()}
    return profile.with_values(values, Provenance("assumed", "shared with kernels of its kind"))


def with_libraries_like(profile: Profile, others: Sequence[Profile]) -> Profile:
    """The power limit and the vendor's kernels, as in the median of what other GPUs' fits gave."""
    families = (name for name in _FAMILIES if name.startswith(BLAS))
    bounds = POWER | {
        f"implementation.{name}.{key}": _ALL[key]
        for name in families
        for key in _FAMILIES[name][0].split()
    }
    values = {}
    for key, (_, _, guess) in bounds.items():
        found = [value_of(other, key) for other in others if other.origin(key).kind == "fitted"]
        values[key] = statistics.median(found or [guess])
    return profile.with_values(values, Provenance("assumed", "the median of other GPUs' fits"))


def _affects(cost: Cost) -> list[str]:
    """Those of its implementation's parameters that a launch's time depends on."""
    amounts = {
        "memory_efficiency": True,
        "cache_efficiency": cost.cached,
        "vector_efficiency": cost.operations and not cost.matrix,
        "matrix_efficiency": cost.matrix,
        "eight_bit_factor": cost.matrix and ("8" in cost.precision or "float4" in cost.precision),
        "latency": True,
        "tile_time": cost.tiles,
        "depth_time": cost.depth,
        "reload_rate": cost.reloads,
        "scatter_loss": cost.scatter,
        "chain_time": cost.chain,
        "contention_time": cost.contention,
        "operand_time": cost.operands,
        "gather_time": cost.gathers,
        "finish_rate": cost.finishing,
        "tail_loss": cost.tiles,
        "overlap": cost.operations,
    }
    return [key for key, amount in amounts.items() if amount]
