"""An operator's case as a tiny model, so that it runs as it would inside a large one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from musasim import dtypes, ops
from musasim.interface.rank import Rank
from musasim.ops.dtypes import INT64, UINT8
from musasim.ops.graph import Graph, Input, Node
from musasim.ops.kernels.decoding.next_token import sampling_passes, settings_words
from musasim.ops.kernels.linear.blocks import quantized_shapes
from musasim.ops.operators.decoding import NEXT_TOKEN, KvCache, Past, attend
from musasim.ops.operators.weights import Quantized
from musasim.ops.runtime.plan import StepTime
from musasim.ops.values import Value, constant, weight
from musasim.perf.bench.cases import Case

_TYPES = ("fp16", "bf16", "fp32")
_MEASURED = "measured"
_FEW_CHANNELS = 8
_DISTINCT_VALUES = 65521
_CACHED_TOKENS = 8192


class Workload(NamedTuple):
    inputs: Sequence[tuple[int, ...]]
    function: Callable[..., Any]
    is_image: bool = False
    """Convolutions on both sides then give it the layout that it has in a model."""
    first_shared: int = 1
    """An image from this input on has a second reader, so its own layer cannot do the work."""
    is_in_decoder: bool = False
    """Attention over a KV cache beside it then gives it the kernels that a decoder has."""


class Workloads:
    """One method for each operator. Its arguments are the extents of the case's shape."""

    def __init__(self, dtype: str, bits: int, cache: KvCache) -> None:
        self._dtype, self._bits, self._cache = dtypes.BY_NAME[dtype].numpy, bits, cache

    def relu(self, count: int) -> Workload:
        return Workload([(count,)], ops.relu)

    def add(self, count: int) -> Workload:
        return Workload([(count,), (count,)], ops.add)

    def softmax(self, rows: int, columns: int) -> Workload:
        return Workload([(rows, columns)], ops.softmax)

    def layer_norm(self, rows: int, columns: int) -> Workload:
        scale, bias = self._weight(columns), self._weight(columns)
        return Workload([(rows, columns)], lambda x: ops.layer_norm(x, scale, bias))

    def rms_norm(self, rows: int, columns: int) -> Workload:
        gain = self._weight(columns)
        return Workload([(rows, columns)], lambda x: ops.rms_norm(x, gain))

    def residual_norm(self, rows: int, columns: int) -> Workload:
        norm = self.layer_norm(rows, columns).function
        return Workload([(rows, columns)] * 2, lambda x, residual: norm(ops.add(x, residual)))

    def gate(self, rows: int, columns: int) -> Workload:
        return Workload([(rows, 4 * columns)] * 2, lambda x, y: ops.mul(ops.silu(x), y))

    def transpose(self, rows: int, columns: int) -> Workload:
        return Workload([(rows, columns)], ops.transpose)

    def gather(self, rows: int, columns: int) -> Workload:
        order = np.random.default_rng(0).permutation(rows)
        return Workload([(rows, columns)], lambda x: ops.gather(x, order))

    def concat(self, rows: int, columns: int) -> Workload:
        return Workload([(rows, columns)] * 4, lambda *parts: ops.concat(parts, 1))

    def reduce_sum(self, rows: int, columns: int) -> Workload:
        return Workload([(rows, columns)], lambda x: ops.reduce_sum(x, [1]))

    def max_pool(self, batch: int, channels: int, side: int) -> Workload:
        def pool(x: Value) -> Any:
            return ops.max_pool(x, (3, 3), strides=2, pads=1)

        return Workload([(batch, channels, side, side)], pool, is_image=True)

    def global_average_pool(self, batch: int, channels: int, side: int) -> Workload:
        shape = batch, channels, side, side
        return Workload([shape], ops.global_average_pool, is_image=True)

    def scale_channels(self, batch: int, channels: int, side: int) -> Workload:
        """As in squeeze-and-excitation. It becomes the epilogue of the convolution before it."""
        inputs = [(batch, channels, side, side), (batch, channels, 1, 1)]
        return Workload(inputs, ops.mul, is_image=True)

    def concat_channels(self, batch: int, channels: int, side: int) -> Workload:
        inputs = [(batch, count, side, side) for count in (channels, 48)]
        return Workload(inputs, lambda *parts: ops.concat(parts, 1), is_image=True, first_shared=0)

    def linear(self, rows: int, columns: int, depth: int) -> Workload:
        matrix = self._matrix(depth, columns)
        return Workload([(rows, depth)], lambda x: ops.matmul(x, matrix))

    def batched_matmul(self, batch: int, rows: int, columns: int, depth: int) -> Workload:
        return Workload([(batch, rows, depth), (batch, depth, columns)], ops.matmul)

    def gemv(self, rows: int, columns: int, depth: int) -> Workload:
        """A decoder's projection, with its residual."""
        linear, inputs = self.linear(rows, columns, depth), [(rows, depth), (rows, columns)]
        return Workload(inputs, lambda x, y: ops.add(linear.function(x), y), is_in_decoder=True)

    def gated_gemv(self, rows: int, columns: int, depth: int) -> Workload:
        """The first half of a decoder's MLP, with its norm."""
        gate, up = (self.linear(rows, columns, depth).function for _ in range(2))
        norm = self.rms_norm(rows, depth)

        def layer(x: Value) -> Any:
            x = norm.function(x)
            return ops.mul(ops.silu(gate(x)), up(x))

        return Workload(norm.inputs, layer, is_in_decoder=True)

    def linear_bias(self, rows: int, columns: int, depth: int) -> Workload:
        matrix, bias = self._weight(depth, columns), self._weight(columns)
        # Unlike a sum after a matmul, this keeps float32 sums, as the stored rows' launches did.
        return Workload([(rows, depth)], lambda x: ops.gemm(x, matrix, bias))

    def linear_gelu(self, rows: int, columns: int, depth: int) -> Workload:
        linear = self.linear_bias(rows, columns, depth)
        return Workload(linear.inputs, lambda x: ops.gelu(linear.function(x)))

    def linear_residual(self, rows: int, columns: int, depth: int) -> Workload:
        linear = self.linear_bias(rows, columns, depth)
        inputs = [*linear.inputs, (rows, columns)]
        return Workload(inputs, lambda x, residual: ops.add(linear.function(x), residual))

    def conv(
        self, batch: int, channels: int, side: int, outputs: int, window: int, stride: int
    ) -> Workload:
        layer = self._convolution(channels, outputs, window, stride)
        return Workload([(batch, channels, side, side)], layer, is_image=True)

    def conv_residual(
        self, batch: int, channels: int, side: int, outputs: int, window: int, stride: int
    ) -> Workload:
        layer = self._convolution(channels, outputs, window, stride)
        smaller = (side + stride - 1) // stride
        inputs = [(batch, channels, side, side), (batch, outputs, smaller, smaller)]
        return Workload(inputs, layer, is_image=True)

    def depthwise(self, batch: int, channels: int, side: int, window: int, stride: int) -> Workload:
        layer = self._convolution(channels, channels, window, stride, groups=channels)
        return Workload([(batch, channels, side, side)], layer, is_image=True)

    def depthwise_silu(
        self, batch: int, channels: int, side: int, window: int, stride: int
    ) -> Workload:
        layer = self._convolution(channels, channels, window, stride, channels, ops.silu)
        return Workload([(batch, channels, side, side)], layer, is_image=True)

    def grouped(self, batch: int, channels: int, side: int, groups: int) -> Workload:
        layer = self._convolution(channels, channels, 3, 1, groups)
        return Workload([(batch, channels, side, side)], layer, is_image=True)

    def grouped_strided(self, batch: int, channels: int, side: int, groups: int) -> Workload:
        layer = self._convolution(channels, channels, 3, 2, groups)
        return Workload([(batch, channels, side, side)], layer, is_image=True)

    def attention(self, batch: int, heads: int, length: int, width: int) -> Workload:
        scale = np.array(width**-0.5, self._dtype)

        def attend(q: Value, k: Value, v: Value, mask: Value) -> Any:
            scores = ops.mul(ops.matmul(q, ops.transpose(k, (0, 1, 3, 2))), scale)
            return ops.matmul(ops.softmax(ops.add(scores, mask)), v)

        return Workload([*[(batch, heads, length, width)] * 3, (batch, 1, 1, length)], attend)

    def causal_attention(self, batch: int, heads: int, length: int, width: int) -> Workload:
        masked = self.attention(batch, heads, length, width)
        mask = np.triu(np.full((length, length), -np.inf, self._dtype), 1)
        return Workload(masked.inputs[:3], lambda *qkv: masked.function(*qkv, mask))

    def cached(self, heads: int, kv_heads: int, tokens: int, keys: int, width: int) -> Workload:
        """New tokens attend to themselves, and to the `keys` that a KV cache holds."""
        self._cache.length, self._cache.capacity = keys, max(keys + tokens, _CACHED_TOKENS)
        places = constant(np.arange(keys, keys + tokens, dtype=INT64)[None])
        past = Past((1, kv_heads, keys, width), self._dtype, "layer", self._cache, places)
        inputs = [(1, count, tokens, width) for count in (heads, kv_heads, kv_heads)]

        def by_token(q: Value, k: Value, v: Value) -> Any:
            return ops.transpose(attend(q, k, v, past, width**-0.5), (0, 2, 1, 3))

        return Workload(inputs, by_token)

    def greedy_token(self, words: int) -> Workload:
        return self._next_token(words, temperature=0)

    def sampled_token(self, words: int) -> Workload:
        return self._next_token(words, temperature=0.02)

    def _next_token(self, words: int, temperature: float) -> Workload:
        sampling = temperature, 40, 0.9
        settings = constant(settings_words(*sampling, seed=0))
        passes = functools.partial(sampling_passes, *sampling)
        state = [constant(np.full((1, 1), start, INT64)) for start in (0, 1)]
        return Workload([(1, words)], lambda x: NEXT_TOKEN(x, settings, *state, passes=passes))

    def _graph(self, workload: Workload) -> Graph:
        shapes, names = list(workload.inputs), [f"x{n}" for n in range(len(workload.inputs))]
        reads, nodes, outputs = names.copy(), [], [_MEASURED]
        if workload.is_image:
            for at, (batch, channels, *sides) in enumerate(workload.inputs):
                if channels > _FEW_CHANNELS:
                    shapes[at], reads[at] = (batch, _FEW_CHANNELS, *sides), f"before{at}"
                    before = self._convolution(_FEW_CHANNELS, channels, 1, 1)
                    nodes.append(Node("before", reads[at], before, [names[at]], [reads[at]]))

            def after(x: Value) -> Any:
                return self._convolution(x.shape[1], _FEW_CHANNELS, 1, 1)(x)

            ends = [_MEASURED, *reads[workload.first_shared :]]
            outputs = [f"after {end}" for end in ends]
            for end, output in zip(ends, outputs, strict=True):
                nodes.append(Node("after", output, after, [end], [output]))
        if workload.is_in_decoder:
            attention = self.cached(1, 1, 1, 1, 64)
            shapes, names = [*shapes, attention.inputs[0]], [*names, "head"]
            nodes.append(Node("beside", "beside", attention.function, ["head"] * 3, ["beside"]))
            outputs.append("beside")
        nodes.append(Node(_MEASURED, _MEASURED, workload.function, reads, [_MEASURED]))
        inputs = [Input(*entry) for entry in zip(names, [self._dtype] * 4, shapes, strict=False)]
        return Graph(inputs, outputs, nodes, {})

    def _convolution(
        self,
        channels: int,
        outputs: int,
        window: int,
        stride: int,
        groups: int = 1,
        activation: Callable[..., Any] = ops.relu,
    ) -> Callable[..., Any]:
        taps = self._weight(outputs, channels // groups, window, window)
        bias = self._weight(outputs)

        def layer(x: Value, *residuals: Value) -> Any:
            sums = ops.conv(x, taps, bias, strides=stride, pads=window // 2, group=groups)
            return activation(functools.reduce(ops.add, residuals, sums))

        return layer

    def _matrix(self, depth: int, columns: int) -> Any:
        if not self._bits:
            return self._weight(depth, columns)
        of_codes, of_codings = quantized_shapes(columns, depth, self._bits)
        pattern = np.random.default_rng(0).integers(0, 256, _DISTINCT_VALUES, UINT8)
        codes = weight(of_codes, UINT8, lambda: np.resize(pattern, of_codes))
        return ops.transpose(Quantized(codes, self._weight(*of_codings), self._bits, depth))

    def _weight(self, *shape: int) -> Value:
        return weight(shape, self._dtype, lambda: _noise(shape, self._dtype))


def has_workload(case: Case) -> bool:
    method = vars(Workloads).get(case.operator[0]) if not case.op.startswith("_") else None
    return (
        method is not None
        and method.__code__.co_argcount == len(case.shape) + 1
        and case.dtype in _TYPES
    )


def time_operator(rank: Rank, case: Case, repeats: int) -> list[StepTime]:
    """The steps that the operator becomes, each timed inside a captured graph."""
    (name, bits), device = case.operator, rank.device()
    make = np.empty if rank.timing_only else _noise
    with KvCache(device.stream, device, _CACHED_TOKENS) as cache:
        workloads = Workloads(case.dtype or "fp32", bits, cache)
        graph = workloads._graph(getattr(workloads, name)(*case.shape))
        inputs = {
            entry.name: make(tuple(map(int, entry.shape or ())), entry.dtype)
            for entry in graph.required_inputs
        }
        with ops.Model(rank, graph) as model:
            plan = model.plan(inputs)
            plan.launch()
            steps = plan.profile(repeats, alone=True, cold=case.is_cold)
    return [step for step in steps if _MEASURED in step.kinds]


def _noise(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Zeros would run faster than real data. A repeating pattern is enough, and quick to make."""
    pattern = np.random.default_rng(0).normal(0, 0.05, _DISTINCT_VALUES).astype(dtype)
    return np.resize(pattern, shape)
