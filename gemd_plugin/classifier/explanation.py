"""The panels of `gemd explain`: for a pair of photos, or for a classifier's answer."""

import warnings
from pathlib import Path

from gemd_plugin.classifier.estimator import ImageClassifier, fitted_state
from gemd_plugin.classifier.fitted import FittedClassifier
from gemd_plugin.data.photo import Photo
from gemd_plugin.errors import DataError, DataWarning, unknown
from gemd_plugin.figures.drawing import Panel
from gemd_plugin.figures.heat import heat_map
from gemd_plugin.figures.matches import match_patches, require_flow
from gemd_plugin.figures.positions import head_label
from gemd_plugin.models.few_shot import FewShotModel


def pair_panels(model: FewShotModel, support: Photo, query: Photo, patches: int, title: str) -> list[Panel]:
    """Draw the `patches` best matches between two photos, one panel for each photo."""
    first, second = match_patches(model, support.load(), query.load()).draw(patches)
    return [Panel(first, f"support\n{_short_name(support)}"), Panel(second, f"{title}: matches\n{_short_name(query)}")]


def answer_panels(
    classifier: ImageClassifier, query: Photo, label: str | None, draw: str, patches: int, title: str | None
) -> list[Panel]:
    """Draw why `query` belongs to the class `label`, or by default to the likeliest class.

    `draw` is "matches" (with the nearest photo of that class), "heat", "both" or "auto". "auto" draws matches if the
    head has them and a photo of the class can still be found, and otherwise the heat map.
    """
    fitted = fitted_state(classifier)
    model = fitted.model
    names = [str(name) for name in classifier.classes_]
    if label is not None and label not in names:
        raise unknown("class", label, names)
    title = title or head_label(model.head)
    picture = query.load()
    probabilities = classifier.predict_proba(picture)[0]
    column = int(probabilities.argmax()) if label is None else names.index(label)
    caption = f"{title}: {names[column]} {probabilities[column]:.2f}\n{_short_name(query)}"

    panels = []
    if draw in ("matches", "both") or (draw == "auto" and model.head.abilities.flows):
        try:
            support = _nearest_photo(fitted, query, column)
            support_panel, query_panel = pair_panels(model, support, query, patches, title)
            panels = [support_panel, Panel(query_panel.picture, caption)]
        except DataError as error:
            if draw != "auto":
                raise
            warnings.warn(f"{error} A heat map is drawn instead.", DataWarning, stacklevel=2)
    if draw in ("heat", "both") or not panels:
        panels.append(Panel(heat_map(model, picture, column).draw(), caption))
    return panels


def _nearest_photo(fitted: FittedClassifier, query: Photo, column: int) -> Photo:
    """Find the photo of a class that is most like `query`, among those whose files are still in place."""
    head, label = fitted.model.head, fitted.classes[column]
    require_flow(head)
    description = next(fitted.classify([query])).description
    assert description is not None
    neighbours = fitted.neighbours()
    cosines = neighbours.cosines(neighbours.sketch(description[None]))[0]
    for row in neighbours.nearest(cosines, label):
        if photo := fitted.gallery.entries[row].find():
            return photo
    raise DataError(f"Matches need a photo of {label!r}, but none is where it was fitted from. Put one back.")


def _short_name(photo: Photo) -> str:
    return "/".join(Path(photo.name).parts[-2:])
