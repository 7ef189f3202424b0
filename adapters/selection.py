"""Turning a catalogue into the image set of one split, with a warning about everything that is left out."""

import warnings
from contextlib import suppress
from pathlib import Path

from gemd_plugin.adapters.catalogue import UNSPLIT, Catalogue, ClassFiles, dataset_name
from gemd_plugin.adapters.request import Request
from gemd_plugin.adapters.splits import find_split_file, refuse_split_file, refuse_validation
from gemd_plugin.adapters.tables.files import TableFiles, is_about_splits
from gemd_plugin.adapters.tables.split_columns import check_unused_columns
from gemd_plugin.adapters.tables.split_lists import SplitLists, find_split_lists, read_split_lists
from gemd_plugin.adapters.tree import Folder, absolute_path
from gemd_plugin.data.bad_rows import settle_bad_rows
from gemd_plugin.data.source import ImageSet
from gemd_plugin.errors import DataError, DataWarning, a_few


def open_split(catalogue: Catalogue, request: Request, chosen_lists: TableFiles | None = None) -> ImageSet:
    """Open the split of a catalogue that the request asks for.

    Args:
        chosen_lists: The lists of `--split-file`, if the catalogue itself was read from them.
    """
    chain, split, files = request.chain, request.split, chosen_lists or request.tables
    origin = chain[0].path
    catalogue.join_twins(origin)
    lists = None if chosen_lists else _lists_to_split_by(catalogue, request)
    is_unsplit = not lists and not catalogue.is_split
    if is_unsplit and request.options.split_column is None:
        for path in {*catalogue.tables, *filter(files.lists_images, files.paths)}:
            if table := files.read(path):
                check_unused_columns(table, catalogue.tables.get(path, ()))

    bad_rows = _bad_rows(catalogue, "all" if lists else split)
    if lists and lists.catalogue:
        bad_rows += _bad_rows(lists.catalogue, split if split != "all" else UNSPLIT)
    skipped_rows = settle_bad_rows(bad_rows, request.options.skip_bad_rows)
    if lists:
        classes = lists.select(catalogue.merged(), split, origin)
    elif catalogue.is_split:
        classes = catalogue.select(split, origin)
    else:
        refuse_validation(split, origin)
        classes = catalogue.merged()
    classes = {name: paths for name, paths in classes.items() if paths}
    if not classes:
        raise DataError(f"No image of {origin} is left in the {split} split. Correct its table.")
    root = _root_of_names(catalogue, chain, classes)

    _warn_of_unused_tables(files, [*catalogue.tables, *(lists.paths if lists else ())], catalogue, request)
    if not catalogue.benchmark_root and not files.are_chosen:
        in_use = lists.catalogue if lists and lists.catalogue and split != "all" else catalogue
        _warn_of_images_left_out(root, {files.index.relative(file) for file in in_use.labels()})
    if any(folder.listing.links for folder in chain[0].walk()):
        _warn_of_links(origin, classes)

    names_from_root = {name: [file.removeprefix(root.prefix) for file in classes[name]] for name in classes}
    images = catalogue.make_set(root.path, split, names_from_root, catalogue.layout)
    images.name = dataset_name(origin)
    images.unsplit, images.skipped_rows = is_unsplit, skipped_rows
    images.splits = (lists or catalogue).splits
    images.image_splits = (lists or catalogue).image_splits
    if lists or chosen_lists:
        images.split_file = str(lists.source if lists else request.split_file)
    return images


def _lists_to_split_by(catalogue: Catalogue, request: Request) -> SplitLists | None:
    """Return the split file or lists to follow, or `None` to keep the catalogue as it is.

    Data that comes split by class keeps that split, unless it is a known benchmark. Other data follows the user's
    split file, or else one that lies with it. Lists such as train.txt come last, and only for data without a split.
    """
    files, classes = request.tables, catalogue.merged()
    nearby_file = None if request.split_file else _nearby_split_file(request.chain)
    comes_split = catalogue.is_split and not catalogue.benchmark_root
    if comes_split and not catalogue.image_splits:
        refuse_split_file(request.chain[0].path, request.split_file)
        if nearby_file and nearby_file not in map(absolute_path, files.paths):
            files.paths.append(nearby_file)  # so that it is reported as unused
        return None
    if path := request.split_file or nearby_file:
        return read_split_lists(path, files.index, classes, request.options)
    if comes_split:
        return None
    lists = find_split_lists(files, classes, request.options, request.split)
    if lists and catalogue.benchmark_root and not catalogue.is_divided_by(lists.classes):
        return None
    return lists


def _bad_rows(catalogue: Catalogue, split: str) -> list[str]:
    """A row whose split is not known counts for every split."""
    return [row for part, rows in catalogue.bad_rows.items() if split in (part, "all") or not part for row in rows]


def _warn_of_unused_tables(files: TableFiles, used: list[Path], catalogue: Catalogue, request: Request) -> None:
    unused = files.unused(used)
    if request.split_file:  # the user chose a split, so the others are left out on purpose
        unused = [path for path in unused if not is_about_splits(path)]
    if not unused or (request.options.layout == "folders" and not any(map(is_about_splits, unused))):
        return
    remedy = "To use a table of labels, give it in place of the folder; to use a split's list, give --split-file."
    reason = next((str(files.faults[path]).partition("\n")[0] for path in unused if path in files.faults), remedy)
    message = f"{files.index.top.path} is read as {catalogue.layout}, without {a_few(map(files.name, unused))}."
    warnings.warn(f"{message} {reason}", DataWarning, stacklevel=2)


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
            f"In {root.path}, {count} in no class folder or usable row of a table, and left out: {a_few(left_out)}.",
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
