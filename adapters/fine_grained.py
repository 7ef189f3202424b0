"""CUB-200-2011, FGVC-Aircraft and Stanford Cars, as their authors distribute them."""

import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from gemd_plugin.adapters.catalogue import UNSPLIT, Catalogue, ClassFiles, FileSet
from gemd_plugin.adapters.tree import Folder
from gemd_plugin.data.images import load_image, read_image_file
from gemd_plugin.data.source import ImageId
from gemd_plugin.data.text import read_text
from gemd_plugin.errors import DataError
from gemd_plugin.files import digest

_CHEN_SPLIT = ("test", "train", "valid", "train")  # indexed by the class's number modulo 4
_CARS_ANNOTATIONS = {"cars_train": "devkit/cars_train_annos.mat", "cars_test": "cars_test_annos_withlabels.mat"}


Box = tuple[int, int, int, int]
"""(left, top, right, bottom), in pixels from 0. As in Pillow, right and bottom lie just outside the box."""


def read_cub(root: Folder) -> Catalogue | None:
    """Read CUB uncropped, in the 100/50/50 split of Chen et al. (2019). `root` may also be its `images` folder."""
    parent = root.folders.get("images", root)
    is_cub = len(parent.folders) == 200 or parent.path.absolute().parent.name == "CUB_200_2011"
    are_numbered = all(re.match(r"\d{3}\.", name) for name in parent.folders)  # as in 001.Black_footed_Albatross
    if not (is_cub and parent.folders and are_numbered):
        return None
    parts: dict[str, ClassFiles] = {}
    for name, folder in parent.folders.items():
        split = _CHEN_SPLIT[int(name[:3]) % 4]
        parts.setdefault(split, {})[name] = folder.images()
    layout = "CUB-200-2011"
    if "train_test_split.txt" in root.listing.others:
        layout += " without its train_test_split.txt"
    return Catalogue(parts, layout, benchmark_root=root)


class _CroppedSet(FileSet):
    def __init__(self, boxes: dict[str, Box], root: Path, split: str, files: ClassFiles, layout: str) -> None:
        super().__init__(root, split, files, layout)
        self.boxes = boxes

    def read(self, image: ImageId) -> Image.Image:
        path = self.root / self.image_name(image)
        picture = load_image(path, as_stored=True)  # boxes were drawn on the pixels as stored
        left, top, right, bottom = self.boxes.get(self.image_name(image), (0, 0, *picture.size))
        left, top = max(left, 0), max(top, 0)
        right, bottom = min(right, picture.width), min(bottom, picture.height)
        if left >= right or top >= bottom:
            raise DataError(f"The box of {path} lies outside the image. If you resized it, remove images_box.txt.")
        return picture.crop((left, top, right, bottom))

    def content_key(self, image: ImageId) -> str:
        name = self.image_name(image)
        return digest(read_image_file(self.root / name), self.boxes.get(name))


def read_aircraft(root: Folder) -> Catalogue | None:
    """Read FGVC-Aircraft as Meta-Dataset does: the variants are the classes, and images are cropped to their boxes."""
    lists = sorted(root.path.glob("images_variant_*.txt"))
    if not lists:
        return None
    variants = {f"images/{image}.jpg": variant for path in lists for image, variant in _keyed_lines(path)}
    boxes = {}
    path = root.path / "images_box.txt"
    if path.exists():
        for image, box in _keyed_lines(path):
            if not re.fullmatch(r"\d+(\s+\d+){3}", box):
                raise DataError(f"{path} gives image {image} the box {box!r}, not four whole numbers.")
            left, top, right, bottom = map(int, box.split())
            boxes[f"images/{image}.jpg"] = (left - 1, top - 1, right, bottom)  # the file counts from 1
    parts = _unsplit(root, variants.items())
    return Catalogue(parts, "FGVC-Aircraft", benchmark_root=root, make_set=partial(_CroppedSet, boxes))


def _keyed_lines(path: Path) -> list[tuple[str, str]]:
    """Cut each line into the image's number and the rest."""
    lines = [line.strip().split(maxsplit=1) for line in read_text(path).split("\n")]
    if short := [number for number, words in enumerate(lines, 1) if len(words) == 1]:
        raise DataError(f"{path}, line {short[0]}, has nothing after the image's number.")
    return [(words[0], words[1]) for words in lines if words]


def read_cars(folder: Folder) -> Catalogue | None:
    """Read Stanford Cars uncropped, from `cars_annos.mat` and `car_ims`, or from the devkit and its two folders."""
    root = folder.path
    combined = root / "cars_annos.mat"
    if not combined.exists() and not (root / _CARS_ANNOTATIONS["cars_train"]).exists():
        return None
    if combined.exists() and (root / "car_ims").is_dir():
        rows = _read_cars(combined, combined, "relative_im_path", "")
    else:
        present = {part: name for part, name in _CARS_ANNOTATIONS.items() if (root / name).exists()}
        if not present:
            raise DataError(f"{root} has cars_annos.mat but no car_ims folder. Unpack the images there.")
        names = root / "devkit" / "cars_meta.mat"
        rows = []
        for part, name in present.items():
            rows += _read_cars(root / name, names, "fname", f"{part}/")
    return Catalogue(_unsplit(folder, rows), "Stanford Cars", benchmark_root=folder)


def _read_cars(path: Path, names_path: Path, file_field: str, prefix: str) -> list[tuple[str, str]]:
    """Return (file, class name) for each image that the annotations in `path` list."""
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


def _unsplit(root: Folder, rows: Iterable[tuple[str, str]]) -> dict[str, ClassFiles]:
    """Turn (file, class name) pairs into the parts of a catalogue without a split."""
    files: ClassFiles = {}
    for file, name in sorted(set(rows)):
        files.setdefault(name, []).append(root.prefix + file)
    if not files:
        raise DataError(f"The annotations in {root.path} list no images. Download them again.")
    return {UNSPLIT: dict(sorted(files.items()))}
