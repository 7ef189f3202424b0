"""What the name of a file or folder says: which split it holds, or that it is not the name of a class."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import NamedTuple

SPLITS = ("train", "valid", "test")
_SPELLINGS = {
    **dict.fromkeys(("train", "training", "base"), "train"),
    **dict.fromkeys(("valid", "val", "validation"), "valid"),
    **dict.fromkeys(("test", "testing", "novel"), "test"),
}
# Each of these words means the first of its splits that no other file or folder holds.
_STAND_INS = {
    **dict.fromkeys(("eval", "evaluation", "holdout"), ("test", "valid")),
    "dev": ("valid",),
    "trainval": ("train",),
}
_GENERIC_WORDS = (
    "meta|sets?|data|dataset|splits?|lists?|images?|imgs?|photos?|pics?|pictures?|files?|labels|classes"
    "|annotations?|metadata|jpe?g|png|all|raw|parts?|batch|shard|folder|unknown|unlabell?ed"
)
# Also matches "metatrain" and "testset". The group is the split's word.
_SPLIT_WORD = re.compile(rf"(?:meta)?({'|'.join([*_SPELLINGS, *_STAND_INS])})(?:{_GENERIC_WORDS}|label|class)?")


class SplitName(NamedTuple):
    """The parts of a name such as `cars_train_images`.

    Attributes:
        word: The word for the split, here "train".
        family: The other words, without generic ones, here ("cars",). The splits of one dataset share them.
    """

    word: str
    family: tuple[str, ...]

    @property
    def is_plain(self) -> bool:
        """Whether the name has no other words, except for generic ones and numbers."""
        return not any(word.isalpha() for word in self.family)


def split_of(word: str) -> str | None:
    """Return the split that exactly this word means: "valid" for "Val", but `None` for "val_images"."""
    return _SPELLINGS.get(word.strip().lower())


@lru_cache(maxsize=4096)
def parse_split_name(name: str) -> SplitName | None:
    """Return `None` if the name mentions no split, or several."""
    split_words, family = [], []
    for word in dict.fromkeys(_words(name)):
        if match := _SPLIT_WORD.fullmatch(word):
            split_words.append(match[1])
        elif not _is_generic_word(word) and word not in ("label", "class"):
            family.append(word)
    if len({_SPELLINGS.get(word, word) for word in split_words}) != 1:
        return None
    return SplitName(split_words[0], tuple(family))


def splits_of(names: Iterable[str]) -> dict[str, str]:
    """Map names that lie side by side to their splits. A name without a split is left out.

    Where several could hold one split, `train` is preferred to `train_images`, and that to `trainval`.
    """
    words = {name: parsed.word for name in names if (parsed := parse_split_name(name))}
    splits = {name: split for name in words if (split := split_of(name))}
    exact_splits = set(splits.values())
    for name, word in words.items():
        split = split_of(word)
        if split and split not in exact_splits:
            splits[name] = split
    if not splits:  # a stand-in counts only beside a real split
        return splits
    for name, word in words.items():
        free = [split for split in _STAND_INS.get(word, ()) if split not in splits.values()]
        if free:
            splits[name] = free[0]
    return splits


def split_in_path(folders: Iterable[str]) -> str | None:
    """Return the split that the folders of a path name. If several do, the innermost decides."""
    words = [parsed.word for parsed in map(parse_split_name, folders) if parsed and parsed.is_plain]
    return _SPELLINGS.get(words[-1]) if words else None


def is_generic_name(name: str) -> bool:
    """Whether a folder's name, such as `images`, `train` or `part_2`, says nothing about what its images show."""
    if re.search(r"\b(part|batch|shard) \d+$", " ".join(_words(name))):
        return True
    words = [word for word in _words(name) if not word.isdigit()]
    return bool(words) and all(_is_generic_word(word) or _SPLIT_WORD.fullmatch(word) for word in words)


def class_like(names: Collection[str]) -> list[str]:
    """Return the names that may be classes. Generic ones may not, nor a pair such as `cars_train` and `cars_test`."""
    split_names = {name: parsed for name in names if (parsed := parse_split_name(name))}
    family_sizes = Counter(parsed.family for parsed in split_names.values())
    of_splits = {name for name, parsed in split_names.items() if family_sizes[parsed.family] > 1}
    return [name for name in names if name not in of_splits and not is_generic_name(name)]


def joined_labels(labels: Collection[str]) -> set[str]:
    """Return the labels that are made of several others, such as "cat;dog" beside "cat" and "dog"."""
    known = set(labels)

    def is_made_of_labels(label: str, separator: str) -> bool:
        parts = _parts(label, separator)
        return bool(parts) and known.issuperset(parts)

    joined = {label for label in known if re.fullmatch(r"\[.*,.*\]", label)}  # a list, as Python or JSON writes it
    positions = {(part, position) for label in known for position, part in enumerate(_parts(label, "[;|]"))}
    # In a taxonomy such as "aves;strix", each part keeps its position.
    single = known | {part for part, count in Counter(part for part, _ in positions).items() if count > 1}
    if any(part in single for part, _ in positions):
        joined |= {label for label in known if _parts(label, "[;|]")}
    joined |= {label for label in known if is_made_of_labels(label, "[,+/&]")}
    joined_by_spaces = {label for label in known if is_made_of_labels(label, " ")}
    # Among many classes, a few names such as "baseball bat" are made of other names by chance.
    return joined | joined_by_spaces if len(joined_by_spaces) > len(known) / 10 else joined


def _parts(label: str, separator: str) -> list[str]:
    parts = [part.strip() for part in re.split(separator, label)]
    return parts if len(parts) > 1 else []


def _words(name: str) -> list[str]:
    """Cut a name such as "CarsTrain_2" into ["cars", "train", "2"]."""
    pieces = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+", unicodedata.normalize("NFKC", name))
    return " ".join(pieces).lower().replace("train val", "trainval").split()


def _is_generic_word(word: str) -> bool:
    return re.fullmatch(_GENERIC_WORDS, word) is not None
