"""Turning a catalogue into the image set of one split, with a warning about everything that is left out."""

import warnings
from contextlib import suppress
from pathlib import Path

from gemd_plugin.adapters.catalogue import Catalogue, ClassFiles, dataset_name
from gemd_plugin.adapters.label_tables import warn_of_odd_labels
from gemd_plugin.adapters.split_lists import SplitLists, find_split_lists, read_split_lists
from gemd_plugin.adapters.splits import find_split_file, refuse_split_file, refuse_validation
from gemd_plugin.adapters.table_files import TableFiles, is_about_splits
from gemd_plugin.adapters.tree import Folder, absolute_path
from gemd_plugin.data.source import ImageSet
from gemd_plugin.errors import DataWarning, a_few


def open_split(
    catalogue: Catalogue, chain: list[Folder], files: TableFiles, split: str, split_file: Path | None
) -> ImageSet:
    """Open one split of a catalogue. `chain` leads from the folder that the user gave to the data."""
    origin = chain[0].path
    lists = _lists_to_split_by(catalogue, chain, files, split, split_file)
    if lists:
        classes = lists.select(catalogue.merged(), split, origin)
    elif catalogue.is_split:
        classes = catalogue.select(split, origin)
    else:
        refuse_validation(split, origin)
        classes = catalogue.merged()
    root = _root_of_names(catalogue, chain, classes)

    if catalogue.tables:
        warn_of_odd_labels(catalogue)
    unused = files.unused([*catalogue.tables, *(lists.paths if lists else ())])
    if split_file:  # the user chose a split, so the others are left out on purpose
        unused = [path for path in unused if not is_about_splits(path)]
    files.warn_of_unused(unused, catalogue.layout)
    if not catalogue.is_benchmark and not files.are_chosen:
        in_use = lists.catalogue if lists and lists.catalogue and split != "all" else catalogue
        _warn_of_images_left_out(root, {files.index.relative(file) for file in in_use.labels()})
    if any(folder.listing.links for folder in chain[0].walk()):
        _warn_of_links(origin, classes)

    names_from_root = {name: [file.removeprefix(root.prefix) for file in classes[name]] for name in classes}
    images = catalogue.make_set(root.path, split, names_from_root, catalogue.layout)
    images.name = dataset_name(origin)
    images.unsplit = not lists and not catalogue.is_split
    images.splits = (lists or catalogue).splits
    images.image_splits = (lists or catalogue).image_splits
    images.split_file = str(lists.source) if lists else None
    return images


def _lists_to_split_by(
    catalogue: Catalogue, chain: list[Folder], files: TableFiles, split: str, split_file: Path | None
) -> SplitLists | None:
    """Return the split file or lists to follow, or `None` to keep the catalogue as it is.

    Data that comes split by class keeps that split, unless it is a known benchmark. Other data follows `split_file`,
    or else a split file that lies with it. Lists such as train.txt come last, and only for data without a split.
    """
    nearby_file = None if split_file else _nearby_split_file(chain)
    comes_split = catalogue.is_split and not catalogue.is_benchmark
    if comes_split and not catalogue.image_splits:
        refuse_split_file(chain[0].path, split_file)
        if nearby_file and nearby_file not in map(absolute_path, files.paths):
            files.paths.append(nearby_file)  # so that it is reported as unused
        return None
    if path := split_file or nearby_file:
        return read_split_lists(path, chain[0], catalogue.merged())
    if comes_split:
        return None
    lists = find_split_lists(files, catalogue.merged(), split)
    if lists and catalogue.is_benchmark and not catalogue.is_divided_by(lists.classes):
        return None
    return lists


def _nearby_split_file(chain: list[Folder]) -> Path | None:
    for folder in chain:
        if path := find_split_file(folder.path):
            return path
    return None


def _root_of_names(catalogue: Catalogue, chain: list[Folder], classes: ClassFiles) -> Folder:
    """Return the folder that the images' names start from: the innermost that holds all the tables and images."""
    if catalogue.benchmark_root:
        return catalogue.benchmark_root
    listed_files = []
    if catalogue.tables:  # only a table can point to images outside the innermost folder
        listed_files = [file for files in classes.values() for file in files if not Path(file).is_absolute()]
    for folder in reversed(chain[1:]):
        holds_tables = all(absolute_path(path).is_relative_to(absolute_path(folder.path)) for path in catalogue.tables)
        if holds_tables and all(file.startswith(folder.prefix) for file in listed_files):
            return folder
    return chain[0]


def _warn_of_images_left_out(root: Folder, in_use: set[str]) -> None:
    left_out = [file.removeprefix(root.prefix) for file in root.images() if file not in in_use]
    if left_out:
        count = f"{len(left_out):,} images are" if len(left_out) > 1 else "1 image is"
        warnings.warn(
            f"In {root.path}, {count} in no class folder, table or list, and left out: {a_few(left_out)}.",
            DataWarning,
            stacklevel=2,
        )


def _warn_of_links(origin: Path, classes: ClassFiles) -> None:
    names_by_inode: dict[tuple[int, int], list[str]] = {}
    for files in classes.values():
        for file in files:
            with suppress(OSError):  # a broken link gets an error with its name when it is read
                status = (origin / file).stat()
                if status.st_ino:  # some file systems report 0 for every file
                    names_by_inode.setdefault((status.st_dev, status.st_ino), []).append(file)
    repeated = [names for names in names_by_inode.values() if len(names) > 1]
    if repeated:
        warnings.warn(
            f"In {origin}, links make {len(repeated):,} image(s) count more than once, such as {a_few(repeated[0])}. "
            "Remove the links.",
            DataWarning,
            stacklevel=2,
        )
