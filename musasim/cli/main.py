"""The `musasim` command: finds the subcommand, and turns errors into messages."""

from __future__ import annotations

import errno
import io
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from musasim import __version__, launch, outputs, terminal
from musasim.checks import suggestion
from musasim.hardware import remarks
from musasim.interface.errors import MusasimError, UsageError

PERFTEST_TOOLS = tuple(
    f"ib_{verb}_{test}" for verb in ("send", "write", "read", "atomic") for test in ("bw", "lat")
)


class Command(NamedTuple):
    module: str
    """In this package, with `parser()` and `main(argv)`. It is imported only when it runs."""
    summary: str


COMMANDS = {
    "link": Command(
        "perf.link", "put perftest's eight command names in a folder, for existing scripts"
    ),
    "doctor": Command(
        "health.doctor", "say what this host has, what is wrong with it, and how to fix it"
    ),
    "matrix": Command(
        "health.matrix",
        "measure every GPU and NIC pair, or every pair of hosts, and name the slow one",
    ),
    "accept": Command(
        "health.accept",
        "test a whole cluster, name its bad parts, and write a report for the vendor",
    ),
    "collective": Command(
        "perf.collective",
        "time all_reduce and other collectives, on hardware or 10,000 simulated GPUs",
    ),
    "parse": Command("parse", "read benchmark logs into measurement rows"),
    "check": Command(
        "health.check", "say whether your measurements are healthy, and if not, the likely cause"
    ),
    "calibrate": Command(
        "calibrate", "fit a profile to your measurements, or measure this machine for one"
    ),
    "validate": Command(
        "validate", "show the model's error on published measurements, or on yours"
    ),
    "sweep": Command("sweep", "run a command over a grid of what-ifs, and report on it"),
    "plan train": Command(
        "plan.train", "find the step time, memory and best layout of an LLM's training"
    ),
    "plan serve": Command(
        "plan.serve", "predict an LLM's serving latency and throughput, and find its best layout"
    ),
    "infer": Command("infer", "run an ONNX or .mnn model, and time its operators"),
    "generate": Command("generate", "generate text with a language model, and time its tokens"),
    "bench": Command("perf.bench", "time GPU launches, copies and operators"),
    "profile": Command("profile", "list the hardware profiles, or show one with its provenance"),
    "emulate": Command(
        "emulate", "run any program with stand-ins for the MUSA driver and compiler"
    ),
    "selftest": Command("selftest", "run every kernel on a GPU, and check it against NumPy"),
}
INTERRUPTED = 130
BROKEN_PIPE = 141
# With these, a character that the locale lacks would end the command.
_REFUSING = ("strict", "surrogateescape")
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def usage() -> str:
    lines = [
        "usage: musasim COMMAND [OPTIONS]    (COMMAND --help says more)",
        "",
        "Commands use this machine's hardware; with --sim PROFILE they use a model of it.",
        "",
        "  ib_{send,write,read,atomic}_{bw,lat}",
        f"  {'':<12}perftest's eight benchmarks, with its options and output",
        *(f"  {name:<12}{command.summary}" for name, command in COMMANDS.items()),
    ]
    return "\n".join(lines)


def dispatch(argv: list[str]) -> int:
    if argv[:1] == ["help"] and argv[1:]:
        argv = [*argv[1:], "--help"]
    if not argv or argv[0] in ("-h", "--help", "help"):
        print(usage(), file=sys.stdout if argv else sys.stderr)
        return 0 if argv else 2
    if argv[0].endswith(("_perf", "_perf_mpi")):  # As nccl-tests names its programs.
        argv = ["collective", *argv]
    command, rest = split_command(argv)
    if command in ("-V", "--version"):
        print(f"musasim {__version__}")
        return 0
    launch.check_environment()
    if command in PERFTEST_TOOLS:
        return int(import_module("musasim.cli.perf.perftest").main(command, rest))
    if family := [name for name in COMMANDS if name.startswith(f"{command} ")]:
        if rest[:1] not in (["-h"], ["--help"]):
            raise UsageError(f"{command} needs a second word: give {' or '.join(family)}")
        print("\n".join(f"musasim {name}: {COMMANDS[name].summary}" for name in family))
        return 0
    if command not in COMMANDS:
        hint = suggestion(command, [*COMMANDS, *PERFTEST_TOOLS])
        raise UsageError(f"unknown command {command!r}. {hint}")
    return int(module_of(command).main(rest))


def split_command(words: Sequence[str]) -> tuple[str, list[str]]:
    """A command's name, which may be two words, and its arguments."""
    length = 2 if " ".join(words[:2]) in COMMANDS else 1
    return " ".join(words[:length]), list(words[length:])


def module_of(command: str) -> ModuleType:
    return import_module(f"musasim.cli.{COMMANDS[command].module}")


def main(argv: list[str] | None = None) -> int:
    if argv is None:
        called_as = Path(sys.argv[0]).name
        argv = [called_as, *sys.argv[1:]] if called_as in PERFTEST_TOOLS else sys.argv[1:]
    if sys.stdout is None:  # It was closed, as by `>&-`.
        sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in _REFUSING:
        sys.stdout.reconfigure(errors="backslashreplace")
    if sys.stderr is None:
        sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
    with (
        redirect_stdout(terminal.filtered(sys.stdout)),
        redirect_stderr(terminal.filtered(sys.stderr)),
        outputs.one_command(),
        remarks.as_notes(),
    ):
        return _run(argv)


def _run(argv: list[str]) -> int:
    try:
        status = dispatch(argv)
        sys.stdout.flush()
        return status
    except MusasimError as error:
        # A rank's process also sends its traceback, which is for Python's users.
        notes = (note for note in getattr(error, "__notes__", ()) if "Traceback (most" not in note)
        message = "\n".join([f"musasim: {error}", *notes])
        print(terminal.shortened(message), file=sys.stderr)
        return 1
    except MemoryError:
        print("musasim: out of memory; ask for less, or raise the limit", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("musasim: interrupted", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:
        _discard_output()
        return BROKEN_PIPE
    except OSError as error:
        if error.errno not in _DISK_FULL:
            raise
        _discard_output()
        what = error.filename or "the output"
        print(f"musasim: cannot write {what}: {error.strerror}", file=sys.stderr)
        return 1


def _discard_output() -> None:
    """Python flushes standard output once more as it exits, and would complain."""
    with suppress(OSError):
        sys.stdout.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
