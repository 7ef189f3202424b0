"""Descriptors that several heads share."""

import torch
from torch import Tensor, nn

from gemd_plugin.errors import check_integer
from gemd_plugin.maths.chunks import in_chunks
from gemd_plugin.maths.moments import local_features, mean_and_factor
from gemd_plugin.maths.roots import MAX_ITERATIONS, covariance_root, safe_divisor
from gemd_plugin.maths.symmetric import to_triangle


def check_iterations(iterations: int | None) -> None:
    if iterations is not None:
        check_integer("iterations (None gives the exact root)", iterations, 1, MAX_ITERATIONS)


def root_triangles(factors: Tensor, iterations: int | None) -> Tensor:
    """For X [N, n, p]: the isometric triangle of the root of X'X, [N, p(p+1)/2]."""
    return in_chunks(lambda chunk: to_triangle(covariance_root(chunk, iterations)), factors, cost=_cost(factors))


def _cost(features: Tensor) -> int:
    return 4 * features.shape[2] * max(features.shape[1:])


def root_and_mean(features: Tensor, iterations: int | None) -> Tensor:
    """Local features [N, n, p] to [N, p(p+1)/2 + p]: the covariance root's isometric triangle, then the mean."""

    def describe(chunk: Tensor) -> Tensor:
        mean, factor = mean_and_factor(chunk)
        return torch.cat([to_triangle(covariance_root(factor, iterations)), mean], 1)

    return in_chunks(describe, features, cost=_cost(features))


class MeanPool(nn.Module):
    """[N, C, H, W] to the spatial mean [N, C]."""

    def forward(self, maps: Tensor) -> Tensor:
        return maps.mean((2, 3))


class LocalFeatures(nn.Module):
    """[N, C, H, W] to [N, HW, C]. Pre-training sees their mean."""

    def forward(self, maps: Tensor) -> Tensor:
        return local_features(maps).contiguous()

    def vector(self, features: Tensor) -> Tensor:
        return features.mean(1)


class GaussianFeatures(LocalFeatures):
    """Local features that stand for their Gaussian. Pre-training sees its root and mean."""

    def vector(self, features: Tensor) -> Tensor:
        return root_and_mean(features, iterations=5)


class RootAndMean(nn.Module):
    """[N, p, H, W] to `root_and_mean`."""

    def __init__(self, iterations: int | None) -> None:
        super().__init__()
        check_iterations(iterations)
        self.iterations = iterations

    def forward(self, maps: Tensor) -> Tensor:
        return root_and_mean(local_features(maps), self.iterations)


class Normalised(nn.Module):
    """`normalise=True`: a descriptor of maps that are first scaled so that |mean|^2 + tr(covariance) = length^2.

    GEMD's distances and fixed steps are ruled by the size of the features, which the paper's trained BatchNorm evens
    out. This does so for any backbone. It follows the reduction, so a trained reduction sees what it was trained on.
    """

    def __init__(self, descriptor: nn.Module, length: float = 1.0) -> None:
        super().__init__()
        self.descriptor, self.length = descriptor, length

    def forward(self, maps: Tensor) -> Tensor:
        size = torch.linalg.vector_norm(maps, dim=(1, 2, 3), keepdim=True) / maps.shape[2:].numel() ** 0.5
        return self.descriptor(maps * (self.length / safe_divisor(size)))

    def vector(self, descriptions: Tensor) -> Tensor:
        return getattr(self.descriptor, "vector", nn.Flatten())(descriptions)
