"""MetaOptNet-SVM fits Crammer and Singer's multi-class SVM on the support set, and passes gradients through the fit.

Lee, Maji, Ravichandran and Soatto, "Meta-Learning with Differentiable Convex Optimization", CVPR 2019. For the
support's features X [N, C] and one-hot labels Y [N, ways], the dual variables A [N, ways]

    minimise tr(A'(XX' + I)A) / 2 - tr(Y'A), subject to A <= cY and each row of A summing to 0.

The identity is the authors' addition. The logits are t * qX'A, where meta-training learns t.
"""

import torch
from torch import Tensor, nn

from gemd_plugin.abilities import QuickTraining, declares
from gemd_plugin.contract import Classifier, Head, State
from gemd_plugin.errors import check_choice, check_integer, check_number
from gemd_plugin.heads.descriptors import MeanPool
from gemd_plugin.maths.moments import gram, one_hot, unit_norm
from gemd_plugin.maths.precision import in_float64

_OVER_RELAXATION = 1.6
_TRAINING_FACTOR = 2.5  # chosen on Omniglot's validation classes


@declares(
    pooled=True,
    batches=True,
    linear=True,
    tunable={"normalise": (False, True), "c": (0.001, 0.01, 0.1, 1.0, 10.0)},
    quick_training=QuickTraining("steps=40", weights=50_000),
)
def metaoptnet(in_channels: int, *, c: float = 0.1, normalise: bool = False, steps: int = 240) -> Head:
    """MetaOptNet: a multi-class SVM on the support, which gradients pass through.

    Departures from the paper: ADMM solves the dual problem in place of an interior-point solver, and the gradients
    follow its steps.

    Args:
        c: The cost of a margin error. Smaller values regularise more.
        normalise: Whether to scale the features to unit length first.
        steps: The number of steps of ADMM, which solves the SVM's dual problem.
    """
    return MetaOptNet(in_channels, MeanPool(), CrammerSinger(c, normalise, steps))


class MetaOptNet(Head):
    def score_for_training(self, state: State, query: Tensor) -> Tensor:
        """t starts at 1 and grows slowly, so the first logits are too small. Standardising them does worse."""
        return _TRAINING_FACTOR * self.score(state, query)


class CrammerSinger(Classifier):
    def __init__(self, c: float, normalise: bool, steps: int) -> None:
        super().__init__()
        check_number("c", c)
        check_choice("normalise", normalise, (False, True))
        check_integer("steps", steps, 2, 100_000)
        self.c, self.normalise, self.steps = c, normalise, steps
        self.scale = nn.Parameter(torch.ones(()))

    def fit(self, support: Tensor, targets: Tensor, ways: int) -> State:
        return self.fit_many(support[None], targets, ways)[0]

    def fit_many(self, supports: Tensor, targets: Tensor, ways: int) -> list[State]:
        features = unit_norm(supports) if self.normalise else supports
        labels = in_float64(one_hot(targets, ways, features).T)
        duals = _solve_dual(gram(in_float64(features)), labels, self.c, self.steps)
        return [{"weight": weight} for weight in duals.to(features).mT @ features]

    def score(self, state: State, query: Tensor) -> Tensor:
        features = unit_norm(query) if self.normalise else query
        return self.scale * (features @ state["weight"].T)


def _solve_dual(kernel: Tensor, labels: Tensor, c: float, steps: int) -> Tensor:
    """Return A [E, N, ways] for the kernels K = XX' [E, N, N]. Autograd follows the steps.

    ADMM keeps a copy Z of A that meets the constraints, and scaled multipliers U. With a penalty rho, each step is

        A = (K + I + rho I)^-1 (Y + rho (Z - U)),   Z = the projection of A + U,   U = A + U - Z.
    """
    count, ways = labels.shape
    identity = torch.eye(count, dtype=kernel.dtype, device=kernel.device)
    bounds = c * labels
    ranks = torch.arange(1, ways + 1, device=kernel.device)

    def project(values: Tensor) -> Tensor:
        # Z meets the constraints if each row of cY - Z lies on the simplex of sum c. Sorting projects onto that.
        slack = bounds - values
        threshold = ((slack.sort(descending=True).values.cumsum(2) - c) / ranks).amax(2, keepdim=True)
        return bounds - (slack - threshold).relu()

    # The penalty is the geometric mean of the eigenvalues, so it follows the scale of the features. That suits few
    # variables at their bounds. The second half of the steps takes a larger penalty, which suits many.
    mean_eigenvalue = (torch.linalg.slogdet(kernel + identity).logabsdet / count).exp()[:, None, None]
    feasible = multipliers = labels.new_zeros(len(kernel), count, ways)
    for rho in (mean_eigenvalue, 8 * mean_eigenvalue):
        inverse = torch.linalg.inv_ex(kernel + (1 + rho) * identity).inverse
        inverse_labels, inverse_rho = inverse @ labels, rho * inverse
        scaled_multipliers = multipliers / rho
        for _ in range(steps // 2):
            duals = inverse_labels.baddbmm(inverse_rho, feasible - scaled_multipliers)
            shifted = feasible.lerp(duals, _OVER_RELAXATION) + scaled_multipliers
            feasible = project(shifted)
            scaled_multipliers = shifted - feasible
        multipliers = rho * scaled_multipliers
    # A and Z have the same limit, but A is accurate far sooner along the kernel's large eigenvalues.
    return inverse_labels.baddbmm(inverse_rho, feasible - scaled_multipliers)
