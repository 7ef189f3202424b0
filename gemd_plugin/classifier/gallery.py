"""The photos that a classifier remembers. It keeps their descriptions, and never their pixels."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from gemd_plugin.classifier.labels import Label
from gemd_plugin.data.given import file_photo
from gemd_plugin.data.photo import Photo
from gemd_plugin.describing.describer import describe_views
from gemd_plugin.errors import DataError, DataWarning, a_few
from gemd_plugin.files import user_path
from gemd_plugin.models.few_shot import FewShotModel
from gemd_plugin.progress import progress_bar

_COMPACT_BYTES = 2**30  # a larger gallery is kept in bfloat16
CHUNK = 256
"""How many of a gallery's descriptions are `widened` and worked on at a time."""


class PhotoEntry(NamedTuple):
    """What a classifier knows of one photo. Files store these fields, in this order.

    Attributes:
        label: Its class, or "" if it is unlabelled.
        key: The hash of its content.
        name: Its path as the user typed it, or a name such as "Photo 3".
        path: The absolute path of its file. It is "" if there is no file, and in classifiers of format 1.
    """

    label: Label
    key: str
    name: str
    path: str = ""

    @classmethod
    def of(cls, photo: Photo, label: Label) -> "PhotoEntry":
        return cls(label, photo.key(), photo.name, _absolute_file(photo.name))

    @property
    def identity(self) -> tuple[str, str, str]:
        """What stays the same when the photo is relabelled. Two copies of a photo differ in it."""
        return self.key, self.name, self.path

    @property
    def file(self) -> str:
        """`path`, or else the file that `name` means from the current folder, or else ""."""
        return self.path or _absolute_file(self.name)

    def find(self) -> Photo | None:
        """Return the photo, if a file with the same content is still at `path` or `name`."""
        for path in (self.path, self.name):
            photo = file_photo(path)
            try:
                if photo.key() == self.key:
                    return photo._replace(name=self.name)
            except DataError:
                continue
        return None


@dataclass(frozen=True)
class Gallery:
    """N photos, and their descriptions [N, ...] in the same order."""

    entries: list[PhotoEntry]
    descriptions: Tensor

    @cached_property
    def classes(self) -> list[Label]:
        return sorted({entry.label for entry in self.entries})

    @property
    def targets(self) -> Tensor:
        """Each photo's index into `classes`, [N]."""
        target_of = {label: index for index, label in enumerate(self.classes)}
        return torch.tensor([target_of[entry.label] for entry in self.entries], device=self.descriptions.device)


def widened(descriptions: Tensor) -> Tensor:
    """Convert descriptions that are kept in bfloat16 to float32, in which heads compute."""
    return descriptions.to(torch.promote_types(descriptions.dtype, torch.float32))


def read_entries(photos: Iterable[Photo], labels: Iterable[Label]) -> tuple[list[PhotoEntry], dict[str, Photo]]:
    """Return each photo's entry, and the photos by their keys. One error names all photos that cannot be read."""
    sources: dict[str, Photo] = {}
    entries, faults = [], []
    for photo, label in zip(photos, labels, strict=False):
        try:
            entry = PhotoEntry.of(photo, label)
        except DataError as error:
            faults.append(str(error))
        else:
            entries.append(entry)
            sources.setdefault(entry.key, photo)
    _raise_faults(faults)
    return entries, sources


def merge_entries(old: Sequence[PhotoEntry], new: Sequence[PhotoEntry]) -> list[PhotoEntry]:
    """Join old and new entries. A new entry replaces the old ones that have the same content or the same file."""
    distinct: dict[tuple[Label, str], PhotoEntry] = {}
    first_with_key: dict[str, PhotoEntry] = {}
    copies, conflicts = [], []
    for entry in new:
        if (entry.label, entry.key) in distinct:
            copies.append(entry.name)  # it would be cross-validated against itself
            continue
        if entry.key in first_with_key:
            conflicts.append(f"{first_with_key[entry.key].name} = {entry.name}")
        distinct[entry.label, entry.key] = entry
        first_with_key.setdefault(entry.key, entry)

    new_files = {entry.path for entry in new if entry.path}
    kept, relabelled, edited = [], [], []
    for entry in old:
        if entry.key in first_with_key:
            if (entry.label, entry.key) not in distinct:
                relabelled.append(first_with_key[entry.key].name)
        elif entry.file in new_files:
            edited.append(entry.name)
        else:
            kept.append(entry)

    for names, remark in (
        (copies, "repeat another photo of their class and are left out"),
        (conflicts, "are given under two labels"),
        (relabelled, "were fitted under another label, which is replaced"),
        (edited, "have changed, and replace their old versions"),
    ):
        if names:
            warnings.warn(f"These photos {remark}: {a_few(names)}.", DataWarning, stacklevel=5)
    return [*kept, *distinct.values()]


