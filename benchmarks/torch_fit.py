"""Fits the efficiencies of PyTorch's kernels to the measured operators, and shows their errors.

    musasim emulate --sim h200 --timing-only -- python benchmarks/torch_fit.py

Each measured call is made again on the stand-in, which opens it into the operators that it prices.
"""

import json
import lzma
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
from scipy.optimize import least_squares

from musasim.bridge.torch.timing.operators import work_of
from musasim.hardware.loader import FORMAT, load_profile
from musasim.hardware.parameters import Implementation
from musasim.hardware.schema import field_for
from musasim.model.cache import Misses, miss_share
from musasim.model.kernel import Terms, kernel_times, terms_of

HERE = Path(__file__).parent
PROFILES = HERE.parent / "musasim/hardware/profiles/pytorch"
GAP = 1e-6
"""Between a stream's kernels, which the profiler leaves out: 500 kernels of 1 us took 1 ms."""
FIXED = {"overlap": 3, "tail_loss": 0}
STREAM = {"memory_efficiency": 0.85, "latency": 1e-6}
OWN = STREAM | {"vector_efficiency": 0.95, "depth_time": 4e-7}
LIBRARY = STREAM | {"matrix_efficiency": 0.6}
TILED = LIBRARY | {"tile_time": 1e-6, "tail_loss": 0.3}
ATTENTION = TILED | {"finish_rate": 2e12}
UNFUSED = {"vector_efficiency": 0.6, "tile_time": 1e-6, "depth_time": 1e-8, "latency": 2e-6}
START = {
    "pytorch": OWN | {"reload_rate": 5e12, "overlap": 3},
    "pytorch-foreach": OWN,
    "pytorch-reduce": OWN | {"overlap": 1.5},
    "blas-fp32": UNFUSED | {"memory_efficiency": 0.85, "tail_loss": 0.1},
    "blas-unaligned": LIBRARY,
    "blas-tf32": TILED,
    "blas-tf32-transposed": LIBRARY,
    "blas-tf32-unaligned": LIBRARY,
    "blas-attention-cudnn": ATTENTION,
    "blas-attention-cudnn-backward": ATTENTION,
    "blas-attention-efficient": UNFUSED,
    "blas-attention-efficient-backward": UNFUSED,
    "blas-convolution": TILED,
    "blas-convolution-weights": LIBRARY,
    "blas-convolution-weights-tf32": LIBRARY,
    "blas-convolution-narrow": LIBRARY,
    "blas-convolution-narrow-weights": LIBRARY,
    "blas-convolution-layout": STREAM,
}
"""Each implementation's fitted parameters, with their first guesses."""
UNMEASURED = {
    "blas-attention-flash": {"matrix_efficiency": 0.38, "memory_efficiency": 0.8, "latency": 5e-6},
    "blas-attention-efficient": {"matrix_efficiency": 0.25},
    "blas-attention-efficient-backward": {"matrix_efficiency": 0.25},
}
"""In 16 bits PyTorch takes these only if told to. They were written for an earlier GPU."""


def decoded(value, torch):
    if isinstance(value, dict):
        ((kind, (shape, strides)),) = value.items()
        dtype, _, host = kind.partition(" ")
        options = {"dtype": getattr(torch, dtype), "device": host or "musa"}
        tensor = torch.empty_strided(shape, strides, **options)
        return tensor.zero_() if host else tensor
    if isinstance(value, list):
        return [decoded(each, torch) for each in value]
    if isinstance(value, str) and value.startswith("cuda"):
        return torch.device("musa")
    is_constant = isinstance(value, str) and value.startswith("torch.")
    return getattr(torch, value[6:]) if is_constant else value


def replayed(rows):
    """For each row that the stand-in takes, the calls that it would price."""
    import torch
    import torch_musa  # noqa: F401

    from musasim.bridge.torch.runtime import RUNTIME
    from musasim.bridge.torch.timing.arguments import call_of

    calls = []
    RUNTIME.simulation.price = lambda *call: call_of(RUNTIME.profile.gpu, *call)
    RUNTIME.simulation.launch = lambda call, *_: calls.append(call)
    for row in rows:
        name, args, kwargs, _, tf32 = row["call"]
        if name == "cudnn_batch_norm_backward.default":
            args = [args[1], args[0], *args[2:7], True, args[7], [True] * 3]
        base, overload = name.replace("cudnn_batch", "native_batch").split(".")
        op = getattr(getattr(torch.ops.aten, base), overload)
        calls.clear()
        try:
            op(*decoded(args, torch), **{key: decoded(v, torch) for key, v in kwargs.items()})
        except (RuntimeError, TypeError):
            continue
        if calls:
            yield row, [replace(call, tf32=tf32 or "convolution" in base) for call in calls]


