"""What the columns of a Parquet file hold: images, plain values, or labels with class names."""

import json
import re
from pathlib import Path
from typing import Any

from gemd_plugin.data.images import is_image_file
from gemd_plugin.data.text import read_text
from gemd_plugin.data.walk import is_image_name
from gemd_plugin.errors import DataError


def image_columns(file: Any) -> list[str]:
    """Return the columns of a `ParquetFile` that the datasets library calls images, or whose first cells are images."""
    schema = file.schema_arrow
    declared = re.findall(rb'"([^"]+)": \{[^{}]*"_type": "Image"', (schema.metadata or {}).get(b"huggingface", b""))
    names = [field.name for field in schema if _holds_bytes(field.type)]
    return [name for name in names if name.encode() in declared or _starts_with_images(file, name)]


def plain_columns(schema: Any) -> list[str]:
    import pyarrow as pa

    return [field.name for field in schema if not _holds_bytes(field.type) and not pa.types.is_nested(field.type)]


def _holds_bytes(kind: Any) -> bool:
    """The datasets library stores an image as {"bytes": ..., "path": ...}, and other writers as plain bytes."""
    import pyarrow as pa

    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def _starts_with_images(file: Any, column: str) -> bool:
    first_rows = next(file.iter_batches(8, columns=[column]), None)
    for cell in first_rows.column(0).to_pylist() if first_rows else ():
        content, name = (cell["bytes"], cell.get("path")) if isinstance(cell, dict) else (cell, None)
        if is_image_name(name or "") or is_image_file(content or b""):
            return True
    return False


def class_names(schema: Any, path: Path) -> dict[str, list[str]]:
    """Return the class names of each column that has some. Older files have them only in the dataset's card."""
    try:
        if b"huggingface" in (schema.metadata or {}):
            features = json.loads(schema.metadata[b"huggingface"])["info"].get("features") or {}
            return {name: kind["names"] for name, kind in features.items() if "names" in kind}
        return _class_names_in_card(path)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise DataError(f"The class names of {path} cannot be read ({error!r}). Download it again.") from error


def _class_names_in_card(path: Path) -> dict[str, list[str]]:
    import yaml

    cards = [folder / "README.md" for folder in path.absolute().parents[:3] if (folder / "README.md").is_file()]
    front_matter = re.match(r"---\n(.*?)\n---", read_text(cards[0]), re.DOTALL) if cards else None
    try:
        info = yaml.safe_load(front_matter[1]).get("dataset_info", []) if front_matter else []
    except yaml.YAMLError as error:
        raise ValueError(f"{cards[0]} is not valid YAML") from error
    subsets = info if isinstance(info, list) else [info]
    names = {}
    for subset in subsets:
        if len(subsets) == 1 or subset.get("config_name") in path.parts:
            for feature in subset.get("features", []):
                if isinstance(feature.get("dtype"), dict) and "class_label" in feature["dtype"]:
                    listed = feature["dtype"]["class_label"]["names"]
                    in_order = listed if isinstance(listed, list) else [listed[key] for key in sorted(listed, key=int)]
                    names[feature["name"]] = list(map(str, in_order))
    return names
