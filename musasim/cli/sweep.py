"""`musasim sweep`: a command at every point of a grid."""

from __future__ import annotations

import argparse
import io
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from musasim.checks import require_names, require_range
from musasim.cli.main import COMMANDS, PERFTEST_TOOLS, module_of, split_command
from musasim.cli.options import add_set_option, command_parser
from musasim.cli.parser import Input, Output, Parser
from musasim.cli.printing import BACKEND_LABELS, print_json, print_table, progress
from musasim.interface.errors import UsageError

if TYPE_CHECKING:
    from musasim.sweep.analysis import SweepResults
    from musasim.sweep.jobs import Job
    from musasim.sweep.plan import SweepPlan
    from musasim.sweep.sweep import Engine, Sweep

_MAX_ROWS_SHOWN = 40
_MAX_FAILURES_SHOWN = 5
_PROGRESS_LINES = 10


def main(argv: list[str]) -> int:
    arguments = parser().parse_args(argv)
    from musasim.hardware.loader import parse_set_options
    from musasim.sweep.jobs import jobs_of
    from musasim.sweep.reader import load_plan
    from musasim.sweep.sweep import Sweep, summary

    commands = [*PERFTEST_TOOLS, *(name for name in COMMANDS if name != "sweep")]
    plan = load_plan(arguments.file, commands, arguments.sim, parse_set_options(arguments.set))
    jobs = jobs_of(plan)
    if not plan.is_program:
        _check_options(plan, jobs, commands)
    engine = _engine(arguments, plan)
    folder = arguments.output or Path(f"{arguments.file.stem}-results")
    sweep = Sweep(plan, jobs, folder, resume=not arguments.fresh)
    results = _run(sweep, engine)
    if arguments.json:
        print_json(results.records, simulated=results.simulated, **summary(results))
    else:
        _print_results(results, folder)
    _report_failures(results)
    return 1 if results.failures or results.metric_warning else 0


def parser() -> Parser:
    parser = command_parser(
        "sweep",
        "Run a command at every point of a grid, and write CSV, JSON and an HTML report. "
        "Running it again resumes.",
    )
    add = parser.add_argument
    add("file", type=Input(Path), metavar="FILE.toml")
    add(
        "-o", "--output", type=Output(None, Path), metavar="FOLDER", help="by default, FILE-results"
    )
    add("-j", "--jobs", type=int, metavar="N", help="points at once: one a core, or on hardware 1")
    add("--scheduler", metavar="ADDRESS", help="run on a Dask cluster, as in tcp://head:8786")
    add("--fresh", action="store_true", help="run saved points again too")
    add("--sim", type=Input(), metavar="PROFILE", help="in place of the file's `sim`")
    add_set_option(parser)
    return parser


def _check_options(plan: SweepPlan, jobs: list[Job], commands: list[str]) -> None:
    """Read the command lines as their commands will: enough of them to meet every word."""
    from musasim.hardware.toml import error_context

    seen: set[tuple[str, str]] = set()
    for job in jobs:
        command, options = split_command(job.words)
        if not seen.issuperset(words := [(command, word) for word in job.words]):
            seen.update(words)
            with error_context(plan.path):
                require_names("command", [command], commands)
                _read_options(command, options)


def _read_options(command: str, options: list[str]) -> None:
    from musasim.perf.perftest.errors import PerftestError
    from musasim.perf.perftest.options.getopt import scan

    said = io.StringIO()
    try:
        if command in PERFTEST_TOOLS:
            given = [option for option, _ in scan(command, options) if option]
            for twice in (each for each in given if given.count(each) > 1):
                raise UsageError(f"{command} is given --{twice.name} twice; keep one")
            return
        reader: Parser = module_of(command).parser()
        # Files are named from the sweep's folder, so each point claims its own.
        for action in reader._actions:
            if isinstance(action.type, Input | Output):
                action.type = action.type.convert
        with redirect_stderr(said), redirect_stdout(said):
            (reader.parse_args if command == "emulate" else reader.parse_intermixed_args)(options)
    except PerftestError as error:
        complaint = error.stderr.strip().partition("\n")[0]
        raise UsageError(" ".join([complaint, *getattr(error, "__notes__", ())])) from None
    except SystemExit:
        raise UsageError(said.getvalue().strip().rpartition("\n")[2]) from None


def _engine(arguments: argparse.Namespace, plan: SweepPlan) -> Engine:
    from musasim.sweep.engines import run_locally, run_on_dask, usable_cores

    if arguments.scheduler is not None:
        if arguments.jobs is not None:
            raise UsageError(
                "with --scheduler, the workers' threads set how many points run at once"
            )
        return partial(run_on_dask, address=arguments.scheduler, note=_note)
    at_once = arguments.jobs
    if at_once is None:
        # Points that shared real hardware would measure each other.
        at_once = usable_cores() if plan.has_profile else 1
    require_range("--jobs", at_once, 1, 4096)
    return partial(run_locally, at_once=at_once)


def _run(sweep: Sweep, engine: Engine) -> SweepResults:
    saved, total = sweep.progress
    if saved:
        _note(f"{saved} of {total} points were saved in {sweep.folder}; --fresh runs them again")
    try:
        with _interrupt_on_termination(), progress(sweep.plan.title) as bar:
            bar(saved, total)
            sweep.run(engine, bar if sys.stderr.isatty() else _log_progress)
    except KeyboardInterrupt:
        _note(f"{sweep.progress[0]} of {total} points are saved; run the same command to resume")
        raise
    finally:
        results = sweep.results()
        if sweep.progress[0]:
            sweep.write(results)
    return results


@contextmanager
def _interrupt_on_termination() -> Iterator[None]:
    """A batch system's SIGTERM, or a closed terminal, must end the running points too."""
    signals = [s for s in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(s) == signal.SIG_DFL]
    for each in signals:
        signal.signal(each, signal.default_int_handler)
    try:
        yield
    finally:
        for each in signals:
            signal.signal(each, signal.SIG_DFL)


def _log_progress(done: int, total: int) -> None:
    if done * _PROGRESS_LINES // total > (done - 1) * _PROGRESS_LINES // total:
        _note(f"{done} of {total} points")


def _print_results(results: SweepResults, folder: Path) -> None:
    from musasim.model.uncertainty import explanation
    from musasim.sweep.report import PLOT_ADVICE, described, headline, results_table

    if results.simulated:
        print(BACKEND_LABELS["simulated"])
    if 0 < len(results.samples) <= _MAX_ROWS_SHOWN:
        print_table(*results_table(results))
    if sentence := headline(results):
        print(f"\n{sentence}\nThe baseline is {described(results.baseline)}.")
    for sentence in explanation(results.assumptions):
        print(sentence)
    if results.extrapolation_warning:
        print(results.extrapolation_warning)
    for remark in results.remarks:
        print(remark)
    print(f"Wrote report.html, results.csv and results.json in {folder}")
    if find_spec("matplotlib") is None:
        _note(PLOT_ADVICE)


def _report_failures(results: SweepResults) -> None:
    from musasim.sweep.report import described

    failures = results.failures
    for point, error in failures[:_MAX_FAILURES_SHOWN]:
        _note(f"failed at {described(point)}: {error}")
    if failures:
        _note(f"{len(failures)} of {len(results.points)} points failed; running again retries them")
    if results.metric_warning:
        _note(results.metric_warning)


def _note(message: str) -> None:
    print(f"musasim: {message}", file=sys.stderr)
