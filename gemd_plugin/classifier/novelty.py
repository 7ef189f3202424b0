"""Recognises photos of none of the classes, by their distance from the labelled photos.

    distance = 1 - (the photo's mean cosine to the photos of the nearest class)

The cosines are those of the head's vectors. This rule needs no held-out photos, because a prior can set its limit. So
it serves where classes have about one photo, and in the files of earlier releases. Otherwise see novelty_process.py.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist

import torch
from torch import Tensor

from gemd_plugin.classifier.gallery import CHUNK
from gemd_plugin.classifier.neighbours import unit_vectors
from gemd_plugin.contract import Head
from gemd_plugin.maths.moments import one_hot

DEFAULT_REJECT = 0.05
"""The share of known photos that "none of these" may lose, unless the user sets another."""

# The prior on a known photo's distance, in units of the mean distance between classes. Measured on training classes.
_PRIOR_MEAN, _PRIOR_SPREAD = 0.7, 0.1
_SPREAD_WEIGHT = 3  # the prior's spread counts as this many photos; its mean counts as one photo
_ROUNDING = 1e-5


@dataclass(frozen=True)
class Familiarity:
    """Measures distances, and knows which distances are usual for photos of the known classes.

    Attributes:
        centres: [ways, D], the mean of each class's unit vectors.
        known: The sorted leave-one-out distances of the labelled photos. A class's only photo has none.
        independent: How many of `known` are independent: N - ways. A class of two photos gives one distance twice.
        between: The mean distance from a labelled photo to the other classes.
        strangers: The sorted distances of the labelled photos when their class is left out. Older files have none.
        weights: The head's `feature_weights`. Older files have none.
    """

    centres: Tensor
    known: Tensor
    independent: int
    between: float
    strangers: Tensor
    weights: Tensor | None

    def distances(self, head: Head, descriptions: Tensor) -> Tensor:
        return 1 - (unit_vectors(head, descriptions, self.weights) @ self.centres.T).amax(1)

    def limit(self, rate: float) -> float:
        """Return the distance that a share `rate` of new photos of the known classes is expected to exceed."""
        rate = float(rate)  # a float32 from NumPy would round otherwise than the same value after loading
        has_enough_photos = (self.independent + 1) * rate >= 1
        quantile = self._conformal_quantile(rate) if has_enough_photos else self._normal_quantile(rate)
        return quantile + _ROUNDING

    def _conformal_quantile(self, rate: float) -> float:
        count = len(self.known)
        rank = min(math.ceil((count + 1) * (1 - rate)), count)
        return float(self.known[rank - 1])

    def _normal_quantile(self, rate: float) -> float:
        """Fit a normal distribution to the known distances and the prior. Take the quantile for one new photo."""
        count, weight = len(self.known), self.independent
        sample_mean = float(self.known.mean()) if count else 0.0
        scatter = float((self.known - sample_mean).square().sum()) * weight / max(count, 1)
        prior_scatter = _SPREAD_WEIGHT * (_PRIOR_SPREAD * self.between) ** 2
        variance = (scatter + prior_scatter) / (max(weight - 1, 0) + _SPREAD_WEIGHT)
        mean = (weight * sample_mean + _PRIOR_MEAN * self.between) / (weight + 1)
        return mean - NormalDist().inv_cdf(rate) * math.sqrt(variance * (1 + 1 / (weight + 1)))


def fit_familiarity(
    head: Head, support: Tensor, targets: Tensor, ways: int, weights: Tensor | None = None
) -> Familiarity:
    """Measure the distances among descriptions [N, ...], whose classes are `targets` [N]."""
    centres = _class_centres(head, support, targets, ways, weights)
    cosine_chunks, self_cosine_chunks = [], []
    for chunk in support.split(CHUNK):
        vectors = unit_vectors(head, chunk, weights)
        cosine_chunks.append(vectors @ centres.T)
        self_cosine_chunks.append(vectors.square().sum(1))
    cosines = torch.cat(cosine_chunks).cpu().double()  # [N, ways]: each photo's mean cosine to each class
    self_cosines = torch.cat(self_cosine_chunks).cpu().double()  # 1, unless the vector is zero

    targets = targets.cpu()
    to_its_class = cosines.gather(1, targets[:, None])[:, 0]
    between = 1 - float((cosines.sum(1) - to_its_class).mean()) / max(ways - 1, 1)

    # Take each photo out of the mean of its class.
    class_sizes = targets.bincount()[targets]
    to_classmates = (class_sizes * to_its_class - self_cosines) / (class_sizes - 1).clamp_min(1)
    distances = 1 - cosines.scatter(1, targets[:, None], to_classmates[:, None]).amax(1)
    known = distances[class_sizes > 1].sort().values
    strangers = 1 - cosines.scatter(1, targets[:, None], -1).amax(1)
    return Familiarity(centres, known, len(targets) - ways, between, strangers.sort().values, weights)


def _class_centres(head: Head, support: Tensor, targets: Tensor, ways: int, weights: Tensor | None) -> Tensor:
    first = unit_vectors(head, support[:1], weights)
    centres = first.new_zeros(ways, first.shape[1])
    for chunk, classes in zip(support.split(CHUNK), targets.split(CHUNK), strict=True):
        present, places = classes.unique(return_inverse=True)
        centres[present] += one_hot(places, len(present), centres) @ unit_vectors(head, chunk, weights)
    return centres.div_(targets.bincount(minlength=ways)[:, None])
