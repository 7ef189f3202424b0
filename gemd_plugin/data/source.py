"""What every source of labelled images provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from PIL import Image

from gemd_plugin.data.photo import Photo
from gemd_plugin.errors import DataError
from gemd_plugin.files import digest
from gemd_plugin.printing import plain_text


class EmptySplitError(DataError):
    """The dataset is sound, but has no class in the split that was asked for."""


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
    layout: str = "a plugin's layout"
    """How the source is laid out, in a few words."""
    splits: tuple[str, ...] = ()
    """The splits that have classes, where the source knows them."""
    image_splits: tuple[str, ...] = ()
    """Those that hold other images of the same classes. Few-shot splits hold other classes, and are not listed."""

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

    def path(self, image: ImageId) -> Path | None:
        """The image's own file, if it has one."""
        return None

    def ids(self) -> Iterator[ImageId]:
        return (ImageId(label, place) for label, size in enumerate(self.class_sizes) for place in range(size))

    def pairs(self) -> list[tuple[ImageId, int | str]]:
        """Every image and its label, in the source's own order. A class without a name is a number."""
        return [(image, self.class_names[image.label]) for image in self.ids()]

    def summary(self) -> str:
        """What was read, in the one line that every command prints."""
        part = "all splits" if self.split == "all" else f"{self.split} split"
        part += " of the images" if self.image_splits else ""
        if self.split_file:
            source = Path(self.split_file).absolute()
            part += f" by the lists in {source.name}" if source.is_dir() else f" by {source.name}"
        classes, images = len(self.class_names), sum(map(int, self.class_sizes))
        counts = f"{classes:,} class{'es' * (classes != 1)}, {images:,} image{'s' * (images != 1)}"
        return plain_text(f"Read {self.name}: {self.layout}, {'no split' if self.unsplit else part}, {counts}.")

    def photo(self, image: ImageId) -> Photo:
        """How the image is read, decoded and named in errors."""
        return Photo(self.image_name(image), partial(self.read, image))

    def load(self, image: ImageId) -> Image.Image:
        """The picture in RGB, as it looks."""
        return self.photo(image).load()

    def content_key(self, image: ImageId) -> str:
        """A hash that changes whenever the picture does."""
        return self.photo(image).key()

    def fingerprint(self) -> str:
        """A hash of the classes, their sizes and images from all over each: it tells copies of a dataset apart."""
        sizes = enumerate(map(int, self.class_sizes))
        spread = [ImageId(label, place) for label, size in sizes for place in range(size - 1, 0, -(size // 8 + 1))]
        return digest(self.released_fingerprint(), [self.content_key(image) for image in spread])

    def released_fingerprint(self) -> str:
        """What the first release stored as the fingerprint. It covers each class's first image alone."""
        firsts = [self.content_key(ImageId(label, 0)) for label, size in enumerate(self.class_sizes) if size]
        return digest(list(self.class_names), [int(size) for size in self.class_sizes], firsts)

    def has_fingerprint(self, stored: str) -> bool:
        """Whether a fingerprint that any release stored is this set's."""
        return stored == self.fingerprint() or stored == self.released_fingerprint()


def photo_of(images: ImageSet, image: ImageId) -> Photo:
    """An image of a set. A set that decodes in a way of its own is known by its pixels, and not by its bytes."""
    if type(images).load is ImageSet.load:
        return images.photo(image)
    return Photo(images.image_name(image), partial(images.load, image))
