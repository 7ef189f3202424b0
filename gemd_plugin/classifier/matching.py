"""Finds the photos that corrections mean. A photo may have moved, and it may have copies in other classes."""

import os
import warnings
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from gemd_plugin.classifier.gallery import PhotoEntry
from gemd_plugin.classifier.history import History, class_renamed, path_corrected, path_parts, with_slashes
from gemd_plugin.classifier.labels import Label, as_classes, check_class_name
from gemd_plugin.data.photo import Photo
from gemd_plugin.data.tables import cell_forms, is_number
from gemd_plugin.errors import DataError, DataWarning, a_few
from gemd_plugin.files import user_path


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

    @property
    def is_from_page(self) -> bool:
        """Only the page writes keys. Its rows have no typing mistakes, and name photos as they were held."""
        return bool(self.key)


class Matches(NamedTuple):
    """What some corrections do.

    Attributes:
        new_labels: The new label of each entry that they mean, or `None` if it is removed.
        additions: The corrections that add a photo. Each has that photo's key, if the photo can be read.
        not_found: The rows of a page that mean no entry.
        events: What the history is to remember of the corrections.
    """

    new_labels: dict[PhotoEntry, Label | None]
    additions: list[Correction]
    not_found: list[Correction]
    events: set[str]


def match(
    corrections: Sequence[Correction],
    entries: Sequence[PhotoEntry],
    classes: Sequence[Label],
    whose: str,
    history: History,
) -> Matches:
    """Find the entries that the corrections mean. Messages call them "the {whose} photos".

    The first of these cases that holds decides.

    1. The history shows that the correction is applied already, or that its photo is gone: it is passed over.
    2. Entries have the photo's name or path: they are corrected.
    3. Entries have its content, and it is not a removed copy of them: the photo has moved, and they are corrected.
    4. Otherwise the photo is added if the correction allows that. If not, that is a warning or an error.
    """
    finder = _EntryFinder(entries, history)
    matches = Matches({}, [], [], set())
    known_classes = list(classes)  # with the new ones of earlier corrections
    repeated, renamed = [], []
    for correction in corrections:
        name = correction.photo.name
        try:
            label = None if correction.label is None else _checked_label(correction.label, known_classes)
            correction = correction._replace(label=label)
            content = correction.key or _key_if_readable(correction.photo)
            found = finder.by_name(correction, content)
            if finder.is_applied(correction, content, is_held=bool(found)):
                repeated.append(name)
                continue
            if not found and not finder.is_removed(correction, content):
                found = finder.by_content(correction, content)
                if correction.is_from_page:
                    renamed += [entry.name for entry in found if _common_end(name, entry.name) == 0]
            _add_match(matches, correction, content, found, f"the {whose} photos", entries[0].name)
        except ValueError as error:
            raise DataError(f"{correction.origin}{error}") from None
        matches.events.update(path_corrected(known_as, label) for known_as in _names_of(correction, content))
        if label is not None and label not in known_classes:
            known_classes.append(label)

    not_found = [correction.photo.name for correction in matches.not_found]
    for names, remark in (
        (not_found, f"are not among the {whose} photos, and are passed over"),
        (repeated, "were corrected or removed earlier, and are passed over (gemd fit --add-to brings a photo back)"),
        (renamed, "are corrected because they have the content of a row's photo, although their names differ"),
    ):
        if names:
            warnings.warn(f"These photos {remark}: {a_few(names)}.", DataWarning, stacklevel=4)
    return matches


def _add_match(
    matches: Matches, correction: Correction, content: str, found: Sequence[PhotoEntry], among: str, example: str
) -> None:
    if found:
        for entry in found:
            if matches.new_labels.setdefault(entry, correction.label) != correction.label:
                raise ValueError(f"{entry.name} is corrected twice, in different ways. Keep one correction.")
    elif correction.may_add:
        matches.additions.append(correction._replace(key=content))
    elif correction.is_from_page:
        matches.not_found.append(correction)
    else:
        name = correction.photo.name
        raise ValueError(f"{name} is not among {among}, which have names such as {example}. Check its path.")


