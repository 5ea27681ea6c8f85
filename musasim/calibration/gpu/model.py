"""GPU rows, for calibrate, validate and check."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from msgspec import structs

from musasim.calibration.collectives import model
from musasim.calibration.collectives.runs import as_collective
from musasim.calibration.gpu import parameters
from musasim.calibration.gpu.launches import LaunchTable
from musasim.calibration.gpu.parameters import (
    CHIP,
    HOST,
    IMPLEMENTATION,
    POWER,
    Bounds,
    implementation_parameters,
    with_libraries_like,
    with_shared_values,
)
from musasim.calibration.gpu.work import RowWork, extents_of, short_type, work_of
from musasim.calibration.least_squares import value_of
from musasim.calibration.row_model import (
    Experiment,
    Point,
    Prediction,
    Predictor,
    RowModel,
    Trial,
    Unknown,
)
from musasim.hardware.loader import load_profile
from musasim.hardware.parameters import Implementation
from musasim.hardware.profile import Profile, Provenance
from musasim.interface.blas import BLAS
from musasim.interface.kernel import Cost
from musasim.measurements.rows import GpuRow
from musasim.model.cache import ALL_MISSED
from musasim.model.kernel import kernel_work, peak_rate
from musasim.perf.bench import DRIVER_FACTS, as_row
from musasim.perf.bench.cases import COLD, LIBRARY, OURS, all_cases

_BUILT_IN = {
    "S5000": "s5000",
    "S4000": "s4000",
    "A100.SXM4?.80 ?GB": "a100",
    "H100 80GB HBM3": "h100",
    "H200(?!.NVL)": "h200",
    r"\bB200": "b200",
}
_GUESS = Provenance("assumed", "a first guess, which the measurements did not move")
_AS_TUNED = Provenance("assumed", "each measured time is that of the fastest tiling")
_NOISE_OF_TUNED_KERNELS = 0.1
_MAX_CACHED_STATES = 30
_LONG_KERNEL = 5e-4
"""Seconds at the tensor cores' peak. Only a kernel this long shows the power limit."""
_PEAKS = [f"gpu.{name}_rate" for name in ("fp64", "fp32", "tf32", "fp16", "int8", "fp8", "fp4")] + [
    "gpu.memory_bandwidth"
]
_TARGETED = {"copy": "copy", "p2p": "copy", "elementwise": "elementwise", "gemm": "gemm"}


