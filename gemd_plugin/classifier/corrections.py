"""Changes to a classifier's photos and classes, and the CSV file that lists such changes."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gemd_plugin.classifier.fitted import FitInput, FittedClassifier
from gemd_plugin.classifier.gallery import PhotoEntry
from gemd_plugin.classifier.labels import Label, as_classes
from gemd_plugin.data.class_names import plain_name
from gemd_plugin.data.given import file_photo
from gemd_plugin.data.photo import Photo
from gemd_plugin.data.tables import is_number, read_rows
from gemd_plugin.errors import DataError, DataWarning, a_few, unknown
from gemd_plugin.files import PathLike, user_path

_ACTIONS = ("remove", "delete", "relabel", "add", "keep")
_SETS = ("fitted", "test")


class Correction(NamedTuple):
    """A change to one photo, or to all photos below a folder.

    Attributes:
        label: The new label, or `None` to remove the photo.
        key: The hash of the photo's content, if it is known. The photo is then looked up by this alone.
        may_add: Whether a photo that the classifier does not hold is added. Otherwise such a photo is an error.
        origin: The start of an error message, such as "fix.csv, line 3: ".
    """

    photo: Photo
    label: Label | None
    key: str = ""
    may_add: bool = False
    origin: str = ""


@dataclass(frozen=True)
class Corrections:
    """Changes that are applied in the order of these fields. All of them use the classes' old names."""

    photos: Sequence[Correction] = ()
    dropped: Sequence[Label] = ()
    renamed: Mapping[Label, Label] = field(default_factory=dict)
    merged: Mapping[Label, Label] = field(default_factory=dict)


def read_fitted_corrections(path: PathLike) -> list[Correction]:
    """Read a table's rows for the classifier's photos. Test photos are never added, as that would spoil the test."""
    by_set = _read_table(path)
    if by_set["test"]:
        warnings.warn(
            f"{len(by_set['test'])} row(s) of {path} correct test photos, which the classifier does not hold. "
            "`gemd score --corrections` applies those rows.",
            DataWarning,
            stacklevel=3,
        )
    return by_set["fitted"]


def read_test_corrections(path: PathLike) -> list[Correction]:
    """Read a table's rows for test photos."""
    corrections = _read_table(path)["test"]
    if not corrections:
        warnings.warn(f'{path} corrects no test photo: no row has the set "test".', DataWarning, stacklevel=3)
    return corrections


def _read_table(path: PathLike) -> dict[str, list[Correction]]:
    """Return the corrections for each of `_SETS`. A row that asks for no change is skipped."""
    by_set: dict[str, list[Correction]] = {name: [] for name in _SETS}
    for line, row in read_rows(path, ("path",), ("label", "action", "set", "key")):
        origin = f"{path}, line {line}: "
        action, photo_set = row["action"].lower(), row["set"].lower() or "fitted"
        if action and action not in _ACTIONS:
            raise DataError(f"{origin}{unknown('action', action, _ACTIONS)}")
        if photo_set not in _SETS:
            raise DataError(f"{origin}{unknown('set', photo_set, _SETS)}")
        if action in ("relabel", "add") and not row["label"]:
            raise DataError(f"{origin}{row['path']} needs a label. Fill it in, or remove the row.")
        removes = action in ("remove", "delete")
        if removes or (row["label"] and action != "keep"):
            label = None if removes else row["label"]
            may_add = action in ("add", "")
            by_set[photo_set].append(Correction(file_photo(row["path"]), label, row["key"].lower(), may_add, origin))
    if not any(by_set.values()):
        raise DataError(f"{path} asks for nothing. Give a row a value in its column label, or the action remove.")
    return by_set


def apply_corrections(fitted: FittedClassifier, corrections: Corrections) -> FitInput:
    """Return what the classifier holds afterwards. An unlabelled photo that gets a label joins the labelled ones."""
    held, classes = FitInput.of(fitted), fitted.gallery.classes
    new_labels, additions = _match(corrections.photos, [*held.labelled, *held.unlabelled], classes, "classifier's")
    unchanged = [entry for entry in held.labelled if entry not in new_labels]
    relabelled = [entry._replace(label=label) for entry, label in new_labels.items() if label is not None]
    still_unlabelled = [entry for entry in held.unlabelled if entry not in new_labels]
    data = held._replace(labelled=[*unchanged, *relabelled], unlabelled=still_unlabelled)
    data = data.with_photos([photo for photo, _ in additions], [label for _, label in additions])

    dropped = {_existing_class(label, classes) for label in corrections.dropped}
    new_names = _new_class_names(corrections, classes, dropped)
    distinct = {}  # two copies of a photo may now be in the same class
    for entry in data.labelled:
        if entry.label not in dropped:
            label = new_names.get(entry.label, entry.label)
            distinct[label, entry.key] = entry._replace(label=label)
    return data._replace(labelled=list(distinct.values()))


def apply_test_corrections(
    photos: Sequence[Photo], labels: Sequence[Label], corrections: Sequence[Correction]
) -> tuple[list[Photo], list[Label]]:
    """Remove and relabel test photos. None is added."""
    entries = []
    for photo, label in zip(photos, labels, strict=True):
        try:
            entries.append(PhotoEntry.of(photo, label))
        except DataError:
            entries.append(PhotoEntry(label, "unreadable", photo.name))
    corrections = [correction._replace(may_add=False) for correction in corrections]
    new_labels, _ = _match(corrections, entries, sorted(set(labels)), "test")
    kept_photos, kept_labels = [], []
    for photo, entry in zip(photos, entries, strict=True):
        new_label = new_labels.get(entry, entry.label)
        if new_label is not None:
            kept_photos.append(photo)
            kept_labels.append(new_label)
    return kept_photos, kept_labels


