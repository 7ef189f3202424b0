"""Squares and heat on a picture, and a sheet of captioned pictures."""

import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageDraw

from gemd_plugin.errors import check_choice
from gemd_plugin.files import PathLike, atomic_path
from gemd_plugin.outputs import Kind
from gemd_plugin.printing import encodable

_SIDE = 336  # of a drawn picture, at least
_COLOURS = (
    "#ff2d2d", "#ffe119", "#00e5ff", "#3cff4b", "#ff4bf0",
    "#ffffff", "#4363ff", "#ff8c1a", "#b18cff", "#aaffc3",
)  # fmt: skip
_DPI = 100
_CAPTION, _GAP = 46, 8  # pixels
_MARK = "Drawn by gemd explain"


def _is_sheet(path: Path) -> bool:
    """By the mark in its metadata, so that no photo is ever taken for one."""
    with path.open("rb") as file:
        content = file.read(2**26)
    return bool(re.match(rb"\x89PNG|\xff\xd8|%PDF|<\?xml", content)) and _MARK.encode() in content


SHEET = Kind("a picture from gemd explain", _is_sheet)


class Panel(NamedTuple):
    picture: Image.Image
    caption: str = ""


def _enlarged(picture: Image.Image) -> Image.Image:
    side = max(_SIDE, picture.width)
    return picture.resize((side, side), Image.Resampling.BICUBIC)


def with_squares(picture: Image.Image, boxes: Sequence[Sequence[float]]) -> Image.Image:
    """An enlarged copy with each box (left, top, right, bottom, from 0 to 1) outlined in its own colour."""
    canvas = _enlarged(picture)
    pen, line = ImageDraw.Draw(canvas), canvas.width // 112
    for box, colour in zip(boxes, _COLOURS, strict=False):
        left, top, right, bottom = (round(edge * (canvas.width - 1)) for edge in box)
        pen.rectangle((left - 1, top - 1, right + 1, bottom + 1), outline="black", width=line + 2)
        pen.rectangle((left, top, right, bottom), outline=colour, width=line)
    return canvas


def with_heat(picture: Image.Image, values: np.ndarray) -> Image.Image:
    """An enlarged grey copy, coloured through purple and red to yellow, this picture's highest value."""
    canvas = _enlarged(picture)
    heat = np.asarray(Image.fromarray(values).resize(canvas.size, Image.Resampling.BICUBIC)).clip(0)
    heat = heat / (heat.max() or 1)
    colours = Image.fromarray(matplotlib.colormaps["inferno"](heat, bytes=True)[..., :3])
    opacity = Image.fromarray((255 * (0.3 + 0.4 * np.sqrt(heat))).astype(np.uint8))
    return Image.composite(colours, canvas.convert("L").convert("RGB"), opacity)


def png_bytes(*pictures: Image.Image) -> bytes:
    """Pictures of one height, side by side."""
    file = io.BytesIO()
    Image.fromarray(np.hstack([np.asarray(picture) for picture in pictures])).save(file, "PNG")
    return file.getvalue()


def check_sheet_path(path: PathLike) -> None:
    check_choice("type of picture file", Path(path).suffix.lower(), (".png", ".jpg", ".jpeg", ".pdf", ".svg"))


def save_sheet(rows: Sequence[Sequence[Panel]], path: PathLike) -> None:
    """Write rows of captioned pictures as one .png, .jpg, .pdf or .svg file."""
    check_sheet_path(path)
    step_x, step_y = _SIDE + _GAP, _SIDE + _CAPTION + _GAP
    width, height = _GAP + step_x * max(map(len, rows)), step_y * len(rows)
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "savefig.bbox": None}):
        figure = Figure(figsize=(width / _DPI, height / _DPI), facecolor="white")
        for row, panels in enumerate(rows):
            for column, (picture, caption) in enumerate(panels):
                left, bottom = _GAP + column * step_x, height - (row + 1) * step_y + _GAP
                axes = figure.add_axes((left / width, bottom / height, _SIDE / width, _SIDE / height))
                axes.imshow(picture)
                axes.set_axis_off()
                axes.set_title(_fitted(caption), fontsize=10, pad=4, color="black")
        suffix = Path(path).suffix.lower()
        mark: dict = {"pil_kwargs": {"comment": _MARK}} if suffix.startswith(".j") else {"metadata": {"Title": _MARK}}
        with atomic_path(path) as scratch:
            figure.savefig(scratch, format=suffix[1:], dpi=_DPI, **mark)


def _fitted(caption: str) -> str:
    """Two lines that fit over a picture. A file name that is not valid Unicode is shown escaped."""
    lines = encodable(caption).split("\n", 1)
    return "\n".join(line if len(line) <= 42 else f"{line[:20]}…{line[-21:]}" for line in lines).replace("\r", " ")
