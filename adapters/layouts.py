"""Telling from a folder's contents how it is laid out."""

import warnings
from contextlib import suppress
from pathlib import Path

from gemd_plugin.adapters import fine_grained
from gemd_plugin.adapters.catalogue import Catalogue, Classes, dataset_name
from gemd_plugin.adapters.features import open_features
from gemd_plugin.adapters.folders import read_folders, split_folders, warn_of_odd_folders, wrappers
from gemd_plugin.adapters.label_tables import LabelTable, find_labels, warn_of_twins
from gemd_plugin.adapters.meta_dataset.spec import SPEC_NAME
from gemd_plugin.adapters.names import is_container, plain_name, split_of
from gemd_plugin.adapters.omniglot import read_omniglot
from gemd_plugin.adapters.pickles import find_pickles, open_pickles
from gemd_plugin.adapters.split_lists import SplitLists, find_split_lists, given_split_lists
from gemd_plugin.adapters.splits import (
    find_split_file,
    refuse_split_file,
    refuse_validation,
)
from gemd_plugin.adapters.table_files import TABLE_SUFFIXES, TableFiles, chosen_lists, is_standard_list
from gemd_plugin.adapters.tree import Folder, named_path, read_tree
from gemd_plugin.data.location import DETECTED, Columns
from gemd_plugin.data.source import ImageSet
from gemd_plugin.errors import DataError, a_few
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
    images = _select(labels.catalogue, [top], files, split, split_file)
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
            images = _select(table.catalogue, chain, files, split, None)
            images.split_file = str(split_file)
            return images
    files = TableFiles(chain[0], folders.merged())
    if benchmark:  # its makers' own files are no rivals, but a published split of it is
        files.paths = [path for path in files.paths if path.suffix.lower() in (".csv", ".tsv") or split_of(path.stem)]
    table = find_labels(files, columns, files.ranks())
    if table and (columns or (table.is_list if benchmark else _overrules(table, folders, files))):
        return _select(table.catalogue, chain, files, split, split_file)
    if not benchmark or columns:
        _refuse_doubtful_folders(folders, chain[-1], files, columns)
        if table and folders.is_split and table.catalogue.is_split:  # as where train/ has classes, and val/ a table
            folders.extend(table.catalogue)
        warn_of_odd_folders(chain[-1])
    return _select(benchmark or folders, chain, files, split, split_file)


def _overrules(table: LabelTable, folders: Catalogue, files: TableFiles) -> bool:
    """Whether the classes are a table's, though there are folders that could be classes."""
    if not _are_classes(folders) or (not folders.is_split and any(map(is_standard_list, table.catalogue.tables))):
        return True
    if table.guessed:
        return False
    if folders.is_split and set(folders.parts) < set(table.catalogue.parts):
        return True
    folder_of = folders.labels()
    labelled = ((files.index.relative(file), label) for file, label in table.catalogue.labels().items())
    pairs = {(plain_name(folder_of[file]), label) for file, label in labelled if file in folder_of}
    names, labels = {name for name, _ in pairs}, {label for _, label in pairs}
    if 2 * len(labels & {plain_name(name) for name in folders.merged()}) > len(labels):
        return False  # a model's answers, or an earlier sorting
    return len(pairs) > len(names) or (table.catalogue.is_split and len(labels) < len(names))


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


def _select(catalogue: Catalogue, chain: list[Folder], files: TableFiles, split: str, given: Path | None) -> ImageSet:
    """One split, by the first of these: the given split file, the data's own, a split file or lists that are found."""
    origin, own_split = chain[0].path, catalogue.is_split and not catalogue.is_benchmark
    found = None if given else next(filter(None, (find_split_file(folder.path) for folder in chain)), None)
    lists: SplitLists | None = None
    if own_split and not catalogue.image_splits:
        refuse_split_file(origin, given)
        files.paths += [found] if found and found not in map(named_path, files.paths) else []
    elif split_file := given or found:
        lists = given_split_lists(split_file, chain[0], catalogue.merged())
    elif not own_split:
        lists = find_split_lists(files, catalogue.merged(), split)

    if lists:
        classes = lists.select(catalogue.merged(), split, origin)
    elif catalogue.is_split:
        classes = catalogue.select(split, origin)
    else:
        refuse_validation(split, origin)
        classes = catalogue.merged()

    used = [*catalogue.tables, *(lists.paths if lists else ())]
    if catalogue.tables:
        warn_of_twins(catalogue)
    if not given:
        files.warn_of(files.unused(used), catalogue.layout)
    root = _root(catalogue, chain, classes)
    if not (catalogue.is_benchmark or files.are_chosen):
        placed = lists.catalogue if lists and lists.catalogue and split != "all" else catalogue
        _warn_of_images_left_out(root, {files.index.relative(file) for file in placed.labels()})
    if any(folder.listing.links for folder in chain[0].below()):
        _warn_of_links(origin, classes)

    shortened = {name: [file.removeprefix(root.prefix) for file in own] for name, own in classes.items()}
    images = catalogue.make(root.path, split, shortened, catalogue.layout)
    images.name, images.unsplit = dataset_name(origin), not (lists or catalogue.is_split)
    images.splits, images.image_splits = (lists or catalogue).splits, (lists or catalogue).image_splits
    images.split_file = str(lists.source) if lists else None
    return images


def _root(catalogue: Catalogue, chain: list[Folder], classes: Classes) -> Folder:
    """Where images' names begin: in the innermost wrapper that holds the tables and the images."""
    if catalogue.root:
        return catalogue.root
    paths = (
        [file for files in classes.values() for file in files if not Path(file).is_absolute()]
        if catalogue.tables
        else []
    )
    for folder in reversed(chain[1:]):
        inside = all(named_path(table).is_relative_to(named_path(folder.path)) for table in catalogue.tables)
        if inside and all(file.startswith(folder.prefix) for file in paths):
            return folder
    return chain[0]


def _warn_of_images_left_out(root: Folder, placed: set[str]) -> None:
    if left := [file for file in root.images() if file not in placed]:
        count = f"{len(left):,} images are" if len(left) > 1 else "1 image is"
        names = a_few(file.removeprefix(root.prefix) for file in left)
        warnings.warn(
            f"In {root.path}, {count} in no class folder, table or list, and left out: {names}.", stacklevel=2
        )


def _warn_of_links(origin: Path, classes: Classes) -> None:
    names: dict[tuple[int, int], list[str]] = {}
    for file in (file for files in classes.values() for file in files):
        with suppress(OSError):  # a broken link fails by name when it is read
            status = (origin / file).stat()
            names.setdefault((status.st_dev, status.st_ino), []).append(file)
    if twice := [own for (_, number), own in names.items() if number and len(own) > 1]:
        warnings.warn(
            f"In {origin}, links make {len(twice):,} image(s) count more than once, such as {a_few(twice[0])}. "
            "Remove the links.",
            stacklevel=2,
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
