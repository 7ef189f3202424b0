"""Reading pickles of plain data and numeric arrays, without running any function that a pickle asks for.

Even NumPy's constructors are unsafe: with an object dtype, they treat the file's bytes as pointers. So the pickle gets
harmless stand-ins for the few functions that it may ask for, and arrays are made with `numpy.frombuffer`.
"""

import pickle
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from gemd_plugin.errors import DataError


class _DtypeStandIn:
    """Records a dtype's code, such as "u1", and its byte order."""

    def __init__(self, code: str | bytes, *_: object) -> None:
        self.code = as_text(code)
        self.byte_order = "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.byte_order = as_text(state[1])


class _ArrayStandIn:
    """Holds an array where the pickle cannot call NumPy's `__setstate__` on it."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, data = state[-4:]
        self.value = _flat_array(data, dtype).reshape(shape, order="F" if fortran else "C")


def _flat_array(data: bytes, dtype: _DtypeStandIn) -> np.ndarray:
    code = dtype.byte_order + dtype.code
    if not re.fullmatch(r"[<>=|][biufSU]\d+", code):  # booleans, numbers and text, but never objects
        raise pickle.UnpicklingError(f"it holds an array of type {dtype.code!r}")
    return np.frombuffer(data, np.dtype(code))


def _from_buffer(data: bytes, dtype: _DtypeStandIn, shape: tuple[int, ...], order: Any) -> _ArrayStandIn:
    array = _ArrayStandIn()
    array.value = _flat_array(data, dtype).reshape(shape, order=order)
    return array


_STAND_INS: dict[str, Callable[..., object]] = {
    "numpy.dtype": _DtypeStandIn,
    "numpy.ndarray": lambda *_: None,
    "numpy.core.multiarray._reconstruct": lambda *_: _ArrayStandIn(),
    "numpy.core.multiarray.scalar": lambda dtype, data: _flat_array(data, dtype).item(),
    "numpy.core.numeric._frombuffer": _from_buffer,
    "_codecs.encode": lambda text, _: str.encode(text, "latin-1"),  # how protocol 2 stores bytes
    "collections.OrderedDict": lambda items=(): dict(items),
    "collections.defaultdict": lambda *_: {},
    "builtins.list": lambda: [],
}


class _PlainDataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        key = f"{module}.{name}".replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
        if key not in _STAND_INS:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}, and only plain data is read")
        # A pickle can set attributes of what it gets, so it gets a new function and not the stand-in itself.
        return lambda *arguments: _STAND_INS[key](*arguments)


def as_text(value: object) -> str:
    """Decode bytes too, because that is how Python 2 pickled its strings."""
    return value.decode("utf-8", "replace") if isinstance(value, bytes) else str(value)


def read_pickle(path: Path) -> Any:
    """Read lists, dictionaries, numbers, strings and numeric arrays. Raise a DataError for anything else."""
    with path.open("rb") as file:
        try:
            return _plain(_PlainDataUnpickler(file, encoding="bytes").load(), {})
        except Exception as error:  # a damaged pickle can raise anything
            raise DataError(
                f"{path} is not a pickle of plain data ({error or type(error).__name__}). Download it again."
            ) from error


def _plain(value: Any, done: dict[int, Any]) -> Any:
    """Replace stand-ins by their arrays, tuples by lists, and keys by text.

    `done` holds the containers that were converted, by id. A pickle may refer to one list many times, and with a copy
    for each reference, a small file could fill the memory.
    """
    if isinstance(value, _ArrayStandIn):
        return value.value
    if not isinstance(value, dict | list | tuple):
        return value
    if id(value) not in done:
        if isinstance(value, dict):
            done[id(value)] = {as_text(key): _plain(item, done) for key, item in value.items()}
        else:
            done[id(value)] = [_plain(item, done) for item in value]
    return done[id(value)]
