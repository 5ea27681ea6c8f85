"""Several rows times quantised weights, as for a prompt."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from musasim.interface.device import DeviceProperties
from musasim.interface.kernel import Cost
from musasim.ops.context import Context
from musasim.ops.dtypes import FLOAT32, INT32, Array, DType, widen
from musasim.ops.kernels.layout import MAX_ACCESS_BYTES, View, ceil_div
from musasim.ops.kernels.linear.blocks import Matrix
from musasim.ops.kernels.matrix.epilogue import BoundEpilogue, Epilogue
from musasim.ops.kernels.matrix.launch import InputBuffer, launch, output_vector_width
from musasim.ops.kernels.matrix.tilings import Tiling, fragment_definitions, fragment_for
from musasim.ops.kernels.matrix.walk import Divisor, bytes_of
from musasim.ops.tensor import Tensor

# Roughly, the instructions that take one code to its place in shared memory.
UNPACKING_OPERATIONS = 4
# From the largest to the smallest: m, n, k, and a worker's m and n.
_TENSOR_CORE_TILES = ((128, 128, 64, 64, 32), (64, 64, 128, 32, 16), (32, 32, 256, 16, 16))
_SIMT_TILES = ((64, 64, 32, 4, 4), (16, 32, 128, 2, 1))


def tilings(properties: DeviceProperties, dtype: DType) -> list[Tiling]:
    fragment = fragment_for(properties, dtype)
    if fragment is None:
        return [Tiling(*tile) for tile in _SIMT_TILES]
    return [
        Tiling(m, n, k, max(part_m, fragment[0]), max(part_n, fragment[1]), fragment=fragment)
        for m, n, k, part_m, part_n in _TENSOR_CORE_TILES
    ]


def quantized_gemm(
    ctx: Context,
    out: Tensor,
    x: Tensor,
    weights: Matrix,
    epilogue: Epilogue | None = None,
    tiling: Tiling | None = None,
    experts: Tensor | None = None,
) -> None:
    """[..., depth] to [..., the matrix's rows]. By default, in the largest tiles that suit.

    With `experts`, x is [tiles, rows, depth], and the matrix has one expert's rows after another's.
    """
    if not out.size:
        return
    depth, columns, rows = x.shape[-1], out.shape[-1], out.size // out.shape[-1]

    def tiles(tiling: Tiling) -> int:
        return ceil_div(rows, tiling.m) * ceil_div(columns, tiling.n)

    *larger, smallest = tilings(ctx.properties, x.dtype)
    filling = (t for t in larger if 2 * rows > t.m and tiles(t) >= 0.9 * ctx.properties.processors)
    tiling = tiling or next(filling, smallest)
    result = View.of(out)
    finish = BoundEpilogue.of(epilogue, out.shape, FLOAT32, out.dtype)
    read, finished, shape, dtype = weights.reader(depth), finish.twin(FLOAT32), out.shape, x.dtype

    def compute(inputs: Sequence[Array | None], operands: Sequence[Array | None]) -> Array:
        assert inputs[0] is not None
        lefts = widen(inputs[0]).reshape(-1, depth)
        if inputs[3] is None:
            rounded = widen(read(*inputs[1:3]).astype(dtype, copy=False))
            return finished((lefts @ rounded.T).reshape(shape), operands)
        sums = np.zeros(shape, FLOAT32)
        for expert in np.unique(inputs[3][inputs[3] >= 0]):
            own, chosen = slice(expert * columns, (expert + 1) * columns), inputs[3] == expert
            rounded = widen(read(*inputs[1:3], own).astype(dtype, copy=False))
            sums[chosen] = lefts.reshape(*shape[:2], depth)[chosen] @ rounded.T
        return finished(sums, operands)

    # Each tile reads one expert's weights, and tiles may share an expert.
    one = weights.nbytes * columns / weights.rows
    weight_bytes = min(weights.nbytes, one * (experts.size if experts else 1))
    staged = (tiling.m + tiling.n) * (tiling.k * dtype.itemsize + MAX_ACCESS_BYTES)
    launch(
        ctx,
        "quantized_gemm",
        "../linear/gemm.mu",
        problem={
            "tiles_down": Divisor(ceil_div(rows, tiling.m)),
            "rows": rows,
            "columns": columns,
            "expert_rows": Divisor(x.shape[1] if experts else 1),
        },
        inputs=[
            *(
                InputBuffer(View.of(t) if t else None, t.dtype if t else FLOAT32)
                for t in (x, weights.values, weights.codings)
            ),
            InputBuffer(View.of(experts) if experts else None, INT32),
        ],
        out=result,
        finish=finish,
        sums=FLOAT32,
        compute=compute,
        cost=Cost(
            bytes=x.nbytes + weight_bytes + bytes_of(result, *finish.operands),
            operations=2 * tiles(tiling) * tiling.m * tiling.n * depth,
            precision=dtype.name if tiling.fragment else FLOAT32.name,
            matrix=tiling.fragment is not None,
            tiles=tiles(tiling),
            depth=depth,
            reloads=tiles(tiling) * (tiling.m * x.nbytes / rows + tiling.n * one / columns),
            finishing=tiles(tiling) * tiling.n * depth * UNPACKING_OPERATIONS,
            implementation=f"musasim-tiled-{'quantized' if tiling.fragment else 'plain'}",
        ),
        largest_index=out.size,
        grid=tiles(tiling),
        block=tiling.threads(ctx.properties),
        shared_bytes=max(staged, 4 * tiling.m * (tiling.n + 8)),
        definitions={
            "T": dtype,
            "EXPERTS": experts is not None,
            "DEPTH": depth,
            "STORED_DEPTH": weights.stored_depth,
            "TILE_M": tiling.m,
            "TILE_N": tiling.n,
            "TILE_K": tiling.k,
            "PART_M": tiling.part_m,
            "PART_N": tiling.part_n,
            "RUN": output_vector_width(result, finish),
            "TENSOR_CORES": tiling.fragment is not None,
            **(
                fragment_definitions(ctx.properties, tiling.fragment, dtype)
                if tiling.fragment
                else {}
            ),
            **weights.definitions(),
        },
    )
