"""What a classifier remembers of its corrections, so that none is applied twice.

Without this, a removed photo would look like one that has moved, and the same correction would next remove its copy in
another class. The history holds hashes only, so the name of a removed photo is forgotten.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from gemd_plugin.classifier.gallery import PhotoEntry
from gemd_plugin.classifier.labels import Label
from gemd_plugin.data.tables import cell_forms
from gemd_plugin.files import digest

_MOST_PARTS = 5  # of the end of a removed photo's path


@dataclass(frozen=True)
class History:
    """How often each event has happened. An event is a hash from one of the functions below."""

    counts: Counter[str] = field(default_factory=Counter)

    def __contains__(self, event: str) -> bool:
        return event in self.counts

    def with_events(self, events: Iterable[str]) -> "History":
        return History(self.counts + Counter(set(events)))

    def revision(self, entry: PhotoEntry) -> int:
        """Return how often the photo was relabelled or removed."""
        return self.counts[photo_changed(entry)]

    def removed_alike(self, key: str, name: str) -> int:
        """Return how many parts at the end `name` shares with the path of a removed photo of this content."""
        return sum(event in self for event in _path_ends(key, name))


def path_corrected(name: str, label: Label | None) -> str:
    """The photo of this name or path got this label. With `None`, it was removed."""
    return digest("path", name, None if label is None else str(label))


def photo_changed(entry: PhotoEntry) -> str:
    return digest("photo", entry.key, entry.name)


def class_renamed(label: Label) -> str:
    return digest("class", str(label))


def photo_removed(entry: PhotoEntry) -> Iterator[str]:
    for name in {entry.file, *cell_forms(entry.name)} - {""}:
        yield path_corrected(name, None)
        yield from _path_ends(entry.key, name)


def with_slashes(name: str) -> str:
    return name.replace("\\", "/")


def path_parts(name: str) -> list[str]:
    return with_slashes(name).split("/")


def _path_ends(key: str, name: str) -> list[str]:
    parts = path_parts(name)[-_MOST_PARTS:]
    return [digest("end", key, parts[start:]) for start in range(len(parts))]
