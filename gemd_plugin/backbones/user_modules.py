"""The stages of a user's module, however it goes on to pool, flatten or classify its feature maps."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from gemd_plugin.abilities import Stage
from gemd_plugin.backbones.stages import Outputs, returned_stages
from gemd_plugin.backbones.watcher import MapsWatcher, SizeMismatchError


def run_user_module(network: Callable[[Tensor], Any], images: Tensor, watcher: MapsWatcher | None = None) -> Outputs:
    """Run the module. Maps that it returns are taken as they are.

    If it returns vectors, those are the stage "vector", and stage -1 is the last maps that it computed on the way.
    """
    watcher = watcher or MapsWatcher(len(images))
    try:
        with watcher:
            output = network(images)
    except SizeMismatchError as error:
        return _without_vector(network, watcher, str(error))

    maps = watcher.maps
    if isinstance(output, Tensor):
        if len(images) == 1 and output.ndim == 1:  # squeeze() has removed the batch's dimension too
            output = output[None]
        if maps is not None and output.shape[:1] != maps.shape[:1]:  # as view(-1, width) does with a wrong width
            return _without_vector(network, watcher, f"{len(images)} images became a tensor {list(output.shape)}")
        if maps is not None and output.ndim == 3:  # tokens, which the watcher has arranged as maps
            return Outputs({-1: maps})

    stages = returned_stages(output)
    last = stages[-1]
    if len(last) != len(images):
        raise ValueError(f"The backbone turned {len(images)} images into {len(last)} outputs.")
    if maps is None or last.shape[2:] != (1, 1):
        return Outputs(stages)
    caveats: dict[Stage, str] = {}
    if watcher.shrunk_window is not None:
        caveats["vector"] = (
            f"its pooling window {list(watcher.shrunk_window)} is larger than its maps, so it pools all of the maps. "
            "Use the image size that it was made for, or an adaptive pooling."
        )
    return Outputs({-1: maps, "vector": last}, caveats)


def _without_vector(network: Callable[[Tensor], Any], watcher: MapsWatcher, reason: str) -> Outputs:
    """The module failed after some maps. That does a head on maps no harm, unless later layers make further maps."""
    assert watcher.maps is not None
    layers = network.modules() if isinstance(network, nn.Module) else []
    skipped = sum(isinstance(layer, nn.Conv2d) for layer in layers) - watcher.convolutions
    caveats: dict[Stage, str] = {}
    if skipped > 0:
        caveats[-1] = (
            f"it fails part of the way through ({reason}), so {skipped} of its convolutions do not run, and the head "
            "gets earlier maps. Use the image size that it was made for, or choose the maps with layer=."
        )
    return Outputs({-1: watcher.maps}, caveats, vector_error=reason)
