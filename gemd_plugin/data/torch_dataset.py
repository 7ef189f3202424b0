"""Any labelled torch Dataset as an image set."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import Subset

from gemd_plugin.data.images import array_picture, read_image_file, white_of
from gemd_plugin.data.source import ImageId, ImageSet
from gemd_plugin.errors import DataError

_PROBES = 16  # items that are loaded to check listed labels and to learn the pixels' range


class _TorchSet(ImageSet):
    unsplit, layout = True, "a torch Dataset"

    def __init__(self, dataset: Any, name: str, split: str) -> None:
        self.dataset, self.name, self.split = dataset, name, split
        count = len(dataset)
        probes = {index: self._item(index) for index in range(0, count, max(1, count // _PROBES))}
        labels = _listed_labels(dataset)
        if labels is None or any(labels[index] != label for index, (_, label) in probes.items()):
            labels = [self._item(index)[1] for index in range(count)]
        members: dict[int | str, list[int]] = {}
        for index, label in enumerate(labels):
            members.setdefault(label, []).append(index)
        order = sorted(members, key=lambda label: (isinstance(label, str), label))
        self.class_names, self._labels = list(map(str, _named(dataset, order))), order
        self._members = [members[label] for label in order]
        self.class_sizes = [len(own) for own in self._members]
        self._white = white_of(image for image, _ in probes.values() if isinstance(image, Tensor | np.ndarray))

    def _item(self, index: int) -> tuple[Any, int | str]:
        item = self.dataset[index]
        if isinstance(item, Mapping):
            item = (item.get("image", item.get("img")), item.get("label"))
        if not isinstance(item, tuple | list) or len(item) < 2 or (label := _label(item[1])) is None:
            raise DataError(f"{self.name}[{index}] is not an (image, label) pair with an integer or text label.")
        return item[0], label

    def pairs(self) -> list[tuple[ImageId, int | str]]:
        whole = self.dataset
        while isinstance(whole, Subset):
            whole = whole.dataset
        labels = _named(whole, self._labels)
        ids = sorted(self.ids(), key=lambda image: self._members[image.label][image.position])
        return [(image, labels[image.label]) for image in ids]

    def image_name(self, image: ImageId) -> str:
        return f"{self.name}[{self._members[image.label][image.position]}]"

    def read(self, image: ImageId) -> bytes | Image.Image:
        content = self._item(self._members[image.label][image.position])[0]
        if isinstance(content, str | os.PathLike):
            return read_image_file(content)
        if isinstance(content, Tensor | np.ndarray):
            return array_picture(content, self.image_name(image), self._white)
        if not isinstance(content, bytes | Image.Image):
            raise DataError(f"{self.image_name(image)} holds a {type(content).__name__}, not an image.")
        return content

    def path(self, image: ImageId) -> Path | None:
        dataset, index = self.dataset, self._members[image.label][image.position]
        while isinstance(dataset, Subset):
            index, dataset = dataset.indices[index], dataset.dataset
        samples = getattr(dataset, "samples", dataset)  # as ImageFolder lists them
        file = samples[index] if isinstance(samples, list) and len(samples) == len(dataset) else None
        file = file[0] if isinstance(file, tuple | list) else None
        return Path(file).absolute() if isinstance(file, str | os.PathLike) else None


def _label(value: Any) -> int | str | None:
    if isinstance(value, Tensor | np.ndarray | np.generic) and np.prod(value.shape) == 1:
        value = value.item()
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    return value if isinstance(value, str) else None


def _named(dataset: Any, labels: list[Any]) -> list[int | str]:
    """The labels' names, where the dataset has `classes` as torchvision's do."""
    names = getattr(dataset, "classes", None) if _keeps_labels(dataset) else None
    if isinstance(names, list) and all(label in range(len(names)) for label in labels):
        return [str(names[label]) for label in labels]
    return labels


def _keeps_labels(dataset: Any) -> bool:
    return getattr(dataset, "target_transform", None) is None


def _listed_labels(dataset: Any) -> list[Any] | None:
    """The labels, where the dataset lists them as torchvision's and learn2learn's do; no image is loaded."""
    if isinstance(dataset, Subset):
        whole = _listed_labels(dataset.dataset)
        return None if whole is None else [whole[index] for index in dataset.indices]
    for attribute in ("indices_to_labels", "targets", "labels", "_labels", "y") if _keeps_labels(dataset) else ():
        listed = getattr(dataset, attribute, None)
        if isinstance(listed, list | tuple | dict | Tensor | np.ndarray) and len(listed) == len(dataset):
            values = map(listed.get, range(len(listed))) if isinstance(listed, dict) else listed
            labels = [_label(value) for value in values]
            return None if None in labels else labels
    return None


def from_torch_dataset(dataset: Any, name: str | None = None, split: str = "test") -> ImageSet:
    """A map-style dataset of (image, label) pairs, whose transform must neither normalise nor be random.

    An image is a PIL image, a path, encoded bytes, or a tensor or array with values from 0 to 1 or to 255.
    `name` and `split` label the results and seed the episodes; they select nothing.
    """
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and len(dataset)):
        raise ValueError(f"A dataset needs a length above 0 and indexing, unlike this {type(dataset).__name__}.")
    return _TorchSet(dataset, name or type(dataset).__name__, split)
