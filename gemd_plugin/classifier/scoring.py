"""Measures a classifier on labelled test photos."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.stats import beta
from torch import Tensor

from gemd_plugin.classifier.fitted import ClassifiedPhoto, FittedClassifier
from gemd_plugin.classifier.labels import NONE_OF_THESE, Label, as_classes
from gemd_plugin.data.leaks import Leak
from gemd_plugin.data.photo import Photo
from gemd_plugin.errors import DataError, DataWarning, ResultWarning, a_few
from gemd_plugin.files import PathLike
from gemd_plugin.printing import text_table
from gemd_plugin.progress import progress_bar

THRESHOLDS = (0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
NEAREST = 3
_SHOWN_CONFUSIONS = 10
_PHOTOS_AT_ONCE = 64
# Limits on the distance to the nearest fitted photo, in units of the usual distance within a class.
_SAME = 1e-3  # the same pixels in another file format
_ALIKE = 0.1  # a copy that was resized or compressed


class ScoredPhoto(NamedTuple):
    """The result for one test photo.

    Attributes:
        key: The hash of the photo's content.
        label: Its true class.
        answer: The same as `likeliest`, or `None` if the photo was rejected.
        likeliest: The class with the highest probability.
        confidence: That probability.
        fitted: Whether the classifier was fitted on this photo.
        alike: Whether the classifier was fitted on a photo that looks almost the same.
        near_answer: The nearest fitted photos of the class `likeliest`, as rows of the gallery.
        near_label: The same for the class `label`.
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


class ClassScore(NamedTuple):
    """One class's figures. `precision` is `None` if it was never the answer, and `recall` if it has no test photos."""

    photos: int
    precision: float | None
    recall: float | None


