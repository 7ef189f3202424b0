"""Finds photos that look alike, by short sketches of the head's vectors."""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from gemd_plugin.classifier.gallery import CHUNK, Gallery
from gemd_plugin.classifier.labels import Label
from gemd_plugin.classifier.novelty import unit_vectors
from gemd_plugin.contract import Head, evaluating
from gemd_plugin.maths.moments import unit_norm

_BINS = 4096


def sketches(head: Head, descriptions: Tensor) -> Tensor:
    """Turn descriptions into unit vectors [N, at most 4,096] on the CPU.

    The entries of a longer vector get random signs and are added up in 4,096 bins (a count sketch). That changes
    squared distances by about sqrt(2 / 4096) = 2%.
    """
    parts = []
    with evaluating(head):
        for chunk in descriptions.split(CHUNK):
            vectors = unit_vectors(head, chunk).float()
            length = vectors.shape[1]
            if length > _BINS:
                signed = F.pad(vectors * _signs(length).to(vectors), (0, -length % _BINS))
                vectors = unit_norm(signed.unflatten(1, (-1, _BINS)).sum(1))
            parts.append(vectors.cpu())
    return torch.cat(parts)


@lru_cache(maxsize=1)
def _signs(length: int) -> Tensor:
    return torch.randint(2, (length,), generator=torch.Generator().manual_seed(0), device="cpu") * 2.0 - 1


class Neighbours:
    """Finds the photos of a gallery that are most like another photo."""

    def __init__(self, head: Head, gallery: Gallery) -> None:
        self.sketches = sketches(head, gallery.descriptions)
        targets = gallery.targets.cpu()
        self._rows = {label: (targets == target).nonzero()[:, 0] for target, label in enumerate(gallery.classes)}

    def cosines(self, others: Tensor) -> Tensor:
        """Return the cosines [M, N] between M sketches and the N photos of the gallery."""
        return others @ self.sketches.T

    def nearest(self, cosines: Tensor, label: Label, count: int | None = None) -> list[int]:
        """Given one photo's `cosines` [N], return the gallery's rows of the class `label`, the nearest first."""
        if label not in self._rows:
            return []
        rows = self._rows[label]
        return rows[cosines[rows].argsort(descending=True, stable=True)[:count]].tolist()
