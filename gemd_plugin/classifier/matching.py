"""Finds the photos that corrections mean. A photo may have moved, and it may have copies in other classes."""

import os
import warnings
from collections.abc import Collection, Iterator, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from gemd_plugin.classifier.gallery import PhotoEntry
from gemd_plugin.classifier.labels import Label, as_classes, check_class_name
from gemd_plugin.data.photo import Photo
from gemd_plugin.data.tables import cell_forms, is_number
from gemd_plugin.errors import DataError, DataWarning, a_few
from gemd_plugin.files import digest, user_path


class Correction(NamedTuple):
    """A change to one photo, or to all photos below a folder.

    Attributes:
        label: The new label, or `None` to remove the photo.
        key: The hash of the photo's content, if it is known. Only a photo with this content is then changed.
        may_add: Whether a photo that the classifier does not hold is added. Otherwise such a photo is an error.
        origin: The start of an error message, such as "fix.csv, line 3: ".
    """

    photo: Photo
    label: Label | None
    key: str = ""
    may_add: bool = False
    origin: str = ""


class Matches(NamedTuple):
    """What some corrections do.

    Attributes:
        new_labels: The new label of each entry that they mean, or `None` if it is removed.
        additions: The photos to add, with their labels.
        not_found: The corrections with a key that mean no entry.
        traces: The `trace` of each correction.
    """

    new_labels: dict[PhotoEntry, Label | None]
    additions: list[tuple[Photo, Any]]
    not_found: list[Correction]
    traces: set[str]


def trace(name: str, label: Label | None) -> str:
    """A hash that says "the photo of this name or path got this label", or for `None` "it is gone".

    A classifier keeps these as its history. Otherwise a removed photo would look like one that has moved, and the same
    correction would next remove its copy in another class.
    """
    return digest(name, None if label is None else str(label))


def traces_of(entry: PhotoEntry, label: Label | None) -> set[str]:
    return {trace(name, label) for name in (entry.file, *cell_forms(entry.name)) if name}


def match(
    corrections: Sequence[Correction],
    entries: Sequence[PhotoEntry],
    classes: Sequence[Label],
    whose: str,
    history: Collection[str] = (),
) -> Matches:
    """Find the entries that the corrections mean. Messages call them "the {whose} photos"."""
    finder = _EntryFinder(entries, history)
    matches = Matches({}, [], [], set())
    repeated, renamed = [], []
    for correction in corrections:
        name = correction.photo.name
        try:
            label = None if correction.label is None else _checked_label(correction.label, classes)
            correction = correction._replace(label=label)
            key = correction.key or _key_if_readable(correction.photo)
            found = finder.by_name(correction, key)
            if not found and finder.is_applied(correction, key):
                repeated.append(name)
                continue
            if not found:
                found = finder.by_content(correction, key)
                if correction.key:
                    renamed += [entry.name for entry in found if _common_end(name, entry.name) == 0]
            _add_match(matches, correction, found, entries, whose)
            matches.traces.update(trace(known_as, label) for known_as in _names_of(correction, key))
        except ValueError as error:
            raise DataError(f"{correction.origin}{error}") from None

    not_found = [correction.photo.name for correction in matches.not_found]
    for names, remark in (
        (not_found, f"are not among the {whose} photos, and are passed over"),
        (repeated, "were corrected or removed earlier, and are passed over"),
        (renamed, "are corrected because they have the content of a row's photo, although their names differ"),
    ):
        if names:
            warnings.warn(f"These photos {remark}: {a_few(names)}.", DataWarning, stacklevel=4)
    return matches


def _add_match(
    matches: Matches, correction: Correction, found: Sequence[PhotoEntry], entries: Sequence[PhotoEntry], whose: str
) -> None:
    if found:
        for entry in found:
            if matches.new_labels.setdefault(entry, correction.label) != correction.label:
                raise ValueError(f"{entry.name} is corrected twice, in different ways. Keep one correction.")
    elif correction.may_add:
        matches.additions.append((correction.photo, correction.label))
    elif correction.key:  # a page's row is not a typing mistake
        matches.not_found.append(correction)
    else:
        raise ValueError(
            f"{correction.photo.name} is not among the {whose} photos, which have names such as {entries[0].name}. "
            "Check its path."
        )


