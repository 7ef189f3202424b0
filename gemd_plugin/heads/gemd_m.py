"""GEMD-M, from "Towards Faster and Stronger Deep Earth Mover's Distance for Few-Shot Learning" (the GEMD paper).

1. An image is a Gaussian, with the mean mu and the covariance C of its local features (Section 4.1).
2. The prototype of class k averages the means and the covariances of its images, giving mu_k and C_k (Section 4.2).
3. The logit is minus the Earth Mover's Distance, |mu - mu_k|^2 + tr(C + C_k - 2 (C C_k)^1/2) (Eq. 4).
4. A structured layer trains the prototypes on the support's cross-entropy (Eq. 6). It is in gemd_m_layer.py.
"""

import torch
from torch import Tensor

from gemd_plugin.abilities import QuickTraining, declares
from gemd_plugin.contract import Head, State
from gemd_plugin.errors import check_integer, check_number
from gemd_plugin.heads.descriptors import GaussianFeatures, Normalised, check_iterations, root_and_mean
from gemd_plugin.heads.gemd_m_layer import GemdMClassifier
from gemd_plugin.heads.options import warn_unread
from gemd_plugin.heads.prototypes import Metric
from gemd_plugin.heads.reduction import ReductionKind, reduction_for
from gemd_plugin.heads.structured import StructuredLayer
from gemd_plugin.maths.chunks import in_chunks
from gemd_plugin.maths.gaussians import class_scatters, gaussian_emd, transport_features
from gemd_plugin.maths.moments import class_means, mean_and_factor, squared_distances
from gemd_plugin.maths.roots import MAX_FLOAT32_ITERATIONS, matrix_root, safe_divisor
from gemd_plugin.maths.symmetric import to_triangle

_BOUND_ITERATIONS = 7  # for the roots in the shortlist's bound
# With `normalise`, these multiply `scale` and `lr`. They were chosen on training classes.
_NORMALISED_SCALE = 20.0
_NORMALISED_RATE = 10.0
# The search tries the last option first. That must be `normalise`, because the best `lr` depends on it.
_TUNABLE = {"iterations": (10, 15), "normalise": (False, True)}
_LAYER_TUNABLE = {"lr": (0.001, 0.01, 0.1, 1.0)}  # a narrow backbone or a small `scale` needs the large rates


@declares(
    local_features=True,
    shared_reduction=True,
    flows=True,
    batches=True,
    shortcuts=("refine_steps=0", "refine_steps=0,shortlist=3"),
    quick_training=QuickTraining("refine_steps=0,iterations=5", weights=200_000),
    tunable=_LAYER_TUNABLE | _TUNABLE,
)
def gemd_m(
    in_channels: int,
    *,
    dim: int | None = 128,
    iterations: int | None = 10,
    normalise: bool = False,
    refine_steps: int = 5,
    lr: float = 1e-3,
    weight_decay: float = 1e-4,
    batch_size: int = 64,
    shortlist: int | None = None,
    scale: float = 1.0,
    reduction: ReductionKind = "orthogonal",
) -> Head:
    """GEMD-M: the nearest class under the closed-form Earth Mover's Distance between Gaussians.

    From "Towards Faster and Stronger Deep Earth Mover's Distance for Few-Shot Learning", Eq. 4 and 6. Each image and
    each class is a Gaussian. A structured layer trains the classes' Gaussians on the support set.

    In meta-training, the gradients are those of the plain averages. The fine-tuning strategies `all` and `second_conv`
    train the classes' Gaussians together with the backbone, by their own settings, in place of the structured layer.

    Departures from the paper: the structured layer trains a factor of each covariance, which keeps it positive
    semidefinite. It skips classes whose probability is below 1e-5. As in the paper, few iterations overestimate the
    distance, so an image's distance to itself is 0 only with the exact root.

    Args:
        dim: The number of channels after the 1x1 reduction. None keeps all channels.
        iterations: The Newton-Schulz iterations for the root in the distance, from 1 to 20. None gives the exact root.
        normalise: Whether to scale each image's map by one factor, so that |mu|^2 + tr C = 1. Use it on a backbone that
            was not trained for this head. To suit that size, `scale` is then multiplied by 20 and `lr` by 10.
        refine_steps: The epochs of the structured layer. With 0, a class keeps the average of its images' Gaussians.
        lr: The learning rate of the structured layer. On a narrow backbone the default is too small to have an effect.
        weight_decay: The weight decay of the structured layer.
        batch_size: The number of images in one step of the structured layer.
        shortlist: Compute a query's distance to only this many classes, which a cheap upper bound chooses. The
            others rank below them, with estimated logits. None computes all distances.
        scale: A factor on the logits, those in the structured layer's loss included.
        reduction: "orthogonal" and "groups" are fixed projections, for a frozen backbone. "conv_bn" and
            "conv_bn_relu" are convolutions that must be trained.

    Examples:
        >>> maps = torch.rand(1, 4, 5, 5)
        >>> head = gp.create_head("gemd_m", 4, iterations=None, refine_steps=0)
        >>> head.fit_(torch.cat([maps + 1, maps + 2]), [0, 1])(maps).round()  # only the means differ
        tensor([[ -4., -16.]])
    """
    check_number("scale", scale)
    check_number("lr", lr)
    if refine_steps == 0:
        warn_unread(gemd_m, "with refine_steps=0", lr=lr, weight_decay=weight_decay, batch_size=batch_size)
    if normalise:
        scale, lr = scale * _NORMALISED_SCALE, lr * _NORMALISED_RATE
    layer = StructuredLayer(refine_steps, batch_size, lr, weight_decay=weight_decay)  # the SGD of Eq. 6
    return Head(
        in_channels,
        Normalised(GaussianFeatures()) if normalise else GaussianFeatures(),
        GemdMClassifier(GaussianEmd(iterations, shortlist, scale), layer, iterations, scale),
        reduction=reduction_for(gemd_m, in_channels, dim, reduction),
        batches=refine_steps > 0,
        tunable=_LAYER_TUNABLE | _TUNABLE if refine_steps > 0 else _TUNABLE,
        # ONNX has no eigenvalues, so the exact root cannot be exported. The iteration can. It then runs on the float32
        # product C C_k, whose rounding errors many iterations would magnify.
        exportable=iterations is not None and iterations <= MAX_FLOAT32_ITERATIONS,
    )


