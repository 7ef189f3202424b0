"""The datasets of a run, each with the way from its images to maps."""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, lru_cache
from typing import Any

from gemd_plugin.assembly import LoadedBackbone
from gemd_plugin.data.features import FeatureSet
from gemd_plugin.data.preprocessing import Preprocessing
from gemd_plugin.data.source import ImageId, ImageSet, photo_of
from gemd_plugin.data.subset import limit_images
from gemd_plugin.describing.cache import MapCache
from gemd_plugin.describing.embedder import Embedder
from gemd_plugin.errors import DataError, ResultWarning
from gemd_plugin.evaluation.settings import Machine, Sampling
from gemd_plugin.models.heads import StageSource
from gemd_plugin.opening import as_image_set

_REMEMBERED_KEYS = 200_000
_SEARCHED_AT_ONCE = 1_000  # a larger set is searched for copies as its images are drawn


class Dataset:
    """One split of one dataset, as the heads meet it.

    Attributes:
        whole, images: the set, and the part of it that episodes draw on.
        samplers: one for each protocol.
    """

    def __init__(
        self, whole: ImageSet, sampling: Sampling, embed: Callable[[ImageSet], Embedder], *, validating: bool = False
    ) -> None:
        limit = sampling.images_per_class
        self.whole, self.images = whole, whole if limit is None else limit_images(whole, limit)
        self.samplers, self._embed = sampling.samplers(self.images, validating=validating), embed
        self.current_key = lru_cache(_REMEMBERED_KEYS)(lambda image: photo_of(self.images, image).key())
        self._owners: dict[str, ImageId] | None = {}

    @cached_property
    def embedder(self) -> Embedder:
        return self._embed(self.whole)

    @cached_property
    def fingerprints(self) -> tuple[str, str]:
        """The data's, and the one that the first release gave it, by which its results still pair with new ones."""
        return self.images.fingerprint(), self.images.released_fingerprint()

    @property
    def source(self) -> StageSource:
        """What the heads are sized for."""
        if isinstance(self.whole, FeatureSet):
            return self.whole.origin
        assert self.embedder.backbone is not None
        return self.embedder.backbone

    def search_for_copies(self) -> None:
        for image in self.images.ids() if sum(self.images.class_sizes) <= _SEARCHED_AT_ONCE else ():
            with suppress(DataError):  # it matters only if an episode draws it
                self.meet(image, self.current_key(image))

    def meet(self, image: ImageId, key: str) -> None:
        """Note an image's content, and warn of the first that is a copy of another."""
        if self._owners is None or len(self._owners) > _REMEMBERED_KEYS:
            return
        if (first := self._owners.setdefault(key, image)) != image:
            self._owners, name = None, self.images.image_name
            warnings.warn(
                f"{self.images.name} holds copies of one image, such as {name(first)} and {name(image)}. Duplicates "
                "can meet as support and query, which inflates the accuracy. Remove them; `gemd data` lists them.",
                ResultWarning,
                stacklevel=2,
            )


def embedders(base: Callable[[], LoadedBackbone], decoding: str, machine: Machine) -> Callable[[ImageSet], Embedder]:
    """What gives each set its embedder. Sets that are preprocessed alike share one, and ready features need no base."""
    maps = MapCache(machine.disk_gb, machine.cache_gb)

    @cache
    def shared(preprocessing: Preprocessing) -> Embedder:
        base().backbone.place(machine.device)
        return Embedder(base().backbone, preprocessing, maps, machine.batch_size, device=machine.device)

    def embed(images: ImageSet) -> Embedder:
        if isinstance(images, FeatureSet):
            return Embedder(None, batch_size=machine.batch_size, device=machine.device)
        return shared(_preprocessing(base(), images, decoding))

    return embed


def _preprocessing(base: LoadedBackbone, images: ImageSet, decoding: str) -> Preprocessing:
    own = base.backbone.preprocessing
    if decoding == "official" or (decoding == "auto" and images.official and base.trained_head is None):
        own = replace(own, resize="stretch", crop_fraction=1.0, interpolation="bilinear")
    if {base.provenance.omniglot_strokes, images.omniglot_strokes} == {"black", "white"}:
        warnings.warn(
            f"The checkpoint was trained on negatives of {images.name}; inverting it to match.",
            ResultWarning,
            stacklevel=3,
        )
        return own.negative()
    return own


def open_sets(given: Sequence[Any], sampling: Sampling) -> list[ImageSet]:
    """The datasets as image sets. Torch Datasets have no names, so a number tells those of one type apart."""
    seen: Counter[str] = Counter()
    sets = [as_image_set(data, sampling.split, sampling.split_file) for data in given]
    for data, images in zip(given, sets, strict=True):
        seen[images.name] += 1
        if seen[images.name] > 1 and not isinstance(data, str | os.PathLike | ImageSet):
            images.name = f"{images.name} {seen[images.name]}"
    return sets
