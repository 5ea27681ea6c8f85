"""`musasim emulate`: run a command with the stand-in MUSA toolkit."""

from __future__ import annotations

import argparse
import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from musasim import outputs
from musasim.bridge.run import NODE_VARIABLE, Run
from musasim.bridge.server import Server
from musasim.bridge.torch import advice
from musasim.checks import require_range
from musasim.cli.child import run_child
from musasim.cli.options import add_sim_options, parse_overrides
from musasim.cli.parser import Output, Parser, refuse_idle
from musasim.cli.printing import BACKEND_LABELS
from musasim.emu.cache import ToolkitError
from musasim.emu.card import MAX_SHARED_MEMORY, Card
from musasim.emu.session import Machine, environment, report
from musasim.files import cache_folder, replacing
from musasim.hardware.loader import load_profile
from musasim.hardware.parameters import Gpu
from musasim.interface.errors import MusasimError, UnavailableError, UsageError
from musasim.trace import Trace

MAX_DEVICES = 64
MAX_NODES = 16384
EMULATED_PROFILES = ("s5000", "s4000")


def emulated_cards() -> list[Card]:
    return [_card(load_profile(name).gpu) for name in EMULATED_PROFILES]


def _card(gpu: Gpu) -> Card:
    return Card(
        name=gpu.name,
        arch=gpu.arch,
        warp_size=gpu.warp_size,
        multiprocessors=gpu.processors,
        threads_per_multiprocessor=gpu.threads_per_processor,
        memory_bus_width=gpu.memory_bus_width,
        memory_bandwidth=gpu.memory_bandwidth,
        shared_memory=gpu.shared_memory,
        cache=gpu.cache,
        memory=gpu.memory,
    )


def parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="musasim emulate",
        usage="%(prog)s [OPTIONS] -- COMMAND [ARGUMENT...]",
        description="Run any program with stand-ins for the MUSA driver, runtime and compiler. "
        "Kernels run on the CPU, strictly checked. With --sim the program runs in simulated time;"
        " without it, times mean nothing.",
    )
    add = parser.add_argument
    add("--devices", type=int, default=8, metavar="N", help="how many cards (default: 8)")
    names = {card.warp_size: card.name for card in emulated_cards()}
    which = "; ".join(f"{warp_size}: {name}" for warp_size, name in names.items())
    add("--warp-size", type=int, choices=list(names), default=next(iter(names)), help=which)
    add("--no-dmabuf", action="store_true", help="be a driver that cannot export a dma-buf")
    add("--no-peermem", action="store_true", help="be a host without mt_peermem")
    add(
        "--keep-going",
        action="store_true",
        help="after a kernel's fault return an error code, as hardware does, and do not stop",
    )
    add(
        "--report",
        metavar="FILE",
        type=Output(outputs.EMULATION_REPORT),
        help="write the kernels run and the faults found, as JSON",
    )
    add("--json", action="store_true", help="print the report; COMMAND's output goes to stderr")
    add_sim_options(parser)
    add("--nodes", type=int, default=1, metavar="N", help="servers; MUSASIM_NODE picks a process's")
    add("--timing-only", action="store_true", help="compute no more values than times need")
    add(
        "--as-rank",
        type=int,
        metavar="R",
        help="be one rank of a job on all the GPUs, whose other ranks do the same work",
    )
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def main(argv: list[str]) -> int:
    options = parser()
    arguments = options.parse_args(argv)
    command = arguments.command[arguments.command[:1] == ["--"] :]
    if not command:
        options.error("name a command, as in: musasim emulate -- ./program")
    for word in command:
        outputs.note_input(word)
    if not 0 <= arguments.devices <= MAX_DEVICES:
        options.error(f"--devices takes 0 to {MAX_DEVICES}, not {arguments.devices}")
    machine = Machine(
        cards=emulated_cards(),
        devices=arguments.devices,
        warp_size=arguments.warp_size,
        dma_buf=not arguments.no_dmabuf,
        peer_memory=not arguments.no_peermem,
        keep_going=arguments.keep_going,
    )
    # The report's file is opened first, so that a bad path fails before the command runs.
    with (
        replacing(arguments.report or "/dev/null") as file,
        TemporaryDirectory(prefix="musasim-emulate-", ignore_cleanup_errors=True) as folder,
    ):
        log = Path(folder, "log")
        log.touch()
        run = _simulated_run(arguments, Path(folder))
        machine = _simulated_machine(machine, run) if run else machine
        is_reported = arguments.report or arguments.json
        try:
            variables = environment(machine, cache_folder("emulate"), log if is_reported else None)
        except ToolkitError as error:
            raise UnavailableError(str(error)) from None
        variables["MUSASIM_EMU_SCRATCH"] = folder
        if run:
            status, parts = _simulate(command, variables, run, arguments)
        else:
            status = run_child(command, variables, arguments.json, lambda child: child.wait())
            parts = {}
        text = json.dumps(report(machine, log, status) | parts, indent=1)
        file.write(f"{text}\n".encode())
    if status and (hint := advice(command, is_simulated=run is not None)):
        print(f"musasim: {hint}", file=sys.stderr)
    if arguments.json:
        print(text)
    return status


