"""What `musasim bench` measures. A case names its work in the columns of a measurement row."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

OURS = "musasim"
LIBRARY = "library"
"""The implementation of a row that times the vendor's kernels, whoever calls them."""
COPIES = ("copy", "p2p")
HOST_COPIES = ("h2d_pinned", "d2h_pinned", "h2d_pageable", "d2h_pageable")
COLD = "_cold"
# A prime, so that the choice lines up with none of the loops below.
_COLD_EVERY = 7
_CAUSAL = ("causal", "causal_backward")


class Case(NamedTuple):
    kind: str
    op: str
    shape: tuple[int, ...] = ()
    """For a copy, its bytes. `workloads` says what the extents of an operator's mean."""
    dtype: str | None = None
    implementation: str = OURS

    @property
    def is_cold(self) -> bool:
        """Whether the cache is emptied before each launch."""
        return self.op.endswith(COLD)

    @property
    def warm(self) -> Case:
        return self._replace(op=self.op.removesuffix(COLD))

    @property
    def operator(self) -> tuple[str, int]:
        """Its workload, and the bits of its weights if they are quantised, as in `gemv_int4`."""
        name, _, bits = self.warm.op.partition("_int")
        return (name, int(bits)) if bits in ("4", "8") else (self.warm.op, 0)


def all_cases() -> Iterator[Case]:
    """Powers of two and their neighbours: a spread of sizes that belongs to no one model."""
    yield from (Case("launch", op) for op in ("kernel_launch", "graph_launch"))
    for op, nbytes in product((*HOST_COPIES, "d2d"), (1 << 12, 1 << 20, 1 << 27)):
        yield Case("copy", op, (nbytes,))
    yield Case("copy", "h2d_d2h_pinned", (1 << 27,))
    yield from (Case("p2p", "peer_copy", (1 << power,)) for power in (12, 20, 27))
    operators = [*_memory_bound(), *_gemms(), *_convolutions(), *_bottlenecks()]
    operators += [*_narrow(), *_attention(), *_float32()]
    yield from operators
    # Inside a large model, a layer's weights and code have left the cache since their last use.
    yield from (case._replace(op=case.op + COLD) for case in operators[::_COLD_EVERY])
    larger = [*_llm_gemms(), *_transformer_layers(), *_groups(), *_wide_convolutions(), *_glue()]
    yield from larger
    yield from (case._replace(op=case.op + COLD) for case in larger[::3])
    yield from _plain_gemms()
    yield from _between_gemms()
    yield from _decoder_layers()
    yield from _library()


def _memory_bound() -> Iterator[Case]:
    for power in (10, 16, 19, 21, 22, 23, 24, 25, 27):
        yield Case("elementwise", "relu", (1 << power,), "fp16")
    # Today's caches end about here.
    yield from (Case("elementwise", "relu", (size << 20,), "fp16") for size in (6, 10, 12))
    yield from (Case("elementwise", "add", (1 << power,), "fp32") for power in (14, 20, 25))
    for rows, columns in ((64, 512), (2048, 256), (8192, 512), (16384, 4096)):
        for op in ("softmax", "layer_norm", "transpose", "gather"):
            yield Case("elementwise", op, (rows, columns), "fp16")
        yield Case("reduce", "reduce_sum", (rows, columns), "fp16")
    for shape in product((192, 1536, 6144), (320, 768)):
        yield from (Case("elementwise", op, shape, "fp16") for op in ("softmax", "layer_norm"))
    yield from (Case("elementwise", "concat", (rows, 48), "fp16") for rows in (256, 4096, 16384))
    for batch in (1, 6, 16, 48):
        yield Case("reduce", "max_pool", (batch, 48, 128), "fp16")
        yield Case("reduce", "global_average_pool", (batch, 1024, 8), "fp16")
        yield Case("reduce", "global_average_pool", (batch, 160, 24), "fp16")


def _gemms() -> Iterator[Case]:
    for rows in (2, 64, 512, 2048, 8192):
        for columns, depth in ((256, 256), (1024, 256), (256, 1024), (2048, 512), (768, 3072)):
            yield Case("gemm", "linear_bias", (rows, columns, depth), "fp16")
    for rows in (192, 768, 3072, 12288):
        for width in (320, 640):
            yield Case("gemm", "linear_gelu", (rows, 4 * width, width), "fp16")
            yield Case("gemm", "linear_residual", (rows, width, 4 * width), "fp16")
            yield Case("gemm", "linear_residual", (rows, width, width), "fp16")
    for rows in (256, 8192):
        yield Case("gemm", "linear_gelu", (rows, 2048, 512), "fp16")


