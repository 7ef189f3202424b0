"""Reading tables as people and spreadsheets save them: with any separator, and with or without a header or a title."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from gemd_plugin.data.text import read_text
from gemd_plugin.data.walk import is_image_name
from gemd_plugin.errors import DataError
from gemd_plugin.files import PathLike, user_path
from gemd_plugin.printing import encodable, spreadsheet_text, terminal_text

_DELIMITERS = "\t;,|"
_TOP_ROWS = 50  # the header is looked for in this many rows
_PICTURE = "(image|img|photo|picture|pic|file)s?"
# For each kind of column, patterns that match the `column_key` of its usual names. The most certain comes first.
USUAL_NAMES = {
    "path": (
        rf"(rel|relative|full)?({_PICTURE}){{0,2}}(name|path)?s?(?<!^name)(?<!^names)|fname",
        rf"({_PICTURE})?(id|idcode|name|url)s?",
    ),
    "label": (
        "(label|class|category|target)(e?s)?(name)?s?|choices?",
        "(label|class|category|categorie|target)s?(id|idx|index|no|num|number|code|text|str|int)?s?",
        "(?!pred|prev|old|model|auto|num|has).+(label|class|category|target)(e?s)?(name|id)?s?"
        "|species|breed|genus|family|variety|diagnosis|dx|wnid|synset|groundtruth|truth|classification",
    ),
    "split": ("(data|image)?(split|set|subset|partition|phase|usage|stage)(name)?s?|is(val|valid|test|train.*)",),
}

OVERLONG = "has more cells than the header. Quote names that hold the separator."

Row = tuple[int, list[str]]
"""A line number, and the cells of that line without the empty ones at its end."""


class ColumnError(DataError):
    """It is not clear which columns of a table to read. Another table in the folder may still be usable."""


@dataclass(frozen=True)
class Table:
    """A table of text cells. `header` is empty if the file has none. Columns are counted from 0."""

    path: Path
    header: list[str]
    rows: list[Row]

    @property
    def width(self) -> int:
        if self.header:
            return len(self.header)
        return max((len(cells) for _, cells in self.rows), default=0)

    def name(self, column: int) -> str:
        """Return the column's name in the header, or else its number from 1."""
        if self.header and self.header[column]:
            return self.header[column]
        return str(column + 1)

    def column(self, column: int, required: str | None = None) -> list[str]:
        """Return the column's cells. With `required`, which says what they hold, an empty cell is an error."""
        values = [cells[column] if column < len(cells) else "" for _, cells in self.rows]
        if required and "" in values:
            line, _ = self.rows[values.index("")]
            raise DataError(f"{self.path}, line {line}, has no {required}. Fill it in, or remove the row.")
        return values

    def usual(self, kind: str) -> list[list[int]]:
        """For each pattern of `USUAL_NAMES[kind]`, list the columns whose names match it."""
        keys = [column_key(name) for name in self.header]
        return [
            [column for column, key in enumerate(keys) if key and re.fullmatch(pattern, key)]
            for pattern in USUAL_NAMES[kind]
        ]

    def overlong_lines(self, used: Sequence[int]) -> set[int]:
        """Find the rows with more cells than the header: a separator without quotes may have cut a name in two."""
        width = self.width
        surplus = {line: cells[width:] for line, cells in self.rows if len(cells) > width}
        if len(surplus) > len(self.rows) / 2:
            # The header is probably too short. That is harmless, unless text follows a last column that is in use.
            if width - 1 not in used:
                return set()
            return {line for line, cells in surplus.items() if not all(map(is_number, cells))}
        return set(surplus)


def chosen_column(table: Table, chosen: str | int, flag: str) -> int:
    """Find the column that the user gave by its name, or by its number from 1."""
    names = [name.casefold() for name in table.header]
    wanted = str(chosen).strip().casefold()
    if names.count(wanted) == 1:
        return names.index(wanted)
    if wanted.isdecimal() and 1 <= int(wanted) <= table.width:
        return int(wanted) - 1
    listed = ", ".join(map(table.name, range(min(table.width, 50))))
    raise ColumnError(f"{table.path} has no single column {chosen!r} for {flag}. Its columns: {listed}.")


