"""Reading the values of settings, from YAML, from flags or from Python."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from typing import Any, Literal

import yaml

from gemd_plugin.errors import unknown
from gemd_plugin.schemas import FieldType, validated, without_numpy

_MAX_VALUES = 10_000
_NULLS = ("null", "Null", "NULL", "~")


def checked_settings(values: Mapping[Any, Any], schema: type) -> dict[str, Any]:
    """Check some settings of the dataclass `schema`, and convert them to its types. Text is read as YAML."""
    kinds: dict[str, Any] = {setting.name: setting.type for setting in fields(schema)}
    checked = {}
    for key, value in values.items():
        name = str(key).replace("-", "_")
        if name not in kinds:
            raise unknown("setting", key, kinds)
        if name in checked:
            raise ValueError(f"{name} is set twice.")
        checked[name] = validated(kinds[name], _parse_text(without_numpy(value), kinds[name]), name)
    return checked


def _parse_text(value: Any, kind: Any) -> Any:
    """Flags give every value as text. Parse it, unless the setting is itself text."""
    expected = FieldType.of(kind)
    if expected.base is Any:
        return list(value) if isinstance(value, tuple) else value  # as it will come back from JSON
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str):
        if expected.optional and value.strip() in _NULLS:
            return None
        if expected.base is str or (expected.base is Literal and isinstance(expected.parameters[0], str)):
            return value
        with suppress(ValueError):  # the check of the type then says what is allowed
            parsed = read_yaml(value)
            value = value if parsed is None else parsed
    if expected.base is list and isinstance(value, list | tuple):
        return [_parse_text(item, expected.parameters[0]) for item in value]
    if expected.base is dict and isinstance(value, Mapping):
        return {str(key): _parse_text(item, expected.parameters[1]) for key, item in value.items()}
    return value


def read_yaml(text: str | bytes) -> Any:
    try:
        return yaml.load(text, _StrictLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(" ".join(str(error).split())) from error


class _StrictLoader(yaml.SafeLoader):
    """Refuses a repeated key, of which YAML would silently keep the last, and aliases that expand to huge values."""

    def __init__(self, text: str | bytes) -> None:
        super().__init__(text)
        self._count = 0
        self._sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        count_before = self._count
        is_alias = self.check_event(yaml.AliasEvent)
        node: Any = super().compose_node(parent, index)
        # An alias whose target has no size yet stands inside that target, so it expands for ever.
        self._count += self._sizes.get(node, _MAX_VALUES) if is_alias else 1
        if self._count > _MAX_VALUES:
            raise ValueError(f"it holds more than {_MAX_VALUES:,} values, counting what its aliases stand for.")
        self._sizes[node] = self._count - count_before
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = []
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.append(key.value)
        return super().construct_mapping(node, deep)


# YAML 1.1 would read 1e-4 as text.
_StrictLoader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), None)
