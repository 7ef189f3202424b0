"""Extra views of an image: fixed mirrors, zooms, shifts and turns.

An evaluation adds them to the support set. A classifier takes the mean of their descriptions, for every photo.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from gemd_plugin.data.photo import View
from gemd_plugin.errors import check_choice
from gemd_plugin.models.few_shot import FewShotModel

_COS, _SIN = math.cos(math.radians(10)), math.sin(math.radians(10))
VIEWS: dict[str, list[View]] = {
    "mirror": [(-1, 0, 0, 0, 1, 0)],
    "zoom": [(scale, 0, 0, 0, scale, 0) for scale in (0.8, 1.2)],
    "shift": [(1, 0, right, 0, 1, down) for right in (-0.125, 0.125) for down in (-0.125, 0.125)],
    "turn": [(_COS, -sin, 0, sin, _COS, 0) for sin in (-_SIN, _SIN)],
}


def named_views(names: Sequence[str]) -> list[View | None]:
    """Return `None`, which stands for the unchanged image, followed by the `VIEWS` of each name."""
    for name in names:
        check_choice("kind of view", name, VIEWS)
    return [None, *(view for name in dict.fromkeys(names) for view in VIEWS[name])]


def viewed(pixels: Tensor, view: View | None) -> Tensor:
    """Return one view of an image [C, H, W], at the same size. Outside the image, its edge pixels are repeated."""
    if view is None:
        return pixels
    grid = F.affine_grid(pixels.new_tensor(view).view(1, 2, 3), [1, *pixels.shape], align_corners=False)
    return F.grid_sample(pixels[None], grid, padding_mode="border", align_corners=False)[0]


def mean_description(model: FewShotModel, images: Tensor, names: Sequence[str]) -> Tensor:
    """Describe images [N, C, H, W] by the mean description of their `named_views`."""
    if not names:
        return model.describe(images)
    views = named_views(names)
    seen = torch.stack([viewed(image, view) for image in images for view in views])
    # The batches stay as large as the given one. One image's views share a batch, so an export traces the model once.
    descriptions = torch.cat([model.describe(batch) for batch in seen.split(max(len(images), len(views)))])
    return descriptions.unflatten(0, (len(images), len(views))).mean(1)
