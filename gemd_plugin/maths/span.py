"""Linear classifiers fitted in the span of the support.

Started from zero, the weights stay combinations W = A F of the N support vectors F, so solvers work on the
coefficients A [E, ways, N] and the Gram matrices FF' [E, N, N] of E episodes at once, whatever F's width.
`onehot` is [ways, N].
"""

from dataclasses import dataclass
from itertools import cycle, repeat

import torch
from torch import Tensor

from gemd_plugin.errors import check_integer, check_number


@dataclass(frozen=True)
class Sgd:
    """Full-batch SGD with momentum, as in torch.optim.SGD. The defaults are GEMD-T's."""

    steps: int = 600
    lr: float = 0.01
    momentum: float = 0.9
    weight_decay: float = 5e-4

    def __post_init__(self) -> None:
        check_integer("steps", self.steps)
        check_number("lr", self.lr)
        check_number("momentum", self.momentum, zero=True, below=1)
        check_number("weight_decay", self.weight_decay, zero=True)


def softmax_descent(
    gram: Tensor, onehot: Tensor, sgd: Sgd, offsets: Tensor | None = None, *, record: bool = False
) -> tuple[Tensor, Tensor]:
    """SGD from A = 0 on the mean cross-entropy of the logits A gram + offsets[step].

    Returns A before each step and after the last, [steps + 1, E, ways, N], and each step's probabilities less
    `onehot`, [steps, E, ways, N]. Without `record`, each holds its last entry only.
    """
    count, shape = onehot.shape[1], (len(gram), *onehot.shape)
    path = gram.new_zeros(sgd.steps + 1 if record else 1, *shape)
    residuals = gram.new_empty(sgd.steps if record else 1, *shape)
    points, slots = cycle(path.unbind()), cycle(residuals.unbind())
    point, velocity = next(points), gram.new_zeros(shape)  # the velocity times N
    for offset in repeat(None, sgd.steps) if offsets is None else offsets.unbind():
        logits = torch.bmm(point, gram) if offset is None else torch.baddbmm(offset, point, gram)
        residual = torch.sub(logits.softmax(1), onehot, out=next(slots))
        torch.add(residual, velocity, alpha=sgd.momentum, out=velocity).add_(point, alpha=sgd.weight_decay * count)
        point = torch.add(point, velocity, alpha=-sgd.lr / count, out=next(points))
    return path, residuals


def _total(values: Tensor) -> Tensor:
    return values.sum((1, 2), keepdim=True)


class CrossEntropy:
    """The summed multinomial loss around given logits [E, ways, N]."""

    def __init__(self, logits: Tensor, onehot: Tensor) -> None:
        self.probabilities = logits.softmax(1)
        self.gradient = self.probabilities - onehot

    def step(self, change: Tensor, slope: Tensor, penalty: Tensor) -> tuple[Tensor, Tensor]:
        """Newton's step along `change`, and the share of it that surely lowers the objective."""
        weighted = self.probabilities * change
        newton = -slope / (_total(weighted * (change - weighted.sum(1, keepdim=True))) + penalty)
        # The curvature grows at most exponentially with the move.
        reach = (newton * change.abs().amax((1, 2), keepdim=True)).abs_().add_(1e-12)
        return newton, reach.log1p() / reach


class SquaredHinge:
    """One class against the rest: the sum of max(0, 1 - y z)^2, y = +-1."""

    def __init__(self, logits: Tensor, onehot: Tensor) -> None:
        self.signs = 2 * onehot - 1
        self.slack = 1 - self.signs * logits
        self.gradient = -2 * self.signs * self.slack.clamp_min(0)

    def step(self, change: Tensor, slope: Tensor, penalty: Tensor) -> tuple[Tensor, Tensor]:
        active = self.slack > 0
        curvature = 2 * _total(change.square() * active) + penalty
        touched = active | (self.slack > self.signs * change * (-slope / curvature))
        return -slope / curvature, curvature / (2 * _total(change.square() * touched) + penalty)


def minimise(
    loss: type[CrossEntropy | SquaredHinge], gram: Tensor, onehot: Tensor, c: float, max_iterations: int = 5000
) -> tuple[Tensor, Tensor]:
    """Minimise c * loss(A gram + b) + |W|^2 / 2 by nonlinear conjugate gradients, with b unpenalised.

    `gram` is that of centred vectors. Returns A, whose rows sum to 0, and b [E, ways]. Each episode stops on
    its own, so none depends on the others in the batch.
    """
    ways, count = onehot.shape
    tolerance = 1e-10 if gram.dtype == torch.float64 else 3e-4 / max(c, 1)
    if c > 2:  # the condition number grows with c
        gram, onehot = gram.double(), onehot.double()
    # Centring frees the constant direction, which then carries b. The factor gives it the others' curvature.
    kernel = gram + 1.5 * ways / (c * count)
    # Coefficients outside the kernel's range change nothing, so nothing checks them. Long steps blow them up.
    in_range = kernel @ torch.linalg.pinv(kernel, rtol=1e-7, hermitian=True) if c > 20 else None
    logits = gram.new_zeros(len(gram), ways, count)
    coefficients, direction, change, previous = (torch.zeros_like(logits) for _ in range(4))
    previous_norm = goal = gram.new_ones(len(gram), 1, 1)
    running = torch.ones_like(goal, dtype=torch.bool)
    here = loss(logits, onehot)
    for iteration in range(max_iterations):
        gradient = here.gradient.add(coefficients, alpha=1 / c)
        gradient = gradient if in_range is None else torch.bmm(gradient, in_range)
        pushed = torch.bmm(gradient, kernel)
        norm = _total(gradient * pushed)
        if iteration == 0:
            goal = norm * tolerance**2
        running &= norm > goal
        if (gram.is_cpu or iteration % 8 == 7) and not running.any():
            break
        carry = ((norm - _total(previous * pushed)) / previous_norm).clamp_min_(0).where(running, 0)  # Polak-Ribière
        direction = torch.addcmul(gradient - gradient.mean(2, keepdim=True), carry, direction)
        change = torch.addcmul(pushed, carry, change)
        previous, previous_norm, penalty = gradient, norm, _total(direction * change) / c
        for _ in range(4):  # conjugacy needs a near-exact line search; close to the optimum, one step is
            newton, share = here.step(change, _total(gradient * change), penalty)
            step = (newton * share).nan_to_num_(0, 0, 0).mul_(running)
            coefficients.addcmul_(step, direction)
            here = loss(logits.addcmul_(step, change), onehot)
            if gram.is_cpu and not (share < 0.8).any():
                break
            gradient = here.gradient.add(coefficients, alpha=1 / c)
    return coefficients, logits.mean(2)
