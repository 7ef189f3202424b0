"""The image loader. It turns any photo into 8-bit RGB, as a viewer would show it."""

import io
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, UnidentifiedImageError

from gemd_plugin.data.losses import find_loss, has_sixteen_bits, unreadable_bands, warn_of_loss
from gemd_plugin.errors import DataError
from gemd_plugin.files import PathLike

MAX_PIXELS = 120_000_000
MAX_FILE_BYTES = 512 * 2**20

# Raster formats only: Pillow would hand an EPS file, whatever its extension, to Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000", "HEIF")
_HEIC_BRANDS = tuple(b"ftyp" + brand for brand in (b"heic", b"heix", b"heim", b"heis", b"hevc", b"mif1", b"msf1"))
_CHANNEL_COUNTS = (1, 3, 4)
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
    on_loss: Callable[[str, str], object] = warn_of_loss,
) -> Image.Image:
    """Load a picture as upright 8-bit RGB, with a white background where it is transparent.

    Args:
        source: A path, the bytes of a file, or a picture. Of an animation, the first frame is used.
        name: What error messages call the image. The default is its path.
        as_stored: Whether to ignore rotation and transparency, as Meta-Dataset's decoder does.
        at_least: If set, a large JPEG is decoded faster at a reduced size, with at least this many pixels a side.
        on_loss: Is called with the name and the end of a sentence, if 8-bit RGB cannot show the image faithfully.
    """
    if isinstance(source, str | os.PathLike):
        name = name or os.fspath(source)
        source = read_image_file(source)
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
        is_deep = has_sixteen_bits(picture)  # Pillow forgets this when it loads the pixels
        picture.load()
        loss = find_loss(picture, is_deep)
        rgb = _as_stored(picture) if as_stored else _upright_rgb(picture)
    except ImportError as error:
        raise DataError(f"{name} is a HEIC photo, which needs a decoder: pip install pillow-heif") from error
    except Image.DecompressionBombError as error:
        raise DataError(
            f"{name} is too large: the limit is {MAX_PIXELS:,} pixels ({error}). Shrink or remove it."
        ) from error
    except UnidentifiedImageError as error:
        if isinstance(source, bytes) and (bands := unreadable_bands(source)):
            raise DataError(f"{name} has {bands}, which gemd cannot read. Save three of them as 8-bit RGB.") from error
        raise DataError(
            f"{name} is damaged, or not an image in a format that gemd reads (JPEG, PNG, BMP, GIF, TIFF, "
            "WebP, PNM). Convert, replace or remove it."
        ) from error
    except Exception as error:  # decoders raise nearly every kind of exception on damaged input
        raise DataError(f"{name} is damaged and cannot be decoded ({error}). Replace or remove it.") from error
    if loss:
        on_loss(name, loss)
    return rgb


def read_image_file(path: PathLike) -> bytes:
    """Return the bytes of an image file, after checking that it is a regular file and not too large."""
    file = Path(path)
    try:
        if not file.is_file():
            raise DataError(f"{path} {'is not a file' if file.exists() else 'does not exist'}.")
        if file.stat().st_size > MAX_FILE_BYTES:
            raise DataError(f"{path} is too large: the limit is {MAX_FILE_BYTES >> 20} MiB. Shrink or remove it.")
        return file.read_bytes()
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from error


def file_size(path: Path) -> int | None:
    """Return the size for a fingerprint, or `None` for a file such as a broken link, which may never be needed."""
    try:
        return path.stat().st_size
    except OSError:
        return None


def is_plain_jpeg(content: bytes) -> bool:
    """Whether a valid image file is an upright RGB JPEG, which looks the same with every decoder."""
    picture = _open(content)
    return picture.format == "JPEG" and picture.mode == "RGB" and _exif_turn(picture) is None


def is_image_file(content: bytes) -> bool:
    """Whether these bytes begin as an image does. No pixels are decoded."""
    try:
        _open(content)
    except Exception as error:  # as in `load_image`
        return isinstance(error, ImportError | Image.DecompressionBombError)
    return True


def white_of(arrays: Iterable[Any]) -> int:
    """Guess whether white is 1 or 255 in these arrays.

    Pass many images if possible: a single dark image on the scale to 255 looks like one on the scale to 1.
    """
    return 255 if any(_as_numpy(array).max(initial=0) > 1.001 for array in arrays) else 1


