"""Readers of model files. Each gives a `Graph`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from musasim.ops.graph import Graph

if TYPE_CHECKING:
    from onnx import ModelProto


def read_model(source: str | os.PathLike[str] | ModelProto) -> Graph:
    from musasim.ops.readers.onnx_graph import read_onnx, read_onnx_file

    if not isinstance(source, str | os.PathLike):
        return read_onnx(source)
    return read_onnx_file(Path(source))
