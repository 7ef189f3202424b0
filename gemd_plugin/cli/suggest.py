"""`gemd suggest`."""

import argparse

from gemd_plugin.cli.fit import add_device_argument, add_own_backbone_argument
from gemd_plugin.cli.predict import csv_writer
from gemd_plugin.errors import DataError, a_few
from gemd_plugin.outputs import Kind, Output, check_outputs, starts_like
from gemd_plugin.printing import note

_SHOWN_GROUPS = 10
_HEADER = ("path", "label", "likeliest", "probability")
_ROW_WITHOUT_LABEL = rb'(?:"[^"\r\n]*"|[^,\r\n]*),,[^\r\n]*\r\n'  # a quoted or bare path, then an empty cell
# Once a label is filled in, the file is the user's work and must not be replaced.
SUGGESTIONS = Kind(
    "a list of suggestions without labels",
    starts_like(",".join(_HEADER).encode() + rb"\r\n(?:" + _ROW_WITHOUT_LABEL + rb")*\Z"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a file written by gemd fit")
    add("paths", nargs="+", metavar="PATH", help="unlabelled photos, or folders of them")
    add("--count", type=int, default=10, metavar="N", help="how many photos to choose; default: %(default)s")
    add("--out", metavar="FILE", help="write the CSV here; fill in its labels, and give it to gemd correct")
    add_own_backbone_argument(parser)
    add_device_argument(parser)
    add("--quiet", action="store_true", help="no progress bar")


def run(arguments: argparse.Namespace) -> None:
    from gemd_plugin.classifier.estimator import ImageClassifier

    check_outputs(Output(arguments.out, SUGGESTIONS), inputs=[arguments.model, *arguments.paths])
    classifier = ImageClassifier.load(
        arguments.model, device=arguments.device, verbose=not arguments.quiet, backbone=arguments.backbone
    )
    suggestions = classifier.suggest(arguments.paths, arguments.count)
    if not suggestions:
        raise DataError("There is nothing to suggest: each photo is unreadable or labelled already.")
    with csv_writer(arguments.out) as write:
        write(_HEADER)
        for suggestion in suggestions:
            write([suggestion.name, "", str(suggestion.likeliest), f"{suggestion.probability:.4f}"])
    for group in suggestions.new_classes[:_SHOWN_GROUPS]:
        names = a_few([photo.name for photo in group])
        note(f"{len(group)} photos may be a new class, as they are alike and unlike every known class: {names}.")
    if len(suggestions.new_classes) > _SHOWN_GROUPS:
        note(f"There are {len(suggestions.new_classes) - _SHOWN_GROUPS} more such groups.")
    if arguments.out:
        note(f"Wrote {len(suggestions)} suggestion(s) to {arguments.out}")
