"""Reading every image of a dataset once, to find the unreadable ones and the duplicates."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple

import numpy as np
from PIL import Image

from gemd_plugin.data.images import load_image
from gemd_plugin.data.source import ImageId, ImageSet, photo_of
from gemd_plugin.errors import DataError
from gemd_plugin.progress import progress_bar

_SIDE = 16  # of the thumbnails that are compared
_TOLERANCE = 0.06  # look-alikes differ by less: the RMS difference of two thumbnails, over the first one's deviation
_NEIGHBOURS = 3  # each thumbnail is compared with this many others
_IMAGES_PER_CHUNK = 64
_PAIRS_PER_CHUNK = 4096


class ImageInSet(NamedTuple):
    images: ImageSet
    image: ImageId

    @property
    def name(self) -> str:
        return self.images.image_name(self.image)

    @property
    def class_name(self) -> str:
        return self.images.class_names[self.image.label]


class Findings(NamedTuple):
    """What `check_images` found.

    Attributes:
        unreadable: The error message of each image that cannot be read.
        unfaithful: A sentence for each image that 8-bit RGB cannot show faithfully.
        copies: Groups of images with the same pixels.
        lookalikes: Groups of images that differ only a little, as they do after resizing or compression.
    """

    unreadable: list[str]
    unfaithful: list[str]
    copies: list[list[ImageInSet]]
    lookalikes: list[list[ImageInSet]]


class _Signature(NamedTuple):
    """The key of an image's pixels, and its thumbnail. Ready features have no thumbnail."""

    key: str
    thumbnail: bytes | None
    losses: Sequence[str] = ()


def check_images(sets: Sequence[ImageSet], progress: bool = False) -> Findings:
    all_images = (ImageInSet(images, image) for images in sets for image in images.ids())
    total = sum(sum(images.class_sizes) for images in sets)
    unreadable: list[str] = []
    unfaithful: list[str] = []
    by_key: dict[str, list[ImageInSet]] = {}
    distinct: list[ImageInSet] = []  # the image of each thumbnail
    thumbnails = bytearray()
    with progress_bar(total, "checking", "image", show=progress) as bar:
        for image, signature in _signatures(all_images):
            bar.update()
            if isinstance(signature, DataError):
                unreadable.append(str(signature))
                continue
            unfaithful += signature.losses
            if signature.thumbnail is not None and signature.key not in by_key:
                distinct.append(image)
                thumbnails += signature.thumbnail
            by_key.setdefault(signature.key, []).append(image)
    similar = _similar_groups(np.frombuffer(thumbnails, np.uint8).reshape(-1, _SIDE, _SIDE, 3))
    return Findings(
        unreadable=list(dict.fromkeys(unreadable)),
        unfaithful=unfaithful,
        copies=[group for group in by_key.values() if len(group) > 1],
        lookalikes=[[distinct[index] for index in group] for group in similar],
    )


def _signatures(images: Iterator[ImageInSet]) -> Iterator[tuple[ImageInSet, _Signature | DataError]]:
    """Decoders release the GIL, so threads help. Each gets one chunk at a time, which keeps the memory small."""

    def work(chunk: list[ImageInSet]) -> list[tuple[ImageInSet, _Signature | DataError]]:
        return [(image, _signature(image)) for image in chunk]

    workers = min(os.cpu_count() or 1, 16)
    with ThreadPoolExecutor(workers) as pool:
        while True:
            chunks = [list(islice(images, _IMAGES_PER_CHUNK)) for _ in range(workers)]
            if not any(chunks):
                return
            for results in pool.map(work, chunks):
                yield from results


def _signature(image: ImageInSet) -> _Signature | DataError:
    photo = photo_of(image.images, image.image)
    losses: list[str] = []

    def on_loss(name: str, loss: str) -> None:
        losses.append(f"{name} {loss}")

    try:
        content = photo.read()
        if isinstance(content, dict):
            return _Signature(photo.key(content), None)
        picture = load_image(content, photo.name, as_stored=photo.as_stored, at_least=256, on_loss=on_loss)
    except DataError as error:
        return error
    # The key of the picture, and not of the file, also finds a copy in another format.
    return _Signature(photo.key(picture), picture.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR).tobytes(), losses)


def _similar_groups(thumbnails: np.ndarray) -> list[list[int]]:
    """Group the indices of thumbnails [N, side, side, 3] that look alike, directly or through others."""
    from scipy.sparse import coo_matrix
    from scipy.sparse.csgraph import connected_components

    count = len(thumbnails)
    if count < 2:
        return []
    pairs = _candidate_pairs(thumbnails)
    is_similar = np.zeros(len(pairs), bool)
    for start in range(0, len(pairs), _PAIRS_PER_CHUNK):
        chunk = slice(start, start + _PAIRS_PER_CHUNK)
        first = thumbnails[pairs[chunk, 0]].astype(np.float32)
        second = thumbnails[pairs[chunk, 1]].astype(np.float32)
        squared_difference = np.square(first - second).mean((1, 2, 3))
        variance = first.var((1, 2)).mean(1)
        is_similar[chunk] = squared_difference < _TOLERANCE**2 * variance
    edges = pairs[is_similar]
    graph = coo_matrix((np.ones(len(edges)), edges.T), (count, count))
    _, components = connected_components(graph, directed=False)
    groups: dict[int, list[int]] = {}
    for index, component in enumerate(components.tolist()):
        groups.setdefault(component, []).append(index)
    return [group for group in groups.values() if len(group) > 1]


def _candidate_pairs(thumbnails: np.ndarray) -> np.ndarray:
    """Pair each thumbnail with its nearest neighbours, judged on grey versions of 4x4 pixels. Returns [pairs, 2]."""
    from scipy.spatial import KDTree

    count = len(thumbnails)
    coarse = thumbnails.reshape(count, 4, _SIDE // 4, 4, -1).mean((2, 4), dtype=np.float32).reshape(count, 16)
    # No look-alikes are further apart: averaging only shrinks a difference, and a deviation is at most 128.
    max_distance = 4 * 128 * _TOLERANCE
    _, neighbours = KDTree(coarse).query(coarse, _NEIGHBOURS + 1, eps=3, distance_upper_bound=max_distance)
    first = np.arange(count).repeat(_NEIGHBOURS + 1)
    second = neighbours.ravel()  # the tree gives `count` for a neighbour that it did not find
    return np.stack([first, second], axis=1)[(second != first) & (second < count)]
