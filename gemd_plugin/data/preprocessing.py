"""From a picture to a backbone's input."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from gemd_plugin.errors import check_choice, check_integer, check_number, unknown

MAX_INPUT_SIZE = 2048
_FILTERS = {name: Image.Resampling[name.upper()] for name in ("nearest", "bilinear", "bicubic", "lanczos")}


@dataclass(frozen=True)
class Preprocessing:
    """Resize to `size` pixels a side, then normalise each channel.

    Attributes:
        resize: timm's modes scale to size / crop_fraction and keep the centre: "crop" scales the shorter side,
            "squash" both, and "border" the longer one, padding with `mean`. "stretch" is Meta-Dataset's decoding:
            bilinear, corners aligned, no antialiasing, no rounding. The defaults are Meta-Dataset's too.
        mean, std: one number for each colour, or one for all, on a scale from 0 to 1.
    """

    size: int = 84
    resize: Literal["crop", "squash", "border", "stretch"] = "stretch"
    crop_fraction: float = 1.0
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)

    def __post_init__(self) -> None:
        check_integer("image size", self.size, 8, MAX_INPUT_SIZE)
        check_choice("resize", self.resize, ("crop", "squash", "border", "stretch"))
        check_choice("interpolation", self.interpolation, _FILTERS)
        check_number("crop_fraction", self.crop_fraction)
        if self.resize in ("squash", "border") and self.crop_fraction < 0.25:
            raise ValueError(f"crop_fraction must be at least 0.25 for {self.resize}, not {self.crop_fraction}.")
        object.__setattr__(self, "mean", _per_colour("mean", self.mean))
        object.__setattr__(self, "std", _per_colour("std", self.std))

    def updated(self, settings: "Mapping[str, Any] | Preprocessing") -> "Preprocessing":
        """With the fields that a user gave."""
        if isinstance(settings, Preprocessing):
            return settings
        if not isinstance(settings, Mapping):
            raise ValueError(f'preprocessing must be a dictionary such as {{"size": 28}}, not {settings!r}.')
        known = [field.name for field in fields(self)]
        for key in settings:
            if key not in known:
                raise unknown("key of preprocessing", key, known)
        return replace(self, **settings)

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
        if self.resize != "crop":
            return to_tensor(self._scaled_and_centred(picture))
        kept = min(picture.size) * min(self.crop_fraction, 1.0)
        left, top = (picture.width - kept) / 2, (picture.height - kept) / 2
        # Resizing only the kept box bounds the memory that a very long, thin picture takes.
        return to_tensor(picture.resize(side, _FILTERS[self.interpolation], (left, top, left + kept, top + kept)))

    def _scaled_and_centred(self, picture: Image.Image) -> Image.Image:
        full = math.floor(self.size / self.crop_fraction)
        width, height = (
            full if self.resize == "squash" else max(1, round(side / (max(picture.size) / full)))
            for side in picture.size
        )
        fill = tuple(min(max(round(255 * mean), 0), 255) for mean in (self.mean * 3)[:3])
        canvas = Image.new("RGB", (self.size, self.size), fill)
        left, top = (
            (self.size - side) // 2 if side < self.size else -round((side - self.size) / 2) for side in (width, height)
        )
        canvas.paste(picture.resize((width, height), _FILTERS[self.interpolation]), (left, top))
        return canvas

    def normalise(self, images: Tensor) -> Tensor:
        """[..., 3, H, W] with values from 0 to 1, to the backbone's scale."""
        return (images - images.new_tensor(self.mean)[:, None, None]) / images.new_tensor(self.std)[:, None, None]


def _per_colour(name: str, given: Any) -> tuple[float, ...]:
    """A tuple, since JSON and YAML give lists, which would not compare equal to one."""
    values = given.tolist() if isinstance(given, Tensor | np.ndarray) else given
    values = tuple(values) if isinstance(values, Sequence) else (values,) * 3
    usable = all(isinstance(value, Real) and math.isfinite(value) and (value or name == "mean") for value in values)
    if not usable or len(values) not in (1, 3):
        which = "three numbers" if name == "mean" else "three numbers other than 0"
        raise ValueError(f"preprocessing's {name} must be {which}, one per colour, or one for all; not {given!r}.")
    return values


def to_tensor(picture: Image.Image) -> Tensor:
    """An RGB picture as [3, H, W], with values from 0 to 1."""
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1).float().div_(255)
