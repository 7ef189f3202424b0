"""Finding the columns of a table that hold the images' names, their classes and their splits."""

import re
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from gemd_plugin.adapters.image_index import ImageIndex
from gemd_plugin.adapters.names import parse_split_name, split_in_path, splits_of
from gemd_plugin.data.tables import Table, column_key, is_number
from gemd_plugin.data.walk import is_image_name
from gemd_plugin.errors import DataError, DataWarning, a_few

_SAMPLED_ROWS = 200
_BOOLEANS = {
    **dict.fromkeys(("1", "1.0", "1,0", "true", "yes", "x"), True),
    **dict.fromkeys(("0", "0.0", "0,0", "false", "no"), False),
}


class ColumnError(DataError):
    """It is not clear which columns of a table to read. Another table in the folder may still be usable."""


class RowLabels(NamedTuple):
    """The class of each row of a table.

    Attributes:
        values: The class names, with "" for a row without one.
        columns: The column that they come from, or all one-hot columns.
        guessed: Whether the column was taken only because there was no other, and not for its name.
    """

    values: list[str]
    columns: list[int]
    guessed: bool = False


class RowSplits(NamedTuple):
    """The split of each row of a table, with `None` for a row that is in no split."""

    values: list[str | None]
    column: int


def image_column(table: Table, index: ImageIndex, chosen: str | int | None) -> int | None:
    """Return the column that names the images. The headers count too, because ids look like row numbers or labels."""
    if chosen is not None:
        return _chosen_column(table, chosen, "--image-column")
    sample = Table(table.path, table.header, table.rows[:: len(table.rows) // _SAMPLED_ROWS + 1])
    surely_paths, likely_paths = table.usual("path")
    surely_labels = table.usual("label")[0]

    ranks, files = {}, {}
    for column in range(table.width):
        if column in surely_labels:
            continue
        cells = sample.column(column)
        files[column] = [index.find(cell, table.path) for cell in cells]
        hits = [matches for matches in files[column] if matches]
        has_suffixes = any(map(is_image_name, cells))
        has_path_header = column in surely_paths or column in likely_paths
        mostly_ids = len(hits) > len(cells) / 2 and len(set(cells)) > len(cells) / 2
        if has_suffixes or (hits and has_path_header) or mostly_ids:
            ranks[column] = (  # the most important first
                len(hits) > 0,
                has_suffixes,
                column in surely_paths,
                column in likely_paths,
                len([matches for matches in hits if len(matches) == 1]),
                not table.header and column == 0,
            )
    if not ranks:
        return surely_paths[0] if surely_paths else None
    best = [column for column in ranks if ranks[column] == max(ranks.values())]
    if any(files[column] != files[best[0]] for column in best):
        raise _unclear(table, best, "names the images", "--image-column")
    return best[0]


def read_splits(table: Table) -> RowSplits | None:
    """Read the column of splits, if there is one. It names the splits, or is a flag such as `is_valid`."""
    for column in table.usual("split")[0] if table.header else range(1, table.width):
        cells = table.column(column)
        header = column_key(table.name(column))
        if header.startswith("is") and {_BOOLEANS.get(cell.lower()) for cell in cells} == {True, False}:
            if "train" in header:
                meaning = {True: "train", False: "test"}
            else:
                meaning = {True: "test" if "test" in header else "valid", False: "train"}
            return RowSplits([meaning[_BOOLEANS[cell.lower()]] for cell in cells], column)

        names = sorted(set(cells))
        splits = splits_of(names) | {name: split for name in names if (split := split_in_path([name]))}
        holds_only_splits = len(splits) > 1 and all(map(parse_split_name, names))
        if splits and (table.header or holds_only_splits):
            if others := [name for name in names if name not in splits]:
                message = f"{table.path} has rows in no split, which are left out. Their split reads {a_few(others)}."
                warnings.warn(message, DataWarning, stacklevel=2)
            return RowSplits([splits.get(cell) for cell in cells], column)
    return None


def read_labels(table: Table, taken: Sequence[int], chosen: str | int | None, standard: bool) -> RowLabels | None:
    """Read the classes. Return `None` if the table only lists images.

    Args:
        taken: The columns of the images and of the splits.
        chosen: The column that the user picked.
        standard: See `is_standard_list`. In such a list, the column `label` decides.
    """
    if chosen is not None:
        column = _chosen_column(table, chosen, "--label-column")
        return RowLabels(table.column(column), [column])

    candidates = _label_candidates(table, taken)
    # The candidates whose header is usual for labels, in groups from the surest name to the least sure.
    groups = [[column for column in group if column in candidates] for group in table.usual("label")]
    named_label = [column for column in groups[0] if table.header[column].lower() == "label"]
    if standard and len(named_label) == 1:
        return RowLabels(candidates[named_label[0]], named_label)
    if not groups[0] and (one_hot := _read_one_hot(table, candidates)):
        return one_hot
    if not any(groups) and (empty := table.usual("label")[0]):  # as in the test rows of a contest
        raise ColumnError(f"{table.path} has nothing in its column {table.name(empty[0])}. Fill it in.")
    if not candidates:
        return None
    column = _best_label_column(table, candidates, groups)
    return RowLabels(candidates[column], [column], guessed=not any(groups) and not table.name(column).isdigit())


def _label_candidates(table: Table, taken: Sequence[int]) -> dict[int, list[str]]:
    """Return the cells of each column that may hold labels: it is not empty, and holds no paths or row numbers."""
    row_numbers = [column for column, name in enumerate(table.header) if re.fullmatch(r"(Unnamed: \d+)?", name)]
    surely_paths, likely_paths = table.usual("path")
    excluded = {*taken, *row_numbers, *surely_paths, *likely_paths}
    columns = {column: table.column(column) for column in range(table.width) if column not in excluded}
    return {column: cells for column, cells in columns.items() if any(cells)}


def _best_label_column(table: Table, candidates: dict[int, list[str]], groups: list[list[int]]) -> int:
    """Choose among the likeliest columns. They must agree, as a class's name and its number do."""
    named = [column for group in groups for column in group]
    textual = [column for column, cells in candidates.items() if not all(is_number(cell) for cell in cells if cell)]
    if named:
        likeliest = next(group for group in groups if group)
    elif textual and not table.header:
        likeliest = textual
    else:
        likeliest = list(candidates)

    groupings = {column: _grouping(candidates[column]) for column in (*likeliest, *named)}
    agreeing = [column for column in groupings if groupings[column] == groupings[likeliest[0]]]
    disagree = not set(likeliest) <= set(agreeing)
    none_stands_out = not named and len(likeliest) > 1 and len(set(likeliest) & set(textual)) != 1
    if disagree or none_stands_out:
        raise _unclear(table, likeliest, "holds the classes", "--label-column")
    return next((column for column in agreeing if column in textual), likeliest[0])  # prefer names to numbers


def _read_one_hot(table: Table, candidates: dict[int, list[str]]) -> RowLabels | None:
    flags = {}
    for column, cells in candidates.items():
        values = [_BOOLEANS.get(cell.lower() or "0") for cell in cells]
        if None not in values:
            flags[column] = values
    if len(flags) < 2 or not table.header:
        return None
    marked: list[list[str]] = []  # for each row, the classes that it marks
    for row in range(len(table.rows)):
        marked.append([table.header[column] for column in flags if flags[column][row]])
    single = [names for names in marked if len(names) == 1]
    if len(flags) < len(candidates) and len(single) <= len(marked) / 2:
        return None  # these are attributes, and another column holds the label
    for (line, _), names in zip(table.rows, marked, strict=True):
        if len(names) > 1:
            raise DataError(
                f"{table.path}, line {line}, marks several classes: {a_few(names)}. An image can have one class only. "
                "Correct the row, or pick one column with --label-column."
            )
    return RowLabels([names[0] if names else "" for names in marked], list(flags))


def _grouping(cells: list[str]) -> list[int]:
    """Number the values in the order in which they appear. Columns that group the rows alike get the same list."""
    numbers: dict[str, int] = {}
    return [numbers.setdefault(cell, len(numbers)) for cell in cells]


def _chosen_column(table: Table, chosen: str | int, flag: str) -> int:
    """Find the column that the user gave by its name, or by its number from 1."""
    names = [name.casefold() for name in table.header]
    wanted = str(chosen).strip().casefold()
    if names.count(wanted) == 1:
        return names.index(wanted)
    if wanted.isdecimal() and 1 <= int(wanted) <= table.width:
        return int(wanted) - 1
    listed = ", ".join(map(table.name, range(min(table.width, 50))))
    raise ColumnError(f"{table.path} has no single column {chosen!r} for {flag}. Its columns: {listed}.")


def _unclear(table: Table, columns: Sequence[int], role: str, flag: str) -> ColumnError:
    names = ", ".join(table.name(column) for column in columns[:50])
    argument = flag.removeprefix("--").replace("-", "_")
    return ColumnError(
        f"{table.path} does not say which column {role}: {names}. Pick one with {flag} ({argument}= of open_dataset)."
    )
