"""`gemd predict`, and the handling of MODEL, --reject, --threshold and CSV output that other commands share with it."""

import argparse
import csv
import gc
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TextIO

from gemd_plugin.cli.fit import add_device_argument, add_own_backbone_argument
from gemd_plugin.errors import check_integer
from gemd_plugin.files import atomic_path, user_path
from gemd_plugin.outputs import Kind, Output, check_outputs, starts_like
from gemd_plugin.printing import Terminal, encodable, note, spreadsheet_text, terminal_text
from gemd_plugin.progress import progress_bar

if TYPE_CHECKING:
    from gemd_plugin.classifier.estimator import ImageClassifier
    from gemd_plugin.classifier.fitted import FittedClassifier
    from gemd_plugin.classifier.prediction import AnswerRule, Prediction

_HEADER = rb"path,label,probability(,likeliest)?(,label_\d+,probability_\d+)*(,distance)?\r?\n"
PREDICTIONS = Kind("a table of predictions", starts_like(_HEADER))

_RowWriter = Callable[[Iterable[str]], object]


class _RejectAction(argparse.Action):
    """RATE is optional, so argparse takes the path in `--reject photo.jpg` for it. This gives such a path back."""

    def __call__(self, parser: Any, arguments: argparse.Namespace, word: Any, flag: str | None = None) -> None:
        if _is_rate(word):
            arguments.reject = float(word)
        else:
            arguments.reject = self.const
            arguments.paths = [*(arguments.paths or ()), word]


def _is_rate(word: Any) -> bool:
    """A number that is out of range still counts, and is refused later, unless a file or folder has that name."""
    try:
        return 0 < float(word) < 1 or not user_path(word).exists()
    except ValueError:
        return False


def add_model_and_data(
    parser: argparse.ArgumentParser, metavar: str | None = None, nargs: str | None = None, help_text: str = ""
) -> None:
    """Add MODEL, a second positional argument if `metavar` is given, --reject and --threshold.

    The positional values all go into the list `arguments.paths`, MODEL first. argparse cannot require them, because
    --reject may have taken one. So the command checks their number, and calls `arguments.usage_error` if it is wrong.
    """
    add = parser.add_argument
    add("paths", action="append", metavar="MODEL", help="a file written by gemd fit").required = False
    if metavar:
        action = "extend" if nargs else "append"
        add("paths", action=action, nargs=nargs, metavar=metavar, help=help_text).required = False
    add("--reject", action=_RejectAction, nargs="?", const=0.05, metavar="RATE",
        help="answer 'none of these' for photos that are unlike every class; RATE is the share of photos of known "
        "classes that may be lost; default: 0.05")  # fmt: skip
    add("--threshold", type=float, metavar="P",
        help="answer 'unsure' if the likeliest class has a probability below P, such as 0.9")  # fmt: skip
    add_own_backbone_argument(parser)
    parser.set_defaults(usage_error=parser.error)


def load_model(arguments: argparse.Namespace) -> "ImageClassifier":
    """Load MODEL, apply --reject, and check --threshold."""
    from gemd_plugin.classifier.estimator import ImageClassifier
    from gemd_plugin.classifier.prediction import check_threshold

    check_threshold(arguments.threshold)
    classifier = ImageClassifier.load(
        arguments.paths[0], device=arguments.device, verbose=not arguments.quiet, backbone=arguments.backbone
    )
    rule = _answer_rule(arguments, classifier.reject, classifier.classes_.tolist())
    return classifier.set_params(reject=rule.reject)


def _load_fitted(arguments: argparse.Namespace) -> tuple["FittedClassifier", "AnswerRule"]:
    """Like `load_model`, but it starts seconds sooner, because it does not import scikit-learn."""
    gc.disable()  # the imports make very many objects, which the collector would search again and again
    try:
        from gemd_plugin.classifier.prediction import check_threshold
        from gemd_plugin.classifier.storage import read_classifier
        from gemd_plugin.devices import choose_device

        check_threshold(arguments.threshold)
        path = user_path(arguments.paths[0])
        fitted, settings = read_classifier(path, choose_device(arguments.device), arguments.backbone, None)
    finally:
        gc.freeze()  # nor need it search them later, or when the process ends
        gc.enable()
    return fitted, _answer_rule(arguments, settings.get("reject"), fitted.classes)


