"""The datasets of an evaluation, each with its episode samplers and its embedder."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache

from gemd_plugin.assembly import LoadedBackbone
from gemd_plugin.data.features import FeatureSet
from gemd_plugin.data.preprocessing import Preprocessing
from gemd_plugin.data.source import ImageId, ImageSet, photo_of
from gemd_plugin.data.subset import limit_images
from gemd_plugin.describing.cache import MapCache
from gemd_plugin.describing.embedder import Embedder
from gemd_plugin.errors import DataError, DataWarning, ResultWarning
from gemd_plugin.evaluation.settings import Machine, Sampling
from gemd_plugin.models.heads import StageSource

_REMEMBERED_KEYS = 200_000
_MAX_IMAGES_TO_SEARCH = 1_000  # a larger set is searched for copies only as its images are drawn


class Embedders:
    """Gives each dataset an embedder. Datasets that are preprocessed alike share one.

    Args:
        load: Loads the backbone. It is called once, and only when it is needed: ready features need no backbone.
    """

    def __init__(self, load: Callable[[], LoadedBackbone], decoding: str, machine: Machine) -> None:
        self._load, self._decoding, self._machine = load, decoding, machine
        self._maps = MapCache(machine.disk_gb, machine.cache_gb)
        self._embedders: dict[Preprocessing, Embedder] = {}

    @cached_property
    def loaded(self) -> LoadedBackbone:
        return self._load()

    def for_set(self, images: ImageSet) -> Embedder:
        batch_size, device = self._machine.batch_size, self._machine.device
        if isinstance(images, FeatureSet):
            return Embedder(None, batch_size=batch_size, device=device)
        preprocessing = self._preprocessing(images)
        if preprocessing not in self._embedders:
            backbone = self.loaded.backbone
            backbone.place(device)
            self._embedders[preprocessing] = Embedder(backbone, preprocessing, self._maps, batch_size, device=device)
        return self._embedders[preprocessing]

    def _preprocessing(self, images: ImageSet) -> Preprocessing:
        loaded = self.loaded
        preprocessing = loaded.backbone.preprocessing
        trained_with_head = loaded.trained_head is not None or loaded.missing_head is not None
        if self._decoding == "official" or (self._decoding == "auto" and images.official and not trained_with_head):
            preprocessing = replace(preprocessing, resize="stretch", crop_fraction=1.0, interpolation="bilinear")
        if {loaded.provenance.omniglot_strokes, images.omniglot_strokes} == {"black", "white"}:
            message = f"The checkpoint was trained on negatives of {images.name}, so the images are inverted to match."
            warnings.warn(message, DataWarning, stacklevel=3)
            return preprocessing.negative()
        return preprocessing


class EvaluatedSet:
    """One split of one dataset, with all that is needed to run episodes on it.

    Attributes:
        whole: The split.
        images: The part of the split that episodes are drawn from. It is smaller with `images_per_class`.
        samplers: One sampler for each protocol.
        current_key: Reads an image, and returns the hash of its content.
    """

    def __init__(self, whole: ImageSet, sampling: Sampling, embedders: Embedders, *, validating: bool = False) -> None:
        self.whole = whole
        self.images = whole if sampling.images_per_class is None else limit_images(whole, sampling.images_per_class)
        self.samplers = sampling.samplers(self.images, validating=validating)
        self.current_key = lru_cache(_REMEMBERED_KEYS)(lambda image: photo_of(self.images, image).key())
        self._embedders = embedders
        self._image_with_key: dict[str, ImageId] = {}
        self._warned_of_copies = False

    @cached_property
    def embedder(self) -> Embedder:
        return self._embedders.for_set(self.whole)

    @property
    def source(self) -> StageSource:
        """The backbone, or the model that made the ready features. Heads are made for its widths."""
        return self.whole.origin if isinstance(self.whole, FeatureSet) else self._embedders.loaded.backbone

    def search_for_copies(self) -> None:
        """Warn if a small set holds the same image twice."""
        if sum(self.images.class_sizes) > _MAX_IMAGES_TO_SEARCH:
            return
        for image in self.images.ids():
            with suppress(DataError):  # an unreadable image matters only if an episode draws it
                self.warn_if_copy(image, self.current_key(image))

    def warn_if_copy(self, image: ImageId, key: str) -> None:
        """Remember the hash of an image's content, and warn once if another image had the same."""
        if self._warned_of_copies or len(self._image_with_key) > _REMEMBERED_KEYS:
            return
        original = self._image_with_key.setdefault(key, image)
        if original != image:
            self._warned_of_copies = True
            name = self.images.image_name
            warnings.warn(
                f"{self.images.name} holds copies of one image, such as {name(original)} and {name(image)}. Duplicates "
                "can meet as support and query, which inflates the accuracy. Remove them; `gemd data` lists them.",
                ResultWarning,
                stacklevel=2,
            )