def fitted(profile, measured, launches):
    """Least squares in the logarithms, which a disturbed measurement moves little."""
    keys = [(name, field) for name, fields in START.items() for field in fields]
    first = np.log([START[name][field] for name, field in keys])
    limits = [0 if field.endswith(("efficiency", "loss")) else np.inf for _, field in keys]
    # The profiled steps left the GPU idle too often to reach its power limit.
    chip = msgspec.structs.replace(profile.gpu, sustained_share=1.0)
    costs = [cost for each in launches for cost in each]
    owners = np.repeat(np.arange(len(launches)), [len(each) for each in launches])
    terms = Terms(*np.array([terms_of(chip, cost) for cost in costs], float).T)
    missed = np.array([miss_share(chip, c.bytes) if c.cached else 1.0 for c in costs])
    names, which = np.unique([cost.implementation for cost in costs], return_inverse=True)
    profile = msgspec.structs.replace(
        profile, implementation={k: v for k, v in profile.implementation.items() if k not in START}
    )

    def values(x):
        found = {name: FIXED | UNMEASURED.get(name, {}) for name in START | UNMEASURED}
        for (name, field), value in zip(keys, np.exp(x), strict=True):
            found[name][field] = value
        return found

    def errors(x):
        own = {name: Implementation(**fields) for name, fields in values(x).items()}
        trial = msgspec.structs.replace(profile, implementation=profile.implementation | own)
        table = np.array([msgspec.structs.astuple(trial.implementation_of(n)) for n in names])
        code = Implementation(
            **dict(zip(Implementation.__struct_fields__, table[which].T, strict=True))
        )
        times = kernel_times(chip, code, terms, Misses(missed, missed))
        return np.log(np.bincount(owners, times.latency + times.seconds) / measured)

    weights = np.clip(measured / 20e-6, 0.1, 4) ** 0.5

    def residuals(x):
        return np.concatenate([weights * errors(x), 0.05 * (x - first)])

    x = least_squares(
        residuals, first, bounds=(-np.inf, limits), loss="soft_l1", f_scale=0.1, ftol=1e-4
    ).x
    return {f"implementation.{name}": each for name, each in values(x).items()}, errors(x)


def write(part, tables, kind, source):
    lines = ["# benchmarks/torch_fit.py writes this.", f"format = {FORMAT}", "", "[sources]"]
    lines += [f'fit = "{source}"', 'guess = "a first guess, which the fit did not settle"']
    for table, fields in tables.items():
        lines += ["", f"[{table}]"]
        for field, value in fields.items():
            value = float(f"{value:.3g}")
            text = field_for(f"{table}.{field}").format(value)
            guesses = FIXED | UNMEASURED.get(table.partition(".")[2], {})
            is_open = value in (guesses.get(field), 1)
            origin = '"assumed", source = "guess"' if is_open else f'"{kind}", source = "fit"'
            lines.append(f'{field} = {{ value = "{text}", kind = {origin} }}')
    (PROFILES / f"{part}.toml").write_text("\n".join(lines) + "\n")


def main(replays):
    priced = [
        (row, [cost for call in calls for cost in work_of(call)[0].launches])
        for row, calls in replays
    ]
    rows, launches = zip(*(each for each in priced if each[1]), strict=True)
    measured = np.array([sum(row["us"]) / 1e6 + GAP * len(row["us"]) for row in rows])
    values, errors = fitted(load_profile("h200"), measured, launches)
    write(
        "hopper", values, "fitted", "PyTorch 2.11's operators on an H200: benchmarks/torch_fit.py"
    )
    own = {name: fields for name, fields in values.items() if ".pytorch" in name}
    write("kernels", own, "assumed", "as fitted to PyTorch's operators on an H200")
    names = np.array([row["call"][0] for row in rows])
    for name in sorted(set(names), key=lambda name: -measured[names == name].sum())[:40]:
        own, time = errors[names == name], measured[names == name]
        total = (np.exp(own) * time).sum() / time.sum() - 1
        median = np.median(abs(np.expm1(own)))
        print(f"{name}: {len(own)} calls, median {median:.0%}, sum {total:+.0%}")
    print(f"All {len(rows)}: a median error of {np.median(abs(np.expm1(errors))):.1%}.")
    return rows, errors


if __name__ == "__main__":
    with lzma.open(HERE / "h200/torch-operators.jsonl.xz") as file:
        main(replayed(map(json.loads, file)))
