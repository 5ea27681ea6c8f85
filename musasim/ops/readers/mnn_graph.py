"""Reads a .mnn model, which is one FlatBuffer with no mark of its own."""

from __future__ import annotations

import collections
import math
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from musasim.interface.errors import UsageError
from musasim.ops.graph import Graph, Input, Node, refuse_missing
from musasim.ops.limits import MOST_NODES
from musasim.ops.operators.movement import reshape
from musasim.ops.readers import mnn_arithmetic, mnn_movement, mnn_windows  # noqa: F401 - the table
from musasim.ops.readers import mnn_schema as schema
from musasim.ops.readers.external import ModelFiles, read_model_file
from musasim.ops.readers.flatbuffer import DamageError, Decoder
from musasim.ops.readers.mnn_table import MEANINGS, Call, Meaning
from musasim.ops.readers.mnn_weights import DTYPES, OpWeights, is_sparse
from musasim.ops.values import Value

INPUT, CONST, TRAINABLE = 34, 11, 266


def read_mnn_file(path: Path) -> Graph:
    try:
        return _Reader(path).graph()
    except DamageError as error:
        raise UsageError(
            f"{path} is not a .mnn model, or is cut short or damaged: {error}"
        ) from None


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._files = ModelFiles(path)
        self._decoder = Decoder(read_model_file(path))
        self._net = self._decoder.root(schema.NET)
        if not self._net.ops or not self._net.tensor_names:
            raise DamageError("it has no operators")
        if len(self._net.ops) > MOST_NODES:
            raise UsageError(f"{path} has more operators than the limit of {MOST_NODES}")
        # Tensors go by number, so a file may leave one nameless or give two the same name.
        seen: collections.Counter[str] = collections.Counter()
        self._names = []
        for index, name in enumerate(self._net.tensor_names):
            self._names.append(f"{name}#{index}" if seen[name] or not name else name)
            seen[name] += 1
        static = self._net.usage == schema.STATIC
        self._described = {d.index: d for d in self._net.descriptions if static and d.blob}
        self._formats: dict[int, int] = {}
        self._missing: set[str] = set()

    def graph(self) -> Graph:
        inputs, weights, nodes = [], {}, []
        if any(entry.quantization for entry in self._net.descriptions):
            self._missing.add("quantised activations")
        for op in self._net.ops:
            if op.type == INPUT:
                inputs += self._input(op)
            elif op.type in (CONST, TRAINABLE):
                weights.update(self._constant(op))
            elif op.type in MEANINGS:
                nodes.append(self._node(op, MEANINGS[op.type]))
            else:
                self._missing.add(schema.UNREAD_OPS.get(op.type, f"MNN's operator {op.type}"))
        refuse_missing(self._path, self._missing, advice="Run its ONNX original instead")
        read = {name for node in nodes for name in node.inputs}
        unread = [name for node in nodes for name in node.outputs if name not in read]
        if not (outputs := self._net.outputs or unread):
            raise DamageError("it has no outputs")
        return Graph(inputs, outputs, nodes, weights, weight_files=self._files.weights)

    def _input(self, op: SimpleNamespace) -> list[Input]:
        given = self._parameters(op, "Input")
        name = self._source(op, given)
        shape: tuple[int | str, ...]
        shape = tuple("?" if extent <= 0 else extent for extent in given.shape)
        # The converter writes an open batch as 1, and MNN lets its caller change that.
        shape = ("batch", *shape[1:]) if shape[:1] == (1,) else shape
        return [Input(name, DTYPES[given.type], shape or None)] if given.type in DTYPES else []

    def _constant(self, op: SimpleNamespace) -> dict[str, Value]:
        blob = self._parameters(op, "Blob")
        name = self._source(op, blob)
        return {name: OpWeights(self._files, op, blob).blob()} if blob.type in DTYPES else {}

    def _source(self, op: SimpleNamespace, given: SimpleNamespace) -> str:
        """Note the format and type of an input or a constant, and give its name."""
        if len(op.outputs) != 1:
            raise DamageError(f"{op.name!r} is {len(op.outputs)} tensors")
        if given.type not in DTYPES:
            self._missing.add(f"MNN's type {given.type}")
        self._formats[op.outputs[0]] = given.format
        return self._named(op.outputs)[0]

    def _node(self, op: SimpleNamespace, meaning: Meaning) -> Node:
        parameters = self._parameters(op, meaning.table)
        if is_sparse(getattr(parameters, "packed", None)):
            self._missing.add("sparse weights")
        weights = OpWeights(self._files, op, parameters)
        function = _Function(op, meaning, parameters, weights, self._formats, self._described)
        outputs = self._named(op.outputs)
        name = op.name or next(iter(outputs), "")
        return Node(meaning.name, name, function, self._named(op.inputs), outputs)

    def _parameters(self, op: SimpleNamespace, table: str) -> SimpleNamespace:
        number, fields = schema.TABLES[table]
        return self._decoder.table(op.table if op.table_number == number else None, fields)

    def _named(self, indices: tuple[int, ...]) -> list[str]:
        if not all(0 <= index < len(self._names) for index in indices):
            raise DamageError(f"an operator names a tensor outside its {len(self._names)}")
        return [self._names[index] for index in indices]


@dataclass(frozen=True)
class _Function:
    """An operator's meaning, which also follows each tensor's format through a trace."""

    op: SimpleNamespace
    meaning: Meaning
    parameters: SimpleNamespace
    weights: OpWeights
    formats: dict[int, int]
    described: dict[int, SimpleNamespace]

    def __call__(self, *inputs: Value) -> list[Any]:
        op = self.op
        formats = [self.formats[index] for index in op.inputs]
        call = Call(
            self.parameters,
            self.weights,
            outputs=len(op.outputs),
            formats=formats,
            default_format=op.default_format,
            format=formats[0] if formats else op.default_format,
            described=self.described.get(op.outputs[0]),
        )
        results = self.meaning.function(call, *inputs)
        results = [results] if isinstance(results, Value) else list(results)
        for place, (index, result) in enumerate(zip(op.outputs, results, strict=False)):
            blob = self.described[index].blob if index in self.described else None
            self.formats[index] = call.format if blob is None else blob.format
            if blob is not None and math.prod(blob.shape) == result.size:
                results[place] = reshape(result, blob.shape)
        return results
