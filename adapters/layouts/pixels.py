"""Arrays of pixels and their labels in one .npz or .safetensors file, as MedMNIST (Yang et al. 2023) has them."""

import numpy as np
from PIL import Image

from gemd_plugin.adapters.arrays import FEATURE_NAMES, PIXEL_NAMES, ArrayFile
from gemd_plugin.adapters.labelled_rows import select_rows
from gemd_plugin.adapters.request import Request
from gemd_plugin.data.images import array_picture, white_of
from gemd_plugin.data.row_set import RowSet
from gemd_plugin.data.source import ImageId
from gemd_plugin.errors import DataError

_SMALLEST_SIDE = 8


class PixelSet(RowSet):
    def __init__(self, name: str, split: str, file: ArrayFile) -> None:
        super().__init__(name, split, file.image_names)
        self._pixels = file.arrays["features"]
        self._white = white_of([self._pixels])
        self.layout = f"arrays of {'x'.join(map(str, self._pixels.shape[1:]))} pixels"

    def read(self, image: ImageId) -> Image.Image:
        return array_picture(self._pixels[self.row(image)], self.image_name(image), self._white)


def read(request: Request) -> PixelSet | None:
    file, path = request.arrays, request.path
    if file is None:
        return None
    pixels = file.arrays["features"]
    described = f"{file.main_name} of {pixels.dtype} {list(pixels.shape)}"
    if request.options.layout is None and file.main_name not in PIXEL_NAMES:
        if file.main_name in FEATURE_NAMES or not _has_shape_of_images(pixels):
            return None
        if pixels.dtype.kind == "f":
            if pixels.ndim == 3 and pixels.shape[1] != pixels.shape[2]:  # tokens [N, T, C]
                return None
            raise DataError(
                f"{path} holds {described}, which may be pictures or ready features. Give --layout pixels or "
                "--layout features (layout= in Python)."
            )
    if not _has_shape_of_images(pixels, smallest=1):
        raise DataError(
            f"{path} holds {described}. Pictures are [N, H, W], or have 1, 3 or 4 channels first or last. If these are "
            "ready features, give --layout features."
        )
    if pixels.dtype.kind not in "biuf" or not -0.002 < pixels.min() <= pixels.max() < 255.5:
        raise DataError(f"{path} holds {described}, with values outside 0 to 255. Scale them to 0 to 1 or 0 to 255.")
    images = PixelSet(str(file.arrays.get("dataset", path.stem)), request.split, file)
    select_rows(images, file.rows, path, request.split_file)
    return images


def _has_shape_of_images(array: np.ndarray, smallest: int = _SMALLEST_SIDE) -> bool:
    if array.ndim not in (3, 4) or not len(array):
        return False
    shape = (*array.shape[1:], 1)[:3]
    channels_last = shape[2] in (1, 3, 4) and min(shape[:2]) >= smallest
    return channels_last or (shape[0] in (1, 3, 4) and min(shape[1:]) >= smallest)
