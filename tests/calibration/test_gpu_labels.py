"""Whether a GPU row is called fitted, unseen or an extrapolation, and what is called measured."""

from dataclasses import replace

import pytest

from musasim.calibration.validation import compare
from musasim.cli.main import main
from musasim.hardware.loader import load_profile
from musasim.health.check.verdicts import check
from musasim.measurements import published, read_text, select
from tests.support import ROOT

H100_FILE = ROOT / "benchmarks/h100/bench.csv"
H100 = read_text(H100_FILE.read_text(), "bench.csv").rows
PRODUCT = next(r for r in H100 if (r.op, r.shape) == ("linear_bias", "2048x256x1024"))


def label(row, profile="h100"):
    (found,) = compare([row], load_profile(profile))
    if found.prediction is None:
        return "no model"
    return "fitted" if found.fitted else "extrapolated" if found.extrapolated else "unseen"


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, "fitted"),
        ({"bytes": None}, "fitted"),
        ({"shape": "777x333x555"}, "unseen"),
        ({"gpu": "NVIDIA H200"}, "extrapolated"),
        ({"dtype": "int8"}, "extrapolated"),
        ({"dtype": None}, "extrapolated"),
        ({"op": "nosuch"}, "extrapolated"),
        ({"dtype": "fp17"}, "no model"),
    ],
)
def test_only_the_very_case_counts_as_fitted(change, expected):
    assert label(replace(PRODUCT, **change)) == expected


@pytest.mark.parametrize("dtype", ["float16", "half", "FP16"])
def test_a_type_has_several_names(dtype):
    usual, other = compare([PRODUCT, replace(PRODUCT, dtype=dtype)], None)
    assert (other.predicted, other.fitted) == (usual.predicted, True)


@pytest.mark.parametrize(
    ("base", "row"), [("h100", PRODUCT), ("s5000", select(published(), "s5000-pr")[0])]
)
def test_changing_a_value_does_not_turn_a_fit_into_a_validation(tmp_path, base, row):
    path = tmp_path / "mine.toml"
    path.write_text(f'format = 1\nextends = "{base}"\n[gpu]\nmiss_latency = "3 us"\n')
    (found,) = compare([row], load_profile(path))
    assert (found.fitted, found.extrapolated) == (True, True)


def test_simulated_rows_are_never_called_measured(capsys, tmp_path):
    rows, profile = str(tmp_path / "rows.json"), tmp_path / "fit.toml"
    assert main(["bench", "launch", "copy", "--sim", "h100", "--json"]) == 0
    (tmp_path / "rows.json").write_text(capsys.readouterr().out)
    assert main(["validate", rows]) == 0
    report = capsys.readouterr().out
    assert "validate nothing" in report
    assert "measured" not in report
    assert main(["calibrate", rows, "-o", str(profile)]) == 0
    assert 'kind = "measured"' not in profile.read_text()
    assert load_profile(profile).measured[0].cases == {
        "kernel_launch": ("",),
        "graph_launch": ("",),
    }


def test_a_negative_extent_is_reported():
    text = "kind,op,shape,metric,value,unit\ngemm,matmul,-4x4x4,time,3,us\n"
    (problem,) = read_text(text, "rows.csv").problems
    assert (problem.line, problem.message) == (2, "a shape of -4x4x4 is impossible")


@pytest.mark.slow
def test_the_card_that_a_profile_comes_from_is_seldom_short():
    verdicts = [finding.verdict for finding in check(H100, None)]
    assert set(verdicts) - {"short"} == {"healthy", "plausible", "better"}
    assert verdicts.count("short") < len(verdicts) / 100
