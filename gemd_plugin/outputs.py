"""What an output may replace: never an input, another output, or a file of another kind."""

import os
import re
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gemd_plugin.errors import GemdWarning
from gemd_plugin.files import PathLike, check_writable, say_when_replaced, user_path
from gemd_plugin.printing import note

_START_BYTES = 2**16
_FIGURE_BYTES = 2**26
_FIGURE_STARTS = (b"\x89PNG", b"\xff\xd8", b"%PDF", b"<?xml")  # PNG, JPEG, PDF and SVG


@dataclass(frozen=True)
class Kind:
    """A kind of file that gemd writes.

    Attributes:
        name: Its name in messages, such as "a results file".
        holds: Whether an existing file is of this kind. It judges the file's content, and never its name.
        resembles: Whether a file that fails `holds` looks like one that the first release wrote. That is only a
            guess, so such a file is replaced with a warning.
    """

    name: str
    holds: Callable[[Path], bool]
    resembles: Callable[[Path], bool] | None = None


def starts_like(pattern: bytes) -> Callable[[Path], bool]:
    """Make a `Kind.holds` that matches a regular expression at the start of a file. `.` matches any byte."""

    def holds(path: Path) -> bool:
        with path.open("rb") as file:
            return re.match(pattern, file.read(_START_BYTES), re.DOTALL) is not None

    return holds


def figure_kind(name: str, mark: str, is_from_first_release: Callable[[bytes], bool]) -> Kind:
    """Make the kind of a PNG, JPEG, PDF or SVG figure.

    Args:
        mark: The text that its metadata holds. It begins with "Drawn by gemd".
        is_from_first_release: Recognises the content of such a figure from the first release, which wrote no marks.
    """

    def read(path: Path) -> bytes:
        with path.open("rb") as file:
            content = file.read(_FIGURE_BYTES)
        return content if content.lstrip().startswith(_FIGURE_STARTS) else b""

    def resembles(path: Path) -> bool:
        content = read(path)
        return b"Drawn by gemd" not in content and is_from_first_release(content)

    return Kind(name, lambda path: mark.encode() in read(path), resembles)


@dataclass(frozen=True)
class Output:
    """A file that is about to be written, and the argument that named it. `path` is `None` if it was not asked for."""

    path: PathLike | None
    kind: Kind
    argument: str = "--out"


def check_outputs(*outputs: Output, inputs: Iterable[PathLike | None] = (), announce: bool = True) -> None:
    """Raise a ValueError if an output would destroy something. Call this before any work.

    Args:
        inputs: The files that the command reads. A file that it updates on purpose, as `gemd fit --add-to` does,
            counts only as an output.
        announce: Whether to print a note at the moment when an output replaces a file of its own kind.
    """
    taken = {_identity(user_path(path)): "one of the inputs" for path in inputs if path}
    wanted = [(user_path(output.path), output) for output in outputs if output.path is not None]
    recognised, guessed = set(), set()
    for path, output in wanted:
        remedy = f"Choose another {output.argument}."
        if clash := taken.get(_identity(path)):
            raise ValueError(f"{path} is {clash} and would be overwritten. {remedy}")
        taken[_identity(path)] = f"named twice, by {output.argument} too,"
        if not _has_content(path):
            continue
        if output.kind.holds(path):
            recognised.add(path)
        elif output.kind.resembles is not None and output.kind.resembles(path):
            guessed.add(path)
        else:
            raise ValueError(f"{path} exists and is not {output.kind.name}, so it is not replaced. {remedy}")

    for path, output in wanted:  # only now, so that nothing is created or announced if an output is refused
        check_writable(path)
        if path in guessed:
            message = f"Replacing {path}. It lacks gemd's mark, but looks like {output.kind.name} of the first release."
            say_when_replaced(path, partial(warnings.warn, message, GemdWarning))
        elif path in recognised and announce:
            say_when_replaced(
                path, partial(note, f"gemd: note: Replacing {path}, which is {output.kind.name} already.")
            )


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _identity(path: Path) -> object:
    """Return a value that is equal for any two names of one file, also through links or in another letter case."""
    if os.path.exists(path):  # noqa: PTH110 (Path.exists raises for some impossible names)
        status = path.stat()
        if status.st_ino:  # some file systems give 0 for every file
            return status.st_dev, status.st_ino
    return os.path.normcase(os.path.realpath(path))