class GpuModel(RowModel[GpuRow]):
    # Each kind of kernel has parameters of its own, and a sample could leave it too few rows.
    most_rows_searched = 1000

    def predict(self, profile: Profile, rows: Sequence[GpuRow]) -> Sequence[Prediction | None]:
        found: list[Prediction | None] = [None] * len(rows)
        works = {at: work for at, row in enumerate(rows) if (work := work_of(profile, row))}
        for at, work in works.items():
            if work.time:
                found[at] = _prediction(rows[at], work, *work.time(profile))
        if kernels := [at for at, work in works.items() if work.methods]:
            table = _table(profile, [(rows[at], works[at]) for at in kernels])
            for at, chosen, seconds in zip(kernels, *table.fastest(profile), strict=True):
                misses = ALL_MISSED if is_cold(rows[at]) else None
                each = (kernel_work(profile, c, misses=misses) for c in table.methods[chosen])
                time = float(seconds), max(each, key=lambda work: work.seconds).bound
                if rows[at].eager:
                    time = max(time, (profile.gpu.launch_time, "launch"))
                found[at] = _prediction(rows[at], works[at], *time)
        for at, row in enumerate(rows):
            if collective := as_collective(row):
                found[at] = model.MODEL.predict(profile, [collective])[0]
        return found

    def predictor(self, profile: Profile, rows: Sequence[GpuRow]) -> Predictor:
        """It does not tell what limits a kernel."""
        works = [(at, row, work) for at, row in enumerate(rows) if (work := work_of(profile, row))]
        kernels = [entry for entry in works if entry[2].methods]
        table = _table(profile, [entry[1:] for entry in kernels]) if kernels else None
        # A profile that no fit started from may have values of its own where a fit shares one.
        shared = {
            key: owner
            for key, owner in _shared(profile, rows).items()
            if value_of(profile, key) == value_of(profile, owner)
        }
        transfers: dict[object, list[Prediction | None]] = {}

        def predict(trial: Profile) -> list[Prediction | None]:
            trial = with_shared_values(trial, shared)
            # Copies are slow to price, and most parameters leave them alone.
            state = trial.gpu, trial.mtlink, trial.implementation_of(OURS)
            if state not in transfers:
                if len(transfers) > _MAX_CACHED_STATES:
                    transfers.clear()
                own: list[Prediction | None] = [None] * len(rows)
                transfers[state] = own
                for at, row, work in works:
                    own[at] = _prediction(row, work, *work.time(trial)) if work.time else None
            found = transfers[state].copy()
            times = table.fastest(trial)[1].tolist() if table else []
            for (at, row, work), seconds in zip(kernels, times, strict=True):
                seconds = max(seconds, trial.gpu.launch_time) if row.eager else seconds
                found[at] = _prediction(row, work, seconds, "")
            return found

        return predict

    def finish(self, fitted: Profile, base: Profile, rows: Sequence[GpuRow]) -> Profile:
        return with_shared_values(fitted, _shared(fitted, rows))

    def noise(self, rows: Sequence[GpuRow]) -> float:
        """Each shape suits our tiles a little more or less, in ways that no cost declares."""
        return _NOISE_OF_TUNED_KERNELS if any(map(is_tuned, rows)) else super().noise(rows)

    def point(self, row: GpuRow) -> Point | None:
        if collective := as_collective(row):
            return model.MODEL.point(collective)
        size = row.bytes or math.prod(extents_of(row))
        return Point(f"{row.implementation or OURS} {row.kind}", size)

    def case(self, row: GpuRow) -> tuple[str, str] | None:
        if as_collective(row):
            return None
        words = row.op or row.kind, short_type(row) or row.dtype, row.stored_dtype
        shape = "x".join(map(str, extents_of(row))) or str(row.bytes or "")
        return " ".join(filter(None, words)), shape

    def is_inside(self, profile: Profile, row: GpuRow) -> bool:
        point, case = self.point(row), self.case(row)
        cards = {_profile_of_card(name) for name in (row.gpu, profile.gpu.name)} - {None}
        if row.implementation == OURS and len(cards) > 1:
            return False
        listed = [r.cases for r in profile.measured if point and r.what == point.what and r.cases]
        if not (case and listed):
            return super().is_inside(profile, row)
        operator, shape = case
        shapes = [known for cases in listed for known in cases.get(operator, ())]
        return shape in shapes or (bool(shapes) and super().is_inside(profile, row))

    def describe(self, row: GpuRow) -> str:
        size = row.shape or (row.bytes and f"{row.bytes} B")
        return " ".join(
            filter(None, (row.implementation, row.op, size or None, row.dtype, row.stored_dtype))
        )

    def built_in(self, row: GpuRow) -> str | None:
        return _profile_of_card(row.gpu)

    def fittable(self, rows: Sequence[GpuRow]) -> tuple[Sequence[GpuRow], Sequence[str]]:
        cards = [_profile_of_card(row.gpu) or row.gpu for row in rows]
        card = max(dict.fromkeys(cards), key=cards.count)
        kept = [row for row, own in zip(rows, cards, strict=True) if own == card]
        left = len(rows) - len(kept)
        return kept, [f"Left out, since their GPU is not {card}: {left} rows."] * bool(left)

    def starts(self, base: Profile, rows: Sequence[GpuRow]) -> Sequence[Profile]:
        start = _with_stated_facts(base, rows)
        if start.gpu.name != base.gpu.name:
            start = _with_peaks_from(start, rows)
        if BLAS not in start.implementation and any(map(is_tuned, rows)):
            # Our runtime calls the vendor's BLAS on hardware, so these rows may be its times.
            start = structs.replace(
                start, implementation=start.implementation | {BLAS: Implementation()}
            )
        if any(row.implementation == OURS and is_tuned(row) for row in rows):
            start = start.with_values({"gpu.weighs_tilings": True}, _AS_TUNED)
        guesses = {
            key: guess
            for key, (_, _, guess) in self._parameters(start, rows).items()
            if key not in start.provenance
        }
        for name, values in parameters.ASSUMED.items():
            if name not in start.implementation and any(f".{name}." in key for key in guesses):
                guesses |= {f"implementation.{name}.{key}": x for key, x in values.items()}
        start = with_shared_values(start.with_values(guesses, _GUESS), _shared(start, rows))
        is_known = start.origin("gpu.cache_reach").kind == "fitted"
        if is_known or "gpu.cache_reach" not in self._parameters(start, rows):
            return [start]
        # No slope leads from one side of the cache's edge to the other.
        reaches = (start.gpu.cache_reach * factor for factor in (0.6, 1.5))
        return [start, *(start.with_values({"gpu.cache_reach": r}, _GUESS) for r in reaches)]

    def unknowns(self, profile: Profile, rows: Sequence[GpuRow]) -> Sequence[Unknown]:
        found = self._parameters(profile, rows)
        return [Unknown(key, low, high) for key, (low, high, _) in found.items()]

    def experiments(self, profile: Profile, rows: Sequence[GpuRow]) -> Sequence[Experiment]:
        sample = [as_row(case, 1.0) for case in list(all_cases())[::8]]
        return (
            [] if any(r.implementation == OURS for r in rows) else [Experiment(("bench",), sample)]
        )

    def trials(self, rows: Sequence[GpuRow]) -> Sequence[Trial]:
        """Each S5000 row in turn is predicted from the others of its kind and implementation,
        and each other GPU's library kernels from the other GPUs'."""
        base = _data_sheet(load_profile("s5000"))
        own = [row for row in rows if self.built_in(row) == "s5000" and row.kind in _TARGETED]

        def family(row: GpuRow) -> tuple[str, str | None]:
            return _TARGETED[row.kind or ""], row.implementation

        trials = []
        for row in own:
            others = [other for other in own if other is not row]
            kin = [other for other in others if family(other) == family(row)]
            trials.append(Trial("each row left out", kin or others[:1], [row], base))
        cards = {self.built_in(row) for row in rows if row.implementation == LIBRARY}
        profiles = {name: load_profile(name) for name in sorted(filter(None, cards))}
        for name, profile in profiles.items():
            unseen = [r for r in rows if r.implementation == LIBRARY and self.built_in(r) == name]
            like = with_libraries_like(profile, [p for p in profiles.values() if p is not profile])
            trials.append(Trial("each GPU left out", [], unseen, like))
        return trials

    def _parameters(self, profile: Profile, rows: Sequence[GpuRow]) -> dict[str, Bounds]:
        works = [(row, work) for row in rows if (work := work_of(profile, row))]
        costs = [cost for _, work in works for cost in work.costs]
        found = dict(HOST) if any(work.time for _, work in works) else {}
        # Only streaming kernels tell the chip's own costs from an implementation's.
        if any(row.kind in ("elementwise", "cache") for row, _ in works):
            found |= CHIP
        if any(work.costs and is_cold(row) for row, work in works):
            found |= parameters.COLD
        # Only the vendor's GEMMs come near enough to the peak to reach the power limit.
        if any(
            cost.implementation == BLAS
            and cost.matrix
            and cost.operations > _LONG_KERNEL * peak_rate(profile.gpu, cost)
            for cost in costs
        ):
            found |= POWER
        costs += [Cost(bytes=1) for row, _ in works if row.op == "d2d"]
        return found | implementation_parameters(costs)[0]


