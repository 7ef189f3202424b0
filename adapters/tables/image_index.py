"""Finding the image file that a row of a table refers to."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from gemd_plugin.adapters.names import split_in_path
from gemd_plugin.adapters.tree import Folder, absolute_path
from gemd_plugin.data.class_names import plain_name
from gemd_plugin.data.walk import is_image_name

T = TypeVar("T")

_MAX_CANDIDATES = 100  # comparing more files of one name, for every row, would take too long


def narrowed(candidates: Sequence[T], *tests: Callable[[T], object]) -> list[T]:
    """Apply each test in turn, and keep the candidates that pass it. A test that none of them passes is skipped."""
    remaining = list(candidates)
    for test in tests:
        remaining = list(filter(test, remaining)) or remaining
    return remaining


class ImageIndex:
    """Looks up images in a tree of folders, by the names that tables give them.

    A table may hold paths from another machine, bare file names, or ids without a suffix and without leading zeros.
    """

    def __init__(self, top: Folder) -> None:
        self.top = top
        self._absolute_top = absolute_path(top.path)
        self._bases_by_table: dict[Path, list[str]] = {}

    def find(self, listed: str, table: Path, label: str = "", split: str | None = None) -> list[str]:
        """Return the files that fit the name `listed`. Their paths are absolute, or start at the top of the tree.

        There is exactly one, unless the image is missing or its name is ambiguous. The place of the `table`, and the
        row's `label` and `split`, help to tell files of the same name apart.
        """
        listed = listed.replace("\\", "/")
        parts = path_parts(listed)
        if not parts:
            return []
        if os.path.isabs(listed) and os.path.isfile(listed):  # noqa: PTH113, PTH117 (Path raises on some names)
            return [listed]
        # For a/b/c.jpg, try a/b/c.jpg, b/c.jpg, <label>/c.jpg and c.jpg.
        endings = ["/".join(parts[start:]) for start in range(len(parts))]
        if label:
            endings.insert(-1, f"{label}/{parts[-1]}")
        for ending in endings:
            if file := self._file_at(ending, table):
                return [file]
        return self._search(parts, label, split, table)

    def find_folder(self, listed: str, table: Path) -> Folder | None:
        parts = path_parts(listed)
        for start in range(len(parts)):
            for base in self._bases(table):
                if folder := self._folders.get(f"{base}{'/'.join(parts[start:])}/"):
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

    def _file_at(self, ending: str, table: Path) -> str | None:
        paths = [base + ending for base in self._bases(table)]
        for path in paths:
            if path in self._files:
                return self._files[path]
        # The tree has no hidden files, and none from above its top, so look for those on the disk.
        if is_image_name(ending) and "/." in f"/{ending}":
            paths.append(os.fspath(table.absolute().parent / ending))
            return next((path for path in paths if os.path.isfile(self.top.path / path)), None)  # noqa: PTH113
        return None

    def _search(self, parts: list[str], label: str, split: str | None, table: Path) -> list[str]:
        """Search by name, ignoring case: in the listed folder if there is one, else in the class's, else everywhere."""
        *folders, name = (part.casefold() for part in parts)
        places = folders[-1:] if folders and folders[-1] in self._folder_names else [label.casefold(), ""]
        number = name.removesuffix(".0")  # as pandas writes ids in a column that has gaps
        spellings = [number, number.lstrip("0")] if number.isdigit() else [name]
        keys = [(place, spelling) for place in places for spelling in spellings]
        files = next((self._by_name[key] for key in keys if key in self._by_name), [])
        if len(files) > _MAX_CANDIDATES:
            return files[:_MAX_CANDIDATES]
        if split in self._splits and not folders:  # never take the image of another split
            files = [file for file in files if split_in_path(file.split("/")[:-1]) in (split, None)]
        if len(files) <= 1:
            return files
        longest = max(shared_folders(file, parts) for file in files)
        return narrowed(
            files,
            lambda file: shared_folders(file, parts) == longest,
            lambda file: split_in_path(file.split("/")[:-1]) == (split or None),
            lambda file: "images" in file.casefold().split("/"),
            lambda file: is_image_name(name) and file.startswith(self._bases(table)[0]),  # an id fits a mask too
        )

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
    def _by_name(self) -> dict[tuple[str, str], list[str]]:
        """The files for each (folder's name or "", file's name), in lower case. 07.jpg is also "07" and "7"."""
        index: dict[tuple[str, str], list[str]] = {}
        for folder in self.top.walk():
            places = {"", plain_name(folder.name).casefold()}
            for image in folder.listing.images:
                name = plain_name(image).casefold()
                stem = name.rpartition(".")[0]
                for spelling in {name, stem, stem.lstrip("0") if stem.isdigit() else stem}:
                    for place in places:
                        index.setdefault((place, spelling), []).append(folder.prefix + image)
        return index


def path_parts(path: str) -> list[str]:
    return [part for part in plain_name(path).replace("\\", "/").split("/") if part not in ("", ".")]


def shared_folders(file: str, listed_parts: Sequence[str]) -> int:
    """Count the folders that a file's path and a listed path have in common at their ends."""
    count = 0
    for own, listed in zip(path_parts(file)[-2::-1], listed_parts[-2::-1], strict=False):
        if own.casefold() != listed.casefold():
            break
        count += 1
    return count
