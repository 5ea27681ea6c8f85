"""Fused attention in float16 against PyTorch's, on one NVIDIA GPU.

    python benchmarks/attention.py

Both sides replay a captured graph, and read the heads from one packed projection. PyTorch is timed
with the kernel that it picks, and with FlashAttention-2 (with a mask, its memory-efficient kernel).
The exit status is 1 if an output is wrong.
"""

from __future__ import annotations

import sys
from typing import NamedTuple

import torch
from replay import captured, race
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import musasim
from musasim.cli.printing import print_table
from musasim.ops.context import EagerContext, Recording
from musasim.ops.dtypes import FLOAT16, FLOAT32
from musasim.ops.kernels import matrix
from musasim.ops.kernels.expr import cast, operand
from musasim.ops.kernels.layout import View
from musasim.ops.kernels.matrix.walk import split, with_axis

LAUNCHES, MAX_ERROR = 10, 8e-3


class Shape(NamedTuple):
    batch: int
    heads: int
    shared_heads: int
    tokens: int
    size: int
    mask: str = ""


SHAPES = [
    *(Shape(batch, 12, 12, tokens, 64) for batch in (1, 32) for tokens in (128, 197, 512)),
    *(Shape(batch, 12, 12, 384, 64, "padding") for batch in (1, 32)),
    Shape(1, 8, 8, 1500, 64),
    *(Shape(1, 32, 8, 2048, size, "causal") for size in (64, 128)),
    Shape(2048, 3, 3, 49, 32, "bias"),
    *(Shape(8, 16, 16, 257, size) for size in (26, 40, 80, 96)),
]


def record(ctx: EagerContext, shape: Shape) -> tuple[Recording, View, View, View | None]:
    """Our launch, and its output, its packed input and its mask."""
    batch, heads, shared, tokens, size, kind = shape
    out, packed = (
        View.of(ctx.empty((batch, tokens, count, size), FLOAT16)).permute((0, 2, 1, 3))
        for count in (heads, heads + 2 * shared)
    )
    mixed, q = (split(x.slice(1, 0, heads), 1, shared) for x in (out, packed))
    k, v = (with_axis(packed.slice(1, first, shared), 2) for first in (heads, heads + shared))
    scores, mask = operand(0, FLOAT32) * size**-0.5, None
    if extents := {"padding": (batch, 1, 1, 1), "bias": (1, heads, 1, tokens)}.get(kind):
        mask = View.of(ctx.empty((*extents, tokens + -tokens % 8), FLOAT16)).slice(-1, 0, tokens)
        scores += cast(operand(1, FLOAT16), FLOAT32)
    epilogue, run = matrix.Epilogue(scores, [mask] if mask else []), Recording(ctx.device, ctx)
    matrix.attention(run, mixed, q, k, v, scores=epilogue, lead=0 if kind == "causal" else None)
    return run, out, packed, mask


def random(view: View) -> torch.Tensor:
    return torch.from_dlpack(view.tensor).normal_().as_strided(view.shape, view.strides)


def compare(ctx: EagerContext, shape: Shape) -> list[str]:
    run, out, packed, mask = record(ctx, shape)
    got, bias = random(out), mask and random(mask)[:, :, 0]
    q, k, v = random(packed).split([shape.heads, *[shape.shared_heads] * 2], 1)
    options = {"is_causal": shape.mask == "causal", "enable_gqa": q.shape != k.shape}

    def theirs() -> torch.Tensor:
        return [scaled_dot_product_attention(q, k, v, bias, **options) for _ in range(LAUNCHES)][-1]

    default, expected = captured(theirs)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        flash, _ = captured(theirs)
    ours = ctx.stream.capture(lambda: run.replay(ctx, LAUNCHES)).launch
    seconds = race({"ours": ours, "default": default, "flash": flash})
    if not (error := (got - expected).abs().max()) <= MAX_ERROR:
        sys.exit(f"{shape} is wrong by {error:.3g}")
    ratios = (f"{seconds[name] / seconds['ours']:.2f}" for name in ("default", "flash"))
    return [*map(str, shape), f"{seconds['ours'] / LAUNCHES * 1e6:.1f}", *ratios]


def main() -> None:
    with musasim.open() as rank, EagerContext(rank.device()) as ctx:
        name = ctx.properties.name
        print(f"{name}, PyTorch {torch.__version__}; ratios are PyTorch's time over ours")
        titles = [*Shape._fields, ">our us", ">default", ">FlashAttention-2"]
        print_table(titles, [compare(ctx, shape) for shape in SHAPES])


if __name__ == "__main__":
    main()
