"""The command line of `musasim collective`, which follows nccl-tests."""

from __future__ import annotations

import argparse
from functools import partial
from pathlib import Path

from musasim import outputs
from musasim.cli.options import add_sim_options, command_parser
from musasim.cli.parser import Output
from musasim.interface.errors import UsageError
from musasim.sizes import parse_size

REDUCTIONS = ("sum", "prod", "max", "min", "avg")
EVERY_ROOT = -1
_RESULTS = outputs.FileKind("nccl-tests' JSON", rb'\{\s*"version": *\d+,\s*"(backend|start_time)"')
LACKED = {
    "-R": ("local_register", 0),
    "-x": ("cta_policy", 0),
    "-D": ("device_implementation", 0),
    "-V": ("device_cta_count", 16),
    "-y": ("stream_null", 0),
    "-M": ("memory", 0),
    "-I": ("per_iter_timing", 0),
    "-K": ("per_iter_skip", 0),
}
"""Those of nccl-tests that hardware takes only at their defaults."""


def _names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(","))


def _root(text: str) -> int:
    try:
        return EVERY_ROOT if text == "all" else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is neither a rank nor all") from None


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except UsageError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def parser() -> argparse.ArgumentParser:
    parser = command_parser("collective", "Time a collective, with nccl-tests' options.")
    add = parser.add_argument
    add(
        "operation",
        metavar="OPERATION",
        help="all_reduce, all_gather, reduce_scatter, broadcast, reduce, alltoall, sendrecv, "
        "dispatch or combine; or a program of nccl-tests, such as all_reduce_perf",
    )
    add("--nodes", type=int, metavar="N", help="servers (1, or the launcher's)")
    add("--gpus-per-node", type=int, metavar="G", help="ranks on each (simulated: all its GPUs)")
    add(
        "--algorithm",
        choices=("ring", "tree", "direct", "hierarchical", "nvls", "pat"),
        help="by default the fastest at each size; nvls and pat are the simulated vendor's",
    )
    add(
        "--implementation",
        choices=("musasim", "vendor"),
        help="ours, or MCCL or NCCL (ours; simulated, the vendor's if the profile describes it)",
    )
    add("--rank-by-rank", action="store_true", help="simulate each rank and its data, not in bulk")

    add = parser.add_argument_group("the network, for the vendor's library and ours").add_argument
    add("--nics", type=_names, default=(), metavar="NAME,NAME", help="use only these NICs")
    add("--gid-index", type=int, metavar="N", help="by default, the port's routable RoCE v2 GID")
    add("--tclass", type=int, metavar="N", help="the traffic class of a lossless RoCE fabric")

    # There, the last of two values counts.
    add = partial(parser.add_argument_group("as in nccl-tests").add_argument, action="store")
    add("-b", "--minbytes", type=_size, metavar="SIZE", help="first size (32M); K is 1024")
    add("-e", "--maxbytes", type=_size, metavar="SIZE", help="last size (32M; or with no step, -b)")
    add("-i", "--stepbytes", type=_size, metavar="SIZE", help="increment (1M)")
    add("-f", "--stepfactor", type=float, metavar="FACTOR", default=1, help="in place of -i")
    add("-g", "--ngpus", type=int, metavar="G", default=1, help="times -t, as --gpus-per-node")
    add("-n", "--iters", type=int, metavar="N", help="timed iterations (20; simulated, 1)")
    add("-m", "--agg_iters", type=int, metavar="N", default=1, help="calls grouped in an iteration")
    add("-w", "--warmup_iters", type=int, metavar="N", help="untimed ones (1; simulated, 0)")
    add(
        "-d",
        "--datatype",
        metavar="TYPE",
        default="float",
        help="such as half or fp8, or all (float)",
    )
    add("-o", "--op", choices=(*REDUCTIONS, "all"), default="sum", help="reduction (sum)")
    add("-r", "--root", type=_root, metavar="RANK", default=0, help="a rank, or all (0)")
    add("-c", "--check", type=int, metavar="N", default=1, help="checks of the values (1)")
    add("-a", "--average", type=int, choices=range(4), help="rank 0, mean, least or greatest time")
    add("-J", "--output_file", type=Output(_RESULTS, Path), metavar="FILE", help="its JSON")
    number = partial(add, type=int, default=0, metavar="N")
    number("-t", "--nthreads", default=1, help="multiplies -g; each GPU has a process")
    number("-z", "--blocking", choices=range(4), help="1 waits and meets, 2 waits, 3 meets untimed")
    number("-G", "--cudagraph", help="capture the iterations, and launch them so many times")
    number("-N", "--run_cycles", default=1, help="repeat the sweep (1); 0 is for ever")
    number("-T", "--timeout", metavar="SECONDS", help="exit 1 when a wait lasts so long")
    number("-u", "--unalign", help="start the buffers so many values late")
    switch = partial(add, type=int, default=0, choices=(0, 1))
    switch("-C", "--report_cputime", help="show the host's time to queue a call")
    switch("-S", "--report_timestamps", help="end each row with the time of day")
    switch("-p", "--parallel_init", help="ranks always start at once")
    for letter, (name, default) in LACKED.items():
        number(letter, f"--{name}", default=default, help=f"on hardware, only {default}")

    add = parser.add_argument_group("dispatch and combine (a size is one token's)").add_argument
    add("--tokens", type=int, metavar="N", help="on each rank (128)")
    add("--top-k", type=int, metavar="K", help="experts for each token (8)")
    add("--experts", type=int, metavar="N", help="in all (about 256, and as many on each rank)")
    add("--skew", type=float, help="Zipf's exponent of the experts' popularity (0)")
    add_sim_options(parser)
    return parser
