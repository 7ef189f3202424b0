"""Checking values against types with pydantic, and saying in one plain sentence what is wrong.

A schema is an ordinary dataclass. Write its numbers as `Annotated[int, whole(1, 10)]` or `Annotated[float, number()]`:
for a bare `int`, pydantic would accept `True`, `2.0` and `"2"`.
"""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from difflib import get_close_matches
from functools import cache
from types import UnionType
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin, get_type_hints

from pydantic import Field, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from gemd_plugin.errors import unknown

T = TypeVar("T")

_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_LISTS, _MAPPINGS = (list, tuple, Sequence), (dict, Mapping)
_BOUNDS = {"ge": "of at least", "gt": "above", "le": "of at most", "lt": "below"}


def whole(low: int | None = None, high: int | None = None) -> Any:
    """Limit an `int` field to whole numbers from `low` to `high`."""
    return Field(strict=True, ge=low, le=high)


def number(
    *, ge: float | None = None, gt: float | None = None, le: float | None = None, lt: float | None = None
) -> Any:
    """Limit a `float` field to finite numbers within the bounds."""
    return Field(strict=True, allow_inf_nan=False, ge=ge, gt=gt, le=le, lt=lt)


def validated(kind: type[T], values: object, name: str = "") -> T:
    """Return `values` as a `kind`, such as a dataclass made from a mapping.

    Keys that a dataclass lacks are ignored, unless it sets `__pydantic_config__ = {"extra": "forbid"}`.

    Args:
        name: What a message calls `values`. A dataclass needs none, because its fields have names.

    Raises:
        ValueError: For the first bad value. The message names its key and says what is allowed. The caller adds the
            name of the file.
    """
    try:
        return _adapter(kind).validate_python(values)  # type: ignore[arg-type]
    except ValidationError as error:
        raise ValueError(_explanation(kind, name, error.errors()[0])) from None


def as_entries(record: object) -> dict[str, Any]:
    """The inverse of `validated` for a dataclass: its keys and values, as a file holds them."""
    kind: Any = type(record)
    return without_numpy(_adapter(kind).dump_python(record, by_alias=True, warnings=False))


def without_numpy(value: Any) -> Any:
    """Replace NumPy's scalars by Python's, also inside lists, mappings and dataclasses. JSON knows only Python's."""
    if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0:
        return value.item()
    if type(value) in (list, tuple):
        return type(value)(map(without_numpy, value))
    if isinstance(value, Mapping):
        return {without_numpy(key): without_numpy(item) for key, item in value.items()}
    if is_dataclass(value) and not isinstance(value, type):
        return replace(
            value, **{key.name: without_numpy(getattr(value, key.name)) for key in fields(value) if key.init}
        )
    return value


class FieldType(NamedTuple):
    """An annotation, taken apart.

    Attributes:
        base: The type without its parameters, such as `int`, `list` or `Literal`.
        parameters: What stands in its brackets.
        optional: Whether `None` is allowed too.
        bounds: Its limits, under pydantic's names "ge", "gt", "le" and "lt".
    """

    base: Any
    parameters: tuple[Any, ...]
    optional: bool
    bounds: dict[str, float]

    @classmethod
    def of(cls, kind: Any) -> "FieldType":
        base, parameters = get_origin(kind) or kind, get_args(kind)
        if base is Annotated:
            inner = cls.of(parameters[0])
            rules = [rule for extra in parameters[1:] if isinstance(extra, FieldInfo) for rule in extra.metadata]
            bounds = {key: getattr(rule, key) for rule in rules for key in _BOUNDS if hasattr(rule, key)}
            return inner._replace(bounds=inner.bounds | bounds)
        if base not in (Union, UnionType):
            return cls(base, parameters, False, {})
        members = tuple(member for member in parameters if member is not type(None))
        inner = cls.of(members[0]) if len(members) == 1 else cls(Union, members, False, {})
        return inner._replace(optional=len(members) < len(parameters))

    def in_words(self) -> str:
        """What a value must be, such as "a whole number from 1 to 10, or null"."""
        if self.base is Union:
            words = " or ".join(FieldType.of(member).in_words() for member in self.parameters)
        elif self.base is Literal:
            words = f"one of {', '.join(map(str, self.parameters))}"
        elif self.base in _LISTS:
            words = "a list such as [40, 80]"
        else:
            words = _WORDS.get(self.base, "a mapping such as {a: 1}")
        if self.bounds.keys() == {"ge", "le"}:
            words += f" from {self.bounds['ge']} to {self.bounds['le']}"
        elif self.bounds:
            words += " " + " and ".join(
                f"{text} {self.bounds[key]}" for key, text in _BOUNDS.items() if key in self.bounds
            )
        return f"{words}, or null" if self.optional else words


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _explanation(kind: Any, name: str, fault: Mapping[str, Any]) -> str:
    if fault["type"] == "value_error":  # raised by our own code, such as a __post_init__
        return str(fault["ctx"]["error"])
    expected = FieldType.of(kind)
    for key in fault["loc"]:
        if expected.base in _LISTS and expected.parameters:
            expected, name = FieldType.of(expected.parameters[0]), f"each of {name or 'the values'}"
            continue
        if expected.base in _MAPPINGS and expected.parameters and fault["loc"][-1] != "[key]":
            inner = expected.parameters[1]
        elif is_dataclass(expected.base):
            keys = _keys(expected.base)
            if key not in keys:
                return str(unknown(f"key of {name}" if name else "key", key, keys))
            inner = keys[key]
        else:  # the rest of the location names the members of a union
            break
        expected, name = FieldType.of(inner), f"{name}.{key}" if name else str(key)

    name = name or "The content"
    if fault["type"] == "missing":
        return f"{name} is missing."
    if fault["type"] == "too_short" and not fault["input"]:
        return f"{name} must not be empty."
    message = f"{name} must be {expected.in_words()}, not {reprlib.repr(fault['input'])}."
    choices = [str(choice) for choice in expected.parameters] if expected.base is Literal else []
    nearest = get_close_matches(str(fault["input"]), choices, n=1)
    return f"{message} Did you mean {nearest[0]!r}?" if nearest else message


def _keys(schema: Any) -> dict[str, Any]:
    """The type of each key of a dataclass. A key is a field's name, or its alias."""
    keys = {}
    for name, kind in get_type_hints(schema, include_extras=True).items():
        aliases = [extra.alias for extra in get_args(kind) if isinstance(extra, FieldInfo) and extra.alias]
        keys[aliases[0] if aliases else name] = kind
    return keys
