"""A table as a dot plot."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from gemd_plugin.errors import check_choice
from gemd_plugin.files import atomic_path
from gemd_plugin.reporting.formats import Table

_MARKERS = "osD^vPX"


def save_plot(table: Table, notes: Sequence[str], path: Path) -> None:
    """One band per dataset and one marker per head, with its interval. Published figures are hollow."""
    check_choice("type of plot file", path.suffix.lower(), (".png", ".pdf", ".svg"))
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}), atomic_path(path) as scratch:
        _draw(table, notes).savefig(scratch, dpi=150, bbox_inches="tight")


def _draw(table: Table, notes: Sequence[str]) -> Figure:
    count, bands = len(table.columns), len(table.lines)
    figure = Figure(figsize=(7, min(40, 1 + bands * (0.2 + 0.11 * count))))
    axes = figure.subplots()
    handles = []
    for place, column in enumerate(table.columns):
        cells = [(band, cell) for band, (_, figures) in enumerate(table.lines) if (cell := figures[place])]
        handles.append(
            axes.errorbar(
                [cell.mean for _, cell in cells],
                [band + 0.8 * ((place + 0.5) / count - 0.5) for band, _ in cells],
                xerr=[cell.ci95 or 0 for _, cell in cells],
                fmt=_MARKERS[place % len(_MARKERS)],
                color=f"C{place}",
                markerfacecolor="white" if column.published else None,
                markersize=5,
                elinewidth=1,
            )
        )
    for band in range(0, bands, 2):
        axes.axhspan(band - 0.5, band + 0.5, color="0.95", linewidth=0, zorder=0)
    axes.set_yticks(range(bands), [label for label, _ in table.lines])
    axes.set(ylim=(bands - 0.5, -0.5), xlabel=table.title)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x", color="0.85", linewidth=0.5)
    axes.spines[["top", "right", "left"]].set_visible(False)
    # matplotlib hides a label that starts with an underscore.
    labels = [f" {column.label}" for column in table.columns]
    axes.legend(handles, labels, loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, fontsize=9)
    footer = "\n".join(textwrap.fill(note, 150) for note in notes)
    axes.annotate(footer, (0, 0), (0, -42), "axes fraction", "offset points", va="top", fontsize=7, color="0.3")
    return figure
