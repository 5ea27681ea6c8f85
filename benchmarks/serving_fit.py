"""Fits the engines' parameters to the published serving runs, and reports their error.

Each NVIDIA run is predicted by a fit that saw no run of its model, from the same first guesses.
The S5000's few runs are only fitted. The engines' own all-reduce is fitted to vLLM's kernel alone,
whose microseconds by buffer size are in engine_all_reduce.csv. It takes about two minutes.
"""

import argparse
import csv
from collections import defaultdict
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

import musasim.hardware
from musasim import Call, Cluster
from musasim.calibration.job_rows import architecture_of
from musasim.calibration.serving import BOUNDS, MODEL, plans_for, repriced
from musasim.hardware.loader import FORMAT, _built_in, load_profile
from musasim.hardware.parameters import ENGINES, Engine
from musasim.hardware.profile import DEFAULT
from musasim.hardware.schema import field_for
from musasim.measurements import published
from musasim.measurements.rows import ServingRow
from musasim.model.collectives.peer_all_reduce import engine_all_reduce

FOLDER = Path(musasim.hardware.__file__).parent / "profiles" / "engines"
GENERATIONS = {"ampere": ["a100"], "hopper": ["h100", "h200"], "blackwell": ["b200"]}
GUESSES = {
    "launch_time": 40e-6,
    "step_time": 3e-4,
    "sequence_time": 3e-6,
    "request_time": 0.02,
    "elementwise_cost": 1.0,
    "kernel_efficiency": 0.98,
    "expert_efficiency": 0.98,
    "fp8_expert_efficiency": 0.98,
}
OWN = ("elementwise_cost", "kernel_efficiency")
"""These differ by engine. The runs are too few to tell the others apart."""
# Standard deviations of logarithms: of each kind of figure, of a guess, and between engines.
NOISE = {"ttft": 0.6, "tpot": 0.08, "output_rate": 0.12}
GUESS_WIDTH, ENGINE_WIDTH = 2.0, 1.0
WAVE_NOISE = 0.15
"""A run that states its requests leaves less open about the wait for a first token."""
MUSA_WIDTH = 0.5
SOURCES = {
    "runs": "published serving runs on A100, H100, H200 and B200 servers",
    "musa": "the dataset vllm-musa, from https://github.com/MooreThreads/vllm-musa/pulls",
    "like-vllm": "no run of it on this GPU is published; as for vLLM",
    "bound": "the fit left it on its bound",
    "kernel": "aiconfigurator's tables of vLLM's own all-reduce",
    "guess": "no figure is published; about twice an H100's time, at its efficiency",
}


def fit(plans, engines, guesses=GUESSES, width=GUESS_WIDTH):
    """Each engine's values. `plans` has a plan for each row."""

    def values(point):
        shared = dict(zip(guesses, point, strict=False))
        offsets = iter(point[len(guesses) :])
        logs = {e: shared | {n: shared[n] + next(offsets) for n in OWN} for e in engines}
        return {
            engine: {n: float(np.clip(guesses[n] * np.exp(x), *BOUNDS[n])) for n, x in own.items()}
            for engine, own in logs.items()
        }

    widths = [width if name in GUESSES else GUESS_WIDTH for name in guesses]
    widths += [min(ENGINE_WIDTH, width)] * len(OWN) * len(engines)
    noise = [WAVE_NOISE if row.requests else NOISE[row.metric] for row in plans]

    def residuals(point):
        found = values(point)
        trials = {gpu: with_engines(load_profile(gpu), found) for gpu in {row.gpu for row in plans}}
        runs = {plan: trials[row.gpu] for row, plan in plans.items()}
        figures = {plan: repriced(plan, trial) for plan, trial in runs.items()}
        misses = np.log([figures[plan][row.metric] / row.si for row, plan in plans.items()]) / noise
        # A soft L1 loss, so that a run with an odd setting does not pull the rest.
        return [*np.sign(misses) * np.sqrt(2 * np.sqrt(1 + misses**2) - 2), *point / widths]

    return values(least_squares(residuals, np.full(len(widths), -0.02), max_nfev=15, ftol=2e-3).x)


def with_engines(profile, values):
    keys = {f"engine.{e}.{name}": x for e, own in values.items() for name, x in own.items()}
    return profile.with_values(keys, DEFAULT)


def by_gpu(rows, values, work):
    found = {}
    for gpu in sorted({row.gpu for row in rows}):
        own = [row for row in rows if row.gpu == gpu]
        found |= zip(own, work(with_engines(load_profile(gpu), values), own), strict=True)
    return found


def plans_of(rows):
    """At a fixed concurrency the rate follows from the two latencies, so it is not fitted again."""
    latencies = {row.line for row in rows if row.metric == "tpot"}
    fitted = [row for row in rows if row.metric != "output_rate" or row.line not in latencies]
    return by_gpu(fitted, dict.fromkeys(ENGINES, GUESSES), plans_for)


def errors(rows, values):
    return {
        row: found.si / row.si - 1 for row, found in by_gpu(rows, values, MODEL.predict).items()
    }


