"""From what a user names (a backbone, a checkpoint, a head) to a model. Every command builds a new model here.

There are two steps, because one backbone often serves several heads: `load_backbone`, and then `assemble`.
Modules that the user passes in are copied, so they stay as they are.
"""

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
from gemd_plugin.backbones.create import create_backbone, joined_list
from gemd_plugin.backbones.names import DEFAULT_BACKBONE, has_weights, is_function
from gemd_plugin.backbones.stock_networks import is_learn2learn_network
from gemd_plugin.contract import Head
from gemd_plugin.errors import ModelWarning, a_few
from gemd_plugin.files import PathLike
from gemd_plugin.models.few_shot import FewShotModel
from gemd_plugin.models.heads import StageSource, attach_head
from gemd_plugin.models.inheritance import drops_reduction, inherit_head, inherits_reduction
from gemd_plugin.models.provenance import Provenance
from gemd_plugin.plugins import head_abilities, head_options
from gemd_plugin.specs import Spec, parse_spec
from gemd_plugin.storage.checkpoints import checkpoint_file, load_backbone_alone, load_checkpoint
from gemd_plugin.storage.description import MissingHeadError
from gemd_plugin.storage.tensor_files import file_kind


@dataclass(frozen=True)
class LoadedBackbone:
    """A backbone, and what its checkpoint holds besides.

    Attributes:
        trained_head: The head that was trained with it, if there is one.
        missing_head: If the checkpoint's head cannot be built here, the reason. Other heads can still be used.
    """

    backbone: Backbone
    trained_head: Head | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    missing_head: str | None = None

    @property
    def provenance(self) -> Provenance:
        return Provenance.parse(self.metadata)

    def default_head(self) -> Head | None:
        """The head to use when the user names none: the trained one. It is an error if that cannot be built."""
        if self.missing_head is not None:
            raise ValueError(self.missing_head)
        return self.trained_head


def load_backbone(
    backbone: PathLike | nn.Module | None = None,
    checkpoint: PathLike | None = None,
    *,
    trained_head: Head | None = None,
    default: str = DEFAULT_BACKBONE,
    training: bool = False,
    **options: Any,
) -> LoadedBackbone:
    """Load the backbone that is named, or the one in the checkpoint, or else `default`.

    Args:
        backbone: A name, a path or a module. With a checkpoint that holds only weights, it names their architecture.
            A checkpoint of the user's own network needs the "package.module:function" that makes it.
        trained_head: A head that was trained with `backbone`.
        training: Whether the backbone is about to be trained. A bare name such as "resnet18" then means random
            weights from torch's generator. Otherwise it means timm's default weights, where there are any.
        options: For `create_backbone`.
    """
    metadata: dict[str, Any] = {}
    missing_head = None
    if isinstance(backbone, list | tuple):
        backbone = joined_list(backbone)
    file = None if checkpoint is None else checkpoint_file(checkpoint)
    if file is None:
        backbone = default if backbone is None else copy.deepcopy(backbone)
    elif isinstance(backbone, str) and not _is_our_file(file):  # with a name, only the file's weights are taken
        options |= {"checkpoint_path": os.fspath(file), "pretrained": True}
    elif backbone is not None and not _is_our_file(file):
        raise ValueError(
            f"{file} was not written by gemd, so backbone must be the name of its architecture. For a module, load "
            "the weights into it yourself, and leave out checkpoint."
        )
    elif backbone is not None and not is_function(backbone):
        raise ValueError(
            "Give a backbone or a checkpoint, not both: a checkpoint holds its own backbone. If it was saved from a "
            "module of your own, the backbone must be the package.module:function that makes that module."
        )
    else:  # a whole checkpoint, perhaps with the function that makes its network
        function = None if backbone is None else str(backbone)
        if trained_head is not None:  # the user has passed it to `evaluate`, as `trained`
            warnings.warn("`trained` is ignored, because the checkpoint decides the head.", ModelWarning, stacklevel=3)
        try:
            model = load_checkpoint(file, backbone=function)
            backbone, metadata = model.backbone, model.metadata
            # A file from timm holds no head, so the one that `load_checkpoint` adds is not trained.
            trained_head = None if metadata.get("source") == "timm" else model.head
        except MissingHeadError as error:
            backbone, metadata = load_backbone_alone(file, function)
            trained_head, missing_head = None, str(error)

    if isinstance(backbone, str) and not training and options.get("pretrained") is None:
        # A user's function is assumed to load its own weights. learn2learn's networks always start random.
        options["pretrained"] = has_weights(backbone) and not is_learn2learn_network(backbone)
        if not options["pretrained"]:
            message = f"{backbone} has no pretrained weights, so its features are random. Give a checkpoint."
            warnings.warn(message, ModelWarning, stacklevel=2)
    with _seeded(not training):
        network = create_backbone(backbone, **options)
    network.settled_size()  # from here on, the size may be read and recorded
    network.warn_of_unknown_inputs()
    if not training and (layers := network.batch_dependent_layers):
        warnings.warn(
            f"{network.name} has BatchNorm layers without running statistics ({a_few(list(layers))}). So an image's "
            "features depend on the other images in its batch, and answers change with the batch size. Train the "
            "network with track_running_stats=True.",
            ModelWarning,
            stacklevel=2,
        )
    return LoadedBackbone(network, trained_head, metadata, missing_head)


