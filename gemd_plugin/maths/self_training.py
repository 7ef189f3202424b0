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
_CONFIDENCE = 2.0  # the factor on the logits, before the softmax makes soft labels of them
_LABELLED_PENALTY = 0.05
_GUESSED_PENALTY = 0.3  # higher, because a guessed label deserves less trust
_ANCHOR = 0.3  # the weight of the first logits


class SelfTrained(NamedTuple):
    """The result for N labelled and M unlabelled images. Its scores have a `deviation` of about 1.

    Attributes:
        logits: The scores of the unlabelled images, [M, ways].
        coefficients: [N + M, ways]. The scores of a new image are its centred kernel row times these.
    """

    logits: Tensor
    coefficients: Tensor


def deviation(logits: Tensor) -> Tensor:
    """Return the root mean square of logits [M, ways] about each row's mean. It is never zero."""
    return ((logits - logits.mean(1, keepdim=True)).square().mean() + 1e-12).sqrt()


def related(kernel: Tensor, members: Tensor) -> Tensor:
    """Return the indices of the N labelled images, and of those unlabelled images that may share a class with them.

    `kernel` is [N + M, N + M], with the labelled images first. An unlabelled image is kept if it is nearer to some
    labelled image than two labelled images of different classes are on average.
    """
    labelled = len(members)
    different_class = 1 - members @ members.T
    threshold = (kernel[:labelled, :labelled] * different_class).sum() / different_class.sum()
    near = kernel[labelled:, :labelled].amax(1) >= threshold
    return F.pad(near, (labelled, 0), value=True).nonzero()[:, 0]


def self_train(kernel: Tensor, members: Tensor, logits: Tensor, *, strangers: bool) -> SelfTrained:
    """Improve the logits f of M unlabelled images, by training on soft labels for them.

    Let K be the kernel, centred and scaled to a diagonal of 1, and P = (K + diag(penalties))^-1. Each round does this:

    1. The soft labels are softmax(2 f). Stack them under the true labels, as T [N + M, ways].
    2. Divide each column of T by the root of its sum, and centre it. Dividing by the sum itself would assume that all
       classes are equally frequent.
    3. Predict each unlabelled image from all other images. These leave-one-out predictions are T - PT / diag(P).
    4. The new f is those predictions, divided by their deviation, plus 0.3 N / M times the first f. That last term
       keeps a few unlabelled images from overruling many labelled ones.

    Args:
        kernel: [N + M, N + M], with the N labelled images first.
        members: Their one-hot labels, [N, ways].
        logits: The first f, [M, ways].
        strangers: Whether an unlabelled image may belong to no class. The softmax then has a further logit, ln(ways).
    """
    labelled, ways = members.shape
    unlabelled = len(logits)
    kernel = centred(kernel, kernel.new_ones(len(kernel)))
    lengths = safe_sqrt(kernel.diagonal()[:, None].clamp_min(0) + 1e-5)  # 1e-5 is more than the kernel's rounding
    penalties = kernel.new_full((len(kernel),), _GUESSED_PENALTY)
    penalties[:labelled] = _LABELLED_PENALTY
    precision = torch.linalg.inv_ex(kernel / (lengths * lengths.T) + penalties.diag()).inverse

    logits = logits - logits.mean(1, keepdim=True)
    logits = first_logits = logits / deviation(logits)
    for _ in range(_ROUNDS):
        votes = _CONFIDENCE * logits
        if strangers:
            votes = F.pad(votes, (0, 1), value=math.log(ways))
        targets = torch.cat([members, votes.softmax(1)[:, :ways]])
        targets = targets / targets.sum(0).sqrt()
        targets = targets - targets.mean(0)
        coefficients = precision @ targets
        held_out = (targets - coefficients / precision.diagonal()[:, None])[labelled:]
        spread = deviation(held_out)
        logits = held_out / spread + _ANCHOR * labelled / unlabelled * first_logits
        logits = logits / deviation(logits)
    # Undo the scaling of the kernel. A new image is taken to have the mean length.
    coefficients = coefficients / (lengths * lengths.mean() * spread)
    return SelfTrained(logits, coefficients - coefficients.mean(0))
