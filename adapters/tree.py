"""A dataset's folders and file names in memory, so that the disk is walked only once."""

import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from gemd_plugin.data.walk import Listing, walk
from gemd_plugin.errors import DataError, DataWarning, a_few


@dataclass(eq=False)
class Folder:
    """One folder of the tree. `listing` has the names of its files, and `folders` has its sub-folders by name."""

    path: Path
    listing: Listing
    folders: dict[str, "Folder"] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.listing.parts[-1] if self.listing.parts else absolute_path(self.path).name

    @cached_property
    def prefix(self) -> str:
        """The path from the top of the tree to this folder, such as "train/cat/". It is empty for the top."""
        return "".join(f"{part}/" for part in self.listing.parts)

    @cached_property
    def image_folders(self) -> dict[str, "Folder"]:
        """The sub-folders that hold images, at any depth."""
        return {name: folder for name, folder in self.folders.items() if folder.has_images}

    @property
    def has_images(self) -> bool:
        return bool(self.listing.images or self.image_folders)

    def walk(self) -> Iterator["Folder"]:
        """Yield this folder and every folder below it."""
        yield self
        for folder in self.folders.values():
            yield from folder.walk()

    def images(self) -> list[str]:
        """Return the images in and below this folder, as paths from the top of the tree.

        Files and sub-folders are sorted together by name. Episodes depend on this order.
        """
        paths = [folder.prefix + name for folder in self.walk() for name in folder.listing.images]
        if self.image_folders:  # the files of a single folder are sorted already
            paths.sort(key=lambda path: path.split("/"))
        return paths


def absolute_path(path: Path) -> Path:
    """Return the absolute path without "." and "..". Unlike `Path.resolve`, this keeps the names of links."""
    return Path(os.path.normpath(path.absolute()))


def read_tree(root: Path) -> Folder:
    """Walk the disk from `root`. A folder below it that cannot be entered is left out, with a warning."""
    folders: dict[tuple[str, ...], Folder] = {}
    skipped: dict[str, list[str]] = {}
    for listing in walk(root):
        if listing.fault and not listing.parts:
            raise DataError(f"{root} {listing.fault}.")
        if listing.fault:
            skipped.setdefault(listing.fault, []).append("/".join(listing.parts))
            continue
        folder = Folder(root.joinpath(*listing.parts), listing)
        folders[listing.parts] = folder
        if listing.parts:
            parent = folders[listing.parts[:-1]]
            parent.folders[folder.name] = folder
    for fault, paths in skipped.items():
        warnings.warn(
            f"In {root}, each of these is left out, because it {fault}: {a_few(paths)}.", DataWarning, stacklevel=2
        )
    return folders[()]
