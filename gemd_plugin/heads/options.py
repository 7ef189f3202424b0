"""The warning about options that a head was given and does not use."""

import warnings
from collections.abc import Callable
from typing import Any

from gemd_plugin.errors import ModelWarning


def warn_unread(factory: Callable[..., Any], reason: str, **options: object) -> None:
    """Warn that each of the `options` has no effect, unless it has its default value.

    Args:
        factory: The head's function, which has the defaults.
        reason: The end of the sentence "... has no effect", such as "with rotation=None".
    """
    defaults = factory.__kwdefaults__ or {}
    for name, value in options.items():
        comparable = tuple(value) if isinstance(value, list) else value  # stored files turn tuples into lists
        if comparable != defaults[name]:
            warnings.warn(f"{factory.__name__}: {name}={value!r} has no effect {reason}.", ModelWarning, stacklevel=4)
