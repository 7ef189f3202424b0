"""What release 8a6d41d offered and stored. `write.py`, run in a checkout of it, made the files; never rewrite them."""

import argparse
import inspect
import re
from importlib import import_module
from pathlib import Path

FOLDER = Path(__file__).parent

TRAINING = ["tiles", "--recipe", "recipe.yaml", "--device", "cpu", "--quiet"]
EVALUATION = ["tiles", "--split", "valid", "--checkpoint", "checkpoint.safetensors", "--ways", "3", "--shots", "2"]
EVALUATION += ["--queries", "2", "--episodes", "6", "--device", "cpu", "--quiet"]
EVALUATION += ["--head", "gemd_t", "gemd_m", "deepbdc", "deepemd:refine_steps=3", "protonet"]


def lookup(name):
    """The object that "module:Class.member" names."""
    module, _, path = name.partition(":")
    found = import_module(module)
    for part in path.split("."):
        found = getattr(found, part)
    return found


def _shown(value):
    return re.sub(r" at 0x\w+", "", repr(value))


def parameters(function):
    """[name, kind, default] of each parameter. A required one has the default "required"."""
    return [
        [each.name, each.kind.name, "required" if each.default is each.empty else _shown(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def flags(command):
    """Each flag's and positional argument's count of values, and its choices."""
    from gemd_plugin.cli import build_parser

    commands = next(each for each in build_parser([command])._actions if isinstance(each, argparse._SubParsersAction))
    actions = commands.choices[command]._actions
    positional = [action for action in actions if not action.option_strings]
    return {
        name: {"nargs": action.nargs, "choices": action.choices and list(action.choices)}
        for action in actions
        for name in action.option_strings or [f"positional {positional.index(action)}"]
    }


def queries():
    return sorted(FOLDER.glob("tiles/tiles[0-3]/03.png"))
