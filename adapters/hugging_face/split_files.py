"""Which split each Parquet file holds, by names such as train-00000-of-00002.parquet or train/0000.parquet."""

import re
import warnings
from collections import Counter
from pathlib import Path

from gemd_plugin.adapters.catalogue import UNSPLIT
from gemd_plugin.adapters.names import parse_split_name, splits_of
from gemd_plugin.errors import DataError, DataWarning, a_few

_SHARD_NUMBER = re.compile(r"(?:^|[-_])\d+(?:-of-(\d+)(?:-\w+)?)?$|^part-\d+-.*")  # the group counts the files


def splits_of_files(paths: list[Path], root: Path) -> dict[Path, str]:
    """Return the split of each file that is to be read. All files lie below `root`."""
    _check_complete(paths)
    parts, subsets = {}, set()
    for path in paths:
        stem, folder = _SHARD_NUMBER.sub("", path.stem), path.parent
        is_named_by_folder = folder != root and not parse_split_name(stem) and parse_split_name(folder.name)
        parts[path] = folder.name if is_named_by_folder else stem
        subsets.add(folder.parent if parse_split_name(folder.name) and folder != root else folder)
    if len(subsets) > 1:
        names = a_few(sorted(subset.relative_to(root).as_posix() for subset in subsets))
        raise DataError(f"{root} holds several datasets: {names}. Add the folder of one to the path or the hub name.")

    part_names = sorted(set(parts.values()))
    splits = splits_of(part_names)
    if not splits and len(part_names) == 1:
        return dict.fromkeys(paths, UNSPLIT)
    if not splits or len(set(splits.values())) < len(splits):
        raise DataError(
            f"{root} holds the parts {a_few(part_names)}, which are not one train, valid and test split. Give one "
            "file, or a folder with only the files that you mean."
        )
    if others := [name for name in part_names if name not in splits]:
        message = f"In {root}, these parts are not train, valid or test, and are left out: {a_few(others)}."
        warnings.warn(message, DataWarning, stacklevel=2)
    return {path: splits[part] for path, part in parts.items() if part in splits}


def _check_complete(paths: list[Path]) -> None:
    """The rows are often sorted by class, so a missing file would mean missing classes."""
    counts: Counter[tuple[Path, int]] = Counter()
    for path in paths:
        number = _SHARD_NUMBER.search(path.stem)
        if number and number[1]:
            counts[path.parent / path.stem[: number.start()], int(number[1])] += 1
    for (part, total), count in counts.items():
        if count != total:
            raise DataError(f"{part} has {count} of its {total} Parquet files. Download the others, or give one file.")
