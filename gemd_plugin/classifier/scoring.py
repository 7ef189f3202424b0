"""Measures a classifier on labelled test photos."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gemd_plugin.classifier.fitted import FittedClassifier
from gemd_plugin.classifier.intervals import balanced_interval, binomial_interval
from gemd_plugin.classifier.labels import NONE_OF_THESE, UNSURE, Label, as_classes
from gemd_plugin.classifier.prediction import AnswerRule
from gemd_plugin.classifier.rounds import Rounds
from gemd_plugin.classifier.scored_photos import ScoredPhoto, count_answers, score_each
from gemd_plugin.data.leaks import Leak
from gemd_plugin.data.photo import Photo
from gemd_plugin.errors import DataError, DataWarning, ResultWarning, a_few
from gemd_plugin.files import PathLike
from gemd_plugin.printing import text_table

THRESHOLDS = (0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
_SHOWN_CONFUSIONS = 10


class ScoreSetup(NamedTuple):
    """What test photos are scored with. `show` says whether to show progress bars."""

    classifier: FittedClassifier
    rule: AnswerRule
    rounds: Rounds
    show: bool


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
    _setup: ScoreSetup = field(compare=False)

    @cached_property
    def _counted(self) -> list[ScoredPhoto]:
        """The photos that the figures cover."""
        classes = set(self._setup.classifier.classes)
        return [scored for scored in self.outcomes if scored.label in classes]

    @property
    def accuracy(self) -> float:
        """The share of right answers. The answers "none of these" and "unsure" are not right."""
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
        for label in self._setup.classifier.classes:
            precision = right[label] / answered[label] if answered[label] else None
            recall = right[label] / labelled[label] if labelled[label] else None
            scores[label] = ClassScore(labelled[label], precision, recall)
        return scores

    @property
    def confusions(self) -> list[tuple[Label, Label | None, int]]:
        """(label, answer, number of photos) for each kind of mistake, the most common first. "Unsure" is no mistake."""
        mistakes = [scored for scored in self._counted if scored.answer != scored.label and not scored.unsure]
        pairs = Counter((scored.label, scored.answer) for scored in mistakes)
        return [(label, answer, count) for (label, answer), count in pairs.most_common()]

    def at_threshold(self, threshold: float) -> tuple[float, float | None]:
        """Measure what happens if only confident answers are accepted.

        Args:
            threshold: The lowest probability that is accepted.

        Returns:
            The share of photos that get such an answer, and the accuracy of those answers (`None` if there are none).
        """
        counts = count_answers(self._counted, threshold)
        answered = counts.right + counts.wrong
        return answered / len(self._counted), counts.right / answered if answered else None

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
        if pooled := [scored.photo.name for scored in self.outcomes if scored.pooled]:
            notes.append(_pooled_too(pooled))
        foreign = [scored for scored in self.outcomes if scored.label not in self.classes]
        if foreign:
            lacking = dict.fromkeys(scored.label for scored in foreign)
            rejected = sum(scored.rejected for scored in foreign)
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
        if waiting := len(self._setup.rounds.waiting):
            notes.append(
                f"{waiting:,} correction(s) of fitted photos are not in the classifier yet. Run gemd correct too."
            )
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

        save_page(path, self, title, fitted)

    def __repr__(self) -> str:
        count = len(self._counted)
        right = f"{round(self.accuracy * count):,} of {count:,} photos right"
        lines = [
            f"Accuracy: {percent(self.accuracy)} ({interval_text(self.interval)}; {right}).",
            f"Balanced accuracy: {percent(self.balanced_accuracy)} ({interval_text(self.balanced_interval)}).",
        ]
        if self._setup.rule.threshold is not None:
            lines.append(self._threshold_line(self._setup.rule.threshold))
        if self._setup.rounds.files:
            lines.append(self._setup.rounds.summary())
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

    def _threshold_line(self, threshold: float) -> str:
        counts = count_answers(self._counted, threshold)
        _, accuracy = self.at_threshold(threshold)
        line = f'Threshold {threshold:g}: {counts.unsure:,} photo(s) are "{UNSURE}", and do not count as right.'
        if accuracy is not None:
            line += f" Of the {counts.right + counts.wrong:,} that get a class, {percent(accuracy)} are right."
        return line


def setup_of(report: ScoreReport) -> ScoreSetup:
    """This is not a method, because it is for use inside this package only."""
    return report._setup


def score_photos(setup: ScoreSetup, photos: Sequence[Photo], labels: Sequence[Label]) -> ScoreReport:
    """Classify the test photos. Warn of unreadable photos, and of each of the report's `notes`."""
    fitted = setup.classifier
    labels = as_classes(labels, fitted.classes)
    if set(labels).isdisjoint(fitted.classes):
        raise DataError(
            f"No test photo is of a class that the classifier has. Its classes are {a_few(fitted.classes)}, and the "
            f"photos' are {a_few(dict.fromkeys(labels))}. Give photos of its classes, under the same names."
        )
    outcomes, unreadable = score_each(fitted, photos, labels, setup.rule, setup.show)
    if {scored.label for scored in outcomes}.isdisjoint(fitted.classes):
        raise DataError(f"No test photo of the classifier's classes can be read. {unreadable[0]}")

    report = ScoreReport(outcomes, unreadable, setup)
    for error in unreadable[:20]:
        warnings.warn(str(error), DataWarning, stacklevel=3)
    for note in report.notes:
        warnings.warn(note, ResultWarning, stacklevel=3)
    return report


def right_answers(
    fitted: FittedClassifier, photos: Sequence[Photo], labels: Sequence[Label], reject: float | None
) -> list[bool]:
    """Say of each photo whether its answer is right. For a class that the classifier lacks, a rejection is right."""
    labels = as_classes(labels, fitted.classes)
    outcomes, unreadable = score_each(fitted, photos, labels, AnswerRule(reject), show=False)
    if unreadable:
        raise unreadable[0]
    if leak := Leak([scored.photo.name for scored in outcomes if scored.fitted], len(outcomes)):
        warnings.warn(_fitted_too(leak), ResultWarning, stacklevel=3)
    if pooled := [scored.photo.name for scored in outcomes if scored.pooled]:
        warnings.warn(_pooled_too(pooled), ResultWarning, stacklevel=3)
    known = set(fitted.classes)
    return [scored.answer == (scored.label if scored.label in known else None) for scored in outcomes]


def _fitted_too(leak: Leak) -> str:
    return (
        f"{len(leak.names):,} of the {leak.compared:,} test photos were also fitted, which makes the accuracy too "
        f"high: {a_few(leak.names)}."
    )


def _pooled_too(names: Sequence[str]) -> str:
    return (
        f"{len(names):,} test photo(s) are among the unlabelled photos that the classifier learned from, so the "
        f"accuracy on new photos may be lower: {a_few(names)}."
    )


def percent(share: float | None) -> str:
    return "-" if share is None else f"{100 * share:.1f}%"


def interval_text(interval: tuple[float, float]) -> str:
    return f"95% interval {percent(interval[0])} to {percent(interval[1])}"


def _accuracy(outcomes: Sequence[ScoredPhoto]) -> float:
    return sum(scored.answer == scored.label for scored in outcomes) / len(outcomes)
