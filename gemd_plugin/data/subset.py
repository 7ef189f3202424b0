"""An image set with a limited number of images in each class."""

import random
from pathlib import Path

from PIL import Image

from gemd_plugin.data.photo import Photo
from gemd_plugin.data.source import ImageId, ImageSet, photo_of
from gemd_plugin.errors import check_integer
from gemd_plugin.files import digest


class _LimitedSet(ImageSet):
    """The images of `whole` at `positions[label]`, for each class."""

    def __init__(self, whole: ImageSet, positions: list[list[int]]) -> None:
        self._whole, self._positions = whole, positions
        self.name, self.split, self.class_names = whole.name, whole.split, whole.class_names
        self.hierarchy, self.official = whole.hierarchy, whole.official
        self.unsplit, self.split_file, self.skipped_rows = whole.unsplit, whole.split_file, whole.skipped_rows
        self.layout, self.splits, self.image_splits = whole.layout, whole.splits, whole.image_splits
        self.unofficial_split = whole.unofficial_split
        self.class_sizes = [len(kept) for kept in positions]

    def _original(self, image: ImageId) -> ImageId:
        return ImageId(image.label, self._positions[image.label][image.position])

    def read(self, image: ImageId) -> bytes | Image.Image:
        return self._whole.read(self._original(image))

    def photo(self, image: ImageId) -> Photo:
        return photo_of(self._whole, self._original(image))

    def image_name(self, image: ImageId) -> str:
        return self._whole.image_name(self._original(image))

    def path(self, image: ImageId) -> Path | None:
        return self._whole.path(self._original(image))

    def released_fingerprint(self) -> str:
        return digest(self._whole.released_fingerprint(), self._positions)

    def fingerprint(self) -> str:
        return digest(self._whole.fingerprint(), self._positions)


def limit_images(images: ImageSet, per_class: int, seed: int = 0) -> ImageSet:
    """Keep at most `per_class` images of each class, drawn uniformly. A larger limit keeps these images and more."""
    check_integer("images per class", per_class)
    if max(images.class_sizes) <= per_class:
        return images
    positions = []
    for name, size in zip(images.class_names, images.class_sizes, strict=True):
        rng = random.Random(int(digest(int(seed), images.name, name), 16))
        kept: set[int] = set()
        while len(kept) < min(per_class, size):  # unlike rng.sample, this begins with the same draws for any limit
            kept.add(rng.randrange(size))
        positions.append(sorted(kept))
    return _LimitedSet(images, positions)
