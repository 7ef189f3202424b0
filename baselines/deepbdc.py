"""DeepBDC (Xie et al., 2022): Brownian distance covariance between the channels of a map."""

import math

import torch
from torch import Tensor, nn

from gemd_plugin.abilities import Schedule, declares
from gemd_plugin.contract import Head, State
from gemd_plugin.errors import check_choice
from gemd_plugin.heads.linear import C_CHOICES, UnitNormClassifier
from gemd_plugin.heads.options import warn_unread
from gemd_plugin.heads.prototypes import PrototypeClassifier, VectorMetric
from gemd_plugin.heads.reduction import ReductionKind, reduction_for
from gemd_plugin.maths.chunks import in_chunks
from gemd_plugin.maths.symmetric import to_triangle


@declares(
    local_features=True,
    shared_reduction=True,
    temperatures=("descriptor.log_temperature_offset",),
    tunable={"similarity": ("auto", "cosine", "euclidean", "inner")},
)
def deepbdc(
    in_channels: int,
    *,
    dim: int | None = 640,
    similarity: str = "auto",
    scale: float = 1.0,
    reduction: ReductionKind = "groups",
) -> Head:
    """Meta DeepBDC: the nearest class mean of Brownian distance covariance matrices.

    similarity: "inner", "cosine", "euclidean", or "auto": inner where every class has one image, else Euclidean.
    """
    check_choice("similarity", similarity, ("auto", "euclidean", "inner", "cosine"))
    metric = MetricByShots(scale=scale) if similarity == "auto" else VectorMetric(similarity, scale)
    narrowing = reduction_for(deepbdc, in_channels, dim, reduction)
    return Head(in_channels, BdcPool(), PrototypeClassifier(metric), reduction=narrowing)


@declares(
    local_features=True,
    shared_reduction=True,
    temperatures=("descriptor.log_temperature_offset",),
    batches=True,
    linear=True,
    finetuning=Schedule(70, 0.005, None),
    tunable={"c": C_CHOICES},
)
def deepbdc_stl(
    in_channels: int,
    *,
    dim: int | None = 128,
    classifier: str = "logistic",
    c: float | None = None,
    lr: float = 1.0,
    reduction: ReductionKind = "groups",
) -> Head:
    """STL DeepBDC: logistic regression on Brownian distance covariance matrices of unit length.

    classifier: "logistic" or "svm", which read `c`, or "softmax", which reads `lr`.
    c: None takes the paper's miniImageNet values: 0.1 where every class has one image, else 2.
    """
    linear = UnitNormClassifier(classifier, (0.1, 2.0) if c is None else (c, c), lr, epsilon=1e-6)
    warn_unread(deepbdc_stl, f"with classifier={classifier!r}", **({"c": c} if classifier == "softmax" else {"lr": lr}))
    narrowing = reduction_for(deepbdc_stl, in_channels, dim, reduction)
    return Head(in_channels, BdcPool(), linear, reduction=narrowing, tunable=linear.tunable)


def bdc_matrix(channels: Tensor, log_temperature: Tensor) -> Tensor:
    """For channels x_i [N, d, n]: D_ij = sqrt(e^t |x_i - x_j|^2 + 1e-5), less its row and column means."""
    gram = channels @ channels.mT
    norms = gram.diagonal(dim1=1, dim2=2)
    squared = torch.add(norms[:, :, None] + norms[:, None, :], gram, alpha=-2).clamp_min_(0)
    distances = (squared * log_temperature.exp()).add_(1e-5).sqrt_()
    margin = distances.mean(2) - distances.mean((1, 2))[:, None] / 2
    return (distances - margin[:, :, None]).sub_(margin[:, None, :])


class BdcPool(nn.Module):
    """[N, d, H, W] to the BDC matrix's upper triangle [N, d(d+1)/2], unweighted as in the paper's results.

    t = offset - ln(2HW), so it starts at the paper's value for whatever map size it meets.
    """

    def __init__(self) -> None:
        super().__init__()
        self.log_temperature_offset = nn.Parameter(torch.zeros(()))

    def forward(self, maps: Tensor) -> Tensor:
        channels = maps.flatten(2)
        log_temperature = self.log_temperature_offset.to(maps.dtype) - math.log(2 * channels.shape[2])
        return in_chunks(
            lambda chunk: to_triangle(bdc_matrix(chunk, log_temperature), isometric=False),
            channels,
            cost=2 * channels.shape[1] ** 2,
        )


class MetricByShots(VectorMetric):
    """The inner product where every class has one image, and the Euclidean distance otherwise."""

    def prototypes(self, support: Tensor, targets: Tensor, ways: int) -> State:
        means = super().prototypes(support, targets, ways)
        return {"single_shots": means["prototypes"]} if len(support) == ways else means

    def forward(self, prototypes: State, query: Tensor) -> Tensor:
        if "single_shots" in prototypes:
            return self.scale * (query @ prototypes["single_shots"].T)
        return super().forward(prototypes, query)
