"""`musasim collective`: nccl-tests' options, on hardware or a simulated cluster."""

from __future__ import annotations

import argparse
import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from musasim import dtypes
from musasim.checks import require_range
from musasim.cli.options import launch_options
from musasim.cli.parser import refuse_idle
from musasim.cli.perf.collective_parser import EVERY_ROOT, LACKED, REDUCTIONS, parser
from musasim.hardware.remarks import remark
from musasim.interface.errors import UsageError

if TYPE_CHECKING:
    from musasim.perf.collective.options import BenchmarkOptions

_DEFAULT_SIZES = {"dispatch": 7408, "combine": 14336}
_ROUTING = ("tokens", "top_k", "experts", "skew")
_MAX_SIMULATED_ROWS = 10**6


def main(argv: list[str]) -> int:
    arguments = parser().parse_args(argv)
    from musasim import launch
    from musasim.cli.perf.collective_output import Json, Table, WithResultsFile
    from musasim.collectives.task import MOE, operation_for
    from musasim.perf.collective import benchmark
    from musasim.perf.collective.bulk import BulkBenchmark
    from musasim.perf.collective.ranges import likely_ranges

    operation = operation_for(Path(arguments.operation).name.removesuffix("_mpi"))
    _refuse_idle_options(arguments, operation)
    profile = launch.profile_for(launch_options(arguments, seeds_data=operation in MOE))
    # A library on ranks is timed as on hardware, so that one wait for its stream counts for little.
    is_queued = arguments.rank_by_rank and arguments.implementation == "vendor"
    repeats_itself = profile is not None and not is_queued
    options = _options(arguments, operation, simulated=repeats_itself)
    nodes, per_node = arguments.nodes, _gpus_per_node(arguments)
    require_range("--nodes", 1 if nodes is None else nodes, 1, 2**31)
    vendor = arguments.implementation and arguments.implementation == "vendor"
    if vendor and options.algorithm and (profile is None or arguments.rank_by_rank):
        raise UsageError("on ranks, the vendor's library picks its own algorithm; drop --algorithm")

    bulk = None
    if profile is None:
        options = _for_implementation(arguments, options, vendor=bool(vendor))
        _refuse_on_hardware(arguments, options, vendor=bool(vendor))
    else:
        refuse_idle(arguments, "on the simulator, which has no traffic classes", "tclass")
        if not arguments.rank_by_rank:
            refuse_idle(arguments, "in bulk, without --rank-by-rank", "nics", "gid_index")
        cluster = profile, nodes or 1, per_node or profile.host.gpus
        bulk = BulkBenchmark(
            options, *cluster, vendor=bool(vendor) if arguments.rank_by_rank else vendor
        )
        options = _for_implementation(arguments, options, vendor=bulk.vendor)
        options = _for_simulation(arguments, options, cluster[1] * cluster[2], vendor=bulk.vendor)
        bulk.options = options
        benchmark.remark_on(options, bulk.topology, vendor=bulk.vendor)

    cpu_time, timestamps = bool(arguments.report_cputime), bool(arguments.report_timestamps)
    shown = (
        Json(options)
        if arguments.json
        else Table(options, cpu_time=cpu_time, timestamps=timestamps)
    )
    path = arguments.output_file
    output = WithResultsFile(shown, path, cpu_time=cpu_time) if path else shown
    if bulk is None:
        return int(not benchmark.on_hardware(options, nodes, per_node, output, vendor=bool(vendor)))
    shown.ranges = partial(likely_ranges, bulk)
    if not arguments.rank_by_rank:
        bulk.run(output, arguments.trace)
        return 0
    right = benchmark.on_simulated_ranks(
        options, *cluster, output, arguments.trace, vendor=bulk.vendor
    )
    return int(not right)


def _gpus_per_node(arguments: argparse.Namespace) -> int | None:
    per_node: int | None = arguments.gpus_per_node
    for option in ("gpus_per_node", "ngpus", "nthreads"):
        if name := arguments.changed.get(option):
            require_range(name, getattr(arguments, option), 1, 2**15)
    if arguments.nthreads > 1 or arguments.parallel_init:
        remark("each GPU has a process, in place of a thread, and they all start at once")
    each_process: int = arguments.ngpus * arguments.nthreads
    if (per_node or 0) % each_process:
        raise UsageError(
            f"-t times -g, {each_process}, contradicts --gpus-per-node {per_node}; give one"
        )
    return per_node or (each_process if each_process > 1 else None)


def _for_implementation(
    arguments: argparse.Namespace, options: BenchmarkOptions, *, vendor: bool
) -> BenchmarkOptions:
    from musasim.collectives.task import REDUCING

    if options.reductions:
        remark("-o all leaves out nccl-tests' mulsum")
    if vendor:
        return options
    if arguments.blocking or options.aggregated > 1:
        remark("musasim's own collectives run singly and always block, as with -z 3")
        options = replace(options, blocking=3)
    if options.dtypes and options.operation in REDUCING:
        remark("-d all leaves out FP8, which only the vendor's library reduces")
        return replace(options, dtypes=tuple(t for t in options.dtypes if not t.startswith("f8")))
    return options


