"""The text "name:option=value,...", in which users choose a head or a way to fine-tune."""

import ast
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

_WORDS = {"none": None, "null": None, "true": True, "false": False}
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[(]*[\])])")


class Spec(NamedTuple):
    """A name with its options. Text is parsed once, where it enters; after that, code passes this value."""

    name: str
    options: dict[str, Any]

    def with_options(self, options: Mapping[str, Any]) -> "Spec":
        """Return a copy in which `options` are added, or replace those of the same name."""
        return Spec(self.name, {**self.options, **options})

    def __str__(self) -> str:
        options = ",".join(f"{name}={value}".replace(" ", "") for name, value in self.options.items())
        return f"{self.name}:{options}" if options else self.name


def parse_spec(text: str) -> Spec:
    """Read "name:option=value,...". A value is a Python literal, a bare word, or a list of those."""
    name, _, option_text = text.partition(":")
    options = {}
    for item in _COMMA_OUTSIDE_BRACKETS.split(option_text):
        if not item.strip():
            continue
        option, equals, value = (part.strip() for part in item.partition("="))
        if not equals or not option or option in options:
            raise ValueError(
                f"Cannot read {item!r} in {text!r}. Write name:option=value,option=value, each option once."
            )
        options[option] = _parse_value(value)
    return Spec(name.strip(), options)


def _parse_value(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if text.startswith(("[", "(")) and text.endswith(("]", ")")):
        return [_parse_value(item.strip()) for item in text[1:-1].split(",") if item.strip()]
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
