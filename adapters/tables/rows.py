"""Turning the rows of tables into a catalogue, and dealing with the rows that cannot be used."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gemd_plugin.adapters.catalogue import UNSPLIT, Catalogue
from gemd_plugin.adapters.tables.image_index import ImageIndex, path_parts, shared_folders
from gemd_plugin.adapters.tables.split_columns import UNKNOWN_SPLIT
from gemd_plugin.errors import a_few

_LABELLED_AGAIN = "Another row or box labels it a second time. Keep one."


class ImageRow(NamedTuple):
    """One row of a table. `listed` is the image's name as it is written there, and `files` are those that fit it.

    `fault` says what is wrong with the row, if that is known already. It continues a sentence that names the line.
    """

    table: Path
    line: int
    listed: str
    files: list[str]
    label: str
    split: str
    fault: str = ""

    @property
    def place(self) -> str:
        unit = "entry" if self.table.suffix.lower() in (".json", ".parquet") else "line"
        return f"{self.table}, {unit} {self.line}"


def catalogue_of_rows(rows: Sequence[ImageRow], index: ImageIndex, layout: str) -> Catalogue:
    """Classes and files are sorted, so that the order of the rows changes nothing."""
    rows = _without_namesakes(rows)
    labels_of: dict[tuple[str, str], set[str]] = defaultdict(set)
    for row in rows:
        if len(row.files) == 1 and row.label:
            labels_of[row.split, row.files[0]].add(row.label)

    catalogue = Catalogue({}, layout)
    seen = set()
    for row in rows:
        split = UNSPLIT if row.split == UNKNOWN_SPLIT else row.split
        fault = row.fault or fault_of(row, index)
        if not fault and len(labels := labels_of[split, row.files[0]]) > 1:
            fault = f"lists {row.files[0]}, which has several classes, {a_few(sorted(labels))}. {_LABELLED_AGAIN}"
        elif not fault and (split, row.files[0]) in seen:  # it could become both support and query of an episode
            fault = f"lists {row.files[0]} a second time. Keep one row for each image."
        if row.label and not row.fault and row.split != UNKNOWN_SPLIT:
            catalogue.parts.setdefault(split, {}).setdefault(row.label, [])
        if fault:
            catalogue.bad_rows.setdefault(split, []).append(f"{row.place}, {fault}")
        else:
            seen.add((split, row.files[0]))
            catalogue.parts[split][row.label].append(row.files[0])
    for split, classes in catalogue.parts.items():
        catalogue.parts[split] = {name: sorted(classes[name]) for name in sorted(classes)}
    return catalogue


def fault_of(row: ImageRow, index: ImageIndex) -> str:
    if not row.listed:
        return "has no filename. Fill it in."
    if not row.files:
        return f"lists {row.listed}, which is neither in {index.top.path} nor below it. Put the image there."
    if len(row.files) > 1:
        return f"lists {row.listed}, which could be any of {a_few(row.files)}. Write its folder and its suffix."
    if not row.label:
        return "has no label. Fill it in."
    return "does not say which split it is in. Fill that in." if row.split == UNKNOWN_SPLIT else ""


def _without_namesakes(rows: Sequence[ImageRow]) -> list[ImageRow]:
    """Count an image as missing if only a file of the same name in another folder was found.

    The images may have been moved since the table was written. But if site_a/1.jpg is where the table says, then
    site_b/2.jpg has not moved to site_a.
    """
    lost_folders: dict[int, tuple[str, ...]] = {}  # for each row, the start of its path that the file's path lacks
    starts = set()
    for number, row in enumerate(rows):
        parts = path_parts(row.listed)
        if len(row.files) == 1 and len(parts) > 1:
            shared = shared_folders(row.files[0], parts)
            is_absolute = row.listed[0] in "/\\" or parts[0].endswith(":")
            lost = (str(is_absolute), *parts[: len(parts) - 1 - shared])
            if shared:
                starts.add(lost)
            if not shared or shared < row.files[0].count("/"):
                lost_folders[number] = lost
    namesakes = {
        number for number, lost in lost_folders.items() if any(lost[:end] in starts for end in range(1, len(lost)))
    }
    return [row._replace(files=[]) if number in namesakes else row for number, row in enumerate(rows)]
