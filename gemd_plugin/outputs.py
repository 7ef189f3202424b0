"""The one policy for outputs: none replaces an input, another output, or a file of another kind."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from gemd_plugin.files import PathLike, check_writable, user_path
from gemd_plugin.printing import note

_START_BYTES = 2**16


@dataclass(frozen=True)
class Kind:
    """A kind of file that gemd writes.

    Attributes:
        name: as in "is not a results file".
        holds: whether an existing file is of this kind, judged by its content and never by its name.
    """

    name: str
    holds: Callable[[Path], bool]


def starts_like(pattern: bytes) -> Callable[[Path], bool]:
    """A `Kind.holds` that matches a regular expression, in which `.` takes any byte, at a file's start."""

    def holds(path: Path) -> bool:
        with path.open("rb") as file:
            return re.match(pattern, file.read(_START_BYTES), re.DOTALL) is not None

    return holds


@dataclass(frozen=True)
class Output:
    """A file that is about to be written, or `None` if it was not asked for, and the argument that named it."""

    path: PathLike | None
    kind: Kind
    argument: str = "--out"


def check_outputs(*outputs: Output, inputs: Iterable[PathLike | None] = (), announce: bool = True) -> None:
    """Refuse, before any work is spent, an output that would destroy something. Replacing its own kind is said.

    A file that a command updates on purpose, as `gemd fit --add-to` does, is an output and not among `inputs`.
    """
    taken = {_identity(user_path(path)): "one of the inputs" for path in inputs if path}
    wanted = [(user_path(output.path), output) for output in outputs if output.path is not None]
    for path, output in wanted:
        remedy = f"Choose another {output.argument}."
        if clash := taken.get(_identity(path)):
            raise ValueError(f"{path} is {clash} and would be overwritten. {remedy}")
        taken[_identity(path)] = f"named twice, by {output.argument} too,"
        if _has_content(path) and not output.kind.holds(path):
            raise ValueError(f"{path} exists and is not {output.kind.name}, so it is not replaced. {remedy}")
    for path, output in wanted:
        check_writable(path)
        if announce and _has_content(path):
            note(f"gemd: note: Replacing {path}, which is {output.kind.name} already.")


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _identity(path: Path) -> object:
    """Equal for two names of one file, through links and letter case too."""
    if os.path.exists(path) and (status := path.stat()).st_ino:  # noqa: PTH110 (false for any impossible name)
        return status.st_dev, status.st_ino
    return os.path.normcase(os.path.realpath(path))
