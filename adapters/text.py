"""Reading JSON and CSV files that people may have edited by hand."""

import codecs
import csv
import io
import json
from collections import Counter
from pathlib import Path
from typing import Any

from gemd_plugin.errors import DataError

_MAX_BYTES = 512 * 2**20


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with a byte-order mark, with any kind of line ending."""
    if not path.is_file():
        raise DataError(f"{path} {'is not a file' if path.exists() else 'does not exist'}.")
    if path.stat().st_size > _MAX_BYTES:
        raise DataError(f"{path} is too large for a list of names: the limit is {_MAX_BYTES >> 20} MiB.")
    content = path.read_bytes()
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text (see byte {error.start}). Save it as UTF-8.") from error
    if "\0" in text:
        raise DataError(f"{path} is not UTF-8 text: it holds zero bytes. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json_object(path: Path) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(mapping := dict(pairs)) < len(pairs):
            raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is repeated")
        return mapping

    text = read_text(path)
    try:
        content = json.loads(text, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not valid JSON: {error}. Mend or replace it.") from error
    if not isinstance(content, dict):
        raise DataError(f"{path} must hold a JSON object ({{...}}), not a {type(content).__name__}.")
    return content


def read_columns(path: Path, names: tuple[str, ...]) -> list[tuple[str, ...]]:
    """The named columns of a CSV file with a header. Commas, semicolons or tabs; blank rows are skipped."""
    text = read_text(path)
    if text.lower().startswith("sep="):  # Excel's hint, blanked so that line numbers stay true
        text = "\n" + text.partition("\n")[2]
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
    except csv.Error as error:
        raise DataError(f"{path}, line {reader.line_num}, is not valid CSV: {error}.") from error
    header = [cell.lower() for cell in rows[0][1]] if rows else []
    if any(header.count(name) != 1 for name in names):
        raise DataError(f"{path} must start with a header that names the columns {' and '.join(names)}, once each.")
    columns = [header.index(name) for name in names]
    for line, row in rows[1:]:
        if any(row[len(header) :]):
            raise DataError(
                f"{path}, line {line}, has more cells than the header. Quote names that hold {delimiter!r}."
            )
        for name, column in zip(names, columns, strict=True):
            if column >= len(row) or not row[column]:
                raise DataError(f"{path}, line {line}, has no {name}.")
    return [tuple(row[column] for column in columns) for _, row in rows[1:]]
