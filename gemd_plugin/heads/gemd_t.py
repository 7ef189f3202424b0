"""GEMD-T: logit_k = tr(S U W_k) + mu'v_k, for an image's covariance root S and mean mu (Eq. 8)."""

import torch
from torch import Tensor

from gemd_plugin.contract import Head, State
from gemd_plugin.errors import check_choice, check_integer
from gemd_plugin.heads.descriptors import RootAndMean
from gemd_plugin.heads.linear import LinearClassifier
from gemd_plugin.heads.reduction import ReductionKind, make_reduction
from gemd_plugin.maths.landing import landing_step, relative_gradient
from gemd_plugin.maths.moments import gram
from gemd_plugin.maths.span import Sgd, SoftmaxDescent
from gemd_plugin.maths.symmetric import from_triangle, to_triangle, triangle_side, triangle_size


def gemd_t(
    in_channels: int,
    *,
    dim: int | None = 192,
    iterations: int | None = 5,
    rotation: str | None = "shared",
    landing_steps: int | None = 6,
    steps: int = 600,
    lr: float = 0.01,
    momentum: float = 0.9,
    weight_decay: float = 5e-4,
    bias: bool = False,
    reduction: ReductionKind = "orthogonal",
) -> Head:
    """GEMD-T: a softmax classifier on covariance root and mean, with a learned orthogonal matrix.

    rotation: "shared" (one U), "classwise" (one per class) or None.
    landing_steps: how many updates U gets, each summing a block of SGD steps. None is the paper's iteration,
        step for step, and many times slower.
    """
    classifier = ParametricEmd(Sgd(steps, lr, momentum, weight_decay), rotation, landing_steps, bias)
    return Head(
        in_channels,
        RootAndMean(iterations),
        classifier,
        reduction=make_reduction(in_channels, dim, reduction),
    )


class ParametricEmd(LinearClassifier):
    """Learns W, v by SGD from 0, and U by landing from I.

    The state's `weight` has U folded in (S is symmetric, so only the symmetric part of U W_k counts), and
    `rotation` is U: [1, p, p], or [ways, p, p] if class-wise.
    """

    def __init__(self, sgd: Sgd, rotation: str | None, landing_steps: int | None, bias: bool) -> None:
        super().__init__()
        check_choice("rotation", rotation, ("shared", "classwise", None))
        if landing_steps is not None:
            check_integer("landing_steps", landing_steps)
        self.sgd, self.rotation, self.landing_steps, self.has_bias = sgd, rotation, landing_steps, bias

    def solve(self, supports: Tensor, onehot: Tensor) -> State:
        side = triangle_side(supports.shape[2] + 1) - 1  # p(p+1)/2 + p is the next triangle less one
        identity = torch.eye(side, dtype=supports.dtype, device=supports.device)
        rotations = identity.expand(
            len(supports), len(onehot) if self.rotation == "classwise" else 1, side, side
        )
        if self.landing_steps is None:
            return self._step_for_step(supports, onehot, rotations)
        return self._in_span(supports, onehot, rotations, 0 if self.rotation is None else self.landing_steps)

    def _in_span(self, supports: Tensor, onehot: Tensor, rotations: Tensor, blocks: int) -> State:
        """The same SGD on coefficients of the support. U moves slowly, so it is held within blocks of steps.

        Turning U turns the weights learned so far out of the span. That small part is kept in `turned`.
        """
        sgd, (ways, _) = self.sgd, onehot.shape
        roots = supports[..., : triangle_size(rotations.shape[-1])]
        descent = SoftmaxDescent(gram(supports) + self.has_bias, onehot, sgd)
        turned = roots.new_zeros(len(roots), ways, roots.shape[2])
        done = 0
        for block in range(1, blocks + 1):
            edge = round(
                sgd.steps * (block / blocks) ** 2
            )  # short blocks first, where the gradients are large
            summary = torch.cat(descent.advance(edge), 1) @ roots
            summary[:, :ways] += turned
            weights, gradients = from_triangle(summary).split(ways, 1)
            pull = self._summed(gradients, weights)
            landed = landing_step(rotations, (pull - pull.mT) / 2, sgd.lr)
            change = self._turn(weights, (landed - rotations) @ rotations.mT)
            decay = max(0.0, 1 - sgd.lr * sgd.weight_decay / (1 - sgd.momentum)) ** (edge - done)
            turned = decay * turned + to_triangle(change + change.mT) / 2
            rotations, done = landed, edge
            if block < blocks:
                descent.offset = turned @ roots.mT
        descent.advance(sgd.steps)
        weight = descent.coefficients @ supports
        weight[..., : roots.shape[2]] += turned
        return self._state(weight, descent.coefficients.sum(2), rotations)

    def _summed(self, first: Tensor, second: Tensor) -> Tensor:
        """A_k' B_k for [E, ways, p, p], summed over the classes that share a U."""
        if self.rotation == "classwise":
            return first.mT @ second
        return (first.flatten(1, 2).mT @ second.flatten(1, 2))[:, None]

    def _turn(self, matrices: Tensor, rotations: Tensor) -> Tensor:
        """A_k U', as one product where U is shared."""
        if self.rotation == "classwise":
            return matrices @ rotations.mT
        return (matrices.flatten(1, 2) @ rotations[:, 0].mT).view_as(matrices)

    def _step_for_step(self, supports: Tensor, onehot: Tensor, rotations: Tensor) -> State:
        """The paper's iteration. `matrices` holds each W_k transposed, so that (U W_k)' is one product."""
        sgd, (ways, count), side = self.sgd, onehot.shape, rotations.shape[-1]
        size = triangle_size(side)
        matrices = supports.new_zeros(len(supports), ways, side, side)
        vectors, bias = (
            supports.new_zeros(len(supports), ways, side),
            supports.new_zeros(len(supports), ways, 1),
        )
        velocities = [torch.zeros_like(value) for value in (matrices, vectors, bias)]
        direction = torch.zeros_like(rotations)

        def folded() -> Tensor:
            product = self._turn(matrices, rotations)
            return torch.cat([to_triangle(product + product.mT) / 2, vectors], 2)

        for _ in range(sgd.steps):
            residual = ((folded() @ supports.mT + bias).softmax(1) - onehot) / count
            pulled = residual @ supports
            for_folded = from_triangle(pulled[..., :size])
            gradients = (
                self._turn(for_folded, rotations.mT),
                pulled[..., size:],
                residual.sum(2, keepdim=True) * self.has_bias,
            )
            if self.rotation is not None:
                direction = sgd.momentum * direction + relative_gradient(
                    rotations, self._summed(for_folded, matrices)
                )
                rotations = landing_step(rotations, direction, sgd.lr)
            for value, velocity, gradient in zip(
                (matrices, vectors, bias), velocities, gradients, strict=True
            ):
                velocity.mul_(sgd.momentum).add_(gradient).add_(value, alpha=sgd.weight_decay)
                value.sub_(velocity, alpha=sgd.lr)
        return self._state(folded(), bias[..., 0], rotations)

    def _state(self, weight: Tensor, bias: Tensor, rotations: Tensor) -> State:
        return {"weight": weight, "rotation": rotations} | ({"bias": bias} if self.has_bias else {})
