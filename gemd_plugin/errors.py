"""The errors that users see, and the argument checks that raise them."""

import math
from collections.abc import Iterable
from difflib import get_close_matches
from itertools import islice
from numbers import Integral, Real


class GemdError(Exception):
    """A failure whose message tells the user what to do. The command line prints it without a traceback."""


class DataError(GemdError, ValueError):
    """A file is damaged, too large or not of the expected kind. The message names it."""


class NotFittedError(GemdError, ValueError, RuntimeError):
    """Queries were scored before any support set was fitted."""


class NonFiniteError(GemdError, ValueError):
    """Feature maps hold NaN or infinite values, as they do once training has diverged."""


class PluginError(GemdError, ValueError):
    """An installed plugin is broken, or two of them claim one name."""


class DownloadError(GemdError, OSError):
    """Pretrained weights could not be fetched."""


def unknown(kind: str, name: object, choices: Iterable[object]) -> ValueError:
    """The error for a name that is not among `choices`: it lists them and suggests the nearest."""
    names = [str(choice) for choice in choices]
    nearest = get_close_matches(str(name), names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return ValueError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(names) or '(none)'}.")


def a_few(names: Iterable[object]) -> str:
    """The first names of a long list, for a message."""
    first = [repr(str(name)) for name in islice(names, 6)]
    return ", ".join(first[:5]) + (" and more" if first[5:] else "")


def check_choice(name: str, value: object, choices: Iterable[object]) -> None:
    choices = list(choices)
    if value not in choices:
        raise unknown(name, value, choices)


def check_integer(name: str, value: object, low: int = 1, high: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be a whole number {bounds}, not {value!r}.")


def check_number(name: str, value: object, *, zero: bool = False, below: float = math.inf) -> None:
    """Require a finite number that is positive (or `zero`) and less than `below`."""
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not (0 < number < below or (zero and number == 0)):
        bounds = ("zero or more" if zero else "above zero") + (f" and below {below}" if below < math.inf else "")
        raise ValueError(f"{name} must be a number {bounds}, not {value!r}.")
