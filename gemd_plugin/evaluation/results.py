"""The results file: its statistics, its writing, and its rows as typed values."""

import json
import math
import statistics
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from gemd_plugin.data.episodes import Protocol
from gemd_plugin.errors import DataError, ResultWarning
from gemd_plugin.files import PathLike, check_format_version, user_path, write_text
from gemd_plugin.outputs import Kind

FORMAT_VERSION = 1
KEY_LENGTH = 8
"""The hexadecimal digits that `episode_keys` holds for each episode."""

_MAX_BYTES = 2**30
_REMEDY = "Give a file that `gemd eval --out` wrote."


def mean_and_interval(values: Sequence[float]) -> tuple[float, float]:
    """The mean, and Meta-Dataset's 95% half-width: 1.96 sigma / sqrt(n), with the population sigma."""
    mean = statistics.fmean(values)
    return mean, 1.96 * math.sqrt(math.fsum((value - mean) ** 2 for value in values)) / len(values)


@dataclass(frozen=True)
class Result:
    """One head on one dataset under one protocol: a row of a results file, over that file's settings.

    Attributes:
        accuracies: in percent, one for each episode. Every statistic comes from these.
        training_data: the datasets that its checkpoint was trained on, if it had one.
        tuning: the budget and the data with which its options were chosen, if they were.
        episode_keys: a hash of each episode's images, where they were recorded.
        copied_queries: how many queries were copies of one of their episode's support images.
    """

    dataset: str
    head: str
    accuracies: Sequence[float]
    origin: str
    split: str
    protocol: Protocol | None
    seed: int | None
    images_per_class: int | None
    backbone: str | None
    weights: str | None
    training_data: tuple[str, ...]
    preprocessing: Mapping[str, Any] | None
    options: Mapping[str, Any] | None
    finetune: Mapping[str, Any] | None
    tuning: str | None
    transductive: bool
    data_fingerprint: str | None
    episodes_fingerprint: str | None
    former_episodes_fingerprint: str | None
    episode_keys: str
    copied_queries: int

    @cached_property
    def mean(self) -> float:
        return statistics.fmean(self.accuracies)

    @classmethod
    def parse(cls, entry: Mapping[str, Any], origin: str) -> "Result":
        """Raises ValueError or TypeError, naming the key that is amiss."""

        def take(key: str, kind: type, within: Mapping[str, Any] | None = None) -> Any:
            if (value := (entry if within is None else within).get(key)) is not None and not isinstance(value, kind):
                raise ValueError(f"its {key} is not of type {kind.__name__}")
            return value

        entry = {**entry, **{key: _whole(entry.get(key)) for key in ("seed", "images_per_class")}}
        accuracies, protocol, tuning = take("accuracies", list), take("protocol", dict), take("tuning", dict)
        if None in (take("dataset", str), take("head", str)) or not accuracies or not all(map(_is_percent, accuracies)):
            raise ValueError("it needs a dataset, a head, and accuracies in percent")
        texts = ("backbone", "weights", "data_fingerprint", "episodes_fingerprint", "former_episodes_fingerprint")
        return cls(
            entry["dataset"],
            entry["head"],
            accuracies,
            origin,
            split=take("split", str) or "test",
            protocol=Protocol(**{key: _whole(value) for key, value in protocol.items()}) if protocol else None,
            training_data=tuple(map(str, take("training_data", list, take("checkpoint", dict) or {}) or ())),
            tuning=tuning and take("summary", str, tuning),
            transductive=bool(take("transductive", bool)),
            episode_keys=take("episode_keys", str) or "",
            copied_queries=take("copied_queries", int) or 0,
            **{key: take(key, str) for key in texts},
            **{key: take(key, int) for key in ("seed", "images_per_class")},
            **{key: take(key, dict) for key in ("preprocessing", "options", "finetune")},
        )

    def same_episodes(self, other: "Result") -> bool:
        """Whether the two met the same images, in the episodes that both ran."""
        keys = self.episode_keys[: len(other.episode_keys)] == other.episode_keys[: len(self.episode_keys)]
        return keys and (self.episodes_fingerprint or self.origin) == (other.episodes_fingerprint or other.origin)


