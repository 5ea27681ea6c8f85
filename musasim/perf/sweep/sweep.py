"""A sweep's points, run or resumed, and the files that hold its results."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from musasim.files import write_text
from musasim.perf.spreadsheet import to_csv
from musasim.perf.sweep.analysis import Results
from musasim.perf.sweep.engines import Finished
from musasim.perf.sweep.plan import Plan
from musasim.perf.sweep.point import Job, Outcome, jobs_of
from musasim.perf.sweep.report import render
from musasim.perf.sweep.store import Store

FORMAT = 1
Engine = Callable[[Mapping[str, Job], Finished], None]


class Sweep:
    def __init__(self, plan: Plan, folder: Path, resume: bool = True) -> None:
        self.plan = plan
        self.folder = folder
        jobs = list(jobs_of(plan))
        self._keys = [key for key, _ in jobs]
        self._jobs = dict(jobs)
        self._store = Store(folder)
        if not resume:  # Or resuming this run later would mix old results with new.
            for key in self._jobs:
                self._store.forget(key)
        saved = ((key, self._store.load(key)) for key in self._jobs)
        self._outcomes = {key: outcome for key, outcome in saved if outcome is not None}

    @property
    def progress(self) -> tuple[int, int]:
        return len(self._outcomes), len(self._jobs)

    def run(self, engine: Engine, show_progress: Callable[[int, int], None]) -> None:
        def finished(key: str, outcome: Outcome) -> None:
            self._store.save(key, self._jobs[key], outcome)
            self._outcomes[key] = outcome
            show_progress(*self.progress)

        if left := {key: job for key, job in self._jobs.items() if key not in self._outcomes}:
            engine(left, finished)

    def results(self) -> Results:
        """In the grid's order, whatever order the points ended in."""
        return Results(self.plan, [self._outcomes.get(key) for key in self._keys])

    def write(self, results: Results) -> None:
        document = {"format": FORMAT, "simulated": results.simulated, **summary(results)}
        text = json.dumps(document | {"rows": results.records}, indent=1)
        write_text(self.folder / "results.json", text + "\n")
        write_text(self.folder / "results.csv", to_csv(results.records))
        write_text(self.folder / "report.html", render(results))


def summary(results: Results) -> dict[str, Any]:
    """What the JSON says above its rows."""
    return {
        "title": results.plan.title,
        "parameters": {axis.name: axis.values for axis in results.plan.axes},
        "points": results.counts,
        "metric": results.metric,
        "effects": [asdict(effect) for effect in results.effects],
        "remarks": results.remarks,
    }
