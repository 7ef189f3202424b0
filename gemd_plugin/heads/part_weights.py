"""How much each part of GEMD-multi's description counts in one episode.

A part's spread is the trace of its centred kernel: how far apart it puts the support's images. The shapes are those
of maths/ridge.py. The constants were chosen on training and validation classes, with ResNet-18 and with DINOv2.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gemd_plugin.errors import check_integer
from gemd_plugin.maths import ridge

# On images that are quite unfamiliar, these get so much weighted spread for each unit of the main parts.
_DETAILS, _FURTHER_BACKBONE = 0.6, 0.8
_LEAST_UNFAMILIARITY = 0.02  # so that no part starts at zero


class SpreadRule(NamedTuple):
    """Weights the main parts of one backbone, without looking at the labels.

    A global part with little spread is probably outside the domain that the backbone was trained on, as with drawings.
    Earlier stages should then count for more. So, before the weights are scaled to sum to 1:

    - An earlier stage has (its spread / the global part's spread / `pivot`) ^ `power`, kept from `least` to `most`.
    - The last stage has 1.
    - The global part has `global_weight`.
    """

    global_weight: float
    pivot: float
    power: float
    least: float
    most: float = 8.0

    def weights(self, spreads: Tensor) -> Tensor:
        """Return the weights [E, P], given the spreads [E, P] of the earlier stages, the last, and the global part."""
        earlier = (spreads[:, :-2] / spreads[:, -1:] / self.pivot).pow(self.power).clamp(self.least, self.most)
        last = spreads.new_ones(len(spreads), 1)
        weights = torch.cat([earlier, last, self.global_weight * last], 1)
        return weights / weights.sum(1, keepdim=True)


_POOLED_RULE = SpreadRule(global_weight=1.0, pivot=1.7, power=8.0, least=1.0)
_TOKEN_RULE = SpreadRule(global_weight=1.5, pivot=0.8, power=3.0, least=0.5)


class BackboneParts(NamedTuple):
    """The parts of one backbone: how many there are, how many of those are main parts, and the kind of global part."""

    total: int
    main: int
    class_token: bool


@dataclass(frozen=True)
class Weighting:
    """Finds the weights in three steps: from the spreads, by the marginal likelihood, and by leave-one-out.

    Attributes:
        steps: The number of steps of each of the last two methods.
    """

    backbones: Sequence[BackboneParts]
    steps: int
    leave_one_out: bool

    def __post_init__(self) -> None:
        check_integer("weighting_steps", self.steps, 0, 1000)

    def start(self, kernels: Tensor, members: Tensor) -> Tensor:
        """Return weights [E, P] that do not depend on the labels.

        Unit vectors of N unrelated images have the spread N - 1. The unfamiliarity of the images is the share of that
        which the first backbone's global part lacks. Details and further backbones count in proportion to it.
        """
        counts = [backbone.total for backbone in self.backbones]
        spreads = ridge.spreads(kernels)
        widest = (members.sum((1, 2)) - 1).clamp_min(1)
        unfamiliarity = (1 - spreads[:, self.backbones[0].main - 1] / widest).clamp_min(_LEAST_UNFAMILIARITY)[:, None]

        divisors = ridge.spread_divisors(kernels, members).split(counts, 1)
        blocks: list[Tensor] = []  # the weights of each backbone's parts
        for backbone, own_spreads, own_divisors in zip(self.backbones, spreads.split(counts, 1), divisors, strict=True):
            block = _within_backbone(backbone, own_spreads, own_divisors, _DETAILS * unfamiliarity)
            if blocks:
                wanted = _FURTHER_BACKBONE * unfamiliarity * _weighted_spread(blocks[0], divisors[0])
                block = block * wanted / _weighted_spread(block, own_divisors)
            blocks.append(block)
        weights = torch.cat(blocks, 1)
        return weights / weights.sum(1, keepdim=True)

    def informed(self, kernels: Tensor, weights: Tensor, members: Tensor, penalty: float) -> Tensor:
        """Move the weights [E, P] towards the parts that explain the labels."""
        moved = ridge.evidence_weights(kernels, weights, members, penalty, self.steps)
        if self.leave_one_out:
            moved = ridge.leave_one_out_weights(kernels, moved, members, penalty, self.steps)
        # One image for each class does not show which part keeps a class together.
        has_classmates = members.sum(1).amax(1, keepdim=True) > 1
        return torch.where(has_classmates, moved, weights)


def _within_backbone(backbone: BackboneParts, spreads: Tensor, divisors: Tensor, details_share: Tensor) -> Tensor:
    """Weight the main parts by their rule. The details divide `details_share` of those parts' spread evenly."""
    rule = _TOKEN_RULE if backbone.class_token else _POOLED_RULE
    main = rule.weights(spreads[:, : backbone.main])
    details = divisors[:, backbone.main :]
    wanted = details_share * _weighted_spread(main, divisors[:, : backbone.main])
    return torch.cat([main, wanted / (details.shape[1] * details)], 1)


def _weighted_spread(weights: Tensor, spreads: Tensor) -> Tensor:
    return (weights * spreads).sum(1, keepdim=True)
