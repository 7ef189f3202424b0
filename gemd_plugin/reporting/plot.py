"""Results as a dot plot: a row for each method, and a panel for each protocol."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from gemd_plugin.errors import check_choice
from gemd_plugin.files import atomic_path
from gemd_plugin.outputs import Kind
from gemd_plugin.printing import plain_text
from gemd_plugin.reporting.comparisons import average
from gemd_plugin.reporting.grid import Grid, Method, Task

_MARKERS = "os^vPX<>"
_AVERAGE: dict[str, Any] = {"color": "black", "marker": "D"}
_MARK = "Drawn by gemd report"
_LARGEST_BYTES = 2**26
_KINDS = ("inductive", "transductive", "published")


def _holds_plot(path: Path) -> bool:
    content = path.read_bytes() if path.stat().st_size < _LARGEST_BYTES else b""
    return _MARK.encode() in content and content.lstrip().startswith((b"\x89PNG", b"%PDF", b"<?xml"))


PLOT = Kind("a plot from gemd report", _holds_plot)


def save_plot(grid: Grid, notes: Sequence[str], path: Path) -> None:
    """Methods of one kind stand together, the best first. Published figures are hollow."""
    check_choice("type of plot file", path.suffix.lower(), (".png", ".pdf", ".svg"))
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}), atomic_path(path) as scratch:
        _draw(grid, notes).savefig(scratch, dpi=150, bbox_inches="tight", metadata={"Title": _MARK})


def _draw(grid: Grid, notes: Sequence[str]) -> Figure:
    families = list(dict.fromkeys(task.family for task in grid.tasks))
    protocols = list(dict.fromkeys(t.protocol for t in sorted(grid.tasks, key=lambda t: families.index(t.family))))
    names = list(dict.fromkeys(task.name for task in grid.tasks))
    styles: dict[str, dict[str, Any]] = {
        name: {"color": f"C{at % 10}", "marker": _MARKERS[at % len(_MARKERS)]} for at, name in enumerate(names)
    }
    methods = sorted(grid.methods, key=lambda m: (_KINDS.index(m.kind), -fmean(c.mean for c in m.cells.values())))
    figure = Figure(figsize=(min(24, 1.5 + 3.5 * len(protocols)), min(40, 0.6 + 0.27 * len(methods))))
    panels = figure.subplots(1, len(protocols), sharey=True, squeeze=False, gridspec_kw={"wspace": 0.22})[0]
    for axes, protocol in zip(panels, protocols, strict=True):
        _panel(axes, [task for task in grid.tasks if task.protocol == protocol], methods, styles)
    panels[0].set_yticks(range(len(methods)), [plain_text(method.label) for method in methods], fontsize=9)
    panels[0].set_ylim(len(methods) - 0.5, -0.5)
    if names[1:]:
        styles["average, with its 95% interval"] = _AVERAGE
    handles = [Line2D([], [], linestyle="", markersize=5, **style) for style in styles.values()]
    labels = [f" {plain_text(name)}" for name in styles]  # matplotlib hides a label that starts with an underscore
    panels[-1].legend(handles, labels, loc="upper left", bbox_to_anchor=(1.15, 1), frameon=False, fontsize=9)
    footer = "\n".join(textwrap.fill(plain_text(note), 150) for note in notes)
    panels[0].annotate(footer, (0, 0), (0, -42), "axes fraction", "offset points", va="top", fontsize=7, color="0.3")
    return figure


def _panel(axes: Axes, tasks: list[Task], methods: list[Method], styles: dict[str, dict[str, Any]]) -> None:
    """Each dataset's figure, and in black their average, whose value stands at the right."""
    for row, method in enumerate(methods):
        if row % 2 == 0:
            axes.axhspan(row - 0.5, row + 0.5, color="0.95", linewidth=0, zorder=0)
        if row and method.kind != methods[row - 1].kind:
            axes.axhline(row - 0.5, color="black", linewidth=0.8)
        cells = [method.cells.get(task) for task in tasks]
        mean, face = average(cells, interval=True), "white" if method.published else None
        for task, cell in zip(tasks, cells, strict=True):
            if cell is not None:
                reach = None if tasks[1:] else cell.ci95
                axes.errorbar(cell.mean, row, xerr=reach, markersize=4, markerfacecolor=face, **styles[task.name])
        if mean is not None and tasks[1:]:
            axes.errorbar(mean.mean, row, xerr=mean.ci95, markersize=5, markerfacecolor=face, **_AVERAGE)
        if mean is not None:
            axes.text(1.02, row, f"{mean.mean:.1f}", transform=axes.get_yaxis_transform(), va="center", fontsize=8)
    axes.set_title(textwrap.fill(tasks[0].protocol, 36), fontsize=10)
    axes.set_xlabel("Accuracy in percent")
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x", color="0.85", linewidth=0.5)
    axes.set_axisbelow(True)
    axes.spines[["top", "right", "left"]].set_visible(False)
