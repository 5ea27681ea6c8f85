"""Whole models' times on a GPU, against a profile that has seen only `musasim bench` there.

    musasim bench --json > bench.json && musasim calibrate bench.json -o gpu.toml
    python benchmarks/predicted_models.py gpu.toml [--models NAME ...] [--batches 1 8 32]

Each model is timed on this machine's GPU and on the simulator. Any of torchvision's classifiers,
or of architectures.py, may be named. `--save` keeps the GPU's times as a CSV file of model, batch
and us, and `--measured` takes the models and their times from one. The exit status is 1 on a missed
target, and 2 on bad input. It needs torch, torchvision and transformers.
"""

from __future__ import annotations

import argparse
import csv
import multiprocessing
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from architectures import CONFIGURED, TARGETED, TRANSFORMERS, build, export

import musasim
from musasim import files, ops
from musasim.checks import suggestion
from musasim.cli.printing import print_table
from musasim.hardware.loader import load_profile
from musasim.interface.errors import MusasimError, UsageError
from musasim.measurements.spreadsheet import to_csv

BATCHES = (1, 8, 32)
MAX_MEAN, MAX_WORST = 0.07, 0.15
REPEATS, ROUNDS = 50, 5
MAX_FILE = 1 << 20

Job = tuple[str, int]
Exported = tuple[Path, dict[str, Any]]


def exported(name: str, folder: str) -> Exported:
    """With an open batch, as models.py exports it."""
    torch.set_num_threads(2)
    path = Path(folder, f"{name}.onnx")
    return path, export(*build(name, max(BATCHES)), path, axes=1)


def export_all(jobs: list[Job], folder: str) -> dict[Job, Exported]:
    """Side by side, and all before the first is timed."""
    names = list(dict(jobs))
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        found = dict(zip(names, pool.map(exported, names, [folder] * len(names)), strict=True))

    def at_batch(feeds: dict[str, Any], batch: int) -> dict[str, Any]:
        return {key: np.resize(x, (batch, *x.shape[1:])) for key, x in feeds.items()}

    return {(name, n): (found[name][0], at_batch(found[name][1], n)) for name, n in jobs}


def microseconds(path: Path, feeds: dict[str, Any], precision: str, **options: Any) -> float:
    with musasim.open(**options) as rank, ops.Model(rank, path, precision=precision) as model:
        plan = model.plan(feeds)
        plan.launch()
        if not rank.device().times_are_real:
            return plan.time(REPEATS) * 1e6
        return statistics.median(plan.time(REPEATS) for _ in range(ROUNDS)) * 1e6


def read_times(path: Path) -> dict[Job, float]:
    rows = csv.DictReader(files.read_text(path, MAX_FILE).splitlines())
    try:
        times = {(row["model"], int(row["batch"])): float(row["us"]) for row in rows}
    except (KeyError, TypeError, ValueError, csv.Error):
        times = {}
    if not times or not all(batch > 0 and us > 0 for (_, batch), us in times.items()):
        raise UsageError(f"{path} needs the header model,batch,us and rows like resnet50,1,318.5")
    return times


def report(measured: dict[Job, float], simulated: dict[Job, float]) -> bool:
    """Whether the targets hold."""
    errors = {job: simulated[job] / measured[job] - 1 for job in measured}
    rows = [
        [*job, f"{measured[job]:.0f}", f"{simulated[job]:.0f}", f"{error:+.1%}"]
        for job, error in errors.items()
    ]
    print_table(["model", ">batch", ">measured us", ">simulated us", ">error"], rows)
    mean, worst = statistics.mean(map(abs, errors.values())), max(map(abs, errors.values()))
    print(f"mean {mean:.1%}, at most {MAX_MEAN:.0%}")
    print(f"worst {worst:.1%}, at most {MAX_WORST:.0%}")
    return mean <= MAX_MEAN and worst <= MAX_WORST


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("profile")
    parser.add_argument("--models", nargs="+", default=TARGETED, metavar="NAME")
    parser.add_argument("--batches", nargs="+", type=int, default=BATCHES)
    parser.add_argument("--precision", choices=("fp16", "fp32"), default="fp16")
    parser.add_argument("--measured", type=Path, metavar="FILE.csv")
    parser.add_argument("--save", type=Path, metavar="FILE.csv")
    arguments = parser.parse_args()
    try:
        return compare(arguments)
    except MusasimError as error:
        parser.error(str(error))


def compare(arguments: argparse.Namespace) -> int:
    load_profile(arguments.profile)
    measured = read_times(arguments.measured) if arguments.measured else {}
    jobs = list(measured or product(arguments.models, arguments.batches))
    known = [*TRANSFORMERS, *CONFIGURED, *torchvision.models.list_models(torchvision.models)]
    for name, _ in jobs:
        if name not in known:
            raise UsageError(f"there is no model {name!r}. {suggestion(name, known)}")

    with tempfile.TemporaryDirectory() as folder:
        models = {
            job: (*found, arguments.precision) for job, found in export_all(jobs, folder).items()
        }
        measured = measured or {job: microseconds(*models[job]) for job in jobs}
        if arguments.save:
            rows = [
                {"model": name, "batch": batch, "us": round(us, 1)}
                for (name, batch), us in measured.items()
            ]
            files.write_text(arguments.save, to_csv(rows))
        simulated = {
            job: microseconds(*models[job], sim=arguments.profile, timing_only=True) for job in jobs
        }
    return int(not report(measured, simulated))


if __name__ == "__main__":
    sys.exit(main())
