"""Averages, ranks and paired differences."""

import math
from collections.abc import Sequence
from statistics import fmean

from gemd_plugin.evaluation.results import mean_and_interval
from gemd_plugin.reporting.grid import Estimate, Method, Task, mean_by_seed


def average(estimates: Sequence[Estimate | None], *, interval: bool = False) -> Estimate | None:
    """Return the mean over k datasets, or `None` if one of them is missing.

    The datasets are independent, so the interval of the mean is sqrt(sum ci^2) / k.
    """
    present = [estimate for estimate in estimates if estimate is not None]
    if not estimates or len(present) < len(estimates):
        return None
    ci95 = math.hypot(*(estimate.ci95 or 0 for estimate in present)) / len(present) if interval else None
    seed_means = mean_by_seed([estimate.seed_means for estimate in present])
    return Estimate(fmean(estimate.mean for estimate in present), ci95, present[0].digits, seed_means=seed_means)


def ranks(estimates: Sequence[Estimate]) -> list[float]:
    """Rank accuracies by Meta-Dataset's rule: the best unranked one and all that tie with it share their mean rank."""
    rank_of: dict[int, float] = {}
    unranked = sorted(range(len(estimates)), key=lambda index: -estimates[index].mean)
    while unranked:
        best = estimates[unranked[0]]
        tied = [index for index in unranked if _ties_with(best, estimates[index])]
        mean_rank = len(rank_of) + (len(tied) + 1) / 2
        rank_of.update(dict.fromkeys(tied, mean_rank))
        unranked = [index for index in unranked if index not in rank_of]
    return [rank_of[index] for index in range(len(estimates))]


def _ties_with(best: Estimate, other: Estimate) -> bool:
    """Whether best - other <= sqrt(ci_best^2 + ci_other^2). A paper's rounded numbers can be exactly on that border."""
    return best.mean - other.mean <= math.hypot(best.ci95 or 0, other.ci95 or 0) + 1e-9


def average_ranks(methods: Sequence[Method], tasks: Sequence[Task]) -> list[Estimate | None]:
    """Return each method's mean rank over the tasks. Inductive and transductive methods are ranked separately.

    A method that is published, or that lacks one of the tasks, is not ranked and gets `None`.
    """
    mean_ranks: dict[Method, Estimate] = {}
    for kind in ("inductive", "transductive"):
        ranked = [method for method in methods if method.kind == kind and all(task in method.cells for task in tasks)]
        ranks_by_task = [ranks([method.cells[task] for method in ranked]) for task in tasks]
        for index, method in enumerate(ranked):
            mean_ranks[method] = Estimate(fmean(task_ranks[index] for task_ranks in ranks_by_task))
    return [mean_ranks.get(method) for method in methods]


def paired_difference(estimate: Estimate | None, baseline: Estimate | None) -> Estimate | None:
    """Return the mean difference in accuracy over the episodes that both ran, or `None` if they share none."""
    if estimate is None or baseline is None:
        return None
    differences = []
    for run in estimate.runs:
        for baseline_run in filter(run.same_episodes, baseline.runs):
            differences += [a - b for a, b in zip(run.accuracies, baseline_run.accuracies, strict=False)]
    if not differences:
        return None
    return Estimate(*mean_and_interval(differences), episodes=len(differences))