def print_errors(title, misses, *keys):
    print(f"\n| {title} | figure | rows | median | mean | worst |\n|---|---|--:|--:|--:|--:|")
    for key in keys:
        groups = defaultdict(list)
        for row, miss in misses.items():
            figure = row.metric if row.concurrency else "offline rate"
            groups[key(row), figure].append(abs(miss))
        for (name, figure), own in sorted(groups.items()):
            shown = " | ".join(f"{of(own):.1%}" for of in (np.median, np.mean, np.max))
            print(f"| {name} | {figure} | {len(own)} | {shown} |")


def fit_all_reduce(write):
    with Path(__file__).with_name("engine_all_reduce.csv").open() as file:
        table = list(csv.DictReader(file))
    print("| all-reduce | rows | median | worst |\n|---|--:|--:|--:|")
    for name, gpus in GENERATIONS.items():
        cases = [
            (cluster, Call("all_reduce", int(size), cluster.groups(cluster.ranks)), float(us) / 1e6)
            for line in table
            if line["gpu"] in gpus
            for cluster in [Cluster(line["gpu"], 1, int(line["gpus"]))]
            for size, us in line.items()
            if size.isdigit()
        ]

        def misses(point, cases=cases):
            engine = Engine(all_reduce_time=point[0] / 1e6, all_reduce_efficiency=point[1])
            return np.log(
                [engine_all_reduce(on, engine, call).seconds / t for on, call, t in cases]
            )

        point = least_squares(misses, [5, 0.6], loss="soft_l1", f_scale=0.1, ftol=1e-3).x
        off = abs(np.expm1(misses(point)))
        print(f"| {name} | {len(off)} | {np.median(off):.1%} | {off.max():.1%} |")
        if write:
            values = {"all_reduce_time": point[0] / 1e6, "all_reduce_efficiency": point[1]}
            save(name, {e: {n: (x, "kernel") for n, x in values.items()} for e in ENGINES})


def save(name, engines):
    """`engines` has each parameter's value and source."""
    used = {source for own in engines.values() for _, source in own.values()}
    lines = ["# `python benchmarks/serving_fit.py --write` writes this.", f"format = {FORMAT}", ""]
    lines += ["[sources]", *(f'{key} = "{text}"' for key, text in SOURCES.items() if key in used)]
    for engine, own in engines.items():
        lines += ["", f"[engine.{engine}]"]
        for key, (value, source) in own.items():
            text = field_for(f"engine.{engine}.{key}").format(float(f"{value:.3g}"))
            kind = "fitted" if source in ("runs", "musa", "kernel") else "assumed"
            lines.append(f'{key} = {{ value = "{text}", kind = "{kind}", source = "{source}" }}')
    (FOLDER / f"{name}.toml").write_text("\n".join(lines) + "\n")


def sourced(values, source):
    return {name: (x, "bound" if x in BOUNDS[name] else source) for name, x in values.items()}


def fit_nvidia(rows, write):
    fit_all_reduce(write)
    _built_in.cache_clear()
    plans = plans_of(rows)
    # Releases of one architecture, such as Llama 3 and 3.1, count as one model.
    models = {row: architecture_of(row).layers for row in rows}
    left_out = {}
    for model in dict.fromkeys(models.values()):
        values = fit({row: plan for row, plan in plans.items() if models[row] != model}, ENGINES)
        left_out |= errors([row for row in rows if models[row] == model], values)
    print_errors("left out", left_out, lambda row: "all", lambda row: row.dataset)
    every = fit(plans, ENGINES)
    print_errors("fitted", errors(rows, every), lambda row: "all")
    if write:
        save("nvidia", {engine: sourced(values, "runs") for engine, values in every.items()})
        _built_in.cache_clear()
    return left_out


def fit_musa(rows, write):
    """They are too few to stand alone, so the fit stays near vLLM's values on NVIDIA's GPUs."""
    like = load_profile("h100").engine["vllm"]
    guesses = {name: getattr(like, name) for name in GUESSES} | {"collective_time": 20e-6}
    own = fit(plans_of(rows), ["vllm"], guesses, MUSA_WIDTH)
    fitted = errors(rows, own)
    print_errors("fitted", fitted, lambda row: row.gpu)
    if write:
        kernel = {"all_reduce_time": (10e-6, "guess"), "all_reduce_efficiency": (0.6, "guess")}
        sources = {engine: "musa" if engine == "vllm" else "like-vllm" for engine in ENGINES}
        save("musa", {e: sourced(own["vllm"], source) | kernel for e, source in sources.items()})
    return fitted


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="save the fits to all rows")
    parser.add_argument("--rows", action="store_true", help="list each row's error")
    parser.add_argument("--only", choices=("nvidia", "musa"))
    arguments = parser.parse_args()
    rows = [row for row in published() if isinstance(row, ServingRow)]
    for name, work in {"nvidia": fit_nvidia, "musa": fit_musa}.items():
        if arguments.only in (None, name):
            own = [row for row in rows if (row.gpu == "s5000") == (name == "musa")]
            for row, miss in work(own, arguments.write).items():
                if arguments.rows:
                    print(f"{miss:+7.1%}  {MODEL.describe(row)}")


if __name__ == "__main__":
    main()
