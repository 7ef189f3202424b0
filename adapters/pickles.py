"""miniImageNet, tieredImageNet and FC100 in the pickles that learn2learn downloads."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from gemd_plugin.adapters.names import split_of
from gemd_plugin.adapters.splits import filled_splits, select_classes
from gemd_plugin.adapters.unpickle import as_text, read_pickle
from gemd_plugin.data.source import ImageId, ImageSet
from gemd_plugin.errors import DataError

_FILE_NAMES = {
    "mini-imagenet": r"mini-imagenet-cache-(\w+)\.pkl",
    "tiered-imagenet": r"(\w+)_labels\.pkl",
    "fc100": r"FC100_(\w+)\.pickle",
}


class PickledSet(ImageSet):
    """Held in memory: each image is an array [H, W, 3] of bytes, or an encoded file."""

    layout = "pickles"

    def __init__(self, name: str, split: str, pictures: Mapping[str, Sequence[np.ndarray | bytes]]) -> None:
        self.name, self.split, self.class_names = name, split, list(pictures)
        self._pictures = list(pictures.values())
        self.class_sizes = [len(own) for own in self._pictures]

    def read(self, image: ImageId) -> bytes | Image.Image:
        picture = self._pictures[image.label][image.position]
        return picture if isinstance(picture, bytes) else Image.fromarray(picture)


def find_pickles(location: Path) -> tuple[str, dict[str, Path]] | None:
    """The dataset in a folder, or the one that a pickle belongs to: its name and each split's file."""
    found: dict[str, dict[str, Path]] = {}
    for path in sorted((location if location.is_dir() else location.parent).glob("*.p*")):
        for name, pattern in _FILE_NAMES.items():
            if (match := re.fullmatch(pattern, path.name)) and (split := split_of(match[1])):
                found.setdefault(name, {})[split] = path
    if not location.is_dir():
        found = {name: files for name, files in found.items() if location in files.values()}
    if len(found) > 1:
        raise DataError(f"{location} holds {' and '.join(found)}. Give any one pickle of the dataset you mean.")
    return next(iter(found.items()), None)


def open_pickles(location: Path, name: str, files: Mapping[str, Path], split: str) -> PickledSet:
    """Every split's labels are read, to check that none shares a class; only one's images are kept."""
    classes, pictures = {}, {}
    for part, path in files.items():
        try:
            classes[part], own = _read_split(name, path, part, with_images=split in (part, "all"))
        except DataError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            fault = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise DataError(f"{path} is not laid out as {name} is: {fault}. Download it again.") from error
        pictures.update(own)
    images = PickledSet(name, split, {key: pictures[key] for key in select_classes(classes, split, location)})
    images.splits = filled_splits(classes)
    return images


def _read_split(name: str, path: Path, part: str, with_images: bool) -> tuple[list[str], dict[str, list[Any]]]:
    content = read_pickle(path)
    if name == "mini-imagenet":
        members, images = content["class_dict"], content["image_data"]
    else:
        labels = content["labels" if name == "fc100" else "label_specific"]
        members = _members(labels, content.get("label_specific_str"), "" if name == "fc100" else f"{part}-")
        if not with_images:
            return list(members), {}
        encoded = path.with_name(path.name.replace("_labels", "_images_png"))
        images = content["data"] if name == "fc100" else read_pickle(encoded)
        if len(images) != len(labels):
            raise ValueError(f"it has {len(labels)} labels for {len(images)} images")
    rows = [int(row) for own in members.values() for row in own]
    if len(set(rows)) < len(rows) or not 0 <= min(rows) <= max(rows) < len(images):
        raise ValueError("its classes name an image twice, or one that it does not hold")
    kept = members if with_images else {}
    return sorted(members), {key: [_picture(images[row]) for row in own] for key, own in kept.items()}


def _members(labels: Sequence[int], names: Sequence[object] | None, prefix: str) -> dict[str, list[int]]:
    """Class names to rows. tieredImageNet numbers each split from 0, and names need not be unique."""
    rows: dict[int, list[int]] = {}
    for row, label in enumerate(labels):
        rows.setdefault(int(label), []).append(row)
    words = {label: "" if names is None else f" {as_text(names[label])}" for label in rows}
    return {f"{prefix}{label}{words[label]}": own for label, own in rows.items()}


def _picture(image: Any) -> np.ndarray | bytes:
    if isinstance(image, bytes):
        return image
    if image.dtype == np.uint8 and image.ndim == 3 and image.shape[2] == 3:
        return image
    if image.dtype == np.uint8 and image.shape[1:] in ((), (1,)):  # a PNG file, as OpenCV returns it
        return image.tobytes()
    raise ValueError(f"an image is {image.dtype} {list(image.shape)}, not uint8 [height, width, 3]")
