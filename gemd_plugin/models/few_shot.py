"""A backbone and a head as one module."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from gemd_plugin.backbones.create import create_backbone
from gemd_plugin.contract import Head, Maps
from gemd_plugin.data.preprocessing import Preprocessing
from gemd_plugin.models.assembly import build_head, maps_for, run_backbone

if TYPE_CHECKING:
    from gemd_plugin.finetuning.finetune import FineTuning


class FewShotModel(nn.Module):
    """`fit_(support images, labels)`, then call it on query images for logits [Q, ways].

    Args:
        backbone: a name or a module; see `create_backbone`, which gets `pretrained` and `image_size`.
        head: a module, a name, or a name with options such as "gemd_t:dim=128".
        finetune: how `fit_` adapts a private copy of the backbone to each support set, such as "second_conv".
        head_options: further options of a head given by name.
    """

    def __init__(
        self,
        backbone: str | nn.Module = "resnet12",
        head: str | Head = "gemd_t",
        *,
        pretrained: bool | None = None,
        image_size: int | None = None,
        finetune: "str | FineTuning | None" = None,
        **head_options: Any,
    ) -> None:
        super().__init__()
        self.backbone = create_backbone(backbone, pretrained, image_size=image_size)
        if isinstance(head, str):
            head = build_head(head, self.backbone, **head_options)
            head.to(next(self.backbone.parameters(), torch.zeros((), device="cpu")))
        elif not isinstance(head, Head):
            raise ValueError(f"head must be a name or a gemd_plugin.Head, not {type(head).__name__}.")
        elif head_options:
            raise ValueError(f"{', '.join(head_options)}: options apply to a head's name, not to a module.")
        self.head = head
        self.finetune: FineTuning | None = None
        if finetune is not None:
            from gemd_plugin.finetuning.finetune import parse_finetuning

            self.finetune = parse_finetuning(finetune)
        self.metadata: dict[str, Any] = {}
        self._adapted: tuple[FewShotModel, ...] = ()  # in a tuple, so that it is no sub-module

    @property
    def preprocessing(self) -> Preprocessing:
        return self.backbone.preprocessing

    @property
    def fitted(self) -> "FewShotModel":
        """The model that answers queries: this one, or its fine-tuned copy."""
        return self._adapted[0] if self._adapted else self

    @property
    def classes_(self) -> Tensor:
        """The fitted labels, sorted: the columns of the logits."""
        return self.fitted.head.classes_

    def features(self, images: Tensor) -> Maps:
        """Images [N, 3, H, W] to the maps that the head reads."""
        return maps_for(self.head, run_backbone(self.backbone, images, self.head.views))

    def describe(self, images: Tensor) -> Tensor:
        return self.head.describe(self.features(images))

    def fit_(self, support: Tensor, labels: Tensor | Sequence[int]) -> "FewShotModel":
        """Fit on images [N, 3, H, W] with any integer labels [N]. Nothing of an earlier episode remains."""
        self._adapted = ()
        if self.finetune is None:
            self.head.fit_(self.features(support), labels)
        else:
            from gemd_plugin.finetuning.finetune import finetuned

            self._adapted = (finetuned(self, support, labels, self.finetune),)
        return self

    def forward(self, query: Tensor) -> Tensor:
        _ = self.fitted.head.state_  # fails before the backbone runs, if nothing is fitted
        return self.fitted.head(self.fitted.features(query))
