"""Reads labels, and labelled photos, in the forms in which users give them."""

import math
import os
import re
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from torch.utils.data import Dataset

from gemd_plugin.data.class_names import one_spelling, plain_name
from gemd_plugin.data.given import listed_photos
from gemd_plugin.data.hugging_face import is_hugging_face
from gemd_plugin.data.photo import Photo
from gemd_plugin.data.read_options import NO_OPTIONS, ReadOptions
from gemd_plugin.data.source import ImageSet, photo_of
from gemd_plugin.data.walk import is_image_name
from gemd_plugin.errors import a_few
from gemd_plugin.files import PathLike, user_path
from gemd_plugin.opening import open_photos
from gemd_plugin.printing import note

Label = str | int | float

NONE_OF_THESE = "none of these"
UNSURE = "unsure"


def labelled_photos(
    data: Any,
    labels: Any,
    purpose: Literal["fit", "score"],
    show: bool = False,
    reading: ReadOptions = NO_OPTIONS,
    split_file: PathLike | None = None,
) -> tuple[list[Photo], list[Label]]:
    """Return the photos in `data`, and one label for each.

    Args:
        labels: If this is `None`, `data` must be a labelled dataset.
        purpose: Chooses the part of a dataset that has train and test images of the same classes.
        show: Whether to print one line on how the dataset was read.
        reading, split_file: How to read a dataset that is given by its path.
    """
    if labels is not None:
        labels = plain_labels(labels)
        photos = listed_photos(data, len(labels))
        if len(photos) != len(labels) or not photos:
            raise ValueError(
                f"Got {len(photos)} photo(s) and {len(labels)} label(s). Give one label for each photo, or a "
                "folder of class folders without labels."
            )
        return photos, labels

    location = os.fspath(data) if isinstance(data, str | os.PathLike) else ""
    if is_image_name(location) and user_path(location).is_file():
        raise ValueError(
            f"{location} is one photo, and has no label. To {purpose}, give a folder with one sub-folder per class, or "
            "in Python the labels as y. To find the photo's class, use predict."
        )
    if not (location or isinstance(data, ImageSet | Dataset) or is_hugging_face(data)):
        raise ValueError(  # scikit-learn's checks ask for the first sentence
            "The classifier requires y to be passed, but the target y is None. Give photos and their labels, or a "
            "folder with one sub-folder per class."
        )
    images = open_photos(data, purpose, split_file, reading)
    if show:
        note(images.summary())
    return _dataset_photos(images, location)


def _dataset_photos(images: ImageSet, location: str) -> tuple[list[Photo], list[Label]]:
    """Name each file by a path that starts as the user typed it, and decode it as `predict` would."""
    root = user_path(location).absolute()
    photos: list[Photo] = []
    labels: list[Label] = []
    for image, label in images.pairs():
        photo = photo_of(images, image)._replace(as_stored=False)
        file = images.path(image)
        if file is not None:
            name = Path(location, file.relative_to(root)) if file.is_relative_to(root) else file
            photo = photo._replace(name=str(name))
        photos.append(photo)
        labels.append(label)
    return photos, labels


def plain_labels(labels: Any) -> list[Label]:
    """Turn one label, a list, an array, a tensor or a data frame's column into Python strings or whole numbers."""
    if isinstance(labels, str | bytes):
        labels = [labels]
    elif hasattr(labels, "columns") or not isinstance(labels, Iterable) or getattr(labels, "ndim", None) == 0:
        labels = np.atleast_1d(np.asarray(labels))
    plain = [_python_value(label) for label in labels]
    if plain and all(isinstance(label, list) and len(label) == 1 for label in plain):
        from gemd_plugin.classifier.sklearn_errors import DataConversionWarning

        message = "A column-vector y was passed when a 1d array was expected. It is read as one label for each photo."
        warnings.warn(message, DataConversionWarning, stacklevel=4)
        plain = [_python_value(label[0]) for label in plain]
    for label in plain:
        if not isinstance(label, str | int | float) or (isinstance(label, float) and not math.isfinite(label)):
            raise ValueError(f"A label must be one string or finite number, not {label!r}, NaN or infinity.")
        if isinstance(label, float) and not label.is_integer():
            raise ValueError(f"Unknown label type: continuous, such as {label}. Give strings or whole numbers.")
    check_one_kind(plain)
    return plain


def check_one_kind(labels: Iterable[Label]) -> None:
    if len({isinstance(label, str) for label in labels}) > 1:
        raise ValueError("The labels mix strings and numbers. Use one kind for all classes.")


def check_class_name(label: Label) -> None:
    if not plain_name(str(label)):
        raise ValueError("A class needs a name, but the new one is empty. Give a name, or remove the photos.")


def as_classes(labels: Sequence[Label], classes: Sequence[Label]) -> list[Label]:
    """Convert labels to strings or numbers, as `classes` are. A folder or a table can name the class 7 only as "7"."""
    classes_are_text = isinstance(classes[0], str)
    by_text = {str(label): label for label in classes}

    def convert(label: Label) -> Label:
        if isinstance(label, str) == classes_are_text:
            return label
        if str(label) in by_text:
            return by_text[str(label)]
        if isinstance(label, str) and re.fullmatch(r"-?\d+", label):
            return int(label)
        return label

    converted = [convert(label) for label in labels]
    if not any(isinstance(label, str) == classes_are_text for label in converted):
        raise ValueError(f"The labels mix strings and numbers: the classes are {a_few(classes)}.")
    return with_one_spelling(converted, classes)


def with_one_spelling(labels: Sequence[Label], classes: Sequence[Label] = ()) -> list[Label]:
    """Spell the labels that look the same alike, and as in `classes` if they are there; see `one_spelling`."""
    known = [label for label in classes if isinstance(label, str)]
    spellings = one_spelling([label for label in labels if isinstance(label, str)], "the labels", known)
    return [spellings[label] if isinstance(label, str) else label for label in labels]


def label_array(labels: Sequence[Label], classes: Sequence[Label]) -> np.ndarray:
    """Make an array of `labels`, whose dtype can hold each of `classes`."""
    return np.array(labels, dtype=object if isinstance(classes[0], str) else np.array(classes).dtype)


def _python_value(label: Any) -> Any:
    return label.tolist() if hasattr(label, "tolist") else label
