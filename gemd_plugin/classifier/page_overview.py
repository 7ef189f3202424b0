"""The figures and commands on the page of `gemd score`. Shares are text, so that they round as the command's do."""

import shlex
from collections.abc import Sequence
from typing import Any, NamedTuple

from gemd_plugin.classifier.labels import UNSURE
from gemd_plugin.classifier.prediction import AnswerRule
from gemd_plugin.classifier.scored_photos import ScoredPhoto, count_answers
from gemd_plugin.classifier.scoring import THRESHOLDS, ScoreReport, interval_text, percent, setup_of
from gemd_plugin.printing import encodable

_FIRST_THRESHOLD = 0.9  # where the slider starts, if the photos were scored without a threshold


class TypedWords(NamedTuple):
    """What the user typed, for the commands that the page shows.

    Attributes:
        model: MODEL, and the flags that are needed to load it.
        score: The arguments of `gemd score`, without --corrections.
    """

    model: Sequence[str]
    score: Sequence[str]


def overview(report: ScoreReport) -> dict[str, Any]:
    setup = setup_of(report)
    fitted, model = setup.classifier, setup.classifier.model
    counted = [scored for scored in report.outcomes if scored.label in report.classes]
    threshold = _FIRST_THRESHOLD if setup.rule.threshold is None else setup.rule.threshold
    return {
        "subtitle": f"{len(fitted.classes):,} classes, fitted on {len(fitted.gallery.entries):,} photos. "
        f"{model.head.name or 'A head'} on {model.backbone.name} at {model.preprocessing.size} px.",
        "figures": _headline_figures(report, counted),
        "byClass": [
            {"photos": score.photos, "recall": _share(score.recall), "precision": _share(score.precision)}
            for score in report.classes.values()
        ],
        "curve": [_at_threshold(report, counted, level / 100) for level in range(100)],
        "levels": [round(100 * level) for level in THRESHOLDS],
        "start": _at_threshold(report, counted, threshold),
    }


def commands(rule: AnswerRule, typed: TypedWords | None) -> dict[str, str]:
    """The page adds --corrections or --threshold. A page that was saved from Python has placeholders."""
    model, score = typed or TypedWords(["MODEL"], ["MODEL", "DATA"])
    reject = [] if rule.reject is None else ["--reject", str(rule.reject)]
    words = {
        "correct": [model[0], "corrections.csv", *model[1:]],
        "score": score,
        "predict": [model[0], "PHOTOS", *model[1:], *reject],
        "export": [*model, *reject],
    }
    return {name: encodable(shlex.join(["gemd", name, *arguments])) for name, arguments in words.items()}


def _headline_figures(report: ScoreReport, counted: Sequence[ScoredPhoto]) -> list[tuple[str, str, str]]:
    recalls = {label: score.recall for label, score in report.classes.items() if score.recall is not None}
    worst = min(recalls, key=lambda label: recalls[label])
    mistakes = sum(photos for _, _, photos in report.confusions)
    among = f"among {len(counted):,} test photos"
    if unsure := sum(scored.unsure for scored in counted):
        among += f", of which {unsure:,} got the answer {UNSURE!r}"
    return [
        ("Accuracy", percent(report.accuracy), interval_text(report.interval)),
        ("Balanced accuracy", percent(report.balanced_accuracy), interval_text(report.balanced_interval)),
        ("Mistakes", f"{mistakes:,}", among),
        ("Lowest recall", percent(recalls[worst]), encodable(worst) if isinstance(worst, str) else f"class {worst}"),
    ]


def _at_threshold(report: ScoreReport, counted: Sequence[ScoredPhoto], threshold: float) -> dict[str, Any]:
    answered, accuracy = report.at_threshold(threshold)
    counts = count_answers(counted, threshold)._asdict()
    return {"threshold": float(threshold), **counts, "answered": _share(answered), "accuracy": _share(accuracy)}


def _share(value: float | None) -> dict[str, Any]:
    return {"value": value, "text": percent(value)}