class _EntryFinder:
    """Looks up entries. `key` is always the hash of the correction's photo, or "" if that is not known."""

    def __init__(self, entries: Sequence[PhotoEntry], history: Collection[str]) -> None:
        self._history = history
        self._class_names = {str(entry.label) for entry in entries}
        self._by_key: dict[str, list[PhotoEntry]] = {}
        self._by_file: dict[str, list[PhotoEntry]] = {}
        self._by_name: dict[str, list[PhotoEntry]] = {}
        for entry in entries:
            self._by_key.setdefault(entry.key, []).append(entry)
            self._by_file.setdefault(entry.file, []).append(entry)
            for name in {_with_slashes(form) for form in cell_forms(entry.name)}:
                self._by_name.setdefault(name, []).append(entry)

    def by_name(self, correction: Correction, key: str) -> list[PhotoEntry]:
        """Return the entries that the correction names: by their file, by their name, or by a folder above them."""
        name = _with_slashes(correction.photo.name)
        path = _absolute(name)
        named = self._by_name.get(name, [])
        # With `may_add`, a file that has changed must not match its old entry: it is to be read again.
        if correction.key or (correction.may_add and key):
            return [entry for entry in self._by_key.get(key, []) if entry in named or entry.file == path]
        if path in self._by_file:
            return self._by_file[path]
        if key:  # the photo can be read, so its content decides
            return []
        if len(named) > 1:
            raise ValueError(f"{len(named)} photos are called {name}. Give the photo itself, or its full path.")
        if named or not name:  # an empty name must not mean the current folder
            return named
        files_below = [file for file in self._by_file if file.startswith(path + os.sep)]
        return [entry for file in files_below for entry in self._by_file[file]]

    def is_applied(self, correction: Correction, key: str) -> bool:
        """Whether the history explains why no entry has the correction's name."""
        names = list(_names_of(correction, key))
        if not correction.may_add and any(trace(name, None) in self._history for name in names):
            return True
        copy_has_label = any(entry.label == correction.label for entry in self._by_key.get(key, []))
        return copy_has_label and any(trace(name, correction.label) in self._history for name in names)

    def by_content(self, correction: Correction, key: str) -> list[PhotoEntry]:
        """Return the entries with the photo's content. Of several copies, take those whose paths end most alike."""
        name = correction.photo.name
        copies = self._by_key.get(key, [])
        if correction.key:  # a page names photos as they are held, so another class's folder holds another copy
            copies = [entry for entry in copies if not self._in_two_classes(name, entry.name)]
        likeness = [_common_end(name, entry.name) for entry in copies]
        return [entry for entry, alike in zip(copies, likeness, strict=True) if alike == max(likeness)]

    def _in_two_classes(self, name: str, other: str) -> bool:
        folders = {*_parts(name)[-2:-1], *_parts(other)[-2:-1]}
        return len(folders & self._class_names) == 2


def _names_of(correction: Correction, key: str) -> Iterator[str]:
    """Yield the names under which the history knows the photo. A photo in memory has none: "Photo 1" may be any."""
    name = correction.photo.name
    if correction.key or not key:
        yield from (name, _absolute(name))
    elif os.path.isfile(user_path(name)):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        yield _absolute(name)


def _key_if_readable(photo: Photo) -> str:
    try:
        return photo.key()
    except DataError:
        return ""


def _with_slashes(name: str) -> str:
    return name.replace("\\", "/")


def _parts(name: str) -> list[str]:
    return _with_slashes(name).split("/")


def _common_end(name: str, other: str) -> int:
    """Count the parts at the end that two paths share."""
    pairs = zip(reversed(_parts(name)), reversed(_parts(other)), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _absolute(name: str) -> str:
    return os.path.abspath(user_path(_with_slashes(name)))  # noqa: PTH100


def _checked_label(label: Label, classes: Sequence[Label]) -> Label:
    """Return the old or new class that `label` names. Refuse a new name that is only another spelling of a class."""
    label = as_classes([label], classes)[0]
    if not isinstance(label, str) or label in classes:
        return label
    check_class_name(label)
    for existing in classes:
        if label in cell_forms(str(existing)):
            return existing
        if _ignoring_spelling(str(existing)) == _ignoring_spelling(label):
            raise ValueError(f"{label!r} would be a new class beside {existing!r}. Write it as {existing!r}.")
    return label


def _ignoring_spelling(name: str) -> float | str:
    """A spreadsheet turns "007" into "7", and a person may write "Barn owl" for "barn_owl"."""
    return float(name.replace(",", ".")) if is_number(name) else name.casefold().replace("_", " ").strip()
