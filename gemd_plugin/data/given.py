"""Turns each form in which a user can give photos (paths, bytes, arrays, Datasets, ...) into `Photo` values."""

import io
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sized
from functools import partial
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from gemd_plugin.data.hugging_face import is_hugging_face, photos_of
from gemd_plugin.data.images import MAX_FILE_BYTES, array_picture, read_image_file, white_of
from gemd_plugin.data.photo import Content, Photo
from gemd_plugin.data.walk import find_photo_files
from gemd_plugin.errors import DataError, a_few
from gemd_plugin.files import user_path

Shape = tuple[int, ...]

_ONE_PHOTO = (Photo, str, os.PathLike, bytes, bytearray, memoryview, Image.Image)
_CHANNELS = (1, 3, 4)


def file_photo(path: str) -> Photo:
    return Photo(path, partial(read_image_file, user_path(path) if path.startswith("~") else path), thread_safe=True)


def as_photo(item: Any, name: str = "The photo") -> Photo:
    """Take a path, an open file, a file's bytes, a PIL image, or pixels as an array or a tensor."""
    if isinstance(item, Photo):
        return item
    if isinstance(item, str | os.PathLike):
        return file_photo(os.fspath(item))
    if _is_open_file(item):
        if isinstance(getattr(item, "name", None), str):
            name = item.name
        item = _read_open_file(item, name)
    if not isinstance(item, (*_ONE_PHOTO, np.ndarray, Tensor)):
        is_missing = item is None or isinstance(item, float)  # pandas marks an empty cell with NaN
        what = item if is_missing else f"of {type(item)}"
        raise ValueError(f"{name} is {what}. Give paths, open files, bytes, PIL images, arrays or tensors.")
    return Photo(name, partial(_content, item, name), thread_safe=isinstance(item, bytes | np.ndarray))


def listed_photos(source: Any, count: int | None = None) -> list[Photo]:
    """List one photo, or the photos of an iterable, a stack of pixels, a data frame's column or a torch Dataset.

    `count` is the number of photos that is expected. It tells three grey pictures [3, H, W] from one in colour.
    """
    return [as_photo(item) for item in _paths_and_photos(source, count)]


def find_photos(source: Any, count: int | None = None) -> Iterator[Photo]:
    """Like `listed_photos`, but lazy, and a folder stands for all the photos below it."""
    is_live = isinstance(source, IterableDataset) or (isinstance(source, Iterable) and not isinstance(source, Sized))
    for item in _paths_and_photos(source, count):
        is_folder = isinstance(item, str) and item and user_path(item).is_dir()
        for photo in _folder_photos(str(item)) if is_folder else [as_photo(item)]:
            yield photo._replace(live=is_live)


def picture_shapes(source: Any, count: int) -> set[Shape]:
    """Return the shapes of those of the `count` photos in `source` that are arrays or tensors."""
    if isinstance(source, list | tuple):
        return {tuple(item.shape) for item in source if _is_pixels(item)}
    if not _is_pixels(source):
        return set()
    return {tuple(source.shape[1:] if count > 1 or source.ndim == 4 else source.shape)}


def expected_count(source: Any, fitted_shapes: Collection[Shape]) -> int | None:
    """Choose the `count` of `listed_photos` for photos that come without labels.

    An array [3, H, W] or [4, H, W] can be one colour picture, or several grey ones. It is taken for one picture,
    unless the `picture_shapes` that a classifier was fitted on show that the user works with grey arrays.
    """
    if not _is_pixels(source) or source.ndim != 3 or len(source) not in (3, 4) or source.shape[2] in _CHANNELS:
        return None
    shape = tuple(source.shape)
    matches_grey = shape[1:] in fitted_shapes
    if matches_grey and shape not in fitted_shapes:
        return len(source)
    fitted_only_on_grey = {len(fitted_shape) for fitted_shape in fitted_shapes} == {2}
    if matches_grey or fitted_only_on_grey:
        raise ValueError(
            f"An array X of shape {list(shape)} can be {len(source)} grey pictures or one colour picture, and the "
            "classifier was fitted on grey arrays. Give list(X) for the grey pictures, or [X] for the colour picture."
        )
    return None


def _paths_and_photos(source: Any, count: int | None) -> Iterator[str | Photo]:
    """Paths stay strings, because they may be folders. Other photos are named by their position."""
    for index, item in enumerate(_items(source, count)):
        yield os.fspath(item) if isinstance(item, str | os.PathLike) else as_photo(item, f"Photo {index}")


