"""From any head's logits to probabilities.

Heads' logits differ in scale by orders of magnitude, and one head's scale moves with the number of photos.
Dividing them by the fit's own lead on its support removes both. What remains is one number, the sharpness s
in softmax(s * logits / lead), which varies little between tasks. So a prior serves at one photo per class,
and held-out photos take over as they come.
"""

import math

import torch
from torch import Tensor

from gemd_plugin.contract import Head, State
from gemd_plugin.errors import GemdError
from gemd_plugin.maths.moments import class_means

_PRIOR_SPREAD = 0.6  # of ln s
_LABEL_NOISE = 0.02  # or one mislabelled photo would blunt every answer
_LEAD_SAMPLE = 24
_ROUNDING = 1e-5


def finite_logits(head: Head, state: State, query: Tensor) -> Tensor:
    """[Q, ways] in float64 on the CPU."""
    logits = head.score(state, query).cpu().double()
    if not logits.isfinite().all():
        raise GemdError("The head gave scores that are not finite. Check its options.")
    return logits


def support_lead(head: Head, state: State, support: Tensor, targets: Tensor) -> float:
    """How far the best logit stands above the mean of the others, on average over some of the support.

    Where all classes hold the same photos, any lead is rounding noise. It then counts as infinite, so that every
    class is equally likely.
    """
    logits = finite_logits(head, state, support[:: -(-len(support) // _LEAD_SAMPLE)])
    ways = logits.shape[1]
    means = class_means(support, targets, ways)
    if (means - means[0]).norm() <= _ROUNDING * means.norm():
        return math.inf
    return float((logits.amax(1) - logits.mean(1)).mean()) * ways / (ways - 1) or 1.0


def fit_sharpness(logits: Tensor, targets: Tensor, usual: float) -> float:
    """The posterior mean of ln s, exponentiated, under a log-normal prior whose median is `usual`.

    `logits` [N, ways] are those of held-out photos over the lead, and NaN for the others.
    """
    known = ~logits[:, 0].isnan()
    logits, targets = logits[known], targets.cpu()[known, None]
    deviations = torch.linspace(-8, 8, 161, dtype=torch.float64, device="cpu")
    candidates = usual * (_PRIOR_SPREAD * deviations).exp()
    chances = torch.stack([(value * logits).softmax(1).gather(1, targets)[:, 0] for value in candidates])
    evidence = ((1 - _LABEL_NOISE) * chances + _LABEL_NOISE / logits.shape[1]).log().sum(1)
    return float(((evidence - deviations.square() / 2).softmax(0) @ candidates.log()).exp())
