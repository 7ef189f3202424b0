"""A fitted classifier as one .safetensors file: the model, the photos' descriptions, and the fit."""

import os
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gemd_plugin.backbones.names import is_function
from gemd_plugin.classifier.decision import Decision
from gemd_plugin.classifier.fitted import FittedClassifier
from gemd_plugin.classifier.gallery import Gallery, PhotoEntry
from gemd_plugin.classifier.history import History
from gemd_plugin.classifier.model import PHOTO_BACKBONE, PHOTO_HEAD, checked_views
from gemd_plugin.classifier.novelty import Familiarity
from gemd_plugin.classifier.novelty_process import ProcessFamiliarity
from gemd_plugin.contract import Head, State, evaluating
from gemd_plugin.errors import DataError
from gemd_plugin.files import PathLike
from gemd_plugin.models.few_shot import FewShotModel
from gemd_plugin.schemas import without_numpy
from gemd_plugin.storage.checkpoints import model_from_parts, model_to_parts
from gemd_plugin.storage.description import OwnBackbone
from gemd_plugin.storage.tensor_files import read_tensor_file, tensor_file_kind, write_tensor_file

KIND = "classifier"
FORMAT_VERSION = 3
"""Version 2 added the photos' absolute paths, "pool" and "awaited". "array_shapes" and "modules" are optional.

Version 3 added "views", "stranger_distances" and "independent_distances", and where they apply "feature_weights" and
the tensors "process.*". "history" is optional.
"""

_PROCESS_TENSORS = ("basis", "labels", "allowances", "known", "strangers")

CLASSIFIER = tensor_file_kind(KIND)


def write_classifier(path: PathLike, fitted: FittedClassifier, settings: Mapping[str, Any]) -> None:
    """Write the file. `settings` are arguments of `ImageClassifier`. A module among them is only named."""
    decision, familiarity = fitted.decision, fitted.decision.familiarity
    tensors, metadata = model_to_parts(fitted.model)
    tensors |= {f"state.{name}": value for name, value in decision.state.items()}
    tensors |= {
        "descriptions": fitted.gallery.descriptions,
        "held_out": decision.held_out,
        "centres": familiarity.centres,
        "known_distances": familiarity.known,
        "stranger_distances": familiarity.strangers,
    }
    if familiarity.weights is not None:
        tensors["feature_weights"] = familiarity.weights
    if decision.process is not None:
        tensors |= {f"process.{name}": getattr(decision.process, name) for name in _PROCESS_TENSORS}
        tensors["process.independent"] = torch.tensor(decision.process.independent, device="cpu")
    if fitted.pool is not None:
        tensors["pool"] = fitted.pool.descriptions
    metadata |= {
        "photos": fitted.gallery.entries,
        "pool": fitted.pool_entries,
        "awaited": fitted.awaited,
        "array_shapes": sorted(fitted.array_shapes),
        "views": fitted.views,
        "history": dict(sorted(fitted.history.counts.items())),
        "scale": decision.scale,
        "distance_between_classes": familiarity.between,
        "independent_distances": familiarity.independent,
        "settings": {name: _stored_setting(value) for name, value in settings.items()},
        "modules": [name for name, value in settings.items() if _holds_modules(value)],
    }
    on_cpu = {name: tensor.cpu() for name, tensor in tensors.items()}
    write_tensor_file(path, KIND, FORMAT_VERSION, on_cpu, without_numpy(metadata))


def _holds_modules(value: Any) -> bool:
    return any(isinstance(item, nn.Module) for item in (value if isinstance(value, list | tuple) else [value]))