def _convolutions() -> Iterator[Case]:
    for batch in (1, 4, 24):
        for side, channels in ((64, 48), (32, 192), (16, 384), (8, 768)):
            yield Case("conv", "conv", (batch, channels, side, channels, 3, 1), "fp16")
            yield Case("conv", "conv", (batch, channels, side, 3 * channels, 1, 1), "fp16")
            yield Case("conv", "conv", (batch, 3 * channels, side, channels, 1, 1), "fp16")
            yield Case("conv", "depthwise", (batch, 2 * channels, side, 3, 1), "fp16")
        yield Case("conv", "conv", (batch, 3, 256, 48, 5, 2), "fp16")
        yield Case("conv", "conv", (batch, 16, 128, 48, 1, 1), "fp16")
        yield Case("conv", "conv", (batch, 192, 32, 192, 3, 2), "fp16")
        yield Case("conv", "depthwise", (batch, 64, 128, 3, 2), "fp16")


def _bottlenecks() -> Iterator[Case]:
    """Shallow layers and residuals, which tell the cost of a byte from the cost of a result."""
    layers = (
        (96, 16, 80),
        (48, 32, 160),
        (48, 64, 320),
        (24, 128, 640),
        (12, 256, 768),
        (6, 448, 1792),
    )
    for batch, (side, narrow, wide) in product((2, 12, 40), layers):
        yield Case("conv", "conv_residual", (batch, narrow, side, wide, 1, 1), "fp16")
        yield Case("conv", "conv", (batch, wide, side, narrow, 1, 1), "fp16")
        if narrow < 64:
            yield Case("conv", "conv", (batch, narrow, side, wide, 1, 1), "fp16")
            yield Case("conv", "depthwise", (batch, wide, side, 3, 2), "fp16")
        else:
            yield Case("conv", "conv", (batch, narrow, side, narrow, 3, 1), "fp16")
            yield Case("conv", "conv", (batch, 2 * narrow, side, 2 * narrow, 3, 2), "fp16")


def _narrow() -> Iterator[Case]:
    """Few channels, in all or in a group, and the wide windows that go with them."""
    for extents in ((1, 32, 128), (2, 64, 1024), (4, 512, 32), (8, 16, 512)):
        yield Case("gemm", "linear_bias", extents, "fp16")
    for batch in (2, 20):
        for channels, side, groups in ((96, 48, 24), (192, 24, 24), (384, 12, 24)):
            yield Case("conv", "grouped", (batch, channels, side, groups), "fp16")
        for channels, side in ((16, 48), (32, 24), (64, 12)):
            yield Case("conv", "conv", (batch, channels, side, 3 * channels, 3, 1), "fp16")
        for shape in ((128, 48, 3, 1), (256, 24, 5, 1), (640, 12, 5, 2)):
            yield Case("conv", "depthwise_silu", (batch, *shape), "fp16")
        for shape in ((80, 48, 7, 1), (320, 12, 7, 1), (896, 6, 5, 1)):
            yield Case("conv", "depthwise", (batch, *shape), "fp16")


def _float32() -> Iterator[Case]:
    """GEMMs and attention run other kernels in float32 than in float16."""
    yield from (Case("gemm", "linear_bias", (size,) * 3, "fp32") for size in (256, 1024, 2048))
    for rows in (192, 768, 3072):
        yield Case("gemm", "linear_gelu", (rows, 1280, 320), "fp32")
        yield Case("gemm", "linear_residual", (rows, 320, 1280), "fp32")
    for batch in (2, 20):
        yield Case("conv", "conv", (batch, 3, 256, 48, 5, 2), "fp32")
        for side, narrow, wide in ((48, 32, 160), (24, 128, 640), (6, 448, 1792)):
            yield Case("conv", "conv_residual", (batch, narrow, side, wide, 1, 1), "fp32")
            yield Case("conv", "conv", (batch, wide, side, narrow, 1, 1), "fp32")
            yield Case("conv", "conv", (batch, narrow, side, narrow, 3, 1), "fp32")
        yield Case("conv", "conv", (batch, 192, 32, 192, 3, 2), "fp32")
        yield Case("conv", "depthwise", (batch, 160, 48, 3, 1), "fp32")
    for shape in ((1, 8, 192, 32), (4, 16, 96, 64), (24, 8, 192, 32)):
        yield Case("attention", "attention", shape, "fp32")


