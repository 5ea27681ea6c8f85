"""A decoder's times on a GPU, against a profile that has seen only `musasim bench` there.

    python -m benchmarks.predicted_tokens PROFILE [--measured FILE.csv | --save FILE.csv]

Each Llama of decoding.py reads a short and a long prompt in each precision, on this machine's GPU
and on the simulator. `--save` keeps the GPU's times, and `--measured` takes them from a file. The
exit status is 1 if the time per token misses its target, and 2 on bad input.
"""

from __future__ import annotations

import argparse
import csv
import statistics
import sys
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

import musasim
from benchmarks.decoding import LONG_PROMPT, PROMPT, SHAPES, config_of
from musasim import files
from musasim.cli.printing import print_table
from musasim.hardware.loader import load_profile
from musasim.interface.errors import MusasimError, UsageError
from musasim.measurements.spreadsheet import to_csv
from musasim.ops.dtypes import FLOAT16
from musasim.ops.generation.decoder import Decoder, Sampling
from musasim.ops.passes.precision import PRECISIONS
from musasim.ops.readers.hub.config import Config
from musasim.ops.readers.hub.graph import _Builder
from musasim.ops.runtime.plan import Weights
from musasim.ops.values import Value, weight

MAX_MEAN, MAX_WORST = 0.07, 0.15
NEW_TOKENS, ROUNDS = 9, 3
MAX_FILE = 1 << 20
NOISE = np.random.default_rng(0).normal(0, 0.02, 65521).astype(FLOAT16)


class Job(NamedTuple):
    model: str
    precision: str
    prompt: int


class Times(NamedTuple):
    ttft_us: float
    tpot_us: float


class Noise:
    """A checkpoint without biases, whose weights are made when they are read."""

    files: frozenset[Path] = frozenset()

    def __contains__(self, name: str) -> bool:
        return name.endswith(".weight")

    def tensor(self, name: str, shape: tuple[int, ...]) -> Value:
        return weight(shape, FLOAT16, lambda: np.resize(NOISE, shape))


def times_of(rank: musasim.Rank, jobs: list[Job]) -> dict[Job, Times]:
    found, device = {}, rank.device()
    for model, precision in dict.fromkeys(job[:2] for job in jobs):
        config = Config(model_type="llama", **config_of(model))
        graph, limit = _Builder(config, Noise()).graph(), config.max_position_embeddings
        with Decoder(device.stream, device, graph, PRECISIONS[precision], limit) as decoder:
            decoder._weights = Weights(decoder, device, load=not rank.timing_only)
            for job in (job for job in jobs if job[:2] == (model, precision)):
                rounds = range(ROUNDS if device.times_are_real else 1)
                found[job] = Times(
                    *np.min([_times(decoder, job.prompt) for _ in rounds], 0).tolist()
                )
    return found


def _times(decoder: Decoder, prompt: int) -> Times:
    first, *_, last = decoder.tokens(range(prompt), NEW_TOKENS, Sampling())
    each = (last.seconds - first.seconds) / (NEW_TOKENS - 1)
    return Times(round(first.seconds * 1e6, 1), round(each * 1e6, 1))


def simulated(profile: str, jobs: list[Job]) -> dict[Job, Times]:
    with musasim.open(sim=profile, timing_only=True, checks=False) as rank:
        rank.device().memory_is_on_host = False  # No value is stored.
        return times_of(rank, jobs)


def read_times(path: Path) -> dict[Job, Times]:
    rows = csv.reader(files.read_text(path, MAX_FILE).splitlines()[1:])
    try:
        times = {Job(m, p, int(n)): Times(float(a), float(b)) for m, p, n, a, b in rows}
    except (ValueError, csv.Error):
        times = {}
    known = (m in SHAPES and p in PRECISIONS and min(n, *t) > 0 for (m, p, n), t in times.items())
    if not times or not all(known):
        raise UsageError(f"{path} needs a header, and rows like llama-1b,int4,128,2400.5,480.5")
    return times


def compare(arguments: argparse.Namespace) -> int:
    load_profile(arguments.profile)
    if arguments.measured:
        measured = read_times(arguments.measured)
    else:
        jobs = product(SHAPES, ("fp16", "int8", "int4"), (PROMPT, LONG_PROMPT))
        with musasim.open() as rank:
            measured = times_of(rank, [Job(*job) for job in jobs])
    if arguments.save:
        rows = [job._asdict() | times._asdict() for job, times in measured.items()]
        files.write_text(arguments.save, to_csv(rows))
    predicted = simulated(arguments.profile, list(measured))
    errors = {job: np.divide(predicted[job], times) - 1 for job, times in measured.items()}
    print_table(
        ["model", "precision", ">prompt", ">TTFT us", ">TPOT us", ">TTFT error", ">TPOT error"],
        [[*job, *measured[job], *(f"{e:+.1%}" for e in both)] for job, both in errors.items()],
    )
    for name, column in zip(("TTFT", "TPOT"), np.abs(list(errors.values())).T, strict=True):
        mean, worst = statistics.mean(column), max(column)
        print(f"{name}: mean {mean:.1%}, worst {worst:.1%}")
    print(f"TPOT's targets are {MAX_MEAN:.0%} and {MAX_WORST:.0%}")
    return int(mean > MAX_MEAN or worst > MAX_WORST)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("profile")
    parser.add_argument("--measured", type=Path, metavar="FILE.csv")
    parser.add_argument("--save", type=Path, metavar="FILE.csv")
    try:
        return compare(parser.parse_args())
    except MusasimError as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
