"""Turns the logits of any head into probabilities:

    probabilities = softmax(s * logits / lead)

The logits of different heads differ in scale by orders of magnitude, and a head's scale changes with the number of
photos. Dividing by the lead (see `support_lead`) removes both effects. The sharpness s varies little between tasks.
So a prior on s is enough at one photo per class, and held-out photos correct the prior when there are more.
"""

import math

import torch
from torch import Tensor

from gemd_plugin.contract import Head, State
from gemd_plugin.errors import GemdError

_PRIOR_SPREAD = 0.6  # the standard deviation of ln s
_LABEL_NOISE = 0.02  # the assumed share of wrong labels; with 0, one wrong label would flatten all probabilities
_LEAD_SAMPLE = 24  # the most photos on which the lead is measured
_ROUNDING = 1e-5


def finite_logits(head: Head, state: State, query: Tensor) -> Tensor:
    """Return the logits [Q, ways], in float64 on the CPU."""
    logits = head.score(state, query).cpu().double()
    if not logits.isfinite().all():
        raise GemdError("The head gave scores that are not finite. Check its options.")
    return logits


def support_lead(head: Head, state: State, support: Tensor, targets: Tensor) -> float:
    """Measure how far a photo's best logit is above the mean of its other logits, on average over the support.

    If all classes hold the same photos, the lead is only rounding noise. Infinity is returned then, which makes all
    classes equally likely.
    """
    stride = math.ceil(len(support) / _LEAD_SAMPLE)
    logits = finite_logits(head, state, support[::stride])
    ways = logits.shape[1]
    if _are_classes_alike(support, targets):
        return math.inf
    lead = float((logits.amax(1) - logits.mean(1)).mean()) * ways / (ways - 1)
    return lead if lead != 0 else 1.0


def _are_classes_alike(support: Tensor, targets: Tensor) -> bool:
    """Whether all classes have the same mean. The first two nearly always settle that."""
    first = support[targets == 0].mean(0)
    others = (support[targets == target].mean(0) for target in range(1, int(targets.max()) + 1))
    return all((mean - first).norm() <= _ROUNDING * first.norm() for mean in others)


def fit_sharpness(logits: Tensor, targets: Tensor, prior_median: float) -> float:
    """Estimate s as exp(E[ln s]) under the posterior. The prior is log-normal, and the integral is a sum over a grid.

    Args:
        logits: [N, ways], the logits of held-out photos divided by the lead. Rows of NaN are ignored.
        targets: The photos' classes, [N].
    """
    tested = ~logits[:, 0].isnan()
    logits, targets = logits[tested], targets.cpu()[tested, None]
    z_scores = torch.linspace(-8, 8, 161, dtype=torch.float64, device="cpu")
    grid = prior_median * (_PRIOR_SPREAD * z_scores).exp()
    label_probabilities = torch.stack([(s * logits).softmax(1).gather(1, targets)[:, 0] for s in grid])  # [grid, N]
    log_likelihood = ((1 - _LABEL_NOISE) * label_probabilities + _LABEL_NOISE / logits.shape[1]).log().sum(1)
    posterior = (log_likelihood - z_scores.square() / 2).softmax(0)
    return float((posterior @ grid.log()).exp())
