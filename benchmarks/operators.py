"""Memory-bound operators against PyTorch on one NVIDIA GPU, both replaying captured graphs.

    python benchmarks/operators.py [--compile] [--dtypes float16 float32] [--shape 16384 4096 ...]
    python benchmarks/operators.py --layers

Every output is checked against PyTorch's in float32. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn import functional

import musasim
from musasim.cli.printing import print_table
from musasim.kernel_check.comparison import TOLERANCES
from musasim.ops import from_dlpack, kernels
from musasim.ops.context import EagerContext
from musasim.ops.kernels.expr import Expr, apply, operand
from musasim.ops.tensor import Tensor

K = 8
# A graph goes round several sets of tensors, so that none is still in the cache at its next use.
SETS, LAUNCHES, ROUNDS = 3, 12, 9
MIN_RATIO, MIN_MEAN, MIN_BANDWIDTH = 0.95, 1.4, 0.75


@dataclass(frozen=True)
class Work:
    name: str
    inputs: Sequence[tuple[int, ...] | range]
    """The shape of each random tensor, or the numbers to shuffle."""
    theirs: Callable[..., Any]
    ours: Callable[..., None]
    """Takes a context, the outputs, then the inputs."""
    streams: bool = True
    """Whether it should run near the memory's full bandwidth."""


@dataclass(frozen=True)
class Result:
    work: Work
    nbytes: int
    seconds: dict[str, float]

    def bandwidth(self, who: str) -> float:
        return self.nbytes / self.seconds[who]

    def ratio(self, who: str) -> float:
        return self.seconds[who] / self.seconds["ours"]


def pointwise(formula: Callable[..., Expr]) -> Callable[..., None]:
    def launch(ctx: EagerContext, out: Tensor, *inputs: Tensor) -> None:
        expr = formula(*(operand(number, x.dtype) for number, x in enumerate(inputs)))
        kernels.elementwise(ctx, out, expr.widened(), inputs)

    return launch


def their_top(x: Any) -> Any:
    return tuple(torch.topk(x, K))


def streaming(rows: int, columns: int) -> list[Work]:
    """A plain copy first."""
    x, row = (rows, columns), (columns,)
    return [
        Work("copy", [x], torch.clone, kernels.copy),
        Work("relu", [x], torch.relu, pointwise(partial(apply, "relu"))),
        Work("add a row", [x, row], torch.add, pointwise(partial(apply, "add"))),
        Work("row sums", [x], lambda x: x.sum(1), lambda *a: kernels.reduce(*a, [1], "sum")),
        Work("column sums", [x], lambda x: x.sum(0), lambda *a: kernels.reduce(*a, [0], "sum")),
        Work("softmax", [x], lambda x: x.softmax(1), lambda *a: kernels.softmax(*a, 1)),
        Work(
            "layer norm",
            [x, row, row],
            lambda x, scale, bias: functional.layer_norm(x, row, scale, bias),
            lambda *a: kernels.layer_norm(*a, 1, 1e-5),
        ),
        Work(
            "transpose",
            [x],
            lambda x: x.t().contiguous(),
            lambda ctx, out, x: kernels.copy(ctx, out, kernels.View.of(x).permute((1, 0))),
        ),
        Work("top-8", [x], their_top, lambda *a: kernels.top_k(*a, 1), streams=False),
        Work(
            "gather",
            [x, range(rows)],
            lambda x, rows: x.index_select(0, rows),
            lambda *a: kernels.gather(*a, 0),
            streams=False,
        ),
    ]


def layers(batch: int) -> Iterator[Work]:
    """Steps of BERT-base, ResNet-50 and EfficientNet-B0. Images have their channels last."""
    tokens, row = (batch * 128, 768), (768,)
    yield Work(
        "residual and layer norm",
        [tokens, tokens, row, row],
        lambda x, y, scale, bias: functional.layer_norm(x + y, row, scale, bias),
        lambda ctx, out, x, y, *rows: kernels.layer_norm(ctx, out, x, *rows, 1, 1e-5, residual=y),
    )
    yield Work(
        "bias and GELU",
        [(batch * 128, 3072), (3072,)],
        lambda x, bias: functional.gelu(x + bias),
        pointwise(lambda x, bias: apply("gelu", x + bias)),
    )
    window = {"window": (3, 3), "strides": (2, 2), "dilations": (1, 1), "channels_last": True}
    yield Work(
        "max pool",
        [(batch, 112, 112, 64)],
        lambda x: functional.max_pool2d(x.permute(0, 3, 1, 2), 3, 2, 1).permute(0, 2, 3, 1),
        lambda *a: kernels.pool(*a, "max", starts=(1, 1), ends=(1, 1), **window),
    )
    image, gates = (batch, 28 * 28, 240), (batch, 1, 240)
    yield Work("squeeze", [image], lambda x: x.mean(1), lambda *a: kernels.reduce(*a, [1], "mean"))
    yield Work(
        "excite",
        [image, gates],
        lambda x, gates: x * gates.sigmoid(),
        pointwise(lambda x, gates: x * apply("sigmoid", gates)),
    )


