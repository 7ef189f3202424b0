"""GEMD-T: logit_k = tr(S U W_k) + mu'v_k, for an image's covariance root S and mean mu (Eq. 8).

W and v are learned by SGD from 0, and U by landing from I. The state's `weight` has U folded in (S is symmetric, so
only the symmetric part of U W_k counts), and `rotation` is U: [1, p, p], or [ways, p, p] if class-wise.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from gemd_plugin.abilities import Schedule, declares
from gemd_plugin.contract import Head, State, Support
from gemd_plugin.errors import check_choice, check_integer
from gemd_plugin.heads.descent import DESCENT, descend
from gemd_plugin.heads.descriptors import Normalised, RootAndMean
from gemd_plugin.heads.linear import SoftmaxClassifier, with_gradient_of
from gemd_plugin.heads.options import warn_unread
from gemd_plugin.heads.reduction import ReductionKind, reduction_for
from gemd_plugin.maths.landing import by_rotation, landing_step, relative_gradient, summarise_blocks, take_turns
from gemd_plugin.maths.moments import one_hot
from gemd_plugin.maths.span import Sgd
from gemd_plugin.maths.symmetric import from_triangle, to_triangle, triangle_side, triangle_size
from gemd_plugin.maths.threads import on_threads

MAX_LANDING_STEPS = 1000
NORMALISED_LENGTH = 28.0  # chosen on training classes; at greater lengths SGD oscillates on two classes


@declares(
    local_features=True,
    shared_reduction=True,
    batches=True,
    linear=True,
    finetuning=Schedule(70, 0.005, None, dropout=0.7),
    tunable={"normalise": (False, True), "lr": (0.003, 0.01, 0.03)},
    shortcuts=("rotation=none",),
)
def gemd_t(
    in_channels: int,
    *,
    dim: int | None = 192,
    iterations: int | None = 5,
    rotation: str | None = "shared",
    landing_steps: int | None = 8,
    steps: int = 600,
    lr: float = 0.01,
    momentum: float = 0.9,
    weight_decay: float = 5e-4,
    bias: bool = False,
    reduction: ReductionKind = "orthogonal",
    normalise: bool = False,
) -> Head:
    """GEMD-T: a softmax classifier on covariance root and mean, with a learned orthogonal matrix.

    rotation: "shared" (one U), "classwise" (one per class) or None.
    landing_steps: how many updates U gets, each summing a block of SGD steps. None is the paper's iteration,
        step for step, and many times slower.
    normalise: scale each image's features to one length, at which the fixed steps suit any backbone.
    """
    check_choice("rotation", rotation, ("shared", "classwise", None))
    check_choice("normalise", normalise, (False, True))
    sgd, shared = Sgd(steps, lr, momentum, weight_decay), rotation != "classwise"
    if landing_steps is None:
        classifier: FixedRotation = StepForStep(sgd, bias, shared, turns=rotation is not None)
    else:
        check_integer("landing_steps", landing_steps, 1, MAX_LANDING_STEPS)
        classifier = FixedRotation(sgd, bias) if rotation is None else InBlocks(sgd, bias, shared, landing_steps)
        if rotation is None:
            warn_unread(gemd_t, "with rotation=None", landing_steps=landing_steps)
    descriptor = Normalised(RootAndMean(iterations), NORMALISED_LENGTH) if normalise else RootAndMean(iterations)
    narrowing = reduction_for(gemd_t, in_channels, dim, reduction)
    exportable, batches = iterations is not None, landing_steps is not None
    return Head(in_channels, descriptor, classifier, reduction=narrowing, exportable=exportable, batches=batches)


def _side(descriptions: Tensor) -> int:
    return triangle_side(descriptions.shape[1] + 1) - 1  # p(p+1)/2 + p is the next triangle less one


class FixedRotation(SoftmaxClassifier):
    """U = I, which leaves plain SGD in the span of the support."""

    def solve(self, episodes: Sequence[Support]) -> list[State]:
        like = episodes[0].descriptions
        identity = torch.eye(_side(like), dtype=like.dtype, device=like.device)
        return [state | {"rotation": identity[None]} for state in super().solve(episodes)]


class InBlocks(FixedRotation):
    """The fast path: descend with U = I, find U's turns from that descent, and descend again with their effects.

    Gradients for the support pass through the second descent, and take the turns as constants.
    """

    def __init__(self, sgd: Sgd, bias: bool, shared: bool, blocks: int) -> None:
        super().__init__(sgd, bias)
        self.shared, self.blocks = shared, blocks

    def check_support(self, count: int, ways: int) -> None:
        if not self.sgd.can_record(count, ways):
            raise ValueError(
                f"{ways:,} classes, {count:,} support images and {self.sgd.steps:,} steps are too many to learn U "
                "from. Set rotation=None, which changes the logits very little, or use fewer images."
            )

    def solve(self, episodes: Sequence[Support]) -> list[State]:
        batch, sgd, side = self._padded(episodes), self.sgd, _side(episodes[0].descriptions)
        gram, masks = batch.gram.detach(), batch.mask.expand(sgd.steps, -1, -1, -1)
        sums, shares = summarise_blocks(gram, DESCENT(gram, batch.onehot, masks, sgd, True)[1], sgd, self.blocks)

        def turns(index: int) -> tuple[Tensor, Tensor, Tensor]:
            vectors, _, ways = episodes[index]
            roots, own = vectors.detach()[:, : triangle_size(side)], sums[index, ..., :ways, : len(vectors)]
            effects, moved, rotation = take_turns(roots, own / len(roots), shares[index, :, -1], sgd.lr, self.shared)
            padding = 0, masks.shape[3] - len(vectors), 0, masks.shape[2] - ways
            return F.pad(effects, padding).flatten(1), F.pad(moved, (0, side)), rotation

        effects, moves, rotations = zip(*on_threads(turns, range(len(episodes)), gram.device), strict=True)
        offsets = torch.baddbmm(batch.mask.flatten(1)[:, None], shares[..., :-1].mT, torch.stack(effects))
        states = self._states(episodes, descend(batch, sgd, offsets.unflatten(2, masks.shape[2:]).transpose(0, 1)))
        return [
            state | {"weight": state["weight"] + moved, "rotation": rotation}
            for state, moved, rotation in zip(states, moves, rotations, strict=True)
        ]


class StepForStep(FixedRotation):
    """The paper's iteration. Gradients for the support are those of the descent with U = I."""

    def __init__(self, sgd: Sgd, bias: bool, shared: bool, turns: bool) -> None:
        super().__init__(sgd, bias)
        self.shared, self.turns = shared, turns

    def solve(self, episodes: Sequence[Support]) -> list[State]:
        states = [self._iterate(support.detach(), targets, ways) for support, targets, ways in episodes]
        if torch.is_grad_enabled() and episodes[0].descriptions.requires_grad:
            (fixed,) = super().solve(episodes)
            return [{name: with_gradient_of(fixed[name], value) for name, value in states[0].items()}]
        return states

    def _iterate(self, support: Tensor, targets: Tensor, ways: int) -> State:
        """`matrices` holds each W_k transposed, so that (U W_k)' is one product."""
        sgd, side, groups = self.sgd, _side(support), 1 if self.shared else ways
        size, onehot = triangle_size(side), one_hot(targets, ways, support)
        matrices, vectors, bias = (support.new_zeros(ways, *shape) for shape in ((side, side), (side,), (1,)))
        velocities = [torch.zeros_like(value) for value in (matrices, vectors, bias)]
        rotation = torch.eye(side, dtype=support.dtype, device=support.device).repeat(groups, 1, 1)
        direction, stacked = torch.zeros_like(rotation), by_rotation(matrices, groups)

        def folded() -> Tensor:
            product = (stacked @ rotation.mT).view_as(matrices)
            return torch.cat([to_triangle(product + product.mT) / 2, vectors], 1)

        for _ in range(sgd.steps):
            residual = ((folded() @ support.T + bias).softmax(0) - onehot) / len(support)
            pulled = residual @ support
            for_folded = by_rotation(from_triangle(pulled[:, :size]), groups)
            for_bias = residual.sum(1, keepdim=True) * self.has_bias
            gradients = (for_folded @ rotation).view_as(matrices), pulled[:, size:], for_bias
            if self.turns:
                direction = sgd.momentum * direction + relative_gradient(rotation, for_folded.mT @ stacked)
                rotation = landing_step(rotation, direction, sgd.lr)
            for value, velocity, gradient in zip((matrices, vectors, bias), velocities, gradients, strict=True):
                velocity.mul_(sgd.momentum).add_(gradient).add_(value, alpha=sgd.weight_decay)
                value.sub_(velocity, alpha=sgd.lr)
        return self._state(folded(), bias[:, 0]) | {"rotation": rotation}
