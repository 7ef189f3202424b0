"""miniImageNet, tieredImageNet and FC100, in the pickles that learn2learn downloads."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from gemd_plugin.adapters.names import split_of
from gemd_plugin.adapters.request import Request
from gemd_plugin.adapters.splits import nonempty_splits, refuse_split_file, select_classes
from gemd_plugin.adapters.unpickle import as_text, read_pickle
from gemd_plugin.data.source import ImageId, ImageSet
from gemd_plugin.errors import DataError

# Each dataset has one file for each split. The group matches the split's name.
_FILE_NAMES = {
    "mini-imagenet": r"mini-imagenet-cache-(\w+)\.pkl",
    "tiered-imagenet": r"(\w+)_labels\.pkl",
    "fc100": r"FC100_(\w+)\.pickle",
}


class PickledSet(ImageSet):
    """A split that is held in memory. Each image is a uint8 array [H, W, 3], or the bytes of an image file."""

    layout = "pickles"
    thread_safe = True

    def __init__(self, name: str, split: str, pictures: Mapping[str, Sequence[np.ndarray | bytes]]) -> None:
        self.name, self.split = name, split
        self.class_names = list(pictures)
        self.class_sizes = [len(class_pictures) for class_pictures in pictures.values()]
        self._pictures = list(pictures.values())

    def read(self, image: ImageId) -> bytes | Image.Image:
        picture = self._pictures[image.label][image.position]
        return picture if isinstance(picture, bytes) else Image.fromarray(picture)


def read(request: Request) -> PickledSet | None:
    for place in request.places():
        if found := _find_pickles(place):
            refuse_split_file(place, request.split_file)
            return _open_pickles(place, *found, request.split)
    return None


def _find_pickles(location: Path) -> tuple[str, dict[str, Path]] | None:
    """Return the dataset's name and the file of each split. `location` is their folder, or one of the files."""
    folder = location if location.is_dir() else location.parent
    datasets: dict[str, dict[str, Path]] = {}
    for path in sorted(folder.glob("*.p*")):
        for dataset, pattern in _FILE_NAMES.items():
            match = re.fullmatch(pattern, path.name)
            split = split_of(match[1]) if match else None
            if split:
                datasets.setdefault(dataset, {})[split] = path
    if not location.is_dir():
        datasets = {dataset: files for dataset, files in datasets.items() if location in files.values()}
    if len(datasets) > 1:
        raise DataError(f"{location} holds {' and '.join(datasets)}. Give any one pickle of the dataset you mean.")
    return next(iter(datasets.items()), None)


def _open_pickles(location: Path, dataset: str, files: Mapping[str, Path], split: str) -> PickledSet:
    """Open one split. The labels of the other splits are read too, to check that no class is in two of them."""
    class_names, pictures = {}, {}
    for file_split, path in files.items():
        with_images = split in (file_split, "all")
        try:
            class_names[file_split], split_pictures = _read_split(dataset, path, file_split, with_images)
        except DataError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            fault = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise DataError(f"{path} is not laid out as {dataset} is: {fault}. Download it again.") from error
        pictures.update(split_pictures)
    selected = select_classes(class_names, split, location)
    images = PickledSet(dataset, split, {name: pictures[name] for name in selected})
    images.splits = nonempty_splits(class_names)
    return images


def _read_split(dataset: str, path: Path, split: str, with_images: bool) -> tuple[list[str], dict[str, list[Any]]]:
    """Return the class names of one file and, if `with_images`, the pictures of each class."""
    content = read_pickle(path)
    if dataset == "mini-imagenet":
        class_rows, images = content["class_dict"], content["image_data"]
    else:
        is_tiered = dataset == "tiered-imagenet"
        labels = content["label_specific" if is_tiered else "labels"]
        prefix = f"{split}-" if is_tiered else ""  # tieredImageNet numbers the classes of each split from 0
        class_rows = _rows_by_class(labels, content.get("label_specific_str"), prefix)
        if not with_images:
            return list(class_rows), {}
        if is_tiered:
            images = read_pickle(path.with_name(path.name.replace("_labels", "_images_png")))
        else:
            images = content["data"]
        if len(images) != len(labels):
            raise ValueError(f"it has {len(labels)} labels for {len(images)} images")

    all_rows = [int(row) for rows in class_rows.values() for row in rows]
    if len(set(all_rows)) < len(all_rows) or min(all_rows) < 0 or max(all_rows) >= len(images):
        raise ValueError("its classes list an image twice, or an image that the file does not hold")
    pictures = {}
    if with_images:
        for name, rows in class_rows.items():
            pictures[name] = [_checked_picture(images[row]) for row in rows]
    return sorted(class_rows), pictures


def _rows_by_class(labels: Sequence[int], names: Sequence[object] | None, prefix: str) -> dict[str, list[int]]:
    """A class is named by its number too, because the `names` of tieredImageNet are not unique."""
    rows_by_label: dict[int, list[int]] = {}
    for row, label in enumerate(labels):
        rows_by_label.setdefault(int(label), []).append(row)
    if names is None:
        return {f"{prefix}{label}": rows for label, rows in rows_by_label.items()}
    return {f"{prefix}{label} {as_text(names[label])}": rows for label, rows in rows_by_label.items()}


def _checked_picture(image: Any) -> np.ndarray | bytes:
    if isinstance(image, bytes):
        return image
    if image.dtype == np.uint8 and image.ndim == 3 and image.shape[2] == 3:
        return image
    if image.dtype == np.uint8 and image.shape[1:] in ((), (1,)):  # a PNG file, as OpenCV's imencode returns it
        return image.tobytes()
    raise ValueError(f"an image is {image.dtype} {list(image.shape)}, not uint8 [height, width, 3]")
