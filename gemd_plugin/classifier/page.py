"""Writes the page of `gemd score --html`. This file collects the data as JSON, and the scripts in page_files show it.

The JSON names a class by its index into "classes", and a fitted photo by its row in the classifier's gallery.
"""

import base64
import io
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from PIL import Image

from gemd_plugin.classifier.fitted import FittedClassifier
from gemd_plugin.classifier.labels import NONE_OF_THESE, UNSURE, Label
from gemd_plugin.classifier.page_file import PAGE, write_page
from gemd_plugin.classifier.page_overview import TypedWords, commands, overview
from gemd_plugin.classifier.rounds import Rounds
from gemd_plugin.classifier.scored_photos import ScoredPhoto
from gemd_plugin.classifier.scoring import ScoreReport, setup_of
from gemd_plugin.classifier.suspects import (
    FittedSuspect,
    doubted_summary,
    doubted_test_photos,
    fitted_summary,
    fitted_suspects,
)
from gemd_plugin.data.photo import Photo
from gemd_plugin.errors import DataError, DataWarning
from gemd_plugin.figures.heat import heat_map
from gemd_plugin.figures.positions import UndefinedFigureError
from gemd_plugin.files import PathLike
from gemd_plugin.outputs import Output, check_outputs
from gemd_plugin.printing import encodable
from gemd_plugin.progress import progress_bar

_TOTAL_PIXELS = 100_000_000  # of all thumbnails together; they then take about 30 MB
_MIN_SIDE, _MAX_SIDE = 64, 256
_HEAT_PAIRS = 200_000  # heat maps x classes, since each heat map reads the weights of all classes twice

_Card = dict[str, Any]


def save_page(path: PathLike, report: ScoreReport, title: str, sources: Any, typed: TypedWords | None = None) -> None:
    """Write the page. Fitted photos whose files are not in place are looked for in `sources`."""
    check_outputs(Output(path, PAGE, "path"), announce=False)
    setup = setup_of(report)
    fitted, rounds = setup.classifier, setup.rounds
    classes = _ClassNumbers(report, fitted)
    suspects, suspect_count = fitted_suspects(fitted)
    shown_rows = _rows_to_show(report.outcomes, suspects, rounds)
    with_heat, limit_notes = _rows_with_heat(report, len(fitted.classes))
    side = _thumbnail_side(len(report.outcomes) + len(with_heat) + len(shown_rows) + len(rounds.applied))

    fitted_photos = _find_fitted_photos(fitted, shown_rows, sources)
    test_cards, heat_notes = _test_cards(report, classes, with_heat, side)
    notes = [*report.notes, *(heat_notes or limit_notes)]
    if missing := sum(photo is None for photo in fitted_photos.values()):
        notes.append(
            f"{missing:,} fitted photo(s) are shown by name only, because their files are not where they were at the "
            "fit. Say where they are with --fitted, or with fitted= in Python."
        )
        warnings.warn(notes[-1], DataWarning, stacklevel=3)

    doubted = doubted_test_photos(report)
    data = {
        "title": encodable(title),
        "notes": [encodable(note) for note in notes],
        **classes.data(),
        **overview(report),
        "commands": commands(setup.rule, typed),
        "suspects": {"fitted": list(suspects), "test": doubted},
        "summaries": {"fitted": fitted_summary(fitted, suspect_count), "test": doubted_summary(len(doubted))},
        "fitted": _fitted_cards(fitted, fitted_photos, suspects, classes, side),
        "tested": test_cards,
        "rounds": _rounds_data(rounds, side),
    }
    write_page(path, data)


class _ClassNumbers:
    """Numbers the classifier's classes, the test photos' other classes, and the two answers that are no class."""

    def __init__(self, report: ScoreReport, fitted: FittedClassifier) -> None:
        self.known = fitted.classes
        labels = dict.fromkeys([*self.known, *(scored.label for scored in report.outcomes)])
        self.of = {label: number for number, label in enumerate(labels)}
        self.none, self.unsure = len(labels), len(labels) + 1

    def of_answer(self, scored: ScoredPhoto) -> int:
        if scored.answer is None:
            return self.unsure if scored.unsure else self.none
        return self.of[scored.answer]

    def data(self) -> dict[str, Any]:
        return {
            "classes": [*map(_text, self.of), NONE_OF_THESE, UNSURE],
            "known": len(self.known),
            "none": self.none,
            "unsure": self.unsure,
            "numbered": not isinstance(self.known[0], str),
        }


