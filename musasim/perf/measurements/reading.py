"""From files of any kind that we know to checked rows."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from musasim import files
from musasim.interface.errors import UsageError
from musasim.perf.measurements import lines, tables
from musasim.perf.measurements.bench_log import BenchLog
from musasim.perf.measurements.collective_log import CollectiveLog
from musasim.perf.measurements.documents import find_documents, read_document
from musasim.perf.measurements.failures import Failures
from musasim.perf.measurements.perftest_log import PerftestLog
from musasim.perf.measurements.perftest_run import UNNAMED_GPU
from musasim.perf.measurements.plausible import moved_nothing, objection
from musasim.perf.measurements.rows import (
    CollectiveRow,
    Facts,
    PerftestRow,
    Problem,
    Reading,
    Row,
    by_result,
)

LARGEST_FILE = 64 << 20
MOST_FIGURES = 1_000_000
STANDARD_INPUT = "-"

# Our label, our command line, or the process number and PSN that only simulated runs print.
_SIMULATED = re.compile(
    r"\b(?:SIMULATED|EMULATED)\b|musasim\b.{0,300} --sim[ =]|\bMUSASIM_SIM=\S|\[pid = 0,"
    r"|PSN 0xf1c710"
)
_RESULTS_INSIDE = re.compile(r"#bytes|algbw|test_info|\d \d+ +\d+\.\d\d +\d+\.\d\d")


def read(paths: Iterable[str | os.PathLike[str]], facts: Facts | None = None) -> Reading:
    """Every measurement in these logs, JSON and CSV files; `-` is standard input.

    A line that cannot be read or cannot be true becomes a Problem, for the caller to show.
    A file that cannot be opened, or has nothing like a result in it, raises UsageError.
    """
    reading = Reading()
    for path in paths:
        is_piped = str(path) == STANDARD_INPUT
        text = files.read_text("/dev/stdin" if is_piped else path, LARGEST_FILE)
        reading.entries += read_text(text, "stdin" if is_piped else str(path), facts).entries
    return reading


def read_text(text: str, name: str, facts: Facts | None = None) -> Reading:
    """The same for one file's text."""
    facts = facts or Facts()
    text = lines.without_colour(text)
    raw_lines = text.split("\n")
    if header := tables.find_header(raw_lines, name):
        found = list(tables.read_table(raw_lines, *header, name))
    else:
        found = _read_log(text, raw_lines, name, facts)
    if not found:
        raise UsageError(
            f"{name} holds no results. Give the output of perftest, nccl-tests, mccl-tests or "
            "musasim, or a CSV file with the columns that `musasim parse --help` lists"
        )
    _require_few(found, name)
    return Reading(_checked(found, facts, facts.dataset or Path(name).stem))


def _read_log(text: str, raw_lines: list[str], name: str, facts: Facts) -> list[Row | Problem]:
    from_json: list[Row | Problem] = []
    for document in find_documents(text, name):
        if isinstance(document, Problem):
            from_json.append(document)
        else:
            from_json += read_document(document, name, facts)
            raw_lines[document.lines.start - 1 : document.lines.stop - 1] = [""] * len(
                document.lines
            )
    found: list[Row | Problem] = []
    perftest, collectives = PerftestLog(name, found), CollectiveLog(name, found, facts)
    bench, failures = BenchLog(name, found), Failures(name)
    simulated = False
    for number, raw in enumerate(raw_lines, 1):
        if not raw:
            continue
        for part in lines.unwrapped(raw):
            if len(part) > lines.LONGEST_LINE:
                if _RESULTS_INSIDE.search(part):
                    message = f"longer than the limit of {lines.LONGEST_LINE} characters"
                    found.append(Problem(name, number, f"{message}; put back the line breaks"))
            elif line := lines.cleaned(part):
                simulated = simulated or _SIMULATED.search(line) is not None
                failures.take(number, line)
                if not (bench.take(number, line) or collectives.take(number, line)):
                    perftest.take(number, line)
        _require_few(found, name)
    perftest.finish()
    collectives.finish()
    found = sorted(found + from_json + failures.problems, key=lambda entry: entry.line)
    return [_completed_from_log(entry, facts, simulated) for entry in found]


def _require_few(found: list[Row | Problem], name: str) -> None:
    if len(found) > MOST_FIGURES:
        raise UsageError(f"{name} has more than the limit of {MOST_FIGURES:,} figures; split it")


def _completed_from_log(entry: Row | Problem, facts: Facts, simulated: bool) -> Row | Problem:
    # Our label goes to standard error, so it may land anywhere among the results.
    if simulated and not isinstance(entry, Problem):
        entry = replace(entry, simulated=True)
    if isinstance(entry, PerftestRow) and entry.memory is None and entry.device and not facts.gpu:
        return replace(entry, memory="host")
    return entry


def _checked(found: list[Row | Problem], facts: Facts, dataset: str) -> list[Row | Problem]:
    """If one of a result's figures is impossible, the others are no better."""
    entries: list[Row | Problem] = []
    for group in by_result(found):
        result = [
            each if isinstance(each, Problem) else _with_facts(each, facts, dataset)
            for each in group
        ]
        for entry in result:
            if not isinstance(entry, Problem) and (reason := objection(entry)):
                failed = moved_nothing(entry)
                reason += ": the run moved nothing" if failed else ""
                entries.append(Problem(entry.file, entry.line, reason, entry, failed))
                break
        else:
            entries += result
    return entries


def _with_facts(row: Row, facts: Facts, dataset: str) -> Row:
    offered: dict[str, Any] = {"dataset": dataset}
    if isinstance(row, PerftestRow):
        names: tuple[str, ...] = ("link_gbps", "nic", "transport", "mtu", "tool", "qps")
        offered |= {name: getattr(facts, name) for name in names} | {"memory": facts.gpu}
        if row.memory == UNNAMED_GPU and facts.gpu:
            row = replace(row, memory=None)
    elif isinstance(row, CollectiveRow):
        names = ("gpu", "operation", "nics_per_node")
        offered |= {name: getattr(facts, name) for name in names} | _layout(row, facts)
        offered["nic_gbps"] = facts.link_gbps
    else:
        offered["gpu"] = facts.gpu
    missing = {
        name: value
        for name, value in offered.items()
        if value is not None and getattr(row, name) is None
    }
    return replace(row, **missing) if missing else row


def _layout(row: CollectiveRow, facts: Facts) -> dict[str, int | None]:
    """Any two of ranks, nodes and GPUs a node give the third."""
    nodes, per_node = row.nodes or facts.nodes, row.gpus_per_node or facts.gpus_per_node
    if row.ranks and nodes and not per_node:
        per_node = -(-row.ranks // nodes)
    elif row.ranks and per_node and not nodes:
        nodes, per_node = -(-row.ranks // per_node), min(per_node, row.ranks)
    ranks = nodes * per_node if nodes and per_node else None
    return {"nodes": nodes, "gpus_per_node": per_node, "ranks": ranks}
