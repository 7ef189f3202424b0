"""Self-training of kernel ridge regression, in which no image confirms its own guess."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gemd_plugin.maths.ridge import centred
from gemd_plugin.maths.roots import safe_sqrt

# Chosen on training and validation classes.
_ROUNDS = 10
_CONFIDENCE = 2.0
_LABELLED_PENALTY, _GUESSED_PENALTY = 0.05, 0.3
_ANCHOR = 0.3


class SelfTrained(NamedTuple):
    """The result for N labelled and M unlabelled images. Both scores have a deviation of about 1.

    Attributes:
        logits: [M, ways], for the unlabelled images.
        coefficients: [N + M, ways]. A new image scores its centred kernel row times these.
    """

    logits: Tensor
    coefficients: Tensor


def deviation(logits: Tensor) -> Tensor:
    """The root mean square of [M, ways] about each row's mean; never zero."""
    return ((logits - logits.mean(1, keepdim=True)).square().mean() + 1e-12).sqrt()


def related(kernel: Tensor, members: Tensor) -> Tensor:
    """The indices in `kernel` [N + M, N + M] of the N labelled images, and of the others that are of their kind.

    Such an image is nearer to some labelled one than two labelled images of different classes usually are.
    """
    labelled = len(members)
    apart = 1 - members @ members.T
    usual = (kernel[:labelled, :labelled] * apart).sum() / apart.sum()
    near = kernel[labelled:, :labelled].amax(1) >= usual
    return F.pad(near, (labelled, 0), value=True).nonzero()[:, 0]


def self_train(kernel: Tensor, members: Tensor, logits: Tensor, *, strangers: bool) -> SelfTrained:
    """Improve the `logits` [M, ways] of the last M images of `kernel` [N + M, N + M]. `members` [N, ways] is one-hot.

    With K centred and scaled to a unit diagonal, and P = (K + diag(penalties))^-1, each round takes

        u = softmax(2 f),  T = [members; u] with each column divided by the root of its sum and centred,
        f = the last M rows of T - PT / diag(P), over their deviation, plus 0.3 N / M times the first f.

    Those rows are leave-one-out predictions. Dividing by the whole sum would assume equally frequent classes. The
    first f keeps a few unlabelled images from overruling many labelled ones. With `strangers`, images may belong to
    no class: the softmax then has a further logit, ln(ways).
    """
    (labelled, ways), count = members.shape, len(logits)
    kernel = centred(kernel, kernel.new_ones(len(kernel)))
    lengths = safe_sqrt(kernel.diagonal()[:, None].clamp_min(0) + 1e-5)  # the floor stands above the kernel's rounding
    penalties = torch.cat(
        [kernel.new_full((labelled,), _LABELLED_PENALTY), kernel.new_full((count,), _GUESSED_PENALTY)]
    )
    precision = torch.linalg.inv_ex(kernel / (lengths * lengths.T) + penalties.diag()).inverse
    logits = logits - logits.mean(1, keepdim=True)
    logits = first = logits / deviation(logits)
    for _ in range(_ROUNDS):
        votes = F.pad(_CONFIDENCE * logits, (0, int(strangers)), value=math.log(ways)).softmax(1)[:, :ways]
        targets = torch.cat([members, votes])
        targets = targets / targets.sum(0).sqrt()
        targets = targets - targets.mean(0)
        coefficients = precision @ targets
        held_out = (targets - coefficients / precision.diagonal()[:, None])[labelled:]
        spread = deviation(held_out)
        logits = held_out / spread + _ANCHOR * labelled / count * first
        logits = logits / deviation(logits)
    coefficients = coefficients / (lengths * lengths.mean() * spread)
    return SelfTrained(logits, coefficients - coefficients.mean(0))
