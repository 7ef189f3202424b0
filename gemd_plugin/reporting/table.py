"""From results files to a paper's table."""

from collections.abc import Mapping, Sequence
from typing import Any

from gemd_plugin.errors import check_choice
from gemd_plugin.reporting.comparisons import average, average_ranks, paired_difference
from gemd_plugin.reporting.formats import Line, Table, render
from gemd_plugin.reporting.grid import META_DATASET, Column, Grid, Row, arrange, known_name
from gemd_plugin.reporting.published import published_columns


def format_results(results: Sequence[Mapping[str, Any]], format: str = "markdown") -> str:
    """The contents of results files as a plain table of datasets by heads: mean ± 95% interval."""
    grid = arrange(results)
    return render([Table("", grid.columns, _lines(grid))], grid.notes, format)


def build_report(
    results: Sequence[Mapping[str, Any]],
    published: Sequence[str] = (),
    baseline: str | None = None,
    in_domain: Sequence[str] | None = None,
) -> tuple[list[Table], list[str]]:
    """The table with averages and ranks, that of paired differences if there are two heads, and the notes."""
    grid = arrange(results)
    for name in dict.fromkeys(published):
        tag = f"published, {name}" if len(published) > 1 else "published"
        columns, notes = published_columns(name, grid.rows, tag)
        grid.columns += columns
        grid.notes += notes
    summary = _summary(grid, in_domain)
    tables = [Table(_title(grid), grid.columns, _lines(grid), summary), *_differences(grid, baseline)]
    return tables, [*_backbone_notes(grid.columns), *grid.notes]


def _lines(grid: Grid) -> list[Line]:
    return [(row.label, [column.cells.get(row) for column in grid.columns]) for row in grid.rows]


def _title(grid: Grid) -> str:
    """With the protocol, split and number of episodes, where all results share them."""
    runs = [cell.run for column in grid.columns for cell in column.cells.values() if cell.run]
    facts = (
        {row.protocol for row in grid.rows},
        {f"{row.split} split" for row in grid.rows},
        {f"{len(run['accuracies'])} episodes" for run in runs},
    )
    shared = "; ".join(fact.pop() for fact in facts if len(fact) == 1)
    return "Accuracy in percent, with 95% intervals" + (f" ({shared})" if shared else "")


def _backbone_notes(columns: Sequence[Column]) -> list[str]:
    groups: dict[tuple[bool, str, str], list[str]] = {}
    for column in columns:
        groups.setdefault((column.published, column.backbone, column.training_data), []).append(column.label)
    return [
        f"{'Quoted' if published else 'Measured'} with {backbone}, trained on {data}: {', '.join(labels)}."
        for (published, backbone, data), labels in groups.items()
    ]


def _summary(grid: Grid, in_domain: Sequence[str] | None) -> list[Line]:
    """Averages and ranks; what they leave out goes into the grid's notes."""
    rows, columns = grid.rows, grid.columns
    names = [known_name(row.dataset) for row in rows]
    if len(set(names)) < len(rows):
        grid.notes.append("There are no averages or ranks, because a dataset has more than one row.")
        return []
    inside = [_rows_in_domain(grid, column, in_domain) for column in columns]
    outside = [[row for row in rows if row not in own] for own in inside]
    if len(splits := {tuple(row.label for row in own): None for own in inside}) > 1:
        each = "; ".join(
            f"{column.label}: {', '.join(row.label for row in own) or 'none'}"
            for column, own in zip(columns, inside, strict=True)
        )
        grid.notes.append(f"The columns differ in what is in-domain, so only 'all' compares them ({each}).")
    else:
        grid.notes.append(f"In-domain, among these datasets: {', '.join(next(iter(splits))) or 'none'}.")
    if in_domain is None and any(column.in_domain is None for column in columns):
        grid.notes.append("Where training data is unrecorded, ImageNet alone counts as in-domain (--in-domain).")
    for column in columns:
        if missing := [row.label for row in rows if row not in column.cells]:
            grid.notes.append(
                f"{column.label} is missing {', '.join(missing)}, so its rank and some averages are blank."
            )
    benchmark = {name for name, row in zip(names, rows, strict=True) if row.protocol.startswith("official")}
    if benchmark & set(META_DATASET) and (absent := [name for name in META_DATASET if name not in names]):
        grid.notes.append(f"These averages are not the whole of Meta-Dataset. Missing: {', '.join(absent)}.")
    if any(column.published for column in columns):
        grid.notes.append("Ranks are among the measured columns only.")
    groups = {"Average, in-domain": inside, "Average, out-of-domain": outside}
    return [
        *((label, list(map(average, columns, group))) for label, group in groups.items() if any(group)),
        (f"Average, all {len(rows)}", [average(column, rows) for column in columns]),
        ("Average rank", average_ranks(columns, rows)),
    ]


def _rows_in_domain(grid: Grid, column: Column, chosen: Sequence[str] | None) -> list[Row]:
    trained_on = column.in_domain if column.in_domain is not None else {"ilsvrc_2012"}
    if chosen is not None and not column.published:
        trained_on = set(map(known_name, chosen))
        for name in sorted(trained_on - set(META_DATASET)):
            check_choice("--in-domain dataset", name, [known_name(row.dataset) for row in grid.rows])
    return [row for row in grid.rows if known_name(row.dataset) in trained_on]


def _differences(grid: Grid, baseline: str | None) -> list[Table]:
    measured = {column.label: column for column in grid.columns if not column.published}
    baseline = next(iter(measured)) if baseline is None else baseline
    check_choice("--baseline", baseline, measured)
    reference = measured.pop(baseline)
    lines: list[Line] = []
    for row in grid.rows:
        figures = [paired_difference(own.cells.get(row), reference.cells.get(row)) for own in measured.values()]
        lines.append((row.label, figures))
        unpaired = [
            label
            for label, figure in zip(measured, figures, strict=True)
            if figure is None and row in measured[label].cells and row in reference.cells
        ]
        if unpaired:
            grid.notes.append(f"On {row.label}, {', '.join(unpaired)} and {baseline} ran different episodes: unpaired.")
    title = f"Paired differences from {baseline} in points, with 95% intervals, on the episodes that both ran"
    paired = any(figure for _, figures in lines for figure in figures)
    return [Table(title, list(measured.values()), lines, baseline=baseline)] if paired else []
