"""The warning about options that a head was given and does not use."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from gemd_plugin.errors import ModelWarning


def warn_unread(factory: Callable[..., Any], reason: str, **options: object) -> None:
    """Warn that each of the `options` has no effect, unless it has its default value.

    Args:
        factory: The head's function, which has the defaults.
        reason: The end of the sentence "... has no effect", such as "with rotation=None".
    """
    for name in changed_options(factory, options):
        message = f"{factory.__name__}: {name}={options[name]!r} has no effect {reason}."
        warnings.warn(message, ModelWarning, stacklevel=4)


def changed_options(factory: Callable[..., Any], options: Mapping[str, object]) -> list[str]:
    """Return the names of the `options` that differ from their defaults in the head's function `factory`."""
    defaults = factory.__kwdefaults__ or {}
    changed = []
    for name, value in options.items():
        comparable = tuple(value) if isinstance(value, list) else value  # stored files turn tuples into lists
        if comparable != defaults[name]:
            changed.append(name)
    return changed
