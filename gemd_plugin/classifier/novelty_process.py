"""Recognises photos of none of the classes by a Gaussian process on the labelled photos' sketches.

With their kernel K of cosines, one-hot labels Y, a new photo's cosines k, and H = (K + lambda I)^-1:

    logits = k'HY,    variance = 1 - k'Hk,    distance to a class = (1 - its logit) / 3 + 2 variance / 3

The first term finds photos that lie among the classes but in none, such as a new kind of defect. The second finds
photos that are unlike all labelled ones, which the logits cannot see where there are only two classes.

New photos lie farther from a class of few photos than from a class of many. So each class has an allowance, which is 1
for the largest. A photo's distance is that to its likeliest class, divided by that class's allowance.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor

from gemd_plugin.classifier import partitions
from gemd_plugin.classifier.gallery import CHUNK
from gemd_plugin.classifier.neighbours import sketch, sketches, unit_vectors
from gemd_plugin.contract import Head
from gemd_plugin.maths.moments import gram, one_hot

_MAX_PHOTOS = 2_000  # a larger gallery is sampled, since the process takes cubic time and is stored whole
_LEAST_HELD_OUT = 6  # with fewer independent distances, the limit is too uncertain
_ROUNDING = 1e-5

# Chosen on training and validation classes.
_PENALTY = 0.04  # lambda, as a share of 1 - the mean cosine
_VARIANCE_SHARE = 2 / 3
_MISSING_PHOTO = 0.13  # without one of its n photos, a class is farther from new ones by the share 0.13 / n
_PRIOR_SPREAD, _SPREAD_WEIGHT = 0.125, 2  # a share of the mean distance, which counts as so many photos
_NEAR_COPY = 0.4  # near copies are closer than this share of the usual distance within their class
_USUAL_EXPONENT, _ENOUGH_SHOTS = 0.27, 30  # see `_allowances`
_LOGIT_POWER = 2  # a small class has low logits too, so they are multiplied by this power of its allowance


@dataclass(frozen=True)
class ProcessFamiliarity:
    """Measures distances, and knows which distances are usual for photos of the known classes.

    Attributes:
        basis: [M, D], the sketches of M labelled photos times L^-1, where LL' = K + lambda I.
        labels: [M, ways], their one-hot labels times L^-1.
        allowances: [ways].
        known: The sorted distances that those photos have when each is left out with its near copies. A class's only
            photo has none.
        strangers: The sorted distances that they have when their whole class is left out.
        independent: How many of `known` are independent. Near copies count as one, and each class gives one fewer.
        weights: The head's `feature_weights`.
    """

    basis: Tensor
    labels: Tensor
    allowances: Tensor
    known: Tensor
    strangers: Tensor
    independent: int
    weights: Tensor | None

    def distances(self, head: Head, descriptions: Tensor) -> Tensor:
        coordinates = sketch(unit_vectors(head, descriptions, self.weights)) @ self.basis.T
        return _distance(coordinates @ self.labels, 1 - coordinates.square().sum(1), self.allowances)

    def limit(self, rate: float) -> float:
        """Return the distance that a share `rate` of new photos of the known classes is expected to exceed.

        It is a quantile of `known` if at least two independent photos would lie beyond it. Otherwise that quantile
        is too noisy, and a normal distribution stands in.
        """
        rate = float(rate)  # a float32 from NumPy would round otherwise than the same value after loading
        count = self.independent
        if (count + 1) * rate >= 2:
            return float(np.quantile(self.known.numpy(), 1 - rate, method="weibull")) + _ROUNDING
        mean = float(self.known.mean())
        scatter = count * float(self.known.var(correction=0)) + _SPREAD_WEIGHT * (_PRIOR_SPREAD * mean) ** 2
        variance = scatter / (count - 1 + _SPREAD_WEIGHT) * (1 + 1 / (count + 1))
        return mean - NormalDist().inv_cdf(rate) * math.sqrt(variance) + _ROUNDING


class _Process:
    """The process on the labelled photos' `kernel` [M, M] and one-hot labels `members` [M, ways]."""

    def __init__(self, kernel: Tensor, members: Tensor) -> None:
        self.members = members
        self.penalty = _PENALTY * (1 - float(kernel.mean())) + 1e-4
        self.factor = torch.linalg.cholesky(kernel + self.penalty * torch.eye(len(kernel), device="cpu"))
        self.precision = torch.cholesky_inverse(self.factor)
        self.coefficients = self.precision @ members

    def without(self, left_out: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits and variances that the other photos give to those in the mask `left_out`, called B.

        They are Y_B - (H_BB)^-1 (HY)_B and diag((H_BB)^-1) - lambda.
        """
        rows = left_out.nonzero()[:, 0]
        covariance = torch.linalg.inv(self.precision[rows[:, None], rows])
        return self.members[rows] - covariance @ self.coefficients[rows], covariance.diagonal() - self.penalty


def fit_process(
    head: Head, support: Tensor, targets: Tensor, ways: int, weights: Tensor | None
) -> ProcessFamiliarity | None:
    """Fit the process on descriptions [N, ...]. Return `None` if too few photos have classmates to set its limit."""
    needed = max(_LEAST_HELD_OUT, ways / 2)
    if len(targets) - ways < needed:  # this is checked again below, without the near copies
        return None
    rows, vectors = _sample(head, support, targets, weights)
    targets = targets[rows].cpu()
    kernel, members = gram(vectors), one_hot(targets, ways, vectors).T
    copies = _near_copies(kernel, targets)
    shots = (1 / copies.double().sum(1)) @ members  # [ways]; near copies count as one photo
    independent = round(float(shots.sum())) - ways
    if ways < 2 or independent < needed:
        return None
    process = _Process(kernel, members)

    # A photo's near copy would make it look far more familiar than a new photo is, so they are left out together.
    logits, variances = torch.empty_like(members), torch.empty_like(kernel[0])
    for row, left_out in enumerate(copies):
        place = int(left_out[:row].sum())
        logits[row], variances[row] = (values[place] for values in process.without(left_out))
    to_own_class = _class_distances(logits, variances).gather(1, targets[:, None])[:, 0]
    allowances = _allowances(process, to_own_class, targets, copies, shots)
    known = _distance(logits, variances, allowances) * (1 - _MISSING_PHOTO / shots[targets])
    known = known[targets.bincount()[targets] > 1].sort().values

    strangers = []
    for target in range(ways):
        logits, variances = process.without(targets == target)
        logits[:, target] = -math.inf
        strangers.append(_distance(logits, variances, allowances))

    basis, labels = (torch.linalg.solve_triangular(process.factor, each, upper=False) for each in (vectors, members))
    basis, labels, allowances = (each.float().contiguous().to(support.device) for each in (basis, labels, allowances))
    sorted_strangers = torch.cat(strangers).sort().values
    return ProcessFamiliarity(basis, labels, allowances, known, sorted_strangers, independent, weights)


def distinct_photos(head: Head, support: Tensor, targets: Tensor, weights: Tensor | None) -> Tensor:
    """Return a mask [N] of the photos that are not a near copy of another one that is kept."""
    rows, vectors = _sample(head, support, targets, weights)
    copies = _near_copies(gram(vectors), targets[rows].cpu())
    is_distinct = torch.ones_like(targets, dtype=torch.bool)
    is_distinct[rows] = ~copies.tril(-1).any(1).to(targets.device)
    return is_distinct


def _sample(head: Head, support: Tensor, targets: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the rows of an even sample of the photos, and their sketches in float64."""
    rows = partitions.even_sample(targets, _MAX_PHOTOS)
    return rows, torch.cat([sketches(head, support[chunk], weights) for chunk in rows.split(CHUNK)]).double()


def _near_copies(kernel: Tensor, targets: Tensor) -> Tensor:
    """Return [M, M]: whether two photos of a class are nearly the same, as in a burst. Each photo is its own copy."""
    same_class = targets[:, None] == targets
    gaps = (1 - kernel).clamp_min(0).masked_fill(~same_class, math.nan).fill_diagonal_(math.nan)
    # Medians, because beside one mislabelled photo all others would seem to be copies by the mean.
    to_classmates = gaps.nanmedian(1).values
    within_class = torch.where(same_class, to_classmates, math.nan).nanmedian(1).values
    return (gaps < _NEAR_COPY * within_class[:, None]).fill_diagonal_(True)


def _allowances(process: _Process, to_own_class: Tensor, targets: Tensor, copies: Tensor, shots: Tensor) -> Tensor:
    """Take the distance of a new photo from its class of n photos to be d(n) = d(1) / min(n, 30) ^ exponent.

    The classes of three or more photos measure the exponent. They give d(n - 1) by leave-one-out, and d(1) when all but
    one of their photos are left out.
    """
    log_ratios, log_shots = 0.0, 0.0
    for target in (shots > 2.5).nonzero()[:, 0]:
        in_class = targets == target
        from_all = to_own_class[in_class].mean().clamp_min(_ROUNDING)
        for kept in in_class.nonzero()[:3, 0]:
            from_one = _class_distances(*process.without(in_class & ~copies[kept]))[:, target].mean()
            log_ratios += math.log(max(float(from_one / from_all), 1))
            log_shots += math.log(min(float(shots[target]) - 1, _ENOUGH_SHOTS))
    exponent = log_ratios / log_shots if log_shots else _USUAL_EXPONENT
    counted = shots.clamp_max(_ENOUGH_SHOTS)
    return (counted.max() / counted) ** exponent


def _class_distances(logits: Tensor, variances: Tensor) -> Tensor:
    return (1 - _VARIANCE_SHARE) * (1 - logits) + _VARIANCE_SHARE * variances[:, None]


def _distance(logits: Tensor, variances: Tensor, allowances: Tensor) -> Tensor:
    likeliest = (logits * allowances**_LOGIT_POWER).argmax(1, keepdim=True)
    return (_class_distances(logits, variances) / allowances).gather(1, likeliest)[:, 0]
