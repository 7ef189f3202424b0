"""From photos to one head's descriptions."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import Tensor

from gemd_plugin.contract import Head, evaluating
from gemd_plugin.data.photo import Photo
from gemd_plugin.describing.cache import MapCache
from gemd_plugin.describing.embedder import Embedder, OnPicture, Reading, Stages
from gemd_plugin.models.few_shot import FewShotModel
from gemd_plugin.models.heads import maps_for


class Batch(NamedTuple):
    """Some photos' readings, and the descriptions [N, ...] of those without a fault, if there are any."""

    readings: list[Reading]
    descriptions: Tensor | None


def describe(
    model: FewShotModel,
    photos: Iterable[Photo],
    batch_size: int | None = None,
    cache: MapCache | None = None,
    on_picture: OnPicture | None = None,
) -> Iterator[Batch]:
    """Batch after batch, in flat memory, however many photos come. See `Embedder` for the options."""
    return describe_with(Embedder(model.backbone, None, cache, batch_size, on_picture=on_picture), model.head, photos)


def describe_with(embedder: Embedder, head: Head, photos: Iterable[Photo]) -> Iterator[Batch]:
    """`describe`, for an embedder that several heads share."""

    def finish(stages: Stages) -> Tensor:
        with evaluating(head):
            return head.describe(maps_for(head, stages))

    return (Batch(*batch) for batch in embedder.map(finish, photos, head.stages, head.views))
