"""Writing tables as Markdown, LaTeX or CSV. Names come from users, so each format escapes them."""

import csv
import io
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from gemd_plugin.errors import check_choice
from gemd_plugin.outputs import Kind, starts_like
from gemd_plugin.printing import latex_text, markdown_text, plain_text, spreadsheet_text
from gemd_plugin.reporting.grid import Estimate, Method

FORMATS = ("markdown", "latex", "csv")
TITLE = "Accuracy in percent"
_CSV_COLUMNS = ("dataset", "head", "mean", "ci95", "episodes", "kind", "backbone", "training_data")
_LATEX_START = r"\\begin.table.\s+\\centering\s+\\caption."
REPORT = Kind("a report", starts_like(f"({_LATEX_START})?{TITLE}|{','.join(_CSV_COLUMNS)}".encode()))

# Shows box 0, shrunk to the width of the text if it is wider and the document has loaded graphicx.
_FITTED_BOX = r"\ifdefined\resizebox\ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi\usebox0"

_NAMES_IN_PAPERS = {
    **{"ilsvrc_2012": "ImageNet", "omniglot": "Omniglot", "aircraft": "Aircraft", "cu_birds": "Birds"},
    **{"dtd": "Textures", "quickdraw": "Quick Draw", "fungi": "Fungi", "vgg_flower": "VGG Flower"},
    **{"traffic_sign": "Traffic Signs", "mscoco": "MSCOCO", "mnist": "MNIST", "cifar10": "CIFAR-10"},
    **{"cifar100": "CIFAR-100", "mini-imagenet": "miniImageNet", "tiered-imagenet": "tieredImageNet"},
    "CUB_200_2011": "CUB",
}

_Block = list[list[str]]
"""Rows of cells, between two horizontal rules."""


class Series(NamedTuple):
    """One estimate for each method, on one task or as a summary of several.

    Attributes:
        label: Its heading in the datasets layout, where it is a row.
        name, shots: The two parts of its heading in the papers layout, where it is a column.
        best: `max` or `min`, whichever picks the best value.
    """

    label: str
    estimates: Sequence[Estimate | None]
    name: str = ""
    shots: str = ""
    best: Callable[..., float] = max


@dataclass
class ReportTable:
    """A table, before it is written in any format.

    Attributes:
        body: A series for each task.
        summary: The averages and ranks.
        baseline: If the numbers are differences, the label of the method that was subtracted.
        papers: Whether each method is a row. Otherwise it is a column.
        bold: Whether the best inductive and the best transductive value of each series are bold.
    """

    title: str
    methods: Sequence[Method]
    body: list[Series]
    summary: list[Series] = field(default_factory=list)
    baseline: str | None = None
    papers: bool = False
    bold: bool = False

    @property
    def all_series(self) -> list[Series]:
        return self.body + self.summary


class _Style(NamedTuple):
    escape: Callable[[str], str]
    plus_minus: str
    dash: str
    bold: str
    minus: str
    dataset: Callable[[str], str]


_MARKDOWN = _Style(markdown_text, "±", "-", "**{}**", "-", str)
_LATEX = _Style(latex_text, r"$\pm$", "--", r"\textbf{{{}}}", "$-$", lambda name: _NAMES_IN_PAPERS.get(name, name))


def render(tables: Sequence[ReportTable], notes: Sequence[str], format: str) -> str:
    """Write tables and notes as one text. CSV has a row for each number, and leaves the notes out."""
    check_choice("format", format, FORMATS)
    if format == "csv":
        return _csv(tables)
    if format == "latex":
        parts = [_latex(table, notes if table is tables[0] else ()) for table in tables]
    else:
        parts = [_markdown(table) for table in tables]
        if notes:
            parts.append("\n".join(f"- {markdown_text(note)}" for note in notes))
    return "\n\n".join(parts) + "\n"


def _cells(table: ReportTable, series: Series, style: _Style) -> list[str]:
    """Format each method's estimate as "mean ± interval"."""
    means_by_kind: dict[str, list[float]] = {}
    for method, estimate in zip(table.methods, series.estimates, strict=True):
        if estimate is not None and not method.published:
            means_by_kind.setdefault(method.kind, []).append(estimate.mean)
    sign = "+" if table.baseline else ""
    cells = []
    for method, estimate in zip(table.methods, series.estimates, strict=True):
        if estimate is None:
            cells.append(style.dash)
            continue
        text = f"{estimate.mean:{sign}.{estimate.digits}f}".replace("-", style.minus)
        rivals = means_by_kind.get(method.kind, [])
        if table.bold and len(rivals) > 1 and math.isclose(estimate.mean, series.best(rivals)):
            text = style.bold.format(text)
        if estimate.ci95 is not None:
            text += f" {style.plus_minus} {estimate.ci95:.{estimate.digits}f}"
        if estimate.spread is not None:
            text += f" (sd {estimate.spread:.{estimate.digits}f})"
        cells.append(text)
    return cells


