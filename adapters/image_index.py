"""Finding the image file that a row of a table refers to."""

import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path, PurePosixPath

from gemd_plugin.adapters.names import plain_name, split_in_path
from gemd_plugin.adapters.tree import Folder, absolute_path
from gemd_plugin.data.walk import is_image_name

_MAX_CANDIDATES = 100  # comparing more files of one name, for every row, would take too long


class ImageIndex:
    """Looks up images in a tree of folders, by the names that tables give them.

    A table may hold paths from another machine, bare file names, or ids without a suffix and without leading zeros.
    """

    def __init__(self, top: Folder) -> None:
        self.top = top
        self._absolute_top = absolute_path(top.path)
        self._bases_by_table: dict[Path, list[str]] = {}

    def find(self, listed: str, table: Path, label: str = "", split: str | None = None) -> list[str]:
        """Return the files that best fit the name `listed`. Their paths are absolute, or start at the top of the tree.

        There is exactly one, unless the image is missing or its name is ambiguous. The place of the `table`, and the
        row's `label` and `split`, help to tell files of the same name apart.
        """
        listed = listed.replace("\\", "/")
        parts = [part for part in plain_name(listed).split("/") if part not in ("", ".")]
        if not parts:
            return []
        if os.path.isabs(listed) and os.path.isfile(listed):  # noqa: PTH113, PTH117 (Path raises on some names)
            return [listed]
        bases = self._bases(table)
        for ending in _endings(parts, label):
            for base in bases:
                if file := self._files.get(base + ending):
                    return [file]
            # The tree has no hidden files, and none from above its top, so look for those on the disk.
            if is_image_name(ending) and (ending.startswith(".") or "/." in ending):
                beside_table = os.fspath(table.absolute().parent / ending)
                for path in [*(base + ending for base in bases), beside_table]:
                    if os.path.isfile(self.top.path / path):  # noqa: PTH113
                        return [path]
        return self._search([part.casefold() for part in parts], label.casefold(), split, bases[0])

    def find_folder(self, listed: str, table: Path) -> Folder | None:
        parts = PurePosixPath(plain_name(listed).replace("\\", "/")).parts
        for ending in _endings(list(parts), ""):
            for base in self._bases(table):
                if folder := self._folders.get(f"{base}{ending}/"):
                    return folder
        return None

    def folder_of(self, table: Path) -> Folder:
        return self._folders.get(self._bases(table)[0], self.top)

    def relative(self, file: str) -> str:
        """Return the path from the top of the tree, if the file lies in the tree."""
        return file.removeprefix(f"{self._absolute_top.as_posix()}/")

    def _bases(self, table: Path) -> list[str]:
        """Return where a table's paths may start: in its folder or one above it, or in the `images` folder of these."""
        if table not in self._bases_by_table:
            parent = absolute_path(table).parent
            parts = parent.relative_to(self._absolute_top).parts if parent.is_relative_to(self._absolute_top) else ()
            bases = []
            for depth in range(len(parts), -1, -1):
                prefix = plain_name("".join(f"{part}/" for part in parts[:depth]))
                bases += [prefix, f"{prefix}images/"]
            self._bases_by_table[table] = bases
        return self._bases_by_table[table]

    def _search(self, parts: list[str], label: str, split: str | None, table_folder: str) -> list[str]:
        """Search the whole tree by name, ignoring case. Of several files, keep those whose folders fit best."""
        *listed_folders, name = parts
        files = self._files_named(name, listed_folders[-1] if listed_folders else None, label)
        if len(files) > _MAX_CANDIDATES:
            return files[:_MAX_CANDIDATES]
        if split in self._splits and not listed_folders:
            files = [file for file in files if split_in_path(file.split("/")[:-1]) in (split, None)]
        if len(files) <= 1:
            return files

        def fit(file: str) -> tuple[int, bool, bool, bool]:
            folders = plain_name(file).casefold().split("/")[:-1]
            in_split = split_in_path(folders) == (split or None)
            return _shared_ending(folders, listed_folders), in_split, "images" in folders, file.startswith(table_folder)

        best = max(map(fit, files))
        return [file for file in files if fit(file) == best]

    def _files_named(self, name: str, listed_folder: str | None, label: str) -> list[str]:
        """Look in the listed folder if the tree has one of that name. If not, look in the class's, then everywhere."""
        folders = [listed_folder] if listed_folder in self._folder_names else [label, None]
        names = [name, name.lstrip("0")] if name.isdigit() else [name]
        for folder in folders:
            for spelling in names:
                if (folder, spelling) in self._by_name:
                    return self._by_name[folder, spelling]
        return []

    @cached_property
    def _folders(self) -> dict[str, Folder]:
        return {plain_name(folder.prefix): folder for folder in self.top.walk()}

    @cached_property
    def _folder_names(self) -> set[str]:
        return {plain_name(name).casefold() for folder in self.top.walk() for name in folder.image_folders}

    @cached_property
    def _splits(self) -> set[str]:
        return {split for name in self._folder_names if (split := split_in_path([name]))}

    @cached_property
    def _files(self) -> dict[str, str]:
        """Each path by its plain spelling. Files without a suffix count too: a table may list them as images."""
        files = {}
        for folder in self.top.walk():
            without_suffix = [name for name in folder.listing.others if "." not in name]
            for name in folder.listing.images + without_suffix:
                files[plain_name(folder.prefix + name)] = folder.prefix + name
        return files

    @cached_property
    def _by_name(self) -> dict[tuple[str | None, str], list[str]]:
        """The files for each (folder's name or `None`, file's name), in lower case. 07.jpg is also "07" and "7"."""
        index: dict[tuple[str | None, str], list[str]] = {}
        for folder in self.top.walk():
            folder_name = plain_name(folder.name).casefold()
            for image in folder.listing.images:
                file = folder.prefix + image
                name = plain_name(image).casefold()
                stem = name.rpartition(".")[0]
                for spelling in {name, stem, stem.lstrip("0") if stem.isdigit() else stem}:
                    index.setdefault((None, spelling), []).append(file)
                    index.setdefault((folder_name, spelling), []).append(file)
        return index


def _endings(parts: list[str], label: str) -> Iterator[str]:
    """For a/b/c.jpg, yield a/b/c.jpg, b/c.jpg, <label>/c.jpg and c.jpg."""
    for start in range(len(parts) - 1):
        yield "/".join(parts[start:])
    if label:
        yield f"{label}/{parts[-1]}"
    if parts:
        yield parts[-1]


def _shared_ending(first: list[str], second: list[str]) -> int:
    """Count the folders that two paths have in common at their ends."""
    count = 0
    while count < min(len(first), len(second)) and first[-1 - count] == second[-1 - count]:
        count += 1
    return count
