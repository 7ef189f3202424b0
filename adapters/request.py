"""`Request`: what the user has asked to open, and what the readers have found out about it so far."""

import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from gemd_plugin.adapters.arrays import ArrayFile, read_array_file
from gemd_plugin.adapters.catalogue import Catalogue
from gemd_plugin.adapters.class_folders import catalogue_of_folders, class_folders, path_to_data
from gemd_plugin.adapters.names import class_like, is_generic_name
from gemd_plugin.adapters.tables.files import TABLE_SUFFIXES, TableFiles
from gemd_plugin.adapters.tables.image_index import ImageIndex
from gemd_plugin.adapters.tables.labels import Labels, find_labels
from gemd_plugin.adapters.tree import Folder, absolute_path, read_tree
from gemd_plugin.data.read_options import ReadOptions
from gemd_plugin.data.tables import ColumnError
from gemd_plugin.data.walk import is_image_name
from gemd_plugin.errors import DataWarning


@dataclass
class Request:
    """Every reader gets the same request, so the disk is walked once and each file is read once."""

    path: Path
    split: str
    split_file: Path | None
    options: ReadOptions

    @property
    def is_table(self) -> bool:
        """Whether the user gave a table in place of its folder."""
        return self.path.suffix.lower() in TABLE_SUFFIXES and self.path.is_file()

    @cached_property
    def chain(self) -> list[Folder]:
        """The folders from the user's down to the data. For a table it is the images' folder, and else empty."""
        if self.is_table:
            return [_folder_with_images_of(self.path)]
        return path_to_data(read_tree(self.path)) if self.path.is_dir() else []

    def places(self) -> Iterator[Path]:
        """Yield the user's path, and then the folders that it only wraps."""
        yield self.path
        if self.path.is_dir():
            yield from (folder.path for folder in self.chain[1:])

    @cached_property
    def arrays(self) -> ArrayFile | None:
        is_array_file = self.path.suffix.lower() in (".npz", ".safetensors") and self.path.is_file()
        return read_array_file(self.path, self.options) if is_array_file else None

    @cached_property
    def class_folders(self) -> dict[str, dict[str, Folder]]:
        return {} if self.is_table else class_folders(self.chain[-1], every_folder=self.options.layout == "folders")

    @cached_property
    def folders(self) -> Catalogue:
        """The data as it is if its folders are the classes."""
        return catalogue_of_folders(self.class_folders, self.chain[-1])

    @property
    def has_class_folders(self) -> bool:
        names = {name for classes in self.class_folders.values() for name in classes}
        return len(class_like(names)) > 1

    @cached_property
    def tables(self) -> TableFiles:
        return TableFiles(ImageIndex(self.chain[0]), self.folders.merged(), [self.path] if self.is_table else None)

    @cached_property
    def labels(self) -> Labels | None:
        """The data as it is if its tables hold the classes."""
        try:
            return find_labels(self.tables, self.options)
        except ColumnError as rivals:
            if not self.has_class_folders or self.options.layout == "table" or self.options.columns:
                raise
            self.tables.faults |= dict.fromkeys(self.tables.unused(), rivals)  # the folders decide, with a warning
            return None


def _folder_with_images_of(table: Path) -> Folder:
    """Return the table's folder, or the one above it if the table lies in a side folder such as `annotations`."""
    own, above = read_tree(table.parent), absolute_path(table).parent.parent
    if not own.has_images and is_generic_name(own.name):
        return read_tree(above)
    files = TableFiles(ImageIndex(own), (), [table])
    content = files.read(table)
    cells = {cell.replace("\\", "/") for _, row in content.rows[:20] for cell in row[:50]} if content else set()
    images = above / "images"
    names = {path.name for path in images.iterdir()} if images.is_dir() and own.name != "images" else set()
    names |= {name.rpartition(".")[0] for name in names if is_image_name(name)}
    if not any(cell in names or (is_image_name(cell) and os.path.isfile(above / cell)) for cell in cells - {""}):  # noqa: PTH113
        return own

    found = {file: cell for cell in cells for file in files.index.find(cell, table)}
    # An id fits a mask as well as a photo, so it counts only beside the table, or in a folder named like `photos`.
    if any(is_image_name(cell) or all(map(is_generic_name, file.split("/")[:-1])) for file, cell in found.items()):
        return own
    if found:
        warnings.warn(
            f"The ids of {table} fit the images in {images}, which are read, and also files such as {min(found)}. To "
            "read those, write their folder and suffix in the table.",
            DataWarning,
            stacklevel=2,
        )
    return read_tree(above)
