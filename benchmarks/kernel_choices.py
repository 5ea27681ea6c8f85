"""How much slower the kernel that the simulator chooses is, on a GPU, than the tuner's choice.

    python benchmarks/kernel_choices.py PROFILE [--measured FILE.json.xz | --save FILE.json.xz]

The problems are those of `musasim bench`. Every candidate is timed on this machine's GPU, or read
from a file, whose problems count as long as the runtime still poses them.
"""

from __future__ import annotations

import argparse
import json
import lzma
import math
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import musasim
from musasim.interface.errors import MusasimError
from musasim.ops.kernels.matrix import candidates, flash_attention
from musasim.ops.kernels.tuning import tuner
from musasim.ops.kernels.tuning.trials import describe
from musasim.perf.bench.cases import all_cases
from musasim.perf.bench.workloads import has_workload, time_operator

Times = dict[str, dict[str, float]]
"""For each problem, the microseconds of each candidate."""


def each_choice(note: Callable[..., object], **options: Any) -> None:
    """Calls `note(device, problem, its candidates, the chosen one)`."""

    def choose(ctx: Any, problem: Any, offered: Any, outline: Any = None) -> Any:
        chosen = tuner.choose(ctx, problem, offered, outline)
        if device := tuner.device_to_tune(ctx, problem):
            note(device, problem, offered, chosen)
        return chosen

    with (
        musasim.open(**options) as rank,
        patch.object(candidates, "choose", choose),
        patch.object(flash_attention, "choose", choose),
    ):
        for case in filter(has_workload, dict.fromkeys(case.warm for case in all_cases())):
            time_operator(rank, case, 1)


def kind_of(name: str) -> str:
    """Such as `halo` or `winograd`. The vendor's BLAS has another name on the simulator."""
    return "blas" if name.lower().endswith("blas") else name.split()[0]


def measured_times() -> Times:
    times: Times = {}

    def note(device: Any, problem: Any, offered: Any, _: object) -> None:
        if (key := describe(problem)) not in times:
            found = tuner.measure(device, problem, offered).items()
            times[key] = {name: round(s * 1e6, 2) for name, s in found if s < math.inf}

    each_choice(note)
    return times


def report(profile: str, times: Times) -> None:
    picks: dict[str, tuple[str, str]] = {}

    def note(_: object, problem: Any, offered: Any, chosen: Any) -> None:
        picks[describe(problem)] = chosen.name, offered[0].name

    each_choice(note, sim=profile, timing_only=True, checks=False)
    for index, title in enumerate(("the simulator's choice", "the first candidate")):
        losses, same = [], []
        for key in picks.keys() & times.keys():
            us = {"blas" if kind_of(n) == "blas" else n: time for n, time in times[key].items()}
            best, name = min(us, key=us.__getitem__), picks[key][index]
            losses.append(us.get(name, max(us.values())) / us[best] - 1)
            same.append(kind_of(name) == kind_of(best))
        print(
            f"{title}, on {len(losses)} problems: slower by {statistics.median(losses):.1%} in the "
            f"median, {statistics.mean(losses):.1%} on average and "
            f"{statistics.quantiles(losses, n=10)[-1]:.1%} at the 90th percentile; "
            f"the same kind of kernel in {statistics.mean(same):.0%}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("profile")
    parser.add_argument("--measured", type=Path, metavar="FILE.json.xz")
    parser.add_argument("--save", type=Path, metavar="FILE.json.xz")
    arguments = parser.parse_args()
    try:
        stored = arguments.measured
        times = json.loads(lzma.decompress(stored.read_bytes())) if stored else measured_times()
        if arguments.save:
            arguments.save.write_bytes(lzma.compress(json.dumps(times).encode()))
        report(arguments.profile, times)
    except (MusasimError, OSError, ValueError, lzma.LZMAError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
