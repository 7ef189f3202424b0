"""GEMD-M's structured layer, which trains each prototype's mean m and the factor L of its covariance LL' (Eq. 6).

The gradients are written out, because autograd would keep some twenty products for every pair of an image and a class.
For an image with the mean mu and the covariance X'X, the distance is

    |mu - m|^2 + |X|^2 + |L|^2 - 2 c(XL),    where c(B) = tr (BB')^1/2 is the "cross term".

Its gradient is 2 (m - mu) for m, and 2 (L - X' dc/dB) for L.
"""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from gemd_plugin.contract import State, Support
from gemd_plugin.heads.prototypes import Metric, StructuredClassifier
from gemd_plugin.heads.structured import Batch, Group, StructuredLayer
from gemd_plugin.kernels.dispatch import Kernel
from gemd_plugin.maths.chunks import in_chunks
from gemd_plugin.maths.gaussians import cholesky, class_scatters, gaussian_emd, polar_steps
from gemd_plugin.maths.moments import class_means, mean_and_factor
from gemd_plugin.maths.precision import in_float64
from gemd_plugin.maths.roots import safe_divisor

_NEGLIGIBLE_LOGIT = 12.0  # a class this far behind has a probability below 1e-5


def _test_case(device: torch.device, n: int, p: int) -> tuple[Tensor, int]:
    start = torch.arange(3 * n * p, dtype=torch.float32, device=device).view(3, n, p).sqrt().cos() / math.sqrt(n * p)
    start[1].zero_()  # the kernel skips a matrix of zeros
    return start, 3


POLAR_STEPS = Kernel(polar_steps, "gemd_plugin.kernels.polar", lambda start, _: start.shape[1:], _test_case)


class GemdMClassifier(StructuredClassifier):
    """GEMD-M's classifier: the nearest prototype, after the structured layer has trained the prototypes."""

    def __init__(self, metric: Metric, layer: StructuredLayer, iterations: int | None, scale: float) -> None:
        super().__init__(metric, layer)
        self.iterations = iterations
        self.scale = scale

    def layer_start(self, episode: Support) -> State:
        features, targets, ways = episode
        means, factors = mean_and_factor(features)
        # SGD reaches the same covariance from every factor L, and Cholesky's is the cheapest.
        lower, _ = cholesky(class_scatters(factors, targets, ways, precise=True))
        return {"mean": class_means(means, targets, ways), "factor": lower.to(means)}

    def layer_end(self, trained: State) -> State:
        return {"mean": trained["mean"], "covariance": trained["factor"] @ trained["factor"].mT}

    def step_cost(self, episode: Support) -> int:
        count, _, width = episode.descriptions.shape
        return min(count, self.layer.batch_size) * episode.ways * width**2

    def train_(self, prototypes: State, group: Group) -> None:
        gradients = _SparseGradients(group, self.iterations, self.scale)
        self.layer.take_steps_(prototypes, {}, gradients, self.layer.batches(group))


class _Pairs(NamedTuple):
    """A list of pairs of an image and a class. Each tensor has one entry for each pair.

    Attributes:
        cells: The pair's index in a batch's flattened table [A, b, K].
        images: The image's row in the group's descriptions.
        classes: The class's index in the flattened prototypes [A, K].
        needed: Whether the pair's result is used.
    """

    cells: Tensor
    images: Tensor
    classes: Tensor
    needed: Tensor


