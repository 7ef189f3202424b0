"""Finding the column of a table that puts each row in a split, and asking about one that may."""

import re
import warnings
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from gemd_plugin.adapters.names import is_generic_name, parse_split_name, split_in_path, split_of, splits_of
from gemd_plugin.adapters.tables.columns import BOOLEANS
from gemd_plugin.data.tables import ColumnError, Table, chosen_column, column_key, unclear
from gemd_plugin.data.walk import is_image_name
from gemd_plugin.errors import DataError, DataWarning, a_few

UNKNOWN_SPLIT = "?"
MAX_VALUES = 10  # a column with more different values is no split
_NAME_OF_SPLIT = re.compile(r"split|partition|^(sub)?set$|h[eo]ldout|train(or)?(val|test)")
_FLAG = re.compile("(?:is)?(train|val|test)")


class RowSplits(NamedTuple):
    """The split of each row of a table: `None` for a row in no split, and `UNKNOWN_SPLIT` for a bad row."""

    values: list[str | None]
    columns: list[int]


def is_declined(chosen: str | int | None) -> bool:
    return chosen is not None and str(chosen).lower() == "none"


def is_split_list(table: Table) -> bool:
    """Whether this is a list such as train_test_split.txt, whose second column has numbers and no header."""
    stem = table.path.stem
    is_named_so = re.search("split|partition|folds?$", stem, re.IGNORECASE) and not splits_of([stem])
    return bool(is_named_so) and not table.header and table.width == 2


def read_splits(table: Table, chosen: str | int | None) -> RowSplits | None:
    """Read the column that the user chose, flags such as `is_valid`, or a column of words such as "train"."""
    if chosen is not None:
        return None if is_declined(chosen) else _read_chosen(table, str(chosen))
    usual = table.usual("split")[0]
    others = set(range(table.width)) - {*usual, *table.usual("label")[0]}
    named = [column for column in usual if _meanings(table, column)]
    columns = named or [column for column in sorted(others) if _holds_splits(table, column)]
    if any(table.column(column) != table.column(columns[0]) for column in columns):
        raise unclear(table, columns, "holds the splits", "--split-column")
    if columns:
        return _read_words(table, columns[0])
    bare = [column for column, name in enumerate(table.header) if split_of(name)]  # a column for each split
    return _read_flags(table, usual + bare if len(bare) > 1 else usual)


def check_unused_columns(table: Table, used: Collection[int]) -> None:
    """Ask about a column that divides the rows like a split, in data that is about to be read without a split."""
    values_of = {column: set(table.column(column)) for column in range(table.width) if column not in used}
    values_of = {column: values for column, values in values_of.items() if 2 <= len(values) <= MAX_VALUES}
    values_of = {column: values for column, values in values_of.items() if not any(map(is_image_name, values))}
    flags = [column for column, values in values_of.items() if all(v.lower() in BOOLEANS for v in values - {""})]
    for column, values in values_of.items():
        name = table.path.stem if is_split_list(table) else table.name(column)
        key = column_key(name)
        is_class = key == "train" and len(flags) > 1  # in a one-hot table of vehicles
        names_split = _NAME_OF_SPLIT.search(key) or (column in flags and table.header and parse_split_name(name))
        marks_one_split = len(values) == 2 and "" in values and any(map(split_of, values))
        if marks_one_split or (names_split and len(values) <= 3 and not is_class):
            raise DataError(_question(table, column))
        if not is_class and (names_split or column in table.usual("split")[0] or key.endswith("fold")):
            warnings.warn(_question(table, column), DataWarning, stacklevel=2)


def _question(table: Table, column: int) -> str:
    name, values = table.name(column), [value for value, _ in Counter(table.column(column)).most_common()]
    example = (
        f"{values[0]}=train,{values[1]}=valid,{values[2]}=test" if len(values) == 3 else f"{values[-1]}=test,*=train"
    )
    return (
        f"The column {name} of {table.path} may split the images, but its values do not say how. From the most to the "
        f"least frequent, they are {a_few(values)}. Give their meaning, for example as --split-column "
        f'"{name}:{example}", or give --split-column none (split_column= in Python).'
    )


def _read_chosen(table: Table, chosen: str) -> RowSplits:
    name, _, pairs = chosen.rpartition(":") if "=" in chosen else (chosen, "", "")
    column = chosen_column(table, name, "--split-column")
    if column in table.usual("label")[0]:  # a number may mean the column of another table
        raise ColumnError(f"The column {name} of {table.path} holds the classes. Give another as --split-column.")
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
        name = _FLAG.match(column_key(table.name(column)))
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