def array_picture(content: Any, name: str, white: int | None = None) -> Image.Image:
    """Make a picture of an array or tensor [C, H, W], [H, W, C] or [H, W], with uint8 or values from 0 to `white`."""
    pixels = _as_numpy(content)
    if pixels.ndim == 3 and pixels.shape[0] in _CHANNEL_COUNTS:
        # If both ends could be the channels, follow the custom: first in a tensor, and last in a NumPy array.
        channels_last = isinstance(content, np.ndarray) and pixels.shape[2] in _CHANNEL_COUNTS
        if not channels_last:
            pixels = pixels.transpose(1, 2, 0)
    has_image_shape = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in _CHANNEL_COUNTS)
    if not has_image_shape or pixels.size == 0:
        raise DataError(f"{name} has shape {list(content.shape)}, not [C, H, W], [H, W, C] or [H, W].")
    if pixels.dtype != np.uint8:
        white = white or white_of([pixels])
        scaled = pixels.astype(np.float32) * (255 / white)
        if not ((scaled > -0.5) & (scaled < 255.5)).all():
            raise DataError(
                f"{name} has values from {pixels.min():.3g} to {pixels.max():.3g}, not 0 to 1 or 0 to "
                "255. Take the normalisation out of its transform: gemd normalises the images for the backbone."
            )
        pixels = np.rint(scaled).astype(np.uint8)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[:, :, 0]
    return Image.fromarray(pixels)


def _as_numpy(image: Any) -> np.ndarray:
    if isinstance(image, np.ndarray):
        return image
    if image.is_floating_point():
        image = image.float()  # NumPy has no bfloat16
    return image.numpy(force=True)


def _open(content: bytes) -> Image.Image:
    Image.init()
    try:
        return Image.open(io.BytesIO(content), formats=[name for name in _FORMATS if name in Image.OPEN])
    except UnidentifiedImageError:
        if not content.startswith(_HEIC_BRANDS, 4):
            raise
    from pillow_heif import HeifImageFile  # registering it with Pillow would affect the user's other code

    return HeifImageFile(io.BytesIO(content))


def _exif_turn(picture: Image.Image) -> Image.Transpose | None:
    with suppress(Exception):  # the pixels are still usable if the EXIF data is broken
        return _UPRIGHT.get(picture.getexif().get(_ORIENTATION_TAG, 1))
    return None


def _as_stored(picture: Image.Image) -> Image.Image:
    picture.info = {}
    return _rgb(picture.convert("RGB") if picture.has_transparency_data else picture)


def _upright_rgb(picture: Image.Image) -> Image.Image:
    turn = _exif_turn(picture)
    rgb = _rgb(picture)
    rgb.info = {}  # otherwise, loading the result again would turn it a second time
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
        if picture.mode == "La":  # Pillow cannot convert premultiplied grey directly to RGBA
            picture = picture.convert("LA")
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def _eight_bit(picture: Image.Image) -> Image.Image:
    """Scale a 16-bit or 32-bit grey picture to 8 bits. Pillow's conversion would clip it to white."""
    values = np.asarray(picture).astype(np.float32)
    if not np.isfinite(values).all():
        raise ValueError("some pixels are not finite")
    if picture.mode.startswith("I;16") or picture.format in ("PNG", "PPM"):
        white = 65535.0
    else:
        white = _white_of_32_bits(values, is_float=picture.mode == "F")
    transparent = picture.info.get("transparency")
    if isinstance(transparent, int):
        values[values == transparent] = white
    return Image.fromarray(np.rint(np.clip(values / white, 0, 1) * 255).astype(np.uint8))


def _white_of_32_bits(values: np.ndarray, *, is_float: bool) -> float:
    """32-bit pixels have no fixed white. Choose the first of 1, 255 and 65535 that is at least as bright as they."""
    brightest = level = float(values.max())
    may_overshoot = is_float and brightest > 1
    if may_overshoot:  # as after resampling or with hot pixels, so ignore the brightest 1%, and allow a tenth more
        level = float(np.quantile(values[values > 0], 0.99)) / 1.1
    white = next((usual for usual in (1.0, 255.0, 65535.0) if level <= usual), brightest)
    if may_overshoot and brightest < white / 16:  # the picture would be almost black
        return brightest
    return white