@dataclass(frozen=True, repr=False)
class ScoreReport:
    """The result of `ImageClassifier.score_report`. It prints as `gemd score` does.

    The figures leave out test photos of classes that the classifier does not have.

    Attributes:
        outcomes: The result for each photo that could be read, in the order given.
        unreadable: The error for each photo that could not be read.

    Examples:
        >>> backbone = gp.create_backbone("resnet12", widths=(8, 8, 16, 16), image_size=32)
        >>> classifier = gp.ImageClassifier(backbone, verbose=False)
        >>> classifier = classifier.fit(["photos/red/0.png", "photos/blue/0.png"], ["red", "blue"])
        >>> report = classifier.score_report(["photos/red/1.png", "photos/blue/1.png"], ["red", "red"])
        >>> report.accuracy, report.confusions
        (0.5, [('red', 'blue', 1)])
    """

    outcomes: Sequence[ScoredPhoto]
    unreadable: Sequence[DataError]
    _classifier: FittedClassifier = field(compare=False)
    _show: bool = False

    @cached_property
    def _counted(self) -> list[ScoredPhoto]:
        """The photos that the figures cover."""
        classes = set(self._classifier.classes)
        return [scored for scored in self.outcomes if scored.label in classes]

    @property
    def accuracy(self) -> float:
        """The share of right answers. A rejected photo counts as wrong."""
        return _accuracy(self._counted)

    @property
    def interval(self) -> tuple[float, float]:
        """The exact 95% binomial interval of the accuracy."""
        return binomial_interval(self.accuracy, len(self._counted))

    @property
    def balanced_accuracy(self) -> float:
        """The mean recall of the classes that have test photos."""
        return float(np.mean([score.recall for score in self.classes.values() if score.recall is not None]))

    @property
    def balanced_interval(self) -> tuple[float, float]:
        """The 95% interval of the balanced accuracy."""
        tested = [score for score in self.classes.values() if score.photos]
        recalls, sizes = [score.recall for score in tested], [score.photos for score in tested]
        return balanced_interval(np.array(recalls), np.array(sizes))

    @cached_property
    def classes(self) -> dict[Label, ClassScore]:
        """Each class's number of test photos, precision and recall."""
        labelled = Counter(scored.label for scored in self._counted)
        answered = Counter(scored.answer for scored in self._counted)
        right = Counter(scored.label for scored in self._counted if scored.answer == scored.label)
        scores = {}
        for label in self._classifier.classes:
            precision = right[label] / answered[label] if answered[label] else None
            recall = right[label] / labelled[label] if labelled[label] else None
            scores[label] = ClassScore(labelled[label], precision, recall)
        return scores

    @property
    def confusions(self) -> list[tuple[Label, Label | None, int]]:
        """(label, answer, number of photos) for each kind of mistake, the most common first."""
        pairs = Counter((scored.label, scored.answer) for scored in self._counted if scored.answer != scored.label)
        return [(label, answer, count) for (label, answer), count in pairs.most_common()]

    def at_threshold(self, threshold: float) -> tuple[float, float | None]:
        """Measure what happens if only confident answers are accepted.

        Args:
            threshold: The lowest probability that is accepted.

        Returns:
            The share of photos that get such an answer, and the accuracy of those answers (`None` if there are none).
        """
        accepted = [scored for scored in self._counted if scored.answer is not None and scored.confidence >= threshold]
        accuracy = _accuracy(accepted) if accepted else None
        return len(accepted) / len(self._counted), accuracy

    @property
    def notes(self) -> list[str]:
        """Sentences on why the figures may mislead, such as test photos that were also fitted."""
        notes = []
        fitted = [scored.photo.name for scored in self.outcomes if scored.fitted]
        if fitted:
            unseen = [scored for scored in self._counted if not scored.fitted]
            without_them = f" Without them it is {percent(_accuracy(unseen))}." if unseen else ""
            notes.append(_fitted_too(Leak(fitted, len(self.outcomes))) + without_them)
        alike = [scored.photo.name for scored in self.outcomes if scored.alike and not scored.fitted]
        if alike:
            notes.append(f"{len(alike):,} test photo(s) look almost the same as a labelled one: {a_few(alike)}.")
        foreign = [scored for scored in self.outcomes if scored.label not in self.classes]
        if foreign:
            lacking = dict.fromkeys(scored.label for scored in foreign)
            rejected = sum(scored.answer is None for scored in foreign)
            overall = (self.accuracy * len(self._counted) + rejected) / len(self.outcomes)
            notes.append(
                f"The classifier lacks the classes {a_few(lacking)}. The figures leave out their {len(foreign):,} "
                f'photo(s), of which it called {rejected:,} "{NONE_OF_THESE}". With them the accuracy is '
                f"{percent(overall)}."
            )
        untested = [label for label, score in self.classes.items() if not score.photos]
        if untested:
            notes.append(f"There are no test photos of the classes {a_few(untested)}.")
        if self.unreadable:
            notes.append(f"{len(self.unreadable):,} photo(s) could not be read and are left out.")
        return notes

    def save_page(self, path: PathLike, *, title: str = "Classifier report", fitted: Any = None) -> None:
        """Write one HTML file that shows the figures and the photos. It works offline.

        Args:
            path: The file to write. It may replace such a page.
            title: The page's heading.
            fitted: The photos that the classifier was fitted on, in any form that `predict` takes. A classifier holds
                no pixels, so give them if they were not files or have moved.

        Raises:
            ValueError: If a file of another kind exists at `path`.
        """
        from gemd_plugin.classifier.page import save_page  # page.py imports this module

        save_page(path, self, self._classifier, title, fitted, self._show)

    def __repr__(self) -> str:
        count = len(self._counted)
        right = f"{round(self.accuracy * count):,} of {count:,} photos right"
        lines = [
            f"Accuracy: {percent(self.accuracy)} ({interval_text(self.interval)}; {right}).",
            f"Balanced accuracy: {percent(self.balanced_accuracy)} ({interval_text(self.balanced_interval)}).",
        ]
        by_class = [
            (label, score.photos, percent(score.precision), percent(score.recall))
            for label, score in self.classes.items()
        ]
        lines += text_table(("Class", "Photos", "Precision", "Recall"), by_class)
        confusions = [
            (f"{label} -> {NONE_OF_THESE if answer is None else answer}", photos)
            for label, answer, photos in self.confusions[:_SHOWN_CONFUSIONS]
        ]
        if confusions:
            lines += text_table(("Commonest confusions (label -> answer)", "Photos"), confusions)
        by_threshold = [(f"{level:.2f}", *map(percent, self.at_threshold(level))) for level in THRESHOLDS]
        lines += text_table(("Confidence threshold", "Answered", "Accuracy"), by_threshold)
        return "\n".join(lines)


def score_photos(
    fitted: FittedClassifier, photos: Sequence[Photo], labels: Sequence[Label], reject: float | None, show: bool
) -> ScoreReport:
    """Classify the test photos. Warn of unreadable photos, and of each of the report's `notes`."""
    labels = as_classes(labels, fitted.classes)
    if set(labels).isdisjoint(fitted.classes):
        raise DataError(
            f"No test photo is of a class that the classifier has. Its classes are {a_few(fitted.classes)}, and the "
            f"photos' are {a_few(dict.fromkeys(labels))}. Give photos of its classes, under the same names."
        )
    outcomes, unreadable = _score_all(fitted, photos, labels, reject, show)
    if {scored.label for scored in outcomes}.isdisjoint(fitted.classes):
        raise DataError(f"No test photo of the classifier's classes can be read. {unreadable[0]}")

    report = ScoreReport(outcomes, unreadable, fitted, show)
    for error in unreadable[:20]:
        warnings.warn(str(error), DataWarning, stacklevel=3)
    for note in report.notes:
        warnings.warn(note, ResultWarning, stacklevel=3)
    return report


