"""Label Studio's exports of a classification project: JSON, JSON-MIN and CSV."""

import re
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from gemd_plugin.adapters.tables.image_index import ImageIndex
from gemd_plugin.data.tables import Table, column_key
from gemd_plugin.data.walk import is_image_name
from gemd_plugin.errors import DataError

_MARKS = ("annotationid", "annotator", "leadtime")  # every export has these columns, here as `column_key` spells them
_BOOKKEEPING = {*_MARKS, "id", "createdat", "updatedat", "agreement", "state"}
_UPLOAD = re.compile(r".*/upload/(?:\d+/)?([^/]+)")
_LOCAL_FILE = re.compile(r".*/local-files/\?d=(.+)")


def is_export(content: Any) -> bool:
    """Whether this is the content of a full JSON export."""
    tasks = [task for task in content if isinstance(task, dict)] if isinstance(content, list) else []
    return any(isinstance(task.get("data"), dict) and "annotations" in task for task in tasks)


def rows_of_tasks(tasks: list[dict[str, Any]], path: Path) -> list[dict[str, Any]]:
    """Flatten a full export to the form of the other two: a row for each annotation, and a column for each question.

    Of a task's own data only the images are kept, so that a label that was imported never replaces the answer.
    """
    rows = []
    for task in tasks:
        texts = {key: value for key, value in task["data"].items() if isinstance(value, str)}
        images = {key: text for key, text in texts.items() if is_image_name(text) or text.startswith(("/", "http"))}
        for annotation in task.get("annotations") or ():
            answers = {}
            for result in [] if annotation.get("was_cancelled") else annotation["result"]:
                if result["type"] == "choices":
                    answers[result["from_name"]] = result["value"]["choices"]
            if answers:
                rows.append({**images, **answers, **dict.fromkeys(_MARKS, 1)})
    if not rows:
        raise DataError(f"{path} is from Label Studio, but no task has a choice. Export an image classification.")
    return rows


def tidy(table: Table, index: ImageIndex) -> Table:
    """If `table` is such an export, drop its bookkeeping and its unanswered tasks, and turn addresses into files.

    Annotations that agree become one row. Those that disagree stay two rows, which makes both of them bad rows.
    """
    keys = [column_key(name) for name in table.header]
    if not set(_MARKS) <= set(keys):
        return table
    kept = [column for column, key in enumerate(keys) if key not in _BOOKKEEPING]
    annotations = table.column(keys.index("annotationid"))
    lines: dict[tuple[str, ...], int] = {}
    for (line, _), annotation, *cells in zip(table.rows, annotations, *map(table.column, kept), strict=True):
        if annotation:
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
