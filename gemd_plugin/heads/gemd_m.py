"""GEMD-M: the nearest prototypical Gaussian under the closed-form EMD (Eq. 4 and 6)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gemd_plugin.abilities import declares
from gemd_plugin.contract import Head, State
from gemd_plugin.errors import check_integer, check_number
from gemd_plugin.heads.descriptors import GaussianFeatures, Normalised, check_iterations, root_and_mean
from gemd_plugin.heads.gemd_m_layer import GaussianLayer
from gemd_plugin.heads.options import warn_unread
from gemd_plugin.heads.prototypes import Metric
from gemd_plugin.heads.reduction import ReductionKind, reduction_for
from gemd_plugin.heads.structured import StructuredLayer
from gemd_plugin.maths.chunks import in_chunks
from gemd_plugin.maths.gaussians import class_scatters, gaussian_emd, transport_features
from gemd_plugin.maths.moments import class_means, mean_and_factor, squared_distances
from gemd_plugin.maths.roots import matrix_root, safe_divisor
from gemd_plugin.maths.symmetric import to_triangle

_BOUND_ITERATIONS = 7
# Factors on `scale` and `lr` for features of unit size, chosen on training classes.
_NORMALISED_SCALE = 20.0
_NORMALISED_RATE = 10.0


@declares(
    local_features=True,
    shared_reduction=True,
    flows=True,
    batches=True,
    shortcuts=("refine_steps=0", "refine_steps=0,shortlist=3"),
    tunable={"normalise": (False, True), "iterations": (10, 15)},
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

    normalise: give every image's features one size. Use it on a backbone that was not trained for this head.
        `scale` then counts 20-fold, and `lr` 10-fold.
    refine_steps: epochs of the structured layer; 0 keeps the plain prototypes.
    lr, weight_decay, batch_size: the structured layer's SGD.
    shortlist: compute the distance only to this many classes per query, chosen by a cheap upper bound.
    """
    check_number("scale", scale)
    check_number("lr", lr)
    if refine_steps == 0:
        warn_unread(gemd_m, "with refine_steps=0", lr=lr, weight_decay=weight_decay, batch_size=batch_size)
    if normalise:
        scale, lr = scale * _NORMALISED_SCALE, lr * _NORMALISED_RATE
    layer = StructuredLayer(refine_steps, batch_size, lr, weight_decay=weight_decay)
    return Head(
        in_channels,
        Normalised(GaussianFeatures()) if normalise else GaussianFeatures(),
        GaussianLayer(GaussianEmd(iterations, shortlist, scale), layer, iterations, scale),
        reduction=reduction_for(gemd_m, in_channels, dim, reduction),
        batches=refine_steps > 0,
        exportable=iterations is not None and iterations <= 15,
    )


class GaussianEmd(Metric):
    """Prototypes average their images' means and covariances. They train as a factor L of S = LL'."""

    def __init__(self, iterations: int | None, shortlist: int | None, scale: float) -> None:
        super().__init__()
        check_iterations(iterations)
        if shortlist is not None:
            check_integer("shortlist", shortlist)
        self.iterations, self.shortlist, self.scale = iterations, shortlist, scale

    def prototypes(self, support: Tensor, targets: Tensor, ways: int) -> State:
        means, factors = mean_and_factor(support)
        return {"mean": class_means(means, targets, ways), "covariance": class_scatters(factors, targets, ways)}

    def trainable(self, prototypes: State) -> State:
        return {"mean": prototypes["mean"], "factor": matrix_root(prototypes["covariance"], None)}

    def forward(self, prototypes: State, query: Tensor) -> Tensor:
        means, factors = prototypes["mean"], prototypes.get("factor")
        covariances = prototypes["covariance"] if factors is None else factors @ factors.mT

        def logits(chunk: Tensor, classes: Tensor | slice = slice(None)) -> Tensor:
            return -self.scale * gaussian_emd(chunk, means[classes], covariances[classes], self.iterations)

        count, width = query.shape[1:]
        row = width * (2 if query.requires_grad or covariances.requires_grad else 1)  # autograd keeps many products
        if self.shortlist is None or self.shortlist >= len(means):
            return in_chunks(logits, query, cost=row * (len(means) * min(count, width) + count))
        bounds = self.scale * _upper_bounds(query, means, covariances)
        nearest = bounds.topk(self.shortlist, largest=False)
        listed = in_chunks(logits, query, nearest.indices, cost=row * (self.shortlist * width + count))
        # The other classes follow the worst listed one, in the order of their bounds.
        others = listed.amin(1, keepdim=True) - (bounds - nearest.values[:, -1:])
        return others.scatter(1, nearest.indices, listed)

    def work(self, ways: int, shape: Sequence[int]) -> float:
        return 8.0 * min(ways, self.shortlist or ways) * min(shape) ** 2 * shape[1]

    def flow(self, first: Tensor, second: Tensor) -> Tensor:
        """Proposition 1's transport between two images' features [n, p] and [m, p], as masses [n, m].

        Each feature's mass 1/n is shared among those near where it lands, the nearest taking most.
        """
        gaps = squared_distances(transport_features(first, second), second).clamp_min(0)
        return (-gaps / safe_divisor(gaps.amin(1).mean())).softmax(1) / len(first)


def _upper_bounds(query: Tensor, means: Tensor, covariances: Tensor) -> Tensor:
    """Proposition 2 at U = I, [Q, ways]: |S_x^1/2 - S_y^1/2|^2 + |mu_x - mu_y|^2."""
    roots = to_triangle(matrix_root(covariances, _BOUND_ITERATIONS))
    return squared_distances(root_and_mean(query, _BOUND_ITERATIONS), torch.cat([roots, means], 1))
