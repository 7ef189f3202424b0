"""Telling the user where the maps of her module come from, and whether a branch of it passes them by."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gemd_plugin.backbones.layers import on_output
from gemd_plugin.backbones.stages import Outputs
from gemd_plugin.backbones.user_modules import run_user_module
from gemd_plugin.backbones.watcher import MapsWatcher
from gemd_plugin.errors import a_few


class _Call(NamedTuple):
    inputs: list[Tensor]
    results: list[Tensor]


class _CallRecorder(TorchFunctionMode):
    """Records which tensors each torch call reads and writes. Unlike autograd, this works under `no_grad` too."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        inputs = list(_tensors([args, kwargs]))
        if name.startswith("new_") or name.endswith("_like"):  # these take only a shape, dtype or device from a tensor
            inputs = []
        elif name == "to" or name.endswith("_as"):
            inputs = inputs[:1]
        result = function(*args, **kwargs)
        self.calls.append(_Call(inputs, list(_tensors(args[0] if name == "__setitem__" else result))))
        return result

    def computed_from(self, start: Tensor, *, avoiding: Tensor) -> set[int]:
        """The ids of the tensors that depend on `start` by a path that does not lead through `avoiding`."""
        reached = {id(start)}
        for call in self.calls:
            if any(id(tensor) in reached for tensor in call.inputs):
                reached.update(id(tensor) for tensor in call.results if tensor is not avoiding)
        return reached

    def used_for(self, ends: list[Tensor]) -> set[int]:
        """The ids of the tensors that `ends` were computed from."""
        used = {id(tensor) for tensor in ends}
        for call in reversed(self.calls):
            if any(id(tensor) in used for tensor in call.results):
                used.update(id(tensor) for tensor in call.inputs)
        return used


def trace_user_module(network: nn.Module, images: Tensor) -> tuple[Outputs, str]:
    """Like `run_user_module`, but slower: it also names the layer of the maps, and adds a caveat for a lost branch."""
    watcher, recorder = MapsWatcher(len(images)), _CallRecorder()
    layer_outputs: dict[str, object] = {}  # in the order in which the layers finish
    with ExitStack() as stack:
        for name, layer in network.named_modules():
            if name and not isinstance(layer, torch.jit.ScriptModule):  # those take no hooks
                stack.enter_context(on_output(layer, partial(layer_outputs.__setitem__, name)))
        with recorder:
            outputs = run_user_module(network, images, watcher)
    source = watcher.source
    if source is None or outputs.stages[-1] is not watcher.maps:
        return outputs, "what it returns"

    exact = [name for name, output in layer_outputs.items() if output is source]
    behind_maps = recorder.used_for([source])
    earlier = [name for name, output in layer_outputs.items() if id(output) in behind_maps]
    if exact:
        origin = f"the output of its layer {exact[-1]!r}"
    else:
        origin = f"computed after its layer {earlier[-1]!r}" if earlier else "computed in its forward method"

    end = outputs.stages.get("vector", watcher.failed_input)
    beside_maps = recorder.computed_from(images, avoiding=source)
    if end is None or id(end) not in beside_maps:
        return outputs, origin
    left_out = (recorder.used_for([end]) & beside_maps) - behind_maps
    layers = _outermost([name for name, output in layer_outputs.items() if _is_maps(output) and id(output) in left_out])
    branch = f"the branch with {a_few(layers)}" if layers else "a branch that starts at earlier maps"
    caveat = (
        f"it joins several branches, and the head gets the maps of only one: {origin}. That leaves out {branch}. "
        "Choose the maps with layer=, or let the module return the joined maps [N, C, H, W]."
    )
    return replace(outputs, caveats={-1: caveat} | outputs.caveats), origin


def _is_maps(output: object) -> bool:
    return isinstance(output, Tensor) and output.ndim > 2 and output[0, 0].numel() > 1


def _outermost(names: list[str]) -> list[str]:
    return [name for name in names if not any(name.startswith(f"{other}.") for other in names)]


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)
