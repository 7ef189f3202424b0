"""A fitted classifier as a value that never changes: how it is fitted, and how it classifies photos."""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gemd_plugin.classifier.decision import Decision, check_head_can_fit, decide
from gemd_plugin.classifier.gallery import (
    Gallery,
    PhotoEntry,
    build_gallery,
    gallery_bytes,
    merge_entries,
    read_entries,
    widened,
    without_unlabelled_folder,
)
from gemd_plugin.classifier.history import History
from gemd_plugin.classifier.labels import Label, check_one_kind
from gemd_plugin.classifier.neighbours import Neighbours
from gemd_plugin.contract import evaluating
from gemd_plugin.data.given import Shape, expected_count, find_photos, listed_photos
from gemd_plugin.data.photo import Photo
from gemd_plugin.describing.describer import describe_views
from gemd_plugin.errors import DataError, DataWarning, SpeedWarning
from gemd_plugin.models.few_shot import FewShotModel

MAX_POOL = 2_000
"""The most unlabelled photos that are kept. Their descriptions take about 0.9 GB, and every later fit reads them."""

_MANY_CLASSES = 500


class ClassifiedPhoto(NamedTuple):
    """A classifier's result for one photo.

    Attributes:
        probabilities: One for each class. They are NaN if the photo cannot be read.
        key: The hash of the photo's content.
        rejected: Whether the answer is "none of these".
        distance: How unlike the known classes the photo is.
        error: Why the photo cannot be read. It then has no key, no description and no distance.
    """

    photo: Photo
    probabilities: np.ndarray
    key: str = ""
    description: Tensor | None = None
    rejected: bool = False
    distance: float = math.nan
    error: DataError | None = None


class FittedClassifier(NamedTuple):
    """All that a classifier has learned.

    Attributes:
        model: The frozen backbone and head.
        gallery: The labelled photos.
        decision: What was fitted on their descriptions.
        pool: The unlabelled photos, if there are any.
        awaited: Classes that were declared to `partial_fit` and have no photos yet.
        array_shapes: The shapes of the photos that were given as arrays. See `expected_count`.
        views: The kinds of view whose descriptions are averaged, for every photo.
        history: What it remembers of its corrections.
    """

    model: FewShotModel
    gallery: Gallery
    decision: Decision
    pool: Gallery | None = None
    awaited: tuple[Label, ...] = ()
    array_shapes: frozenset[Shape] = frozenset()
    views: tuple[str, ...] = ()
    history: History = History()

    @property
    def classes(self) -> list[Label]:
        return sorted([*self.gallery.classes, *self.awaited])

    @property
    def columns(self) -> list[int]:
        """For each class that has photos, its index into `classes`."""
        return [column for column, label in enumerate(self.classes) if label not in self.awaited]

    @property
    def pool_entries(self) -> list[PhotoEntry]:
        return [] if self.pool is None else self.pool.entries

    def neighbours(self) -> Neighbours:
        """Compare photos with the labelled ones, by the features that the fit relies on."""
        return Neighbours(self.model.head, self.gallery, self.decision.familiarity.weights)

    def find_photos(self, source: Any) -> Iterator[Photo]:
        """Like `given.find_photos`, but an array is read in the same way as the fitted arrays were."""
        return find_photos(source, expected_count(source, self.array_shapes))

    def listed_photos(self, source: Any) -> list[Photo]:
        """The same for `given.listed_photos`."""
        return listed_photos(source, expected_count(source, self.array_shapes))

    def classify(self, photos: Iterable[Photo], reject: float | None = None) -> Iterator[ClassifiedPhoto]:
        """Classify photos in order, with a few batches in memory. `reject` is as in `ImageClassifier`."""
        head, ways, columns = self.model.head, len(self.classes), self.columns
        limit = math.inf if reject is None else self.decision.novelty.limit(reject)
        for readings, descriptions in describe_views(self.model, photos, self.views):
            results: Iterator[tuple] = iter(())  # one for each photo that could be read
            if descriptions is not None:
                probabilities = np.zeros((len(descriptions), ways))
                probabilities[:, columns] = self.decision.probabilities(head, descriptions).numpy()
                distances = self.decision.distances(head, descriptions).tolist()
                results = zip(probabilities, descriptions, distances, strict=True)
            for reading in readings:
                if reading.fault:
                    yield ClassifiedPhoto(reading.photo, np.full(ways, np.nan), error=reading.fault)
                else:
                    row, description, distance = next(results)
                    yield ClassifiedPhoto(reading.photo, row, str(reading.key), description, distance > limit, distance)

    def fit_head_(self) -> None:
        """Put the fitted state into the head, so that `model` can be called on images like any `FewShotModel`."""
        # The head takes only the shape and dtype from this support set, which has one row for each class.
        description = widened(self.gallery.descriptions[:1])
        support = description.expand(len(self.columns), *description.shape[1:])
        self.model.head.fit_described_(support, self.columns, self.decision.state)


