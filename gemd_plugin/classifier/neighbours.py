"""Which photos look alike, judged by short sketches of the head's vectors."""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from gemd_plugin.classifier.gallery import Gallery
from gemd_plugin.classifier.novelty import CHUNK, directions
from gemd_plugin.contract import Head, evaluating
from gemd_plugin.maths.moments import unit_norm

_WIDTH = 4096


def sketches(head: Head, descriptions: Tensor) -> Tensor:
    """Unit vectors [N, at most 4,096] on the CPU.

    A longer vector's entries get random signs and are added up in 4,096 bins (a count sketch). That keeps squared
    distances to about sqrt(2 / 4096) = 2%.
    """
    parts = []
    with evaluating(head):
        for vectors in (directions(head, chunk).float() for chunk in descriptions.split(CHUNK)):
            if (length := vectors.shape[1]) > _WIDTH:
                signed = F.pad(vectors * _signs(length).to(vectors), (0, -length % _WIDTH))
                vectors = unit_norm(signed.unflatten(1, (-1, _WIDTH)).sum(1))
            parts.append(vectors.cpu())
    return torch.cat(parts)


@lru_cache(maxsize=1)
def _signs(length: int) -> Tensor:
    return torch.randint(2, (length,), generator=torch.Generator().manual_seed(0), device="cpu") * 2.0 - 1


class Neighbours:
    """Finds a gallery's photos that are most like another."""

    def __init__(self, head: Head, gallery: Gallery) -> None:
        self.sketches, targets = sketches(head, gallery.descriptions), gallery.targets.cpu()
        self._members = {label: (targets == place).nonzero()[:, 0] for place, label in enumerate(gallery.classes)}

    def cosines(self, others: Tensor) -> Tensor:
        """[M, N], from M sketches to the gallery's photos."""
        return others @ self.sketches.T

    def nearest(self, cosines: Tensor, label: object, count: int | None = None) -> list[int]:
        """The places in the gallery of a class's photos, by one row of `cosines`, the nearest first."""
        if (members := self._members.get(label)) is None:  # type: ignore[call-overload]
            return []
        return members[cosines[members].argsort(descending=True, stable=True)[:count]].tolist()
