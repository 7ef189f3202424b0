"""SGD on a softmax classifier, in the span of the support.

Started from zero, the weights stay combinations W = A F of the N support vectors F. So solvers work on the
coefficients A [E, ways, N] and the Gram matrices FF' [E, N, N] of E episodes at once, whatever F's width.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import cycle, repeat
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gemd_plugin.errors import check_integer, check_number

MAX_STEPS = 100_000
MAX_RECORD = 2**28
"""Steps x ways x support size, where every step is recorded: a gigabyte an array."""


class Padded(NamedTuple):
    """Episodes brought to one shape. Padded images belong to the first class with certainty, so they teach nothing."""

    gram: Tensor  # [E, N, N], 0 in the padding
    onehot: Tensor  # [E, ways, N]
    mask: Tensor  # [E, ways, N], to add to the logits: -inf rules a class out
    images: Tensor  # [E, 1, N]: 1 for a real image
    classes: Tensor  # [E, ways, 1]: 1 for a real class

    @property
    def counts(self) -> Tensor:
        return self.images.sum(2, keepdim=True)


def pad_episodes(grams: Sequence[Tensor], targets: Sequence[Tensor], ways: int) -> Padded:
    """From each episode's Gram matrix [n, n] and targets [n]. `ways` is the most that any has."""
    labels = torch.nn.utils.rnn.pad_sequence(list(targets), batch_first=True, padding_value=-1)[:, None]
    gram = grams[0].new_zeros(len(grams), labels.shape[2], labels.shape[2])
    for index, own in enumerate(grams):
        gram[index, : len(own), : len(own)] = own
    numbers = torch.arange(ways, device=gram.device)[:, None]
    onehot, images, classes = labels.clamp_min(0) == numbers, labels >= 0, numbers <= labels.amax(2, keepdim=True)
    mask = (onehot | images & classes).to(gram).log()
    return Padded(gram, onehot.to(gram), mask, images.to(gram), classes.to(gram))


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
        return self.steps * max(count * ways, self.steps) <= MAX_RECORD

    def influence(self, like: Tensor) -> Tensor:
        """H [steps, steps + 1], such that the weights before step t are the sum over s of H[s, t] gradient_s."""
        return _influence(self, like.dtype, like.device)


@lru_cache(maxsize=4)
def _influence(sgd: Sgd, dtype: torch.dtype, device: torch.device) -> Tensor:
    weights, velocity = [0.0], 1.0
    for _ in range(sgd.steps):
        weights.append(weights[-1] - sgd.lr * velocity)
        velocity = sgd.momentum * velocity + sgd.weight_decay * weights[-1]
    with torch.inference_mode(False):  # cached tensors outlive the caller's mode
        return delayed(torch.tensor(weights, dtype=dtype, device=device))[:-1]


def delayed(response: Tensor) -> Tensor:
    """[T, T] with response[t - s] at [s, t], and 0 where t < s."""
    return F.pad(response, (len(response) - 1, 0)).unfold(0, len(response), 1).flip(0)


def softmax_descent(
    gram: Tensor, onehot: Tensor, offsets: Tensor, sgd: Sgd, record: bool, around: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """SGD from A = 0, where A's gradient in step t is the residual R_t = softmax(A gram + offsets[t]) - onehot.

    Returns the last A [E, ways, N] and the residuals [steps, E, ways, N], of which only the last is sure
    to be there without `record`.
    Given probabilities P `around` [steps, E, ways, N], R_t is the softmax's derivative there: P (z - sum(P z)).
    """
    # With B = -A / lr and the velocity V, one product takes a step: (B, V) <- transition (B, V) + R.
    decay, gram = sgd.lr * sgd.weight_decay, gram * -sgd.lr
    transition = gram.new_tensor([[1 - decay, sgd.momentum], [-decay, sgd.momentum]])
    state, residuals = gram.new_zeros(2, onehot.numel()), []
    points = () if around is None else around.unbind()
    # Residuals are written straight into the record, which halves its memory, unless autograd must see them.
    tracked = torch.is_grad_enabled() and (gram.requires_grad or offsets.requires_grad)
    kept = gram.new_empty(sgd.steps if record and not tracked else 1, *onehot.shape)
    slots = repeat(None) if tracked else cycle(kept.unbind())
    for step, offset in enumerate(offsets.unbind()):
        logits = torch.baddbmm(offset, state[0].view_as(onehot), gram)
        if points:
            weighted = points[step] * logits
            residual = torch.addcmul(weighted, points[step], weighted.sum(1, keepdim=True), value=-1, out=next(slots))
        else:
            residual = torch.sub(logits.softmax(1), onehot, out=next(slots))
        state = torch.addmm(residual.view(-1), transition, state)
        residuals.append(residual)
    return state[0].view_as(onehot) * -sgd.lr, torch.stack(residuals) if tracked else kept
