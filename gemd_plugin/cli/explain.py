"""`gemd explain` draws patch matches and heat maps, with one row for each query."""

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
    add("support", metavar="SUPPORT", help="a classifier from gemd fit, a folder of class folders, or one photo")
    add("queries", nargs="+", metavar="QUERY", help="the photos to explain, or folders of them; each photo gets a row")
    add("--out", default="explain.png", metavar="FILE", help="a .png, .jpg, .pdf or .svg file; default: %(default)s")
    add(
        "--draw",
        choices=("auto", "matches", "heat", "both"),
        default="auto",
        help="what to draw; the default, auto, draws patch matches if the head has them, and a heat map otherwise",
    )
    add("--label", metavar="CLASS", help="the class to explain; default: the predicted one")
    add("--patches", type=int, default=5, metavar="N", help="how many matches to draw; default: %(default)s")
    model = parser.add_argument_group("model, unless SUPPORT is a fitted classifier")
    model.add_argument(
        "--head",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="one or more heads, drawn side by side; default: as in gemd fit for a folder, and gemd_m for a photo",
    )
    add_model_arguments(model)


def run(arguments: argparse.Namespace) -> None:
    from gemd_plugin.data.given import find_photos
    from gemd_plugin.figures.drawing import SHEET, check_sheet_path, save_sheet
    from gemd_plugin.figures.matches import MAX_PATCHES

    check_integer("--patches", arguments.patches, 1, MAX_PATCHES)
    check_sheet_path(arguments.out)
    queries = list(islice(find_photos(arguments.queries), _MAX_QUERIES + 1))
    if len(queries) > _MAX_QUERIES:
        raise ValueError(f"One picture holds at most {_MAX_QUERIES} queries. Give fewer photos as QUERY.")
    inputs = [arguments.support, arguments.checkpoint, *(query.name for query in queries)]
    check_outputs(Output(arguments.out, SHEET), inputs=inputs)
    for query in queries:
        query.load()  # a bad photo should fail before a model is downloaded or fitted
    rows: list[list[Panel]] = [[] for _ in queries]
    for painter in _painters(arguments):
        for row, query in zip(rows, queries, strict=True):
            row += painter(query)
    save_sheet(rows, arguments.out)
    note(f"Wrote {arguments.out}")


def _painters(arguments: argparse.Namespace) -> Iterator[Callable[["Photo"], list["Panel"]]]:
    """Yield, for each head, a function that draws that head's panels for one query."""
    from gemd_plugin.classifier.estimator import ImageClassifier
    from gemd_plugin.classifier.explanation import answer_panels, pair_panels
    from gemd_plugin.classifier.model import photo_model
    from gemd_plugin.classifier.storage import CLASSIFIER
    from gemd_plugin.data.given import file_photo

    support = user_path(arguments.support)
    settings = {name: getattr(arguments, name) for name in (*MODEL_SETTINGS, "device")}
    explain = partial(answer_panels, label=arguments.label, draw=arguments.draw, patches=arguments.patches)
    if support.is_dir():
        for head in arguments.head or [None]:
            classifier = ImageClassifier(head=head, verbose=False, **settings).fit(support)
            yield partial(explain, classifier, title=head)
    elif support.suffix == ".safetensors" or (support.is_file() and CLASSIFIER.holds(support)):
        refuse_model_arguments(arguments, arguments.support)
        classifier = ImageClassifier.load(support, device=arguments.device, backbone=arguments.backbone)
        yield partial(explain, classifier, title=None)
    else:
        if arguments.label is not None or arguments.draw in ("heat", "both"):
            raise ValueError("Heat maps and --label need classes. Give a classifier or a folder as SUPPORT.")
        if settings.pop("views"):
            raise ValueError("--views applies to a classifier. Give a folder as SUPPORT, or leave it out.")
        photo = file_photo(arguments.support)
        photo.load()  # a bad photo should fail before a model is downloaded
        for head in arguments.head or ["gemd_m"]:
            model = photo_model(head=head, **settings)
            yield partial(pair_panels, model, photo, patches=arguments.patches, title=head)
