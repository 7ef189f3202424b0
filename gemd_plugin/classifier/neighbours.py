"""Finds photos that look alike, by short sketches of the head's vectors."""

from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gemd_plugin.classifier.gallery import CHUNK, Gallery, widened
from gemd_plugin.classifier.labels import Label
from gemd_plugin.contract import Head, evaluating
from gemd_plugin.maths.moments import unit_norm

_BINS = 4096


def unit_vectors(head: Head, descriptions: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return the head's vectors [N, D] at length 1. `weights` [D] are its classifier's `feature_weights`."""
    vectors = head.vector(widened(descriptions))
    return unit_norm(vectors if weights is None else vectors * weights.sqrt())


def sketch(vectors: Tensor) -> Tensor:
    """Shorten unit vectors [N, D] to unit vectors [N, at most 4,096] in float32. Stored classifiers rely on the result.

    The entries of a longer vector get random signs and are added up in 4,096 bins (a count sketch). That changes
    squared distances by about sqrt(2 / 4096) = 2%.
    """
    vectors, length = vectors.float(), vectors.shape[1]
    if length <= _BINS:
        return vectors
    signed = F.pad(vectors * _signs(length).to(vectors), (0, -length % _BINS))
    return unit_norm(signed.unflatten(1, (-1, _BINS)).sum(1))


def sketches(head: Head, descriptions: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return the `sketch` of each description's unit vector, on the CPU."""
    with evaluating(head):
        return torch.cat([sketch(unit_vectors(head, chunk, weights)).cpu() for chunk in descriptions.split(CHUNK)])


@lru_cache(maxsize=4)
def _signs(length: int) -> Tensor:
    random = np.random.RandomState(0)  # NumPy promises that this generator's numbers never change
    return torch.from_numpy(random.randint(2, size=length, dtype=np.int8) * 2 - 1)


class Neighbours:
    """Finds the photos of a gallery that are most like another photo."""

    def __init__(self, head: Head, gallery: Gallery, weights: Tensor | None = None) -> None:
        self._head, self._weights = head, weights
        self.sketches = self.sketch(gallery.descriptions)
        targets = gallery.targets.cpu()
        self._rows = {label: (targets == target).nonzero()[:, 0] for target, label in enumerate(gallery.classes)}

    def sketch(self, descriptions: Tensor) -> Tensor:
        """Return the sketches of other photos, which can be compared with those of the gallery."""
        return sketches(self._head, descriptions, self._weights)

    def cosines(self, others: Tensor) -> Tensor:
        """Return the cosines [M, N] between M sketches and the N photos of the gallery."""
        return others @ self.sketches.T

    def centres(self) -> Tensor:
        """Return the mean sketch of each class, [ways, D]."""
        return torch.stack([self.sketches[rows].mean(0) for rows in self._rows.values()])

    def nearest(self, cosines: Tensor, label: Label, count: int | None = None) -> list[int]:
        """Given one photo's `cosines` [N], return the gallery's rows of the class `label`, the nearest first."""
        if label not in self._rows:
            return []
        rows = self._rows[label]
        return rows[cosines[rows].argsort(descending=True, stable=True)[:count]].tolist()
