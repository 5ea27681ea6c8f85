"""What we read of MNN's schema, as of MNN 3.6.1. The numbers are MNN's; the names are ours."""

from __future__ import annotations

from musasim.ops.readers.flatbuffer import Field as F
from musasim.ops.readers.flatbuffer import Schema

NCHW, NHWC, NC4HW4 = 0, 1, 2
CAFFE, TENSORFLOW, TORCH = 0, 1, 4
VALID, SAME = 1, 2
FLOAT, DOUBLE, INT32, UINT8, INT8, INT64, BOOL, BFLOAT16, HALF = 1, 2, 3, 4, 6, 9, 10, 14, 19
STATIC = 2

INTS = ["i"]
FLOATS = "<f4"
# A byte offset into the file of weights, then the size of each part.
EXTERNAL = "<i8"

BLOB: Schema = {
    "shape": F(0, INTS),
    "format": F(1, "b"),
    "type": F(2, "i", FLOAT),
    "uint8s": F(3, "u1"),
    "int8s": F(4, "i1"),
    "int32s": F(5, "<i4"),
    "int64s": F(6, "<i8"),
    "float32s": F(7, FLOATS),
    "external": F(9, EXTERNAL),
}
VIEW: Schema = {"offset": F(0, "i"), "strides": F(1, INTS)}
REGION: Schema = {"source": F(0, VIEW), "destination": F(1, VIEW), "size": F(2, INTS)}
DESCRIPTION: Schema = {
    "blob": F(0, BLOB),
    "index": F(1, "i"),
    "regions": F(3, [REGION]),
    "quantization": F(4, "offset"),
}
OP: Schema = {
    "inputs": F(0, INTS),
    "table_number": F(1, "B"),
    "table": F(2, "offset"),
    "name": F(3, "str"),
    "outputs": F(4, INTS),
    "type": F(5, "i"),
    "default_format": F(6, "b", NHWC),
    "external_path": F(7, "str"),
}
SUBGRAPH: Schema = {
    "name": F(0, "str"),
    "inputs": F(1, INTS),
    "outputs": F(2, INTS),
    "tensor_names": F(3, ["str"]),
    "ops": F(4, [OP]),
}
NAMES: Schema = {"names": F(0, ["str"])}
NET: Schema = {
    "descriptions": F(1, [DESCRIPTION]),
    "ops": F(3, [OP]),
    "outputs": F(4, ["str"]),
    "tensor_names": F(7, ["str"]),
    "usage": F(9, "b"),
    "subgraphs": F(10, [SUBGRAPH]),
}
CONVOLUTION_SHAPE: Schema = {
    "pad_x": F(0, "i"),
    "pad_y": F(1, "i"),
    "kernel_x": F(2, "i", 1),
    "kernel_y": F(3, "i", 1),
    "stride_x": F(4, "i", 1),
    "stride_y": F(5, "i", 1),
    "dilation_x": F(6, "i", 1),
    "dilation_y": F(7, "i", 1),
    "pad_mode": F(8, "b"),
    "group": F(9, "i", 1),
    "outputs": F(10, "i"),
    "relu": F(12, "?"),
    "relu6": F(13, "?"),
    "pads": F(14, INTS),
    "output_pads": F(15, INTS),
    "has_output_shape": F(16, "?"),
}
PACKED_WEIGHTS: Schema = {
    "buffer": F(0, "u1"),
    "scales": F(1, FLOATS),
    "type": F(2, "i"),
    "factor": F(4, "f"),
    "lowest": F(8, "i"),
    "asymmetric": F(9, "i"),
    "unscaled": F(10, "?"),
    "wide_extents": F(11, "?"),
    "index": F(13, "<u4"),
    "half_scales": F(14, "<f2"),
    "scales_are_half": F(15, "b"),
}

