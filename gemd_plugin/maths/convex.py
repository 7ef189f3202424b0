"""Logistic regression and the SVM in the span of the support, with gradients through their optimum.

They minimise c * loss(A gram + b) + |W|^2 / 2, where `gram` is that of centred vectors and b is not penalised.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from gemd_plugin.maths.precision import in_float64
from gemd_plugin.maths.span import Padded

_MAX_ITERATIONS = 5000


def _total(values: Tensor) -> Tensor:
    return values.sum((1, 2), keepdim=True)


class Loss(Protocol):
    """A summed loss around given logits [E, ways, N]."""

    gradient: Tensor

    def curvature(self, change: Tensor) -> Tensor:
        """The Hessian times `change`."""

    def step(self, change: Tensor, slope: Tensor, penalty: Tensor) -> tuple[Tensor, Tensor]:
        """Newton's step along `change`, and the share of it that surely lowers the objective."""


LossAt = Callable[[Padded, Tensor], Loss]


class CrossEntropy:
    """The multinomial loss."""

    def __init__(self, episodes: Padded, logits: Tensor) -> None:
        self.probabilities = (logits + episodes.mask).softmax(1)
        self.gradient = self.probabilities - episodes.onehot

    def curvature(self, change: Tensor) -> Tensor:
        # A shift of all classes changes no loss. The last term gives it a curvature, so that systems can be solved.
        centred = change - (self.probabilities * change).sum(1, keepdim=True)
        return self.probabilities * centred + change.mean(1, keepdim=True)

    def step(self, change: Tensor, slope: Tensor, penalty: Tensor) -> tuple[Tensor, Tensor]:
        weighted = self.probabilities * change
        newton = -slope / (_total(weighted * (change - weighted.sum(1, keepdim=True))) + penalty)
        # The curvature grows at most exponentially with the move.
        reach = (newton * change.abs().amax((1, 2), keepdim=True)).abs_().add_(1e-12)
        return newton, reach.log1p() / reach


class SquaredHinge:
    """One class against the rest: the sum of max(0, 1 - y z)^2, y = +-1."""

    def __init__(self, episodes: Padded, logits: Tensor) -> None:
        self.signs = (2 * episodes.onehot - 1) * episodes.images * episodes.classes
        self.slack = 1 - self.signs * logits
        self.gradient = -2 * self.signs * self.slack.clamp_min(0)

    def curvature(self, change: Tensor) -> Tensor:
        return 2 * change * (self.slack > 0)

    def step(self, change: Tensor, slope: Tensor, penalty: Tensor) -> tuple[Tensor, Tensor]:
        curvature = _total(change * self.curvature(change)) + penalty
        touched = (self.slack > 0) | (self.slack > self.signs * change * (-slope / curvature))
        return -slope / curvature, curvature / (2 * _total(change.square() * touched) + penalty)


class _Quadratic:
    """z'Hz / 2 + push'z, for the Hessian H of another loss."""

    def __init__(self, loss: Loss, push: Tensor, episodes: Padded, logits: Tensor) -> None:
        self.curvature, self.gradient = loss.curvature, loss.curvature(logits) + push

    def step(self, change: Tensor, slope: Tensor, penalty: Tensor) -> tuple[Tensor, Tensor]:
        return -slope / (_total(change * self.curvature(change)) + penalty), torch.ones_like(slope)


