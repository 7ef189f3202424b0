"""The one place where a user's argument becomes an `ImageSet`."""

import os
from dataclasses import asdict
from typing import Any, Literal

from gemd_plugin.data.hugging_face import is_hugging_face
from gemd_plugin.data.read_options import NO_OPTIONS, ReadOptions
from gemd_plugin.data.source import ImageSet
from gemd_plugin.files import PathLike
from gemd_plugin.plugins import open_dataset


def as_image_set(
    data: Any, split: str = "test", split_file: PathLike | None = None, reading: ReadOptions = NO_OPTIONS
) -> ImageSet:
    """Open one split of a folder, a table or a built-in name. Of an `ImageSet` or a Dataset, all is used."""
    if isinstance(data, ImageSet):
        return data
    if isinstance(data, str | os.PathLike):
        return open_dataset(data, split, split_file, **asdict(reading))
    if is_hugging_face(data):
        return open_dataset(data, split, **asdict(reading))
    from gemd_plugin.data.torch_dataset import from_torch_dataset

    return from_torch_dataset(data, split=split)


def open_photos(
    data: Any, purpose: Literal["fit", "score"], split_file: PathLike | None = None, reading: ReadOptions = NO_OPTIONS
) -> ImageSet:
    """Open all classes of the data, for an `ImageClassifier`.

    Some datasets split the images of each class, and not the classes. Then "fit" takes the first split, such as
    "train", and "score" takes the last, such as "test".
    """
    whole = as_image_set(data, "all", split_file, reading)
    if not whole.image_splits:
        return whole
    split = whole.image_splits[0] if purpose == "fit" else whole.image_splits[-1]
    return as_image_set(data, split, split_file, reading)
