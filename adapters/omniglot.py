"""Omniglot (Lake et al. 2015) as it is distributed, with Meta-Dataset's split and class order."""

from functools import partial
from pathlib import Path

from gemd_plugin.adapters.catalogue import Catalogue, Classes, FileSet
from gemd_plugin.adapters.folders import class_folders
from gemd_plugin.adapters.tree import Folder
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

    def __init__(self, alphabet_of: dict[str, str], root: Path, split: str, files: Classes, layout: str) -> None:
        super().__init__(root, split, files, layout)
        groups: dict[str, list[int]] = {}
        for label, name in enumerate(files):
            groups.setdefault(alphabet_of[name], []).append(label)
        self.alphabets, self.hierarchy = list(groups), Hierarchy("bilevel", tuple(map(tuple, groups.values())))


def read_omniglot(root: Folder) -> Catalogue | None:
    """Classes are named `<alphabet>-<character>`. `root` holds the background and evaluation folders, or is one."""
    halves = {root.name: root} if root.name in (_BACKGROUND, _EVALUATION) else root.folders
    if not halves.keys() & {_BACKGROUND, _EVALUATION}:
        return None
    background, evaluation = (halves[name].folders if name in halves else {} for name in (_BACKGROUND, _EVALUATION))
    alphabets = {
        "train": [alphabet for name, alphabet in background.items() if name not in _VALIDATION_ALPHABETS],
        "valid": [background[name] for name in _VALIDATION_ALPHABETS if name in background],
        "test": list(evaluation.values()),
    }
    alphabet_of: dict[str, str] = {}
    parts: dict[str, Classes] = {split: {} for split in alphabets}
    for split, own in alphabets.items():
        for alphabet in own:
            characters = {f"{alphabet.name}-{name}": files for name, files in class_folders(alphabet).items()}
            parts[split] |= characters
            alphabet_of |= dict.fromkeys(characters, alphabet.name)
    return Catalogue(parts, "Omniglot", root=root, make=partial(OmniglotSet, alphabet_of))
