"""FGVC-Aircraft (Maji et al. 2013), as Meta-Dataset reads it."""

import re
from functools import partial
from pathlib import Path

from PIL import Image

from gemd_plugin.adapters.catalogue import Catalogue, ClassFiles, FileSet
from gemd_plugin.adapters.layouts.benchmark import benchmark_reader, unsplit_parts
from gemd_plugin.adapters.tree import Folder
from gemd_plugin.data.images import load_image, read_image_file
from gemd_plugin.data.source import ImageId
from gemd_plugin.data.text import read_text
from gemd_plugin.errors import DataError
from gemd_plugin.files import digest

Box = tuple[int, int, int, int]
"""(left, top, right, bottom), in pixels from 0. As in Pillow, right and bottom lie just outside the box."""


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


@benchmark_reader
def read(root: Folder) -> Catalogue | None:
    """The variants are the classes, and images are cropped to their boxes."""
    lists = sorted(root.path.glob("images_variant_*.txt"))
    if not lists:
        return None
    variants = {f"images/{image}.jpg": variant for path in lists for image, variant in keyed_lines(path)}
    boxes = {}
    path = root.path / "images_box.txt"
    if path.exists():
        for image, box in keyed_lines(path):
            if not re.fullmatch(r"\d+(\s+\d+){3}", box):
                raise DataError(f"{path} gives image {image} the box {box!r}, not four whole numbers.")
            left, top, right, bottom = map(int, box.split())
            boxes[f"images/{image}.jpg"] = (left - 1, top - 1, right, bottom)  # the file counts from 1
    parts = unsplit_parts(root, variants.items())
    return Catalogue(parts, "FGVC-Aircraft", benchmark_root=root, make_set=partial(_CroppedSet, boxes))


def keyed_lines(path: Path) -> list[tuple[str, str]]:
    """Cut each line into the image's number and the rest."""
    lines = [line.strip().split(maxsplit=1) for line in read_text(path).split("\n")]
    if short := [number for number, words in enumerate(lines, 1) if len(words) == 1]:
        raise DataError(f"{path}, line {short[0]}, has nothing after the image's number.")
    return [(words[0], words[1]) for words in lines if words]
