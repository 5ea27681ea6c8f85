"""Fits a profile to measurements, and reports its error and its undetermined parameters."""

from __future__ import annotations

import math
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
from msgspec import structs

from musasim.calibration.collectives.runs import as_collective, spans_gpus
from musasim.calibration.error_summary import Errors
from musasim.calibration.least_squares import PRIOR_WIDTH, Floats, LeastSquares, fit
from musasim.calibration.models import by_model
from musasim.calibration.row_model import Experiment, Point, RowModel
from musasim.hardware.loader import load_profile
from musasim.hardware.profile import Coverage, Profile, Provenance
from musasim.hardware.schema import field_for
from musasim.interface.errors import UsageError
from musasim.measurements.grouping import grouped
from musasim.measurements.rows import GpuRow, Measurement

Progress = Callable[[int, int], object]

DEFAULT_BASE = "s5000"
FOLDS = 3
MAX_ROWS_FITTED = 600
_MAX_MEDIAN_ERROR = 0.10
_FEW_ROWS = 30
_MAX_SUGGESTIONS = 4
# The standard deviation of a determined parameter's logarithm: about a factor of 1.5.
_MAX_UNCERTAINTY = 0.4
_STEPS = 4 + FOLDS


@dataclass
class Calibration:
    profile: Profile
    base: Profile
    rows: list[Measurement] = field(default_factory=list)
    """Those that were fitted."""
    fitted: list[str] = field(default_factory=list)
    undetermined: list[str] = field(default_factory=list)
    """Parameters that the rows do not determine, or determine only in combination."""
    residuals: list[float] = field(default_factory=list)
    held_out_residuals: list[float] = field(default_factory=list)
    suggestions: list[tuple[str, ...]] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)

    @property
    def error(self) -> Errors | None:
        return Errors.of(self.residuals)

    @property
    def cross_validated_error(self) -> Errors | None:
        return Errors.of(self.held_out_residuals)


def base_for(rows: Sequence[Measurement]) -> str:
    """The built-in profile that most of the rows belong to, and that has the GPUs for them all."""
    names = [model.built_in(rows[at]) for model, positions in by_model(rows) for at in positions]
    fewest_gpus = 2 if any(map(spans_gpus, rows)) else 1
    known = [name for name in names if name and load_profile(name).host.gpus >= fewest_gpus]
    return max(dict.fromkeys(known), key=known.count, default=DEFAULT_BASE)


def calibrate(
    rows: Sequence[Measurement],
    base: Profile | None = None,
    *,
    assess: bool = True,
    progress: Progress = lambda done, total: None,
) -> Calibration:
    """Fit each kind of row in turn. `assess` adds cross-validation and parameter uncertainties."""
    base = base or load_profile(base_for(rows))
    result = Calibration(structs.replace(base, measured=()), base)
    # A GPU report's collectives bear on the library's parameters, not on the chip's.
    rows = [(isinstance(row, GpuRow) and as_collective(row)) or row for row in rows]
    kinds = list(by_model(rows))
    steps = count(1)

    def tick() -> None:
        progress(min(next(steps), _STEPS * len(kinds)), _STEPS * len(kinds))

    missing = 0
    for model, positions in kinds:
        chosen, remarks = model.fittable([rows[at] for at in positions])
        predictions = model.predict(result.profile, chosen)
        usable = [row for row, found in zip(chosen, predictions, strict=True) if found]
        result.remarks += remarks
        missing += len(chosen) - len(usable)
        if usable:
            _fit_kind(result, model, usable, tick, assess=assess)
    if missing:
        result.remarks.append(f"Left out, since there is no model of them: {missing} rows.")
    if not result.rows:
        raise UsageError(" ".join(["none of the rows can be fitted.", *result.remarks]))
    return result


