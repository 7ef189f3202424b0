"""Reads a CSV file of corrections: from the page, from `gemd suggest` or `gemd predict`, or written by hand."""

import os
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from gemd_plugin.classifier.labels import NONE_OF_THESE, UNSURE, Label
from gemd_plugin.classifier.matching import Correction
from gemd_plugin.data.given import file_photo
from gemd_plugin.data.tables import cell_forms, read_rows
from gemd_plugin.errors import DataError, DataWarning, a_few, unknown
from gemd_plugin.files import PathLike, user_path

_ACTIONS = ("remove", "delete", "relabel", "add", "keep")


class CorrectionTable(NamedTuple):
    """The rows for the classifier's photos, and those for test photos. The column "set" holds these fields' names."""

    fitted: list[Correction]
    test: list[Correction]


def read_fitted_corrections(path: PathLike, classes: Sequence[Label]) -> list[Correction]:
    """Read a table's rows for the classifier's photos. Test photos are never added, as that would spoil the test."""
    table = read_corrections(path, classes)
    if table.test:
        warnings.warn(
            f"{len(table.test)} row(s) of {path} correct test photos, which the classifier does not hold. "
            "`gemd score --corrections` applies those rows.",
            DataWarning,
            stacklevel=3,
        )
    return table.fitted


def read_corrections(path: PathLike, classes: Sequence[Label]) -> CorrectionTable:
    """Read a table for a classifier of these `classes`. A row that asks for no change is skipped."""
    table = CorrectionTable([], [])
    names_in = cache(_names_by_cell)
    unanswered = []
    for line, row in read_rows(path, ("path",), ("label", "action", "set", "key", "likeliest")):
        origin = f"{path}, line {line}: "
        action, photo_set = row["action"].lower(), row["set"].lower() or "fitted"
        if action and action not in _ACTIONS:
            raise DataError(f"{origin}{unknown('action', action, _ACTIONS)}")
        if photo_set not in table._fields:
            raise DataError(f"{origin}{unknown('set', photo_set, table._fields)}")
        if action in ("relabel", "add") and not row["label"]:
            raise DataError(f"{origin}{row['path']} needs a label. Fill it in, or remove the row.")
        removes = action in ("remove", "delete")
        if not action and _is_no_answer(row) and row["label"] not in classes:
            unanswered.append(row["path"])
        elif removes or (row["label"] and action != "keep"):
            photo = file_photo(row["path"] if row["key"] else _path_on_disk(row["path"], names_in))
            label = None if removes else row["label"]
            may_add = action in ("add", "")
            getattr(table, photo_set).append(Correction(photo, label, row["key"].lower(), may_add, origin))
    if unanswered:
        warnings.warn(
            f"{len(unanswered)} row(s) of {path} say {NONE_OF_THESE!r} or {UNSURE!r}, and are passed over: "
            f"{a_few(unanswered)}. To use such a photo, write its class as the label.",
            DataWarning,
            stacklevel=4,
        )
    if not any(table):
        raise DataError(f"{path} asks for nothing. Give a row a value in its column label, or the action remove.")
    return table


def _is_no_answer(row: dict[str, str]) -> bool:
    """`gemd predict` writes these in place of a class. In a table of the user's own, "unsure" may be a class."""
    label = row["label"].casefold()
    return label == NONE_OF_THESE or (label == UNSURE and bool(row["likeliest"]))


def _path_on_disk(cell: str, names_in: Callable[[Path], dict[str, str]]) -> str:
    """Return the path that `cell` was written for. A CSV cannot hold every name exactly; see `cell_forms`."""
    if os.path.lexists(user_path(cell)):
        return cell
    found = Path()
    for part in user_path(cell).parts:
        found /= part if os.path.lexists(found / part) else names_in(found).get(part, part)
    return str(found) if os.path.lexists(found) else cell


def _names_by_cell(folder: Path) -> dict[str, str]:
    try:
        return {cell: child.name for child in folder.iterdir() for cell in cell_forms(child.name)}
    except (OSError, ValueError):
        return {}
