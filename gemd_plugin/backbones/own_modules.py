"""The last maps of a user's module, however it goes on to pool, flatten or classify them.

The module's torch calls are watched while it runs. Unlike hooks, that sees `x.mean(...)` and `x.view(...)` too,
and leaves nothing on the module that a copy or a clone could lose.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.utils import _pair
from torch.overrides import TorchFunctionMode

from gemd_plugin.abilities import Stage

DEPTH = 3
"""How many of a network's last stages heads may read."""

_WINDOW_POOLS = {"avg_pool2d", "max_pool2d"}
_RESAMPLING = {"conv2d", "conv_transpose2d", "interpolate", "pixel_shuffle", "pixel_unshuffle"}
_PART_OF_POOLING = {"pow", "__pow__", "permute", "transpose", "contiguous", "view", "reshape"}
_ON_VECTORS = {"view", "reshape", "linear"}
_MOST_PREFIX_TOKENS = 8


def numbered(maps: Sequence[Tensor]) -> dict[Stage, Tensor]:
    """The last of maps that are listed from first to last, by stage."""
    return dict(enumerate(maps[-DEPTH:], -len(maps[-DEPTH:])))


def returned_stages(output: object) -> dict[Stage, Tensor]:
    """What a module returned: maps, vectors (as 1x1 maps), or a list or dictionary of them from first to last."""
    outputs = list(output.values()) if isinstance(output, Mapping) else output
    maps = []
    for each in outputs if isinstance(outputs, list | tuple) else [outputs]:
        if not isinstance(each, Tensor) or each.ndim not in (2, 4):
            found = list(each.shape) if isinstance(each, Tensor) else type(each).__name__
            raise ValueError(f"A backbone must return maps [N, C, H, W] or vectors [N, C], not {found}.")
        maps.append(each if each.ndim == 4 else each[:, :, None, None])
    return numbered(maps)


def own_stages(network: nn.Module, images: Tensor) -> dict[Stage, Tensor]:
    """The maps that `network` returns. If it returns a vector, that is "vector" and -1 is the maps it came from."""
    watch = _Watch(len(images))
    try:
        with watch:
            output = network(images)
    except _PastTheMapsError:
        output = None
    maps = watch.maps
    if maps is not None and (output is None or (isinstance(output, Tensor) and output.shape[:1] != maps.shape[:1])):
        output = maps.mean((2, 3))  # its last layers were made for another image size
    if isinstance(output, Tensor) and output.ndim == 3 and maps is not None:  # tokens
        return {-1: maps}
    if isinstance(output, Tensor) and output.ndim == 1 == len(images):  # squeeze() took the batch's axis too
        output = output[None]
    stages = returned_stages(output)
    if len(stages[-1]) != len(images):
        raise ValueError(f"The backbone turned {len(images)} images into {len(stages[-1])} outputs.")
    if maps is None or stages[-1].shape[2:] != (1, 1):
        return stages
    return {-1: maps, "vector": stages[-1]}


class _PastTheMapsError(Exception):
    """A layer after the last maps does not fit their size."""


class _Watch(TorchFunctionMode):
    """Keeps the latest result [N, C, h, w] on the `grid` of the latest convolution or down-sampling."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count
        self.grid: tuple[int, ...] | None = None
        self.maps: Tensor | None = None

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        given = args[0] if args else kwargs.get("input")
        halves = False
        if name in _WINDOW_POOLS and given.ndim == 4:
            settings = dict(zip(("kernel_size", "stride"), args[1:], strict=False)) | kwargs
            window = _pair(settings["kernel_size"])
            halves = max(_pair(settings.get("stride") or window)) == 2
        try:
            result = function(*args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            if name in _WINDOW_POOLS and given.ndim == 4:  # a window that was meant to cover larger maps
                result = (F.adaptive_avg_pool2d if name == "avg_pool2d" else F.adaptive_max_pool2d)(given, 1)
            elif name in _ON_VECTORS and self.maps is not None and (name != "linear" or given.ndim == 2):
                raise _PastTheMapsError from error
            else:
                raise
        if isinstance(result, Tensor) and result.ndim > 2 and len(result) == self.count and result.is_floating_point():
            self._see(name, given, result, halves)
        return result

    def _see(self, name: str, given: Any, result: Tensor, halves: bool) -> None:
        size = tuple(result.shape[2:])
        if result.ndim == 4 and result.shape[1] == 1 and self.maps is not None:
            return  # weights over the positions, as in attention pooling
        if name in _RESAMPLING:
            # A convolution of a pooled vector is a linear layer, as in squeeze-and-excitation.
            if size != (1, 1) or tuple(given.shape[2:]) != (1, 1) or self.grid == size:
                self.grid, self.maps = size, result
        elif "pool2d" in name:
            if self.grid is not None and halves and size != (1, 1):
                self.grid, self.maps = size, result
            elif self.grid is not None and self.maps is None and given.shape[2:] != (1, 1):
                self.maps = given
        elif name in ("linear", "conv1d"):
            if result[0].numel() > max(result.shape[1:]):  # a layer at each position, which supersedes the maps
                self.maps = None
        elif size == self.grid and (name not in _PART_OF_POOLING or self.maps is None):
            self.maps = result
        elif result.ndim == 3 and name in ("layer_norm", "add", "add_") and self.grid is not None:
            positions = self.grid[0] * self.grid[1]
            if 0 <= result.shape[1] - positions <= _MOST_PREFIX_TOKENS:
                self.maps = result[:, -positions:].mT.unflatten(2, self.grid)
