"""DeepEMD's other ways to choose an image's nodes: a feature pyramid, a grid of crops, and random crops.

A box is (left, top, right, bottom), with the image as the unit square.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gemd_plugin.errors import check_integer
from gemd_plugin.heads.descriptors import LocalFeatures
from gemd_plugin.maths.moments import local_features


class FeaturePyramid(LocalFeatures):
    """Maps [N, C, H, W] to nodes [N, HW + cells, C]: every position, and then the mean over each cell of the grids."""

    def __init__(self, grids: Sequence[int]) -> None:
        super().__init__()
        self.grids = _checked_grids(grids)

    def forward(self, maps: Tensor) -> Tensor:
        features = local_features(maps)
        height, width = maps.shape[2:]
        cells = [torch.kron(_pooling(height, side, maps), _pooling(width, side, maps)) for side in self.grids]
        return torch.cat([features, torch.cat(cells) @ features], 1)

    def extra_boxes(self) -> Tensor:
        """Return the boxes of the nodes that follow the map's positions. Figures draw them."""
        return _cell_boxes(self.grids)


class ImageCrops(nn.Module):
    """Images [N, 3, H, W] to V crops each, [N, V, 3, H, W]. Each crop becomes one node.

    In training, every image gets new random crops. In evaluation all images get the same, so that their descriptions
    can be cached.
    """

    def boxes(self) -> Tensor:
        """Return the boxes [V, 4] of one image's crops. A mirrored crop has left > right."""
        raise NotImplementedError

    def forward(self, images: Tensor) -> Tensor:
        if self.training:
            return _cut_out(images, torch.stack([self.boxes() for _ in images]))
        return _cut_out(images, self.boxes().repeat(len(images), 1, 1))


class GridCrops(ImageCrops):
    """Each cell of the grids, enlarged twofold (in training, one- to threefold) and clipped to the image."""

    def __init__(self, grids: Sequence[int]) -> None:
        super().__init__()
        self.grids = _checked_grids(grids)

    def extra_repr(self) -> str:
        return f"grids={self.grids}"

    def boxes(self) -> Tensor:
        cells = _cell_boxes(self.grids)
        zoom = 1 + 2 * torch.rand(len(cells), 1, device="cpu") if self.training else 2
        centre = (cells[:, :2] + cells[:, 2:]) / 2
        half_size = (cells[:, 2:] - cells[:, :2]) * zoom / 2
        return torch.cat([centre - half_size, centre + half_size], 1).clamp(0, 1)


class RandomCrops(ImageCrops):
    """Crops of 8% to 100% of the area, with an aspect ratio from 3/4 to 4/3. About half of them are mirrored."""

    def __init__(self, patches: int) -> None:
        super().__init__()
        check_integer("patches", patches, 1, 256)
        self.patches = patches

    def extra_repr(self) -> str:
        return f"patches={self.patches}"

    def boxes(self) -> Tensor:
        generator = None if self.training else torch.Generator().manual_seed(0)
        area, aspect, mirror, x, y = torch.rand(5, self.patches, generator=generator, device="cpu")  # from 0 to 1
        area = 0.08 + 0.92 * area
        aspect = ((2 * aspect - 1) * math.log(4 / 3)).exp()
        size = (area[:, None] * torch.stack([aspect, 1 / aspect], 1)).sqrt().clamp_max(1)
        corner = torch.stack([x, y], 1) * (1 - size)
        boxes = torch.cat([corner, corner + size], 1)
        return torch.where(mirror[:, None] < 0.5, boxes[:, [2, 1, 0, 3]], boxes)


def _checked_grids(grids: Sequence[int] | int) -> tuple[int, ...]:
    sides = tuple(grids) if isinstance(grids, list | tuple) else (grids,)
    if not sides:
        raise ValueError("grids must hold at least one whole number, as in grids=[2,3].")
    for side in sides:
        check_integer("grids", side, 1, 16)
    return sides  # type: ignore[return-value]


def _cell_boxes(grids: Sequence[int]) -> Tensor:
    """Return the boxes [cells, 4] of each grid in turn, row by row."""
    boxes = []
    for side in grids:
        steps = torch.arange(side, device="cpu")
        corners = torch.cartesian_prod(steps, steps).flip(1)
        boxes.append(torch.cat([corners, corners + 1], 1) / side)
    return torch.cat(boxes)


def _pooling(length: int, side: int, like: Tensor) -> Tensor:
    """Return adaptive average pooling as a matrix [side, length]. On MPS, torch's needs `side` to divide `length`."""
    positions = torch.arange(length, device=like.device)
    cells = torch.arange(side, device=like.device)[:, None]
    overlaps = ((positions + 1) * side > cells * length) & (positions * side < (cells + 1) * length)
    weights = overlaps.to(like)
    return weights / weights.sum(1, keepdim=True)


def _cut_out(images: Tensor, boxes: Tensor) -> Tensor:
    """Cut the boxes [N, V, 4] out of images [N, 3, H, W], and resize each to H x W."""
    left, top, right, bottom = boxes.flatten(0, 1).to(images).unbind(1)
    zero = torch.zeros_like(left)
    affine = torch.stack([right - left, zero, left + right - 1, zero, bottom - top, top + bottom - 1], 1)
    repeated = images.repeat_interleave(boxes.shape[1], 0)
    grid = F.affine_grid(affine.view(-1, 2, 3), list(repeated.shape), align_corners=False)
    # MPS lacks padding_mode="border", so the grid is kept within the centres of the outer pixels instead.
    height, width = images.shape[2:]
    limits = 1 - 1 / grid.new_tensor([width, height])
    return F.grid_sample(repeated, grid.clamp(-limits, limits), align_corners=False).unflatten(0, boxes.shape[:2])