def minimise(loss: LossAt, episodes: Padded, c: Tensor, largest_c: float) -> tuple[Tensor, Tensor]:
    """The optimum by nonlinear conjugate gradients, for each episode's c [E, 1, 1].

    Returns A, whose rows sum to 0, and the support's logits, whose row means are b. Each episode stops on its own,
    so none depends on the others in the batch.
    """
    tolerance = 1e-10 if c.dtype == torch.float64 else 3e-4 / c.clamp_min(1)
    if largest_c > 2:  # the condition number grows with c
        episodes = Padded(*map(in_float64, episodes))
    gram, images, counts = episodes.gram, episodes.images, episodes.counts
    c, tolerance = c.to(gram.device).to(gram), torch.as_tensor(tolerance, device=gram.device, dtype=gram.dtype)
    # Centring frees the constant direction, which then carries b. The factor gives it the others' curvature.
    kernel = gram + 1.5 * _total(episodes.classes) / (c * counts) * images * images.mT
    # Coefficients outside the kernel's range change nothing, so nothing checks them. Long steps blow them up.
    in_range = kernel @ torch.linalg.pinv(kernel, rtol=1e-7, hermitian=True) if largest_c > 20 else None
    logits, coefficients, direction, change, previous = (torch.zeros_like(episodes.onehot) for _ in range(5))
    previous_norm = goal = torch.ones_like(c)
    running, here, shares = torch.ones_like(c, dtype=torch.bool), loss(episodes, logits), images / counts
    for iteration in range(_MAX_ITERATIONS):
        gradient = here.gradient.addcdiv(coefficients, c)
        gradient = gradient if in_range is None else torch.bmm(gradient, in_range)
        pushed = torch.bmm(gradient, kernel)
        norm = _total(gradient * pushed)
        if iteration == 0:
            goal = norm * tolerance**2
        running &= norm > goal
        # Asking makes a GPU's host wait, so there it asks only after 16, 32, 64... iterations.
        if (gram.is_cpu or (iteration > 8 and iteration.bit_count() == 1)) and not running.any():
            break
        carry = ((norm - _total(previous * pushed)) / previous_norm).clamp_min_(0).where(running, 0)  # Polak-Ribière
        direction = gradient.addcmul(gradient.sum(2, keepdim=True), shares, value=-1).addcmul_(carry, direction)
        change = torch.addcmul(pushed, carry, change)
        previous, previous_norm, penalty, searching = gradient, norm, _total(direction * change) / c, running
        for _ in range(4):  # conjugacy needs a near-exact line search; close to the optimum, one step is
            newton, share = here.step(change, _total(gradient * change), penalty)
            step = (newton * share).nan_to_num_(0, 0, 0).mul_(searching)
            coefficients.addcmul_(step, direction)
            here, searching = loss(episodes, logits.addcmul_(step, change)), searching & (share < 0.8)
            if gram.is_cpu and not searching.any():
                break
            gradient = here.gradient.addcdiv(coefficients, c)
    return coefficients, logits


def tracked_optimum(
    loss: LossAt, episode: Padded, c: Tensor, largest_c: float, logits: Tensor
) -> tuple[Tensor, Tensor]:
    """A and the logits z of one episode's optimum, with their first and second derivatives for its Gram matrix.

    At the optimum A = -c loss'(z), its rows sum to 0, and z = A gram + b. A Newton step on these equations changes
    no value there, but each makes one more order of derivatives exact.
    """
    episode, c, logits = Padded(*map(in_float64, episode)), in_float64(c), in_float64(logits)
    there, fixed = loss(episode, logits), episode._replace(gram=episode.gram.detach())

    def solve(push: Tensor) -> Tensor:
        return minimise(partial(_Quadratic, there, push), fixed, c, largest_c)[1]

    for _ in range(2):
        gradient = loss(episode, logits).gradient
        gap = -c * gradient @ episode.gram + logits.mean(2, keepdim=True) - logits
        push = there.curvature(gap) + gradient.mean(2, keepdim=True)
        logits = logits + (gap - gap.detach()) + _SymmetricMap.apply(push, solve, True)
    return -c * loss(episode, logits).gradient, logits


class _SymmetricMap(torch.autograd.Function):
    """A linear map that is its own transpose, and so its own gradient. With `at_zero`, its value is taken to be 0."""

    @staticmethod
    def forward(values: Tensor, mapping: Callable[[Tensor], Tensor], at_zero: bool) -> Tensor:
        return torch.zeros_like(values) if at_zero else mapping(values)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.mapping = inputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _SymmetricMap.apply(gradient, ctx.mapping, False), None, None
