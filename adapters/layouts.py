"""Telling from a folder's contents how it is laid out."""

import warnings
from pathlib import Path

from gemd_plugin.adapters import fine_grained
from gemd_plugin.adapters.catalogue import Catalogue, dataset_name
from gemd_plugin.adapters.features import open_features
from gemd_plugin.adapters.folders import read_folders, split_folders, warn_of_odd_folders, wrappers
from gemd_plugin.adapters.label_tables import LabelTable, find_labels
from gemd_plugin.adapters.meta_dataset.spec import SPEC_NAME
from gemd_plugin.adapters.names import is_container, plain_name, split_name
from gemd_plugin.adapters.omniglot import read_omniglot
from gemd_plugin.adapters.pickles import find_pickles, open_pickles
from gemd_plugin.adapters.selection import open_split
from gemd_plugin.adapters.splits import refuse_split_file
from gemd_plugin.adapters.table_files import TABLE_SUFFIXES, TableFiles, chosen_lists, is_standard_list
from gemd_plugin.adapters.tree import Folder, named_path, read_tree
from gemd_plugin.data.location import DETECTED, Columns
from gemd_plugin.data.source import ImageSet
from gemd_plugin.errors import DataError, DataWarning, a_few
from gemd_plugin.files import user_path

_BENCHMARKS = (read_omniglot, fine_grained.read_aircraft, fine_grained.read_cars, fine_grained.read_cub)


def open_location(location: str, split: str, split_file: Path | None, columns: Columns = DETECTED) -> ImageSet | None:
    root = user_path(location)
    if location == "digits" and not root.is_dir():
        from gemd_plugin.adapters.digits import Digits

        _refuse_columns(root, columns)
        return Digits(split, split_file)
    if not location or not root.exists():
        return None
    if images := _open_packed(root, split, split_file):
        _refuse_columns(root, columns)
        return images
    if not root.is_dir():
        return _open_table(root, split, split_file, columns) if root.suffix.lower() in TABLE_SUFFIXES else None
    chain = wrappers(read_tree(root))
    for inner in chain[1:]:
        if images := _open_packed(inner.path, split, split_file):
            return images
    return _open_files(chain, split, split_file, columns)


def _open_table(table: Path, split: str, split_file: Path | None, columns: Columns) -> ImageSet:
    """A table that was given in place of its folder. One in `splits/` or the like lists the images above it."""
    top = read_tree(table.parent)
    if not (top.listing.images or top.filled) and is_container(top.name):
        top = read_tree(named_path(table).parent.parent)
    files = TableFiles(top, (), [table])
    if (labels := find_labels(files, columns, [[{table: None}]])) is None:
        raise files.faults.get(table) or DataError(f"{table} needs a column of image names and one of their classes.")
    images = open_split(labels.catalogue, [top], files, split, split_file)
    images.name = f"{dataset_name(top.path)}-{table.stem}"
    return images


def _open_files(chain: list[Folder], split: str, split_file: Path | None, columns: Columns) -> ImageSet:
    folders = read_folders(chain[-1])
    benchmarks = (read(folder) for folder in chain if not split_folders(folder) for read in _BENCHMARKS)
    benchmark = next(filter(None, benchmarks), None)
    if lists := chosen_lists(split_file):
        files = TableFiles(chain[0], folders.merged(), lists)
        table = find_labels(files, columns, files.ranks())
        if table and table.catalogue.is_split and (benchmark or columns or _overrules(table, folders, files)):
            images = open_split(table.catalogue, chain, files, split, None)
            images.split_file = str(split_file)
            return images
    files = TableFiles(chain[0], folders.merged())
    if benchmark:  # its makers' files are neither rivals nor worth a warning
        files.paths = [path for path in files.paths if not _is_makers(path)]
    table = find_labels(files, columns, files.ranks())
    if table and (columns or _overrules(table, benchmark or folders, files)):
        return open_split(table.catalogue, chain, files, split, split_file)
    if not benchmark or columns:
        _refuse_doubtful_folders(folders, chain[-1], files, columns)
        if table and folders.is_split and table.catalogue.is_split:  # as where train/ has classes, and val/ a table
            folders.extend(table.catalogue)
        warn_of_odd_folders(chain[-1])
    return open_split(benchmark or folders, chain, files, split, split_file)


