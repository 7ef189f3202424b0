"""Finding the columns of a table that hold the images' names and their classes."""

import re
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from gemd_plugin.adapters.names import parse_split_name
from gemd_plugin.adapters.tables.image_index import ImageIndex, narrowed
from gemd_plugin.data.tables import ColumnError, Table, chosen_column, column_key, is_number, unclear
from gemd_plugin.data.walk import is_image_name
from gemd_plugin.errors import a_few

_SAMPLED_ROWS = 200
ONE_HOT = "one-hot"
_MENTIONS_CLASSES = re.compile(r"^(label|class|category|target)(e?s)?[\W_]", re.IGNORECASE)
BOOLEANS = {
    **dict.fromkeys(("1", "1.0", "1,0", "true", "yes", "y", "x"), True),
    **dict.fromkeys(("0", "0.0", "0,0", "false", "no", "n"), False),
}

Cells = dict[int, list[str]]
"""The cells of some columns, by their number."""


class RowLabels(NamedTuple):
    """The class of each row of a table.

    Attributes:
        values: The class names, with "" for a row without one. Several marked classes are written as a list.
        columns: The column that they come from, or all one-hot columns.
        guessed: Whether the column has a name that says nothing of classes, and was taken as the only one.
    """

    values: list[str]
    columns: list[int]
    guessed: bool = False


def image_column(table: Table, index: ImageIndex, chosen: str | int | None) -> int | None:
    """Return the column whose cells name images. Headers decide among several, because ids look like other numbers."""
    if chosen is not None:
        return chosen_column(table, chosen, "--image-column")
    surely_paths, likely_paths = table.usual("path")
    sample = _sample(table)
    files, candidates = {}, []
    for column in sorted(set(range(table.width)) - set(table.usual("label")[0])):
        cells = sample.column(column)
        files[column] = [index.find(cell, table.path) for cell in cells]
        has_header = column in surely_paths + likely_paths
        if any(map(is_image_name, cells)) or (has_header and any(files[column])) or _are_ids(cells, files[column]):
            candidates.append(column)
    candidates = narrowed(
        candidates,
        lambda column: any(files[column]),
        lambda column: any(map(is_image_name, sample.column(column))),
        lambda column: column in surely_paths,
        lambda column: column in likely_paths,
        lambda column: all(len(matches) == 1 for matches in files[column]),
        lambda column: not table.header and column == 0,
    )
    if any(files[column] != files[candidates[0]] for column in candidates):
        raise unclear(table, candidates, "names the images", "--image-column")
    return next(iter(candidates or surely_paths), None)


def with_row_names(table: Table, index: ImageIndex) -> Table:
    """R leaves the first column out of the header. Move such a header right, if it then has the images below it."""
    if not table.header or any(len(cells) != table.width + 1 for _, cells in table.rows):
        return table
    shifted = Table(table.path, ["", *table.header], table.rows)
    columns = [_sample(shifted).column(column) for column in range(shifted.width)]
    ids_follow = any(_are_ids(cells, [index.find(cell, table.path) for cell in cells]) for cells in columns[1:])
    return shifted if ids_follow and not any(map(is_image_name, columns[0])) else table


def read_labels(table: Table, taken: Sequence[int], chosen: str | int | None) -> RowLabels | None:
    """Read the classes, or return `None` if the table only lists images.

    Args:
        taken: The column of the images, and then those of the splits.
        chosen: The column that the user picked, or `ONE_HOT`.
    """
    if chosen not in (None, ONE_HOT):
        column = chosen_column(table, str(chosen), "--label-column")
        return RowLabels(table.column(column), [column])

    columns = _label_candidates(table, taken)
    # The columns whose name is usual for labels, in groups from the surest name to the least sure.
    groups = [[column for column in group if column in columns] for group in table.usual("label")]
    one_hot = _read_one_hot(table, columns) if chosen or not groups[0] else None
    if one_hot and not chosen:
        _check_no_rival_of_marks(table, columns, one_hot, named=[*chain(*groups)])
    if one_hot or chosen:
        return one_hot
    if not any(groups) and (empty := [*chain(*table.usual("label"))]):  # as in the test rows of a contest
        raise ColumnError(f"{table.path} has nothing in its column {table.name(empty[0])}. Fill it in.")
    columns = {column: cells for column, cells in columns.items() if not _is_split_or_fold(table.name(column))}
    return _pick_label_column(table, columns, groups, image=taken[0]) if columns else None


