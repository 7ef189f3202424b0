"""CUB-200-2011, FGVC-Aircraft and Stanford Cars, as their makers distribute them."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from PIL import Image

from gemd_plugin.adapters.folders import FileSet, list_files
from gemd_plugin.adapters.splits import classes_for, select_classes
from gemd_plugin.adapters.text import read_text
from gemd_plugin.data.images import find_folders, load_image, read_image_file
from gemd_plugin.data.source import ImageId
from gemd_plugin.errors import DataError
from gemd_plugin.files import digest

_CHEN_SPLIT = ("test", "train", "valid", "train")  # by the class's number, from 001, modulo 4
_CARS_ANNOTATIONS = {"cars_train": "devkit/cars_train_annos.mat", "cars_test": "cars_test_annos_withlabels.mat"}


def cub_folders(root: Path) -> dict[str, Path]:
    """The class folders, `001.Black_footed_Albatross` and so on, if this is CUB or its `images` folder."""
    parent = root / "images" if (root / "images").is_dir() else root
    folders = {folder.name: folder for folder in find_folders(parent)}
    numbered = all(re.match(r"\d{3}\.", name) for name in folders)
    is_cub = len(folders) == 200 or parent.absolute().parent.name == "CUB_200_2011"
    return folders if numbered and is_cub else {}


def open_cub(root: Path, split: str, split_file: Path | None) -> FileSet:
    """Whole images, in the 100/50/50 split of Chen et al. (2019) unless a split file replaces it."""
    folders = cub_folders(root)
    if split_file is None:
        parts = {part: [name for name in folders if _CHEN_SPLIT[int(name[:3]) % 4] == part] for part in _CHEN_SPLIT}
        names = select_classes(parts, split, root)
    else:
        names = classes_for(list(folders), split, split_file, root)
    return FileSet(root, split, list_files(root, folders, names), split_file)


class _CroppedSet(FileSet):
    """`boxes` maps a file to (left, top, right, bottom), counted from 0 with the far edges left out."""

    boxes: dict[str, tuple[int, int, int, int]]

    def read(self, image: ImageId) -> Image.Image:
        path = self.root / self.image_name(image)
        picture = load_image(path, as_stored=True)  # boxes were drawn on the pixels as stored
        left, top, right, bottom = self.boxes.get(self.image_name(image), (0, 0, *picture.size))
        box = (max(left, 0), max(top, 0), min(right, picture.width), min(bottom, picture.height))
        if box[0] >= box[2] or box[1] >= box[3]:
            raise DataError(f"The box of {path} lies outside it. If it was resized, remove images_box.txt.")
        return picture.crop(box)

    def content_key(self, image: ImageId) -> str:
        name = self.image_name(image)
        return digest(read_image_file(self.root / name), self.boxes.get(name))


def is_aircraft(root: Path) -> bool:
    return any(root.glob("images_variant_*.txt"))


def open_aircraft(root: Path, split: str, split_file: Path | None) -> FileSet:
    """One class per variant, over all of the makers' image lists, cropped to the boxes as in Meta-Dataset."""
    lists = sorted(root.glob("images_variant_*.txt"))
    variants = {f"images/{image}.jpg": variant for path in lists for image, variant in _keyed_lines(path)}
    images = _CroppedSet(root, split, _chosen(root, variants.items(), split, split_file), split_file)
    images.unsplit, images.boxes = split_file is None, {}
    if (path := root / "images_box.txt").exists():
        for image, box in _keyed_lines(path):
            if not re.fullmatch(r"\d+(\s+\d+){3}", box):
                raise DataError(f"{path} gives image {image} the box {box!r}, not four whole numbers.")
            left, top, right, bottom = map(int, box.split())
            images.boxes[f"images/{image}.jpg"] = (left - 1, top - 1, right, bottom)
    return images


def _keyed_lines(path: Path) -> list[tuple[str, str]]:
    lines = [line.strip().split(maxsplit=1) for line in read_text(path).split("\n")]
    if short := [number for number, words in enumerate(lines, 1) if len(words) == 1]:
        raise DataError(f"{path}, line {short[0]}, has nothing after the image's number.")
    return [(words[0], words[1]) for words in lines if words]


def is_cars(root: Path) -> bool:
    return (root / "cars_annos.mat").exists() or (root / _CARS_ANNOTATIONS["cars_train"]).exists()


def open_cars(root: Path, split: str, split_file: Path | None) -> FileSet:
    """Whole images, from `cars_annos.mat` and `car_ims`, or from the devkit, `cars_train` and `cars_test`."""
    if (combined := root / "cars_annos.mat").exists() and (root / "car_ims").is_dir():
        rows = _read_cars(combined, combined, "relative_im_path", "")
    else:
        present = {folder: name for folder, name in _CARS_ANNOTATIONS.items() if (root / name).exists()}
        if not present:
            raise DataError(f"{root} has cars_annos.mat but no car_ims folder. Unpack the images there.")
        names = root / "devkit" / "cars_meta.mat"
        rows = [
            row for folder, name in present.items() for row in _read_cars(root / name, names, "fname", f"{folder}/")
        ]
    images = FileSet(root, split, _chosen(root, rows, split, split_file), split_file)
    images.unsplit = split_file is None
    return images


def _read_cars(path: Path, names_path: Path, file_field: str, prefix: str) -> list[tuple[str, str]]:
    names = dict(enumerate(_read_matlab(names_path, "class_names"), 1))
    annotations = _read_matlab(path, "annotations")
    try:
        return [(f"{prefix}{row[file_field]}", str(names[int(row["class"])])) for row in annotations]
    except (LookupError, TypeError, ValueError) as error:
        raise DataError(f"{path} does not give each image a file name and a known class ({error}).") from error


def _read_matlab(path: Path, variable: str) -> Any:
    from scipy.io import loadmat

    try:
        return loadmat(path, squeeze_me=True, variable_names=[variable])[variable].reshape(-1)
    except Exception as error:  # a damaged file can raise anything
        raise DataError(f"{path} is not a MATLAB file with {variable} ({error}). Download it again.") from error


def _chosen(root: Path, rows: Iterable[tuple[str, str]], split: str, split_file: Path | None) -> dict[str, list[str]]:
    """Rows of (file, class) to the files of each class in the split."""
    files: dict[str, list[str]] = {}
    for file, name in sorted(set(rows)):
        files.setdefault(name, []).append(file)
    if not files:
        raise DataError(f"The annotations in {root} list no images. Download them again.")
    return {name: files[name] for name in classes_for(sorted(files), split, split_file, root)}
