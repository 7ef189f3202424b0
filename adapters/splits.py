"""Which classes belong to which split."""

import os
import unicodedata
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from gemd_plugin.adapters.text import read_json_object
from gemd_plugin.errors import DataError, a_few

SPLITS = ("train", "valid", "test")
_SPELLINGS = {
    **dict.fromkeys(("train", "training", "base"), "train"),
    **dict.fromkeys(("valid", "val", "validation"), "valid"),
    **dict.fromkeys(("test", "testing", "novel"), "test"),
}


class EmptySplitError(DataError):
    """The dataset is sound, but has no class in the split that was asked for."""


def split_of(word: str) -> str | None:
    """The split that a key, file or folder of this name stands for."""
    return _SPELLINGS.get(word.strip().lower())


def by_split(paths: Iterable[Path]) -> dict[str, Path]:
    """Those of the files or folders that are named after a split."""
    found: dict[str, Path] = {}
    for path in paths:
        if split := split_of(path.name if path.is_dir() else path.stem):
            if split in found:
                raise DataError(f"{found[split]} and {path} both hold the {split} split. Remove one.")
            found[split] = path
    return {split: found[split] for split in SPLITS if split in found}


def select_classes(classes: Mapping[str, Iterable[str]], split: str, origin: Path, remedy: str = "") -> list[str]:
    """The class names of one split, or of all in the order train, valid, test. No class may be in two."""
    homes: dict[str, str] = {}
    for home in SPLITS:
        for name in classes.get(home, ()):
            if name in homes:
                places = f"twice in {home}" if homes[name] == home else f"in both {homes[name]} and {home}"
                raise DataError(
                    f"{origin} has the class {name!r} {places}. Few-shot splits must not share classes. "
                    + (remedy or "Keep it in one place.")
                )
            homes[name] = home
    if not (chosen := [name for name, home in homes.items() if split in (home, "all")]):
        raise empty_split(origin, split, homes.values())
    return chosen


def empty_split(origin: Path, split: str, others: Iterable[str]) -> EmptySplitError:
    choices = ", ".join(dict.fromkeys(others)) or "none"
    return EmptySplitError(f"{origin} has no classes in the {split} split. The splits that have some: {choices}.")


def named_path(folder: Path) -> Path:
    """The absolute path without dots. A link keeps the name that the user gave it."""
    return Path(os.path.normpath(folder.absolute()))


def find_split_file(folder: Path) -> Path | None:
    """`<folder>_splits.json` beside the folder, or `splits.json` inside it."""
    absolute = named_path(folder)
    found = [path for path in (Path(f"{absolute}_splits.json"), absolute / "splits.json") if os.path.lexists(path)]
    if len(found) > 1:
        raise DataError(f"Both {found[0]} and {found[1]} split {folder}. Remove one, or name the split file to use.")
    return found[0] if found else None


def classes_for(names: Sequence[str], split: str, split_file: Path | None, origin: Path) -> list[str]:
    """Of the classes `names` of a source with no split of its own, those in `split`."""
    if split_file is None:
        if split == "valid":
            raise EmptySplitError(
                f"{origin} has no validation classes, since nothing splits it. Write a split file, "
                '{"train": [class names], "valid": [...], "test": [...]}, as splits.json inside the folder.'
            )
        return list(names)
    listed = _read_split_file(split_file)
    every = select_classes(listed, "all", split_file)
    present = {plain_name(name): name for name in names}
    unlisted = [present[key] for key in sorted(present.keys() - set(every))]
    if split == "all":
        return [present[key] for key in every if key in present] + unlisted
    wanted = select_classes(listed, split, split_file)
    if missing := [key for key in wanted if key not in present]:
        raise DataError(f"{split_file} names classes that {origin} lacks: {a_few(missing)}. Correct or remove them.")
    if unlisted:
        warnings.warn(
            f"{split_file} puts these classes in no split, so they are unused: {a_few(unlisted)}.", stacklevel=2
        )
    return [present[key] for key in wanted]


def plain_name(name: str) -> str:
    """macOS stores an accent apart from its letter, and editors together with it."""
    return unicodedata.normalize("NFC", name.strip())


def _read_split_file(path: Path) -> dict[str, list[str]]:
    listed: dict[str, list[str]] = {}
    for key, names in read_json_object(path).items():
        if (split := split_of(key)) is None:
            raise DataError(f"{path} has the key {key!r}. A split file's keys are train, valid and test.")
        if split in listed:
            raise DataError(f"{path} gives the {split} split twice, once as {key!r}. Merge the two lists.")
        if not isinstance(names, list) or not all(type(name) in (str, int) for name in names):
            raise DataError(f"In {path}, {key!r} must be a list of class names.")
        listed[split] = [plain_name(str(name)) for name in names]
    return listed
