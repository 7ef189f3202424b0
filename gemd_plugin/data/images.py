"""The one image loader: any photo to 8-bit RGB, as a viewer would show it."""

import io
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, UnidentifiedImageError

from gemd_plugin.errors import DataError
from gemd_plugin.files import PathLike

MAX_PIXELS = 120_000_000
MAX_FILE_BYTES = 512 * 2**20

# Raster formats only: Pillow would hand an EPS file, whatever its extension, to Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000", "HEIF")
_HEIC_BRANDS = tuple(b"ftyp" + brand for brand in (b"heic", b"heix", b"heim", b"heis", b"hevc", b"mif1", b"msf1"))
_ORIENTATION_TAG = 0x0112
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def load_image(
    source: PathLike | bytes | Image.Image,
    name: str | None = None,
    *,
    as_stored: bool = False,
    at_least: int | None = None,
) -> Image.Image:
    """A file, its bytes or a picture, as upright 8-bit RGB with transparency laid on white.

    Errors call the image `name`, or by its path. Of an animation, the first frame is taken.
    `as_stored` ignores rotation and transparency, as Meta-Dataset's decoder does. With `at_least`, a large JPEG
    is decoded faster, at a reduced size of no fewer pixels a side.
    """
    if isinstance(source, str | os.PathLike):
        name, source = name or os.fspath(source), read_image_file(source)
    elif not isinstance(source, bytes | Image.Image):
        raise ValueError(f"An image must be a path, bytes or a PIL image, not {type(source).__name__}.")
    name = name or "The image"
    try:
        picture = _open(source) if isinstance(source, bytes) else source
        if picture.width * picture.height > MAX_PIXELS:
            raise Image.DecompressionBombError(f"it is {picture.width} x {picture.height}")
        if 0 in picture.size:
            raise ValueError("it has no pixels")
        if at_least and picture is not source:
            picture.draft(None, (at_least, at_least))
        picture.load()
        return _as_stored(picture) if as_stored else _upright_rgb(picture)
    except ImportError as error:
        raise DataError(f"{name} is a HEIC photo, which needs a decoder: pip install pillow-heif") from error
    except Image.DecompressionBombError as error:
        raise DataError(
            f"{name} is too large: the limit is {MAX_PIXELS:,} pixels ({error}). Shrink or remove it."
        ) from error
    except UnidentifiedImageError as error:
        raise DataError(
            f"{name} is damaged, or not an image in a format that gemd reads (JPEG, PNG, BMP, GIF, TIFF, "
            "WebP, PNM). Convert, replace or remove it."
        ) from error
    except Exception as error:  # decoders raise nearly every kind of exception on damaged input
        raise DataError(f"{name} is damaged and cannot be decoded ({error}). Replace or remove it.") from error


def read_image_file(path: PathLike) -> bytes:
    """The bytes of an image file, once it is known to be a regular file of a sane size."""
    file = Path(path)
    try:
        if not file.is_file():
            raise DataError(f"{path} {'is not a file' if file.exists() else 'does not exist'}.")
        if file.stat().st_size > MAX_FILE_BYTES:
            raise DataError(f"{path} is too large: the limit is {MAX_FILE_BYTES >> 20} MiB. Shrink or remove it.")
        return file.read_bytes()
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from error


def file_size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from error


def is_plain_jpeg(content: bytes) -> bool:
    """Whether a file that loads is an upright RGB JPEG, which every decoder shows alike."""
    picture = _open(content)
    return picture.format == "JPEG" and picture.mode == "RGB" and _turn(picture) is None


def white_of(arrays: Iterable[Any]) -> int:
    """1 or 255. It is best decided for a whole set: alone, a dark image of 0 to 255 looks like one of 0 to 1."""
    return 255 if any(_array(array).max(initial=0) > 1.001 for array in arrays) else 1


