"""Fits the head on the descriptions of labelled photos, cross-validates it and calibrates it."""

from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from gemd_plugin.classifier import partitions
from gemd_plugin.classifier.calibration import finite_logits, fit_sharpness, support_lead
from gemd_plugin.classifier.gallery import CHUNK, widened
from gemd_plugin.classifier.novelty import Familiarity, fit_familiarity
from gemd_plugin.classifier.novelty_process import ProcessFamiliarity, distinct_photos, fit_process
from gemd_plugin.contract import Head, State, check_support_size, evaluating
from gemd_plugin.maths.precision import full_precision


@dataclass(frozen=True)
class Decision:
    """Turns descriptions into probabilities, and into distances from the known classes.

    Attributes:
        state: What the head has learned.
        scale: The probabilities are softmax(scale * logits).
        held_out: [N, ways], each labelled photo's probabilities under fits that left it out. They are NaN for a
            photo that was never left out.
        familiarity: The photos' cosines to their classes.
        process: A better measure of distance, if there are enough photos for it.
    """

    state: State
    scale: float
    held_out: Tensor
    familiarity: Familiarity
    process: ProcessFamiliarity | None = None

    @property
    def novelty(self) -> Familiarity | ProcessFamiliarity:
        """What measures distances, and sets the limit for "none of these"."""
        return self.process or self.familiarity

    def probabilities(self, head: Head, query: Tensor) -> Tensor:
        """Return [Q, ways], in float64 on the CPU."""
        if self.held_out.shape[1] == 1:  # only one class has photos yet
            return self.held_out.new_ones(len(query), 1)
        with evaluating(head):
            return (self.scale * finite_logits(head, self.state, query)).softmax(1)

    def distances(self, head: Head, query: Tensor) -> Tensor:
        """Return each query's distance from the known classes, [Q], in float64 on the CPU."""
        with evaluating(head), full_precision(query.device):
            return self.novelty.distances(head, query).cpu().double().clamp_min(0)


def check_head_can_fit(head: Head, targets: Tensor, has_pool: bool) -> None:
    """Raise a ValueError if `decide` would fail. This needs no descriptions, so it can run before the embedding."""
    if head.transductive:
        raise ValueError(
            f"{head.name or 'This head'} is transductive: a photo's answer would depend on the photos predicted with "
            "it. Choose another head; gemd_multi learns from unlabelled photos once, with --unlabelled or unlabelled=."
        )
    if has_pool:
        head.check_unlabelled()
    check_support_size(len(targets))
    largest_fit = partitions.shard_masks(targets).sum(1).max() if _needs_shards(head, targets) else len(targets)
    head.check_support(int(largest_fit), int(targets.max()) + 1)


def decide(head: Head, support: Tensor, targets: Tensor, folds: int, pool: Tensor | None = None) -> Decision:
    """Fit a `Decision`. See calibration.py for the lead and the sharpness.

    Args:
        support: The descriptions of the labelled photos, [N, ...].
        targets: Their classes, [N]. Every number from 0 to ways - 1 occurs.
        folds: The number of folds of the cross-validation, or 0 to skip it.
        pool: The descriptions of unlabelled photos, [M, ...].
    """
    ways = int(targets.max()) + 1
    fitter = _SubsetFitter(head, support, targets, ways, None if pool is None else widened(pool))
    with evaluating(head), full_precision(support.device):
        if ways == 1:
            return Decision({}, 0.0, fitter.logit_table(torch.nan), fit_familiarity(head, support, targets, ways))
        if _needs_shards(head, targets):
            state, lead, held_out_logits = _fit_in_shards(fitter, cross_validate=folds > 0)
        else:
            held_out_logits = _cross_validate(fitter, folds)
            state, lead = fitter.fit(slice(None))
        weights = head.classifier.feature_weights(state)
        process = fit_process(head, support, targets, ways, weights)
        # Without the process, the cosines set the limit, and near copies would make it far too tight.
        kept: Tensor | slice = slice(None)
        if process is None and len(targets) > ways:  # a class's only photo is no copy
            kept = distinct_photos(head, support, targets, weights)
        familiarity = fit_familiarity(head, support[kept], targets[kept], ways, weights)
    sharpness = fit_sharpness(held_out_logits, targets, head.abilities.sharpness)
    return Decision(state, sharpness / lead, (sharpness * held_out_logits).softmax(1), familiarity, process)


@dataclass(frozen=True)
class _SubsetFitter:
    """Fits the head on some of the labelled photos, and scores others."""

    head: Head
    support: Tensor
    targets: Tensor
    ways: int
    pool: Tensor | None

    def fit(self, subset: Tensor | slice, roughly: bool = False) -> tuple[State, float]:
        """Return the state and its lead."""
        support, targets = widened(self.support[subset]), self.targets[subset]
        state = self.head.fit(support, targets, self.ways, self.pool, roughly=roughly)
        return state, support_lead(self.head, state, support, targets)

    def score(self, state: State, mask: Tensor) -> Tensor:
        chunks = mask.nonzero()[:, 0].split(CHUNK)
        return torch.cat([finite_logits(self.head, state, widened(self.support[rows])) for rows in chunks])

    def logit_table(self, fill: float) -> Tensor:
        return torch.full((len(self.targets), self.ways), fill, dtype=torch.float64, device="cpu")


def _cross_validate(fitter: _SubsetFitter, folds: int) -> Tensor:
    """Return the held-out logits [N, ways], each divided by the lead of its fit. Photos in no fold get NaN."""
    held_out = fitter.logit_table(torch.nan)
    fold_numbers = partitions.fold_numbers(fitter.targets, folds)
    for fold in range(int(fold_numbers.max()) + 1):
        tested = fold_numbers == fold
        state, lead = fitter.fit(~tested, roughly=True)
        held_out[tested.cpu()] = fitter.score(state, tested) / lead
    return held_out


def _fit_in_shards(fitter: _SubsetFitter, cross_validate: bool) -> tuple[State, float, Tensor]:
    """Return the mean of the shards' states, the mean of their leads, and held-out logits as `_cross_validate` does.

    The head is linear, so the mean state gives the mean logits. Each shard scores the photos that it does not hold.
    """
    masks = partitions.shard_masks(fitter.targets)
    mean_state: State = {}
    leads = []
    logit_sums = fitter.logit_table(0)
    for mask in masks:
        state, lead = fitter.fit(mask)
        mean_state = {name: value / len(masks) + mean_state.get(name, 0) for name, value in state.items()}
        leads.append(lead)
        if cross_validate and not mask.all():
            logit_sums[~mask.cpu()] += fitter.score(state, ~mask)
    mean_lead = fmean(leads)
    if not cross_validate:
        return mean_state, mean_lead, fitter.logit_table(torch.nan)
    times_held_out = (~masks).sum(0).cpu()
    return mean_state, mean_lead, logit_sums / times_held_out[:, None] / mean_lead


def _needs_shards(head: Head, targets: Tensor) -> bool:
    return head.abilities.linear and len(targets) > partitions.SHARD_PHOTOS
