"""A real model's tokens on the simulator, and their wall time as a ratio to onnxruntime's.

python benchmarks/simulated_decoding.py HUB_FOLDER ONNX_FOLDER...

HUB_FOLDER, such as that of HuggingFaceTB/SmolLM2-135M-Instruct, is compared with transformers, and
each export with onnxruntime. onnxruntime-genai's builder makes a 4-bit one:

python -m onnxruntime_genai.models.builder -i HUB_FOLDER -o ONNX_FOLDER -p int4 -e cpu

Times are for that export as it is. Tokens are compared at MatMulNBits' accuracy level 0, since at
the builder's level 4 onnxruntime also rounds the activations to 8 bits, which turns the last bit of
a float into another token. As a control, it is compared with itself, given the prompt in two calls.
"""

import os
import statistics
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import onnx

import musasim
from musasim import ops

sys.path.insert(0, str(Path(__file__).parent.parent))
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

PROMPT, COUNT, TARGET = "Explain in a few sentences why the sky is blue.", 48, 10


def timed(tokens: Iterable[int]) -> tuple[list[int], float]:
    """With the median seconds from one to the next."""
    ids, times = zip(*((token, time.perf_counter()) for token in tokens), strict=True)
    return list(ids), statistics.median(np.diff(times))


def by_musasim(folder: Path) -> tuple[list[int], list[int], float]:
    with musasim.open(sim="s5000") as rank, ops.LanguageModel(rank, folder) as model:
        prompt = model.encode(PROMPT)
        options = {"max_new_tokens": COUNT, "ignore_eos": True}
        tokens = model.generate(prompt, **options).tokens
        # Tokens reach the host in groups, so a whole reply is timed, with no prompt to read.
        start = time.perf_counter()
        model.generate(prompt[-1:], **options)
        return prompt, tokens, (time.perf_counter() - start) / COUNT


def by_transformers(folder: Path) -> list[int]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    inputs = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [{"role": "user", "content": PROMPT}], add_generation_prompt=True, return_tensors="pt"
    )
    ids = model.generate(**inputs, max_new_tokens=COUNT, do_sample=False, eos_token_id=None)
    return ids[0, -COUNT:].tolist()


def by_onnxruntime(model: onnx.ModelProto, parts: list[list[int]], head_size: int) -> Iterator[int]:
    """Each part of the prompt goes in by one call."""
    from tests.ops.onnx_builder import onnxruntime_session

    session = onnxruntime_session(model, optimised=True, threads=len(os.sched_getaffinity(0)))
    shapes = {entry.name: entry.shape for entry in session.get_inputs()}
    pasts = [name for name in shapes if name.startswith("past")]
    feeds = {name: np.zeros((1, shapes[name][1], 0, head_size), np.float32) for name in pasts}
    presents = [name.replace("past_key_values", "present") for name in pasts]
    pending, length = list(parts), 0
    for _ in range(len(parts) - 1 + COUNT):
        length += len(new := pending.pop(0))
        feeds.update(input_ids=np.array([new]), attention_mask=np.ones((1, length), np.int64))
        if "position_ids" in shapes:
            feeds["position_ids"] = np.arange(length - len(new), length)[None]
        logits, *caches = session.run(["logits", *presents], feeds)
        feeds.update(zip(pasts, caches, strict=True))
        if not pending:
            pending.append([int(logits[0, -1].argmax())])
            yield pending[0][0]


def agreement(ours: list[int], theirs: list[int]) -> int:
    return int(np.equal(ours, theirs).cumprod().sum())


def main() -> int:
    from musasim.ops.readers.hub.config import read_config

    hub, *exports = map(Path, sys.argv[1:])
    _, tokens, seconds = by_musasim(hub)
    same = agreement(tokens, by_transformers(hub))
    print(f"{hub.name}: {same} of {COUNT} tokens are transformers', {1e3 * seconds:.1f} ms each")
    failed, head_size = same < COUNT, read_config(hub / "config.json").head_size
    for folder in exports:
        prompt, tokens, seconds = by_musasim(folder)
        model = onnx.load(folder / "model.onnx")
        whole, split = [prompt], [prompt[:-1], prompt[-1:]]
        rounded, peer = timed(by_onnxruntime(model, whole, head_size))
        control = agreement(rounded, list(by_onnxruntime(model, split, head_size)))
        for attribute in (each for node in model.graph.node for each in node.attribute):
            if attribute.name == "accuracy_level":
                attribute.i = 0
        same = agreement(tokens, list(by_onnxruntime(model, whole, head_size)))
        print(
            f"{folder.name}: {same} of {COUNT} tokens are onnxruntime's "
            f"({agreement(tokens, rounded)} at its own level, where {control} agree with itself), "
            f"{1e3 * seconds:.1f} ms each "
            f"against {1e3 * peer:.1f}: {seconds / peer:.1f} times (target {TARGET})"
        )
        failed |= same < COUNT or seconds > TARGET * peer
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
