"""Reading pickles of plain data and numeric arrays without running anything that they name.

Even NumPy's own constructors are withheld: given raw bytes and an object dtype, they follow forged pointers.
A pickle gets inert stand-ins, and arrays are made from those with `numpy.frombuffer`.
"""

import pickle
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from gemd_plugin.errors import DataError


class _Dtype:
    def __init__(self, code: str | bytes, *_: object) -> None:
        self.code, self.byte_order = as_text(code), "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.byte_order = as_text(state[1])

    def view(self, data: bytes) -> np.ndarray:
        if not re.fullmatch(r"[<>=|][biufSU]\d+", code := self.byte_order + self.code):
            raise pickle.UnpicklingError(f"it holds an array of type {self.code!r}")
        return np.frombuffer(data, np.dtype(code))


class _Array:
    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, data = state[-4:]
        self.value = _from_buffer(data, dtype, shape, "F" if fortran else "C")


def _from_buffer(data: bytes, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> np.ndarray:
    return _Dtype.view(dtype, data).reshape(shape, order=order)


_STAND_INS: dict[str, Callable[..., object]] = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": lambda *_: None,
    "numpy.core.multiarray._reconstruct": lambda *_: _Array(),
    "numpy.core.multiarray.scalar": lambda dtype, data: _Dtype.view(dtype, data).item(),
    "numpy.core.numeric._frombuffer": lambda *state: _holding(_from_buffer(*state)),
    "_codecs.encode": lambda text, _: str.encode(text, "latin-1"),  # how protocol 2 spells bytes
    "collections.OrderedDict": lambda items=(): dict(items),
    "collections.defaultdict": lambda *_: {},
    "builtins.list": lambda: [],
}


def _holding(value: np.ndarray) -> _Array:
    array = _Array()
    array.value = value
    return array


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        key = f"{module}.{name}".replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
        if key not in _STAND_INS:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}, and only plain data is read")
        return lambda *arguments: _STAND_INS[key](*arguments)  # a new function, since a pickle can alter it


def as_text(value: object) -> str:
    """Python 2 wrote its strings as bytes."""
    return value.decode("utf-8", "replace") if isinstance(value, bytes) else str(value)


def read_pickle(path: Path) -> Any:
    """Lists, dictionaries with text keys, numbers, strings and numeric arrays. All else is refused."""
    with path.open("rb") as file:
        try:
            return _plain(_Unpickler(file, encoding="bytes").load(), {})
        except Exception as error:  # a damaged pickle can raise anything
            raise DataError(
                f"{path} is not a pickle of plain data ({error or type(error).__name__}). Download it again."
            ) from error


def _plain(value: Any, done: dict[int, Any]) -> Any:
    """`done` keeps a small file of lists that share their items from growing without bound."""
    if isinstance(value, _Array):
        return value.value
    if not isinstance(value, dict | list | tuple):
        return value
    if id(value) not in done:
        if isinstance(value, dict):
            done[id(value)] = {as_text(key): _plain(item, done) for key, item in value.items()}
        else:
            done[id(value)] = [_plain(item, done) for item in value]
    return done[id(value)]