def right_answers(
    fitted: FittedClassifier, photos: Sequence[Photo], labels: Sequence[Label], reject: float | None
) -> list[bool]:
    """Say of each photo whether its answer is right. For a class that the classifier lacks, a rejection is right."""
    outcomes, unreadable = _score_all(fitted, photos, as_classes(labels, fitted.classes), reject, show=False)
    if unreadable:
        raise unreadable[0]
    if leak := Leak([scored.photo.name for scored in outcomes if scored.fitted], len(outcomes)):
        warnings.warn(_fitted_too(leak), ResultWarning, stacklevel=3)
    known = set(fitted.classes)
    return [scored.answer == (scored.label if scored.label in known else None) for scored in outcomes]


def _score_all(
    fitted: FittedClassifier, photos: Sequence[Photo], labels: Sequence[Label], reject: float | None, show: bool
) -> tuple[list[ScoredPhoto], list[DataError]]:
    scorer = _PhotoScorer(fitted)
    outcomes, unreadable = [], []
    remaining = zip(fitted.classify(photos, reject), labels, strict=True)
    with progress_bar(len(photos), "scoring", "photo", show=show) as bar:
        while chunk := list(islice(remaining, _PHOTOS_AT_ONCE)):
            bar.update(len(chunk))
            unreadable += [result.error for result, _ in chunk if result.error]
            outcomes += scorer.score([(result, label) for result, label in chunk if not result.error])
    return outcomes, unreadable


def _fitted_too(leak: Leak) -> str:
    return (
        f"{len(leak.names):,} of the {leak.compared:,} test photos were also fitted, which makes the accuracy too "
        f"high: {a_few(leak.names)}."
    )


class _PhotoScorer:
    """Compares classified test photos with the photos that the classifier was fitted on."""

    def __init__(self, fitted: FittedClassifier) -> None:
        self.classes = fitted.classes
        self.neighbours = fitted.neighbours()
        self.fitted_keys = {entry.key for entry in fitted.gallery.entries}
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
        return ScoredPhoto(
            photo=result.photo,
            key=result.key,
            label=label,
            answer=None if result.rejected else likeliest,
            likeliest=likeliest,
            confidence=float(result.probabilities.max()),
            fitted=result.key in self.fitted_keys or distance < _SAME * self.usual_distance,
            alike=distance < _ALIKE * self.usual_distance,
            near_answer=self.neighbours.nearest(cosines, likeliest, NEAREST),
            near_label=self.neighbours.nearest(cosines, label, NEAREST),
        )


def binomial_interval(share: float, count: float) -> tuple[float, float]:
    """Return the 95% Clopper-Pearson interval for a `share` of `count` trials. `count` need not be a whole number."""
    right, wrong = share * count, (1 - share) * count
    low = beta.ppf(0.025, right, wrong + 1) if right else 0
    high = beta.ppf(0.975, right + 1, wrong) if wrong else 1
    return float(low), float(high)


def balanced_interval(recalls: np.ndarray, sizes: np.ndarray) -> tuple[float, float]:
    """Return a 95% interval for the mean p of K recalls p_k, which were measured on n_k photos each.

    It is the binomial interval at an effective number of photos, the smaller of K^2 / sum(1 / n_k) and
    p (1 - p) / var(p), where var(p) = sum(p_k (1 - p_k) / n_k) / K^2.
    """
    shrunk = (recalls * sizes + 0.5) / (sizes + 1)  # otherwise a small class without a mistake would seem certain
    by_sizes = 1 / (1 / sizes).sum()
    by_variance = shrunk.mean() * (1 - shrunk.mean()) / (shrunk * (1 - shrunk) / sizes).sum()
    return binomial_interval(float(recalls.mean()), len(sizes) ** 2 * min(by_sizes, by_variance))


def percent(share: float | None) -> str:
    return "-" if share is None else f"{100 * share:.1f}%"


def interval_text(interval: tuple[float, float]) -> str:
    return f"95% interval {percent(interval[0])} to {percent(interval[1])}"


def _accuracy(outcomes: Sequence[ScoredPhoto]) -> float:
    return sum(scored.answer == scored.label for scored in outcomes) / len(outcomes)
