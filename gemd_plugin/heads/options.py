"""Naming the options that a head was given and will not read."""

import warnings
from collections.abc import Callable
from typing import Any

from gemd_plugin.errors import ModelWarning


def warn_unread(factory: Callable[..., Any], reason: str, **options: object) -> None:
    """Warn of those `options` that differ from `factory`'s defaults. `reason` completes "... has no effect"."""
    defaults = factory.__kwdefaults__ or {}
    for name, value in options.items():
        if (tuple(value) if isinstance(value, list) else value) != defaults[name]:  # files hold tuples as lists
            warnings.warn(f"{factory.__name__}: {name}={value!r} has no effect {reason}.", ModelWarning, stacklevel=4)
