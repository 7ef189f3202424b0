"""An image set as a torch Dataset."""

import operator
from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate
from typing import Any

from PIL import Image
from torch.utils.data import Dataset

from gemd_plugin.data.source import ImageId, ImageSet


class ImageDataset(Dataset[tuple[Any, int]]):
    """`dataset[index]` is (transform(picture), class index). The index is an `ImageId` or a number.

    The images are numbered class by class. Only the first number of each class is stored, so memory stays small.
    """

    def __init__(self, images: ImageSet, transform: Callable[[Image.Image], Any]) -> None:
        self.images, self.transform = images, transform
        self.class_starts = list(accumulate(map(int, images.class_sizes), initial=0))

    def __len__(self) -> int:
        return self.class_starts[-1]

    def __getitem__(self, index: int | ImageId) -> tuple[Any, int]:
        image = ImageId(*index) if isinstance(index, tuple) else self.image_id(index)
        return self.transform(self.images.load(image)), image.label

    def image_id(self, index: int) -> ImageId:
        number = range(len(self))[operator.index(index)]  # as for a list: negative indices and IndexError
        label = bisect_right(self.class_starts, number) - 1
        return ImageId(label, number - self.class_starts[label])
