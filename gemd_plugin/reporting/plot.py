"""Results as a dot plot: a row for each method, and a panel for each protocol."""

import io
import re
import textwrap
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import Image

from gemd_plugin.errors import check_choice
from gemd_plugin.files import atomic_path
from gemd_plugin.outputs import figure_kind
from gemd_plugin.printing import plain_text
from gemd_plugin.reporting.comparisons import average
from gemd_plugin.reporting.grid import Grid, Method, Task

_Style = dict[str, Any]

_MARKERS = "os^vPX<>"
_AVERAGE_STYLE: _Style = {"color": "black", "marker": "D"}
_KIND_ORDER = ("inductive", "transductive", "published")
_MARK = "Drawn by gemd report"


def _is_first_release_plot(content: bytes) -> bool:
    """Tell the first release's plot from other figures of matplotlib, by its axis label or its bands of 95% grey."""
    if b"Matplotlib v" not in content:
        return False
    if content.startswith(b"%PDF"):
        for stream in re.findall(rb"stream\n(.*?)\nendstream", content, re.DOTALL):
            with suppress(zlib.error):
                if re.search(rb"\s0\.95\sg\s", zlib.decompressobj().decompress(stream, 2**20)):
                    return True
        return False
    if content.startswith(b"\x89PNG"):
        with suppress(OSError, Image.DecompressionBombError), Image.open(io.BytesIO(content)) as picture:
            band_share = picture.convert("L").histogram()[242] / (picture.width * picture.height)
            return round(picture.info.get("dpi", [0])[0]) == 150 and band_share > 0.01
        return False
    return b"Accuracy in percent, with 95% intervals" in content


PLOT = figure_kind("a plot from gemd report", _MARK, _is_first_release_plot)


def save_plot(grid: Grid, notes: Sequence[str], path: Path) -> None:
    """Draw the grid, with the notes below. Methods are grouped by kind, best first. Published ones are hollow."""
    check_choice("type of plot file", path.suffix.lower(), (".png", ".pdf", ".svg"))
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}), atomic_path(path) as scratch:
        _draw(grid, notes).savefig(scratch, dpi=150, bbox_inches="tight", metadata={"Title": _MARK})


def _draw(grid: Grid, notes: Sequence[str]) -> Figure:
    families = [task.family for task in grid.tasks]
    tasks_by_family = sorted(grid.tasks, key=lambda task: families.index(task.family))
    protocols = list(dict.fromkeys(task.protocol for task in tasks_by_family))
    methods = sorted(grid.methods, key=_row_order)
    styles: dict[str, _Style] = {}
    for index, name in enumerate(dict.fromkeys(task.name for task in grid.tasks)):
        styles[name] = {"color": f"C{index % 10}", "marker": _MARKERS[index % len(_MARKERS)]}

    figure = Figure(figsize=(min(24, 1.5 + 3.5 * len(protocols)), min(40, 0.6 + 0.27 * len(methods))))
    panels = figure.subplots(1, len(protocols), sharey=True, squeeze=False, gridspec_kw={"wspace": 0.22})[0]
    for axes, protocol in zip(panels, protocols, strict=True):
        _draw_panel(axes, [task for task in grid.tasks if task.protocol == protocol], methods, styles)
    panels[0].set_yticks(range(len(methods)), [plain_text(method.label) for method in methods], fontsize=9)
    panels[0].set_ylim(len(methods) - 0.5, -0.5)
    _draw_legend(panels[-1], styles)
    footer = "\n".join(textwrap.fill(plain_text(note), 150) for note in notes)
    panels[0].annotate(footer, (0, 0), (0, -42), "axes fraction", "offset points", va="top", fontsize=7, color="0.3")
    return figure


def _row_order(method: Method) -> tuple[int, float]:
    return _KIND_ORDER.index(method.kind), -fmean(cell.mean for cell in method.cells.values())


def _draw_panel(axes: Axes, tasks: list[Task], methods: list[Method], styles: dict[str, _Style]) -> None:
    """Draw a marker for each dataset. With several, their average is drawn in black, and only it has an error bar."""
    several_datasets = len(tasks) > 1
    for row, method in enumerate(methods):
        if row % 2 == 0:
            axes.axhspan(row - 0.5, row + 0.5, color="0.95", linewidth=0, zorder=0)
        if row > 0 and method.kind != methods[row - 1].kind:
            axes.axhline(row - 0.5, color="black", linewidth=0.8)
        face = "white" if method.published else None
        cells = [method.cells.get(task) for task in tasks]
        for task, cell in zip(tasks, cells, strict=True):
            if cell is not None:
                ci95 = None if several_datasets else cell.ci95
                axes.errorbar(cell.mean, row, xerr=ci95, markersize=4, markerfacecolor=face, **styles[task.name])
        overall = average(cells, interval=True)
        if overall is None:
            continue
        if several_datasets:
            axes.errorbar(overall.mean, row, xerr=overall.ci95, markersize=5, markerfacecolor=face, **_AVERAGE_STYLE)
        axes.text(1.02, row, f"{overall.mean:.1f}", transform=axes.get_yaxis_transform(), va="center", fontsize=8)
    axes.set_title(textwrap.fill(tasks[0].protocol, 36), fontsize=10)
    axes.set_xlabel("Accuracy in percent")
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x", color="0.85", linewidth=0.5)
    axes.set_axisbelow(True)
    axes.spines[["top", "right", "left"]].set_visible(False)


def _draw_legend(axes: Axes, styles: dict[str, _Style]) -> None:
    if len(styles) > 1:
        styles = styles | {"average, with its 95% interval": _AVERAGE_STYLE}
    handles = [Line2D([], [], linestyle="", markersize=5, **style) for style in styles.values()]
    labels = [f" {plain_text(name)}" for name in styles]  # matplotlib hides a label that starts with an underscore
    axes.legend(handles, labels, loc="upper left", bbox_to_anchor=(1.15, 1), frameon=False, fontsize=9)
