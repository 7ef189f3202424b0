"""Reading "name:option=value,...", the form in which heads and fine-tuning strategies are typed."""

import ast
import re
from typing import Any

_WORDS = {"none": None, "null": None, "true": True, "false": False}


def parse_spec(text: str) -> tuple[str, dict[str, Any]]:
    """Split "name:option=value,..." into the name and its options. Values are Python literals or bare words."""
    name, _, listed = text.partition(":")
    options = {}
    for item in filter(str.strip, re.split(r",(?![^\[(]*[\])])", listed)):
        option, equals, value = (part.strip() for part in item.partition("="))
        if not equals or not option or option in options:
            raise ValueError(
                f"Cannot read {item!r} in {text!r}. Write name:option=value,option=value, each option once."
            )
        options[option] = _parse_value(value)
    return name.strip(), options


def _parse_value(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if text[:1] in ("[", "(") and text[-1:] in ("]", ")"):
        return [_parse_value(item.strip()) for item in text[1:-1].split(",") if item.strip()]
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
