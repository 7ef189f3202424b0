"""Reading the classes of images from tables."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from gemd_plugin.adapters.catalogue import UNSPLIT, Catalogue
from gemd_plugin.adapters.names import SPLITS, joined_labels, split_in_path
from gemd_plugin.adapters.tables.columns import RowLabels, image_column, read_labels
from gemd_plugin.adapters.tables.files import Family, TableFiles, is_standard_list
from gemd_plugin.adapters.tables.image_index import ImageIndex, narrowed
from gemd_plugin.adapters.tables.rows import ImageRow, catalogue_of_rows, fault_of
from gemd_plugin.adapters.tables.split_columns import RowSplits, is_split_list, read_splits
from gemd_plugin.data.class_names import plain_name
from gemd_plugin.data.read_options import ReadOptions
from gemd_plugin.data.tables import OVERLONG, ColumnError, Table
from gemd_plugin.errors import DataError, DataWarning, a_few
from gemd_plugin.printing import counted


class Labels(NamedTuple):
    """What a family of tables says about the images. For `guessed`, see `RowLabels`."""

    catalogue: Catalogue
    guessed: bool

    @property
    def are_standard_lists(self) -> bool:
        return any(map(is_standard_list, self.catalogue.tables))


class _LabelledFile(NamedTuple):
    table: Table
    labels: RowLabels
    rows: list[ImageRow]


def find_labels(files: TableFiles, options: ReadOptions) -> Labels | None:
    """Read the first tier of tables that has labels. Why other files were not used goes to `files.faults`."""
    tiers = iter(files.tiers())
    labels = _first_labels(tiers, files, options)
    if labels and labels.catalogue.is_split and "train" not in labels.catalogue.parts:
        with suppress(ColumnError):  # a lone test.csv beside labels.csv: the other images are for training
            rest = _first_labels(tiers, files, options)
            if rest and not rest.guessed:
                labels.catalogue.add_rest("train", rest.catalogue.merged([UNSPLIT, "train"]))
                labels.catalogue.bad_rows["train"] = [*chain(*rest.catalogue.bad_rows.values())]
                labels.catalogue.tables |= rest.catalogue.tables
    return labels


def _first_labels(tiers: Iterator[list[Family]], files: TableFiles, options: ReadOptions) -> Labels | None:
    """A table whose column is not named like labels counts only if no later tier has a better one."""
    guessed = None
    for tier in tiers:
        labels = _read_tier(tier, files, options)
        if labels and not labels.guessed:
            return labels
        guessed = guessed or labels
    return guessed


def _read_tier(tier: Sequence[Family], files: TableFiles, options: ReadOptions) -> Labels | None:
    readings = [labels for family in tier if (labels := _read_family(family, files, options))]
    readings = narrowed(readings, lambda labels: not labels.guessed)
    if not readings:
        _raise_fault_of_standard_list([path for family in tier for path in family], files)
        return None
    if any(labels.catalogue.parts != readings[0].catalogue.parts for labels in readings):
        names = a_few(files.name(next(iter(labels.catalogue.tables))) for labels in readings)
        raise ColumnError(
            f"Several tables label the images of {files.index.top.path}: {names}. Give the one that you mean in "
            "place of the folder, or a split's list with --split-file."
        )
    return readings[0]


def _raise_fault_of_standard_list(paths: Sequence[Path], files: TableFiles) -> None:
    for path in paths:
        if path in files.faults and is_standard_list(path):
            raise DataError(str(files.faults[path]))


def _read_family(family: Family, files: TableFiles, options: ReadOptions) -> Labels | None:
    read = files.read_family(family, lambda table, split: _read_file(table, split, files.index, options))
    labelled = narrowed(list(read.values()), lambda file: not file.labels.guessed)
    labelled = [file for file in labelled if not file.labels.guessed or _has_same_labels(file.table, labelled[0])]
    rows = [row for file in labelled for row in file.rows]
    if not rows:
        return None
    if not any(row.files for row in rows):  # these tables are about other images
        row = rows[0]
        message = f"{row.place}, {fault_of(row, files.index)} None of the {len(rows):,} listed images was found."
        files.faults[row.table] = DataError(message)
        return None
    _raise_fault_of_standard_list(list(family), files)
    for path in filter(files.faults.get, family):  # without its broken file, a family would lack a split in silence
        if not isinstance(files.faults[path], ColumnError) or _has_same_labels(files.read(path), labelled[0]):
            raise files.faults[path]

    rows = _with_faults_of_several_labels(rows, options)
    if not files.are_chosen or any(family.values()):
        rows = _with_splits_of_folders(rows, files.index)
    catalogue = catalogue_of_rows(rows, files.index, _describe_layout(labelled, files))
    catalogue.tables = {file.table.path: file.labels.columns for file in labelled}
    return Labels(catalogue, labelled[0].labels.guessed)


def _has_same_labels(table: Table | None, other: _LabelledFile) -> bool:
    """Whether a table has filled in the column that holds the labels of another. A contest's test.csv has not."""
    name = other.table.name(other.labels.columns[0])
    return table is not None and any(any(table.column(c)) for c in range(table.width) if table.name(c) == name)


