"""`musasim check`: is this number right?"""

from __future__ import annotations

import argparse
import sys
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from musasim import launch
from musasim.cli import common
from musasim.cli.parse import add_fact_options, chosen_rows, refuse_to_overwrite
from musasim.interface.errors import UsageError

if TYPE_CHECKING:
    from musasim.perf.calibration.checking import Finding
    from musasim.perf.measurements import Problem


def _parser() -> argparse.ArgumentParser:
    parser = common.command_parser(
        "check",
        "Put the expected figure, its range and a verdict beside each measurement, with the likely "
        "cause of a shortfall. The exit status is 1 if there is one, or if a run failed.",
    )
    add = parser.add_argument
    add("files", nargs="*", metavar="FILE", help="logs, JSON or CSV; `-` is standard input")
    add("--sim", "--expect", metavar="PROFILE", help="by default, the ceiling of each row's link")
    common.add_set_option(parser)
    add("--tolerance", type=float, metavar="PERCENT", help="15 of a profile, 10 of a ceiling")
    add("--plot", metavar="FILE.svg", help="draw measured against expected; also .png and .pdf")
    add("--strict", action="store_true", help="also exit 1 if any line is left out")
    add_fact_options(parser, selecting=True)
    return parser


def main(argv: list[str]) -> int:
    parser = _parser()
    arguments = parser.parse_intermixed_args(argv)
    if not arguments.files and not arguments.selected:
        parser.error("give a FILE, or a published --dataset")
    if arguments.tolerance is not None and not 0 < arguments.tolerance < 100:
        raise UsageError(
            f"--tolerance is a percentage between 0 and 100, not {arguments.tolerance:g}"
        )

    from musasim.perf.calibration import plotting
    from musasim.perf.calibration.checking import check

    if arguments.plot:
        refuse_to_overwrite(arguments.files, arguments.plot, "--plot")
        plotting.require_plotting(arguments.plot)
    overrides = common.parse_overrides(arguments.set)
    profile = launch.profile_for({"sim": arguments.sim, "overrides": overrides})
    rows, problems = chosen_rows(arguments)
    findings = check(rows, profile, arguments.tolerance and arguments.tolerance / 100)
    if not findings:
        raise UsageError(
            "there is no model of any of these rows. A table without its header needs --tool or "
            "--gpu, a collective across servers --link-rate, and other hardware --sim PROFILE, "
            "which `musasim calibrate` makes"
        )
    verdicts = Counter(finding.verdict for finding in findings)
    simulated = any(row.simulated for row in rows)
    healthy = not verdicts["short"] and not any(p.failed or arguments.strict for p in problems)
    if arguments.json:
        common.print_json(
            (finding.record() for finding in findings),
            simulated=simulated,
            healthy=healthy,
            unjudged=len(rows) - len(findings),
            problems=[problem.record() for problem in problems],
        )
    else:
        if simulated:
            print(common.BACKEND_LABELS["simulated"])
        for _, group in groupby(findings, lambda f: (f.row.dataset, f.expectation.basis)):
            _print_dataset(list(group), placed=bool(arguments.files))
        _print_totals(verdicts, len(rows) - len(findings), problems)
    if arguments.plot and (left_out := plotting.plot(findings, arguments.plot)):
        print(f"{arguments.plot} has no room for {left_out} more tests.", file=sys.stderr)
    return 0 if healthy else 1


def _print_dataset(findings: Sequence[Finding], *, placed: bool) -> None:
    """If `placed`, a row starts with where it was read, which tells one host's from another's."""
    from musasim.perf.calibration.models import describe

    print(f"{findings[0].row.dataset}, against {findings[0].expectation.basis} (a model):\n")
    parts = list(dict.fromkeys(part for finding in findings for part in finding.expectation.split))
    notes: dict[str, int] = {}
    is_one_file = len({finding.row.file for finding in findings}) == 1
    lines = []
    for finding in findings:
        row, expectation = finding.row, finding.expectation
        figures = (row.si, expectation.expected.si, *finding.range)
        measured, expected, low, high = (common.figure(row.in_own_unit(si)) for si in figures)
        said = [*(f"likely cause: {cause}" for cause in finding.causes[:1])]
        said += [*(f"or: {cause}" for cause in finding.causes[1:]), *expectation.remarks]
        lines.append(
            (
                *([row.line if is_one_file else row.place] if placed else []),
                describe(row),
                measured,
                expected + ("*" if finding.extrapolated else ""),
                f"{low} to {high}",
                row.unit,
                "SHORT" if finding.verdict == "short" else finding.verdict,
                expectation.expected.limit,
                *(f"{expectation.split.get(part, 0):.0%}" for part in parts),
                " ".join(f"[{notes.setdefault(note, len(notes) + 1)}]" for note in said),
            )
        )
    titles = ["test", ">measured", ">expected", ">range", "unit", "verdict", "limited by"]
    titles = [">line", *titles] if placed else titles
    common.print_table([*titles, *(f">{part}" for part in parts), "notes"], lines)
    print()
    if any(finding.extrapolated for finding in findings):
        print("*   an extrapolation beyond what the profile was fitted to")
    for note, number in notes.items():
        print(f"[{number}] {note}")
    if notes:
        print()


def _print_totals(verdicts: Counter[str], unjudged: int, problems: Sequence[Problem]) -> None:
    counts = [f"{verdicts['healthy']} healthy", f"{verdicts['short']} short"]
    if verdicts["plausible"]:
        counts.append(f"{verdicts['plausible']} plausible (lower, but healthy hardware gives it)")
    if verdicts["better"]:
        counts.append(f"{verdicts['better']} better than expected")
    if unjudged:
        counts.append(f"{unjudged} not judged (repeats of a result, percentiles, or no model)")
    failures = [problem for problem in problems if problem.failed]
    if left_out := len(problems) - len(failures):
        counts.append(f"{left_out} left out as unreadable or impossible")
    print(", ".join(counts) + ".")
    for failure in failures:
        print(f"FAILED: {failure}")
