"""Which classes belong to which split, and the JSON split files that say so."""

import os
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import combinations
from pathlib import Path

from gemd_plugin.adapters.names import SPLITS, splits_of
from gemd_plugin.adapters.tree import absolute_path
from gemd_plugin.data.class_names import plain_name
from gemd_plugin.data.source import EmptySplitError
from gemd_plugin.data.text import read_json_object
from gemd_plugin.errors import DataError, DataWarning, a_few


def select_classes(
    classes: Mapping[str, Iterable[str]], split: str, origin: Path, remedy: str = "Keep it in one place."
) -> list[str]:
    """Return the class names of one split, or of "all" in the order train, valid, test. No class may occur twice."""
    split_of_class: dict[str, str] = {}
    for listed_split in SPLITS:
        for name in classes.get(listed_split, ()):
            if name in split_of_class:
                earlier = split_of_class[name]
                places = f"twice in {earlier}" if earlier == listed_split else f"in both {earlier} and {listed_split}"
                raise DataError(
                    f"{origin} has the class {name!r} {places}. Few-shot splits must not share classes. {remedy}"
                )
            split_of_class[name] = listed_split
    selected = [name for name in split_of_class if split in (split_of_class[name], "all")]
    if not selected:
        raise empty_split(origin, split, split_of_class.values())
    return selected


def image_splits(classes: Mapping[str, Collection[str]]) -> tuple[str, ...]:
    """Return the splits that hold different images of the same classes, as in an ordinary dataset.

    A later split counts if more than half of its classes are in the first, or if it has all training classes.
    """
    splits = nonempty_splits(classes)
    if not splits:
        return ()
    first_classes = set(map(plain_name, classes[splits[0]]))
    repeats = []
    for split in splits[1:]:
        shared = first_classes & set(map(plain_name, classes[split]))
        if len(shared) > len(classes[split]) / 2 or (splits[0] == "train" and shared == first_classes):
            repeats.append(split)
    return (splits[0], *repeats) if repeats else ()


def check_splits(classes: Mapping[str, Collection[str]], origin: Path) -> None:
    """Two splits must either have no class in common, or hold different images of mostly the same classes."""
    names = {split: [plain_name(name) for name in classes[split]] for split in classes}
    same_classes = image_splits(names)
    repeats = same_classes[1:]
    disjoint = {split: names[split] for split in names if split not in repeats}
    select_classes(disjoint, "all", origin, "Keep it in one place, or give the data of a single split.")
    for first, later in combinations(nonempty_splits(disjoint), 2):
        _check_not_respelled(names[first], names[later], f"In {origin}, the classes of {first}", later)
    for later in repeats:
        first = same_classes[0]
        if new := sorted(set(names[later]) - set(names[first])):
            message = f"In {origin}, {later} has classes that {first} lacks: {a_few(new)}."
            warnings.warn(message, DataWarning, stacklevel=2)


def _check_not_respelled(first: list[str], later: list[str], subject: str, later_split: str) -> None:
    """Cat and cat, 007 and 7, or names and their numbers would make a split of the images look like one of classes."""
    loose_first, loose_later = ({name.casefold().lstrip("0") for name in names} for names in (first, later))
    are_numbered = [all(map(str.isdigit, names)) for names in (first, later)]
    same_count = len(first) == len(later) > 1
    if len(loose_first & loose_later) > len(later) / 2 or (same_count and sum(are_numbered) == 1):
        raise DataError(
            f"{subject} ({a_few(first)}) look like those of {later_split} ({a_few(later)}) under other names. Name "
            "each class alike in both, or give the data of a single split."
        )


def nonempty_splits(classes: Mapping[str, Collection[object]]) -> tuple[str, ...]:
    return tuple(split for split in SPLITS if classes.get(split))


def empty_split(origin: Path, split: str, others: Iterable[str]) -> EmptySplitError:
    choices = ", ".join(dict.fromkeys(others)) or "none"
    return EmptySplitError(
        f"{origin} has no classes in the {split} split. The splits that have some: {choices}. Pick one with --split."
    )


def find_split_file(folder: Path) -> Path | None:
    """Look for `<folder>_splits.json` beside the folder, and for `splits.json` inside it."""
    absolute = absolute_path(folder)
    paths = [path for path in (Path(f"{absolute}_splits.json"), absolute / "splits.json") if os.path.lexists(path)]
    if len(paths) > 1:
        raise DataError(f"Both {paths[0]} and {paths[1]} split {folder}. Remove one, or name the split file to use.")
    return paths[0] if paths else None


def read_split_file(path: Path) -> dict[str, list[str]]:
    """Read a JSON object that lists the class names of each split, as Meta-Dataset's split files do."""
    content = read_json_object(path)
    splits = splits_of(content)
    listed = {}
    for key, names in content.items():
        if key not in splits:
            raise DataError(f"{path} has the key {key!r}. A split file's keys are train, valid and test.")
        if splits[key] in listed:
            raise DataError(f"{path} gives the {splits[key]} split twice, once as {key!r}. Merge the two lists.")
        if not isinstance(names, list) or not all(type(name) in (str, int) for name in names):
            raise DataError(f"In {path}, {key!r} must be a list of class names.")
        listed[splits[key]] = [plain_name(str(name)) for name in names]
    return listed


def listed_classes(
    names: Sequence[str], split: str, listed: Mapping[str, Sequence[str]], list_path: Path, origin: Path
) -> list[str]:
    """Return the classes of a dataset that a split file puts in `split`, in the order of that file.

    Args:
        names: All class names of the dataset, which lies at `origin`.
        listed: The class names of each split, as read from `list_path`.
    """
    all_listed = select_classes(listed, "all", list_path)
    present = {plain_name(name): name for name in names}
    unlisted = [present[name] for name in sorted(present.keys() - set(all_listed))]
    if split == "all":
        return [present[name] for name in all_listed if name in present] + unlisted
    wanted = select_classes(listed, split, list_path)
    missing = [name for name in wanted if name not in present]
    if missing:
        raise DataError(f"{list_path} names classes that {origin} lacks: {a_few(missing)}. Correct or remove them.")
    if unlisted:
        warnings.warn(
            f"{list_path} puts these classes in no split, so they are unused: {a_few(unlisted)}.",
            DataWarning,
            stacklevel=2,
        )
    return [present[name] for name in wanted]


def refuse_validation(split: str, origin: Path) -> None:
    """Data without a split gives all its classes for "train" and for "test", but has none for "valid"."""
    if split == "valid":
        raise EmptySplitError(
            f"{origin} has no validation classes, because it has no split. Write a split file, "
            '{"train": [class names], "valid": [...], "test": [...]}, as splits.json inside the folder.'
        )


def refuse_split_file(origin: Path, split_file: Path | None) -> None:
    if split_file is not None:
        raise ValueError(f"{origin} has a split of its own, so {split_file} cannot apply. Leave the file out.")
