"""Finding the folders of a dataset's splits and classes."""

import re

from gemd_plugin.adapters.catalogue import UNSPLIT, Catalogue
from gemd_plugin.adapters.names import class_like, is_generic_name, parse_split_name, splits_of
from gemd_plugin.adapters.tree import Folder
from gemd_plugin.errors import DataError

_MAX_WRAPPERS = 3
# "train", "valid" and "novel" are missing here, because classes are often called so.
_HELD_OUT = re.compile(r"(test|testing|val|validation)[-_ ]?(set|data|images)?", re.IGNORECASE)


def path_to_data(top: Folder) -> list[Folder]:
    """Return the folders from `top` down to the one that holds the data. Archives often wrap it in a few more."""
    chain = [top]
    while len(chain) <= _MAX_WRAPPERS:
        inner = _wrapped_folder(chain[-1])
        if inner is None or inner.listing.images:  # a folder with images in it is a class
            break
        chain.append(inner)
    return chain


def _wrapped_folder(folder: Folder) -> Folder | None:
    if split_folders(folder):
        return None
    processed = folder.folders.get("processed")  # where learn2learn puts CIFAR-FS
    if processed and split_folders(processed):
        return processed
    candidates = folder.folders if len(folder.folders) == 1 else folder.image_folders
    return next(iter(candidates.values())) if len(candidates) == 1 else None


def split_folders(parent: Folder) -> dict[str, Folder]:
    """Return the folder of each split, or nothing if `parent` is not laid out in splits.

    A class may be called "train" too, so only a folder with further folders of images counts as a split.
    """
    families: dict[tuple[str, ...], list[str]] = {}
    has_other_data = False
    for name, folder in parent.image_folders.items():
        parsed = parse_split_name(name)
        if parsed is None:
            has_other_data |= bool(folder.image_folders) or not is_generic_name(name)
        elif folder.image_folders:
            families.setdefault(parsed.family, []).append(name)

    for family in sorted(families, key=len):  # `train` is preferred to `cars_train`
        folders: dict[str, Folder] = {}
        for name, split in splits_of(families[family]).items():
            if split in folders:
                raise DataError(
                    f"{folders[split].path} and {parent.path / name} both hold the {split} split. Remove one."
                )
            folders[split] = parent.folders[name]
        # A single split counts only if it has a plain name, and nothing beside it could be a class.
        if len(folders) > 1 or (folders and not family and not has_other_data):
            return folders
    return {}


def class_folders(data: Folder, *, every_folder: bool = False) -> dict[str, dict[str, Folder]]:
    """Return the folder of each class, for each split. A split without class folders is left out.

    Args:
        every_folder: Whether a folder such as `test` is a class too, when it lies among other classes.
    """
    parents = {split: _below_wrappers(folder) for split, folder in split_folders(data).items()}
    if splits := {split: parent.image_folders for split, parent in parents.items() if parent.image_folders}:
        return splits
    classes = data.image_folders
    if len(class_like(classes)) > 1 and not every_folder:
        classes = {name: folder for name, folder in classes.items() if not _HELD_OUT.fullmatch(name)}
    return _splits_inside(classes) or ({UNSPLIT: classes} if classes else {})


def _below_wrappers(folder: Folder) -> Folder:
    """Go down into train/images/, or an archive's seg_train/seg_train/."""
    while len(folder.image_folders) == 1:
        [inner] = folder.image_folders.values()
        if not is_generic_name(inner.name) and inner.name != folder.name:
            break
        folder = inner
    return folder


def _splits_inside(classes: dict[str, Folder]) -> dict[str, dict[str, Folder]]:
    """Read `<class>/<split>/<images>`, if most classes hold several splits. Loose images count as train."""
    splits: dict[str, dict[str, Folder]] = {}
    divided = 0
    for name, folder in classes.items():
        inner = splits_of(filter(is_generic_name, folder.image_folders))
        divided += len({*inner.values(), *(["train"] if folder.listing.images else [])}) > 1
        for inner_name, split in inner.items():
            splits.setdefault(split, {})[name] = folder.folders[inner_name]
    return splits if divided > len(classes) / 2 else {}


def catalogue_of_folders(folders: dict[str, dict[str, Folder]], data: Folder) -> Catalogue:
    """List the images of what `class_folders` has returned for `data`."""
    parts = {split: {name: folder.images() for name, folder in classes.items()} for split, classes in folders.items()}
    if any(name != folder.name for classes in folders.values() for name, folder in classes.items()):
        catalogue = Catalogue(parts, "splits inside class folders", splits_inside_classes=True)
        if "train" not in parts:
            catalogue.add_rest("train", {name: folder.images() for name, folder in data.image_folders.items()})
        return catalogue
    return Catalogue(parts, "split folders" if parts and UNSPLIT not in parts else "class folders")
