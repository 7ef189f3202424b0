"""Tables as Markdown, LaTeX or CSV. Names come from users, and stay plain text in each."""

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
from gemd_plugin.reporting.grid import Figure, Method

FORMATS = ("markdown", "latex", "csv")
TITLE = "Accuracy in percent"
_CSV_COLUMNS = ("dataset", "head", "mean", "ci95", "episodes", "kind", "backbone", "training_data")
REPORT = Kind(
    "a report", starts_like(rf"(\\begin.table.\s+\\centering\s+\\caption.)?{TITLE}|{','.join(_CSV_COLUMNS)}".encode())
)


class Line(NamedTuple):
    """One figure for each method, on a task or over several. The papers head its column with `name` over `shots`."""

    label: str
    figures: Sequence[Figure | None]
    name: str = ""
    shots: str = ""
    best: Callable[..., float] = max


@dataclass
class Table:
    """`lines` are the tasks, before the `summary`. With a `baseline`, the figures are differences.

    The `papers` layout has a row for each method, and the other a column. `bold` marks the best of each kind.
    """

    title: str
    methods: Sequence[Method]
    lines: list[Line]
    summary: list[Line] = field(default_factory=list)
    baseline: str | None = None
    papers: bool = False
    bold: bool = False


class _Style(NamedTuple):
    escape: Callable[[str], str]
    plus_minus: str
    dash: str
    bold: str


_MARKDOWN = _Style(markdown_text, "±", "-", "**{}**")
_LATEX = _Style(latex_text, r"$\pm$", "--", r"\textbf{{{}}}")


def render(tables: Sequence[Table], notes: Sequence[str], format: str) -> str:
    """CSV has one figure a row and no place for notes."""
    check_choice("format", format, FORMATS)
    if format == "csv":
        return _csv(tables)
    if format == "latex":
        return "\n\n".join(_latex(table, notes if table is tables[0] else ()) for table in tables) + "\n"
    bullets = "\n".join(f"- {markdown_text(note)}" for note in notes)
    return "\n\n".join(filter(None, [*map(_markdown, tables), bullets])) + "\n"


def _shown(table: Table, line: Line, style: _Style) -> list[str]:
    cells = []
    for method, figure in zip(table.methods, line.figures, strict=True):
        if figure is None:
            cells.append(style.dash)
            continue
        mean = f"{figure.mean:{'+' if table.baseline else ''}.{figure.digits}f}"
        rivals = [own.mean for m, own in zip(table.methods, line.figures, strict=True) if own and m.kind == method.kind]
        if table.bold and rivals[1:] and not method.published and math.isclose(figure.mean, line.best(rivals)):
            mean = style.bold.format(mean)
        cells.append(mean if figure.ci95 is None else f"{mean} {style.plus_minus} {figure.ci95:.{figure.digits}f}")
    return cells


def _blocks(table: Table, style: _Style) -> list[list[list[str]]]:
    """The rows of cells, in the blocks that rules divide. The first is the header."""
    lines, escape = table.lines + table.summary, style.escape
    shown = [_shown(table, line, style) for line in lines]
    if not table.papers:
        rows = [[escape(line.label), *cells] for line, cells in zip(lines, shown, strict=True)]
        header = ["Dataset", *(escape(method.label) for method in table.methods)]
        return [[header], rows[: len(table.lines)], rows[len(table.lines) :]]
    header = ["Head", "Backbone", *(escape(f"{line.name} {line.shots}".strip()) for line in lines)]
    kinds = groupby(zip(table.methods, *shown, strict=True), lambda row: row[0].kind)
    return [[header], *([[escape(m.name), escape(m.backbone), *cells] for m, *cells in own] for _, own in kinds)]


def _markdown(table: Table) -> str:
    header, *body = (row for block in _blocks(table, _MARKDOWN) for row in block)
    widths, names = [max(3, *map(len, column)) for column in zip(header, *body, strict=True)], 1 + table.papers
    rule = ["-" * (width - 1) + ("-" if place < names else ":") for place, width in enumerate(widths)]
    lines = [
        "| " + " | ".join([*map(str.ljust, row[:names], widths), *map(str.rjust, row[names:], widths[names:])]) + " |"
        for row in (header, rule, *body)
    ]
    return "\n".join([markdown_text(table.title), "", *lines] if table.title else lines)


def _latex(table: Table, notes: Sequence[str]) -> str:
    """Needs no package. The papers' layout shrinks to the text's width where graphicx is loaded."""
    blocks, lines, escape = _blocks(table, _LATEX), table.lines + table.summary, _LATEX.escape
    columns = f"ll{'r' * len(lines)}" if table.papers else f"l{'r' * len(table.methods)}"
    if table.papers and any(line.shots for line in lines):
        spans = [(name, len(list(own))) for name, own in groupby(line.name for line in lines)]
        names = [rf"\multicolumn{{{count}}}{{c}}{{{escape(name)}}}" for name, count in spans]
        blocks[0] = [["Head", "Backbone", *names], ["", "", *(escape(line.shots) for line in lines)]]
    body = [
        text for block in filter(None, blocks) for text in (*(" & ".join(row) + r" \\" for row in block), r"\hline")
    ]
    tabular = [rf"\begin{{tabular}}{{{columns}}}", r"\hline", *body, r"\end{tabular}"]
    if table.papers:
        fitted = r"\ifdefined\resizebox\ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi\usebox0"
        tabular = [r"\sbox0{\small%", *tabular[:-1], tabular[-1] + "}%", fitted]
    return "\n".join(
        [
            r"\begin{table}",
            r"\centering",
            *([rf"\caption{{{escape(table.title)}}}"] if table.title else []),
            *tabular,
            *(rf"\par{{\raggedright\footnotesize {escape(note)}\par}}" for note in notes),
            r"\end{table}",
        ]
    )


def _csv(tables: Sequence[Table]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_CSV_COLUMNS)
    for table in tables:
        for line in table.lines + table.summary:
            for method, figure in zip(table.methods, line.figures, strict=True):
                kind = "published" if method.published else "measured"
                kind = f"difference from {table.baseline}" if table.baseline else kind
                words = (line.label, method.label, kind, method.backbone, method.training_data)
                names = [plain_text(spreadsheet_text(word)) for word in words]
                writer.writerow([*names[:2], *_numbers(figure), *names[2:]])
    return text.getvalue()


def _numbers(figure: Figure | None) -> list[str]:
    if figure is None:
        return ["", "", ""]
    numbers = ["" if value is None else f"{value:.{figure.digits}f}" for value in (figure.mean, figure.ci95)]
    return [*numbers, str(figure.episodes or "")]
