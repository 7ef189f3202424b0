"""Any network as a function from images to feature maps."""

import copy
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from gemd_plugin.abilities import Stage
from gemd_plugin.backbones.own_modules import own_stages, returned_stages
from gemd_plugin.backbones.timm_models import is_timm_model, timm_stages
from gemd_plugin.contract import evaluating
from gemd_plugin.data.preprocessing import Preprocessing
from gemd_plugin.errors import ModelWarning

REVISION = 2
"""Which maps a network gives. Files keep the revision that wrote them, so that what they hold stays comparable.

Revision 1 stops before a timm model's final convolution, takes what a user's module returns as it is, resizes
DINOv2's position embeddings with antialiasing, and ignores timm's `crop_mode`.
"""

_USUAL_SIZES = (28, 32, 224)
_LARGEST_REAL_PROBE = 512


@dataclass(frozen=True)
class _Probe:
    """What one pass over blank images showed."""

    in_channels: int
    channels: dict[Stage, int]
    positions: int
    has_maps: bool


class Backbone(nn.Module):
    """Images [N, 3, H, W] to the last feature maps [N, C, h, w].

    Attributes:
        preprocessing: how a picture becomes this network's input.
        config: the arguments that make `create_backbone` rebuild it; None for a user's module.
        size_is_open: whether `preprocessing.size` is only a default, which gives way if the module refuses it.
        unknown_inputs: the sizes of the tensors that it was trained on, if nobody said how those were prepared.
    """

    _anchor: Tensor

    def __init__(
        self,
        network: nn.Module,
        preprocessing: Preprocessing,
        config: dict[str, Any] | None = None,
        *,
        name: str | None = None,
        revision: int = REVISION,
        size_is_open: bool = False,
    ) -> None:
        super().__init__()
        self.network, self.config, self.revision, self.size_is_open = network, config, revision, size_is_open
        self.name = name or type(network).__name__
        self.unknown_inputs: set[int] = set()  # shared with shallow copies, as the weights are
        self._preprocessing, self._preprocessing_stated = preprocessing, False
        self._probe: _Probe | None = None
        self._reached: dict[tuple[Stage, ...], set[str]] = {}
        if next(network.parameters(), None) is None:  # something must follow .to(device)
            self.register_buffer("_anchor", torch.zeros(0, device="cpu"), persistent=False)

    @property
    def preprocessing(self) -> Preprocessing:
        return self._preprocessing

    @preprocessing.setter
    def preprocessing(self, preprocessing: Preprocessing) -> None:
        self._preprocessing, self._preprocessing_stated, self.size_is_open = preprocessing, True, False
        self.unknown_inputs, self._probe = set(), None

    def with_preprocessing(self, preprocessing: Preprocessing) -> "Backbone":
        """A backbone on the same weights."""
        other = copy.copy(self)
        other._preprocessing, other.size_is_open, other._probe = preprocessing, False, None
        return other

    @property
    def channels(self) -> dict[Stage, int]:
        """The width of each stage that it offers."""
        return self._probed().channels

    @property
    def out_channels(self) -> int:
        return self.channels[-1]

    @property
    def positions(self) -> int:
        """Of the last maps, at `preprocessing.size`."""
        return self._probed().positions

    @property
    def has_maps(self) -> bool:
        """False for a module in which only vectors were found."""
        return self._probed().has_maps

    @property
    def like(self) -> Tensor:
        """A tensor with the device and dtype that inputs need."""
        return next(tensor for tensor in chain(self.parameters(), self.buffers()) if tensor.is_floating_point())

    def forward(self, images: Tensor) -> Tensor:
        return self.stages(images)[-1]

    def stages(self, images: Tensor) -> dict[Stage, Tensor]:
        """The last stages' maps (-1 is the last); as 1x1 maps, a ViT's class "token" and a module's own "vector"."""
        if not isinstance(images, Tensor) or (self.config and (images.ndim != 4 or not images.is_floating_point())):
            found = f"{images.dtype} {list(images.shape)}" if isinstance(images, Tensor) else type(images).__name__
            raise ValueError(f"images must be a floating-point tensor [N, 3, H, W], not {found}.")
        if (self.config or self._probe) and images.ndim == 4 and images.shape[1] != (expected := self._in_channels()):
            if images.shape[1] == 1:  # grey, as learn2learn's Omniglot comes
                images = images.expand(-1, expected, -1, -1)
            elif self.config:
                raise ValueError(f"images must have shape [N, {expected}, H, W], not {list(images.shape)}.")
        return self._run(images)

    def _run(self, images: Tensor) -> dict[Stage, Tensor]:
        if is_timm_model(self.network):
            return timm_stages(self.network, images, final_layers=self.revision > 1)
        return own_stages(self.network, images) if self.revision > 1 else returned_stages(self.network(images))

    def place(self, device: torch.device) -> None:
        """Move to `device`, in the layout that convolutions are fastest in. A user's module keeps its layout."""
        self.to(device)
        if self.config:
            self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def prepared(self, images: Tensor) -> Tensor:
        """Images [N, 3, H, W] with the device, dtype, channels and layout that the network takes."""
        images = images.to(self.like)
        if self._in_channels() == 1:
            images = images.mean(1, keepdim=True)
        return images.contiguous(memory_format=torch.channels_last if self.config else torch.contiguous_format)

    def blank_image(self) -> Tensor:
        channels, size = self._in_channels(), self.preprocessing.size
        return self.prepared(torch.zeros(1, channels, size, size, device="cpu"))

    def _in_channels(self) -> int:
        return self.config.get("in_chans", 3) if self.config else self._probed().in_channels

    def _probed(self) -> _Probe:
        """Run blank images, which leave no trace in BatchNorm's statistics, in the first shape that fits."""
        failures = []
        for channels, size in () if self._probe else dict.fromkeys(self._likely_inputs()):
            try:
                stages = self._run_blank(channels, size)
            except (RuntimeError, AssertionError, ValueError, ArithmeticError, IndexError) as error:
                failures.append((channels, size, error))
                continue
            has_maps = is_timm_model(self.network) or "vector" in stages or stages[-1].shape[2:] != (1, 1)
            widths = {stage: maps.shape[1] for stage, maps in stages.items()}
            self._probe = _Probe(channels, widths, stages[-1][0, 0].numel(), has_maps)
            if self.size_is_open:
                self._preprocessing = replace(self._preprocessing, size=size)
            break
        if self._probe is None:
            channels, size, failure = failures[0]
            raise ValueError(
                f"The backbone {self.name} fails on an image of shape {[channels, size, size]}: "
                f"{str(failure).rstrip('.')}. Set an image_size that it takes, or make the head with "
                "create_head(name, in_channels=...)."
            ) from failure
        return self._probe

    def _run_blank(self, channels: int, size: int) -> dict[Stage, Tensor]:
        shape = (1 if self.config else 2, channels, size, size)  # a BatchNorm without running statistics needs two
        with evaluating(self):
            if self.config and size > _LARGEST_REAL_PROBE:  # where a ViT takes minutes, shapes alone are followed
                with suppress(RuntimeError):  # which some networks do not allow
                    outline = copy.deepcopy(self).to("meta")
                    return outline._run(outline.like.new_zeros(shape))
            return self._run(self.like.new_zeros(shape))

    def _likely_inputs(self) -> Iterator[tuple[int, int]]:
        """(channels, size), the likeliest first. The first layer tells the channels, and if it is linear the size."""
        if self.config:
            yield self._in_channels(), self.preprocessing.size
            return
        first = next((module for module in self.modules() if isinstance(module, nn.Conv2d | nn.Linear)), None)
        counts = (first.in_channels, 3, 1) if isinstance(first, nn.Conv2d) else (3, 1)
        sizes = [self.preprocessing.size]
        if self.size_is_open and isinstance(first, nn.Linear):
            sizes += [side for count in counts if (side := math.isqrt(first.in_features // count)) >= 8]
        yield from ((count, size) for size in [*sizes, *_USUAL_SIZES * self.size_is_open] for count in counts)

    def reaching_every_weight(self, maps: Sequence[Tensor], stages: tuple[Stage, ...]) -> list[Tensor]:
        """`maps`, with a gradient of zero for the weights that come after them, such as a classifier's.

        MAML and DistributedDataParallel fail on a weight that gets no gradient at all.
        """
        if not any(each.requires_grad for each in maps):
            return list(maps)
        trained = {name: weight for name, weight in self.named_parameters() if weight.requires_grad}
        if stages not in self._reached:
            nodes = _graph_of(maps)
            self._reached[stages] = {
                name for name, weight in trained.items() if torch.autograd.graph.get_gradient_edge(weight).node in nodes
            }
        idle = [weight.flatten()[:0].sum() for name, weight in trained.items() if name not in self._reached[stages]]
        return [maps[0] + sum(idle), *maps[1:]] if idle else list(maps)

    def note_training(self, logits: Tensor, size: int) -> None:
        """If a gradient comes back through `logits`, the weights learn from tensors that the user has prepared."""
        if not self._preprocessing_stated:
            sizes = self.unknown_inputs
            logits.register_hook(lambda _: sizes.add(size))

    def warn_of_unknown_inputs(self) -> None:
        if self.unknown_inputs:
            own = self.preprocessing
            warnings.warn(
                f"{self.name} was trained on tensors whose preprocessing is unknown. Pictures will be given to it at "
                f"{own.size} px as (x - {own.mean}) / {own.std}, for x from 0 to 1, and accuracy suffers if it saw "
                "anything else. Say what it saw, as for inverted images from 0 to 1: save_checkpoint(model, path, "
                f'preprocessing={{"size": {max(self.unknown_inputs)}, "mean": 1, "std": -1}}).',
                ModelWarning,
                stacklevel=3,
            )


def _graph_of(tensors: Sequence[Tensor]) -> set[Any]:
    """The autograd nodes that `tensors` were computed through."""
    nodes: set[Any] = set()
    pending: list[Any] = [tensor.grad_fn for tensor in tensors]
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return nodes
