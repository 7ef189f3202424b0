"""Turning the many ways in which JSON holds labels and splits into a plain table."""

import json
from pathlib import Path
from typing import Any

from gemd_plugin.adapters.names import splits_of
from gemd_plugin.adapters.tables import label_studio
from gemd_plugin.adapters.tables.image_index import ImageIndex
from gemd_plugin.data.tables import Table
from gemd_plugin.data.text import read_json, read_text
from gemd_plugin.errors import DataError

JsonObject = dict[str, Any]

_MAX_COLUMNS = 2_000


def read_json_table(path: Path, index: ImageIndex) -> Table:
    """Read a .json or .jsonl file. The line number of a row is its position among the entries, from 1."""
    try:
        if path.suffix.lower() == ".jsonl":
            content = [json.loads(line) for line in read_text(path).split("\n") if line.strip()]
        else:
            content = read_json(path)
        rows = _rows(content, path, index)
    except DataError:
        raise
    except (LookupError, TypeError, ValueError, RecursionError) as error:
        raise DataError(f"{path} is not laid out as a list of images and their labels ({error!r}).") from error
    return table_of_objects(path, rows)


def table_of_objects(path: Path, rows: list[JsonObject]) -> Table:
    header = list(dict.fromkeys(key for row in rows for key in row))[:_MAX_COLUMNS]
    cells = [[_cell_text(row.get(key)) for key in header] for row in rows]
    return Table(path, header, list(enumerate(cells, 1)))


def _cell_text(value: Any) -> str:
    """Several texts are written as Python writes a list, which is later refused as a label."""
    if isinstance(value, dict) and "choices" in value:  # Label Studio
        value = value["choices"]
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        return str(value)
    return str(value).strip() if isinstance(value, str | int | float) else ""


def _rows(content: Any, path: Path, index: ImageIndex) -> list[JsonObject]:
    """Return one object for each image, with the columns' names as its keys."""
    if label_studio.is_export(content):
        return label_studio.rows_of_tasks(content, path)
    if isinstance(content, list):
        return [_as_row(entry) for entry in content]
    if not isinstance(content, dict):
        return []
    if "image_names" in content:
        return _chen_et_al_rows(content, path)
    if "class_roots" in content:
        return _easyfsl_rows(content, path, index)
    if {"images", "annotations", "categories"} <= content.keys():
        return _coco_rows(content)

    rows = []
    splits = splits_of(content)
    if len(splits) > len(content) / 2:  # {"train": ..., "test": ...}
        for key, split in splits.items():
            rows += [row | {"split": split} for row in _rows(content[key], path, index)]
        return rows
    keys_are_images = any(index.find(key, path) for key in list(content)[:20])
    if keys_are_images and not all(isinstance(value, list) for value in content.values()):  # {"1.jpg": "cat"}
        for file, value in content.items():
            row = value if isinstance(value, dict) else {"label": value}
            rows.append(row | {"path": file})
        return rows

    lists = {key: value for key, value in content.items() if isinstance(value, list) and value}
    lists_of_rows = [items for items in lists.values() if isinstance(items[0], dict | list)]
    if lists_of_rows:  # {"version": 1, "data": [{"file": "1.jpg", "label": "cat"}]}
        return _rows(max(lists_of_rows, key=len), path, index)
    if lists and Table(path, list(lists), []).usual("label")[0]:  # {"files": ["1.jpg"], "labels": ["cat"]}
        return [dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True)]
    return [{"path": file, "label": name} for name, files in lists.items() for file in files]  # {"cat": ["1.jpg"]}


def _as_row(entry: Any) -> JsonObject:
    """The cells of a list get the columns "1", "2" and so on."""
    if isinstance(entry, dict):
        return entry
    cells = entry if isinstance(entry, list) else [entry]
    return {str(number): cell for number, cell in enumerate(cells, 1)}


def _chen_et_al_rows(content: JsonObject, path: Path) -> list[JsonObject]:
    names = content.get("label_names") or []
    files = content["image_names"]
    labels = content.get("image_labels")
    if not (isinstance(names, list) and isinstance(files, list) and isinstance(labels, list)):
        raise DataError(f"{path} must hold the lists label_names, image_names and image_labels.")
    if len(files) != len(labels):
        raise DataError(f"{path} has {len(files)} image_names but {len(labels)} image_labels.")
    rows = []
    for file, label in zip(files, labels, strict=True):
        is_index = type(label) is int and 0 <= label < len(names)
        if not isinstance(file, str) or (names and not is_index):
            raise DataError(f"{path} pairs {file!r} with {label!r}. It must pair a path with an index of label_names.")
        rows.append({"path": file, "label": names[label] if names else label})
    return rows


def _easyfsl_rows(content: JsonObject, path: Path, index: ImageIndex) -> list[JsonObject]:
    rows = []
    for name, root in zip(content["class_names"], content["class_roots"], strict=True):
        folder = index.find_folder(str(root), path)
        files = folder.images() if folder else [f"{root}/*.jpg"]  # this row gets the error for a missing image
        rows += [{"path": file, "label": name} for file in files]
    return rows


def _coco_rows(content: JsonObject) -> list[JsonObject]:
    """Read COCO's annotations, as iNaturalist uses them. Several boxes of one class in an image give one row."""
    files = {image["id"]: image["file_name"] for image in content["images"]}
    names = {category["id"]: category["name"] for category in content["categories"]}
    pairs = [(files[box["image_id"]], names[box["category_id"]]) for box in content["annotations"]]
    return [{"path": file, "label": name} for file, name in dict.fromkeys(pairs)]
