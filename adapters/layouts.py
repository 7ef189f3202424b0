"""Detecting how a dataset is laid out, and opening it with the matching reader."""

import warnings
from pathlib import Path

from gemd_plugin.adapters import fine_grained
from gemd_plugin.adapters.catalogue import Catalogue, dataset_name
from gemd_plugin.adapters.features import open_features
from gemd_plugin.adapters.folders import path_to_data, read_folders, split_folders, warn_of_odd_folders
from gemd_plugin.adapters.label_tables import LabelTable, find_labels
from gemd_plugin.adapters.meta_dataset.spec import SPEC_NAME
from gemd_plugin.adapters.names import is_generic_name, parse_split_name, plain_name
from gemd_plugin.adapters.omniglot import read_omniglot
from gemd_plugin.adapters.pickles import find_pickles, open_pickles
from gemd_plugin.adapters.selection import open_split
from gemd_plugin.adapters.splits import refuse_split_file
from gemd_plugin.adapters.table_files import TABLE_SUFFIXES, TableFiles, chosen_lists, is_standard_list
from gemd_plugin.adapters.tree import Folder, absolute_path, read_tree
from gemd_plugin.data.column_choice import DETECTED, Columns
from gemd_plugin.data.source import ImageSet
from gemd_plugin.errors import DataError, DataWarning, a_few
from gemd_plugin.files import user_path

_BENCHMARK_READERS = (read_omniglot, fine_grained.read_aircraft, fine_grained.read_cars, fine_grained.read_cub)


def open_location(location: str, split: str, split_file: Path | None, columns: Columns = DETECTED) -> ImageSet | None:
    """Open one split of a folder, a file or "digits". Return `None` if it is missing or no reader knows its type."""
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
    chain = path_to_data(read_tree(root))
    for inner in chain[1:]:
        if images := _open_packed(inner.path, split, split_file):
            return images
    return _open_image_files(chain, split, split_file, columns)


def _open_table(table: Path, split: str, split_file: Path | None, columns: Columns) -> ImageSet:
    """Open a table that the user gave in place of its folder."""
    top = read_tree(table.parent)
    if not top.has_images and is_generic_name(top.name):  # a table in `annotations/` lists the images one level up
        top = read_tree(absolute_path(table).parent.parent)
    files = TableFiles(top, class_names=(), chosen=[table])
    labels = find_labels(files, columns, [[{table: None}]])
    if labels is None:
        raise files.faults.get(table) or DataError(f"{table} needs a column of image names and a column of classes.")
    images = open_split(labels.catalogue, [top], files, split, split_file)
    images.name = f"{dataset_name(top.path)}-{table.stem}"
    return images


def _open_image_files(chain: list[Folder], split: str, split_file: Path | None, columns: Columns) -> ImageSet:
    """Take the classes from the first that applies: lists in `split_file`, a table, a known benchmark, the folders."""
    top, data = chain[0], chain[-1]
    folders = read_folders(data)
    benchmark = _read_benchmark(chain)

    if lists := chosen_lists(split_file):
        files = TableFiles(top, folders.merged(), chosen=lists)
        table = find_labels(files, columns, files.ranked_families())
        if table and table.catalogue.is_split and (benchmark or columns or _table_wins(table, folders, files)):
            images = open_split(table.catalogue, chain, files, split, None)
            images.split_file = str(split_file)
            return images

    files = TableFiles(top, folders.merged())
    if benchmark:
        files.paths = [path for path in files.paths if not _comes_with_benchmark(path)]
    table = find_labels(files, columns, files.ranked_families())
    if table and (columns or _table_wins(table, benchmark or folders, files)):
        return open_split(table.catalogue, chain, files, split, split_file)

    if not benchmark or columns:
        _refuse_doubtful_folders(folders, data, files, columns)
        if table and folders.is_split and table.catalogue.is_split:  # train/ may have class folders, and val/ a table
            folders.add_missing_splits(table.catalogue)
        warn_of_odd_folders(data)
    return open_split(benchmark or folders, chain, files, split, split_file)


def _read_benchmark(chain: list[Folder]) -> Catalogue | None:
    for folder in chain:
        if not split_folders(folder):
            for read in _BENCHMARK_READERS:
                if catalogue := read(folder):
                    return catalogue
    return None


def _comes_with_benchmark(path: Path) -> bool:
    """Whether this is one of a benchmark's annotation files, and not a table or a split that a user has added."""
    if path.suffix == ".txt":  # FGVC-Aircraft comes with images_train.txt and the like
        return parse_split_name(path.stem) is None or path.stem.startswith("images_")
    return path.suffix == ".mat"


