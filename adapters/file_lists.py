"""Datasets given as lists of files: Ravi and Larochelle's CSV files, and the JSON files of Chen et al."""

from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from gemd_plugin.adapters.folders import FileSet
from gemd_plugin.adapters.splits import by_split, select_classes, split_of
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
        rows = (
            _read_json(path) if path.suffix.lower() == ".json" else read_columns(path, ("filename", "label"))
        )
        if not rows:
            raise DataError(f"{path} lists no images. Fill or remove it.")
        for file, label in sorted(rows, key=lambda row: row[1]):
            classes[part].setdefault(label, []).append(file.replace("\\", "/"))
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
    """Where the listed files are. Lists often hold another machine's paths, so their ends are tried too."""
    folders: dict[PurePosixPath, Path] = {}  # as listed -> as found
    found = []
    for path in map(PurePosixPath, files):
        if path.parent not in folders or not (root / folders[path.parent] / path.name).is_file():
            parts = path.parent.parts
            ends = [*(Path(*parts[start:]) for start in range(len(parts))), Path(label), Path()]
            places = [base / end for end in ends for base in (Path(), Path("images"))]
            place = next((place for place in places if (root / place / path.name).is_file()), None)
            if place is None:
                raise DataError(
                    f"{listing} lists {path}, which is neither in {root} nor in {root / 'images'}. "
                    "Put the images there, or correct the list."
                )
            folders[path.parent] = place
        found.append((folders[path.parent] / path.name).as_posix())
    return found
