"""Small ONNX models for tests, and the two ways to run them: ours and onnxruntime's."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support import require_reference


class Builder:
    """`g.Relu(x)` adds a node and gives its output's name. Arrays and numbers become weights."""

    def __init__(self, opset=21):
        self.opsets = {"": opset}
        self.nodes, self.inputs, self.weights, self.feeds = [], [], [], {}

    def input(self, name, dtype, shape):
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, code, shape))
        return name

    def feed(self, array, name=None):
        """An input, whose value is kept in `feeds`."""
        name = name or f"in{len(self.inputs)}"
        self.feeds[name] = array = np.asarray(array)
        return self.input(name, array.dtype, array.shape)

    def weight(self, value):
        if value is None or isinstance(value, str):
            return value or ""
        array = np.asarray(value, np.float32 if type(value) is float else None)
        self.weights.append(numpy_helper.from_array(array, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def node(self, kind, *inputs, outputs=1, domain="", **attributes):
        name = f"{kind}_{len(self.nodes)}"
        names = outputs if isinstance(outputs, list) else [f"{name}:{n}" for n in range(outputs)]
        inputs = [self.weight(given) for given in inputs]
        self.opsets.setdefault(domain, 1)
        self.nodes.append(helper.make_node(kind, inputs, names, name, domain=domain, **attributes))
        return names[0] if len(names) == 1 else names

    def __getattr__(self, kind):
        return lambda *inputs, **attributes: self.node(kind, *inputs, **attributes)

    def graph(self, *outputs):
        infos = [helper.make_empty_tensor_value_info(name) for name in outputs]
        return helper.make_graph(self.nodes, "test", self.inputs, infos, self.weights)

    def model(self, *outputs, typed=False):
        opsets = [helper.make_opsetid(domain, version) for domain, version in self.opsets.items()]
        model = helper.make_model(self.graph(*outputs), opset_imports=opsets, ir_version=10)
        return onnx.shape_inference.infer_shapes(model) if typed else model


def onnxruntime_session(model, *, optimised=False, threads=1):
    require_reference("onnxruntime")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def by_onnxruntime(model, inputs):
    return onnxruntime_session(model).run(None, inputs)


def largest_error(got, expected):
    """As a share of the largest expected value."""
    return np.abs(got.astype(np.float64) - expected).max() / np.abs(expected).max()


def cosine(got, expected):
    got, expected = got.astype(np.float64).ravel(), expected.astype(np.float64).ravel()
    return got @ expected / np.linalg.norm(got) / np.linalg.norm(expected)
