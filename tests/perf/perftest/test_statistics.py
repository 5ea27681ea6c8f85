import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from musasim import PingPongResult, StreamResult
from musasim.perf.perftest.statistics import (
    Samples,
    bandwidth_row,
    latency_row,
    peak_rate,
    summarise,
)

GAPS = st.floats(0.01, 50)


@given(st.lists(st.tuples(GAPS, GAPS), min_size=1, max_size=60), st.integers(1, 7))
def test_the_peak_is_the_best_of_all_pairs(steps, signal_every):
    posts = np.cumsum([gap for gap, _ in steps])
    done = np.maximum.accumulate(posts + [delay for _, delay in steps])
    counts = np.unique([*range(signal_every, len(steps), signal_every), len(steps)])
    best = max((count - i) / (done[count - 1] - posts[i]) for count in counts for i in range(count))
    assert peak_rate(posts, done[counts - 1], counts) == pytest.approx(best)


@given(st.lists(st.tuples(GAPS, st.integers(1, 300)), min_size=4, max_size=30))
def test_counted_samples_give_the_figures_of_the_plain_list(runs):
    values, counts = (np.array(column) for column in zip(*runs, strict=True))
    ordered = np.sort(np.repeat(values, counts))
    kept = ordered[:-2]
    mean, spread = summarise(Samples(values, counts))
    assert mean == pytest.approx(kept.mean())
    assert (spread.minimum, spread.maximum) == (ordered[0], ordered[-2])
    assert spread.median == pytest.approx(np.median(kept))
    assert spread.deviation == pytest.approx(kept.std(), abs=1e-9)
    assert spread.p99 == ordered[math.ceil(0.99 * len(kept))]
    assert spread.p999 == ordered[math.ceil(0.999 * len(kept))]


def test_upstreams_deviation_drops_fractions_of_a_microsecond():
    _, spread = summarise(Samples(np.array([1.0, 2.5, 90.0]), np.array([50, 50, 2])))
    assert (spread.deviation, spread.truncated_deviation) == (0.75, 0)


def test_sends_and_writes_are_half_a_round_trip():
    result = PingPongResult(gaps=np.array([8e-6]), counts=np.array([9]), round_trips=10, seconds=1)
    assert latency_row(2, result, halved=True).typical_us == pytest.approx(4)
    assert latency_row(2, result, halved=False).typical_us == pytest.approx(8)


def test_figures_stay_right_over_days():
    week = 7 * 86400
    result = StreamResult(sent=200_000_000 * week, send_seconds=week)
    row = bandwidth_row(256, result, sent=True)
    assert (row.mpps, row.gbps, row.peak_gbps) == (200, pytest.approx(409.6), None)
    mean, spread = summarise(Samples(np.array([3.0, 5.0]), np.array([2**31, 2**31 + 2])))
    assert (mean, spread.median, spread.deviation) == (4, 4, 1)
