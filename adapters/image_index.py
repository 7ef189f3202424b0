"""Finding the file that a table means."""

import os
from collections.abc import Iterator
from functools import cached_property
from itertools import takewhile
from pathlib import Path, PurePosixPath

from gemd_plugin.adapters.names import plain_name, split_in
from gemd_plugin.adapters.tree import Folder, named_path
from gemd_plugin.data.walk import is_image_name

_MOST_NAMESAKES = 100  # that are weighed against each other, for every row


class ImageIndex:
    """Tables hold another machine's paths, bare names, or ids without a suffix and without their leading zeros."""

    def __init__(self, top: Folder) -> None:
        self.top, self._absolute = top, named_path(top.path)
        self._bases: dict[Path, list[str]] = {}

    def find(self, listed: str, table: Path, label: str = "", split: str | None = None) -> list[str]:
        """The files that fit `listed` best, as paths that are absolute or lead from the top. One, if all is well."""
        listed = listed.replace("\\", "/")
        if not (parts := [part for part in plain_name(listed).split("/") if part not in ("", ".")]):
            return []
        if os.path.isabs(listed) and os.path.isfile(listed):  # noqa: PTH113, PTH117 (false for any impossible name)
            return [listed]
        bases = self.bases(table)
        for ending in _endings(parts, label):
            for base in bases:
                if file := self._files.get(base + ending):
                    return [file]
            if is_image_name(ending) and (ending[0] == "." or "/." in ending):  # outside the tree, or hidden
                for place in (*(base + ending for base in bases), os.fspath(table.absolute().parent / ending)):
                    if os.path.isfile(self.top.path / place):  # noqa: PTH113
                        return [place]
        return self._search([part.casefold() for part in parts], label.casefold(), split, bases)

    def folder(self, listed: str, table: Path) -> Folder | None:
        parts = PurePosixPath(plain_name(listed).replace("\\", "/")).parts
        places = (f"{base}{ending}/" for ending in _endings(list(parts), "") for base in self.bases(table))
        return next((self._folders[place] for place in places if place in self._folders), None)

    def home(self, table: Path) -> Folder:
        """The folder that a table lies in."""
        return self._folders.get(self.bases(table)[0], self.top)

    def relative(self, file: str) -> str:
        return file.removeprefix(f"{self._absolute.as_posix()}/")

    def bases(self, table: Path) -> list[str]:
        """Where a table's paths may begin: its folder and those above it, each with its `images`."""
        if table not in self._bases:
            parent = named_path(table).parent
            parts = parent.relative_to(self._absolute).parts if parent.is_relative_to(self._absolute) else ()
            folders = [plain_name("".join(f"{part}/" for part in parts[:end])) for end in range(len(parts), -1, -1)]
            self._bases[table] = [base for folder in folders for base in (folder, f"{folder}images/")]
        return self._bases[table]

    def _search(self, parts: list[str], label: str, split: str | None, bases: list[str]) -> list[str]:
        *listed_folders, name = parts
        parent = listed_folders[-1] if listed_folders else None
        names = (name, name.lstrip("0")) if name.isdigit() else (name,)
        parents = (parent,) if parent in self._folder_names else (label, None)
        files = next((self._by_name[key] for own in parents for n in names if (key := (own, n)) in self._by_name), [])
        if len(files) > _MOST_NAMESAKES:
            return files[:_MOST_NAMESAKES]
        if split in self._splits and not listed_folders:
            files = [file for file in files if split_in(file.split("/")[:-1]) in (split, None)]

        def nearness(file: str) -> tuple[object, ...]:
            folders = plain_name(file).casefold().split("/")[:-1]
            shared = sum(takewhile(bool, map(str.__eq__, reversed(folders), reversed(listed_folders))))
            return shared, split_in(folders) == (split or None), "images" in folders, file.startswith(bases[0])

        best = max(map(nearness, files)) if len(files) > 1 else None
        return [file for file in files if best is None or nearness(file) == best]

    @cached_property
    def _folders(self) -> dict[str, Folder]:
        return {plain_name(folder.prefix): folder for folder in self.top.below()}

    @cached_property
    def _folder_names(self) -> set[str]:
        return {plain_name(name).casefold() for folder in self.top.below() for name in folder.filled}

    @cached_property
    def _splits(self) -> set[str]:
        return {split for name in self._folder_names if (split := split_in([name]))}

    @cached_property
    def _files(self) -> dict[str, str]:
        """With the files that have no suffix, which only a table can show to be images."""
        names = {own: own.listing.images + [n for n in own.listing.others if "." not in n] for own in self.top.below()}
        return {plain_name(folder.prefix + name): folder.prefix + name for folder, own in names.items() for name in own}

    @cached_property
    def _by_name(self) -> dict[tuple[str | None, str], list[str]]:
        """(The folder's name or `None`, a name of the file) to the files, all without case."""
        index: dict[tuple[str | None, str], list[str]] = {}
        for folder in self.top.below():
            parent = plain_name(folder.name).casefold()
            for image in folder.listing.images:
                name, file = plain_name(image).casefold(), folder.prefix + image
                stem = name.rpartition(".")[0]
                for key in {name, stem, stem.lstrip("0") if stem.isdigit() else stem}:
                    index.setdefault((None, key), []).append(file)
                    index.setdefault((parent, key), []).append(file)
        return index


def _endings(parts: list[str], label: str) -> Iterator[str]:
    """The longest first, and the name in its class's folder before the bare name."""
    yield from ("/".join(parts[start:]) for start in range(len(parts) - 1))
    yield from [f"{label}/{parts[-1]}", parts[-1]] if label else parts[-1:]
