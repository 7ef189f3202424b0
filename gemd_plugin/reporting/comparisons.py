"""Averages, ranks and paired differences."""

import math
from collections.abc import Sequence
from statistics import fmean

from gemd_plugin.evaluation.results import mean_and_interval
from gemd_plugin.reporting.grid import Figure, Method, Task


def average(figures: Sequence[Figure | None], *, interval: bool = False) -> Figure | None:
    """The mean over datasets, and nothing if one is missing. They are independent, so the variances add."""
    found = [figure for figure in figures if figure]
    if not figures or len(found) < len(figures):
        return None
    ci95 = math.hypot(*(figure.ci95 or 0 for figure in found)) / len(found) if interval else None
    return Figure(fmean(figure.mean for figure in found), ci95, found[0].digits)


def ranks(figures: Sequence[Figure]) -> list[float]:
    """Meta-Dataset's rule: those within sqrt(ci_best^2 + ci^2) of the best unranked one share a rank."""
    result, taken = [0.0] * len(figures), 0
    waiting = sorted(range(len(figures)), key=lambda index: -figures[index].mean)
    while waiting:
        best = figures[waiting[0]]
        # Printed figures can lie exactly on the boundary, where rounding must not decide.
        reach = {index: math.hypot(best.ci95 or 0, figures[index].ci95 or 0) + 1e-9 for index in waiting}
        tied = [index for index in waiting if best.mean - figures[index].mean <= reach[index]]
        for index in tied:
            result[index] = taken + (len(tied) + 1) / 2
        taken += len(tied)
        waiting = [index for index in waiting if index not in tied]
    return result


def average_ranks(methods: Sequence[Method], tasks: Sequence[Task]) -> list[Figure | None]:
    """Each method's mean rank among the measured ones of its kind, inductive or transductive, that have every task."""
    means: dict[Method, Figure] = {}
    for kind in ("inductive", "transductive"):
        ranked = [method for method in methods if method.kind == kind and all(task in method.cells for task in tasks)]
        by_task = [ranks([method.cells[task] for method in ranked]) for task in tasks]
        means |= {method: Figure(fmean(own[place] for own in by_task)) for place, method in enumerate(ranked)}
    return [means.get(method) for method in methods]


def paired_difference(figure: Figure | None, baseline: Figure | None) -> Figure | None:
    """Mean and interval of the differences, over the episodes that both ran; nothing if they share none."""
    if figure is None or baseline is None:
        return None
    pairs = [(own, other) for own in figure.runs for other in baseline.runs if own.same_episodes(other)]
    differences = [a - b for own, other in pairs for a, b in zip(own.accuracies, other.accuracies, strict=False)]
    return Figure(*mean_and_interval(differences), episodes=len(differences)) if differences else None
