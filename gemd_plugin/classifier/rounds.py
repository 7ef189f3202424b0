"""Applies the corrections of earlier rounds of review to the test photos, before they are scored."""

import os
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from gemd_plugin.classifier.correction_tables import read_corrections
from gemd_plugin.classifier.fitted import FittedClassifier
from gemd_plugin.classifier.gallery import PhotoEntry
from gemd_plugin.classifier.history import History, path_corrected
from gemd_plugin.classifier.labels import Label
from gemd_plugin.classifier.matching import Correction, match
from gemd_plugin.data.photo import Photo
from gemd_plugin.data.tables import cell_forms
from gemd_plugin.errors import DataError, DataWarning
from gemd_plugin.files import PathLike


class AppliedCorrection(NamedTuple):
    """A test photo whose label changed from `was` to `label`, which is `None` if the photo was removed."""

    photo: Photo
    key: str
    was: Label
    label: Label | None


class Rounds(NamedTuple):
    """What became of the rows of some files of corrections. The next page saves them again, so that none is lost.

    Attributes:
        applied: The changes to the test photos.
        not_found: The rows for test photos that are not among those of this score.
        waiting: What `gemd correct` has not applied yet: a row of the gallery, and its new label, or `None`.
    """

    files: Sequence[str] = ()
    applied: Sequence[AppliedCorrection] = ()
    not_found: Sequence[Correction] = ()
    waiting: Sequence[tuple[int, Label | None]] = ()

    def summary(self) -> str:
        removed = sum(change.label is None for change in self.applied)
        relabelled = len(self.applied) - removed
        return f"Applied {', '.join(self.files)}: {removed:,} test photo(s) removed, {relabelled:,} relabelled."


def apply_rounds(
    files: Sequence[PathLike], fitted: FittedClassifier, photos: Sequence[Photo], labels: Sequence[Label]
) -> tuple[list[Photo], list[Label], Rounds]:
    """Remove and relabel test photos, and add none. If two files correct the same photo, the later one wins."""
    tables = [read_corrections(file, fitted.classes) for file in files]
    names = [os.fspath(file) for file in files]
    if not any(table.test for table in tables):
        message = f'{", ".join(names)} corrects no test photo: no row has the set "test".'
        warnings.warn(message, DataWarning, stacklevel=3)

    entries = [_entry(photo, label) for photo, label in zip(photos, labels, strict=True)]
    known = map(str, fitted.classes) if isinstance(labels[0], str) else ()
    classes = list(dict.fromkeys([*labels, *known]))
    new_labels: dict[PhotoEntry, Label | None] = {}
    not_found: dict[tuple[str, str], Correction] = {}
    for table in tables:
        matches = match([row._replace(may_add=False) for row in table.test], entries, classes, "test", History())
        new_labels |= matches.new_labels
        not_found |= {(row.key, row.photo.name): row for row in matches.not_found}

    kept_photos, kept_labels, applied = [], [], []
    for photo, entry in zip(photos, entries, strict=True):
        label = new_labels.get(entry, entry.label)
        if label != entry.label:
            applied.append(AppliedCorrection(photo, entry.key, entry.label, label))
        if label is not None:
            kept_photos.append(photo)
            kept_labels.append(label)
    if not kept_photos:
        raise DataError(f"{', '.join(names)} removes every test photo. Give more photos, or fewer corrections.")
    waiting = _waiting([row for table in tables for row in table.fitted], fitted)
    return kept_photos, kept_labels, Rounds(names, applied, list(not_found.values()), waiting)


def _entry(photo: Photo, label: Label) -> PhotoEntry:
    try:
        return PhotoEntry.of(photo, label)
    except DataError:
        return PhotoEntry(label, "unreadable", photo.name)


def _waiting(rows: Sequence[Correction], fitted: FittedClassifier) -> list[tuple[int, Label | None]]:
    """Find the rows of a page that would change a fitted photo, and that were never applied."""
    newest = {(row.key, row.photo.name): row for row in rows if row.is_from_page}
    waiting = []
    for index, entry in enumerate(fitted.gallery.entries):
        for name in cell_forms(entry.name):
            row = newest.get((entry.key, name))
            if row and row.label != str(entry.label) and path_corrected(name, row.label) not in fitted.history:
                waiting.append((index, row.label))
    return waiting
