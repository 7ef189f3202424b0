"""What a file says about the model that it holds: everything that rebuilds the model, except its weights."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any

from torch import nn

from gemd_plugin.backbones import ready_features
from gemd_plugin.backbones.backbone import Backbone
from gemd_plugin.backbones.create import create_backbone
from gemd_plugin.backbones.functions import call_function, function_spec
from gemd_plugin.backbones.names import is_function
from gemd_plugin.backbones.stock_networks import is_learn2learn_network, stock_name
from gemd_plugin.backbones.training_inputs import TrainingInputs
from gemd_plugin.backbones.transformers_models import vision_part
from gemd_plugin.backbones.weight_files import check_self_contained
from gemd_plugin.contract import Head
from gemd_plugin.data.preprocessing import Preprocessing
from gemd_plugin.errors import DataError, ModelWarning
from gemd_plugin.files import PathLike
from gemd_plugin.finetuning.task_adapters import ensure_alignment, has_alignment
from gemd_plugin.models.few_shot import FewShotModel
from gemd_plugin.models.heads import build_head
from gemd_plugin.models.provenance import Provenance
from gemd_plugin.plugins import list_heads, stored_spec
from gemd_plugin.schemas import validated, whole

OwnBackbone = nn.Module | str | None
"""The user's module that gets a file's weights, or the "package.module:function" that she has typed for it."""


class MissingHeadError(DataError):
    """A file's head cannot be built here, though its backbone can."""


@dataclass(frozen=True)
class HeadDescription:
    """How to rebuild a head.

    Attributes:
        name: Its name, or `None` for a user's module.
        options: Its options, and the "stages" that it reads.
        aligned: Whether TSA's alignment stands in front of its reduction.
    """

    name: str | None
    options: dict[str, Any]
    aligned: bool


