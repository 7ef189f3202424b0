"""Writes the page of `gemd score --html`. This file collects the data as JSON, and page.js shows it.

The JSON names a class by its index into "classes", and a fitted photo by its index into "fitted".
"""

import base64
import io
import json
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from importlib.resources import files
from string import Template
from typing import Any, NamedTuple

from PIL import Image

from gemd_plugin.classifier.fitted import FittedClassifier
from gemd_plugin.classifier.labels import NONE_OF_THESE, Label
from gemd_plugin.classifier.scoring import NEAREST, THRESHOLDS, ScoredPhoto, ScoreReport, interval_text, percent
from gemd_plugin.data.photo import Photo
from gemd_plugin.errors import DataError, DataWarning
from gemd_plugin.figures.heat import heat_map
from gemd_plugin.figures.positions import UndefinedFigureError
from gemd_plugin.files import PathLike, digest, write_text
from gemd_plugin.outputs import Kind, Output, check_outputs, starts_like
from gemd_plugin.printing import encodable
from gemd_plugin.progress import progress_bar

PAGE = Kind(
    "a page of gemd score", starts_like(rb'<!doctype html>.{0,100}<meta name="generator" content="gemd score">')
)

_TOTAL_PIXELS = 100_000_000  # of all thumbnails together; they then take about 30 MB
_MIN_SIDE, _MAX_SIDE = 64, 256
_MAX_SUSPECTS = 500
_SURE = 0.8  # a test photo's label is doubted if another class has at least this probability


class _FittedSuspect(NamedTuple):
    """A fitted photo that cross-validation put into another class. The fields are as in `ScoredPhoto`."""

    likeliest: Label
    confidence: float
    near_answer: list[int]
    near_label: list[int]


def save_page(
    path: PathLike, report: ScoreReport, fitted: FittedClassifier, title: str, sources: Any, show: bool
) -> None:
    """Write the page. Fitted photos whose files are not in place are looked for in `sources`."""
    check_outputs(Output(path, PAGE, "path"), announce=False)
    data = {"title": encodable(title), **_page_data(report, fitted, sources, show)}
    # With "<" escaped, no name can close the script element that holds the data.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    template = Template(_resource("page.html"))
    write_text(path, template.substitute(style=_resource("page.css"), script=_resource("page.js"), data=text))


