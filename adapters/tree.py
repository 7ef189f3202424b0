"""A dataset's folders, walked once."""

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
    path: Path
    listing: Listing
    folders: dict[str, "Folder"] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return named_path(self.path).name if not self.listing.parts else self.listing.parts[-1]

    @cached_property
    def prefix(self) -> str:
        """What precedes its files' names in a path from the top of the tree."""
        return "".join(f"{part}/" for part in self.listing.parts)

    @cached_property
    def filled(self) -> dict[str, "Folder"]:
        """The sub-folders that hold images, at any depth."""
        return {name: folder for name, folder in self.folders.items() if folder.listing.images or folder.filled}

    def below(self) -> Iterator["Folder"]:
        """Itself and every folder in it."""
        yield self
        for folder in self.folders.values():
            yield from folder.below()

    def images(self) -> list[str]:
        """Paths from the top of the tree. Files and sub-folders take turns by name, which episodes depend on."""
        paths = [folder.prefix + name for folder in self.below() for name in folder.listing.images]
        return sorted(paths, key=lambda path: path.split("/")) if self.filled else paths


def named_path(folder: Path) -> Path:
    """The absolute path without dots. A link keeps the name that the user gave it."""
    return Path(os.path.normpath(folder.absolute()))


def read_tree(root: Path) -> Folder:
    folders: dict[tuple[str, ...], Folder] = {}
    skipped: dict[str, list[str]] = {}
    for listing in walk(root):
        if listing.fault and not listing.parts:
            raise DataError(f"{root} {listing.fault}.")
        if listing.fault:
            skipped.setdefault(listing.fault, []).append("/".join(listing.parts))
            continue
        folders[listing.parts] = folder = Folder(root.joinpath(*listing.parts), listing)
        if listing.parts:
            folders[listing.parts[:-1]].folders[folder.name] = folder
    for fault, paths in skipped.items():
        warnings.warn(
            f"In {root}, each of these is left out, since it {fault}: {a_few(paths)}.", DataWarning, stacklevel=2
        )
    return folders[()]