@dataclass(frozen=True)
class ModelDescription:
    """The JSON entries of a checkpoint or a classifier. The defaults are for files that are older than an entry.

    Attributes:
        backbone: The arguments of `create_backbone`, or `None` for a user's module.
        function: The function that made a user's module. It is only shown, unless it is one of learn2learn's networks.
        revision, layer, mean_replaces_vector, unknown_inputs: See `Backbone`.
    """

    backbone: dict[str, Any] | None
    head: HeadDescription
    preprocessing: Preprocessing
    metadata: dict[str, Any]
    revision: Annotated[int, whole(1)] = 1
    layer: str | None = None
    function: str | None = None
    mean_replaces_vector: bool = True
    unknown_inputs: list[Annotated[int, whole(1)]] = field(default_factory=list)

    @classmethod
    def of(cls, model: FewShotModel) -> "ModelDescription":
        backbone, head = model.backbone, model.head
        pretrained = {"pretrained_weights": backbone.pretrained_weights} if backbone.pretrained_weights else {}
        return cls(
            backbone=backbone.config,
            head=HeadDescription(head.name, head.options | {"stages": list(head.stages)}, has_alignment(head)),
            preprocessing=model.preprocessing,
            metadata={"training_data": [], **pretrained, **model.metadata},
            revision=backbone.revision,
            layer=backbone.layer,
            function=stock_name(backbone.network) or backbone.function,
            mean_replaces_vector=backbone.mean_replaces_vector,
            unknown_inputs=sorted(backbone.unknown_inputs),
        )

    @classmethod
    def parse(cls, entries: Mapping[str, Any], origin: PathLike) -> "ModelDescription":
        """Read a file's entries, and ignore those that belong to the caller. Errors name `origin`."""
        with _blaming(origin):
            description = validated(cls, dict(entries))
            if description.backbone is not None:
                check_self_contained(description.backbone["name"], description.backbone)
            Provenance.parse(description.metadata)
        return description

    def entries(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def provenance(self) -> Provenance:
        return Provenance.parse(self.metadata)

    def build(self, origin: PathLike, backbone: OwnBackbone = None, head: Head | None = None) -> FewShotModel:
        """Make the model, with new weights from torch's generator. A user's own modules must be passed again."""
        if head is None:
            self._check_head_is_installed(origin)
        built = self.build_backbone(origin, backbone)
        with _blaming(origin):
            if head is None:
                head = build_head(stored_spec(str(self.head.name), self.head.options), built)
            model = FewShotModel(built, head)
            if self.head.aligned:
                ensure_alignment(head)
        model.metadata = dict(self.metadata)
        return model

    def build_backbone(self, origin: PathLike, module: OwnBackbone = None) -> Backbone:
        given, module = module, self._own_module(origin, module)
        function = str(function_spec(given)) if isinstance(given, str) else self.function
        if module is not None and self.function not in (None, function, stock_name(module)):
            warnings.warn(
                f"{origin} was made with the backbone {self.function}, but its weights now go into {function}. If "
                f"that is another network, the answers are wrong: give --backbone {self.function}.",
                ModelWarning,
                stacklevel=2,
            )
        with _blaming(origin):
            if module is not None:
                backbone = create_backbone(module, revision=self.revision)
            elif self.backbone is not None and self.backbone["name"] == ready_features.NAME_IN_FILES:
                backbone = ready_features.NoBackbone(self.backbone["shapes"])
            else:
                assert self.backbone is not None
                # The layer is set below, because checking it needs the stored image size.
                arguments = {name: value for name, value in self.backbone.items() if name != "layer"}
                backbone = create_backbone(**arguments, pretrained=False, revision=self.revision)
            backbone = backbone.with_preprocessing(self.preprocessing)
            backbone.revision, backbone.function = self.revision, function
            backbone.pretrained_weights = None  # the file's metadata says what its weights have seen
            backbone.mean_replaces_vector = self.mean_replaces_vector and backbone.config is None
            backbone.training_inputs = TrainingInputs(set(self.unknown_inputs))
            if self.layer is not None:
                return backbone.with_layer(self.layer)
            if backbone.layer is not None:
                raise ValueError(f"it was made without layer={backbone.layer!r}. Pass the backbone without a layer")
            return backbone

    def _own_module(self, origin: PathLike, given: OwnBackbone) -> nn.Module | None:
        """Return the user's module that gets the weights, or `None` if the file says how to build the network."""
        if isinstance(given, str) and (not is_function(given) or (self.backbone is not None and self.function is None)):
            raise ValueError(f"{origin} holds its own backbone, so --backbone {given} cannot apply. Leave it out.")
        if self.backbone is not None and self.function is None and given is None:
            return None
        if given is None and self.function is not None and is_learn2learn_network(self.function):
            given = self.function
        if given is None:
            raise DataError(
                f"{origin} describes a model that cannot be built: its backbone is a module of your own, and no code "
                f"that a file names is run. Give --backbone {self.function or 'package.module:function'}, or pass the "
                "module in Python: load_checkpoint(path, backbone=...)."
            )
        module = call_function(function_spec(given)) if isinstance(given, str) else given
        encoder = vision_part(module) if self.revision > 2 else None
        return module if encoder is None else Backbone(encoder, self.preprocessing)  # so that nothing is downloaded

    def _check_head_is_installed(self, origin: PathLike) -> None:
        if self.head.name is None:
            raise MissingHeadError(
                f"The head in {origin} is a module of your own. Pass it, as in load_checkpoint(path, head=...), "
                "or choose another head with --head."
            )
        if self.head.name not in list_heads():
            raise MissingHeadError(
                f"{origin} was made with the head {self.head.name!r}, which is not installed. Install its plugin. "
                "To use only the backbone of a checkpoint, choose another head with --head."
            )


@contextmanager
def _blaming(origin: PathLike) -> Iterator[None]:
    """Name the file in any error that its content causes. timm and heads raise many kinds for a bad option."""
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, AssertionError, RuntimeError) as error:
        reason = f"its description lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise DataError(f"{origin} describes a model that cannot be built: {reason}.") from error
