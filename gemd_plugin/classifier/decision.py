"""All that is fitted on the descriptions of labelled photos."""

from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from gemd_plugin.classifier import partitions
from gemd_plugin.classifier.calibration import finite_logits, fit_sharpness, support_lead
from gemd_plugin.classifier.gallery import widened
from gemd_plugin.classifier.novelty import CHUNK, Familiarity, fit_familiarity
from gemd_plugin.contract import Head, State, check_support_size, evaluating
from gemd_plugin.maths.precision import full_precision


@dataclass(frozen=True)
class Decision:
    """Turns descriptions into probabilities, and into distances from the known classes.

    Attributes:
        scale: multiplies the head's logits.
        held_out: [N, ways], each photo's probabilities under fits that lacked it; NaN if there was none.
    """

    state: State
    scale: float
    held_out: Tensor
    familiarity: Familiarity

    def probabilities(self, head: Head, query: Tensor) -> Tensor:
        if self.held_out.shape[1] == 1:
            return self.held_out.new_ones(len(query), 1)
        with evaluating(head):
            return (self.scale * finite_logits(head, self.state, query)).softmax(1)

    def distances(self, head: Head, query: Tensor) -> Tensor:
        with evaluating(head), full_precision(query.device):
            return self.familiarity.distances(head, query).cpu().double()


def check_head(head: Head, targets: Tensor, unlabelled: bool) -> None:
    """Refuse what `decide` cannot do. It needs no photos, so it comes before any is embedded."""
    if head.transductive:
        raise ValueError(
            f"{head.name or 'This head'} is transductive: a photo's answer would depend on the photos predicted with "
            "it. Choose another head; gemd_multi learns from unlabelled photos once, with --unlabelled or unlabelled=."
        )
    if unlabelled:
        head.check_unlabelled()
    check_support_size(len(targets))
    largest = partitions.shard_masks(targets).sum(1).max() if _is_sharded(head, targets) else len(targets)
    head.check_support(int(largest), int(targets.max()) + 1)


def decide(head: Head, support: Tensor, targets: Tensor, folds: int, pool: Tensor | None = None) -> Decision:
    """Fit on descriptions [N, ...] whose `targets` [N] take every value from 0 up, and on an unlabelled `pool`."""
    ways, pool = int(targets.max()) + 1, None if pool is None else widened(pool)
    held_out = torch.full((len(targets), ways), torch.nan, dtype=torch.float64, device="cpu")

    def fit(kept: Tensor | slice, roughly: bool = False) -> tuple[State, float]:
        own = widened(support[kept])
        state = head.fit(own, targets[kept], ways, pool, roughly=roughly)
        return state, support_lead(head, state, own, targets[kept])

    def score(state: State, chosen: Tensor) -> Tensor:
        chunks = chosen.nonzero()[:, 0].split(CHUNK)
        return torch.cat([finite_logits(head, state, widened(support[chunk])) for chunk in chunks])

    with evaluating(head), full_precision(support.device):
        familiarity = fit_familiarity(head, support, targets, ways)
        if ways == 1:
            return Decision({}, 0.0, held_out, familiarity)
        if _is_sharded(head, targets):
            # The mean of the shards' states gives the mean of their logits, and each shard tests the others' photos.
            state: State = {}
            masks, leads, sums = partitions.shard_masks(targets), [], torch.zeros_like(held_out)
            for mask in masks:
                own, lead = fit(mask)
                state = {name: value / len(masks) + state.get(name, 0) for name, value in own.items()}
                leads.append(lead)
                if folds and not mask.all():
                    sums[~mask.cpu()] += score(own, ~mask)
            lead = fmean(leads)
            held_out = sums / (~masks).sum(0).cpu()[:, None] / lead if folds else held_out
        else:
            numbers = partitions.fold_numbers(targets, folds)
            for fold in range(int(numbers.max()) + 1):
                own, lead = fit(numbers != fold, roughly=True)
                held_out[(numbers == fold).cpu()] = score(own, numbers == fold) / lead
            state, lead = fit(slice(None))
    sharpness = fit_sharpness(held_out, targets, head.abilities.sharpness)
    return Decision(state, sharpness / lead, (sharpness * held_out).softmax(1), familiarity)


def _is_sharded(head: Head, targets: Tensor) -> bool:
    return head.abilities.linear and len(targets) > partitions.SHARD_PHOTOS