def _resource(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def _page_data(report: ScoreReport, fitted: FittedClassifier, sources: Any, show: bool) -> dict[str, Any]:
    outcomes, entries, model = report.outcomes, fitted.gallery.entries, fitted.model
    class_index = _class_indices(report, fitted)
    suspects, suspect_count = _fitted_suspects(fitted)
    shown_rows = _rows_to_show(outcomes, suspects)
    mistakes = sum(not _is_right(scored, report) for scored in outcomes)
    side = _thumbnail_side(len(outcomes) + mistakes + len(shown_rows))  # a mistake has a heat map too
    cards = _PhotoCards(class_index, {row: index for index, row in enumerate(shown_rows)}, side)

    fitted_photos = _find_fitted_photos(fitted, shown_rows, sources)
    fitted_cards = []
    for row in shown_rows:
        entry = entries[row]
        fitted_cards.append(cards.make(entry.name, entry.key, entry.label, fitted_photos[row], suspects.get(row)))
    test_cards, heat_notes = _test_cards(report, fitted, cards, show)
    all_cards = [*fitted_cards, *test_cards]

    notes = [*report.notes, *heat_notes]
    missing = sum(photo is None for photo in fitted_photos.values())
    if missing:
        notes.append(
            f"{missing:,} fitted photo(s) are shown by name only, because their files are not where they were at the "
            "fit. Say where they are with --fitted, or with fitted= in Python."
        )
        warnings.warn(notes[-1], DataWarning, stacklevel=4)

    doubted = _doubted_test_photos(report)
    return {
        # The browser keeps the user's marks under this id.
        "id": digest([card["key"] for card in all_cards], [card["label"] for card in all_cards]),
        "subtitle": f"{len(fitted.classes):,} classes, fitted on {len(entries):,} photos. "
        f"{model.head.name or 'A head'} on {model.backbone.name} at {model.preprocessing.size} px.",
        "figures": _headline_figures(report, mistakes),
        "notes": [encodable(note) for note in notes],
        "classes": [NONE_OF_THESE if label is None else encodable(str(label)) for label in class_index],
        "known": len(fitted.classes),
        "none": class_index.get(None, -1),
        "byClass": [
            (class_index[label], score.photos, score.recall, score.precision) for label, score in report.classes.items()
        ],
        "thresholds": [(level, *report.at_threshold(level)) for level in THRESHOLDS],
        "curve": [(level / 100, *report.at_threshold(level / 100)) for level in range(100)],
        "suspects": {"fitted": [cards.fitted_index[row] for row in suspects], "test": doubted},
        "summaries": {
            "fitted": _fitted_summary(fitted, suspect_count),
            "test": f"{len(doubted):,} got another class than their label, with a probability of at least {_SURE:.0%}.",
        },
        "fitted": fitted_cards,
        "tested": test_cards,
    }


def _class_indices(report: ScoreReport, fitted: FittedClassifier) -> dict[Label | None, int]:
    """Number the classifier's classes, then the other classes of the test photos, then `None` for "none of these"."""
    labels: list[Label | None] = [*fitted.classes, *(scored.label for scored in report.outcomes)]
    if any(scored.answer is None for scored in report.outcomes):
        labels.append(None)
    return {label: index for index, label in enumerate(dict.fromkeys(labels))}


def _is_right(scored: ScoredPhoto, report: ScoreReport) -> bool:
    """For a photo of a class that the classifier lacks, the right answer is "none of these"."""
    return scored.answer == (scored.label if scored.label in report.classes else None)


def _headline_figures(report: ScoreReport, mistakes: int) -> list[tuple[str, str, str]]:
    recalls = {label: score.recall for label, score in report.classes.items() if score.recall is not None}
    worst = min(recalls, key=lambda label: recalls[label])
    return [
        ("Accuracy", percent(report.accuracy), interval_text(report.interval)),
        ("Balanced accuracy", percent(report.balanced_accuracy), interval_text(report.balanced_interval)),
        ("Mistakes", f"{mistakes:,}", f"among {len(report.outcomes):,} test photos"),
        ("Lowest recall", percent(recalls[worst]), encodable(str(worst))),
    ]


# Photos that may be mislabelled.


def _doubted_test_photos(report: ScoreReport) -> list[int]:
    """Return the indices of test photos that confidently got another class than their label, the surest first."""
    doubted = [
        index
        for index, scored in enumerate(report.outcomes)
        if scored.label in report.classes and scored.answer not in (scored.label, None) and scored.confidence >= _SURE
    ]
    return sorted(doubted, key=lambda index: -report.outcomes[index].confidence)


def _fitted_suspects(fitted: FittedClassifier) -> tuple[dict[int, _FittedSuspect], int]:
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
        suspects[row] = _FittedSuspect(likeliest, float(confidence[row]), near_answer, near_label)
    return suspects, len(wrong)


def _fitted_summary(fitted: FittedClassifier, suspects: int) -> str:
    if fitted.decision.held_out.isnan().all():
        return "They were not cross-validated, so nothing is known of their labels."
    summary = f"Cross-validation gave {suspects:,} to another class."
    if suspects > _MAX_SUSPECTS:
        return f"{summary} The {_MAX_SUSPECTS} least probable labels are shown."
    return f"{summary} The least probable label comes first."


# The photos and their thumbnails.


class _PhotoCards(NamedTuple):
    """Makes the JSON object of a photo. `fitted_index` maps a row of the gallery to its index into "fitted"."""

    class_index: Mapping[Label | None, int]
    fitted_index: Mapping[int, int]
    side: int

    def make(
        self, name: str, key: str, label: Label, photo: Photo | None, result: ScoredPhoto | _FittedSuspect | None
    ) -> dict[str, Any]:
        image = _thumbnail(photo, self.side)
        card: dict[str, Any] = {"name": encodable(name), "key": key, "label": self.class_index[label], "image": image}
        if result is not None:
            card["likeliest"] = self.class_index[result.likeliest]
            card["confidence"] = result.confidence
            card["nearAnswer"] = [self.fitted_index[row] for row in result.near_answer]
            card["nearLabel"] = [self.fitted_index[row] for row in result.near_label]
        return card


def _test_cards(
    report: ScoreReport, fitted: FittedClassifier, cards: _PhotoCards, show: bool
) -> tuple[list[dict[str, Any]], list[str]]:
    """Return the test photos' cards, with a heat map for each mistake, and a note if heat maps cannot be drawn."""
    test_cards = []
    notes: list[str] = []
    with progress_bar(len(report.outcomes), "drawing", "photo", show=show) as bar:
        for scored in report.outcomes:
            card = cards.make(scored.photo.name, scored.key, scored.label, scored.photo, scored)
            card["answer"] = cards.class_index[scored.answer]
            card["right"] = _is_right(scored, report)
            if not card["right"] and card["image"] and not notes:
                try:
                    card["heat"] = _heat(fitted, scored.photo, card["likeliest"], cards.side)
                except UndefinedFigureError as error:
                    notes.append(f"There are no heat maps. {error}")
            test_cards.append(card)
            bar.update()
    return test_cards, notes


def _rows_to_show(outcomes: Sequence[ScoredPhoto], suspects: Mapping[int, _FittedSuspect]) -> list[int]:
    """The page holds only those fitted photos that are suspects or some photo's nearest neighbours."""
    rows = set(suspects)
    results: list[ScoredPhoto | _FittedSuspect] = [*outcomes, *suspects.values()]
    for result in results:
        rows.update(result.near_answer, result.near_label)
    return sorted(rows)


def _find_fitted_photos(fitted: FittedClassifier, rows: Iterable[int], sources: Any) -> dict[int, Photo | None]:
    """Look for each photo where it was at the fit, and then in `sources` by its content."""
    entries = fitted.gallery.entries
    photos = {row: entries[row].find() for row in rows}
    by_key = {}
    if sources is not None and None in photos.values():
        for source in fitted.find_photos(sources):
            with suppress(DataError):
                by_key[source.key()] = source
    return {row: photo or by_key.get(entries[row].key) for row, photo in photos.items()}


def _thumbnail_side(count: int) -> int:
    return min(max(math.isqrt(_TOTAL_PIXELS // count), _MIN_SIDE), _MAX_SIDE)


def _thumbnail(photo: Photo | None, side: int) -> str | None:
    if photo is None:
        return None
    try:
        return _encoded(photo.load(), side)
    except DataError:
        return None


def _heat(fitted: FittedClassifier, photo: Photo, column: int, side: int) -> str:
    picture = photo.load()
    drawn = heat_map(fitted.model, picture, column).draw()
    if fitted.model.preprocessing.resize in ("squash", "stretch"):  # restore the photo's aspect ratio
        width, height = (max(1, drawn.width * edge // max(picture.size)) for edge in picture.size)
        drawn = drawn.resize((width, height))
    return _encoded(drawn, side)


def _encoded(picture: Image.Image, side: int) -> str:
    """Shrink a picture to at most `side` pixels, and return it as WebP in base64."""
    small = picture.copy()
    small.thumbnail((side, side))
    file = io.BytesIO()
    small.save(file, "WEBP", quality=70, method=2)
    return base64.b64encode(file.getvalue()).decode()
