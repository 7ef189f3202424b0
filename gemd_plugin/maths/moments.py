"""Statistics of one image's local features, and of a class's images."""

import torch
import torch.nn.functional as F
from torch import Tensor


def local_features(maps: Tensor) -> Tensor:
    """View maps [N, C, H, W] as one feature for each position, row by row: [N, HW, C]."""
    return maps.flatten(2).mT


def mean_and_factor(features: Tensor) -> tuple[Tensor, Tensor]:
    """For features [..., n, p], return their mean [..., p] and a factor X [..., n, p] of their covariance X'X.

    The covariance has the divisor n.
    """
    mean = features.mean(-2)
    return mean, (features - mean[..., None, :]).mul_(features.shape[-2] ** -0.5)


def one_hot(targets: Tensor, ways: int, like: Tensor) -> Tensor:
    """Encode targets [N] as [ways, N], with classes first, in the dtype of `like`."""
    return (targets == torch.arange(ways, device=targets.device)[:, None]).to(like.dtype)


def class_means(values: Tensor, targets: Tensor, ways: int) -> Tensor:
    """Average values [N, ...] within each class: [ways, ...]."""
    members = one_hot(targets, ways, values)
    shares = members / members.sum(1, keepdim=True)
    return (shares @ values.flatten(1)).unflatten(1, values.shape[1:])


def by_class(values: Tensor, targets: Tensor, ways: int) -> tuple[Tensor, ...]:
    """Split values [N, ...] into one tensor [shots, ...] for each class."""
    shots = torch.bincount(targets, minlength=ways).tolist()
    return values[targets.argsort(stable=True)].split(shots)


def gram(vectors: Tensor) -> Tensor:
    """Return the inner products [..., N, N] of vectors [..., N, D]."""
    return vectors @ vectors.mT


def unit_norm(vectors: Tensor) -> Tensor:
    return F.normalize(vectors, dim=-1, eps=1e-8)


def squared_distances(first: Tensor, second: Tensor) -> Tensor:
    """Return |a - b|^2 for each a in `first` [..., M, D] and each b in `second` [..., K, D]: [..., M, K]."""
    origin = second.detach().mean(-2, keepdim=True)  # an origin near the points keeps the rounding error small
    first, second = first - origin, second - origin
    return first.square().sum(-1)[..., None] + second.square().sum(-1)[..., None, :] - 2 * first @ second.mT
