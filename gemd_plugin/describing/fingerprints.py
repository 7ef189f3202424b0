"""Hashes of modules. Caches and results use them to tell whether two modules compute the same."""

import io
import marshal
import pickle
from collections import OrderedDict
from functools import lru_cache
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from gemd_plugin.files import digest


def raw_bytes(tensor: Tensor) -> bytes:
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()


def weights_fingerprint(module: nn.Module) -> str:
    """Hash a module's `repr`, parameters and buffers. Results files store this hash, so it must never change."""
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    return digest(
        repr(module),
        *(digest(name, str(value.dtype), list(value.shape), raw_bytes(value)) for name, value in tensors.items()),
    )


def fingerprint(*values: object) -> str | None:
    """Hash everything that the values hold: weights, plain attributes, hooks, and the code of their classes.

    Returns `None` if some part cannot be pickled. The pickle is only hashed, and is never loaded.
    """
    pickled = io.BytesIO()
    try:
        _ContentPickler(pickled).dump(values)
    except Exception:  # an object's own __reduce__ may raise anything
        return None
    return digest(pickled.getvalue())


class _ContentPickler(pickle.Pickler):
    """Writes the content of objects that pickle would write by name, by address or in no fixed order."""

    def persistent_id(self, value: Any) -> object:
        if isinstance(value, Tensor):
            return digest(str(value.dtype), list(value.shape), raw_bytes(value))
        if isinstance(value, type):
            return _class_code(value)
        if isinstance(value, FunctionType):
            # A list or dict that a function closes over is nearly always its log, which differs in every run.
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            captured = [cell for cell in cells if not isinstance(cell, list | dict)]
            return _code(value), value.__defaults__, captured
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, set | frozenset) and value:
            return sorted(value, key=repr)
        if type(value) is OrderedDict and value and all(isinstance(key, int) for key in value):
            return list(value.values())  # a module's hooks: their keys come from a global counter
        return None


def _code(function: FunctionType) -> bytes:
    return marshal.dumps(function.__code__, 2)  # later versions of the format depend on reference counts


@lru_cache(1024)
def _class_code(kind: type) -> str:
    members = [member for base in kind.__mro__ for member in vars(base).values()]
    methods = [_code(member) for member in members if isinstance(member, FunctionType)]
    return digest(kind.__module__, kind.__qualname__, *methods)
