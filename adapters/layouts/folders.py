"""A folder for each class: `<class>/`, `<split>/<class>/` or `<class>/<split>/`."""

import warnings

from gemd_plugin.adapters.layouts.refusals import refuse_detection_set
from gemd_plugin.adapters.layouts.table import raise_fault_of_a_table
from gemd_plugin.adapters.names import class_like, splits_of
from gemd_plugin.adapters.request import Request
from gemd_plugin.adapters.selection import open_split
from gemd_plugin.adapters.tables.files import TABLE_SUFFIXES
from gemd_plugin.adapters.tree import Folder
from gemd_plugin.data.source import ImageSet
from gemd_plugin.errors import DataWarning, a_few


def read(request: Request) -> ImageSet | None:
    if not request.path.is_dir():
        return None
    catalogue = request.folders
    if request.options.layout is None:
        refuse_detection_set(request)
        files = request.tables
        has_label_table = any(path in files.faults and files.lists_images(path) for path in files.unused())
        if not class_like(catalogue.merged()) or (has_label_table and not request.has_class_folders):
            raise_fault_of_a_table(request)
        labels = request.labels
        if labels and catalogue.is_split and labels.catalogue.is_split:  # train/ may have class folders, val/ a table
            catalogue.add_missing_splits(labels.catalogue)
    if not catalogue.parts:
        return None
    _warn_of_odd_folders(request)
    return open_split(catalogue, request)


def _warn_of_odd_folders(request: Request) -> None:
    """Warn of signs that the folders which are read as classes are not the classes that the user means."""
    in_use = {folder for classes in request.class_folders.values() for folder in classes.values()}
    for parent in request.chain[-1].walk():
        if in_use.isdisjoint(parent.folders.values()):
            continue
        others = {name: folder for name, folder in parent.folders.items() if folder not in in_use}
        if empty := [name for name, folder in others.items() if not folder.has_images and not _holds_tables(folder)]:
            _warn(f"These folders of {parent.path} hold no images, so they are not classes: {a_few(empty)}.")
        if held_out := splits_of(name for name, folder in others.items() if folder.has_images):
            _warn(
                f"In {parent.path}, {a_few(held_out)} is named like a split, so it is not read as a class. If it is "
                "one, give --layout folders."
            )
    for classes in request.class_folders.values():
        groups = [folder for folder in classes.values() if len(folder.image_folders) > 1 and not folder.listing.images]
        if groups and len(groups) >= len(classes) / 2:
            _warn(
                f"{request.path} has two levels of folders. The upper ones ({a_few(classes)}) are read as the classes, "
                f"so {a_few(groups[0].image_folders)} count as one. If the lower ones are the classes, move them up."
            )


def _holds_tables(top: Folder) -> bool:
    return any(name.lower().endswith(TABLE_SUFFIXES) for folder in top.walk() for name in folder.listing.others)


def _warn(message: str) -> None:
    warnings.warn(message, DataWarning, stacklevel=3)
