"""These run on the simulator; `pytest --musasim hardware` moves them to real devices."""

import numpy as np
import pytest
from pipeline import hand_over, scale

import musasim
from musasim import Fault

VALUES = np.arange(1 << 18, dtype=np.float32)


def test_scale(rank):
    with rank.device().upload(VALUES) as buffer:
        scale(buffer, 3)
        np.testing.assert_array_equal(buffer.read(np.float32), 3 * VALUES)


@pytest.mark.musasim(check_kernels=True)
def test_the_source_of_scale_agrees_with_its_twin(rank):
    """This compiles the source with g++, and runs it on the CPU."""
    with rank.device().upload(VALUES[:1000]) as buffer:  # the last block is not full
        scale(buffer, 3)


def test_scale_stays_fast(rank, time_budget):
    with rank.device().upload(VALUES) as buffer, time_budget(rank, 15e-6):
        scale(buffer, 3)


def test_hand_over(run_ranks):
    results = run_ranks(lambda rank: hand_over(rank, VALUES))
    np.testing.assert_array_equal(results[1], 2 * VALUES)


@pytest.mark.musasim(faults=[Fault("no_dmabuf")])
def test_hand_over_falls_back_to_peer_memory(run_ranks):
    results = run_ranks(lambda rank: hand_over(rank, VALUES))
    np.testing.assert_array_equal(results[1], 2 * VALUES)


@pytest.mark.musasim(faults=[Fault("link_down", at=200e-6, host=1)])
def test_a_dead_link_is_an_error_and_no_hang(run_ranks):
    with pytest.raises(musasim.CompletionError, match="retries exhausted"):
        run_ranks(lambda rank: hand_over(rank, VALUES))
