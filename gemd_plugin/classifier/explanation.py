"""Figures of a classifier's answers, and of pairs of photos."""

import warnings
from pathlib import Path

from gemd_plugin.classifier.estimator import ImageClassifier
from gemd_plugin.classifier.neighbours import Neighbours, sketches
from gemd_plugin.data.photo import Photo
from gemd_plugin.errors import DataError, DataWarning, unknown
from gemd_plugin.figures.drawing import Panel
from gemd_plugin.figures.heat import heat_map
from gemd_plugin.figures.layout import head_label
from gemd_plugin.figures.matches import match_patches, require_flow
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
    if draw in ("matches", "both") or (draw == "auto" and model.head.abilities.flows):
        try:
            panels = pair_panels(model, _nearest_photo(classifier, query, column), query, patches, title)
            panels[1] = Panel(panels[1].picture, f"{title}: {answer}\n{_short(query)}")
        except DataError as error:
            if draw != "auto":
                raise
            warnings.warn(f"{error} A heat map is drawn instead.", DataWarning, stacklevel=2)
    if draw in ("heat", "both") or not panels:
        panels.append(Panel(heat_map(model, picture, column).draw(), f"{title}: {answer}\n{_short(query)}"))
    return panels


def _nearest_photo(classifier: ImageClassifier, query: Photo, column: int) -> Photo:
    """The class's photo most like `query`, among those still unchanged where they were fitted from."""
    fitted = classifier._fitted
    head, label = fitted.model.head, fitted.classes[column]
    require_flow(head)
    neighbours, description = Neighbours(head, fitted.gallery), next(fitted.answers([query])).description
    assert description is not None
    for place in neighbours.nearest(neighbours.cosines(sketches(head, description[None]))[0], label):
        if photo := fitted.gallery.entries[place].find():
            return photo
    raise DataError(f"Matches need a photo of {label!r}, but none is where it was fitted from. Put one back.")


def _short(photo: Photo) -> str:
    return "/".join(Path(photo.name).parts[-2:])
