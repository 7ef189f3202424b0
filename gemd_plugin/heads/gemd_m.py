"""GEMD-M: the nearest prototypical Gaussian under the closed-form EMD (Eq. 4 and 6)."""

from functools import partial

import torch
from torch import Tensor

from gemd_plugin.abilities import declares
from gemd_plugin.contract import Head, State
from gemd_plugin.errors import check_integer, check_number
from gemd_plugin.heads.descriptors import GaussianFeatures, check_iterations, root_and_mean
from gemd_plugin.heads.prototypes import Gradients, Metric, PrototypeClassifier, StructuredLayer
from gemd_plugin.heads.reduction import ReductionKind, make_reduction
from gemd_plugin.maths.chunks import all_pairs, in_chunks
from gemd_plugin.maths.gaussians import gaussian_emd, square_factor, transport_features
from gemd_plugin.maths.moments import by_class, class_means, mean_and_factor, one_hot, squared_distances
from gemd_plugin.maths.roots import matrix_root, nonzero
from gemd_plugin.maths.symmetric import to_triangle

_BOUND_ITERATIONS = 7
_NEGLIGIBLE_LOGIT = 12.0  # a class this far behind has a probability below 1e-5


@declares(local_features=True, flows=True)
def gemd_m(
    in_channels: int,
    *,
    dim: int | None = 128,
    iterations: int | None = 10,
    refine_steps: int = 5,
    lr: float = 1e-3,
    weight_decay: float = 1e-4,
    batch_size: int = 64,
    shortlist: int | None = None,
    scale: float = 1.0,
    reduction: ReductionKind = "orthogonal",
) -> Head:
    """GEMD-M: the nearest class under the closed-form Earth Mover's Distance between Gaussians.

    refine_steps: epochs of the structured layer; 0 keeps the plain prototypes.
    shortlist: compute the distance only to this many classes per query, chosen by a cheap upper bound.
    """
    layer = StructuredLayer(refine_steps, batch_size, lr, weight_decay=weight_decay)
    classifier = PrototypeClassifier(GaussianEmd(iterations, shortlist, scale), layer)
    return Head(in_channels, GaussianFeatures(), classifier, reduction=make_reduction(in_channels, dim, reduction))


class GaussianEmd(Metric):
    """Prototypes average their images' means and covariances. They train as a factor L of S = LL'."""

    def __init__(self, iterations: int | None, shortlist: int | None, scale: float) -> None:
        super().__init__()
        check_iterations(iterations)
        if shortlist is not None:
            check_integer("shortlist", shortlist)
        check_number("scale", scale)
        self.iterations, self.shortlist, self.scale = iterations, shortlist, scale

    def prototypes(self, support: Tensor, targets: Tensor, ways: int) -> State:
        means, factors = mean_and_factor(support)
        covariances = [
            shots.flatten(0, 1).T @ shots.flatten(0, 1) / len(shots) for shots in by_class(factors, targets, ways)
        ]
        return {"mean": class_means(means, targets, ways), "covariance": torch.stack(covariances)}

    def trainable(self, prototypes: State) -> State:
        return {"mean": prototypes["mean"], "factor": matrix_root(prototypes["covariance"], None)}

    def settled(self, trainable: State) -> State:
        if "covariance" in trainable:
            return trainable
        return {"mean": trainable["mean"], "covariance": trainable["factor"] @ trainable["factor"].mT}

    def forward(self, prototypes: State, query: Tensor) -> Tensor:
        prototypes = self.settled(prototypes)
        count, ways = len(query), len(prototypes["mean"])
        gaussians = _gaussians(query)
        if self.shortlist is None or self.shortlist >= ways:
            return self.logits(gaussians, prototypes, *all_pairs(count, ways, query.device)).view(count, ways)
        bounds = self.scale * _upper_bounds(query, prototypes)
        nearest = bounds.topk(self.shortlist, largest=False)
        rows, _ = all_pairs(count, self.shortlist, query.device)
        listed = self.logits(gaussians, prototypes, rows, nearest.indices.flatten()).view(count, -1)
        # The other classes follow the worst listed one, in the order of their bounds.
        others = listed.amin(1, keepdim=True) - (bounds - nearest.values[:, -1:])
        return others.scatter(1, nearest.indices, listed)

    def logits(self, gaussians: tuple[Tensor, Tensor], prototypes: State, rows: Tensor, classes: Tensor) -> Tensor:
        """-scale * distance from each image in `rows` to the matching one of `classes`."""
        (means, factors), centres, covariances = gaussians, prototypes["mean"], prototypes["covariance"]

        def distances(row: Tensor, k: Tensor) -> Tensor:
            factor, covariance = factors.index_select(0, row), covariances.index_select(0, k)
            return gaussian_emd(means[row], factor, centres[k], covariance, self.iterations)

        return -self.scale * in_chunks(distances, rows, classes, cost=2 * factors.shape[2] ** 2)

    def gradients(self, support: Tensor, targets: Tensor, ways: int) -> Gradients:
        return _SparseGradients(self, support, targets, ways)

    def flow(self, first: Tensor, second: Tensor) -> Tensor:
        """Proposition 1's transport between two images' features [n, p] and [m, p], as masses [n, m].

        Each feature's mass 1/n is shared among those near where it lands, the nearest taking most.
        """
        gaps = squared_distances(transport_features(first, second), second).clamp_min(0)
        return (-gaps / nonzero(gaps.amin(1).mean())).softmax(1) / len(first)


