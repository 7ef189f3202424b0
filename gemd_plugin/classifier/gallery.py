"""The photos that a classifier remembers, as descriptions."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from gemd_plugin.classifier.labels import Label
from gemd_plugin.data.given import file_photo
from gemd_plugin.data.photo import Photo
from gemd_plugin.describing.describer import describe
from gemd_plugin.errors import DataError, DataWarning, a_few
from gemd_plugin.files import user_path
from gemd_plugin.models.few_shot import FewShotModel
from gemd_plugin.progress import progress_bar

_COMPACT_BYTES = 2**30  # larger galleries are held in bfloat16


class Entry(NamedTuple):
    """A photo by its content's `key`, its `name` as given and, if it is a file, its absolute `path`."""

    label: Label
    key: str
    name: str
    path: str = ""

    @property
    def place(self) -> str:
        """Where its file is. Files of the first format hold only the name."""
        return self.path or file_place(self.name)

    def find(self) -> Photo | None:
        """The photo itself, if it is still unchanged where it was fitted from, or under its name from here."""
        for place in (self.path, self.name):
            try:
                if (photo := file_photo(place)).key() == self.key:
                    return photo._replace(name=self.name)
            except DataError:
                continue
        return None


@dataclass(frozen=True)
class Gallery:
    """Photos and their descriptions [N, ...]. Those of an unlabelled pool have the label ""."""

    entries: list[Entry]
    descriptions: Tensor

    @cached_property
    def classes(self) -> list[Label]:
        return sorted({entry.label for entry in self.entries})

    @property
    def targets(self) -> Tensor:
        index = {label: place for place, label in enumerate(self.classes)}
        return torch.tensor([index[entry.label] for entry in self.entries], device=self.descriptions.device)


def widened(descriptions: Tensor) -> Tensor:
    """Rows of a gallery in the precision that heads compute in."""
    return descriptions.to(torch.promote_types(descriptions.dtype, torch.float32))


def file_place(name: str) -> str:
    """The absolute path of the file that `name` means, or "" if there is none."""
    return os.path.abspath(user_path(name)) if os.path.isfile(user_path(name)) else ""  # noqa: PTH100, PTH113


def read_entries(photos: Iterable[Photo], labels: Iterable[Label]) -> tuple[list[Entry], dict[str, Photo]]:
    """Each photo's entry, and the photos by their keys. One error names all that cannot be read."""
    sources: dict[str, Photo] = {}
    entries, faults = [], []
    for photo, label in zip(photos, labels, strict=False):
        try:
            entries.append(Entry(label, key := photo.key(), photo.name, file_place(photo.name)))
            sources.setdefault(key, photo)
        except DataError as error:
            faults.append(str(error))
    _refuse(faults)
    return entries, sources


def merged(before: Sequence[Entry], given: Sequence[Entry]) -> list[Entry]:
    """All the entries. A given one replaces those of its content, and an earlier version of its file."""
    distinct: dict[tuple[Label, str], Entry] = {}
    firsts: dict[str, Entry] = {}
    copies, conflicts = [], []
    for entry in given:
        first = firsts.setdefault(entry.key, entry)
        if distinct.setdefault(entry[:2], entry) is not entry:
            copies.append(entry.name)  # it would be cross-validated against itself
        elif first is not entry:
            conflicts.append(f"{first.name} = {entry.name}")
    places = {entry.path for entry in given} - {""}
    others = [entry for entry in before if entry.key not in firsts]
    moved = [firsts[entry.key].name for entry in before if entry.key in firsts and entry[:2] not in distinct]
    for names, remark in (
        (copies, "repeat another of their class and are left out"),
        (conflicts, "are given under two labels"),
        (moved, "were held under another label, which is replaced"),
        ([entry.name for entry in others if entry.place in places], "have changed, and replace their old versions"),
    ):
        if names:
            warnings.warn(f"These photos {remark}: {a_few(names)}.", DataWarning, stacklevel=5)
    return [*(entry for entry in others if entry.place not in places), *distinct.values()]


def without_pool(entries: list[Entry], pooled: Sequence[Entry]) -> list[Entry]:
    """A folder of unlabelled photos that lies among the class folders is not a class."""
    places = {entry.path for entry in pooled} - {""}
    inside = {entry.label for entry in entries if entry.path in places}
    others = [entry for entry in entries if entry.path not in places]
    if len(inside) != 1 or not others or any(entry.label in inside for entry in others):
        return entries
    warnings.warn(
        f"The photos of {inside.pop()!r} are given as unlabelled too, so it is not a class.", DataWarning, stacklevel=4
    )
    return others


def gather(
    model: FewShotModel, entries: Sequence[Entry], held: Sequence[Gallery], sources: Mapping[str, Photo], show: bool
) -> Gallery:
    """The gallery of `entries`. Only those that no `held` gallery has are read from `sources` and embedded.

    Its order follows the photos' content, so neither the order in which they came nor a class's name changes a fit.
    """
    lowest = {entry.label: entry.key for entry in sorted(entries, key=lambda entry: entry.key, reverse=True)}
    entries = sorted(entries, key=lambda entry: (lowest[entry.label], entry.label, entry.key))
    places: dict[str, list[int]] = {}
    for place, entry in enumerate(entries):
        places.setdefault(entry.key, []).append(place)
    rows = {
        entry.key: row
        for gallery in held
        for entry, row in zip(gallery.entries, gallery.descriptions, strict=True)
        if entry.key in places
    }
    fresh = {key: photo for key, photo in sources.items() if key in places and key not in rows}
    descriptions = None
    for found in (rows.items(), _described(model, fresh, show)):
        for key, row in found:
            if descriptions is None:
                large = len(entries) * widened(row).nbytes > _COMPACT_BYTES
                descriptions = widened(row).new_empty(len(entries), *row.shape, dtype=torch.bfloat16 if large else None)
            for place in places[key]:
                descriptions[place] = row
    assert descriptions is not None
    return Gallery(entries, descriptions)


def _described(model: FewShotModel, photos: Mapping[str, Photo], show: bool) -> Iterator[tuple[str, Tensor]]:
    expected, faults = iter(photos), []
    with progress_bar(len(photos), "embedding", "photo", show=show and bool(photos)) as bar:
        for readings, descriptions in describe(model, photos.values()):
            for (photo, key, fault), wanted in zip(readings, expected, strict=False):
                if key != wanted:
                    changed = (
                        f"{photo.name} changed while it was being read. If it has a random transform, remove that."
                    )
                    faults.append(str(fault or changed))
            if faults or descriptions is None:
                break
            yield from zip((str(reading.key) for reading in readings), descriptions, strict=True)
            bar.update(len(readings))
    for key in expected:  # after a fault, only look for more, so that one run names them all
        try:
            photos[key].load()
        except DataError as error:
            faults.append(str(error))
    _refuse(faults)


def _refuse(faults: list[str]) -> None:
    if faults:
        raise DataError("\n  ".join([f"{len(faults)} photos cannot be read:"][: len(faults) - 1] + faults[:20]))
