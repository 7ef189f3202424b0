"""Which columns of a table name the images, their classes and their splits."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

from gemd_plugin.adapters.image_index import ImageIndex
from gemd_plugin.adapters.names import split_name, splits_of
from gemd_plugin.data.tables import Table, column_key, is_number
from gemd_plugin.data.walk import is_image_name
from gemd_plugin.errors import DataError, a_few

_SAMPLE = 200
_TRUTH = {"1": True, "1.0": True, "1,0": True, "true": True, "0": False, "0.0": False, "0,0": False, "false": False}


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
        splits = splits_of(set(cells))
        if splits and (table.header or (len(splits) > 1 and all(map(split_name, set(cells))))):
            if other := sorted(set(cells) - splits.keys()):
                message = f"{table.path} has rows in no split, which are left out: they say {a_few(other)}."
                warnings.warn(message, stacklevel=2)
            return column, [splits.get(cell) for cell in cells]
    return None


def label_columns(table: Table, taken: Sequence[int], chosen: str | int | None, standard: bool) -> Labels | None:
    """The classes, or `None` if the table only lists images. In a `standard` list the column `label` decides."""
    if chosen is not None:
        column = _picked(table, chosen, "--label-column")
        return Labels(table.column(column), [column])
    values = {column: table.column(column) for column in range(table.width) if column not in taken}
    numbering = {column for kind in table.usual("path") for column in kind}
    values = {column: own for column, own in values.items() if any(own) and column not in numbering}
    if table.header:  # pandas and R write the rows' numbers under no name
        values = {
            c: own
            for c, own in values.items()
            if not column_key(table.header[c]).startswith("unnamed") and table.header[c]
        }
    surest, *likely = ([column for column in kind if column in values] for kind in table.usual("label"))
    if standard and len(exact := [column for column in surest if table.header[column].lower() == "label"]) == 1:
        return Labels(values[exact[0]], exact)
    if not surest and (one_hot := _one_hot(table, values)):
        return one_hot
    usual = [*surest, *(column for kind in likely for column in kind)]
    words = [column for column, own in values.items() if not all(is_number(cell) for cell in own if cell)]
    if not values or (not usual and any(table.usual("label")[0])):  # a contest's test rows have empty labels
        return None
    rivals = next(filter(None, (surest, *likely)), None) or (words if not table.header and words else list(values))
    partitions = {column: _partition(values[column]) for column in (*rivals, *usual)}
    if any(partitions[column] != partitions[rivals[0]] for column in rivals) or (
        not usual and len(set(rivals) & set(words)) > 1
    ):
        raise _unclear(table, rivals, "holds the classes", "--label-column")
    same = [column for column in partitions if partitions[column] == partitions[rivals[0]]]
    column = next((column for column in same if column in words), rivals[0])  # names say more than their numbers
    return Labels(values[column], [column], guessed=not usual and bool(table.header) and table.header[0] != "1")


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
