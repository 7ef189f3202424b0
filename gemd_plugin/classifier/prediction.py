"""A classifier's answer for one photo, as the user gets it."""

import math
from collections import namedtuple
from collections.abc import Iterable, Iterator
from numbers import Real
from typing import NamedTuple

import numpy as np

from gemd_plugin.classifier.fitted import FittedClassifier
from gemd_plugin.classifier.labels import Label
from gemd_plugin.data.photo import Photo
from gemd_plugin.errors import DataError, check_number


class Prediction(namedtuple("Prediction", "name label probabilities error", defaults=[None])):
    """The answer for one photo, from `ImageClassifier.stream`.

    Attributes:
        name: The photo's path, or a name such as "Photo 3".
        label: The likeliest class. It is `None` if the photo was rejected or could not be read.
        probabilities: One for each of `classes_`. They are NaN if the photo could not be read.
        error: Why the photo could not be read.
        distance: How unlike the known classes the photo is, from about 0 to about 1. `reject` sets a limit on it. It
            is NaN if the photo could not be read. It is not among the four fields that unpacking gives.

    Examples:
        >>> backbone = gp.create_backbone("resnet12", widths=(8, 8, 16, 16), image_size=32)
        >>> classifier = gp.ImageClassifier(backbone, verbose=False).fit("photos")
        >>> (prediction,) = classifier.stream("photos/red/0.png")
        >>> prediction.name, prediction.label, prediction.error
        ('photos/red/0.png', 'red', None)
    """

    name: str
    label: Label | None
    probabilities: np.ndarray
    error: DataError | None
    distance: float = math.nan


class AnswerRule(NamedTuple):
    """When a photo gets no class: "none of these" by `reject`, or else "unsure" below the probability `threshold`."""

    reject: float | None = None
    threshold: float | None = None

    @property
    def may_give_no_class(self) -> bool:
        return self.reject is not None or self.threshold is not None

    def is_unsure(self, probability: float) -> bool:
        return self.threshold is not None and probability < self.threshold


def check_reject(reject: float | None) -> None:
    if reject is not None:
        check_number("reject (the share of known photos to lose, such as 0.05)", reject, below=1)


def check_threshold(threshold: object) -> None:
    if threshold is not None and not (isinstance(threshold, Real) and 0 <= float(threshold) <= 1):
        raise ValueError(f"The threshold must be a probability from 0 to 1, such as 0.9, not {threshold!r}.")


def predictions(fitted: FittedClassifier, photos: Iterable[Photo], reject: float | None) -> Iterator[Prediction]:
    classes = fitted.classes
    for result in fitted.classify(photos, reject):
        label = None if result.error or result.rejected else classes[result.probabilities.argmax()]
        prediction = Prediction(result.photo.name, label, result.probabilities, result.error)
        prediction.distance = result.distance
        yield prediction


def raising_errors(answers: Iterable[Prediction]) -> Iterator[Prediction]:
    for prediction in answers:
        if prediction.error:
            raise prediction.error
        yield prediction
