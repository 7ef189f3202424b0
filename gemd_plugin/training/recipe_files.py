"""Reading recipes: YAML files, what they extend, their stages' sections, and the overrides on top."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml

from gemd_plugin.errors import DataError, unknown
from gemd_plugin.files import PathLike, check_format_version
from gemd_plugin.training.recipe import BACKBONE_SETTINGS, Recipe, Runtime

FORMAT_VERSION = 1
_FOLDER = Path(__file__).parent / "recipes"
_SECTIONS = ("distill", "metatrain")
_TYPES: dict[str, Any] = {setting.name: setting.type for setting in (*fields(Recipe), *fields(Runtime))}
_FROM_TEACHER = (*BACKBONE_SETTINGS, "head", "symmetries", "standardise")
_MAX_BYTES = 1 << 20

Layer = dict[str, Any]


@dataclass(frozen=True)
class Recipes:
    """One recipe, resolved for each kind of stage."""

    pretrain: Recipe
    distill: Recipe
    metatrain: Recipe


def list_recipes() -> list[str]:
    """The names of the recipes in the package."""
    return sorted(path.stem for path in _FOLDER.glob("*.yaml") if not path.name.startswith("_"))


def load_recipe(recipe: PathLike | None, /, **overrides: Any) -> Recipes:
    """A packaged recipe, a YAML file, or with `None` the defaults.

    Each stage takes the top-level settings, then its own section, then `overrides`. Within each of those
    a file wins over the files that it extends.
    """
    files = [] if recipe is None else _read_with_parents(_locate(recipe, Path()), ())
    top = checked_settings(overrides, Recipe)
    shared = [file["shared"] for file in files]
    stages = {name: _resolve([*shared, *(file[name] for file in files), top]) for name in _SECTIONS}
    return Recipes(pretrain=_resolve([*shared, top]), **stages)


def checked_settings(values: Mapping[Any, Any], schema: type) -> Layer:
    """`values` in the types of the dataclass `schema`. Text, as flags give it, is read as YAML."""
    from jsonargparse import ArgumentError

    names = [setting.name for setting in fields(schema)]
    checked = {}
    for key, value in values.items():
        name = str(key).replace("-", "_")
        if name not in names:
            raise unknown("setting", key, names)
        if name in checked:
            raise ValueError(f"{name} is set twice.")
        given = list(value) if isinstance(value, tuple) else value
        try:
            checked[name] = _parser(name).parse_object({"value": given}).as_dict()["value"]
            if checked[name] is None and type(None) not in get_args(_TYPES[name]):
                raise TypeError("null")
        except (ArgumentError, TypeError, ValueError) as error:
            raise ValueError(f"{name} must be {_in_words(_TYPES[name])}, not {value!r}.") from error
    return checked


def _in_words(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return f"one of {', '.join(map(str, get_args(kind)))}"
    if type(None) in get_args(kind):
        return f"{_in_words(get_args(kind)[0])} or null"
    words = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
    return {**words, list: "a list such as [40, 80]", dict: "a mapping such as {a: 1}"}[get_origin(kind) or kind]


@cache
def _parser(name: str) -> Any:
    from jsonargparse import ArgumentParser

    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--value", type=_TYPES[name])
    return parser


def _resolve(layers: list[Layer]) -> Recipe:
    values: Layer = {}
    for layer in layers:
        length = layer.get("epochs") or layer.get("steps")
        if length and (before := values.get("epochs") or values.get("steps")):
            # A new length replaces the old in either unit, and the milestones keep their places in the run.
            milestones = [milestone * length / before for milestone in values.get("milestones", [])]
            values |= {"epochs": None, "steps": None, "milestones": milestones}
        if "backbone" in layer and layer["backbone"] != values.get("backbone"):
            values.pop("backbone_options", None)
        values |= layer
    return Recipe(**values)


def _locate(recipe: PathLike, beside: Path) -> Path:
    name = os.fspath(recipe)
    for path in (_FOLDER / f"{name}.yaml" if Path(name).name == name else None, beside / Path(name).expanduser()):
        if path is not None and path.is_file():
            return path.resolve()
    raise ValueError(f"{unknown('recipe', name, list_recipes())} Or give the path of a YAML file.")


def _read_with_parents(path: Path, children: tuple[Path, ...]) -> list[dict[str, Layer]]:
    if path in children:
        raise DataError(f"{path} extends itself.")
    content = _read_yaml(path)
    check_format_version(path, content.pop("format_version", FORMAT_VERSION), FORMAT_VERSION)
    try:
        extends = content.pop("extends", None) or []
        parents = [_locate(str(name), path.parent) for name in (extends if isinstance(extends, list) else [extends])]
        sections = {name: content.pop(name, None) or {} for name in _SECTIONS} | {"shared": content}
        for name, section in sections.items():
            if not isinstance(section, dict):
                raise ValueError(f"{name} must hold indented lines such as 'lr: 0.01', not {section!r}.")
        own = {name: checked_settings(section, Recipe) for name, section in sections.items()}
        if fixed := [name for name in own["distill"] if name in _FROM_TEACHER]:
            raise ValueError(f"distill cannot set {fixed[0]}, which a student takes from its teacher.")
    except ValueError as error:
        raise DataError(f"{path}: {error}") from error
    return [*(file for parent in parents for file in _read_with_parents(parent, (*children, path))), own]


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which YAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = []
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.append(key.value)
        return super().construct_mapping(node, deep)


def _read_yaml(path: Path) -> dict[Any, Any]:
    if path.stat().st_size > _MAX_BYTES:
        raise DataError(f"{path} is too large to be a recipe.")
    try:
        with path.open("rb") as file:  # as bytes, so that YAML detects UTF-16 and byte-order marks
            content = yaml.load(file, _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise DataError(f"{path} is not valid YAML in UTF-8: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict):
        raise DataError(f"{path} must hold lines such as 'extends: omniglot-cpu' and 'lr: 0.01'.")
    return content
