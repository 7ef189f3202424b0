"""Gaussians under divergences: ADM's KL (Li et al., 2020), and the geometric Jensen-Shannon (Nielsen, 2019)."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from gemd_plugin.abilities import declares
from gemd_plugin.contract import Head, State
from gemd_plugin.errors import check_number
from gemd_plugin.heads.descriptors import GaussianFeatures
from gemd_plugin.heads.prototypes import Metric, PrototypeClassifier
from gemd_plugin.heads.reduction import ReductionKind, reduction_for
from gemd_plugin.maths.chunks import against_shared, in_chunks
from gemd_plugin.maths.gaussians import Density, Gaussians, geometric_jsd, kl_divergence, sample_moments, with_ridge
from gemd_plugin.maths.moments import by_class, unit_norm
from gemd_plugin.maths.precision import in_float64

_RIDGES = (0.01, 1.0, 10.0, 100.0, 1000.0)


@declares(local_features=True, shared_reduction=True, exportable=False, tunable={"ridge": _RIDGES})
def adm(
    in_channels: int,
    *,
    dim: int | None = 512,
    image_to_class: bool = False,
    ridge: float = 0.01,
    reduction: ReductionKind = "orthogonal",
) -> Head:
    """ADM: the KL divergence from the query's Gaussian to that of a class's pooled local features.

    image_to_class: add the branch that matches each query feature to the class's most similar one.
    """
    metric = KlAndImageToClass(ridge) if image_to_class else Divergence(kl_divergence, ridge)
    return Head(
        in_channels,
        GaussianFeatures(),
        PrototypeClassifier(metric),
        reduction=reduction_for(adm, in_channels, dim, reduction),
    )


@declares(
    local_features=True, shared_reduction=True, exportable=False, tunable={"ridge": _RIDGES}, shortcuts=("dim=128",)
)
def gjsd(
    in_channels: int,
    *,
    dim: int | None = 512,
    alpha: float = 0.9,
    dual: bool = False,
    ridge: float = 0.01,
    reduction: ReductionKind = "orthogonal",
) -> Head:
    """G-JSD: ADM's Gaussians under the geometric Jensen-Shannon divergence, or its dual.

    alpha: the class's share in the geometric mean of the two Gaussians.
    """
    check_number("alpha", alpha, below=1)
    metric = Divergence(partial(geometric_jsd, alpha=alpha, dual=dual), ridge, matrix_per_pair=True)
    return Head(
        in_channels,
        GaussianFeatures(),
        PrototypeClassifier(metric),
        reduction=reduction_for(gjsd, in_channels, dim, reduction),
    )


class Divergence(Metric):
    """Minus a divergence, computed in float64, to the Gaussian of all of a class's local features."""

    def __init__(
        self, divergence: Callable[[Gaussians, Density], Tensor], ridge: float, *, matrix_per_pair: bool = False
    ) -> None:
        super().__init__()
        check_number("ridge", ridge)
        self.divergence, self.ridge, self.matrix_per_pair = divergence, ridge, matrix_per_pair

    def prototypes(self, support: Tensor, targets: Tensor, ways: int) -> State:
        moments = (sample_moments(shots.flatten(0, 1)) for shots in by_class(support, targets, ways))
        means, scatters = (torch.stack(parts) for parts in zip(*moments, strict=True))
        mean, covariance, lower, log_det = with_ridge(means, scatters, self.ridge)
        return Density(mean, covariance, torch.cholesky_inverse(lower), log_det)._asdict()

    def work(self, ways: int, shape: Sequence[int]) -> float:
        return 2.0 * shape[1] ** 3 * (1 + ways * self.matrix_per_pair / 2)

    def trainable(self, prototypes: State) -> None:
        return None

    def forward(self, prototypes: State, query: Tensor) -> Tensor:
        classes = Density(*(in_float64(prototypes[name]) for name in Density._fields))
        cost = classes.covariance.numel() if self.matrix_per_pair else query.shape[2] ** 2 // 2

        def logits(*given: Tensor) -> Tensor:
            *shared, chunk = given
            return -self.divergence(with_ridge(*sample_moments(chunk), self.ridge), Density(*shared)).to(chunk)

        return against_shared(logits, classes, query, cost=cost)


def image_to_class_similarity(query: Tensor, features: Tensor, owners: Tensor, ways: int) -> Tensor:
    """[Q, ways]: the sum over a query's features [Q, n, C] of the best cosine among a class's [N, m, C]."""
    support = unit_norm(features).flatten(0, 1).T

    def similarity(chunk: Tensor) -> Tensor:
        per_image = (unit_norm(chunk) @ support).unflatten(2, features.shape[:2]).amax(3)
        best = per_image.new_full((*chunk.shape[:2], ways), -2)
        return best.scatter_reduce(2, owners.expand_as(per_image), per_image, "amax").sum(1)

    return in_chunks(similarity, query, cost=query.shape[1] * support.shape[1])


class KlAndImageToClass(Divergence):
    """Both branches as distances, each divided by its mean over the classes, under two learned weights.

    The paper's BatchNorm over 2 x 5 scores fixes the ways and couples the queries; this does neither.
    """

    def __init__(self, ridge: float) -> None:
        super().__init__(kl_divergence, ridge)
        self.weights = nn.Parameter(torch.full((2,), 10.0))

    def prototypes(self, support: Tensor, targets: Tensor, ways: int) -> State:
        return super().prototypes(support, targets, ways) | {"features": support, "owners": targets}

    def forward(self, prototypes: State, query: Tensor) -> Tensor:
        divergences = -super().forward(prototypes, query)
        similarities = image_to_class_similarity(
            query, prototypes["features"].to(query), prototypes["owners"], divergences.shape[1]
        )
        distances = torch.stack([divergences, 1 - similarities / query.shape[1]], 2)
        return -(distances / distances.mean(1, keepdim=True).clamp_min(1e-6)) @ self.weights.to(query)
