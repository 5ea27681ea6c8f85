"""Real models, by name from Hugging Face.

The hub has MiniLM as ONNX. ResNet-50 and DistilGPT2 are written here around their published
weights, in the nodes that PyTorch's exporter uses, since exporting them would need PyTorch.

    python -m tests.ops.real_models resnet50 resnet50.onnx
"""

import math
import sys
from pathlib import Path

import numpy as np
import onnx

from tests.ops.onnx_builder import Builder

# "The quick brown fox jumps over the lazy dog", in each model's own vocabulary.
BERT_TOKENS = [101, 1996, 4248, 2829, 4419, 14523, 2058, 1996, 13971, 3899, 102]
GPT2_TOKENS = [464, 2068, 7586, 21831, 18045, 625, 262, 16931, 3290]


def download(repository, name):
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, name))


def published_weights(repository):
    from safetensors.numpy import load_file

    return load_file(download(repository, "model.safetensors"))


def minilm(*, int8=False):
    """The path of its file."""
    name = "model_quantized" if int8 else "model"
    return download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")


def minilm_inputs():
    """Two sentences, of which the second is padded."""
    ids = np.array([BERT_TOKENS, [*BERT_TOKENS[:5], 102, *[0] * 5]], np.int64)
    mask = (ids != 0).astype(np.int64)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def resnet50(weights=None):
    weights = weights or published_weights("microsoft/resnet-50")
    g = Builder(opset=13)

    def unit(x, name, stride=1):
        filters = weights[f"resnet.{name}.convolution.weight"]
        side = filters.shape[-1]
        x = g.Conv(x, filters, kernel_shape=[side] * 2, strides=[stride] * 2, pads=[side // 2] * 4)
        parts = ("weight", "bias", "running_mean", "running_var")
        return g.BatchNormalization(
            x, *(weights[f"resnet.{name}.normalization.{p}"] for p in parts)
        )

    x = g.input("pixel_values", np.float32, ["batch", 3, 224, 224])
    x = g.Relu(unit(x, "embedder.embedder", 2))
    x = g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, depth in enumerate((3, 4, 6, 3)):
        for layer in range(depth):
            name = f"encoder.stages.{stage}.layers.{layer}"
            stride = 2 if stage and not layer else 1
            y = g.Relu(unit(x, f"{name}.layer.0"))
            y = g.Relu(unit(y, f"{name}.layer.1", stride))
            y = unit(y, f"{name}.layer.2")
            x = g.Relu(g.Add(y, x if layer else unit(x, f"{name}.shortcut", stride)))
    head = weights["classifier.1.weight"], weights["classifier.1.bias"]
    logits = g.Gemm(g.Flatten(g.GlobalAveragePool(x)), *head, transB=1, outputs=["logits"])
    return g.model(logits, typed=True)


def resnet50_inputs(batch=1):
    """Smooth patches and fine noise, with about the statistics of a normalised photograph."""
    random = np.random.default_rng(0)
    patches = random.standard_normal((batch, 3, 14, 14)).repeat(16, 2).repeat(16, 3)
    noise = 0.2 * random.standard_normal(patches.shape)
    return {"pixel_values": (patches + noise).astype(np.float32)}


def distilgpt2(weights=None):
    weights = weights or published_weights("distilbert/distilgpt2")
    weights = {name.removeprefix("transformer."): array for name, array in weights.items()}
    g = Builder(opset=14)
    width, heads = 768, 12
    ids = g.input("input_ids", np.int64, ["batch", "sequence"])
    mask = g.input("attention_mask", np.int64, ["batch", "sequence"])
    shape = g.Shape(ids)
    length = g.Gather(shape, 1)

    def norm(x, name):
        centred = g.Sub(x, g.ReduceMean(x, axes=[-1]))
        deviation = g.Sqrt(g.Add(g.ReduceMean(g.Pow(centred, 2.0), axes=[-1]), 1e-5))
        scaled = g.Mul(g.Div(centred, deviation), weights[f"{name}.weight"])
        return g.Add(scaled, weights[f"{name}.bias"])

    def dense(x, name):
        matrix = weights[f"{name}.weight"]
        rows = g.Gemm(g.Reshape(x, [-1, len(matrix)]), matrix, weights[f"{name}.bias"])
        return g.Reshape(rows, g.Concat(shape, [-1], axis=0))

    def by_head(x, perm):
        return g.Transpose(g.Reshape(x, g.Concat(shape, [heads, -1], axis=0)), perm=perm)

    def gelu(x):
        inner = g.Mul(g.Add(x, g.Mul(g.Pow(x, 3.0), 0.044715)), math.sqrt(2 / math.pi))
        return g.Mul(g.Mul(x, 0.5), g.Add(g.Tanh(inner), 1.0))

    lowest = float(np.finfo(np.float32).min)
    kept = g.Cast(g.Unsqueeze(mask, [1, 2]), to=onnx.TensorProto.FLOAT)
    padding = g.Mul(g.Sub(1.0, kept), lowest)
    ends = g.Expand(length, [2])
    causal = g.Slice(np.tri(1024, dtype=bool)[None, None], [0, 0], ends, [2, 3])
    tokens = g.weight(weights["wte.weight"])
    x = g.Add(g.Gather(tokens, ids), g.Gather(weights["wpe.weight"], g.Range(0, length, 1)))
    for layer in (f"h.{number}" for number in range(6)):
        joined = dense(norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn")
        q, k, v = g.Split(joined, [width] * 3, axis=2, outputs=3)
        scores = g.Div(g.MatMul(by_head(q, [0, 2, 1, 3]), by_head(k, [0, 2, 3, 1])), 8.0)
        shares = g.Softmax(g.Add(g.Where(causal, scores, lowest), padding), axis=-1)
        mixed = g.Transpose(g.MatMul(shares, by_head(v, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
        x = g.Add(dense(g.Reshape(mixed, g.Concat(shape, [-1], axis=0)), f"{layer}.attn.c_proj"), x)
        hidden = gelu(dense(norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc"))
        x = g.Add(x, dense(hidden, f"{layer}.mlp.c_proj"))
    return g.model(g.MatMul(norm(x, "ln_f"), g.Transpose(tokens), outputs=["logits"]), typed=True)


def distilgpt2_inputs():
    ids = np.array([GPT2_TOKENS, [*GPT2_TOKENS[:6], *[50256] * 3]], np.int64)
    return {"input_ids": ids, "attention_mask": (ids != 50256).astype(np.int64)}


if __name__ == "__main__":
    onnx.save({"resnet50": resnet50, "distilgpt2": distilgpt2}[sys.argv[1]](), sys.argv[2])
