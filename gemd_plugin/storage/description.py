"""What a file says of the model that it holds."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from torch import nn

from gemd_plugin.backbones.backbone import Backbone
from gemd_plugin.backbones.create import create_backbone
from gemd_plugin.backbones.weight_files import check_self_contained
from gemd_plugin.contract import Head
from gemd_plugin.data.preprocessing import Preprocessing
from gemd_plugin.errors import DataError
from gemd_plugin.files import PathLike
from gemd_plugin.finetuning.task_adapters import aligned, has_alignment
from gemd_plugin.models.few_shot import FewShotModel
from gemd_plugin.models.heads import build_head
from gemd_plugin.models.provenance import Provenance
from gemd_plugin.plugins import list_heads
from gemd_plugin.specs import Spec

_UNUSABLE = (KeyError, TypeError, ValueError, AttributeError, AssertionError, RuntimeError)


class MissingHeadError(DataError):
    """A file's head cannot be built here, though its backbone can."""


@dataclass(frozen=True)
class HeadDescription:
    """A head's name (None for a user's module), its options, and whether TSA's alignment stands ahead of it."""

    name: str | None
    options: dict[str, Any]
    aligned: bool


@dataclass(frozen=True)
class ModelDescription:
    """All that rebuilds a model, but for its weights.

    Attributes:
        backbone: the arguments of `create_backbone`; None for a user's module.
        revision, unknown_inputs: see `Backbone`.
    """

    backbone: dict[str, Any] | None
    revision: int
    head: HeadDescription
    preprocessing: Preprocessing
    unknown_inputs: list[int]
    metadata: dict[str, Any]

    @property
    def provenance(self) -> Provenance:
        return Provenance.parse(self.metadata)

    @classmethod
    def of(cls, model: FewShotModel) -> "ModelDescription":
        backbone, head = model.backbone, model.head
        return cls(
            backbone.config,
            backbone.revision,
            HeadDescription(head.name, head.options | {"stages": list(head.stages)}, has_alignment(head)),
            model.preprocessing,
            sorted(backbone.unknown_inputs),
            {"training_data": [], **model.metadata},
        )

    def entries(self) -> dict[str, Any]:
        """As JSON values."""
        return asdict(self)

    @classmethod
    def parse(cls, entries: Mapping[str, Any], origin: PathLike) -> "ModelDescription":
        """The inverse of `entries`. Other keys are the caller's. Errors name `origin`."""
        try:
            backbone, head, metadata = entries["backbone"], entries["head"], dict(entries["metadata"])
            if backbone is not None:
                check_self_contained(backbone["name"], backbone)
            Provenance.parse(metadata)
            return cls(
                backbone,
                entries.get("revision", 1),
                HeadDescription(head["name"], dict(head["options"]), bool(head["aligned"])),
                Preprocessing(**entries["preprocessing"]),
                [int(size) for size in entries.get("unknown_inputs", [])],
                metadata,
            )
        except _UNUSABLE as error:
            raise _unusable(origin, error) from error

    def build(self, origin: PathLike, backbone: nn.Module | None = None, head: Head | None = None) -> FewShotModel:
        """The model with fresh weights from torch's generator. A user's own modules must be passed again."""
        body = self.build_backbone(origin, backbone)
        if head is None and self.head.name is None:
            raise MissingHeadError(
                f"The head in {origin} is a module of your own. Pass it: load_checkpoint(path, head=...)."
            )
        if head is None and self.head.name not in list_heads():
            raise MissingHeadError(
                f"{origin} was trained with the head {self.head.name!r}, which is not installed. "
                "Install its plugin, or choose another head with --head."
            )
        try:
            if head is None:
                head = build_head(Spec(str(self.head.name), self.head.options), body)
            model = FewShotModel(body, head)
            if self.head.aligned:
                aligned(head)
        except _UNUSABLE as error:
            raise _unusable(origin, error) from error
        model.metadata = dict(self.metadata)
        return model

    def build_backbone(self, origin: PathLike, given: nn.Module | None = None) -> Backbone:
        try:
            return self._backbone(given)
        except _UNUSABLE as error:
            raise _unusable(origin, error) from error

    def _backbone(self, given: nn.Module | None) -> Backbone:
        if given is not None:
            backbone = create_backbone(given, revision=self.revision)
        elif self.backbone is not None:
            backbone = create_backbone(**self.backbone, pretrained=False, revision=self.revision)
        else:
            raise ValueError("its backbone is a module of your own. Pass it: load_checkpoint(path, backbone=...)")
        backbone = backbone.with_preprocessing(self.preprocessing)
        backbone.revision, backbone.unknown_inputs = self.revision, set(self.unknown_inputs)
        return backbone


def _unusable(origin: PathLike, error: Exception) -> DataError:
    reason = f"its description lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
    return DataError(f"{origin} describes a model that cannot be built: {reason}.")