def _read_file(table: Table, file_split: str | None, index: ImageIndex, options: ReadOptions) -> _LabelledFile | None:
    image, label, split = options.image_column, options.label_column, options.split_column
    if is_standard_list(table.path):  # its format fixes the columns, whatever others it has
        header = [name.lower() for name in table.header]
        image = "filename" if image is None and "filename" in header else image
        label = "label" if label is None and "label" in header and any(table.column(header.index("label"))) else label
        split = "none" if split is None and file_split else split
    name_column = image_column(table, index, image)
    if name_column is None:
        return None
    if not table.rows:
        raise ColumnError(f"{table.path} lists no images. Fill or remove it.")
    splits = _splits_if_here(table, split)
    if label is None and is_split_list(table):
        return None
    labels = read_labels(table, [name_column, *(splits.columns if splits else ())], label)
    if labels is None:
        return None

    overlong = table.overlong_lines([name_column, *labels.columns])
    row_splits = splits.values if splits else [file_split or UNSPLIT] * len(table.rows)
    names = [plain_name(name) for name in labels.values]
    with_labels = {row_split for row_split, name in zip(row_splits, names, strict=True) if name not in ("", "-1")}
    is_one_hot = len(labels.columns) > 1
    if is_one_hot and "" in names:
        message = (
            f"In {table.path}, {counted(names.count(''), 'row marks', 'rows mark')} no class, and they are left out."
        )
        warnings.warn(f"{message} If they are a class, add a column for it.", DataWarning, stacklevel=2)
    rows = []
    for (line, _), listed, name, row_split in zip(
        table.rows, table.column(name_column), names, row_splits, strict=True
    ):
        is_unmarked = is_one_hot and name in ("", "Unlabeled")  # Roboflow has a one-hot column "Unlabeled"
        is_contests_test = row_split in SPLITS and row_split not in with_labels
        if row_split is not None and not is_unmarked and not is_contests_test:
            found, fault = index.find(listed, table.path, name, row_split), OVERLONG if line in overlong else ""
            rows.append(ImageRow(table.path, line, listed, found, name, row_split, fault))
    return _LabelledFile(table, labels, rows)


def _splits_if_here(table: Table, chosen: str | int | None) -> RowSplits | None:
    """The column that the user chose may be in another table. That some table has it is checked at the end."""
    try:
        return read_splits(table, chosen)
    except ColumnError:
        if chosen is None:
            raise
        return None


def _with_faults_of_several_labels(rows: list[ImageRow], options: ReadOptions) -> list[ImageRow]:
    faults = {}
    for label in joined_labels({row.label for row in rows}):
        may_be_a_name = not re.search("[;|,]", label)  # such as "red fox" or "black/white"
        if may_be_a_name and options.label_column is not None and not options.skip_bad_rows:
            continue
        remedy = "If that is the name of one class, give --label-column." if may_be_a_name else "Keep one."
        faults[label] = f"marks several classes: {label}. {remedy}"
    return [row._replace(fault=faults[row.label]) if row.label in faults else row for row in rows]


def _describe_layout(labelled: list[_LabelledFile], files: TableFiles) -> str:
    names = ", ".join(files.name(file.table.path) for file in labelled[:3])
    if len(labelled) > 3:
        names += ", ..."
    table, labels, _ = labelled[0]
    if table.path.suffix.lower() == ".json":
        return f"labels in {names}"
    column = "one-hot columns" if len(labels.columns) > 1 else f"column {table.name(labels.columns[0])}"
    return f"labels in {names} ({column})"


def _with_splits_of_folders(rows: list[ImageRow], index: ImageIndex) -> list[ImageRow]:
    """If no row has a split, and every image lies in the folder of a split, give each row that folder's split."""
    if any(row.split for row in rows):
        return rows
    splits = []
    for row in rows:
        file = index.relative(row.files[0]) if row.files else ""
        folders = [] if Path(file).is_absolute() else file.split("/")[:-1]
        split = split_in_path(name for name in folders if name != row.label) or split_in_path(folders)
        if file and not split:
            return rows
        splits.append(split)
    first_split = next(split for split in splits if split)  # for the rows whose image is missing
    return [row._replace(split=split or first_split) for row, split in zip(rows, splits, strict=True)]
