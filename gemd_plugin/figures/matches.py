"""Which patch of a query image each patch of a support image is matched with."""

from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from gemd_plugin.contract import Head
from gemd_plugin.errors import check_integer
from gemd_plugin.figures.drawing import png_bytes, with_squares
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

MAX_PATCHES = 10
"""As many as there are colours that are easy to tell apart."""

_SPACING = 0.15  # between the centres of drawn patches, as a share of the picture's side


@dataclass(frozen=True)
class Matches:
    """The flow between two images' nodes. A notebook shows it as its two pictures.

    Attributes:
        support, query: the pictures as the backbone saw them.
        boxes: each node's (left, top, right, bottom) [n, 4] on the unit square, in either picture.
        flow: [n, n], the mass that goes from each support node to each query node. It sums to 1.
        strength: [n], the inner product of each support node's feature and its match's.
    """

    support: Image.Image
    query: Image.Image
    boxes: Tensor
    flow: Tensor
    strength: Tensor

    @property
    def best(self) -> Tensor:
        """[n]: the query node that takes most of each support node's mass."""
        return self.flow.argmax(1)

    def typical(self, patches: int = 5) -> list[int]:
        """Up to `patches` support nodes that lie apart: mutual matches first, strongest first."""
        check_integer("patches", patches, 1, MAX_PATCHES)
        best, centres = self.best, (self.boxes[:, :2] + self.boxes[:, 2:]) / 2
        returns, strength = self.flow.argmax(0)[best].tolist(), self.strength.tolist()
        chosen: list[int] = []
        for node in sorted(range(len(best)), key=lambda node: (returns[node] != node, -strength[node])):
            apart = (centres[chosen] - centres[node]).abs().amax(1) >= _SPACING
            if len(chosen) < patches and (apart & (best[chosen] != best[node])).all():
                chosen.append(node)
        return chosen

    def draw(self, patches: int = 5) -> tuple[Image.Image, Image.Image]:
        """Both pictures, with the `typical` patches and their matches in squares of the same colours."""
        nodes = self.typical(patches)
        return (
            with_squares(self.support, self.boxes[nodes].tolist()),
            with_squares(self.query, self.boxes[self.best[nodes]].tolist()),
        )

    def _repr_png_(self) -> bytes:
        return png_bytes(*self.draw())


def require_flow(head: Head) -> None:
    if not head.abilities.flows:
        raise UndefinedFigureError(f"{head_label(head)} matches no patches. Use gemd_m or deepemd, or draw a heat map.")


def match_patches(model: FewShotModel | Estimator, support: Any, query: Any) -> Matches:
    """Match two pictures as the head of a model, which need not be fitted, or of an `ImageClassifier` does."""
    model = model_of(model)
    head = model.head
    require_flow(head)
    with looking(model):
        (support_seen, support_maps), (query_seen, query_maps) = see(model, support), see(model, query)
        first, second = head.describe(support_maps)[0], head.describe(query_maps)[0]
        boxes = position_boxes(head, support_maps if isinstance(support_maps, Tensor) else support_maps[0])
        if len(boxes) == 1:
            raise UndefinedFigureError(
                "The backbone's map has a single position, so there are no patches. Use a larger image size."
            )
        if hasattr(head.descriptor, "extra_boxes"):
            boxes = torch.cat([boxes, head.descriptor.extra_boxes()])  # type: ignore[operator]
        if first.ndim != 2 or len(first) != len(boxes):
            raise UndefinedFigureError(
                f"{head_label(head)} describes an image as {list(first.shape)}, not as one node for each of "
                f"{len(boxes)} patches. Give its descriptor extra_boxes() for the nodes after the map's."
            )
        flow = head.flow(first, second)
        strength = (first * second[flow.argmax(1)]).sum(1)
    return Matches(support_seen, query_seen, boxes, flow.cpu(), strength.cpu())