def _blocks(table: ReportTable, style: _Style) -> list[_Block]:
    """Lay the table out. The first block is the header, and other blocks may be empty."""
    escape = style.escape
    if not table.papers:
        header = ["Dataset", *(escape(method.label) for method in table.methods)]
        rows = [[escape(style.dataset(series.label)), *_cells(table, series, style)] for series in table.all_series]
        return [[header], rows[: len(table.body)], rows[len(table.body) :]]

    header = [
        "Head",
        "Backbone",
        *(escape(f"{style.dataset(series.name)} {series.shots}".strip()) for series in table.all_series),
    ]
    columns = [_cells(table, series, style) for series in table.all_series]
    rows_by_kind: dict[str, _Block] = {}
    for method, *cells in zip(table.methods, *columns, strict=True):
        rows_by_kind.setdefault(method.kind, []).append([escape(method.name), escape(method.backbone), *cells])
    return [[header], *rows_by_kind.values()]


def _markdown(table: ReportTable) -> str:
    header, *body = (row for block in _blocks(table, _MARKDOWN) for row in block)
    widths = [max(3, *map(len, column)) for column in zip(header, *body, strict=True)]
    name_columns = 2 if table.papers else 1  # names are aligned left, and numbers right

    def line(row: list[str]) -> str:
        names = map(str.ljust, row[:name_columns], widths)
        numbers = map(str.rjust, row[name_columns:], widths[name_columns:])
        return f"| {' | '.join([*names, *numbers])} |"

    rule = ["-" * width for width in widths[:name_columns]] + [":".rjust(width, "-") for width in widths[name_columns:]]
    lines = [line(row) for row in (header, rule, *body)]
    if table.title:
        lines = [markdown_text(table.title), "", *lines]
    return "\n".join(lines)


def _latex(table: ReportTable, notes: Sequence[str]) -> str:
    """Write a `table` environment that needs no package."""
    lines = [r"\begin{table}", r"\centering"]
    if table.title:
        lines.append(rf"\caption{{{latex_text(table.title)}}}")
    lines += [r"\sbox0{\small%", _latex_tabular(table) + "}%", _FITTED_BOX]
    lines += [rf"\par{{\raggedright\footnotesize {latex_text(note)}\par}}" for note in notes]
    return "\n".join([*lines, r"\end{table}"])


def _latex_tabular(table: ReportTable) -> str:
    header, *blocks = _blocks(table, _LATEX)
    if table.papers and any(series.shots for series in table.all_series):  # a dataset's name spans its shot counts
        names = [
            rf"\multicolumn{{{len(list(columns))}}}{{c}}{{{latex_text(_LATEX.dataset(name))}}}"
            for name, columns in groupby(series.name for series in table.all_series)
        ]
        shots = [latex_text(series.shots) for series in table.all_series]
        header = [["Head", "Backbone", *names], ["", "", *shots]]
    alignment = "ll" + "r" * len(table.all_series) if table.papers else "l" + "r" * len(table.methods)
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\hline"]
    for block in (header, *blocks):
        if block:
            lines += [" & ".join(row) + r" \\" for row in block]
            lines.append(r"\hline")
    return "\n".join([*lines, r"\end{tabular}"])


def _csv(tables: Sequence[ReportTable]) -> str:
    text = io.StringIO()
    estimates = [estimate for table in tables for series in table.all_series for estimate in series.estimates]
    has_spread = any(estimate is not None and estimate.spread is not None for estimate in estimates)
    writer = csv.DictWriter(text, _CSV_COLUMNS + ("training_seeds", "sd") * has_spread, lineterminator="\n")
    writer.writeheader()
    for table in tables:
        for series in table.all_series:
            for method, estimate in zip(table.methods, series.estimates, strict=True):
                writer.writerow(_csv_row(table, series, method, estimate))
    return text.getvalue()


def _csv_row(table: ReportTable, series: Series, method: Method, estimate: Estimate | None) -> dict[str, str]:
    kind = "published" if method.published else "measured"
    names = {
        "dataset": series.label,
        "head": method.label,
        "kind": f"difference from {table.baseline}" if table.baseline else kind,
        "backbone": method.backbone,
        "training_data": method.training_data,
    }
    row = {column: plain_text(spreadsheet_text(name)) for column, name in names.items()}
    if estimate is not None:
        row["mean"] = f"{estimate.mean:.{estimate.digits}f}"
        row["ci95"] = "" if estimate.ci95 is None else f"{estimate.ci95:.{estimate.digits}f}"
        row["episodes"] = str(estimate.episodes or "")
        if estimate.spread is not None:
            row |= {"training_seeds": str(len(estimate.seed_means)), "sd": f"{estimate.spread:.{estimate.digits}f}"}
    return row
