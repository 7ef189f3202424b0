"""Telling from a folder's contents how it is laid out."""

from pathlib import Path

from gemd_plugin.adapters.folders import open_class_folders, open_split_folders, split_folders
from gemd_plugin.adapters.meta_dataset.spec import SPEC_NAME
from gemd_plugin.adapters.omniglot import omniglot_parts, open_omniglot
from gemd_plugin.adapters.splits import find_split_file
from gemd_plugin.data.images import find_folders
from gemd_plugin.data.source import ImageSet
from gemd_plugin.errors import DataError


def open_location(location: str, split: str, split_file: Path | None) -> ImageSet | None:
    root = Path(location).expanduser()
    if location == "digits" and not root.is_dir():
        from gemd_plugin.adapters.digits import Digits

        return Digits(split, split_file)
    if not location or not root.is_dir():
        return None
    if records := _open_records(root, split, split_file):
        return records
    if omniglot_parts(root):
        return open_omniglot(root, split, split_file)
    if parts := split_folders(root):
        _refuse_split_file(root, split_file)
        return open_split_folders(root, parts, split)
    return open_class_folders(root, split, split_file or find_split_file(root))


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
    if datasets := [folder.name for folder in find_folders(root) if any(folder.glob("dataset_spec.*"))]:
        raise DataError(
            f"{root} holds datasets of records: {', '.join(datasets)}. Give one, such as "
            f"{root / datasets[0]}, or all of them as {root / '*'}."
        )
    return None


def _refuse_split_file(root: Path, split_file: Path | None) -> None:
    if split_file is not None:
        raise ValueError(f"{root} has a split of its own, so {split_file} cannot apply. Leave the file out.")
