"""One point, run as a process of its own, here or on a Dask worker."""

from __future__ import annotations

import hashlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from musasim import __version__
from musasim.files import decode, read_text, write_text
from musasim.hardware.loading import FORMAT as PROFILE_FORMAT
from musasim.hardware.loading import built_in_names, load_profile
from musasim.interface.errors import UsageError
from musasim.perf.measurements.records import TOOLS
from musasim.perf.sweep.output import remarks_in, rows_in
from musasim.perf.sweep.plan import PROFILE_AXIS, Plan, Value, as_text

LARGEST_OUTPUT = 64 << 20
_LARGEST_HASHED_FILE = 16 << 20
_ERROR_TAIL = 2000
_ERROR_LINES = 6
_POLL_SECONDS = 0.1


@dataclass(frozen=True, kw_only=True)
class Job:
    words: tuple[str, ...]
    is_program: bool
    sim: str | None
    overrides: tuple[tuple[str, str], ...]
    folder: str
    timeout: float


class Outcome(msgspec.Struct, frozen=True, kw_only=True):
    rows: list[dict[str, Any]] = []
    simulated: bool = False
    error: str | None = None
    remarks: list[str] = []


def jobs_of(plan: Plan) -> Iterator[tuple[str, Job]]:
    """Each point's job, with a key that changes with whatever could change its result."""
    profile_print, file_print = cache(_profile_print), cache(_file_print)
    for point in plan.points():
        job = _job(plan, point)
        files = [file_print(plan.folder, word.rpartition("=")[2]) for word in job.words]
        profile = job.sim and profile_print(_profile_path(job.sim, plan.folder))
        identity = [__version__, job.words, job.is_program, job.overrides, profile, files]
        yield hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:24], job


def _job(plan: Plan, point: dict[str, Value]) -> Job:
    words = list(plan.words)
    overrides = {key: as_text(value) for key, value in plan.overrides.items()}
    sim = plan.sim
    for axis in plan.axes:
        value = point[axis.name]
        words = [word.replace(f"{{{axis.key}}}", as_text(value)) for word in words]
        if axis.is_profile_key:
            overrides[axis.key] = as_text(value)
        elif axis.key == PROFILE_AXIS:
            sim = as_text(value)
        elif axis.is_option and value is not False:
            words += [axis.key] if value is True else [axis.key, as_text(value)]
    return Job(
        words=tuple(words),
        is_program=plan.is_program,
        sim=sim,
        overrides=tuple(overrides.items()),
        folder=str(plan.folder),
        timeout=plan.timeout,
    )


def _profile_path(sim: str, folder: Path) -> str:
    return sim if sim in built_in_names() else str(folder / os.path.expanduser(sim))  # noqa: PTH111


def _profile_print(sim: str) -> str:
    profile = load_profile(sim)
    return repr((list(profile.parameters()), profile.faults, profile.measured))


def _file_print(folder: Path, word: str) -> str | None:
    """Editing a program or a model must not leave its old results standing."""
    path = folder / word
    with suppress(OSError, ValueError):
        if path.is_file():
            status = path.stat()
            if status.st_size > _LARGEST_HASHED_FILE:
                return f"{status.st_size} {status.st_mtime_ns}"
            return hashlib.sha256(path.read_bytes()).hexdigest()
    return None


def run_job(job: Job, stop: threading.Event | None = None) -> Outcome:
    """Whatever goes wrong becomes the outcome's error."""
    try:
        with tempfile.TemporaryDirectory(prefix="musasim-sweep-") as scratch:
            return _run(job, Path(scratch), stop or threading.Event())
    except (ValueError, OSError) as error:
        return Outcome(error=str(error))


def _run(job: Job, scratch: Path, stop: threading.Event) -> Outcome:
    environment = {key: value for key, value in os.environ.items() if key != "MUSASIM_SIM"}
    results = scratch / "stdout"
    if job.is_program:
        command = _program(job.words)
        if job.sim:
            environment["MUSASIM_SIM"] = _write_profile(job, job.sim, scratch / "sweep.toml")
    else:
        command = [sys.executable, "-m", "musasim", *job.words]
        command += ["--sim", _profile_path(job.sim, Path(job.folder))] if job.sim else []
        command += [word for key, value in job.overrides for word in ("--set", f"{key}={value}")]
        if job.words[0] in TOOLS:
            results = scratch / "results.json"
            command += ["--out_json", f"--out_json_file={results}"]
        else:
            command.append("--json")
    status = _wait(job, command, environment, scratch, stop)
    if status and not (status == 1 and _is_verdict(scratch / "stdout")):
        ending = f"killed by signal {-status}" if status < 0 else f"exit status {status}"
        said = _tail(scratch / "stderr") or _tail(scratch / "stdout")
        said = said.replace(f"{scratch}{os.sep}", "")  # The same wherever the point ran.
        return Outcome(error=f"{ending}: {said}" if said else ending)
    text = read_text(results, LARGEST_OUTPUT)
    rows, simulated = rows_in(text)
    return Outcome(rows=rows, simulated=simulated or job.sim is not None, remarks=remarks_in(text))


def _is_verdict(output: Path) -> bool:
    """A health check exits 1 for what it found, and that is its result."""
    try:
        document = json.loads(read_text(output, LARGEST_OUTPUT))
    except (ValueError, RecursionError):
        return False
    return isinstance(document, dict) and document.get("healthy") is False


def _program(words: tuple[str, ...]) -> list[str]:
    """Python programs get our interpreter, which is sure to have musasim."""
    if words[0] in ("python", "python3"):
        return [sys.executable, *words[1:]]
    return [sys.executable, *words] if words[0].endswith(".py") else list(words)


def _write_profile(job: Job, sim: str, path: Path) -> str:
    base = _profile_path(sim, Path(job.folder))
    load_profile(base, dict(job.overrides))  # So that an error names the key, not this file.
    entries = {"format": PROFILE_FORMAT, "extends": base, **dict(job.overrides)}
    lines = (f"{_toml(key)} = {_toml(value)}\n" for key, value in entries.items())
    write_text(path, "".join(lines))
    return str(path)


def _toml(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _wait(
    job: Job, command: list[str], environment: dict[str, str], scratch: Path, stop: threading.Event
) -> int:
    deadline = time.monotonic() + job.timeout
    with (scratch / "stdout").open("wb") as out, (scratch / "stderr").open("wb") as errors:
        # In its own session, Ctrl-C cannot make a point fail, and its children can be ended.
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=errors,
            env=environment,
            cwd=job.folder if Path(job.folder).is_dir() else scratch,
            start_new_session=True,
        )
        try:
            while not stop.is_set():
                with suppress(subprocess.TimeoutExpired):
                    return process.wait(_POLL_SECONDS)
                if time.monotonic() > deadline:
                    raise UsageError(f"no result in {job.timeout:g} s; raise `timeout`")
                if max(os.fstat(file.fileno()).st_size for file in (out, errors)) > LARGEST_OUTPUT:
                    raise UsageError(f"it printed more than {LARGEST_OUTPUT >> 20} MiB")
            raise UsageError("interrupted")
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def _tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _ERROR_TAIL))
        lines = decode(file.read()).splitlines()
    said = [line for line in lines if not line.startswith("SIMULATED")]
    return "\n".join(said[-_ERROR_LINES:]).strip()
