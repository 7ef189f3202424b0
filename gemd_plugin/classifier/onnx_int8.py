"""Stores the weights of an ONNX graph in 8 bits. The runtime widens them as it loads, and computes in float32.

Computing in 8 bits too would round the activations. DINOv2's have large outliers, so that moves the answers much more.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper

_BLOCK = 32  # this many neighbouring weights share a scale
_FEWEST_WEIGHTS = 4096  # a smaller tensor is not worth its rounding error
_WEIGHTED_OPERATIONS = ("Conv", "MatMul", "Gemm")  # their second input is the weights


def with_int8_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy of a model from `trace_batched`, whose convolutions and matrix products have 8-bit weights."""
    graph = model.graph
    [scan] = graph.node
    body = helper.get_node_attr_value(scan, "body")
    weight_names = {node.input[1] for node in body.node if node.op_type in _WEIGHTED_OPERATIONS}
    nodes, tensors = [], []
    for tensor in graph.initializer:
        is_float = tensor.data_type == onnx.TensorProto.FLOAT
        if tensor.name in weight_names and is_float and np.prod(tensor.dims) >= _FEWEST_WEIGHTS:
            tensors += _rounded(tensor)
            nodes += _widening(tensor.name)
        else:
            tensors.append(tensor)

    smaller = onnx.ModelProto()
    smaller.CopyFrom(model)
    smaller.graph.CopyFrom(helper.make_graph([*nodes, scan], graph.name, graph.input, graph.output, tensors))
    return smaller


def _rounded(tensor: onnx.TensorProto) -> list[onnx.TensorProto]:
    """Cut the weights into blocks, and round each block to the nearest of -127 to 127 times its scale."""
    weights = numpy_helper.to_array(tensor)
    blocks = np.pad(weights.ravel(), (0, -weights.size % _BLOCK)).reshape(-1, _BLOCK)
    scales = np.maximum(np.abs(blocks).max(1, keepdims=True) / 127, np.finfo(np.float32).tiny)
    parts = {
        "int8": np.rint(blocks / scales).astype(np.int8),
        "scales": scales,
        "flat_shape": np.array([-1], np.int64),
        "start": np.array([0], np.int64),
        "size": np.array([weights.size], np.int64),
        "shape": np.array(weights.shape, np.int64),
    }
    return [numpy_helper.from_array(array, f"{tensor.name}/{part}") for part, array in parts.items()]


def _widening(name: str) -> list[onnx.NodeProto]:
    """The nodes that make the tensor `name` again. Unlike DequantizeLinear, onnxruntime runs these only once."""
    return [
        helper.make_node("Cast", [f"{name}/int8"], [f"{name}/float"], to=onnx.TensorProto.FLOAT),
        helper.make_node("Mul", [f"{name}/float", f"{name}/scales"], [f"{name}/blocks"]),
        helper.make_node("Reshape", [f"{name}/blocks", f"{name}/flat_shape"], [f"{name}/padded"]),
        helper.make_node("Slice", [f"{name}/padded", f"{name}/start", f"{name}/size"], [f"{name}/flat"]),
        helper.make_node("Reshape", [f"{name}/flat", f"{name}/shape"], [name]),
    ]
