"""`musasim bench`, and GPU rows in calibration."""

import json
import statistics
from dataclasses import replace

import pytest

import musasim
from musasim.calibration.calibrator import base_for, calibrate
from musasim.calibration.gpu.model import MODEL
from musasim.calibration.validation import run_trial
from musasim.cli.main import main
from musasim.hardware.loader import load_profile
from musasim.health.check.verdicts import check
from musasim.measurements import GpuRow, published, read_text
from musasim.perf.bench import as_row
from musasim.perf.bench.cases import Case, all_cases
from musasim.perf.bench.workloads import time_operator
from tests.support import ROOT

MEASURED = ROOT / "benchmarks"
SOME = ["launch", "copy", "p2p", "relu", "softmax", "max_pool", "linear_gelu", "attention"]
SOME += ["relu_cold", "depthwise_cold"]


def command(capsys, *argv):
    assert main([*map(str, argv), "--json"]) == 0
    return capsys.readouterr().out


def bench(capsys, path, *argv):
    path.write_text(command(capsys, "bench", *argv))
    return json.loads(path.read_text())


def test_validate_predicts_what_the_simulator_runs(capsys, tmp_path):
    document = bench(capsys, tmp_path / "bench.json", *SOME, "--sim", "s5000")
    assert document["simulated"]
    assert all(row["extrapolated"] for row in document["rows"])
    rows = json.loads(command(capsys, "validate", tmp_path / "bench.json"))["rows"]
    assert len(rows) == len(document["rows"]) > 30
    assert max(abs(row["error"]) for row in rows) < 0.15
    assert statistics.median(abs(row["error"]) for row in rows) < 1e-4


def test_calibration_recovers_a_slower_gpu(capsys, tmp_path):
    slower = {"gpu.launch_time": "9 us", "implementation.musasim.memory_efficiency": 0.4}
    changes = [word for pair in slower.items() for word in ("--set", "{}={}".format(*pair))]
    bench(capsys, tmp_path / "bench.json", "launch", "relu", "add", "--sim", "s5000", *changes)
    command(capsys, "calibrate", tmp_path / "bench.json", "-o", tmp_path / "slow.toml")
    profile = load_profile(tmp_path / "slow.toml")
    assert profile.gpu.launch_time == pytest.approx(9e-6, rel=0.01)
    assert profile.implementation["musasim"].memory_efficiency == pytest.approx(0.4, rel=0.02)


def test_an_unknown_benchmark_gets_the_nearest(capsys):
    assert main(["bench", "sofmax", "--sim", "s5000"]) == 1
    assert "Did you mean 'softmax'" in capsys.readouterr().err


def test_a_row_that_says_too_little_has_no_prediction():
    row = GpuRow(gpu="S5000", kind="gemm", shape="8x8x8", metric="time", value=1, unit="us")
    vague = [replace(row, shape=shape) for shape in (None, "8x8", "0x8x8", "large")]
    vague += [replace(row, kind="model"), replace(row, kind="copy", op="h2d_pinned")]
    assert MODEL.predict(load_profile("s5000"), [row, *vague]).count(None) == len(vague)


@pytest.mark.slow
def test_each_published_row_is_predicted_from_the_others():
    trials = MODEL.trials([row for row in published() if isinstance(row, GpuRow)])
    trials = [trial for trial in trials if trial.name == "each row left out"]
    assert not any(row is trial.unseen[0] for trial in trials for row in trial.fitted)
    errors = [abs(found.error) for t in trials for found in run_trial(t) if not found.fitted]
    assert len(errors) > 100
    assert statistics.median(errors) <= 0.10


@pytest.mark.slow
@pytest.mark.parametrize("card", ["h100", "h200"])
def test_a_built_in_profile_still_fits_its_measurements(capsys, card):
    rows = json.loads(command(capsys, "validate", MEASURED / card / "bench.csv"))["rows"]
    ours = [row for row in rows if row["implementation"] == "musasim"]
    assert {(row["profile"], row["fitted"]) for row in ours} == {(card, True)}
    errors = [abs(row["error"]) for row in ours]
    assert statistics.median(errors) < 0.075
    assert statistics.quantiles(errors, n=10)[-1] < 0.26


