"""Images in files, one folder per class."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from PIL import Image

from gemd_plugin.adapters.splits import by_split, classes_for, named_path, select_classes, split_of
from gemd_plugin.data.images import find_folders, find_images, load_image, read_image_file
from gemd_plugin.data.source import ImageId, ImageSet
from gemd_plugin.errors import DataError, a_few
from gemd_plugin.files import digest


class FileSet(ImageSet):
    """Image files. `files` maps each class name to paths that are absolute or below `root`."""

    def __init__(
        self, root: Path, split: str, files: Mapping[str, Sequence[str]], split_file: Path | None = None
    ) -> None:
        self.root, self.split = root.absolute(), split
        self.split_file = None if split_file is None else os.fspath(split_file)
        self.name = dataset_name(root)
        self.class_names = list(files)
        self.class_sizes = [len(paths) for paths in files.values()]
        self._files = list(files.values())

    def read(self, image: ImageId) -> bytes | Image.Image:
        return read_image_file(self.root / self.image_name(image))

    def image_name(self, image: ImageId) -> str:
        return self._files[image.label][image.position]

    def load(self, image: ImageId) -> Image.Image:
        return load_image(self.read(image), name=os.fspath(self.root / self.image_name(image)))

    def fingerprint(self) -> str:
        """With every file's size, which notices nearly any replaced image without reading them all."""
        try:
            sizes = [[(self.root / path).stat().st_size for path in paths] for paths in self._files]
        except OSError as error:
            raise DataError(f"{error.filename} cannot be read: {error.strerror}.") from error
        return digest(super().fingerprint(), sizes)


def dataset_name(root: Path) -> str:
    """The folder's name, with its parent's where that alone ("test") would say nothing."""
    absolute = named_path(root)
    return f"{absolute.parent.name}-{absolute.name}" if split_of(absolute.name) else absolute.name


def holds_images(folder: Path, recursive: bool = True) -> bool:
    return next(find_images(folder, recursive), None) is not None


def class_folders(parent: Path) -> dict[str, Path]:
    """The sub-folders that hold images, by name."""
    folders = {folder.name: folder for folder in find_folders(parent)}
    filled = {name: folder for name, folder in folders.items() if holds_images(folder)}
    if filled and (empty := [name for name in folders if name not in filled]):
        warnings.warn(f"These folders of {parent} hold no images and are not classes: {a_few(empty)}.", stacklevel=2)
    return filled


def list_files(root: Path, folders: Mapping[str, Path], names: Iterable[str]) -> dict[str, list[str]]:
    """The images of the named classes, as paths from `root`."""
    skip = len(root.parts)
    return {name: ["/".join(path.parts[skip:]) for path in find_images(folders[name], True)] for name in names}


def split_folders(root: Path) -> dict[str, Path]:
    """The train, val and test folders of `root`, if it has that layout. A class may be called "train" too."""
    folders = find_folders(root)
    named = [folder for folder in folders if split_of(folder.name) and any(map(holds_images, find_folders(folder)))]
    others = [folder for folder in folders if not split_of(folder.name)]
    return by_split(named) if len(named) > 1 or not any(map(holds_images, others)) else {}


def open_split_folders(root: Path, parts: Mapping[str, Path], split: str) -> FileSet:
    classes = {part: class_folders(folder) for part, folder in parts.items()}
    remedy = f"To use one of its folders alone, give that folder, such as {next(iter(parts.values()))}."
    names = select_classes(classes, split, root, remedy)
    folders = {name: folder for part in classes.values() for name, folder in part.items()}
    return FileSet(root, split, list_files(root, folders, names))


def open_class_folders(root: Path, split: str, split_file: Path | None) -> FileSet:
    if not (folders := class_folders(root)):
        found = "images, but no class folders" if holds_images(root) else "no images"
        raise DataError(f"{root} holds {found}. Give a folder with one sub-folder of images per class.")
    names = classes_for(list(folders), split, split_file, root)
    images = FileSet(root, split, list_files(root, folders, names), split_file)
    images.unsplit = split_file is None
    return images
