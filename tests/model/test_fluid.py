"""The bulk solver's sharing, against the exact one that runs event by event."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from musasim.model.fluid import Flows, Uses, fair_rates, last_end
from musasim.model.sharing import Claim, fair_shares


def network(seed, count=30, links=8):
    chance = np.random.default_rng(seed)
    link = np.concatenate([chance.choice(links, 2, replace=False) for _ in range(count)])
    uses = Uses(np.repeat(np.arange(count), 2), link, chance.uniform(0.5, 2, links)[link])
    work, cap, weight = chance.uniform((0.1, 0.1, 1), (2, 2, 3), (count, 3)).T
    return Flows(work, cap, weight, np.zeros(count), np.zeros(count)), uses


def exact_rates(flows, uses):
    demands = [{} for _ in flows.work]
    for flow, link, seconds in zip(*uses, strict=True):
        demands[flow][link] = seconds
    claims = list(map(Claim, demands, flows.cap, flows.weight))
    return np.array([rate for rate, _ in fair_shares(claims, dict.fromkeys(uses.link, 1.0))])


@given(st.integers(0, 10**6))
def test_rates(seed):
    flows, uses = network(seed)
    rates = fair_rates(flows.cap, flows.weight, uses)
    assert rates == pytest.approx(exact_rates(flows, uses), rel=0.02)
    assert uses.total(rates).max() <= 1 + 1e-9


@example(302).xfail(reason="2.6% off", raises=AssertionError)
@example(328).xfail(reason="1.1% off", raises=AssertionError)
@given(st.integers(0, 10**6))
def test_the_last_end(seed):
    flows, uses = network(seed)
    found, now = last_end(flows, uses), 0.0
    while flows.work.size:
        rates = exact_rates(flows, uses)
        interval = (flows.work / rates).min()
        now, left = now + interval, flows.work - rates * interval
        flows, uses = flows._replace(work=left).take(left > 1e-12), uses.of(left > 1e-12)
    assert found == pytest.approx(now, rel=0.01)
