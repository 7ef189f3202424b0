"""The frozen model that a classifier looks through."""

from dataclasses import replace

import torch
from torch import nn

from gemd_plugin.assembly import assemble, load_backbone
from gemd_plugin.contract import Head
from gemd_plugin.devices import choose_device
from gemd_plugin.files import PathLike
from gemd_plugin.models.few_shot import FewShotModel

PHOTO_BACKBONE = "facebook/dinov2-small"
PHOTO_HEAD = "gemd_multi"


def photo_model(
    backbone: str | nn.Module | None = None,
    head: str | Head | None = None,
    checkpoint: PathLike | None = None,
    image_size: int | None = None,
    crop: bool = False,
    device: str | torch.device = "auto",
) -> FewShotModel:
    """A model of our own that sees the whole photo, unless `crop` leaves it the backbone's own preprocessing."""
    place = choose_device(device)
    base = load_backbone(backbone, checkpoint, default=PHOTO_BACKBONE, image_size=image_size)
    own = base.backbone.preprocessing
    if not crop and own.resize != "stretch":
        whole = replace(own, resize="squash" if own.resize == "crop" else own.resize, crop_fraction=1.0)
        base = replace(base, backbone=base.backbone.with_preprocessing(whole))
    return assemble(base, head, default=PHOTO_HEAD, device=place)
