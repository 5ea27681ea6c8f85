"""Launches of the two tiled kernels: simt_gemm.mu, and tensor_core_gemm.mu for the tensor cores."""

from __future__ import annotations

import math

from musasim.interface.kernel import Cost
from musasim.ops.context import Context
from musasim.ops.kernels.layout import ceil_div
from musasim.ops.kernels.matrix.gemm import GemmProblem
from musasim.ops.kernels.matrix.launch import launch, output_vector_width
from musasim.ops.kernels.matrix.packing import packed_for_tensor_cores
from musasim.ops.kernels.matrix.tilings import Tiling, fragment_definitions, has_async_copies
from musasim.ops.kernels.matrix.twins import gemm_twin
from musasim.ops.kernels.matrix.walk import Divisor, Fields, moved, walk, with_axis
from musasim.ops.kernels.source import Definition

BAND = 8
CACHE_LINE = 128
# Roughly, the instructions that take one sum through shared memory to its place in the output.
STAGING_OPERATIONS = 24


def tiled_gemm(ctx: Context, problem: GemmProblem, tiling: Tiling) -> None:
    shared_bytes = tiling.shared_bytes(problem)
    if tiling.fragment:
        problem, copy = packed_for_tensor_cores(ctx, problem)
        name, file = "tensor_core_gemm", "tensor_core_gemm.mu"
        definitions: dict[str, Definition] = {
            **fragment_definitions(ctx.properties, tiling.fragment, problem.a.dtype),
            "ASYNC_COPIES": has_async_copies(ctx.properties),
            "COPY": copy,
            "B_ALONG_DEPTH": problem.b.strides[-2] == 1,
            "WHOLE_STEPS": problem.depth % tiling.k == 0,
            "B_SHIFT": problem.b_shift,
        }
    else:
        name, file = "simt_gemm", "simt_gemm.mu"
        definitions = {"B_ALONG_DEPTH": problem.b.strides[-1] != 1}
    down, across = ceil_div(problem.rows, tiling.m), ceil_div(problem.columns, tiling.n)
    bands = ceil_div(down, BAND) if across > BAND else down
    band = ceil_div(down, bands)
    blocks, steps = tiling.blocks(problem), ceil_div(problem.depth, tiling.k)
    line_bytes = blocks * steps * tiling.k * problem.a.dtype.itemsize
    family = "convolution" if math.prod(problem.taps) > 1 else "product"
    precision = problem.a.dtype if tiling.fragment else problem.sums
    rereads = tiling.m / problem.rows, tiling.n / problem.columns
    launch(
        ctx,
        name,
        file,
        problem={
            "rows": problem.rows,
            "columns": problem.columns,
            "depth": problem.depth,
            "band": Divisor(band),
            "tiles_across": Divisor(across),
            "bands": Divisor(bands),
            "a": image_fields(problem) if problem.window else walk(problem.a),
            **_right(problem),
            "a_zero": walk(problem.a_zero),
            "b_zero": walk(problem.b_zero),
        },
        inputs=problem.inputs,
        out=problem.out,
        finish=problem.finish,
        sums=problem.sums,
        compute=gemm_twin(problem),
        cost=Cost(
            bytes=problem.bytes,
            # A tile that hangs over the edge does all its arithmetic.
            operations=2 * blocks * tiling.m * tiling.n * steps * tiling.k,
            precision="int8" if precision.itemsize == 1 else precision.name,
            matrix=tiling.fragment is not None,
            tiles=blocks,
            depth=steps * tiling.k / tiling.slices,
            reloads=line_bytes * (tiling.m + tiling.n),
            scatter=line_bytes * tiling.m * (_scatter(problem, tiling) - 1),
            # The tiles take each step together, so those of one row or column want the same lines.
            contention=steps * blocks / problem.batches * sum(rereads),
            gathers=blocks * tiling.m * steps if family == "convolution" else 0,
            finishing=blocks * tiling.m * tiling.n * tiling.slices * STAGING_OPERATIONS
            + problem.out.size * problem.finish.expr.operations,
            operands=blocks * tiling.m * tiling.n * len(problem.finish.operands),
            implementation=f"musasim-tiled-{family if tiling.fragment else 'plain'}",
        ),
        largest_index=problem.largest_index,
        grid=problem.batches * bands * band * across,
        block=tiling.threads(ctx.properties),
        shared_bytes=shared_bytes,
        definitions={
            "A": problem.a.dtype,
            "B": problem.b.dtype,
            "BZero": problem.inputs[3].dtype,
            "ZERO_POINTS": problem.has_zero_points,
            "SPATIAL": len(problem.taps),
            "TRANSPOSED": bool(problem.window and problem.window.transposed),
            "A_ALONG_DEPTH": problem.a.strides[-1] == 1,
            **tiling.definitions(),
            "SUMS_PITCH": tiling.sums_pitch(problem),
            "RUN": output_vector_width(problem.out, problem.finish),
            **definitions,
        },
    )


def _scatter(problem: GemmProblem, tiling: Tiling) -> float:
    """The bytes that the cache serves for each that is used, when narrow groups share its lines."""
    a = problem.a
    if not problem.window or a.strides[-1] != 1 or not a.size:
        return 1
    counts = abs(a.strides[-2]), a.shape[-1], tiling.k
    pixel, group, step = (count * a.dtype.itemsize for count in counts)
    if problem.batches == 1 or not tiling.fragment:
        return max(min(pixel, CACHE_LINE) / group, 1)
    # A step reads a piece of each tap that it spans, and a piece may straddle two lines.
    pieces = 1 + (step - math.gcd(step, group)) / group
    straddling = max(step / pieces - math.gcd(CACHE_LINE, pixel, group), 0) / CACHE_LINE
    return pieces * (1 + straddling) * CACHE_LINE / step


def image_fields(problem: GemmProblem) -> Fields:
    a, window = problem.a, problem.window
    assert window is not None
    axes = [
        {
            "outputs": Divisor(problem.out.shape[2 + axis]),
            "taps": Divisor(taps),
            "step": Divisor(window.steps[axis]),
            "inputs": a.shape[2 + axis],
            "dilation": window.dilations[axis],
            "pad": window.pads[axis],
            "stride": a.strides[2 + axis],
        }
        for axis, taps in enumerate(problem.taps)
    ]
    return {
        "axes": axes,
        "channels": Divisor(a.shape[-1]),
        "offset": a.offset,
        "group_stride": a.strides[0],
        "image_stride": a.strides[1],
        "channel_stride": a.strides[-1],
    }


def _right(problem: GemmProblem) -> Fields:
    """b as two walks: one to its batch, and one whose row is the depth."""
    b, rank = problem.b, problem.batch_rank
    if not b.size:
        return {"b_batches": walk(None), "b": walk(None)}
    batches = with_axis(b.permute(range(rank)), rank)
    matrix = b.permute(range(rank, len(b.shape)))
    if problem.window and problem.a.strides[-1] != 1:
        matrix = moved(matrix, -2, 0)
    return {"b_batches": walk(batches), "b": {**walk(matrix), "offset": 0}}
