"""Operators and models run on the simulator, and again on a GPU if this machine has one."""

import pytest

import musasim
from musasim import ops
from tests.contract.conftest import machine_has

BACKENDS = {"simulated": {"sim": "s5000"}, **({"hardware": {}} if machine_has("gpu") else {})}


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    return BACKENDS[request.param]


@pytest.fixture(scope="module")
def rank(backend):
    with musasim.open(**backend) as rank:
        yield rank


@pytest.fixture
def simulated():
    with musasim.open(sim="s5000") as rank:
        yield rank


@pytest.fixture(scope="module")
def run(rank):
    """The outputs of a model, in order."""

    def run(model, inputs, **options):
        with ops.Model(rank, model, **options) as loaded:
            outputs = loaded.run(inputs)
            return [outputs[name] for name in loaded.outputs]

    return run
