"""`gemd explain`."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

from gemd_plugin.cli.fit import MODEL_SETTINGS, add_model_arguments, refuse_model_arguments
from gemd_plugin.errors import check_integer
from gemd_plugin.files import user_path
from gemd_plugin.outputs import Output, check_outputs
from gemd_plugin.printing import note

if TYPE_CHECKING:
    from gemd_plugin.data.photo import Photo
    from gemd_plugin.figures.drawing import Panel

_MAX_QUERIES = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("support", metavar="SUPPORT", help="a file from gemd fit, a folder of class folders, or one photo")
    add("queries", nargs="+", metavar="QUERY", help="photos, or folders of them; each gets a row")
    add("--out", default="explain.png", metavar="FILE", help=".png, .jpg, .pdf or .svg; default: %(default)s")
    add("--draw", choices=("auto", "matches", "heat", "both"), default="auto",
        help="auto: patch matches where the head has them, else the heat map")  # fmt: skip
    add("--label", metavar="CLASS", help="the class to explain; default: the predicted one")
    add("--patches", type=int, default=5, metavar="N", help="how many matches to draw; default: %(default)s")
    model = parser.add_argument_group("model, unless SUPPORT is a fitted classifier")
    model.add_argument("--head", nargs="+", action="extend", metavar="NAME",
        help="one or more, side by side; default: gemd fit's for a folder, gemd_m for a photo")  # fmt: skip
    add_model_arguments(model)


def run(arguments: argparse.Namespace) -> None:
    from gemd_plugin.data.given import find_photos
    from gemd_plugin.figures.drawing import SHEET, check_sheet_path, save_sheet
    from gemd_plugin.figures.matches import MAX_PATCHES

    check_integer("--patches", arguments.patches, 1, MAX_PATCHES)
    check_sheet_path(arguments.out)
    queries = list(islice(find_photos(arguments.queries), _MAX_QUERIES + 1))
    if len(queries) > _MAX_QUERIES:
        raise ValueError(f"One picture holds at most {_MAX_QUERIES} queries. Name fewer.")
    inputs = [arguments.support, arguments.checkpoint, *(query.name for query in queries)]
    check_outputs(Output(arguments.out, SHEET), inputs=inputs)
    for query in queries:
        query.load()  # before any model is downloaded or fitted
    rows: list[list[Panel]] = [[] for _ in queries]
    for painter in _painters(arguments):
        for row, query in zip(rows, queries, strict=True):
            row += painter(query)
    save_sheet(rows, arguments.out)
    note(f"Wrote {arguments.out}")


def _painters(arguments: argparse.Namespace) -> Iterator[Callable[["Photo"], list["Panel"]]]:
    """For each head, the function that draws its panels of one query."""
    from gemd_plugin.classifier.estimator import ImageClassifier
    from gemd_plugin.classifier.explanation import answer_panels, pair_panels
    from gemd_plugin.classifier.model import photo_model
    from gemd_plugin.classifier.storage import CLASSIFIER
    from gemd_plugin.data.given import file_photo

    support = user_path(arguments.support)
    model = {name: getattr(arguments, name) for name in (*MODEL_SETTINGS, "device")}
    explain = partial(answer_panels, label=arguments.label, draw=arguments.draw, patches=arguments.patches)
    if support.is_dir():
        for head in arguments.head or [None]:
            yield partial(explain, ImageClassifier(head=head, verbose=False, **model).fit(support), title=head)
    elif support.suffix == ".safetensors" or (support.is_file() and CLASSIFIER.holds(support)):
        refuse_model_arguments(arguments, arguments.support)
        yield partial(explain, ImageClassifier.load(support, device=arguments.device), title=None)
    else:
        if arguments.label is not None or arguments.draw in ("heat", "both"):
            raise ValueError("Heat maps and --label need classes. Give a classifier or a folder as SUPPORT.")
        photo = file_photo(arguments.support)
        photo.load()
        for head in arguments.head or ["gemd_m"]:
            yield partial(pair_panels, photo_model(head=head, **model), photo, patches=arguments.patches, title=head)
