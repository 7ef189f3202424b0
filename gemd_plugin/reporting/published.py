"""The accuracies that the GEMD and DeepBDC papers print, as methods for a report. They are quoted, not measured."""

import json
from functools import cache
from importlib.resources import files
from typing import Any

from gemd_plugin.errors import check_choice
from gemd_plugin.reporting.grid import Estimate, Method, Task, known_name


@cache
def published_tables() -> dict[str, Any]:
    return json.loads((files("gemd_plugin.reporting") / "published.json").read_bytes())["tables"]


def published_methods(name: str, tasks: list[Task], tag: str) -> tuple[list[Method], list[str]]:
    """Return the methods of the published table `name`, with `tag` in their labels, and the notes on them.

    A published accuracy is shown only for a task on the test split of the same dataset, under the same protocol.
    """
    check_choice("published table", name, published_tables())
    table = published_tables()[name]
    methods = []
    for entry in table["methods"]:
        label = f"{entry['method']} ({tag})"
        in_domain = frozenset(table["in_domain"])
        method = Method(label, label, entry["backbone"], entry["training_data"], in_domain, "published")
        for task in tasks:
            printed = entry["accuracies"].get(task.protocol, {}).get(known_name(task.dataset))
            if printed and task.split == "test" and not task.is_unofficial:
                mean, ci95 = printed.split(" ± ")
                method.cells[task] = Estimate(float(mean), float(ci95), digits=len(mean.partition(".")[2]))
        if method.cells:
            methods.append(method)
    notes = []
    if methods:
        notes.append(
            f"Source of {name}: {table['source']}. These figures are quoted, not measured here. They are "
            "matched by dataset name and protocol alone, and their averages are recomputed over these datasets."
        )
    unmatched = [task.label for task in tasks if not any(task in method.cells for method in methods)]
    if unmatched:
        protocols = table["methods"][0]["accuracies"]
        datasets = ", ".join(next(iter(protocols.values())))
        notes.append(
            f"{name} has no figure for {', '.join(unmatched)} as evaluated here. It covers "
            f"{' and '.join(protocols)} episodes on the test split of {datasets}."
        )
    return methods, notes
