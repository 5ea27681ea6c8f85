"""The stages of an acceptance run, in order, within its time budget."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from musasim.hardware.profile import Profile
from musasim.health.accept.collectives import Halving, all_reduce
from musasim.health.accept.comparison import compare
from musasim.health.accept.gpu_bench import GpuReading, gpu_counters, sizes_for, soak_gpus
from musasim.health.accept.gpus import judge_gpus, modelled_floors
from musasim.health.accept.hosts import examine_host, judge_hosts
from musasim.health.accept.results import Figure, Results, Stage, Status
from musasim.health.counters import Growth, growths
from musasim.health.crew import Crew, Failure, Job, OutOfTimeError
from musasim.health.matrix.cells import Cell, MatrixSettings
from musasim.health.matrix.coordinator import Coordinator, Progress, Report
from musasim.health.matrix.suspects import NEXT_STEPS, Part
from musasim.interface.errors import MusasimError, UnavailableError
from musasim.interface.vendor import RdmaOptions

CHOICES: tuple[Stage, ...] = ("doctor", "gpu", "matrix", "collectives")
_OWN_ALL_REDUCE_BYTES = 1 << 18
_TIMEOUTS_A_HOST = 18
"""For work on one host, which opens every GPU and compiles."""
_SOAK_SLICE_SECONDS = 300.0


@dataclass(frozen=True, kw_only=True)
class AcceptSettings:
    matrix: MatrixSettings
    stages: tuple[Stage, ...] = CHOICES
    soak: float = 0.0
    budget: float = math.inf
    """Seconds, after which no round starts."""
    expect: Profile | None = None


def register_jobs(crew: Crew, settings: AcceptSettings) -> None:
    rank, matrix = crew.rank, settings.matrix
    nics = matrix.nics if rank.values_from != "simulated" else ()
    rdma = RdmaOptions(
        nics=nics, gid_index=matrix.gid_index, traffic_class=matrix.traffic_class or None
    )

    def bench(seconds: float) -> object:
        found = soak_gpus(rank, sizes_for(rank), seconds, rank.backend == "simulated")
        return [asdict(reading) for reading in found]

    crew.handlers |= {
        "the roll call": lambda: rank.host,
        "the doctor": lambda: examine_host(rank),
        "the GPUs' counters": lambda: gpu_counters(rank),
        "the GPU benchmarks": bench,
        "the all-reduce": partial(all_reduce, crew, rdma=rdma, timeout=6 * matrix.timeout),
    }


class Acceptance:
    """Rank 0's part. The first rank of each host speaks for it."""

    def __init__(
        self, crew: Crew, settings: AcceptSettings, results: Results, progress: Progress
    ) -> None:
        self._crew, self._settings = crew, settings
        self._results, self._progress = results, progress
        self._names: dict[int, str] = {}
        self._hosts: dict[int, str] = {}
        self._surveys: dict[str, Any] = {}
        self._reported: set[int] = set()

    def run(self, earlier: Results | None, save: Callable[[Results], None]) -> Results:
        """`save` is called before each stage, so that a run that is killed leaves a report."""
        crew, settings, results = self._crew, self._settings, self._results
        work: dict[Stage, Callable[[], None]] = {
            "hosts": self._roll_call,
            "doctor": self._doctor,
            "gpu": lambda: self._gpus("gpu", 0),
            "matrix": self._matrix,
            "collectives": self._collectives,
            "soak": lambda: self._gpus("soak", settings.soak),
        }
        wanted = {"hosts", *settings.stages, *(["soak"] if settings.soak else [])}
        results.stages = {stage: None for stage in work if stage in wanted}
        end = crew.rank.now() + settings.budget
        for stage in results.stages:
            results.settle()
            save(results)
            start = crew.rank.now()
            try:
                work[stage]()
                results.stages[stage] = crew.rank.now() - start
            except OutOfTimeError:
                results.add(stage, "unfinished", [], "the time budget ran out", "Raise --budget.")
            except MusasimError as error:
                results.add(
                    stage, "unfinished", [], str(error), "To leave a stage out, use --only."
                )
            crew.deadline = end
            self._report_losses()
        # A rank that was idle at the end may have died unnoticed.
        crew.deadline = math.inf
        self._ask(self._names, "the roll call", 1)
        self._report_losses()
        if earlier:
            results.stages["comparison"] = 0.0
            compare(results, earlier, settings.matrix.tolerance)
        results.settle()
        save(results)
        return results

    def _ask(
        self, ranks: Iterable[int], job: str, timeouts: float, *arguments: float
    ) -> dict[int, Any]:
        seconds = timeouts * self._settings.matrix.timeout + sum(arguments)
        answers = self._crew.run(dict.fromkeys(ranks, Job(job, arguments)), seconds)
        return {rank: answers[rank] for rank in sorted(answers) if rank not in self._crew.lost}

    def _ask_hosts(self, stage: Stage, job: str, *arguments: float) -> dict[str, Any]:
        """By host. One that cannot do the job fails, unless none can."""
        answers = self._ask(self._hosts, job, _TIMEOUTS_A_HOST, *arguments)
        failures = {rank: why for rank, why in answers.items() if isinstance(why, Failure)}
        if len(failures) == len(answers):
            raise UnavailableError(f"no host can run {job}: {failures[0]}")
        for rank, why in failures.items():
            part = Part("node", self._hosts[rank])
            self._results.add(stage, "failed", [part], f"{job}: {why}", NEXT_STEPS["node"])
        return {self._hosts[rank]: answers[rank] for rank in answers if rank not in failures}

    def _report_losses(self) -> None:
        for rank, loss in self._crew.lost.items():
            if rank not in self._reported:
                self._reported.add(rank)
                part = Part("node", self._names.get(rank, f"the host of rank {rank}"))
                status: Status = "failed" if loss.is_to_blame else "unfinished"
                fix = "See that rank's output, and its host's kernel log (dmesg)."
                self._results.add("hosts", status, [part], loss.text, fix)

    def _roll_call(self) -> None:
        self._names = self._ask(range(self._crew.rank.size), "the roll call", 6)
        firsts = {host: rank for rank, host in reversed(self._names.items())}
        self._hosts = {rank: host for rank, host in self._names.items() if firsts[host] == rank}
        self._results.hosts = list(self._hosts.values())

    def _doctor(self) -> None:
        self._surveys = self._ask_hosts("doctor", "the doctor")
        judge_hosts(self._results, self._surveys)

    def _gpus(self, stage: Stage, seconds: float) -> None:
        settings, results = self._settings, self._results
        before = self._ask_hosts(stage, "the GPUs' counters")
        worst: dict[str, list[GpuReading]] = {}
        slices = max(math.ceil(seconds / _SOAK_SLICE_SECONDS), 1)
        try:
            for _ in range(slices):
                answers = self._ask_hosts(stage, "the GPU benchmarks", seconds / slices)
                for host, found in answers.items():
                    new = [GpuReading(**reading) for reading in found]
                    for old, reading in zip(worst.setdefault(host, new), new, strict=True):
                        old.take_worst(reading)
        finally:
            expect = settings.expect
            floors = modelled_floors(expect, sizes_for(self._crew.rank)) if expect else {}
            judge_gpus(results, stage, worst, floors, settings.matrix.tolerance)
        after = self._ask_hosts(stage, "the GPUs' counters")
        risen = [g for host in after for g in growths(host, before.get(host, {}), after[host])]
        self._list_counters(f"GPUs' counters that rose ({stage})", risen)
        faults = [(g.host, g.device, str(g)) for g in risen if g.is_fault]
        for host, readings in before.items() if stage == "gpu" else ():
            counts = {gpu: its.get("ecc_uncorrected") for gpu, its in readings.items()}
            text = "uncorrected ECC errors since the driver loaded"
            faults += [(host, gpu, f"{text}: {count}") for gpu, count in counts.items() if count]
        for host, gpu, text in faults:
            fix = "Give the vendor the kernel log (dmesg); reseat or replace this GPU."
            results.add(stage, "failed", [Part("gpu", host, gpu)], text, fix)

    def _list_counters(self, title: str, risen: Iterable[Growth]) -> None:
        by_name = defaultdict(list)
        for growth in risen:
            by_name[growth.counter].append(growth)
        most = {name: max(its, key=lambda growth: growth.amount) for name, its in by_name.items()}
        rows = (
            (name, len(by_name[name]), f"{top.amount:,}", f"{top.host} {top.device}")
            for name, top in most.items()
        )
        self._results.add_table(title, ["counter", ">devices", ">most", "at"], rows)

    def _matrix(self) -> None:
        crew, settings = self._crew, self._settings
        report = Coordinator(crew, settings.matrix, settings.expect, self._progress).run(
            losses=False
        )
        _add_matrix(self._results, report)
        self._list_counters("NICs' counters that rose", report.counters)

    def _collectives(self) -> None:
        crew, results = self._crew, self._results
        results.settle()
        # The ranks of a lone host stand in for hosts.
        ranks = self._names if len(self._hosts) == 1 else self._hosts
        drain = results.drain if len(self._hosts) > 1 else ()
        sound = {
            at: host for at, host in ranks.items() if host not in drain and at not in crew.lost
        }
        if len(sound) < 2:
            results.add("collectives", "note", [], "there are not two sound hosts for a collective")
            return
        surveys = self._surveys or self._ask_hosts("collectives", "the doctor")
        needed = len(sound) if len(self._hosts) == 1 else 1
        by_library = all(_has_library(surveys.get(host), needed) for host in sound.values())
        if not by_library:
            text = "not every host has a GPU and MCCL or NCCL, so musasim's own ran on host memory"
            results.add("collectives", "note", [], text)
        nbytes = sizes_for(crew.rank).all_reduce if by_library else _OWN_ALL_REDUCE_BYTES
        Halving(crew, results, sound, by_library, nbytes, 6 * self._settings.matrix.timeout).run()


