"""A model as one .safetensors file that holds all that is needed to rebuild it."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gemd_plugin.backbones.backbone import Backbone
from gemd_plugin.backbones.weight_files import load_strictly, weights_file
from gemd_plugin.contract import Head
from gemd_plugin.data.preprocessing import Preprocessing
from gemd_plugin.errors import DataError, ModelWarning
from gemd_plugin.files import PathLike, user_path
from gemd_plugin.models.few_shot import FewShotModel
from gemd_plugin.models.provenance import Provenance
from gemd_plugin.outputs import Output, check_outputs
from gemd_plugin.storage.description import ModelDescription
from gemd_plugin.storage.foreign import is_from_known_program, load_foreign
from gemd_plugin.storage.tensor_files import file_kind, read_tensor_file, tensor_file_kind, write_tensor_file

KIND = "checkpoint"
FORMAT_VERSION = 1
FINAL_FILE, LATEST_FILE = "model.safetensors", "last.safetensors"
"""What a run folder holds: the result of its latest finished stage, and the state that it resumes from."""

_PARTS = ("backbone.", "head.")


def save_checkpoint(
    model: FewShotModel,
    path: PathLike,
    metadata: Mapping[str, Any] | None = None,
    *,
    preprocessing: Mapping[str, Any] | Preprocessing | None = None,
) -> None:
    """Write the backbone, the head and the preprocessing, atomically. A fitted episode is not saved.

    Args:
        model: a `FewShotModel`, or learn2learn's `MAML` around one.
        metadata: plain JSON values, which are added to `model.metadata`.
        preprocessing: how the tensors that you trained it on were made from pictures, where that differs from
            `model.preprocessing`. For inverted images from 0 to 1: {"size": 28, "mean": 1, "std": -1}.
    """
    model = getattr(model, "module", model)
    if not isinstance(model, FewShotModel):
        raise ValueError(f"model must be a gemd_plugin.FewShotModel, not {type(model).__name__}.")
    check_outputs(Output(path, tensor_file_kind(KIND), "path"), announce=False)  # training loops save again and again
    description = ModelDescription.of(model)
    description = replace(description, metadata=description.metadata | dict(metadata or {}))
    Provenance.parse(description.metadata)
    if preprocessing is not None:
        description = replace(description, preprocessing=model.preprocessing.updated(preprocessing), unknown_inputs=[])
    write_tensor_file(path, KIND, FORMAT_VERSION, model.state_dict(), description.entries())
    if preprocessing is None:
        model.backbone.warn_of_unknown_inputs()


def load_checkpoint(path: PathLike, *, backbone: nn.Module | None = None, head: Head | None = None) -> FewShotModel:
    """The model in a file or a run folder, on the CPU and in evaluation mode. Nothing is downloaded or run.

    Reads our files, and those of DeepBDC, DeepEMD, RFS, URL, learn2learn's ResNet-12 and timm. A model made
    of your own modules needs them again, as `backbone` or `head`; they receive the weights.
    """
    file = checkpoint_file(path)
    if file_kind(file):
        return model_from_parts(*read_tensor_file(file, KIND, FORMAT_VERSION), file, backbone=backbone, head=head)
    if backbone is not None or head is not None:
        raise ValueError(f"{file} was not written by gemd, so it cannot fill modules of your own.")
    return load_foreign(file)


def load_backbone_alone(path: PathLike) -> tuple[Backbone, dict[str, Any]]:
    """Load the backbone and the metadata of one of our checkpoints, without its head."""
    file = checkpoint_file(path)
    tensors, entries = read_tensor_file(file, KIND, FORMAT_VERSION)
    description = ModelDescription.parse(entries, file)
    with torch.random.fork_rng(devices=[]):
        backbone = description.build_backbone(file)
    weights = {name.removeprefix("backbone."): value for name, value in tensors.items() if name.startswith("backbone.")}
    if any(value.dtype == torch.float64 for value in weights.values()):
        backbone.double()
    load_strictly(backbone, weights, file)
    return backbone.eval(), description.metadata


def holds_only_weights(file: Path) -> bool:
    """Whether the file is a plain state dict, which says neither its architecture nor its preprocessing."""
    return not file_kind(file) and not is_from_known_program(file)


def checkpoint_file(path: PathLike) -> Path:
    """`path` itself, or the weights in a run's folder or in timm's."""
    place = user_path(path)
    if not place.is_dir():
        return place
    if (place / FINAL_FILE).is_file():
        return place / FINAL_FILE
    if (place / LATEST_FILE).is_file():
        warnings.warn(f"The run in {place} is unfinished, so its latest weights are used.", ModelWarning, stacklevel=3)
        return place / LATEST_FILE
    if (place / "config.json").is_file() and (file := weights_file(place)):
        return file
    raise DataError(f"{place} is a folder without {FINAL_FILE}. Give a checkpoint file, or a run's folder.")


def model_to_parts(model: FewShotModel) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The model's tensors, named "backbone.*" and "head.*", and the JSON entries that rebuild it."""
    return dict(model.state_dict()), ModelDescription.of(model).entries()


def model_from_parts(
    tensors: Mapping[str, Tensor],
    entries: Mapping[str, Any],
    origin: PathLike = "The file",
    *,
    backbone: nn.Module | None = None,
    head: Head | None = None,
) -> FewShotModel:
    """The inverse of `model_to_parts`. Other tensors and entries are the caller's. Errors name `origin`."""
    weights = {name: tensor for name, tensor in tensors.items() if name.startswith(_PARTS)}
    with torch.random.fork_rng(devices=[]):
        model = ModelDescription.parse(entries, origin).build(origin, backbone, head)
    if any(tensor.dtype == torch.float64 for name, tensor in weights.items() if name.startswith("backbone.")):
        model.double()
    load_strictly(model, weights, origin)
    return model.eval()


def untrained_model(entries: Mapping[str, Any], origin: PathLike) -> FewShotModel:
    """The model that a file describes, with fresh weights from torch's generator."""
    return ModelDescription.parse(entries, origin).build(origin)