def _table_wins(table: LabelTable, folders: Catalogue, files: TableFiles) -> bool:
    """Decide whether the classes come from a table, although there are folders that could be the classes."""
    standard = any(map(is_standard_list, table.catalogue.tables))
    if folders.is_benchmark:
        return standard or folders.is_divided_by(table.catalogue.parts)
    if not _look_like_classes(folders) or (standard and not folders.is_split):
        return True
    if table.guessed:
        return False
    if folders.is_split and set(folders.parts) < set(table.catalogue.parts):  # the table has more splits
        return True

    folder_of = folders.labels()
    label_of = {files.index.relative(file): label for file, label in table.catalogue.labels().items()}
    pairs = [(plain_name(folder_of[file]), label) for file, label in label_of.items() if file in folder_of]
    folder_names = {name for name, _ in pairs}
    labels = {label for _, label in pairs}
    covers_most_images = len(pairs) > len(folder_of) / 2
    repeats_folder_names = len(labels & set(map(plain_name, folders.merged()))) > len(labels) / 2
    if not covers_most_images or repeats_folder_names:
        return False  # the table holds a few corrections, a model's answers, or an earlier sorting
    one_label_per_folder = len(set(pairs)) == len(folder_names)
    splits_groups_of_folders = table.catalogue.is_split and len(labels) < len(folder_names)
    if one_label_per_folder and not splits_groups_of_folders:
        return False  # the table only renames or groups the classes
    warnings.warn(
        f"The classes of {files.index.top.path} come from the {table.catalogue.layout}, and not its folders "
        f"({a_few(sorted(folder_names))}). To read the folders as classes, move the table elsewhere.",
        DataWarning,
        stacklevel=2,
    )
    return True


def _look_like_classes(folders: Catalogue) -> bool:
    class_like = [name for name in folders.merged() if not is_generic_name(name)]
    return len(class_like) > 1


def _refuse_doubtful_folders(folders: Catalogue, data: Folder, files: TableFiles, columns: Columns) -> None:
    """Raise if a table should have given the classes, so that a folder such as `images` is not read as a class."""
    all_generic = all(map(is_generic_name, folders.merged()))
    if columns or not _look_like_classes(folders):
        for path in files.unused(used=()):
            if path in files.faults and (all_generic or columns or files.lists_images(path)):
                raise files.faults[path]
    _refuse_columns(data.path, columns)
    if all_generic and (tables := files.unused(used=())):
        raise DataError(
            f"{data.path} has no class folders, and {a_few(map(files.name, tables))} gives its images no classes. A "
            "table needs a column of image names and one of classes; --image-column and --label-column pick them."
        )
    if not folders.parts:
        content = "images, but no class folders" if data.listing.images else "no images"
        raise DataError(
            f"{data.path} holds {content}. Give a folder with one sub-folder per class, or with a table of labels."
        )


def _refuse_columns(location: Path, columns: Columns) -> None:
    if columns:
        raise DataError(f"{location} has no table of labels, so --image-column and --label-column cannot apply.")


def _open_packed(location: Path, split: str, split_file: Path | None) -> ImageSet | None:
    """Open a format that packs many images into one file: ready features, records or pickles."""
    if features := open_features(location, split, split_file):
        return features
    if (location / SPEC_NAME).exists():
        from gemd_plugin.adapters.meta_dataset.records import RecordSet

        refuse_split_file(location, split_file)
        return RecordSet(location, split)
    _refuse_records_without_spec(location)
    pickles = find_pickles(location)
    if pickles is None:
        return None
    refuse_split_file(location, split_file)
    dataset, files = pickles
    return open_pickles(location, dataset, files, split)


def _refuse_records_without_spec(root: Path) -> None:
    old_spec = root / "dataset_spec.pkl"
    if old_spec.exists():
        raise DataError(
            f"{old_spec} is a spec in the old pickle format, which could run code and is never read. Put the "
            f"dataset's {SPEC_NAME} beside it: Meta-Dataset's repository has them under "
            "dataset_conversion/dataset_specs."
        )
    if any(root.glob("*.tfrecords")):
        raise DataError(
            f"{root} holds records but no {SPEC_NAME}, so its conversion or copy did not finish. Repeat it."
        )
    specs_below = [*root.glob(f"[!.]*/{SPEC_NAME}"), *root.glob(f"[!.]*/{old_spec.name}")]
    datasets = sorted({spec.parent.name for spec in specs_below})
    if datasets:
        raise DataError(
            f"{root} holds datasets of records: {', '.join(datasets)}. Give one, such as "
            f"{root / datasets[0]}, or all of them as {root / '*'}."
        )