def _whole(value: Any) -> Any:
    """Counts that were given as NumPy's integers are written as text."""
    return int(value) if isinstance(value, str) and value.isdecimal() else value


def _is_percent(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= 100


def parse_results(content: object, origin: str) -> list[Result]:
    """The rows of a results file's content. `origin` names it in errors."""
    if not isinstance(content, Mapping) or not isinstance(content.get("results"), list):
        raise DataError(f"{origin} has no list of results. {_REMEDY}")
    check_format_version(origin, content.get("format_version"), FORMAT_VERSION)
    if not isinstance(settings := content.get("settings", {}), dict):
        raise DataError(f"{origin}: its settings are damaged. {_REMEDY}")
    results = []
    for number, entry in enumerate(content["results"], 1):
        try:
            results.append(result := Result.parse({**settings, **entry}, origin))
        except (TypeError, ValueError) as error:
            raise DataError(f"{origin}: result {number} is damaged: {str(error).rstrip('.')}. {_REMEDY}") from error
        if "mean" in entry and not (_is_percent(entry["mean"]) and abs(entry["mean"] - result.mean) <= 0.01):
            warnings.warn(
                f"{origin}: result {number} states the mean {entry['mean']!r}, but its accuracies give "
                f"{result.mean:.2f}, which is used.",
                ResultWarning,
                stacklevel=2,
            )
    return results


def partial_folder(path: PathLike) -> Path:
    """Where the run that writes `path` keeps its finished episodes and rows until it ends."""
    return Path(f"{user_path(path)}.partial")


def finished_rows(folder: Path) -> list[Path]:
    """The results files of an unfinished run, one for each row, in the order of their finishing."""
    return sorted(folder.glob("*-row.json"), key=lambda path: path.stat().st_mtime_ns)


def read_results(path: PathLike) -> list[Result]:
    """The rows of a results file, or the finished ones of the unfinished run that is to write it."""
    file, partial = user_path(path), partial_folder(path)
    if file.is_dir() or (not file.exists() and partial.is_dir()):
        if not (rows := finished_rows(folder := file if file.is_dir() else partial)):
            raise DataError(f"{folder} holds no finished row of an evaluation. {_REMEDY}")
        warnings.warn(f"The run of {folder} is unfinished; these are its finished rows.", ResultWarning, stacklevel=2)
        return [result for row in rows for result in _read(row)]
    results = _read(file)
    if any(row.stat().st_mtime > file.stat().st_mtime for row in finished_rows(partial)):
        warnings.warn(
            f"A later run into {path} is unfinished. To see its rows, give {partial}.", ResultWarning, stacklevel=2
        )
    return results


def _read(path: Path) -> list[Result]:
    return parse_results(_content(path), str(path))


def _content(path: Path) -> object:
    if path.stat().st_size > _MAX_BYTES:
        raise DataError(f"{path} is too large for a results file: the limit is {_MAX_BYTES >> 30} GiB. {_REMEDY}")
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not valid JSON ({error}). {_REMEDY}") from error


def write_results(path: PathLike, settings: dict[str, Any], rows: list[dict[str, Any]]) -> None:
    write_text(path, json.dumps(results_content(settings, rows), indent=1, ensure_ascii=False, default=str) + "\n")


def results_content(settings: dict[str, Any], rows: list[dict[str, Any]]) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, "settings": settings, "results": rows}


def _holds_results(path: Path) -> bool:
    try:
        content = _content(path)
    except DataError:
        return False
    return isinstance(content, dict) and "format_version" in content and isinstance(content.get("results"), list)


RESULTS = Kind("a results file", _holds_results)
