"""What a run starts from: its data, its validation episodes and its first model."""

import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from statistics import fmean
from typing import TYPE_CHECKING, Any

from torch import nn

from gemd_plugin.backbones.create import create_backbone
from gemd_plugin.data.episodes import EpisodeSampler, default_protocol
from gemd_plugin.data.preprocessing import Preprocessing
from gemd_plugin.data.source import ImageSet
from gemd_plugin.data.torch_dataset import from_torch_dataset
from gemd_plugin.errors import DataError, unknown
from gemd_plugin.evaluation.run import evaluate
from gemd_plugin.files import PathLike
from gemd_plugin.models.assembly import build_head, parse_spec
from gemd_plugin.models.few_shot import FewShotModel
from gemd_plugin.plugins import head_options, open_dataset
from gemd_plugin.training.recipe import Recipe

if TYPE_CHECKING:
    from lightning.fabric import Fabric


def open_sets(data: Any, split: str, split_file: PathLike | None) -> list[ImageSet]:
    """Folders, built-in names, `ImageSet`s or labelled torch Datasets, alone or in a list."""
    sets = []
    for each in _listed(data):
        if isinstance(each, str | os.PathLike):
            each = open_dataset(each, split, split_file)
        sets.append(each if isinstance(each, ImageSet) else from_torch_dataset(each, split=split))
    names = [images.name for images in sets]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"Two of the datasets are called {repeated[0]!r}. Give each once, or rename one.")
    return sets


def validation_sets(data: Any, training: Sequence[ImageSet], split_file: PathLike | None) -> list[ImageSet]:
    """The validation splits of those of `data` that are locations and have splits."""
    split = [
        location
        for location, images in zip(_listed(data), training, strict=False)
        if isinstance(location, str | os.PathLike) and not images.unsplit
    ]
    if not split:
        warnings.warn("No classes are set apart for validation, so the last weights are kept.", stacklevel=2)
    try:
        return open_sets(split, "valid", split_file)
    except DataError as error:
        raise DataError(f"{error} To train without validation, set validations to 0.") from error


def _listed(data: Any) -> list[Any]:
    return list(data) if isinstance(data, list | tuple) else [data]


def validator(
    sets: Sequence[ImageSet], recipe: Recipe, fabric: "Fabric", model: FewShotModel, shots: int | None = None
) -> Callable[[FewShotModel], float] | None:
    """A function from a model to its mean accuracy on fixed episodes of `sets`, which are checked now."""
    if not sets or not recipe.validations:
        return None
    protocol: dict[str, Any] = {
        "sampler": recipe.validation_sampler,
        "ways": recipe.validation_ways,
        "shots": recipe.validation_shots or shots,
        "queries": recipe.validation_queries,
    }
    for images in sets:
        try:
            sampler = EpisodeSampler(images, default_protocol(images, **protocol), recipe.seed)
            for index in range(recipe.validation_episodes):
                sampler[index]
        except ValueError as error:
            raise DataError(f"{error} (The settings of validation episodes begin with validation_.)") from error
    if recipe.validation_head:
        build_head(recipe.validation_head, model.backbone, model.head)

    def validate(model: FewShotModel) -> float:
        results = evaluate(
            list(sets),
            recipe.validation_head or {"validation": model.head},
            model.backbone,
            trained=model.head,
            protocol=protocol,
            episodes=recipe.validation_episodes,
            seed=recipe.seed,
            fabric=fabric,
            cache=False,
            progress=False,
        )
        return fmean(row["mean"] for row in results["results"])

    return validate


def new_model(recipe: Recipe) -> FewShotModel:
    """The recipe's model, with weights drawn from torch's generator."""
    if taken := {"name", "pretrained", "image_size"} & recipe.backbone_options.keys():
        raise ValueError(f"backbone_options cannot hold {min(taken)}, which has a setting of its own.")
    backbone = create_backbone(
        recipe.backbone, recipe.pretrained, image_size=recipe.image_size, **recipe.backbone_options
    )
    known = [setting.name for setting in fields(Preprocessing) if setting.name != "size"]
    for key, value in recipe.preprocessing.items():
        if key not in known:
            raise unknown("key of preprocessing", key, known)
        if key in ("mean", "std") and not _three_numbers(value, positive=key == "std"):
            raise ValueError(f"preprocessing's {key} must be three numbers, one per colour, not {value!r}.")
    backbone.preprocessing = replace(backbone.preprocessing, **recipe.preprocessing)
    return fix_gain(FewShotModel(backbone, recipe.head, **_trainable_reduction(recipe.head)), recipe)


def _three_numbers(value: Any, *, positive: bool) -> bool:
    numbers = isinstance(value, list | tuple) and all(isinstance(each, int | float) for each in value)
    return numbers and len(value) == 3 and (not positive or min(value) > 0)


def _trainable_reduction(spec: str) -> dict[str, Any]:
    """A head's default reduction is a fixed one, for backbones that were trained without it."""
    name, options = parse_spec(spec)
    return {"reduction": "conv_bn_relu"} if "reduction" in head_options(name).keys() - options.keys() else {}


def fix_gain(model: FewShotModel, recipe: Recipe) -> FewShotModel:
    for module in model.head.reduction.modules():
        if recipe.reduction_gain is not None and isinstance(module, nn.BatchNorm2d):
            nn.init.constant_(module.weight, recipe.reduction_gain)
    return model


def with_head(start: FewShotModel, recipe: Recipe) -> FewShotModel:
    """A checkpoint's backbone under the recipe's head, which takes over all that fits of the trained one."""
    learned = any(True for _ in start.head.reduction.parameters())
    dim = parse_spec(recipe.head)[1].get("dim", start.head.options.get("dim"))
    inherits = learned and dim == start.head.options.get("dim")
    options = {} if inherits else _trainable_reduction(recipe.head)
    model = FewShotModel(start.backbone, build_head(recipe.head, start.backbone, start.head, **options))
    model.metadata = dict(start.metadata)
    return model if inherits else fix_gain(model, recipe)


def note_ignored(start: FewShotModel, given: dict[str, Any], names: Sequence[str]) -> None:
    """Warn of explicit settings that a checkpoint overrules."""
    actual = {"backbone": start.backbone.name, "image_size": start.preprocessing.size}
    if ignored := [name for name in names if name in given and given[name] != actual.get(name)]:
        warnings.warn(f"The checkpoint decides the model, so {', '.join(ignored)} changes nothing.", stacklevel=2)
