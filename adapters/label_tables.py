"""Reading the classes of images from tables."""

import re
import unicodedata
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from gemd_plugin.adapters.catalogue import UNSPLIT, Catalogue
from gemd_plugin.adapters.columns import ColumnError, RowLabels, image_column, read_labels, read_splits
from gemd_plugin.adapters.image_index import ImageIndex
from gemd_plugin.adapters.names import plain_name, split_in_path
from gemd_plugin.adapters.table_files import TableFamily, TableFiles, files_to_read, is_standard_list
from gemd_plugin.data.column_choice import Columns
from gemd_plugin.data.tables import Table
from gemd_plugin.errors import DataError, DataWarning, a_few

_MISSING_VALUE = re.compile(r"(?i:nan|null|n/a|#n/a)|NA|#[A-Z/0]+[!?]")  # as pandas, R and Excel write it


class LabelTable(NamedTuple):
    """What a family of tables says about the images. For `guessed`, see `RowLabels`."""

    catalogue: Catalogue
    guessed: bool


class ImageRow(NamedTuple):
    """One row of a table. `listed` is the image's name as it is written there, and `files` are those that fit it."""

    table: Path
    line: int
    listed: str
    files: list[str]
    label: str
    split: str


class _LabelledFile(NamedTuple):
    table: Table
    labels: RowLabels
    rows: list[ImageRow]


def find_labels(files: TableFiles, columns: Columns, ranked: Iterable[Sequence[TableFamily]]) -> LabelTable | None:
    """Read the labels from the first group of families that has any. Faults of other files go to `files.faults`."""
    for families in ranked:
        tables = [table for family in families if (table := _read_family(family, files, columns))]
        if not all(table.guessed for table in tables):
            tables = [table for table in tables if not table.guessed]
        if any(table.catalogue.parts != tables[0].catalogue.parts for table in tables):
            names = a_few(files.name(table.catalogue.tables[0]) for table in tables)
            raise ColumnError(
                f"Several tables label the images of {files.index.top.path}: {names}. Give the one that you mean in "
                "place of the folder, or a split's list with --split-file."
            )
        if tables:
            return tables[0]
    return None


def _read_family(family: TableFamily, files: TableFiles, columns: Columns) -> LabelTable | None:
    labelled = _read_files(family, files, columns)
    if not all(file.labels.guessed for file in labelled):
        labelled = [file for file in labelled if not file.labels.guessed]
    rows = [row for file in labelled for row in file.rows]
    if not rows:
        return None
    if not any(row.files for row in rows):  # these tables are about other images
        files.faults[rows[0].table] = _lookup_error(rows[0], files.index)
        if is_standard_list(rows[0].table):
            raise files.faults[rows[0].table]
        return None

    if not files.are_chosen or any(family.values()):
        rows = _with_splits_of_folders(rows, files.index)
    catalogue = Catalogue({}, _describe_layout(labelled, files), tables=[file.table.path for file in labelled])
    add_rows(catalogue, rows, files.index)
    return LabelTable(catalogue, labelled[0].labels.guessed)


def _read_files(family: TableFamily, files: TableFiles, columns: Columns) -> list[_LabelledFile]:
    labelled: dict[Path, _LabelledFile] = {}
    for path, split in files_to_read(family, used=labelled):
        table = files.read(path)
        if table is None:
            continue
        try:
            if file := _read_file(table, split, files.index, columns):
                labelled[path] = file
        except DataError as error:
            if is_standard_list(path):
                raise
            files.faults[path] = error
    if labelled:  # then a broken file of the family is an error, or its split would be missing in silence
        for path in family:
            if path in files.faults and not isinstance(files.faults[path], ColumnError):
                raise files.faults[path]
    return list(labelled.values())


