"""The report of a fit: the cross-validated accuracy, and the photos that may be mislabelled."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

from torch import Tensor

from gemd_plugin.classifier.decision import Decision
from gemd_plugin.classifier.gallery import Gallery, PhotoEntry
from gemd_plugin.classifier.intervals import binomial_interval
from gemd_plugin.classifier.labels import Label
from gemd_plugin.classifier.novelty import DEFAULT_REJECT
from gemd_plugin.errors import a_few
from gemd_plugin.maths.moments import gram
from gemd_plugin.printing import counted, plain_text

_SHOWN_SUSPECTS = 10
# The distance within a class, over that to the other classes. It was above 0.3 for 99% of classes of different
# photos, on the data for choosing settings. It was below 0.15 for bursts of steel defects.
_ALL_ALIKE = 0.2


class Suspect(NamedTuple):
    """A labelled photo that cross-validation put into another class.

    Attributes:
        name: The photo's path, or a name such as "Photo 3".
        label: The label that it was given.
        looks_like: The class that it was put into.
        probability: The cross-validated probability of `label`.
    """

    name: str
    label: Label
    looks_like: Label
    probability: float


class UnknownClasses(NamedTuple):
    """What "none of these" caught when each class was left out in turn, and its photos were shown as strangers.

    Attributes:
        caught: The number of those photos that were rejected.
        photos: The number that were shown.
        rate: The share of photos of known classes that this limit may lose: the classifier's `reject`, or 0.05.
        cautions: Sentences on why the limit, or this estimate, may be wrong for these labelled photos.
    """

    caught: int
    photos: int
    rate: float
    cautions: tuple[str, ...] = ()

    @property
    def share(self) -> float:
        return self.caught / self.photos

    def __str__(self) -> str:
        return (
            f"With reject={self.rate:g}, about {self.share:.0%} of the photos of an unknown class get 'none of these' "
            f"({self.caught} of {self.photos}, leaving out each class in turn)."
        )


def reject_cautions(unknown: UnknownClasses, decision: Decision, gallery: Gallery) -> tuple[str, ...]:
    """Say what makes "none of these" unreliable with these photos. They must be of at least two classes."""
    shots, cautions = gallery.targets.bincount().cpu(), []
    if 2 * shots.max() >= shots.sum() and unknown.caught < unknown.photos:
        cautions.append("The true share is probably higher, because leaving out the largest class leaves few photos.")

    gaps = 1 - gram(decision.familiarity.centres).cpu()  # the mean distances between the photos of two classes
    within = gaps.diagonal() * shots / (shots - 1).clamp_min(1)  # without each photo's distance to itself
    between = (gaps.sum(1) - gaps.diagonal()) / (len(shots) - 1)
    is_alike = (shots > 1) & (within < _ALL_ALIKE * between)
    if is_alike.any():
        names = a_few(list(compress(gallery.classes, is_alike)))
        cautions.append(
            f"The photos within {names} are nearly the same. If new ones vary more, reject will answer 'none of these' "
            "for them too. In that case, add more varied photos."
        )
    elif decision.process is None:
        cautions.append("With so few different photos, reject may lose far more photos of known classes than its rate.")
    return tuple(cautions)


def unknown_classes(decision: Decision, reject: float | None) -> UnknownClasses | None:
    """Return `None` if there are too few photos for an estimate, or if a file of an earlier release lacks it."""
    strangers, rate = decision.novelty.strangers, DEFAULT_REJECT if reject is None else float(reject)
    # With one photo a class, the limit comes from the very distances that it would judge.
    if decision.held_out.shape[1] < 2 or not len(strangers) or not len(decision.novelty.known):
        return None
    return UnknownClasses(int((strangers > decision.novelty.limit(rate)).sum()), len(strangers), rate)


@dataclass(frozen=True)
class FitReport:
    """What cross-validation found. It is `ImageClassifier.report_`, and it prints as a few sentences.

    Attributes:
        photos: The number of labelled photos.
        classes: The number of classes that have photos.
        tested: The number of photos that were held out. A class's only photo cannot be held out.
        accuracy: The share of held-out photos that were classified correctly, or `None` if there were none.
        interval: The exact 95% binomial interval of the accuracy, or `None`.
        suspects: The held-out photos that were classified wrongly. The most likely mislabelled one comes first.
        unlabelled: The number of unlabelled photos that the fit used.
        unknown: How well "none of these" catches a class like the known ones. It has the `share`, the counts
            `caught` and `photos`, and `cautions` in words. It is `None` with one photo a class, and in files of
            earlier releases.

    Examples:
        >>> backbone = gp.create_backbone("resnet12", widths=(8, 8, 16, 16), image_size=32)
        >>> report = gp.ImageClassifier(backbone, verbose=False).fit("photos").report_
        >>> report.tested, report.accuracy, report.suspects
        (18, 1.0, ())
    """

    photos: int
    classes: int
    tested: int
    accuracy: float | None
    interval: tuple[float, float] | None
    suspects: tuple[Suspect, ...]
    unlabelled: int = 0
    unknown: UnknownClasses | None = None

    def __str__(self) -> str:
        pool = f" and {self.unlabelled} unlabelled ones" if self.unlabelled else ""
        lines = [f"Fitted {self.classes} classes on {self.photos} photos{pool}.", *self._accuracy_lines()]
        if self.unknown is not None:
            lines += [str(self.unknown), *self.unknown.cautions]
        return "\n".join(map(plain_text, [*lines, *self._suspect_lines()]))

    def _accuracy_lines(self) -> list[str]:
        if self.interval is None:
            reason = "a class needs two photos for that" if self.photos == self.classes else "it is switched off"
            return [f"There is no cross-validated accuracy: {reason}."]
        low, high = whole_percents(self.interval)
        right = self.tested - len(self.suspects)
        lines = [
            f"Cross-validated accuracy: {low}% to {high}% (95% interval; {right} of {self.tested} held-out "
            "photos right)."
        ]
        if self.tested < self.photos:
            lines.append(f"It leaves out {counted(self.photos - self.tested, 'class', 'classes')} with a single photo.")
        return lines

    def _suspect_lines(self) -> list[str]:
        lines = ["Most likely mislabelled:"] if self.suspects else []
        for name, label, looks_like, probability in self.suspects[:_SHOWN_SUSPECTS]:
            lines.append(f"  {name}: labelled {label} (probability {probability:.2f}), looks like {looks_like}")
        if len(self.suspects) > _SHOWN_SUSPECTS:
            lines.append(f"  and {len(self.suspects) - _SHOWN_SUSPECTS} more")
        return lines


def whole_percents(interval: tuple[float, float]) -> tuple[int, int]:
    """Round an interval outwards."""
    return math.floor(100 * interval[0]), math.ceil(100 * interval[1])


def fit_report(
    entries: Sequence[PhotoEntry], classes: Sequence[Label], held_out: Tensor, unlabelled: int = 0
) -> FitReport:
    """Make the report from the held-out probabilities [N, ways], which are NaN for photos that were not held out."""
    column_of = {label: column for column, label in enumerate(classes)}
    tested = [(entry, row) for entry, row in zip(entries, held_out, strict=True) if not row[0].isnan()]
    if not tested:
        return FitReport(len(entries), len(classes), 0, None, None, (), unlabelled)
    suspects = []
    for entry, probabilities in tested:
        likeliest = classes[int(probabilities.argmax())]
        if likeliest != entry.label:
            suspects.append(Suspect(entry.name, entry.label, likeliest, float(probabilities[column_of[entry.label]])))
    suspects.sort(key=lambda suspect: suspect.probability)
    accuracy = (len(tested) - len(suspects)) / len(tested)
    interval = binomial_interval(accuracy, len(tested))
    return FitReport(len(entries), len(classes), len(tested), accuracy, interval, tuple(suspects), unlabelled)
