"""Reading and writing results files. `records.py` has their keys."""

import json
import math
import statistics
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import Timeout

from gemd_plugin.errors import BusyError, DataError, ResultWarning
from gemd_plugin.evaluation.journal import Journal
from gemd_plugin.evaluation.records import Result
from gemd_plugin.files import PathLike, check_format_version, if_lock_is_stale, lock_for, user_path, write_text
from gemd_plugin.outputs import Kind
from gemd_plugin.schemas import validated

FORMAT_VERSION = 1

_MAX_BYTES = 2**30
_REMEDY = "Give a file that `gemd eval --out` wrote."


def mean_and_interval(values: Sequence[float]) -> tuple[float, float]:
    """The mean, and the half-width of Meta-Dataset's 95% interval: 1.96 sigma / sqrt(n), with the population sigma."""
    mean = statistics.fmean(values)
    return mean, 1.96 * math.sqrt(math.fsum((value - mean) ** 2 for value in values)) / len(values)


def results_content(settings: dict[str, Any], rows: list[dict[str, Any]]) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, "settings": settings, "results": rows}


def write_results(path: PathLike, settings: dict[str, Any], rows: list[dict[str, Any]]) -> None:
    write_text(path, json.dumps(results_content(settings, rows), indent=1, ensure_ascii=False, default=str) + "\n")


def read_results(path: PathLike) -> list[Result]:
    """Read the rows of a results file. If its run is unfinished, warn and read the rows that have finished."""
    file, partial = user_path(path), partial_folder(path)
    if file.is_dir():
        return _read_unfinished(file)
    if not file.exists() and partial.is_dir():
        return _read_unfinished(partial)
    results = _read_file(file)
    if any(row.stat().st_mtime > file.stat().st_mtime for row in finished_rows(partial)):
        message = f"A later run into {path} is unfinished. To see its rows, give {partial}."
        warnings.warn(message, ResultWarning, stacklevel=2)
    return results


def parse_results(content: object, origin: str) -> list[Result]:
    """Check the content of a results file, and return its rows. Errors call the file `origin`."""
    if not isinstance(content, Mapping) or not isinstance(content.get("results"), list):
        raise DataError(f"{origin} has no list of results. {_REMEDY}")
    check_format_version(origin, content.get("format_version"), FORMAT_VERSION)
    settings = content.get("settings", {})
    if not isinstance(settings, dict):
        raise DataError(f"{origin}: its settings are damaged. {_REMEDY}")
    results = []
    for number, row in enumerate(content["results"], 1):
        try:
            result = Result.read(validated(dict[str, Any], row, "it"), settings, origin)
        except ValueError as error:
            raise DataError(f"{origin}: result {number} is damaged: {error} {_REMEDY}") from error
        stated = result.stated_mean
        if stated is not None and not (isinstance(stated, int | float) and abs(stated - result.mean) <= 0.01):
            warnings.warn(
                f"{origin}: result {number} states the mean {stated!r}, but its accuracies give "
                f"{result.mean:.2f}, which is used.",
                ResultWarning,
                stacklevel=2,
            )
        results.append(result)
    return results


def partial_folder(path: PathLike) -> Path:
    """The folder in which the run that will write `path` keeps its finished episodes and rows."""
    return Path(f"{user_path(path)}.partial")


@contextmanager
def claimed(path: PathLike | None) -> Iterator[None]:
    """Hold `path` for one run. A second run into it is refused, since one would replace the other's rows."""
    if path is None:
        yield
        return
    lock = lock_for(path)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        remedy = f"Wait for it, or choose another --out. {if_lock_is_stale(lock)}"
        raise BusyError(f"Another run is writing {path}. {remedy}") from None
    try:
        yield
    finally:
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()


def drop_rows_of_other_data(journal: Journal, fingerprints: Mapping[tuple[str, str], str]) -> None:
    """Remove the finished rows of an unfinished run whose data has changed. `fingerprints` is by (dataset, split)."""
    for file in journal.folder.glob(journal.row_path("*").name):
        with suppress(DataError):
            for row in _read_file(file):
                if fingerprints.get((row.dataset, row.split), row.data_fingerprint) != row.data_fingerprint:
                    file.unlink(missing_ok=True)


def finished_rows(folder: Path) -> list[Path]:
    """The results files of an unfinished run, each with one row, in the order in which they finished."""
    return sorted(folder.glob("*-row.json"), key=lambda path: path.stat().st_mtime_ns)


def _read_unfinished(folder: Path) -> list[Result]:
    files = finished_rows(folder)
    if not files:
        raise DataError(f"{folder} holds no finished row of an evaluation. {_REMEDY}")
    warnings.warn(f"The run of {folder} is unfinished; these are its finished rows.", ResultWarning, stacklevel=3)
    return [result for file in files for result in _read_file(file)]


def _read_file(path: Path) -> list[Result]:
    return parse_results(_read_json(path), str(path))


def _read_json(path: Path) -> object:
    if path.stat().st_size > _MAX_BYTES:
        raise DataError(f"{path} is too large for a results file: the limit is {_MAX_BYTES >> 30} GiB. {_REMEDY}")
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not valid JSON ({error}). {_REMEDY}") from error


def _holds_results(path: Path) -> bool:
    try:
        content = _read_json(path)
    except DataError:
        return False
    return isinstance(content, dict) and "format_version" in content and isinstance(content.get("results"), list)


RESULTS = Kind("a results file", _holds_results)
