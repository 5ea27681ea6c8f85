"""Profiles that have seen only `musasim bench`, against whole models' times on the same card."""

import csv
import statistics

import pytest

import musasim
from benchmarks import predicted_tokens
from musasim import ops
from musasim.calibration.calibrator import calibrate
from musasim.calibration.validation import compare
from musasim.hardware.loader import load_profile
from musasim.measurements import read_text
from musasim.perf.bench.cases import Case
from musasim.perf.bench.workloads import time_operator
from tests.calibration.architectures import graph_and_feeds
from tests.support import ROOT

MEASURED = ROOT / "benchmarks"
REPEATS = 50
MAX_MEAN, MAX_WORST = 0.07, 0.15
each_card = pytest.mark.parametrize("card", ["h100", "h200"])


def microseconds(profile, name, batch, precision="fp16"):
    graph, feeds = graph_and_feeds(name, batch)
    with (
        musasim.open(sim=profile, timing_only=True, checks=False) as rank,
        ops.Model(rank, graph, precision=precision) as model,
    ):
        plan = model.plan(feeds)
        plan.launch()
        return plan.time(REPEATS) * 1e6


def mean_and_worst(profile, measured, precision="fp16"):
    rows = list(csv.DictReader((MEASURED / measured).read_text().splitlines()))
    assert len(rows) == 9
    errors = [
        abs(
            microseconds(profile, row["model"], int(row["batch"]), precision) / float(row["us"]) - 1
        )
        for row in rows
    ]
    return statistics.mean(errors), max(errors)


def step_of(profile, *case):
    with musasim.open(sim=profile, timing_only=True) as rank:
        (step,) = time_operator(rank, Case(*case, "fp16"), 1)
    return step


@pytest.mark.parametrize("profile", ["h100", "h200", "s5000"])
def test_narrow_groups_take_the_halo_kernel_as_on_a_card(profile):
    step = step_of(profile, "conv", "grouped", (32, 128, 56, 32))
    assert [cost.implementation for cost in step.costs] == ["musasim-tiled-halo"]


def test_sampling_takes_longer_than_the_greedy_choice():
    greedy, sampled = (
        step_of("h200", "reduce", f"{how}_token", (128256,)) for how in ("greedy", "sampled")
    )
    assert sampled.seconds > 10 * greedy.seconds


@pytest.mark.slow
@each_card
def test_a_built_in_profile_predicts_the_nine(card):
    mean, worst = mean_and_worst(card, f"{card}/models.csv")
    assert mean <= MAX_MEAN
    assert worst < 0.12


@pytest.mark.slow
@each_card
def test_it_predicts_them_in_float32(card):
    mean, worst = mean_and_worst(card, f"{card}/models-fp32.csv", "fp32")
    assert mean < 0.085
    assert worst <= MAX_WORST


@pytest.mark.slow
@pytest.mark.parametrize(("card", "base"), [("h100", "s5000"), ("h200", "s5000"), ("h200", "h200")])
def test_a_new_calibration_meets_the_targets(card, base):
    benched = read_text((MEASURED / card / "bench.csv").read_text(), "bench.csv").rows
    profile = calibrate(benched, load_profile(base), assess=False).profile
    mean, worst = mean_and_worst(profile, f"{card}/models.csv")
    assert mean <= MAX_MEAN
    assert worst <= MAX_WORST


@pytest.mark.slow
@each_card
def test_decoded_tokens_meet_the_targets(card):
    measured = predicted_tokens.read_times(MEASURED / card / "tokens.csv")
    jobs = [job for job in measured if job.model == "llama-1b"]
    simulated = predicted_tokens.simulated(card, jobs)
    errors = [abs(simulated[job].tpot_us / measured[job].tpot_us - 1) for job in jobs]
    assert statistics.mean(errors) <= MAX_MEAN
    assert max(errors) <= MAX_WORST


@pytest.mark.slow
@each_card
def test_gemms_of_other_llm_sizes_are_within_a_tenth(card):
    rows = read_text((MEASURED / card / "llm-gemms.csv").read_text(), "llm-gemms.csv").rows
    results = compare(rows, load_profile(card))
    assert not any(found.fitted for found in results)
    assert statistics.mean(abs(found.error) for found in results) <= 0.10
