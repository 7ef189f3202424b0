"""Labels as users give them, and as `predict` returns them."""

import math
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from sklearn.exceptions import DataConversionWarning
from torch.utils.data import Dataset

from gemd_plugin.data.given import listed_photos
from gemd_plugin.data.photo import Photo
from gemd_plugin.data.source import ImageSet, photo_of
from gemd_plugin.data.walk import is_image_name
from gemd_plugin.errors import a_few
from gemd_plugin.files import user_path
from gemd_plugin.opening import open_photos
from gemd_plugin.printing import note

Label = str | int | float

NONE_OF_THESE = "none of these"


def labelled_photos(
    data: Any, labels: Any, purpose: Literal["fit", "score"], show: bool = False
) -> tuple[list[Photo], list[Label]]:
    """Photos and as many labels, or a dataset that has its own. `show` says in one line what was read of it."""
    if labels is not None:
        checked = plain_labels(labels)
        photos = listed_photos(data, len(checked))
        if len(photos) != len(checked) or not photos:
            raise ValueError(
                f"Got {len(photos)} photo(s) and {len(checked)} label(s). Give one label for each photo, or a "
                "folder of class folders without labels."
            )
        return photos, checked
    typed = os.fspath(data) if isinstance(data, str | os.PathLike) else ""
    if not (typed or isinstance(data, ImageSet | Dataset)) or (is_image_name(typed) and user_path(typed).is_file()):
        raise ValueError(
            "The classifier requires y to be passed, but the target y is None. Give photos and their labels, or a "
            "folder with one sub-folder per class."
        )
    images = open_photos(data, purpose)
    if show:
        note(images.summary())
    pairs, root = images.pairs(), user_path(typed).absolute()
    photos = []
    for image, _ in pairs:
        photo, file = photo_of(images, image), images.path(image)
        if file is not None:
            photo = photo._replace(name=str(Path(typed, file.relative_to(root)) if file.is_relative_to(root) else file))
        photos.append(photo._replace(as_stored=False))
    return photos, [label for _, label in pairs]


def plain_labels(labels: Any) -> list[Label]:
    """Python's own strings or whole numbers, from a list, an array, a tensor or a data frame's column."""
    if hasattr(labels, "columns") or not isinstance(labels, Iterable) or getattr(labels, "ndim", None) == 0:
        labels = np.atleast_1d(np.asarray(labels))
    plain = [_plain(label) for label in ([labels] if isinstance(labels, str | bytes) else labels)]
    if plain and all(isinstance(label, list) and len(label) == 1 for label in plain):
        message = "A column-vector y was passed when a 1d array was expected. It is read as one label for each photo."
        warnings.warn(message, DataConversionWarning, stacklevel=4)
        plain = [_plain(label[0]) for label in plain]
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


def as_classes(labels: Sequence[Label], classes: Sequence[Label]) -> list[Label]:
    """Labels in the kind of `classes`, since a folder or a table can name the class 7 only as "7"."""
    by_text, textual = {str(own): own for own in classes}, isinstance(classes[0], str)

    def convert(label: Label) -> Label:
        if isinstance(label, str) == textual:
            return label
        return by_text.get(str(label), int(label) if not textual and re.fullmatch(r"-?\d+", str(label)) else label)

    converted = list(map(convert, labels))
    if not any(isinstance(label, str) == textual for label in converted):
        raise ValueError(f"The labels mix strings and numbers: the classes are {a_few(classes)}.")
    return converted


def label_array(labels: Sequence[Label], classes: Sequence[Label]) -> np.ndarray:
    return np.array(labels, dtype=object if isinstance(classes[0], str) else np.array(classes).dtype)


def _plain(label: Any) -> Any:
    return label.tolist() if hasattr(label, "tolist") else label


class Answers(np.ndarray):
    """Labels among which a rejected photo's reads as None.

    scikit-learn's metrics sort the labels, which None would break. So the array itself, as `numpy.asarray` gives it,
    holds one more class in those places: "none of these", or among numbers one that is below them all, such as -1.
    """

    _stand_in: Label | None = None  # arrays that NumPy derives from this one have none, and so are plain

    @classmethod
    def of(cls, labels: Sequence[Label | None], classes: Sequence[Any]) -> "Answers":
        stand_in: Any = NONE_OF_THESE if isinstance(classes[0], str) else min(*classes, 0) - 1
        while stand_in in classes:
            stand_in += "!"
        filled = [stand_in if label is None else label for label in labels]
        answers = label_array(filled, [*classes, stand_in]).view(cls)
        answers._stand_in = stand_in
        return answers

    def _with_none(self) -> np.ndarray:
        plain = np.asarray(self)
        return plain if self._stand_in is None else np.where(plain == self._stand_in, None, plain)  # type: ignore[call-overload]

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        if isinstance(found, Answers):
            found._stand_in = self._stand_in
            return found
        return None if found == self._stand_in else found

    def __iter__(self) -> Iterator[Any]:
        return iter(self._with_none())

    def __contains__(self, label: object) -> bool:
        return label in self._with_none()

    def __eq__(self, other: object) -> Any:
        return (self._with_none() if other is None else np.asarray(self)) == other

    def __ne__(self, other: object) -> Any:
        return ~(self == other)

    def __repr__(self) -> str:
        return repr(self._with_none())

    def __reduce__(self) -> tuple:
        return np.ndarray.view, (np.asarray(self), Answers), {"_stand_in": self._stand_in}

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state)

    def tolist(self) -> Any:
        return self._with_none().tolist()
