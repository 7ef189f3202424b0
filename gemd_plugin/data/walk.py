"""Walking through folders. Links are followed, and a folder that cannot be entered is reported."""

import os
from collections.abc import Iterator
from pathlib import PurePath
from typing import NamedTuple

from gemd_plugin.files import user_path

# HEIC is listed although it needs pillow-heif: an error is better than dropping photos in silence.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".heic", ".heif"),
)
_SYSTEM_FOLDERS = frozenset(
    {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
)


class Listing(NamedTuple):
    """The visible files of one folder, sorted by name.

    Attributes:
        parts: The names of the folders that lead from the start of the walk to this one.
        images, others: The names of the image files, and of the other files.
        links: The names of the files and sub-folders that are symbolic links.
        fault: If the folder could not be entered, the reason. It continues a sentence that begins with the path.
    """

    parts: tuple[str, ...]
    images: list[str]
    others: list[str]
    links: list[str]
    fault: str | None = None


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def walk(folder: str | os.PathLike[str]) -> Iterator[Listing]:
    """List a folder and then its sub-folders, depth first and by name. Hidden and system entries are skipped."""
    return _walk(os.fspath(folder), (), ())


def find_photo_files(folder: str) -> Iterator[tuple[str, str | None]]:
    """Yield (path, None) for each photo below `folder`, and (path, fault) for each folder that cannot be entered.

    The paths begin with `folder` exactly as the user typed it, which `pathlib` would normalise.
    """
    for listing in walk(user_path(folder)):
        parent = os.path.join(folder, *listing.parts)  # noqa: PTH118
        if listing.fault:
            yield parent, listing.fault
        for name in listing.images:
            yield os.path.join(parent, name), None  # noqa: PTH118


def _walk(path: str, parts: tuple[str, ...], ancestors: tuple[PurePath, ...]) -> Iterator[Listing]:
    listing = Listing(parts, images=[], others=[], links=[])
    real_path = PurePath(os.path.realpath(path))
    if any(ancestor.is_relative_to(real_path) for ancestor in ancestors):
        yield listing._replace(fault="is a link back to a folder that holds it")
        return
    try:
        with os.scandir(path) as entries:
            visible = [entry for entry in entries if entry.name[0] != "." and entry.name not in _SYSTEM_FOLDERS]
    except OSError as error:
        fault = "is a link that leads nowhere" if _is_broken_link(path) else f"cannot be listed: {error.strerror}"
        yield listing._replace(fault=fault)
        return
    folders = []
    for entry in sorted(visible, key=lambda entry: entry.name):
        if entry.is_symlink():
            listing.links.append(entry.name)
        if _counts_as_folder(entry):
            folders.append(entry)
        elif is_image_name(entry.name):
            listing.images.append(entry.name)
        else:
            listing.others.append(entry.name)
    yield listing
    for folder in folders:
        yield from _walk(folder.path, (*parts, folder.name), (*ancestors, real_path))


def _counts_as_folder(entry: os.DirEntry[str]) -> bool:
    """A broken link is taken for a folder, so that the walk reports it. A broken image is reported when it is read."""
    if entry.is_symlink() and _is_broken_link(entry.path):
        return not is_image_name(entry.name)
    return entry.is_dir()


def _is_broken_link(path: str) -> bool:
    return os.path.lexists(path) and not os.path.exists(path)  # noqa: PTH110
