"""Averages, ranks and paired differences."""

import math
from collections.abc import Sequence
from statistics import fmean

from gemd_plugin.evaluation.results import mean_and_interval
from gemd_plugin.reporting.grid import Column, Figure, Row


def average(column: Column, rows: Sequence[Row]) -> Figure | None:
    """The mean over the rows, and nothing if the column lacks any of them."""
    if not rows or any(row not in column.cells for row in rows):
        return None
    cells = [column.cells[row] for row in rows]
    return Figure(fmean(cell.mean for cell in cells), digits=cells[0].digits)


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


def average_ranks(columns: Sequence[Column], rows: Sequence[Row]) -> list[Figure | None]:
    """Each column's mean rank among the measured columns that have every row."""
    ranked = [i for i, column in enumerate(columns) if not column.published and average(column, rows)]
    by_row = [ranks([columns[i].cells[row] for i in ranked]) for row in rows]
    means = {i: Figure(fmean(own[place] for own in by_row)) for place, i in enumerate(ranked)}
    return [means.get(i) for i in range(len(columns))]


def paired_difference(figure: Figure | None, baseline: Figure | None) -> Figure | None:
    """Mean and interval of the differences, over the episodes that both ran; nothing if they share none."""
    if not (figure and figure.run and baseline and baseline.run):
        return None
    ours, theirs = (run.get("episodes_fingerprint") or run["file"] for run in (figure.run, baseline.run))
    if ours != theirs:
        return None
    pairs = zip(figure.run["accuracies"], baseline.run["accuracies"], strict=False)
    differences = [own - other for own, other in pairs]
    return Figure(*mean_and_interval(differences), run={"accuracies": differences})
