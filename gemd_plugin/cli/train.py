"""`gemd pretrain`, `gemd distill` and `gemd metatrain`. Their flags are the fields of `Recipe` and `Runtime`."""

import argparse
import ctypes
import os
import platform
from collections.abc import Iterable
from dataclasses import Field, asdict, fields
from pathlib import Path
from typing import Any, Literal

import yaml

from gemd_plugin.cli.data_options import add_reading_arguments
from gemd_plugin.data.read_options import OPTION_NAMES
from gemd_plugin.printing import note, say
from gemd_plugin.schemas import FieldType
from gemd_plugin.training.recipe import Recipe, Runtime
from gemd_plugin.training.recipe_files import FORMAT_VERSION, default_recipe, list_recipes, load_recipe

_GROUPS = {
    "model": "model (a --checkpoint decides the backbone and the preprocessing)",
    "schedule": "schedule",
    "data": "images",
    "softmax": "pre-training and distillation",
    "distillation": "distillation",
    "episodes": "meta-training",
    "validation": "validation",
    "runtime": "machine (these may change when a run resumes)",
}
_HIDDEN = {"pretrain": ("episodes",), "distill": ("episodes", "model"), "metatrain": ("softmax", "distillation")}
"""The groups of flags that each command accepts but does not list, because they do not concern it."""
_PLACEHOLDERS = {int: "N", float: "X", bool: "true|false", str: "TEXT", list: "LIST", dict: "MAP"}
_SAME_IN_PYTHON = ("checkpoint", "split_file", *OPTION_NAMES, "validation")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s DATA... --recipe NAME_OR_FILE --out RUN_DIR [--checkpoint FILE] [--SETTING VALUE]..."
    parser.epilog = f"Flags override the recipe. Recipes: {', '.join(list_recipes())}."
    add = parser.add_argument
    add("data", nargs="*", metavar="DATA", help="datasets, as for gemd eval; their train splits are used")
    add(
        "--recipe",
        metavar="NAME_OR_FILE",
        help="a recipe from the list below, or a YAML file; default for pretrained weights: adapt",
    )
    add("--out", metavar="RUN_DIR", help="the run's folder; the same command again resumes it")
    add("--checkpoint", "--teacher", metavar="FILE", help="a file or run to start from; for distill, the teacher")
    add("--split-file", metavar="FILE", help="a file with the class names of each split")
    add_reading_arguments(parser)
    add("--validation", nargs="+", metavar="DATA", help="validate on these datasets, not on DATA's validation splits")
    add("--print-recipe", action="store_true", help="print the resolved settings as YAML, and stop")
    add("--quiet", action="store_true", help="no progress bars")
    groups = {name: parser.add_argument_group(title) for name, title in _GROUPS.items()}
    hidden = _HIDDEN[parser.prog.split()[-1]]
    for setting in _settings():
        group, kind = setting.metadata["group"], FieldType.of(setting.type)
        optional_value: dict[str, Any] = {"nargs": "?", "const": "true"} if kind.base is bool else {}
        groups[group].add_argument(
            f"--{setting.name.replace('_', '-')}",
            metavar=_placeholder(kind),
            help=argparse.SUPPRESS if group in hidden else setting.metadata["help"],
            **optional_value,
        )


def _placeholder(kind: FieldType) -> str:
    if kind.base is Literal:
        return "{" + ",".join(map(str, kind.parameters)) + "}"
    return _PLACEHOLDERS[kind.base]


def _settings() -> list[Field[Any]]:
    """The settings that have a flag of their name. --quiet sets `progress`."""
    return [setting for setting in (*fields(Recipe), *fields(Runtime)) if setting.name != "progress"]


def _typed_values(arguments: argparse.Namespace, settings: Iterable[Field[Any]]) -> dict[str, Any]:
    values = {setting.name: getattr(arguments, setting.name) for setting in settings}
    return {name: value for name, value in values.items() if value is not None}


def run(arguments: argparse.Namespace) -> int | None:
    command = arguments.command
    if arguments.print_recipe:
        _print_recipe(arguments)
        return None
    if not arguments.data or not arguments.out:
        raise ValueError(f"Give the data and the run's folder: gemd {command} DATA --recipe NAME --out RUN_DIR.")
    if command == "distill" and not arguments.checkpoint:
        raise ValueError(
            "Name the teacher, and a new folder: gemd distill DATA --checkpoint run --out run-distilled ..."
        )

    from gemd_plugin.training import stages
    from gemd_plugin.training.stopping import TrainingStopped

    _keep_freed_memory()
    train = getattr(stages, command)
    settings = _typed_values(arguments, _settings()) | {name: getattr(arguments, name) for name in _SAME_IN_PYTHON}
    is_first_process = _is_first_process()
    try:
        train(arguments.data, arguments.recipe, arguments.out, progress=not arguments.quiet, announce=True, **settings)
    except TrainingStopped as stop:
        if not is_first_process:
            return 0  # Fabric would kill the first process if another one failed
        note(f"gemd: {stop}")
        return 128 + stop.signal
    if is_first_process:
        say(Path(arguments.out) / "model.safetensors")
    return None


def _is_first_process() -> bool:
    """torchrun, Fabric and SLURM each give a process its rank in another variable."""
    ranks = [os.environ[name] for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID") if name in os.environ]
    return not ranks or ranks[0] == "0"


def _keep_freed_memory() -> None:
    """Stop glibc from returning each step's activations to the system. Getting those pages back is slow."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # M_TRIM_THRESHOLD and M_MMAP_THRESHOLD in malloc.h
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 1 << 30)
        mallopt(mmap_threshold, 32 << 20)


def _print_recipe(arguments: argparse.Namespace) -> None:
    """Print a recipe file that gives this command the same settings."""
    overrides = _typed_values(arguments, fields(Recipe))
    name = arguments.recipe or (None if arguments.checkpoint else default_recipe(overrides))
    recipes = load_recipe(name, **overrides)
    content = asdict(getattr(recipes, arguments.command))
    if arguments.command == "pretrain" and recipes.distill.generations:
        # The milestones are always repeated, or another length in the section would move them.
        content["distill"] = {
            key: value for key, value in asdict(recipes.distill).items() if value != content[key] or key == "milestones"
        }
    say(yaml.safe_dump({"format_version": FORMAT_VERSION, **content}, sort_keys=False, default_flow_style=None), end="")
