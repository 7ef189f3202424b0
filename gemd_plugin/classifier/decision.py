"""All that is fitted on the descriptions of labelled photos."""

from dataclasses import dataclass

from torch import Tensor

from gemd_plugin.classifier.calibration import finite_logits, fit_sharpness, held_out_logits, support_lead
from gemd_plugin.classifier.novelty import Familiarity, fit_familiarity
from gemd_plugin.contract import Head, State, evaluating
from gemd_plugin.maths.precision import full_precision


@dataclass(frozen=True)
class Decision:
    """Turns descriptions into probabilities, and into distances from the known classes.

    Attributes:
        scale: multiplies the head's logits.
        held_out: [N, ways], each photo's probabilities in cross-validation; NaN if it was not held out.
    """

    state: State
    scale: float
    held_out: Tensor
    familiarity: Familiarity

    def probabilities(self, head: Head, query: Tensor) -> Tensor:
        with evaluating(head), full_precision(query.device):
            return (self.scale * finite_logits(head.classifier, self.state, query)).softmax(1)

    def distances(self, head: Head, query: Tensor) -> Tensor:
        with evaluating(head), full_precision(query.device):
            return self.familiarity.distances(head, query)


def decide(head: Head, support: Tensor, targets: Tensor, folds: int) -> Decision:
    """Fit on descriptions [N, ...] whose `targets` [N] take every value from 0 up. The head is unchanged."""
    classifier, ways = head.classifier, int(targets.max()) + 1
    with evaluating(head), full_precision(support.device):
        state = classifier.fit(support, targets, ways)
        held_out = held_out_logits(classifier, support, targets, ways, folds)
        sharpness = fit_sharpness(held_out, targets, head.name)
        return Decision(
            state,
            sharpness / support_lead(classifier, state, support, targets),
            (sharpness * held_out).softmax(1),
            fit_familiarity(head, support, targets, ways),
        )
