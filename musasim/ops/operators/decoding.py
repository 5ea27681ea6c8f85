"""Operators that keep their state on the GPU from one token to the next."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from musasim.interface.device import Device
from musasim.interface.errors import UsageError
from musasim.interface.resource import Resource
from musasim.ops.context import Context
from musasim.ops.dtypes import INT32, UINT32, DType
from musasim.ops.kernels.decoding.attention import NewTokens, cached_attention
from musasim.ops.kernels.decoding.next_token import next_token
from musasim.ops.kernels.layout import View
from musasim.ops.limits import check_host_memory
from musasim.ops.operators import checks
from musasim.ops.operators.movement import transpose
from musasim.ops.registry import Operand, builtin
from musasim.ops.tensor import Storage, Tensor
from musasim.ops.values import Spec, Value


class KvCache(Resource):
    """Every layer's keys and values, for `capacity` tokens. All plans of a decoder share it."""

    def __init__(self, parent: Resource, device: Device, capacity: int) -> None:
        super().__init__(parent)
        self.capacity = capacity
        self.length = 0
        """The tokens that come before the next launch's, for a model of its time."""
        self._device = device
        self._tensors: dict[object, Tensor] = {}

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors.values())

    def tensor(self, name: str, shape: Sequence[int], dtype: DType) -> Tensor:
        """It starts as zeros, when it is first asked for."""
        if (key := (name, *shape, dtype)) not in self._tensors:
            nbytes = Value(shape, dtype).nbytes
            if self._device.memory_is_on_host:
                check_host_memory("the KV cache", self.nbytes + nbytes)
            buffer = self._device.alloc(nbytes)
            self._tensors[key] = Tensor(shape, dtype, Storage(nbytes, buffer))
            self._device.stream.fill(buffer)
        return self._tensors[key]

    def _release(self) -> None:
        while self._tensors:
            if buffer := self._tensors.popitem()[1].storage.buffer:
                buffer.close()


class Past(Value):
    """A model's input of past keys or values, where a cache stands in for them."""

    __slots__ = ("cache", "name", "places")

    def __init__(
        self, shape: Sequence[int], dtype: DType, name: str, cache: KvCache, places: Value
    ) -> None:
        super().__init__(shape, dtype)
        self.name, self.cache, self.places = name, cache, places


def _infer_attention(q: Operand, *others: Operand | None, **_: Any) -> Spec:
    _batch, heads, tokens, size = q.shape
    return (1, tokens, heads, size), q.dtype


@builtin(_infer_attention, takes_view=lambda i, view: i < 3 and view.strides[-1] == 1, folds=False)
def CACHED_ATTENTION(
    context: Context,
    out: Tensor,
    *inputs: Any,
    cache: KvCache,
    layer: str,
    scale: float,
    window: int,
    epsilon: float = 0,
    interleaved: bool = False,
) -> None:
    """Inputs: q, k, v, places; then what passes fuse in: cosines, sines, and q's and k's gains."""
    q, k, v = (View.of(x).permute((1, 2, 3)) for x in inputs[:3])
    fused = dict(zip(("places", "cosines", "sines", "q_gain", "k_gain"), inputs[3:], strict=False))
    new = NewTokens(q=q, k=k, v=v, epsilon=epsilon, interleaved=interleaved, **fused)
    shape = k.shape[0], cache.capacity, k.shape[2]
    keys, values = (cache.tensor(f"{layer} {kind}", shape, k.dtype) for kind in ("keys", "values"))
    arrivals = cache.tensor("arrivals", q.shape[:1], UINT32)
    options = {"scale": scale, "window": window, "length": lambda: cache.length}
    cached_attention(context, out, new, keys, values, arrivals, **options)  # type: ignore[arg-type]


def attend(
    q: Operand, k: Operand, v: Operand, past: Past, scale: float, window: int = 0
) -> Operand:
    """Causal attention that adds k and v to the cache. All are [1, heads, tokens, size]."""
    checks.require_one_type("attention", q, k, v)
    expected = 1, k.shape[1], past.places.size, q.shape[-1]
    if (
        not k.shape == v.shape == expected
        or q.shape[::2] != k.shape[::2]
        or q.shape[1] % k.shape[1]
    ):
        raise UsageError(f"the queries {q} do not fit the keys {k} and the values {v}")
    cache = past.cache
    options = {"cache": cache, "layer": past.name, "window": window or cache.capacity}
    mixed = CACHED_ATTENTION.result(q, k, v, past.places, scale=scale, **options)
    return transpose(mixed, (0, 2, 1, 3))


@builtin(lambda *_, capacity=1, **__: ((capacity,), INT32), folds=False)
def NEXT_TOKEN(context: Context, *tensors: Any, capacity: int = 1, **options: Any) -> None:
    """Inputs: logits, settings, and the plan's own token and place, which it sets."""
    next_token(context, *tensors, **options)
