"""`Photo`: one image that is read only when it is needed, and the hash that identifies its content."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image

from gemd_plugin.abilities import Stage
from gemd_plugin.data.images import load_image
from gemd_plugin.errors import DataError
from gemd_plugin.files import digest

Features = dict[Stage, np.ndarray]
"""The features that another program has computed for one image: a map [C, H, W] for each stage."""

Content = bytes | Image.Image | Features
"""The bytes of an image file, a picture, or ready features."""

View = tuple[float, float, float, float, float, float]
"""A 2x3 affine matrix, row by row, that maps a point of the view to a point of the image. Both run from -1 to 1."""


class Photo(NamedTuple):
    """A handle on one image, wherever it comes from.

    Attributes:
        name: What error messages call the image.
        read: A function that returns the image's content.
        as_stored: Whether to ignore rotation and transparency when decoding, as Meta-Dataset does.
        view: A mirror, zoom, shift or turn to apply after the preprocessing.
        thread_safe: Whether other threads may read and decode it. That is not known of a user's code or picture.
        live: Whether it comes from a user's iterator, such as a camera. That may be slow, or reuse its buffer or file.
    """

    name: str
    read: Callable[[], Content]
    as_stored: bool = False
    view: View | None = None
    thread_safe: bool = False
    live: bool = False

    def load(self) -> Image.Image:
        """Read the image and decode it to RGB."""
        return self.decode(self.read())

    def decode(self, content: Content) -> Image.Image:
        if isinstance(content, dict):
            raise DataError(f"{self.name} holds ready features, but this job needs pictures. Give the images instead.")
        return load_image(content, self.name, as_stored=self.as_stored)

    def key(self, content: Content | None = None) -> str:
        """Hash `content`, or else what `read` returns now. Every content key in the package comes from here.

        A file is hashed by its bytes, and a picture by its RGB pixels. Classifiers and results store these keys, so
        their values must never change.
        """
        if content is None:
            content = self.read()
        if isinstance(content, bytes):
            return digest("as stored", content) if self.as_stored else digest(content)
        if isinstance(content, dict):
            return digest(*(digest(stage, maps.shape, maps.tobytes()) for stage, maps in content.items()))
        picture = self.decode(content)
        return digest(picture.size, picture.tobytes())
