"""Says in words how a correction has changed a classifier."""

from collections import Counter

from gemd_plugin.classifier.fitted import FittedClassifier
from gemd_plugin.classifier.gallery import PhotoEntry
from gemd_plugin.classifier.labels import Label
from gemd_plugin.errors import a_few
from gemd_plugin.printing import plain_text

_MOST_LINES_OF_A_CLASS = 10  # if more photos, and all of their class, change alike, one line stands for them

_Change = tuple[Label | None, Label | None]
"""A photo's label before and after. It is `None` where the classifier does not hold the photo with a label."""


def describe_changes(before: FittedClassifier, after: FittedClassifier) -> str:
    """Return a line of counts, and then a line for each photo that was removed, relabelled or added."""
    changed = _changed_photos(before.gallery.entries, after.gallery.entries)
    class_sizes = Counter(entry.label for entry in before.gallery.entries)
    keys = {entry.key for entry in after.gallery.entries}
    copies = {entry.name for entry in before.gallery.entries if entry.key in keys}
    lines = [_counts(changed) + _other_changes(before, after)]
    for (old, new), names in changed.items():
        if old is not None and len(names) == class_sizes[old] > _MOST_LINES_OF_A_CLASS:
            names = [f"all {len(names):,} photos"]
        for name in sorted(names):
            remark = " (a copy of it stays)" if new is None and name in copies else ""
            lines.append(f"  {plain_text(name)}: {_in_words(old, new)}{remark}")
    return "\n".join(lines)


def _changed_photos(before: list[PhotoEntry], after: list[PhotoEntry]) -> dict[_Change, list[str]]:
    """Return the photos' names for each kind of change."""
    old_entries, new_entries = set(before), set(after)
    arrived = {entry.identity: entry for entry in after if entry not in old_entries}
    changed: dict[_Change, list[str]] = {}
    for entry in before:
        if entry not in new_entries:
            now = arrived.pop(entry.identity, None)
            changed.setdefault((entry.label, now.label if now else None), []).append(entry.name)
    for entry in arrived.values():
        changed.setdefault((None, entry.label), []).append(entry.name)
    return changed


def _counts(changed: dict[_Change, list[str]]) -> str:
    removed = sum(len(names) for (_, new), names in changed.items() if new is None)
    added = sum(len(names) for (old, _), names in changed.items() if old is None)
    relabelled = sum(map(len, changed.values())) - removed - added
    return f"Labelled photos: {removed} removed, {relabelled} relabelled, {added} added."


def _other_changes(before: FittedClassifier, after: FittedClassifier) -> str:
    text = ""
    if fewer := len({entry.key for entry in before.pool_entries} - {entry.key for entry in after.pool_entries}):
        text += f" Unlabelled photos: {fewer} fewer."
    if new_classes := sorted(set(after.classes) - set(before.classes)):
        text += f" New classes: {a_few(new_classes)}."
    if lost_classes := sorted(set(before.classes) - set(after.classes)):
        text += f" Classes gone: {a_few(lost_classes)}."
    return text


def _in_words(old: Label | None, new: Label | None) -> str:
    if old is None:
        return f"added to {str(new)!r}"
    if new is None:
        return f"removed from {str(old)!r}"
    return f"relabelled from {str(old)!r} to {str(new)!r}"