def _shared(profile: Profile, rows: Sequence[GpuRow]) -> dict[str, str]:
    works = filter(None, (work_of(profile, row) for row in rows))
    return implementation_parameters(cost for work in works for cost in work.costs)[1]


def _table(profile: Profile, works: Sequence[tuple[GpuRow, RowWork]]) -> LaunchTable:
    methods = [work.methods for _, work in works]
    return LaunchTable(profile.gpu, methods, [is_cold(row) for row, _ in works])


def _profile_of_card(gpu: str | None) -> str | None:
    name = (gpu or "").upper()
    return next((profile for card, profile in _BUILT_IN.items() if re.search(card, name)), None)


def is_tuned(row: GpuRow) -> bool:
    """Whether a library or our tuner chose the row's kernel from many."""
    return row.implementation == LIBRARY or (
        row.implementation == OURS and row.kind in ("gemm", "conv", "attention")
    )


def is_cold(row: GpuRow) -> bool:
    return (row.op or "").endswith(COLD)


def _prediction(row: GpuRow, work: RowWork, seconds: float, bound: str) -> Prediction | None:
    if row.quantity == "time":
        return Prediction(seconds, bound) if seconds else None
    amount = work.nbytes if row.quantity == "bandwidth" else work.operations
    return Prediction(amount / seconds, bound) if amount and seconds else None


