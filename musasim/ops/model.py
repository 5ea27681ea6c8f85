"""A model on a device. It plans once for each set of input shapes, then replays that plan."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from musasim.interface.device import Device
from musasim.interface.errors import UnsupportedError, UsageError, require_type
from musasim.interface.rank import Rank
from musasim.interface.resource import Resource
from musasim.ops.dtypes import Array, supported
from musasim.ops.graph import Graph, Input
from musasim.ops.lowering import Lowering
from musasim.ops.operators.checks import require_choice
from musasim.ops.passes import optimise
from musasim.ops.plan import Plan, Weights
from musasim.ops.readers import read_model
from musasim.ops.values import SMALL, Value, evaluate, steps_behind

if TYPE_CHECKING:
    from onnx import ModelProto

PRECISIONS = ("fp32", "fp16")
KEPT_PLANS = 8


@dataclass
class _Planned:
    signature: object
    plan: Plan
    assumed: dict[str, Array] = field(default_factory=dict)
    """The inputs whose content, and not just whose shape, decided a shape in the plan."""

    def fits(self, signature: object, arrays: Mapping[str, Array]) -> bool:
        return signature == self.signature and all(
            arrays[name].tobytes() == array.tobytes() for name, array in self.assumed.items()
        )


class Model(Resource):
    """An ONNX or .mnn model, on one of a rank's GPUs.

    `precision="fp16"` runs a float32 model's products in float16. On a rank that only keeps
    time, no weight is read and the outputs mean nothing.
    """

    def __init__(
        self,
        rank: Rank,
        source: str | os.PathLike[str] | ModelProto | Graph,
        *,
        device: Device | None = None,
        precision: str = "fp32",
    ) -> None:
        require_type("the first argument", rank, Rank, "get one from musasim.open()")
        require_choice("precision", precision, PRECISIONS)
        self._graph = source if isinstance(source, Graph) else read_model(source)
        self.device = device or rank.device()
        super().__init__(self.device.stream)
        self._float16 = precision == "fp16"
        self._has_values = not rank.timing_only
        self._host_backed = self._has_values and self.device.memory_is_on_host
        self._weights = Weights(self, self.device, load=self._has_values)
        self._plans: list[_Planned] = []

    @property
    def inputs(self) -> list[Input]:
        return self._graph.required_inputs

    @property
    def outputs(self) -> list[str]:
        return list(self._graph.outputs)

    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """Each output, under its name."""
        plan = self.plan(inputs)
        plan.launch()
        return dict(zip(self._graph.outputs, plan.read(), strict=True))

    def plan(self, inputs: Mapping[str, ArrayLike]) -> Plan:
        """The plan for these inputs, with them written. The last KEPT_PLANS plans are kept."""
        self._require_open()
        arrays = self._checked(inputs)
        signature = {name: array.shape for name, array in arrays.items()}
        self._plans = [planned for planned in self._plans if not planned.plan.closed]
        planned = next((kept for kept in self._plans if kept.fits(signature, arrays)), None)
        if planned is None:
            assumed: dict[str, Array] = {}
            planned = _Planned(signature, self._new_plan(arrays, assumed), assumed)
        self._plans = [planned, *(kept for kept in self._plans if kept is not planned)]
        for oldest in self._plans[KEPT_PLANS:]:
            oldest.plan.close()
        planned.plan.write(arrays if self._has_values else {})
        return planned.plan

    def _checked(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        if not isinstance(inputs, Mapping):
            names = ", ".join(entry.name for entry in self.inputs)
            raise UsageError(f"give the inputs as a dict, by name: {names}")
        arrays = {name: np.asarray(given) for name, given in inputs.items()}
        for name, array in arrays.items():
            if not array.dtype.isnative:
                arrays[name] = array.astype(supported(array.dtype))
        self._graph.check_inputs(arrays)
        return arrays

    def _new_plan(self, arrays: Mapping[str, Array], assumed: dict[str, Array]) -> Plan:
        inputs = {name: Value(array.shape, array.dtype) for name, array in arrays.items()}

        def reveal(target: Value) -> Array:
            steps = steps_behind([target], lambda value: value.constant or value.known is not None)
            read = {target, *(value for step in steps for value in step.operands)}
            used = {name: value for name, value in inputs.items() if value in read}
            small = all(value.constant or value.size <= SMALL for value in read)
            if small and all(step.operator.folds for step in steps):
                for name, value in used.items():
                    assumed[name] = value.known = np.array(arrays[name], order="C")
                return evaluate(target)
            # More than shape arithmetic, so the device computes it.
            if not self._has_values:
                raise UsageError(
                    "a shape here depends on values, which --timing-only does not have"
                )
            assumed.update({name: np.array(arrays[name], order="C") for name in used})
            with self._build([target], inputs) as probe:
                probe.write(arrays)
                probe.launch()
                return probe.read()[0]

        for value in inputs.values():
            value.reveal = reveal
        outputs = self._graph.trace(inputs)
        if not all(isinstance(output, Value) for output in outputs):
            raise UnsupportedError("an output is a sequence; end it with ConcatFromSequence")
        return self._build(outputs, inputs)

    def _build(self, outputs: list[Value], inputs: dict[str, Value]) -> Plan:
        lowering = Lowering(self.device, optimise(outputs, float16=self._float16), inputs)
        while True:
            try:
                return Plan(lowering, self._weights, host_backed=self._host_backed)
            except MemoryError:
                if not self._plans:
                    raise
                self._plans.pop().plan.close()
