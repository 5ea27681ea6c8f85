"""Collective rows: the bulk solver's traffic, and the library's costs fitted over it."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from msgspec import structs

from musasim.hardware.library import EVERY_OPERATION, StepTraffic, library_for
from musasim.hardware.parameters import Library
from musasim.hardware.profile import Profile, Provenance
from musasim.interface.errors import UsageError
from musasim.perf.calibration.collective_rows import (
    Job,
    job_of,
    other_hardware,
    stated_hardware,
)
from musasim.perf.calibration.contract import (
    Experiment,
    Point,
    Prediction,
    Predictor,
    RowModel,
    Trial,
    Unknown,
)
from musasim.perf.collectives.predicting import Cluster, by_library
from musasim.perf.collectives.task import MOE, ROOTED, Task
from musasim.perf.measurements.rows import CollectiveRow

EVERY_THIRD_SIZE = "collectives, every third size"
_STATED = Provenance("measured", "stated with the measurements")
_GUESS = Provenance("assumed", "a first guess from the measurements")
_BOUNDS = {
    "call_time": (1e-7, 1e-1),
    "gpu_link_efficiency": (0.02, 1.0),
    "network_efficiency": (0.02, 1.0),
    "peer_time": (1e-9, 1e-3),
    "overlap": (0.05, 1.0),
    "ramp_size": (16.0, 2.0**33),
    "ramp_power": (0.2, 1.0),
    "ramp_floor": (0.01, 1.0),
    "knee": (1.0, 3.0),
}
# Our broadcast and reduce cross the links twice, where a library's pipelined chain does so once.
_PIPELINED = dict.fromkeys(("gpu_link_efficiency", "network_efficiency"), (0.02, 2.0))
_SHAPE = ("ramp_size", "ramp_power", "ramp_floor", "knee")
_MOST_REMEMBERED = 4096
_SHORTEST_SWEEP = 4
Traffic: TypeAlias = dict[str, list[StepTraffic]]


class _Solved(NamedTuple):
    task: Task
    traffic: Traffic


class CollectiveModel(RowModel[CollectiveRow]):
    """Rows are taken to be the vendor's library's, which is what nccl-tests and its ports time."""

    def __init__(self) -> None:
        self._solved: dict[tuple[object, Job], _Solved | None] = {}

    def predict(self, profile: Profile, rows: Sequence[CollectiveRow]) -> list[Prediction | None]:
        return list(self.predictor(profile, rows)(profile))

    def predictor(self, profile: Profile, rows: Sequence[CollectiveRow]) -> Predictor:
        solutions = self._solve(profile, rows)
        operations = {solved.task.operation for solved in solutions if solved}

        def predict(trial: Profile) -> list[Prediction | None]:
            libraries = {name: library_for(trial, name) or Library() for name in operations}
            return [
                solved and _figure(row, solved, libraries[solved.task.operation])
                for row, solved in zip(rows, solutions, strict=True)
            ]

        return predict

    def point(self, row: CollectiveRow) -> Point | None:
        job = job_of(row)
        return job and Point(job.operation, job.nbytes, job.ranks)

    def describe(self, row: CollectiveRow) -> str:
        return f"{row.operation or 'collective'}, {row.bytes} B, {row.ranks or '?'} ranks"

    def built_in(self, row: CollectiveRow) -> str | None:
        return "s5000" if "s5000" in (row.gpu or "").lower() else None

    def fittable(self, rows: Sequence[CollectiveRow]) -> tuple[list[CollectiveRow], list[str]]:
        def cluster(row: CollectiveRow) -> str:
            return row.dataset or row.gpu or ""

        counts = Counter(cluster(row) for row in rows if job_of(row))
        largest = max(counts, key=counts.__getitem__, default="")
        gpus = {row.gpu for row in rows if cluster(row) == largest}
        kept = [row for row in rows if row.gpu in gpus or row.gpu is None]
        left = sorted({row.gpu for row in rows if row.gpu and row.gpu not in gpus})
        remark = f"One profile describes one kind of server. Left out: rows of {', '.join(left)}."
        remarks = [remark] if left else []
        if any((job := job_of(row)) and job.nodes > 1 and not row.nic_gbps for row in kept):
            remarks.append(
                "Rows across servers state no link rate, so the base's is taken. If that is wrong, "
                "the fit blames the library: give --link-rate."
            )
        return kept, remarks

    def starts(self, base: Profile, rows: Sequence[CollectiveRow]) -> list[Profile]:
        largest = max(rows, key=lambda row: (row.nodes or 1, row.ranks or 1))
        start = other_hardware(base, largest).with_values(stated_hardware(base, largest), _STATED)
        guesses: dict[str, float] = {}
        for operation, own in _by_operation(rows).items():
            solved = zip(own, self._solve(start, own), strict=True)
            guess = _guess([(row, each) for row, each in solved if each])
            guesses |= {f"library.{operation}.{name}": value for name, value in guess.items()}
        return [start.with_values(guesses, _GUESS)]

    def unknowns(self, profile: Profile, rows: Sequence[CollectiveRow]) -> list[Unknown]:
        found = []
        for operation, own in _by_operation(rows).items():
            jobs = [job for row in own if (job := job_of(row))]
            names = ["call_time", "gpu_link_efficiency", "network_efficiency"]
            if operation not in MOE:
                sweep = len({job.nbytes for job in jobs}) > 1
                names += ["overlap", *(_SHAPE if sweep else [])]
                names += ["peer_time"] if len({job.ranks for job in jobs}) > 1 else []
            bounds = _BOUNDS | _PIPELINED if operation in ROOTED else _BOUNDS
            found += [Unknown(f"library.{operation}.{name}", *bounds[name]) for name in names]
        return found

    def finish(self, fitted: Profile, base: Profile, rows: Sequence[CollectiveRow]) -> Profile:
        """Operations that were not measured take after the one that was measured most."""
        counts = {name: len(own) for name, own in _by_operation(rows).items() if name not in MOE}
        if not counts:
            return fitted
        operation = max(counts, key=lambda name: (name not in ROOTED, counts[name]))
        library = structs.asdict(library_for(fitted, operation) or Library())
        library |= {name: min(library[name], 1.0) for name in _PIPELINED}
        # On another GPU, the base's figures for single operations no longer hold.
        stale = fitted.library.keys() - {*counts, *MOE} if fitted.gpu.name != base.gpu.name else ()
        values = {
            f"library.{section}.{name}": value
            for section in sorted({EVERY_OPERATION, *stale})
            for name, value in library.items()
        }
        return fitted.with_values(values, Provenance("assumed", f"as fitted for {operation}"))

    def experiments(self, profile: Profile, rows: Sequence[CollectiveRow]) -> list[Experiment]:
        found = []
        for operation, own in _by_operation(rows).items():
            job = job_of(own[0])
            if job is None or operation in MOE:
                continue
            for nodes in dict.fromkeys((1, job.nodes)):
                place = {"nodes": nodes, "gpus_per_node": job.per_node}
                row = replace(own[0], ranks=nodes * job.per_node, **place)  # type: ignore[arg-type]
                words = (
                    f"collective {operation} --implementation vendor --nodes {nodes} "
                    f"--gpus-per-node {job.per_node} -b 1K -e 1G -f 4"
                )
                sweep = [replace(row, bytes=1024 << 2 * power) for power in range(11)]
                found.append(Experiment(tuple(words.split()), sweep))
        return found

    def trials(self, rows: Sequence[CollectiveRow]) -> list[Trial]:
        found = []
        for sweep in _grouped(rows, lambda row: (row.dataset, row.operation, row.ranks)):
            if len(sweep) >= _SHORTEST_SWEEP:
                sweep.sort(key=lambda row: row.bytes or 0)
                unseen = [row for at, row in enumerate(sweep) if at % 3]
                found.append(Trial(EVERY_THIRD_SIZE, sweep[::3], unseen))
        low_latency = [row for row in rows if re.match("ll_", row.operation or "")]
        for own in _grouped(low_latency, lambda row: row.dataset):
            # One node, for the GPU links, and the middle one of the larger counts.
            counts = sorted({row.ranks or 0 for row in own})
            chosen = counts[0], counts[len(counts) // 2]
            fitted = [row for row in own if row.ranks in chosen]
            unseen = [row for row in own if row.ranks not in chosen]
            found.append(Trial("DeepEP, two rank counts", fitted, unseen))
        return found

    def _solve(self, profile: Profile, rows: Sequence[CollectiveRow]) -> list[_Solved | None]:
        """The library's costs play no part here, so solutions serve every fit of this hardware."""
        if len(self._solved) > _MOST_REMEMBERED:
            self._solved.clear()
        clusters: dict[object, Cluster] = {}
        found: list[_Solved | None] = []
        for row in rows:
            job = job_of(row)
            if job is None:
                found.append(None)
                continue
            own = profile.with_values(stated_hardware(profile, row), _STATED)
            hardware = own.gpu, own.host, own.pcie, own.nic, own.mtlink, own.fabric, own.faults
            if (hardware, job) not in self._solved:
                try:
                    place = hardware, job.nodes, job.per_node
                    if place not in clusters:
                        clusters[place] = Cluster(own, job.nodes, job.per_node)
                    task = job.task()
                    solved = _Solved(task, clusters[place].traffic(task, job.algorithm))
                except UsageError:  # Beyond the solver's limits.
                    solved = None
                self._solved[hardware, job] = solved
            found.append(self._solved[hardware, job])
        return found


