"""What a run starts from: its data, its validation episodes and its first model."""

import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from torch import nn

from gemd_plugin.assembly import LoadedBackbone, assemble, load_backbone
from gemd_plugin.data.episodes import EpisodeSampler, default_protocol
from gemd_plugin.data.source import EmptySplitError, ImageSet
from gemd_plugin.data.subset import limit_images
from gemd_plugin.errors import DataError, ModelWarning
from gemd_plugin.evaluation.run import evaluate
from gemd_plugin.files import PathLike
from gemd_plugin.models.few_shot import FewShotModel
from gemd_plugin.models.inheritance import inherits_reduction
from gemd_plugin.opening import as_image_set
from gemd_plugin.specs import parse_spec
from gemd_plugin.storage.checkpoints import holds_only_weights
from gemd_plugin.training.recipe import Recipe

if TYPE_CHECKING:
    from lightning.fabric import Fabric


def open_sets(data: Any, split: str, split_file: PathLike | None) -> list[ImageSet]:
    """Folders, built-in names, `ImageSet`s or labelled torch Datasets, alone or in a list."""
    sets = [as_image_set(each, split, split_file) for each in _listed(data)]
    names = [images.name for images in sets]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"Two of the datasets are called {repeated[0]!r}. Give each once, or rename one.")
    return sets


def validation_sets(data: Any, training: Sequence[ImageSet], split_file: PathLike | None) -> list[ImageSet]:
    """The validation splits of those of `data` that are locations and have splits."""
    split = [
        location
        for location, images in zip(_listed(data), training, strict=False)
        if isinstance(location, str | os.PathLike)
        and not images.unsplit
        and (not images.image_splits or "valid" in images.splits)
    ]
    try:
        return open_sets(split, "valid", split_file)
    except EmptySplitError as error:
        raise DataError(f"{error} To train without validation, set validations to 0.") from error


def _listed(data: Any) -> list[Any]:
    return list(data) if isinstance(data, list | tuple) else [data]


def validator(
    sets: Sequence[ImageSet], recipe: Recipe, fabric: "Fabric", model: FewShotModel, shots: int | None = None
) -> Callable[[FewShotModel], float] | None:
    """A function from a model to its mean accuracy on fixed episodes of `sets`, which are checked now."""
    if not sets or not recipe.validations:
        return None
    if recipe.validation_images is not None:
        sets = [limit_images(images, recipe.validation_images) for images in sets]
    protocol: dict[str, Any] = {
        "sampler": recipe.validation_sampler,
        "ways": recipe.validation_ways,
        "shots": recipe.validation_shots or shots,
        "queries": recipe.validation_queries,
    }
    try:
        _check_episodes(sets, protocol, recipe)
    except DataError:
        if recipe.validation_sampler == "official":
            raise
        _check_episodes(sets, protocol := _fitted(sets, protocol), recipe)
    if recipe.validation_head:
        assemble(LoadedBackbone(model.backbone, model.head), recipe.validation_head)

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


def _check_episodes(sets: Sequence[ImageSet], protocol: dict[str, Any], recipe: Recipe) -> None:
    try:
        for images in sets:
            sampler = EpisodeSampler(images, default_protocol(images, **protocol), recipe.seed)
            for index in range(recipe.validation_episodes):
                sampler[index]
    except ValueError as error:
        raise DataError(f"{error} (The settings of validation episodes begin with validation_.)") from error


def _fitted(sets: Sequence[ImageSet], protocol: dict[str, Any]) -> dict[str, Any]:
    """`protocol`, with the counts that it leaves open made small enough for a user's few classes and images."""
    classes, images = min(len(each.class_sizes) for each in sets), min(int(min(each.class_sizes)) for each in sets)
    shots = protocol["shots"] or min(5, max(1, images // 2))
    ways, queries = protocol["ways"] or min(5, max(2, classes)), protocol["queries"] or min(15, max(1, images - shots))
    return protocol | {"ways": ways, "shots": shots, "queries": queries}


def open_start(checkpoint: Path, backbone: str | None) -> LoadedBackbone:
    """What a checkpoint holds. Bare timm weights hold no architecture, so `backbone` names it."""
    return load_backbone(backbone if backbone is not None and holds_only_weights(checkpoint) else None, checkpoint)


def new_base(recipe: Recipe) -> LoadedBackbone:
    """The recipe's backbone. Weights that it does not load are drawn from torch's generator."""
    if taken := {"name", "pretrained", "image_size"} & recipe.backbone_options.keys():
        raise ValueError(f"backbone_options cannot hold {min(taken)}, which has a setting of its own.")
    options = {"pretrained": recipe.pretrained, "image_size": recipe.image_size, **recipe.backbone_options}
    base = load_backbone(recipe.backbone, training=True, **options)
    return LoadedBackbone(base.backbone.with_preprocessing(base.backbone.preprocessing.updated(recipe.preprocessing)))


def trainable_model(base: LoadedBackbone, recipe: Recipe) -> FewShotModel:
    """`base` under the recipe's head, which takes over all that fits of a trained one."""
    spec = parse_spec(recipe.head)
    model = assemble(base, spec, training=True, new_reduction=None if recipe.reduction == "fixed" else recipe.reduction)
    return model if inherits_reduction(spec, base.trained_head) else fix_gain(model, recipe)


def fix_gain(model: FewShotModel, recipe: Recipe) -> FewShotModel:
    for module in model.head.reduction.modules():
        if recipe.reduction_gain is not None and isinstance(module, nn.BatchNorm2d):
            nn.init.constant_(module.weight, recipe.reduction_gain)
    return model


def note_ignored(start: LoadedBackbone, given: dict[str, Any], names: Sequence[str]) -> None:
    """Warn of explicit settings that a checkpoint overrules."""
    actual = {"backbone": start.backbone.name, "image_size": start.backbone.preprocessing.size}
    if ignored := [name for name in names if name in given and given[name] != actual.get(name)]:
        warnings.warn(
            f"The checkpoint decides the model, so {', '.join(ignored)} changes nothing.", ModelWarning, stacklevel=2
        )
