"""The built-in dataset: scikit-learn's 1,797 digits of 8 x 8 pixels (Alpaydin and Kaynak 1998)."""

import numpy as np
from PIL import Image

from gemd_plugin.adapters.labelled_rows import LabelledRows, select_rows
from gemd_plugin.adapters.request import Request
from gemd_plugin.data.row_set import RowSet
from gemd_plugin.data.source import ImageId, ImageSet


class Digits(RowSet):
    layout = "built in"
    image_name = ImageSet.image_name  # stored predictions call an image "class/position"

    def __init__(self, split: str, pixels: np.ndarray) -> None:
        super().__init__("digits", split)
        self._pixels = pixels

    def read(self, image: ImageId) -> Image.Image:
        return Image.fromarray(self._pixels[self.row(image)])

    def fingerprint(self) -> str:
        return self.released_fingerprint()  # its images never change


def read(request: Request) -> Digits | None:
    if str(request.path) != "digits" or request.path.is_dir():
        return None
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = Digits(request.split, np.rint(digits.images * (255 / 16)).astype(np.uint8))  # the values go up to 16
    select_rows(images, LabelledRows(list("0123456789"), digits.target), request.path, request.split_file)
    return images
