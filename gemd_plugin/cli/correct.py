"""`gemd correct`."""

import argparse
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from gemd_plugin.cli.fit import add_device_argument
from gemd_plugin.errors import a_few
from gemd_plugin.files import locked
from gemd_plugin.outputs import Output, check_outputs
from gemd_plugin.printing import note, say

if TYPE_CHECKING:
    from gemd_plugin.classifier.corrections import Corrections
    from gemd_plugin.classifier.fitted import Fitted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a file written by gemd fit")
    add("table", nargs="?", metavar="CSV", help="saved from the page of gemd score, or filled in after gemd suggest")
    add("--remove", nargs="+", action="extend", default=[], metavar="PHOTO", help="photos to forget, or their folders")
    add("--relabel", nargs=2, action="append", default=[], metavar=("PHOTO", "CLASS"), help="a photo's right class")
    add("--rename", nargs=2, action="append", default=[], metavar=("OLD", "NEW"), help="a class's new name")
    add("--merge", nargs="+", action="append", default=[], metavar="CLASS", help="classes that join the last one named")
    add("--drop", nargs="+", action="extend", default=[], metavar="CLASS", help="classes to forget")
    add("--out", metavar="FILE", help="default: MODEL itself")
    add_device_argument(parser)
    add("--quiet", action="store_true", help="no progress bar")


def run(arguments: argparse.Namespace) -> None:
    from gemd_plugin.classifier.estimator import ImageClassifier
    from gemd_plugin.classifier.storage import CLASSIFIER

    out, corrections = arguments.out or arguments.model, _corrections(arguments)
    if arguments.out:
        check_outputs(Output(out, CLASSIFIER), inputs=[arguments.table], announce=out != arguments.model)
    with locked(out):
        verbose: Any = not arguments.quiet and "progress"
        classifier = ImageClassifier.load(arguments.model, device=arguments.device, verbose=verbose)
        before = classifier._fitted
        classifier.correct(corrections).save(out)
    say(_changes(before, classifier._fitted))
    say(classifier.report_)
    note(f"Wrote {out}")


def _corrections(arguments: argparse.Namespace) -> "Corrections":
    from gemd_plugin.classifier.corrections import Correction, Corrections, fitted_rows
    from gemd_plugin.data.given import file_photo

    if not any(getattr(arguments, name) for name in ("table", "remove", "relabel", "rename", "merge", "drop")):
        raise ValueError("There is nothing to correct. Give a CSV, --remove, --relabel, --rename, --merge or --drop.")
    if any(len(group) < 2 for group in arguments.merge):
        raise ValueError("--merge needs the classes to join, and then the name of the joined class.")
    photos = fitted_rows(arguments.table) if arguments.table else []
    photos += [Correction(file_photo(path), None) for path in arguments.remove]
    photos += [Correction(file_photo(path), label) for path, label in arguments.relabel]
    merged = [(old, group[-1]) for group in arguments.merge for old in group[:-1]]
    return Corrections(photos, arguments.drop, _once(arguments.rename), _once(merged))


def _once(pairs: Sequence[Sequence[str]]) -> dict[Any, Any]:
    if twice := [old for old, count in Counter(old for old, _ in pairs).items() if count > 1]:
        raise ValueError(f"The classes {a_few(twice)} are changed in two ways. Keep one.")
    return dict(pairs)  # type: ignore[arg-type]


def _changes(before: "Fitted", after: "Fitted") -> str:
    old, new = ({entry.key: entry.label for entry in own.gallery.entries} for own in (before, after))
    relabelled = sum(old[key] != new[key] for key in old.keys() & new.keys())
    counts = f"{len(old.keys() - new.keys())} removed, {relabelled} relabelled, {len(new.keys() - old.keys())} added"

    def classes(title: str, labels: Iterable[Any], others: Sequence[Any]) -> str:
        names = a_few(label for label in labels if label not in others)
        return f" {title}: {names}." if names else ""

    new_classes = classes("New classes", after.classes, before.classes)
    return f"Labelled photos: {counts}.{new_classes}{classes('Classes gone', before.classes, after.classes)}"