def _figure(row: CollectiveRow, solved: _Solved, library: Library) -> Prediction | None:
    task = solved.task
    forecast = by_library(library, task.volume, solved.traffic)
    seconds = forecast.seconds
    if not seconds or (row.metric != "time" and not _counted(row, task)):
        return None
    return Prediction(
        seconds if row.metric == "time" else _counted(row, task) / seconds, forecast.bottleneck
    )


def _counted(row: CollectiveRow, task: Task) -> float:
    """The bytes in a row's bandwidth."""
    return task.volume * (task.bus_factor if row.metric == "busbw" else 1)


def _guess(rows: Sequence[tuple[CollectiveRow, _Solved]]) -> dict[str, float]:
    """A value for every parameter, so that none is inherited from another library."""
    times = [
        (row.si if row.metric == "time" else _counted(row, solved.task) / row.si, solved)
        for row, solved in rows
    ]
    if not times:
        return {}
    seconds, solved = min(times, key=lambda pair: pair[0])
    task = solved.task
    on_links = by_library(Library(), task.volume, solved.traffic).seconds
    moe = task.operation in MOE
    spare = max(seconds - on_links, 0.1 * seconds)
    several = len({each.task.ranks for _, each in times}) > 1 and not moe
    return {
        # What a long run has to spare is mostly lost bandwidth, not the cost of a call.
        "call_time": spare * (0.7 if several else 1) if moe or seconds < 4e-4 else 3e-5,
        "step_time": 0.0,
        "peer_time": min(0.1 * spare / task.ranks, 1e-6) if several else 0.0,
        # What NCCL and DeepEP are reported to reach of NVLink.
        "gpu_link_efficiency": 0.8,
        "network_efficiency": 0.95,
        "overlap": 0.0 if moe else 0.9,
        "ramp_size": 0.0 if moe else 2.0**20,
        "ramp_power": 0.5,
        "ramp_floor": 0.3,
        "knee": 1.0 if moe else 1.2,
    }


def _by_operation(rows: Sequence[CollectiveRow]) -> dict[str, list[CollectiveRow]]:
    groups = defaultdict(list)
    for row in rows:
        if job := job_of(row):
            groups[job.operation].append(row)
    return groups


def _grouped(
    rows: Sequence[CollectiveRow], key: Callable[[CollectiveRow], object]
) -> list[list[CollectiveRow]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return list(groups.values())


MODEL = CollectiveModel()
