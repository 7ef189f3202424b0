"""Any labelled torch Dataset as an image set."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import Subset

from gemd_plugin.data.class_names import one_spelling
from gemd_plugin.data.images import array_picture, read_image_file, white_of
from gemd_plugin.data.source import ImageId, ImageSet
from gemd_plugin.errors import DataError

_SAMPLED_ITEMS = 16  # these are loaded to check the listed labels and to learn the range of the pixels
_LABEL_ATTRIBUTES = ("indices_to_labels", "targets", "labels", "_labels", "y")  # of learn2learn and torchvision


class _TorchSet(ImageSet):
    unsplit = True
    layout = "a torch Dataset"

    def __init__(self, dataset: Any, name: str, split: str) -> None:
        self.dataset, self.name, self.split = dataset, name, split
        count = len(dataset)
        sample = {index: self._item(index) for index in range(0, count, max(1, count // _SAMPLED_ITEMS))}
        self._white = white_of(image for image, _ in sample.values() if isinstance(image, Tensor | np.ndarray))

        labels = _listed_labels(dataset)
        if labels is None or any(labels[index] != label for index, (_, label) in sample.items()):
            labels = [self._item(index)[1] for index in range(count)]  # slow, since it loads every image
        spellings = one_spelling([label for label in labels if isinstance(label, str)], name)
        indices: dict[int | str, list[int]] = {}
        for index, label in enumerate(labels):
            indices.setdefault(spellings.get(label, label), []).append(index)
        self._labels = sorted(indices, key=lambda label: (isinstance(label, str), label))  # numbers before texts
        self._indices = [indices[label] for label in self._labels]
        self.class_names = [str(name) for name in _class_names(dataset, self._labels)]
        self.class_sizes = [len(class_indices) for class_indices in self._indices]

    def _index(self, image: ImageId) -> int:
        return self._indices[image.label][image.position]

    def _item(self, index: int) -> tuple[Any, int | str]:
        item = self.dataset[index]
        if isinstance(item, Mapping):
            item = (item.get("image", item.get("img")), item.get("label"))
        label = _plain_label(item[1]) if isinstance(item, tuple | list) and len(item) >= 2 else None
        if label is None:
            raise DataError(f"{self.name}[{index}] is not an (image, label) pair with an integer or text label.")
        return item[0], label

    def pairs(self) -> list[tuple[ImageId, int | str]]:
        whole = self.dataset
        while isinstance(whole, Subset):
            whole = whole.dataset
        names = _class_names(whole, self._labels)
        return [(image, names[image.label]) for image in sorted(self.ids(), key=self._index)]

    def image_name(self, image: ImageId) -> str:
        return f"{self.name}[{self._index(image)}]"

    def read(self, image: ImageId) -> bytes | Image.Image:
        content, _ = self._item(self._index(image))
        if isinstance(content, str | os.PathLike):
            return read_image_file(content)
        if isinstance(content, Tensor | np.ndarray):
            return array_picture(content, self.image_name(image), self._white)
        if not isinstance(content, bytes | Image.Image):
            raise DataError(f"{self.image_name(image)} holds a {type(content).__name__}, not an image.")
        return content

    def path(self, image: ImageId) -> Path | None:
        dataset, index = self.dataset, self._index(image)
        while isinstance(dataset, Subset):
            index = dataset.indices[index]
            dataset = dataset.dataset
        samples = getattr(dataset, "samples", dataset)  # ImageFolder keeps a list of (path, label) under this name
        if not isinstance(samples, list) or len(samples) != len(dataset):
            return None
        sample = samples[index]
        if isinstance(sample, tuple | list) and isinstance(sample[0], str | os.PathLike):
            return Path(sample[0]).absolute()
        return None


def _plain_label(value: Any) -> int | str | None:
    """Return the label as an int or a text, or `None` if it is neither."""
    if isinstance(value, Tensor | np.ndarray | np.generic) and np.prod(value.shape) == 1:
        value = value.item()
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    return value if isinstance(value, str) else None


def _class_names(dataset: Any, labels: list[Any]) -> list[int | str]:
    """Look the labels up in `dataset.classes`, as torchvision's datasets allow. Otherwise they stay as they are."""
    names = None if _transforms_labels(dataset) else getattr(dataset, "classes", None)
    if isinstance(names, list) and all(label in range(len(names)) for label in labels):
        return [str(names[label]) for label in labels]
    return labels


def _transforms_labels(dataset: Any) -> bool:
    return getattr(dataset, "target_transform", None) is not None


def _listed_labels(dataset: Any) -> list[Any] | None:
    """Get all labels without loading an image, or return `None` if the dataset keeps no list of them."""
    if isinstance(dataset, Subset):
        whole = _listed_labels(dataset.dataset)
        return None if whole is None else [whole[index] for index in dataset.indices]
    if _transforms_labels(dataset):
        return None
    for attribute in _LABEL_ATTRIBUTES:
        listed = getattr(dataset, attribute, None)
        if isinstance(listed, list | tuple | dict | Tensor | np.ndarray) and len(listed) == len(dataset):
            values = map(listed.get, range(len(listed))) if isinstance(listed, dict) else listed
            labels = [_plain_label(value) for value in values]
            return None if None in labels else labels
    return None


def from_torch_dataset(dataset: Any, name: str | None = None, split: str = "test") -> ImageSet:
    """Wrap a map-style dataset of (image, label) pairs. Its transform must neither normalise nor be random.

    An image is a PIL image, a path, the bytes of a file, or a tensor or array with values from 0 to 1 or to 255.
    `name` and `split` appear in the results and seed the episodes. They do not select any images.
    """
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and len(dataset)):
        raise ValueError(f"A dataset needs a length above 0 and indexing, unlike this {type(dataset).__name__}.")
    return _TorchSet(dataset, name or type(dataset).__name__, split)
