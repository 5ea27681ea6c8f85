"""A kernel: device source, a NumPy twin and a cost, side by side."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike


class Param:
    """One argument of a kernel."""

    reads: ClassVar[bool] = False
    writes: ClassVar[bool] = False
    is_traffic: ClassVar[bool] = True
    """Whether a model of the cache should count the buffer as used by every launch."""

    def __init__(self, dtype: DTypeLike) -> None:
        self.dtype: np.dtype[Any] = np.dtype(dtype)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.dtype})"


class Scalar(Param):
    """A value. A structured dtype made with `align=True` passes a C struct."""


class In(Param):
    """A device buffer that the kernel only reads."""

    reads = True


class SeldomIn(In):
    """A device buffer that the kernel reads only for unusual values, and that costs nothing."""

    is_traffic = False


class Out(Param):
    """A device buffer that the kernel only writes."""

    writes = True


class Scratch(Out):
    """A device buffer that the kernel works in. What it leaves there means nothing."""


class InOut(Param):
    """A device buffer that the kernel reads and writes."""

    reads = writes = True


@dataclass(frozen=True, kw_only=True)
class Cost:
    """The work in one launch, from which a model of the GPU works out its time."""

    bytes: float
    """Read from device memory plus written to it."""
    operations: float = 0
    """All that the GPU spends time on, a tile's padding too. A multiply-add counts as two."""
    precision: str = "float32"
    """The NumPy name of the operations' type, or `tf32`, `float8` or `float4`."""
    matrix: bool = False
    """Whether they run on the tensor cores."""
    tiles: int = 0
    """How many equal pieces the operations come in, a multiprocessor each; 0 if any number."""
    depth: float = 0
    """How many terms a tile adds up one after another, however many multiprocessors are idle."""
    chain: float = 0
    """The operations that one thread does, which bound a launch that leaves the GPU nearly idle."""
    reloads: float = 0
    """Bytes that the tiles fetch, each for itself, from the cache."""
    scatter: float = 0
    """The bytes that they do not use, of the cache lines that those loads touch."""
    contention: float = 0
    """Loads that queue one after another, because many tiles want the same cache line at once."""
    gathers: float = 0
    """Rows of input whose address a tile has to work out, as a convolution does at each step."""
    finishing: float = 0
    """Further operations, on the vector units, that turn the tiles' sums into results."""
    operands: float = 0
    """Values that the tiles load for those operations, such as biases and residuals."""
    implementation: str = "musasim"
    """Whose code it is: efficiency belongs to an implementation, not to the chip."""
    cached: bool = True
    """False if its bytes come from memory whatever ran before, as when a NIC delivers them."""


@dataclass(frozen=True)
class Estimate:
    """A model's time for a launch, and what bounds it."""

    seconds: float
    bound: str


@dataclass(frozen=True, eq=False)
class Kernel:
    """Hardware compiles `source`; the simulator runs `twin` and charges `cost`."""

    name: str
    """The `extern "C" __global__` function in `source`."""
    params: Sequence[Param]
    source: str | Callable[[], str]
    """In the subset that MUSA and CUDA share. A function is called only when it is compiled."""
    twin: Callable[..., object]
    """Takes the launch's arguments, buffers as flat arrays, and writes its results in place."""
    cost: Cost | Callable[..., Cost] | None = None
    """A function takes the launch's arguments, and is asked again whenever a graph is launched.

    By default, each buffer is moved once.
    """
    tolerance: float = 1
    """Scales the error that `check_kernels` allows in floats, as for long sums."""

    def text(self) -> str:
        """The source code."""
        return self.source if isinstance(self.source, str) else self.source()

    def cost_of(self, args: Sequence[Any]) -> Cost:
        """The cost of a launch with these arguments."""
        if self.cost is not None:
            return self.cost if isinstance(self.cost, Cost) else self.cost(*args)
        moved = sum(
            arg.nbytes * (param.reads + param.writes)
            for param, arg in zip(self.params, args, strict=True)
            if arg is not None
        )
        return Cost(bytes=moved)