def test_the_vendors_kernels_are_benchmarked_and_calibrated(capsys, tmp_path):
    slower = "--set", "implementation.blas-attention.matrix_efficiency=0.35"
    rows = bench(capsys, tmp_path / "bench.json", "library", "--sim", "h100", *slower)["rows"]
    assert {row["op"] for row in rows} == {"matmul", "grouped_matmul", "causal", "causal_backward"}
    measured = read_text((tmp_path / "bench.json").read_text(), "bench.json").rows
    fitted = calibrate(measured, load_profile("h100"), assess=False).profile
    assert fitted.implementation["blas-attention"].matrix_efficiency == pytest.approx(
        0.35, rel=0.05
    )
    assert fitted.implementation["musasim"] == load_profile("h100").implementation["musasim"]


def test_the_table_is_read_back_with_its_implementations(capsys):
    assert main(["bench", "add", "causal", "--sim", "h100"]) == 0
    found = read_text(capsys.readouterr().out, "bench.log")
    assert not found.problems
    assert [row.implementation for row in found.rows] == ["musasim"] * 3 + ["library"] * 6


def test_a_calibration_shares_a_value_only_among_the_kernels_that_were_measured():
    cases = [case for case in all_cases() if case.op in ("softmax", "gather")]
    rows, h100 = [as_row(case, 1) for case in cases], load_profile("h100")
    slow = [as_row(c, 2 * p.si) for c, p in zip(cases, MODEL.predict(h100, rows), strict=True)]
    before, after = h100.implementation, calibrate(slow, h100, assess=False).profile.implementation
    assert after["musasim-gather"].memory_efficiency == after["musasim-lines"].memory_efficiency
    assert after["musasim-lines"].latency > before["musasim-lines"].latency
    assert after["musasim-transpose"] == before["musasim-transpose"]


@pytest.mark.parametrize(
    ("op", "slower", "verdict"),
    [
        ("linear_gelu", 1.4, "plausible"),
        ("linear_gelu", 2, "short"),
        ("h2d_pageable", 1.4, "plausible"),
        ("h2d_pinned", 1.4, "short"),
        ("relu", 1.4, "short"),
        ("relu", 1, "healthy"),
    ],
)
def test_check_is_strict_only_where_memory_or_a_link_sets_the_time(op, slower, verdict):
    largest = max((case for case in all_cases() if case.op == op), key=lambda case: case.shape)
    profile = load_profile("h100")
    (expected,) = MODEL.predict(profile, [as_row(largest, 1)])
    (finding,) = check([as_row(largest, slower * expected.si)], profile)
    assert finding.verdict == verdict


@pytest.mark.parametrize(("gpu", "server"), [("H100 80GB HBM3", "h100"), ("NVIDIA B200", "b200")])
def test_rows_between_gpus_start_from_their_own_server(gpu, server):
    launch, peer = (
        replace(as_row(next(case for case in all_cases() if case.kind == kind), 1e-5), gpu=gpu)
        for kind in ("launch", "p2p")
    )
    assert base_for([launch]) == base_for([launch, peer]) == server
    assert calibrate([launch, peer], assess=False).rows == [launch, peer]


def test_narrow_groups_pay_for_whole_cache_lines():
    def reloads_per_operation(groups):
        with musasim.open(sim="h100", timing_only=True) as rank:
            rank.device().weighs_tilings = False  # The halo kernel would win.
            (step,) = time_operator(rank, Case("conv", "grouped", (8, 256, 32, groups), "fp16"), 1)
        return (step.costs[-1].reloads + step.costs[-1].scatter) / (
            8 * 32 * 32 * 256 * 256 // groups
        )

    assert reloads_per_operation(32) > 8 * reloads_per_operation(4)


@pytest.mark.slow
@pytest.mark.parametrize("profile", ["h100", "s5000"])
def test_calibration_weighs_the_ways_that_the_simulator_does(capsys, tmp_path, profile):
    bench(capsys, tmp_path / "bench.json", "gemm", "conv", "--sim", profile)
    rows = json.loads(command(capsys, "validate", tmp_path / "bench.json"))["rows"]
    assert max(abs(row["error"]) for row in rows) < 0.02
