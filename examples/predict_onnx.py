"""`gemd predict` without torch: python predict_onnx.py FILE.onnx PHOTO...

FILE.onnx comes from `gemd export`. This script needs only onnxruntime, NumPy and Pillow, so copy it into your service.
"""

import argparse
import csv
import io
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image, ImageCms, ImageOps

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000", "HEIF")  # no EPS, which is code
SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp")
SUFFIXES += (".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".heic", ".heif")
SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")


class Classifier:
    """An exported classifier. `classes` names the columns of the probabilities."""

    def __init__(self, path: str) -> None:
        self.session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        metadata = self.session.get_modelmeta().custom_metadata_map
        if metadata.get("format_version") != "1":
            raise ValueError("it is not format version 1 of gemd export")
        self.classes, self.preprocessing, self.reject = (
            json.loads(metadata[key]) for key in ("classes", "preprocessing", "reject")
        )

    def __call__(self, pictures: list[Image.Image]) -> tuple[np.ndarray, np.ndarray]:
        """For RGB pictures: the probabilities [pictures, classes], and which are unlike every class [pictures]."""
        pixels = np.stack([resized(picture, self.preprocessing) for picture in pictures]).transpose(0, 3, 1, 2)
        return self.session.run(["probabilities", "none_of_these"], {"pixels": pixels.astype(np.float32) / 255})


def load(path: str) -> Image.Image:
    """A photo as a viewer shows it: upright, in 8-bit RGB, with transparency laid on white."""
    Image.init()
    picture = Image.open(path, formats=[name for name in FORMATS if name in Image.OPEN])
    if picture.mode == "F" or (picture.mode == "I" and picture.format == "TIFF"):
        raise ValueError("32-bit pixels have no fixed white; save it with 8 or 16 bits")
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I"):
        deep = np.asarray(picture).astype(np.float32)
        deep[deep == picture.info.get("transparency", -1)] = 65535
        picture = Image.fromarray(np.rint(deep / 65535 * 255).astype(np.uint8))
    if picture.mode == "CMYK" and (profile := picture.info.get("icc_profile")):
        picture = ImageCms.profileToProfile(picture, io.BytesIO(profile), ImageCms.createProfile("sRGB"), 0, "RGB")
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def resized(picture: Image.Image, settings: dict[str, Any]) -> np.ndarray:
    """[size, size, 3] from 0 to 255, as the file's preprocessing asks. The graph itself applies mean and std."""
    size, mode, fraction = settings["size"], settings["resize"], settings["crop_fraction"]
    method = Image.Resampling[settings["interpolation"].upper()]
    if mode == "stretch":  # bilinear, with corners aligned and no antialiasing
        values = np.asarray(picture)
        for _ in range(2):
            places = np.linspace(0, len(values) - 1, size)
            below, share = places.astype(int), (places % 1)[:, None, None]
            values = (values[below] * (1 - share) + values[np.ceil(places).astype(int)] * share).swapaxes(0, 1)
        return values
    if mode == "crop":
        kept = min(picture.size) * min(fraction, 1)
        left, top = ((side - kept) / 2 for side in picture.size)
        return np.asarray(picture.resize((size, size), method, (left, top, left + kept, top + kept)))
    full = int(size / fraction)
    sides = [full if mode == "squash" else max(1, round(side / (max(picture.size) / full))) for side in picture.size]
    canvas = Image.new("RGB", (size, size), tuple(round(255 * mean) for mean in (settings["mean"] * 3)[:3]))
    corner = [(size - side) // 2 if side < size else -round((side - size) / 2) for side in sides]
    canvas.paste(picture.resize(sides, method), tuple(corner))
    return np.asarray(canvas)


def photos(path: str) -> Iterator[str]:
    """A photo itself, or those below a folder: its own, then its sub-folders', by name."""
    if not Path(path).is_dir():
        yield path
        return
    names = sorted(entry.name for entry in Path(path).iterdir())
    inner = [os.path.join(path, name) for name in names if name[0] != "." and name not in SYSTEM_FOLDERS]  # noqa: PTH118
    yield from (each for each in inner if each.lower().endswith(SUFFIXES) and not Path(each).is_dir())
    for folder in inner:
        if Path(folder).is_dir() and not Path(path).resolve().is_relative_to(Path(folder).resolve()):
            yield from photos(folder)


def text_cell(text: str) -> str:
    """An apostrophe keeps a spreadsheet from running a name as a formula."""
    return f"'{text}" if text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@")) else text


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="FILE.onnx")
    parser.add_argument("paths", metavar="PHOTO", nargs="+", help="photos, or folders to search in depth")
    parser.add_argument("--reject", action="store_true", help="answer 'none of these', at the file's rate")
    parser.add_argument("--top", type=int, default=1, metavar="N", help="add the classes up to the Nth likeliest")
    arguments = parser.parse_intermixed_args()
    try:
        classifier = Classifier(arguments.model)
    except Exception as error:  # onnxruntime's errors share no base class
        sys.exit(f"error: {arguments.model} cannot be loaded ({error}). Give a file written by gemd export.")
    rejecting = arguments.reject or classifier.reject["applied"]
    top, status = max(1, min(arguments.top, len(classifier.classes))), 0

    sys.stdout.reconfigure(errors="backslashreplace")
    writer = csv.writer(sys.stdout, lineterminator="\n")
    further = [f"{column}_{rank}" for rank in range(2, top + 1) for column in ("label", "probability")]
    writer.writerow(["path", "label", "probability", *["likeliest"] * rejecting, *further])
    for path in (photo for given in arguments.paths for photo in photos(given)):
        try:
            picture = load(path)
        except Exception as error:  # decoders raise nearly every kind
            print(f"error: {path} cannot be read and has no row: {error}", file=sys.stderr)
            status = 1
            continue
        [probabilities], [unknown] = classifier([picture])
        ranked = (-probabilities).argsort(kind="stable")[:top]
        row = [cell for k in ranked for cell in (str(classifier.classes[k]), f"{probabilities[k]:.4f}")]
        if rejecting:
            row[:2] = [*(["none of these", ""] if unknown else row[:2]), row[0]]
        writer.writerow(map(text_cell, [path, *row]))
    return status


if __name__ == "__main__":
    sys.exit(main())
