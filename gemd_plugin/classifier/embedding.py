"""The frozen model, and a stream of photos through it."""

import copy
from collections.abc import Iterable, Iterator
from itertools import islice

import torch
from torch import Tensor, nn

from gemd_plugin.backbones.create import frozen_backbone
from gemd_plugin.classifier.photos import Photo
from gemd_plugin.contract import Head, evaluating
from gemd_plugin.devices import choose_device
from gemd_plugin.errors import DataError
from gemd_plugin.files import PathLike
from gemd_plugin.models.assembly import build_head
from gemd_plugin.models.few_shot import FewShotModel
from gemd_plugin.storage.checkpoints import load_checkpoint

DEFAULT_BACKBONE = "facebook/dinov2-small"
DEFAULT_HEAD = "gemd_multi"
_PIXELS_PER_BATCH = {"cpu": 2**18, "cuda": 2**22}

Batch = tuple[list[tuple[Photo, DataError | None]], Tensor | None]
"""Some photos, each with what kept it from being read, and the descriptions of those that were read."""


def frozen_model(
    backbone: str | nn.Module | None,
    head: str | Head | None,
    checkpoint: PathLike | None,
    image_size: int | None,
    device: str | torch.device,
) -> FewShotModel:
    """A model of our own, in evaluation mode. The head is by default the checkpoint's, if there is one."""
    place, trained, metadata = choose_device(device), None, {}
    if checkpoint is not None:
        if backbone is not None:
            raise ValueError("Give a backbone or a checkpoint, not both: a checkpoint holds its own.")
        loaded = load_checkpoint(checkpoint)
        backbone, trained, metadata = loaded.backbone, loaded.head, loaded.metadata
    network = frozen_backbone(DEFAULT_BACKBONE if backbone is None else copy.deepcopy(backbone), image_size=image_size)
    if head is None:
        head = DEFAULT_HEAD if trained is None else trained
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # for heads that start from random weights
        module = build_head(head, network, trained) if isinstance(head, str) else copy.deepcopy(head)
    model = FewShotModel(network, module)
    model.metadata = metadata
    return placed(model, place)


def placed(model: FewShotModel, device: torch.device) -> FewShotModel:
    model.backbone.place(device)
    model.head.to(model.backbone.blank_image())
    return model.eval()


def described(model: FewShotModel, photos: Iterable[Photo]) -> Iterator[Batch]:
    """Batch after batch. Only one photo at a time is held at its full size."""
    size = _PIXELS_PER_BATCH[model.backbone.blank_image().device.type] // model.preprocessing.size**2
    size = max(1, size if model.head.views is None else size // 8)
    remaining = iter(photos)
    while True:
        outcomes: list[tuple[Photo, DataError | None]] = []
        pixels = []
        for photo in islice(remaining, size):
            try:
                pixels.append(model.preprocessing(photo.load()))
                outcomes.append((photo, None))
            except DataError as error:
                outcomes.append((photo, DataError(str(error))))  # its traceback holds the file's bytes
        if not outcomes:
            return
        with evaluating(model):
            descriptions = model.describe(model.backbone.prepared(torch.stack(pixels))) if pixels else None
        yield outcomes, descriptions
