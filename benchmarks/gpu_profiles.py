"""Fits the built-in NVIDIA profiles, and predicts each GPU's published kernels from the others'.

    python benchmarks/gpu_profiles.py [--write]

`h100` and `h200` are fitted to their `bench.csv`, and the vendor's kernels then to published rows
too. `a100` and `b200` take our kernels from the H100, and the vendor's from their published rows.
`--write` replaces the fitted part of each profile. The exit status is 1 on a missed target.
"""

from __future__ import annotations

import argparse
import statistics
import sys
from collections.abc import Container, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from msgspec import structs

from musasim.calibration.calibrator import _coverage, calibrate
from musasim.calibration.gpu.model import MODEL, without_fits
from musasim.calibration.gpu.parameters import CHIP, COLD, HOST, POWER, with_libraries_like
from musasim.calibration.least_squares import LeastSquares, value_of
from musasim.calibration.row_model import Unknown
from musasim.calibration.validation import compare
from musasim.cli.printing import print_table
from musasim.hardware.loader import load_profile
from musasim.hardware.profile import Profile, Provenance
from musasim.hardware.schema import field_for
from musasim.measurements import GpuRow, published, read_text

HERE = Path(__file__).parent
PROFILES = HERE.parent / "musasim/hardware/profiles/gpus"
MARK = "# benchmarks/gpu_profiles.py writes the rest.\n"
TARGETS = {"gemm": 0.08, "attention": 0.15, "experts": 1.0}
MIN_SHARED_SECONDS = 5e-6
"""Below it, a framework's call of the BLAS takes clearly longer than ours, and its rows decide."""
OPEN = Provenance("assumed", "open")
CLOCKS = {"h100": 1.98, "a100": 1.41, "b200": 1.965}
"""Boost clocks in GHz."""
FITTED = CHIP | COLD | POWER | {key: one for key, one in HOST.items() if key.startswith("gpu.")}


def published_rows(card: str) -> list[GpuRow]:
    rows = (row for row in published() if isinstance(row, GpuRow))
    return [row for row in rows if row.implementation == "library" and MODEL.built_in(row) == card]


def fit(rows: Sequence[GpuRow], base: Profile, source: str) -> Profile:
    result = calibrate(rows, base)
    print(
        f"{base.name}, {source}: {result.error}; cross-validated {result.cross_validated_error}",
        flush=True,
    )
    values = {key: value_of(result.profile, key) for key in result.fitted}
    determined = values.keys() - set(result.undetermined)
    profile = result.profile.with_values(values, OPEN)
    return labelled(profile, MODEL.unknowns(profile, rows), determined, source)


def labelled(
    profile: Profile, unknowns: Sequence[Unknown], keys: Container[str], source: str
) -> Profile:
    """Calls these keys fitted, but for those on a bound. Only fitted values go to other GPUs."""
    values = {
        key: value
        for key, low, high in unknowns
        if key in keys and 1.001 * low < (value := value_of(profile, key)) < high / 1.001
    }
    return profile.with_values(values, Provenance("fitted", source))


def bench_rows(card: str) -> list[GpuRow]:
    """The published rows give attention and grouped GEMMs, with a server's overheads."""
    rows = read_text((HERE / card / "bench.csv").read_text(), "bench.csv").rows
    return [row for row in rows if row.implementation == "musasim" or row.op == "matmul"]


def benched(card: str) -> Profile:
    base = structs.replace(without_fits(load_profile(card), FITTED), measured=())
    return fit(bench_rows(card), base, "bench")


def with_published(profile: Profile) -> Profile:
    """The vendor's GEMMs are fitted again, to both kinds of row. Our kernels stay as they are."""
    rows = published_rows(profile.name)
    gemms = [row for row in rows if row.kind == "gemm"]
    profile = fit([row for row in rows if row.kind != "gemm"], profile, "published")
    ours = (row for row in bench_rows(profile.name) if row.kind == "gemm")
    both = gemms + [row for row in ours if row.si > MIN_SHARED_SECONDS]
    unknowns = [u for u in MODEL.unknowns(profile, both) if ".blas" in u.key or u.key in POWER]
    problem = LeastSquares(MODEL, profile, both, unknowns)
    values = problem.values(problem.solve())
    return labelled(profile.with_values(values, OPEN), unknowns, values, "both")


