"""A backbone and a head as one module."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from gemd_plugin.backbones.create import create_backbone
from gemd_plugin.contract import Head, Maps, learning
from gemd_plugin.data.preprocessing import Preprocessing
from gemd_plugin.errors import NotFittedError
from gemd_plugin.finetuning.finetune import FineTuning, finetune_, parse_finetuning
from gemd_plugin.models.heads import build_head, choose_stage, maps_for, run_backbone
from gemd_plugin.models.provenance import Provenance
from gemd_plugin.specs import parse_spec


class FewShotModel(nn.Module):
    """`fit_(support images, labels)`, then call it on query images for logits [Q, ways].

    Args:
        backbone: a name, a path or a module; see `create_backbone`, which gets `pretrained` and `image_size`.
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
        finetune: str | FineTuning | None = None,
        **head_options: Any,
    ) -> None:
        super().__init__()
        self.backbone = create_backbone(backbone, pretrained, image_size=image_size)
        if isinstance(head, str):
            head = build_head(parse_spec(head).with_options(head_options), self.backbone).to(self.backbone.like)
        elif not isinstance(head, Head):
            raise ValueError(f"head must be a name or a gemd_plugin.Head, not {type(head).__name__}.")
        elif head_options:
            raise ValueError(f"{', '.join(head_options)}: options apply to a head's name, not to a module.")
        else:
            choose_stage(head, self.backbone)
        self.head = head
        self.finetune = parse_finetuning(finetune)
        self.metadata: dict[str, Any] = {}
        self._adapted: tuple[FewShotModel, ...] = ()  # in a tuple, so that its weights are not this model's

    @property
    def preprocessing(self) -> Preprocessing:
        return self.backbone.preprocessing

    @property
    def provenance(self) -> Provenance:
        """What `metadata` says of the data that trained it."""
        return Provenance.parse(self.metadata)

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
        maps = maps_for(self.head, run_backbone(self.backbone, images, self.head.views))
        if isinstance(maps, Tensor):
            return self.backbone.reaching_every_weight([maps], self.head.stages)[0]
        return self.backbone.reaching_every_weight(maps, self.head.stages)

    def describe(self, images: Tensor) -> Tensor:
        return self.head.describe(self.features(images))

    def fit_(self, support: Tensor, labels: Tensor | Sequence[int], unlabelled: Tensor | None = None) -> "FewShotModel":
        """Fit on images [N, 3, H, W] with any integer labels [N]. Nothing of an earlier episode remains.

        `unlabelled` holds further images [M, 3, H, W], for a head that learns from them.
        """
        if unlabelled is not None:
            self.head.check_unlabelled()
        self._adapted = ()
        if self.finetune is None:
            self.head.fit_(self.features(support), labels, None if unlabelled is None else self.features(unlabelled))
            return self
        with learning():
            tuned = copy.deepcopy(self).eval()
            tuned.finetune = None
            finetune_(tuned, support, labels, self.finetune, unlabelled)
        self._adapted = (tuned,)
        return self

    def forward(self, query: Tensor) -> Tensor:
        model = self.fitted
        if not hasattr(model.head, "classes_"):
            raise NotFittedError(
                "The model is not fitted. Call fit_(support, labels) before scoring queries. learn2learn's own "
                "loops never do: use fast_adapt or the Lightning modules of gemd_plugin.adapters.learn2learn."
            )
        logits = model.head(model.features(query))
        if logits.requires_grad and self.training:
            model.backbone.note_training(logits, query.shape[-1])
        return logits

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "FewShotModel":
        for tuned in self._adapted:  # so that .to(), .cuda() and .double() reach it too
            tuned._apply(fn, recurse)
        return super()._apply(fn, recurse)
