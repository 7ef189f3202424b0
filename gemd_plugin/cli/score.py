"""`gemd score`."""

import argparse
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from gemd_plugin.cli.data_options import add_table_arguments, located
from gemd_plugin.cli.fit import add_device_argument
from gemd_plugin.cli.predict import add_model_and_data, load_rejecting
from gemd_plugin.errors import DataWarning
from gemd_plugin.files import user_path
from gemd_plugin.outputs import Output, check_outputs
from gemd_plugin.printing import note, say

if TYPE_CHECKING:
    from gemd_plugin.data.photo import Photo


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model_and_data(
        parser, "DATA", None, "class folders, or any layout of gemd eval; of train and test parts, the second"
    )
    add("--html", metavar="FILE", help="also write one page with the confusion matrix, the mistakes and their photos")
    add("--fitted", metavar="DATA", help="where the page finds the fitted photos, if they have moved; default: in DATA")
    add("--corrections", metavar="FILE", help="a CSV saved from the page, whose rows for test photos are applied first")
    add_table_arguments(parser)
    add_device_argument(parser)
    add("--quiet", action="store_true", help="no progress bar")


def run(arguments: argparse.Namespace) -> int:
    if len(arguments.words or ()) != 2:
        arguments.refuse("give one MODEL and one DATA")
    from gemd_plugin.classifier.labels import labelled_photos
    from gemd_plugin.classifier.page import PAGE

    model, data = arguments.words
    check_outputs(Output(arguments.html, PAGE, "--html"), inputs=[model, data, arguments.corrections])
    classifier = load_rejecting(arguments)
    photos, labels = labelled_photos(located(arguments, data), None, "score", show=True)
    report = classifier.score_report(photos, labels, arguments.corrections)
    say(report)
    if arguments.html:
        title = f"{user_path(model).name} on {user_path(data).absolute().name}"
        report.save_page(
            arguments.html, title=title, fitted=_fitted_photos(located(arguments, arguments.fitted or data))
        )
        note(f"Wrote {arguments.html}")
    return int(bool(report.unreadable))


def _fitted_photos(data: Any) -> Iterator["Photo"]:
    """They are read only if some are not where they were fitted from."""
    from gemd_plugin.classifier.labels import labelled_photos

    try:
        yield from labelled_photos(data, None, "fit")[0]
    except ValueError as error:
        warnings.warn(str(error), DataWarning, stacklevel=2)
