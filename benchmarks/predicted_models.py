"""Whole models' times on a GPU, against a profile that has seen only `musasim bench` there.

    musasim bench --json > bench.json && musasim calibrate bench.json -o gpu.toml
    python benchmarks/predicted_models.py gpu.toml

Each model is timed on this machine's GPU and on the simulator, in float16. With `--measured` the
GPU's times come from a CSV file of model, batch and us. The exit status is 1 on a missed target.
"""

from __future__ import annotations

import argparse
import csv
import statistics
import sys
import tempfile
from itertools import product
from pathlib import Path
from typing import Any

from architectures import build
from models import TARGETED, export

import musasim
from musasim import ops
from musasim.cli.common import print_table

BATCHES = (1, 8, 32)
LARGEST_MEAN, LARGEST_WORST = 0.07, 0.15
REPEATS = 50


def microseconds(path: Path, feeds: dict[str, Any], **options: Any) -> float:
    with musasim.open(**options) as rank, ops.Model(rank, path, precision="fp16") as model:
        plan = model.plan(feeds)
        return min(plan.time(REPEATS) for _ in range(3)) * 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("profile")
    parser.add_argument("--measured", type=Path, metavar="FILE.csv")
    arguments = parser.parse_args()
    stored = csv.DictReader(
        arguments.measured.read_text().splitlines() if arguments.measured else []
    )
    known = {(row["model"], int(row["batch"])): float(row["us"]) for row in stored}

    rows, errors = [], []
    for name, batch in known or product(TARGETED, BATCHES):
        model, inputs = build(name, batch)
        feeds = {f"input{number}": x.numpy() for number, x in enumerate(inputs)}
        with tempfile.TemporaryDirectory() as folder:
            path = export(name, model, inputs, Path(folder))["fp16"]
            measured = known.get((name, batch)) or microseconds(path, feeds)
            predicted = microseconds(path, feeds, sim=arguments.profile, timing_only=True)
        errors.append(abs(predicted / measured - 1))
        rows.append(
            [name, batch, f"{measured:.0f}", f"{predicted:.0f}", f"{predicted / measured - 1:+.1%}"]
        )
    print_table(["model", ">batch", ">measured us", ">simulated us", ">error"], rows)
    mean, worst = statistics.mean(errors), max(errors)
    print(f"mean {mean:.1%}, at most {LARGEST_MEAN:.0%}")
    print(f"worst {worst:.1%}, at most {LARGEST_WORST:.0%}")
    return int(mean > LARGEST_MEAN or worst > LARGEST_WORST)


if __name__ == "__main__":
    sys.exit(main())
