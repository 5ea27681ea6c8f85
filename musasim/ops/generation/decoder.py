"""A decoder on a GPU: tokens in, and tokens out as they come."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import numpy as np

from musasim.checks import require_range
from musasim.interface.device import Device
from musasim.interface.errors import UsageError
from musasim.interface.resource import Resource
from musasim.interface.stream import Event
from musasim.ops.dtypes import INT32, INT64, UINT32
from musasim.ops.generation.tracing import cache_fillers, require_decoder, trace_logits
from musasim.ops.graph import Graph
from musasim.ops.kernels.decoding.next_token import SETTINGS, sampling_passes, settings_words
from musasim.ops.kernels.layout import next_power_of_two
from musasim.ops.kernels.tuning.history import Tuned
from musasim.ops.operators.decoding import NEXT_TOKEN, KvCache
from musasim.ops.passes import optimise
from musasim.ops.passes.precision import Precision
from musasim.ops.runtime.lowering import Lowering
from musasim.ops.runtime.plan import Plan, Weights
from musasim.ops.values import Value

# The tokens of a prompt that one launch takes. The long chunk takes twice the time of the short.
SHORT_CHUNK, LONG_CHUNK = 128, 512
MIN_CAPACITY = 4096
# A copy to the host holds up the GPU for about 20 us, so tokens go there in groups of up to this.
MAX_GROUP = 8


@dataclass(frozen=True)
class Sampling:
    """A temperature of 0 is greedy. Top-k applies before top-p, and 0 keeps every token."""

    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    seed: int = 0

    def __post_init__(self) -> None:
        require_range("top-k", self.top_k, 0, 2**31 - 1)
        require_range("the seed", self.seed, 0, 2**64 - 1)
        if self.temperature != 0 and not _is_within(self.temperature, 1e-6, 1e6):
            raise UsageError(f"the temperature is 0, or 1e-6 to 1e6, not {self.temperature!r}")
        if not _is_within(self.top_p, 1e-6, 1):
            raise UsageError(f"top-p is from 1e-6 to 1, not {self.top_p!r}")


def _is_within(value: object, low: float, high: float) -> bool:
    return isinstance(value, Real) and low <= float(value) <= high


class Token(NamedTuple):
    id: int
    seconds: float
    """By the GPU's clock, from the start of the prompt until this token reached the host.

    The tokens of a group share its time evenly.
    """


class Plans(NamedTuple):
    cache: KvCache
    prompt: dict[int, Plan]
    """Each fills the cache for a chunk of so many tokens, and computes no logits."""
    token: Plan
    """Runs one token, and makes the next one its own input."""
    vocabulary: int


class Decoder(Resource):
    """The same plans serve every length that the cache holds, and share their weights."""

    def __init__(
        self, parent: Resource, device: Device, graph: Graph, precision: Precision, limit: int
    ) -> None:
        """`limit` is the longest text that the model takes."""
        require_decoder(graph)
        super().__init__(parent)
        self._device, self._graph, self._precision, self._limit = device, graph, precision, limit
        self._weights = Weights(self, device, load=True)
        self._plans: Plans | None = None
        self._passes = 0

    def plans(self, length: int) -> Plans:
        """For texts of this many tokens. A cache that is too small is replaced by a larger one."""
        self._require_open()
        old = self._plans
        if old is not None and old.cache.capacity >= length:
            return old
        # One more than a chunk, so that a traced past is never empty.
        capacity = max(
            min(next_power_of_two(max(length, MIN_CAPACITY)), self._limit), SHORT_CHUNK + 1
        )
        with ExitStack() as on_error:
            cache = on_error.enter_context(KvCache(self, self._device, capacity))
            tuned: list[Tuned] = []
            token, vocabulary = self._plan(cache, 1, [])
            on_error.enter_context(token)
            chunks = [min(SHORT_CHUNK, self._limit), *[LONG_CHUNK] * (capacity > LONG_CHUNK)]
            prompt = {n: on_error.enter_context(self._plan(cache, n, tuned)[0]) for n in chunks}
            on_error.pop_all()
        self._plans = Plans(cache, prompt, token, vocabulary)
        for resource in (*old.prompt.values(), old.token, old.cache) if old else ():
            resource.close()
        return self._plans

    def tokens(self, prompt: Sequence[int], count: int, sampling: Sampling) -> Generator[Token]:
        """The `count` tokens that follow. The caller may stop early."""
        plans, stream = self.plans(len(prompt) + count), self._device.stream
        for token in min(prompt), max(prompt):
            require_range("a token of this model", token, 0, plans.vocabulary - 1)
        first, choices = len(prompt) - 1, plans.token.outputs[0].buffer
        assert choices is not None
        with ExitStack() as stack:
            on_host = stack.enter_context(self._device.alloc_pinned(choices.nbytes))
            stack.callback(stream.synchronize)
            start = stack.enter_context(stream.record())
            self._read_prompt(plans, prompt, sampling)

            def queue(places: range) -> tuple[range, Event]:
                for plans.cache.length in places:
                    plans.token.launch()
                span = slice(places.start * INT32.itemsize, places.stop * INT32.itemsize)
                stream.copy(on_host[span], choices[span])
                return places, stack.enter_context(stream.record())

            # With the next group queued, the GPU does not wait while the host handles this one.
            queued, times = map(queue, _groups(first, count)), [0.0]
            following = next(queued, None)
            while following:
                (places, arrived), following = following, next(queued, None)
                with arrived:
                    end = arrived.seconds_since(start)
                times = np.linspace(times[-1], end, len(places) + 1)[1:].tolist()
                for place, seconds in zip(places, times, strict=True):
                    if (token := int(on_host.array(INT32)[place])) < 0:
                        raise UsageError(
                            "the logits are not finite: a weight is not, or a value overflowed; "
                            "precisions bf16 and fp32 have more range than float16"
                        )
                    yield Token(token, seconds)

    def _read_prompt(self, plans: Plans, prompt: Sequence[int], sampling: Sampling) -> None:
        """Cache all but the last token, which becomes the token plan's input.

        A chunk's padding leaves keys at later places, which are written again before they are read.
        """
        last, short, long, cached = len(prompt) - 1, min(plans.prompt), max(plans.prompt), 0
        padded = np.array([[*prompt, *[0] * long]], INT64)
        places = np.arange(padded.size)[None]
        while cached < last:
            chunk = long if 2 * (last - cached) > long else short
            first = plans.cache.length = min(cached, min(plans.cache.capacity, self._limit) - chunk)
            cached = first + chunk
            span = np.s_[:, first:cached]
            plans.prompt[chunk].write({"ids": padded[span], "places": places[span]})
            plans.prompt[chunk].launch()
        seed = (sampling.seed ^ sampling.seed >> 32) % 2**32
        settings = settings_words(sampling.temperature, sampling.top_k, sampling.top_p, seed)
        self._passes = sampling_passes(sampling.temperature, sampling.top_k, sampling.top_p)
        plans.token.write(
            {"ids": padded[:, [last]], "places": places[:, [last]], "settings": settings}
        )

    def _plan(self, cache: KvCache, tokens: int, tuned: list[Tuned]) -> tuple[Plan, int]:
        """It takes over the tuning in `tuned`, and adds its own."""
        inputs = {"ids": Value((1, tokens), INT64), "places": Value((1, tokens), INT64)}
        logits = trace_logits(self._graph, cache, *inputs.values())
        outputs = cache_fillers(logits)
        if tokens == 1:
            settings = Value((SETTINGS.itemsize // UINT32.itemsize,), UINT32)
            options = {"capacity": cache.capacity, "passes": lambda: self._passes}
            outputs = [NEXT_TOKEN(logits, settings, *inputs.values(), **options)]
            inputs["settings"] = settings
        program = optimise(outputs, precision=self._precision, has_weights=True)
        lowering = Lowering(self._device, program, inputs, tuple(tuned))
        tuned += lowering.tuned
        if tokens == 1:
            # The choices outlast a launch, which memory in the plan's arena would not.
            choices = cache.tensor("choices", [cache.capacity], INT32)
            lowering.outputs[0].storage.buffer = choices.buffer
        return Plan(
            lowering, self._weights, host_backed=self._device.memory_is_on_host
        ), logits.shape[-1]


def _groups(first: int, count: int) -> Iterator[range]:
    """They grow slowly, so that a reply that ends early wastes at most a quarter more launches."""
    done = 0
    while size := min(1 + done // 8, MAX_GROUP, count - done):
        yield range(first + done, first + done + size)
        done += size
