"""The one reader of tables, as people and spreadsheets save them."""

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
from gemd_plugin.printing import spreadsheet_text

_DELIMITERS = "\t;,|"
_TOP_ROWS = 50  # in which the header must lie
_PICTURE = "(image|img|photo|picture|pic|file)s?"
# Each kind of column's usual names, as `column_key` spells them, the surest first.
USUAL_NAMES = {
    "path": (
        rf"(rel|relative|full)?({_PICTURE}){{0,2}}(name|path)?s?(?<!^name)(?<!^names)|fname",
        rf"({_PICTURE})?(id|idcode|name|url)s?",
    ),
    "label": (
        "(label|class|category|target)(e?s)?(name)?s?",
        "(?!classif).*(label|class|categor|target).*|classification|y",
        "species|breed|genus|family|variety|diagnosis|dx|wnid|synset|groundtruth|truth",
    ),
    "split": ("(data|image)?(split|set|subset|partition|phase|usage|stage)(name)?s?|is(val|valid|test|train.*)",),
}

Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Table:
    """`header` is empty if there is none. Each row has its line number, and no empty cells at its end."""

    path: Path
    header: list[str]
    rows: list[Row]

    @property
    def width(self) -> int:
        return len(self.header) or max((len(cells) for _, cells in self.rows), default=0)

    def name(self, column: int) -> str:
        return (self.header and self.header[column]) or str(column + 1)

    def column(self, column: int, required: str | None = None) -> list[str]:
        """Its cells, of which none may be empty if it is the `required` something."""
        values = [cells[column] if column < len(cells) else "" for _, cells in self.rows]
        if required and "" in values:
            line = self.rows[values.index("")][0]
            raise DataError(f"{self.path}, line {line}, has no {required}. Fill it in, or remove the row.")
        return values

    def usual(self, kind: str) -> list[list[int]]:
        """The columns that bear a usual name of `kind`, one list for each degree of sureness."""
        keys = list(enumerate(map(column_key, self.header)))
        return [[column for column, key in keys if key and re.fullmatch(names, key)] for names in USUAL_NAMES[kind]]

    def check_widths(self, used: Sequence[int]) -> None:
        """Refuse rows in which an unquoted delimiter may have cut a name or shifted the cells."""
        long = [(line, cells[self.width :]) for line, cells in self.rows if len(cells) > self.width]
        if 2 * len(long) > len(self.rows):  # then the header is short, which matters only if it ends in a name
            long = [(line, rest) for line, rest in long if self.width - 1 in used and not all(map(is_number, rest))]
        if long:
            raise DataError(
                f"{self.path}, line {long[0][0]}, has more cells than the header. Quote names that hold the separator."
            )


def column_key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def is_number(cell: str) -> bool:
    return re.fullmatch(r"[-+]?\d*[.,]?\d+(e[-+]?\d+)?", cell, re.IGNORECASE) is not None


def read_table(
    path: Path, is_image: Callable[[str], bool] = is_image_name, cut: Callable[[str], list[str]] | None = None
) -> Table:
    """Blank rows, and titles above the header, are skipped. The data begins by the first row that names an image.

    `cut` parts a line into cells, for a file without separators.
    """
    text = re.sub(r'\A"?sep=.*', "", read_text(path), flags=re.IGNORECASE)  # Excel's hint
    reader = csv.reader(io.StringIO(text), delimiter=_delimiter(text), skipinitialspace=True, strict=True)
    try:
        parsed = [(reader.line_num, cut(row[0]) if cut and row else row) for row in reader]
    except csv.Error as error:
        raise DataError(f"{path}, line {reader.line_num}, is not valid CSV: {error}.") from error
    rows = [(line, cells) for line, row in parsed if (cells := _cells(row))]
    top = [cells for _, cells in rows[:_TOP_ROWS]]
    imaged = [any(map(is_image_name if _is_header_like(cells) else is_image, cells)) for cells in top]
    wide = [len(cells) > 1 for cells in top]
    first = next((place for place, fits in enumerate(imaged) if fits and (wide[place] or not any(wide))), len(top))
    place = max(reversed(range(first)), key=lambda place: (wide[place], _usual_count(top[place])), default=None)
    if place is not None and not (_usual_count(top[place]) and (wide[place] or not any(wide[place:]))):
        # Without a usual name, the header is the first row as wide as the data, unless its cells recur below.
        place = next((own for own in range(first) if wide[own] and len(top[own]) >= len(top[-1])), None)
        if place is not None and any(set(top[place]) & set(cells) - {"", "0", "1"} for cells in top[place + 1 :]):
            return Table(path, [], rows[place:])
    if place is None:
        return Table(path, [], rows[first if first < len(top) and any(wide) else 0 :])
    nameless = [""] * (next(len(row) for line, row in parsed if line == rows[place][0]) - len(top[place]))
    return Table(path, top[place] + nameless, [row for row in rows[place + 1 :] if row[1] != top[place]])


def read_rows(
    path: PathLike, required: Sequence[str], optional: Sequence[str] = ()
) -> list[tuple[int, dict[str, str]]]:
    """Each row's line number and its cells in the named columns. An optional column may be absent or empty."""
    table = read_table(user_path(path))
    found: dict[str, int] = {}
    for name in (*required, *optional):
        exact = [column for column, own in enumerate(table.header) if column_key(own) == column_key(name)]
        columns = exact or (table.usual(name)[0] if name in USUAL_NAMES else [])
        if len(columns) > 1 or (name in required and not columns):
            header = ", ".join(table.header) or "none"
            raise DataError(f"{path} needs a header that names the column {name} once. Its columns: {header}.")
        found |= dict.fromkeys([name], columns[0]) if columns else {}
    table.check_widths(list(found.values()))
    values = {name: table.column(column, name if name in required else None) for name, column in found.items()}
    return [
        (line, dict.fromkeys(optional, "") | {name: own[place] for name, own in values.items()})
        for place, (line, _) in enumerate(table.rows)
    ]


def _usual_count(cells: Sequence[str]) -> int:
    """How many kinds of column a row names. Only the label's surest names count, since the others match much."""
    names = (*USUAL_NAMES["path"], USUAL_NAMES["label"][0], *USUAL_NAMES["split"])
    keys = [key for cell in cells if (key := column_key(cell))]
    return sum(any(re.fullmatch(pattern, key) for key in keys) for pattern in names)


def _is_header_like(cells: Sequence[str]) -> bool:
    """Then a cell such as 1 is a one-hot column's class, though an image may have that id."""
    return len(cells) > 1 and (_usual_count(cells) > 1 or _usual_count(cells[:1]) > 0)


def _delimiter(text: str) -> str:
    """That of the line most like a header, or else of a row of data: titles and ragged rows mislead the sniffer."""
    lines = list(islice(filter(column_key, io.StringIO(text)), _TOP_ROWS))
    cut = re.compile(f"[{_DELIMITERS}]")
    parted = [line for line in lines if cut.search(line)] or [""]
    header = next((line for line in parted if _usual_count(cut.split(line)) > 1), "")
    bare = re.sub(r'"[^"]*"|\'', "", (header or parted[-1])[:4096])
    sniffer = csv.Sniffer()
    sniffer.preferred = sorted(_DELIMITERS, key=header.count, reverse=True)  # in data, commas are often text
    return sniffer.sniff(bare, _DELIMITERS).delimiter if cut.search(bare) else ","


def _cells(row: list[str]) -> list[str]:
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return [cell[1:] if cell[:1] == "'" and spreadsheet_text(cell[1:]) == cell else cell for cell in cells]
