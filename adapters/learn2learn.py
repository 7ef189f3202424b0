"""`head=` for learn2learn scripts: `fast_adapt` on its task batches, and its Lightning ProtoNet module."""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gemd_plugin.errors import check_integer
from gemd_plugin.models.few_shot import FewShotModel

__all__ = ["LightningPrototypicalNetworks", "fast_adapt", "import_learn2learn"]  # noqa: F822 (made on first use)


def import_learn2learn(module: str = "learn2learn") -> ModuleType:
    """Import learn2learn, or raise an ImportError with the install line that works on this Python."""
    try:
        return import_module(module)
    except ImportError as error:
        # Its bundled C sources predate Python 3.11. The flag makes it generate them anew.
        flag = " --config-settings=--build-option=build_ext" if sys.version_info >= (3, 11) else ""
        raise ImportError(
            f"This needs learn2learn ({error}). With a C compiler present, install it by:\n"
            f"  pip install --no-deps learn2learn==0.2.0{flag} && pip install gym requests scipy tqdm"
        ) from error


def split_task(images: Tensor, labels: Tensor, shots: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """(support, its labels, query, its labels): the first `shots` images of each class are the support."""
    check_integer("shots", shots)
    if labels.ndim == 2 and len(labels) == len(images) == 1:  # from a DataLoader over the task set
        images, labels = images[0], labels[0]
    if labels.shape != (len(images),):
        raise ValueError(f"A task needs one label per image, not {list(labels.shape)} for {len(images)} images.")
    same = labels[:, None] == labels
    sizes = same.sum(1)
    if sizes.min() <= shots:
        raise ValueError(
            f"Class {labels[sizes.argmin()].item()} has {sizes.min().item()} images, which leaves no query after "
            f"shots={shots}. Sample shots + queries images per class: KShots(dataset, shots + queries)."
        )
    is_support = same.tril(-1).sum(1) < shots
    return images[is_support], labels[is_support], images[~is_support], labels[~is_support]


def fast_adapt(
    model: nn.Module,
    batch: Sequence[Tensor],
    shots: int | None = None,
    *,
    loss: Callable[[Tensor, Tensor], Tensor] = F.cross_entropy,
) -> tuple[Tensor, Tensor]:
    """Fit `model` on a task's support, and return its loss and accuracy (0 to 1) on the queries.

    Args:
        model: a `FewShotModel`, a head, or a MAML learner that wraps one.
        batch: `taskset.sample()`, split by `shots`; or a ready (support, labels, query, labels).
    """
    if len(batch) not in (2, 4):
        raise ValueError("batch must be (images, labels) or (support, support labels, query, query labels).")
    weights = next(iter([*model.parameters(), *model.buffers()]), batch[0])
    tensors = [torch.as_tensor(part).to(weights.device) for part in batch]
    if len(tensors) == 2:
        if shots is None:
            raise ValueError("Give shots, the number of support images per class in this batch.")
        tensors = list(split_task(tensors[0], tensors[1], shots))
    support, support_labels, query, query_labels = tensors
    fitted: Any = model
    fitted.fit_(support, support_labels)
    matches = query_labels[:, None] == fitted.classes_
    if not matches.any(1).all():
        raise ValueError("A query's label is not among the support's. Every class needs a support image.")
    logits, targets = model(query), matches.int().argmax(1)
    return loss(logits, targets), (logits.argmax(1) == targets).float().mean()


@cache
def _lightning_module() -> type:
    import_learn2learn()
    try:
        base: Any = import_module("learn2learn.algorithms.lightning").LightningPrototypicalNetworks
        import_module("pytorch_lightning")
    except (ImportError, AttributeError) as error:
        raise ImportError(f"learn2learn's Lightning modules need: pip install pytorch-lightning ({error})") from error

    class LightningPrototypicalNetworks(base):
        """learn2learn's module of this name, with `head=`. `features` is a backbone's name or a module.

        Unlike the original, it leaves the backbone in evaluation mode while validating and testing.
        """

        def __init__(
            self,
            features: str | nn.Module,
            loss: Any = None,
            *,
            head: Any = "protonet",
            image_size: int | None = None,
            **kwargs: Any,
        ) -> None:
            model = FewShotModel(features, head, image_size=image_size)
            super().__init__(model.backbone, loss, **kwargs)
            self.classifier = model.head

        def meta_learn(self, batch: Any, batch_idx: int, ways: int, shots: int, queries: int) -> tuple[Tensor, Tensor]:
            return fast_adapt(FewShotModel(self.features, self.classifier), batch, shots, loss=self.loss)

    # So that pickle, and with it spawned processes, find the class by name.
    LightningPrototypicalNetworks.__qualname__ = LightningPrototypicalNetworks.__name__
    return LightningPrototypicalNetworks


def __getattr__(name: str) -> Any:
    if name != "LightningPrototypicalNetworks":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _lightning_module()
