"""What cross-validation says about a classifier and its photos."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from scipy.stats import binomtest
from torch import Tensor

from gemd_plugin.classifier.gallery import Entry
from gemd_plugin.classifier.labels import Label
from gemd_plugin.printing import plain_text

_SHOWN = 10


class Suspect(NamedTuple):
    """A photo that cross-validation gave to another class, and the probability that it left to its label."""

    name: str
    label: Label
    looks_like: Label
    probability: float


@dataclass(frozen=True)
class FitReport:
    """Prints as a few sentences.

    Attributes:
        tested: how many photos were held out. A class's only photo cannot be.
        accuracy, interval: the share of those that were right, and its exact 95% binomial interval; or None.
        suspects: the others, the most likely mislabelled first.
        unlabelled: how many unlabelled photos it learned from too.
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
            remedy = "a class needs two photos for that" if self.photos == self.classes else "it is switched off"
            return f"{lines[0]}\nThere is no cross-validated accuracy: {remedy}."
        low, high = math.floor(100 * self.interval[0]), math.ceil(100 * self.interval[1])
        right = self.tested - len(self.suspects)
        lines.append(
            f"Cross-validated accuracy: {low}% to {high}% (95% interval; {right} of {self.tested} held-out "
            "photos right)."
        )
        if alone := self.photos - self.tested:
            lines.append(f"It leaves out {alone} class(es) with a single photo.")
        if self.suspects:
            lines.append("Most likely mislabelled:")
        lines += [
            f"  {name}: labelled {label} (probability {probability:.2f}), looks like {looks_like}"
            for name, label, looks_like, probability in self.suspects[:_SHOWN]
        ]
        if self.suspects[_SHOWN:]:
            lines.append(f"  and {len(self.suspects) - _SHOWN} more")
        return "\n".join(map(plain_text, lines))


def fit_report(entries: Sequence[Entry], classes: Sequence[Label], held_out: Tensor, unlabelled: int = 0) -> FitReport:
    """From the probabilities [N, ways] of held-out photos, NaN for the others."""
    column = {label: place for place, label in enumerate(classes)}
    tested = [(entry, row) for entry, row in zip(entries, held_out, strict=True) if not row[0].isnan()]
    if not tested:
        return FitReport(len(entries), len(classes), 0, None, None, (), unlabelled)
    suspects = [
        Suspect(entry.name, entry.label, guess, float(row[column[entry.label]]))
        for entry, row in tested
        if (guess := classes[int(row.argmax())]) != entry.label
    ]
    suspects.sort(key=lambda suspect: suspect.probability)
    test = binomtest(len(tested) - len(suspects), len(tested))
    low, high = map(float, test.proportion_ci(0.95, "exact"))
    accuracy = float(test.statistic)
    return FitReport(len(entries), len(classes), len(tested), accuracy, (low, high), tuple(suspects), unlabelled)
