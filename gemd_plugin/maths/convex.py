"""Logistic regression and the SVM in the span of the support (see span.py), with gradients through their optimum.

Both minimise c * loss(z) + |W|^2 / 2. The support's logits are z = A gram + b, where `gram` is the Gram matrix of the
centred support vectors F, the weights are W = A F, and the intercept b has no penalty.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from gemd_plugin.maths.precision import in_float64
from gemd_plugin.maths.span import PaddedEpisodes

_MAX_ITERATIONS = 5000
_MAX_LINE_STEPS = 4
_MAX_FLOAT32_C = 2  # the condition number grows with c
_MAX_UNPROJECTED_C = 20


def _total(values: Tensor) -> Tensor:
    """Sum within each episode: [E, ways, N] to [E, 1, 1]."""
    return values.sum((1, 2), keepdim=True)


class LocalLoss(Protocol):
    """A loss, summed over the images, near given logits [E, ways, N]."""

    gradient: Tensor

    def curvature(self, change: Tensor) -> Tensor:
        """Return the Hessian times a `change` of the logits."""

    def step(self, change: Tensor, slope: Tensor, penalty: Tensor) -> tuple[Tensor, Tensor]:
        """Return the length of Newton's step along `change`, and the share of it that is sure to lower the objective.

        Along `change`, the objective has the derivative `slope`, and the weights' norm has the curvature `penalty`.
        """


LossAt = Callable[[PaddedEpisodes, Tensor], LocalLoss]
"""Takes episodes and their logits, and returns the loss near those logits."""


class CrossEntropy:
    """The loss of multinomial logistic regression."""

    def __init__(self, episodes: PaddedEpisodes, logits: Tensor) -> None:
        self.probabilities = (logits + episodes.mask).softmax(1)
        self.gradient = self.probabilities - episodes.onehot

    def curvature(self, change: Tensor) -> Tensor:
        # Shifting all classes alike leaves the loss as it is, so the Hessian is singular. The last term mends that.
        centred = change - (self.probabilities * change).sum(1, keepdim=True)
        return self.probabilities * centred + change.mean(1, keepdim=True)

    def step(self, change: Tensor, slope: Tensor, penalty: Tensor) -> tuple[Tensor, Tensor]:
        weighted = self.probabilities * change
        curvature = _total(weighted * (change - weighted.sum(1, keepdim=True))) + penalty
        newton = -slope / curvature
        # The curvature grows at most exponentially with the largest move of a logit.
        largest_move = (newton * change.abs().amax((1, 2), keepdim=True)).abs_().add_(1e-12)
        return newton, largest_move.log1p() / largest_move


class SquaredHinge:
    """The loss of an SVM for each class against the rest: max(0, 1 - y z)^2, where y is 1 or -1."""

    def __init__(self, episodes: PaddedEpisodes, logits: Tensor) -> None:
        self.signs = (2 * episodes.onehot - 1) * episodes.images * episodes.classes
        self.slack = 1 - self.signs * logits
        self.gradient = -2 * self.signs * self.slack.clamp_min(0)

    def curvature(self, change: Tensor) -> Tensor:
        return 2 * change * (self.slack > 0)

    def step(self, change: Tensor, slope: Tensor, penalty: Tensor) -> tuple[Tensor, Tensor]:
        curvature = _total(change * self.curvature(change)) + penalty
        newton = -slope / curvature
        # The curvature is at most that of all terms that are active before the step or after it.
        active = (self.slack > 0) | (self.slack > self.signs * change * newton)
        return newton, curvature / (2 * _total(change.square() * active) + penalty)


class _Quadratic:
    """The loss z'Hz / 2 + linear'z, where H is the Hessian of another loss. Minimising it solves a Newton system."""

    def __init__(self, loss: LocalLoss, linear: Tensor, episodes: PaddedEpisodes, logits: Tensor) -> None:
        self.curvature = loss.curvature
        self.gradient = loss.curvature(logits) + linear

    def step(self, change: Tensor, slope: Tensor, penalty: Tensor) -> tuple[Tensor, Tensor]:
        return -slope / (_total(change * self.curvature(change)) + penalty), torch.ones_like(slope)


def minimise(loss_at: LossAt, episodes: PaddedEpisodes, c: Tensor, largest_c: float) -> tuple[Tensor, Tensor]:
    """Find the optimum by nonlinear conjugate gradients (Polak-Ribière). Each episode stops when it has converged.

    Args:
        c: Each episode's weight of the loss, [E, 1, 1].
        largest_c: The largest c that the head ever uses. The precision depends on this number and not on `c`, so that
            no episode depends on the others in its batch.

    Returns:
        The coefficients A [E, ways, N], whose rows sum to 0. Also the logits z [E, ways, N], whose row means are b.
    """
    tolerance = 1e-10 if c.dtype == torch.float64 else 3e-4 / c.clamp_min(1)
    if largest_c > _MAX_FLOAT32_C:
        episodes = PaddedEpisodes(*map(in_float64, episodes))
    gram, images, counts = episodes.gram, episodes.images, episodes.counts
    c = c.to(gram.device).to(gram)
    tolerance = torch.as_tensor(tolerance, device=gram.device, dtype=gram.dtype)
    mean_weights = images / counts

    # A centred Gram matrix maps constant coefficients to 0, so that direction is free to carry the intercept.
    # The factor gives it about the same curvature as the other directions have.
    kernel = gram + 1.5 * _total(episodes.classes) / (c * counts) * images * images.mT
    # Coefficients outside the kernel's range change no logit, so nothing limits them. With a large c they blow up.
    onto_range = None
    if largest_c > _MAX_UNPROJECTED_C:
        onto_range = kernel @ torch.linalg.pinv(kernel, rtol=1e-7, hermitian=True)

    # A step moves the coefficients along `direction`, and with them the logits along `change`.
    coefficients, logits, direction, change, last_gradient = (torch.zeros_like(episodes.onehot) for _ in range(5))
    last_norm = goal = torch.ones_like(c)
    running = torch.ones_like(c, dtype=torch.bool)
    loss = loss_at(episodes, logits)
    for iteration in range(_MAX_ITERATIONS):
        gradient = loss.gradient.addcdiv(coefficients, c)
        if onto_range is not None:
            gradient = torch.bmm(gradient, onto_range)
        gradient_in_logits = torch.bmm(gradient, kernel)
        norm = _total(gradient * gradient_in_logits)  # the squared norm of the gradient for W and b
        if iteration == 0:
            goal = norm * tolerance**2
        running &= norm > goal
        if _is_time_to_check(iteration, gram.device) and not running.any():
            break

        beta = ((norm - _total(last_gradient * gradient_in_logits)) / last_norm).clamp_min_(0).where(running, 0)
        centred_gradient = gradient.addcmul(gradient.sum(2, keepdim=True), mean_weights, value=-1)
        direction = centred_gradient.addcmul_(beta, direction)
        change = torch.addcmul(gradient_in_logits, beta, change)
        last_gradient, last_norm = gradient, norm

        # Conjugate gradients need an almost exact line search. Near the optimum, one Newton step is enough.
        penalty = _total(direction * change) / c
        searching = running
        for _ in range(_MAX_LINE_STEPS):
            newton, safe_share = loss.step(change, _total(gradient * change), penalty)
            length = (newton * safe_share).nan_to_num_(0, 0, 0).mul_(searching)
            coefficients.addcmul_(length, direction)
            logits.addcmul_(length, change)
            loss = loss_at(episodes, logits)
            searching = searching & (safe_share < 0.8)
            if gram.is_cpu and not searching.any():
                break
            gradient = loss.gradient.addcdiv(coefficients, c)
    return coefficients, logits


def _is_time_to_check(iteration: int, device: torch.device) -> bool:
    """Reading a result makes the CPU wait for the GPU. So a GPU is asked only after 16, 32, 64, ... iterations."""
    return device.type == "cpu" or (iteration >= 16 and iteration.bit_count() == 1)


def differentiable_optimum(
    loss_at: LossAt, episode: PaddedEpisodes, c: Tensor, largest_c: float, logits: Tensor
) -> tuple[Tensor, Tensor]:
    """Given the `logits` of `minimise`, return its result again, with two derivatives for the Gram matrix.

    At the optimum A = -c loss'(z), the rows of A sum to 0, and z = A gram + b. A Newton step on these equations changes
    no value there, but each such step makes one more order of derivatives exact. This works for one episode at a time.
    """
    episode = PaddedEpisodes(*map(in_float64, episode))
    c, logits = in_float64(c), in_float64(logits)
    at_optimum = loss_at(episode, logits)
    constant_episode = episode._replace(gram=episode.gram.detach())

    def solve_newton_system(linear: Tensor) -> Tensor:
        _, solution = minimise(partial(_Quadratic, at_optimum, linear), constant_episode, c, largest_c)
        return solution

    for _ in range(2):
        gradient = loss_at(episode, logits).gradient
        # Both of these are 0 at the optimum. Only their derivatives count.
        gap = -c * gradient @ episode.gram + logits.mean(2, keepdim=True) - logits
        linear = at_optimum.curvature(gap) + gradient.mean(2, keepdim=True)
        logits = logits + (gap - gap.detach()) + _SymmetricMap.apply(linear, solve_newton_system, True)
    return -c * loss_at(episode, logits).gradient, logits


class _SymmetricMap(torch.autograd.Function):
    """Applies a linear map that equals its transpose, so the backward pass applies the same map.

    With `at_zero`, the input is known to be 0, and the forward pass skips the work.
    """

    @staticmethod
    def forward(values: Tensor, mapping: Callable[[Tensor], Tensor], at_zero: bool) -> Tensor:
        return torch.zeros_like(values) if at_zero else mapping(values)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.mapping = inputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _SymmetricMap.apply(gradient, ctx.mapping, False), None, None
