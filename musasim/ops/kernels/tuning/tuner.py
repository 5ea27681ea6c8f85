"""Chooses among kernels that do the same job, by timing them once on each kind of device."""

from __future__ import annotations

import functools
import hashlib
import json
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic
from weakref import WeakKeyDictionary

from musasim import files
from musasim.interface.device import Device, DeviceProperties
from musasim.interface.errors import CompileError, OutOfMemoryError, UsageError
from musasim.interface.kernel import Cost
from musasim.ops.context import Choice, Context
from musasim.ops.kernels.source import FOLDER
from musasim.ops.kernels.tuning.history import MAX_SAME_RATIO, Outline, Tuned, nearest
from musasim.ops.kernels.tuning.timing import ROUNDS
from musasim.ops.kernels.tuning.trials import Problem, Trials, Tunable, describe, dry_run

FORMAT = 1
MAX_FILE = 64 << 20
# With fewer operations than this, a launch's fixed cost is all there is to measure...
MIN_TUNED_OPERATIONS = 1 << 19
# ...unless each result takes this many, which the plain kernel does mostly one after another.
MAX_UNTUNED_DEPTH = 512

_weighed: WeakKeyDictionary[Device, dict[object, tuple[str, Choice]]] = WeakKeyDictionary()
"""What each device's model chose, since a network's layers repeat."""


@dataclass(frozen=True)
class Candidate(Generic[Problem]):
    name: str
    queue: Callable[[Context, Problem], None]
    plain: bool = False
    """Whether it uses only what every GPU has. The first such one gives the right answer."""
    rival: bool = False
    """Whether it is another method, which a model of the device can weigh against the first."""
    adapts: bool = False
    """Whether it picks its own kernel for each shape, as a library does."""
    rounds: bool = False
    """Whether it rounds values on the way, so that even whole numbers do not come out exact."""
    unlikely: bool = False
    """Whether it is not worth timing. It may yet have won on a like problem."""


def choose(
    ctx: Context,
    problem: Problem,
    candidates: Sequence[Candidate[Problem]],
    outline: Outline | None = None,
) -> Candidate[Problem]:
    """The fastest that is right: by timing, or by the device's model, or else by their order.

    With an `outline`, a like problem in the context's history spares the compiling and the timing.
    """
    plain = next(candidate for candidate in candidates if candidate.plain)
    if (device := device_to_tune(ctx, problem)) is None:
        return plain
    is_off = os.environ.get("MUSASIM_TUNE") == "0"
    if is_off or not device.times_are_real:
        likely = device.weighs_tilings and not is_off
        first = next(c for c in candidates if c.plain or _compiles(device, problem, c))
        weighed = (c for c in candidates if c.rival or (likely and not c.unlikely))
        return _by_model(ctx, device, problem, [first, *weighed])
    choices, key = _choices(_file_for(device.properties)), describe(problem)
    known = [candidate for candidate in candidates if candidate.name == choices.get(key)]
    if known or len(candidates) == 1:
        best = (known or candidates)[0]
        compiled = frozenset([best.name])
    elif outline and (taken := _taken_over(ctx.history, outline, candidates)):
        return taken
    else:
        try:
            seconds = measure(device, problem, candidates)
        except OutOfMemoryError:
            return plain
        best = min(candidates, key=lambda candidate: seconds[candidate.name])
        compiled = frozenset(name for name, time in seconds.items() if time < math.inf)
        choices.remember(key, best.name)
    if outline:
        ctx.note_tuned(Tuned(outline, best.name, compiled))
    return best


def _by_model(
    ctx: Context, device: Device, problem: Problem, candidates: Sequence[Candidate[Problem]]
) -> Candidate[Problem]:
    by_name = {c.name: c for c in candidates}
    if len(by_name) == 1 or device.estimate(Cost(bytes=0)) is None:
        return candidates[0]
    known, key = _weighed.setdefault(device, {}), (describe(problem), *by_name)
    if key not in known:
        runs = {name: dry_run(device, problem, c.queue) for name, c in by_name.items()}
        ranked = sorted(runs, key=lambda name: _modelled_seconds(device, runs[name].costs))
        best = next(n for n in ranked if by_name[n].plain or _compiles(device, problem, by_name[n]))
        methods = [method for run in runs.values() for method in run.methods]
        known[key] = best, (tuple(runs[best].costs), methods)
    best, choice = known[key]
    ctx.note_methods(*choice)
    return by_name[best]


