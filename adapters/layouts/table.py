"""Images with a table of labels, in CSV, JSON or plain text."""

import warnings
from collections.abc import Callable
from pathlib import Path

from gemd_plugin.adapters.catalogue import dataset_name
from gemd_plugin.adapters.layouts.refusals import refuse_detection_set
from gemd_plugin.adapters.names import class_like, is_generic_name
from gemd_plugin.adapters.request import Request
from gemd_plugin.adapters.selection import open_split
from gemd_plugin.adapters.tables.files import TableFiles, chosen_lists
from gemd_plugin.adapters.tables.labels import Labels, find_labels
from gemd_plugin.data.class_names import plain_name
from gemd_plugin.data.source import ImageSet
from gemd_plugin.errors import DataError, DataWarning, a_few


def read(request: Request) -> ImageSet | None:
    """A table gives the classes if the user says so, if there are no class folders, or if it overrules them."""
    if not request.chain:
        return None
    is_told = request.is_table or request.options.layout == "table" or bool(request.options.columns)

    def decides(labels: Labels) -> bool:
        return is_told or _overrules_folders(labels, request)

    if not request.is_table and (images := open_chosen_lists(request, decides)):
        return images
    try:
        labels = request.labels
    except DataError:
        refuse_detection_set(request)
        raise
    if labels and decides(labels):
        images = open_split(labels.catalogue, request)
        if request.is_table:
            images.name = f"{dataset_name(request.chain[0].path)}-{request.path.stem}"
        return images
    if is_told:
        raise_fault_of_a_table(request)
    return None


def open_chosen_lists(request: Request, decides: Callable[[Labels], bool]) -> ImageSet | None:
    """Read the lists of `--split-file` as the table, if they hold labels too."""
    if paths := chosen_lists(request.split_file):
        files = TableFiles(request.tables.index, request.folders.merged(), chosen=paths)
        labels = find_labels(files, request.options)
        if labels and labels.catalogue.is_split and decides(labels):
            return open_split(labels.catalogue, request, files)
    return None


def raise_fault_of_a_table(request: Request) -> None:
    """Say why none of the tables gives the classes, if there is a table."""
    files = request.tables
    tables = files.paths if request.is_table else files.unused()
    for path in sorted(tables, key=lambda path: not files.lists_images(path)):
        if path in files.faults:
            raise files.faults[path]
    if tables:
        raise DataError(
            f"In {request.chain[0].path}, {a_few(map(files.name, tables))} gives its images no classes. A table needs "
            "a column of image names and one of classes; --image-column and --label-column pick them."
        )


def _overrules_folders(labels: Labels, request: Request) -> bool:
    """Class folders win, unless the table is a standard one. If another table sorts the images anew, ask."""
    folders, table, index = request.folders, labels.catalogue, request.tables.index
    folder_of = {file: plain_name(name) for file, name in folders.labels().items()}
    label_of = {index.relative(file): label for file, label in table.labels().items()}
    pairs = [(folder_of[file], label) for file, label in label_of.items() if file in folder_of]
    folder_names, label_names = {name for name, _ in pairs}, {label for _, label in pairs}
    covers_most_images = len(pairs) > len(folder_of) / 2
    has_same_classes = len(label_names & set(folder_of.values())) > min(len(label_names), len(folder_names)) / 2
    one_label_per_folder = len(set(pairs)) == len(folder_names)

    if not request.has_class_folders:  # but `raw` beside `ripe` may still be classes
        if len(folder_names) < 2 or not class_like(folder_names) or has_same_classes or labels.are_standard_lists:
            return True
    elif labels.are_standard_lists and not folders.is_split:
        if has_same_classes and "train" not in table.parts:  # a lone test.csv: the other images are for training
            table.add_rest("train", folders.merged())
        return True
    elif covers_most_images and not class_like(folder_names):  # its images lie in a folder such as `images`
        return True
    elif labels.guessed:
        return False
    elif has_same_classes or (one_label_per_folder and not (table.is_split and len(label_names) < len(folder_names))):
        return folders.is_split and set(folders.parts) < set(table.parts)  # it adds nothing, unless a split
    elif not covers_most_images:
        return False

    readings = (
        f"\n  --layout table: the {table.layout}, with {a_few(sorted(label_names))}"
        f"\n  --layout folders: its folders, with {a_few(sorted(folder_names))}"
    )
    is_standard = len(table.tables) > 1 or _has_standard_name(*table.tables)  # one in each folder is no stray file
    if not is_standard or labels.guessed:
        raise DataError(f"{request.path} can be read in two ways. Pick one (layout= in Python):{readings}")
    warnings.warn(
        f"The classes of {request.path} are the {table.layout}, and not its folders ({a_few(sorted(folder_names))}). "
        "For the folders, give --layout folders.",
        DataWarning,
        stacklevel=2,
    )
    return True


def _has_standard_name(table: Path) -> bool:
    """Whether it is named like labels.csv, _classes.csv, metadata.jsonl or train.csv."""
    return is_generic_name(table.stem) or table.stem.lower() in ("label", "ground_truth", "groundtruth")
