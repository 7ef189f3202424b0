"""Telling from a folder's contents how it is laid out."""

from itertools import islice
from pathlib import Path

from gemd_plugin.adapters import fine_grained
from gemd_plugin.adapters.file_lists import find_file_lists, open_file_lists
from gemd_plugin.adapters.folders import (
    dataset_name,
    holds_images,
    open_class_folders,
    open_split_folders,
    split_folders,
)
from gemd_plugin.adapters.meta_dataset.spec import SPEC_NAME
from gemd_plugin.adapters.omniglot import omniglot_parts, open_omniglot
from gemd_plugin.adapters.pickles import find_pickles, open_pickles
from gemd_plugin.adapters.splits import find_split_file
from gemd_plugin.data.images import find_folders
from gemd_plugin.data.source import ImageSet
from gemd_plugin.errors import DataError

_MAX_WRAPPERS = 3


def open_location(location: str, split: str, split_file: Path | None) -> ImageSet | None:
    root = Path(location).expanduser()
    if location == "digits" and not root.is_dir():
        from gemd_plugin.adapters.digits import Digits

        return Digits(split, split_file)
    if not location or not root.exists():
        return None
    if not root.is_dir():
        return _open_pickles(root, split, split_file)
    folder = root
    for _ in range(_MAX_WRAPPERS):
        if images := _open_records(folder, split, split_file) or _open_pickles(folder, split, split_file):
            return images
        images = _open_benchmark(folder, split, split_file)
        if images or (inner := _wrapped(folder)) is None:
            break
        folder, split_file = inner, split_file or find_split_file(folder)
    images = images or open_class_folders(folder, split, split_file or find_split_file(folder))
    images.name = dataset_name(root)
    return images


def _wrapped(folder: Path) -> Path | None:
    """The folder that holds the data, where an archive or a download has added a level above it."""
    if (processed := folder / "processed").is_dir() and split_folders(processed):  # learn2learn's CIFAR-FS
        return processed
    inner = find_folders(folder)
    inner = inner if len(inner) == 1 else list(islice(filter(holds_images, inner), 2))
    return inner[0] if len(inner) == 1 and not holds_images(inner[0], recursive=False) else None


def _open_benchmark(root: Path, split: str, split_file: Path | None) -> ImageSet | None:
    if parts := split_folders(root):
        _refuse_split_file(root, split_file)
        return open_split_folders(root, parts, split)
    if lists := find_file_lists(root):
        _refuse_split_file(root, split_file)
        return open_file_lists(root, lists, split)
    for recognises, opener in (
        (omniglot_parts, open_omniglot),
        (fine_grained.is_aircraft, fine_grained.open_aircraft),
        (fine_grained.is_cars, fine_grained.open_cars),
        (fine_grained.cub_folders, fine_grained.open_cub),
    ):
        if recognises(root):
            return opener(root, split, split_file or find_split_file(root))
    return None


def _open_pickles(location: Path, split: str, split_file: Path | None) -> ImageSet | None:
    if (found := find_pickles(location)) is None:
        return None
    _refuse_split_file(location, split_file)
    return open_pickles(location, *found, split)


def _open_records(root: Path, split: str, split_file: Path | None) -> ImageSet | None:
    if (root / SPEC_NAME).exists():
        from gemd_plugin.adapters.meta_dataset.records import RecordSet

        _refuse_split_file(root, split_file)
        return RecordSet(root, split)
    if (old := root / "dataset_spec.pkl").exists():
        raise DataError(
            f"{old} is a spec in the old pickle format, which could run code and is never read. Put the "
            f"dataset's {SPEC_NAME} beside it: Meta-Dataset's repository has them under "
            "dataset_conversion/dataset_specs."
        )
    if any(root.glob("*.tfrecords")):
        raise DataError(
            f"{root} holds records but no {SPEC_NAME}, so its conversion or copy did not finish. Repeat it."
        )
    specs = (SPEC_NAME, old.name)
    if datasets := [inner.name for inner in find_folders(root) if any((inner / s).exists() for s in specs)]:
        raise DataError(
            f"{root} holds datasets of records: {', '.join(datasets)}. Give one, such as "
            f"{root / datasets[0]}, or all of them as {root / '*'}."
        )
    return None


def _refuse_split_file(root: Path, split_file: Path | None) -> None:
    if split_file is not None:
        raise ValueError(f"{root} has a split of its own, so {split_file} cannot apply. Leave the file out.")
