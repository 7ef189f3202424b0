"""`gemd score`."""

import argparse
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

from gemd_plugin.cli.data_options import add_reading_arguments, read_options
from gemd_plugin.cli.fit import add_device_argument
from gemd_plugin.cli.predict import add_model_and_data, load_model
from gemd_plugin.data.read_options import ReadOptions
from gemd_plugin.errors import DataWarning
from gemd_plugin.files import user_path
from gemd_plugin.outputs import Output, check_outputs
from gemd_plugin.printing import note, say

if TYPE_CHECKING:
    from gemd_plugin.classifier.page_overview import TypedWords
    from gemd_plugin.data.photo import Photo


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    data_help = "class folders, or any layout of gemd eval; of train and test images, the test ones"
    add_model_and_data(parser, "DATA", help_text=data_help)
    add("--html", metavar="FILE", help="also write one page with the confusion matrix, the mistakes and their photos")
    add("--fitted", metavar="DATA", help="where the page finds the fitted photos, if they have moved; default: in DATA")
    add("--corrections", action="append", default=[], metavar="FILE",
        help="a CSV saved from the page; its rows for test photos are applied first; for several, repeat the flag, "
        "the oldest first")  # fmt: skip
    add("--split-file", metavar="FILE", help="a list such as train1.txt, or a folder of lists, that splits the images")
    add_reading_arguments(parser)
    add_device_argument(parser)
    add("--quiet", action="store_true", help="no progress bar")


def run(arguments: argparse.Namespace) -> int:
    if len(arguments.paths or ()) != 2:
        arguments.usage_error("give one MODEL and one DATA")
    from gemd_plugin.classifier.labels import labelled_photos
    from gemd_plugin.classifier.page import save_page
    from gemd_plugin.classifier.page_file import PAGE

    model, data = arguments.paths
    reading = read_options(arguments)
    check_outputs(
        Output(arguments.html, PAGE, "--html"), inputs=[model, data, *arguments.corrections, arguments.split_file]
    )
    classifier = load_model(arguments)
    photos, labels = labelled_photos(data, None, "score", show=True, reading=reading, split_file=arguments.split_file)
    report = classifier.score_report(photos, labels, arguments.corrections, arguments.threshold)
    say(report)
    if arguments.html:
        title = f"{user_path(model).name} on {user_path(data).absolute().name}"
        fitted = _fitted_photos(arguments.fitted or data, reading, None if arguments.fitted else arguments.split_file)
        save_page(arguments.html, report, title, fitted, _typed_words(arguments))
        note(f"Wrote {arguments.html}")
    return 1 if report.unreadable else 0


def _typed_words(arguments: argparse.Namespace) -> "TypedWords":
    """Leave out --corrections, since the file that the page saves takes the place of all earlier ones."""
    from gemd_plugin.classifier.page_overview import TypedWords

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--corrections")
    _, other_words = parser.parse_known_args(arguments.words[1:])
    own_backbone = ["--backbone", arguments.backbone] if arguments.backbone else []
    return TypedWords([arguments.paths[0], *own_backbone], other_words)


def _fitted_photos(data: str, reading: ReadOptions, split_file: str | None) -> Iterator["Photo"]:
    """This is a generator, so that `data` is opened only if the page cannot find some fitted photos."""
    from gemd_plugin.classifier.labels import labelled_photos

    try:
        photos, _ = labelled_photos(data, None, "fit", reading=reading, split_file=split_file)
    except ValueError as error:
        warnings.warn(str(error), DataWarning, stacklevel=2)
    else:
        yield from photos
