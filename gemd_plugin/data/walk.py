"""The one folder walk. Links are followed, and whatever cannot be followed or listed is reported."""

import os
from collections.abc import Iterator
from pathlib import PurePath
from typing import NamedTuple

from gemd_plugin.files import user_path

# HEIC is listed although it needs pillow-heif: an error serves better than photos dropped in silence.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".heic", ".heif"),
)
_SYSTEM_FOLDERS = frozenset(
    {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
)


class Listing(NamedTuple):
    """One folder's visible files, sorted by name. `parts` lead to it from where the walk began.

    `fault` says why it is not entered, and `links` names those of its entries that are links.
    """

    parts: tuple[str, ...]
    images: list[str]
    others: list[str]
    links: list[str]
    fault: str | None = None


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def walk(folder: str | os.PathLike[str]) -> Iterator[Listing]:
    """A folder, then its sub-folders in depth, by name. Hidden entries and those of systems are skipped."""
    return _walk(os.fspath(folder), (), ())


def find_photo_files(folder: str) -> Iterator[tuple[str, str | None]]:
    """The photos below a folder, by paths that begin as typed, and beside them (path, fault) for what was skipped."""
    for listing in walk(user_path(folder)):
        place = os.path.join(folder, *listing.parts)  # noqa: PTH118 (keeps the path as it was typed)
        if listing.fault:
            yield place, listing.fault
        yield from ((os.path.join(place, name), None) for name in listing.images)  # noqa: PTH118


def _walk(path: str, parts: tuple[str, ...], ancestors: tuple[PurePath, ...]) -> Iterator[Listing]:
    real = PurePath(os.path.realpath(path))
    if any(ancestor.is_relative_to(real) for ancestor in ancestors):
        yield Listing(parts, [], [], [], "is a link back to a folder that holds it")
        return
    listing, inner = Listing(parts, [], [], []), []
    try:
        with os.scandir(path) as entries:
            visible = [entry for entry in entries if entry.name[0] != "." and entry.name not in _SYSTEM_FOLDERS]
    except OSError as error:
        broken = os.path.lexists(path) and not os.path.exists(path)  # noqa: PTH110
        yield listing._replace(
            fault="is a link that leads nowhere" if broken else f"cannot be listed: {error.strerror}"
        )
        return
    for entry in sorted(visible, key=lambda entry: entry.name):
        if entry.is_symlink():
            listing.links.append(entry.name)
        broken = entry.is_symlink() and not os.path.exists(entry.path)  # noqa: PTH110
        # A broken link may have led to a folder. One with an image's name fails by that name when it is read.
        if not is_image_name(entry.name) if broken else entry.is_dir():
            inner.append(entry)
        else:
            (listing.images if is_image_name(entry.name) else listing.others).append(entry.name)
    yield listing
    for entry in inner:
        yield from _walk(entry.path, (*parts, entry.name), (*ancestors, real))
