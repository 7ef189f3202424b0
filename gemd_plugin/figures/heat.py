"""Class activation maps, for any head whose logits have a gradient."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from gemd_plugin.contract import Head, Maps, learning
from gemd_plugin.errors import unknown
from gemd_plugin.figures.drawing import png_bytes, with_heat
from gemd_plugin.figures.layout import (
    Estimator,
    UndefinedFigureError,
    head_label,
    looking,
    model_of,
    position_boxes,
    see,
)
from gemd_plugin.models.few_shot import FewShotModel


@dataclass(frozen=True)
class HeatMap:
    """Where a picture speaks for one class. A notebook shows it as its picture.

    Attributes:
        picture: as the backbone saw it.
        values: [size, size], positive for the class and negative against it, in logits per picture: the mean
            over a region, times its share of the area, is what it adds to the class's lead.
        label: the class, one of the model's or the classifier's `classes_`.
    """

    picture: Image.Image
    values: Tensor = field(repr=False)
    label: Any

    def draw(self) -> Image.Image:
        """The picture, coloured where it speaks for the class."""
        return with_heat(self.picture, self.values.numpy())

    def _repr_png_(self) -> bytes:
        return png_bytes(self.draw())


def heat_map(model: FewShotModel | Estimator, image: Any, label: Any = None) -> HeatMap:
    """The heat map of the class `label`, by default the predicted one, under a fitted model or `ImageClassifier`.

    `image` is a path, an open file, bytes, a PIL image, an array or a tensor.
    """
    given, model = model, model_of(model).fitted
    names = None if isinstance(given, FewShotModel) else given.classes_.tolist()
    if names and label is not None:
        if label not in names:
            raise unknown("class", label, names)
        label = names.index(label)
    with looking(model):
        picture, maps = see(model, image)
        activations, label = class_activations(model.head, maps, label)
        values = sum(_spread(model.head, stage, picture.width) for stage in activations if stage.numel() > 1)
    if not isinstance(values, Tensor):
        raise UndefinedFigureError(
            f"{head_label(model.head)} reads only maps of a single position here, so nothing can be located. "
            "Use a larger image size, or a stage that is a map."
        )
    return HeatMap(picture, values, names[label] if names else label)


def class_activations(head: Head, maps: Maps, label: int | None = None) -> tuple[list[Tensor], int]:
    """x . d lead / dx at each position x of one image's maps [1, C, H, W]: [H, W] per stage, and the label.

    The lead is the class's logit less the mean of the others', since a shift of all logits means nothing. For
    a linear classifier on the pooled mean this is Zhou et al.'s CAM. GEMD-T's logits are homogeneous of
    degree one in the maps, so its activations sum to the lead exactly.
    """
    with learning():
        state = {name: value.detach().clone() for name, value in head.state_.items()}
        classes = head.classes_.tolist()
        if label is not None and label not in classes:
            raise unknown("label", label, classes)
        stages = [stage.detach().clone().requires_grad_() for stage in _listed(maps)]
        logits = head.score(state, head.describe(stages))[0]
        column = int(logits.argmax()) if label is None else classes.index(label)
        lead = logits[column] - (logits.sum() - logits[column]) / max(len(logits) - 1, 1)
        slopes = torch.autograd.grad(lead, stages, allow_unused=True) if lead.requires_grad else ()
    if all(slope is None for slope in slopes):
        raise UndefinedFigureError(
            f"{head_label(head)} has no heat map, because its logits have no gradient for the query's maps."
        )
    terms = [stage.detach() * (0 if slope is None else slope) for stage, slope in zip(stages, slopes, strict=True)]
    if all(each.sum(1).abs().max() < 1e-4 * each.abs().sum(1).max() for each in terms):  # only rounding is left
        raise UndefinedFigureError(
            f"{head_label(head)} has no heat map, because its logits ignore how strong each position's features "
            "are. Use a head such as gemd_multi or gemd_t."
        )
    return [each.sum(1)[0].float().cpu() for each in terms], classes[column]


def _listed(maps: Maps) -> list[Tensor]:
    return [maps] if isinstance(maps, Tensor) else list(maps)


def _spread(head: Head, activations: Tensor, size: int) -> Tensor:
    """Activations [H, W] as a density on [size, size], so that stages of different sizes add up fairly."""
    if head.views is None:
        density = activations[None, None] * activations.numel()
        return F.interpolate(density, (size, size), mode="bilinear")[0, 0]
    left, top, right, bottom = position_boxes(head, activations[None, None]).T[..., None]
    places = (torch.arange(size, device="cpu") + 0.5) / size
    rows = ((top <= places) & (places < bottom)) / (bottom - top)
    columns = ((left <= places) & (places < right)) / (right - left)
    return rows.T @ (activations.view(-1, 1) * columns)