def _has_library(survey: Mapping[str, Any] | None, gpus: int) -> bool:
    return bool(survey and survey["has_library"] and survey["gpus"] >= gpus)


def _add_matrix(results: Results, report: Report) -> None:
    for suspect in report.suspects:
        texts = [suspect.evidence] if suspect.evidence else []
        if suspect.cells:
            texts.insert(0, _worst_of(suspect.cells))
        fix = NEXT_STEPS[suspect.parts[0].kind]
        results.add("matrix", "failed", suspect.parts, "; ".join(texts), fix)
    if cells := report.unexplained:
        results.add("matrix", "failed", [Part("fabric")], _worst_of(cells), NEXT_STEPS["fabric"])
    best: dict[str, float] = defaultdict(float)
    for cell in report.cells:
        nic = str(Part("nic", cell.path.sender.host, cell.path.sender.nic))
        best[nic] = max(best[nic], cell.result.gbps)
    results.figures += [Figure("RDMA write", nic, gbps, "Gb/s") for nic, gbps in best.items()]
    for load in report.loads:
        what = "incast, a receiver" if load.receiver else "bisection, a stream"
        results.figures.append(Figure(what, str(load.receiver or load.rail), load.gbps, "Gb/s"))


def _worst_of(cells: Sequence[Cell]) -> str:
    worst = min(cells, key=lambda cell: cell.share)
    found = worst.result.error or f"{worst.result.gbps:.0f} of {worst.expected_gbps:.0f} Gb/s"
    return (
        f"{len(cells)} slow or failed cells; {worst.path.sender} to {worst.path.receiver}: {found}"
    )
