"""Finding the last feature maps of a user's module, by watching its torch calls while it runs.

Hooks on sub-modules would miss calls such as `x.mean([2, 3])` and `x.view(n, -1)`, and torch.fx cannot trace
learn2learn's ResNet. Watching sees every call, and leaves nothing on the module that a copy or a clone could lose.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.modules.utils import _pair
from torch.overrides import TorchFunctionMode

_GLOBAL_POOLS: dict[str, Callable[..., Tensor]] = {
    "avg_pool2d": F.adaptive_avg_pool2d,
    "max_pool2d": F.adaptive_max_pool2d,
}
_MAKES_NEW_MAPS = {"conv2d", "conv_transpose2d", "interpolate", "pixel_shuffle", "pixel_unshuffle"}
_PREPARES_POOLING = {"pow", "__pow__", "permute", "transpose", "contiguous", "view", "reshape"}
_ENDS_A_TRANSFORMER_BLOCK = {"layer_norm", "add", "add_"}
_MAX_PREFIX_TOKENS = 8  # a class token and a few registers


class SizeMismatchError(Exception):
    """After the maps, a `view`, `reshape` or linear layer failed: it was made for images of another size."""


class MapsWatcher(TorchFunctionMode):
    """Inside `with MapsWatcher(count)`, it keeps the latest result that is still a batch of feature maps.

    Attributes:
        grid: The height and width after the latest convolution or down-sampling.
        maps: The latest maps [N, C, *grid].
        source: The tensor that the module itself computed. It is `maps`, or the tokens that were arranged as `maps`.
        convolutions: How many convolutions have run.
        shrunk_window: A pooling window that was larger than its maps, and so was replaced by global pooling.
        failed_input: The input of the call that raised `SizeMismatchError`.
    """

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count
        self.grid: tuple[int, ...] | None = None
        self.maps: Tensor | None = None
        self.source: Tensor | None = None
        self.convolutions = 0
        self.shrunk_window: tuple[int, ...] | None = None
        self.failed_input: Tensor | None = None

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        first = args[0] if args else kwargs.get("input")
        if name in _GLOBAL_POOLS and first.ndim == 4:
            return self._pool(name, function, first, args, kwargs)
        try:
            result = function(*args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            if self.maps is not None and (name in ("view", "reshape") or (name == "linear" and first.ndim == 2)):
                self.failed_input = first
                raise SizeMismatchError(str(error)) from error
            raise
        if self._is_per_image(result):
            self._see(name, first, result)
        return result

    def tokens_as_maps(self, tokens: Tensor) -> Tensor | None:
        """Arrange a transformer's tokens [N, n, C] on the grid, without its class token. `None` if they do not fit."""
        if self.grid is None:
            return None
        positions = self.grid[0] * self.grid[1]
        if not 0 <= tokens.shape[1] - positions <= _MAX_PREFIX_TOKENS:
            return None
        return tokens[:, -positions:].mT.unflatten(2, self.grid)

    def _pool(self, name: str, function: Callable[..., Any], maps: Tensor, args: Sequence[Any], kwargs: Any) -> Tensor:
        """Run a pooling with a fixed window. A stride of 2 is part of the network; any other is its final pooling."""
        settings = dict(zip(("kernel_size", "stride"), args[1:], strict=False)) | kwargs
        window = _pair(settings["kernel_size"])
        stride = max(_pair(settings.get("stride") or window))
        try:
            result = function(*args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            if window[0] <= maps.shape[2] and window[-1] <= maps.shape[3]:
                raise
            # A network for 84 px that ends in AvgPool2d(5) means to pool all of its maps, also at 32 px.
            self.shrunk_window = tuple(window)
            result = _GLOBAL_POOLS[name](maps, 1)
        if not self._is_per_image(result) or self._is_attention(result) or self.grid is None:
            return result
        if stride == 2 and not _is_one_position(result):
            self._take_new(result)
        else:
            self._see_final_pooling(maps)
        return result

    def _see(self, name: str, first: Any, result: Tensor) -> None:
        if name == "conv2d":
            self.convolutions += 1
        if self._is_attention(result):
            return
        if name in _MAKES_NEW_MAPS:
            # A convolution of a pooled vector is really a linear layer, as in squeeze-and-excitation.
            on_pooled_vector = _is_one_position(first) and _is_one_position(result) and self.grid != (1, 1)
            if not on_pooled_vector:
                self._take_new(result)
        elif "pool2d" in name:
            self._see_final_pooling(first)
        elif name in ("linear", "conv1d"):
            at_several_positions = result[0].numel() > max(result.shape[1:])
            if at_several_positions:  # the network goes on with tokens, so the maps so far are not its last
                self._take(None, None)
        elif tuple(result.shape[2:]) == self.grid and (name not in _PREPARES_POOLING or self.maps is None):
            self._take(result, result)
        elif result.ndim == 3 and name in _ENDS_A_TRANSFORMER_BLOCK:
            maps = self.tokens_as_maps(result)
            if maps is not None:
                self._take(maps, result)

    def _see_final_pooling(self, pooled: Tensor) -> None:
        """After layers on tokens, the input of the pooling is the only place where the maps appear again."""
        if self.grid is not None and self.maps is None and not _is_one_position(pooled):
            self._take(pooled, pooled)

    def _take_new(self, maps: Tensor) -> None:
        self.grid = tuple(maps.shape[2:])
        self._take(maps, maps)

    def _take(self, maps: Tensor | None, source: Tensor | None) -> None:
        self.maps, self.source = maps, source

    def _is_per_image(self, result: object) -> bool:
        if not isinstance(result, Tensor) or not result.is_floating_point():
            return False
        return result.ndim > 2 and len(result) == self.count

    def _is_attention(self, result: Tensor) -> bool:
        """One channel that is computed from maps holds weights for their positions, and no features."""
        return result.ndim == 4 and result.shape[1] == 1 and self.maps is not None


def _is_one_position(maps: Tensor) -> bool:
    return tuple(maps.shape[2:]) == (1, 1)