def _refuse_on_hardware(
    arguments: argparse.Namespace, options: BenchmarkOptions, *, vendor: bool
) -> None:
    if arguments.rank_by_rank:
        raise UsageError("--rank-by-rank needs the simulator; add --sim s5000")
    for name, default in LACKED.values():
        if option := arguments.changed.get(name):
            raise UsageError(f"on hardware, musasim has {option} only at its default, {default}")
    if options.graph_launches and not vendor:
        raise UsageError("a graph (-G) holds only the library's calls; add --implementation vendor")
    if not options.cycles and (arguments.json or arguments.output_file):
        raise UsageError("-N 0 never ends, so it would write no JSON; give a number of cycles")


def _for_simulation(
    arguments: argparse.Namespace, options: BenchmarkOptions, ranks: int, *, vendor: bool
) -> BenchmarkOptions:
    on_ranks = arguments.rank_by_rank
    idle = [name for name, _ in LACKED.values()]
    idle += ["timeout", *["unalign"] * (vendor or not on_ranks)]
    idle += ["cudagraph"] * (not (vendor and on_ranks))
    for name in idle:
        if option := arguments.changed.get(name):
            remark(f"{option} has no effect on the times of this simulation")
    if not (vendor or on_ranks) and "avg" in (options.reduction, *options.reductions):
        remark("in bulk, avg takes the time of sum, without its last division")
    if not options.cycles:
        remark("a simulation would repeat itself for ever, so -N 0 runs one cycle")
    options = replace(options, timeout=0, cycles=options.cycles or 1)
    factors = len(options.dtypes), len(options.reductions), ranks * options.every_root
    rows = math.prod(filter(None, (len(options.sizes), options.cycles, *factors)))
    require_range("the number of simulated rows", rows, 1, _MAX_SIMULATED_ROWS)
    return options


def _refuse_idle_options(arguments: argparse.Namespace, operation: str) -> None:
    from musasim.collectives.task import MOE, REDUCING, ROOTED

    if operation not in MOE:
        refuse_idle(arguments, f"on {operation}, only on dispatch and combine", *_ROUTING)
    for name, applies, why in (
        ("datatype", operation not in MOE, "whose tokens are bytes"),
        ("op", operation in REDUCING, "which reduces nothing"),
        ("root", operation in ROOTED, "which has no root"),
    ):
        if not applies and getattr(arguments, name) in ("all", EVERY_ROOT):
            # A script gives every operation the same line.
            remark(f"{arguments.changed[name]} has no effect on {operation}, {why}")
        elif not applies:
            refuse_idle(arguments, f"on {operation}, {why}", name)
    if arguments.stepfactor > 1 and arguments.stepbytes:
        refuse_idle(arguments, "beside -f", "stepbytes")
    if arguments.json:
        refuse_idle(arguments, "with --json", "report_timestamps")


def _options(arguments: argparse.Namespace, operation: str, *, simulated: bool) -> BenchmarkOptions:
    from musasim.collectives.expert_routing import Routing
    from musasim.collectives.task import MOE, REDUCING, ROOTED
    from musasim.interface.vendor import RdmaOptions
    from musasim.perf.collective.options import TYPES, BenchmarkOptions, size_range

    usual = _DEFAULT_SIZES.get(operation, 32 << 20)
    first, last = arguments.minbytes, arguments.maxbytes
    first = min(usual, usual if last is None else last) if first is None else first
    if last is None:
        last = max(usual, first) if arguments.stepbytes or arguments.stepfactor > 1 else first
    step = 1 << 20 if arguments.stepbytes is None else arguments.stepbytes
    # A simulation has nothing to warm up, and repeats itself.
    iterations, warmups = (1, 0) if simulated else (20, 1)
    iterations = iterations if arguments.iters is None else arguments.iters
    names = {dtypes.find(name): name for name in TYPES}
    dtype = "float" if arguments.datatype == "all" else arguments.datatype
    return BenchmarkOptions(
        operation=operation,
        sizes=size_range(first, last, step, arguments.stepfactor),
        algorithm=arguments.algorithm,
        dtype=names.get(dtypes.find(dtype), dtype),
        dtypes=TYPES if arguments.datatype == "all" and operation not in MOE else (),
        reduction="sum" if arguments.op == "all" else arguments.op,
        reductions=REDUCTIONS if arguments.op == "all" and operation in REDUCING else (),
        root=0 if arguments.root == EVERY_ROOT else arguments.root,
        every_root=arguments.root == EVERY_ROOT and operation in ROOTED,
        routing=Routing(
            **{name: getattr(arguments, name) for name in _ROUTING if name in arguments.changed}
        ),
        seed=arguments.seed,
        iterations=iterations,
        aggregated=arguments.agg_iters,
        blocking=arguments.blocking,
        graph_launches=arguments.cudagraph,
        misalignment=arguments.unalign,
        timeout=arguments.timeout,
        cycles=arguments.run_cycles,
        warmups=warmups if arguments.warmup_iters is None else arguments.warmup_iters,
        checks=arguments.check,
        average=arguments.average,
        rdma=RdmaOptions(
            nics=arguments.nics, gid_index=arguments.gid_index, traffic_class=arguments.tclass
        ),
    )
