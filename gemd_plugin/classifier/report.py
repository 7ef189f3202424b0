"""The report of a fit: the cross-validated accuracy, and the photos that may be mislabelled."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from gemd_plugin.classifier.gallery import PhotoEntry
from gemd_plugin.classifier.labels import Label
from gemd_plugin.classifier.scoring import binomial_interval
from gemd_plugin.printing import plain_text

_SHOWN_SUSPECTS = 10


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

    def __str__(self) -> str:
        pool = f" and {self.unlabelled} unlabelled ones" if self.unlabelled else ""
        lines = [f"Fitted {self.classes} classes on {self.photos} photos{pool}."]
        if self.interval is None:
            reason = "a class needs two photos for that" if self.photos == self.classes else "it is switched off"
            return f"{lines[0]}\nThere is no cross-validated accuracy: {reason}."
        low, high = math.floor(100 * self.interval[0]), math.ceil(100 * self.interval[1])
        right = self.tested - len(self.suspects)
        lines.append(
            f"Cross-validated accuracy: {low}% to {high}% (95% interval; {right} of {self.tested} held-out "
            "photos right)."
        )
        if self.tested < self.photos:
            lines.append(f"It leaves out {self.photos - self.tested} class(es) with a single photo.")
        if self.suspects:
            lines.append("Most likely mislabelled:")
        for name, label, looks_like, probability in self.suspects[:_SHOWN_SUSPECTS]:
            lines.append(f"  {name}: labelled {label} (probability {probability:.2f}), looks like {looks_like}")
        if len(self.suspects) > _SHOWN_SUSPECTS:
            lines.append(f"  and {len(self.suspects) - _SHOWN_SUSPECTS} more")
        return "\n".join(map(plain_text, lines))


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
