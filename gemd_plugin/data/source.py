"""`ImageSet`, the interface of every source of labelled images."""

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
from gemd_plugin.printing import counted, plain_text

_SAMPLED_PER_CLASS = 8


class EmptySplitError(DataError):
    """The dataset can be read, but the split that was asked for has no classes."""


class ImageId(NamedTuple):
    """Identifies an image by the index of its class in the set, and its index within that class."""

    label: int
    position: int


@dataclass(frozen=True)
class Hierarchy:
    """Groups of class indices. An official episode takes all its classes from one group.

    The groups are Omniglot's alphabets if `kind` is "bilevel", and the inner nodes of ImageNet's ontology if "dag".
    """

    kind: Literal["bilevel", "dag"]
    groups: tuple[tuple[int, ...], ...]


class ImageSet(ABC):
    """One split of one dataset, whose images can be read in any order.

    `open_dataset` returns an image set. To use another source of images, write a subclass that sets the first four
    attributes and defines `read`. Its instances must pickle, because they are sent to the workers of data loaders.

    Methods identify an image by an `ImageId`, a named tuple (label, position). `label` is the index of the class in
    `class_names`, and `position` is the index of the image within that class.

    Attributes:
        name: The dataset's name in results. Together with `split` and the seed, it decides which episodes are drawn.
        split: "train", "valid", "test" or "all".
        class_names: The name of each class.
        class_sizes: The number of images in each class.
        hierarchy: The groups of classes that Meta-Dataset's episodes stay within, if there are any.
        official: Whether Meta-Dataset's sampler and decoding are the default for this set.
        unsplit: Whether the source has no splits, so that "train" and "test" both hold all classes.
        split_file: The file that assigned the classes to splits, whether the user gave it or it was found.
        layout: How the source is stored, in a few words, for `summary`.
        splits: The splits of the source that have classes, if they are known.
        image_splits: The splits of the source that share their classes and hold different images of them. This is
            empty for a few-shot benchmark, whose splits hold different classes.
        skipped_rows: The number of bad rows that `skip_bad_rows` has left out.
        unofficial_split: Whether these are records with the name of a dataset of Meta-Dataset, but another split.
        thread_safe: Whether several threads may call `read` at once. Images are then decoded on all cores.

    Examples:
        >>> from PIL import Image
        >>> class Swatches(gp.ImageSet):
        ...     name, split = "swatches", "test"
        ...     class_names, class_sizes = ["red", "blue"], [3, 2]
        ...
        ...     def read(self, image):
        ...         return Image.new("RGB", (32, 32 + image.position), self.class_names[image.label])
        >>> images = Swatches()
        >>> [images.image_name(image) for image in images.ids()]
        ['red/0', 'red/1', 'red/2', 'blue/0', 'blue/1']
        >>> backbone = gp.create_backbone("resnet12", widths=(8, 8, 16, 16), image_size=32)
        >>> protocol = {"ways": 2, "shots": 1, "queries": 1}
        >>> results = gp.evaluate(images, "protonet", backbone, protocol=protocol, episodes=2, progress=False)
        >>> results["results"][0]["mean"]
        100.0
    """

    name: str
    split: str
    class_names: Sequence[str]
    class_sizes: Sequence[int]
    hierarchy: Hierarchy | None = None
    official: bool = False
    unsplit: bool = False
    split_file: str | None = None
    layout: str = "a plugin's layout"
    splits: tuple[str, ...] = ()
    image_splits: tuple[str, ...] = ()
    skipped_rows: int = 0
    unofficial_split: bool = False
    thread_safe: bool = False

    @abstractmethod
    def read(self, image: ImageId) -> bytes | Image.Image:
        """Read one image. This is the only method that a subclass must define.

        Args:
            image: Which image to read.

        Returns:
            The bytes of the image file, or a PIL image if there is no file. Bytes are better: they need no decoding
            when the image's feature maps are in the cache.

        Raises:
            DataError: If the image cannot be read. The message should name it.
        """

    def load(self, image: ImageId) -> Image.Image:
        """Read and decode one image.

        Args:
            image: Which image to load.

        Returns:
            The picture in 8-bit RGB, as a viewer would show it.

        Raises:
            DataError: If the image is missing, damaged or too large.
        """
        return self.photo(image).load()

    def photo(self, image: ImageId) -> Photo:
        """Wrap one image without reading it.

        Args:
            image: Which image to wrap.

        Returns:
            A handle that reads and decodes the image when asked, and holds its name for error messages.
        """
        return Photo(self.image_name(image), partial(self.read, image), thread_safe=self.thread_safe)

    def image_name(self, image: ImageId) -> str:
        """Name one image for messages and predictions.

        Args:
            image: Which image to name.

        Returns:
            Its file name if it has one. The default is "class name/position".
        """
        return f"{self.class_names[image.label]}/{image.position}"

    def path(self, image: ImageId) -> Path | None:
        """Locate one image on disk.

        Args:
            image: Which image to locate.

        Returns:
            Its file, or `None` if it has no file to itself.
        """
        return None

    def ids(self) -> Iterator[ImageId]:
        """Yield the id of every image, class by class."""
        for label, size in enumerate(self.class_sizes):
            for position in range(size):
                yield ImageId(label, position)

    def pairs(self) -> list[tuple[ImageId, int | str]]:
        """Return (id, class name) for every image, in the order of the source. A class without a name is a number."""
        return [(image, self.class_names[image.label]) for image in self.ids()]

    def summary(self) -> str:
        """Return the line that commands print to say what they have read: the layout, the split and the counts."""
        classes = counted(len(self.class_names), "class", "classes")
        images = counted(sum(map(int, self.class_sizes)), "image", "images")
        if self.skipped_rows:
            images += f", without {counted(self.skipped_rows, 'bad row', 'bad rows')}"
        return plain_text(f"Read {self.name}: {self.layout}, {_split_text(self)}, {classes}, {images}.")

    @property
    def omniglot_strokes(self) -> Literal["black", "white"] | None:
        """The colour of the pen if this set is Omniglot, the only one with alphabets, and otherwise `None`.

        The original drawings are black on white. Meta-Dataset's records hold their negatives.
        """
        if self.hierarchy is None or self.hierarchy.kind != "bilevel":
            return None
        return "white" if self.official else "black"

    # Results and run folders store these hashes, so their values must never change.

    def content_key(self, image: ImageId) -> str:
        """Hash one image for the fingerprints. A subclass may override this with a cheaper hash.

        Args:
            image: Which image to hash.

        Returns:
            A text that changes whenever the picture does. The default is `photo(image).key()`.

        Raises:
            DataError: If the image cannot be read.
        """
        return self.photo(image).key()

    def fingerprint(self) -> str:
        """Return a hash that tells different copies of a dataset apart.

        It covers the names and sizes of the classes, and up to nine images that are spread over each class. An image
        that cannot be read is no error here: it counts as missing.
        """
        sample = []
        for label, size in enumerate(map(int, self.class_sizes)):
            step = size // _SAMPLED_PER_CLASS + 1
            sample += [ImageId(label, position) for position in range(size - 1, 0, -step)]
        return digest(self.released_fingerprint(), [_key_if_readable(self, image) for image in sample])

    def released_fingerprint(self) -> str:
        """Return the fingerprint that the first release stored. It covers only the first image of each class."""
        sizes = [int(size) for size in self.class_sizes]
        first_keys = [_key_if_readable(self, ImageId(label, 0)) for label, size in enumerate(sizes) if size]
        return digest(list(self.class_names), sizes, first_keys)

    def has_fingerprint(self, stored: str) -> bool:
        """Check whether a file was made from this data.

        Args:
            stored: The fingerprint in the file, which any release may have written.

        Returns:
            Whether it is a fingerprint of this set.
        """
        return stored == self.fingerprint() or stored == self.released_fingerprint()


def photo_of(images: ImageSet, image: ImageId) -> Photo:
    """Like `images.photo(image)`, but it also respects a subclass that overrides `load`.

    Such a subclass may change the picture in any way, so the photo then holds the loaded pixels and not the file.
    """
    if type(images).load is ImageSet.load:
        return images.photo(image)
    return Photo(images.image_name(image), partial(images.load, image), thread_safe=images.thread_safe)


def _key_if_readable(images: ImageSet, image: ImageId) -> str | None:
    try:
        return images.content_key(image)
    except (DataError, OSError):  # an unreadable image is an error only for the work that uses it
        return None


def _split_text(images: ImageSet) -> str:
    if images.unsplit:
        return "no split"
    text = "all splits" if images.split == "all" else f"{images.split} split"
    if images.image_splits:
        text += " of the images"
    if images.split_file:
        source = Path(images.split_file).absolute()
        text += f" by the lists in {source.name}" if source.is_dir() else f" by {source.name}"
    return text
