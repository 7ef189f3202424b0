"""A picture of a dataset: a row of images for each class."""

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
_ROWS, _MOST_CLASSES, _PER_CLASS = 12, 36, 6
_TILE, _GAP, _CAPTION = 80, 4, 20


def write_contact_sheet(sets: Sequence[ImageSet], path: PathLike) -> None:
    """Classes and images are spread evenly over each split."""
    from matplotlib.font_manager import findfont

    rows = [
        (images, label) for images in sets for label in _spread(len(images.class_names), _MOST_CLASSES // len(sets))
    ]
    width, height = _PER_CLASS * (_TILE + _GAP) + 4 * _GAP, _CAPTION + _TILE + _GAP
    sheet = Image.new("RGB", (-(-len(rows) // _ROWS) * width, min(len(rows), _ROWS) * height + _GAP), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.truetype(str(findfont("DejaVu Sans")), 13)
    for number, (images, label) in enumerate(rows):
        left, top = number // _ROWS * width + 2 * _GAP, number % _ROWS * height
        size, split = int(images.class_sizes[label]), "" if images.unsplit else f"{images.split}: "
        draw.text((left, top + _GAP), f"{split}{plain_text(images.class_names[label])[:48]} ({size:,})", "black", font)
        for column, position in enumerate(_spread(size, _PER_CLASS)):
            sheet.paste(_tile(images, ImageId(label, position)), (left + column * (_TILE + _GAP), top + _CAPTION))
    info = PngInfo()
    info.add_text("Title", _MARK)
    with atomic_path(path) as scratch:
        sheet.save(scratch, "PNG", pnginfo=info)


def _spread(count: int, most: int) -> list[int]:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()


def _tile(images: ImageSet, image: ImageId) -> Image.Image:
    try:
        return ImageOps.pad(images.load(image), (_TILE, _TILE), color="#eeeeee")
    except (DataError, ValueError):  # unreadable, or too thin to shrink: a red cross
        tile = Image.new("RGB", (_TILE, _TILE), "#eeeeee")
        ImageDraw.Draw(tile).line([0, 0, _TILE, _TILE, _TILE / 2, _TILE / 2, _TILE, 0, 0, _TILE], "red", 3)
        return tile
