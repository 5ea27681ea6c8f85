"""The benchmarked models in PyTorch, with seeded random weights, and inputs for them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

TARGETED = ("resnet50", "mobilenet_v2", "minilm")
TRANSFORMERS = {
    "minilm": (30522, 384, 6),
    "distilgpt2": (50257, 768, 6),
    "bert_base": (30522, 768, 12),
}
"""Each one's words, width and layers."""
_DECODER = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 6}
CONFIGURED: dict[str, dict[str, int]] = {
    "bert": {},
    "gpt2": {},
    "t5": {},
    "whisper": {},
    "deit": {},
    "albert": {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12},
    "llama": {**_DECODER, "num_attention_heads": 16, "num_key_value_heads": 4},
    "gpt_neox": {**_DECODER, "num_attention_heads": 16},
}
"""Changes to the default configs of `transformers`. Any other name is torchvision's."""
SIGNALS = {"whisper": (80, 3000), "deit": (3, 224, 224)}
TUNED = ("resnext50_32x4d", "swin_t", "convnext_tiny", "vit_b_16", "bert", "llama")
"""Kernels and passes were written with these and `TARGETED` in view, and not the following."""
HELD_OUT = ("mnasnet1_0", "wide_resnet50_2", "efficientnet_v2_s", "albert", "gpt_neox", "deit")
TOKENS, MAX_TOKENS = 128, 512
HEADS = 12


class Layer(nn.Module):
    """BERT's, or if `causal`, GPT-2's, which normalises before each half and not after."""

    def __init__(self, width: int, causal: bool) -> None:
        super().__init__()
        self.causal = causal
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        activation = nn.GELU("tanh" if causal else "none")
        self.feed = nn.Sequential(
            nn.Linear(width, 4 * width), activation, nn.Linear(4 * width, width)
        )

    def attend(self, x: Tensor, mask: Tensor) -> Tensor:
        q, k, v = (
            project(x).view(*x.shape[:2], HEADS, -1).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        mixed = functional.scaled_dot_product_attention(q, k, v, mask)
        return self.mix(mixed.transpose(1, 2).reshape(x.shape))

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        if self.causal:
            x = x + self.attend(self.norms[0](x), mask)
            return x + self.feed(self.norms[1](x))
        x = self.norms[0](x + self.attend(x, mask))
        return self.norms[1](x + self.feed(x))


class Transformer(nn.Module):
    def __init__(self, words: int, width: int, layers: int, causal: bool) -> None:
        super().__init__()
        self.causal = causal
        self.words, self.places = nn.Embedding(words, width), nn.Embedding(MAX_TOKENS, width)
        self.norm = nn.LayerNorm(width)
        self.layers = nn.ModuleList(Layer(width, causal) for _ in range(layers))

    def forward(self, ids: Tensor, kept: Tensor) -> Tensor:
        x = self.words(ids) + self.places.weight[: ids.shape[1]]
        mask = (1 - kept[:, None, None].to(x.dtype)) * -1e4
        if self.causal:
            mask = mask + x.new_full((TOKENS, TOKENS), -1e4).triu(1)
        else:
            x = self.norm(x)
        for layer in self.layers:
            x = layer(x, mask)
        return functional.linear(self.norm(x), self.words.weight) if self.causal else x


class Configured(nn.Module):
    """A model of the `transformers` library, or its encoder, that gives its last hidden state."""

    def __init__(self, name: str) -> None:
        from transformers import AutoConfig, AutoModel

        super().__init__()
        config = AutoConfig.for_model(name, use_cache=False, **CONFIGURED[name])
        model = AutoModel.from_config(config)
        self.model = model.get_encoder() if config.is_encoder_decoder else model
        randomise_biases(self)

    def forward(self, x: Tensor, kept: Tensor | None = None) -> Tensor:
        mask = {} if kept is None else {"attention_mask": kept}
        return self.model(x, **mask).last_hidden_state


def randomise_biases(model: nn.Module) -> None:
    """The exporter drops a bias of zeros, which no trained model has."""
    for name, bias in model.named_parameters():
        if name.endswith("bias") and not bias.any():
            nn.init.normal_(bias, std=0.02)


def image_model(name: str) -> nn.Module:
    from torchvision import models

    model = models.get_model(name)
    # Untrained, activations explode or vanish. Norms with true statistics, and a bias that keeps
    # most of their outputs positive, make rounding errors grow about as in a trained model.
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1
            nn.init.uniform_(module.weight, 0.3, 0.7)
            nn.init.uniform_(module.bias, 0.3, 0.9)
        # ViT's last layer starts as zeros, which would make every output right.
        if isinstance(module, nn.Linear) and not module.weight.any():
            module.reset_parameters()
        # ConvNeXt's blocks start with no effect.
        if hasattr(module, "layer_scale"):
            nn.init.uniform_(module.layer_scale, 0.1, 0.3)
    randomise_biases(model)
    with torch.no_grad():
        model(torch.randn(2, 3, 224, 224))
    return model


def build(name: str, batch: int) -> tuple[nn.Module, tuple[Tensor, ...]]:
    torch.manual_seed(0)
    if name in SIGNALS:
        return Configured(name).eval(), (torch.randn(batch, *SIGNALS[name]),)
    if name not in {*TRANSFORMERS, *CONFIGURED}:
        return image_model(name).eval(), (torch.randn(batch, 3, 224, 224),)
    kept = torch.arange(TOKENS) < torch.randint(TOKENS // 2, TOKENS, (batch, 1))
    if name in CONFIGURED:
        return Configured(name).eval(), (torch.randint(30000, (batch, TOKENS)), kept.long())
    words, width, layers = TRANSFORMERS[name]
    inputs = torch.randint(words, (batch, TOKENS)), kept.long()
    return Transformer(words, width, layers, causal=name == "distilgpt2").eval(), inputs


def feeds_of(inputs: Sequence[Tensor]) -> dict[str, Any]:
    return {f"input{number}": x.numpy() for number, x in enumerate(inputs)}


def export(
    model: nn.Module, inputs: tuple[Tensor, ...], path: Path, axes: int = 0
) -> dict[str, Any]:
    """Writes it as ONNX, with each input's first `axes` open, and gives its inputs by name."""
    feeds = feeds_of(inputs)
    torch.onnx.export(
        model,
        tuple(x[:2] for x in inputs) if axes else inputs,
        path,
        input_names=list(feeds),
        dynamic_axes={name: dict(enumerate(("batch", "length")[:axes])) for name in feeds},
        opset_version=17,
        dynamo=False,
    )
    return feeds
