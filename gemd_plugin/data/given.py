"""The many ways to hand over photos, as one kind of value."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from PIL import Image
from scipy.sparse import issparse
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from gemd_plugin.data.images import MAX_FILE_BYTES, array_picture, read_image_file, white_of
from gemd_plugin.data.photo import Content, Photo
from gemd_plugin.data.walk import find_photo_files
from gemd_plugin.errors import DataError, a_few
from gemd_plugin.files import user_path

_SINGLE = (Photo, str, os.PathLike, bytes, bytearray, memoryview, Image.Image)


def file_photo(path: str) -> Photo:
    return Photo(path, partial(read_image_file, user_path(path) if path.startswith("~") else path))


def as_photo(item: Any, name: str = "The photo") -> Photo:
    """A path, an open file, a file's bytes, a PIL image, or pixels as an array or a tensor."""
    if isinstance(item, Photo):
        return item
    if isinstance(item, str | os.PathLike):
        return file_photo(os.fspath(item))
    if _is_file(item):
        own = getattr(item, "name", None)
        name = own if isinstance(own, str) else name
        item = _whole_file(item, name)
    if not isinstance(item, (*_SINGLE, np.ndarray, Tensor)):
        found = item if item is None or isinstance(item, float) else f"of {type(item)}"
        raise ValueError(f"{name} is {found}. Give paths, open files, bytes, PIL images, arrays or tensors.")
    return Photo(name, partial(_content, item, name))


def find_photos(given: Any, count: int | None = None) -> Iterator[Photo]:
    """`listed_photos`, with each folder among them searched in depth."""
    for item in _items(given, count):
        if isinstance(item, str) and item and user_path(item).is_dir():
            found = (_unreadable(path, fault) if fault else file_photo(path) for path, fault in find_photo_files(item))
            yield next(found, _unreadable(item, "holds no images"))
            yield from found
        else:
            yield as_photo(item)


def listed_photos(given: Any, count: int | None = None) -> list[Photo]:
    """One photo, or those of an iterable, a stack of pixels, a data frame's column or a torch Dataset, in order.

    `count` is how many are expected, which tells three grey pictures [3, H, W] from one in colour.
    """
    return [as_photo(item) for item in _items(given, count)]


def _items(given: Any, count: int | None) -> Iterator[str | Photo]:
    """Paths, and photos that are named by their place."""
    for place, item in enumerate(_unpacked(given, count)):
        yield os.fspath(item) if isinstance(item, str | os.PathLike) else as_photo(item, f"Photo {place}")


def _unpacked(given: Any, count: int | None) -> Iterable[Any]:
    if isinstance(given, IterableDataset):
        return map(_image_of, given)
    if isinstance(given, Dataset):
        return (Photo(f"Photo {place}", partial(_dataset_content, given, place)) for place in range(len(given)))  # type: ignore[arg-type]
    if hasattr(given, "columns") and hasattr(given, "__array__"):
        if len(given.columns) != 1:
            raise ValueError(f"Give the one column that holds the photos, not all of {a_few(given.columns)}.")
        given = np.asarray(given)
    if isinstance(given, np.ndarray) and given.dtype.kind in "OUS":
        return given.ravel().tolist() if given.size == max(given.shape, default=1) else given
    if isinstance(given, np.ndarray | Tensor):
        return _pictures(given, count)
    if issparse(given):
        raise ValueError("A sparse matrix holds no photos. Give paths, images or a dense stack of pixels.")
    if isinstance(given, Iterable) and not isinstance(given, _SINGLE) and not _is_file(given):
        return (item[0] if isinstance(item, list) and len(item) == 1 else item for item in given)
    return [given]


def _is_file(item: Any) -> bool:
    return callable(getattr(item, "read", None))


def _pictures(pixels: Any, count: int | None) -> Iterable[Any]:
    """Pixels [H, W], [C, H, W] or [H, W, C] are one picture. Anything else is a stack along its first axis."""
    if pixels.ndim == 2 and count in (None, 1):
        return [pixels]
    if pixels.ndim not in (3, 4):
        raise ValueError(
            f"An array of shape {list(pixels.shape)} holds no photos. Reshape your data to [N, H, W], [N, H, W, C] or "
            "[N, C, H, W]."
        )
    stacked = pixels.ndim == 4 or (len(pixels) == count and pixels.shape[2] not in (1, 3, 4))
    if not stacked and {len(pixels), pixels.shape[2]} & {1, 3, 4}:
        return [pixels]
    names, white = (f"Photo {place}" for place in range(len(pixels))), white_of(pixels)
    return (Photo(name, partial(array_picture, row, name, white)) for name, row in zip(names, pixels, strict=True))


def _content(item: Any, name: str) -> Content:
    if isinstance(item, np.ndarray | Tensor):
        return array_picture(item, name)
    return item if isinstance(item, bytes | Image.Image) else bytes(item)


def _image_of(item: Any) -> Any:
    if isinstance(item, Mapping):
        return item.get("image", item.get("img"))
    return item[0] if isinstance(item, tuple | list) else item


def _dataset_content(dataset: Dataset, place: int) -> Content:
    return as_photo(_image_of(dataset[place]), f"Photo {place}").read()


def _whole_file(file: Any, name: str) -> bytes:
    """It is read at once, since it may be closed later, and from its start, since it may be given again."""
    if isinstance(file, io.TextIOBase):
        raise ValueError(f'{name} is open as text. Open it with mode "rb".')
    if getattr(file, "seekable", bool)():
        file.seek(0)
    if len(content := file.read()) > MAX_FILE_BYTES:
        raise DataError(f"{name} is too large: the limit is {MAX_FILE_BYTES >> 20} MiB. Shrink or remove it.")
    return bytes(content)


def _unreadable(name: str, fault: str) -> Photo:
    def refuse() -> bytes:
        raise DataError(f"{name} {fault}.")

    return Photo(name, refuse)
