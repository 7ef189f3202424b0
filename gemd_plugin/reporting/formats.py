"""Tables as Markdown, LaTeX or CSV. Names come from users, and stay plain text in each."""

import csv
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from gemd_plugin.errors import check_choice
from gemd_plugin.printing import latex_text, markdown_text, plain_text, spreadsheet_text
from gemd_plugin.reporting.grid import Column, Figure

FORMATS = ("markdown", "latex", "csv")

Line = tuple[str, Sequence[Figure | None]]


@dataclass
class Table:
    """`lines` are the datasets, above the `summary`. With a `baseline`, the figures are differences."""

    title: str
    columns: Sequence[Column]
    lines: list[Line]
    summary: list[Line] = field(default_factory=list)
    baseline: str | None = None


def render(tables: Sequence[Table], notes: Sequence[str], format: str) -> str:
    """CSV has one figure a row and no place for notes."""
    check_choice("format", format, FORMATS)
    if format == "csv":
        return _csv(tables)
    if format == "latex":
        return "\n\n".join(_latex(table, notes if table is tables[0] else ()) for table in tables) + "\n"
    bullets = "\n".join(f"- {markdown_text(note)}" for note in notes)
    return "\n\n".join(filter(None, [*map(_markdown, tables), bullets])) + "\n"


def _cells(table: Table, escape: Callable[[str], str], plus_minus: str, dash: str) -> list[list[str]]:
    def show(figure: Figure | None) -> str:
        if figure is None:
            return dash
        interval = "" if figure.ci95 is None else f" {plus_minus} {figure.ci95:.{figure.digits}f}"
        return f"{figure.mean:{'+' if table.baseline else ''}.{figure.digits}f}{interval}"

    header = ["Dataset", *(escape(column.label) for column in table.columns)]
    return [header, *([escape(label), *map(show, figures)] for label, figures in table.lines + table.summary)]


def _markdown(table: Table) -> str:
    header, *body = _cells(table, markdown_text, "±", "-")
    widths = [max(3, *map(len, column)) for column in zip(header, *body, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    lines = [
        "| " + " | ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) + " |"
        for row in (header, rule, *body)
    ]
    return "\n".join([markdown_text(table.title), "", *lines] if table.title else lines)


def _latex(table: Table, notes: Sequence[str]) -> str:
    """Needs no package."""
    header, *body = (" & ".join(row) + r" \\" for row in _cells(table, latex_text, r"$\pm$", "--"))
    blocks = filter(None, [[header], body[: len(table.lines)], body[len(table.lines) :]])
    return "\n".join(
        [
            r"\begin{table}",
            r"\centering",
            *([rf"\caption{{{latex_text(table.title)}}}"] if table.title else []),
            rf"\begin{{tabular}}{{l{'r' * len(table.columns)}}}",
            r"\hline",
            *(line for block in blocks for line in (*block, r"\hline")),
            r"\end{tabular}",
            *(rf"\par{{\raggedright\footnotesize {latex_text(note)}\par}}" for note in notes),
            r"\end{table}",
        ]
    )


def _csv(tables: Sequence[Table]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["dataset", "head", "mean", "ci95", "episodes", "kind", "backbone", "training_data"])
    for table in tables:
        for label, figures in table.lines + table.summary:
            for column, figure in zip(table.columns, figures, strict=True):
                kind = "published" if column.published else "measured"
                kind = f"difference from {table.baseline}" if table.baseline else kind
                words = (label, column.label, kind, column.backbone, column.training_data)
                names = [plain_text(spreadsheet_text(word)) for word in words]
                writer.writerow([*names[:2], *_numbers(figure), *names[2:]])
    return text.getvalue()


def _numbers(figure: Figure | None) -> list[str]:
    if figure is None:
        return ["", "", ""]
    numbers = ["" if value is None else f"{value:.{figure.digits}f}" for value in (figure.mean, figure.ci95)]
    return [*numbers, str(len(figure.run["accuracies"])) if figure.run else ""]
