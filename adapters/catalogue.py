"""`Catalogue` lists the image files of a dataset, whatever its layout. `FileSet` serves one split of it."""

import os
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations
from pathlib import Path

from PIL import Image

from gemd_plugin.adapters.names import SPLITS, split_of
from gemd_plugin.adapters.splits import check_splits, empty_split, image_splits, nonempty_splits
from gemd_plugin.adapters.tree import Folder, absolute_path
from gemd_plugin.data.class_names import one_spelling, plain_name
from gemd_plugin.data.images import file_size, read_image_file
from gemd_plugin.data.photo import Photo
from gemd_plugin.data.source import ImageId, ImageSet
from gemd_plugin.errors import DataWarning, a_few
from gemd_plugin.files import digest

UNSPLIT = ""
ClassFiles = dict[str, list[str]]
"""The files of each class. Their paths are absolute, or start at the top of the dataset's tree."""


class FileSet(ImageSet):
    """A set of image files. `files` maps each class name to paths that are absolute or start at `root`."""

    thread_safe = True

    def __init__(self, root: Path, split: str, files: Mapping[str, Sequence[str]], layout: str) -> None:
        self.root = root.absolute()
        self.name = dataset_name(root)
        self.split, self.layout = split, layout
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
        return Photo(os.fspath(self.path(image)), partial(self.read, image), thread_safe=self.thread_safe)

    def released_fingerprint(self) -> str:
        sizes = [[file_size(self.root / path) for path in paths] for paths in self._files]
        return digest(super().released_fingerprint(), sizes)

    def fingerprint(self) -> str:
        """Cover the size of every file. That notices nearly any replaced image, without reading them all."""
        return self.released_fingerprint()


def dataset_name(root: Path) -> str:
    """Name a dataset after its folder. The folder of a split gets its parent's name too, as in "birds-test"."""
    absolute = absolute_path(root)
    return f"{absolute.parent.name}-{absolute.name}" if split_of(absolute.name) else absolute.name


@dataclass
class Catalogue:
    """The classes and files of a whole dataset.

    Attributes:
        parts: The classes of each split. Data without a split has the single part `UNSPLIT`.
        layout: A few words for the line that tells the user what was read.
        tables: The tables that the labels were read from, each with the columns that hold them.
        bad_rows: For each split, what is wrong with each row that cannot be used. It matters only when that split is
            asked for, because people often keep the images of one split only.
        benchmark_root: The folder of a known benchmark, such as CUB. A split file may replace a benchmark's split.
        make_set: Makes the image set. It takes the arguments of `FileSet`.
        splits_inside_classes: Whether the paths are `<class>/<split>/...`. Joined splits then follow the paths' order.
    """

    parts: dict[str, ClassFiles]
    layout: str
    tables: dict[Path, list[int]] = field(default_factory=dict)
    bad_rows: dict[str, list[str]] = field(default_factory=dict)
    benchmark_root: Folder | None = None
    make_set: Callable[[Path, str, ClassFiles, str], FileSet] = FileSet
    splits_inside_classes: bool = False

    @property
    def splits(self) -> tuple[str, ...]:
        return nonempty_splits(self.parts)

    @property
    def image_splits(self) -> tuple[str, ...]:
        return image_splits(self.parts)

    @property
    def is_split(self) -> bool:
        return bool(self.splits)

    def is_divided_by(self, splits: Mapping[str, Collection[str]]) -> bool:
        """Whether `splits` divides this dataset by class, and not by the images within each class."""
        sizes = [len(splits[split]) for split in nonempty_splits(splits)]
        return bool(sizes) and max(sizes) < len(self.merged()) and not image_splits(splits)

    def add_missing_splits(self, other: "Catalogue") -> None:
        if added := other.parts.keys() - self.parts.keys():
            self.parts |= {split: other.parts[split] for split in added}
            self.bad_rows |= {split: rows for split, rows in other.bad_rows.items() if split in added}
            self.layout = f"{self.layout} and {other.layout}"
            self.tables = other.tables

    def add_rest(self, split: str, classes: ClassFiles) -> None:
        """Make a split of the images of `classes` that are in no split yet, as a lone test.txt implies."""
        used = self.labels()
        rest = {name: [file for file in files if file not in used] for name, files in classes.items()}
        rest = {name: files for name, files in rest.items() if files}
        if not image_splits(self.parts | {split: rest}):  # then classes are split, and must not be shared
            listed = set(used.values())
            rest = {name: files for name, files in rest.items() if name not in listed}
        self.parts[split] = rest

    def join_twins(self, origin: Path) -> None:
        """Join the classes whose names look the same; see `one_spelling`."""
        for split, classes in self.parts.items():
            spellings = one_spelling(classes, origin)
            self.parts[split] = {}
            for name, files in classes.items():
                self.parts[split].setdefault(spellings[name], []).extend(files)

    def labels(self) -> dict[str, str]:
        """Return the class of each file."""
        labels: dict[str, str] = {}
        for classes in self.parts.values():
            for name, files in classes.items():
                labels |= dict.fromkeys(files, name)
        return labels

    def merged(self, splits: Iterable[str] = (UNSPLIT, *SPLITS)) -> ClassFiles:
        """Join the classes of several splits. Each class is spelled as in the first split that has it."""
        classes: ClassFiles = {}
        spellings: dict[str, str] = {}
        for split in splits:
            for name, files in self.parts.get(split, {}).items():
                classes.setdefault(spellings.setdefault(plain_name(name), name), []).extend(files)
        if self.splits_inside_classes:
            return {name: sorted(classes[name], key=lambda file: file.split("/")) for name in sorted(classes)}
        return {name: list(dict.fromkeys(files)) for name, files in classes.items()}

    def select(self, split: str, origin: Path) -> ClassFiles:
        """Return the classes of one split, or of "all"."""
        check_splits(self.parts, origin)
        if split not in (*self.splits, "all"):
            raise empty_split(origin, split, self.splits)
        for first, later in combinations(self.image_splits, 2):
            seen = {file for files in self.parts[first].values() for file in files}
            if both := [file for files in self.parts[later].values() for file in files if file in seen]:
                message = f"In {origin}, these images are in both {first} and {later}: {a_few(both)}."
                warnings.warn(message, DataWarning, stacklevel=2)
        return self.merged(SPLITS if split == "all" else [split])