def array_picture(content: Any, name: str, white: int | None = None) -> Image.Image:
    """An array or tensor [C, H, W], [H, W, C] or [H, W], of bytes or of values from 0 to `white`."""
    pixels, channels = _array(content), (1, 3, 4)
    if pixels.ndim == 3 and len(pixels) in channels:
        first = not isinstance(content, np.ndarray) or pixels.shape[2] not in channels
        pixels = pixels.transpose(1, 2, 0) if first else pixels
    if not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in channels)) or not pixels.size:
        raise DataError(f"{name} has shape {list(content.shape)}, not [C, H, W], [H, W, C] or [H, W].")
    if pixels.dtype != np.uint8:
        scaled = pixels.astype(np.float32) * (255 / (white or white_of([pixels])))
        if not ((scaled > -0.5) & (scaled < 255.5)).all():
            raise DataError(
                f"{name} has values from {pixels.min():.3g} to {pixels.max():.3g}, not 0 to 1 or 0 to "
                "255. Take the normalisation out of its transform: the backbone does its own."
            )
        pixels = np.rint(scaled).astype(np.uint8)
    return Image.fromarray(pixels[:, :, 0] if pixels.shape[2:] == (1,) else pixels)


def _array(image: Any) -> np.ndarray:
    if isinstance(image, np.ndarray):
        return image
    return (image.float() if image.is_floating_point() else image).numpy(force=True)


def _open(content: bytes) -> Image.Image:
    Image.init()
    try:
        return Image.open(io.BytesIO(content), formats=[name for name in _FORMATS if name in Image.OPEN])
    except UnidentifiedImageError:
        if not content.startswith(_HEIC_BRANDS, 4):
            raise
    from pillow_heif import HeifImageFile  # not registered with Pillow, which would change the whole process

    return HeifImageFile(io.BytesIO(content))


def _turn(picture: Image.Image) -> Image.Transpose | None:
    with suppress(Exception):  # broken EXIF does not spoil the pixels
        return _UPRIGHT.get(picture.getexif().get(_ORIENTATION_TAG, 1))
    return None


def _as_stored(picture: Image.Image) -> Image.Image:
    picture.info = {}
    return _rgb(picture.convert("RGB") if picture.has_transparency_data else picture)


def _upright_rgb(picture: Image.Image) -> Image.Image:
    turn, rgb = _turn(picture), _rgb(picture)
    rgb.info = {}  # or a second pass through the loader would turn it again
    return rgb if turn is None else rgb.transpose(turn)


def _rgb(picture: Image.Image) -> Image.Image:
    if picture.mode in ("I", "F") or picture.mode.startswith("I;16"):
        picture = _eight_bit(picture)
    if picture.mode == "CMYK" and (profile := picture.info.get("icc_profile")):
        with suppress(Exception):  # without a usable profile, the plain conversion below is what viewers show
            from PIL import ImageCms

            srgb = ImageCms.createProfile("sRGB")
            picture = ImageCms.profileToProfile(picture, io.BytesIO(profile), srgb, outputMode="RGB") or picture
    if picture.has_transparency_data:
        straight = picture.convert("LA") if picture.mode == "La" else picture
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), straight.convert("RGBA"))
    return picture.convert("RGB")


def _eight_bit(picture: Image.Image) -> Image.Image:
    """Deep grey scaled to 8 bits, where Pillow's own conversion would clip it to white."""
    values = np.asarray(picture).astype(np.float32)
    if not np.isfinite(values).all():
        raise ValueError("some pixels are not finite")
    if picture.mode.startswith("I;16") or picture.format in ("PNG", "PPM"):
        white = 65535.0
    else:
        white = _white_of_32_bits(values, picture.mode == "F")
    if isinstance(transparent := picture.info.get("transparency"), int):
        values[values == transparent] = white
    return Image.fromarray(np.rint(np.clip(values / white, 0, 1) * 255).astype(np.uint8))


def _white_of_32_bits(values: np.ndarray, floats: bool) -> float:
    """Such pixels have no fixed white: take the smallest usual range that holds them.

    Floats overshoot after resampling and have hot pixels, so a tenth more, and one lit pixel in 100, may be clipped.
    """
    brightest = level = float(values.max())
    if floats and brightest > 1:
        level = float(np.quantile(values[values > 0], 0.99)) / 1.1
    white = next((top for top in (1.0, 255.0, 65535.0) if level <= top), brightest)
    return brightest if floats and 1 < brightest < white / 16 else white  # which would be all but black
