"""What the names of files and folders say: which split they hold, or that they name no class."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

SPLITS = ("train", "valid", "test")
_SPELLINGS = {
    **dict.fromkeys(("train", "training", "base"), "train"),
    **dict.fromkeys(("valid", "val", "validation"), "valid"),
    **dict.fromkeys(("test", "testing", "novel"), "test"),
}
# Words that stand for the first of these splits that nothing else holds.
_STAND_INS = {
    **dict.fromkeys(("eval", "evaluation", "holdout"), ("test", "valid")),
    **{"dev": ("valid",), "trainval": ("train",)},
}
_FILLERS = (
    "meta|sets?|data|dataset|splits?|lists?|images?|imgs?|photos?|pics?|pictures?|files?|labels|classes"
    "|annotations?|metadata|jpe?g|png|all|raw|parts?|batch|shard|folder|unknown|unlabell?ed"
)
_WORD = re.compile(rf"(?:meta)?({'|'.join([*_SPELLINGS, *_STAND_INS])})(?:{_FILLERS}|label|class)?")


class SplitName(NamedTuple):
    """A name such as `cars_train_images`: its split's word, and the `family` (cars) that its siblings share."""

    word: str
    family: tuple[str, ...]


def plain_name(name: str) -> str:
    """macOS stores an accent apart from its letter, and editors together with it."""
    return unicodedata.normalize("NFC", name.strip())


def words(name: str) -> list[str]:
    found = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+", unicodedata.normalize("NFKC", name))
    return " ".join(found).lower().replace("train val", "trainval").split()


def split_of(word: str) -> str | None:
    """The split that exactly this word stands for."""
    return _SPELLINGS.get(word.strip().lower())


@lru_cache(maxsize=4096)
def split_name(name: str) -> SplitName | None:
    matches = {word: _WORD.fullmatch(word) for word in words(name)}
    found = [match[1] for match in matches.values() if match]
    if len({_SPELLINGS.get(word, word) for word in found}) != 1:
        return None
    family = [word for word, match in matches.items() if not (match or _is_filler(word) or word in ("label", "class"))]
    return SplitName(found[0], tuple(family))


def splits_of(names: Iterable[str]) -> dict[str, str]:
    """The split of each of some siblings that has one. `train` displaces `train_images`, and that `trainval`."""
    named = {name: own.word for name in names if (own := split_name(name))}
    found = {name: split for name in named if (split := split_of(name))}
    found |= {name: split for name, word in named.items() if (split := split_of(word)) and split not in found.values()}
    for name, word in named.items():
        if found and (free := [split for split in _STAND_INS.get(word, ()) if split not in found.values()]):
            found[name] = free[0]
    return found


def split_in(folders: Iterable[str]) -> str | None:
    """The split that the innermost of nested folders with a split's name stands for."""
    named = [own.word for own in map(split_name, folders) if own and not any(map(str.isalpha, own.family))]
    return _SPELLINGS.get(named[-1]) if named else None


def is_container(name: str) -> bool:
    """Whether a folder's name, such as `images`, `train` or `part_2`, says nothing of what its images show."""
    if re.search(r"\b(part|batch|shard) \d+$", " ".join(words(name))):
        return True
    own = [word for word in words(name) if not word.isdigit()]
    return bool(own) and all(_is_filler(word) or _WORD.fullmatch(word) for word in own)


def _is_filler(word: str) -> bool:
    return re.fullmatch(_FILLERS, word) is not None
