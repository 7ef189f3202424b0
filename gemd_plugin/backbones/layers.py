"""`layer=`: the output of one named sub-module, as feature maps."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from typing import Any

from torch import Tensor, nn

from gemd_plugin.backbones.stages import Outputs, returned_stages
from gemd_plugin.backbones.watcher import MapsWatcher, SizeMismatchError
from gemd_plugin.errors import a_few


class _LayerReachedError(Exception):
    """Stops the network once the layer has run. Later layers would cost time, and might change its output in place."""

    def __init__(self, output: object) -> None:
        super().__init__()
        self.output = output


class _AxisWatcher(MapsWatcher):
    """Also follows where the channels are. A linear layer has them last, and a convolution has them second."""

    channels_last_shape: tuple[int, ...] = ()
    after_convolution = False

    def _see(self, name: str, first: Any, result: Tensor) -> None:
        super()._see(name, first, result)
        if result.ndim == 4 and name in ("conv2d", "linear", "layer_norm"):
            self.after_convolution = name == "conv2d"
            self.channels_last_shape = tuple((result.movedim(1, 3) if self.after_convolution else result).shape)


def check_layer_name(network: nn.Module, layer: object) -> None:
    """Refuse a `layer` that is not the name of a sub-module, and suggest the nearest names."""
    names = [name for name, _ in network.named_modules(remove_duplicate=False) if name]
    if layer not in names:
        nearest = get_close_matches(str(layer), names)
        hint = f"Did you mean {' or '.join(map(repr, nearest))}?" if nearest else f"It has {a_few(names) or 'none'}."
        raise ValueError(
            f"{type(network).__name__} has no layer {layer!r}. {hint} "
            "Give a sub-module's name as text, as named_modules() lists it."
        )


def check_layer_runs_once(network: nn.Module, layer: str, images: Tensor) -> None:
    """Refuse a layer that has several outputs in one pass, as a ReLU has that a block uses twice."""
    calls: list[object] = []
    # What fails after the layer never runs in use, and `run_to_layer` reports what fails before it.
    with on_output(network.get_submodule(layer), calls.append), suppress(RuntimeError, SizeMismatchError):
        network(images)
    if len(calls) > 1:
        raise ValueError(
            f"The layer {layer!r} runs {len(calls)} times in one pass, so it has no single output. "
            "Choose a layer that runs once, such as the block around it."
        )


def run_to_layer(network: nn.Module, layer: str, images: Tensor) -> Outputs:
    """Run the network as far as `layer`, and return that layer's output as stage -1."""

    def stop(output: object) -> None:
        raise _LayerReachedError(output)

    watcher = _AxisWatcher(len(images))
    try:
        with on_output(network.get_submodule(layer), stop), watcher:
            network(images)
    except _LayerReachedError as reached:
        output = reached.output
    except SizeMismatchError as error:
        raise RuntimeError(str(error)) from error
    else:
        raise ValueError(f"The network never calls its layer {layer!r}. Choose a layer that it calls.")

    stages = returned_stages(_as_maps(output, layer, watcher))
    if len(stages[-1]) != len(images):
        raise ValueError(f"The layer {layer!r} turns {len(images)} images into {len(stages[-1])} outputs.")
    if watcher.shrunk_window is None:
        return Outputs(stages)
    caveat = f"its pooling window {list(watcher.shrunk_window)} is larger than its maps, so it pools all of the maps."
    return Outputs(stages, {-1: caveat})


def _as_maps(output: object, layer: str, watcher: _AxisWatcher) -> object:
    """Turn tokens [N, n, C] and channels-last maps [N, h, w, C] into maps [N, C, h, w]."""
    if isinstance(output, Sequence) and len(output) == 1:  # as the blocks of many transformers return
        output = output[0]
    if not isinstance(output, Tensor):
        return output
    if output.ndim == 3:
        maps = watcher.tokens_as_maps(output)
        if maps is None:
            raise ValueError(
                f"The layer {layer!r} returns a tensor {list(output.shape)}, which is neither maps [N, C, H, W] nor "
                "one token for each patch. Choose another layer."
            )
        return maps
    if tuple(output.shape) != watcher.channels_last_shape:
        return output
    if len(set(output.shape[1:])) > 1:
        return output.movedim(3, 1)
    if not watcher.after_convolution:
        raise ValueError(
            f"The layer {layer!r} returns a tensor {list(output.shape)}, whose channels could be second or last. "
            "Choose another image size or another layer."
        )
    return output


@contextmanager
def on_output(module: nn.Module, receive: Callable[[Any], None]) -> Iterator[None]:
    """Inside the block, pass each output of `module` to `receive`. Other threads use the module undisturbed."""
    thread = threading.get_ident()

    def hook(_module: nn.Module, _inputs: object, output: object) -> None:
        if threading.get_ident() == thread:
            receive(output)

    with module.register_forward_hook(hook):
        yield