def _items(source: Any, count: int | None) -> Iterable[Any]:
    """Split `source` into one item for each photo."""
    if is_hugging_face(source):
        return photos_of(source) or map(_image_of_sample, source)
    if isinstance(source, IterableDataset):
        return map(_image_of_sample, source)
    if isinstance(source, Dataset):
        indices = range(len(source))  # type: ignore[arg-type]
        return (Photo(f"Photo {index}", partial(_dataset_content, source, index)) for index in indices)
    if hasattr(source, "columns") and hasattr(source, "__array__"):  # a data frame
        if len(source.columns) != 1:
            raise ValueError(f"Give the one column that holds the photos, not all of {a_few(source.columns)}.")
        source = np.asarray(source)
    if _is_pixels(source):
        return _pictures(source, count)
    if isinstance(source, np.ndarray):  # of paths or other objects
        is_row_or_column = source.size == max(source.shape, default=1)
        return source.ravel().tolist() if is_row_or_column else source
    if hasattr(source, "tocsr"):  # as SciPy's sparse matrices have; SciPy is slow to import
        raise ValueError("A sparse matrix holds no photos. Give paths, images or a dense stack of pixels.")
    if isinstance(source, _ONE_PHOTO) or _is_open_file(source) or not isinstance(source, Iterable):
        return [source]
    # A column of a table may come as [[photo], [photo], ...].
    return (item[0] if isinstance(item, list) and len(item) == 1 else item for item in source)


def _is_pixels(item: Any) -> bool:
    return isinstance(item, Tensor) or (isinstance(item, np.ndarray) and item.dtype.kind not in "OUS")


def _is_open_file(item: Any) -> bool:
    return callable(getattr(item, "read", None))


def _pictures(pixels: Any, count: int | None) -> Iterable[Any]:
    if _is_one_picture(pixels.shape, count):
        return [pixels]
    if pixels.ndim not in (3, 4):
        raise ValueError(
            f"An array of shape {list(pixels.shape)} holds no photos. Reshape your data to [N, H, W], [N, H, W, C] or "
            "[N, C, H, W]."
        )
    white = white_of(pixels)
    names = (f"Photo {index}" for index in range(len(pixels)))
    on_cpu = isinstance(pixels, np.ndarray) or pixels.is_cpu
    rows = zip(names, pixels, strict=True)
    return (Photo(name, partial(array_picture, row, name, white), thread_safe=on_cpu) for name, row in rows)


def _is_one_picture(shape: Shape, count: int | None) -> bool:
    """Whether the shape is [H, W], [H, W, C] or [C, H, W], and not that of a stack."""
    if len(shape) == 2:
        return count in (None, 1)
    if len(shape) == 3:
        return shape[2] in _CHANNELS or (shape[0] in _CHANNELS and shape[0] != count)
    return False


def _content(item: Any, name: str) -> Content:
    if isinstance(item, np.ndarray | Tensor):
        return array_picture(item, name)
    return item if isinstance(item, bytes | Image.Image) else bytes(item)


def _image_of_sample(sample: Any) -> Any:
    if isinstance(sample, Mapping):
        return sample.get("image", sample.get("img"))
    return sample[0] if isinstance(sample, tuple | list) else sample


def _dataset_content(dataset: Dataset, index: int) -> Content:
    return as_photo(_image_of_sample(dataset[index]), f"Photo {index}").read()


def _read_open_file(file: Any, name: str) -> bytes:
    """Read the file now, because it may be closed later. Start at its beginning, because it may be given twice."""
    if isinstance(file, io.TextIOBase):
        raise ValueError(f'{name} is open as text. Open it with mode "rb".')
    if hasattr(file, "seekable") and file.seekable():
        file.seek(0)
    content = file.read()
    if len(content) > MAX_FILE_BYTES:
        raise DataError(f"{name} is too large: the limit is {MAX_FILE_BYTES >> 20} MiB. Shrink or remove it.")
    return bytes(content)


def _folder_photos(folder: str) -> Iterator[Photo]:
    is_empty = True
    for path, fault in find_photo_files(folder):
        is_empty = False
        yield _unreadable(path, fault) if fault else file_photo(path)
    if is_empty:
        yield _unreadable(folder, "holds no images")


def _unreadable(name: str, fault: str) -> Photo:
    """A photo that fails when it is read, so that the fault is reported in the same way as a damaged file."""

    def refuse() -> bytes:
        raise DataError(f"{name} {fault}.")

    return Photo(name, refuse)
