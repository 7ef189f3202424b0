"""ADM and G-JSD compare the Gaussian q of a query's local features with the Gaussian c of all those of a class.

ADM is from Li, Wang, Huo, Shi, Gao and Luo, "Asymmetric Distribution Measure for Few-shot Learning", IJCAI 2020:

    logit = -KL(q || c)

G-JSD is Nielsen's (2019) geometric Jensen-Shannon divergence, which the GEMD paper uses as a baseline:

    logit = -(1 - alpha) KL(q || m) - alpha KL(c || m), where m is proportional to q^(1 - alpha) c^alpha
"""

from collections.abc import Callable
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

    The paper fuses its two branches by a BatchNorm that is tied to five ways. Here each branch's distance is divided by
    its mean over the classes and has a learned weight, which works for any ways and keeps the queries independent. The
    default `dim` is the GEMD paper's.

    Args:
        image_to_class: Whether to add the paper's second branch, which matches each local feature of the query with the
            most similar one of the class.
        ridge: What is added to the diagonal of each covariance. On a backbone that was not trained for this head, try
            100.
        dim: The number of channels after the 1x1 reduction. None means no reduction.
        reduction: Its kind. "orthogonal" and "groups" are fixed; "conv_bn" and "conv_bn_relu" must be trained.
    """
    metric = KlAndImageToClass(ridge) if image_to_class else GaussianDivergence(kl_divergence, ridge)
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

    Args:
        alpha: The class's share in the geometric mean of the two Gaussians, between 0 and 1.
        dual: Whether to swap the two arguments of each KL divergence.
        ridge: What is added to the diagonal of each covariance. On a backbone that was not trained for this head, try
            100.
        dim: The number of channels after the 1x1 reduction. None means no reduction.
        reduction: Its kind. "orthogonal" and "groups" are fixed; "conv_bn" and "conv_bn_relu" must be trained.
    """
    check_number("alpha", alpha, below=1)
    metric = GaussianDivergence(partial(geometric_jsd, alpha=alpha, dual=dual), ridge, matrix_per_pair=True)
    return Head(
        in_channels,
        GaussianFeatures(),
        PrototypeClassifier(metric),
        reduction=reduction_for(gjsd, in_channels, dim, reduction),
    )


class GaussianDivergence(Metric):
    """logit = -divergence(the query's Gaussian, the class's Gaussian), computed in float64.

    `matrix_per_pair` says that the divergence holds a [C, C] matrix for each query and class, so chunks are smaller.
    """

    def __init__(
        self, divergence: Callable[[Gaussians, Density], Tensor], ridge: float, *, matrix_per_pair: bool = False
    ) -> None:
        super().__init__()
        check_number("ridge", ridge)
        self.divergence, self.ridge, self.matrix_per_pair = divergence, ridge, matrix_per_pair

    def prototypes(self, support: Tensor, targets: Tensor, ways: int) -> State:
        moments = [sample_moments(shots.flatten(0, 1)) for shots in by_class(support, targets, ways)]
        means = torch.stack([mean for mean, _ in moments])
        covariances = torch.stack([covariance for _, covariance in moments])
        classes = with_ridge(means, covariances, self.ridge)
        return Density(
            classes.mean, classes.covariance, torch.cholesky_inverse(classes.lower), classes.log_det
        )._asdict()

    def trainable(self, prototypes: State) -> None:
        return None  # after a gradient step, a covariance would no longer match its inverse

    def forward(self, prototypes: State, query: Tensor) -> Tensor:
        classes = Density(*(in_float64(prototypes[name]) for name in Density._fields))

        def logits(mean: Tensor, covariance: Tensor, precision: Tensor, log_det: Tensor, chunk: Tensor) -> Tensor:
            queries = with_ridge(*sample_moments(chunk), self.ridge)
            return -self.divergence(queries, Density(mean, covariance, precision, log_det)).to(chunk)

        elements = classes.covariance.numel() if self.matrix_per_pair else query.shape[2] ** 2 // 2
        return against_shared(logits, classes, query, cost=elements)


def image_to_class_similarity(query: Tensor, support: Tensor, targets: Tensor, ways: int) -> Tensor:
    """Sum, over each query's local features [Q, n, C], their best cosines with a class's. The result is [Q, ways].

    `support` [N, m, C] holds the local features of the support images, and `targets` [N] their classes.
    """
    support_directions = unit_norm(support).flatten(0, 1).T

    def similarity(chunk: Tensor) -> Tensor:
        cosines = (unit_norm(chunk) @ support_directions).unflatten(2, support.shape[:2])  # [Q, n, N, m]
        best_of_image = cosines.amax(3)
        below_any_cosine = best_of_image.new_full((*chunk.shape[:2], ways), -2)
        best_of_class = below_any_cosine.scatter_reduce(2, targets.expand_as(best_of_image), best_of_image, "amax")
        return best_of_class.sum(1)

    return in_chunks(similarity, query, cost=query.shape[1] * support_directions.shape[1])


class KlAndImageToClass(GaussianDivergence):
    """ADM's two branches as distances. Each is divided by its mean over the classes, and has a learned weight.

    The paper fuses them by a BatchNorm, which works only for five ways and makes the queries depend on each other.
    """

    def __init__(self, ridge: float) -> None:
        super().__init__(kl_divergence, ridge)
        self.weights = nn.Parameter(torch.full((2,), 10.0))

    def prototypes(self, support: Tensor, targets: Tensor, ways: int) -> State:
        return super().prototypes(support, targets, ways) | {"features": support, "owners": targets}

    def forward(self, prototypes: State, query: Tensor) -> Tensor:
        divergences = -super().forward(prototypes, query)
        ways, positions = divergences.shape[1], query.shape[1]
        similarities = image_to_class_similarity(query, prototypes["features"].to(query), prototypes["owners"], ways)
        distances = torch.stack([divergences, 1 - similarities / positions], 2)  # [Q, ways, 2]
        return -(distances / distances.mean(1, keepdim=True).clamp_min(1e-6)) @ self.weights.to(query)
