"""A few models from small to most accurate, and their comparison on the user's own photos."""

import shlex
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gemd_plugin.classifier.estimator import ImageClassifier
from gemd_plugin.classifier.model import PHOTO_BACKBONE
from gemd_plugin.classifier.report import FitReport, whole_percents
from gemd_plugin.data.photo import Photo
from gemd_plugin.printing import text_table

Settings = Mapping[str, Any]
"""Arguments of `ImageClassifier`. Each is also a flag of `gemd fit`."""

PRESETS: dict[str, Settings] = {
    "small": {"backbone": "resnet18.a1_in1k", "image_size": 128},
    "linear probe": {"backbone": PHOTO_BACKBONE, "head": "rfs:stages=token,c=1000"},
    "one backbone": {"backbone": PHOTO_BACKBONE},
    "default": {},
    "with views": {"views": ["mirror"]},  # on validation classes, zoom lost accuracy
}

_TIMED_PHOTOS = 16


class Trial(NamedTuple):
    """What one model achieved, and what it costs. `seconds` is the time to read and classify one photo."""

    name: str
    settings: Settings
    report: FitReport
    seconds: float
    file_bytes: int


def measure_model(name: str, settings: Settings, classifier: ImageClassifier, photos: Sequence[Photo]) -> Trial:
    """Time and save a classifier that was made with `settings` and fitted on `photos`."""
    if not classifier.report_.tested:
        raise ValueError(
            "--compare tests each model on held-out photos, but every class has only one photo. Add a second, "
            "different photo to the classes, or leave out --compare."
        )
    timed = photos[:_TIMED_PHOTOS]
    started = time.perf_counter()
    classifier.predict_proba(timed)
    seconds = (time.perf_counter() - started) / len(timed)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.safetensors")
        classifier.save(file)
        return Trial(name, settings, classifier.report_, seconds, file.stat().st_size)


def comparison_text(trials: Sequence[Trial]) -> str:
    """The table of results, the flags of each model, and a sentence on how to choose."""
    header = ("Model", "Accuracy", "95% interval", "Time a photo", "File")
    lines = [f"Cross-validated on the same {trials[0].report.tested} held-out photos:"]
    lines += text_table(header, map(_table_row, trials))
    lines += ["", "To pick a model, give gemd fit its flags:"]
    lines += [f"  {trial.name}: {_flags(trial.settings) or '(none)'}" for trial in trials]
    return "\n".join([*lines, "", _advice(trials)])


def _table_row(trial: Trial) -> list[str]:
    report = trial.report
    assert report.accuracy is not None and report.interval is not None
    low, high = whole_percents(report.interval)
    costs = [f"{1000 * trial.seconds:,.0f} ms", f"{trial.file_bytes / 1e6:,.0f} MB"]
    return [trial.name, f"{report.accuracy:.1%}", f"{low}% to {high}%", *costs]


def _flags(settings: Settings) -> str:
    words = []
    for name, value in settings.items():
        words.append(f"--{name.replace('_', '-')}")
        if value is not True:
            words += map(str, value if isinstance(value, list) else [value])
    return shlex.join(words)


def _advice(trials: Sequence[Trial]) -> str:
    """The best of several rows is often best by chance. So name it only if it is beyond the default's interval."""
    default = next(trial for trial in trials if not trial.settings)
    best = max(trials, key=lambda trial: (trial.report.accuracy, -trial.seconds))
    assert default.report.interval is not None and best.report.accuracy is not None
    if best.report.accuracy > default.report.interval[1]:
        return f'On these photos, "{best.name}" is clearly more accurate than the default.'
    return "No model is clearly more accurate than the default here. Keep it, unless you need a faster or smaller one."
