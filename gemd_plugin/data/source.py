"""What every source of labelled images provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from PIL import Image

from gemd_plugin.data.images import load_image
from gemd_plugin.files import digest


class ImageId(NamedTuple):
    """An image by the index of its class in the set, and its place in that class."""

    label: int
    position: int


@dataclass(frozen=True)
class Hierarchy:
    """Groups of class indices that official episodes stay within: alphabets, or an ontology's inner nodes."""

    kind: Literal["bilevel", "dag"]
    groups: tuple[tuple[int, ...], ...]


class ImageSet(ABC):
    """One split of one dataset, with random access. Instances pickle, so loader workers can share them."""

    name: str
    split: str
    class_names: Sequence[str]
    class_sizes: Sequence[int]
    hierarchy: Hierarchy | None = None
    official: bool = False
    """Whether Meta-Dataset's sampler and decoding are this set's default."""
    unsplit: bool = False
    """Whether the source has no split of its classes, so that "train" and "test" both hold all of them."""
    split_file: str | None = None
    """The file that assigned the classes to splits, whether it was given or found."""

    @property
    def omniglot_strokes(self) -> Literal["black", "white"] | None:
        """Omniglot, the one set with alphabets, is drawn in black and stored in records as its negative."""
        if self.hierarchy is None or self.hierarchy.kind != "bilevel":
            return None
        return "white" if self.official else "black"

    @abstractmethod
    def read(self, image: ImageId) -> bytes | Image.Image:
        """The encoded file, or the picture itself where there is no file."""

    def image_name(self, image: ImageId) -> str:
        """What a person would call the image: its file name, where it has one."""
        return f"{self.class_names[image.label]}/{image.position}"

    def load(self, image: ImageId) -> Image.Image:
        """The picture in RGB, as it looks."""
        return load_image(self.read(image), name=self.image_name(image))

    def content_key(self, image: ImageId) -> str:
        """A hash that changes whenever the picture does."""
        content = self.read(image)
        if isinstance(content, bytes):
            return digest(content)
        picture = load_image(content, name=self.image_name(image))
        return digest(picture.size, picture.tobytes())

    def fingerprint(self) -> str:
        """A hash of the classes, their sizes and each one's first image: it tells copies of a dataset apart."""
        firsts = [self.content_key(ImageId(label, 0)) for label, size in enumerate(self.class_sizes) if size]
        return digest(list(self.class_names), [int(size) for size in self.class_sizes], firsts)
