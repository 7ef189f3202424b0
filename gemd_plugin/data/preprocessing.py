"""From a picture to a backbone's input."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from gemd_plugin.errors import check_choice, check_integer, check_number

MAX_INPUT_SIZE = 2048
_FILTERS = {name: Image.Resampling[name.upper()] for name in ("nearest", "bilinear", "bicubic", "lanczos")}


@dataclass(frozen=True)
class Preprocessing:
    """Resize to `size` pixels a side, then normalise each channel.

    `resize="crop"` scales the shorter side to size / crop_fraction and keeps the centre. `resize="stretch"` is
    Meta-Dataset's decoding: bilinear, corners aligned, no antialiasing, no rounding. The defaults are that too.
    """

    size: int = 84
    resize: Literal["crop", "stretch"] = "stretch"
    crop_fraction: float = 1.0
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)

    def __post_init__(self) -> None:
        check_integer("image size", self.size, 8, MAX_INPUT_SIZE)
        check_choice("resize", self.resize, ("crop", "stretch"))
        check_choice("interpolation", self.interpolation, _FILTERS)
        check_number("crop_fraction", self.crop_fraction)
        # JSON and YAML give lists, which would not compare equal to tuples.
        object.__setattr__(self, "mean", tuple(self.mean))
        object.__setattr__(self, "std", tuple(self.std))

    def __call__(self, picture: Image.Image) -> Tensor:
        """An RGB picture to [3, size, size]."""
        return self.normalise(self.resized(picture))

    def negative(self) -> "Preprocessing":
        """What gives a picture's negative the input that this gives the picture."""
        return replace(self, mean=tuple(1 - mean for mean in self.mean), std=tuple(-std for std in self.std))

    def resized(self, picture: Image.Image) -> Tensor:
        """An RGB picture to [3, size, size], with values from 0 to 1."""
        side = (self.size, self.size)
        if self.resize == "stretch":
            return F.interpolate(to_tensor(picture)[None], side, mode="bilinear", align_corners=True)[0]
        kept = min(picture.size) * min(self.crop_fraction, 1.0)
        left, top = (picture.width - kept) / 2, (picture.height - kept) / 2
        # Resizing only the kept box bounds the memory that a very long, thin picture takes.
        return to_tensor(picture.resize(side, _FILTERS[self.interpolation], (left, top, left + kept, top + kept)))

    def normalise(self, images: Tensor) -> Tensor:
        """[..., 3, H, W] with values from 0 to 1, to the backbone's scale."""
        return (images - images.new_tensor(self.mean)[:, None, None]) / images.new_tensor(self.std)[:, None, None]


def to_tensor(picture: Image.Image) -> Tensor:
    """An RGB picture as [3, H, W], with values from 0 to 1."""
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1).float().div_(255)