def _fit_kind(
    result: Calibration,
    model: RowModel[Any],
    rows: Sequence[Measurement],
    tick: Callable[[], object],
    *,
    assess: bool,
) -> None:
    before = result.profile
    searched = _sample(rows, model.most_rows_searched)
    all_fitted = _sample(rows, max(MAX_ROWS_FITTED, model.most_rows_searched))
    starts = model.starts(before, all_fitted)
    problem, point = fit(model, starts, searched, tick)
    if len(all_fitted) > len(searched):
        problem = LeastSquares(model, problem.start, all_fitted, problem.unknowns)
        point = problem.solve(point, quickly=True)
    tick()

    profile = model.finish(_profile_at(problem, point, all_fitted), before, rows)
    if any(row.simulated for row in rows):
        profile = _marked_as_simulated(profile, before)
    measured = (*before.measured, *_coverage(model, rows))
    result.profile = structs.replace(profile, measured=measured)
    result.rows += rows
    result.fitted += problem.values(point)
    result.residuals += _errors(model, result.profile, rows)
    if not assess:
        return
    if poor := _poor_fits(model, result.profile, rows):
        result.remarks.append(
            f"Fitted poorly, with a median error over {_MAX_MEDIAN_ERROR:.0%}: {', '.join(poor)}. "
            "If they are of another machine or path, --dataset NAME calibrates on one alone."
        )

    jacobian = problem.jacobian(point) / problem.noise
    information = jacobian.T @ jacobian + np.eye(len(point)) / PRIOR_WIDTH**2
    uncertainties = np.sqrt(np.diag(np.linalg.inv(information)))
    unknowns = zip(problem.unknowns, uncertainties, strict=True)
    result.undetermined += sorted(
        one.key for one, uncertainty in unknowns if uncertainty > _MAX_UNCERTAINTY
    )
    values = problem.values(point)
    if bounded := [
        key
        for key, *bounds in problem.unknowns
        if any(math.isclose(values.get(key, 0), bound, rel_tol=1e-3) for bound in bounds)
    ]:
        result.remarks.append(f"Fitted to a bound of their range: {', '.join(sorted(bounded))}.")
    experiments = model.experiments(result.profile, rows)
    result.suggestions += _best_experiments(
        model, result.profile, problem, information, experiments
    )

    which_start = starts.index(problem.start)
    caveat = (
        f"The fit starts from {result.base.name}. If that was fitted to these very rows, the "
        "cross-validated error is too low."
    )
    seen = which_start == 0 and any(model.is_inside(result.base, row) for row in rows)
    if seen and caveat not in result.remarks:
        result.remarks.append(caveat)
    for fold in range(FOLDS if len(searched) > FOLDS else 0):
        # Each fold gets new initial values: those of the full fit have seen the held-out rows.
        kept = [row for at, row in enumerate(searched) if at % FOLDS != fold]
        own_starts = model.starts(before, kept)
        start = own_starts[min(which_start, len(own_starts) - 1)]
        own = LeastSquares(model, start, kept, model.unknowns(start, kept))
        own_point = own.solve(quickly=len(kept) > _FEW_ROWS)
        own_profile = model.finish(_profile_at(own, own_point, kept), before, kept)
        result.held_out_residuals += _errors(model, own_profile, searched[fold::FOLDS])
        tick()


def _sample(rows: Sequence[Measurement], most: int) -> list[Measurement]:
    """A seeded random sample, so that any slice of it spans the sweeps."""
    return random.Random(0).sample(list(rows), min(most, len(rows)))


def _profile_at(problem: LeastSquares, point: Floats, rows: Sequence[Measurement]) -> Profile:
    values = {
        key: round(value) if field_for(key).dimension == "size" else float(f"{value:.5g}")
        for key, value in problem.values(point).items()
    }
    source = ", ".join(sorted({row.dataset or row.file for row in rows}))
    if any(row.simulated for row in rows):
        source += " (simulated)"
    return problem.start.with_values(values, Provenance("fitted", source))


def _marked_as_simulated(profile: Profile, before: Profile) -> Profile:
    """Hardware facts that come from simulated rows count as assumed, not measured."""
    stated = {
        key: Provenance("assumed", f"{origin.source} (simulated)")
        for key, origin in profile.provenance.items()
        if origin.kind == "measured" and origin is not before.origin(key)
    }
    return structs.replace(profile, provenance=profile.provenance | stated)


def _errors(model: RowModel[Any], profile: Profile, rows: Sequence[Measurement]) -> list[float]:
    pairs = zip(rows, model.predict(profile, rows), strict=True)
    return [found.si / row.si - 1 for row, found in pairs if found]


def _poor_fits(model: RowModel[Any], profile: Profile, rows: Sequence[Measurement]) -> list[str]:
    datasets = grouped(rows, lambda row: row.dataset).items()
    errors = {str(name): Errors.of(_errors(model, profile, own)) for name, own in datasets}
    return [name for name, found in errors.items() if found and found.median > _MAX_MEDIAN_ERROR]


def _coverage(model: RowModel[Any], rows: Sequence[Measurement]) -> list[Coverage]:
    groups: dict[tuple[str, str], set[Point]] = {}
    cases: dict[str, dict[str, tuple[str, ...]]] = defaultdict(dict)
    for row in rows:
        if point := model.point(row):
            groups.setdefault((point.what, point.memory), set()).add(point)
            if case := model.case(row):
                operator, shape = case
                shapes = cases[point.what].get(operator, ())
                cases[point.what][operator] = shapes if shape in shapes else (*shapes, shape)
    ranges = []
    for points in groups.values():
        first, last = min(points), max(points)
        numbers = [point.number for point in points]
        ranges.append(
            Coverage(
                what=first.what,
                memory=first.memory,
                bytes=(first.bytes, last.bytes),
                count=(min(numbers), max(numbers)),
                points=tuple((point.bytes, point.number) for point in sorted(points)),
                cases=cases[first.what],
            )
        )
    return ranges


def _best_experiments(
    model: RowModel[Any],
    profile: Profile,
    problem: LeastSquares,
    information: Floats,
    experiments: Sequence[Experiment],
) -> list[tuple[str, ...]]:
    """Greedily, the commands that would most shrink the parameters' joint uncertainty."""
    gains = {}
    for experiment in experiments:
        trial = LeastSquares(model, profile, experiment.rows, problem.unknowns)
        jacobian = trial.jacobian(trial.origin) / problem.noise
        gains[experiment.argv] = jacobian.T @ jacobian
    chosen: list[tuple[str, ...]] = []
    while gains and len(chosen) < _MAX_SUGGESTIONS:
        volumes = {argv: np.linalg.slogdet(information + gain)[1] for argv, gain in gains.items()}
        best = max(volumes, key=volumes.__getitem__)
        if volumes[best] - np.linalg.slogdet(information)[1] < np.log(4):
            break
        information = information + gains.pop(best)
        chosen.append(best)
    return chosen
