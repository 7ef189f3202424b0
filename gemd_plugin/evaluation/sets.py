"""Opening the datasets of an evaluation or a training run, and finding their validation classes."""

import os
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from gemd_plugin.data.read_options import NO_OPTIONS, ReadOptions
from gemd_plugin.data.source import ImageSet
from gemd_plugin.errors import DataError, DataWarning
from gemd_plugin.files import PathLike
from gemd_plugin.opening import as_image_set


def listed(value: Any) -> list[Any]:
    """Turn one value, or a list or tuple of values, into a list."""
    return list(value) if isinstance(value, list | tuple) else [value]


def is_location(data: Any) -> bool:
    """Whether `data` is a path or a built-in name. Only those have several splits."""
    return isinstance(data, str | os.PathLike)


def open_sets(
    data: Any, split: str, split_file: PathLike | None = None, reading: ReadOptions = NO_OPTIONS
) -> list[ImageSet]:
    """Open one split of each dataset. `data` is what `as_image_set` takes, or a list of those.

    A torch Dataset is named after its type, so the second one of a type gets a number, as in "TensorDataset 2".
    """
    sets = []
    counts: Counter[str] = Counter()
    for source in listed(data):
        images = as_image_set(source, split, split_file, reading)
        counts[images.name] += 1
        if counts[images.name] > 1:
            if is_location(source) or isinstance(source, ImageSet):
                raise ValueError(f"The dataset name {images.name!r} occurs twice. Give each once, or rename one.")
            images.name = f"{images.name} {counts[images.name]}"
        sets.append(images)
    return sets


def open_validation_split(
    source: Any, opened: ImageSet, split_file: PathLike | None, reading: ReadOptions
) -> ImageSet | None:
    """Open the validation split of `source`, from which another split was `opened`.

    Returns `None` for data that is not meant to have one: it has no splits, or only training and test images of the
    same classes.

    Raises:
        EmptySplitError: If the classes are divided into splits, but none of them is for validation.
    """
    if not is_location(source) or opened.unsplit:
        return None
    if opened.image_splits and "valid" not in opened.splits:
        return None
    return as_image_set(source, "valid", split_file, reading)


def open_other_split(
    source: Any, opened: ImageSet, split: str, split_file: PathLike | None, reading: ReadOptions
) -> list[ImageSet]:
    """Open `split` of `source` only to compare it with the split that was `opened`. Return nothing if that fails."""
    if not is_location(source) or split not in opened.splits or opened.split in (split, "all"):
        return []
    with warnings.catch_warnings(), suppress(DataError):
        warnings.simplefilter("ignore", DataWarning)  # the first opening has said what matters
        return [as_image_set(source, split, split_file, reading)]
    return []


def ways_that_fit(ways: int, sets: Sequence[ImageSet]) -> int:
    """Lower `ways` to the number of classes in the smallest set, since validation classes are often few."""
    fewest_classes = min(len(images.class_names) for images in sets)
    return min(ways, max(2, fewest_classes))