def _answer_rule(arguments: argparse.Namespace, saved_reject: float | None, classes: Sequence[object]) -> "AnswerRule":
    from gemd_plugin.classifier.labels import NONE_OF_THESE, UNSURE
    from gemd_plugin.classifier.prediction import AnswerRule, check_reject

    rule = AnswerRule(saved_reject if arguments.reject is None else arguments.reject, arguments.threshold)
    check_reject(rule.reject)
    for answer, setting, photos in (
        (NONE_OF_THESE, rule.reject, "rejected photos"),
        (UNSURE, rule.threshold, "photos below --threshold"),
    ):
        if setting is not None and answer in classes:
            raise ValueError(f"A class is called {answer!r}, as {photos} are. Rename it with gemd correct --rename.")
    return rule


@contextmanager
def csv_writer(out: str | None) -> Iterator[_RowWriter]:
    """Give a function that writes one row of a CSV. The rows go atomically to `out`, or else to standard output."""
    if out:
        with atomic_path(out) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
            yield _row_writer(file, "\r\n", spreadsheet_text)
    else:
        yield _row_writer(sys.stdout, "\n", lambda cell: terminal_text(spreadsheet_text(cell)))


def _row_writer(file: TextIO, line_end: str, escape: Callable[[str], str]) -> _RowWriter:
    writer = csv.writer(file, lineterminator=line_end)
    return lambda cells: writer.writerow(encodable(escape(cell), file.encoding) for cell in cells)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model_and_data(parser, "PATH", "+", "photos, or folders that are searched with their sub-folders")
    add("--out", metavar="FILE", help="write the CSV here, not to the terminal")
    add("--top", type=int, default=1, metavar="N", help="show the N likeliest classes; default: %(default)s")
    add("--distance", action="store_true",
        help="add a column that says how unlike the known classes each photo is, as --reject sees it")  # fmt: skip
    add_device_argument(parser)
    add("--quiet", action="store_true", help="no progress bar")


def run(arguments: argparse.Namespace) -> int:
    if len(arguments.paths or ()) < 2:
        arguments.usage_error("the following arguments are required: MODEL, PATH")
    check_integer("--top", arguments.top)
    out = arguments.out or None
    check_outputs(Output(out, PREDICTIONS), inputs=arguments.paths)
    fitted, rule = _load_fitted(arguments)
    from gemd_plugin.classifier.labels import label_array
    from gemd_plugin.classifier.prediction import predictions

    answers = predictions(fitted, fitted.find_photos(arguments.paths[1:]), rule.reject)
    names = [str(name) for name in label_array(fitted.classes, fitted.classes)]
    top = min(arguments.top, len(names))

    written = unreadable = 0
    rows_on_terminal = out is None and sys.stdout.isatty()
    show = not arguments.quiet and not rows_on_terminal
    with csv_writer(out) as write, progress_bar(None, "predicting", "photo", show=show) as bar:
        write(_header(top, rule, arguments.distance))
        for prediction in answers:
            bar.update()
            if prediction.error:
                bar.write(terminal_text(f"gemd: error: {prediction.error}"), file=Terminal(sys.stderr))
                unreadable += 1
            else:
                write(_row(prediction, names, top, rule, arguments.distance))
                written += 1
    if out:
        note(f"Wrote {written} prediction(s) to {out}")
    if unreadable:
        note(f"gemd: error: {unreadable} path(s) could not be read and have no row.")
    return 1 if unreadable else 0


def _header(top: int, rule: "AnswerRule", with_distance: bool) -> list[str]:
    header = ["path", "label", "probability"]
    if rule.may_give_no_class:
        header.append("likeliest")
    for rank in range(2, top + 1):
        header += [f"label_{rank}", f"probability_{rank}"]
    if with_distance:
        header.append("distance")
    return header


def _row(
    prediction: "Prediction", names: Sequence[str], top: int, rule: "AnswerRule", with_distance: bool
) -> list[str]:
    from gemd_plugin.classifier.labels import NONE_OF_THESE, UNSURE

    probabilities = prediction.probabilities
    best, *others = (-probabilities).argsort(kind="stable")[:top]
    if prediction.label is None:  # no probability, since a reader would take it for the confidence in the rejection
        row = [prediction.name, NONE_OF_THESE, ""]
    else:
        answer = UNSURE if rule.is_unsure(probabilities[best]) else names[best]
        row = [prediction.name, answer, f"{probabilities[best]:.4f}"]
    if rule.may_give_no_class:
        row.append(names[best])
    for column in others:
        row += [names[column], f"{probabilities[column]:.4f}"]
    if with_distance:
        row.append(f"{prediction.distance:.4f}")
    return row
