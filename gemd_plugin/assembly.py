"""The one way from what a user names (a backbone, a checkpoint, a head) to a model. Modules passed in are copied."""

import copy
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from gemd_plugin.backbones.backbone import Backbone
from gemd_plugin.backbones.create import DEFAULT_BACKBONE, create_backbone, has_weights
from gemd_plugin.contract import Head
from gemd_plugin.files import PathLike
from gemd_plugin.models.few_shot import FewShotModel
from gemd_plugin.models.heads import inherit_head, inherits_reduction
from gemd_plugin.models.provenance import Provenance
from gemd_plugin.plugins import head_options
from gemd_plugin.specs import parse_spec
from gemd_plugin.storage.checkpoints import checkpoint_file, load_checkpoint
from gemd_plugin.storage.tensor_files import file_kind


@dataclass(frozen=True)
class Base:
    """A backbone that heads are put on, the head that was trained with it if any, and its checkpoint's metadata."""

    backbone: Backbone
    trained: Head | None = None
    metadata: dict[str, Any] = field(default_factory=dict)

    @property
    def provenance(self) -> Provenance:
        return Provenance.parse(self.metadata)


def open_base(
    backbone: PathLike | nn.Module | None = None,
    checkpoint: PathLike | None = None,
    *,
    trained: Head | None = None,
    default: str = DEFAULT_BACKBONE,
    training: bool = False,
    **options: Any,
) -> Base:
    """The backbone that is named, or the checkpoint's, or `default`. `options` go to `create_backbone`.

    A name gets its pretrained weights wherever some exist, and otherwise seeded ones and a warning. For `training`
    it gets them only where the name picks them, and otherwise draws from torch's generator.
    """
    metadata: dict[str, Any] = {}
    if checkpoint is None:
        backbone = default if backbone is None else copy.deepcopy(backbone)
    elif backbone is None:
        model = load_checkpoint(checkpoint)
        backbone, metadata = model.backbone, model.metadata
        trained = None if metadata.get("source") == "timm" else model.head
    elif isinstance(backbone, str) and not file_kind(checkpoint_file(checkpoint)):
        options["checkpoint_path"] = os.fspath(checkpoint_file(checkpoint))  # bare weights, for that architecture
    else:
        raise ValueError("Give a backbone or a checkpoint, not both: a checkpoint holds its own.")

    if isinstance(backbone, str) and not training and options.get("pretrained") is None:
        options["pretrained"] = "checkpoint_path" in options or has_weights(backbone)
        if not options["pretrained"]:
            warnings.warn(
                f"{backbone} has no pretrained weights, so its features are random. Give a checkpoint.", stacklevel=2
            )
    with _seeded(not training):
        network = create_backbone(backbone, **options)
    network.warn_of_unknown_inputs()
    return Base(network, trained, metadata)


def assemble(
    base: Base,
    head: str | Head | None = None,
    *,
    default: str = "gemd_t",
    training: bool = False,
    device: torch.device | None = None,
) -> FewShotModel:
    """A model on `base.backbone` itself, in evaluation mode, with `head`, or else the trained one, or `default`.

    A head given by name inherits from the trained one, and its random weights are seeded. For `training` they come
    from torch's generator, a new reduction is one that learns, and every module stays in the mode that it has.
    """
    if head is None:
        head = default if base.trained is None else base.trained
    if isinstance(head, str):
        name, typed = parse_spec(head)
        new_reduction = "reduction" in head_options(name).keys() - typed and not inherits_reduction(head, base.trained)
        options = {"reduction": "conv_bn_relu"} if training and new_reduction else {}
        with _seeded(not training):
            head = inherit_head(head, base.backbone, base.trained, **options)
    else:
        head = copy.deepcopy(head)
    model = FewShotModel(base.backbone, head)
    model.metadata = dict(base.metadata)
    if device is not None:
        model.backbone.place(device)
    model.head.to(model.backbone.like)
    return model if training else model.eval()


@contextmanager
def _seeded(enabled: bool) -> Iterator[None]:
    with torch.random.fork_rng(devices=[], enabled=enabled):
        if enabled:
            torch.default_generator.manual_seed(0)  # torch.manual_seed would reseed the GPUs' too
        yield
