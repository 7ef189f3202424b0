"""What is lost when an image becomes 8-bit RGB: further pages, further bands, or the contrast of 12 bits in 16.

The image is named, and its pixels are not changed: a stored classifier has to keep its answers.
"""

import io
import warnings
from contextlib import suppress
from pathlib import PurePath

import numpy as np
from PIL import Image, TiffImagePlugin

from gemd_plugin.errors import DataWarning

_first_images: dict[tuple[PurePath, str], str] = {}


def has_sixteen_bits(picture: Image.Image) -> bool:
    """Call this before the pixels are loaded. Pillow keeps only the upper byte of 16-bit colour."""
    return picture.mode.startswith("I;16") or any(";16" in str(tile[3]) for tile in getattr(picture, "tile", ()))


def find_loss(picture: Image.Image, is_sixteen_bits: bool) -> str | None:
    """Say what the loaded picture loses, in words that continue a sentence that begins with its name."""
    with suppress(Exception):  # the first page is still usable if the list of pages is broken
        if picture.format in ("TIFF", "GIF", "PNG", "WEBP") and getattr(picture, "is_animated", False):
            pages = (
                f"{picture.n_frames} pages" if isinstance(picture, TiffImagePlugin.TiffImageFile) else "several frames"
            )
            return f"has {pages}, and only the first is read. Save the one that you mean alone."
    if picture.mode in ("I", "F"):
        values = np.asarray(picture)
        if (values < -0.05 * np.abs(values).max()).mean() > 0.01:
            return "has negative values, which are read as black. Scale its values to 0 to 1."
        is_sixteen_bits = is_sixteen_bits or (picture.mode == "I" and values.max() > 255)
    if isinstance(picture, TiffImagePlugin.TiffImageFile):
        bands = picture.tag_v2.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
        if bands > len(set(picture.getbands()) - {"X"}):
            return f"has {bands} bands, and only the first ones are read. Save those that you mean as RGB."
    if is_sixteen_bits and picture.format != "BMP":  # in a BMP, all three colours share the 16 bits
        values = np.asarray(picture)
        colours = values[..., :3] if values.ndim == 3 else values
        white = 255 if values.dtype == np.uint8 else 65535
        if 0 < colours.max() <= white / 4:
            return "uses at most 14 of its 16 bits, so it is read almost black. Scale its values up to 65,535."
    return None


def unreadable_bands(content: bytes) -> str | None:
    """Describe the bands of a TIFF that Pillow does not open, such as "13 bands of 16 bits"."""
    with suppress(Exception):  # any other file fails here, and counts as damaged
        is_big = content[2] == 43
        tags = TiffImagePlugin.ImageFileDirectory_v2(content[: 16 if is_big else 8])
        file = io.BytesIO(content)
        file.seek(tags.next)
        tags.load(file)
        if (bands := tags[TiffImagePlugin.SAMPLESPERPIXEL]) > 1:
            return f"{bands} bands of {tags[TiffImagePlugin.BITSPERSAMPLE][0]} bits"
    return None


def warn_of_loss(name: str, loss: str) -> None:
    """All such images of a folder get the same message, which names the first. Python then shows it only once."""
    path = PurePath(name)
    first = _first_images.setdefault((path.parent, loss), name) if len(path.parts) > 1 else name
    warnings.warn(f"{first} {loss} `gemd data` lists all such images.", DataWarning, stacklevel=3)
