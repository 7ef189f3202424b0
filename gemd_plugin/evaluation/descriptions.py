"""A cache of descriptions in memory, so that an image is described once and not in every episode."""

from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import islice
from typing import NamedTuple

from torch import Tensor

from gemd_plugin.budgets import BATCHES_AHEAD_OF_EPISODES
from gemd_plugin.contract import Head
from gemd_plugin.data.photo import Photo, View
from gemd_plugin.data.source import ImageId, ImageSet, photo_of
from gemd_plugin.describing.batches import keys_of
from gemd_plugin.describing.cache import RepeatCounter, TensorCache
from gemd_plugin.describing.describer import describe_with
from gemd_plugin.describing.fingerprints import fingerprint
from gemd_plugin.evaluation.evaluated_sets import EvaluatedSet


class ImageView(NamedTuple):
    """One view of an image. The view `None` is the image itself."""

    image: ImageId
    view: View | None = None

    def photo(self, images: ImageSet) -> Photo:
        return photo_of(images, self.image)._replace(view=self.view)


Described = dict[ImageView, tuple[Tensor, str]]
"""Each view's description, and the hash of the image's content."""


class Request(NamedTuple):
    """Descriptions that are on their way. Call either `collect` or `cancel`. Without `has_work`, all were cached."""

    collect: Callable[[], Described]
    cancel: Callable[[], None]
    has_work: bool


def describer_key(head: Head) -> object:
    """A key that is equal for heads that describe alike. Tuning's trials often differ only in their classifier."""
    attributes = {name: value for name, value in vars(head).items() if name not in ("options", "_modules")}
    parts = {name: part for name, part in head.named_children() if name != "classifier"}
    return fingerprint(type(head), attributes, parts) or head


class DescriptionCache:
    """Describes images, and keeps up to `memory_gb` of the descriptions.

    Attributes:
        on_batch: Is called with the number of images, after each batch that had to be described.
    """

    def __init__(self, memory_gb: float) -> None:
        self._memory = TensorCache(memory_gb)
        self._repeats = RepeatCounter("are described") if memory_gb else None
        self.on_batch: Callable[[int], object] = lambda count: None

    def get(self, dataset: EvaluatedSet, head: Head, describer: object, wanted: Sequence[ImageView]) -> Described:
        """Describe the wanted views. `describer` is the head's key."""
        return self.request(dataset, head, describer, wanted).collect()

    def request(self, dataset: EvaluatedSet, head: Head, describer: object, wanted: Sequence[ImageView]) -> Request:
        """Like `get`, but it returns as soon as other threads have begun to decode the images and run the backbone."""
        described, missing = {}, []
        for item in dict.fromkeys(wanted):
            cached = self._memory.get((describer, dataset, item))
            if cached is None:
                missing.append(item)
            else:
                described[item] = cached

        photos = (item.photo(dataset.images) for item in missing)
        batches = describe_with(dataset.embedder, head, photos, BATCHES_AHEAD_OF_EPISODES.on(dataset.embedder.device))

        def collect() -> Described:
            waiting = iter(missing)
            with closing(batches):
                for readings, descriptions in batches:
                    keys = keys_of(readings)
                    assert descriptions is not None
                    self.on_batch(len(keys))
                    for item, description, key in zip(islice(waiting, len(keys)), descriptions, keys, strict=True):
                        described[item] = description, key
                        dataset.warn_if_copy(item.image, key)
                        self._keep((describer, dataset, item), description, key)
            return described

        return Request(collect, batches.close, has_work=bool(missing))

    def _keep(self, cache_key: object, description: Tensor, content_key: str) -> None:
        self._memory.put(cache_key, description, content_key)
        if self._repeats is not None:
            self._repeats.count(cache_key, description.nbytes, "--memory-gb")
