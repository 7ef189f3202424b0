"""Reading every image of a dataset once, to find those that cannot be read and those that are copies."""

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
from gemd_plugin.files import digest
from gemd_plugin.progress import progress_bar

_SIDE = 16  # of the thumbnails that are compared
_TOLERANCE = 0.06  # their root-mean-square difference, as a share of their own contrast
_NEIGHBOURS = 3
_CHUNK = 64


class Member(NamedTuple):
    images: ImageSet
    image: ImageId

    @property
    def name(self) -> str:
        return self.images.image_name(self.image)

    @property
    def class_name(self) -> str:
        return self.images.class_names[self.image.label]


class Findings(NamedTuple):
    """`copies` are groups with the same pixels. `lookalikes` are groups that differ as by resizing or compression."""

    unreadable: list[str]
    copies: list[list[Member]]
    lookalikes: list[list[Member]]


def check_images(sets: Sequence[ImageSet], progress: bool = False) -> Findings:
    members = (Member(images, image) for images in sets for image in images.ids())
    unreadable: list[str] = []
    groups: dict[str, list[Member]] = {}
    pictured, thumbnails = [], bytearray()
    with progress_bar(sum(sum(images.class_sizes) for images in sets), "checking", "image", show=progress) as bar:
        for member, glance in _glances(members):
            if isinstance(glance, DataError):
                unreadable.append(str(glance))
            else:
                groups.setdefault(glance[0], []).append(member)
                if glance[1] and len(groups[glance[0]]) == 1:
                    pictured.append(member)
                    thumbnails += glance[1]
            bar.update()
    alike = _alike(np.frombuffer(thumbnails, np.uint8).reshape(-1, _SIDE, _SIDE, 3))
    copies = [group for group in groups.values() if len(group) > 1]
    return Findings(list(dict.fromkeys(unreadable)), copies, [[pictured[row] for row in rows] for rows in alike])


def _glances(members: Iterator[Member]) -> Iterator[tuple[Member, tuple[str, bytes] | DataError]]:
    """On threads, since decoders release the interpreter's lock, and a few chunks at a time to bound the memory."""
    workers = min(os.cpu_count() or 1, 16)
    with ThreadPoolExecutor(workers) as pool:
        while chunks := [chunk for _ in range(workers) if (chunk := list(islice(members, _CHUNK)))]:
            for done in pool.map(lambda chunk: [(member, _glance(member)) for member in chunk], chunks):
                yield from done


def _glance(member: Member) -> tuple[str, bytes] | DataError:
    """A hash of the pixels, and a thumbnail. Ready features have none."""
    photo = photo_of(*member)
    try:
        if isinstance(content := photo.read(), dict):
            return photo.key(content), b""
        picture = load_image(content, photo.name, as_stored=photo.as_stored, at_least=256)
    except DataError as error:
        return error
    return digest(picture.size, picture.tobytes()), picture.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR).tobytes()


def _alike(thumbnails: np.ndarray) -> list[list[int]]:
    """Groups of rows of [N, side, side, 3]. A tree of coarser versions proposes the pairs to compare."""
    from scipy.sparse import coo_matrix
    from scipy.sparse.csgraph import connected_components
    from scipy.spatial import KDTree

    if (count := len(thumbnails)) < 2:
        return []
    coarse = thumbnails.reshape(count, 4, _SIDE // 4, 4, -1).mean((2, 4), dtype=np.float32).reshape(count, 16)
    # Averaging only shrinks a difference, and no contrast is above 128, so no pair lies beyond this bound.
    nearest = KDTree(coarse).query(coarse, _NEIGHBOURS + 1, eps=3, distance_upper_bound=4 * 128 * _TOLERANCE)[1]
    pairs = np.array(
        [(row, other) for row, own in enumerate(nearest.tolist()) for other in own if row != other < count]
    )
    close = []
    for start in range(0, len(pairs), 4096):
        first, second = (thumbnails[rows].astype(np.float32) for rows in pairs[start : start + 4096].T)
        difference, contrast = np.square(first - second).mean((1, 2, 3)), first.var((1, 2)).mean(1)
        close += pairs[start : start + 4096][difference < _TOLERANCE**2 * contrast].tolist()
    links = coo_matrix((np.ones(len(close)), np.array(close, int).reshape(-1, 2).T), (count, count))
    groups: dict[int, list[int]] = {}
    for row, group in enumerate(connected_components(links, directed=False)[1].tolist()):
        groups.setdefault(group, []).append(row)
    return [rows for rows in groups.values() if len(rows) > 1]
