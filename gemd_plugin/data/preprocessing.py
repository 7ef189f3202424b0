"""Resizing and normalising a picture for a backbone."""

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

    The defaults are those of Meta-Dataset.

    Attributes:
        resize: "stretch" resizes as Meta-Dataset does: bilinear, with aligned corners, and without antialiasing or
            rounding. The other modes are timm's. They scale to size / crop_fraction and keep the centre. "crop" scales
            the shorter side to that length, "squash" both sides, and "border" the longer side, padding with `mean`.
        mean, std: One number for each colour, or one for all, on a scale from 0 to 1.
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
        """Return a copy with the fields in `settings` replaced. A whole `Preprocessing` replaces all of them."""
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
        """Turn an RGB picture into the backbone's input, [3, size, size]."""
        return self.normalise(self.resized(picture))

    def negative(self) -> "Preprocessing":
        """Return a preprocessing that also inverts the colours: ((1 - x) - mean) / std = (x - (1 - mean)) / -std."""
        return replace(self, mean=tuple(1 - mean for mean in self.mean), std=tuple(-std for std in self.std))

    def resized(self, picture: Image.Image) -> Tensor:
        """Resize an RGB picture to [3, size, size], with values from 0 to 1."""
        shape = (self.size, self.size)
        if self.resize == "stretch":
            return F.interpolate(to_tensor(picture)[None], shape, mode="bilinear", align_corners=True)[0]
        if self.resize != "crop":
            return to_tensor(self._scaled_and_centred(picture))
        # Crop first: scaling a very long, thin picture as a whole could take gigabytes.
        side = min(picture.size) * min(self.crop_fraction, 1.0)
        left, top = (picture.width - side) / 2, (picture.height - side) / 2
        return to_tensor(picture.resize(shape, _FILTERS[self.interpolation], (left, top, left + side, top + side)))

    def _scaled_and_centred(self, picture: Image.Image) -> Image.Image:
        longer_side = math.floor(self.size / self.crop_fraction)
        if self.resize == "squash":
            width = height = longer_side
        else:
            shrink = max(picture.size) / longer_side
            width, height = (max(1, round(side / shrink)) for side in picture.size)
        mean = self.mean if len(self.mean) == 3 else self.mean * 3
        fill = tuple(min(max(round(255 * value), 0), 255) for value in mean)
        canvas = Image.new("RGB", (self.size, self.size), fill)
        scaled = picture.resize((width, height), _FILTERS[self.interpolation])
        canvas.paste(scaled, (self._centring_offset(width), self._centring_offset(height)))
        return canvas

    def _centring_offset(self, side: int) -> int:
        """Padding and cropping round differently, as they do in timm."""
        if side < self.size:
            return (self.size - side) // 2
        return -round((side - self.size) / 2)

    def normalise(self, images: Tensor) -> Tensor:
        """Return (images - mean) / std, for images [..., 3, H, W] with values from 0 to 1."""
        return (images - images.new_tensor(self.mean)[:, None, None]) / images.new_tensor(self.std)[:, None, None]

    def unnormalise(self, images: Tensor) -> Tensor:
        """The inverse of `normalise`."""
        return images * images.new_tensor(self.std)[:, None, None] + images.new_tensor(self.mean)[:, None, None]


def _per_colour(name: str, setting: Any) -> tuple[float, ...]:
    """Check `mean` or `std` and make it a tuple. The lists of JSON and YAML would not compare equal to tuples."""
    values = setting.tolist() if isinstance(setting, Tensor | np.ndarray) else setting
    values = tuple(values) if isinstance(values, Sequence) else (values,) * 3
    finite = all(isinstance(value, Real) and math.isfinite(value) for value in values)
    if not finite or len(values) not in (1, 3) or (name == "std" and 0 in values):
        wanted = "three numbers" if name == "mean" else "three numbers other than 0"
        raise ValueError(f"preprocessing's {name} must be {wanted}, one per colour, or one for all; not {setting!r}.")
    return values


def to_tensor(picture: Image.Image) -> Tensor:
    """Turn an RGB picture into a tensor [3, H, W], with values from 0 to 1."""
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1).float().div_(255)
