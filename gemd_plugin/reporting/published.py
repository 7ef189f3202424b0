"""The two papers' own figures, as methods beside ours. They are quoted, never measured here."""

import json
from functools import cache
from importlib.resources import files
from typing import Any

from gemd_plugin.errors import check_choice
from gemd_plugin.reporting.grid import Figure, Method, Task, known_name


@cache
def published_tables() -> dict[str, Any]:
    return json.loads((files("gemd_plugin.reporting") / "published.json").read_bytes())["tables"]


def published_methods(name: str, tasks: list[Task], tag: str) -> tuple[list[Method], list[str]]:
    """The table's methods and the notes on them. A figure joins only a test task under the same protocol."""
    check_choice("published table", name, published_tables())
    table = published_tables()[name]
    methods = []
    for entry in table["methods"]:
        label, in_domain = f"{entry['method']} ({tag})", frozenset(table["in_domain"])
        method = Method(label, label, entry["backbone"], entry["training_data"], in_domain, "published")
        for task in tasks:
            printed = entry["accuracies"].get(task.protocol, {}).get(known_name(task.dataset))
            if printed and task.split == "test":
                mean, ci95 = printed.split(" ± ")
                method.cells[task] = Figure(float(mean), float(ci95), digits=len(mean.partition(".")[2]))
        if method.cells:
            methods.append(method)
    notes = []
    if methods:
        notes.append(
            f"Source of {name}: {table['source']}. These figures are quoted, not measured here. They are "
            "matched by dataset name and protocol alone, and their averages are recomputed over these datasets."
        )
    if unmatched := [task.label for task in tasks if not any(task in method.cells for method in methods)]:
        protocols = table["methods"][0]["accuracies"]
        datasets = ", ".join(next(iter(protocols.values())))
        notes.append(
            f"{name} has no figure for {', '.join(unmatched)} as evaluated here. It covers "
            f"{' and '.join(protocols)} episodes on the test split of {datasets}."
        )
    return methods, notes
