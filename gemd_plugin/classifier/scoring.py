"""How good a classifier is on labelled photos."""

import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.stats import beta

from gemd_plugin.classifier.corrections import Correction, resolved
from gemd_plugin.classifier.fitted import Fitted
from gemd_plugin.classifier.gallery import Entry, file_place
from gemd_plugin.classifier.labels import NONE_OF_THESE, Label, as_classes
from gemd_plugin.classifier.neighbours import Neighbours, sketches
from gemd_plugin.classifier.novelty import CHUNK
from gemd_plugin.data.photo import Photo
from gemd_plugin.errors import DataError, DataWarning, a_few
from gemd_plugin.files import PathLike
from gemd_plugin.printing import plain_text
from gemd_plugin.progress import progress_bar

THRESHOLDS = (0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
NEAREST = 3
_CONFUSIONS = 10
# Distances to the nearest fitted photo, as shares of the usual distance within a class: that of the same pixels in
# another form, and that of a copy that was resized or compressed.
_SAME, _ALIKE = 1e-3, 0.1


class Outcome(NamedTuple):
    """One scored photo.

    Attributes:
        answer: the `likeliest` class, whose probability is `confidence`, or None for "none of these".
        fitted, alike: the classifier was fitted on this photo, or on one that looks just like it.
        near_answer, near_label: the nearest fitted photos of its likeliest class and of its label, by their places.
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
    """`recall` is None for a class without photos, and `precision` for one that was never the answer."""

    photos: int
    precision: float | None
    recall: float | None


@dataclass(frozen=True, repr=False)
class ScoreReport:
    """Prints as `gemd score` does. The figures cover the photos of the classes that the classifier has.

    Attributes:
        outcomes: of every photo that was read, in the order given.
        unreadable: why each of the others was not.
    """

    outcomes: Sequence[Outcome]
    unreadable: Sequence[DataError]
    _fitted: Fitted = field(compare=False)
    _show: bool = False

    @cached_property
    def _known(self) -> list[Outcome]:
        classes = set(self._fitted.classes)
        return [outcome for outcome in self.outcomes if outcome.label in classes]

    @property
    def accuracy(self) -> float:
        """A rejected photo counts as wrong."""
        return _accuracy(self._known)

    @property
    def interval(self) -> tuple[float, float]:
        """The exact 95% binomial interval of the accuracy."""
        return binomial_interval(self.accuracy, len(self._known))

    @property
    def balanced_accuracy(self) -> float:
        """The mean of the classes' recalls."""
        return float(np.mean([own.recall for own in self.classes.values() if own.recall is not None]))

    @property
    def balanced_interval(self) -> tuple[float, float]:
        """The 95% interval of the balanced accuracy."""
        sizes, recalls = np.array([(own.photos, own.recall) for own in self.classes.values() if own.photos]).T
        return balanced_interval(recalls, sizes)

    @cached_property
    def classes(self) -> dict[Label, ClassScore]:
        """Each class's number of photos, precision and recall."""
        sizes, answers = Counter(own.label for own in self._known), Counter(own.answer for own in self._known)
        right = Counter(own.label for own in self._known if own.answer == own.label)
        return {
            label: ClassScore(sizes[label], *(right[label] / n[label] if n[label] else None for n in (answers, sizes)))
            for label in self._fitted.classes
        }

    @property
    def confusions(self) -> list[tuple[Label, Label | None, int]]:
        """(label, answer, photos) of each kind of mistake, the commonest first."""
        pairs = Counter((own.label, own.answer) for own in self._known if own.answer != own.label)
        return [(label, answer, count) for (label, answer), count in pairs.most_common()]

    def at_threshold(self, threshold: float) -> tuple[float, float | None]:
        """The share of photos that get an answer of at least this probability, and the accuracy of those answers."""
        answered = [own for own in self._known if own.answer is not None and own.confidence >= threshold]
        return len(answered) / len(self._known), _accuracy(answered) if answered else None

    @property
    def notes(self) -> list[str]:
        """What makes the figures less than they seem."""
        notes, fresh = [], [own for own in self._known if not own.fitted]
        if fitted := [own.photo.name for own in self.outcomes if own.fitted]:
            rest = f" Without them it is {percent(_accuracy(fresh))}." if fresh else ""
            notes.append(
                f"{len(fitted):,} of the {len(self.outcomes):,} test photos were also fitted, which flatters the "
                f"accuracy: {a_few(fitted)}.{rest}"
            )
        if alike := [own.photo.name for own in self.outcomes if own.alike and not own.fitted]:
            notes.append(f"{len(alike):,} test photo(s) look almost the same as a labelled one: {a_few(alike)}.")
        if foreign := [own for own in self.outcomes if own.label not in self.classes]:
            rejected = sum(own.answer is None for own in foreign)
            overall = (self.accuracy * len(self._known) + rejected) / len(self.outcomes)
            notes.append(
                f"The classifier lacks the classes {a_few(dict.fromkeys(own.label for own in foreign))}. The figures "
                f'leave out their {len(foreign):,} photo(s), of which it called {rejected:,} "{NONE_OF_THESE}". With '
                f"them the accuracy is {percent(overall)}."
            )
        if untested := [label for label, own in self.classes.items() if not own.photos]:
            notes.append(f"There are no test photos of the classes {a_few(untested)}.")
        if self.unreadable:
            notes.append(f"{len(self.unreadable):,} photo(s) could not be read and are left out.")
        return notes

    def save_page(self, path: PathLike, *, title: str = "Classifier report", fitted: Any = None) -> None:
        """Write one HTML file that shows the figures and the photos, and needs no network.

        A classifier holds no pixels. `fitted` gives its photos again, in any form that `predict` takes, if they were
        no files or have moved.
        """
        from gemd_plugin.classifier.page import save_page

        save_page(path, self, self._fitted, title, fitted, self._show)

    def __repr__(self) -> str:
        right, count = round(self.accuracy * len(self._known)), len(self._known)
        lines = [
            f"Accuracy: {percent(self.accuracy)} ({between(self.interval)}; {right:,} of {count:,} photos right).",
            f"Balanced accuracy: {percent(self.balanced_accuracy)} ({between(self.balanced_interval)}).",
        ]
        classes = [
            (name, own.photos, percent(own.precision), percent(own.recall)) for name, own in self.classes.items()
        ]
        lines += _table(("Class", "Photos", "Precision", "Recall"), classes)
        if confusions := self.confusions[:_CONFUSIONS]:
            rows = [(f"{label} -> {NONE_OF_THESE if answer is None else answer}", n) for label, answer, n in confusions]
            lines += _table(("Commonest confusions (label -> answer)", "Photos"), rows)
        bought = [(f"{level:.2f}", *map(percent, self.at_threshold(level))) for level in THRESHOLDS]
        return "\n".join(lines + _table(("Confidence threshold", "Answered", "Accuracy"), bought))


def binomial_interval(share: float, count: float) -> tuple[float, float]:
    """Clopper and Pearson's, at 95%. `count` need not be whole."""
    right, wrong = share * count, (1 - share) * count
    low, high = beta.ppf(0.025, right, wrong + 1) if right else 0, beta.ppf(0.975, right + 1, wrong) if wrong else 1
    return float(low), float(high)


def balanced_interval(recalls: np.ndarray, sizes: np.ndarray) -> tuple[float, float]:
    """The binomial interval of the mean p of K recalls, as if it came from fewer photos of even classes.

    That number is K^2 / sum(1 / n_k), or p (1 - p) / var(p) where the small classes are the uncertain ones.
    """
    shrunk = (recalls * sizes + 0.5) / (sizes + 1)  # or a small class without a mistake would seem certain
    spread = shrunk.mean() * (1 - shrunk.mean())
    count = len(sizes) ** 2 * min(1 / (1 / sizes).sum(), spread / (shrunk * (1 - shrunk) / sizes).sum())
    return binomial_interval(float(recalls.mean()), count)


def percent(share: float | None) -> str:
    return "-" if share is None else f"{100 * share:.1f}%"


def between(interval: tuple[float, float]) -> str:
    return f"95% interval {percent(interval[0])} to {percent(interval[1])}"


def with_corrections(
    photos: Sequence[Photo], labels: Sequence[Label], corrections: Sequence[Correction]
) -> tuple[list[Photo], list[Label]]:
    """Test photos without those that are to be removed, and with their corrected labels."""
    entries = []
    for photo, label in zip(photos, labels, strict=True):
        try:
            entries.append(Entry(label, photo.key(), photo.name, file_place(photo.name)))
        except DataError:
            entries.append(Entry(label, "unreadable", photo.name))
    changes, _ = resolved([own._replace(adds=False) for own in corrections], entries, sorted(set(labels)), "test")
    pairs = [(photo, changes.get(entry, entry.label)) for photo, entry in zip(photos, entries, strict=True)]
    return [photo for photo, label in pairs if label is not None], [label for _, label in pairs if label is not None]


def score_photos(
    fitted: Fitted, photos: Sequence[Photo], labels: Sequence[Label], reject: float | None, show: bool
) -> ScoreReport:
    """Classify the photos, and warn of what makes the figures less than they seem."""
    classes, head = fitted.classes, fitted.model.head
    labels = as_classes(labels, classes)
    if set(labels).isdisjoint(classes):
        raise DataError(
            f"No test photo is of a class that the classifier has. Its classes are {a_few(classes)}, and the photos' "
            f"are {a_few(dict.fromkeys(labels))}. Give photos of its classes, under the same names."
        )
    neighbours, keys = Neighbours(head, fitted.gallery), {entry.key for entry in fitted.gallery.entries}
    familiarity = fitted.decision.familiarity
    usual = float(familiarity.known.median()) if len(familiarity.known) else familiarity.between / 10
    outcomes, unreadable, pending = [], [], zip(fitted.answers(photos, reject), labels, strict=True)
    with progress_bar(len(photos), "scoring", "photo", show=show) as bar:
        while chunk := list(islice(pending, CHUNK // 4)):
            bar.update(len(chunk))
            unreadable += [answer.reading.fault for answer, _ in chunk if answer.reading.fault]
            if not (read := [(answer, label) for answer, label in chunk if not answer.reading.fault]):
                continue
            vectors = sketches(head, torch.stack([answer.description for answer, _ in read]))  # type: ignore[misc]
            for (answer, label), cosines in zip(read, neighbours.cosines(vectors), strict=True):
                (photo, key, _), row, rejected, _ = answer
                likeliest, distance = classes[row.argmax()], 1 - float(cosines.max())
                seen = key in keys or distance < _SAME * usual, distance < _ALIKE * usual
                near = [neighbours.nearest(cosines, own, NEAREST) for own in (likeliest, label)]
                given = None if rejected else likeliest
                outcomes.append(Outcome(photo, str(key), label, given, likeliest, float(row.max()), *seen, *near))
    report = ScoreReport(outcomes, unreadable, fitted, show)
    if not report._known:
        raise DataError(f"No test photo of the classifier's classes can be read. {unreadable[0]}")
    for remark in (*map(str, unreadable[:20]), *report.notes):
        warnings.warn(remark, DataWarning, stacklevel=3)
    return report


def _accuracy(outcomes: Sequence[Outcome]) -> float:
    return sum(own.answer == own.label for own in outcomes) / len(outcomes)


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """A blank line, then columns of which the first is flush left."""
    cells = [[plain_text(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["", *("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells)]
