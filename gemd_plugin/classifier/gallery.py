"""The labelled photos that a classifier remembers, as descriptions."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gemd_plugin.classifier.embedding import described
from gemd_plugin.classifier.photos import Label, Photo, plain_labels
from gemd_plugin.contract import check_support_size
from gemd_plugin.errors import DataError, a_few
from gemd_plugin.models.few_shot import FewShotModel
from gemd_plugin.progress import progress_bar


class Entry(NamedTuple):
    label: Label
    key: str
    name: str


@dataclass(frozen=True)
class Gallery:
    """`entries` are sorted by label and content, so the order in which photos came changes nothing."""

    entries: list[Entry]
    descriptions: Tensor

    @property
    def classes(self) -> list[Label]:
        return list(dict.fromkeys(entry.label for entry in self.entries))

    @property
    def targets(self) -> Tensor:
        index = {label: place for place, label in enumerate(self.classes)}
        return torch.tensor([index[entry.label] for entry in self.entries], device=self.descriptions.device)


def collect(
    model: FewShotModel, photos: Sequence[Photo], labels: Sequence[Label], held: Gallery | None, show: bool
) -> Gallery:
    """The `held` photos and these. One that is held already takes its new label and is not embedded."""
    before = [] if held is None else held.entries
    plain_labels([*labels, *(entry.label for entry in before[:1])])
    check_support_size(len(photos))
    keys, faults = [], []
    for photo in photos:
        try:
            keys.append(photo.key())
        except DataError as error:
            faults.append(error)
    _refuse(faults)
    entries = _merged(before, [Entry(*entry) for entry in zip(labels, keys, (p.name for p in photos), strict=True)])
    check_support_size(len(entries))
    if entries[0].label == entries[-1].label:
        raise ValueError(f"A classifier needs at least two classes, but all photos are of {entries[0].label!r}.")

    rows = {} if held is None else dict(zip((entry.key for entry in before), held.descriptions, strict=True))
    fresh = {key: photo for key, photo in zip(keys, photos, strict=True) if key not in rows}
    rows |= zip(fresh, _describe_all(model, list(fresh.values()), show), strict=True)
    return Gallery(entries, torch.stack([rows[entry.key] for entry in entries]))


def _merged(before: list[Entry], given: list[Entry]) -> list[Entry]:
    distinct: dict[tuple[Label, str], Entry] = {}
    firsts: dict[str, Entry] = {}
    copies, conflicts = [], []
    for entry in given:
        first = firsts.setdefault(entry.key, entry)
        if distinct.setdefault(entry[:2], entry) is not entry:
            copies.append(entry.name)  # it would be cross-validated against itself
        elif first is not entry:
            conflicts.append(f"{first.name} = {entry.name}")
    moved = [firsts[entry.key].name for entry in before if entry.key in firsts and entry[:2] not in distinct]
    for names, remark in (
        (copies, "repeat another of their class and are left out"),
        (conflicts, "are given under two labels"),
        (moved, "were held under another label, which is replaced"),
    ):
        if names:
            warnings.warn(f"These photos {remark}: {a_few(names)}.", stacklevel=5)
    return sorted([*(entry for entry in before if entry.key not in firsts), *distinct.values()])


def _describe_all(model: FewShotModel, photos: list[Photo], show: bool) -> list[Tensor]:
    rows: list[Tensor] = []
    faults: list[DataError] = []
    done = 0
    with progress_bar(len(photos), "embedding", "photo", show=show and bool(photos)) as bar:
        for outcomes, descriptions in described(model, photos):
            done += len(outcomes)
            if (faults := [fault for _, fault in outcomes if fault]) or descriptions is None:
                break
            rows.extend(descriptions)
            bar.update(len(outcomes))
    for photo in photos[done:]:  # after a fault, only look for more, so that one run names them all
        try:
            photo.load()
        except DataError as error:
            faults.append(DataError(str(error)))
    _refuse(faults)
    return rows


def _refuse(faults: list[DataError]) -> None:
    if len(faults) == 1:
        raise faults[0]
    if faults:
        raise DataError("\n  ".join([f"{len(faults)} photos cannot be read:", *map(str, faults[:20])]))
