"""Finding copies of one image."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from gemd_plugin.data.images import file_size
from gemd_plugin.data.source import ImageId, ImageSet

Item = TypeVar("Item")


def find_copies(images: ImageSet) -> list[list[ImageId]]:
    """Groups of images with the same content. A file is read only if another has its size."""
    suspects = _groups(images.ids(), lambda image: (path := images.path(image)) and file_size(path))
    return sorted(copies for alike in suspects for copies in _groups(alike, images.content_key))


def _groups(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return [group for group in groups.values() if len(group) > 1]
