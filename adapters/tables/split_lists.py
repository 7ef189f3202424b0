"""Splitting a dataset by a JSON split file, or by lists such as train.txt that name classes or images."""

import os
import re
import warnings
from pathlib import Path
from typing import NamedTuple

from gemd_plugin.adapters.catalogue import Catalogue, ClassFiles
from gemd_plugin.adapters.splits import image_splits, listed_classes, nonempty_splits, read_split_file
from gemd_plugin.adapters.tables.columns import image_column
from gemd_plugin.adapters.tables.files import Family, TableFiles, chosen_lists
from gemd_plugin.adapters.tables.image_index import ImageIndex
from gemd_plugin.adapters.tables.rows import ImageRow, catalogue_of_rows
from gemd_plugin.adapters.tables.split_columns import read_splits
from gemd_plugin.data.class_names import plain_name
from gemd_plugin.data.read_options import ReadOptions
from gemd_plugin.data.tables import ColumnError, Table
from gemd_plugin.data.walk import is_image_name
from gemd_plugin.errors import DataError, DataWarning, a_few


class SplitLists(NamedTuple):
    """A split, as a split file or a family of lists gives it.

    Attributes:
        source: The file, or the folder of the lists. The results record it.
        paths: The files that were read.
        classes: The class names of each split.
        catalogue: The images of each split, if the lists name images and not classes.
        is_split_file: Whether the source is a JSON split file.
    """

    source: Path
    paths: list[Path]
    classes: dict[str, list[str]]
    catalogue: Catalogue | None = None
    is_split_file: bool = False

    @property
    def splits(self) -> tuple[str, ...]:
        return nonempty_splits(self.classes)

    @property
    def image_splits(self) -> tuple[str, ...]:
        return image_splits(self.classes) if self.catalogue else ()

    def select(self, classes: ClassFiles, split: str, origin: Path) -> ClassFiles:
        """Return the part of a dataset's `classes` that is in `split`."""
        if split == "all" and not self.is_split_file:
            return classes  # keep their order, so that episodes are the same with and without the lists
        if self.catalogue:
            return self.catalogue.select(split, origin)
        names = listed_classes(list(classes), split, self.classes, self.source, origin)
        return {name: classes[name] for name in names}


def read_split_lists(split_file: Path, index: ImageIndex, classes: ClassFiles, options: ReadOptions) -> SplitLists:
    """Read what `--split-file` names: a JSON split file, a list, or a folder of lists."""
    paths = chosen_lists(split_file)
    if paths is None:
        return SplitLists(split_file, [split_file], read_split_file(split_file), is_split_file=True)
    files = TableFiles(index, classes, chosen=paths)
    if lists := find_split_lists(files, classes, options):
        return lists
    if files.faults:
        raise next(iter(files.faults.values()))
    raise DataError(
        f"{split_file} does not split {index.top.path}. It must list the classes or the images, and name their split "
        "in a column or in the file's name, as train.txt does."
    )


def find_split_lists(
    files: TableFiles, classes: ClassFiles, options: ReadOptions, split: str = "all"
) -> SplitLists | None:
    """Read the first tier of files that lists these classes or their images in one way."""
    for tier in files.tiers():
        readings = [lists for family in tier if (lists := _read_family(family, files, classes, options))]
        contents = [lists.catalogue.parts if lists.catalogue else lists.classes for lists in readings]
        if readings and all(content == contents[0] for content in contents):
            return readings[0]
        if readings:
            names = a_few(files.name(lists.paths[0]) for lists in readings)
            error = DataError(
                f"{files.index.top.path} is split in several ways: {names}. Give one of these lists as --split-file."
            )
            if files.are_chosen or (split != "all" and not all(lists.image_splits for lists in readings)):
                raise error
            files.faults[readings[0].paths[0]] = error  # the classes are the same in every fold, so a warning will do
    return None


def _read_family(family: Family, files: TableFiles, classes: ClassFiles, options: ReadOptions) -> SplitLists | None:
    class_names: dict[str, list[str]] = {}
    image_rows: list[ImageRow] = []

    def read(table: Table, file_split: str | None) -> bool:
        column = read_splits(table, options.split_column)
        splits = column.values if column else [file_split] * len(table.rows)
        if not any(splits):
            return False
        rows = _listed_images(table, splits, files.index, classes)
        image_rows.extend(rows)
        names = [] if rows else _listed_class_names(table, classes)
        for name, split in dict.fromkeys(zip(names, splits, strict=False)):
            class_names.setdefault(split or "", []).append(name)
        return bool(rows or names)

    used = list(files.read_family(family, read))
    if not used:
        return None
    source = used[0] if len(used) == 1 else Path(os.path.commonpath(used))
    if image_rows:
        catalogue = catalogue_of_rows(image_rows, files.index, layout="")
        if "train" not in catalogue.parts:
            catalogue.add_rest("train", classes)
        elif catalogue.splits == ("train",):
            catalogue.add_rest("test", classes)
            if catalogue.parts["test"]:
                warnings.warn(f"The images that {source} does not list are the test split.", DataWarning, stacklevel=2)
        return SplitLists(source, used, {split: list(part) for split, part in catalogue.parts.items()}, catalogue)
    distinct_lists = {frozenset(names) for names in class_names.values()}
    if len(class_names) > 1 and len(distinct_lists) == 1:  # every split lists the same classes, so nothing is split
        return None
    return SplitLists(source, used, class_names)


def _listed_class_names(table: Table, classes: ClassFiles) -> list[str]:
    """Return the first column in which at least half of the cells name a class."""
    known = {_comparable(name): plain_name(name) for name in classes}
    whole_rows = [",".join(cells) for _, cells in table.rows]  # tried first, because a name may hold commas
    for cells in (whole_rows, *map(table.column, range(min(table.width, 50)))):
        matches = [cell for cell in cells if _comparable(cell) in known]
        if len(matches) >= len(cells) / 2:
            return [known.get(_comparable(cell), cell) for cell in cells]
    return []


def _comparable(name: str) -> str:
    """Make a class name compare equal to a row that was cut at the separators in that name, and joined again."""
    return re.sub(r"\s*[,;|]\s*", ",", plain_name(name)).rstrip("/")


def _listed_images(table: Table, splits: list[str | None], index: ImageIndex, classes: ClassFiles) -> list[ImageRow]:
    """Return the table's rows, if more than half of them name an image of `classes`."""
    if table.width == 1 and not any(map(is_image_name, table.column(0))) and _listed_class_names(table, classes):
        return []  # "7" may name both a class and an image, and then it means the class
    try:
        column = image_column(table, index, None)
    except ColumnError:
        return []
    if column is None:
        return []

    class_of = {index.relative(file): name for name in classes for file in classes[name]}
    rows = []
    for (line, cells), listed, split in zip(table.rows, table.column(column), splits, strict=True):
        if not split or listed.endswith("/"):  # the lists of Vinyals et al. also have a row for each class's folder
            continue
        other_cells = cells[:column] + cells[column + 1 :]
        class_hint = next((cell for cell in other_cells if cell in classes), "")
        matches = [index.relative(file) for file in index.find(listed, table.path, class_hint, split)]
        matches = [file for file in matches if file in class_of]
        rows.append(ImageRow(table.path, line, listed, matches, class_of[matches[0]] if matches else "", split))
    matched_rows = [row for row in rows if row.files]
    return rows if len(matched_rows) > len(rows) / 2 else []