def _attention() -> Iterator[Case]:
    for shape in (
        (1, 16, 64, 64),
        (2, 16, 256, 32),
        (4, 16, 96, 64),
        (16, 16, 96, 32),
        (16, 16, 256, 64),
        (64, 8, 192, 32),
        (1, 8, 192, 32),
        (6, 8, 192, 32),
        (48, 8, 64, 32),
        (12, 16, 512, 64),
    ):
        yield Case("attention", "attention", shape, "fp16")


def _llm_gemms() -> Iterator[Case]:
    """From one token to a long prompt. The longest ones reach the power limit."""
    weights = (2048, 2560), (5120, 3584), (3072, 10240), (12288, 5120)
    for number, (rows, matrix) in enumerate(product((1, 12, 48, 160, 640, 3072, 12288), weights)):
        yield Case("gemm", "linear", (rows, *matrix), "bf16" if number % 3 else "fp16")


def _transformer_layers() -> Iterator[Case]:
    for rows, width in product((80, 320, 1280, 5120), (896, 1152)):
        yield Case("gemm", "linear_bias", (rows, 3 * width, width), "fp16")
        yield Case("gemm", "linear_gelu", (rows, 4 * width, width), "fp16")
        yield Case("gemm", "linear_residual", (rows, width, 4 * width), "fp16")
    for rows, width in ((2560, 112), (81920, 112), (640, 224), (20480, 224)):
        yield Case("gemm", "linear_gelu", (rows, 4 * width, width), "fp16")
        yield Case("gemm", "linear_residual", (rows, width, 4 * width), "fp16")
        yield Case("elementwise", "layer_norm", (rows, width), "fp16")
    for batch, length in product((1, 24), (56, 144, 208, 400)):
        yield Case("attention", "attention", (batch, 14, length, 64), "fp16")


def _groups() -> Iterator[Case]:
    layers = [(160, 48, 40), (320, 24, 40), (640, 12, 40), (1280, 6, 40), (192, 48, 4)]
    layers += [(432, 12, 9), (336, 24, 6), (896, 12, 8), (1920, 6, 30), (240, 24, 10)]
    for batch, (channels, side, groups) in product((1, 28), layers):
        yield Case("conv", "grouped", (batch, channels, side, groups), "fp16")
    for batch, (channels, side, groups) in product((1, 28), layers[::3]):
        yield Case("conv", "grouped_strided", (batch, channels, 2 * side, groups), "fp16")


def _wide_convolutions() -> Iterator[Case]:
    """Large images, and channels that fill no tile or are not aligned."""
    layers = [(80, 160, 80, 3), (160, 80, 160, 3), (320, 40, 320, 3), (640, 20, 640, 3)]
    layers += [(144, 48, 40, 3), (144, 12, 40, 3), (3, 192, 80, 3), (424, 12, 424, 1)]
    layers += [(216, 24, 216, 1), (936, 6, 936, 1), (90, 24, 90, 1), (180, 12, 180, 1)]
    for batch, layer in product((1, 28), layers):
        yield Case("conv", "conv", (batch, *layer, 1), "fp16")
    for batch in (1, 28):
        yield Case("conv", "conv", (batch, 3, 192, 40, 3, 2), "fp16")
        yield Case("conv", "conv", (batch, 3, 192, 80, 7, 2), "fp16")
        yield Case("conv", "conv", (batch, 3, 192, 640, 12, 12), "fp16")
        for shape in ((90, 24, 3, 1), (1152, 6, 3, 1), (720, 12, 5, 1), (448, 12, 7, 1)):
            yield Case("conv", "depthwise", (batch, *shape), "fp16")


def _glue() -> Iterator[Case]:
    """What lies between the convolutions of a model."""
    for batch, shape in product((1, 28), ((112, 48), (448, 12), (1280, 6))):
        yield Case("conv", "scale_channels", (batch, *shape), "fp16")
        yield Case("elementwise", "concat_channels", (batch, *shape), "fp16")
        yield Case("reduce", "global_average_pool", (batch, *shape), "fp16")
        yield Case("reduce", "max_pool", (batch, *shape), "fp16")
    for rows, (wide, narrow) in product((1, 28), ((224, 12), (640, 40), (1280, 320))):
        yield Case("gemm", "linear_bias", (rows, narrow, wide), "fp16")
        yield Case("gemm", "linear_bias", (rows, wide, narrow), "fp16")


