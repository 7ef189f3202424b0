"""The two layouts that need only folders: `<class>/<images>`, and `<split>/<class>/<images>`."""

import warnings

from gemd_plugin.adapters.catalogue import UNSPLIT, Catalogue, ClassFiles
from gemd_plugin.adapters.names import is_generic_name, parse_split_name, split_of, splits_of
from gemd_plugin.adapters.table_files import TABLE_SUFFIXES
from gemd_plugin.adapters.tree import Folder
from gemd_plugin.errors import DataError, DataWarning, a_few

_MAX_WRAPPERS = 3


def path_to_data(top: Folder) -> list[Folder]:
    """Return the folders from `top` down to the one that holds the data. Archives often wrap it in a few more."""
    chain = [top]
    while len(chain) <= _MAX_WRAPPERS:
        inner = _wrapped_folder(chain[-1])
        if inner is None or inner.listing.images:  # a folder with images in it is a class
            break
        chain.append(inner)
    return chain


def _wrapped_folder(folder: Folder) -> Folder | None:
    if split_folders(folder):
        return None
    processed = folder.folders.get("processed")  # where learn2learn puts CIFAR-FS
    if processed and split_folders(processed):
        return processed
    candidates = folder.folders if len(folder.folders) == 1 else folder.image_folders
    return next(iter(candidates.values())) if len(candidates) == 1 else None


def split_folders(parent: Folder) -> dict[str, Folder]:
    """Return the folder of each split, or nothing if `parent` is not laid out in splits.

    A class may be called "train" too, so only a folder with further folders of images counts as a split.
    """
    families: dict[tuple[str, ...], list[str]] = {}
    has_other_data = False
    for name, folder in parent.image_folders.items():
        parsed = parse_split_name(name)
        if parsed is None:
            has_other_data |= bool(folder.image_folders) or not is_generic_name(name)
        elif folder.image_folders:
            families.setdefault(parsed.family, []).append(name)

    for family in sorted(families, key=len):  # `train` is preferred to `cars_train`
        folders: dict[str, Folder] = {}
        for name, split in splits_of(families[family]).items():
            if split in folders:
                raise DataError(
                    f"{folders[split].path} and {parent.path / name} both hold the {split} split. Remove one."
                )
            folders[split] = parent.folders[name]
        # A single split counts only if it has a plain name, and nothing beside it could be a class.
        if len(folders) > 1 or (folders and not family and not has_other_data):
            return folders
    return {}


def class_folders(parent: Folder) -> ClassFiles:
    return {name: folder.images() for name, folder in parent.image_folders.items()}


def read_folders(data: Folder) -> Catalogue:
    """Read class folders, with or without split folders around them. A split without class folders is left out."""
    parents = _class_parents(data)
    layout = "split folders" if parents and UNSPLIT not in parents else "class folders"
    return Catalogue({split: class_folders(parent) for split, parent in parents.items()}, layout)


def _class_parents(data: Folder) -> dict[str, Folder]:
    """Return, for each split, the folder that holds its class folders."""
    parents = {}
    for split, folder in split_folders(data).items():
        while len(folder.image_folders) == 1:  # go down into train/images/, or an archive's seg_train/seg_train/
            [inner] = folder.image_folders.values()
            if not is_generic_name(inner.name) and inner.name != folder.name:
                break
            folder = inner
        if folder.image_folders:
            parents[split] = folder
    if not parents and data.image_folders:
        return {UNSPLIT: data}
    return parents


def warn_of_odd_folders(data: Folder) -> None:
    """Warn of signs that the folders which were read as classes are not the classes that the user means."""
    for parent in _class_parents(data).values():
        classes = parent.image_folders
        empty = [name for name, folder in parent.folders.items() if name not in classes and not _holds_tables(folder)]
        if empty:
            warnings.warn(
                f"These folders of {parent.path} hold no images, so they are not classes: {a_few(empty)}.",
                DataWarning,
                stacklevel=2,
            )
        groups = [folder for folder in classes.values() if len(folder.image_folders) > 1 and not folder.listing.images]
        named_like_splits = [name for name in classes if split_of(name)]
        if groups and len(groups) >= len(classes) / 2:
            warnings.warn(
                f"{parent.path} has two levels of folders. The upper ones ({a_few(classes)}) are read as the classes, "
                f"so {a_few(groups[0].image_folders)} count as one. If the lower ones are the classes, move them up.",
                DataWarning,
                stacklevel=2,
            )
        elif len(named_like_splits) > 1 or all(map(is_generic_name, classes)):
            warnings.warn(
                f"The folders of {parent.path} ({a_few(classes)}) are read as classes, though they are not named like "
                "classes. If that is wrong, sort the images into class folders or add a table of labels.",
                DataWarning,
                stacklevel=2,
            )


def _holds_tables(top: Folder) -> bool:
    return any(name.lower().endswith(TABLE_SUFFIXES) for folder in top.walk() for name in folder.listing.others)
