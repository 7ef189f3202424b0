"""Omniglot (Lake et al. 2015) as it is distributed, with Meta-Dataset's split and class order."""

from pathlib import Path

from gemd_plugin.adapters.folders import FileSet, class_folders, list_files
from gemd_plugin.adapters.splits import classes_for, select_classes
from gemd_plugin.data.images import find_folders
from gemd_plugin.data.source import Hierarchy

_BACKGROUND, _EVALUATION = "images_background", "images_evaluation"
# The five smallest background alphabets, in the official order.
_VALIDATION_ALPHABETS = (
    "Blackfoot_(Canadian_Aboriginal_Syllabics)",
    "Ojibwe_(Canadian_Aboriginal_Syllabics)",
    "Inuktitut_(Canadian_Aboriginal_Syllabics)",
    "Tagalog",
    "Alphabet_of_the_Magi",
)


class OmniglotSet(FileSet):
    """Black strokes on white, as drawn. `alphabets` names the groups of its hierarchy."""

    alphabets: list[str]


def omniglot_parts(root: Path) -> dict[str, Path]:
    """The background and evaluation folders, of which `root` may be one; empty for any other dataset."""
    if root.absolute().name in (_BACKGROUND, _EVALUATION):
        return {root.absolute().name: root}
    return {name: root / name for name in (_BACKGROUND, _EVALUATION) if (root / name).is_dir()}


def open_omniglot(root: Path, split: str, split_file: Path | None) -> OmniglotSet:
    """Classes are named `<alphabet>-<character>`. A split file of such names replaces the official split."""
    parts = {name: find_folders(folder) for name, folder in omniglot_parts(root).items()}
    background = {alphabet.name: alphabet for alphabet in parts.get(_BACKGROUND, [])}
    alphabets = {
        "train": [alphabet for name, alphabet in background.items() if name not in _VALIDATION_ALPHABETS],
        "valid": [background[name] for name in _VALIDATION_ALPHABETS if name in background],
        "test": parts.get(_EVALUATION, []),
    }
    official = {
        part: [
            (f"{alphabet.name}-{name}", folder) for alphabet in own for name, folder in class_folders(alphabet).items()
        ]
        for part, own in alphabets.items()
    }
    folders = {name: folder for classes in official.values() for name, folder in classes}
    if split_file is None:
        names = select_classes({part: [name for name, _ in own] for part, own in official.items()}, split, root)
    else:
        names = classes_for(list(folders), split, split_file, root)
    groups: dict[str, list[int]] = {}
    for label, name in enumerate(names):
        groups.setdefault(folders[name].parent.name, []).append(label)
    images = OmniglotSet(root, split, list_files(root, folders, names), split_file)
    images.alphabets, images.hierarchy = (list(groups), Hierarchy("bilevel", tuple(map(tuple, groups.values()))))
    return images