TABLES: dict[str, tuple[int, Schema]] = {
    "ArgMax": (2, {"values_too": F(0, "i"), "k": F(1, "i"), "axis": F(2, "i")}),
    "Axis": (4, {"axis": F(0, "i")}),
    "BatchNorm": (
        5,
        {
            "scale": F(1, FLOATS),
            "mean": F(2, FLOATS),
            "variance": F(3, FLOATS),
            "bias": F(4, FLOATS),
            "epsilon": F(7, "f", 0.001),
        },
    ),
    "BinaryOp": (6, {"kind": F(0, "i"), "activation": F(2, "i")}),
    "Blob": (7, BLOB),
    "Cast": (8, {"to": F(1, "i")}),
    "Convolution": (
        9,
        {
            "shape": F(0, CONVOLUTION_SHAPE),
            "weights": F(1, FLOATS),
            "bias": F(2, FLOATS),
            "packed": F(3, PACKED_WEIGHTS),
            "external": F(6, EXTERNAL),
        },
    ),
    "Eltwise": (14, {"kind": F(0, "b"), "factors": F(1, FLOATS)}),
    "ExpandDims": (15, {"axis": F(2, "i")}),
    "Flatten": (17, {"axis": F(0, "i"), "end": F(1, "i")}),
    "Input": (21, {"shape": F(0, INTS), "type": F(1, "i", FLOAT), "format": F(2, "b", NC4HW4)}),
    "Interp": (
        22,
        {
            "scale_x": F(0, "f"),
            "scale_y": F(1, "f"),
            "width": F(2, "i"),
            "height": F(3, "i"),
            "kind": F(4, "i"),
            "align_corners": F(5, "?"),
            "half_pixel": F(6, "?"),
            "cubic_a": F(9, "f", -0.75),
            "coordinates": F(10, "b"),
        },
    ),
    "MatMul": (25, {"transpose_a": F(1, "?"), "transpose_b": F(2, "?")}),
    "Pack": (28, {"axis": F(1, "i")}),
    "Permute": (29, {"perm": F(0, INTS)}),
    "Pool": (
        31,
        {
            "pad_x": F(0, "i"),
            "pad_y": F(1, "i"),
            "is_global": F(2, "?"),
            "kernel_x": F(3, "i"),
            "kernel_y": F(4, "i"),
            "stride_x": F(5, "i"),
            "stride_y": F(6, "i"),
            "average": F(7, "b"),
            "pad_mode": F(8, "b"),
            "ceil": F(10, "?", True),
            "pads": F(11, INTS),
            "counting": F(12, "b"),
        },
    ),
    "PRelu": (32, {"slopes": F(1, FLOATS)}),
    "Reduction": (50, {"kind": F(0, "b"), "axes": F(1, INTS), "keep": F(3, "?")}),
    "Relu": (51, {"slope": F(0, "f")}),
    "Relu6": (52, {"low": F(0, "f"), "high": F(1, "f", 6.0)}),
    "Reshape": (55, {"shape": F(0, INTS), "format": F(1, "b")}),
    "Scale": (58, {"scale": F(1, FLOATS), "bias": F(2, FLOATS), "external": F(3, EXTERNAL)}),
    "Slice": (61, {"axis": F(0, "i"), "points": F(1, INTS), "source": F(2, "b")}),
    "Squeeze": (64, {"axes": F(0, INTS)}),
    "StridedSlice": (
        65,
        {
            "open_starts": F(2, "i"),
            "open_ends": F(3, "i"),
            "ellipses": F(4, "i"),
            "new_axes": F(5, "i"),
            "dropped": F(6, "i"),
            "as_onnx": F(7, "i"),
        },
    ),
    "TensorConvert": (66, {"to": F(1, "b")}),
    "TopK": (68, {"largest": F(2, "?", True)}),
    "UnaryOp": (70, {"kind": F(0, "i")}),
    "BatchMatMul": (73, {"transpose_a": F(0, "?"), "transpose_b": F(1, "?")}),
    "DepthSpace": (75, {"block": F(0, "i"), "channels_outermost": F(1, "b")}),
    "Pool3D": (
        79,
        {
            "strides": F(0, INTS),
            "kernel": F(1, INTS),
            "pads": F(2, INTS),
            "average": F(3, "b"),
            "pad_mode": F(4, "b"),
            "is_global": F(5, "?"),
        },
    ),
    "Elu": (81, {"alpha": F(0, "f")}),
    "OneHot": (83, {"axis": F(1, "i", -1)}),
    "Pad": (84, {"mode": F(0, "b")}),
    "While": (85, {"condition": F(0, "str"), "body": F(1, "str")}),
    "If": (
        86,
        {
            "then": F(0, "str"),
            "otherwise": F(1, "str"),
            "inputs": F(2, [NAMES]),
            "outputs": F(3, [NAMES]),
        },
    ),
    "LayerNorm": (
        88,
        {
            "axes": F(0, INTS),
            "epsilon": F(1, "f"),
            "scale": F(2, FLOATS),
            "bias": F(3, FLOATS),
            "groups": F(4, "i", 1),
            "external": F(5, EXTERNAL),
            "rms": F(6, "?"),
        },
    ),
    "GridSample": (91, {"nearest": F(0, "b"), "padding": F(1, "b"), "align_corners": F(2, "?")}),
    "CumSum": (94, {"exclusive": F(0, "?"), "reverse": F(1, "?")}),
    "Shape": (
        101,
        {"has_start": F(0, "?"), "start": F(1, "i"), "has_end": F(2, "?"), "end": F(3, "i")},
    ),
    "": (0, {}),
}
"""An operator's parameters, each kind with the number that marks it in a file."""

UNREAD_OPS = {
    4: "InstanceNorm",
    5: "BatchToSpaceND",
    14: "Crop",
    15: "CropAndResize",
    20: "DetectionOutput",
    33: "InnerProduct",
    37: "LRN",
    38: "LSTM",
    42: "NonMaxSuppressionV2",
    43: "Normalize",
    50: "PriorBox",
    74: "Resize",
    75: "RNN",
    78: "Selu",
    86: "SpaceToBatchND",
    104: "Moments",
    105: "RNNSequenceGRU",
    111: "ReverseSequence",
    113: "Convolution3D",
    114: "MatrixBandPart",
    116: "DetectionPostProcess",
    156: "Stft",
    299: "Attention",
    512: "Extra",
    513: "ConvInt8",
    514: "Int8ToFloat",
    515: "DepthwiseConvInt8",
    517: "FloatToInt8",
}
"""Names for the error that refuses them."""
