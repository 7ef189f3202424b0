"""What a model sees of a picture, and where each position of its maps lies in it."""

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


class Estimator(Protocol):
    """An `ImageClassifier`. Its model's labels are indices into `classes_`."""

    classes_: Any

    @property
    def model_(self) -> FewShotModel: ...


class UndefinedFigureError(ValueError):
    """This head, or this backbone, has no figure of the kind asked for."""


@contextmanager
def looking(model: FewShotModel) -> Iterator[None]:
    """Evaluation mode at full precision, so that a figure leaves the model as it was."""
    with evaluating(model), full_precision(model.backbone.blank_image().device):
        yield


def see(model: FewShotModel, source: Any) -> tuple[Image.Image, Maps]:
    """The picture as the backbone is given it, resized and perhaps cropped, and the maps that the head reads."""
    pixels = model.preprocessing.resized(as_photo(source).load())
    seen = Image.fromarray(pixels.mul(255).round().byte().permute(1, 2, 0).numpy())
    return seen, model.features(model.backbone.prepared(model.preprocessing.normalise(pixels)[None]))


def model_of(model: FewShotModel | Estimator) -> FewShotModel:
    return model if isinstance(model, FewShotModel) else model.model_


def head_label(head: Head) -> str:
    return head.name or "This head"


def position_boxes(head: Head, maps: Tensor) -> Tensor:
    """(left, top, right, bottom) [HW, 4] on the unit square, for the positions of maps [N, C, H, W].

    They are a grid's cells, row by row, or the crops that the head's `views.boxes()` reports.
    """
    if head.views is None:
        height, width = maps.shape[2:]
        rows, columns = (torch.arange(side, device="cpu") for side in (height, width))
        corners = torch.cartesian_prod(rows, columns).flip(1)
        return torch.cat([corners, corners + 1], 1) / corners.new_tensor([width, height, width, height])
    if not hasattr(head.views, "boxes"):
        raise UndefinedFigureError(
            f"{head_label(head)} reads crops of an image without saying where they lie. Give its views a "
            "method boxes() that returns (left, top, right, bottom) [V, 4] on the unit square."
        )
    corners = head.views.boxes().cpu().view(-1, 2, 2)  # type: ignore[operator]
    return corners.sort(1).values.flatten(1)  # a mirrored crop has left > right
