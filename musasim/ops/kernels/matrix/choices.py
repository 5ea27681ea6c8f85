"""The ways to make a product, in the order that they are likely to be fastest."""

from __future__ import annotations

from functools import partial

from musasim.ops.context import Context
from musasim.ops.kernels.matrix.depthwise import depthwise_convolution, is_depthwise, patches
from musasim.ops.kernels.matrix.product import Product
from musasim.ops.kernels.matrix.tiled import tiled_product
from musasim.ops.kernels.matrix.tilings import Tiling, plain_tilings, unit_tilings
from musasim.ops.tuning import Candidate, choose

UNIT_TILINGS_TRIED = 6
PLAIN_TILINGS_TRIED = 3


def multiply(ctx: Context, product: Product) -> None:
    if product.out.size:
        choose(ctx, product, candidates(ctx, product)).queue(ctx, product)


def candidates(ctx: Context, product: Product) -> list[Candidate[Product]]:
    if is_depthwise(product):
        return [
            Candidate(str(patch), partial(depthwise_convolution, patch=patch), plain=True)
            for patch in patches(ctx.properties, product)
        ]
    units = unit_tilings(ctx.properties, product)[:UNIT_TILINGS_TRIED]
    plain = plain_tilings(ctx.properties, product)[: 1 if units else PLAIN_TILINGS_TRIED]
    return [tiled(tiling) for tiling in (*units, *plain)]


def tiled(tiling: Tiling) -> Candidate[Product]:
    return Candidate(str(tiling), partial(tiled_product, tiling=tiling), plain=not tiling.fragment)
