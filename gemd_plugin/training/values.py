"""Settings' values: read from YAML, and checked against the types of a dataclass."""

import os
import re
import reprlib
from collections.abc import Mapping
from dataclasses import fields
from numbers import Integral, Real
from typing import Any, Literal, get_args, get_origin

import yaml

from gemd_plugin.errors import unknown

_MAX_VALUES = 10_000
_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_WORDS |= {list: "a list such as [40, 80]", dict: "a mapping such as {a: 1}"}


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which YAML would silently keep the last, and aliases that multiply."""

    def __init__(self, text: str | bytes) -> None:
        super().__init__(text)
        self.values, self.sizes = 0, dict[yaml.Node, int]()

    def compose_node(self, parent: Any, index: Any) -> Any:
        before, alias = self.values, self.check_event(yaml.AliasEvent)
        node: Any = super().compose_node(parent, index)
        self.values += self.sizes.get(node, _MAX_VALUES) if alias else 1  # one without a size holds itself
        if self.values > _MAX_VALUES:
            raise ValueError(f"it holds more than {_MAX_VALUES:,} values, counting what its aliases stand for.")
        self.sizes[node] = self.values - before
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = []
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.append(key.value)
        return super().construct_mapping(node, deep)


# YAML 1.1 would read 1e-4 as text.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), None)


def read_yaml(text: str | bytes) -> Any:
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(" ".join(str(error).split())) from error


def checked_settings(values: Mapping[Any, Any], schema: type) -> dict[str, Any]:
    """`values` in the types of the dataclass `schema`. Text, as flags give it, is read as YAML."""
    kinds = {setting.name: setting.type for setting in fields(schema)}
    checked = {}
    for key, value in values.items():
        name = str(key).replace("-", "_")
        if name not in kinds:
            raise unknown("setting", key, kinds)
        if name in checked:
            raise ValueError(f"{name} is set twice.")
        try:
            checked[name] = _converted(value, kinds[name])
        except (ValueError, OverflowError) as error:
            raise ValueError(f"{name} must be {_in_words(kinds[name])}, not {reprlib.repr(value)}.") from error
    return checked


def _converted(value: Any, kind: Any) -> Any:
    base, parts = get_origin(kind) or kind, get_args(kind)
    if type(None) in parts:
        empty = value is None or (isinstance(value, str) and value.strip() in ("null", "Null", "NULL", "~"))
        return None if empty else _converted(value, parts[0])
    if base is Literal:
        if (choice := _converted(value, type(parts[0]))) in parts:
            return choice
    elif base is Any:
        return list(value) if isinstance(value, tuple) else value
    elif base is str:
        if isinstance(value, str | os.PathLike):
            return os.fspath(value)
    else:
        value = read_yaml(value) if isinstance(value, str) else value
        if base is list and isinstance(value, list | tuple):
            return [_converted(each, parts[0]) for each in value]
        if base is dict and isinstance(value, Mapping):
            return {str(key): _converted(each, parts[1]) for key, each in value.items()}
        accepted = {bool: bool, int: Integral, float: Real}.get(base, ())
        if isinstance(value, accepted) and isinstance(value, bool) == (base is bool):
            return base(value)
    raise ValueError


def _in_words(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return f"one of {', '.join(map(str, get_args(kind)))}"
    if type(None) in get_args(kind):
        return f"{_in_words(get_args(kind)[0])} or null"
    return _WORDS[get_origin(kind) or kind]
