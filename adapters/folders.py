"""Folders as classes, and folders as splits."""

import warnings

from gemd_plugin.adapters.catalogue import UNSPLIT, Catalogue, Classes
from gemd_plugin.adapters.names import is_container, split_name, split_of, splits_of
from gemd_plugin.adapters.table_files import TABLE_SUFFIXES
from gemd_plugin.adapters.tree import Folder
from gemd_plugin.errors import DataError, DataWarning, a_few

_MAX_WRAPPERS = 3


def wrappers(top: Folder) -> list[Folder]:
    """The top, and the folders that an archive or a download has put between it and the data, which is the last."""
    chain = [top]
    while len(chain) <= _MAX_WRAPPERS and not split_folders(folder := chain[-1]):
        inner = list((folder.folders if len(folder.folders) == 1 else folder.filled).values())
        if (processed := folder.folders.get("processed")) and split_folders(processed):  # learn2learn's CIFAR-FS
            inner = [processed]
        if len(inner) != 1 or inner[0].listing.images:
            break
        chain += inner
    return chain


def split_folders(parent: Folder) -> dict[str, Folder]:
    """Each split's folder, if `parent` has that layout. A class may be called "train" too, but holds no folders."""
    families: dict[tuple[str, ...], list[str]] = {}
    for name, folder in parent.filled.items():
        if folder.filled and (named := split_name(name)):
            families.setdefault(named.family, []).append(name)
    others = [name for name in parent.filled if not (split_name(name) or is_container(name))]
    for family in sorted(families, key=len):
        found: dict[str, Folder] = {}
        for name, split in splits_of(families[family]).items():
            if split in found:
                raise DataError(
                    f"{found[split].path} and {parent.path / name} both hold the {split} split. Remove one."
                )
            found[split] = parent.folders[name]
        rivals = others or [name for name in parent.filled if not split_name(name) and parent.folders[name].filled]
        if len(found) > 1 or (found and not family and not rivals):
            return found
    return {}


def class_folders(parent: Folder) -> Classes:
    return {name: folder.images() for name, folder in parent.filled.items()}


def read_folders(data: Folder) -> Catalogue:
    """Split folders of class folders, or class folders. A split whose images lie loose is left out."""
    if not (parents := _class_parents(data)).keys() - {UNSPLIT}:
        return Catalogue({split: class_folders(data) for split in parents}, "class folders")
    return Catalogue({split: class_folders(parent) for split, parent in parents.items()}, "split folders")


def warn_of_odd_folders(data: Folder) -> None:
    """What suggests that the folders which were read as classes are not the classes."""
    for parent in _class_parents(data).values():
        classes = parent.filled
        if empty := [name for name, own in parent.folders.items() if name not in classes and not _holds_lists(own)]:
            warnings.warn(
                f"These folders of {parent.path} hold no images and are not classes: {a_few(empty)}.",
                DataWarning,
                stacklevel=2,
            )
        groups = [folder for folder in classes.values() if len(folder.filled) > 1 and not folder.listing.images]
        if groups and 2 * len(groups) >= len(classes):
            warnings.warn(
                f"{parent.path} has two levels of folders. The upper ones ({a_few(classes)}) are read as the classes, "
                f"so {a_few(groups[0].filled)} count as one. If the lower ones are the classes, move them up.",
                DataWarning,
                stacklevel=2,
            )
        elif sum(split_of(name) is not None for name in classes) > 1 or all(map(is_container, classes)):
            warnings.warn(
                f"The folders of {parent.path} ({a_few(classes)}) are read as classes, though they are not named like "
                "classes. If they are none, sort the images into class folders or add a table of labels.",
                DataWarning,
                stacklevel=2,
            )


def _holds_lists(folder: Folder) -> bool:
    return any(name.lower().endswith(TABLE_SUFFIXES) for own in folder.below() for name in own.listing.others)


def _class_parents(data: Folder) -> dict[str, Folder]:
    parents = {}
    for split, folder in split_folders(data).items():
        while len(folder.filled) == 1 and (is_container(name := next(iter(folder.filled))) or name == folder.name):
            folder = folder.filled[name]  # as in train/images/, or in an archive's seg_train/seg_train/
        if folder.filled:
            parents[split] = folder
    return parents or ({UNSPLIT: data} if data.filled else {})
