"""The data of the page that `gemd score --html` writes. page.js shows it."""

import base64
import io
import json
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from importlib.resources import files
from string import Template
from typing import Any

from PIL import Image

from gemd_plugin.classifier.fitted import Fitted
from gemd_plugin.classifier.labels import NONE_OF_THESE, Label
from gemd_plugin.classifier.neighbours import Neighbours
from gemd_plugin.classifier.scoring import NEAREST, THRESHOLDS, Outcome, ScoreReport, between, percent
from gemd_plugin.data.given import find_photos
from gemd_plugin.data.photo import Photo
from gemd_plugin.errors import DataError, DataWarning
from gemd_plugin.figures.heat import heat_map
from gemd_plugin.figures.layout import UndefinedFigureError
from gemd_plugin.files import PathLike, digest, write_text
from gemd_plugin.outputs import Kind, Output, check_outputs, starts_like
from gemd_plugin.printing import encodable
from gemd_plugin.progress import progress_bar

PAGE = Kind(
    "a page of gemd score", starts_like(rb'<!doctype html>.{0,100}<meta name="generator" content="gemd score">')
)

_PIXELS = 100_000_000  # of all thumbnails together, which is some 30 MB of the page
_SIDES = (64, 256)
_MAX_SUSPECTS = 500
_SURE = 0.8  # a test photo's label is doubted if another class has this probability


