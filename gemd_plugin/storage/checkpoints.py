"""A model as one .safetensors file that holds all that is needed to rebuild it."""

import warnings
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gemd_plugin.backbones import dinov2
from gemd_plugin.backbones.create import Backbone, create_backbone
from gemd_plugin.contract import Head
from gemd_plugin.data.preprocessing import Preprocessing
from gemd_plugin.data.source import ImageSet
from gemd_plugin.errors import DataError
from gemd_plugin.files import PathLike
from gemd_plugin.finetuning.task_adapters import aligned, has_alignment
from gemd_plugin.models.assembly import build_head
from gemd_plugin.models.few_shot import FewShotModel
from gemd_plugin.storage.foreign import load_foreign, load_strictly
from gemd_plugin.storage.tensor_files import file_kind, read_tensor_file, write_tensor_file

KIND = "checkpoint"
FORMAT_VERSION = 1
FINAL_FILE, LATEST_FILE = "model.safetensors", "last.safetensors"
"""What a run folder holds: the result of its latest finished stage, and the state that it resumes from."""

_PARTS = ("backbone.", "head.")
_OPTIONS_THAT_READ_FILES = ("pretrained", "checkpoint", "cache_dir")


def save_checkpoint(model: FewShotModel, path: PathLike, metadata: Mapping[str, Any] | None = None) -> None:
    """Write the backbone, the head and the preprocessing, atomically. A fitted episode is not saved.

    `metadata`, plain JSON values, is added to `model.metadata`.
    """
    tensors, description = model_to_parts(model)
    description["metadata"] |= metadata or {}
    write_tensor_file(path, KIND, FORMAT_VERSION, tensors, description)


def load_checkpoint(path: PathLike, *, backbone: nn.Module | None = None, head: Head | None = None) -> FewShotModel:
    """The model in a file or a run folder, on the CPU and in evaluation mode. Nothing is downloaded or run.

    Reads our files, and those of DeepBDC, DeepEMD, RFS, URL and learn2learn's ResNet-12. A model made
    of your own modules needs them again, as `backbone` or `head`; they receive the weights.
    """
    file = checkpoint_file(path)
    if file_kind(file):
        return model_from_parts(*read_tensor_file(file, KIND, FORMAT_VERSION), file, backbone=backbone, head=head)
    if backbone is not None or head is not None:
        raise ValueError(f"{file} was not written by gemd, so it cannot fill modules of your own.")
    return load_foreign(file)


def checkpoint_file(path: PathLike) -> Path:
    """`path` itself, or the weights in a run folder."""
    place = Path(path).expanduser()
    if not place.is_dir():
        return place
    if (place / FINAL_FILE).is_file():
        return place / FINAL_FILE
    if not (place / LATEST_FILE).is_file():
        raise DataError(f"{place} is a folder without {FINAL_FILE}. Give a checkpoint file, or a run's folder.")
    warnings.warn(f"The run in {place} is unfinished, so its latest weights are used.", stacklevel=3)
    return place / LATEST_FILE


def model_to_parts(model: FewShotModel) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The model's tensors, named "backbone.*" and "head.*", and the JSON description that rebuilds it."""
    head, config = model.head, model.backbone.config
    if config and ":" in config["name"]:  # a hub's or a folder's name would have to be fetched again
        config = config | {"name": model.backbone.network.pretrained_cfg["architecture"]}  # type: ignore[index]
    description = {
        "backbone": config,
        "head": {
            "name": head.name,
            "options": head.options | {"stages": list(head.stages)},
            "aligned": has_alignment(head),
        },
        "preprocessing": asdict(model.preprocessing),
        "metadata": {"training_data": [], **model.metadata},
    }
    return dict(model.state_dict()), description


def model_from_parts(
    tensors: Mapping[str, Tensor],
    description: Mapping[str, Any],
    origin: PathLike = "The file",
    *,
    backbone: nn.Module | None = None,
    head: Head | None = None,
) -> FewShotModel:
    """The inverse of `model_to_parts`. Other tensors and keys are the caller's. Errors name `origin`."""
    weights = {name: tensor for name, tensor in tensors.items() if name.startswith(_PARTS)}
    model = untrained_model(description, origin, backbone=backbone, head=head, fork_seed=True)
    if any(tensor.dtype == torch.float64 for name, tensor in weights.items() if name.startswith("backbone.")):
        model.double()
    load_strictly(model, weights, origin)
    return model.eval()


def untrained_model(
    description: Mapping[str, Any],
    origin: PathLike,
    *,
    backbone: nn.Module | None = None,
    head: Head | None = None,
    fork_seed: bool = False,
) -> FewShotModel:
    """A model of that description with fresh weights. `fork_seed` leaves torch's generator as it was."""
    try:
        with torch.random.fork_rng(devices=[], enabled=fork_seed):
            preprocessing, described = Preprocessing(**description["preprocessing"]), description["head"]
            if backbone is None:
                backbone = _backbone(description["backbone"])
            body = create_backbone(backbone)
            body.preprocessing = preprocessing
            if head is None and described["name"] is None:
                raise ValueError("its head is a module of your own. Pass it: load_checkpoint(path, head=...)")
            head = head or build_head(described["name"], body, None, **described["options"])
        if described["aligned"]:
            aligned(head)
        model = FewShotModel(body, head)
        model.metadata = dict(description["metadata"])
    except (KeyError, TypeError, ValueError, AttributeError, AssertionError, RuntimeError) as error:
        reason = f"its description lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise DataError(f"{origin} describes a model that cannot be built: {reason}.") from error
    return model


def _backbone(config: dict[str, Any] | None) -> Backbone:
    if config is None:
        raise ValueError("its backbone is a module of your own. Pass it: load_checkpoint(path, backbone=...)")
    name = config["name"]
    if name not in dinov2.ARCHITECTURES and set(name) & set(":/\\"):
        raise ValueError(f"the backbone {name!r} would be fetched from elsewhere")
    if risky := [option for option in config if option.startswith(_OPTIONS_THAT_READ_FILES)]:
        raise ValueError(f"the backbone's option {risky[0]} could read other files")
    return create_backbone(**config, pretrained=False)


def warn_if_trained_on(model: FewShotModel, images: ImageSet) -> None:
    """Warn if `model` was trained on classes of `images`, which inflates its accuracy.

    A shared name counts within a dataset of the same name. In another it may be chance ("7", "dog"), so
    there it counts only if one set's names, other than numbers, all recur in the other: a renamed copy.
    """
    evaluated, seen = set(images.class_names), set()
    for dataset, names in model.metadata.get("training_classes", {}).items():
        common = evaluated & set(names)
        copied = len(common) == min(len(evaluated), len(names)) and not all(map(str.isdigit, common))
        if dataset == images.name or copied:
            seen |= common
    if seen:
        warnings.warn(
            f"The checkpoint was trained on {len(seen)} of the {len(evaluated)} classes of {images.name} "
            f"({images.split} split), such as {min(seen)!r}, so this is not accuracy on new classes.",
            stacklevel=2,
        )
