"""The results file: its version, its statistics, and reading it back."""

import json
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gemd_plugin.errors import DataError
from gemd_plugin.files import PathLike, check_format_version, write_text

FORMAT_VERSION = 1


def mean_and_interval(values: Sequence[float]) -> tuple[float, float]:
    """The mean, and Meta-Dataset's 95% half-width: 1.96 sigma / sqrt(n), with the population sigma."""
    mean = statistics.fmean(values)
    return mean, 1.96 * math.sqrt(math.fsum((value - mean) ** 2 for value in values)) / len(values)


def write_results(path: PathLike, results: dict[str, Any]) -> None:
    write_text(path, json.dumps(results, indent=1, ensure_ascii=False, default=str) + "\n")


def read_results(path: PathLike) -> dict[str, Any]:
    """The content of a results file, checked."""
    remedy = "Give a file that `gemd eval --out` wrote."
    try:
        content = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not valid JSON ({error}). {remedy}") from error
    if not isinstance(content, dict) or not isinstance(content.get("results"), list):
        raise DataError(f"{path} has no list of results. {remedy}")
    check_format_version(path, content.get("format_version"), FORMAT_VERSION)
    if not isinstance(content.setdefault("settings", {}), dict):
        raise DataError(f"{path}: its settings are damaged. {remedy}")
    for number, row in enumerate(content["results"], 1):
        if not (
            isinstance(row, dict)
            and all(isinstance(row.get(key), str) for key in ("dataset", "head"))
            and isinstance(row.get("accuracies"), list)
            and row["accuracies"]
            and all(map(_is_percentage, [row.get("mean"), row.get("ci95"), *row["accuracies"]]))
        ):
            raise DataError(
                f"{path}: result {number} needs a dataset, a head, and mean, ci95 and accuracies in percent. {remedy}"
            )
    return content


def _is_percentage(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= 100