def _simulated_run(arguments: argparse.Namespace, folder: Path) -> Run | None:
    if not arguments.sim:
        options = ("set", "seed", "trace", "nodes", "timing_only", "as_rank")
        refuse_idle(arguments, "without the simulator (--sim s5000)", *options)
        return None
    of_gpus = ("devices", "warp_size", "no_dmabuf", "no_peermem")
    refuse_idle(arguments, "with --sim, whose profile describes the GPUs (see --set)", *of_gpus)
    profile = load_profile(arguments.sim, parse_overrides(arguments.set))
    require_range("--nodes", arguments.nodes, 1, MAX_NODES)
    require_range("--seed", arguments.seed, 0, 2**64 - 1)
    if arguments.as_rank is not None:
        ranks = arguments.nodes * profile.host.gpus
        require_range(
            f"--as-rank, with --nodes {arguments.nodes},", arguments.as_rank, 0, ranks - 1
        )
    return Run(
        folder,
        profile,
        nodes=arguments.nodes,
        timing_only=arguments.timing_only,
        as_rank=arguments.as_rank,
        seed=arguments.seed,
        tracing=bool(arguments.trace),
    )


def _simulated_machine(machine: Machine, run: Run) -> Machine:
    """The profile's GPU, with the architecture of the MUSA card that has its warp size."""
    gpu = run.profile.gpu
    architectures = {card.warp_size: card.arch for card in machine.cards}
    if gpu.warp_size not in architectures:
        sizes = " or ".join(map(str, architectures))
        raise UsageError(f"the stand-ins need a gpu.warp_size of {sizes}, not {gpu.warp_size}")
    require_range("under emulation, gpu.shared_memory", gpu.shared_memory, 0, MAX_SHARED_MEMORY)
    require_range("under emulation, host.gpus", run.profile.host.gpus, 1, 255)
    return replace(
        machine,
        devices=run.profile.host.gpus,
        warp_size=gpu.warp_size,
        dma_buf=gpu.dmabuf,
        peer_memory=gpu.peer_memory,
        simulated=_card(gpu)._replace(arch=architectures[gpu.warp_size]),
        timing_only=run.timing_only,
    )


def _simulate(
    command: list[str], variables: dict[str, str], run: Run, arguments: argparse.Namespace
) -> tuple[int, dict[str, object]]:
    """The command's exit status, and what the simulation adds to the report."""
    trace = Trace()
    run.node_of(os.environ.get(NODE_VARIABLE))
    ending: dict[str, object] = {}
    with Server(run, trace if run.tracing else None) as server:
        try:
            status = run_child(command, variables | run.publish(), arguments.json, server.serve)
        except MusasimError as error:
            status, ending = 1, {"error": str(error)}
    if arguments.trace:
        run.extend(trace)
        trace.save(arguments.trace)
    texts, keys = run.report()
    if texts or server.was_called:
        print(BACKEND_LABELS["simulated"], *texts, sep="\n", file=sys.stderr)
    if ending:
        print(f"musasim: {ending['error']}", file=sys.stderr)
    settings = {"profile": run.profile.name, "nodes": run.nodes, "seed": run.seed}
    return status, {"simulated": True, **settings, **keys, **ending}
