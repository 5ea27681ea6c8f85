"""What users stored with each release opens, whole."""

import csv
import json
import os
from pathlib import Path

import msgspec
import numpy as np
import pytest

import musasim
from musasim import ops
from musasim.health.accept.results import read_results
from tests.released.support import HERE, RELEASES, block, json_of, of_releases, output_of

CALIBRATED = [(path.parts[-3], path.stem) for path in sorted(HERE.glob("*/profiles/*.csv"))]
PARSED = {
    (release, name): rows
    for release in RELEASES
    for name, rows in json.loads((HERE / release / "parsed_rows.json").read_text()).items()
}
STEP = """import json, sys, musasim
with musasim.open() as rank:
    cost = musasim.Cost(bytes=int(sys.argv[2]) << 20)
    print(json.dumps({"time_us": rank.device().estimate(cost).seconds * 1e6}))
"""


def parameters(profile, capsys):
    return {row["key"]: row for row in json_of(f"profile {profile}", capsys)["rows"]}


@pytest.mark.parametrize(("release", "name"), CALIBRATED)
def test_a_calibrated_profile_predicts_its_rows_within_a_tenth_of_what_it_did(name, capsys):
    stored = list(csv.DictReader(Path(f"profiles/{name}.csv").read_text().splitlines()))
    rows = json_of(f"validate profiles/{name}.csv --sim profiles/{name}.toml", capsys)["rows"]
    expected = [float(row["released"]) for row in stored]
    assert [row["predicted"] for row in rows] == pytest.approx(expected, rel=0.1)
    assert all(row["fitted"] for row in rows)


def test_a_profile_written_by_hand_keeps_its_values_and_their_provenance(capsys):
    found = parameters("profiles/by-hand.toml", capsys)
    stated = {"gpu.memory_bandwidth": 1.2e12, "nic.link_rate": 25e9, "fabric.oversubscription": 1.5}
    assert {key: found[key]["value"] for key in stated} == stated
    assert (found["nic.mtu"]["kind"], found["nic.mtu"]["source"]) == (
        "measured",
        "ibv_devinfo on node7",
    )
    line = "collective all_reduce --nodes 2 -b 1G --implementation vendor --sim"
    assert "SIMULATED" in output_of(f"{line} profiles/by-hand.toml", capsys)


@of_releases("format2")
def test_a_profile_written_by_hand_keeps_its_values_in_every_table(capsys):
    stated = {
        "gpu.fp8_rate": 1.5e15,
        "gpu.sustained_share": 0.7,
        "host.nics": 4,
        "host.stragglers": 1,
        "nic.mtu": 4096,
        "mtlink.domain_gpus": 16,
        "fabric.radix": 128,
        "library.all_reduce.ll_efficiency": 0.3,
        "library.all_reduce.step_time": 2e-6,
        "implementation.ours.memory_efficiency": 0.6,
        "framework.megatron.reserved_memory": 6 << 30,
        "engine.vllm.max_tokens": 2048,
        "pytorch.python_time": 2e-7,
    }
    found = parameters("profiles/by-hand.toml", capsys)
    assert {key: found[key]["value"] for key in stated} == pytest.approx(stated)
    assert len(json_of("profile profiles/by-hand.toml", capsys)["faults"]) == 1


@of_releases("format2")
def test_the_manuals_profile_and_tables(capsys):
    Path("ours.toml").write_text(block("profiles toml 1"))
    assert parameters("ours.toml", capsys)["fabric.oversubscription"]["value"] == 4

    Path("requests.csv").write_text(block("serving csv 1"))
    line = "plan serve qwen3-8b --gpus 1 --sim s5000 --requests requests.csv"
    (row,) = json_of(line, capsys)["rows"]
    assert row["output_tokens_per_s"] / row["requests_per_s"] == pytest.approx((212 + 1024) / 2)

    for name, figures in (
        ("plan csv 1", [21.4, 17.9, 52.1]),
        ("serving csv 2", [190, 31.5, 2400, 44]),
    ):
        Path("jobs.csv").write_text(block(name).replace("my-model/config.json", "qwen3-8b"))
        rows = json_of("validate jobs.csv", capsys)["rows"]
        assert [row["value"] for row in rows if row["predicted"]] == figures


@of_releases("format2")
def test_an_acceptance_run_is_read_whole_and_compared_with(capsys):
    stored = json.loads(Path("reports/day1/results.json").read_text())
    assert json.loads(msgspec.json.encode(read_results("reports/day1"))) == stored
    line = "accept --sim s5000 --nodes 2 --only doctor --compare reports/day1"
    assert "2 not tested" in output_of(line, capsys)


