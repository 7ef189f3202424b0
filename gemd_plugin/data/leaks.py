"""Leaks: images that are on both sides of a test. They are judged by content, and never by a name.

Two images are the same if their files are, if their pixels are, or if their ready features are. A copy that was
resized or compressed again is not found here; `gemd data` lists those as look-alikes.
"""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import count, islice
from typing import NamedTuple

from gemd_plugin.data.features import FeatureSet
from gemd_plugin.data.photo import Content
from gemd_plugin.data.source import ImageId, ImageSet, photo_of
from gemd_plugin.errors import DataError, DataWarning, ResultWarning, a_few

# Of each set, only so much is compared, which keeps the check to a few seconds.
_MAX_IMAGES = 100_000
_MAX_READ_BYTES = 2**30
_MAX_DECODED_PIXELS = 50_000_000
_MAX_DECODED_IMAGES = 2_000
_PRIME = 2**31 - 1  # steps of this length visit each position of a class once


class Leak(NamedTuple):
    """The names of the test images that the other side holds too, and the number of test images that were compared."""

    names: list[str]
    compared: int

    def __bool__(self) -> bool:
        return bool(self.names)

    @property
    def share(self) -> float:
        return len(self.names) / max(self.compared, 1)


class ImageKeys(NamedTuple):
    """The keys of one image: that of its file, and that of its pixels if it was decoded."""

    name: str
    keys: tuple[str, ...]


def leak_between(seen: Iterable[ImageKeys], tested: Sequence[ImageKeys]) -> Leak:
    """Compare test images with the images that a model learns from, or is tuned on."""
    seen_keys = {key for image in seen for key in image.keys}
    return Leak([image.name for image in tested if not seen_keys.isdisjoint(image.keys)], len(tested))


def image_keys(images: ImageSet, *, decode: bool = True) -> list[ImageKeys]:
    """Hash the images of a set. Of a large set, a sample that is spread over every class is taken.

    Args:
        decode: Whether to hash pixels too, which finds a copy in another format.
    """
    found = []
    read_bytes = decoded_pixels = 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DataWarning)  # an odd image is named when it is used
        for number, image in enumerate(
            islice(_in_turns(images), None if isinstance(images, FeatureSet) else _MAX_IMAGES)
        ):
            photo = photo_of(images, image)._replace(as_stored=False)
            with suppress(DataError):  # an unreadable image matters only to the work that uses it
                content = photo.read()
                keys = [photo.key(content)]
                may_decode = decode and number < _MAX_DECODED_IMAGES and decoded_pixels < _MAX_DECODED_PIXELS
                if isinstance(content, bytes) and may_decode:
                    picture = photo.decode(content)
                    keys.append(photo.key(picture))
                    decoded_pixels += picture.width * picture.height
                found.append(ImageKeys(images.image_name(image), tuple(keys)))
                read_bytes += _size(content)
            if read_bytes > _MAX_READ_BYTES:
                break
    return found


def describe(leak: Leak, seen: ImageSet, tested: ImageSet) -> str:
    return (
        f"{len(leak.names):,} of {leak.compared:,} images of {_title(tested)} have the same content as images of "
        f"{_title(seen)}: {a_few(leak.names)}."
    )


def warn_of_leaks(seen_sets: Iterable[ImageSet], tested_sets: Iterable[ImageSet], *, decode: bool = True) -> None:
    """Warn for each pair of a set that is learned from and a set that is tested on, if they share images."""
    tested = [(images, image_keys(images, decode=decode)) for images in tested_sets]
    for seen in seen_sets if tested else ():
        seen_keys = image_keys(seen, decode=decode)
        for images, tested_keys in tested:
            if leak := leak_between(seen_keys, tested_keys):
                remedy = "After training on that data, the accuracy on these is too high. `gemd data` lists the copies."
                warnings.warn(f"{describe(leak, seen, images)} {remedy}", ResultWarning, stacklevel=2)


def _title(images: ImageSet) -> str:
    return images.name if images.unsplit else f"{images.name} ({images.split} split)"


def _in_turns(images: ImageSet) -> Iterator[ImageId]:
    """Yield one image of every class, then a second of every class, and so on, from all over each class."""
    labels = list(range(len(images.class_sizes)))
    for position in count():
        labels = [label for label in labels if position < images.class_sizes[label]]
        if not labels:
            return
        yield from (ImageId(label, position * _PRIME % int(images.class_sizes[label])) for label in labels)


def _size(content: Content) -> int:
    if isinstance(content, bytes):
        return len(content)
    if isinstance(content, dict):
        return sum(maps.nbytes for maps in content.values())
    return 3 * content.width * content.height
