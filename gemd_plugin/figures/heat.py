"""Class activation maps, for any head whose logits have a gradient."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from gemd_plugin.contract import Head, Maps, learning
from gemd_plugin.errors import unknown
from gemd_plugin.figures.drawing import png_bytes, with_heat
from gemd_plugin.figures.positions import (
    ImageClassifierLike,
    UndefinedFigureError,
    head_label,
    inspecting,
    model_of,
    picture_and_maps,
    position_boxes,
)
from gemd_plugin.models.few_shot import FewShotModel

_ROUNDING = 1e-4  # a sum that is smaller than this share of its terms' sizes is only their rounding error


@dataclass(frozen=True)
class HeatMap:
    """The evidence for one class at each pixel of a picture. `heat_map` makes it, and a notebook draws it.

    Attributes:
        picture: The picture as the backbone saw it: resized, and perhaps cropped.
        values: The evidence, [size, size]. It is positive for the class, and negative against it. Its mean over a
            region, times the region's share of the area, is what that region adds to the class's lead.
        label: The class, which is one of the model's `classes_`.

    Examples:
        >>> from gemd_plugin.figures.heat import heat_map
        >>> backbone = gp.create_backbone("resnet12", widths=(8, 16), image_size=32)
        >>> classifier = gp.ImageClassifier(backbone, "protonet", verbose=False).fit("photos")
        >>> heat = heat_map(classifier, "photos/red/0.png")
        >>> heat.label, heat.picture.size, heat.draw().size
        ('red', (32, 32), (336, 336))
    """

    picture: Image.Image
    values: Tensor = field(repr=False)
    label: Any

    def draw(self) -> Image.Image:
        """Draw the evidence for the class. Evidence against it is not shown.

        Returns:
            The picture in grey, at least 336 pixels wide, with colours from purple to yellow. Yellow is the
            highest value of this picture, so the colours of two pictures cannot be compared.
        """
        return with_heat(self.picture, self.values.numpy())

    def _repr_png_(self) -> bytes:
        return png_bytes(self.draw())


def heat_map(model: FewShotModel | ImageClassifierLike, image: Any, label: Any = None) -> HeatMap:
    """Show where in an image the model finds a class.

    The class's lead is its logit minus the mean of the other logits. The heat at a position with the features x is
    x . d(lead)/dx, summed over the stages that the head reads. For a linear classifier on average-pooled features,
    this is the class activation map (CAM) of Zhou et al. (2016).

    With `gemd_t`, the heat is each position's share of the lead. Heads that ignore the overall size of the maps, such
    as `gemd_multi` and `rfs`, mark the positions that favour the class more than the average one does. A ViT's class
    token has no position, so its share is not shown. The heat of `gjsd` is noisy on a ViT.

    Args:
        model: A fitted `FewShotModel` or `ImageClassifier`. It is left unchanged. A classifier's `views` are left out.
        image: A path, an open file, a file's bytes, a PIL image, or pixels as an array or a tensor.
        label: One of the model's `classes_`. By default, it is the class with the largest logit.

    Returns:
        A `HeatMap`. Its `values` hold the heat of each pixel, and its method `draw` makes a picture of them.

    Raises:
        NotFittedError: If the model is not fitted.
        DataError: If the image cannot be read.
        ValueError: If the label is unknown, or the head has no heat map. A heat map needs maps larger than 1x1,
            and logits that have a gradient and depend on the size of each position's features.

    Examples:
        >>> from gemd_plugin.figures.heat import heat_map
        >>> backbone = gp.create_backbone("resnet12", widths=(8, 16), image_size=32)
        >>> classifier = gp.ImageClassifier(backbone, "protonet", verbose=False).fit("photos")
        >>> heat = heat_map(classifier, "photos/red/0.png", label="blue")
        >>> heat.label, heat.values.shape
        ('blue', torch.Size([32, 32]))
        >>> heat.draw().save("heat.png")
    """
    fitted = model_of(model).fitted
    if isinstance(model, FewShotModel):
        return _heat_map(fitted, image, label)
    classes = model.classes_.tolist()
    if label is not None and label not in classes:
        raise unknown("class", label, classes)
    heat = _heat_map(fitted, image, None if label is None else classes.index(label))
    return replace(heat, label=classes[heat.label])


def _heat_map(model: FewShotModel, image: Any, label: int | None) -> HeatMap:
    with inspecting(model):
        picture, maps = picture_and_maps(model, image)
        activations, label = class_activations(model.head, maps, label)
        layers = [_per_pixel(model.head, stage, picture.width) for stage in activations if stage.numel() > 1]
    if not layers:
        raise UndefinedFigureError(
            f"{head_label(model.head)} has no heat map here, because its maps have a single position. "
            "Use a larger image size, or a stage that has maps."
        )
    return HeatMap(picture, torch.stack(layers).sum(0), label)


def class_activations(head: Head, maps: Maps, label: int | None = None) -> tuple[list[Tensor], int]:
    """Return x . d(lead)/dx at each position of one image's maps [1, C, H, W], as [H, W] for each stage, and the label.

    We explain the lead and not the logit, because a shift of all logits changes no answer.
    """
    with learning():
        # Autograd cannot use a tensor that was made in inference mode. Others are not copied, as they may be large.
        state = {name: each.clone() if each.is_inference() else each.detach() for name, each in head.state_.items()}
        classes = head.classes_.tolist()
        if label is not None and label not in classes:
            raise unknown("label", label, classes)
        stages = [maps] if isinstance(maps, Tensor) else maps
        stages = [stage.detach().clone().requires_grad_() for stage in stages]
        logits = head.score(state, head.describe(stages))[0]
        column = int(logits.argmax()) if label is None else classes.index(label)
        mean_of_others = (logits.sum() - logits[column]) / max(len(logits) - 1, 1)
        lead = logits[column] - mean_of_others
        gradients = torch.autograd.grad(lead, stages, allow_unused=True) if lead.requires_grad else ()
    if all(gradient is None for gradient in gradients):
        raise UndefinedFigureError(
            f"{head_label(head)} has no heat map, because its logits have no gradient for the query's maps. "
            "Use a head such as gemd_multi or gemd_t."
        )

    products = [
        torch.zeros_like(stage[0]) if gradient is None else stage.detach()[0] * gradient[0]
        for stage, gradient in zip(stages, gradients, strict=True)
    ]
    if all(_channels_cancel(product) for product in products):
        raise UndefinedFigureError(
            f"{head_label(head)} has no heat map, because its logits ignore how strong each position's features "
            "are. Use a head such as gemd_multi or gemd_t."
        )
    return [product.sum(0).float().cpu() for product in products], classes[column]


def _channels_cancel(product: Tensor) -> bool:
    """Whether a tensor [C, H, W] sums to zero over its channels, at every position."""
    return bool(product.sum(0).abs().max() < _ROUNDING * product.abs().sum(0).max())


def _per_pixel(head: Head, activations: Tensor, size: int) -> Tensor:
    """Spread activations [H, W] over [size, size] pixels.

    The pixels' mean is the activations' sum, so that stages of different sizes can be added.
    """
    if head.views is None:
        density = activations[None, None] * activations.numel()
        return F.interpolate(density, (size, size), mode="bilinear")[0, 0]
    # Each position is a crop, and its activation is spread evenly over the crop's box.
    left, top, right, bottom = position_boxes(head, *activations.shape).T[..., None]  # each is [V, 1]
    centres = (torch.arange(size, device="cpu") + 0.5) / size
    rows = ((top <= centres) & (centres < bottom)).float() / (bottom - top)
    columns = ((left <= centres) & (centres < right)).float() / (right - left)
    return rows.T @ (activations.view(-1, 1) * columns)