def like(h100: Profile, card: str) -> Profile:
    """A multiprocessor is taken to do in a cycle what the H100's does."""
    sheet = structs.replace(without_fits(load_profile(card), FITTED), measured=())
    clock = CLOCKS[card] / CLOCKS["h100"]
    width = clock * sheet.gpu.processors / h100.gpu.processors
    values = {}
    for key, value in h100.parameters():
        if key not in h100.provenance or not (key in FITTED or key.startswith("implementation.")):
            continue
        if key.endswith(("reload_rate", "finish_rate", "cache_bandwidth")):
            value *= width
        elif key.startswith("implementation.") and key.endswith(("_time", "latency")):
            value /= clock
        elif key.startswith("implementation.musasim") and key.endswith("matrix_efficiency"):
            value = min(1, value * width * h100.gpu.fp16_rate / sheet.gpu.fp16_rate)
        elif key.startswith("gpu.pinned") and card == "a100":
            value /= 2  # PCIe 4
        values[key] = value
    return sheet.with_values(values, Provenance("assumed", "like-h100"))


def write(profile: Profile) -> None:
    path, table = PROFILES / f"{profile.name}.toml", "gpu"
    lines = [path.read_text().partition(MARK)[0] + MARK.strip()]
    lines.append('weighs_tilings = { value = true, kind = "assumed", source = "tuned" }')
    for key, value in profile.parameters():
        if key not in profile.provenance or not (key in FITTED or key.startswith("implementation")):
            continue
        section, _, name = key.rpartition(".")
        lines += [f"\n[{section}]"] * (section != table)
        table, (kind, source) = section, structs.astuple(profile.origin(key))
        if source not in ("bench", "published", "both", "open", "like-h100"):
            source = "shared" if "shared" in source else "guess"
        text = field_for(key).format(float(f"{value:.4g}"))
        lines.append(f'{name} = {{ value = "{text}", kind = "{kind}", source = "{source}" }}')
    benchmarks = bench_rows(profile.name) if (HERE / profile.name).is_dir() else []
    for known in _coverage(MODEL, benchmarks + published_rows(profile.name)):
        lines.append(f'\n[[measured]]\nwhat = "{known.what}"\nbytes = {list(known.bytes)}')
        lines.append("[measured.cases]")
        lines += [
            f'"{op}" = {list(shapes)}'.replace("'", '"') for op, shapes in known.cases.items()
        ]
    path.write_text("\n".join(lines) + "\n")


def report(title: str, profiles: dict[str, Profile]) -> bool:
    """Whether the targets hold over all the GPUs."""
    errors = {
        card: [(c.row.kind, abs(c.error)) for c in compare(published_rows(card), profile)]
        for card, profile in profiles.items()
    }
    errors["all"] = [each for some in errors.values() for each in some]
    medians = {
        card: {kind: statistics.median(e for k, e in some if k == kind) for kind in TARGETS}
        for card, some in errors.items()
    }
    print(f"\nMedian error, {title}")
    rows = [[card, *(f"{e:.1%}" for e in each.values())] for card, each in medians.items()]
    print_table(["GPU", *(f">{kind}" for kind in TARGETS)], rows)
    return all(medians["all"][kind] <= most for kind, most in TARGETS.items())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    with ProcessPoolExecutor(2) as pool:
        h100, h200 = pool.map(benched, ("h100", "h200"))
    fits = {"h100": with_published(h100), "h200": with_published(h200)}
    for card in ("a100", "b200"):
        fits[card] = fit(published_rows(card), like(h100, card), "published")
    if arguments.write:
        for profile in fits.values():
            write(profile)

    def left_out(*together: str) -> dict[str, Profile]:
        return {
            card: with_libraries_like(
                profile,
                [p for name, p in fits.items() if name != card and not {name, card} <= {*together}],
            )
            for card, profile in fits.items()
        }

    report("as built in", fits)
    met = report("each GPU left out", left_out())
    report("the H100 and H200 left out together", left_out("h100", "h200"))
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
