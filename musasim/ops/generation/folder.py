"""What a language model's folder holds: its graph, its longest text and its last tokens."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

import msgspec

from musasim.interface.errors import UsageError
from musasim.ops.graph import Graph
from musasim.ops.readers import read_model
from musasim.ops.readers.external import ModelFiles
from musasim.ops.readers.hub.config import MAX_COUNT, Count, read_json

_DEFAULT_LENGTH = 2048


class _File(msgspec.Struct):
    filename: str | None = None


class _Scaling(msgspec.Struct):
    rope_type: str | None = None
    type: str | None = None
    factor: float | None = None
    original_max_position_embeddings: Count | None = None


class _Settings(msgspec.Struct):
    """Of generation_config.json, config.json, or genai_config.json's `model`."""

    eos_token_id: int | list[int] | None = None
    max_position_embeddings: Count | None = None
    n_positions: Count | None = None
    context_length: Count | None = None
    rope_scaling: _Scaling | None = None
    rope_parameters: _Scaling | None = None
    decoder: _File | None = None

    @property
    def max_length(self) -> int | None:
        """Qwen's models are told to use YaRN by a config that keeps the length they trained at."""
        length = self.context_length or self.max_position_embeddings or self.n_positions
        rope = self.rope_scaling or self.rope_parameters
        if not length or not rope or (rope.rope_type or rope.type) != "yarn":
            return length
        stretched = (rope.factor or 1) * (rope.original_max_position_embeddings or length)
        return max(length, int(min(stretched, MAX_COUNT)))


class _GenaiConfig(msgspec.Struct):
    model: _Settings


class Folder(NamedTuple):
    path: Path
    graph: Graph
    max_length: int
    end_tokens: frozenset[int]


def read_folder(source: str | os.PathLike[str]) -> Folder:
    """A folder, or one ONNX file of a folder, which may lie in its `onnx/`."""
    # It brings ONNX, which every user of an operator would otherwise load.
    from musasim.ops.readers.folder import read_model_folder

    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"a language model is the path of a folder or a file, not {source!r}")
    given = Path(source)
    if not os.path.exists(given):  # noqa: PTH110 - this one never raises
        raise UsageError(f"{given} does not exist; `hf download NAME` fetches a model's folder")
    path = given if given.is_dir() else given.absolute().parent
    if given != path and path.name == "onnx" and not (path / "tokenizer.json").is_file():
        path = path.parent
    files = (path / "generation_config.json", path / "config.json")
    settings = [read_json(file, _Settings) for file in files if file.is_file()]
    onnx_name = None
    if (genai := path / "genai_config.json").is_file():
        settings.insert(0, model := read_json(genai, _GenaiConfig).model)
        if model.decoder and model.decoder.filename:
            ModelFiles(genai).external(onnx_name := model.decoder.filename)
    ends = next((s.eos_token_id for s in settings if s.eos_token_id is not None), [])
    return Folder(
        path,
        read_model_folder(path, onnx_name) if given == path else read_model(given),
        next(filter(None, (s.max_length for s in settings)), _DEFAULT_LENGTH),
        frozenset(ends if isinstance(ends, list) else [ends]),
    )
