"""Splitting data that has no split of its own, by a split file or by lists of each split's classes or images."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from gemd_plugin.adapters.catalogue import Catalogue, Classes
from gemd_plugin.adapters.columns import image_column, split_column
from gemd_plugin.adapters.label_tables import Entry, fill
from gemd_plugin.adapters.names import plain_name
from gemd_plugin.adapters.splits import filled_splits, image_splits, listed_classes, read_split_file
from gemd_plugin.adapters.table_files import Family, TableFiles, chosen_lists, in_turn
from gemd_plugin.adapters.tree import Folder
from gemd_plugin.data.tables import Table
from gemd_plugin.data.walk import is_image_name
from gemd_plugin.errors import DataError, a_few


class SplitLists(NamedTuple):
    """Each split's class names, or its images in `catalogue`. `source` is what the results record."""

    source: Path
    paths: list[Path]
    classes: dict[str, list[str]]
    catalogue: Catalogue | None = None
    is_split_file: bool = False

    @property
    def splits(self) -> tuple[str, ...]:
        return filled_splits(self.classes)

    @property
    def image_splits(self) -> tuple[str, ...]:
        return image_splits(self.classes) if self.catalogue else ()

    def select(self, classes: Classes, split: str, origin: Path) -> Classes:
        if split == "all" and not self.is_split_file:
            return classes  # in the order that they have without the lists, so that episodes stay the same
        if self.catalogue is None:
            return {
                name: classes[name] for name in listed_classes(list(classes), split, self.classes, self.source, origin)
            }
        return self.catalogue.select(split, origin)


def given_split_lists(split_file: Path, top: Folder, classes: Classes) -> SplitLists:
    if (paths := chosen_lists(split_file)) is None:
        return SplitLists(split_file, [split_file], read_split_file(split_file), is_split_file=True)
    if lists := find_split_lists(files := TableFiles(top, classes, paths), classes):
        return lists
    raise next(iter(files.faults.values()), None) or DataError(
        f"{split_file} does not split {top.path}: it must list its classes or its images, and name their split in a "
        "column or in the file's name, as train.txt does."
    )


def find_split_lists(files: TableFiles, classes: Classes, split: str = "all") -> SplitLists | None:
    """The lists of the first rank that name these classes or their images."""
    for rank in files.ranks():
        found = [lists for family in rank if (lists := _read_family(family, files, classes))]
        if any(_content(lists) != _content(found[0]) for lists in found):
            error = DataError(
                f"{files.index.top.path} is split in several ways: {a_few(files.name(own.paths[0]) for own in found)}. "
                "Give one of these lists as --split-file."
            )
            if files.are_chosen or not (split == "all" or all(lists.image_splits for lists in found)):
                raise error
            files.faults[found[0].paths[0]] = error  # no test class is at stake, so everything is read
            return None
        if found:
            return found[0]
    return None


def _content(lists: SplitLists) -> object:
    return lists.catalogue.parts if lists.catalogue else lists.classes


def _read_family(family: Family, files: TableFiles, classes: Classes) -> SplitLists | None:
    names: dict[str, list[str]] = {}
    entries: list[Entry] = []
    paths: list[Path] = []
    for path, split in in_turn(family, paths):
        if (table := files.read(path)) is None or not table.rows:
            continue
        splits = own[1] if (own := split_column(table)) else [split] * len(table.rows)
        if not any(splits):
            continue
        if listed := _listed_images(table, splits, files, classes):
            entries += listed
        elif cells := _listed_classes(table, classes):
            for name, part in dict.fromkeys(zip(cells, splits, strict=True)):
                names.setdefault(part or "", []).append(name)
        else:
            continue
        paths.append(path)
    if not paths or (len(names) > 1 and len(set(map(frozenset, names.values()))) == 1 and not entries):
        return None
    source = paths[0] if len(paths) == 1 else Path(os.path.commonpath(paths))
    if not entries:
        return SplitLists(source, paths, names)
    fill(catalogue := Catalogue({}, ""), entries, files.index)
    return SplitLists(source, paths, {split: list(own) for split, own in catalogue.parts.items()}, catalogue)


def _listed_classes(table: Table, classes: Classes) -> list[str] | None:
    """The column that mostly names classes. A whole row is tried first, since a name may hold commas."""
    known = {_squeezed(name): plain_name(name) for name in classes}
    for cells in ([",".join(cells) for _, cells in table.rows], *map(table.column, range(min(table.width, 50)))):
        if 2 * sum(_squeezed(cell) in known for cell in cells) >= len(cells):
            return [known.get(_squeezed(cell), cell) for cell in cells]
    return None


def _squeezed(name: str) -> str:
    return re.sub(r"\s*[,;|]\s*", ",", plain_name(name)).rstrip("/")


def _listed_images(table: Table, splits: list[str | None], files: TableFiles, classes: Classes) -> list[Entry] | None:
    index = files.index
    if table.width == 1 and not any(map(is_image_name, table.column(0))) and _listed_classes(table, classes):
        return None  # a class may have the number of an image
    try:
        if (column := image_column(table, index, None)) is None:
            return None
    except DataError:
        return None
    labels = {index.relative(file): name for name, own in classes.items() for file in own}
    entries = []
    for (line, cells), listed, split in zip(table.rows, table.column(column), splits, strict=True):
        if split and not listed.endswith("/"):  # Vinyals et al. head each class's images with its folder
            named = next((cell for place, cell in enumerate(cells) if place != column and cell in classes), "")
            found = [
                file for file in map(index.relative, index.find(listed, table.path, named, split)) if file in labels
            ]
            entries.append(Entry(table.path, line, listed, found, labels[found[0]] if found else "", split))
    return entries if 2 * sum(bool(entry.files) for entry in entries) > len(entries) else None