def _plain_gemms() -> Iterator[Case]:
    """Without an epilogue the vendor's BLAS mostly wins, so these tell its costs from ours."""
    matrices = (448, 112), (160, 640), (896, 224), (640, 640), (2560, 640), (896, 3584)
    for rows, matrix in product((48, 160, 1280, 5120), matrices):
        yield Case("gemm", "linear", (rows, *matrix), "fp16")
    for matrix in matrices[:4]:
        yield Case("gemm", "linear", (24576, *matrix), "fp16")
    for rows, matrix in product((48, 160), matrices[2:]):
        yield Case("gemm", f"linear{COLD}", (rows, *matrix), "fp16")


def _between_gemms() -> Iterator[Case]:
    """What a transformer does besides its projections."""
    shape: tuple[int, ...]
    for shape in ((96, 896), (1536, 640), (5120, 1152)):
        for op in ("rms_norm", "residual_norm", "gate"):
            yield Case("elementwise", op, shape, "fp16")
    for batch, length, width in product((1, 24), (160, 640), (64, 128)):
        yield Case("attention", "causal_attention", (batch, 10, length, width), "fp16")
    for windows, heads in ((4, 10), (48, 5), (160, 10), (1536, 5)):
        yield Case("attention", "attention", (windows, heads, 36, 32), "fp16")
    for shape in ((12, 96, 96, 320), (160, 320, 320, 48), (24, 640, 896, 640)):
        yield Case("gemm", "batched_matmul", shape, "fp16")


def _decoder_layers() -> Iterator[Case]:
    """A token finds neither its weights nor its keys in the cache."""
    matrices = (640, 640), (2560, 1536), (1536, 6144), (5120, 3584), (3584, 12288), (98304, 1536)
    for bits in "", "_int8", "_int4":
        for matrix in matrices:
            yield Case("gemm", f"gemv{bits}{COLD}", (1, *matrix), "fp16")
        for matrix in (2560, 640), (6144, 1536), (12288, 3584):
            yield Case("gemm", f"gated_gemv{bits}{COLD}", (1, *matrix), "fp16")
        for matrix in matrices[:3]:
            yield Case("gemm", f"gemv{bits}", (1, *matrix), "fp16")
    for rows, matrix in product((12, 160, 1280), matrices[:4]):
        yield Case("gemm", "linear_int4", (rows, *matrix), "fp16")
    for rows in (12, 160, 1280):
        yield Case("gemm", "linear_int8", (rows, *matrices[2]), "fp16")
    for (heads, shared, width), keys in product(((12, 4, 64), (24, 6, 128)), (48, 384, 1536, 6144)):
        yield Case("attention", f"cached{COLD}", (heads, shared, 1, keys, width), "fp16")
        yield Case("attention", "cached", (heads, shared, 96, keys, width), "fp16")
        if keys < 1536:
            yield Case("attention", "cached", (heads, shared, 1, keys, width), "fp16")
    for op, words in product(("greedy_token", "sampled_token"), (12288, 40960, 163840)):
        yield Case("reduce", op, (words,), "fp16")


def _library() -> Iterator[Case]:
    """Each runs for longer than PyTorch takes to queue it."""
    shape: tuple[int, ...]
    for shape in ((64, 24576, 12288), (2048, 5120, 3584), (3072, 12288, 5120), (8192, 8192, 8192)):
        yield Case("gemm", "matmul", shape, "fp8", LIBRARY)
    for shape in ((48, 8, 1536, 3072), (48, 96, 1536, 3072), (12, 1536, 5120, 3072)):
        yield Case("gemm", "grouped_matmul", shape, "bf16", LIBRARY)
    for batch, heads, kv_heads, length in ((12, 24, 8, 1536), (2, 24, 4, 6144), (1, 12, 12, 24576)):
        shape = batch, heads, kv_heads, length, length, 128
        yield from (Case("attention", op, shape, "bf16", LIBRARY) for op in _CAUSAL)
    for batch, keys in ((24, 6144), (96, 3072), (192, 6144)):
        yield Case("attention", "causal", (batch, 32, 8, 1, keys, 128), "bf16", LIBRARY)
