"""The shapes in which JSON holds labels and splits, each as a plain table."""

import json
from pathlib import Path
from typing import Any

from gemd_plugin.adapters.image_index import ImageIndex
from gemd_plugin.adapters.names import splits_of
from gemd_plugin.data.tables import Table
from gemd_plugin.data.text import read_json, read_text
from gemd_plugin.errors import DataError

Record = dict[str, Any]


def read_json_table(path: Path, index: ImageIndex) -> Table:
    """A row's line is its place among the entries."""
    try:
        if path.suffix.lower() == ".jsonl":
            content = [json.loads(line) for line in read_text(path).split("\n") if line.strip()]
        else:
            content = read_json(path)
        records = _records(content, path, index)
    except DataError:
        raise
    except (LookupError, TypeError, ValueError, RecursionError) as error:
        raise DataError(f"{path} is not laid out as a list of images and their labels ({error!r}).") from error
    header = list(dict.fromkeys(key for record in records[:100] for key in record))
    rows = [[_text(record.get(key)) for key in header] for record in records]
    return Table(path, header, list(enumerate(rows, 1)))


def _text(value: Any) -> str:
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    return str(value).strip() if isinstance(value, str | int | float) else ""


def _records(content: Any, path: Path, index: ImageIndex) -> list[Record]:
    if isinstance(content, list):
        return [_record(entry) for entry in content]
    if not isinstance(content, dict):
        return []
    if "image_names" in content:
        return _chen_et_al(content, path)
    if "class_roots" in content:  # easyfsl
        records = []
        for name, root in zip(content["class_names"], content["class_roots"], strict=True):
            folder = index.folder(str(root), path)
            records += [{"path": file, "label": name} for file in (folder.images() if folder else [f"{root}/*.jpg"])]
        return records
    if {"images", "annotations", "categories"} <= content.keys():  # COCO, as iNaturalist uses it
        files = {image["id"]: image["file_name"] for image in content["images"]}
        names = {category["id"]: category["name"] for category in content["categories"]}
        pairs = dict.fromkeys((files[own["image_id"]], names[own["category_id"]]) for own in content["annotations"])
        return [{"path": file, "label": name} for file, name in pairs]
    if (splits := splits_of(content)) and 2 * len(splits) > len(content):
        return [own | {"split": split} for key, split in splits.items() for own in _records(content[key], path, index)]
    values = list(content.values())
    if any(index.find(key, path) for key in list(content)[:20]) and not all(type(own) is list for own in values):
        return [(own if isinstance(own, dict) else {"label": own}) | {"path": key} for key, own in content.items()]
    lists = {key: own for key, own in content.items() if isinstance(own, list) and own}
    if nested := [own for own in lists.values() if isinstance(own[0], dict | list)]:
        return _records(max(nested, key=len), path, index)
    if lists and Table(path, list(lists), []).usual("label")[0]:  # one list for each column
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    return [{"path": file, "label": name} for name, files in lists.items() for file in files]


def _record(entry: Any) -> Record:
    if isinstance(entry, dict):
        return entry
    return {str(place): cell for place, cell in enumerate(entry if isinstance(entry, list) else [entry], 1)}


def _chen_et_al(content: Record, path: Path) -> list[Record]:
    names, files, labels = content.get("label_names") or [], content["image_names"], content.get("image_labels")
    if not (isinstance(names, list) and isinstance(files, list) and isinstance(labels, list)):
        raise DataError(f"{path} must hold the lists label_names, image_names and image_labels.")
    if len(files) != len(labels):
        raise DataError(f"{path} has {len(files)} image_names but {len(labels)} image_labels.")
    for file, label in zip(files, labels, strict=True):
        if not isinstance(file, str) or (names and (type(label) is not int or not 0 <= label < len(names))):
            raise DataError(f"{path} pairs {file!r} with {label!r}, not a path with an index of label_names.")
    return [{"path": file, "label": names[own] if names else own} for file, own in zip(files, labels, strict=True)]
