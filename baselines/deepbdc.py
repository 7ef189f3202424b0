"""DeepBDC describes an image by the Brownian distance covariance (BDC) of its channels.

Xie, Long, Lv, Wang and Li, "Joint Distribution Matters: Deep Brownian Distance Covariance for Few-Shot
Classification", CVPR 2022. Each channel is a vector x_i over the n positions of the map, and t is learned:

    D_ij = sqrt(e^t |x_i - x_j|^2 + 1e-5)
    A    = D - its row means - its column means + its overall mean

The description is the upper triangle of A. Meta DeepBDC compares it with class means. STL DeepBDC (simple transfer
learning) fits a linear classifier on it.
"""

import math
from typing import Any, cast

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

DISTANCE_ONLY = "distance_only"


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

    Departures from the paper: as in the authors' results, the triangle is not weighted, so its dot product differs from
    tr(A'B). The default reduction sums groups of channels, because mixed signs harm the distances between channels.

    Args:
        similarity: "inner", "cosine", "euclidean" or "auto". As in the paper, "auto" takes the inner product if every
            class has one image, and the Euclidean distance otherwise. The inner product needs pre-training. So a head
            that is meta-trained without it takes the distance for any number of shots, then and afterwards.
        scale: A factor on the logits.
        dim: The number of channels after the 1x1 reduction. None means no reduction.
        reduction: Its kind. "orthogonal" and "groups" are fixed; "conv_bn" and "conv_bn_relu" must be trained.
    """
    check_choice("similarity", similarity, ("auto", "euclidean", "inner", "cosine"))
    reducer = reduction_for(deepbdc, in_channels, dim, reduction)
    if similarity == "auto":
        return MetaDeepBdc(in_channels, BdcPool(), PrototypeClassifier(MetricByShots(scale)), reduction=reducer)
    return Head(in_channels, BdcPool(), PrototypeClassifier(VectorMetric(similarity, scale)), reduction=reducer)


@declares(
    local_features=True,
    shared_reduction=True,
    temperatures=("descriptor.log_temperature_offset",),
    batches=True,
    standardised_training=True,
    linear=True,
    finetuning=Schedule(steps=70, lr=0.005, batch_size=None),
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

    Departures from the paper: the settings of "svm" and "softmax" are ours. On other data the paper takes another `c`:
    0.05 at one shot and 30 at five for tieredImageNet, and 20 for CUB.

    Args:
        classifier: "logistic" (regression), "svm", or "softmax" (a linear layer that SGD trains, as in GEMD-T).
        c: The weight of the loss against the penalty, for "logistic" and "svm". Smaller values regularise more. None
            takes the paper's values for miniImageNet: 0.1 if every class has one image, and 2 otherwise.
        lr: The learning rate of "softmax".
        dim: The number of channels after the 1x1 reduction. None means no reduction.
        reduction: Its kind. "orthogonal" and "groups" are fixed; "conv_bn" and "conv_bn_relu" must be trained.
    """
    c_by_shots = (0.1, 2.0) if c is None else (c, c)
    linear = UnitNormClassifier(classifier, c_by_shots, lr, epsilon=1e-6)
    unread = {"c": c} if classifier == "softmax" else {"lr": lr}
    warn_unread(deepbdc_stl, f"with classifier={classifier!r}", **unread)
    return Head(
        in_channels,
        BdcPool(),
        linear,
        reduction=reduction_for(deepbdc_stl, in_channels, dim, reduction),
        tunable=linear.tunable,
    )


def bdc_matrix(channels: Tensor, log_temperature: Tensor) -> Tensor:
    """Return the matrices A [N, C, C] of channels [N, C, n]."""
    gram = channels @ channels.mT
    squared_norms = gram.diagonal(dim1=1, dim2=2)
    squared_distances = torch.add(squared_norms[:, :, None] + squared_norms[:, None, :], gram, alpha=-2).clamp_min_(0)
    distances = (squared_distances * log_temperature.exp()).add_(1e-5).sqrt_()
    # D is symmetric, so one vector centres both its rows and its columns. Each adds back half of the overall mean.
    offsets = distances.mean(2) - distances.mean((1, 2))[:, None] / 2
    return (distances - offsets[:, :, None]).sub_(offsets[:, None, :])


class BdcPool(nn.Module):
    """Maps [N, C, H, W] to the upper triangle of A, [N, C(C+1)/2]. It is unweighted, as in the paper's results.

    The paper starts t at -ln(2n). We learn an offset from that value, so that one head suits maps of any size.
    """

    def __init__(self) -> None:
        super().__init__()
        self.log_temperature_offset = nn.Parameter(torch.zeros(()))

    def forward(self, maps: Tensor) -> Tensor:
        channels = maps.flatten(2)
        log_temperature = self.log_temperature_offset.to(maps.dtype) - math.log(2 * channels.shape[2])

        def describe(chunk: Tensor) -> Tensor:
            return to_triangle(bdc_matrix(chunk, log_temperature), isometric=False)

        return in_chunks(describe, channels, cost=2 * channels.shape[1] ** 2)


class MetricByShots(VectorMetric):
    """The inner product if every class has one image, and the Euclidean distance otherwise.

    The name under which the state holds the prototypes tells `forward` which of the two applies.

    Attributes:
        marks: It holds `DISTANCE_ONLY` once the weights were trained for the distance alone. learn2learn's clones share
            this set. A state dict has that key only then, so that those of earlier releases still fit.
    """

    def __init__(self, scale: float) -> None:
        super().__init__(scale=scale)
        self.marks: set[str] = set()

    def prototypes(self, support: Tensor, targets: Tensor, ways: int) -> State:
        means = super().prototypes(support, targets, ways)
        takes_inner_product = len(support) == ways and DISTANCE_ONLY not in self.marks
        return {"single_shots": means["prototypes"]} if takes_inner_product else means

    def forward(self, prototypes: State, query: Tensor) -> Tensor:
        if "single_shots" in prototypes:
            return self.scale * (query @ prototypes["single_shots"].T)
        return super().forward(prototypes, query)

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        if DISTANCE_ONLY in self.marks:
            destination[prefix + DISTANCE_ONLY] = torch.ones(())

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:  # type: ignore[override]
        self.marks = {DISTANCE_ONLY} if prefix + DISTANCE_ONLY in state_dict else set()


class MetaDeepBdc(Head):
    """Meta DeepBDC under the paper's rule, unless it is meta-trained without the paper's pre-training.

    Descriptions that are not pre-trained differ much in length, and the inner product prefers the longest prototype.
    A network learns badly that way. One that was trained for the distance must also be tested with it.
    """

    def begin_training(self) -> None:
        if self._is_untrained():
            self._marks.add(DISTANCE_ONLY)

    def score_for_training(self, state: State, query: Tensor) -> Tensor:
        if DISTANCE_ONLY in self._marks or not self._is_untrained():
            return self.score(state, query)
        (prototypes,) = state.values()
        logits = self.score({"prototypes": prototypes}, query)
        if logits.requires_grad:  # only a backward pass shows that the head is really trained
            logits.register_hook(lambda _: self._marks.add(DISTANCE_ONLY))
        return logits

    def _is_untrained(self) -> bool:
        return bool(cast(BdcPool, self.descriptor).log_temperature_offset == 0)  # any training moves it

    @property
    def _marks(self) -> set[str]:
        return cast(MetricByShots, self.classifier.metric).marks
