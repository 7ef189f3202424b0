"""A fitted classifier as one .safetensors file: the model, the photos' descriptions, and the fit."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gemd_plugin.classifier.decision import Decision
from gemd_plugin.classifier.embedding import placed
from gemd_plugin.classifier.gallery import Entry, Gallery
from gemd_plugin.classifier.novelty import Familiarity
from gemd_plugin.classifier.photos import plain_labels
from gemd_plugin.contract import Head, evaluating
from gemd_plugin.errors import DataError
from gemd_plugin.files import PathLike
from gemd_plugin.models.few_shot import FewShotModel
from gemd_plugin.storage.checkpoints import model_from_parts, model_to_parts
from gemd_plugin.storage.tensor_files import read_tensor_file, write_tensor_file

KIND = "classifier"
FORMAT_VERSION = 1


class Fitted(NamedTuple):
    model: FewShotModel
    gallery: Gallery
    decision: Decision


def write_classifier(path: PathLike, fitted: Fitted, settings: Mapping[str, Any]) -> None:
    model, gallery, decision = fitted
    tensors, description = model_to_parts(model)
    familiarity = decision.familiarity
    tensors |= {f"state.{name}": value for name, value in decision.state.items()}
    tensors |= {
        "descriptions": gallery.descriptions,
        "held_out": decision.held_out,
        "centres": familiarity.centres,
        "known_distances": familiarity.known,
    }
    description |= {
        "photos": gallery.entries,
        "scale": decision.scale,
        "distance_between_classes": familiarity.between,
        "settings": dict(settings),
    }
    write_tensor_file(path, KIND, FORMAT_VERSION, tensors, description)


def read_classifier(
    path: PathLike, device: torch.device, backbone: nn.Module | None, head: Head | None
) -> tuple[Fitted, dict[str, Any]]:
    """The inverse of `write_classifier`. Nothing is downloaded, embedded or fitted."""
    tensors, description = read_tensor_file(path, KIND, FORMAT_VERSION)
    model = placed(model_from_parts(tensors, description, path, backbone=backbone, head=head), device)
    try:
        return _restored(model, tensors, description, device), dict(description["settings"])
    except (KeyError, TypeError, ValueError, IndexError, RuntimeError) as error:
        raise DataError(
            f"{path} does not hold a classifier that this release can use ({error!r}). Fit it again."
        ) from error


def _restored(
    model: FewShotModel, tensors: Mapping[str, Tensor], description: Mapping[str, Any], device: torch.device
) -> Fitted:
    gallery = Gallery([Entry(*entry) for entry in description["photos"]], tensors["descriptions"].to(device))
    count, ways = len(gallery.entries), len(plain_labels(gallery.classes))
    state = {
        name.removeprefix("state."): value.to(device) for name, value in tensors.items() if name.startswith("state.")
    }
    between = float(description["distance_between_classes"])
    familiarity = Familiarity(tensors["centres"].to(device), tensors["known_distances"], count - ways, between)
    decision = Decision(state, float(description["scale"]), tensors["held_out"], familiarity)
    # A head from another package may have changed since the file was written.
    with evaluating(model):
        blank = model.describe(model.backbone.blank_image())
    found = (gallery.descriptions.shape, decision.held_out.shape, decision.probabilities(model.head, blank).shape)
    if found != ((count, *blank.shape[1:]), (count, ways), (1, ways)):
        raise ValueError("its tensors do not match its model and its list of photos")
    return Fitted(model, gallery, decision)
