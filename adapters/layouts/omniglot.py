"""Omniglot (Lake et al. 2015) as it is distributed, with Meta-Dataset's split and class order."""

from functools import partial
from pathlib import Path

from gemd_plugin.adapters.catalogue import Catalogue, ClassFiles, FileSet
from gemd_plugin.adapters.layouts.benchmark import benchmark_reader
from gemd_plugin.adapters.tree import Folder
from gemd_plugin.data.source import Hierarchy

_BACKGROUND = "images_background"
_EVALUATION = "images_evaluation"
# The five smallest background alphabets, in the official order.
_VALIDATION_ALPHABETS = (
    "Blackfoot_(Canadian_Aboriginal_Syllabics)",
    "Ojibwe_(Canadian_Aboriginal_Syllabics)",
    "Inuktitut_(Canadian_Aboriginal_Syllabics)",
    "Tagalog",
    "Alphabet_of_the_Magi",
)


class OmniglotSet(FileSet):
    """Omniglot's drawings, in black on white. `alphabets` has the name of each group of `hierarchy`."""

    def __init__(self, alphabet_of: dict[str, str], root: Path, split: str, files: ClassFiles, layout: str) -> None:
        super().__init__(root, split, files, layout)
        groups: dict[str, list[int]] = {}
        for label, name in enumerate(files):
            groups.setdefault(alphabet_of[name], []).append(label)
        self.alphabets = list(groups)
        self.hierarchy = Hierarchy("bilevel", tuple(tuple(labels) for labels in groups.values()))


@benchmark_reader
def read(root: Folder) -> Catalogue | None:
    """Read Omniglot if `root` holds `images_background` or `images_evaluation`, or is one of these two folders.

    The classes are named `<alphabet>-<character>`.
    """
    halves = {root.name: root} if root.name in (_BACKGROUND, _EVALUATION) else root.folders
    if _BACKGROUND not in halves and _EVALUATION not in halves:
        return None
    background = halves[_BACKGROUND].folders if _BACKGROUND in halves else {}
    evaluation = halves[_EVALUATION].folders if _EVALUATION in halves else {}
    alphabets = {
        "train": [alphabet for name, alphabet in background.items() if name not in _VALIDATION_ALPHABETS],
        "valid": [background[name] for name in _VALIDATION_ALPHABETS if name in background],
        "test": list(evaluation.values()),
    }
    alphabet_of: dict[str, str] = {}
    parts: dict[str, ClassFiles] = {split: {} for split in alphabets}
    for split in alphabets:
        for alphabet in alphabets[split]:
            characters = {f"{alphabet.name}-{name}": folder.images() for name, folder in alphabet.image_folders.items()}
            parts[split] |= characters
            alphabet_of |= dict.fromkeys(characters, alphabet.name)
    return Catalogue(parts, "Omniglot", benchmark_root=root, make_set=partial(OmniglotSet, alphabet_of))