def measure(ctx: EagerContext, work: Work, dtype: str, peers: Sequence[str], sets: int) -> Result:
    """Both sides read the same memory."""
    inputs = [[random(spec, dtype) for spec in work.inputs] for _ in range(sets)]
    expected = work.theirs(*(x.float() if x.is_floating_point() else x for x in inputs[0]))
    expected = expected if isinstance(expected, tuple) else [expected]
    types = [inputs[0][0].dtype if y.is_floating_point() else y.dtype for y in expected]
    outputs = [
        [
            torch.empty(y.shape, dtype=kind, device="cuda")
            for y, kind in zip(expected, types, strict=True)
        ]
        for _ in range(sets)
    ]
    shared = [
        [from_dlpack(ctx.device, x) for x in (*ys, *xs)]
        for ys, xs in zip(outputs, inputs, strict=True)
    ]
    replays = {"ours": our_replay(ctx, work, shared, len(expected))}
    for peer in peers:
        if peer == "compile":
            # Or else it would run eagerly, once it had seen a function at too many shapes.
            torch.compiler.reset()
        function = torch.compile(work.theirs, dynamic=False) if peer == "compile" else work.theirs
        replays[peer] = their_replay(function, inputs)
    rounds = [{who: replay() for who, replay in replays.items()} for _ in range(ROUNDS)]
    # PyTorch orders equal values as it likes, so look up what our indices point at.
    for got in outputs[0]:
        values = got if got.is_floating_point() else inputs[0][0].gather(1, got)
        if not is_close(values, expected[0], TOLERANCES[dtype]):
            sys.exit(f"{work.name} gave wrong values")
    seconds = {who: statistics.median(each[who] for each in rounds) for who in replays}
    return Result(work, sum(each.nbytes for each in shared[0]), seconds)


def random(spec: tuple[int, ...] | range, dtype: str) -> Any:
    if isinstance(spec, range):
        return torch.randperm(len(spec), device="cuda")
    return torch.randn(spec, dtype=getattr(torch, dtype), device="cuda")


def is_close(got: Any, expected: Any, tolerance: float) -> bool:
    limits = torch.finfo(got.dtype)
    slack = tolerance * float(expected.abs().mean()) + limits.smallest_normal * limits.eps
    return bool(torch.allclose(got.float(), expected, tolerance, slack))


def our_replay(
    ctx: EagerContext, work: Work, sets: Sequence[Sequence[Tensor]], outputs: int
) -> Callable[[], float]:
    def launches() -> None:
        for i in range(LAUNCHES):
            work.ours(ctx, *sets[i % len(sets)])

    launches()
    for output in sets[0][:outputs]:
        kernels.fill(ctx, output, 7)
    graph = ctx.stream.capture(launches)
    ctx.stream.synchronize()

    def replay() -> float:
        graph.launch()
        with ctx.stream.record() as start:
            graph.launch()
            with ctx.stream.record() as end:
                return end.seconds_since(start) / LAUNCHES

    return replay


def their_replay(function: Callable[..., Any], sets: Sequence[Any]) -> Callable[[], float]:
    def launches() -> None:
        outputs = [None] * len(sets)
        for i in range(LAUNCHES):
            outputs[i % len(sets)] = function(*sets[i % len(sets)])

    launches()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launches()

    def replay() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000 / LAUNCHES

    return replay


def report(title: str, copy: Result, *results: Result) -> bool:
    """Print a table, and say whether the targets hold."""
    best = max(each.bandwidth(who) for each in (copy, *results) for who in each.seconds)
    ratios = [each.ratio("torch") for each in results]
    shares = [each.bandwidth("ours") / best for each in results]
    rows = []
    for each, ratio, share in zip(results, ratios, shares, strict=True):
        times = (f"{each.seconds[who] * 1e6:.1f}" for who in ("ours", "torch"))
        against_compiled = f"{each.ratio('compile'):.2f}" if "compile" in each.seconds else None
        rows.append((each.work.name, *times, f"{ratio:.2f}", against_compiled, f"{share:.0%}"))
    print(f"\n{title}; the run's best bandwidth is {best / 1e9:.0f} GB/s")
    print_table(["work", ">ours µs", ">PyTorch µs", ">ratio", ">compile ratio", ">bandwidth"], rows)
    mean = statistics.geometric_mean(ratios)
    slowest = min(share for each, share in zip(results, shares, strict=True) if each.work.streams)
    met = min(ratios) >= MIN_RATIO and mean >= MIN_MEAN and slowest >= MIN_BANDWIDTH
    print(f"geometric mean {mean:.2f}; targets {'met' if met else 'MISSED'}", flush=True)
    return met


def report_layers(batch: int, *results: Result) -> bool:
    rows = [
        (
            each.work.name,
            *(f"{t * 1e6:.2f}" for t in each.seconds.values()),
            f"{each.ratio('compile'):.2f}",
        )
        for each in results
    ]
    print(f"\nlayers in float16 at batch {batch}")
    print_table(["work", ">ours µs", ">compiled µs", ">ratio"], rows)
    met = min(each.ratio("compile") for each in results) >= MIN_RATIO
    print(f"targets {'met' if met else 'MISSED'}", flush=True)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true", help="time torch.compile too")
    types = ["float16", "float32"]
    parser.add_argument("--dtypes", nargs="+", default=types, choices=types)
    parser.add_argument(
        "--shape", nargs=2, type=int, action="append", metavar="N", help="repeatable"
    )
    parser.add_argument("--layers", action="store_true", help="time models' steps, from the cache")
    arguments = parser.parse_args()
    peers = ["torch", "compile"] if arguments.compile else ["torch"]
    torch.manual_seed(0)
    met = []
    with musasim.open() as rank, EagerContext(rank.device(0, dialect="cu")) as ctx:
        print(f"{ctx.device}, PyTorch {torch.__version__}; a ratio is their time over ours")
        for shape in arguments.shape or ([] if arguments.layers else [[16384, 4096]]):
            for dtype in arguments.dtypes:
                results = (measure(ctx, work, dtype, peers, SETS) for work in streaming(*shape))
                met.append(report(f"{dtype} {shape}", *results))
        for batch in (1, 32) if arguments.layers else ():
            results = (measure(ctx, work, "float16", ["compile"], 1) for work in layers(batch))
            met.append(report_layers(batch, *results))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
