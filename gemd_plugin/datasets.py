"""The one place where a user's argument becomes an `ImageSet`."""

import os
from typing import Any, Literal

from gemd_plugin.data.source import ImageSet
from gemd_plugin.files import PathLike
from gemd_plugin.plugins import open_dataset


def as_image_set(data: Any, split: str = "test", split_file: PathLike | None = None) -> ImageSet:
    """One split of a folder, table or built-in name. An `ImageSet` or a labelled torch Dataset is taken whole."""
    if isinstance(data, ImageSet):
        return data
    if isinstance(data, str | os.PathLike):
        return open_dataset(data, split, split_file)
    from gemd_plugin.data.torch_dataset import from_torch_dataset

    return from_torch_dataset(data, split=split)


def open_photos(data: Any, purpose: Literal["fit", "score"], split_file: PathLike | None = None) -> ImageSet:
    """Every class of the data. Where splits divide the classes' images, the first is to fit and the last to score."""
    whole = as_image_set(data, "all", split_file)
    if not whole.image_splits:
        return whole
    return as_image_set(data, whole.image_splits[0 if purpose == "fit" else -1], split_file)
