"""Timing our graphs and PyTorch's in the same way."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

ROUNDS = 7
ROUND_SECONDS = 0.02


def captured(work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
    """A replay of `work` as a CUDA graph, and the result that each replay writes."""
    with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        for _ in range(3):
            work()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = work()
    graph.replay()
    torch.cuda.synchronize()
    return graph.replay, result


def race(replays: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Each one's median seconds, over rounds in which they take turns."""

    def seconds(replay: Callable[[], object], repeats: int) -> float:
        # Both sides use the device's primary context, so this waits for ours too.
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            replay()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / repeats

    repeats = {name: 1 + int(ROUND_SECONDS / seconds(run, 3)) for name, run in replays.items()}
    rounds = [
        {name: seconds(replays[name], repeats[name]) for name in replays} for _ in range(ROUNDS)
    ]
    return {name: statistics.median(times[name] for times in rounds) for name in replays}
