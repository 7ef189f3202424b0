"""Builds the frozen model with which a classifier describes photos."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import nn

from gemd_plugin.assembly import assemble, load_backbone
from gemd_plugin.contract import Head, evaluating
from gemd_plugin.describing.views import VIEWS, named_views
from gemd_plugin.devices import choose_device
from gemd_plugin.errors import a_few
from gemd_plugin.files import PathLike
from gemd_plugin.models.few_shot import FewShotModel
from gemd_plugin.plugins import head_abilities
from gemd_plugin.specs import parse_spec

PHOTO_BACKBONE = "facebook/dinov2-small"
PHOTO_BACKBONES = f"{PHOTO_BACKBONE}+resnet18.a1_in1k@128"
"""The default for a head that reads several backbones. Each of the two is far better on some kinds of photo."""

PHOTO_HEAD = "gemd_multi"


def photo_model(
    backbone: str | nn.Module | None = None,
    head: str | Head | None = None,
    checkpoint: PathLike | None = None,
    image_size: int | None = None,
    crop: bool = False,
    device: str | torch.device = "auto",
) -> FewShotModel:
    """Build a model that sees the whole photo. With `crop`, it keeps the backbone's usual preprocessing."""
    device = choose_device(device)
    default = PHOTO_BACKBONES if _reads_several_backbones(PHOTO_HEAD if head is None else head) else PHOTO_BACKBONE
    loaded = load_backbone(backbone, checkpoint, default=default, image_size=image_size)
    if any(isinstance(layer, nn.BatchNorm1d) for layer in loaded.backbone.batch_dependent_layers.values()):
        raise ValueError(
            f"{loaded.backbone.name} cannot classify a single photo, because it has a BatchNorm1d without running "
            "statistics. Train it with track_running_stats=True, or choose another backbone."
        )
    usual = loaded.backbone.preprocessing
    if not crop and usual.resize != "stretch":  # "stretch" shows the whole photo already
        uncropped = replace(usual, resize="squash" if usual.resize == "crop" else usual.resize, crop_fraction=1.0)
        loaded = replace(loaded, backbone=loaded.backbone.with_preprocessing(uncropped))
    return assemble(loaded, head, default=PHOTO_HEAD, device=device)


def checked_views(model: FewShotModel, views: str | Sequence[str]) -> tuple[str, ...]:
    """Return the kinds of view as a tuple. Refuse unknown ones, and a head whose descriptions cannot be averaged."""
    if views and not isinstance(views, Iterable):
        raise ValueError(f"views needs the kinds of view, as in views=['mirror']. They are {a_few(list(VIEWS))}.")
    names = tuple(dict.fromkeys([views] if isinstance(views, str) else views or ()))
    named_views(names)
    if names:
        with evaluating(model):
            is_vector = model.describe(model.backbone.blank_image()).ndim == 2
        if not is_vector:
            raise ValueError(
                f"{model.head.name or 'This head'} describes a photo by its patches, which cannot be averaged over "
                "views. Leave out views, or choose a head such as gemd_multi or gemd_t."
            )
    return names


def _reads_several_backbones(head: str | Head) -> bool:
    """A module, or a name with the option `stages`, was made for the stages of one backbone."""
    if not isinstance(head, str):
        return False
    spec = parse_spec(head)
    return head_abilities(spec.name).several_backbones and "stages" not in spec.options
