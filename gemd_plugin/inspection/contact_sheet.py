"""A picture of a dataset: a row of images for each class."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps
from PIL.PngImagePlugin import PngInfo

from gemd_plugin.data.source import ImageId, ImageSet
from gemd_plugin.errors import DataError
from gemd_plugin.files import PathLike, atomic_path
from gemd_plugin.outputs import Kind, starts_like
from gemd_plugin.printing import plain_text

_MARK = "gemd contact sheet"
CONTACT_SHEET = Kind("a contact sheet", starts_like(rb"\x89PNG.{,200}" + _MARK.encode()))
_MAX_CLASSES = 36
_CLASSES_PER_COLUMN = 12
_IMAGES_PER_CLASS = 6
_TILE, _GAP, _CAPTION = 80, 4, 20  # pixels
_ROW_WIDTH = _IMAGES_PER_CLASS * (_TILE + _GAP) + 4 * _GAP
_ROW_HEIGHT = _CAPTION + _TILE + _GAP


def write_contact_sheet(sets: Sequence[ImageSet], path: PathLike) -> None:
    """Write a PNG that shows a sample of each split's classes, and a sample of the images of each."""
    from matplotlib.font_manager import findfont

    per_set = _MAX_CLASSES // len(sets)
    classes = [(images, label) for images in sets for label in _spread(len(images.class_names), per_set)]
    width = math.ceil(len(classes) / _CLASSES_PER_COLUMN) * _ROW_WIDTH
    height = min(len(classes), _CLASSES_PER_COLUMN) * _ROW_HEIGHT + _GAP
    sheet = Image.new("RGB", (width, height), "white")
    draw = ImageDraw.Draw(sheet)
    font = ImageFont.truetype(str(findfont("DejaVu Sans")), 13)
    for index, (images, label) in enumerate(classes):
        column, row = divmod(index, _CLASSES_PER_COLUMN)
        left, top = column * _ROW_WIDTH + 2 * _GAP, row * _ROW_HEIGHT
        size = int(images.class_sizes[label])
        split = "" if images.unsplit else f"{images.split}: "
        draw.text((left, top + _GAP), f"{split}{plain_text(images.class_names[label])[:48]} ({size:,})", "black", font)
        for slot, position in enumerate(_spread(size, _IMAGES_PER_CLASS)):
            sheet.paste(_tile(images, ImageId(label, position)), (left + slot * (_TILE + _GAP), top + _CAPTION))
    info = PngInfo()
    info.add_text("Title", _MARK)
    with atomic_path(path) as scratch:
        sheet.save(scratch, "PNG", pnginfo=info)


def _spread(count: int, most: int) -> list[int]:
    """Choose at most `most` evenly spaced indices below `count`."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()


def _tile(images: ImageSet, image: ImageId) -> Image.Image:
    try:
        return ImageOps.pad(images.load(image), (_TILE, _TILE), color="#eeeeee")
    except (DataError, ValueError):  # a red cross stands for an image that is unreadable or too thin to shrink
        tile = Image.new("RGB", (_TILE, _TILE), "#eeeeee")
        ImageDraw.Draw(tile).line([0, 0, _TILE, _TILE, _TILE / 2, _TILE / 2, _TILE, 0, 0, _TILE], "red", 3)
        return tile
