"""SGD on a softmax classifier, computed in the span of the support vectors.

Let F [N, D] hold the support vectors. Every gradient is a combination of its rows, so weights that start at zero stay
W = A F. The solvers therefore work on the coefficients A [ways, N] and the Gram matrix FF' [N, N], and their cost does
not depend on D. They solve E episodes at once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gemd_plugin import budgets
from gemd_plugin.errors import check_integer, check_number

MAX_STEPS = 100_000
"""The most steps of a solver, or epochs of a structured layer."""


class PaddedEpisodes(NamedTuple):
    """E episodes, padded to the same ways and the same number N of images.

    The mask gives a padded image the first class with certainty, which is also its label. So its gradient is zero.

    Attributes:
        gram: The Gram matrices [E, N, N], with 0 in the padding.
        onehot: The labels [E, ways, N].
        mask: What to add to the logits, [E, ways, N]: 0, or -inf to rule a class out.
        images: [E, 1, N], 1 for a real image and 0 for padding.
        classes: [E, ways, 1], 1 for a real class and 0 for padding.
    """

    gram: Tensor
    onehot: Tensor
    mask: Tensor
    images: Tensor
    classes: Tensor

    @property
    def counts(self) -> Tensor:
        """The number of real images in each episode, [E, 1, 1]."""
        return self.images.sum(2, keepdim=True)


def pad_episodes(grams: Sequence[Tensor], targets: Sequence[Tensor], ways: int) -> PaddedEpisodes:
    """Pad each episode's Gram matrix [n, n] and targets [n]. `ways` is the most classes that any episode has."""
    labels = torch.nn.utils.rnn.pad_sequence(list(targets), batch_first=True, padding_value=-1)[:, None]
    count = labels.shape[2]
    padded = grams[0].new_zeros(len(grams), count, count)
    for index, gram in enumerate(grams):
        padded[index, : len(gram), : len(gram)] = gram
    class_numbers = torch.arange(ways, device=padded.device)[:, None]
    onehot = labels.clamp_min(0) == class_numbers
    images = labels >= 0
    classes = class_numbers <= labels.amax(2, keepdim=True)
    mask = (onehot | (images & classes)).to(padded).log()
    return PaddedEpisodes(padded, onehot.to(padded), mask, images.to(padded), classes.to(padded))


@dataclass(frozen=True)
class Sgd:
    """Full-batch SGD with momentum, as in torch.optim.SGD. The defaults are GEMD-T's."""

    steps: int = 600
    lr: float = 0.01
    momentum: float = 0.9
    weight_decay: float = 5e-4

    def __post_init__(self) -> None:
        check_integer("steps", self.steps, 1, MAX_STEPS)
        check_number("lr", self.lr)
        check_number("momentum", self.momentum, zero=True, below=1)
        check_number("weight_decay", self.weight_decay, zero=True)

    def can_record(self, count: int, ways: int) -> bool:
        """Whether every step's residuals, and the matrix of `influence`, fit in memory for such an episode."""
        return self.steps * max(count * ways, self.steps) <= budgets.RECORD_ELEMENTS

    def influence(self, like: Tensor) -> Tensor:
        """Return H [steps, steps + 1], such that the weights before step t are sum_s H[s, t] gradient_s.

        SGD with momentum and weight decay is linear in the loss's gradients, so such a matrix exists.
        """
        return _influence(self, like.dtype, like.device)


@lru_cache(maxsize=4)
def _influence(sgd: Sgd, dtype: torch.dtype, device: torch.device) -> Tensor:
    # Follow one weight after a single gradient of 1. A later gradient has the same effect, only delayed.
    weights, velocity = [0.0], 1.0
    for _ in range(sgd.steps):
        weights.append(weights[-1] - sgd.lr * velocity)
        velocity = sgd.momentum * velocity + sgd.weight_decay * weights[-1]
    with torch.inference_mode(False):  # a later caller may need this cached tensor in autograd
        return delayed(torch.tensor(weights, dtype=dtype, device=device))[:-1]


def delayed(response: Tensor) -> Tensor:
    """For a response [T], return the matrix [T, T] that has response[t - s] at [s, t], and 0 where t < s."""
    return F.pad(response, (len(response) - 1, 0)).unfold(0, len(response), 1).flip(0)


def softmax_descent(
    gram: Tensor, onehot: Tensor, offsets: Tensor, sgd: Sgd, record: bool, around: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Run SGD from A = 0. The gradient in step t is the residual R_t = softmax(A gram + offsets[t]) - onehot.

    Args:
        gram: [E, N, N].
        onehot: The labels, [E, ways, N].
        offsets: What each step adds to the logits, [steps, E, ways, N]. They include the padding's mask.
        record: Whether to return the residuals of every step.
        around: Probabilities P [steps, E, ways, N] at which to linearise the softmax, for the backward pass. The
            residual of the logits z is then P (z - sum(P z)).

    Returns:
        The last coefficients A [E, ways, N], and the residuals [steps, E, ways, N]. Without `record`, the residuals
        may be only the last step's.
    """
    # The state holds B = -A / lr and the velocity V. One product then takes a step: (B, V) <- transition (B, V) + R.
    decay = sgd.lr * sgd.weight_decay
    transition = gram.new_tensor([[1 - decay, sgd.momentum], [-decay, sgd.momentum]])
    state = gram.new_zeros(2, onehot.numel())
    gram = gram * -sgd.lr
    probabilities = None if around is None else around.unbind()

    # Writing each residual straight into the record halves the memory, but autograd does not allow it.
    needs_graph = torch.is_grad_enabled() and (gram.requires_grad or offsets.requires_grad)
    recorded = gram.new_empty(sgd.steps if record and not needs_graph else 1, *onehot.shape)
    slots = recorded.unbind()
    residuals = []
    for step, offset in enumerate(offsets.unbind()):
        slot = None if needs_graph else slots[step % len(slots)]
        logits = torch.baddbmm(offset, state[0].view_as(onehot), gram)
        if probabilities is None:
            residual = torch.sub(logits.softmax(1), onehot, out=slot)
        else:
            weighted = probabilities[step] * logits
            residual = torch.addcmul(weighted, probabilities[step], weighted.sum(1, keepdim=True), value=-1, out=slot)
        state = torch.addmm(residual.view(-1), transition, state)
        residuals.append(residual)
    coefficients = state[0].view_as(onehot) * -sgd.lr
    return coefficients, torch.stack(residuals) if needs_graph else recorded
