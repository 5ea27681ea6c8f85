"""Turns steps into a list of launches, on tensors that have no memory yet."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from musasim.interface.device import Device
from musasim.interface.errors import MusasimError
from musasim.interface.kernel import Kernel
from musasim.interface.stream import Extent
from musasim.ops import kernels
from musasim.ops.context import Choice, Context, Method, PendingLaunch
from musasim.ops.kernels.layout import View
from musasim.ops.kernels.tuning.history import Tuned
from musasim.ops.operators.movement import CONCAT, SLICE
from musasim.ops.passes.program import Program
from musasim.ops.registry import as_tensor
from musasim.ops.tensor import Storage, Tensor
from musasim.ops.values import Step, Value, constant


@dataclass
class Stage:
    """The launches that compute one value."""

    step: Step
    calls: list[PendingLaunch] = field(default_factory=list)
    choice: Choice | None = None


class Lowering(Context):
    """The context of a whole program. Data movement stays a view until a kernel needs it dense."""

    def __init__(
        self,
        device: Device,
        program: Program,
        inputs: dict[str, Value],
        history: Sequence[Tuned] = (),
    ) -> None:
        super().__init__(device)
        self.history = history
        self.tuned: list[Tuned] = []
        self.stages: list[Stage] = []
        self.constants: dict[Value, Storage] = {}
        self._locations: dict[Value, Tensor | View] = {}
        self.inputs = {name: self._new(value) for name, value in inputs.items()}
        self._reserved: dict[Value, View] = {}
        """Where concatenations go, and those of their parts that can be written there at once."""
        self._filled: set[View] = set()
        steps = program.steps()
        self._reserve(program, [s for s in steps if s.operator is CONCAT and s.outputs[0].size])
        for step in steps:
            self._lower(step)
        self.outputs = [self._dense(value) for value in program.outputs]
        self.stages = [stage for stage in self.stages if stage.calls]

    def constant(self, values: ArrayLike) -> Tensor:
        return self._dense(constant(np.array(values)))

    def launch(
        self, kernel: Kernel, *args: object, grid: Extent, block: Extent, shared_bytes: int = 0
    ) -> None:
        self.stages[-1].calls.append(PendingLaunch(kernel, args, grid, block, shared_bytes))

    def note_methods(self, chosen: Method, methods: Sequence[Method]) -> None:
        self.stages[-1].choice = self.stages[-1].choice or (chosen, methods)

    def note_tuned(self, tuned: Tuned) -> None:
        self.tuned.append(tuned)

    def _storage(self, nbytes: int) -> Storage:
        return Storage(nbytes)

    def _reserve(self, program: Program, concatenations: list[Step]) -> None:
        """One whose parts begin a longer one, as in DenseNet, is the start of that one's memory."""
        starts: dict[object, View] = {}
        counts = {len(step.operands) for step in concatenations}
        for step in sorted(concatenations, key=lambda step: -len(step.operands)):
            result, axis, parts = step.outputs[0], step.attributes["axis"], step.operands
            whole = starts.get((axis, *parts)) or View.of(self.empty(result.shape, result.dtype))
            self._reserved[result] = whole
            stop = 0
            for count, (part, place) in enumerate(_places(step, whole), 1):
                stop += part.shape[axis]
                if count in counts:
                    starts.setdefault((axis, *parts[:count]), whole.slice(axis, 0, stop))
                is_written = not part.constant and part.step and part.step.operator.writes_view
                only_joined = all(user.operator in (CONCAT, SLICE) for user in program.users(part))
                if is_written and (only_joined or as_tensor(place)) and part not in program.outputs:
                    self._reserved.setdefault(part, place)

    def _concatenate(self, step: Step) -> None:
        whole = self._reserved[step.outputs[0]]
        self.stages.append(Stage(step))
        for part, place in _places(step, whole):
            if place not in self._filled and place != self._reserved.get(part):
                kernels.copy(self, place, self._location(part))
                self._filled.add(place)
        self._locations[step.outputs[0]] = as_tensor(whole) or whole

    def _lower(self, step: Step) -> None:
        operator = step.operator
        if operator is CONCAT and step.outputs[0] in self._reserved:
            self._concatenate(step)
            return
        if operator.view is not None and step.outputs[0].size:
            source = step.operands[0]
            view = operator.view(View.of(self._location(source)), **step.attributes)
            view = view or operator.view(View.of(self._dense(source)), **step.attributes)
            assert view is not None
            self._locations[step.outputs[0]] = as_tensor(view) or view
            return
        inputs = [
            value and self._input(value, index, operator.takes_view)
            for index, value in enumerate(step.inputs)
        ]
        outputs = [
            as_tensor(place) or place if (place := self._reserved.get(value)) else self._new(value)
            for value in step.outputs
        ]
        self._locations.update(zip(step.outputs, outputs, strict=True))
        self.stages.append(Stage(step))
        try:
            operator.launch(self, *outputs, *inputs, **step.attributes)
        except MusasimError as error:
            if step.nodes:
                error.args = ("{} node {!r}: ".format(*step.nodes[0]) + str(error),)
            raise

    def _input(
        self, value: Value, index: int, takes_view: Callable[[int, View], bool] | None
    ) -> Tensor | View:
        location = self._location(value)
        if isinstance(location, View) and takes_view is not None and takes_view(index, location):
            return location
        return self._dense(value)

    def _location(self, value: Value) -> Tensor | View:
        if value not in self._locations:
            self.constants[value] = self._new(value).storage
        return self._locations[value]

    def _dense(self, value: Value) -> Tensor:
        location = self._location(value)
        if isinstance(location, Tensor):
            return location
        assert value.step is not None
        dense = self._new(value)
        self.stages.append(Stage(value.step))
        kernels.copy(self, dense, location)
        return dense

    def _new(self, value: Value) -> Tensor:
        self._locations[value] = tensor = self.empty(value.shape, value.dtype)
        return tensor


def _places(step: Step, whole: View) -> Iterator[tuple[Value, View]]:
    """Each part of a concatenation, with its place in the result."""
    axis, start = step.attributes["axis"], 0
    for part in step.operands:
        yield part, whole.slice(axis, start, part.shape[axis])
        start += part.shape[axis]
