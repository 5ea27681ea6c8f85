"""Launches of halo.mu: 2-D convolutions, grouped ones above all, that read each input once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from musasim.interface.device import DeviceProperties
from musasim.interface.kernel import Cost
from musasim.ops.context import Context
from musasim.ops.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT64, Array
from musasim.ops.kernels.layout import MAX_ACCESS_BYTES, View, ceil_div
from musasim.ops.kernels.matrix.gemm import GemmProblem
from musasim.ops.kernels.matrix.launch import InputBuffer, launch, output_vector_width
from musasim.ops.kernels.matrix.tiled import STAGING_OPERATIONS
from musasim.ops.kernels.matrix.tilings import (
    Tiling,
    fragment_definitions,
    fragment_for,
    has_async_copies,
)
from musasim.ops.kernels.matrix.twins import gemm_twin
from musasim.ops.kernels.matrix.walk import Divisor, access, moved, vector_width

COPY = MAX_ACCESS_BYTES // FLOAT16.itemsize
MAX_TAPS = 25
NARROW_TILINGS = (
    Tiling(256, 16, 16, 64, 16),
    Tiling(256, 32, 32, 64, 32),
    Tiling(128, 16, 16, 32, 16),
    Tiling(128, 32, 32, 32, 32),
    Tiling(64, 32, 32, 16, 16),
    Tiling(64, 16, 16, 16, 16),
)
WIDE_TILINGS = (
    Tiling(256, 64, 32, 64, 32),
    Tiling(256, 64, 32, 64, 64),
    Tiling(192, 64, 32, 48, 64),
    Tiling(128, 64, 32, 32, 32, stages=2),
    Tiling(64, 32, 64, 16, 16, stages=2),
)


def halo_tilings(properties: DeviceProperties, problem: GemmProblem) -> list[Tiling]:
    """None unless it is a channels-last convolution of 16-bit floats with a small window."""
    fragment = fragment_for(properties, problem.a.dtype)
    if fragment is None or not _suits_halo(problem):
        return []
    narrow = problem.columns <= max(tiling.n for tiling in NARROW_TILINGS)
    adapted = (
        replace(t, fragment=fragment, stages=t.stages if has_async_copies(properties) else 1)
        for t in (NARROW_TILINGS if narrow else WIDE_TILINGS)
    )
    return [
        tiling
        for tiling in dict.fromkeys(adapted)
        if tiling.part_m % fragment[0] == tiling.part_n % fragment[1] == 0
        and tiling.n < 2 * max(problem.columns, 32)
        and _bundle(problem, tiling) * problem.a.shape[-1] % COPY == 0
        and tiling.threads(properties) <= properties.threads_per_block
        and _shared_bytes(problem, tiling) <= properties.shared_memory
    ]


def _suits_halo(problem: GemmProblem) -> bool:
    a, b, window = problem.a, problem.b, problem.window
    if window is None or window.transposed or a.dtype not in (FLOAT16, BFLOAT16) or not a.size:
        return False
    if window.steps not in ((1, 1), (2, 2)) or max(window.dilations) > 1 or min(window.pads) < 0:
        return False
    views = a, b, problem.out, *problem.finish.operands
    return (
        1 < math.prod(problem.taps) <= MAX_TAPS
        and all(problem.batches == 1 or v.strides[0] == v.shape[-1] * v.strides[-1] for v in views)
        and access(a) == access(problem.out) == access(moved(b, -2, -1)) == "PACKED"
        and vector_width(_ungrouped(a), COPY) == COPY
        and _weights_copy(problem) > 1
    )


def halo_convolution(ctx: Context, problem: GemmProblem, tiling: Tiling) -> None:
    a, b, window = problem.a, problem.b, problem.window
    assert window is not None and tiling.fragment is not None
    out, finish = _ungrouped(problem.out), problem.finish.rearranged(_ungrouped)
    bundle, (grid_height, grid_width) = _bundle(problem, tiling), _grid(problem)
    channels, columns = bundle * a.shape[-1], bundle * problem.columns
    images, height, width, _ = out.shape
    across, places = ceil_div(columns, tiling.n), images * grid_height * grid_width
    blocks = ceil_div(places, tiling.m) * across * problem.batches // bundle
    taps, depth = math.prod(problem.taps), ceil_div(channels, tiling.k) * tiling.k
    whole, shape = gemm_twin(problem), out.shape

    def compute(inputs: Sequence[Array | None], operands: Sequence[Array | None]) -> Array:
        return np.moveaxis(whole([*inputs, None, None], operands), 0, -2).reshape(shape)

    lines = _lines(problem, tiling)
    staged_lines = math.prod(window.steps) * lines + taps * tiling.n
    launch(
        ctx,
        "halo_convolution",
        "halo.mu",
        problem={
            "images": images,
            "height": height,
            "width": width,
            "top": window.pads[0],
            "left": window.pads[1],
            "grid_height": Divisor(grid_height),
            "grid_width": Divisor(grid_width),
            "lines": lines,
            "offsets_bytes": _offsets_bytes(problem, tiling),
            "tiles_across": Divisor(across),
            "bundles": Divisor(problem.batches // bundle),
            "channels": channels,
            "columns": columns,
            "group_channels": a.shape[-1],
            "group_columns": Divisor(problem.columns),
            "a": {
                "offset": a.offset,
                "height": a.shape[2],
                "width": a.shape[3],
                "image_step": a.strides[1],
                "row_step": a.strides[2],
                "pixel_step": a.strides[3],
            },
            "b": {
                "offset": b.offset,
                "row_step": b.strides[1],
                "tap_step": b.strides[2],
                "column_step": b.strides[-1],
            },
        },
        inputs=[InputBuffer(view, view.dtype) for view in (a, b)],
        out=out,
        finish=finish,
        sums=FLOAT32,
        compute=compute,
        cost=Cost(
            bytes=problem.bytes,
            operations=2 * blocks * tiling.m * tiling.n * taps * depth,
            precision=a.dtype.name,
            matrix=True,
            tiles=blocks,
            depth=taps * depth,
            reloads=blocks * staged_lines * depth * a.dtype.itemsize,
            finishing=blocks * tiling.m * tiling.n * STAGING_OPERATIONS
            + out.size * finish.expr.operations,
            operands=blocks * tiling.m * tiling.n * len(finish.operands),
            implementation="musasim-tiled-halo",
        ),
        largest_index=max(problem.largest_index, places + lines),
        grid=blocks,
        block=tiling.threads(ctx.properties),
        shared_bytes=_shared_bytes(problem, tiling),
        definitions={
            **fragment_definitions(ctx.properties, tiling.fragment, a.dtype),
            "T": a.dtype,
            "ASYNC_COPIES": has_async_copies(ctx.properties),
            "BUNDLED": bundle > 1,
            "B_COPY": _weights_copy(problem),
            "TAPS_DOWN": problem.taps[0],
            "TAPS_ACROSS": problem.taps[1],
            "STEP": window.steps[0],
            **tiling.definitions(),
            "RUN": math.gcd(output_vector_width(out, finish), columns),
        },
    )


def _ungrouped(view: View) -> View:
    """[groups, ..., width] as [..., groups x width]."""
    shape = (*view.shape[1:-1], view.shape[0] * view.shape[-1])
    return View(view.tensor, shape, view.strides[1:], view.offset)


def _weights_copy(problem: GemmProblem) -> int:
    return vector_width(moved(problem.b, -2, -1), COPY)


def _bundle(problem: GemmProblem, tiling: Tiling) -> int:
    """How many groups a block takes as one."""
    most = min(tiling.k // problem.a.shape[-1], tiling.n // problem.columns)
    return max((n for n in range(1, most + 1) if problem.batches % n == 0), default=1)


def _grid(problem: GemmProblem) -> list[int]:
    """The outputs, and what their taps reach. One row's last zeros are also the next's first."""
    assert problem.window is not None
    extents = []
    for axis, (taps, step) in enumerate(zip(problem.taps, problem.window.steps, strict=True)):
        outputs, start = problem.out.shape[2 + axis], problem.window.pads[axis]
        end = outputs + taps - 1 - start - problem.a.shape[2 + axis]
        shared = max(min(start, end, taps - 1), 0) if step == 1 else 0
        extents.append(outputs + (taps - 1) // step - shared)
    return extents


def _lines(problem: GemmProblem, tiling: Tiling) -> int:
    """A tile's places, with its halo."""
    assert problem.window is not None
    down, across = ((taps - 1) // problem.window.steps[0] for taps in problem.taps)
    return tiling.m + down * _grid(problem)[1] + across


def _offsets_bytes(problem: GemmProblem, tiling: Tiling) -> int:
    assert problem.window is not None
    count = math.prod(problem.window.steps) * _lines(problem, tiling)
    return ceil_div(count * INT64.itemsize, 128) * 128


def _shared_bytes(problem: GemmProblem, tiling: Tiling) -> int:
    assert problem.window is not None
    lines = math.prod(problem.window.steps) * _lines(problem, tiling)
    stage = (lines + math.prod(problem.taps) * tiling.n) * (tiling.k + COPY) * FLOAT16.itemsize
    stages = min(tiling.stages, ceil_div(_bundle(problem, tiling) * problem.a.shape[-1], tiling.k))
    sums = tiling.m * (tiling.n + 8) * FLOAT32.itemsize
    return max(_offsets_bytes(problem, tiling) + stages * stage, sums)
