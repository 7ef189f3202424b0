"""Label Studio's exports of a classification project: JSON, JSON-MIN and CSV."""

import re
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from gemd_plugin.adapters.tables.image_index import ImageIndex
from gemd_plugin.data.tables import Table
from gemd_plugin.errors import DataError

_BOOKKEEPING = {"id", "annotation_id", "annotator", "lead_time", "created_at", "updated_at", "agreement", "state"}
_UPLOAD = re.compile(r".*/upload/(?:\d+/)?([^/]+)")
_LOCAL_FILE = re.compile(r".*/local-files/\?d=(.+)")


def is_export(content: Any) -> bool:
    """Whether this is the content of a full JSON export."""
    first = content[0] if isinstance(content, list) and content else None
    return isinstance(first, dict) and isinstance(first.get("data"), dict) and "annotations" in first


def rows_of_tasks(tasks: list[dict[str, Any]], path: Path) -> list[dict[str, Any]]:
    """Flatten a full export to the form of the other two: a row for each annotation, and a column for each question."""
    rows = []
    for task in tasks:
        for annotation in task["annotations"]:
            answers = {}
            for result in [] if annotation.get("was_cancelled") else annotation["result"]:
                if result["type"] == "choices":
                    answers[result["from_name"]] = result["value"]["choices"]
            if answers:
                rows.append({**task["data"], **answers, "annotation_id": annotation.get("id"), "annotator": ""})
    if not rows:
        raise DataError(f"{path} is from Label Studio, but no task has a choice. Export an image classification.")
    return rows


def tidy(table: Table, index: ImageIndex) -> Table:
    """If `table` is such an export, drop its bookkeeping and its unanswered tasks, and turn addresses into files.

    Annotations that agree become one row. Those that disagree stay two rows, which makes both of them bad rows.
    """
    if not {"annotation_id", "annotator"} <= set(table.header):
        return table
    kept = [column for column, name in enumerate(table.header) if name not in _BOOKKEEPING]
    is_answered = table.column(table.header.index("annotation_id"))
    lines: dict[tuple[str, ...], int] = {}
    for (line, _), answered, *cells in zip(table.rows, is_answered, *map(table.column, kept), strict=True):
        if answered or not any(is_answered):
            lines.setdefault(tuple(_plain_cell(cell, table.path, index) for cell in cells), line)
    header = [table.header[column] for column in kept]
    return Table(table.path, header, [(line, list(cells)) for cells, line in lines.items()])


def _plain_cell(cell: str, table: Path, index: ImageIndex) -> str:
    if local := _LOCAL_FILE.fullmatch(cell):
        return unquote(local[1])
    if upload := _UPLOAD.fullmatch(cell):  # an upload's name starts with eight random digits, which the original lacks
        name = unquote(upload[1])
        return name if index.find(name, table) else re.sub(r"^[0-9a-f]{8}-", "", name)
    if cell.startswith(("http://", "https://")):
        return unquote(PurePosixPath(cell.partition("?")[0]).as_posix())
    return cell.removeprefix('{"choices":').removesuffix("}").strip() if cell.startswith('{"choices":') else cell
