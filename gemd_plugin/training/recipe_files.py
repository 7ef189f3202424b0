"""Reading recipes: a YAML file, the files that it extends, its sections for later stages, and the flags on top."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gemd_plugin.backbones.names import names_weights
from gemd_plugin.errors import DataError, unknown
from gemd_plugin.files import PathLike, check_format_version, user_path
from gemd_plugin.training.recipe import BACKBONE_SETTINGS, Recipe
from gemd_plugin.training.values import checked_settings
from gemd_plugin.yaml_text import read_yaml

FORMAT_VERSION = 1
_FOLDER = Path(__file__).parent / "recipes"
_SECTIONS = ("distill", "metatrain")
_FROM_TEACHER = (*BACKBONE_SETTINGS, "head", "symmetries", "standardise", "cosine_scale")
_MAX_BYTES = 1 << 20
_MAX_FILES = 64

_Settings = dict[str, Any]
_RecipeFile = dict[str, _Settings]
"""The settings of one file: those at its top level under "shared", and each section's under its name."""


@dataclass(frozen=True)
class Recipes:
    """The settings that one recipe gives to each kind of stage."""

    pretrain: Recipe
    distill: Recipe
    metatrain: Recipe


def list_recipes() -> list[str]:
    """The names of the recipes in the package."""
    return sorted(path.stem for path in _FOLDER.glob("*.yaml") if not path.name.startswith("_"))


def load_recipe(recipe: PathLike | None, /, **overrides: Any) -> Recipes:
    """Load a recipe of the package by its name, or a YAML file. `None` gives the defaults.

    `overrides` win over a stage's section, which wins over the top level. A file wins over the files that it extends.
    """
    files = [] if recipe is None else _read_with_parents(_locate(recipe, Path()), (), [])
    overrides = checked_settings(overrides, Recipe)
    shared = [file["shared"] for file in files]
    return Recipes(
        pretrain=_merge([*shared, overrides]),
        distill=_merge([*shared, *(file["distill"] for file in files), overrides]),
        metatrain=_merge([*shared, *(file["metatrain"] for file in files), overrides]),
    )


def default_recipe(overrides: Mapping[str, Any]) -> str | None:
    """The recipe for a command that names none. The default learning rate would ruin pretrained weights."""
    settings = checked_settings(overrides, Recipe)
    pretrained = starts_pretrained(settings.get("backbone", ""), settings.get("pretrained"))
    return "adapt" if pretrained and "lr" not in settings else None


def starts_pretrained(backbone: str, pretrained: bool | None) -> bool:
    """Whether training starts from pretrained weights. If `pretrained` is `None`, the backbone's name decides."""
    return names_weights(backbone) if pretrained is None else pretrained


def _merge(layers: list[_Settings]) -> Recipe:
    """Later layers win over earlier ones."""
    merged: _Settings = {}
    for layer in layers:
        old_length = merged.get("epochs") or merged.get("steps")
        new_length = layer.get("epochs") or layer.get("steps")
        if old_length and new_length:
            # The new length replaces the old in either unit, and the milestones keep their relative places.
            milestones = [milestone * new_length / old_length for milestone in merged.get("milestones", [])]
            merged |= {"epochs": None, "steps": None, "milestones": milestones}
        if "backbone" in layer and layer["backbone"] != merged.get("backbone"):
            merged.pop("backbone_options", None)
        merged |= layer
    return Recipe(**merged)


def _locate(recipe: PathLike, folder: Path) -> Path:
    """Find a recipe of the package, or else a file in `folder`."""
    name = os.fspath(recipe)
    packaged = [_FOLDER / f"{name}.yaml"] if Path(name).name == name else []
    for path in [*packaged, folder / user_path(name)]:
        if path.is_file():
            return path.resolve()
    raise ValueError(f"{unknown('recipe', name, list_recipes())} Or give the path of a YAML file.")


def _read_with_parents(path: Path, children: tuple[Path, ...], seen: list[Path]) -> list[_RecipeFile]:
    """Read the files that `path` extends, and then `path`.

    Args:
        children: The chain of files that led to this one.
        seen: All files that were read so far. This one is added.
    """
    if path in children:
        raise DataError(f"{path} extends itself.")
    seen.append(path)
    if len(seen) > _MAX_FILES:
        raise DataError(f"{seen[0]} extends more than {_MAX_FILES} files. Merge some of them.")
    content = _read_mapping(path)
    check_format_version(path, content.pop("format_version", FORMAT_VERSION), FORMAT_VERSION)
    extends = content.pop("extends", None) or []
    try:
        parents = [_locate(str(name), path.parent) for name in (extends if isinstance(extends, list) else [extends])]
        sections = _checked_sections(content)
    except ValueError as error:
        raise DataError(f"{path}: {error}") from error
    files = []
    for parent in parents:
        files += _read_with_parents(parent, (*children, path), seen)
    return [*files, sections]


def _checked_sections(content: dict[Any, Any]) -> _RecipeFile:
    sections = {}
    for name in _SECTIONS:
        section = content.pop(name, None) or {}
        if not isinstance(section, dict):
            raise ValueError(f"{name} must hold indented lines such as 'lr: 0.01', not {section!r}.")
        sections[name] = checked_settings(section, Recipe)
    for name in sections["distill"]:
        if name in _FROM_TEACHER:
            raise ValueError(f"distill cannot set {name}, which a student takes from its teacher.")
    return sections | {"shared": checked_settings(content, Recipe)}


def _read_mapping(path: Path) -> dict[Any, Any]:
    if path.stat().st_size > _MAX_BYTES:
        raise DataError(f"{path} is too large to be a recipe: the limit is {_MAX_BYTES >> 20} MB.")
    try:
        content = read_yaml(path.read_bytes())  # as bytes, so that YAML detects UTF-16 and byte-order marks
    except ValueError as error:
        raise DataError(f"{path} is not valid YAML in UTF-8: {error}") from error
    if not isinstance(content, dict):
        raise DataError(f"{path} must hold lines such as 'extends: omniglot-cpu' and 'lr: 0.01'.")
    return content
