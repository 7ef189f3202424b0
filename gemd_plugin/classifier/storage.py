"""A fitted classifier as one .safetensors file: the model, the photos' descriptions, and the fit."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gemd_plugin.classifier.decision import Decision
from gemd_plugin.classifier.fitted import Fitted
from gemd_plugin.classifier.gallery import Entry, Gallery
from gemd_plugin.classifier.novelty import Familiarity
from gemd_plugin.contract import Head, evaluating
from gemd_plugin.errors import DataError
from gemd_plugin.files import PathLike
from gemd_plugin.models.few_shot import FewShotModel
from gemd_plugin.storage.checkpoints import model_from_parts, model_to_parts
from gemd_plugin.storage.tensor_files import read_tensor_file, tensor_file_kind, write_tensor_file

KIND = "classifier"
FORMAT_VERSION = 2
"""2 adds the photos' absolute paths, an unlabelled pool, and classes without photos."""

CLASSIFIER = tensor_file_kind(KIND)


def write_classifier(path: PathLike, fitted: Fitted, settings: Mapping[str, Any]) -> None:
    model, gallery, decision, pool, awaited = fitted
    tensors, description = model_to_parts(model)
    familiarity = decision.familiarity
    tensors |= {f"state.{name}": value for name, value in decision.state.items()}
    tensors |= {
        "descriptions": gallery.descriptions,
        "held_out": decision.held_out,
        "centres": familiarity.centres,
        "known_distances": familiarity.known,
    }
    if pool is not None:
        tensors["pool"] = pool.descriptions
    description |= {
        "photos": gallery.entries,
        "pool": fitted.pooled,
        "awaited": awaited,
        "scale": decision.scale,
        "distance_between_classes": familiarity.between,
        "settings": dict(settings),
    }
    write_tensor_file(path, KIND, FORMAT_VERSION, {name: own.cpu() for name, own in tensors.items()}, description)


def read_classifier(
    path: PathLike, device: torch.device, backbone: nn.Module | None, head: Head | None
) -> tuple[Fitted, dict[str, Any]]:
    """The inverse of `write_classifier`. Nothing is downloaded, embedded or fitted."""
    tensors, description = read_tensor_file(path, KIND, FORMAT_VERSION)
    model = model_from_parts(tensors, description, path, backbone=backbone, head=head)
    model.backbone.place(device)
    model.head.to(model.backbone.like)
    try:
        return _restored(model, tensors, description, device), {"crop": True, **description["settings"]}
    except (KeyError, TypeError, ValueError, IndexError, RuntimeError) as error:
        raise DataError(
            f"{path} does not hold a classifier that this release can use ({error!r}). Fit it again."
        ) from error


def _restored(
    model: FewShotModel, tensors: Mapping[str, Tensor], description: Mapping[str, Any], device: torch.device
) -> Fitted:
    # A head from another package may have changed since the file was written.
    with evaluating(model):
        blank = model.describe(model.backbone.blank_image())

    def gallery_of(entries: list, descriptions: Tensor) -> Gallery:
        if descriptions.shape != (len(entries), *blank.shape[1:]):
            raise ValueError("its descriptions do not match its model and its list of photos")
        return Gallery([Entry(*entry) for entry in entries], descriptions.to(device))

    gallery = gallery_of(description["photos"], tensors["descriptions"])
    pool = gallery_of(description["pool"], tensors["pool"]) if "pool" in tensors else None
    count, ways = len(gallery.entries), len(gallery.classes)
    state = {
        name.removeprefix("state."): value
        if device.type == "mps" and value.dtype == torch.float64
        else value.to(device)
        for name, value in tensors.items()
        if name.startswith("state.")
    }
    between = float(description["distance_between_classes"])
    familiarity = Familiarity(tensors["centres"].to(device), tensors["known_distances"], count - ways, between)
    decision = Decision(state, float(description["scale"]), tensors["held_out"], familiarity)
    if (decision.held_out.shape, decision.probabilities(model.head, blank).shape) != ((count, ways), (1, ways)):
        raise ValueError("its fit does not match its list of photos")
    return Fitted(model, gallery, decision, pool, tuple(description.get("awaited", ())))
