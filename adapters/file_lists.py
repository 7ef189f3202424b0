"""Datasets given as lists of files: Ravi and Larochelle's CSV files, and the JSON files of Chen et al."""

import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path, PurePosixPath

from gemd_plugin.adapters.folders import FileSet
from gemd_plugin.adapters.splits import by_split, plain_name, select_classes, split_of
from gemd_plugin.adapters.text import read_columns, read_json_object, read_text
from gemd_plugin.data.images import find_folders
from gemd_plugin.errors import DataError

# What each kind of list must mention, which tells it from another file that is called test.csv.
_KEYWORDS = {".json": "image_names", ".csv": "filename"}


def find_file_lists(root: Path) -> dict[str, Path]:
    """Each split's list. Chen et al.'s scripts leave both kinds, and then only the JSON names real files."""
    no_class_folders = {folder.name for folder in find_folders(root)} <= {"images", "split", "splits"}
    for suffix, keyword in _KEYWORDS.items():
        for folder in filter(Path.is_dir, (root, root / "split", root / "splits")):
            paths = sorted(p for p in folder.iterdir() if p.suffix.lower() == suffix and split_of(p.stem))
            if paths and (no_class_folders or any(keyword in read_text(path).lower() for path in paths)):
                return by_split(paths)
    return {}


def open_file_lists(root: Path, lists: Mapping[str, Path], split: str) -> FileSet:
    """Classes and files are sorted, so the order of the rows changes nothing."""
    classes: dict[str, dict[str, list[str]]] = {part: {} for part in lists}
    for part, path in lists.items():
        rows = _read_json(path) if path.suffix.lower() == ".json" else read_columns(path, ("filename", "label"))
        if not rows:
            raise DataError(f"{path} lists no images. Fill or remove it.")
        for label, file in sorted((plain_name(label), file) for file, label in rows):
            classes[part].setdefault(label, []).append(file.replace("\\", "/"))
    _warn_of_twins(root, (label for own in classes.values() for label in own))
    wanted = select_classes(classes, split, root)
    files, seen = {}, set()
    for part, path in lists.items():
        for label in filter(classes[part].__contains__, wanted):
            files[label] = sorted(_locate(root, path, label, classes[part][label]))
            for file in files[label]:
                if file in seen:  # it could be both support and query
                    raise DataError(f"{path} lists {file} a second time. Keep one row for each image.")
                seen.add(file)
    return FileSet(root, split, {label: files[label] for label in wanted})


def _warn_of_twins(root: Path, labels: Iterable[str]) -> None:
    """Labels such as cat and CAT may be two classes, but more often one was mistyped."""
    first: dict[str, str] = {}
    for label in labels:
        key = re.sub(r"[\s.]", "", unicodedata.normalize("NFKC", label).casefold())
        if (twin := first.setdefault(key, label)) != label:
            message = f"The lists in {root} have both {twin!r} and {label!r}, which count as two classes."
            warnings.warn(message, stacklevel=2)


def _read_json(path: Path) -> list[tuple[str, ...]]:
    content = read_json_object(path)
    names, files, labels = (content.get(key) for key in ("label_names", "image_names", "image_labels"))
    if not (isinstance(names, list) and isinstance(files, list) and isinstance(labels, list)):
        raise DataError(f"{path} must hold the lists label_names, image_names and image_labels.")
    if len(files) != len(labels):
        raise DataError(f"{path} has {len(files)} image_names but {len(labels)} image_labels.")
    for file, label in zip(files, labels, strict=True):
        if not isinstance(file, str) or type(label) is not int or not 0 <= label < len(names):
            raise DataError(f"{path} pairs {file!r} with {label!r}, not a path with an index of label_names.")
    return [(file, str(names[label])) for file, label in zip(files, labels, strict=True)]


def _locate(root: Path, listing: Path, label: str, files: list[str]) -> list[str]:
    """Where the listed files are, as paths that are absolute or below `root`."""
    folders: dict[PurePosixPath, Path] = {}  # as listed -> as found, which spares a search for each file
    found = []
    for path in map(PurePosixPath, files):
        likely = [folders[path.parent] / path.name] if path.parent in folders else []
        place = next((own for own in chain(likely, _places(path, label)) if (root / own).is_file()), None)
        if place is None:
            raise DataError(
                f"{listing} lists {path}, which is neither in {root} nor in {root / 'images'}. "
                "Put the images there, or correct the list."
            )
        folders[path.parent] = place.parent
        found.append(place.as_posix())
    return found


def _places(path: PurePosixPath, label: str) -> Iterator[Path]:
    """Lists often hold another machine's paths, so every ending is tried, the longest first."""
    endings = [Path(*path.parts[start:]) for start in range(len(path.parts))]
    endings.insert(-1, Path(label, path.name))
    for ending in endings:
        for place in (str(ending), str("images" / ending)):
            spellings = (place, unicodedata.normalize("NFC", place), unicodedata.normalize("NFD", place))
            yield from map(Path, dict.fromkeys(spellings))