def assemble(
    loaded: LoadedBackbone,
    head: str | Spec | Head | None = None,
    *,
    default: str = "gemd_t",
    training: bool = False,
    new_reduction: str | None = None,
    device: torch.device | None = None,
) -> FewShotModel:
    """Put a head on `loaded.backbone`, which is not copied. Without `training`, the model is put in evaluation mode.

    Without `head`, the model gets the trained head, or else `default`. See `assemble_head` for the other arguments.
    """
    if head is None:
        head = loaded.default_head() or default
    head = assemble_head(head, loaded.backbone, loaded.trained_head, training=training, new_reduction=new_reduction)
    model = FewShotModel(loaded.backbone, head)
    model.metadata = dict(loaded.metadata)
    if device is not None:
        model.backbone.place(device)
    model.head.to(model.backbone.like)
    return model if training else model.eval()


def assemble_head(
    head: str | Spec | Head,
    source: StageSource,
    trained_head: Head | None = None,
    *,
    training: bool = False,
    new_reduction: str | None = None,
) -> Head:
    """Make the head for `source`, and warn if weights stay untrained.

    Args:
        head: A name with options, or a module. A module is copied and told which stages to read, but inherits nothing.
        source: A backbone, or a file of ready features. It gives the number of channels of each stage.
        trained_head: A head that is given by name inherits the options and the weights of this one, where they fit.
        training: Whether the head is about to be trained. New weights then come from torch's generator. Otherwise
            they are the same in every run.
        new_reduction: The kind of reduction for a head that declares `shared_reduction`, such as "conv_bn". It
            applies only if the head inherits no reduction and the user has chosen none.
    """
    if isinstance(head, Head):
        copied = copy.deepcopy(head)
        if isinstance(source, Backbone):
            _check_vector(attach_head(copied, source), source)
        return copied
    spec = parse_spec(head) if isinstance(head, str) else head
    if new_reduction is not None and _needs_new_reduction(spec, trained_head):
        spec = spec.with_options({"reduction": new_reduction})
    with _seeded(not training):
        made = inherit_head(spec, source, trained_head)
    _check_vector(made, source)
    _warn_of_untrained_weights(made, spec, trained_head, training)
    return made


def _is_our_file(file: PathLike) -> bool:
    return bool(file_kind(file))  # only our own files say what kind they are


def _warn_of_untrained_weights(head: Head, spec: Spec, trained_head: Head | None, training: bool) -> None:
    """Warn if the options discard trained weights. Outside training, also warn if any weights are untrained."""
    untrained = f"These weights of {spec} are untrained: {a_few(head.untrained_weights)}."
    same_head = trained_head is not None and trained_head.name == spec.name
    if drops_reduction(spec, trained_head):
        message = (
            f"{spec} does not use the checkpoint's trained reduction. To use it, leave out dim, reduction and stages."
        )
        message = f"{untrained} {message}" if head.untrained_weights else message
    elif head.untrained_weights and same_head:
        message = f"{untrained} The checkpoint's weights do not fit these options. To use them, leave the options out."
    elif head.untrained_weights and not training:
        message = f"{untrained} Give a checkpoint that was trained with this head."
    else:
        return
    warnings.warn(message, ModelWarning, stacklevel=3)


def _check_vector(head: Head, source: StageSource) -> None:
    """Raise a ValueError if the head reads a module's vector, and the module fails at `preprocessing.size`."""
    if "vector" in head.stages and isinstance(source, Backbone):
        source.check_stages(["vector"])


def _needs_new_reduction(spec: Spec, trained_head: Head | None) -> bool:
    if not head_abilities(spec.name).shared_reduction or inherits_reduction(spec, trained_head):
        return False
    dim = spec.options.get("dim", head_options(spec.name)["dim"])
    return dim is not None and "reduction" not in spec.options


@contextmanager
def _seeded(enabled: bool) -> Iterator[None]:
    """Draw the same random weights in every run, and leave torch's generator as it was."""
    with torch.random.fork_rng(devices=[], enabled=enabled):
        if enabled:
            torch.default_generator.manual_seed(0)  # torch.manual_seed would reseed the GPUs too
        yield
