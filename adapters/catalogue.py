"""What every layout of image files is read into, and the image set of one of its splits."""

import os
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from PIL import Image

from gemd_plugin.adapters.names import SPLITS, plain_name, split_of
from gemd_plugin.adapters.splits import empty_split, filled_splits, image_splits, select_classes
from gemd_plugin.adapters.tree import Folder, named_path
from gemd_plugin.data.images import file_size, read_image_file
from gemd_plugin.data.photo import Photo
from gemd_plugin.data.source import ImageId, ImageSet
from gemd_plugin.errors import DataError, DataWarning, a_few
from gemd_plugin.files import digest

UNSPLIT = ""
Classes = dict[str, list[str]]
"""Each class's files, by paths that are absolute or lead from the top of the dataset's tree."""


class FileSet(ImageSet):
    """Image files. `files` maps each class name to paths that are absolute or below `root`."""

    def __init__(self, root: Path, split: str, files: Mapping[str, Sequence[str]], layout: str) -> None:
        self.root, self.split, self.layout = root.absolute(), split, layout
        self.name = dataset_name(root)
        self.class_names = list(files)
        self.class_sizes = [len(paths) for paths in files.values()]
        self._files = list(files.values())

    def read(self, image: ImageId) -> bytes | Image.Image:
        return read_image_file(self.path(image))

    def image_name(self, image: ImageId) -> str:
        return self._files[image.label][image.position]

    def path(self, image: ImageId) -> Path:
        return self.root / self.image_name(image)

    def photo(self, image: ImageId) -> Photo:
        return Photo(os.fspath(self.path(image)), partial(self.read, image))

    def released_fingerprint(self) -> str:
        sizes = [[file_size(self.root / path) for path in paths] for paths in self._files]
        return digest(super().released_fingerprint(), sizes)

    def fingerprint(self) -> str:
        """With every file's size, which notices nearly any replaced image without reading them all."""
        return self.released_fingerprint()


def dataset_name(root: Path) -> str:
    """The folder's name, with its parent's where that alone ("test") would say nothing."""
    absolute = named_path(root)
    return f"{absolute.parent.name}-{absolute.name}" if split_of(absolute.name) else absolute.name


@dataclass
class Catalogue:
    """Each split's classes and their files. Data without a split has the one part `UNSPLIT`.

    Attributes:
        layout: for the line that says what was read.
        tables: the files that it was read from.
        faults: what is wrong with a split. It is raised only if that split is asked for, since people often
            keep the images of one split alone.
        root: the folder of a benchmark that was recognised. A split file may replace its split.
        make: builds the image set.
    """

    parts: dict[str, Classes]
    layout: str
    tables: list[Path] = field(default_factory=list)
    faults: dict[str, DataError] = field(default_factory=dict)
    root: Folder | None = None
    make: Callable[[Path, str, Classes, str], FileSet] = FileSet

    @property
    def splits(self) -> tuple[str, ...]:
        return filled_splits(self.parts)

    @property
    def image_splits(self) -> tuple[str, ...]:
        return image_splits({split: list(map(plain_name, classes)) for split, classes in self.parts.items()})

    @property
    def is_split(self) -> bool:
        return bool(self.splits)

    @property
    def is_benchmark(self) -> bool:
        return self.root is not None

    def is_divided_by(self, splits: Mapping[str, Collection[str]]) -> bool:
        """Whether `splits` share out its classes, and not their images."""
        sizes = [len(splits[split]) for split in filled_splits(splits)]
        return bool(sizes) and max(sizes) < len(self.merged()) and not image_splits(splits)

    def extend(self, other: "Catalogue") -> None:
        """Take over those of another's splits that this one lacks."""
        if added := other.parts.keys() - self.parts.keys():
            self.parts |= {split: other.parts[split] for split in added}
            self.faults |= {split: fault for split, fault in other.faults.items() if split in added}
            self.layout, self.tables = f"{self.layout} and {other.layout}", other.tables

    def labels(self) -> dict[str, str]:
        """Each file's class."""
        return {file: name for classes in self.parts.values() for name, files in classes.items() for file in files}

    def merged(self, splits: Iterable[str] = (UNSPLIT, *SPLITS)) -> Classes:
        """The classes of several parts as one, in which a name is known in either spelling of its accents."""
        classes: Classes = {}
        spellings: dict[str, str] = {}
        for split in splits:
            if split in self.faults:
                raise self.faults[split]
            for name, files in self.parts.get(split, {}).items():
                spelling = name if split == UNSPLIT else spellings.setdefault(plain_name(name), name)
                classes.setdefault(spelling, []).extend(files)
        return {name: list(dict.fromkeys(files)) for name, files in classes.items()}

    def select(self, split: str, origin: Path) -> Classes:
        """One of its own splits, or all. Splits must hold other classes, or other images of the same classes."""
        shared = self.image_splits
        apart = {part: classes for part, classes in self.parts.items() if part not in shared[1:]}
        select_classes(apart, "all", origin, "Keep it in one place, or give one split's own folder or table.")
        if split not in (*self.splits, *self.faults, "all"):
            raise empty_split(origin, split, self.splits)
        classes = self.merged(SPLITS if split == "all" else [split])
        for part in shared[1:]:
            self._warn_of_strays(shared[0], part, origin)
        return classes

    def _warn_of_strays(self, first: str, later: str, origin: Path) -> None:
        known = set(map(plain_name, self.parts[first]))
        if new := [name for name in self.parts[later] if plain_name(name) not in known]:
            warnings.warn(
                f"In {origin}, {later} has classes that {first} lacks: {a_few(new)}.", DataWarning, stacklevel=2
            )
        seen = {file for files in self.parts[first].values() for file in files}
        if both := [file for files in self.parts[later].values() for file in files if file in seen]:
            warnings.warn(
                f"In {origin}, these images are in both {first} and {later}: {a_few(both)}.", DataWarning, stacklevel=2
            )
