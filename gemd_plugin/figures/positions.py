"""What both kinds of figure need: the picture as a model sees it, and where each position of its maps lies."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from PIL import Image
from torch import Tensor

from gemd_plugin.contract import Head, Maps, evaluating
from gemd_plugin.data.given import as_photo
from gemd_plugin.maths.precision import full_precision
from gemd_plugin.models.few_shot import FewShotModel


class ImageClassifierLike(Protocol):
    """What figures need of an `ImageClassifier`, which lies in a higher layer.

    The labels of `model_` are indices into `classes_`.
    """

    classes_: Any

    @property
    def model_(self) -> FewShotModel: ...


class UndefinedFigureError(ValueError):
    """This kind of figure cannot be drawn for this head or this backbone. The message says why."""


@contextmanager
def inspecting(model: FewShotModel) -> Iterator[None]:
    """Run the model at full precision and in evaluation mode, so that drawing a figure does not change it."""
    with evaluating(model), full_precision(model.backbone.blank_image().device):
        yield


def picture_and_maps(model: FewShotModel, photo: Any) -> tuple[Image.Image, Maps]:
    """Return the picture as the backbone gets it, resized and perhaps cropped, and the maps that the head reads."""
    pixels = model.preprocessing.resized(as_photo(photo).load())
    picture = Image.fromarray(pixels.mul(255).round().byte().permute(1, 2, 0).numpy())
    images = model.backbone.prepared(model.preprocessing.normalise(pixels)[None])
    return picture, model.features(images)


def model_of(model: FewShotModel | ImageClassifierLike) -> FewShotModel:
    return model if isinstance(model, FewShotModel) else model.model_


def head_label(head: Head) -> str:
    return head.name or "This head"


def position_boxes(head: Head, height: int, width: int) -> Tensor:
    """Return where each position of a map lies, as (left, top, right, bottom) on the unit square: [HW, 4].

    The positions are the cells of a grid, row by row. If the head has `views`, they are its crops instead.
    """
    if head.views is None:
        rows, columns = torch.arange(height, device="cpu"), torch.arange(width, device="cpu")
        corners = torch.cartesian_prod(rows, columns).flip(1)
        return torch.cat([corners, corners + 1], 1) / corners.new_tensor([width, height, width, height])
    if not hasattr(head.views, "boxes"):
        raise UndefinedFigureError(
            f"{head_label(head)} reads crops of an image without saying where they lie. Give its views a "
            "method boxes() that returns (left, top, right, bottom) [V, 4] on the unit square."
        )
    corners = head.views.boxes().cpu().view(-1, 2, 2)  # type: ignore[operator]
    return corners.sort(1).values.flatten(1)  # sorted, because a mirrored crop has left > right
