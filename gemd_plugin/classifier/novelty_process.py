"""Recognises photos of none of the classes by a Gaussian process on the labelled photos' sketches.

With their kernel K of cosines, one-hot labels Y, a new photo's cosines k, and H = (K + lambda I)^-1:

    logits = k'HY,    explained = k'Hk,    distance = (1 - max(logits)) / 3 + 2 (1 - explained) / 3

The first term finds photos that lie among the classes but in none, such as a new kind of defect. The second finds
photos that are unlike all labelled ones, which the logits cannot see where there are only two classes.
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


@dataclass(frozen=True)
class ProcessFamiliarity:
    """Measures distances, and knows which distances are usual for photos of the known classes.

    Attributes:
        basis: [M, D], the sketches of M labelled photos times L^-1, where LL' = K + lambda I.
        labels: [M, ways], their one-hot labels times L^-1.
        known: The sorted distances that those photos have when each is left out. A class's only photo has none.
        strangers: The sorted distances that they have when their whole class is left out.
        weights: The head's `feature_weights`.
    """

    basis: Tensor
    labels: Tensor
    known: Tensor
    strangers: Tensor
    weights: Tensor | None

    def distances(self, head: Head, descriptions: Tensor) -> Tensor:
        coordinates = sketch(unit_vectors(head, descriptions, self.weights)) @ self.basis.T
        return _distance(coordinates @ self.labels, 1 - coordinates.square().sum(1))

    def limit(self, rate: float) -> float:
        """Return the distance that a share `rate` of new photos of the known classes is expected to exceed.

        It is a quantile of `known` if at least two independent photos would lie beyond it. Otherwise that quantile
        is too noisy, and a normal distribution stands in.
        """
        rate = float(rate)  # a float32 from NumPy would round otherwise than the same value after loading
        independent = len(self.labels) - self.labels.shape[1]
        if (independent + 1) * rate >= 2:
            return float(np.quantile(self.known.numpy(), 1 - rate, method="weibull")) + _ROUNDING
        mean = float(self.known.mean())
        scatter = independent * float(self.known.var(correction=0)) + _SPREAD_WEIGHT * (_PRIOR_SPREAD * mean) ** 2
        variance = scatter / (independent - 1 + _SPREAD_WEIGHT) * (1 + 1 / (independent + 1))
        return mean - NormalDist().inv_cdf(rate) * math.sqrt(variance) + _ROUNDING


def fit_process(
    head: Head, support: Tensor, targets: Tensor, ways: int, weights: Tensor | None
) -> ProcessFamiliarity | None:
    """Fit the process on descriptions [N, ...]. Return `None` if too few photos have classmates to set its limit."""
    rows = partitions.even_sample(targets, _MAX_PHOTOS)
    if ways < 2 or len(rows) - ways < max(_LEAST_HELD_OUT, ways / 2):
        return None
    vectors = torch.cat([sketches(head, support[chunk], weights) for chunk in rows.split(CHUNK)]).double()
    targets = targets[rows].cpu()
    members = one_hot(targets, ways, vectors).T
    kernel = gram(vectors)
    penalty = _PENALTY * (1 - float(kernel.mean())) + 1e-4
    kernel.diagonal().add_(penalty)
    factor = torch.linalg.cholesky(kernel)
    precision = torch.cholesky_inverse(factor)
    coefficients = precision @ members

    # Leaving out the photos B predicts Y_B - (H_BB)^-1 (HY)_B for them, with the variances diag((H_BB)^-1) - lambda.
    variances = 1 / precision.diagonal()
    known = _distance(members - variances[:, None] * coefficients, variances - penalty)
    class_sizes = targets.bincount()[targets]
    known = (known * (1 - _MISSING_PHOTO / class_sizes))[class_sizes > 1]

    strangers = []
    for target in range(ways):
        in_class = targets == target
        covariance = torch.linalg.inv(precision[in_class][:, in_class])
        logits = members[in_class] - covariance @ coefficients[in_class]
        logits[:, target] = -math.inf
        strangers.append(_distance(logits, covariance.diagonal() - penalty))

    basis, labels = (
        torch.linalg.solve_triangular(factor, values, upper=False).float().contiguous().to(support.device)
        for values in (vectors, members)
    )
    return ProcessFamiliarity(basis, labels, known.sort().values, torch.cat(strangers).sort().values, weights)


def _distance(logits: Tensor, variances: Tensor) -> Tensor:
    return (1 - _VARIANCE_SHARE) * (1 - logits.amax(1)) + _VARIANCE_SHARE * variances
