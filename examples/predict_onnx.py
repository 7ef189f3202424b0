"""`gemd predict` without torch: python predict_onnx.py FILE.onnx PHOTO...

FILE.onnx comes from `gemd export`. This script needs only onnxruntime, NumPy and Pillow, so copy it into your service.
There, read each photo with `load`. For HEIC photos, first call `pillow_heif.register_heif_opener()`.
"""

import argparse
import csv
import io
import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import ExifTags, Image, ImageCms

# EPS is left out, because Pillow would run such a file as a program.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000", "HEIF")
SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp")
SUFFIXES += (".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".heic", ".heif")
OUTPUTS = ["probabilities", "none_of_these", "distance"]
SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
UPRIGHT = {  # for each EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Classifier:
    """An exported classifier. `classes` names the columns of the probabilities."""

    def __init__(self, path: str) -> None:
        self.session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        metadata = self.session.get_modelmeta().custom_metadata_map
        if metadata.get("format_version") not in ("1", "2"):
            raise ValueError("it is not format version 1 or 2 of gemd export")
        self.classes = json.loads(metadata["classes"])
        self.preprocessing = json.loads(metadata["preprocessing"])
        self.reject = json.loads(metadata["reject"])
        self.threshold = json.loads(metadata.get("threshold", "null"))  # with one, the file has the output "unsure"

    def __call__(self, pictures: list[Image.Image]) -> tuple[np.ndarray, np.ndarray]:
        """Classify N RGB pictures. Return the probabilities [N, classes], and whether each is "none of these" [N]."""
        return self.outputs(pictures, ["probabilities", "none_of_these"])

    def outputs(self, pictures: list[Image.Image], names: list[str]) -> list[np.ndarray]:
        """Return the arrays with these names, which are among `OUTPUTS` and "unsure"."""
        if not pictures:  # the graph needs at least one
            blank = Image.new("RGB", (1, 1))
            return [array[:0] for array in self.outputs([blank], names)]
        pixels = np.stack([resized(picture, self.preprocessing) for picture in pictures]).transpose(0, 3, 1, 2)
        return self.session.run(names, {"pixels": pixels.astype(np.float32) / 255})


def load(path: str) -> Image.Image:
    """Read a photo as a viewer shows it: upright, in 8-bit RGB, with transparency laid on white."""
    Image.init()
    picture = Image.open(path, formats=[name for name in FORMATS if name in Image.OPEN])
    if picture.mode == "F" or (picture.mode == "I" and picture.format == "TIFF"):
        raise ValueError("32-bit pixels have no fixed white; save it with 8 or 16 bits")
    turn = None
    with suppress(Exception):  # the pixels are still usable if the EXIF data is broken
        turn = UPRIGHT.get(picture.getexif().get(ExifTags.Base.Orientation))
    if turn is not None:
        picture = picture.transpose(turn)
    if picture.mode.startswith("I"):  # 16-bit grey
        deep = np.asarray(picture).astype(np.float32)
        deep[deep == picture.info.get("transparency", -1)] = 65535
        picture = Image.fromarray(np.rint(deep / 65535 * 255).astype(np.uint8))
    if picture.mode == "CMYK" and (profile := picture.info.get("icc_profile")):
        picture = ImageCms.profileToProfile(picture, io.BytesIO(profile), ImageCms.createProfile("sRGB"), 0, "RGB")
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def resized(picture: Image.Image, settings: dict[str, Any]) -> np.ndarray:
    """Resize as the file's preprocessing asks, to [size, size, 3] from 0 to 255. The graph applies mean and std."""
    size, mode, fraction = settings["size"], settings["resize"], settings["crop_fraction"]
    method = Image.Resampling[settings["interpolation"].upper()]
    if mode == "stretch":
        return stretched(np.asarray(picture), size)
    if mode == "crop":
        kept = min(picture.size) * min(fraction, 1)
        left, top = ((side - kept) / 2 for side in picture.size)
        return np.asarray(picture.resize((size, size), method, (left, top, left + kept, top + kept)))

    # "squash" makes the picture square, and "border" keeps its aspect ratio. Then it is centred on the mean colour.
    longer = int(size / fraction)
    if mode == "squash":
        sides = [longer, longer]
    else:
        sides = [max(1, round(side / (max(picture.size) / longer))) for side in picture.size]
    mean_colour = tuple(round(255 * mean) for mean in settings["mean"])
    canvas = Image.new("RGB", (size, size), mean_colour)
    corner = [(size - side) // 2 if side < size else -round((side - size) / 2) for side in sides]
    canvas.paste(picture.resize(sides, method), tuple(corner))
    return np.asarray(canvas)


def stretched(values: np.ndarray, size: int) -> np.ndarray:
    """Resize [H, W, 3] bilinearly, with aligned corners and without antialiasing."""
    for _ in ("rows", "columns"):
        positions = np.linspace(0, len(values) - 1, size)
        below, above = positions.astype(int), np.ceil(positions).astype(int)
        weight = (positions % 1)[:, None, None]
        values = (values[below] * (1 - weight) + values[above] * weight).swapaxes(0, 1)
    return values


def photos(path: str) -> Iterator[str]:
    """Yield a photo's path, or for a folder the paths of its photos and then of its sub-folders' photos, by name."""
    if not Path(path).is_dir():
        yield path
        return
    names = sorted(entry.name for entry in Path(path).iterdir())
    children = [os.path.join(path, name) for name in names if name[0] != "." and name not in SYSTEM_FOLDERS]  # noqa: PTH118
    yield from (child for child in children if child.lower().endswith(SUFFIXES) and not Path(child).is_dir())
    for child in children:
        # A link back to a folder above would make the search endless.
        if Path(child).is_dir() and not Path(path).resolve().is_relative_to(Path(child).resolve()):
            yield from photos(child)


def text_cell(text: str) -> str:
    """An apostrophe keeps a spreadsheet from running a name as a formula."""
    return f"'{text}" if re.match(r"'*([\t\r]|\s*[-=+@])", text) else text


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="FILE.onnx")
    parser.add_argument("paths", metavar="PHOTO", nargs="+", help="photos, or folders of them")
    parser.add_argument("--reject", action="store_true", help="answer 'none of these', at the file's rate")
    parser.add_argument("--threshold", type=float, metavar="P", help="answer 'unsure' below P; default: the file's")
    parser.add_argument("--top", type=int, default=1, metavar="N", help="show the N likeliest classes")
    parser.add_argument("--distance", action="store_true", help="show how unlike the known classes each photo is")
    arguments = parser.parse_intermixed_args()
    if not 0 <= (arguments.threshold or 0) <= 1:
        parser.error("--threshold must be a probability from 0 to 1, such as 0.9")
    try:
        classifier = Classifier(arguments.model)
    except Exception as error:  # onnxruntime's errors share no base class
        sys.exit(f"error: {arguments.model} cannot be loaded ({error}). Give a file written by gemd export.")
    rejecting = arguments.reject or classifier.reject["applied"]
    threshold = classifier.threshold if arguments.threshold is None else arguments.threshold
    with_likeliest = rejecting or threshold is not None
    names = [str(name) for name in classifier.classes]
    top = max(1, min(arguments.top, len(names)))

    sys.stdout.reconfigure(errors="backslashreplace")
    writer = csv.writer(sys.stdout, lineterminator="\n")
    header = ["path", "label", "probability"]
    if with_likeliest:
        header.append("likeliest")
    for rank in range(2, top + 1):
        header += [f"label_{rank}", f"probability_{rank}"]
    if arguments.distance:
        header.append("distance")
    writer.writerow(header)

    status = 0
    for path in chain.from_iterable(map(photos, arguments.paths)):
        try:
            picture = load(path)
        except Exception as error:  # decoders raise nearly every kind
            print(f"error: {path} cannot be read and has no row: {error}", file=sys.stderr)
            status = 1
            continue
        [probabilities], [unknown], [distance] = classifier.outputs([picture], OUTPUTS)
        best, *others = (-probabilities).argsort(kind="stable")[:top]
        row = [path, names[best], f"{probabilities[best]:.4f}"]
        if rejecting and unknown:
            row = [path, "none of these", ""]
        elif threshold is not None and probabilities[best] < threshold:
            row[1] = "unsure"
        if with_likeliest:
            row.append(names[best])
        for column in others:
            row += [names[column], f"{probabilities[column]:.4f}"]
        if arguments.distance:
            row.append(f"{distance:.4f}")
        writer.writerow(map(text_cell, row))
    return status


if __name__ == "__main__":
    sys.exit(main())