def save_page(path: PathLike, report: ScoreReport, fitted: Fitted, title: str, sources: Any, show: bool) -> None:
    check_outputs(Output(path, PAGE, "path"), announce=False)
    # With "<" escaped, no name can close the script element that holds the data.
    data = json.dumps(_data(report, fitted, title, sources, show), separators=(",", ":")).replace("<", "\\u003c")
    frame, style, script = (
        files(__package__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    write_text(path, Template(frame).substitute(style=style, script=script, data=data))


def _data(report: ScoreReport, fitted: Fitted, title: str, sources: Any, show: bool) -> dict[str, Any]:
    """Classes go by their places in `classes`: the classifier's, then those that it lacks, then "none of these"."""
    outcomes, entries, known = report.outcomes, fitted.gallery.entries, fitted.classes
    labels: list[Label | None] = [*dict.fromkeys([*known, *(own.label for own in outcomes)])]
    labels += [None] * any(own.answer is None for own in outcomes)
    number = {label: place for place, label in enumerate(labels)}

    suspects, suspect_count = _suspects(fitted)
    lists = [near for own in outcomes for near in (own.near_answer, own.near_label)]
    lists += [own[name] for own in suspects.values() for name in ("nearAnswer", "nearLabel")]
    shown = {place: row for row, place in enumerate(sorted({*suspects, *(place for near in lists for place in near)}))}
    found = _found(fitted, shown, sources)
    wrong = [own.answer != (own.label if own.label in report.classes else None) for own in outcomes]
    side = min(max(math.isqrt(_PIXELS // (len(outcomes) + sum(wrong) + len(shown))), _SIDES[0]), _SIDES[1])

    def record(name: str, key: str, label: Label, photo: Photo | None, guess: Mapping[str, Any]) -> dict[str, Any]:
        near = {name: [shown[place] for place in guess[name]] for name in ("nearAnswer", "nearLabel") if guess}
        own = {"name": encodable(name), "key": key, "label": number[label], "image": _thumbnail(photo, side)}
        return {**own, **guess, **near}

    held = [
        record(entries[place].name, entries[place].key, entries[place].label, found[place], suspects.get(place, {}))
        for place in shown
    ]
    tested, notes, has_heat = [], report.notes, True
    with progress_bar(len(outcomes), "drawing", "photo", show=show) as bar:
        for own, mistaken in zip(outcomes, wrong, strict=True):
            guess = {
                "answer": number[own.answer],
                "likeliest": number[own.likeliest],
                "confidence": own.confidence,
                "right": not mistaken,
                "nearAnswer": own.near_answer,
                "nearLabel": own.near_label,
            }
            tested.append(row := record(own.photo.name, own.key, own.label, own.photo, guess))
            try:
                if mistaken and has_heat and row["image"]:
                    row["heat"] = _heat(fitted, own, number[own.likeliest], side)
            except UndefinedFigureError as error:
                notes.append(f"There are no heat maps. {error}")
                has_heat = False
            bar.update()
    if missing := sum(photo is None for photo in found.values()):
        notes.append(
            f"{missing:,} fitted photo(s) are shown by name only, because no such file is where they were fitted from. "
            "Say where they are with --fitted, or with fitted= in Python."
        )
        warnings.warn(notes[-1], DataWarning, stacklevel=4)

    doubted = [
        place
        for place, own in enumerate(outcomes)
        if own.label in report.classes and own.answer not in (own.label, None) and own.confidence >= _SURE
    ]
    doubted.sort(key=lambda place: -outcomes[place].confidence)
    model, ranked = fitted.model, [(label, own) for label, own in report.classes.items() if own.photos]
    worst, lowest = min(ranked, key=lambda pair: pair[1].recall or 0)
    return {
        "id": digest([own["key"] for own in (*held, *tested)], [own["label"] for own in (*held, *tested)]),
        "title": encodable(title),
        "subtitle": f"{len(known):,} classes, fitted on {len(entries):,} photos. {model.head.name or 'A head'} on "
        f"{model.backbone.name} at {model.preprocessing.size} px.",
        "figures": [
            ("Accuracy", percent(report.accuracy), between(report.interval)),
            ("Balanced accuracy", percent(report.balanced_accuracy), between(report.balanced_interval)),
            ("Mistakes", f"{sum(wrong):,}", f"among {len(outcomes):,} test photos"),
            ("Lowest recall", percent(lowest.recall), encodable(str(worst))),
        ],
        "notes": [encodable(note) for note in notes],
        "classes": [NONE_OF_THESE if label is None else encodable(str(label)) for label in labels],
        "known": len(known),
        "none": number.get(None, -1),
        "byClass": [(number[label], own.photos, own.recall, own.precision) for label, own in report.classes.items()],
        "thresholds": [(level, *report.at_threshold(level)) for level in THRESHOLDS],
        "curve": [(level / 100, *report.at_threshold(level / 100)) for level in range(100)],
        "suspects": {"fitted": [shown[place] for place in suspects], "test": doubted},
        "summaries": {
            "fitted": _fitted_summary(fitted, suspect_count),
            "test": f"{len(doubted):,} got another class than their label, with a probability of at least {_SURE:.0%}.",
        },
        "fitted": held,
        "tested": tested,
    }


def _suspects(fitted: Fitted) -> tuple[dict[int, dict[str, Any]], int]:
    """Fitted photos that a fit without them gave to another class, the least probable label first, and their number."""
    gallery, held_out, targets = fitted.gallery, fitted.decision.held_out, fitted.gallery.targets.cpu()
    confidence, guesses = held_out.max(1)
    places = ((guesses != targets) & ~confidence.isnan()).nonzero()[:, 0]
    ranked = places[held_out[places, targets[places]].argsort(stable=True)][:_MAX_SUSPECTS]
    neighbours, columns, suspects = Neighbours(fitted.model.head, gallery), fitted.columns, {}
    for place, cosines in zip(ranked.tolist(), neighbours.cosines(neighbours.sketches[ranked]), strict=True):
        alike = neighbours.nearest(cosines, gallery.entries[place].label, NEAREST + 1)
        suspects[place] = {
            "likeliest": columns[guesses[place]],
            "confidence": float(confidence[place]),
            "nearAnswer": neighbours.nearest(cosines, gallery.classes[guesses[place]], NEAREST),
            "nearLabel": [other for other in alike if other != place][:NEAREST],
        }
    return suspects, len(places)


def _fitted_summary(fitted: Fitted, suspects: int) -> str:
    if fitted.decision.held_out.isnan().all():
        return "They were not cross-validated, so nothing is known of their labels."
    first = f"The {_MAX_SUSPECTS} least probable labels are shown." if suspects > _MAX_SUSPECTS else ""
    return f"Cross-validation gave {suspects:,} to another class. {first or 'The least probable label comes first.'}"


def _found(fitted: Fitted, places: Iterable[int], sources: Any) -> dict[int, Photo | None]:
    """The fitted photos at `places`: where they were fitted from, or else among `sources` by their content."""
    entries: Sequence = fitted.gallery.entries
    found, spare = {place: entries[place].find() for place in places}, {}
    if sources is not None and None in found.values():
        for photo in find_photos(sources):
            with suppress(DataError):
                spare[photo.key()] = photo
    return {place: photo or spare.get(entries[place].key) for place, photo in found.items()}


def _thumbnail(photo: Photo | None, side: int) -> str | None:
    try:
        return photo and _encoded(photo.load(), side)
    except DataError:
        return None


def _heat(fitted: Fitted, outcome: Outcome, label: int, side: int) -> str:
    picture = outcome.photo.load()
    drawn = heat_map(fitted.model, picture, label).draw()
    if fitted.model.preprocessing.resize in ("squash", "stretch"):  # back to the photo's own shape
        drawn = drawn.resize(tuple(max(1, drawn.width * edge // max(picture.size)) for edge in picture.size))  # type: ignore[arg-type]
    return _encoded(drawn, side)


def _encoded(picture: Image.Image, side: int) -> str:
    small, file = picture.copy(), io.BytesIO()
    small.thumbnail((side, side))
    small.save(file, "WEBP", quality=70, method=2)
    return base64.b64encode(file.getvalue()).decode()
