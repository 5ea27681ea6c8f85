"""Fits the training frameworks' parameters, and predicts each model's steps from the others'.

    python benchmarks/training_fit.py [--write] [--fit-only] [--rows] [--without PARAMETER]

Every fit starts from the same first guesses. A model's shortened versions are left out with it.
`--write` replaces musasim/hardware/profiles/frameworks/. `--without` holds a parameter at the
value that means no cost, to show what it is worth. The exit status is 1 on a missed target.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from musasim.calibration.training import BOUNDS, MODEL, step_model
from musasim.cli.printing import print_table
from musasim.hardware.loader import FORMAT, load_profile
from musasim.hardware.parameters import FRAMEWORKS, Framework
from musasim.hardware.schema import field_for
from musasim.jobs.training.step import StepModel
from musasim.measurements import published
from musasim.measurements.grouping import grouped
from musasim.measurements.rows import TrainingRow

FOLDER = Path(__file__).parent.parent / "musasim/hardware/profiles/frameworks"
SIMUMAX = "simumax-b200"
TARGETS = {SIMUMAX: 0.045, "all": 0.07, "memory": 0.03}
NOISE, PRIOR_WIDTH, STEP = 0.04, 1.0, 1e-3
# Each parameter's first guess, and whether each chip and each framework has a value of its own.
PARAMETERS = {
    "gemm_speed": (1.0, True, False),
    "attention_speed": (1.0, True, True),
    "elementwise_speed": (0.8, False, True),
    "operator_time": (30e-6, False, True),
    "collective_time": (30e-6, False, False),
    "jitter": (0.01, False, False),
    "overlap": (0.8, False, False),
}
SOURCES = {
    "steps": "published training steps: benchmarks/training_fit.py",
    "other": "no published step on this GPU settles it: the best fit to all, or a first guess",
    "usual": "the driver's context, a few communicators, and the allocator's unused blocks",
}
UNMEASURED = {"gemm_speed": 0.85, "attention_speed": 0.9}
"""For Moore Threads' GPUs, whose profiles have no power limit: about as on the B200."""


def chip_of(gpu):
    return gpu.replace("h200", "h100")


def key_of(name, gpu, framework):
    _, by_chip, by_framework = PARAMETERS[name]
    if (name, framework) == ("attention_speed", "megatron"):
        return None  # It calls each chip's best attention, as the library's benchmarks do.
    return name, chip_of(gpu) * by_chip, framework * by_framework


class Problem:
    def __init__(self, rows, names):
        self.rows, self.names = rows, names
        own = [[key_of(name, row.gpu, row.framework) for name in names] for row in rows]
        self.keys = sorted({key for keys in own for key in keys if key})
        self.places = np.array([[[*self.keys, None].index(key) for key in keys] for keys in own])
        self.start = np.log([PARAMETERS[name][0] for name, *_ in self.keys])
        self.bounds = np.log([BOUNDS[name] for name, *_ in self.keys]).T
        self.models = [step_model(load_profile(row.gpu), row) for row in rows]
        # The fit takes a schedule's stalls, at the first guess, to be a fixed share of the step.
        every = range(len(rows))
        first = self.values(every, self.start)
        self.stalls = self.errors(every, first, quickly=False) - self.errors(every, first)

    def values(self, chosen, point):
        """Each step's own parameters. One that has no key is 1."""
        return np.append(point, 0)[self.places[chosen]]

    def errors(self, chosen, values, quickly=True):
        """Logarithms. `values` has a row of parameters for each chosen step."""
        errors = []
        for at, own in zip(chosen, np.exp(values).tolist(), strict=True):
            tuning, model = Framework(**dict(zip(self.names, own, strict=True))), self.models[at]
            step = StepModel(model.machine, model.layout, tuning).step(quickly=quickly)
            errors.append(step.seconds / self.rows[at].si)
        return np.log(errors)

    def fit(self, chosen):
        places = self.places[chosen]

        def residuals(point):
            errors = self.errors(chosen, self.values(chosen, point)) + self.stalls[chosen]
            return np.concatenate([errors / NOISE, (point - self.start) / PRIOR_WIDTH])

        def jacobian(point):
            here, slopes = (
                self.errors(chosen, self.values(chosen, point)),
                np.zeros((len(chosen), len(point) + 1)),
            )
            for column, moved in zip(places.T, STEP * np.eye(len(self.names)), strict=True):
                change = self.errors(chosen, self.values(chosen, point) + moved) - here
                slopes[np.arange(len(chosen)), column] = change / STEP
            return np.vstack([slopes[:, :-1] / NOISE, np.eye(len(point)) / PRIOR_WIDTH])

        return least_squares(
            residuals, self.start, jacobian, bounds=self.bounds, loss="soft_l1", ftol=5e-3
        )

    def predict(self, chosen, point):
        return np.expm1(self.errors(chosen, self.values(chosen, point), quickly=False))

    def left_out(self):
        def shape(at):
            model = self.models[at].job.model
            return model.hidden, model.vocab, model.layers[-1]

        every, errors = range(len(self.rows)), np.zeros(len(self.rows))
        for own in grouped(every, shape).values():
            errors[own] = self.predict(own, self.fit([at for at in every if at not in own]).x)
        return errors