def _taken_over(
    history: Sequence[Tuned], outline: Outline, candidates: Sequence[Candidate[Problem]]
) -> Candidate[Problem] | None:
    """The nearest problem's winner; from further off, the likeliest of those compiled for it."""
    if (tuned := nearest(history, outline)) is None:
        return None
    is_close = max(outline.ratios(tuned.outline)) <= MAX_SAME_RATIO
    usable = (c for c in candidates if c.name in tuned.compiled)
    return max(
        usable,
        key=lambda c: (is_close and c.name == tuned.best, c.adapts, not c.plain),
        default=None,
    )


def device_to_tune(ctx: Context, problem: Tunable) -> Device | None:
    """None if the problem is too small to matter, or is a constant being folded on the host."""
    device: Device | None = getattr(ctx, "device", None)
    is_deep = problem.operations > MAX_UNTUNED_DEPTH * problem.out.size
    return device if is_deep or problem.operations >= MIN_TUNED_OPERATIONS else None


def measure(
    device: Device, problem: Problem, candidates: Sequence[Candidate[Problem]]
) -> dict[str, float]:
    """Each one's time, on synthetic values: infinite if it is refused, wrong or unlikely."""
    plain = next(candidate for candidate in candidates if candidate.plain)
    with Trials(device, problem) as trials:
        runs = {c.name: trials.record(c.queue) for c in candidates if not c.unlikely}
        # Loading them together compiles them side by side. Failures show again one by one.
        with suppress(CompileError):
            device.load(*(kernel for run in runs.values() for kernel in run.kernels))
        trials.expect(runs[plain.name])
        right = (
            c for c in candidates if c.name in runs and trials.is_right(runs[c.name], c.rounds)
        )
        times = {candidate.name: math.inf for candidate in right}
        # Another process on the card only ever adds time, so they take turns and the least counts.
        for name in [*times] * ROUNDS:
            times[name] = min(times[name], trials.time(runs[name], min(times.values())))
    return {candidate.name: times.get(candidate.name, math.inf) for candidate in candidates}


def _modelled_seconds(device: Device, costs: Sequence[Cost]) -> float:
    return sum(estimate.seconds for estimate in map(device.estimate, costs) if estimate)


def _compiles(device: Device, problem: Problem, candidate: Candidate[Problem]) -> bool:
    try:
        device.load(*dry_run(device, problem, candidate.queue).kernels)
    except CompileError:
        return False
    return True


class _Choices:
    """One device's file. If it is damaged, stale or cannot be written, tuning is done again."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._names = dict(self._read())

    def get(self, key: str) -> str | None:
        return self._names.get(key)

    def remember(self, key: str, name: str) -> None:
        # Other processes may have added to the file since it was read.
        self._names = {**self._names, **dict(self._read()), key: name}
        content = {"format": FORMAT, "kernels": _kernels_digest(), "choices": self._names}
        with suppress(OSError, UsageError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            files.write_text(self._path, json.dumps(content, indent=1) + "\n")

    def _read(self) -> Iterator[tuple[str, str]]:
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            content = json.loads(files.read_text(self._path, MAX_FILE))
            if (content["format"], content["kernels"]) == (FORMAT, _kernels_digest()):
                yield from content["choices"].items()


@functools.cache
def _choices(path: Path) -> _Choices:
    return _Choices(path)


def _file_for(properties: DeviceProperties) -> Path:
    name = f"{properties.name} {properties.arch} {properties.processors}"
    return files.cache_folder("tuning") / f"{re.sub(r'[^A-Za-z0-9]+', '-', name)}.json"


@functools.cache
def _kernels_digest() -> str:
    """Choices hold for the device source that they were timed with."""
    paths = sorted(path for pattern in ("*.mu", "*.h") for path in FOLDER.rglob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:16]
