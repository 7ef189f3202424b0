"""Which columns of a table name the images, their classes and their splits."""

import re
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from gemd_plugin.adapters.image_index import ImageIndex
from gemd_plugin.adapters.names import split_in, split_name, splits_of
from gemd_plugin.data.tables import Table, column_key, is_number
from gemd_plugin.data.walk import is_image_name
from gemd_plugin.errors import DataError, DataWarning, a_few

_SAMPLE = 200
_TRUTH = {
    **dict.fromkeys(("1", "1.0", "1,0", "true", "yes", "x"), True),
    **dict.fromkeys(("0", "0.0", "0,0", "false", "no"), False),
}


class ColumnError(DataError):
    """A table does not say which of its columns to read. Another table may."""


class Labels(NamedTuple):
    """Each row's class, or "" for none. They are `guessed` if nothing marks their column but being the only one."""

    values: list[str]
    columns: list[int]
    guessed: bool = False


def image_column(table: Table, index: ImageIndex, chosen: str | int | None) -> int | None:
    """The column whose cells name images. An id may look like a row's number or a label, so names count too."""
    if chosen is not None:
        return _picked(table, chosen, "--image-column")
    sample = Table(table.path, table.header, table.rows[:: len(table.rows) // _SAMPLE + 1])
    sure, likely = table.usual("path")
    merits, files = {}, {}
    for column in set(range(table.width)) - set(table.usual("label")[0]):
        cells = sample.column(column)
        files[column] = [index.find(cell, table.path) for cell in cells]
        suffixed, found = any(map(is_image_name, cells)), sum(map(bool, files[column]))
        named = 2 * (column in sure) + (column in likely)
        if suffixed or (found and named) or (2 * found > len(cells) and 2 * len(set(cells)) > len(cells)):
            unique = sum(len(own) == 1 for own in files[column])
            merits[column] = (found > 0, suffixed, named, unique, not table.header and column == 0)
    best = sorted(column for column in merits if merits[column] == max(merits.values()))
    if any(files[column] != files[best[0]] for column in best):
        raise _unclear(table, best, "names the images", "--image-column")
    return next(iter(best or sure), None)


def split_column(table: Table) -> tuple[int, list[str | None]] | None:
    """The column of splits, and each row's."""
    for column in table.usual("split")[0] if table.header else range(1, table.width):
        cells, key = table.column(column), column_key(table.name(column))
        if key.startswith("is") and {_TRUTH.get(cell.lower()) for cell in cells} == {True, False}:
            yes, no = ("train", "test") if "train" in key else ("test" if "test" in key else "valid", "train")
            return column, [yes if _TRUTH[cell.lower()] else no for cell in cells]
        names = sorted(set(cells))
        splits = splits_of(names) | {name: split for name in names if (split := split_in([name]))}
        if splits and (table.header or (len(splits) > 1 and all(map(split_name, names)))):
            if other := [name for name in names if name not in splits]:
                message = f"{table.path} has rows in no split, which are left out: they say {a_few(other)}."
                warnings.warn(message, DataWarning, stacklevel=2)
            return column, [splits.get(cell) for cell in cells]
    return None


def label_columns(table: Table, taken: Sequence[int], chosen: str | int | None, standard: bool) -> Labels | None:
    """The classes, or `None` if the table only lists images. In a `standard` list the column `label` decides."""
    if chosen is not None:
        column = _picked(table, chosen, "--label-column")
        return Labels(table.column(column), [column])
    values = _candidates(table, taken)
    surest, *likely = ([column for column in kind if column in values] for kind in table.usual("label"))
    if standard and len(exact := [column for column in surest if table.header[column].lower() == "label"]) == 1:
        return Labels(values[exact[0]], exact)
    if not surest and (one_hot := _one_hot(table, values)):
        return one_hot
    usual = [*surest, *(column for kind in likely for column in kind)]
    if not usual and (empty := table.usual("label")[0]):  # as in a contest's test rows
        raise ColumnError(f"{table.path} has nothing in its column {table.name(empty[0])}. Fill it in.")
    if not values:
        return None
    words = [column for column, own in values.items() if not all(is_number(cell) for cell in own if cell)]
    rivals = next(filter(None, (surest, *likely)), None) or (words if words and not table.header else list(values))
    partitions = {column: _partition(values[column]) for column in (*rivals, *usual)}
    same = [column for column in partitions if partitions[column] == partitions[rivals[0]]]
    if not set(rivals) <= set(same) or (not usual and len(rivals) > 1 and len(set(rivals) & set(words)) != 1):
        raise _unclear(table, rivals, "holds the classes", "--label-column")
    column = next((column for column in same if column in words), rivals[0])  # names say more than their numbers
    return Labels(values[column], [column], guessed=not usual and not table.name(column).isdigit())


def _candidates(table: Table, taken: Sequence[int]) -> dict[int, list[str]]:
    """The columns that hold something, but for further names of the image and the row numbers of pandas and R."""
    nameless = [column for column, name in enumerate(table.header) if re.fullmatch(r"(Unnamed: \d+)?", name)]
    barred = {*taken, *nameless, *(column for kind in table.usual("path") for column in kind)}
    values = {column: table.column(column) for column in range(table.width) if column not in barred}
    return {column: cells for column, cells in values.items() if any(cells)}


def _one_hot(table: Table, values: dict[int, list[str]]) -> Labels | None:
    marks = {column: [_TRUTH.get(cell.lower() or "0") for cell in cells] for column, cells in values.items()}
    marks = {column: own for column, own in marks.items() if None not in own}
    if len(marks) < 2 or not table.header:
        return None
    rows = [
        [table.header[c] for c, on in zip(marks, row, strict=True) if on] for row in zip(*marks.values(), strict=True)
    ]
    if len(marks) < len(values) and 2 * sum(len(names) == 1 for names in rows) <= len(rows):
        return None  # flags beside the label
    for (line, _), names in zip(table.rows, rows, strict=True):
        if len(names) > 1:
            raise DataError(
                f"{table.path}, line {line}, marks several classes: {a_few(names)}. An image can have one class only. "
                "Correct the row, or pick one column with --label-column."
            )
    return Labels([names[0] if names else "" for names in rows], list(marks))


def _partition(cells: list[str]) -> list[int]:
    """Equal for two columns that group the rows alike."""
    first: dict[str, int] = {}
    return [first.setdefault(cell, len(first)) for cell in cells]


def _picked(table: Table, chosen: str | int, option: str) -> int:
    names = [name.casefold() for name in table.header]
    if names.count(wanted := str(chosen).strip().casefold()) == 1:
        return names.index(wanted)
    if wanted.isdecimal() and 1 <= int(wanted) <= table.width:
        return int(wanted) - 1
    listed = ", ".join(map(table.name, range(min(table.width, 50))))
    raise ColumnError(f"{table.path} has no single column {chosen!r} for {option}. Its columns: {listed}.")


def _unclear(table: Table, columns: Sequence[int], role: str, option: str) -> ColumnError:
    return ColumnError(
        f"{table.path} does not say which column {role}: {', '.join(table.name(column) for column in columns[:50])}. "
        f"Pick one with {option} ({option[2:].replace('-', '_')}= of open_dataset)."
    )