class _SparseGradients:
    """Computes the layer's gradients from only those pairs of an image and a class that can matter.

    Most classes are so far from an image that their probability is almost 0. They can be found without measuring them
    again, because sqrt(-logit) is a metric. By the triangle inequality, a pair's distance has changed by at most the
    length of the path that its prototype has travelled since the pair was last measured.

    In the shapes, the group has T images, and a batch has A episodes of b images and K classes.
    """

    def __init__(self, group: Group, iterations: int | None, scale: float) -> None:
        self.group = group
        self.iterations = iterations
        self.scale = scale
        self.image_means, factors = mean_and_factor(group.descriptions)
        if factors.shape[1] > factors.shape[2]:
            factors = in_chunks(_square_factors, factors, cost=2 * factors[0].numel())
        self.image_factors = factors  # X
        self.image_norms = torch.linalg.vector_norm(factors, dim=(1, 2))  # |X|

        self.last_position: Tensor | None = None  # m and L of each prototype in the step before
        self.travelled = group.onehot.new_zeros(group.present.shape)  # the length of each prototype's path, [E, 1, K]
        # For each pair [T, K]: sqrt(-logit) when it was last measured, and the prototype's `travelled` at that time.
        self.last_distance = torch.zeros_like(group.onehot)
        self.last_travelled = torch.zeros_like(group.onehot)

    def __call__(self, prototypes: State, batch: Batch) -> list[Tensor]:
        means, factors = prototypes["mean"], prototypes["factor"]  # m [A, K, p] and L [A, K, p, p]
        self._follow(means, factors)
        labels = self.group.onehot[batch.images]
        real = self.group.present[: len(labels)] & (batch.shares > 0)  # not padding
        needed = self._needed_pairs(batch, labels, real)
        pairs = self._list_pairs(batch, real, needed)
        if len(pairs.cells) == 0:
            return [torch.zeros_like(means), torch.zeros_like(factors)]

        work = partial(self._cross_terms, factors.flatten(0, 1))
        cost = factors[0, 0].numel() * (2 if labels.is_cpu else 1)
        table = in_chunks(work, pairs.images, pairs.classes, pairs.needed, cost=cost)
        cross_terms = labels.new_zeros(labels.numel()).index_copy_(0, pairs.cells, table[:, 0]).view(labels.shape)
        cross_gradients = table[:, 1:]

        mean_gaps = means[:, None] - self.image_means[batch.images][:, :, None]  # m - mu, [A, b, K, p]
        variances = self.image_norms[batch.images].square()[..., None] + factors.square().sum((2, 3))[:, None]
        logits = (mean_gaps.square().sum(3) + variances).sub_(cross_terms, alpha=2).mul_(-self.scale)
        self._remember(batch, logits, needed)

        # A skipped pair gets its label as its probability. Each weight is twice the loss's gradient for a distance.
        probabilities = logits.where(needed, labels.log()).softmax(2)
        weights = (probabilities - labels) * batch.shares * (-2 * self.scale)
        mean_gradient = (weights[..., None] * mean_gaps).sum(1)
        factor_gradient = factors * weights.sum(1)[..., None, None]
        cross_gradients.mul_(weights.flatten()[pairs.cells, None])
        factor_gradient.view(-1, cross_gradients.shape[1]).index_add_(0, pairs.classes, cross_gradients, alpha=-1)
        return [mean_gradient, factor_gradient]

    def _follow(self, means: Tensor, factors: Tensor) -> None:
        """Add each prototype's last move to its path."""
        position = torch.cat([means, factors.flatten(2)], 2)
        if self.last_position is None:
            self.last_position = position
            if position.is_cpu:
                self._measure_all_pairs(means, factors)
            return
        last_position = self.last_position[: len(position)]
        self.travelled[: len(position), 0].add_((position - last_position).norm(dim=2), alpha=self.scale**0.5)
        last_position.copy_(position)

    def _measure_all_pairs(self, means: Tensor, factors: Tensor) -> None:
        """On a CPU, a distance is much cheaper than its gradient. With these, even the first epoch can skip pairs."""
        first_row = 0
        for index, (features, _, ways) in enumerate(self.group.episodes):
            covariances = factors[index, :ways] @ factors[index, :ways].mT
            work = partial(gaussian_emd, means=means[index, :ways], covariances=covariances, iterations=self.iterations)
            emd = in_chunks(work, features, cost=ways * self.image_factors[0].numel())
            self.last_distance[first_row : first_row + len(features), :ways] = (self.scale * emd).clamp_min(0).sqrt()
            first_row += len(features)

    def _needed_pairs(self, batch: Batch, labels: Tensor, real: Tensor) -> Tensor:
        """Mark [A, b, K] the wrong classes that may be near an image, and its true class if it has such a rival."""
        distance = self.last_distance[batch.images]
        doubt = self.travelled[: len(labels)] - self.last_travelled[batch.images]
        at_least = (distance - doubt).clamp_min(0).square()
        nearest_at_most = (distance + doubt).where(real, torch.inf).amin(2, keepdim=True).square()
        rivals = (at_least < nearest_at_most + _NEGLIGIBLE_LOGIT) & real & (labels == 0)
        return (rivals | (labels > 0)) & rivals.any(2, keepdim=True)

    def _list_pairs(self, batch: Batch, real: Tensor, needed: Tensor) -> _Pairs:
        if needed.is_cpu:
            cells = needed.flatten().nonzero()[:, 0]
        else:
            # `nonzero` would wait for the GPU. List all real pairs instead; the kernel skips those that are not needed.
            count = sum(size * episode.ways for size, episode in zip(batch.sizes, self.group.episodes, strict=False))
            cells = real.flatten().byte().argsort(descending=True, stable=True)[:count]

        def listed(table: Tensor) -> Tensor:
            return table.expand_as(needed).flatten()[cells]

        active, _, ways = needed.shape
        classes = torch.arange(active * ways, device=cells.device).view(active, 1, ways)
        return _Pairs(cells, listed(batch.images[..., None]), listed(classes), listed(needed))

    def _remember(self, batch: Batch, logits: Tensor, measured: Tensor) -> None:
        distance = (-logits).clamp_min_(0).sqrt_().where(measured, self.last_distance[batch.images])
        travelled = self.travelled[: len(logits)].where(measured, self.last_travelled[batch.images])
        # The repeats that fill a short batch write to the same row as its last image, so they must copy its values.
        sources = (batch.shares > 0).cumsum(1).sub_(1).expand_as(distance)
        self.last_distance[batch.images] = distance.gather(1, sources)
        self.last_travelled[batch.images] = travelled.gather(1, sources)

    def _cross_terms(self, class_factors: Tensor, images: Tensor, classes: Tensor, needed: Tensor) -> Tensor:
        """Return one row for each pair: c(B) for B = XL, followed by the p * p entries of X' dc/dB.

        Let V and D be the results of `polar_steps` on U = B / |B|. Then c = <B, V>, and dc/dB = V + D - <D, U> U.
        """
        factors, norms = self.image_factors.index_select(0, images), self.image_norms[images]
        # Scale X first, or |B|^2 would overflow long before the distance does. A pair that is not needed becomes 0.
        scales = needed / safe_divisor(norms)
        units = torch.bmm(factors * scales[:, None, None], class_factors.index_select(0, classes))
        lengths = torch.linalg.vector_norm(units, dim=(1, 2))
        units /= safe_divisor(lengths)[:, None, None]
        steps = _steps_to_converge(units.dtype) if self.iterations is None else self.iterations
        value, slope = POLAR_STEPS(units, steps)
        cross_terms = (units * value).sum((1, 2)) * lengths * norms
        gradient = value.add_(slope).addcmul_(units, (units * slope).sum((1, 2), keepdim=True), value=-1)
        return torch.cat([cross_terms[:, None], torch.bmm(factors.mT, gradient).flatten(1)], 1)


def _square_factors(factors: Tensor) -> Tensor:
    """For X [B, n, p] with n > p, return a smaller factor [B, p, p] of the same X'X."""
    precise = in_float64(factors)
    lower, _ = cholesky(precise.mT @ precise)
    return lower.mT.to(factors)


def _steps_to_converge(dtype: torch.dtype) -> int:
    """Each step multiplies small singular values by 1.5. Take as many steps as still keep rounding errors small."""
    return round(math.log(torch.finfo(dtype).eps ** -0.75, 1.5))
