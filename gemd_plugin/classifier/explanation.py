"""Figures of a classifier's answers, and of pairs of photos."""

import warnings
from pathlib import Path

from gemd_plugin.classifier.estimator import ImageClassifier
from gemd_plugin.classifier.novelty import directions
from gemd_plugin.classifier.photos import Photo, file_photo
from gemd_plugin.errors import DataError, unknown
from gemd_plugin.figures.drawing import Panel
from gemd_plugin.figures.heat import heat_map
from gemd_plugin.figures.layout import head_label, looking, see
from gemd_plugin.figures.matches import has_flow, match_patches, require_flow
from gemd_plugin.models.few_shot import FewShotModel


def pair_panels(model: FewShotModel, support: Photo, query: Photo, patches: int, title: str) -> list[Panel]:
    first, second = match_patches(model, support.load(), query.load()).draw(patches)
    return [Panel(first, f"support\n{_short(support)}"), Panel(second, f"{title}: matches\n{_short(query)}")]


def answer_panels(
    classifier: ImageClassifier, query: Photo, label: str | None, draw: str, patches: int, title: str | None
) -> list[Panel]:
    """Why `query` is of the class `label`, by default the likeliest.

    `draw` is "matches" (with the nearest photo of that class), "heat", "both", or "auto": matches where the
    head has them and that photo is still there, else the heat map.
    """
    model, names = classifier.model_, [str(name) for name in classifier.classes_]
    if label is not None and label not in names:
        raise unknown("class", label, names)
    title, picture = title or head_label(model.head), query.load()
    probabilities = classifier.predict_proba(picture)[0]
    column = int(probabilities.argmax()) if label is None else names.index(label)
    answer = f"{names[column]} {probabilities[column]:.2f}"
    panels = []
    if draw in ("matches", "both") or (draw == "auto" and has_flow(model.head)):
        try:
            panels = pair_panels(model, _nearest_photo(classifier, query, column), query, patches, title)
            panels[1] = Panel(panels[1].picture, f"{title}: {answer}\n{_short(query)}")
        except DataError as error:
            if draw != "auto":
                raise
            warnings.warn(f"{error} A heat map is drawn instead.", stacklevel=2)
    if draw in ("heat", "both") or not panels:
        panels.append(Panel(heat_map(model, picture, column).draw(), f"{title}: {answer}\n{_short(query)}"))
    return panels


def _nearest_photo(classifier: ImageClassifier, query: Photo, column: int) -> Photo:
    """The class's photo most like `query`, among those still unchanged where they were fitted from."""
    model, gallery, _ = classifier._fitted
    require_flow(model.head)
    members = (gallery.targets == column).nonzero()[:, 0]
    with looking(model):
        vector = directions(model.head, model.head.describe(see(model, query.load())[1]))[0]
        cosines = directions(model.head, gallery.descriptions[members]) @ vector
    entries = [gallery.entries[member] for member in members[cosines.argsort(descending=True)].tolist()]
    for entry in entries:
        if Path(entry.name).expanduser().is_file() and (photo := file_photo(entry.name)).key() == entry.key:
            return photo
    raise DataError(
        f"Matches need a photo of {entries[0].label!r}, such as {entries[0].name}, but none is where it was "
        "fitted from. Run this in the folder where the classifier was fitted."
    )


def _short(photo: Photo) -> str:
    return "/".join(Path(photo.name).parts[-2:])
