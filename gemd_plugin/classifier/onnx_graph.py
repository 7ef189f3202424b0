"""A function of one picture as an ONNX graph that takes any number of them."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import onnx
import torch
from onnx import helper
from torch import Tensor, nn

OPSET = 18


def traced(module: nn.Module, picture: Tensor, source: str, results: Sequence[str]) -> onnx.ModelProto:
    """The graph of `module`, from `source` [batch, ...] to `results` [batch, ...]. `module` has no batch axis.

    Heads choose their route by the sizes that they see, and a trace records one route. So one picture is traced,
    and ONNX's Scan repeats that over the batch. A picture's answer, and the memory, are the same in any batch.
    """
    with torch.no_grad(), _one_quiet_thread():
        module(picture)  # fills the heads' caches with real tensors, before the tracer's stand-ins can get in
        program = torch.onnx.export(module, (picture,), dynamo=True, opset_version=OPSET, verbose=False)
    model = program.model_proto  # type: ignore[union-attr]
    onnx.compose.add_prefix_graph(model.graph, "each/", inplace=True)
    body = model.graph
    for item in (body, *body.node, *body.input, *body.output, *body.initializer):
        del item.metadata_props[:]  # stack traces, with the paths of this machine
    # The weights go outside the loop: onnxruntime keeps a second copy of those inside one.
    weights = list(body.initializer)
    del body.initializer[:], body.value_info[:]
    scan = helper.make_node("Scan", [source], results, body=body, num_scan_inputs=1)
    inputs, outputs = [_batched(body.input[0], source)], list(map(_batched, body.output, results))
    graph = helper.make_graph([scan], "classifier", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=10, functions=model.functions)


def _batched(value: onnx.ValueInfoProto, name: str) -> onnx.ValueInfoProto:
    kind = value.type.tensor_type
    return helper.make_tensor_value_info(name, kind.elem_type, ["batch", *(side.dim_value for side in kind.shape.dim)])


@contextmanager
def _one_quiet_thread() -> Iterator[None]:
    """The tracer sees only its own thread, and what it logs is meant for torch's developers."""
    threads, silenced = torch.get_num_threads(), logging.root.manager.disable
    try:
        torch.set_num_threads(1)
        logging.disable(logging.ERROR)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(silenced)
        torch.set_num_threads(threads)
