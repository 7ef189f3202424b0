"""Reading the classes of images from tables."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gemd_plugin.adapters.catalogue import UNSPLIT, Catalogue
from gemd_plugin.adapters.names import joined_labels, split_in_path
from gemd_plugin.adapters.tables.columns import RowLabels, image_column, read_labels
from gemd_plugin.adapters.tables.files import Family, TableFiles, is_standard_list
from gemd_plugin.adapters.tables.image_index import ImageIndex, narrowed
from gemd_plugin.adapters.tables.rows import ImageRow, catalogue_of_rows, fault_of
from gemd_plugin.adapters.tables.split_columns import read_splits
from gemd_plugin.data.class_names import plain_name
from gemd_plugin.data.read_options import ReadOptions
from gemd_plugin.data.tables import OVERLONG, ColumnError, Table
from gemd_plugin.errors import DataError, a_few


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
    found = filter(None, (_read_tier(tier, files, options) for tier in files.tiers()))
    labels = next(found, None)
    if labels and labels.catalogue.is_split and "train" not in labels.catalogue.parts and (rest := next(found, None)):
        # A lone test.csv beside labels.csv: the other images are for training.
        labels.catalogue.add_rest("train", rest.catalogue.merged([UNSPLIT, "train"]))
        labels.catalogue.bad_rows["train"] = [row for rows in rest.catalogue.bad_rows.values() for row in rows]
        labels.catalogue.tables |= rest.catalogue.tables
    return labels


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
        files.faults[row.table] = DataError(f"{row.place}, {fault_of(row, files.index)}")
        return None
    _raise_fault_of_standard_list(list(family), files)
    for path in filter(files.faults.get, family):  # without its broken file, a family would lack a split in silence
        if not isinstance(files.faults[path], ColumnError) or _has_same_labels(files.read(path), labelled[0]):
            raise files.faults[path]

    several = joined_labels({row.label for row in rows})
    if options.label_column is not None and not options.skip_bad_rows:  # the user may mean "red fox" beside "fox"
        several = {label for label in several if not label.replace(" ", "").isalnum()}
    for number, row in enumerate(rows):
        if row.label in several:
            rows[number] = row._replace(fault=f"marks several classes: {row.label}. An image can have only one.")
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
    splits = read_splits(table, split)
    labels = read_labels(table, [name_column, *(splits.columns if splits else ())], label)
    if labels is None:
        return None

    overlong = table.overlong_lines([name_column, *labels.columns])
    row_splits = splits.values if splits else [file_split or UNSPLIT] * len(table.rows)
    columns = zip(table.rows, table.column(name_column), map(plain_name, labels.values), row_splits, strict=True)
    rows = []
    for (line, _), listed, name, row_split in columns:
        is_unlabelled = len(labels.columns) > 1 and name in ("", "Unlabeled")  # Roboflow has a one-hot "Unlabeled"
        if row_split is not None and not is_unlabelled:
            found = index.find(listed, table.path, name, row_split)
            rows.append(ImageRow(table.path, line, listed, found, name, row_split, OVERLONG * (line in overlong)))
    return _LabelledFile(table, labels, rows)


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
