"""`gemd predict`."""

import argparse
import csv
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, TextIO

from gemd_plugin.cli.fit import add_device_argument
from gemd_plugin.errors import check_integer
from gemd_plugin.files import atomic_path, user_path
from gemd_plugin.outputs import Kind, Output, check_outputs, starts_like
from gemd_plugin.printing import Terminal, encodable, note, spreadsheet_text
from gemd_plugin.progress import progress_bar

if TYPE_CHECKING:
    from gemd_plugin.classifier.estimator import ImageClassifier

PREDICTIONS = Kind(
    "a table of predictions", starts_like(rb"path,label,probability(,likeliest)?(,label_\d+,probability_\d+)*\r?\n")
)


class _Reject(argparse.Action):
    """Takes the word after --reject for its rate only if it is a number, and otherwise for one of the `words`."""

    def __call__(self, parser: Any, arguments: argparse.Namespace, word: Any, flag: str | None = None) -> None:
        try:
            arguments.reject = float(word)
            if 0 < arguments.reject < 1 or not user_path(word).exists():
                return
        except ValueError:
            pass
        arguments.reject, arguments.words = self.const, [*(arguments.words or ()), word]


def add_model_and_data(
    parser: argparse.ArgumentParser, name: str | None = None, count: str | None = None, text: str = ""
) -> None:
    """MODEL, any data, and --reject. Both arrive in `words`, since --reject may take either for its rate."""
    add = parser.add_argument
    add("words", action="append", metavar="MODEL", help="a file written by gemd fit").required = False
    if name:
        add("words", action="extend" if count else "append", nargs=count, metavar=name, help=text).required = False
    add("--reject", action=_Reject, nargs="?", const=0.05, metavar="RATE",
        help="call photos unlike every class 'none of these', losing this share of known ones (0.05)")  # fmt: skip
    parser.set_defaults(refuse=parser.error)


def load_rejecting(arguments: argparse.Namespace) -> "ImageClassifier":
    from gemd_plugin.classifier.estimator import ImageClassifier
    from gemd_plugin.classifier.labels import NONE_OF_THESE

    classifier = ImageClassifier.load(arguments.words[0], device=arguments.device, verbose=not arguments.quiet)
    if arguments.reject is not None:
        classifier.set_params(reject=arguments.reject)
    if classifier.reject is not None and NONE_OF_THESE in classifier.classes_.tolist():
        raise ValueError(f"A class is called {NONE_OF_THESE!r}, as rejected photos are. Rename it, or reject none.")
    return classifier


@contextmanager
def table_writer(out: str | None) -> Iterator[Callable[[Iterable[str]], object]]:
    """A function that writes one row of a CSV, to the terminal or atomically to `out`."""
    with atomic_path(out) if out else nullcontext() as scratch:
        opened: Any = scratch.open("w", encoding="utf-8", newline="") if scratch else nullcontext(sys.stdout)
        file: TextIO
        with opened as file:
            writer = csv.writer(file, lineterminator="\r\n" if out else "\n")
            yield lambda cells: writer.writerow(encodable(spreadsheet_text(cell), file.encoding) for cell in cells)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model_and_data(parser, "PATH", "+", "photos, or folders to search in depth")
    add("--out", metavar="FILE", help="write the CSV here, not to the terminal")
    add("--top", type=int, default=1, metavar="N", help="add columns for the classes up to the Nth likeliest")
    add_device_argument(parser)
    add("--quiet", action="store_true", help="no progress bar")


def run(arguments: argparse.Namespace) -> int:
    if len(arguments.words or ()) < 2:
        arguments.refuse("the following arguments are required: MODEL, PATH")
    from gemd_plugin.classifier.labels import NONE_OF_THESE

    check_integer("--top", arguments.top)
    out = arguments.out or None
    check_outputs(Output(out, PREDICTIONS), inputs=arguments.words)
    classifier = load_rejecting(arguments)
    names, rejecting = [str(name) for name in classifier.classes_], classifier.reject is not None
    top, predictions = min(arguments.top, len(names)), classifier.stream(arguments.words[1:])
    header = ["path", "label", "probability", *["likeliest"] * rejecting]
    header += [f"{column}_{rank}" for rank in range(2, top + 1) for column in ("label", "probability")]

    written = unread = 0
    show = not arguments.quiet and bool(out or not sys.stdout.isatty())
    with table_writer(out) as write, progress_bar(None, "predicting", "photo", show=show) as bar:
        write(header)
        for name, label, probabilities, error in predictions:
            bar.update()
            if error:
                unread += 1
                bar.write(f"gemd: error: {error}", file=Terminal(sys.stderr))
                continue
            ranked = (-probabilities).argsort(kind="stable")[:top]
            row = [name, *(cell for k in ranked for cell in (names[k], f"{probabilities[k]:.4f}"))]
            if rejecting:  # the likeliest class's probability would read as confidence in the rejection
                row[1:3] = [*([NONE_OF_THESE, ""] if label is None else row[1:3]), row[1]]
            write(row)
            written += 1
    if out:
        note(f"Wrote {written} prediction(s) to {out}")
    if unread:
        note(f"gemd: error: {unread} path(s) could not be read and have no row.")
    return int(unread > 0)
