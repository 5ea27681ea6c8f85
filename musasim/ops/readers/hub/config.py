"""A model folder's JSON files, checked as they are read."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
import numpy as np

from musasim.files import read_text
from musasim.interface.errors import UnsupportedError, UsageError
from musasim.ops.dtypes import FLOAT32, Array

MAX_JSON_BYTES = 64 << 20
MAX_COUNT = 2**24
MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
Content = TypeVar("Content")
Count = Annotated[int, msgspec.Meta(ge=1, le=MAX_COUNT)]
Positive = Annotated[float, msgspec.Meta(gt=0)]


def read_json(path: Path, kind: type[Content]) -> Content:
    try:
        return msgspec.json.decode(read_text(path, MAX_JSON_BYTES), type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None


class Rope(msgspec.Struct):
    rope_type: str | None = None
    type: str = "default"
    rope_theta: Positive | None = None
    factor: Positive = 1
    original_max_position_embeddings: Count | None = None
    low_freq_factor: Positive = 1
    high_freq_factor: Positive = 4
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    attention_factor: Positive | None = None
    truncate: bool = True
    mscale: float | None = None
    partial_rotary_factor: float = 1


class _Kind(msgspec.Struct):
    model_type: str
    quantization_config: object = None


class Config(_Kind, kw_only=True):
    """Under the names of config.json."""

    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1, le=4096)]
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: str = "silu"
    rms_norm_eps: Annotated[float, msgspec.Meta(ge=0)] = 1e-6
    tie_word_embeddings: bool = False
    max_position_embeddings: Count = 2048
    rope_theta: Positive = 10000
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None
    sliding_window: Count | None = 4096
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[str] | None = None

    @property
    def head_size(self) -> int:
        default = (
            128 if self.model_type == "qwen3" else self.hidden_size // self.num_attention_heads
        )
        return self.head_dim or default

    @property
    def shared_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    def window(self, layer: int) -> int:
        """The keys that a query sees in this layer, or 0 for all."""
        slides = self.model_type == "mistral"
        if self.model_type.startswith("qwen") and self.use_sliding_window:
            slides = layer >= self.max_window_layers
            if self.layer_types:
                slides = self.layer_types[layer : layer + 1] == ["sliding_attention"]
        return slides * (self.sliding_window or 0)

    def rotation(self) -> tuple[Array, float]:
        """Each pair's radians for one place, and a factor for the cosines and sines."""
        rope, size = self.rope_scaling or self.rope_parameters or Rope(), self.head_size
        kind, base = rope.rope_type or rope.type, rope.rope_theta or self.rope_theta
        if rope.mscale or rope.partial_rotary_factor != 1:
            raise UnsupportedError("musasim lacks the rope's mscale and partial_rotary_factor")
        plain = 1 / np.float32(base) ** (np.arange(0, size, 2, dtype=FLOAT32) / size)
        trained = rope.original_max_position_embeddings or self.max_position_embeddings
        # The share of a frequency that is kept. The rest is slowed down by the rope's factor.
        kept: Array | float
        if kind in ("default", "dynamic", "linear"):
            kept = float(kind != "linear")
        elif kind == "llama3" and rope.high_freq_factor > rope.low_freq_factor:
            turns = trained * plain / math.tau
            kept = np.interp(turns, (rope.low_freq_factor, rope.high_freq_factor), (0, 1))
        elif kind == "yarn" and base > 1:
            betas = rope.beta_fast or 32, rope.beta_slow or 1
            low, high = (size / 2 * math.log(trained / (math.tau * b), base) for b in betas)
            low, high = (math.floor(low), math.ceil(high)) if rope.truncate else (low, high)
            kept = np.interp(range(size // 2), (max(low, 0), min(high, size - 1)), (1, 0))
        else:
            raise UnsupportedError(f"musasim lacks this rope, of the type {kind!r}")
        sharpening = rope.attention_factor or 1 + 0.1 * math.log(max(rope.factor, 1))
        frequencies = plain * (kept + (1 - kept) / rope.factor)
        return frequencies.astype(FLOAT32), sharpening if kind == "yarn" else 1


def read_config(path: Path) -> Config:
    kind = read_json(path, _Kind)
    if kind.model_type not in MODEL_TYPES:
        raise UnsupportedError(
            f"{path} is of the type {kind.model_type!r}, and musasim reads "
            f"{', '.join(MODEL_TYPES)}; export other models to ONNX"
        )
    if kind.quantization_config:
        raise UnsupportedError(
            f"{path} is of a quantised checkpoint; give the original, with precision int8 or int4"
        )
    config = read_json(path, Config)
    if (
        config.num_attention_heads % config.shared_heads
        or config.head_size % 2
        or not config.head_size
    ):
        raise UsageError(
            f"{path} has {config.num_attention_heads} heads of {config.head_size} values, which "
            f"cannot be rotated in pairs and share {config.shared_heads} heads of keys"
        )
    return config