def _label_candidates(table: Table, taken: Sequence[int]) -> Cells:
    """Return the columns that are not empty, and hold no paths or row numbers."""
    row_numbers = [column for column, name in enumerate(table.header) if re.fullmatch(r"(Unnamed: \d+)?", name)]
    excluded = {*taken, *row_numbers, *chain(*table.usual("path"))}
    columns = {column: table.column(column) for column in range(table.width) if column not in excluded}
    return {column: cells for column, cells in columns.items() if any(cells)}


def _pick_label_column(table: Table, columns: Cells, groups: list[list[int]], image: int) -> RowLabels:
    """Columns that group the rows alike, such as a class's name and its number, are one reading. Others are rivals."""
    texts = [column for column, cells in columns.items() if _is_text(cells)]
    related = [column for column in texts if _MENTIONS_CLASSES.search(table.name(column))]  # such as label_en
    has_header = not all(table.name(column).isdigit() for column in columns)
    if any(groups):
        rivals = groups[0] or groups[1] or sorted({*groups[2], *related})
    elif not has_header and len(texts) == 1 and abs(texts[0] - image) == 1:  # a name and then numbers, such as a box
        rivals = texts
    elif related:
        rivals = [column for column in texts if column in related or _repeats(columns[column])]
    else:
        rivals = list(columns)

    grouping = _grouping(columns[rivals[0]])
    alike = [column for column in (*rivals, *related, *chain(*groups)) if _grouping(columns[column]) == grouping]
    best = narrowed(list(dict.fromkeys(alike)), lambda column: column in texts)
    is_named = any(groups) or bool(related)
    if not set(rivals) <= set(alike) or (len(best) > 1 and not is_named):
        raise unclear(table, rivals, "holds the classes", "--label-column")
    return RowLabels(columns[best[0]], best[:1], guessed=has_header and not is_named)


def _check_no_rival_of_marks(table: Table, columns: Cells, one_hot: RowLabels, named: list[int]) -> None:
    """Marks such as male and female may be attributes, beside a column that names the classes."""
    others = [column for column, cells in columns.items() if column in named or (_is_text(cells) and _repeats(cells))]
    if rivals := [column for column in others if _grouping(columns[column]) != _grouping(one_hot.values)]:
        question = unclear(table, rivals, "holds the classes, or whether its marks do", "--label-column")
        raise ColumnError(f"{question}\n  --label-column {ONE_HOT}: {a_few(map(table.name, one_hot.columns))}")


def _read_one_hot(table: Table, columns: Cells) -> RowLabels | None:
    marks = {column: [BOOLEANS.get(cell.lower() or "0") for cell in cells] for column, cells in columns.items()}
    marks = {column: values for column, values in marks.items() if None not in values}
    if any(sum(map(bool, row)) > 1 for row in zip(*marks.values(), strict=True)):  # one of them may mark a split
        marks = {column: values for column, values in marks.items() if not _may_mark_split(table.name(column))}
    if len(marks) < 2 or not table.header:
        return None
    marked = [[table.header[column] for column in marks if marks[column][row]] for row in range(len(table.rows))]
    if len(marks) < len(columns) and sum(len(names) == 1 for names in marked) <= len(marked) / 2:
        return None  # these are attributes, and another column holds the label
    return RowLabels([str(names) if len(names) > 1 else "".join(names) for names in marked], list(marks))


def _may_mark_split(name: str) -> bool:
    """A bare `train` among other marks is more often a class."""
    return _is_split_or_fold(name) or (parse_split_name(name) is not None and name.lower() != "train")


def _is_split_or_fold(name: str) -> bool:
    return re.search(r"split|partition|fold$|^(sub)?set$|h[eo]ldout", column_key(name)) is not None


def _is_text(cells: list[str]) -> bool:
    return not all(is_number(cell) for cell in cells if cell)


def _sample(table: Table) -> Table:
    return Table(table.path, table.header, table.rows[:: len(table.rows) // _SAMPLED_ROWS + 1])


def _are_ids(cells: list[str], files: list[list[str]]) -> bool:
    """Whether most cells name an image, and a different one. A column of numbered classes repeats itself."""
    return sum(map(bool, files)) > len(cells) / 2 and len(set(cells)) > len(cells) / 2


def _repeats(cells: list[str]) -> bool:
    """Whether the cells could be classes: none is empty, and there are a few values, each in several rows."""
    return all(cells) and 2 <= len(set(cells)) <= len(cells) / 2


def _grouping(cells: list[str]) -> list[int]:
    """Number the values in the order in which they appear. Columns that group the rows alike get the same list."""
    numbers: dict[str, int] = {}
    return [numbers.setdefault(cell, len(numbers)) for cell in cells]
