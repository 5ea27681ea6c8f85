"""The options and output that commands share."""

from __future__ import annotations

import argparse
import json
import math
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from musasim.interface.errors import UsageError

if TYPE_CHECKING:
    from musasim.launch import Options

JSON_FORMAT = 1
BACKEND_LABELS = {
    "simulated": "SIMULATED: these figures come from a model, not from hardware.",
    "emulated": "EMULATED: the GPU is a stand-in on the CPU, so these times mean nothing.",
    "hardware": "Measured on this machine.",
}


def command_parser(name: str, description: str) -> argparse.ArgumentParser:
    """A parser with `--json`. Options match in full, so that a new one never breaks a script."""
    parser = argparse.ArgumentParser(
        prog=f"musasim {name}", description=description, allow_abbrev=False
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object, and no more")
    return parser


def add_set_option(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change one parameter of the profile, as in 'nic.link_rate=100 Gb/s'",
    )


def add_sim_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("simulation")
    group.add_argument(
        "--sim", metavar="PROFILE", help="simulate a built-in profile, such as s5000, or a file"
    )
    add_set_option(group)
    group.add_argument("--seed", type=int, default=0, help="a run repeats exactly for a seed")
    group.add_argument("--trace", metavar="FILE", help="write a timeline that Perfetto opens")


def parse_overrides(assignments: Iterable[str]) -> dict[str, object]:
    overrides: dict[str, object] = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise UsageError(
                f"--set takes KEY=VALUE, as in 'nic.link_rate=100 Gb/s', not {assignment!r}"
            )
        overrides[key.strip()] = value.strip()
    return overrides


def launch_options(arguments: argparse.Namespace) -> Options:
    """What `add_sim_options` collected, ready for `run` or `open`."""
    return {
        "sim": arguments.sim,
        "overrides": parse_overrides(arguments.set),
        "seed": arguments.seed,
        "trace": arguments.trace,
    }


def print_json(rows: Iterable[Mapping[str, object]], *, simulated: bool, **extra: object) -> None:
    document = {"format": JSON_FORMAT, "simulated": simulated, **extra, "rows": list(rows)}
    print(json.dumps(_finite(document), indent=1))


def _finite(value: object) -> object:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def figure(value: float | None) -> str:
    """Two decimals, or more if three digits need them."""
    if value is None or not math.isfinite(value):
        return ""
    return f"{value:.2f}" if abs(value) >= 1 else f"{value:.3g}"


def print_table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A table whose cells stay plain text. A title that starts with `>` is right-aligned."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in titles:
        side = "right" if title.startswith(">") else "left"
        table.add_column(Text(title.removeprefix(">")), justify=side, overflow="fold")  # type: ignore[arg-type]
    for row in rows:
        table.add_row(*(Text("" if cell is None else str(cell)) for cell in row))
    # A pipe has no width to fit, and its reader wants one line a row.
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 10_000
    console = Console(width=width)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


@contextmanager
def progress(what: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on standard error, if that is a terminal. Call the result with (done, total)."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=not sys.stderr.isatty(),
    ) as bar:
        task = bar.add_task(escape(what), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
