"""GEMD-M's structured layer: the gradients of Eq. 6 for each prototype's mean m and factor L, written out.

For an image of mean mu and covariance X'X, the distance is |mu - m|^2 + |X|^2 + |L|^2 - 2 c(XL), where c(B) is the
trace of the root of BB'. Its gradients are 2 (m - mu) and 2 (L - X' dc/dB).
"""

import math
from functools import partial

import torch
from torch import Tensor

from gemd_plugin.contract import State, Support
from gemd_plugin.heads.prototypes import Metric, StructuredClassifier
from gemd_plugin.heads.structured import Batch, Gradients, Group, StructuredLayer
from gemd_plugin.kernels.dispatch import Kernel
from gemd_plugin.maths.chunks import in_chunks
from gemd_plugin.maths.gaussians import cholesky, class_scatters, gaussian_emd, polar_steps
from gemd_plugin.maths.moments import class_means, mean_and_factor
from gemd_plugin.maths.precision import in_float64
from gemd_plugin.maths.roots import safe_divisor

_NEGLIGIBLE_LOGIT = 12.0  # a class this far behind has a probability below 1e-5


def _first_case(device: torch.device) -> tuple[Tensor, int]:
    start = torch.arange(3 * 120 * 128, dtype=torch.float32, device=device).view(3, 120, 128).sqrt().cos() / 128
    return start * (torch.arange(3, device=device) != 1)[:, None, None], 3


POLAR_STEPS = Kernel(polar_steps, "gemd_plugin.kernels.polar", _first_case)


class GaussianLayer(StructuredClassifier):
    """Every factor of a covariance takes the same path under SGD, so the layer starts from the cheapest, Cholesky's."""

    def __init__(self, metric: Metric, layer: StructuredLayer, iterations: int | None, scale: float) -> None:
        super().__init__(metric, layer)
        self.iterations, self.scale = iterations, scale

    def layer_start(self, episode: Support) -> State:
        (means, factors), labels = mean_and_factor(episode.descriptions), (episode.targets, episode.ways)
        lower, _ = cholesky(class_scatters(factors, *labels, precise=True))
        return {"mean": class_means(means, *labels), "factor": lower.to(means)}

    def layer_end(self, trained: State) -> State:
        return {"mean": trained["mean"], "covariance": trained["factor"] @ trained["factor"].mT}

    def step_cost(self, episode: Support) -> int:
        count, _, width = episode.descriptions.shape
        return min(count, self.layer.batch_size) * episode.ways * width**2

    def gradients(self, group: Group) -> Gradients:
        return _SparseGradients(group, self.iterations, self.scale)


