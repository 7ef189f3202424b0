"""Finding the column of a table that puts each row in a split, and asking about one that may."""

import re
import warnings
from collections.abc import Collection
from typing import NamedTuple

from gemd_plugin.adapters.names import is_generic_name, split_in_path, split_of, splits_of
from gemd_plugin.adapters.tables.columns import BOOLEANS, may_name_split
from gemd_plugin.data.tables import ColumnError, Table, chosen_column, column_key, unclear
from gemd_plugin.data.walk import is_image_name
from gemd_plugin.errors import DataError, DataWarning, a_few

UNKNOWN_SPLIT = "?"
MAX_VALUES = 10  # a column with more different values is no split


class RowSplits(NamedTuple):
    """The split of each row of a table: `None` for a row in no split, and `UNKNOWN_SPLIT` for a bad row."""

    values: list[str | None]
    columns: list[int]


def is_declined(chosen: str | int | None) -> bool:
    return str(chosen).lower() == "none" and chosen is not None


def read_splits(table: Table, chosen: str | int | None) -> RowSplits | None:
    """Read the column that the user chose, flags such as `is_valid`, or a column of words such as "train"."""
    if chosen is not None:
        return None if is_declined(chosen) else _read_chosen(table, str(chosen))
    usual = table.usual("split")[0]
    others = set(range(table.width)) - {*usual, *table.usual("label")[0], *([] if table.header else [0])}
    named = [column for column in usual if _meanings(table, column)]
    columns = named or [column for column in sorted(others) if _holds_splits(table, column)]
    if any(table.column(column) != table.column(columns[0]) for column in columns):
        raise unclear(table, columns, "holds the splits", "--split-column")
    return _read_words(table, columns[0]) if columns else _read_flags(table, usual)


def check_unused_columns(table: Table, used: Collection[int]) -> None:
    """Ask about a column that divides the rows like a split, in data that is about to be read without a split."""
    for column in sorted(set(range(len(table.header))) - set(used)):
        name, values = table.name(column), set(table.column(column))
        if not 2 <= len(values) <= MAX_VALUES:
            continue
        are_flags = all(value.lower() in BOOLEANS for value in values - {""})
        one_split_is_marked = len(values) == 2 and "" in values and any(map(split_of, values))
        is_named = may_name_split(name) and (are_flags or not re.search("train|val|test", column_key(name)))
        if one_split_is_marked or (is_named and len(values) <= 3):
            raise DataError(_question(table, column))
        if is_named or column in table.usual("split")[0] or "fold" in column_key(name).replace("folder", ""):
            warnings.warn(_question(table, column), DataWarning, stacklevel=2)


def _question(table: Table, column: int) -> str:
    name, values = table.name(column), sorted(set(table.column(column)))
    return (
        f"The column {name} of {table.path} may split the images, but its values do not say how: {a_few(values)}. "
        f'Give their meaning, for example as --split-column "{name}:{values[-1]}=test,*=train", or give '
        "--split-column none (split_column= in Python)."
    )


def _read_chosen(table: Table, chosen: str) -> RowSplits:
    name, _, pairs = chosen.rpartition(":") if "=" in chosen else (chosen, "", "")
    column = chosen_column(table, name, "--split-column")
    if not pairs:
        splits = _read_words(table, column) if _meanings(table, column) else _read_flags(table, [column])
        if splits is None:
            raise ColumnError(_question(table, column))
        return splits
    cells = [cell.casefold() for cell in table.column(column)]
    meanings = {}
    for pair in pairs.split(","):
        value, _, word = (part.strip().casefold() for part in pair.rpartition("="))
        if split_of(word) is None and word != "none":
            raise ValueError(f"In --split-column, write VALUE=train, =valid, =test or =none, and not {pair!r}.")
        if value != "*" and value not in cells:
            raise ColumnError(f"The column {name} of {table.path} has no {value!r}, only {a_few(sorted(set(cells)))}.")
        meanings[value] = split_of(word)
    return RowSplits([meanings.get(cell, meanings.get("*", UNKNOWN_SPLIT)) for cell in cells], [column])


def _meanings(table: Table, column: int) -> dict[str, str]:
    """Return the split that each value names. One split among blanks is not enough: the blanks may be another."""
    values = sorted(set(table.column(column)))
    meanings = splits_of(values) | {value: split for value in values if (split := split_in_path([value]))}
    return {} if len(values) == 2 and "" in values else meanings


def _holds_splits(table: Table, column: int) -> bool:
    """Whether a column of any name puts most rows in splits, and in several."""
    cells = table.column(column)
    if len(set(cells)) > MAX_VALUES or any(map(is_image_name, set(cells))):
        return False
    meanings = {value: split for value, split in _meanings(table, column).items() if is_generic_name(value)}
    return len(set(meanings.values())) > 1 and sum(cell in meanings for cell in cells) > len(cells) / 2


def _read_words(table: Table, column: int) -> RowSplits:
    cells, meanings = table.column(column), _meanings(table, column)
    if others := sorted(set(cells) - set(meanings)):
        message = f"{table.path} has rows in no split, which are left out. Their split reads {a_few(others)}."
        warnings.warn(message, DataWarning, stacklevel=2)
    return RowSplits([meanings.get(cell) for cell in cells], [column])


def _read_flags(table: Table, columns: list[int]) -> RowSplits | None:
    """Read columns such as `is_valid`. A row without a mark is in train, or in test if `is_train` is the flag."""
    flags: dict[str, list[bool | None]] = {}
    used = []
    for column in columns:
        name = re.match("is(train|val|test)", column_key(table.name(column)))
        cells = [cell.lower() for cell in table.column(column)]
        marks = [BOOLEANS.get(cell) for cell in cells]
        if False not in marks:  # marks among blanks
            marks = [mark if cell else False for cell, mark in zip(cells, marks, strict=True)]
        if name and True in marks and False in marks:
            flags[split_of(name[1]) or ""] = marks
            used.append(column)
    if not flags:
        return None
    unmarked = next((split for split in ("train", "test", "valid") if split not in flags), None)
    values: list[str | None] = []
    for row in zip(*flags.values(), strict=True):
        marked = [split for split, mark in zip(flags, row, strict=True) if mark]
        values.append(UNKNOWN_SPLIT if None in row or len(marked) > 1 else next(iter(marked), unmarked))
    return RowSplits(values, used)
