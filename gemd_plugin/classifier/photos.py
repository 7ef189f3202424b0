"""The many ways to hand over photos and labels, as one kind of value."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from gemd_plugin.data.images import find_folders, find_images, load_image, read_image_file
from gemd_plugin.data.source import ImageId, ImageSet
from gemd_plugin.errors import DataError, a_few
from gemd_plugin.files import digest
from gemd_plugin.plugins import open_dataset

Label = str | int | float


class Photo(NamedTuple):
    """A photo that is read only when needed. `name` is its path as given, or its place in a list."""

    name: str
    read: Callable[[], bytes | Image.Image]

    def load(self) -> Image.Image:
        return load_image(self.read(), self.name)

    def key(self) -> str:
        """A hash of its content."""
        if isinstance(content := self.read(), bytes):
            return digest(content)
        picture = load_image(content, self.name)
        return digest(picture.size, picture.tobytes())


def file_photo(path: str) -> Photo:
    return Photo(path, partial(read_image_file, _located(path)))


def find_photos(photos: Any) -> Iterator[Photo]:
    """One path, folder, PIL image or encoded file, or any iterable of them. Folders are searched in depth."""
    for place, item in enumerate(_items(photos)):
        if _is_path(item) and os.path.isdir(_located(item)):  # noqa: PTH112 (a Path would take "" for ".")
            found = _below(os.fspath(item), frozenset())
            yield next(found, _unreadable(os.fspath(item), "holds no images"))
            yield from found
        else:
            yield _photo(item, place)


def labelled_photos(photos: Any, labels: Iterable[Label] | None) -> tuple[list[Photo], list[Label]]:
    """A folder with one sub-folder per class, or photos and as many labels."""
    if labels is None:
        if isinstance(photos, ImageSet):
            return _of_set(photos, "")
        if not _is_path(photos) or Path(_located(photos)).is_file():
            raise ValueError("Give a folder with one sub-folder per class, or photos and their labels.")
        images = open_dataset(photos, "all")
        _warn_of_loose_photos(Path(_located(photos)))
        return _of_set(images, os.fspath(photos))
    found = [_photo(item, place) for place, item in enumerate(_items(photos))]
    checked = plain_labels(labels)
    if len(found) != len(checked) or not found:
        raise ValueError(
            f"Got {len(found)} photo(s) and {len(checked)} label(s). Give one label for each photo, or a "
            "folder of class folders without labels."
        )
    return found, checked


def plain_labels(labels: Any) -> list[Label]:
    """Python's own strings or numbers, from a list, an array, a tensor or a data frame's column."""
    plain = [label.item() if getattr(label, "ndim", None) == 0 else label for label in _items(labels)]
    for label in plain:
        if not isinstance(label, str | int | float) or (isinstance(label, float) and not math.isfinite(label)):
            raise ValueError(f"A label must be a string or a finite number, not {label!r}.")
    if len({isinstance(label, str) for label in plain}) > 1:
        raise ValueError("The labels mix strings and numbers. Use one kind for all classes.")
    return plain


def _is_path(item: object) -> bool:
    return isinstance(item, str | os.PathLike)


def _located(path: Any) -> str:
    return os.path.expanduser(path)  # noqa: PTH111 (keeps the path as it was typed)


def _items(given: Any) -> Iterable[Any]:
    single = isinstance(given, str | bytes | os.PathLike | Image.Image) or not isinstance(given, Iterable)
    return [given] if single else given


def _photo(item: object, place: int) -> Photo:
    if isinstance(item, str | os.PathLike):
        return file_photo(os.fspath(item))
    if not isinstance(item, bytes | Image.Image):
        raise ValueError(
            f"Photo {place} is of type {type(item).__name__}. Give paths, PIL images or the bytes of image "
            "files; PIL.Image.fromarray converts an array."
        )
    return Photo(f"Photo {place}", lambda: item)


def _below(folder: str, ancestors: frozenset[str]) -> Iterator[Photo]:
    """A folder's photos, then its sub-folders'. One that cannot be listed becomes an unreadable photo."""
    if (real := os.path.realpath(_located(folder))) in ancestors:  # a link that loops
        return
    prefix = os.path.join(folder, "")  # noqa: PTH118 (keeps the path as it was typed)
    try:
        yield from (file_photo(prefix + path.name) for path in find_images(real))
        inner = find_folders(real)
    except OSError as error:
        yield _unreadable(folder, f"cannot be listed: {error.strerror}")
        return
    for path in inner:
        yield from _below(prefix + path.name, ancestors | {real})


def _unreadable(name: str, fault: str) -> Photo:
    def refuse() -> bytes:
        raise DataError(f"{name} {fault}.")

    return Photo(name, refuse)


def _of_set(images: ImageSet, folder: str) -> tuple[list[Photo], list[Label]]:
    ids = [ImageId(label, place) for label, size in enumerate(images.class_sizes) for place in range(size)]
    photos = [Photo(str(Path(folder, images.image_name(image))), partial(images.read, image)) for image in ids]
    return photos, [images.class_names[image.label] for image in ids]


def _warn_of_loose_photos(folder: Path) -> None:
    if folder.is_dir() and (loose := a_few(path.name for path in find_images(folder))):
        warnings.warn(f"These photos of {folder} lie in no class folder and are left out: {loose}.", stacklevel=4)
