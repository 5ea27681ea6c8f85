"""One suite for every backend.

A test asks for the fixture that names what it needs, and gets options for `musasim.run` or
`musasim.open`: once for the simulator, and once for hardware if this machine has that. Naming
hardware in MUSASIM_TEST_HARDWARE (`gpu`, `nic` or both) makes its absence a failure.
"""

import functools
import os
import warnings

import pytest

import musasim

NEEDS = {"any_backend": (), "gpu": ("gpu",), "nic": ("nic",), "gpu_and_nic": ("gpu", "nic")}
# Local processes share a host, so simulated ranks do too.
SIMULATED = {"sim": "s5000", "ranks_per_host": 8}


def count(kind, rank):
    try:
        return len(rank.devices if kind == "gpu" else rank.nics)
    except musasim.UnavailableError:
        return 0


@functools.cache
def machine_has(kind):
    if kind in os.environ.get("MUSASIM_TEST_HARDWARE", ""):
        return True
    with musasim.open() as rank:
        return count(kind, rank) > 0


def pytest_generate_tests(metafunc):
    for fixture, needs in NEEDS.items():
        if fixture in metafunc.fixturenames:
            backends = [pytest.param(SIMULATED, id="simulated")]
            if all(map(machine_has, needs)):
                backends.append(pytest.param({}, id="hardware"))
            metafunc.parametrize(fixture, backends)


def _open_rank(options):
    """Closing the rank frees what a test leaves open."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", musasim.LeakWarning)
        with musasim.open(**options) as rank:
            yield rank


@pytest.fixture
def gpu_rank(gpu):
    yield from _open_rank(gpu)


@pytest.fixture
def device(gpu_rank):
    return gpu_rank.device(0)


@pytest.fixture
def other_device(gpu_rank):
    if len(gpu_rank.devices) < 2:
        pytest.skip("this needs two GPUs")
    return gpu_rank.device(1)


@pytest.fixture
def nic_rank(nic):
    yield from _open_rank(nic)
