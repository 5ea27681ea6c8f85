"""A user's own operator, from the example."""

import runpy

import numpy as np
import pytest

import musasim
from musasim import ops
from musasim.ops.registry import REGISTERED
from tests.ops.onnx_builder import Builder
from tests.support import ROOT

EXAMPLE = str(ROOT / "examples" / "custom_operator.py")
X = np.array([[1, 10, 100]], np.float32)


@pytest.fixture(autouse=True)
def forget_registrations():
    yield
    REGISTERED.clear()


def capped(dtype=np.float32):
    g = Builder()
    doubled = g.MatMul(g.feed(X.astype(dtype)), 2 * np.eye(3, dtype=dtype))
    return g.model(g.Neg(g.SoftCap(doubled, cap=5.0, domain="com.example"))), g.feeds


def test_it_runs_on_tensors(rank):
    soft_cap = runpy.run_path(EXAMPLE)["soft_cap"]
    got = soft_cap(ops.to_device(rank.device(), X), cap=5.0).numpy()
    np.testing.assert_allclose(got, 5 * np.tanh(X / 5), rtol=1e-5)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_model_needs_it_and_then_runs_it(run, precision):
    with pytest.raises(musasim.UnsupportedError, match=r"com\.example\.SoftCap"):
        run(*capped())
    runpy.run_path(EXAMPLE)
    (got,) = run(*capped(), precision=precision)
    np.testing.assert_allclose(got, -5 * np.tanh(2 * X / 5), rtol=1e-3)


def test_its_refusal_names_the_node(run):
    runpy.run_path(EXAMPLE)
    with pytest.raises(musasim.UsageError, match="SoftCap node 'SoftCap_1': SoftCap takes float32"):
        run(*capped(np.float64))


def test_it_may_have_several_outputs_and_replace_one_of_ours(run):
    from musasim.ops import kernels

    @ops.operator("Split", lambda x, axis: [(x.shape, x.dtype)] * 2)
    def twice(context, first, second, x, axis):
        kernels.copy(context, first, x)
        kernels.fill(context, second, axis)

    g = Builder()
    first, second = run(g.model(*g.Split(g.feed(X), axis=1, outputs=2)), g.feeds)
    assert (first.tolist(), second.tolist()) == (X.tolist(), [[1, 1, 1]])


def test_the_example_runs(monkeypatch, capsys):
    monkeypatch.setenv("MUSASIM_SIM", "s5000")
    runpy.run_path(EXAMPLE, run_name="__main__")
    powers = np.exp(5 * np.tanh(X[0] / 5))
    printed = [float(word) for word in capsys.readouterr().out.strip("[]\n").split()]
    assert printed == pytest.approx(powers / powers.sum(), rel=1e-4)
