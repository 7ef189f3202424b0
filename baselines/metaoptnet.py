"""MetaOptNet-SVM (Lee, Maji, Ravichandran and Soatto, 2019)."""

import torch
from torch import Tensor, nn

from gemd_plugin.abilities import declares
from gemd_plugin.contract import Classifier, Head, State
from gemd_plugin.errors import check_choice, check_integer, check_number
from gemd_plugin.heads.descriptors import MeanPool
from gemd_plugin.maths.moments import gram, one_hot, unit_norm
from gemd_plugin.maths.precision import in_float64

_RELAXATION = 1.6


@declares(
    pooled=True, batches=True, linear=True, tunable={"normalise": (False, True), "c": (0.001, 0.01, 0.1, 1.0, 10.0)}
)
def metaoptnet(in_channels: int, *, c: float = 0.1, normalise: bool = False, steps: int = 240) -> Head:
    """MetaOptNet: a multi-class SVM on the support, which gradients pass through.

    c: the cost of a margin error.
    normalise: give the features unit length first.
    steps: of the solver.
    """
    return Head(in_channels, MeanPool(), CrammerSinger(c, normalise, steps))


class CrammerSinger(Classifier):
    """logits = t q X'A, for the support X and a learnable t. With one-hot labels Y, the dual variables A [N, ways]

        minimise tr(A'(XX' + I)A) / 2 - tr(Y'A), where A <= cY and each row of A sums to 0.

    The identity is the authors' addition. ADMM solves this, and autograd follows its steps.
    """

    def __init__(self, c: float, normalise: bool, steps: int) -> None:
        super().__init__()
        check_number("c", c)
        check_choice("normalise", normalise, (False, True))
        check_integer("steps", steps, 2, 100_000)
        self.c, self.normalise, self.steps = c, normalise, steps
        self.scale = nn.Parameter(torch.ones(()))

    def fit_many(self, supports: Tensor, targets: Tensor, ways: int) -> list[State]:
        supports = unit_norm(supports) if self.normalise else supports
        kernel = gram(in_float64(supports))
        labels = in_float64(one_hot(targets, ways, supports).T)
        identity = torch.eye(len(targets), dtype=kernel.dtype, device=kernel.device)
        # ADMM's penalty follows the eigenvalues' geometric mean, and so the scale of the features.
        typical = (torch.linalg.slogdet(kernel + identity).logabsdet / len(targets)).exp()[:, None, None]
        bounds, ranks = self.c * labels, torch.arange(1, ways + 1, device=kernel.device)
        duals = multipliers = labels.new_zeros(len(kernel), *labels.shape)
        for rho in (typical, 8 * typical):  # the first suits few bound variables, the second many
            inverse = torch.linalg.inv_ex(kernel + (1 + rho) * identity).inverse
            free, damped, excess = inverse @ labels, rho * inverse, multipliers / rho
            for _ in range(self.steps // 2):
                proposal = duals.lerp(free.baddbmm(damped, duals - excess), _RELAXATION) + excess
                slack = bounds - proposal  # feasible rows of this lie on the simplex of sum c
                level = ((slack.sort(descending=True).values.cumsum(2) - self.c) / ranks).amax(2, keepdim=True)
                duals = bounds - (slack - level).relu()
                excess = proposal - duals
            multipliers = rho * excess
        # The unprojected iterate has the same limit, and is accurate far sooner along the kernel's large eigenvalues.
        duals = free.baddbmm(damped, duals - excess)
        return [{"weight": weight} for weight in duals.to(supports).mT @ supports]

    def fit(self, support: Tensor, targets: Tensor, ways: int) -> State:
        return self.fit_many(support[None], targets, ways)[0]

    def score(self, state: State, query: Tensor) -> Tensor:
        return self.scale * ((unit_norm(query) if self.normalise else query) @ state["weight"].T)
