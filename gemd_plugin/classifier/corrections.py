"""Changes to a classifier's photos and classes, and the table that lists them."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gemd_plugin.classifier.fitted import Contents, Fitted
from gemd_plugin.classifier.gallery import Entry, merged, read_entries
from gemd_plugin.classifier.labels import Label, as_classes
from gemd_plugin.data.given import file_photo
from gemd_plugin.data.photo import Photo
from gemd_plugin.data.tables import is_number, read_rows
from gemd_plugin.errors import DataError, DataWarning, a_few, unknown
from gemd_plugin.files import PathLike, user_path

_ACTIONS = {"remove": "remove", "delete": "remove", "relabel": "relabel", "add": "add", "keep": "keep", "": "add"}
_SETS = ("fitted", "test")


class Correction(NamedTuple):
    """One photo's new label, or None to remove it.

    Attributes:
        key: of its content, where that is known. The photo is then found by this alone.
        adds: a photo that is not held is added, and not an error.
        origin: the file and line that asked for it, as the start of a message.
    """

    photo: Photo
    label: Label | None
    key: str = ""
    adds: bool = False
    origin: str = ""


@dataclass(frozen=True)
class Corrections:
    """They apply in this order, and name classes as they were before any of them."""

    photos: Sequence[Correction] = ()
    dropped: Sequence[Label] = ()
    renamed: Mapping[Label, Label] = field(default_factory=dict)
    merged: Mapping[Label, Label] = field(default_factory=dict)


def read_corrections(path: PathLike) -> tuple[list[Correction], list[Correction]]:
    """A table's corrections of fitted photos, and those of test photos. A row that asks nothing is passed over."""
    found: dict[str, list[Correction]] = {name: [] for name in _SETS}
    for line, row in read_rows(path, ("path",), ("label", "action", "set", "key")):
        origin, typed, group = f"{path}, line {line}: ", row["action"].lower(), row["set"].lower() or "fitted"
        for kind, value, choices in (("action", typed, _ACTIONS), ("set", group, _SETS)):
            if value not in choices:
                raise DataError(f"{origin}{unknown(kind, value, filter(None, choices))}")
        action = _ACTIONS[typed]
        if typed in ("relabel", "add") and not row["label"]:
            raise DataError(f"{origin}{row['path']} needs a label. Fill it in, or remove the row.")
        if action == "remove" or (row["label"] and action != "keep"):
            label = None if action == "remove" else row["label"]
            found[group].append(Correction(file_photo(row["path"]), label, row["key"].lower(), action == "add", origin))
    if not any(found.values()):
        raise DataError(f"{path} asks for nothing. Give a row a value in its column label, or the action remove.")
    return found["fitted"], found["test"]


def fitted_rows(path: PathLike) -> list[Correction]:
    """A table's corrections of the classifier. A test photo is never added to it, which would spoil the test."""
    fitted, tests = read_corrections(path)
    if tests:
        warnings.warn(
            f"{len(tests)} row(s) of {path} correct test photos, which the classifier does not hold. "
            "`gemd score --corrections` applies those.",
            DataWarning,
            stacklevel=3,
        )
    return fitted


def resolved(
    corrections: Sequence[Correction], entries: Sequence[Entry], classes: Sequence[Label], among: str
) -> tuple[dict[Entry, Label | None], list[Correction]]:
    """The new label of each entry that is meant, or None to remove it, and the corrections that add a photo."""
    changes: dict[Entry, Label | None] = {}
    finder, additions, gone = _Finder(entries), [], []
    for correction in corrections:
        try:
            label = None if correction.label is None else _checked_label(correction.label, classes)
            found = finder.find(correction)
            for entry in found:
                if changes.setdefault(entry, label) != label:
                    raise ValueError(f"{entry.name} is corrected twice, in different ways. Keep one.")
            if not found and correction.adds:
                additions.append(correction._replace(label=label))
            elif not found and correction.key:  # as when a page's corrections are applied a second time
                gone.append(correction.photo.name)
            elif not found:
                raise ValueError(
                    f"{correction.photo.name} is not among the {among} photos, whose names are such as "
                    f"{entries[0].name}. Check its path."
                )
        except ValueError as error:
            raise DataError(f"{correction.origin}{error}") from None
    if gone:
        warnings.warn(
            f"These are not among the {among} photos, and are passed over: {a_few(gone)}.", DataWarning, stacklevel=4
        )
    return changes, additions


