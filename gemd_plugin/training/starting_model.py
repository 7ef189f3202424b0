"""The model that training starts from: a new one, or one from a checkpoint."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from gemd_plugin.assembly import LoadedBackbone, assemble, load_backbone
from gemd_plugin.backbones.names import is_function
from gemd_plugin.errors import ModelWarning
from gemd_plugin.models.few_shot import FewShotModel
from gemd_plugin.models.inheritance import inherits_reduction
from gemd_plugin.specs import parse_spec
from gemd_plugin.storage.checkpoints import FORMAT_VERSION, KIND, holds_only_weights
from gemd_plugin.storage.tensor_files import read_tensor_file, tensors_digest
from gemd_plugin.training.recipe import Recipe


def load_start(checkpoint: Path, backbone: str | None) -> LoadedBackbone:
    """Load a checkpoint. If it holds only weights, `backbone` names their architecture. A function is always used."""
    if backbone is not None and (is_function(backbone) or holds_only_weights(checkpoint)):
        return load_backbone(backbone, checkpoint)
    return load_backbone(checkpoint=checkpoint)


def start_digest(start: LoadedBackbone, checkpoint: Path) -> str:
    """The hash of the starting weights that a run's folder records."""
    if start.missing_head is None:
        return tensors_digest(assemble_quietly(start).state_dict())
    tensors, _ = read_tensor_file(checkpoint, KIND, FORMAT_VERSION)
    return tensors_digest({name: value for name, value in tensors.items() if name.startswith(("backbone.", "head."))})


def warn_of_overruled_settings(start: LoadedBackbone, settings: dict[str, Any], names: Sequence[str]) -> None:
    """Warn if the user has set one of `names`, which the checkpoint decides."""
    actual = {"backbone": start.backbone.name, "image_size": start.backbone.preprocessing.size}
    if is_function(settings.get("backbone")):  # it has made the checkpoint's network
        actual["backbone"] = settings["backbone"]
    ignored = [name for name in names if name in settings and settings[name] != actual.get(name)]
    if ignored:
        message = f"The checkpoint decides the model, so {', '.join(ignored)} changes nothing."
        warnings.warn(message, ModelWarning, stacklevel=2)


def new_backbone(recipe: Recipe) -> LoadedBackbone:
    """Make the recipe's backbone. If it is not pretrained, its weights come from torch's generator."""
    for name in ("image_size", "name", "pretrained"):
        if name in recipe.backbone_options:
            raise ValueError(f"backbone_options cannot hold {name}, which is a separate setting.")
    options = {"pretrained": recipe.pretrained, "image_size": recipe.image_size, **recipe.backbone_options}
    backbone = load_backbone(recipe.backbone, training=True, **options).backbone
    return LoadedBackbone(backbone.with_preprocessing(backbone.preprocessing.updated(recipe.preprocessing)))


def trainable_model(loaded: LoadedBackbone, recipe: Recipe) -> FewShotModel:
    """Put the recipe's head on the backbone. It inherits what fits from the checkpoint's head."""
    spec = parse_spec(recipe.head)
    new_reduction = None if recipe.reduction == "fixed" else recipe.reduction
    model = assemble(loaded, spec, training=True, new_reduction=new_reduction)
    if not inherits_reduction(spec, loaded.trained_head):
        fix_gain(model, recipe)
    return model


def assemble_quietly(loaded: LoadedBackbone, head: str | None = None) -> FewShotModel:
    """Assemble the model as `gemd eval` would, but without its warnings: this is not the model that will be trained."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ModelWarning)
        return assemble(loaded, head)


def gain_layers(model: FewShotModel, recipe: Recipe) -> list[nn.BatchNorm2d]:
    """The layers that `reduction_gain` fixes. A head that does not declare `shared_reduction` has none."""
    if recipe.reduction_gain is None or not model.head.abilities.shared_reduction:
        return []
    return [module for module in model.head.reduction.modules() if isinstance(module, nn.BatchNorm2d)]


def fix_gain(model: FewShotModel, recipe: Recipe) -> None:
    """Set the standard deviation of the reduction's output to `reduction_gain`."""
    for layer in gain_layers(model, recipe):
        nn.init.constant_(layer.weight, recipe.reduction_gain or 1)
