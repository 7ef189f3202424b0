"""Telling from a folder's contents how it is laid out."""

from pathlib import Path

from gemd_plugin.adapters.folders import open_class_folders, open_split_folders, split_folders
from gemd_plugin.adapters.omniglot import omniglot_parts, open_omniglot
from gemd_plugin.adapters.splits import find_split_file
from gemd_plugin.data.source import ImageSet


def open_location(location: str, split: str, split_file: Path | None) -> ImageSet | None:
    root = Path(location).expanduser()
    if location == "digits" and not root.is_dir():
        from gemd_plugin.adapters.digits import Digits

        return Digits(split, split_file)
    if not location or not root.is_dir():
        return None
    if omniglot_parts(root):
        return open_omniglot(root, split, split_file)
    if parts := split_folders(root):
        return open_split_folders(root, parts, split)
    return open_class_folders(root, split, split_file or find_split_file(root))
