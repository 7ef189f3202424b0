"""From photos to one head's descriptions."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from gemd_plugin.budgets import BATCHES_AHEAD
from gemd_plugin.contract import Head, evaluating
from gemd_plugin.data.photo import Photo
from gemd_plugin.describing.batches import Batches, Reading
from gemd_plugin.describing.cache import MapCache
from gemd_plugin.describing.embedder import Embedder, StageMaps
from gemd_plugin.describing.views import mean_description
from gemd_plugin.maths.precision import full_precision
from gemd_plugin.models.few_shot import FewShotModel
from gemd_plugin.models.heads import maps_for


class DescribedBatch(NamedTuple):
    """A reading for each photo, and the descriptions [N, ...] of the N readable ones, or `None` if N is 0."""

    readings: list[Reading]
    descriptions: Tensor | None


def describe(
    model: FewShotModel, photos: Iterable[Photo], batch_size: int | None = None, cache: MapCache | None = None
) -> Iterator[DescribedBatch]:
    """Describe photos batch by batch, so that memory does not grow with their number. The options are `Embedder`'s."""
    embedder = Embedder(model.backbone, cache=cache, batch_size=batch_size)
    return (DescribedBatch(*batch) for batch in describe_with(embedder, model.head, photos))


def describe_views(model: FewShotModel, photos: Iterable[Photo], views: Sequence[str]) -> Iterator[DescribedBatch]:
    """Like `describe`, but a photo's description is the mean over itself and the named `views`."""
    if not views:
        return describe(model, photos)

    def describe_images(images: Tensor) -> Tensor:
        with evaluating(model), full_precision(images.device):
            return mean_description(model, images, views)

    return (DescribedBatch(*batch) for batch in Embedder(model.backbone).map_pixels(describe_images, photos))


def describe_with(
    embedder: Embedder, head: Head, photos: Iterable[Photo], ahead: int = BATCHES_AHEAD
) -> Batches[Tensor]:
    """Like `describe`, with an embedder that several heads can share."""

    def describe_maps(maps: StageMaps) -> Tensor:
        with evaluating(head):
            return head.describe(maps_for(head, maps))

    return embedder.map(describe_maps, photos, head.stages, head.views, ahead)
