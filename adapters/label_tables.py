"""Tables that give images their classes."""

import re
import unicodedata
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from gemd_plugin.adapters.catalogue import UNSPLIT, Catalogue
from gemd_plugin.adapters.columns import ColumnError, Labels, image_column, label_columns, split_column
from gemd_plugin.adapters.image_index import ImageIndex
from gemd_plugin.adapters.names import plain_name, split_in
from gemd_plugin.adapters.table_files import Family, TableFiles, in_turn, is_standard_list
from gemd_plugin.data.location import Columns
from gemd_plugin.data.tables import Table
from gemd_plugin.errors import DataError, DataWarning, a_few


class LabelTable(NamedTuple):
    catalogue: Catalogue
    guessed: bool


class Entry(NamedTuple):
    """A row. `files` are those that fit its name."""

    table: Path
    line: int
    listed: str
    files: list[str]
    label: str
    split: str


def find_labels(files: TableFiles, columns: Columns, families: Iterable[Sequence[Family]]) -> LabelTable | None:
    """The labels of the first rank of families that has any. What is wrong with the others goes to `files.faults`."""
    for rank in families:
        found = [labels for family in rank if (labels := _read_family(family, files, columns))]
        found = [labels for labels in found if not labels.guessed] or found
        if any(labels.catalogue.parts != found[0].catalogue.parts for labels in found):
            paths = [labels.catalogue.tables[0] for labels in found]
            raise ColumnError(
                f"Several tables label the images of {files.index.top.path}: {a_few(map(files.name, paths))}. Give the "
                "one that you mean in place of the folder, or a split's list with --split-file."
            )
        if found:
            return found[0]
    return None


def _read_family(family: Family, files: TableFiles, columns: Columns) -> LabelTable | None:
    read: dict[Path, tuple[Table, Labels, list[Entry]]] = {}
    for path, split in in_turn(family, read):
        if (table := files.read(path)) is None:
            continue
        try:
            if labelled := _read_rows(table, split, files.index, columns):
                read[path] = (table, *labelled)
        except DataError as error:
            if is_standard_list(path):
                raise
            files.faults[path] = error
    for fault in map(files.faults.get, family if read else ()):  # or a split would be missing
        if fault and not isinstance(fault, ColumnError):
            raise fault
    read = {path: own for path, own in read.items() if not own[1].guessed} or read
    entries = [entry for _, _, own in read.values() for entry in own]
    if not any(entry.files for entry in entries):
        for entry in entries[:1]:
            files.faults[entry.table] = _unfound(entry, files.index)
            if is_standard_list(entry.table):
                raise files.faults[entry.table]
        return None
    table, labels, _ = next(iter(read.values()))
    kind = "one-hot columns" if len(labels.columns) > 1 else f"column {table.name(labels.columns[0])}"
    names = ", ".join([*map(files.name, list(read)[:3]), *["..."] * (len(read) > 3)])
    catalogue = Catalogue({}, f"labels in {names}" + f" ({kind})" * (table.path.suffix.lower() != ".json"), list(read))
    fill(
        catalogue,
        entries if files.are_chosen and not any(family.values()) else _split_by_folders(entries, files.index),
        files.index,
    )
    return LabelTable(catalogue, labels.guessed)


def _read_rows(
    table: Table, split: str | None, index: ImageIndex, columns: Columns
) -> tuple[Labels, list[Entry]] | None:
    standard = is_standard_list(table.path)
    usual = "filename" if standard and "filename" in map(str.lower, table.header) else None
    if (images := image_column(table, index, usual if columns.image is None else columns.image)) is None:
        return None
    if not table.rows:
        raise ColumnError(f"{table.path} lists no images. Fill or remove it.")
    splits = None if standard and split else split_column(table)
    taken, parts = ([images, splits[0]], splits[1]) if splits else ([images], [split or UNSPLIT] * len(table.rows))
    if (labels := label_columns(table, taken, columns.label, standard)) is None:
        return None
    table.check_widths([images, *labels.columns])
    rows = zip(table.rows, table.column(images), labels.values, parts, strict=True)
    no_class = ("", "Unlabeled") if len(labels.columns) > 1 else ()  # Roboflow gives those a column of their own
    return labels, [
        Entry(
            table.path, line, listed, index.find(listed, table.path, plain_name(label), part), plain_name(label), part
        )
        for (line, _), listed, label, part in rows
        if part is not None and label not in no_class
    ]


def _split_by_folders(entries: list[Entry], index: ImageIndex) -> list[Entry]:
    """Rows without a split take that of their image's folder, if every image lies in a split's folder."""
    if any(entry.split for entry in entries):
        return entries
    splits = []
    for entry in entries:
        file = index.relative(entry.files[0]) if entry.files else ""
        folders = [] if Path(file).is_absolute() else file.split("/")[:-1]
        splits.append(split_in(name for name in folders if name != entry.label))
        if file and not splits[-1]:
            return entries
    usual = next(filter(None, splits))
    return [entry._replace(split=split or usual) for entry, split in zip(entries, splits, strict=True)]


def fill(catalogue: Catalogue, entries: Sequence[Entry], index: ImageIndex) -> None:
    """Classes and files are sorted, so the order of the rows changes nothing."""
    seen: dict[tuple[str, str], Entry] = {}
    for entry in entries:
        files = catalogue.parts.setdefault(entry.split, {}).setdefault(entry.label, []) if entry.label else []
        place = f"{entry.table}, line {entry.line},"
        if not entry.listed or (entry.files and not entry.label):
            fault = DataError(
                f"{place} has no {'label' if entry.listed else 'filename'}. Fill it in, or remove the row."
            )
        elif len(entry.files) != 1:
            fault = _unfound(entry, index)
        elif seen.setdefault((entry.split, entry.files[0]), entry) is not entry:  # it could be support and query
            fault = DataError(f"{place} lists {entry.files[0]} a second time. Keep one row for each image.")
        else:
            files.append(entry.files[0])
            continue
        catalogue.faults.setdefault(entry.split, fault)
    for split, classes in catalogue.parts.items():
        catalogue.parts[split] = {name: sorted(classes[name]) for name in sorted(classes)}


def _unfound(entry: Entry, index: ImageIndex) -> DataError:
    place, root = f"{entry.table}, line {entry.line}, lists {entry.listed}", index.top.path
    if entry.files:
        return DataError(f"{place}, which could be any of {a_few(entry.files)}. Write its folder before its name.")
    return DataError(f"{place}, which is neither in {root} nor below it. Put the images there, or correct the table.")


def warn_of_odd_labels(catalogue: Catalogue) -> None:
    """Labels such as cat and CAT may be two classes, but more often one was mistyped. NaN is more often none."""
    first: dict[str, str] = {}
    where = catalogue.tables[0] if len(catalogue.tables) == 1 else catalogue.tables[0].parent
    for label in (label for classes in catalogue.parts.values() for label in classes):
        key = re.sub(r"[\s.]", "", unicodedata.normalize("NFKC", re.sub(r"(?<=\d)[.,]0+$", "", label)).casefold())
        if re.fullmatch(r"(?i:nan|null|n/a|#n/a)|NA|#[A-Z/0]+[!?]", label):
            warnings.warn(f"The labels in {where} have {label!r}, which counts as a class.", DataWarning, stacklevel=2)
        if (twin := first.setdefault(key, label)) != label:
            warnings.warn(
                f"The labels in {where} have {twin!r} and {label!r}, which count as two classes.",
                DataWarning,
                stacklevel=2,
            )