class _SparseGradients:
    """The gradients from only the pairs of an image and a class that can matter.

    Most classes are so far from an image that their probability is nil. The root of the EMD is a metric, so a pair's
    last known distance and the way its prototype has moved since bound its present distance. A CPU lists the pairs
    that remain. On a GPU the host would have to wait for that list, so the others become zeros, which the kernel skips.
    """

    def __init__(self, group: Group, iterations: int | None, scale: float) -> None:
        self.group, self.iterations, self.scale = group, iterations, scale
        self.means, factors = mean_and_factor(group.descriptions)
        if factors.shape[1] > factors.shape[2]:
            factors = in_chunks(_square_factors, factors, cost=2 * factors[0].numel())
        self.factors, self.sizes = factors, torch.linalg.vector_norm(factors, dim=(1, 2))
        self.known = torch.zeros_like(group.onehot)  # sqrt(-logit), when last measured
        self.travelled_then = torch.zeros_like(group.onehot)
        self.travelled = group.onehot.new_zeros(group.present.shape)
        self.place: Tensor | None = None

    def __call__(self, trainable: State, batch: Batch) -> list[Tensor]:
        centres, lowers = trainable["mean"], trainable["factor"]
        images, own, active = batch.images, self.group.onehot[batch.images], len(centres)
        self._follow(centres, lowers)
        real, travelled = self.group.present[:active] & (batch.shares > 0), self.travelled[:active]
        known, then = self.known[images], self.travelled_then[images]
        doubt = travelled - then
        nearest_at_most = (known + doubt).where(real, torch.inf).amin(2, keepdim=True).square()
        rivals = ((known - doubt).clamp_min(0).square() < nearest_at_most + _NEGLIGIBLE_LOGIT) & real & (own == 0)
        live = (rivals | (own > 0)) & rivals.any(2, keepdim=True)

        if live.is_cpu:
            cells = live.flatten().nonzero()[:, 0]
            if not len(cells):
                return [torch.zeros_like(centres), torch.zeros_like(lowers)]
        else:
            count = sum(size * episode.ways for size, episode in zip(batch.sizes, self.group.episodes, strict=False))
            cells = real.flatten().byte().argsort(descending=True, stable=True)[:count]
        classes = torch.arange(real[:, 0].numel(), device=cells.device).view(active, 1, -1)
        pairs = [table.expand_as(live).flatten()[cells] for table in (images[..., None], classes, live)]
        work = partial(self._crosses_and_slopes, lowers.flatten(0, 1))
        table = in_chunks(work, *pairs, cost=lowers[0, 0].numel() * (2 if live.is_cpu else 1))

        crosses = own.new_zeros(own.numel()).index_copy_(0, cells, table[:, 0]).view(own.shape)
        gaps = centres[:, None] - self.means[images][:, :, None]
        spreads = self.sizes[images].square()[..., None] + lowers.square().sum((2, 3))[:, None]
        logits = (gaps.square().sum(3) + spreads).sub_(crosses, alpha=2).mul_(-self.scale)
        self._remember(batch, (-logits).clamp_min_(0).sqrt_().where(live, known), travelled.where(live, then))
        residuals = (logits.where(live, own.log()).softmax(2) - own) * batch.shares * (-2 * self.scale)
        for_lowers = lowers * residuals.sum(1)[..., None, None]
        slopes = table[:, 1:].mul_(residuals.flatten()[cells, None])
        for_lowers.view(-1, slopes.shape[1]).index_add_(0, pairs[1], slopes, alpha=-1)
        return [(residuals[..., None] * gaps).sum(1), for_lowers]

    def _remember(self, batch: Batch, known: Tensor, travelled: Tensor) -> None:
        """The repeats that fill a short batch were not measured, so they copy its last image's values."""
        places = (batch.shares > 0).cumsum(1).sub_(1).expand_as(known)
        self.known[batch.images], self.travelled_then[batch.images] = (
            known.gather(1, places),
            travelled.gather(1, places),
        )

    def _follow(self, centres: Tensor, lowers: Tensor) -> None:
        """Add up how far each prototype has moved. Before the first step, a CPU measures every pair by eigenvalues."""
        place = torch.cat([centres, lowers.flatten(2)], 2)
        if self.place is not None:
            last = self.place[: len(place)]
            self.travelled[: len(place), 0].add_((place - last).norm(dim=2), alpha=self.scale**0.5)
            last.copy_(place)
            return
        self.place, first = place, 0
        for (images, _, ways), means, factors in zip(self.group.episodes, centres, lowers, strict=True):
            if images.is_cpu:
                work = partial(
                    gaussian_emd,
                    means=means[:ways],
                    covariances=(factors @ factors.mT)[:ways],
                    iterations=self.iterations,
                )
                distances = in_chunks(work, images, cost=ways * self.factors[0].numel())
                self.known[first : first + len(images), :ways] = (self.scale * distances).clamp_min(0).sqrt()
            first += len(images)

    def _crosses_and_slopes(self, lowers: Tensor, images: Tensor, classes: Tensor, live: Tensor) -> Tensor:
        """Per pair: c(XL), then X' dc/dB, in one row.

        With U = B / |B| and `polar_steps`' two results V and D, c = <B, V> and dc/dB = V + D - <D, U> U.
        """
        factors, sizes = self.factors.index_select(0, images), self.sizes[images]
        # X is scaled first, or |B|^2 would overflow long before the distance does.
        units = torch.bmm(factors * (live / safe_divisor(sizes))[:, None, None], lowers.index_select(0, classes))
        lengths = torch.linalg.vector_norm(units, dim=(1, 2))
        units /= safe_divisor(lengths)[:, None, None]
        value, slope = POLAR_STEPS(units, self.iterations or _converged_steps(units.dtype))
        crosses = (units * value).sum((1, 2)) * lengths * sizes
        slope = value.add_(slope).addcmul_(units, (units * slope).sum((1, 2), keepdim=True), value=-1)
        return torch.cat([crosses[:, None], torch.bmm(factors.mT, slope).flatten(1)], 1)


def _square_factors(factors: Tensor) -> Tensor:
    """For X [B, n, p], a factor [B, p, p] of the same X'X."""
    precise = in_float64(factors)
    return cholesky(precise.mT @ precise)[0].mT.to(factors)


def _converged_steps(dtype: torch.dtype) -> int:
    """The steps that stand for the exact root. Each lifts small singular values by 1.5; rounding must stay small."""
    return round(math.log(torch.finfo(dtype).eps ** -0.75, 1.5))