def write(problem, solution):
    values = dict(zip(problem.keys, np.exp(solution.x).tolist(), strict=True))
    spreads = np.sqrt(np.diag(np.linalg.inv(solution.jac.T @ solution.jac)))
    settled = {key for key, spread in zip(problem.keys, spreads, strict=True) if spread < 0.5}
    settled -= {k for k, v in values.items() if np.isclose(v, BOUNDS[k[0]], 0.01, 0).any()}
    for gpu in ("a100", "h100", "b200", "mthreads"):
        lines = ["# benchmarks/training_fit.py writes this.", f"format = {FORMAT}", "", "[sources]"]
        lines += [f'{name} = "{text}"' for name, text in SOURCES.items()]
        for framework in FRAMEWORKS:
            lines += ["", f"[framework.{framework}]"]
            for name, (guess, *_) in PARAMETERS.items():
                key = key_of(name, gpu, framework)
                guess = UNMEASURED.get(name, guess) if gpu == "mthreads" else guess
                value = field_for(f"framework.{framework}.{name}").format(
                    float(f"{values.get(key, guess):.3g}")
                )
                is_fitted = key in settled and gpu != "mthreads"
                kind, source = ("fitted", "steps") if is_fitted else ("assumed", "other")
                lines.append(
                    f'{name} = {{ value = "{value}", kind = "{kind}", source = "{source}" }}'
                )
            lines.append(
                'reserved_memory = { value = "3 GiB", kind = "assumed", source = "usual" }'
            )
        for framework in FRAMEWORKS:
            rows = [r for r in problem.rows if (chip_of(r.gpu), r.framework) == (gpu, framework)]
            if rows:
                lengths, gpus = [row.seq_len for row in rows], [row.gpus for row in rows]
                lines += ["", "[[measured]]", f'what = "{framework} step"']
                lines += [
                    f"bytes = {[min(lengths), max(lengths)]}",
                    f"count = {[min(gpus), max(gpus)]}",
                ]
        (FOLDER / f"{gpu}.toml").write_text("\n".join(lines) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--write", "--fit-only", "--rows"):
        parser.add_argument(flag, action="store_true")
    parser.add_argument("--without", choices=PARAMETERS, action="append", default=[])
    arguments = parser.parse_args()
    if arguments.write and arguments.without:
        parser.error("the profiles have every parameter")
    figures = [row for row in published() if isinstance(row, TrainingRow)]
    rows = [row for row in figures if row.metric == "step_time"]
    problem = Problem(rows, [name for name in PARAMETERS if name not in arguments.without])
    every = list(range(len(rows)))
    solution = problem.fit(every)
    for key, value in zip(problem.keys, np.exp(solution.x), strict=True):
        print(*filter(None, key), f"{value:.3g}")
    if arguments.write:
        write(problem, solution)
    fitted = problem.predict(every, solution.x)
    unseen = np.full(len(rows), np.nan) if arguments.fit_only else problem.left_out()
    if arguments.rows:
        lines = zip(map(MODEL.describe, rows), fitted, unseen, strict=True)
        print_table(
            ["step", ">fitted", ">left out"], [(a, f"{b:+.1%}", f"{c:+.1%}") for a, b, c in lines]
        )

    sets = grouped(every, lambda at: rows[at].dataset) | {"all": every}
    fitted, unseen = np.abs(fitted), np.abs(unseen)
    print_table(
        ["set", ">rows", ">fitted, mean", ">left out, mean", ">left out, worst"],
        [
            (
                name,
                len(own),
                *(f"{e:.1%}" for e in (fitted[own].mean(), unseen[own].mean(), unseen[own].max())),
            )
            for name, own in sets.items()
        ],
    )
    sizes = [row for row in figures if row.metric == "peak_memory" and row.dataset == SIMUMAX]
    found = MODEL.predict(load_profile("b200"), sizes)
    memory = np.abs([each.si / row.si - 1 for each, row in zip(found, sizes, strict=True)])
    print(f"Peak memory of {SIMUMAX}: mean {memory.mean():.1%}, worst {memory.max():.1%}.")
    means = {name: unseen[own].mean() for name, own in sets.items()} | {"memory": memory.mean()}
    missed = [name for name, target in TARGETS.items() if means[name] > target]
    print(f"Missed: {', '.join(missed)}." if missed else "No target was missed.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