def _match(
    corrections: Sequence[Correction], entries: Sequence[PhotoEntry], classes: Sequence[Label], whose: str
) -> tuple[dict[PhotoEntry, Label | None], list[tuple[Photo, Label]]]:
    """Find the entries that the corrections mean. Messages call them "the {whose} photos".

    Returns:
        The new label of each such entry, or `None` if it is removed; and the photos to add, with their labels.
    """
    finder = _EntryFinder(entries)
    new_labels: dict[PhotoEntry, Label | None] = {}
    additions: list[tuple[Photo, Any]] = []
    skipped = []
    for correction in corrections:
        try:
            label = None if correction.label is None else _checked_label(correction.label, classes)
            matches = finder.find(correction)
            if matches:
                for entry in matches:
                    if new_labels.setdefault(entry, label) != label:
                        raise ValueError(f"{entry.name} is corrected twice, in different ways. Keep one correction.")
            elif correction.may_add:
                additions.append((correction.photo, label))
            elif correction.key:  # this happens when a page's corrections are applied a second time
                skipped.append(correction.photo.name)
            else:
                raise ValueError(
                    f"{correction.photo.name} is not among the {whose} photos, which have names such as "
                    f"{entries[0].name}. Check its path."
                )
        except ValueError as error:
            raise DataError(f"{correction.origin}{error}") from None
    if skipped:
        message = f"These photos are not among the {whose} photos, and are passed over: {a_few(skipped)}."
        warnings.warn(message, DataWarning, stacklevel=4)
    return new_labels, additions


def _new_class_names(corrections: Corrections, classes: Sequence[Label], dropped: set[Label]) -> dict[Label, Label]:
    """Return the new name of each class that is renamed or merged. Refuse changes that contradict each other."""
    renamed = {_existing_class(old, classes): new for old, new in corrections.renamed.items()}
    merged = {_existing_class(old, classes): new for old, new in corrections.merged.items()}

    receivers = {label for label in classes if str(label) in map(str, merged.values())}
    merged_away = {old for old, new in merged.items() if str(old) != str(new)}
    in_a_merge = merged.keys() | receivers
    conflicts = (dropped & renamed.keys()) | (in_a_merge & (dropped | renamed.keys())) | (receivers & merged_away)
    if conflicts:
        raise ValueError(f"The classes {a_few(conflicts)} are changed in two ways. Keep one change for each class.")

    names = renamed | merged
    # If every class gets a new name, strings may replace numbers, or the reverse. Otherwise the kind must stay.
    if names.keys() != set(classes) - dropped:
        names = {old: as_classes([str(new)], classes)[0] for old, new in names.items()}
    remaining = [names.get(label, label) for label in classes if label not in dropped and label not in merged]
    clashes = {names[old] for old in renamed if remaining.count(names[old]) > 1}
    if clashes:
        raise ValueError(f"There would be two classes called {a_few(clashes)}. To join classes, merge them.")
    return names


def _existing_class(label: Label, classes: Sequence[Label]) -> Label:
    for existing in classes:
        if existing == label or str(existing) == str(label):
            return existing
    twins = [existing for existing in classes if plain_name(str(existing)) == plain_name(str(label))]
    if len(twins) == 1:
        return twins[0]
    raise unknown("class", label, classes)


def _checked_label(label: Label, classes: Sequence[Label]) -> Label:
    """Return the old or new class that `label` names. Refuse a new name that is only another spelling of a class."""
    label = as_classes([label], classes)[0]
    if not isinstance(label, str) or label in classes:
        return label
    for existing in classes:
        if _ignoring_spelling(str(existing)) == _ignoring_spelling(label):
            raise ValueError(f"{label!r} would be a new class beside {existing!r}. Write it as {existing!r}.")
    return label


def _ignoring_spelling(name: str) -> float | str:
    """A spreadsheet turns "007" into "7", and a person may write "Barn owl" for "barn_owl"."""
    return float(name.replace(",", ".")) if is_number(name) else name.casefold().replace("_", " ").strip()


class _EntryFinder:
    """Looks up the entries that a correction means: by file, by content, by name, or as the photos below a folder."""

    def __init__(self, entries: Iterable[PhotoEntry]) -> None:
        self._by_key: dict[str, list[PhotoEntry]] = {}
        self._by_file: dict[str, list[PhotoEntry]] = {}
        self._by_name: dict[str, list[PhotoEntry]] = {}
        for entry in entries:
            self._by_key.setdefault(entry.key, []).append(entry)
            self._by_file.setdefault(entry.file, []).append(entry)
            self._by_name.setdefault(entry.name.replace("\\", "/"), []).append(entry)

    def find(self, correction: Correction) -> list[PhotoEntry]:
        photo = correction.photo
        try:
            key = correction.key or photo.key()
        except DataError:
            key = ""
        same_content = self._by_key.get(key, [])
        # With `may_add`, a file that has changed must not match its old entry: it is to be read again.
        if correction.key or (correction.may_add and key):
            same_name = [entry for entry in same_content if entry.name == photo.name]
            return same_name or same_content

        name = photo.name.replace("\\", "/")
        path = os.path.abspath(user_path(name))  # noqa: PTH100
        if path in self._by_file:
            return self._by_file[path]
        if key:  # the photo can be read, so its content decides and its name does not matter
            return same_content

        named = self._by_name.get(name, [])
        if len(named) > 1:
            raise ValueError(f"{len(named)} photos are called {photo.name}. Give the photo itself, or its full path.")
        if named or not name:  # an empty name must not mean the current folder
            return named
        files_below = [file for file in self._by_file if file.startswith(path + os.sep)]
        return [entry for file in files_below for entry in self._by_file[file]]