def without_unlabelled_folder(entries: list[PhotoEntry], unlabelled: Sequence[PhotoEntry]) -> list[PhotoEntry]:
    """If the folder of unlabelled photos lies among the class folders, it was read as a class. Leave that class out."""
    unlabelled_files = {entry.path for entry in unlabelled if entry.path}
    suspect_classes = {entry.label for entry in entries if entry.path in unlabelled_files}
    others = [entry for entry in entries if entry.path not in unlabelled_files]
    if len(suspect_classes) != 1 or not others or any(entry.label in suspect_classes for entry in others):
        return entries
    message = f"The photos of {suspect_classes.pop()!r} are given as unlabelled too, so it is not a class."
    warnings.warn(message, DataWarning, stacklevel=5)
    return others


def build_gallery(
    model: FewShotModel,
    views: Sequence[str],
    entries: Sequence[PhotoEntry],
    earlier: Sequence[Gallery],
    sources: Mapping[str, Photo],
    show: bool,
) -> Gallery:
    """Describe `entries`. A photo that no `earlier` gallery holds is read from `sources`, by its key, and embedded."""
    entries = _sorted_by_content(entries)
    rows_of: dict[str, list[int]] = {}  # a photo that has two labels has two rows
    for row, entry in enumerate(entries):
        rows_of.setdefault(entry.key, []).append(row)

    reused = {}
    for gallery in earlier:
        for entry, description in zip(gallery.entries, gallery.descriptions, strict=True):
            if entry.key in rows_of:
                reused[entry.key] = description
    to_embed = {key: photo for key, photo in sources.items() if key in rows_of and key not in reused}

    # Rows are written as they come, so that the gallery is never in memory twice.
    descriptions = None
    for key, description in chain(reused.items(), _embed(model, views, to_embed, show)):
        if descriptions is None:
            like = widened(description)
            descriptions = like.new_empty(len(entries), *like.shape, dtype=_stored_dtype(len(entries), like))
        for row in rows_of[key]:
            descriptions[row] = description
    assert descriptions is not None
    return Gallery(entries, descriptions)


def _sorted_by_content(entries: Sequence[PhotoEntry]) -> list[PhotoEntry]:
    """Group by class, and sort by hashes. A fit then depends neither on the photos' order nor on the classes' names."""
    lowest_key: dict[Label, str] = {}
    for entry in entries:
        lowest_key[entry.label] = min(entry.key, lowest_key.get(entry.label, entry.key))
    return sorted(entries, key=lambda entry: (lowest_key[entry.label], entry.label, entry.key))


def _stored_dtype(count: int, like: Tensor) -> torch.dtype:
    return torch.bfloat16 if count * like.nbytes > _COMPACT_BYTES else like.dtype


def gallery_bytes(count: int, like: Tensor) -> int:
    """The size of `count` descriptions such as `like`."""
    return count * like.numel() * _stored_dtype(count, like).itemsize


def _embed(
    model: FewShotModel, views: Sequence[str], photos: Mapping[str, Photo], show: bool
) -> Iterator[tuple[str, Tensor]]:
    """Yield each photo's key and description. One error names all photos that cannot be read."""
    remaining_keys = iter(photos)
    faults = []
    with progress_bar(len(photos), "embedding", "photo", show=show and bool(photos)) as bar:
        for readings, descriptions in describe_views(model, photos.values(), views):
            for reading, key in zip(readings, remaining_keys, strict=False):
                if reading.fault:
                    faults.append(str(reading.fault))
                elif reading.key != key:
                    name = reading.photo.name
                    faults.append(f"{name} changed while it was being read. If it has a random transform, remove that.")
            if faults or descriptions is None:
                break
            yield from zip((str(reading.key) for reading in readings), descriptions, strict=True)
            bar.update(len(readings))
    for key in remaining_keys:  # after a fault, embed no more, but look for further faults
        try:
            photos[key].load()
        except DataError as error:
            faults.append(str(error))
    _raise_faults(faults)


def _raise_faults(faults: list[str]) -> None:
    if len(faults) == 1:
        raise DataError(faults[0])
    if faults:
        raise DataError("\n  ".join([f"{len(faults)} photos cannot be read:", *faults[:20]]))


def _absolute_file(name: str) -> str:
    """Return the absolute path of the file that `name` means, or "" if there is no such file."""
    path = user_path(name)
    return os.path.abspath(path) if os.path.isfile(path) else ""  # noqa: PTH100, PTH113
