import numpy as np
import pytest
from onnx import helper

import musasim
from musasim.ops import onnx_backend

X = np.float32([[-1, 2], [3, -4]])


def run(kind, names, inputs):
    return onnx_backend.run_node(helper.make_node(kind, names, ["y"]), inputs, sim="s5000").y


@pytest.mark.parametrize("inputs", [X, [X], {"x": X}])
def test_a_bare_array_is_one_input_and_not_a_list_of_rows(inputs):
    np.testing.assert_array_equal(run("Neg", ["x"], inputs), -X)


@pytest.mark.parametrize("inputs", [[X], [X, X]])
def test_a_node_may_read_one_tensor_twice(inputs):
    np.testing.assert_array_equal(run("Add", ["x", "x"], inputs), 2 * X)


@pytest.mark.parametrize("inputs", [None, [X], [X, X, X]])
def test_the_wrong_number_of_inputs_is_refused(inputs):
    with pytest.raises(musasim.UsageError, match="takes 2 inputs"):
        run("Add", ["a", "b"], inputs)


def test_what_is_not_a_model_is_refused():
    with pytest.raises(musasim.UsageError, match="give the path of its file"):
        onnx_backend.prepare(b"bytes", sim="s5000")
