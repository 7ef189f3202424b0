"""Escaping users' text for each output format, and printing that cannot fail."""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TextIO

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")  # all but tabs and line feeds
_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"},
}


def plain_text(name: object) -> str:
    """Put a name on one line. Control characters and bytes that are not valid Unicode become spaces."""
    return "".join(character if character.isprintable() else " " for character in str(name))


def terminal_text(text: object) -> str:
    """Write control characters as escapes such as \\x1b, so that a file's name cannot give orders to the terminal."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], str(text))


def counted(count: int, singular: str, plural: str) -> str:
    return f"{count:,} {singular if count == 1 else plural}"


def text_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """Return a blank line and the table's lines. The first column is aligned left, and the others right."""
    cells = [list(map(plain_text, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [""]
    for name, *figures in cells:
        lines.append("  ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])]))
    return lines


def markdown_text(name: object) -> str:
    # An underscore inside a word starts no emphasis, so gemd_t stays readable in a terminal.
    return re.sub(r"[\\`*|<>\[\]&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", plain_text(name))


def latex_text(name: object) -> str:
    return "".join(_LATEX.get(character, character) for character in plain_text(name))


def spreadsheet_text(text: str) -> str:
    """Put an apostrophe before a CSV cell that a spreadsheet would otherwise run as a formula.

    Text that looks as if it had got such an apostrophe gets another one, so that a reader can always take one off.
    """
    return f"'{text}" if re.match(r"'*([\t\r]|\s*[-=+@])", text) else text


def encodable(text: str, encoding: str | None = "utf-8") -> str:
    """Replace the characters that `encoding` lacks by backslash escapes. File names may not be valid Unicode."""
    return text.encode(encoding or "utf-8", "backslashreplace").decode(encoding or "utf-8")


class Terminal:
    """A stream whose writes never fail, so that an unprintable character or a closed pipe loses no work."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream

    def write(self, text: str) -> None:
        if self._stream is None:  # as under pythonw, or after `>&-`
            return
        try:
            self._stream.write(encodable(text, self._stream.encoding))
            self._stream.flush()
        except (OSError, ValueError):
            discard(self._stream)

    def flush(self) -> None:
        """Each write is flushed already."""

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)


def discard(stream: TextIO) -> None:
    """Redirect a broken stream to the null device. Otherwise Python's flush at exit would fail too."""
    with suppress(OSError, ValueError), open(os.devnull, "w") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), stream.fileno())


def say(text: object, end: str = "\n") -> None:
    """Print a result on standard output."""
    Terminal(sys.stdout).write(terminal_text(text) + end)


def note(text: object) -> None:
    """Print a remark on standard error."""
    Terminal(sys.stderr).write(terminal_text(text) + "\n")
