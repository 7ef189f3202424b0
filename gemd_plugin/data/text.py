"""Reading text and JSON files that people may have edited by hand."""

import json
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

from gemd_plugin.errors import DataError, DataWarning

_MAX_BYTES = 512 * 2**20


def read_text(path: Path) -> str:
    """Read UTF-8, UTF-16 with a byte-order mark, or Excel's Windows-1252. All line endings become line feeds."""
    from bs4 import UnicodeDammit  # slow to import

    if not path.is_file():
        raise DataError(f"{path} {'is not a file' if path.exists() else 'does not exist'}.")
    if path.stat().st_size > _MAX_BYTES:
        raise DataError(f"{path} is too large for a list of names: the limit is {_MAX_BYTES >> 20} MiB.")
    content = path.read_bytes()
    if not content:
        return ""
    decoded = UnicodeDammit(content, user_encodings=["utf-8", "cp1252"])  # no standard codec reads all three
    text = decoded.unicode_markup or ""
    encoding = decoded.original_encoding or "utf-8"
    if "\0" in text:
        raise DataError(f"{path} is not UTF-8 text: it holds zero bytes. Save it as UTF-8.")
    if not encoding.startswith("utf"):
        warnings.warn(
            f"{path} is not UTF-8 and was read as {encoding}. If names look wrong, save it as UTF-8.",
            DataWarning,
            stacklevel=2,
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> Any:
    text = read_text(path)
    try:
        return json.loads(text, object_pairs_hook=_without_repeated_keys)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not valid JSON: {error}. Mend or replace it.") from error


def read_json_object(path: Path) -> dict[str, Any]:
    content = read_json(path)
    if not isinstance(content, dict):
        raise DataError(f"{path} must hold a JSON object ({{...}}), not a {type(content).__name__}.")
    return content


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """By default, `json` keeps the last value of a repeated key and drops the others in silence."""
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        key, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"the key {key!r} is repeated")
    return mapping
