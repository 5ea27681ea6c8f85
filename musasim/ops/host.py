"""Constant folding: a step's own kernels, run on the host through their NumPy twins."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from musasim.interface.device import DeviceProperties
from musasim.interface.kernel import Kernel, Scalar
from musasim.interface.pci import PciPlace
from musasim.interface.stream import Extent
from musasim.ops.context import Context
from musasim.ops.dtypes import Array
from musasim.ops.limits import check_host_memory
from musasim.ops.tensor import Storage, Tensor
from musasim.ops.values import Step

# Kernel functions shape their launches by these. No twin's result depends on them.
_ANY_GPU = DeviceProperties(
    name="host",
    dialect="mu",
    arch="host",
    memory=2**62,
    cache=2**25,
    processors=1,
    warp_size=32,
    threads_per_block=1024,
    threads_per_processor=2048,
    shared_memory=48 << 10,
    max_block=(1024, 1024, 64),
    max_grid=(2**31 - 1, 65535, 65535),
    dmabuf=False,
    integrated=True,
    pci=PciPlace(),
)


class _HostStorage(Storage):
    def __init__(self, content: Array) -> None:
        super().__init__(content.nbytes)
        self.content = content.reshape(-1).view(np.uint8)


class _HostContext(Context):
    def __init__(self) -> None:
        self.properties = _ANY_GPU

    def constant(self, values: ArrayLike) -> Tensor:
        array = np.asarray(values, order="C")
        return Tensor(array.shape, array.dtype, _HostStorage(array))

    def launch(
        self, kernel: Kernel, *args: object, grid: Extent, block: Extent, shared_bytes: int = 0
    ) -> None:
        plain: list[object] = []
        for param, arg in zip(kernel.params, args, strict=True):
            if isinstance(param, Scalar):
                plain.append(np.array(arg, param.dtype)[()])
            else:
                present = isinstance(arg, Tensor) and arg.size
                plain.append(_bytes(arg).view(param.dtype) if present else None)  # type: ignore[arg-type]
        with np.errstate(all="ignore"):
            kernel.twin(*plain)

    def _storage(self, nbytes: int) -> Storage:
        check_host_memory("a constant", nbytes)
        return _HostStorage(np.empty(nbytes, np.uint8))


def run_on_host(step: Step, arrays: Sequence[Array | None]) -> list[Array]:
    if step.operator.name == "reshape" and arrays[0] is not None:
        return [arrays[0].reshape(step.outputs[0].shape)]
    context = _HostContext()
    inputs = [None if array is None else context.constant(array) for array in arrays]
    outputs = [context.empty(value.shape, value.dtype) for value in step.outputs]
    step.operator.launch(context, *outputs, *inputs, **step.attributes)
    return [_bytes(output).view(output.dtype).reshape(output.shape) for output in outputs]


def _bytes(tensor: Tensor) -> Array:
    assert isinstance(tensor.storage, _HostStorage)
    return tensor.storage.content[tensor.offset : tensor.offset + tensor.nbytes]
