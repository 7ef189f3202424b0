"""A backbone that a user's function makes, named as package.module:function or package.module:function:option=value.

Importing runs code, so it happens only for a name that the user has typed, and never for one from a file.
"""

import copy
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from importlib import import_module, invalidate_caches
from typing import Any

from torch import nn

from gemd_plugin.specs import Spec, parse_spec


def function_spec(name: str, options: Mapping[str, Any] | None = None) -> Spec:
    """Split the name into "package.module:function" and its options, and add `options`."""
    module, _, rest = name.partition(":")
    spec = parse_spec(rest)
    return Spec(f"{module}:{spec.name}", {**spec.options, **(options or {})})


def call_function(spec: Spec) -> nn.Module:
    """Import the function, from the current folder too, and return a copy of the module that it makes."""
    module_name, _, attribute = spec.name.partition(":")
    with _current_folder_on_path():
        try:
            function = reduce(getattr, attribute.split("."), import_module(module_name))
        except Exception as error:  # the user's code may raise anything
            raise ValueError(
                f"The backbone {spec.name} cannot be imported ({type(error).__name__}: {error}). The module must be "
                "installed, or lie in the current folder."
            ) from error
        if isinstance(function, nn.Module) or not callable(function):
            raise ValueError(f"{spec.name} is not a function or a class. Name one that returns your network.")
        try:
            network = function(**spec.options)
        except Exception as error:
            raise ValueError(
                f"The backbone {spec} fails ({type(error).__name__}: {error}). Arguments follow a second colon, as in "
                f"{spec.name}:output_size=5."
            ) from error
    if not isinstance(network, nn.Module):
        raise ValueError(f"{spec.name} must return a torch.nn.Module, and not {type(network).__name__}.")
    return copy.deepcopy(network)  # the function may return the same object each time


@contextmanager
def _current_folder_on_path() -> Iterator[None]:
    folder = os.getcwd()  # noqa: PTH109
    sys.path.insert(0, folder)
    invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(folder)
