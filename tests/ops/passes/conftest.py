import pytest

from musasim import ops
from tests.ops.onnx_builder import by_onnxruntime, largest_error


@pytest.fixture(scope="module")
def launches(rank):
    """Each launch's operator in float16, once the answers have been checked in both precisions."""

    def launches(g, *outputs):
        model = g.model(*outputs)
        expected = by_onnxruntime(model, g.feeds)
        for precision, allowed in ("fp32", 1e-5), ("fp16", 1e-2):
            with ops.Model(rank, model, precision=precision) as loaded:
                plan = loaded.plan(g.feeds)
                plan.launch()
                for ours, theirs in zip(plan.outputs, expected, strict=True):
                    assert largest_error(ours.numpy(), theirs) < allowed
                steps = plan.profile()
        return [step.operator for step in steps for _ in range(step.launches)]

    return launches
