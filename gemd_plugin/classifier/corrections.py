"""Changes to a classifier's photos and classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gemd_plugin.classifier.fitted import FitInput, FittedClassifier
from gemd_plugin.classifier.gallery import PhotoEntry
from gemd_plugin.classifier.history import class_renamed, photo_changed, photo_removed
from gemd_plugin.classifier.labels import Label, as_classes, check_class_name
from gemd_plugin.classifier.matching import Correction, match
from gemd_plugin.data.class_names import plain_name
from gemd_plugin.errors import a_few, unknown


@dataclass(frozen=True)
class Corrections:
    """Changes that are applied in the order of these fields. All of them use the classes' old names."""

    photos: Sequence[Correction] = ()
    dropped: Sequence[Label] = ()
    renamed: Mapping[Label, Label] = field(default_factory=dict)
    merged: Mapping[Label, Label] = field(default_factory=dict)


def apply_corrections(fitted: FittedClassifier, corrections: Corrections) -> FitInput:
    """Return what the classifier holds afterwards. An unlabelled photo that gets a label joins the labelled ones."""
    held, classes = FitInput.of(fitted), fitted.gallery.classes
    before = [*held.labelled, *held.unlabelled]
    matches = match(corrections.photos, before, classes, "classifier's", held.history)
    changed = {entry: label for entry, label in matches.new_labels.items() if label != entry.label}
    unchanged = [entry for entry in held.labelled if entry not in changed]
    relabelled = [entry._replace(label=label) for entry, label in changed.items() if label is not None]
    still_unlabelled = [entry for entry in held.unlabelled if entry not in changed]
    data = held._replace(labelled=[*unchanged, *relabelled], unlabelled=still_unlabelled)
    data = _with_additions(data, matches.additions)

    dropped = {_existing_class(label, classes) for label in corrections.dropped}
    new_names = _new_class_names(corrections, classes, dropped)
    distinct: dict[tuple[Label, str], PhotoEntry] = {}  # two copies of a photo may now be in the same class
    for entry in data.labelled:
        if entry.label not in dropped:
            label = new_names.get(entry.label, entry.label)
            distinct.setdefault((label, entry.key), entry._replace(label=label))

    remaining = {entry.identity for entry in (*distinct.values(), *data.unlabelled)}
    events = [*matches.events, *map(photo_changed, changed), *map(class_renamed, new_names)]
    events += [event for entry in before if entry.identity not in remaining for event in photo_removed(entry)]
    return data._replace(labelled=list(distinct.values()), history=held.history.with_events(events))


def _with_additions(data: FitInput, additions: Sequence[Correction]) -> FitInput:
    """Unlike in `partial_fit`, a photo that comes back does not replace its copy in another class."""
    keys = {addition.key for addition in additions}
    copies = [entry for entry in data.labelled if entry.key in keys]
    data = data._replace(labelled=[entry for entry in data.labelled if entry.key not in keys])
    labels: list[Any] = [addition.label for addition in additions]
    data = data.with_photos([addition.photo for addition in additions], labels)
    return data._replace(labelled=[*copies, *data.labelled])


def _new_class_names(corrections: Corrections, classes: Sequence[Label], dropped: set[Label]) -> dict[Label, Label]:
    """Return the new name of each class that is renamed or merged. Refuse changes that contradict each other."""
    renamed = {_existing_class(old, classes): new for old, new in corrections.renamed.items()}
    merged = {_existing_class(old, classes): new for old, new in corrections.merged.items()}
    for new in (*renamed.values(), *merged.values()):
        check_class_name(new)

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
