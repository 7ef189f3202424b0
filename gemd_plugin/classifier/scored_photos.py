"""Classifies labelled test photos, and compares each with the fitted ones."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from gemd_plugin.classifier.fitted import ClassifiedPhoto, FittedClassifier
from gemd_plugin.classifier.labels import Label
from gemd_plugin.classifier.prediction import AnswerRule
from gemd_plugin.data.photo import Photo
from gemd_plugin.errors import DataError
from gemd_plugin.progress import progress_bar

NEAREST = 3
_PHOTOS_AT_ONCE = 64
# Limits on the distance to the nearest fitted photo, in units of the usual distance within a class.
_SAME = 1e-3  # the same pixels in another file format
_ALIKE = 0.1  # a copy that was resized or compressed


class ScoredPhoto(NamedTuple):
    """The result for one test photo.

    Attributes:
        key: The hash of the photo's content.
        label: Its true class.
        answer: The same as `likeliest`, or `None` if the photo was rejected or the classifier is unsure.
        likeliest: The class with the highest probability.
        confidence: That probability.
        fitted: Whether the classifier was fitted on this photo.
        alike: Whether the classifier was fitted on a photo that looks almost the same.
        near_answer: The nearest fitted photos of the class `likeliest`, as rows of the gallery.
        near_label: The same for the class `label`.
        unsure: Whether the confidence is below the threshold. A rejected photo is never unsure.
        pooled: Whether the photo is among the classifier's unlabelled photos.
    """

    photo: Photo
    key: str
    label: Label
    answer: Label | None
    likeliest: Label
    confidence: float
    fitted: bool
    alike: bool
    near_answer: list[int]
    near_label: list[int]
    unsure: bool = False
    pooled: bool = False

    @property
    def rejected(self) -> bool:
        """Whether the answer is "none of these"."""
        return self.answer is None and not self.unsure


class AnswerCounts(NamedTuple):
    """How many photos get their own class, another class, "unsure" and "none of these"."""

    right: int
    wrong: int
    unsure: int
    rejected: int


def count_answers(outcomes: Sequence[ScoredPhoto], threshold: float) -> AnswerCounts:
    """Count the answers at this threshold, whichever one the photos were scored with."""
    accepted = [scored for scored in outcomes if not scored.rejected]
    answered = [scored for scored in accepted if scored.confidence >= threshold]
    right = sum(scored.likeliest == scored.label for scored in answered)
    return AnswerCounts(right, len(answered) - right, len(accepted) - len(answered), len(outcomes) - len(accepted))


def score_each(
    fitted: FittedClassifier, photos: Sequence[Photo], labels: Sequence[Label], rule: AnswerRule, show: bool
) -> tuple[list[ScoredPhoto], list[DataError]]:
    scorer = _PhotoScorer(fitted, rule)
    outcomes, unreadable = [], []
    remaining = zip(fitted.classify(photos, rule.reject), labels, strict=True)
    with progress_bar(len(photos), "scoring", "photo", show=show) as bar:
        while chunk := list(islice(remaining, _PHOTOS_AT_ONCE)):
            bar.update(len(chunk))
            unreadable += [result.error for result, _ in chunk if result.error]
            outcomes += scorer.score([(result, label) for result, label in chunk if not result.error])
    return outcomes, unreadable


class _PhotoScorer:
    """Compares classified test photos with the photos that the classifier was fitted on."""

    def __init__(self, fitted: FittedClassifier, rule: AnswerRule) -> None:
        self.classes, self.rule = fitted.classes, rule
        self.neighbours = fitted.neighbours()
        self.fitted_keys = {entry.key for entry in fitted.gallery.entries}
        self.pool_keys = {entry.key for entry in fitted.pool_entries}
        known, between = fitted.decision.familiarity.known, fitted.decision.familiarity.between
        self.usual_distance = float(known.median()) if len(known) else between / 10

    def score(self, results: Sequence[tuple[ClassifiedPhoto, Label]]) -> list[ScoredPhoto]:
        if not results:
            return []
        descriptions = torch.stack([result.description for result, _ in results])  # type: ignore[misc]
        cosines = self.neighbours.cosines(self.neighbours.sketch(descriptions))
        return [self._score_one(result, label, row) for (result, label), row in zip(results, cosines, strict=True)]

    def _score_one(self, result: ClassifiedPhoto, label: Label, cosines: Tensor) -> ScoredPhoto:
        likeliest = self.classes[result.probabilities.argmax()]
        distance = 1 - float(cosines.max())
        confidence = float(result.probabilities.max())
        unsure = not result.rejected and self.rule.is_unsure(confidence)
        return ScoredPhoto(
            photo=result.photo,
            key=result.key,
            label=label,
            answer=None if result.rejected or unsure else likeliest,
            likeliest=likeliest,
            confidence=confidence,
            fitted=result.key in self.fitted_keys or distance < _SAME * self.usual_distance,
            alike=distance < _ALIKE * self.usual_distance,
            near_answer=self.neighbours.nearest(cosines, likeliest, NEAREST),
            near_label=self.neighbours.nearest(cosines, label, NEAREST),
            unsure=unsure,
            pooled=result.key in self.pool_keys,
        )
