"""GEMD-multi's descriptor: several parts of length 1 for each backbone, joined into one vector."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gemd_plugin.errors import check_integer
from gemd_plugin.heads.descriptors import check_iterations, in_root_chunks
from gemd_plugin.heads.reduction import make_reduction
from gemd_plugin.maths.chunks import in_chunks
from gemd_plugin.maths.moments import local_features, unit_norm
from gemd_plugin.maths.roots import covariance_root, safe_divisor, safe_sqrt
from gemd_plugin.maths.symmetric import to_triangle, triangle_size

# The standard deviations of the Gaussian windows, on a map that reaches from -1 to 1.
_WIDE, _NARROW = 0.6, 0.3


class _Root(NamedTuple):
    """One covariance root: the index of its stage, its share of `dim`, and its window (`None` for the whole map)."""

    stage: int
    share: float
    window: float | None


class StageParts(nn.Module):
    """Describes an image by the stages of one backbone. The parts come in this order:

    1. The main roots: the covariance root of the stage before the last under a wide window, and that of the whole
       last stage. Without `details`, every earlier stage has such a root.
    2. The global part: the class token, or else the mean and the root mean square of the last stage.
    3. The details: the roots of the still earlier stages under the wide window, and of every stage under a narrow one.

    Attributes:
        sizes: The number of entries of each part.
        main_parts: The number of main roots, plus one for the global part.
    """

    def __init__(
        self, widths: Sequence[int], dim: int | None, iterations: int | None, class_token: bool, details: bool
    ) -> None:
        super().__init__()
        check_iterations(iterations)
        if dim is not None:
            check_integer("dim", dim, 2)
        map_widths = widths[:-1] if class_token else widths
        if not map_widths:
            raise ValueError("gemd_multi needs a stage of maps beside the class token, as in stages=[-1,token].")
        self.iterations = iterations
        self.class_token = class_token
        self.stage_count = len(widths)

        last = len(map_widths) - 1
        first_main = max(last - 1, 0) if details else 0
        self.roots = [_Root(stage, 3 / 4, _WIDE) for stage in range(first_main, last)] + [_Root(last, 1, None)]
        self.main_parts = len(self.roots) + 1
        if details:
            self.roots += [_Root(stage, 1 / 2, _WIDE) for stage in range(first_main)]
            self.roots += [_Root(stage, 1 / 2, _NARROW) for stage in range(last + 1)]

        self.reductions = nn.ModuleList()
        self.sizes: list[int] = []
        for root in self.roots:
            width = map_widths[root.stage]
            reduced = width if dim is None else min(width, int(dim * root.share))
            self.reductions.append(make_reduction(width, reduced))
            self.sizes.append(triangle_size(reduced))
        self.sizes.insert(self.main_parts - 1, widths[-1] if class_token else 2 * widths[-1])

    def forward(self, maps: Tensor | list[Tensor]) -> Tensor:
        stages = [maps] if isinstance(maps, Tensor) else maps
        # Without chunks, the descriptions of many unlabelled images would be held several times over.
        copies = 8 if stages[-1].requires_grad else 1  # autograd keeps far more than the result
        return in_chunks(self._describe, *stages, cost=copies * sum(self.sizes))

    def _describe(self, *stages: Tensor) -> Tensor:
        last = stages[-2] if self.class_token else stages[-1]
        squares = last.square()
        response = safe_sqrt(squares.sum(1, keepdim=True))  # the length of the feature at each position

        parts = []
        for root, reduction in zip(self.roots, self.reductions, strict=True):
            maps = reduction(stages[root.stage])
            weights = torch.ones_like(response) if root.window is None else _object_weights(response, maps, root.window)
            parts.append(_unit_root(maps, weights, self.iterations))

        if self.class_token:
            global_part = unit_norm(stages[-1].mean((2, 3)))
        else:
            mean, root_mean_square = last.mean((2, 3)), safe_sqrt(squares.mean((2, 3)))
            global_part = torch.cat([unit_norm(mean), unit_norm(root_mean_square)], 1) / 2**0.5
        parts.insert(self.main_parts - 1, global_part)
        return torch.cat(parts, 1)


class JoinedParts(nn.Module):
    """Describes an image by the parts of several backbones. It gets their stages as one list."""

    def __init__(self, backbones: Sequence[StageParts]) -> None:
        super().__init__()
        self.backbones = nn.ModuleList(backbones)
        self.sizes = [size for parts in backbones for size in parts.sizes]
        self._stage_counts = [parts.stage_count for parts in backbones]

    def forward(self, stages: list[Tensor]) -> Tensor:
        descriptions, start = [], 0
        for parts, count in zip(self.backbones, self._stage_counts, strict=True):
            descriptions.append(parts(stages[start : start + count]))
            start += count
        return torch.cat(descriptions, 1)


def _object_weights(response: Tensor, maps: Tensor, window: float) -> Tensor:
    """Weight the positions of `maps` by how likely they are to show the object: [N, 1, H, W].

    Earlier stages respond to the background too. The weight is the last stage's `response` times a Gaussian, whose
    standard deviation is `window`.
    """

    def centres(side: int) -> Tensor:
        return (2 * torch.arange(side, dtype=maps.dtype, device=maps.device) + 1) / side - 1

    height, width = maps.shape[2:]
    gaussian = (-(centres(height)[:, None].square() + centres(width).square()) / (2 * window**2)).exp()
    return nn.functional.interpolate(response, (height, width), mode="bilinear") * gaussian


def _unit_root(maps: Tensor, weights: Tensor, iterations: int | None) -> Tensor:
    """Return the root of the maps' covariance under the positions' `weights`, as a triangle of length 1."""
    weights = local_features(weights / safe_divisor(weights.sum((2, 3), keepdim=True)))
    features = local_features(maps)
    factors = (features - (weights * features).sum(1, keepdim=True)) * safe_sqrt(weights)
    root = in_root_chunks(lambda chunk: to_triangle(covariance_root(chunk, iterations)), factors)
    # The root of a constant map is only rounding error, which must not be scaled up to length 1.
    rounding = 1e-5 * features.mean(1).norm(dim=1, keepdim=True)
    return root / (root.norm(dim=1, keepdim=True) + rounding + 1e-12)
