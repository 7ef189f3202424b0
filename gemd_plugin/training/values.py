"""Reading the values of settings, from YAML, from flags or from Python."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from typing import Any, Literal

from gemd_plugin.errors import unknown
from gemd_plugin.schemas import FieldType, validated, without_numpy
from gemd_plugin.yaml_text import read_yaml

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