def _read_file(table: Table, file_split: str | None, index: ImageIndex, columns: Columns) -> _LabelledFile | None:
    standard = is_standard_list(table.path)
    chosen_column = columns.image
    if chosen_column is None and standard and "filename" in map(str.lower, table.header):
        chosen_column = "filename"
    name_column = image_column(table, index, chosen_column)
    if name_column is None:
        return None
    if not table.rows:
        raise ColumnError(f"{table.path} lists no images. Fill or remove it.")

    splits = None if standard and file_split else read_splits(table)
    taken = [name_column, splits.column] if splits else [name_column]
    labels = read_labels(table, taken, columns.label, standard)
    if labels is None:
        return None
    table.check_widths([name_column, *labels.columns])

    is_one_hot = len(labels.columns) > 1
    row_splits = splits.values if splits else [file_split or UNSPLIT] * len(table.rows)
    names = table.column(name_column)
    rows = []
    for (line, _), listed, label, split in zip(table.rows, names, labels.values, row_splits, strict=True):
        if split is None or (is_one_hot and label in ("", "Unlabeled")):  # Roboflow exports a column "Unlabeled"
            continue
        label = plain_name(label)
        rows.append(ImageRow(table.path, line, listed, index.find(listed, table.path, label, split), label, split))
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
        split = split_in_path(name for name in folders if name != row.label)
        if file and not split:
            return rows
        splits.append(split)
    first_split = next(split for split in splits if split)  # for the rows whose image is missing
    return [row._replace(split=split or first_split) for row, split in zip(rows, splits, strict=True)]


def add_rows(catalogue: Catalogue, rows: Sequence[ImageRow], index: ImageIndex) -> None:
    """Put the rows' images into a catalogue. The first bad row of each split goes to `catalogue.faults`.

    Classes and files are sorted, so that the order of the rows changes nothing.
    """
    seen: set[tuple[str, str]] = set()
    for row in rows:
        if row.label:
            catalogue.parts.setdefault(row.split, {}).setdefault(row.label, [])
        place = f"{row.table}, line {row.line},"
        if not row.listed:
            fault = DataError(f"{place} has no filename. Fill it in, or remove the row.")
        elif row.files and not row.label:
            fault = DataError(f"{place} has no label. Fill it in, or remove the row.")
        elif len(row.files) != 1:
            fault = _lookup_error(row, index)
        elif (row.split, row.files[0]) in seen:  # the image could become both support and query of an episode
            fault = DataError(f"{place} lists {row.files[0]} a second time. Keep one row for each image.")
        else:
            seen.add((row.split, row.files[0]))
            catalogue.parts[row.split][row.label].append(row.files[0])
            continue
        catalogue.faults.setdefault(row.split, fault)
    for split, classes in catalogue.parts.items():
        catalogue.parts[split] = {name: sorted(classes[name]) for name in sorted(classes)}


def _lookup_error(row: ImageRow, index: ImageIndex) -> DataError:
    """Make the error for a row that fits no file, or several."""
    place = f"{row.table}, line {row.line}, lists {row.listed}"
    if row.files:
        return DataError(f"{place}, which could be any of {a_few(row.files)}. Write its folder before its name.")
    return DataError(
        f"{place}, which is neither in {index.top.path} nor below it. Put the images there, or correct the table."
    )


def warn_of_odd_labels(catalogue: Catalogue) -> None:
    """Warn of labels that are probably mistakes: NaN and the like, and two spellings such as cat and CAT."""
    where = catalogue.tables[0] if len(catalogue.tables) == 1 else catalogue.tables[0].parent
    labels = [label for classes in catalogue.parts.values() for label in classes]
    first_spellings: dict[str, str] = {}
    for label in labels:
        if _MISSING_VALUE.fullmatch(label):
            warnings.warn(f"The labels in {where} have {label!r}, which counts as a class.", DataWarning, stacklevel=2)
        first = first_spellings.setdefault(_simplified(label), label)
        if first != label:
            warnings.warn(
                f"The labels in {where} have {first!r} and {label!r}, which count as two classes.",
                DataWarning,
                stacklevel=2,
            )


def _simplified(label: str) -> str:
    """Drop case, spaces, dots, and the ".0" of a whole number."""
    label = re.sub(r"(?<=\d)[.,]0+$", "", label)
    return re.sub(r"[\s.]", "", unicodedata.normalize("NFKC", label).casefold())