class _EntryFinder:
    """Looks up entries. `content` is the hash of the correction's photo, or "" if that is not known."""

    def __init__(self, entries: Sequence[PhotoEntry], history: History) -> None:
        self._history = history
        self._class_names = {str(entry.label) for entry in entries}
        self._by_key: dict[str, list[PhotoEntry]] = {}
        self._by_file: dict[str, list[PhotoEntry]] = {}
        self._by_name: dict[str, list[PhotoEntry]] = {}
        for entry in entries:
            self._by_key.setdefault(entry.key, []).append(entry)
            self._by_file.setdefault(entry.file, []).append(entry)
            for name in {with_slashes(form) for form in cell_forms(entry.name)}:
                self._by_name.setdefault(name, []).append(entry)

    def by_name(self, correction: Correction, content: str) -> list[PhotoEntry]:
        """Return the entries that the correction names: by their file, by their name, or by a folder above them."""
        name = with_slashes(correction.photo.name)
        path = _absolute(name)
        named = self._by_name.get(name, [])
        # With `may_add`, a file that has changed must not match its old entry: it is to be read again.
        if correction.is_from_page or (correction.may_add and content):
            return [entry for entry in self._by_key.get(content, []) if entry in named or entry.file == path]
        if path in self._by_file:
            return self._by_file[path]
        if content:  # the photo can be read, so its content decides
            return []
        if len(named) > 1:
            raise ValueError(f"{len(named)} photos are called {name}. Give the photo itself, or its full path.")
        if named or not name:  # an empty name must not mean the current folder
            return named
        files_below = [file for file in self._by_file if file.startswith(path + os.sep)]
        return [entry for file in files_below for entry in self._by_file[file]]

    def by_content(self, correction: Correction, content: str) -> list[PhotoEntry]:
        """Return the entries with the photo's content. Of several copies, take those whose paths end most alike."""
        name = correction.photo.name
        copies = self._by_key.get(content, [])
        if correction.is_from_page:
            copies = [entry for entry in copies if not self._in_two_classes(name, entry.name)]
        likeness = [_common_end(name, entry.name) for entry in copies]
        return [entry for entry, alike in zip(copies, likeness, strict=True) if alike == max(likeness)]

    def is_applied(self, correction: Correction, content: str, is_held: bool) -> bool:
        """Whether nothing is left to do. `is_held` says whether an entry has the correction's name."""
        label = correction.label
        happened = any(path_corrected(name, label) in self._history for name in _names_of(correction, content))
        if is_held:  # a class that was renamed since must not come back
            return happened and str(label) not in self._class_names and class_renamed(str(label)) in self._history
        is_removed = self.is_removed(correction, content)
        copy_has_label = any(entry.label == label for entry in self._by_key.get(content, []))
        return (is_removed and not correction.may_add) or (copy_has_label and (happened or is_removed))

    def is_removed(self, correction: Correction, content: str) -> bool:
        """Whether the correction's path was removed, or ends more like a removed copy's than like any held copy's."""
        if any(path_corrected(name, None) in self._history for name in _names_of(correction, content)):
            return True
        name = correction.photo.name
        held_alike = max((_common_end(name, entry.name) for entry in self._by_key.get(content, [])), default=0)
        return self._history.removed_alike(content, name) > held_alike

    def _in_two_classes(self, name: str, other: str) -> bool:
        """Whether each path has a folder that is named after a class, and that the other path lacks."""
        first, second = (self._class_names.intersection(path_parts(path)[:-1]) for path in (name, other))
        return bool(first - second and second - first)


def _names_of(correction: Correction, content: str) -> Iterator[str]:
    """Yield the names under which the history knows the photo. A photo in memory has none: "Photo 1" may be any."""
    name = correction.photo.name
    if correction.is_from_page or not content:
        yield from (name, _absolute(name))
    elif os.path.isfile(user_path(name)):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        yield _absolute(name)


def _key_if_readable(photo: Photo) -> str:
    try:
        return photo.key()
    except DataError:
        return ""


def _common_end(name: str, other: str) -> int:
    """Count the parts at the end that two paths share."""
    pairs = zip(reversed(path_parts(name)), reversed(path_parts(other)), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _absolute(name: str) -> str:
    return os.path.abspath(user_path(with_slashes(name)))  # noqa: PTH100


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
