"""The matches between the patches of a support image and those of a query, as a head finds them."""

from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from gemd_plugin.contract import Head, Maps
from gemd_plugin.errors import check_integer
from gemd_plugin.figures.drawing import png_bytes, with_squares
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

MAX_PATCHES = 10
"""The most matches in one picture. More colours would be hard to tell apart."""

_SPACING = 0.15  # the least distance between the centres of drawn patches, as a share of the picture's side


@dataclass(frozen=True)
class Matches:
    """How the n patches of two images are matched. `match_patches` makes it, and a notebook draws it.

    Attributes:
        support: The support picture as the backbone saw it: resized, and perhaps cropped.
        query: The query picture, likewise.
        boxes: Where each patch lies in either picture, as (left, top, right, bottom) on the unit square: [n, 4].
        flow: The mass that moves from each support patch (row) to each query patch (column), [n, n]. It sums to 1.
        strength: The inner product between the features of each support patch and those of its match, [n].

    Examples:
        >>> from gemd_plugin.figures.matches import match_patches
        >>> model = gp.FewShotModel(torch.nn.Conv2d(3, 16, 8, stride=8), "gemd_m", image_size=24)
        >>> matches = match_patches(model, "photos/red/0.png", "photos/red/1.png")
        >>> matches.flow.shape, round(float(matches.flow.sum()), 3)
        (torch.Size([9, 9]), 1.0)
        >>> matches.boxes[0]
        tensor([0.0000, 0.0000, 0.3333, 0.3333])
    """

    support: Image.Image
    query: Image.Image
    boxes: Tensor
    flow: Tensor
    strength: Tensor

    @property
    def best(self) -> Tensor:
        """The match of each support patch, [n]: the index of the query patch that takes most of its mass."""
        return self.flow.argmax(1)

    def typical(self, patches: int = 5) -> list[int]:
        """Choose the support patches that show the matching best.

        Mutual matches come first, and then the others, both in the order of their `strength`. A patch is skipped if
        it lies close to a chosen one, or has the same match.

        Args:
            patches: The most patches to choose, from 1 to 10.

        Returns:
            The indices of the support patches.

        Raises:
            ValueError: If `patches` is out of range.
        """
        check_integer("patches", patches, 1, MAX_PATCHES)
        best = self.best
        best_of_query = self.flow.argmax(0)
        one_sided = (best_of_query[best] != torch.arange(len(best), device="cpu")).tolist()
        strength = self.strength.tolist()
        ranked = sorted(range(len(best)), key=lambda patch: (one_sided[patch], -strength[patch]))

        centres = (self.boxes[:, :2] + self.boxes[:, 2:]) / 2
        chosen: list[int] = []
        for patch in ranked:
            lies_apart = ((centres[chosen] - centres[patch]).abs().amax(1) >= _SPACING).all()
            if lies_apart and best[patch] not in best[chosen]:
                chosen.append(patch)
            if len(chosen) == patches:
                break
        return chosen

    def draw(self, patches: int = 5) -> tuple[Image.Image, Image.Image]:
        """Frame the `typical` patches and their matches, each pair in one colour.

        Args:
            patches: The most pairs to draw, from 1 to 10.

        Returns:
            The support picture and the query picture, each at least 336 pixels wide.

        Raises:
            ValueError: If `patches` is out of range.
        """
        chosen = self.typical(patches)
        return (
            with_squares(self.support, self.boxes[chosen].tolist()),
            with_squares(self.query, self.boxes[self.best[chosen]].tolist()),
        )

    def _repr_png_(self) -> bytes:
        return png_bytes(*self.draw())


def require_flow(head: Head) -> None:
    if not head.abilities.flows:
        raise UndefinedFigureError(f"{head_label(head)} matches no patches. Use gemd_m or deepemd, or draw a heat map.")


def match_patches(model: FewShotModel | ImageClassifierLike, support: Any, query: Any) -> Matches:
    """Match the patches of two images, as the model's head does when it compares them.

    `deepemd` gives the optimal flow of its solver (Zhang et al., 2020). `gemd_m` moves each feature as in the GEMD
    paper's Proposition 1, and takes the nearest feature of the query. A feature also sees the surroundings of its
    patch. So plain backgrounds, and things that only one picture holds, get arbitrary matches.

    Args:
        model: A `FewShotModel`, which need not be fitted, or a fitted `ImageClassifier`. Its head must declare
            `flows`. The model is left unchanged. One with `finetune` is used as it was before fine-tuning.
        support: A path, an open file, a file's bytes, a PIL image, or pixels as an array or a tensor.
        query: The other image, in any of those forms.

    Returns:
        `Matches`. Its `flow` and `best` hold the matching, and its method `draw` frames matched patches.

    Raises:
        DataError: If an image cannot be read.
        ValueError: If the head matches no patches, or the backbone's maps are 1x1.

    Examples:
        Each patch of an image matches the same patch of a copy.

        >>> from gemd_plugin.figures.matches import match_patches
        >>> model = gp.FewShotModel(torch.nn.Conv2d(3, 16, 8, stride=8), "gemd_m", image_size=24)
        >>> matches = match_patches(model, "photos/red/0.png", "photos/red/0.png")
        >>> matches.best
        tensor([0, 1, 2, 3, 4, 5, 6, 7, 8])
        >>> support, query = matches.draw(patches=3)
        >>> query.save("query.png")
    """
    model = model_of(model)
    head = model.head
    require_flow(head)
    with inspecting(model):
        support_picture, support_maps = picture_and_maps(model, support)
        query_picture, query_maps = picture_and_maps(model, query)
        support_nodes, query_nodes = head.describe(support_maps)[0], head.describe(query_maps)[0]
        boxes = _node_boxes(head, support_maps, support_nodes)
        flow = head.flow(support_nodes, query_nodes)
        strength = (support_nodes * query_nodes[flow.argmax(1)]).sum(1)
    return Matches(support_picture, query_picture, boxes, flow.cpu(), strength.cpu())


def _node_boxes(head: Head, maps: Maps, nodes: Tensor) -> Tensor:
    """Return the boxes [n, 4] of the nodes [n, C] with which the head has described one image's maps."""
    first_stage = maps if isinstance(maps, Tensor) else maps[0]
    boxes = position_boxes(head, *first_stage.shape[2:])
    if len(boxes) == 1:
        raise UndefinedFigureError(
            "The backbone's map has a single position, so there are no patches. Use a larger image size."
        )
    if hasattr(head.descriptor, "extra_boxes"):
        boxes = torch.cat([boxes, head.descriptor.extra_boxes()])  # type: ignore[operator]
    if nodes.ndim != 2 or len(nodes) != len(boxes):
        raise UndefinedFigureError(
            f"{head_label(head)} describes an image in the shape {list(nodes.shape)}, but matches need one node for "
            f"each of the {len(boxes)} patches. If further nodes follow those of the map, give the descriptor a "
            "method extra_boxes() that returns their boxes."
        )
    return boxes
