"""Whole models in float16 against torch.compile on one NVIDIA GPU, both replaying captured graphs.

    python benchmarks/models.py [--eager] [--profile] [--models NAME ...] [--batches 1 32]

Each model is exported to ONNX with random weights; any of torchvision's classifiers may be named.
Our output is checked against PyTorch's in float32. The exit status is 1 if one is wrong or a target
is missed.
"""

from __future__ import annotations

import argparse
import copy
import multiprocessing
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from architectures import HELD_OUT, TUNED, build, export, feeds_of
from replay import captured, race

import musasim
from musasim import ops
from musasim.cli.printing import print_table

MIN_MEAN, MIN_RATIO = 1.2, 0.95
MIN_COSINE = 0.999
PROCESSES = 12

Inputs = Sequence[torch.Tensor]


@dataclass
class Result:
    name: str
    batch: int
    device: str
    seconds: dict[str, float]
    cosine: float

    def ratio(self, peer: str) -> float | None:
        times = [seconds for name, seconds in self.seconds.items() if name.startswith(peer)]
        return min(times) / self.seconds["ours"] if times else None


class Contest:
    """One model at one batch size: compiled by PyTorch, and read by us."""

    def __init__(
        self, rank: musasim.Rank, name: str, module: torch.nn.Module, path: Path, inputs: Inputs
    ) -> None:
        self.name, self.batch = name, len(inputs[0])
        self.feeds = feeds_of(inputs)
        self.model = ops.Model(rank, path, precision="fp16")
        with torch.no_grad():
            self.expected = module(*(x.cuda() for x in inputs)).cpu().numpy()
        layouts = (torch.contiguous_format, torch.channels_last)[: 1 + (inputs[0].ndim == 4)]
        halves = [halved(module, inputs, layout) for layout in layouts]
        self.eager = {f"eager {n}": partial(half, *x) for n, (half, x) in enumerate(halves)}
        self.compiled = compiled_ahead(*halves[-1])

    def run(self, arguments: argparse.Namespace) -> Result:
        torch.backends.cudnn.benchmark = True
        peers = {"compiled": self.compiled} | (self.eager if arguments.eager else {})
        theirs = {peer: captured(run) for peer, run in peers.items()}
        plan = self.model.plan(self.feeds)
        seconds = race({"ours": plan.launch} | {p: run for p, (run, _) in theirs.items()})
        got, expected = (x.astype(float).ravel() for x in (plan.outputs[0].numpy(), self.expected))
        cosine = got @ expected / np.linalg.norm(got) / np.linalg.norm(expected)
        for step in plan.profile() if arguments.profile else ():
            print(self.name, self.batch, step.operator, step.shape, f"{step.seconds * 1e6:.1f} us")
        return Result(self.name, self.batch, self.model.device.properties.name, seconds, cosine)


def halved(
    module: torch.nn.Module, inputs: Inputs, layout: torch.memory_format
) -> tuple[torch.nn.Module, Inputs]:
    return copy.deepcopy(module).to(torch.float16, memory_format=layout), [
        x.to("cuda", torch.float16 if x.is_floating_point() else x.dtype).contiguous(
            memory_format=layout if x.ndim == 4 else torch.contiguous_format
        )
        for x in inputs
    ]


def compiled_ahead(module: torch.nn.Module, inputs: Inputs) -> Callable[[], Any]:
    """torch.compile, stopped before its first run, in which cuDNN and Triton time their kernels."""
    is_held = True

    def inductor(graph: Any, examples: Any) -> Callable[..., Any]:
        run = torch._dynamo.lookup_backend("inductor")(graph, examples)

        def unless_held(*args: Any) -> Any:
            if is_held:
                raise InterruptedError
            return run(*args)

        return unless_held

    work = partial(torch.compile(module, dynamic=False, backend=inductor), *inputs)
    with torch.no_grad(), suppress(InterruptedError):
        work()
    is_held = False
    return work


def measure(name: str, arguments: argparse.Namespace, ready: Any, gpu: Any) -> list[Result]:
    """Models are exported and compiled side by side, then tuned and timed one at a time."""
    torch.set_num_threads(2)
    with musasim.open() as rank, tempfile.TemporaryDirectory() as folder:
        try:
            module, inputs = build(name, max(arguments.batches))
            export(module, inputs, path := Path(folder, "model.onnx"), axes=1)
            contests = [
                Contest(rank, name, module.cuda(), path, [x[:batch] for x in inputs])
                for batch in arguments.batches
            ]
        finally:
            ready.wait()
        with gpu:
            return [contest.run(arguments) for contest in contests]


def report(results: list[Result]) -> bool:
    """Print a table, and say whether the targets hold."""
    print(f"{results[0].device}, PyTorch {torch.__version__}; ratios are PyTorch's time over ours")
    rows = []
    for result in results:
        ratios = [ratio and f"{ratio:.2f}" for ratio in map(result.ratio, ("compiled", "eager"))]
        cosine = f"{result.cosine:.6f}{'' if result.cosine >= MIN_COSINE else ' WRONG'}"
        rows.append(
            [result.name, result.batch, f"{result.seconds['ours'] * 1e6:.0f}", *ratios, cosine]
        )
    print_table(["model", ">batch", ">us", ">compiled", ">eager", "cosine"], rows)
    against = [result.ratio("compiled") or 0 for result in results]
    mean = statistics.geometric_mean(against)
    print(f"geometric mean {mean:.2f} (target {MIN_MEAN}), least {min(against):.2f} ({MIN_RATIO})")
    is_right = all(result.cosine >= MIN_COSINE for result in results)
    return is_right and mean >= MIN_MEAN and min(against) >= MIN_RATIO


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", nargs="+", default=[*TUNED, *HELD_OUT])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--eager", action="store_true", help="also time PyTorch uncompiled")
    parser.add_argument("--profile", action="store_true", help="print each step's time")
    arguments = parser.parse_args()
    names, spawning, results = arguments.models, multiprocessing.get_context("spawn"), []
    for some in (names[first : first + PROCESSES] for first in range(0, len(names), PROCESSES)):
        with spawning.Manager() as manager, ProcessPoolExecutor(len(some), spawning) as pool:
            ready, gpu = manager.Barrier(len(some)), manager.Lock()
            futures = [pool.submit(measure, name, arguments, ready, gpu) for name in some]
            results += [result for future in futures for result in future.result()]
    return int(not report(results))


if __name__ == "__main__":
    sys.exit(main())
