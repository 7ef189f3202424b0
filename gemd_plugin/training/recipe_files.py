"""Reading recipes: YAML files, what they extend, their stages' sections, and the overrides on top."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gemd_plugin.backbones.names import names_weights
from gemd_plugin.errors import DataError, unknown
from gemd_plugin.files import PathLike, check_format_version, user_path
from gemd_plugin.training.recipe import BACKBONE_SETTINGS, Recipe
from gemd_plugin.training.values import checked_settings, read_yaml

FORMAT_VERSION = 1
_FOLDER = Path(__file__).parent / "recipes"
_SECTIONS = ("distill", "metatrain")
_FROM_TEACHER = (*BACKBONE_SETTINGS, "head", "symmetries", "standardise", "cosine_scale")
_MAX_BYTES, _MAX_FILES = 1 << 20, 64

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
    files = [] if recipe is None else _read_with_parents(_locate(recipe, Path()), (), [])
    top = checked_settings(overrides, Recipe)
    shared = [file["shared"] for file in files]
    stages = {name: _resolve([*shared, *(file[name] for file in files), top]) for name in _SECTIONS}
    return Recipes(pretrain=_resolve([*shared, top]), **stages)


def default_recipe(overrides: Mapping[str, Any]) -> str | None:
    """The recipe for a command that names none: the defaults' rate would ruin pretrained weights in a few steps."""
    given = checked_settings(overrides, Recipe)
    pretrained = starts_pretrained(given.get("backbone", ""), given.get("pretrained"))
    return "adapt" if pretrained and "lr" not in given else None


def starts_pretrained(backbone: str, pretrained: bool | None) -> bool:
    """Whether training starts from pretrained weights: as `pretrained` says, or else as the name says."""
    return names_weights(backbone) if pretrained is None else pretrained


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
    for path in (_FOLDER / f"{name}.yaml" if Path(name).name == name else None, beside / user_path(name)):
        if path is not None and path.is_file():
            return path.resolve()
    raise ValueError(f"{unknown('recipe', name, list_recipes())} Or give the path of a YAML file.")


def _read_with_parents(path: Path, children: tuple[Path, ...], seen: list[Path]) -> list[dict[str, Layer]]:
    if path in children:
        raise DataError(f"{path} extends itself.")
    seen.append(path)
    if len(seen) > _MAX_FILES:
        raise DataError(f"{seen[0]} extends more than {_MAX_FILES} files. Merge some of them.")
    content = _read_file(path)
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
    return [*(file for parent in parents for file in _read_with_parents(parent, (*children, path), seen)), own]


def _read_file(path: Path) -> dict[Any, Any]:
    if path.stat().st_size > _MAX_BYTES:
        raise DataError(f"{path} is too large to be a recipe.")
    try:
        content = read_yaml(path.read_bytes())  # as bytes, so that YAML detects UTF-16 and byte-order marks
    except ValueError as error:
        raise DataError(f"{path} is not valid YAML in UTF-8: {error}") from error
    if not isinstance(content, dict):
        raise DataError(f"{path} must hold lines such as 'extends: omniglot-cpu' and 'lr: 0.01'.")
    return content
