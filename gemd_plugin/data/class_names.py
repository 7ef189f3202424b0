"""The one rule for class names: two names are one class if they differ only in what a reader cannot see."""

import re
import unicodedata
import warnings
from collections.abc import Iterable

from gemd_plugin.errors import DataWarning

_INVISIBLE = re.compile("[\u200b\u2060\ufeff]")  # spaces without a width, and the byte-order mark
_SPACES = re.compile("[\u00a0\u2000-\u200a\u202f\u3000]")  # the no-break space and its relatives


def plain_name(name: str) -> str:
    """Return the form in which names are compared: with plain spaces, none at the ends, and accents in one form.

    macOS stores "é" as two characters, and most editors as one.
    """
    if name.isascii():
        return name.strip()
    return unicodedata.normalize("NFC", _SPACES.sub(" ", _INVISIBLE.sub("", name))).strip()


def one_spelling(names: Iterable[str], origin: object, known: Iterable[str] = ()) -> dict[str, str]:
    """Map each name to the spelling of its class, and warn where two spellings become one class.

    A name without a twin stays exactly as it is, because stored results and classifiers hold it in that form.

    Args:
        origin: Where the names come from, for the warning.
        known: The names of classes that exist already. They keep their spelling.
    """
    spellings = {name: name for name in known}
    chosen = {plain_name(name): name for name in spellings}
    new_names = [name for name in dict.fromkeys(names) if name not in spellings]
    for name in sorted(new_names, key=lambda name: name != plain_name(name)):  # a plain spelling is preferred
        spellings[name] = chosen.setdefault(plain_name(name), name)
        if spellings[name] != name:
            warnings.warn(
                f"In {origin}, {name!a} counts as the class {spellings[name]!a}: the two names differ only in their "
                "spaces, or in how their accents are stored.",
                DataWarning,
                stacklevel=2,
            )
    return spellings
