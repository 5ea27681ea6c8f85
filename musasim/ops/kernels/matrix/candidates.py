"""The ways to run a GEMM, in the order that they are likely to be fastest."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from musasim.ops.context import Context
from musasim.ops.dtypes import FLOAT32
from musasim.ops.kernels.matrix.blas import blas_gemm, suits_blas
from musasim.ops.kernels.matrix.depthwise import depthwise_convolution, is_depthwise, patches
from musasim.ops.kernels.matrix.gemm import GemmProblem
from musasim.ops.kernels.matrix.halo import halo_convolution, halo_tilings
from musasim.ops.kernels.matrix.phases import has_phases, phased_convolution
from musasim.ops.kernels.matrix.ragged import aligned_gemm, is_ragged
from musasim.ops.kernels.matrix.split_k import PREFERRED_SPLIT_DEPTH, split_k_gemm, split_k_parts
from musasim.ops.kernels.matrix.tiled import tiled_gemm
from musasim.ops.kernels.matrix.tilings import Tiling, simt_tilings, tensor_core_tilings
from musasim.ops.kernels.matrix.unfold import as_plain_gemm, unfolded_convolution
from musasim.ops.kernels.matrix.winograd import likely_to_gain, winograd_convolution, winograd_tiles
from musasim.ops.kernels.tuning.tuner import Candidate, choose, device_to_tune

MAX_TENSOR_CORE_TILINGS = 6
MAX_SIMT_TILINGS = 3


def multiply(ctx: Context, problem: GemmProblem) -> None:
    if problem.out.size:
        choose(ctx, problem, candidates(ctx, problem), problem.outline).queue(ctx, problem)


def candidates(ctx: Context, problem: GemmProblem) -> list[Candidate[GemmProblem]]:
    if is_depthwise(problem):
        return [
            Candidate(str(patch), partial(depthwise_convolution, patch=patch), plain=True)
            for patch in patches(ctx.properties, problem)
        ]
    tensor_cores = tensor_core_tilings(ctx.properties, problem)
    plain = simt_tilings(ctx.properties, problem)
    found = _tiled(tensor_cores, MAX_TENSOR_CORE_TILINGS)
    found += _tiled(plain, 1 if tensor_cores else MAX_SIMT_TILINGS)
    found += [
        Candidate(f"halo {tiling}", partial(halo_convolution, tiling=tiling))
        for tiling in halo_tilings(ctx.properties, problem)
    ]
    if parts := split_k_parts(ctx.properties, problem):
        parted = Candidate(f"split {parts}", partial(split_k_gemm, parts=parts, multiply=multiply))
        found.insert(0 if problem.depth >= PREFERRED_SPLIT_DEPTH else len(found), parted)
    if is_ragged(problem):
        found.append(Candidate("aligned", partial(aligned_gemm, multiply=multiply)))
    if has_phases(problem):
        found.append(Candidate("phases", partial(phased_convolution, multiply=multiply)))
    for tile in winograd_tiles(problem):
        transformed = partial(winograd_convolution, tile=tile, multiply=multiply)
        rounds = tile > 2 or problem.a.dtype != FLOAT32
        winograd = Candidate(f"winograd {tile}", transformed, rival=tile == 2, rounds=rounds)
        found.insert(0 if not tensor_cores and likely_to_gain(problem) else len(found), winograd)
    # Opening the library takes a while, so a small GEMM does not ask for it.
    device = device_to_tune(ctx, problem)
    plain_gemm = as_plain_gemm(problem) if device and problem.window else None
    if device and device.blas and suits_blas(device.blas, plain_gemm or problem):
        by_blas = partial(blas_gemm, blas=device.blas)
        if plain_gemm:
            found.append(Candidate("unfolded", partial(unfolded_convolution, multiply=by_blas)))
        else:
            found.append(Candidate(device.blas.name, by_blas, rival=True, adapts=True))
    return found


def _tiled(tilings: Sequence[Tiling], likely: int) -> list[Candidate[GemmProblem]]:
    return [
        Candidate(str(t), partial(tiled_gemm, tiling=t), plain=not t.fragment, unlikely=n >= likely)
        for n, t in enumerate(tilings)
    ]
