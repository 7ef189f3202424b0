"""One image that is read only when needed, and the key of its content."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image

from gemd_plugin.abilities import Stage
from gemd_plugin.data.images import load_image
from gemd_plugin.errors import DataError
from gemd_plugin.files import digest

Features = dict[Stage, np.ndarray]
"""What some model made of one image: a map [C, H, W] for each stage."""

Content = bytes | Image.Image | Features

View = tuple[float, float, float, float, float, float]
"""The two rows of an affine map from a view's coordinates to the image's, both from -1 to 1."""


class Photo(NamedTuple):
    """An image by its source.

    Attributes:
        name: what errors call it.
        read: gives the encoded file, the picture, or ready features.
        as_stored: decode it as Meta-Dataset does, without rotation or transparency.
        view: how to shift, scale or turn it once it is preprocessed.
    """

    name: str
    read: Callable[[], Content]
    as_stored: bool = False
    view: View | None = None

    def load(self) -> Image.Image:
        """The picture in RGB."""
        return self.decode(self.read())

    def decode(self, content: Content) -> Image.Image:
        if isinstance(content, dict):
            raise DataError(f"{self.name} holds ready features, but this job needs pictures. Give the images instead.")
        return load_image(content, self.name, as_stored=self.as_stored)

    def key(self, content: Content | None = None) -> str:
        """A hash of `content`, or of what it reads now. Stored classifiers hold these, so they must not change."""
        content = self.read() if content is None else content
        if isinstance(content, bytes):
            return digest("as stored", content) if self.as_stored else digest(content)
        if isinstance(content, dict):
            return digest(*(digest(stage, maps.shape, maps.tobytes()) for stage, maps in content.items()))
        picture = self.decode(content)
        return digest(picture.size, picture.tobytes())
