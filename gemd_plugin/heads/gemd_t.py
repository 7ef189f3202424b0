"""GEMD-T: logit_k = tr(S U W_k) + mu'v_k, for an image's covariance root S and mean mu (Eq. 8)."""

import torch
from torch import Tensor

from gemd_plugin.abilities import Schedule, declares
from gemd_plugin.contract import Head, State
from gemd_plugin.errors import check_choice, check_integer
from gemd_plugin.heads.descriptors import RootAndMean
from gemd_plugin.heads.linear import LinearClassifier
from gemd_plugin.heads.reduction import ReductionKind, make_reduction
from gemd_plugin.maths.landing import landing_step, relative_gradient
from gemd_plugin.maths.landing_blocks import descend_in_blocks, summed_products, times_transpose
from gemd_plugin.maths.moments import gram
from gemd_plugin.maths.span import Sgd, softmax_descent
from gemd_plugin.maths.symmetric import from_triangle, to_triangle, triangle_side, triangle_size


@declares(
    local_features=True,
    metatrainable=False,
    batches=True,
    linear=True,
    finetuning=Schedule(70, 0.005, None, dropout=0.7),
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
) -> Head:
    """GEMD-T: a softmax classifier on covariance root and mean, with a learned orthogonal matrix.

    rotation: "shared" (one U), "classwise" (one per class) or None.
    landing_steps: how many updates U gets, each summing a block of SGD steps. None is the paper's iteration,
        step for step, and many times slower.
    """
    classifier = ParametricEmd(Sgd(steps, lr, momentum, weight_decay), rotation, landing_steps, bias)
    return Head(in_channels, RootAndMean(iterations), classifier, reduction=make_reduction(in_channels, dim, reduction))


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
        size, shared = triangle_size(side), self.rotation != "classwise"
        identity = torch.eye(side, dtype=supports.dtype, device=supports.device)
        rotations = identity.expand(len(supports), 1 if shared else len(onehot), side, side)
        if self.landing_steps is None:
            return self._step_for_step(supports, onehot, rotations)
        kernel = gram(supports) + self.has_bias
        if self.rotation is None:
            coefficients = softmax_descent(kernel, onehot, self.sgd)[0][-1]
            return self._state(coefficients @ supports, coefficients.sum(2), rotations)
        coefficients, outside, rotations = descend_in_blocks(
            kernel, supports[..., :size], onehot, self.sgd, self.landing_steps, shared
        )
        weight = coefficients @ supports
        weight[..., :size] += outside
        return self._state(weight, coefficients.sum(2), rotations)

    def _step_for_step(self, supports: Tensor, onehot: Tensor, rotations: Tensor) -> State:
        """The paper's iteration. `matrices` holds each W_k transposed, so that (U W_k)' is one product."""
        sgd, (ways, count), side = self.sgd, onehot.shape, rotations.shape[-1]
        size = triangle_size(side)
        matrices = supports.new_zeros(len(supports), ways, side, side)
        vectors, bias = (supports.new_zeros(len(supports), ways, side), supports.new_zeros(len(supports), ways, 1))
        velocities = [torch.zeros_like(value) for value in (matrices, vectors, bias)]
        direction = torch.zeros_like(rotations)

        def folded() -> Tensor:
            product = times_transpose(matrices, rotations)
            return torch.cat([to_triangle(product + product.mT) / 2, vectors], 2)

        for _ in range(sgd.steps):
            residual = ((folded() @ supports.mT + bias).softmax(1) - onehot) / count
            pulled = residual @ supports
            for_folded = from_triangle(pulled[..., :size])
            gradients = (
                times_transpose(for_folded, rotations.mT),
                pulled[..., size:],
                residual.sum(2, keepdim=True) * self.has_bias,
            )
            if self.rotation is not None:
                direction = sgd.momentum * direction + relative_gradient(
                    rotations, summed_products(for_folded, matrices, self.rotation != "classwise")
                )
                rotations = landing_step(rotations, direction, sgd.lr)
            for value, velocity, gradient in zip((matrices, vectors, bias), velocities, gradients, strict=True):
                velocity.mul_(sgd.momentum).add_(gradient).add_(value, alpha=sgd.weight_decay)
                value.sub_(velocity, alpha=sgd.lr)
        return self._state(folded(), bias[..., 0], rotations)

    def _state(self, weight: Tensor, bias: Tensor, rotations: Tensor) -> State:
        return {"weight": weight, "rotation": rotations} | ({"bias": bias} if self.has_bias else {})
