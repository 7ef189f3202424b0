"""`gemd predict`."""

import argparse
import csv
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from gemd_plugin.errors import check_integer
from gemd_plugin.files import atomic_path
from gemd_plugin.printing import spreadsheet_text
from gemd_plugin.progress import progress_bar

_NONE = "none of these"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a file written by gemd fit")
    add("paths", nargs="+", metavar="PATH", help="photos, or folders to search in depth")
    add("--out", metavar="FILE", help="write the CSV here, not to the terminal")
    add(
        "--reject",
        nargs="?",
        type=float,
        const=0.05,
        metavar="RATE",
        help=f"answer '{_NONE}' for photos unlike every class, losing this share of known ones (%(const)s)",
    )
    add("--top", type=int, default=1, metavar="N", help="add columns for the classes up to the Nth likeliest")
    add("--device", default="auto", help="auto (CUDA where present), cpu, cuda or cuda:N")
    add("--quiet", action="store_true", help="no progress bar")


def run(arguments: argparse.Namespace) -> int:
    from gemd_plugin.classifier.estimator import ImageClassifier

    check_integer("--top", arguments.top)
    out = arguments.out and Path(arguments.out).expanduser()
    if out:
        _check_replaceable(out)
    classifier = ImageClassifier.load(arguments.model, device=arguments.device)
    if arguments.reject is not None:
        classifier.set_params(reject=arguments.reject)
    names, rejecting = [str(name) for name in classifier.classes_], classifier.reject is not None
    if rejecting and _NONE in names:
        raise ValueError(f"A class is called {_NONE!r}, as rejected photos are. Rename it, or reject none.")
    top, predictions = min(arguments.top, len(names)), classifier.stream(arguments.paths)
    header = ["path", "label", "probability", *["likeliest"] * rejecting]
    header += [f"{column}_{rank}" for rank in range(2, top + 1) for column in ("label", "probability")]

    written = unread = 0
    show = not arguments.quiet and bool(out or not sys.stdout.isatty())
    with _opened(out) as file, progress_bar(None, "predicting", "photo", show=show) as bar:
        writer = csv.writer(file, lineterminator="\r\n" if out else "\n")
        writer.writerow(header)
        for name, label, probabilities, error in predictions:
            bar.update()
            if error:
                unread += 1
                bar.write(_encodable(f"gemd: error: {error}", sys.stderr), file=sys.stderr)
                continue
            ranked = (-probabilities).argsort(kind="stable")[:top]
            row = [name, *(cell for k in ranked for cell in (names[k], f"{probabilities[k]:.4f}"))]
            if rejecting:
                row[1:3] = [_NONE if label is None else row[1], row[2], row[1]]
            writer.writerow(_encodable(spreadsheet_text(cell), file) for cell in row)
            written += 1
    if out:
        print(f"Wrote {written} prediction(s) to {out}", file=sys.stderr)
    if unread:
        print(f"gemd: error: {unread} path(s) could not be read and have no row.", file=sys.stderr)
    return int(unread > 0)


def _check_replaceable(out: Path) -> None:
    """`--out *.jpg`, or the model's name typed twice, must not destroy that file."""
    if out.is_file():
        with out.open("rb") as file:
            start = file.read(4096)
        if b"\0" in start and not start.startswith((b"\xff\xfe", b"\xfe\xff")):  # UTF-16 text has such bytes
            raise ValueError(f"{out} exists and is not a text file, so it is not replaced. Choose another --out.")


@contextmanager
def _opened(out: Path | None) -> Iterator[TextIO]:
    if not out:
        yield sys.stdout
        return
    with atomic_path(out) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        yield file


def _encodable(text: str, file: TextIO) -> str:
    """File names need not be valid Unicode, and terminals need not show all of it."""
    encoding = file.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
