"""`gemd pretrain`, `gemd distill` and `gemd metatrain`. Flags are the fields of `Recipe` and `Runtime`."""

import argparse
import ctypes
import os
import platform
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml

from gemd_plugin.cli.data_options import add_table_arguments, located
from gemd_plugin.printing import note, say
from gemd_plugin.training.recipe import Recipe, Runtime
from gemd_plugin.training.recipe_files import default_recipe, list_recipes, load_recipe

_GROUPS = {
    "model": "model (a --checkpoint brings its own backbone and preprocessing)",
    "schedule": "schedule",
    "data": "images",
    "softmax": "pre-training and distillation",
    "distillation": "distillation",
    "episodes": "meta-training",
    "validation": "validation",
    "runtime": "machine (these may change when a run resumes)",
}
_HIDDEN = {"pretrain": ("episodes",), "distill": ("episodes", "model"), "metatrain": ("softmax", "distillation")}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s DATA... --recipe NAME_OR_FILE --out RUN_DIR [--checkpoint FILE] [--SETTING VALUE]..."
    parser.epilog = f"Flags override the recipe. Recipes: {', '.join(list_recipes())}."
    add = parser.add_argument
    add("data", nargs="*", metavar="DATA", help="folders, whose layout is detected; their train splits are used")
    add(
        "--recipe",
        metavar="NAME_OR_FILE",
        help="one named below, or a YAML file; default for pretrained weights: adapt",
    )
    add("--out", metavar="RUN_DIR", help="the run's folder; the same command again resumes it")
    add("--checkpoint", "--teacher", metavar="FILE", help="a file or run to start from; for distill, the teacher")
    add("--split-file", metavar="FILE", help="the class names of each split")
    add_table_arguments(parser)
    add("--validation", nargs="+", metavar="DATA", help="validate on these, in place of DATA's validation splits")
    add("--print-recipe", action="store_true", help="print the resolved settings as YAML, and stop")
    add("--quiet", action="store_true", help="no progress bars")
    groups = {name: parser.add_argument_group(title) for name, title in _GROUPS.items()}
    hidden = _HIDDEN[parser.prog.split()[-1]]
    for setting in _settings():
        group = setting.metadata["group"]
        shape: dict[str, Any] = {"nargs": "?", "const": "true"} if setting.type in (bool, bool | None) else {}
        groups[group].add_argument(
            f"--{setting.name.replace('_', '-')}",
            metavar=_placeholder(setting.type),
            help=argparse.SUPPRESS if group in hidden else setting.metadata["help"],
            **shape,
        )


def _placeholder(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return f"{{{','.join(map(str, get_args(kind)))}}}"
    if type(None) in get_args(kind):
        return _placeholder(get_args(kind)[0])
    return {int: "N", float: "X", bool: "true|false", str: "TEXT", list: "LIST", dict: "MAP"}[get_origin(kind) or kind]


def _settings() -> list[Any]:
    return [setting for setting in (*fields(Recipe), *fields(Runtime)) if setting.name != "progress"]


def run(arguments: argparse.Namespace) -> int | None:
    given = {each.name: value for each in _settings() if (value := getattr(arguments, each.name)) is not None}
    command = arguments.command
    if arguments.print_recipe:
        settings = {each.name: given[each.name] for each in fields(Recipe) if each.name in given}
        recipe = arguments.recipe or (None if arguments.checkpoint else default_recipe(settings))
        recipes = load_recipe(recipe, **settings)
        say(yaml.safe_dump(_printable(recipes, command), sort_keys=False, default_flow_style=None), end="")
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
    given |= {name: getattr(arguments, name) for name in ("checkpoint", "split_file")}
    given |= {"progress": not arguments.quiet, "announce": True}
    given["validation"] = arguments.validation and located(arguments, arguments.validation)
    first = os.environ.get("RANK", os.environ.get("LOCAL_RANK", os.environ.get("SLURM_PROCID", "0"))) == "0"
    try:
        getattr(stages, command)(located(arguments, arguments.data), arguments.recipe, arguments.out, **given)
    except TrainingStopped as stop:
        if first:
            note(f"gemd: {stop}")
        return 128 + stop.signal if first else 0  # Fabric would kill the first process if another failed
    if first:
        say(Path(arguments.out) / "model.safetensors")
    return None


def _keep_freed_memory() -> None:
    """glibc would hand each step's activations back to the system, for the next step to fault in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
        mallopt(trim_threshold, 1 << 30)
        mallopt(mmap_threshold, 32 << 20)


def _printable(recipes: Any, command: str) -> dict[str, Any]:
    """A recipe file that gives this command the same settings."""
    shown = asdict(getattr(recipes, command))
    if command == "pretrain" and recipes.distill.generations:
        own = asdict(recipes.distill)
        shown["distill"] = {key: value for key, value in own.items() if value != shown[key] or key == "milestones"}
    return {"format_version": 1, **shown}
