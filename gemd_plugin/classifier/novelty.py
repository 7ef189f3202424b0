"""Telling photos of none of the classes, by their distance from the labelled ones.

A photo's distance is 1 less its mean cosine to the photos of the nearest class. It reads the head's vectors
and not its logits, which with two classes cannot tell "neither" from "either".
"""

import math
from dataclasses import dataclass
from statistics import NormalDist

import torch
from torch import Tensor

from gemd_plugin.classifier.gallery import widened
from gemd_plugin.contract import Head
from gemd_plugin.maths.moments import one_hot, unit_norm

# A known photo's distance over the mean distance between classes, as found on training classes.
_PRIOR_MEAN, _PRIOR_SPREAD = 0.7, 0.1
_SPREAD_WEIGHT = 3  # how many photos the prior's spread counts for; its mean counts for one
_ROUNDING = 1e-5
CHUNK = 256
"""How many of a gallery's descriptions are widened at a time."""


def directions(head: Head, descriptions: Tensor) -> Tensor:
    return unit_norm(head.vector(widened(descriptions)))


@dataclass(frozen=True)
class Familiarity:
    """What the labelled photos say about distances.

    Attributes:
        centres: [ways, D], the mean of each class's unit vectors.
        known: the sorted distances of the photos that share their class, each left out of it.
        independent: how many of those count; the two photos of a pair give one distance twice.
        between: the mean distance from a photo to a class that is not its own.
    """

    centres: Tensor
    known: Tensor
    independent: int
    between: float

    def distances(self, head: Head, descriptions: Tensor) -> Tensor:
        return 1 - (directions(head, descriptions) @ self.centres.T).amax(1)

    def limit(self, rate: float) -> float:
        """The distance that a share `rate` of new photos of the known classes should exceed.

        It is the conformal quantile where there are enough photos for one. Otherwise it is a normal
        distribution's, with the prior filling in for the missing photos.
        """
        count = len(self.known)
        if (self.independent + 1) * rate >= 1:
            return float(self.known[min(math.ceil((count + 1) * (1 - rate)), count) - 1]) + _ROUNDING
        weight, mean = self.independent, float(self.known.mean()) if count else 0.0
        scatter = float((self.known - mean).square().sum()) * weight / max(count, 1)
        variance = (scatter + _SPREAD_WEIGHT * (_PRIOR_SPREAD * self.between) ** 2) / (
            max(weight - 1, 0) + _SPREAD_WEIGHT
        )
        centre = (weight * mean + _PRIOR_MEAN * self.between) / (weight + 1)
        return centre - NormalDist().inv_cdf(rate) * math.sqrt(variance * (1 + 1 / (weight + 1))) + _ROUNDING


def fit_familiarity(head: Head, support: Tensor, targets: Tensor, ways: int) -> Familiarity:
    members = one_hot(targets, ways, widened(support[:1]))
    shares = (members / members.sum(1, keepdim=True)).split(CHUNK, 1)
    centres = shares[0] @ directions(head, support[:CHUNK])
    for share, chunk in zip(shares[1:], support.split(CHUNK)[1:], strict=True):
        centres.addmm_(share, directions(head, chunk))
    vectors = (directions(head, chunk) for chunk in support.split(CHUNK))
    products = torch.cat([torch.cat([own @ centres.T, own.square().sum(1, keepdim=True)], 1) for own in vectors])
    (cosines, lengths), targets = products.cpu().double().split([ways, 1], 1), targets.cpu()
    sizes, own = targets.bincount()[targets], cosines.gather(1, targets[:, None])[:, 0]
    between = 1 - float((cosines.sum(1) - own).mean()) / max(ways - 1, 1)
    left_out = (sizes * own - lengths[:, 0]) / (sizes - 1).clamp_min(1)
    distances = 1 - cosines.scatter(1, targets[:, None], left_out[:, None]).amax(1)
    return Familiarity(centres, distances[sizes > 1].sort().values, len(targets) - ways, between)
