"""Kernel functions against NumPy: twins on the simulator, and device source on any GPU here."""

import functools

import numpy as np
import pytest

import musasim
from musasim.ops.context import EagerContext
from musasim.ops.dtypes import is_float


@functools.cache
def backends():
    with musasim.open() as rank:
        try:
            return ["simulated", "hardware"] if rank.devices else ["simulated"]
        except musasim.UnavailableError:
            return ["simulated"]


@pytest.fixture(scope="module", params=backends())
def gpu_options(request):
    return {"sim": "s5000"} if request.param == "simulated" else {}


@pytest.fixture(scope="module")
def gpu_context(gpu_options):
    with musasim.open(**gpu_options) as rank, EagerContext(rank.device(0)) as context:
        yield context


@pytest.fixture(scope="module")
def call(gpu_context):
    """Runs a kernel function on arrays, into a poisoned output shaped like `like`."""

    def call(function, like, *args, **options):
        def on_device(arg):
            if isinstance(arg, list) and any(isinstance(each, np.ndarray) for each in arg):
                return [on_device(each) for each in arg]
            return gpu_context.constant(arg) if isinstance(arg, np.ndarray) else arg

        out = gpu_context.constant(np.full_like(like, 77))
        options = {name: on_device(value) for name, value in options.items()}
        function(gpu_context, out, *map(on_device, args), **options)
        return out.numpy()

    return call


@pytest.fixture(scope="module")
def check(call):
    """Runs a kernel function on arrays, and compares its output with `expected`."""

    def check(function, expected, *args, tolerance=1e-5, **options):
        expected = np.asarray(expected)
        got = call(function, expected, *args, **options)
        if is_float(expected.dtype):
            wide = got.astype(float), expected.astype(float)
            np.testing.assert_allclose(*wide, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(got, expected)

    return check