def unclear(table: Table, columns: Sequence[int], role: str, flag: str) -> ColumnError:
    """Make the question which of several columns is meant. It shows a few values of each."""
    names = ", ".join(table.name(column) for column in columns[:50])
    argument = flag.removeprefix("--").replace("-", "_")
    message = f"{table.path} does not say which column {role}: {names}. Pick one with {flag} ({argument}= in Python)."
    for column in columns[:5] if table.rows else ():
        examples = list(dict.fromkeys(table.column(column)))[:3]
        message += f"\n  {flag} {table.name(column)}: {', '.join(repr(cell[:40]) for cell in examples)}"
    return ColumnError(message)


def column_key(name: str) -> str:
    """Reduce a name to lower-case letters and digits, so that "File name" and "file_name" are the same."""
    return re.sub(r"[\W_]", "", name.casefold())


def cell_forms(name: str) -> set[str]:
    """Return what a name may be after gemd has written it to a CSV or a terminal, and has read it back as a cell.

    Bytes that are not Unicode are written as escapes, and reading changes line ends and takes spaces off the ends.
    """
    written = (encodable(name), encodable(terminal_text(name)))
    return {name, *written, *(re.sub("\r\n?", "\n", text).strip() for text in written)}


def is_number(cell: str) -> bool:
    return re.fullmatch(r"[-+]?\d*[.,]?\d+(e[-+]?\d+)?", cell, re.IGNORECASE) is not None


def read_table(
    path: Path, is_image: Callable[[str], bool] = is_image_name, cut: Callable[[str], list[str]] | None = None
) -> Table:
    """Read a table, and skip blank rows, titles above the header, and repeats of the header.

    Args:
        is_image: Whether a cell names an image. The header must come before the first row with such a cell.
        cut: A function that splits a line into cells, for a file without separators.
    """
    raw_rows = _parse_csv(path, cut)
    rows = [(line, _clean_cells(cells)) for line, cells in raw_rows.items()]
    rows = [(line, cells) for line, cells in rows if cells]
    top = [cells for _, cells in rows[:_TOP_ROWS]]
    data_start = _first_image_row(top, is_image)

    header_row = _header_by_names(top, data_start)
    if header_row is None:
        header_row = _header_by_width(top, data_start)
        if header_row is None:
            may_have_titles = data_start < len(top) and any(len(cells) > 1 for cells in top)
            return Table(path, [], rows[data_start:] if may_have_titles else rows)
        if _cells_recur_below(top, header_row):  # then it is a row of data
            return Table(path, [], rows[header_row:])

    header_line, header = rows[header_row]
    nameless_columns = [""] * (len(raw_rows[header_line]) - len(header))
    body = [(line, cells) for line, cells in rows[header_row + 1 :] if cells != header]
    return Table(path, header + nameless_columns, body)


def read_rows(
    path: PathLike, required: Sequence[str], optional: Sequence[str] = ()
) -> list[tuple[int, dict[str, str]]]:
    """Return each row's line number, and its cells by column name. An optional column may be absent or empty."""
    table = read_table(user_path(path))
    columns: dict[str, int] = {}
    for name in (*required, *optional):
        matches = [column for column, title in enumerate(table.header) if column_key(title) == column_key(name)]
        if not matches and name in USUAL_NAMES:
            matches = table.usual(name)[0]
        if len(matches) > 1 or (name in required and not matches):
            header = ", ".join(table.header) or "none"
            raise DataError(f"{path} needs a header that names the column {name} once. Its columns: {header}.")
        if matches:
            columns[name] = matches[0]
    if overlong := table.overlong_lines(list(columns.values())):
        raise DataError(f"{path}, line {min(overlong)}, {OVERLONG}")

    rows = [(line, dict.fromkeys(optional, "")) for line, _ in table.rows]
    for name, column in columns.items():
        values = table.column(column, required=name if name in required else None)
        for (_, cells), value in zip(rows, values, strict=True):
            cells[name] = value
    return rows