def _with_stated_facts(base: Profile, rows: Sequence[GpuRow]) -> Profile:
    """`musasim bench` records what the driver told it."""
    row = next((row for row in rows if row.gpu_processors), None)
    if row is None:
        return base
    stated = {f"gpu.{name}": getattr(row, f"gpu_{name}") for name in DRIVER_FACTS}
    values = {key: value for key, value in stated.items() if value is not None}
    values["gpu.name"] = row.gpu or base.gpu.name
    return base.with_values(values, Provenance("measured", "the driver, through musasim bench"))


def _with_peaks_from(profile: Profile, rows: Sequence[GpuRow]) -> Profile:
    """Another card than the base's, whose efficiencies are therefore forgotten."""
    profile = without_fits(profile, CHIP | POWER)
    if name := _profile_of_card(profile.gpu.name):
        sheet = load_profile(name)
        for key in _PEAKS:
            profile = profile.with_values({key: value_of(sheet, key)}, sheet.origin(key))
        return profile
    # Times fix only each peak times an efficiency, so take the peaks to lie above the best seen.
    best = {"gpu.memory_bandwidth": 0.0, "gpu.fp32_rate": 0.0, "gpu.fp16_rate": 0.0}
    for row in rows:
        work = work_of(profile, row)
        if work and work.costs and row.quantity == "time":
            if work.nbytes > 4 * profile.gpu.cache:
                best["gpu.memory_bandwidth"] = max(
                    best["gpu.memory_bandwidth"], work.nbytes / row.si
                )
            if row.kind == "gemm" and short_type(row) not in ("fp8", "fp4"):
                key = "gpu.fp16_rate" if any(c.matrix for c in work.costs) else "gpu.fp32_rate"
                best[key] = max(best[key], 1.5 * work.operations / row.si)
    best["gpu.memory_bandwidth"] *= 1.1
    best["gpu.int8_rate"] = best["gpu.fp8_rate"] = 2 * best["gpu.fp16_rate"]
    best["gpu.tf32_rate"] = best["gpu.fp16_rate"] / 2
    peaks = {key: float(f"{value:.3g}") for key, value in best.items() if value}
    source = "a little above the best measured; only its product with an efficiency is known"
    return profile.with_values(peaks, Provenance("assumed", source))


def _data_sheet(profile: Profile) -> Profile:
    """With nothing that came from the rows, so that a row which is left out has left no trace."""
    bare = without_fits(profile, CHIP | HOST)
    guesses = {f"implementation.{OURS}.{key}": one.guess for key, one in IMPLEMENTATION.items()}
    return bare.with_values(guesses, _GUESS)


def without_fits(profile: Profile, reset: dict[str, Bounds]) -> Profile:
    """These parameters back at their first guesses, and no implementation known."""
    origins = {k: v for k, v in profile.provenance.items() if not k.startswith("implementation.")}
    bare = structs.replace(profile, implementation={}, provenance=origins)
    return bare.with_values({key: one.guess for key, one in reset.items()}, _GUESS)


MODEL = GpuModel()
