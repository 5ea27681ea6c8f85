"""A language model as users see it: a prompt in, and text out."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
from tokenizers import Tokenizer

from musasim import outputs
from musasim.checks import require_callable, require_range, require_type
from musasim.interface.device import Device
from musasim.interface.errors import UsageError
from musasim.interface.rank import Rank
from musasim.interface.resource import Resource
from musasim.ops.generation.chat import ChatTemplate
from musasim.ops.generation.decoder import Decoder, Sampling, Token
from musasim.ops.generation.folder import read_folder
from musasim.ops.generation.streaming import TextStream
from musasim.ops.keywords import checks_keywords
from musasim.ops.operators.checks import require_choice
from musasim.ops.passes.precision import PRECISIONS

Prompt: TypeAlias = str | Sequence[Mapping[str, object]] | Sequence[int]
DEFAULT_NEW_TOKENS = 256


@dataclass(frozen=True)
class Reply:
    """What a model generated. Times are by the GPU's clock, and leave out loading and planning."""

    text: str
    tokens: list[int]
    """The new ids, with the one that ended the text."""
    prompt_tokens: int
    ttft_ms: float
    """The time to the first token."""
    tpot_ms: float | None
    """The mean time for each later token, if there was one."""
    weight_bytes: int
    kv_cache_bytes: int
    finish_reason: Literal["stop", "length"]
    """Whether the model ended the text, or the limit on tokens cut it short."""


class LanguageModel(Resource):
    """A Llama- or Qwen-family folder from the hub, or a decoder exported to ONNX, on a GPU.

    `precision` is as for `Model`. The weights load at the first `generate`.
    """

    @checks_keywords
    def __init__(
        self,
        rank: Rank,
        source: str | os.PathLike[str],
        *,
        device: Device | None = None,
        precision: str = "fp32",
    ) -> None:
        require_type("the first argument", rank, Rank, "get one from musasim.open()")
        require_choice("precision", precision, PRECISIONS)
        if device is not None:
            require_type("device", device, Device, "get one from rank.device()")
        if rank.timing_only:
            raise UsageError("generating needs values; for times alone, use `musasim plan serve`")
        self._folder = folder = read_folder(source)
        self.device = device or rank.device()
        super().__init__(self.device.stream)
        self.decoder = Decoder(
            self, self.device, folder.graph, PRECISIONS[precision], folder.max_length
        )
        self.weight_files = folder.graph.weight_files

    @checks_keywords
    def generate(
        self,
        prompt: Prompt,
        *,
        max_new_tokens: int | None = None,
        temperature: float = 0,
        top_k: int = 0,
        top_p: float = 1,
        seed: int = 0,
        chat: bool = True,
        ignore_eos: bool = False,
        on_text: Callable[[str], object] | None = None,
    ) -> Reply:
        """Continue some text, a list of messages with a `role` and a `content`, or token ids.

        Text is a user's message if the model has a chat template, unless `chat` is false. A
        temperature of 0 is greedy. `on_text` gets the reply piece by piece, as it comes.
        """
        if on_text is not None:
            require_callable("on_text", on_text)
        sampling, ids = Sampling(temperature, top_k, top_p, seed), self.encode(prompt, chat=chat)
        room = self._folder.max_length - len(ids)
        if room < 1:
            raise UsageError(
                f"a prompt of {len(ids)} tokens leaves no room for a reply, which would be past "
                f"the model's limit of {self._folder.max_length}"
            )
        count = min(DEFAULT_NEW_TOKENS, room) if max_new_tokens is None else max_new_tokens
        require_range("the number of new tokens", count, 1, 2**31)
        if count > room:
            raise UsageError(
                f"{len(ids)} tokens of prompt and {count} new ones are past the model's limit of "
                f"{self._folder.max_length}; ask for at most {room}"
            )
        # Ids need no tokenizer, and then give no text.
        tokenizer = self._tokenizer if self._tokenizer_file.is_file() else None
        stream = TextStream(tokenizer, on_text) if tokenizer and on_text else None
        ends = frozenset() if ignore_eos else self._folder.end_tokens
        tokens: list[Token] = []
        with closing(self.decoder.tokens(ids, count, sampling)) as coming:
            for token in coming:
                tokens.append(token)
                if stream:
                    stream.add(token.id)
                if token.id in ends:
                    break
        new = [token.id for token in tokens]
        text = tokenizer.decode(new) if tokenizer else ""
        if stream:
            stream.finish(text)
        first, later = tokens[0].seconds, tokens[-1].seconds - tokens[0].seconds
        tpot = 1e3 * later / (len(new) - 1) if len(new) > 1 else None
        plans = self.decoder.plans(len(ids))
        return Reply(
            text=text,
            tokens=new,
            prompt_tokens=len(ids),
            ttft_ms=1e3 * first,
            tpot_ms=tpot,
            weight_bytes=plans.token.weight_bytes,
            kv_cache_bytes=plans.cache.nbytes,
            finish_reason="stop" if new[-1] in ends else "length",
        )

    def encode(self, prompt: Prompt, *, chat: bool = True) -> list[int]:
        """The ids that `generate` gives the model for this prompt."""
        # Bytes would pass for token ids.
        is_list = np.iterable(prompt) and not isinstance(prompt, bytes | bytearray)
        parts: list[Any] = list(prompt) if is_list else [None]
        if isinstance(prompt, str):
            if chat and self._template.exists:
                return self.encode([{"role": "user", "content": prompt}])
            ids = self._ids_of(prompt, add_special_tokens=True)
        elif all(hasattr(part, "__index__") and not getattr(part, "ndim", 0) for part in parts):
            ids = list(map(int, parts))
        elif all(isinstance(part, Mapping) for part in parts):
            ids = self._ids_of(self._template.render(parts), add_special_tokens=False)
        else:
            raise UsageError("a prompt is text, a list of messages or a list of token ids")
        if not ids:
            raise UsageError("the prompt is empty")
        return ids

    def _ids_of(self, text: str, *, add_special_tokens: bool) -> list[int]:
        tokenizer = self._tokenizer
        try:
            return list(tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)
        except Exception as error:  # The library raises no narrower type.
            raise UsageError(f"cannot tokenize the prompt, which must be UTF-8: {error}") from None

    @property
    def _tokenizer_file(self) -> Path:
        return self._folder.path / "tokenizer.json"

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        if not self._tokenizer_file.is_file():
            raise UsageError(f"{self._folder.path} has no tokenizer.json; copy the model's there")
        outputs.note_input(self._tokenizer_file)
        try:
            tokenizer: Tokenizer = Tokenizer.from_file(str(self._tokenizer_file))
        except Exception as error:
            raise UsageError(f"cannot read {self._tokenizer_file}: {error}") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._folder.path)
