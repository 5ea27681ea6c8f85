"""The published figures that ship with the project."""

from __future__ import annotations

import csv
from dataclasses import replace
from functools import cache
from importlib.resources import files

from musasim.perf.measurements.reading import read_text
from musasim.perf.measurements.rows import Row

_TABLES = ("perftest.csv", "collectives.csv", "gpu.csv")


@cache
def published() -> tuple[Row, ...]:
    """Every figure, with the address at which it was read. The tables number their sources."""
    folder = files("musasim.perf.measurements") / "data"
    urls = dict(csv.reader((folder / "sources.csv").read_text("utf-8").splitlines()))
    return tuple(
        replace(row, source_url=urls[row.source_url or ""])
        for name in _TABLES
        for row in read_text((folder / name).read_text("utf-8"), name).rows
    )
