"""Drawing squares and heat on a picture, and saving rows of captioned pictures as one file, called a sheet."""

import io
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageDraw

from gemd_plugin.errors import check_choice
from gemd_plugin.files import PathLike, atomic_path
from gemd_plugin.outputs import figure_kind
from gemd_plugin.printing import encodable

_SIDE = 336  # smaller pictures are enlarged to this many pixels
_COLOURS = (
    "#ff2d2d", "#ffe119", "#00e5ff", "#3cff4b", "#ff4bf0",
    "#ffffff", "#4363ff", "#ff8c1a", "#b18cff", "#aaffc3",
)  # fmt: skip
_DPI = 100
_CAPTION_HEIGHT, _GAP = 46, 8  # in pixels
_CAPTION_LENGTH = 42  # the characters that fit into one line over a picture
_MARK = "Drawn by gemd explain"


def _is_first_release_sheet(content: bytes) -> bool:
    """Recognise it by its size. It was a grid of panels of 344 x 390 pixels and a margin of 8, at 100 dpi."""
    if not content.startswith(b"\xff\xd8") and b"Matplotlib v" not in content:  # matplotlib does not sign a JPEG
        return False
    size = _size_at_100_dpi(content)
    if size is None:
        return False
    width, height = size
    return (width - 8) % 344 in (0, 343) and height % 390 in (0, 389)  # matplotlib may round a pixel down


def _size_at_100_dpi(content: bytes) -> tuple[int, int] | None:
    """Return the pixels of a PDF or SVG, or of a PNG or JPEG that states this resolution."""
    if content.startswith((b"%PDF", b"<?xml")):
        points = re.search(rb'(?:/MediaBox \[ |viewBox=")0 0 (\d+\.?\d*) (\d+\.?\d*)', content)
        return (round(float(points[1]) / 0.72), round(float(points[2]) / 0.72)) if points else None
    with suppress(OSError, Image.DecompressionBombError), Image.open(io.BytesIO(content)) as picture:
        if round(picture.info.get("dpi", [0])[0]) == 100 and "exif" not in picture.info:
            return picture.size
    return None


SHEET = figure_kind("a picture from gemd explain", _MARK, _is_first_release_sheet)


class Panel(NamedTuple):
    picture: Image.Image
    caption: str = ""


def _enlarged(picture: Image.Image) -> Image.Image:
    side = max(_SIDE, picture.width)
    return picture.resize((side, side), Image.Resampling.BICUBIC)


def with_squares(picture: Image.Image, boxes: Sequence[Sequence[float]]) -> Image.Image:
    """Return an enlarged copy, with a coloured frame around each box: (left, top, right, bottom), from 0 to 1."""
    canvas = _enlarged(picture)
    pen = ImageDraw.Draw(canvas)
    thickness = 3 * canvas.width // _SIDE
    for box, colour in zip(boxes, _COLOURS, strict=False):
        left, top, right, bottom = (round(edge * (canvas.width - 1)) for edge in box)
        pen.rectangle((left - 1, top - 1, right + 1, bottom + 1), outline="black", width=thickness + 2)
        pen.rectangle((left, top, right, bottom), outline=colour, width=thickness)
    return canvas


def with_heat(picture: Image.Image, values: np.ndarray) -> Image.Image:
    """Return an enlarged grey copy, coloured by the positive `values` [H, W]. The highest value is yellow."""
    canvas = _enlarged(picture)
    heat = np.asarray(Image.fromarray(values).resize(canvas.size, Image.Resampling.BICUBIC)).clip(0)
    if heat.max() > 0:
        heat = heat / heat.max()
    colours = Image.fromarray(matplotlib.colormaps["inferno"](heat, bytes=True)[..., :3])
    opacity = Image.fromarray((255 * (0.3 + 0.4 * np.sqrt(heat))).astype(np.uint8))
    return Image.composite(colours, canvas.convert("L").convert("RGB"), opacity)


def png_bytes(*pictures: Image.Image) -> bytes:
    """Encode pictures of the same height as one PNG file, side by side."""
    file = io.BytesIO()
    Image.fromarray(np.hstack([np.asarray(picture) for picture in pictures])).save(file, "PNG")
    return file.getvalue()


def check_sheet_path(path: PathLike) -> None:
    check_choice("type of picture file", Path(path).suffix.lower(), (".png", ".jpg", ".jpeg", ".pdf", ".svg"))


def save_sheet(rows: Sequence[Sequence[Panel]], path: PathLike) -> None:
    """Write rows of captioned pictures as one .png, .jpg, .pdf or .svg file."""
    check_sheet_path(path)
    suffix = Path(path).suffix.lower()
    mark: dict[str, Any] = {"metadata": {"Title": _MARK}}
    if suffix in (".jpg", ".jpeg"):  # matplotlib writes no metadata into these
        mark = {"pil_kwargs": {"comment": _MARK}}
    # Captions hold file names, which must not be read as TeX. A user's matplotlibrc must not crop the sheet.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "savefig.bbox": None}):
        figure = _laid_out(rows)
        with atomic_path(path) as scratch:
            figure.savefig(scratch, format=suffix[1:], dpi=_DPI, **mark)


def _laid_out(rows: Sequence[Sequence[Panel]]) -> Figure:
    column_width = _SIDE + _GAP
    row_height = _SIDE + _CAPTION_HEIGHT + _GAP
    width = _GAP + column_width * max(len(panels) for panels in rows)
    height = row_height * len(rows)
    figure = Figure(figsize=(width / _DPI, height / _DPI), facecolor="white")
    for row, panels in enumerate(rows):
        for column, (picture, caption) in enumerate(panels):
            left = _GAP + column * column_width
            bottom = height - (row + 1) * row_height + _GAP
            axes = figure.add_axes((left / width, bottom / height, _SIDE / width, _SIDE / height))
            axes.imshow(picture)
            axes.set_axis_off()
            axes.set_title(_shortened(caption), fontsize=10, pad=4, color="black")
    return figure


def _shortened(caption: str) -> str:
    """Cut the middle out of a line that is too long. A file name that is not valid Unicode is shown escaped."""
    half = _CAPTION_LENGTH // 2
    lines = encodable(caption).replace("\r", " ").split("\n", 1)
    return "\n".join(line if len(line) <= _CAPTION_LENGTH else f"{line[: half - 1]}…{line[-half:]}" for line in lines)