def corrected(fitted: Fitted, corrections: Corrections) -> Contents:
    """What the classifier holds afterwards. An unlabelled photo that gets a label joins the labelled ones."""
    classes, before = fitted.gallery.classes, fitted.gallery.entries
    changes, additions = resolved(corrections.photos, [*before, *fitted.pooled], classes, "classifier's")
    relabelled = [entry._replace(label=label) for entry, label in changes.items() if label is not None]
    added, sources = read_entries((own.photo for own in additions), (own.label for own in additions))  # type: ignore[misc]
    entries = merged([*(entry for entry in before if entry not in changes), *relabelled], added)

    dropped = {_known(label, classes) for label in corrections.dropped}
    renamed, joined = (
        {_known(old, classes): new for old, new in names.items()} for names in (corrections.renamed, corrections.merged)
    )
    receivers = {label for label in classes if str(label) in map(str, joined.values())}
    leaving = {old for old, new in joined.items() if str(old) != str(new)}
    if (
        twice := (dropped & renamed.keys())
        | ((joined.keys() | receivers) & (dropped | renamed.keys()))
        | (receivers & leaving)
    ):
        raise ValueError(f"The classes {a_few(twice)} are changed in two ways. Keep one.")
    names = renamed | joined
    if names.keys() != set(classes) - dropped:  # else all get new names, which may be of another kind
        names = {old: as_classes([str(new)], classes)[0] for old, new in names.items()}
    final = [names.get(label, label) for label in classes if label not in dropped and label not in joined]
    if clashes := {names[old] for old in renamed if final.count(names[old]) > 1}:
        raise ValueError(f"There would be two classes called {a_few(clashes)}. To join classes, merge them.")
    kept = [own._replace(label=names.get(own.label, own.label)) for own in entries if own.label not in dropped]
    distinct = {entry[:2]: entry for entry in kept}
    return Contents(list(distinct.values()), [entry for entry in fitted.pooled if entry not in changes], sources)


def _known(label: Label, classes: Sequence[Label]) -> Label:
    for own in classes:
        if own == label or str(own) == str(label):
            return own
    raise unknown("class", label, classes)


def _checked_label(label: Label, classes: Sequence[Label]) -> Label:
    """A class, or a new one's name. One that a hand or a spreadsheet has only respelled is not taken for new."""
    label = as_classes([label], classes)[0]
    if isinstance(label, str) and label not in classes:
        padded = [own for own in classes if str(own).strip() == label]  # a table's cells lose their outer spaces
        if len(padded) == 1:
            return padded[0]
        if alike := [own for own in classes if _loosely(str(own)) == _loosely(label)]:
            raise ValueError(f"{label!r} would be a new class beside {alike[0]!r}. Spell it as that one is spelled.")
    return label


def _loosely(name: str) -> object:
    return float(name.replace(",", ".")) if is_number(name) else name.casefold().replace("_", " ").strip()


class _Finder:
    """Finds entries by path or content. What cannot be read is taken for a name, or for a folder above them."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self._by: dict[tuple[str, str], list[Entry]] = {}
        for entry in entries:
            for way in (("key", entry.key), ("path", entry.place), ("name", entry.name.replace("\\", "/"))):
                self._by.setdefault(way, []).append(entry)

    def find(self, correction: Correction) -> list[Entry]:
        photo, name = correction.photo, correction.photo.name.replace("\\", "/")
        place = os.path.abspath(user_path(name))  # noqa: PTH100
        try:
            key = correction.key or photo.key()
        except DataError:
            key = ""
        twins = self._by.get(("key", key), [])
        if correction.key or (correction.adds and key):  # to add a file that has changed is to read it again
            return [entry for entry in twins if entry.name == photo.name] or twins
        if found := self._by.get(("path", place)) or twins:
            return found
        if key:  # another photo, whatever it is called
            return []
        if len(named := self._by.get(("name", name), [])) > 1:
            raise ValueError(f"{len(named)} photos are called {photo.name}. Give the photo itself, or its full path.")
        below = (own for (way, path), own in self._by.items() if way == "path" and path.startswith(place + os.sep))
        return named or ([entry for own in below for entry in own] if name else [])
