"""A fitted classifier as a value: how one is learned, and how it answers."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gemd_plugin.classifier.decision import Decision, check_head, decide
from gemd_plugin.classifier.gallery import Entry, Gallery, gather
from gemd_plugin.classifier.labels import Label, check_one_kind
from gemd_plugin.data.photo import Photo
from gemd_plugin.describing.describer import describe
from gemd_plugin.describing.embedder import Reading
from gemd_plugin.errors import DataWarning
from gemd_plugin.models.few_shot import FewShotModel

MAX_POOL = 2_000
"""The file keeps the pool's descriptions, and every later fit reads them: some 0.4 GB at this size."""


class Answer(NamedTuple):
    """What a classifier makes of one photo. An unreadable one has NaN for probabilities, and no description."""

    reading: Reading
    probabilities: np.ndarray
    rejected: bool = False
    description: Tensor | None = None


class Fitted(NamedTuple):
    """`pool` holds the unlabelled photos. `awaited` classes were declared, but have no photos yet."""

    model: FewShotModel
    gallery: Gallery
    decision: Decision
    pool: Gallery | None = None
    awaited: tuple[Label, ...] = ()

    @property
    def classes(self) -> list[Label]:
        return sorted([*self.gallery.classes, *self.awaited])

    @property
    def columns(self) -> list[int]:
        """The place among `classes` of each class that has photos."""
        return [place for place, label in enumerate(self.classes) if label not in self.awaited]

    @property
    def pooled(self) -> list[Entry]:
        return [] if self.pool is None else self.pool.entries

    def answers(self, photos: Iterable[Photo], reject: float | None = None) -> Iterator[Answer]:
        """One after another, in flat memory. `reject` is the share of known photos that may be rejected."""
        head, ways, columns = self.model.head, len(self.classes), self.columns
        limit = None if reject is None else self.decision.familiarity.limit(reject)
        for readings, descriptions in describe(self.model, photos):
            found: Iterator[tuple] = iter(())
            if descriptions is not None:
                rows, rejected = np.zeros((len(descriptions), ways)), [False] * len(descriptions)
                rows[:, columns] = self.decision.probabilities(head, descriptions).numpy()
                if limit is not None:
                    rejected = (self.decision.distances(head, descriptions) > limit).tolist()
                found = zip(rows, rejected, descriptions, strict=True)
            for reading in readings:
                yield Answer(reading, np.full(ways, np.nan)) if reading.fault else Answer(reading, *next(found))


class Contents(NamedTuple):
    """What a classifier is to hold, and the `sources` of those photos that it does not hold yet, by their keys."""

    entries: Sequence[Entry]
    pooled: Sequence[Entry]
    sources: Mapping[str, Photo]
    declared: Sequence[Label] = ()


def learn(model: FewShotModel, contents: Contents, before: Fitted | None, folds: int, show: bool) -> Fitted:
    """Fit on `contents`, embedding only what was not held `before`. A photo that has a label leaves the pool."""
    entries, pooled, sources, declared = contents
    declared = [*declared, *(before.awaited if before else ())]
    check_one_kind([*declared, *(entry.label for entry in entries)])
    index = {label: place for place, label in enumerate({entry.label for entry in entries})}
    if not index or len({*index, *declared}) < 2:
        left = f"all photos would be of one class, {entries[0].label!r}" if index else "no photo would be left"
        raise ValueError(f"A classifier needs at least two classes, but {left}.")
    labelled = {entry.key for entry in entries}
    pooled = sorted(entry for entry in pooled if entry.key not in labelled)  # by their hashes, so at random
    check_head(model.head, torch.tensor([index[entry.label] for entry in entries], device="cpu"), bool(pooled))
    if len(pooled) > MAX_POOL:
        warnings.warn(
            f"A sample of {MAX_POOL:,} of the {len(pooled):,} unlabelled photos is used.", DataWarning, stacklevel=4
        )

    held = [gallery for gallery in (before.gallery, before.pool) if gallery] if before else []
    pool = gather(model, pooled[:MAX_POOL], held, sources, show) if pooled else None
    gallery = gather(model, entries, held, sources, show)
    decision = decide(model.head, gallery.descriptions, gallery.targets, folds, pool.descriptions if pool else None)
    return Fitted(model, gallery, decision, pool, tuple(sorted(set(declared) - index.keys())))