@pytest.mark.parametrize(
    ("line", "path"),
    [
        ("accept --sim s5000 --nodes 2 --only doctor -o {}", "day1"),
        ("collective all_reduce --sim s5000 -g 2 -b 2M --trace {}", "trace.json"),
        ("collective broadcast --sim s5000 -b 1M -J {}", "../rows/nccl_tests.json"),
        ("ib_read_bw --sim s5000 --out_json --out_json_file {}", "../rows/read_lat.json"),
        (
            "plan train qwen3-8b --gpus 8 --seq-len 64 --global-batch 1 --sim h100 --html {}",
            "plan.html",
        ),
        ("selftest ranges --sim s4000 -o {}", "selftest.json"),
        pytest.param(
            "emulate --warp-size 128 --report {} -- true", "emulate.json", marks=pytest.mark.slow
        ),
    ],
)
@of_releases("format2")
def test_a_command_knows_the_releases_output_as_its_own(line, path, capsys):
    os.chdir("reports")
    file = Path(path, "results.json") if Path(path).is_dir() else Path(path)
    stored = file.read_bytes()
    output_of(line.format(path), capsys)
    assert file.read_bytes() != stored


def test_a_profile_that_extends_nothing_has_no_costs_but_those_that_it_states(capsys):
    output_of("ib_write_bw --sim profiles/minimal.toml -n 200 --report_gbits --out_json", capsys)
    rows = json_of("parse perftest_out.json", capsys)["rows"]
    assert 95 < next(row["value"] for row in rows if row["metric"] == "bw_avg") < 100


def test_the_manuals_profile_with_its_fault(capsys):
    Path("ours.toml").write_text(block("profiles toml 1") + block("testing toml 1"))
    assert parameters("ours.toml", capsys)["nic.link_rate"]["value"] == 25e9
    assert len(json_of("profile ours.toml", capsys)["faults"]) == 1


@pytest.mark.parametrize(("release", "name"), PARSED)
def test_results_and_rows_give_every_value_that_they_gave(release, name, capsys):
    os.chdir("rows")
    rows = json_of(f"parse {name}", capsys)["rows"]
    assert len(rows) == len(PARSED[release, name]) > 0
    for row, released in zip(rows, PARSED[release, name], strict=True):
        stated = {key: value for key, value in released.items() if value not in (None, "")}
        assert {key: row.get(key) for key in stated} == stated


@of_releases(*RELEASES)
def test_parsing_runs_again_over_the_releases_rows(capsys):
    output_of("parse rows/write_bw.log -o rows/rows.csv", capsys)
    assert {row["tool"] for row in json_of("parse rows/rows.csv", capsys)["rows"]} == {
        "ib_write_bw"
    }


@of_releases(*RELEASES)
def test_a_sweep_runs_again_in_its_folder_and_keeps_its_columns_and_points(capsys):
    """As the release's manual says, another version of musasim runs the points again."""
    os.chdir("sweeps")
    folder = Path("rates-results")
    released = json.loads((folder / "results.json").read_text())
    points = {path: path.read_bytes() for path in folder.glob("points/*.json")}
    output_of("sweep rates.toml", capsys)
    now = json.loads((folder / "results.json").read_text())
    assert now.keys() >= released.keys() and now["parameters"] == released["parameters"]
    assert now["effects"][0].keys() >= released["effects"][0].keys()
    for row, old in zip(now["rows"], released["rows"], strict=True):
        assert row.keys() >= old.keys()
        assert row["bandwidth"] == pytest.approx(old["bandwidth"], rel=0.1)
    assert {path: path.read_bytes() for path in points} == points


@pytest.mark.slow
@pytest.mark.parametrize(("name", "points"), [("sweep toml 1", 12), ("sweep toml 2", 4)])
def test_the_manuals_sweep_files(name, points, capsys):
    Path("grid.toml").write_text(block(name))
    Path("step.py").write_text(STEP)
    assert [row["status"] for row in json_of("sweep grid.toml", capsys)["rows"]] == ["ok"] * points


@pytest.mark.slow
@of_releases(*RELEASES)
def test_a_tuning_cache_serves_the_same_kernels_and_is_replaced_for_others(monkeypatch):
    monkeypatch.setenv("MUSASIM_CACHE", os.fspath(Path.cwd()))
    (path,) = Path("tuning").iterdir()
    released = json.loads(path.read_text())
    with musasim.open(sim="s5000") as rank:
        rank.device().times_are_real = True
        x = ops.to_device(rank.device(), np.ones((128, 128), np.float16))
        assert (ops.matmul(x, x).numpy() == 128).all()
    now = json.loads(path.read_text())
    assert len(now["choices"]) == 1
    assert now == released or now["kernels"] != released["kernels"]


@pytest.mark.parametrize("algorithm", ["ring", "tree", "direct"])
def test_a_typed_algorithm_wins_over_the_one_that_a_profile_was_fitted_with(algorithm, capsys):
    line = f"collective all_reduce --nodes 2 -b 1G --algorithm {algorithm}"
    (row,) = json_of(f"{line} --sim profiles/two-servers.toml", capsys)["rows"]
    assert row["algorithm"] == algorithm


def test_a_small_buffer_that_climbs_a_tree_has_a_likely_range(capsys):
    line = "collective broadcast --nodes 4 -b 4K --sim profiles/every-operation.toml"
    output = output_of(line, capsys)
    assert "# tree" in output and "Likely range" in output
