"""`gemd correct`."""

import argparse
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from gemd_plugin.cli.fit import add_device_argument, add_own_backbone_argument
from gemd_plugin.errors import a_few
from gemd_plugin.files import locked
from gemd_plugin.outputs import Output, check_outputs
from gemd_plugin.printing import note, say

if TYPE_CHECKING:
    from gemd_plugin.classifier.corrections import Corrections


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a file written by gemd fit")
    add("table", nargs="?", metavar="CSV", help="corrections from the page of gemd score, or from suggest or predict")
    add("--remove", nargs="+", action="extend", default=[], metavar="PHOTO", help="photos to forget, or their folders")
    add("--relabel", nargs=2, action="append", default=[], metavar=("PHOTO", "CLASS"), help="change a photo's class")
    add("--rename", nargs=2, action="append", default=[], metavar=("OLD", "NEW"), help="rename a class")
    add("--merge", nargs="+", action="append", default=[], metavar="CLASS", help="merge classes into the last one")
    add("--drop", nargs="+", action="extend", default=[], metavar="CLASS", help="classes to forget")
    add("--out", metavar="FILE", help="the classifier to write; default: MODEL itself")
    add_own_backbone_argument(parser)
    add_device_argument(parser)
    add("--quiet", action="store_true", help="no progress bar")


def run(arguments: argparse.Namespace) -> None:
    from gemd_plugin.classifier.changes import describe_changes
    from gemd_plugin.classifier.correction_tables import read_fitted_corrections
    from gemd_plugin.classifier.estimator import ImageClassifier, fitted_state
    from gemd_plugin.classifier.storage import CLASSIFIER

    by_flags = _corrections_of_flags(arguments)
    out = arguments.out or arguments.model
    if arguments.out:
        check_outputs(Output(out, CLASSIFIER), inputs=[arguments.table], announce=out != arguments.model)
    verbose: Any = False if arguments.quiet else "progress"  # the report is printed below, once the file is saved
    with locked(out):
        classifier = ImageClassifier.load(
            arguments.model, device=arguments.device, verbose=verbose, backbone=arguments.backbone
        )
        before = fitted_state(classifier)
        by_table = read_fitted_corrections(arguments.table, before.classes) if arguments.table else []
        classifier.correct(replace(by_flags, photos=[*by_table, *by_flags.photos]))
        classifier.save(out)
    say(describe_changes(before, fitted_state(classifier)))
    say(classifier.report_)
    note(f"Wrote {out}")


def _corrections_of_flags(arguments: argparse.Namespace) -> "Corrections":
    from gemd_plugin.classifier.corrections import Corrections
    from gemd_plugin.classifier.matching import Correction
    from gemd_plugin.data.given import file_photo

    if not any(getattr(arguments, name) for name in ("table", "remove", "relabel", "rename", "merge", "drop")):
        raise ValueError("There is nothing to correct. Give a CSV, --remove, --relabel, --rename, --merge or --drop.")
    merges = []
    for *classes, joined in arguments.merge:
        if not classes:
            raise ValueError("--merge needs the classes to join, and then the name of the joined class.")
        merges += [(old, joined) for old in classes]
    photos = [Correction(file_photo(path), None) for path in arguments.remove]
    photos += [Correction(file_photo(path), label) for path, label in arguments.relabel]
    return Corrections(photos, arguments.drop, renamed=_new_names(arguments.rename), merged=_new_names(merges))


def _new_names(pairs: Sequence[tuple[str, str]]) -> dict[Any, Any]:
    """Turn (old, new) pairs into a dict. An old name may occur only once."""
    counts = Counter(old for old, _ in pairs)
    repeated = [old for old, count in counts.items() if count > 1]
    if repeated:
        raise ValueError(f"The classes {a_few(repeated)} are changed in two ways. Keep one change for each class.")
    return dict(pairs)