class GaussianEmd(Metric):
    """The metric of Eq. 4, between an image's local features [n, p] and a class's Gaussian."""

    def __init__(self, iterations: int | None, shortlist: int | None, scale: float) -> None:
        super().__init__()
        check_iterations(iterations)
        if shortlist is not None:
            check_integer("shortlist", shortlist)
        self.iterations = iterations
        self.shortlist = shortlist
        self.scale = scale

    def prototypes(self, support: Tensor, targets: Tensor, ways: int) -> State:
        means, factors = mean_and_factor(support)
        return {"mean": class_means(means, targets, ways), "covariance": class_scatters(factors, targets, ways)}

    def trainable(self, prototypes: State) -> State:
        """For fine-tuning: replace the covariance by a factor L, so that LL' stays positive semidefinite."""
        return {"mean": prototypes["mean"], "factor": matrix_root(prototypes["covariance"], None)}

    def forward(self, prototypes: State, query: Tensor) -> Tensor:
        means, factors = prototypes["mean"], prototypes.get("factor")  # only `trainable` gives factors
        covariances = prototypes["covariance"] if factors is None else factors @ factors.mT
        ways = len(means)
        _, positions, width = query.shape
        copies = 2 if query.requires_grad or covariances.requires_grad else 1  # autograd keeps many products

        def logits(chunk: Tensor, classes: Tensor | slice = slice(None)) -> Tensor:
            return -self.scale * gaussian_emd(chunk, means[classes], covariances[classes], self.iterations)

        if self.shortlist is None or self.shortlist >= ways:
            # A query needs its features, and one product of them with each class's covariance.
            elements_per_query = positions * width + ways * min(positions, width) * width
            return in_chunks(logits, query, cost=copies * elements_per_query)

        bounds = self.scale * _upper_bounds(query, means, covariances)
        listed_bounds, listed = bounds.topk(self.shortlist, largest=False)
        elements_per_query = positions * width + self.shortlist * width**2  # its features, and the listed covariances
        listed_logits = in_chunks(logits, query, listed, cost=copies * elements_per_query)
        # The other classes rank below the worst listed class, in the order of their bounds.
        other_logits = listed_logits.amin(1, keepdim=True) - (bounds - listed_bounds[:, -1:])
        return other_logits.scatter(1, listed, listed_logits)

    def flow(self, first: Tensor, second: Tensor) -> Tensor:
        """Return the masses [n, m] that move between two images' features [n, p] and [m, p] (Proposition 1).

        The optimal flow moves a feature of `first` to a point that is usually not a feature of `second`. Its mass of
        1 / n is shared among the features near that point, and the nearest gets most.
        """
        distances = squared_distances(transport_features(first, second), second).clamp_min(0)
        temperature = safe_divisor(distances.amin(1).mean())
        return (-distances / temperature).softmax(1) / len(first)


def _upper_bounds(query: Tensor, means: Tensor, covariances: Tensor) -> Tensor:
    """Return |C^1/2 - C_k^1/2|^2 + |mu - mu_k|^2, [Q, ways]. That is Eq. 7 at U = I, which bounds the EMD.

    The roots are approximate, so the bound is too.
    """
    roots = to_triangle(matrix_root(covariances, _BOUND_ITERATIONS))
    return squared_distances(root_and_mean(query, _BOUND_ITERATIONS), torch.cat([roots, means], 1))
