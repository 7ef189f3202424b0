"""From a catalogue to the image set of one split, with a warning for whatever was seen and left out."""

import warnings
from contextlib import suppress
from pathlib import Path

from gemd_plugin.adapters.catalogue import Catalogue, Classes, dataset_name
from gemd_plugin.adapters.label_tables import warn_of_odd_labels
from gemd_plugin.adapters.split_lists import SplitLists, find_split_lists, given_split_lists
from gemd_plugin.adapters.splits import find_split_file, refuse_split_file, refuse_validation
from gemd_plugin.adapters.table_files import TableFiles, is_about_splits
from gemd_plugin.adapters.tree import Folder, named_path
from gemd_plugin.data.source import ImageSet
from gemd_plugin.errors import DataWarning, a_few


def open_split(
    catalogue: Catalogue, chain: list[Folder], files: TableFiles, split: str, given: Path | None
) -> ImageSet:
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
        if lists and catalogue.is_benchmark and not catalogue.is_divided_by(lists.classes):
            lists = None

    if lists:
        classes = lists.select(catalogue.merged(), split, origin)
    elif catalogue.is_split:
        classes = catalogue.select(split, origin)
    else:
        refuse_validation(split, origin)
        classes = catalogue.merged()

    used = [*catalogue.tables, *(lists.paths if lists else ())]
    if catalogue.tables:
        warn_of_odd_labels(catalogue)
    files.warn_of([path for path in files.unused(used) if not (given and is_about_splits(path))], catalogue.layout)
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
    paths = [file for own in classes.values() for file in own if catalogue.tables and not Path(file).is_absolute()]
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
            f"In {root.path}, {count} in no class folder, table or list, and left out: {names}.",
            DataWarning,
            stacklevel=2,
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
            DataWarning,
            stacklevel=2,
        )
