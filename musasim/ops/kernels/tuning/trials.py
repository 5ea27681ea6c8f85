"""Running a problem's candidates on synthetic values, to check and time them."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Generic, Protocol, Self, TypeVar

import numpy as np

from musasim.interface.device import Device
from musasim.interface.errors import (
    CompileError,
    DeviceError,
    OutOfMemoryError,
    UnsupportedError,
    UsageError,
)
from musasim.ops.context import Context, EagerContext, Recording
from musasim.ops.dtypes import BOOL, FLOAT32, UINT8, is_float
from musasim.ops.kernels.expr import Expr, apply, cast, operand
from musasim.ops.kernels.layout import View
from musasim.ops.kernels.tuning.timing import elapsed, seconds_each
from musasim.ops.tensor import STORAGE_ALIGNMENT, Tensor

# A prime, so that the pattern lines up with no tile.
PATTERN_LENGTH = 65521
POISON = 0x7B
TOLERANCES = {2: 3e-2, 4: 1e-3, 8: 1e-3}
TIMED_SECONDS = 2e-3
MAX_REPEATS = 20
# The most that queueing a candidate's launches is taken to add to one run.
MAX_HOST_SECONDS = 5e-4


class Tunable(Protocol):
    """A dataclass, whose views (at any depth of dataclasses and tuples) are its tensors."""

    @property
    def out(self) -> View: ...

    @property
    def operations(self) -> int: ...


Problem = TypeVar("Problem", bound=Tunable)


def describe(problem: Tunable) -> str:
    """Equal for problems that differ only in their values."""

    def outline(item: Any) -> object:
        if isinstance(item, View):
            aligned = math.gcd(item.tensor.alignment + item.offset * item.dtype.itemsize, 16)
            return item.dtype.name, item.shape, item.strides, aligned
        if isinstance(item, Expr):
            return [(step.op, step.dtype.name, step.args) for step in item.instructions]
        if dataclasses.is_dataclass(item):
            return [outline(getattr(item, field.name)) for field in dataclasses.fields(item)]
        return [outline(part) for part in item] if isinstance(item, tuple) else item

    digest = hashlib.sha256(repr(outline(problem)).encode()).hexdigest()[:16]
    shape = "x".join(map(str, problem.out.shape))
    return f"{type(problem).__name__.lower()} {problem.out.dtype} {shape} {digest}"


def dry_run(
    device: Device, problem: Problem, queue: Callable[[Context, Problem], None]
) -> Recording:
    run = Recording(device)
    queue(run, problem)
    return run


class Trials(Generic[Problem]):
    """A copy of a problem in memory of its own, on a stream of its own.

    The values are small whole numbers, whose sums are exact in any order.
    """

    def __init__(self, device: Device, problem: Problem) -> None:
        with ExitStack() as stack:
            self._stream = stack.enter_context(device.create_stream())
            self._ctx = stack.enter_context(EagerContext(device, self._stream))
            self._random = np.random.default_rng(0)
            self._problem: Problem = self._copy(problem)
            self._out = self._problem.out.tensor
            self._expected = self._ctx.empty(self._out.shape, self._out.dtype)
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def record(self, queue: Callable[[Context, Problem], None]) -> Recording:
        run = Recording(self._ctx.device, self._ctx)
        queue(run, self._problem)
        return run

    def expect(self, run: Recording) -> None:
        """Take this run's answer as the right one."""
        self._run_once(run)
        assert self._expected.buffer and self._out.buffer
        self._stream.copy(self._expected.buffer, self._out.buffer)

    def is_right(self, run: Recording, rounds: bool = False) -> bool:
        """If it `rounds` partial sums, its error may follow their size and not the result's."""
        from musasim.ops import kernels

        try:
            self._ctx.device.load(*run.kernels)
            self._run_once(run)
        except OutOfMemoryError:
            raise
        except (CompileError, DeviceError, UnsupportedError, UsageError):
            # If it broke the device and was not just refused, this says so.
            self._stream.synchronize()
            return False
        flat = (self._out.size,)
        wrong, any_wrong = self._ctx.empty(flat, UINT8), self._ctx.empty((), UINT8)
        pair = [self._out.reshape(flat), self._expected.reshape(flat)]
        kernels.elementwise(self._ctx, wrong, cast(self._differs(rounds), UINT8), pair)
        kernels.reduce(self._ctx, any_wrong, wrong, [0], "max")
        return not any_wrong.numpy()

    def time(self, run: Recording, best: float = math.inf) -> float:
        """Its seconds, only roughly if they are far more than the `best` so far."""
        work = functools.partial(run.replay, self._ctx)
        # The host's time is in this, which for small kernels is nearly all of it.
        once = elapsed(self._stream, work)
        if once > min(TIMED_SECONDS * MAX_REPEATS, 2 * best + MAX_HOST_SECONDS):
            return once
        repeats = max(1, min(MAX_REPEATS, int(TIMED_SECONDS / max(once, 1e-9))))
        return seconds_each(self._stream, work, repeats, rounds=1)

    def _run_once(self, run: Recording) -> None:
        assert self._out.buffer
        self._stream.fill(self._out.buffer, POISON)
        run.replay(self._ctx)

    def _differs(self, rounds: bool) -> Expr:
        dtype = self._out.dtype
        if not is_float(dtype):
            return apply("not_equal", operand(0, dtype), operand(1, dtype))
        got, wanted = (cast(operand(number, dtype), FLOAT32) for number in (0, 1))
        floor = 3 * math.sqrt(self._problem.operations / self._problem.out.size) if rounds else 1
        allowed = TOLERANCES[dtype.itemsize] * (floor + apply("abs", wanted))
        far = apply("greater", apply("abs", got - wanted), allowed)
        return apply("or", far, apply("xor", apply("isnan", got), apply("isnan", wanted)))

    def _copy(self, item: Any) -> Any:
        if isinstance(item, View):
            return dataclasses.replace(item, tensor=self._synthetic(item.tensor))
        if isinstance(item, tuple):
            return tuple(map(self._copy, item))
        if not dataclasses.is_dataclass(item) or isinstance(item, Expr | type):
            return item
        names = [field.name for field in dataclasses.fields(item)]
        return dataclasses.replace(
            item, **{name: self._copy(getattr(item, name)) for name in names}
        )

    def _synthetic(self, like: Tensor) -> Tensor:
        skipped = like.offset % STORAGE_ALIGNMENT // like.dtype.itemsize
        tensor = self._ctx.empty((skipped + like.size,), like.dtype).part(skipped, like.shape)
        if (buffer := tensor.buffer) is None:
            return tensor
        low, high = (0, 2) if like.dtype == BOOL else (0, 5) if like.dtype.kind == "u" else (-2, 3)
        pattern = self._random.integers(low, high, min(like.size, PATTERN_LENGTH)).astype(
            like.dtype
        )
        self._stream.copy(buffer[: pattern.nbytes], pattern)
        filled = pattern.nbytes
        while more := min(filled, buffer.nbytes - filled):
            self._stream.copy(buffer[filled : filled + more], buffer[:more])
            filled += more
        return tensor