def _overrules(table: LabelTable, folders: Catalogue, files: TableFiles) -> bool:
    """Whether the classes are a table's, though there are folders that could be classes."""
    standard = any(map(is_standard_list, table.catalogue.tables))
    if folders.is_benchmark:
        return standard or folders.is_divided_by(table.catalogue.parts)
    if not _are_classes(folders) or (standard and not folders.is_split):
        return True
    if table.guessed:
        return False
    if folders.is_split and set(folders.parts) < set(table.catalogue.parts):
        return True
    folder_of = folders.labels()
    label_of = {files.index.relative(file): label for file, label in table.catalogue.labels().items()}
    pairs = [(plain_name(folder_of[file]), label) for file, label in label_of.items() if file in folder_of]
    names, labels = {name for name, _ in pairs}, {label for _, label in pairs}
    if 2 * len(pairs) <= len(folder_of) or 2 * len(labels & set(map(plain_name, folders.merged()))) > len(labels):
        return False  # a few corrections, a model's answers, or an earlier sorting
    if len(set(pairs)) == len(names) and not (table.catalogue.is_split and len(labels) < len(names)):
        return False  # each folder holds one label, so the table renames or groups the classes
    warnings.warn(
        f"The classes of {files.index.top.path} are its {table.catalogue.layout}, and not its folders "
        f"({a_few(sorted(names))}). To read the folders as classes, move the table elsewhere.",
        DataWarning,
        stacklevel=2,
    )
    return True


def _is_makers(path: Path) -> bool:
    is_list = split_name(path.stem) is not None and not path.stem.startswith("images_")  # as Aircraft's own do
    return path.suffix == ".mat" or (path.suffix == ".txt" and not is_list)


def _are_classes(folders: Catalogue) -> bool:
    return sum(not is_container(name) for name in folders.merged()) > 1


def _refuse_doubtful_folders(folders: Catalogue, data: Folder, files: TableFiles, columns: Columns) -> None:
    """Where a table should have given the classes, its fault is the error, and `images` is not taken for a class."""
    nameless = all(map(is_container, folders.merged()))
    if columns or not _are_classes(folders):
        for path in files.unused(()):
            if path in files.faults and (nameless or columns or files.names_images(path)):
                raise files.faults[path]
    _refuse_columns(data.path, columns)
    if nameless and (unused := files.unused(())):
        raise DataError(
            f"{data.path} has no class folders, and {a_few(map(files.name, unused))} gives its images no classes. A "
            "table needs a column of image names and one of classes; --image-column and --label-column pick them."
        )
    if not folders.parts:
        found = "images, but no class folders" if data.listing.images else "no images"
        raise DataError(
            f"{data.path} holds {found}. Give a folder with one sub-folder per class, or with a table of labels."
        )


def _refuse_columns(location: Path, columns: Columns) -> None:
    if columns:
        raise DataError(f"{location} has no table of labels, so --image-column and --label-column cannot apply.")


def _open_packed(location: Path, split: str, split_file: Path | None) -> ImageSet | None:
    """Ready features, records and pickles, which hold their images and their split themselves."""
    if features := open_features(location, split, split_file):
        return features
    if (location / SPEC_NAME).exists():
        from gemd_plugin.adapters.meta_dataset.records import RecordSet

        refuse_split_file(location, split_file)
        return RecordSet(location, split)
    _refuse_broken_records(location)
    if (found := find_pickles(location)) is None:
        return None
    refuse_split_file(location, split_file)
    return open_pickles(location, *found, split)


def _refuse_broken_records(root: Path) -> None:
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
    if datasets := sorted({spec.parent.name for name in (SPEC_NAME, old.name) for spec in root.glob(f"[!.]*/{name}")}):
        raise DataError(
            f"{root} holds datasets of records: {', '.join(datasets)}. Give one, such as "
            f"{root / datasets[0]}, or all of them as {root / '*'}."
        )
