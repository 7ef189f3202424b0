"""Which classes belong to which split."""

import os
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from gemd_plugin.adapters.names import SPLITS, plain_name, splits_of
from gemd_plugin.adapters.tree import named_path
from gemd_plugin.data.source import EmptySplitError, ImageSet
from gemd_plugin.data.text import read_json_object
from gemd_plugin.errors import DataError, DataWarning, a_few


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


def image_splits(classes: Mapping[str, Collection[str]]) -> tuple[str, ...]:
    """The first split and those that mostly repeat its classes, if any does. A few shared classes are a leak."""
    first, *later = [split for split in SPLITS if classes.get(split)] or [""]
    same = [split for split in later if 2 * len(set(classes[split]) & set(classes[first])) > len(classes[split])]
    return (first, *same) if same else ()


def filled_splits(classes: Mapping[str, Collection[object]]) -> tuple[str, ...]:
    return tuple(split for split in SPLITS if classes.get(split))


def empty_split(origin: Path, split: str, others: Iterable[str]) -> EmptySplitError:
    choices = ", ".join(dict.fromkeys(others)) or "none"
    return EmptySplitError(
        f"{origin} has no classes in the {split} split. The splits that have some: {choices}. Pick one with --split."
    )


def find_split_file(folder: Path) -> Path | None:
    """`<folder>_splits.json` beside the folder, or `splits.json` inside it."""
    absolute = named_path(folder)
    found = [path for path in (Path(f"{absolute}_splits.json"), absolute / "splits.json") if os.path.lexists(path)]
    if len(found) > 1:
        raise DataError(f"Both {found[0]} and {found[1]} split {folder}. Remove one, or name the split file to use.")
    return found[0] if found else None


def read_split_file(path: Path) -> dict[str, list[str]]:
    """Meta-Dataset's form: a JSON object with each split's class names."""
    content, listed = read_json_object(path), {}
    splits = splits_of(content)
    for key, names in content.items():
        if (split := splits.get(key)) is None:
            raise DataError(f"{path} has the key {key!r}. A split file's keys are train, valid and test.")
        if split in listed:
            raise DataError(f"{path} gives the {split} split twice, once as {key!r}. Merge the two lists.")
        if not isinstance(names, list) or not all(type(name) in (str, int) for name in names):
            raise DataError(f"In {path}, {key!r} must be a list of class names.")
        listed[split] = [plain_name(str(name)) for name in names]
    return listed


def listed_classes(
    names: Sequence[str], split: str, listed: Mapping[str, Sequence[str]], source: Path, origin: Path
) -> list[str]:
    """Of the classes `names` of `origin`, those that `source` lists in `split`, in its order."""
    every = select_classes(listed, "all", source)
    present = {plain_name(name): name for name in names}
    unlisted = [present[key] for key in sorted(present.keys() - set(every))]
    if split == "all":
        return [present[key] for key in every if key in present] + unlisted
    wanted = select_classes(listed, split, source)
    if missing := [key for key in wanted if key not in present]:
        raise DataError(f"{source} names classes that {origin} lacks: {a_few(missing)}. Correct or remove them.")
    if unlisted:
        warnings.warn(
            f"{source} puts these classes in no split, so they are unused: {a_few(unlisted)}.",
            DataWarning,
            stacklevel=2,
        )
    return [present[key] for key in wanted]


def assign_classes(images: ImageSet, names: Sequence[str], split_file: Path | None, origin: Path) -> list[str]:
    """For a source that is no tree of files: those of its classes that are in `images.split`, which notes how."""
    images.unsplit = split_file is None
    if split_file is None:
        refuse_validation(images.split, origin)
        return list(names)
    listed = read_split_file(split_file)
    images.split_file, images.splits = str(split_file), filled_splits(listed)
    return listed_classes(names, images.split, listed, split_file, origin)


def refuse_validation(split: str, origin: Path) -> None:
    """Data without a split serves all its classes as every other split."""
    if split == "valid":
        raise EmptySplitError(
            f"{origin} has no validation classes, since nothing splits it. Write a split file, "
            '{"train": [class names], "valid": [...], "test": [...]}, as splits.json inside the folder.'
        )


def refuse_split_file(origin: Path, split_file: Path | None) -> None:
    if split_file is not None:
        raise ValueError(f"{origin} has a split of its own, so {split_file} cannot apply. Leave the file out.")