def _gaussians(features: Tensor) -> tuple[Tensor, Tensor]:
    means, factors = mean_and_factor(features)
    return means, factors if factors.requires_grad else square_factor(factors)


def _upper_bounds(query: Tensor, prototypes: State) -> Tensor:
    """Proposition 2 at U = I, [Q, ways]: |S_x^1/2 - S_y^1/2|^2 + |mu_x - mu_y|^2."""
    roots = to_triangle(matrix_root(prototypes["covariance"], _BOUND_ITERATIONS))
    return squared_distances(root_and_mean(query, _BOUND_ITERATIONS), torch.cat([roots, prototypes["mean"]], 1))


class _SparseGradients:
    """The gradients of Eq. 6 on the support, from only the pairs that can matter.

    Most classes are so far from an image that their probability is nil. The root of the EMD is a metric, so a
    pair's last known distance and the way its prototype has moved since bound its present distance.
    """

    def __init__(self, metric: GaussianEmd, support: Tensor, targets: Tensor, ways: int) -> None:
        self.metric, self.gaussians, self.own = metric, _gaussians(support), one_hot(targets, ways, support).T
        self.known = torch.zeros_like(self.own)  # sqrt(-logit)
        self.doubt = torch.zeros_like(self.own)
        self.place: Tensor | None = None

    @torch.no_grad()
    def __call__(self, trainable: State, batch: Tensor) -> list[Tensor]:
        prototypes, own = self.metric.settled(trainable), self.own[batch]
        self._follow(trainable, prototypes)
        known, doubt = self.known[batch], self.doubt[batch]
        nearest_at_most = (known + doubt).amin(1, keepdim=True).square()
        rivals = ((known - doubt).clamp_min(0).square() < nearest_at_most + _NEGLIGIBLE_LOGIT) & (own == 0)
        rows, classes = ((rivals | (own > 0)) & rivals.any(1, keepdim=True)).nonzero(as_tuple=True)
        if not len(rows):
            return [torch.zeros_like(value) for value in trainable.values()]

        width = prototypes["mean"].shape[1]
        table = in_chunks(partial(self._logits_and_slopes, prototypes), batch[rows], classes, cost=4 * width**2)
        self.known[batch[rows], classes] = (-table[:, 0]).clamp_min(0).sqrt()
        self.doubt[batch[rows], classes] = 0
        logits = own.log().index_put_((rows, classes), table[:, 0])
        residuals = (logits.softmax(1) - own)[rows, classes] / len(batch)
        sums = one_hot(classes, own.shape[1], table) * residuals @ table
        for_covariance = sums[:, 1 + width :].unflatten(1, (width, width))
        return [sums[:, 1 : 1 + width], (for_covariance + for_covariance.mT) @ trainable["factor"]]

    def _follow(self, trainable: State, prototypes: State) -> None:
        """Measure every pair at the first step, and how far each prototype has moved at the others."""
        place = torch.cat([value.flatten(1) for value in trainable.values()], 1)
        if self.place is None:
            logits = self.metric.logits(self.gaussians, prototypes, *all_pairs(len(self.own), len(place), place.device))
            self.known = (-logits).clamp_min(0).sqrt().view(self.own.shape)
        else:
            self.doubt += self.metric.scale**0.5 * (place - self.place).norm(dim=1)
        self.place = place

    def _logits_and_slopes(self, prototypes: State, images: Tensor, classes: Tensor) -> Tensor:
        """Per pair: the logit, then its gradients for the prototype's mean and covariance, in one row."""
        (means, factors), metric = self.gaussians, self.metric
        ends = [prototypes[name][classes].detach().requires_grad_() for name in ("mean", "covariance")]
        with torch.enable_grad():
            logits = -metric.scale * gaussian_emd(
                means[images], factors[images], ends[0], ends[1], metric.iterations, spectral=images.is_cpu
            )
            slopes = torch.autograd.grad(logits.sum(), ends)
        return torch.cat([logits.detach()[:, None], *(slope.flatten(1) for slope in slopes)], 1)