def _parse_csv(path: Path, cut: Callable[[str], list[str]] | None) -> dict[int, list[str]]:
    """Return the cells of each row by its line number."""
    text = re.sub(r'\A"?sep=.*', "", read_text(path), flags=re.IGNORECASE)  # Excel's first line may be "sep=;"
    reader = csv.reader(io.StringIO(text), delimiter=_delimiter(text), skipinitialspace=True, strict=True)
    rows = {}
    try:
        for cells in reader:
            rows[reader.line_num] = cut(cells[0]) if cut and cells else cells
    except csv.Error as error:
        raise DataError(f"{path}, line {reader.line_num}, is not valid CSV: {error}.") from error
    return rows


def _delimiter(text: str) -> str:
    """Guess the separator from a single line, because titles and ragged rows mislead `csv.Sniffer`."""
    any_delimiter = re.compile(f"[{_DELIMITERS}]")
    top_lines = islice(filter(column_key, io.StringIO(text)), _TOP_ROWS)  # the lines with a letter or a digit
    lines = [line for line in top_lines if any_delimiter.search(line)]
    if not lines:
        words = [line.split() for line in islice(filter(column_key, io.StringIO(text)), _TOP_ROWS)]
        is_header_and_rows = len(set(map(len, words))) == 1 and _usual_name_count(words[0]) > 1
        return " " if is_header_and_rows else ","
    header = next((line for line in lines if _usual_name_count(any_delimiter.split(line)) > 1), "")
    sample = header or lines[-1]
    sample = re.sub(r'"[^"]*"|\'', "", sample[:4096])  # without quoted cells and apostrophes
    if not any_delimiter.search(sample):
        return ","
    sniffer = csv.Sniffer()
    sniffer.preferred = sorted(_DELIMITERS, key=header.count, reverse=True)  # commas are often part of a name
    return sniffer.sniff(sample, _DELIMITERS).delimiter


def _clean_cells(row: list[str]) -> list[str]:
    """Remove spaces, empty cells at the end, and the apostrophe that `spreadsheet_text` puts before a formula."""
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return [cell[1:] if cell.startswith("'") and spreadsheet_text(cell[1:]) == cell else cell for cell in cells]


def _first_image_row(top: list[list[str]], is_image: Callable[[str], bool]) -> int:
    """Return the index of the first row that names an image, or `len(top)` if there is none."""
    has_columns = any(len(cells) > 1 for cells in top)
    for index, cells in enumerate(top):
        if has_columns and len(cells) == 1:  # a title
            continue
        # In a header, a cell such as "1" names a one-hot column, even if an image has the id 1.
        names_image = is_image_name if _looks_like_header(cells) else is_image
        if any(map(names_image, cells)):
            return index
    return len(top)


def _header_by_names(top: list[list[str]], data_start: int) -> int | None:
    """Find the row above the data with the most usual column names. Of equally good rows, the last is taken."""
    if data_start == 0:
        return None
    best = max(range(data_start), key=lambda index: (len(top[index]) > 1, _usual_name_count(top[index]), index))
    is_title = len(top[best]) == 1 and any(len(cells) > 1 for cells in top[best:])
    if is_title or _usual_name_count(top[best]) == 0:
        return None
    return best


def _header_by_width(top: list[list[str]], data_start: int) -> int | None:
    """Find the first row above the data that has several cells and is as wide as the data."""
    return next((index for index in range(data_start) if len(top[index]) >= max(2, len(top[-1]))), None)


def _cells_recur_below(top: list[list[str]], index: int) -> bool:
    names = set(top[index]) - {"", "0", "1"}  # 0 and 1 may be both the names and the values of one-hot columns
    return any(names.intersection(cells) for cells in top[index + 1 :])


def _looks_like_header(cells: Sequence[str]) -> bool:
    return len(cells) > 1 and (_usual_name_count(cells) > 1 or _usual_name_count(cells[:1]) > 0)


def _usual_name_count(cells: Sequence[str]) -> int:
    """Count the patterns of usual names that a row matches. The label's looser patterns match too much to count."""
    patterns = (*USUAL_NAMES["path"], USUAL_NAMES["label"][0], *USUAL_NAMES["split"])
    keys = [key for key in map(column_key, cells) if key]
    return sum(any(re.fullmatch(pattern, key) for key in keys) for pattern in patterns)