def _is_mistake(scored: ScoredPhoto, report: ScoreReport) -> bool:
    return scored.label in report.classes and scored.answer != scored.label and not scored.unsure


def _text(label: Label | None) -> str | None:
    return None if label is None else encodable(str(label))


# A card is the JSON object of one photo.


def _evidence(result: ScoredPhoto | FittedSuspect, classes: _ClassNumbers) -> _Card:
    return {
        "likeliest": classes.of[result.likeliest],
        "confidence": result.confidence,
        "nearAnswer": result.near_answer,
        "nearLabel": result.near_label,
    }


def _fitted_cards(
    fitted: FittedClassifier,
    shown: Mapping[int, Photo | None],
    suspects: Mapping[int, FittedSuspect],
    classes: _ClassNumbers,
    side: int,
) -> list[_Card]:
    """Every fitted photo has a card, because the user may have marked it on an earlier page. Few have a picture."""
    cards: list[_Card] = [
        {
            "name": encodable(entry.name),
            "key": entry.key,
            "label": classes.of[entry.label],
            "revision": fitted.history.revision(entry),
        }
        for entry in fitted.gallery.entries
    ]
    for row, photo in shown.items():
        cards[row]["image"] = _thumbnail(photo, side)
    for row, suspect in suspects.items():
        cards[row] |= _evidence(suspect, classes)
    return cards


def _rows_with_heat(report: ScoreReport, ways: int) -> tuple[set[int], list[str]]:
    """Return the test photos that get a heat map, and a note if those are not all the mistakes."""
    mistakes = [row for row, scored in enumerate(report.outcomes) if _is_mistake(scored, report)]
    mistakes.sort(key=lambda row: -report.outcomes[row].confidence)
    most = _HEAT_PAIRS // ways
    note = f"With {ways:,} classes, only the {most:,} most confident mistakes have a heat map."
    return set(mistakes[:most]), [note] if len(mistakes) > most else []


def _test_cards(
    report: ScoreReport, classes: _ClassNumbers, with_heat: set[int], side: int
) -> tuple[list[_Card], list[str]]:
    """Return the test photos' cards, and a note if heat maps cannot be drawn."""
    setup = setup_of(report)
    cards = []
    notes: list[str] = []
    with progress_bar(len(report.outcomes), "drawing", "photo", show=setup.show) as bar:
        for row, scored in enumerate(report.outcomes):
            card = {
                "name": encodable(scored.photo.name),
                "key": scored.key,
                "label": classes.of[scored.label],
                "answer": classes.of_answer(scored),
                "image": _thumbnail(scored.photo, side),
                **_evidence(scored, classes),
            }
            if row in with_heat and card["image"] and not notes:
                try:
                    card["heat"] = _heat(setup.classifier, scored.photo, card["likeliest"], side)
                except UndefinedFigureError as error:
                    notes.append(f"There are no heat maps. {error}")
            cards.append(card)
            bar.update()
    return cards, notes


def _rounds_data(rounds: Rounds, side: int) -> dict[str, Any]:
    """Labels are names here, and null means removed."""
    applied = [
        {
            "name": encodable(change.photo.name),
            "key": change.key,
            "was": _text(change.was),
            "now": _text(change.label),
            "image": _thumbnail(change.photo, side) if change.label is None else None,  # the others have test cards
        }
        for change in rounds.applied
    ]
    return {
        "summary": encodable(rounds.summary()) if rounds.files else "",
        "applied": applied,
        "notFound": [
            {"name": encodable(row.photo.name), "key": row.key, "now": _text(row.label)} for row in rounds.not_found
        ],
        "waiting": [(row, _text(label)) for row, label in rounds.waiting],
    }


# The pictures.


def _rows_to_show(outcomes: Sequence[ScoredPhoto], suspects: Mapping[int, FittedSuspect], rounds: Rounds) -> list[int]:
    """The page shows the fitted photos that are suspects, that are marked, or that are some photo's nearest."""
    rows = {*suspects, *(row for row, _ in rounds.waiting)}
    results: list[ScoredPhoto | FittedSuspect] = [*outcomes, *suspects.values()]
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
