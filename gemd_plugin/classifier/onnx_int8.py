"""Stores the weights of an ONNX graph in 8 bits. The runtime widens them as it loads, and computes in float32.

Computing in 8 bits too would round the activations. DINOv2's have large outliers, so that moves the answers much more.
"""

import math
from collections.abc import Iterable
from itertools import accumulate

import numpy as np
import onnx
from onnx import helper, numpy_helper

_BLOCK = 32  # at most this many neighbouring weights share a scale
_SHARE_IN_FULL = 0.025  # the smallest tensors, such as the first layers', save little room and cause much of the error
_WEIGHTED_OPERATIONS = ("Conv", "MatMul", "Gemm")  # their second input is the weights


def with_int8_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy of a model from `trace_batched`, whose convolutions and matrix products have 8-bit weights."""
    graph = model.graph
    [scan] = graph.node
    to_round = _large_weights(helper.get_node_attr_value(scan, "body"), graph.initializer)
    nodes, tensors = [], []
    for tensor in graph.initializer:
        if tensor.name in to_round:
            tensors += _rounded(tensor)
            nodes += _widening(tensor.name)
        else:
            tensors.append(tensor)

    smaller = onnx.ModelProto()
    smaller.CopyFrom(model)
    smaller.graph.CopyFrom(helper.make_graph([*nodes, scan], graph.name, graph.input, graph.output, tensors))
    return smaller


def _large_weights(body: onnx.GraphProto, tensors: Iterable[onnx.TensorProto]) -> set[str]:
    """Return the names of the weights in float32, without the smallest ones."""
    weight_names = {node.input[1] for node in body.node if node.op_type in _WEIGHTED_OPERATIONS}
    sizes = {
        tensor.name: math.prod(tensor.dims)
        for tensor in tensors
        if tensor.name in weight_names and tensor.data_type == onnx.TensorProto.FLOAT
    }
    names = sorted(sizes, key=lambda name: sizes[name])
    totals = accumulate(sizes[name] for name in names)
    kept_in_full = _SHARE_IN_FULL * sum(sizes.values())
    return {name for name, total in zip(names, totals, strict=True) if total > kept_in_full}


def _rounded(tensor: onnx.TensorProto) -> list[onnx.TensorProto]:
    """Cut the weights into blocks, and round each block to the nearest of -127 to 127 times its scale."""
    weights = numpy_helper.to_array(tensor)
    block = max(length for length in range(1, _BLOCK + 1) if weights.size % length == 0)
    blocks = weights.reshape(-1, block)
    scales = np.maximum(np.abs(blocks).max(1, keepdims=True) / 127, np.finfo(np.float32).tiny)
    parts = {
        "int8": np.rint(blocks / scales).astype(np.int8),
        "scales": scales,
        "shape": np.array(weights.shape, np.int64),
    }
    return [numpy_helper.from_array(array, f"{tensor.name}/{part}") for part, array in parts.items()]


def _widening(name: str) -> list[onnx.NodeProto]:
    """The nodes that make the tensor `name` again. Unlike DequantizeLinear, onnxruntime runs these only once."""
    return [
        helper.make_node("Cast", [f"{name}/int8"], [f"{name}/float"], to=onnx.TensorProto.FLOAT),
        helper.make_node("Mul", [f"{name}/float", f"{name}/scales"], [f"{name}/blocks"]),
        helper.make_node("Reshape", [f"{name}/blocks", f"{name}/shape"], [name]),
    ]
