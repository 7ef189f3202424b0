"""The one image loader: any photo to 8-bit RGB, as a viewer would show it."""

import io
import os
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, UnidentifiedImageError

from gemd_plugin.errors import DataError
from gemd_plugin.files import PathLike

MAX_PIXELS = 120_000_000
MAX_FILE_BYTES = 512 * 2**20

# Raster formats only: Pillow would hand an EPS file, whatever its extension, to Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000", "HEIF")
# HEIC is listed although Pillow needs a plugin for it: an error serves better than photos dropped in silence.
_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
    | {".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".heic", ".heif"}
)
_SYSTEM_FOLDERS = frozenset({"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information"})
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
    source: PathLike | bytes | Image.Image, name: str | None = None, *, as_stored: bool = False
) -> Image.Image:
    """A file, its bytes or a picture, as upright 8-bit RGB with transparency laid on white.

    Errors call the image `name`, or by its path. Of an animation, the first frame is taken.
    `as_stored` ignores rotation and transparency, as Meta-Dataset's decoder does.
    """
    if isinstance(source, str | os.PathLike):
        name, source = name or os.fspath(source), read_image_file(source)
    elif not isinstance(source, bytes | Image.Image):
        raise ValueError(f"An image must be a path, bytes or a PIL image, not {type(source).__name__}.")
    name = name or "The image"
    try:
        with warnings.catch_warnings():
            # Pillow warns of odd metadata, which is harmless, and of sizes that are checked below.
            warnings.simplefilter("ignore")
            picture = _open(source) if isinstance(source, bytes) else source
            if picture.width * picture.height > MAX_PIXELS:
                raise Image.DecompressionBombError(f"it is {picture.width} x {picture.height}")
            if 0 in picture.size:
                raise ValueError("it has no pixels")
            picture.load()
            return _as_stored(picture) if as_stored else _upright_rgb(picture)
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


def is_plain_jpeg(content: bytes) -> bool:
    """Whether a file that loads is an upright RGB JPEG, which every decoder shows alike."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        picture = _open(content)
        return picture.format == "JPEG" and picture.mode == "RGB" and _turn(picture) is None


def find_images(folder: PathLike, recursive: bool = False) -> Iterator[Path]:
    """The image files in a folder, sorted by name. Hidden files and those of other kinds are skipped."""
    return _walk(Path(folder), recursive, frozenset())


def find_folders(folder: PathLike) -> list[Path]:
    """The sub-folders, sorted by name, without hidden ones and those that systems leave behind."""
    return [Path(entry.path) for entry in _visible_entries(folder) if entry.is_dir()]


def _visible_entries(folder: PathLike) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not entry.name.startswith(".") and entry.name not in _SYSTEM_FOLDERS]
    return sorted(visible, key=lambda entry: entry.name)


def _walk(folder: Path, recursive: bool, ancestors: frozenset[str]) -> Iterator[Path]:
    if (real := os.path.realpath(folder)) in ancestors:  # a link that loops
        return
    for entry in _visible_entries(folder):
        if entry.is_dir():
            if recursive:
                yield from _walk(folder / entry.name, recursive, ancestors | {real})
        elif (path := folder / entry.name).suffix.lower() in _SUFFIXES:
            yield path


def _open(content: bytes) -> Image.Image:
    Image.init()
    return Image.open(io.BytesIO(content), formats=[name for name in _FORMATS if name in Image.OPEN])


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
    else:  # 32-bit pixels have no fixed white: take the smallest usual range that holds them
        brightest = float(values.max())
        white = next((top for top in (1.0, 255.0, 65535.0) if brightest <= top), brightest)
    if isinstance(transparent := picture.info.get("transparency"), int):
        values[values == transparent] = white
    return Image.fromarray(np.rint(np.clip(values / white, 0, 1) * 255).astype(np.uint8))
