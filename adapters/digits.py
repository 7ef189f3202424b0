"""The built-in dataset: scikit-learn's 1,797 digits of 8 x 8 pixels (Alpaydin and Kaynak 1998)."""

from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from gemd_plugin.adapters.splits import assign_classes
from gemd_plugin.data.source import ImageId, ImageSet


class Digits(ImageSet):
    layout = "built in"

    def __init__(self, split: str, split_file: Path | None) -> None:
        digits = load_digits()
        pixels = np.rint(digits.images * (255 / 16)).astype(np.uint8)  # the values go from 0 to 16
        self.name, self.split = "digits", split
        self.class_names = assign_classes(self, [str(digit) for digit in range(10)], split_file, Path(self.name))
        self._pixels = [pixels[digits.target == int(name)] for name in self.class_names]
        self.class_sizes = [len(class_pixels) for class_pixels in self._pixels]

    def read(self, image: ImageId) -> Image.Image:
        return Image.fromarray(self._pixels[image.label][image.position])

    def fingerprint(self) -> str:
        return self.released_fingerprint()  # its images never change
