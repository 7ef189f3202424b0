"""The photos that may be mislabelled, for the page of `gemd score`."""

from typing import NamedTuple

from gemd_plugin.classifier.fitted import FittedClassifier
from gemd_plugin.classifier.labels import Label
from gemd_plugin.classifier.scored_photos import NEAREST
from gemd_plugin.classifier.scoring import ScoreReport

_MAX_SUSPECTS = 500
_SURE = 0.8  # a test photo's label is doubted if another class has at least this probability


class FittedSuspect(NamedTuple):
    """A fitted photo that cross-validation put into another class. The fields are as in `ScoredPhoto`."""

    likeliest: Label
    confidence: float
    near_answer: list[int]
    near_label: list[int]


def doubted_test_photos(report: ScoreReport) -> list[int]:
    """Return the indices of test photos that confidently got another class than their label, the surest first."""
    doubted = [
        index
        for index, scored in enumerate(report.outcomes)
        if scored.label in report.classes and scored.answer not in (scored.label, None) and scored.confidence >= _SURE
    ]
    return sorted(doubted, key=lambda index: -report.outcomes[index].confidence)


def fitted_suspects(fitted: FittedClassifier) -> tuple[dict[int, FittedSuspect], int]:
    """Return the suspects to show, by their rows and with the least probable label first, and the number of all."""
    gallery, held_out = fitted.gallery, fitted.decision.held_out
    targets = gallery.targets.cpu()
    confidence, guesses = held_out.max(1)
    wrong = ((guesses != targets) & ~confidence.isnan()).nonzero()[:, 0]
    shown = wrong[held_out[wrong, targets[wrong]].argsort(stable=True)][:_MAX_SUSPECTS]
    neighbours = fitted.neighbours()
    suspects = {}
    for row, cosines in zip(shown.tolist(), neighbours.cosines(neighbours.sketches[shown]), strict=True):
        likeliest = gallery.classes[guesses[row]]
        near_answer = neighbours.nearest(cosines, likeliest, NEAREST)
        classmates = neighbours.nearest(cosines, gallery.entries[row].label, NEAREST + 1)  # the photo is among them
        near_label = [other for other in classmates if other != row][:NEAREST]
        suspects[row] = FittedSuspect(likeliest, float(confidence[row]), near_answer, near_label)
    return suspects, len(wrong)


def fitted_summary(fitted: FittedClassifier, suspects: int) -> str:
    if fitted.decision.held_out.isnan().all():
        return "They were not cross-validated, so nothing is known of their labels."
    summary = f"Cross-validation gave {suspects:,} to another class."
    if suspects > _MAX_SUSPECTS:
        return f"{summary} The {_MAX_SUSPECTS} least probable labels are shown."
    return f"{summary} The least probable label comes first."


def doubted_summary(doubted: int) -> str:
    return f"{doubted:,} got another class than their label, with a probability of at least {_SURE:.0%}."
