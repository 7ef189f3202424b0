"""DeepEMD's other ways to choose an image's nodes: a feature pyramid, a grid of crops, and random crops."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gemd_plugin.errors import check_integer
from gemd_plugin.heads.descriptors import LocalFeatures
from gemd_plugin.maths.moments import local_features


def _checked_grids(grids: Sequence[int] | int) -> tuple[int, ...]:
    sides = tuple(grids) if isinstance(grids, list | tuple) else (grids,)
    for side in sides or (None,):
        check_integer("grids", side, 1, 16)
    return sides  # type: ignore[return-value]


def _cells(side: int) -> Tensor:
    """The boxes (left, top, right, bottom) [side^2, 4] of a grid on the unit square, row by row."""
    steps = torch.arange(side, device="cpu")
    corners = torch.cartesian_prod(steps, steps).flip(1)
    return torch.cat([corners, corners + 1], 1) / side


def _pooling(length: int, side: int, like: Tensor) -> Tensor:
    """[side, length]: adaptive average pooling as a matrix. MPS has it only where `side` divides `length`."""
    places, cells = torch.arange(length, device=like.device), torch.arange(side, device=like.device)[:, None]
    inside = (((places + 1) * side > cells * length) & (places * side < (cells + 1) * length)).to(like)
    return inside / inside.sum(1, keepdim=True)


class Pyramid(LocalFeatures):
    """The map's positions, then its averages over each grid's cells: [N, HW + sum of side^2, C]."""

    def __init__(self, grids: Sequence[int]) -> None:
        super().__init__()
        self.grids = _checked_grids(grids)

    def forward(self, maps: Tensor) -> Tensor:
        features, (height, width) = local_features(maps), maps.shape[2:]
        cells = [torch.kron(_pooling(height, side, maps), _pooling(width, side, maps)) for side in self.grids]
        return torch.cat([features, torch.cat(cells) @ features], 1)

    def extra_boxes(self) -> Tensor:
        """Where the nodes that follow the map's positions lie on the unit square, for figures."""
        return torch.cat([_cells(side) for side in self.grids])


class Crops(nn.Module):
    """Images [N, 3, H, W] to crops [N, V, 3, H, W]. They are random in training and fixed otherwise.

    "grid": each cell enlarged twofold (in training, one- to threefold) and clipped to the image.
    "sampling": 8% to 100% of the area, aspect 3/4 to 4/3, half of them mirrored.
    """

    def __init__(self, variant: str, grids: Sequence[int], patches: int) -> None:
        super().__init__()
        check_integer("patches", patches, 1, 256)
        self.variant, self.grids, self.patches = variant, _checked_grids(grids), patches

    def extra_repr(self) -> str:
        return f"grid {self.grids}" if self.variant == "grid" else f"sampling {self.patches}"

    def boxes(self) -> Tensor:
        """(left, top, right, bottom) [V, 4] on the unit square; left > right in a mirrored crop."""
        # One fixed draw in evaluation makes a description a function of the image, which can be cached.
        generator = None if self.training else torch.Generator().manual_seed(0)
        if self.variant == "grid":
            cells = torch.cat([_cells(side) for side in self.grids])
            zoom = 1 + 2 * torch.rand(len(cells), 1, device="cpu") if self.training else 2
            centre, reach = (cells[:, :2] + cells[:, 2:]) / 2, (cells[:, 2:] - cells[:, :2]) * zoom / 2
            return torch.cat([centre - reach, centre + reach], 1).clamp(0, 1)
        area, aspect, mirror, *place = torch.rand(5, self.patches, generator=generator, device="cpu")
        stretch = ((2 * aspect - 1) * math.log(4 / 3)).exp()
        size = ((0.08 + 0.92 * area)[:, None] * torch.stack([stretch, 1 / stretch], 1)).sqrt().clamp_max(1)
        corner = torch.stack(place, 1) * (1 - size)
        boxes = torch.cat([corner, corner + size], 1)
        return torch.where(mirror[:, None] < 0.5, boxes[:, [2, 1, 0, 3]], boxes)

    def forward(self, images: Tensor) -> Tensor:
        boxes = torch.stack([self.boxes() for _ in images]) if self.training else self.boxes().repeat(len(images), 1, 1)
        left, top, right, bottom = boxes.flatten(0, 1).to(images).unbind(1)
        zero = torch.zeros_like(left)
        affine = torch.stack([right - left, zero, left + right - 1, zero, bottom - top, top + bottom - 1], 1)
        repeated = images.repeat_interleave(boxes.shape[1], 0)
        grid = F.affine_grid(affine.view(-1, 2, 3), list(repeated.shape), align_corners=False)
        edges = 1 - 1 / grid.new_tensor(images.shape[:1:-1])  # the outer pixels' centres: MPS has no border padding
        return F.grid_sample(repeated, grid.clamp(-edges, edges), align_corners=False).unflatten(0, boxes.shape[:2])
