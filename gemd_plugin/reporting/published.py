"""The two papers' own figures, as columns beside ours. They are quoted, never measured here."""

import json
from functools import cache
from importlib.resources import files
from typing import Any

from gemd_plugin.errors import check_choice
from gemd_plugin.reporting.grid import Column, Figure, Row, known_name


@cache
def published_tables() -> dict[str, Any]:
    return json.loads((files("gemd_plugin.reporting") / "published.json").read_bytes())["tables"]


def published_columns(name: str, rows: list[Row], tag: str) -> tuple[list[Column], list[str]]:
    """The table's columns and the notes on them. A figure joins only a test row under the same protocol."""
    check_choice("published table", name, published_tables())
    table = published_tables()[name]
    columns = []
    for method in table["methods"]:
        column = Column(
            f"{method['method']} ({tag})",
            method["backbone"],
            method["training_data"],
            frozenset(table["in_domain"]),
            published=True,
        )
        for row in rows:
            printed = method["accuracies"].get(row.protocol, {}).get(known_name(row.dataset))
            if printed and row.split == "test":
                mean, ci95 = printed.split(" ± ")
                column.cells[row] = Figure(float(mean), float(ci95), digits=len(mean.partition(".")[2]))
        if column.cells:
            columns.append(column)
    notes = []
    if columns:
        notes.append(
            f"Source of {name}: {table['source']}. These figures are quoted, not measured here. They are "
            "matched by dataset name and protocol alone, and their averages are recomputed over these rows."
        )
    if unmatched := [row.label for row in rows if not any(row in column.cells for column in columns)]:
        protocols = table["methods"][0]["accuracies"]
        datasets = ", ".join(next(iter(protocols.values())))
        notes.append(
            f"{name} has no figure for {', '.join(unmatched)} as evaluated here. It covers "
            f"{' and '.join(protocols)} episodes on the test split of {datasets}."
        )
    return columns, notes