def _stored_setting(value: Any) -> Any:
    if _holds_modules(value):
        return None
    if isinstance(value, list | tuple):
        return [_stored_setting(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def read_classifier(
    path: PathLike, device: torch.device, backbone: OwnBackbone, head: Head | None
) -> tuple[FittedClassifier, dict[str, Any]]:
    """Read the classifier and the settings that `write_classifier` wrote. Nothing is downloaded, embedded or fitted."""
    tensors, metadata = read_tensor_file(path, KIND, FORMAT_VERSION)
    model = model_from_parts(tensors, metadata, path, backbone=backbone, head=head)
    model.backbone.place(device)
    model.head.to(model.backbone.like)
    try:
        settings = {"crop": True, **metadata["settings"]}  # the first release always cropped, and stored no "crop"
        for name in metadata["modules"] if "modules" in metadata else _modules_of_older_file(model, settings):
            settings[name] = {"backbone": model.backbone, "head": model.head}[name]
        if is_function(settings.get("backbone")):  # a later `fit` must not import what the file names
            settings["backbone"] = model.backbone
        return _restore(model, tensors, metadata, device), settings
    except (KeyError, TypeError, ValueError, IndexError, RuntimeError) as error:
        raise DataError(
            f"{path} does not hold a classifier that this release can use ({error!r}). Fit it again."
        ) from error


def _modules_of_older_file(model: FewShotModel, settings: Mapping[str, Any]) -> list[str]:
    """Such a file has `None` for a module and for a default alike. It was a module if the model is not the default."""
    if settings.get("checkpoint") is not None:
        return []
    is_default = {"backbone": model.backbone.name == PHOTO_BACKBONE, "head": model.head.name == PHOTO_HEAD}
    return [name for name in is_default if settings.get(name) is None and not is_default[name]]


def _restore(
    model: FewShotModel, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any], device: torch.device
) -> FittedClassifier:
    # A plugin's head may have changed since the file was written, so the shapes are checked on a blank image.
    with evaluating(model):
        blank = model.describe(model.backbone.blank_image())

    def read_gallery(entries: list, descriptions: Tensor) -> Gallery:
        if descriptions.shape != (len(entries), *blank.shape[1:]):
            raise ValueError("its descriptions do not match its model and its list of photos")
        return Gallery([PhotoEntry(*entry) for entry in entries], descriptions.to(device))

    gallery = read_gallery(metadata["photos"], tensors["descriptions"])
    pool = read_gallery(metadata["pool"], tensors["pool"]) if "pool" in tensors else None
    count, ways = len(gallery.entries), len(gallery.classes)

    independent = int(metadata.get("independent_distances", count - ways))
    familiarity, process = _novelty(tensors, float(metadata["distance_between_classes"]), independent, device)
    state = _head_state(tensors, device)
    decision = Decision(state, float(metadata["scale"]), tensors["held_out"], familiarity, process)
    decision.distances(model.head, blank)  # fails if the shapes do not match
    if decision.held_out.shape != (count, ways) or decision.probabilities(model.head, blank).shape != (1, ways):
        raise ValueError("its fit does not match its list of photos")

    awaited = tuple(metadata.get("awaited", ()))
    array_shapes = frozenset(tuple(shape) for shape in metadata.get("array_shapes", ()))
    views = checked_views(model, metadata.get("views", ()))
    history = History(Counter(metadata.get("history", {})))
    return FittedClassifier(model, gallery, decision, pool, awaited, array_shapes, views, history)


def _novelty(
    tensors: Mapping[str, Tensor], between: float, independent: int, device: torch.device
) -> tuple[Familiarity, ProcessFamiliarity | None]:
    weights = tensors["feature_weights"].to(device) if "feature_weights" in tensors else None
    known = tensors["known_distances"]
    strangers = tensors.get("stranger_distances", known.new_empty(0))
    familiarity = Familiarity(tensors["centres"].to(device), known, independent, between, strangers, weights)
    if "process.basis" not in tensors:
        return familiarity, None
    basis, labels, allowances, known, strangers = (tensors[f"process.{name}"] for name in _PROCESS_TENSORS)
    basis, labels, allowances = basis.to(device), labels.to(device), allowances.to(device)
    independent = int(tensors["process.independent"])
    return familiarity, ProcessFamiliarity(basis, labels, allowances, known, strangers, independent, weights)


def _head_state(tensors: Mapping[str, Tensor], device: torch.device) -> State:
    state = {}
    for name, value in tensors.items():
        if name.startswith("state."):
            stays_on_cpu = device.type == "mps" and value.dtype == torch.float64  # Apple's GPUs have no float64
            state[name.removeprefix("state.")] = value if stays_on_cpu else value.to(device)
    return state
