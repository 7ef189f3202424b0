"""From any head's logits to probabilities.

Heads' logits differ in scale by orders of magnitude, and one head's scale moves with the number of photos.
Dividing them by the fit's own lead on its support removes both. What remains is one number, the sharpness s
in softmax(s * logits / lead), which varies little between tasks. So a prior serves at one photo per class,
and held-out photos take over as they come.
"""

import math

import torch
from torch import Tensor

from gemd_plugin.contract import Classifier, State
from gemd_plugin.errors import GemdError
from gemd_plugin.heads.prototypes import PrototypeClassifier
from gemd_plugin.maths.moments import class_means

# The prior's median, from one-shot tasks on training classes: `benchmarks/classifier_quality.py sharpness`.
_USUAL_SHARPNESS = {"gemd_multi": 25.0}
_OTHER_SHARPNESS = 14.0
_PRIOR_SPREAD = 0.6  # of ln s
_LABEL_NOISE = 0.02  # or one mislabelled photo would blunt every answer
_LEAD_SAMPLE = 24
_ROUNDING = 1e-5


def finite_logits(classifier: Classifier, state: State, query: Tensor) -> Tensor:
    """[Q, ways] in float64 on the CPU."""
    logits = classifier.score(state, query).cpu().double()
    if not logits.isfinite().all():
        raise GemdError("The head gave scores that are not finite. Check its options.")
    return logits


def support_lead(classifier: Classifier, state: State, support: Tensor, targets: Tensor) -> float:
    """How far the best logit stands above the mean of the others, on average over some of the support.

    Where all classes hold the same photos, any lead is rounding noise. It then counts as infinite, so that every
    class is equally likely.
    """
    logits = finite_logits(classifier, state, support[:: -(-len(support) // _LEAD_SAMPLE)])
    ways = logits.shape[1]
    means = class_means(support, targets, ways)
    if (means - means[0]).norm() <= _ROUNDING * means.norm():
        return math.inf
    return float((logits.amax(1) - logits.mean(1)).mean()) * ways / (ways - 1) or 1.0


def fold_numbers(targets: Tensor, folds: int) -> Tensor:
    """Each photo's fold, or -1 for a class's only photo. Every fold leaves each class at least one.

    There are no more folds than a usual class has photos: thinning only some classes counts against them.
    """
    counts = targets.bincount()
    usable = counts[targets] > 1
    numbers = torch.full_like(targets, -1)
    if folds and usable.any():
        order = targets.argsort(stable=True)
        order = order[usable[order]]
        folds = min(folds, int(counts[counts > 1].median()))
        numbers[order] = torch.arange(len(order), device=targets.device) % folds
    return numbers


def held_out_logits(classifier: Classifier, support: Tensor, targets: Tensor, ways: int, folds: int) -> Tensor:
    """[N, ways]: each photo's logits over the lead, from a fit without its fold; NaN if it has no fold."""
    if type(classifier) is PrototypeClassifier:  # a structured layer is most of its time and changes little
        classifier = PrototypeClassifier(classifier.metric)
    numbers = fold_numbers(targets, folds)
    logits = torch.full((len(targets), ways), torch.nan, dtype=torch.float64, device="cpu")
    for fold in range(int(numbers.max()) + 1):
        out = numbers == fold
        kept = support[~out], targets[~out]
        state = classifier.fit(*kept, ways)
        logits[out.cpu()] = finite_logits(classifier, state, support[out]) / support_lead(classifier, state, *kept)
    return logits


def fit_sharpness(logits: Tensor, targets: Tensor, head_name: str | None) -> float:
    """The posterior mean of ln s, exponentiated, given `held_out_logits`."""
    known = ~logits[:, 0].isnan()
    logits, targets = logits[known], targets.cpu()[known, None]
    deviations = torch.linspace(-8, 8, 161, dtype=torch.float64, device="cpu")
    candidates = _USUAL_SHARPNESS.get(head_name or "", _OTHER_SHARPNESS) * (_PRIOR_SPREAD * deviations).exp()
    chances = torch.stack([(value * logits).softmax(1).gather(1, targets)[:, 0] for value in candidates])
    evidence = ((1 - _LABEL_NOISE) * chances + _LABEL_NOISE / logits.shape[1]).log().sum(1)
    return float(((evidence - deviations.square() / 2).softmax(0) @ candidates.log()).exp())
