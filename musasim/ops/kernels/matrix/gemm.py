"""The one problem that matmuls and convolutions both become."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

from musasim.ops.dtypes import INT32, DType, Shape, compute_type, is_float
from musasim.ops.kernels.layout import View
from musasim.ops.kernels.matrix.epilogue import BoundEpilogue
from musasim.ops.kernels.matrix.launch import InputBuffer
from musasim.ops.kernels.matrix.walk import bytes_of
from musasim.ops.kernels.tuning.history import Outline


def sum_type(dtype: DType) -> DType:
    return compute_type(dtype) if is_float(dtype) or dtype.itemsize >= 4 else INT32


@dataclass(frozen=True)
class ConvGeometry:
    """How a convolution's taps fall on its input, along each spatial axis."""

    steps: Shape
    dilations: Shape
    pads: Shape
    transposed: bool


@dataclass(frozen=True, kw_only=True)
class GemmProblem:
    """out = finish((a - a_zero) @ (b - b_zero)).

    With no window, a is [*batch, *rows, depth], b is [*batch, depth, columns] and out is
    [*batch, *rows, columns]. With one, a is [groups, images, *inputs, channels], b is
    [groups, *taps, channels, columns] and out is [groups, images, *outputs, columns].
    The zero points have out's shape.
    """

    a: View
    b: View
    out: View
    finish: BoundEpilogue
    window: ConvGeometry | None = None
    a_zero: View | None = None
    b_zero: View | None = None
    b_shift: int = 0
    """Added to b's zero point, when b has been recoded to a's signedness."""

    @property
    def batch_rank(self) -> int:
        return 1 if self.window else len(self.b.shape) - 2

    @cached_property
    def batches(self) -> int:
        return math.prod(self.out.shape[: self.batch_rank])

    @cached_property
    def rows(self) -> int:
        return math.prod(self.out.shape[self.batch_rank : -1])

    @property
    def columns(self) -> int:
        return self.out.shape[-1]

    @cached_property
    def depth(self) -> int:
        return math.prod(self.b.shape[self.batch_rank : -1])

    @property
    def taps(self) -> Shape:
        return self.b.shape[self.batch_rank : -2]

    @cached_property
    def sums(self) -> DType:
        return sum_type(self.a.dtype)

    @cached_property
    def has_zero_points(self) -> bool:
        """Bytes of two kinds count too, since recoding b for the tensor cores gives it one."""
        return bool(self.a_zero or self.b_zero or self.b_shift) or self.a.dtype != self.b.dtype

    @property
    def operations(self) -> int:
        return 2 * self.out.size * self.depth

    @property
    def bytes(self) -> int:
        return bytes_of(self.a, self.b, self.out, *self.finish.operands)

    @property
    def outline(self) -> Outline:
        steps = self.window and (self.taps, self.window.steps, self.window.transposed)
        structure = self.a.dtype, self.b.dtype, self.finish.expr, steps
        return Outline(structure, (self.columns, self.depth), self.batches * self.rows)

    @property
    def inputs(self) -> list[InputBuffer]:
        """The buffers, in the order that kernels take them."""
        return [
            InputBuffer(self.a, self.a.dtype),
            InputBuffer(self.b, self.b.dtype),
            InputBuffer(self.a_zero, self.a.dtype),
            InputBuffer(self.b_zero, (self.b_zero or self.b).dtype),
        ]

    @property
    def largest_index(self) -> int:
        """A bound on the counts, and on the places that taps outside the input would have."""
        largest = max(self.out.size, self.depth)
        if self.window is None:
            return largest
        reach = 0
        for axis, tap_count in enumerate(self.taps):
            extent = self.out.shape[2 + axis] * self.window.steps[axis]
            extent += tap_count * self.window.dilations[axis] + abs(self.window.pads[axis])
            reach += extent * max(abs(self.a.strides[2 + axis]), 1)
        return max(largest, reach)

    def without_window(self) -> GemmProblem:
        """A plain GEMM if it has one tap that never meets padding, and else itself."""
        a, window = self.a, self.window
        assert window is not None
        if window.transposed or any(window.pads) or set(self.taps) - {1} or not self.out.size:
            return self
        if a.shape[-1] == 1 < self.batches:
            return self
        for axis, step in enumerate(window.steps, 2):
            if (self.out.shape[axis] - 1) * step >= a.shape[axis]:
                return self
            a = a.slice(axis, 0, self.out.shape[axis], step)
        return replace(self, a=a, b=self.b.permute([0, -2, -1]), window=None)
