"""Turns a module that takes one picture into an ONNX graph that takes a batch of pictures."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import onnx
import torch
from onnx import helper
from torch import Tensor, nn

OPSET = 18


def trace_batched(module: nn.Module, example: Tensor, input_name: str, output_names: Sequence[str]) -> onnx.ModelProto:
    """Trace a module that takes one picture. The graph's input and outputs get a batch axis of any size.

    Heads choose their algorithm by the sizes of their inputs, and a trace records only one choice. So one picture is
    traced, and ONNX's Scan repeats that graph over the batch. A picture's answer is then the same in every batch.
    """
    with torch.no_grad(), _one_quiet_thread():
        module(example)  # fills the heads' caches with real tensors, before the tracer can put fake ones there
        program = torch.onnx.export(module, (example,), dynamo=True, opset_version=OPSET, verbose=False)
    model = program.model_proto  # type: ignore[union-attr]
    onnx.compose.add_prefix_graph(model.graph, "each/", inplace=True)  # keeps its names apart from the outer graph's
    body = model.graph
    for item in (body, *body.node, *body.input, *body.output, *body.initializer):
        del item.metadata_props[:]  # they hold stack traces, with the paths of this machine
    # The weights move out of the loop, because onnxruntime keeps a second copy of weights that are inside a loop.
    weights = list(body.initializer)
    del body.initializer[:], body.value_info[:]
    scan = helper.make_node("Scan", [input_name], output_names, body=body, num_scan_inputs=1)
    inputs = [_with_batch_axis(body.input[0], input_name)]
    outputs = [_with_batch_axis(value, name) for value, name in zip(body.output, output_names, strict=True)]
    graph = helper.make_graph([scan], "classifier", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=10, functions=model.functions)


def _with_batch_axis(value: onnx.ValueInfoProto, name: str) -> onnx.ValueInfoProto:
    kind = value.type.tensor_type
    return helper.make_tensor_value_info(name, kind.elem_type, ["batch", *(side.dim_value for side in kind.shape.dim)])


@contextmanager
def _one_quiet_thread() -> Iterator[None]:
    """The tracer cannot see work on other threads. Its log messages are meant for torch's developers."""
    threads = torch.get_num_threads()
    disabled_level = logging.root.manager.disable
    try:
        torch.set_num_threads(1)
        logging.disable(logging.ERROR)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled_level)
        torch.set_num_threads(threads)