class FitInput(NamedTuple):
    """All that a classifier is to hold after a fit, both old and new.

    Attributes:
        sources: The new photos, by their keys.
        declared_classes: Classes that are kept even if they have no photos.
        array_shapes, views, history: As in `FittedClassifier`.
    """

    labelled: Sequence[PhotoEntry] = ()
    unlabelled: Sequence[PhotoEntry] = ()
    sources: Mapping[str, Photo] = MappingProxyType({})
    declared_classes: Sequence[Label] = ()
    array_shapes: frozenset[Shape] = frozenset()
    views: tuple[str, ...] = ()
    history: History = History()

    @classmethod
    def of(cls, fitted: FittedClassifier) -> "FitInput":
        """Return what a classifier holds now."""
        labelled, unlabelled = fitted.gallery.entries, fitted.pool_entries
        return cls(labelled, unlabelled, {}, fitted.awaited, fitted.array_shapes, fitted.views, fitted.history)

    def with_photos(self, photos: Sequence[Photo], labels: Sequence[Label], pool: Iterable[Photo] = ()) -> "FitInput":
        """Return a copy that holds these labelled photos and the unlabelled `pool` too. It reads their files."""
        entries, sources = read_entries(photos, labels)
        pool_entries, pool_sources = read_entries(pool, repeat(""))
        entries = without_unlabelled_folder(entries, pool_entries)
        pool_by_key = {entry.key: entry for entry in pool_entries}  # unlabelled copies are dropped without a warning
        return self._replace(
            labelled=merge_entries(self.labelled, entries),
            unlabelled=merge_entries(self.unlabelled, list(pool_by_key.values())),
            sources={**self.sources, **pool_sources, **sources},
        )


def fit_classifier(
    model: FewShotModel, data: FitInput, earlier: FittedClassifier | None, folds: int, show: bool
) -> FittedClassifier:
    """Fit on `data`. Only photos that the `earlier` fit does not hold are embedded, and only after all checks."""
    labels = [entry.label for entry in data.labelled]
    declared = set(data.declared_classes)
    _check_classes(set(labels), declared)
    unlabelled = _choose_pool(data)
    target_of = {label: index for index, label in enumerate(set(labels))}
    targets = torch.tensor([target_of[label] for label in labels], device="cpu")
    check_head_can_fit(model.head, targets, has_pool=bool(unlabelled))
    if earlier is None:
        _warn_if_large(model, len(labels), len(target_of))

    galleries = [] if earlier is None else [old for old in (earlier.gallery, earlier.pool) if old is not None]
    pool = build_gallery(model, data.views, unlabelled, galleries, data.sources, show) if unlabelled else None
    gallery = build_gallery(model, data.views, data.labelled, galleries, data.sources, show)
    decision = decide(model.head, gallery.descriptions, gallery.targets, folds, pool.descriptions if pool else None)
    awaited = tuple(sorted(declared - set(labels)))
    return FittedClassifier(model, gallery, decision, pool, awaited, data.array_shapes, data.views, data.history)


def _check_classes(with_photos: set[Label], declared: set[Label]) -> None:
    classes = with_photos | declared
    check_one_kind(classes)
    if not with_photos:
        raise ValueError("A classifier needs at least two classes, but no photo would be left.")
    if len(classes) < 2:
        raise ValueError(
            f"A classifier needs at least two classes, but all photos would be of one class, {classes.pop()!r}."
        )


def _warn_if_large(model: FewShotModel, photos: int, ways: int) -> None:
    """Each class adds the head's weights, a centre for "none of these", and a held-out probability of every photo."""
    if ways <= _MANY_CLASSES:
        return
    with evaluating(model):
        description = model.describe(model.backbone.blank_image())
    class_bytes = description.nbytes + model.head.vector(description).nbytes + 8 * photos
    gigabytes = (gallery_bytes(photos, description[0]) + ways * class_bytes) / 1e9
    if gigabytes > 1:
        warnings.warn(
            f"With {ways:,} classes, the classifier will take about {gigabytes:.1f} GB, on disk and in "
            "memory. A head with short descriptions, such as rfs, takes far less.",
            SpeedWarning,
            stacklevel=6,
        )


def _choose_pool(data: FitInput) -> list[PhotoEntry]:
    """Take at most `MAX_POOL` of the unlabelled photos. A photo that has been given a label is left out."""
    labelled_keys = {entry.key for entry in data.labelled}
    pool = [entry for entry in data.unlabelled if entry.key not in labelled_keys]
    if len(pool) > MAX_POOL:
        message = f"A sample of {MAX_POOL:,} of the {len(pool):,} unlabelled photos is used."
        warnings.warn(message, DataWarning, stacklevel=6)
    return sorted(pool, key=lambda entry: entry.key)[:MAX_POOL]  # the order of hashes is random, but repeatable
