"""`head=` for learn2learn scripts: `fast_adapt` on its task batches, and its Lightning modules."""

import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from importlib import import_module
from itertools import chain
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gemd_plugin.contract import Head, Maps, learning
from gemd_plugin.errors import check_integer
from gemd_plugin.finetuning.task_adapters import aligned

_LIGHTNING = ("LightningANIL", "LightningMAML", "LightningMetaOptNet", "LightningPrototypicalNetworks")
__all__ = [*_LIGHTNING, "adaptable", "fast_adapt", "import_learn2learn"]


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
    adaptation_steps: int = 0,
    features: Callable[[Tensor], Maps] | None = None,
) -> tuple[Tensor, Tensor]:
    """Fit `model` on a task's support, and return its loss and accuracy (0 to 1) on the queries.

    Args:
        model: a `FewShotModel`, a head, or a clone of learn2learn's `MAML` around either.
        batch: `taskset.sample()`, split by `shots`; or a ready (support, labels, query, labels).
        adaptation_steps: MAML's inner steps. Each fits the head and descends its loss on the support.
        features: for ANIL, turns the images into maps once, outside the inner steps. `model` is then a head.
    """
    check_integer("adaptation_steps", adaptation_steps, 0)
    if not hasattr(model, "fit_"):
        raise ValueError(f'{type(model).__name__} has no head to fit. Wrap it: FewShotModel(network, head="gemd_t").')
    if adaptation_steps and not hasattr(model, "adapt"):
        raise ValueError("adaptation_steps needs a learner: l2l.algorithms.MAML(model, lr).clone().")
    if adaptation_steps and next(model.parameters(), None) is None:
        raise ValueError("This head has no weights for adaptation_steps to adapt. Wrap adaptable(head) in MAML.")
    learner: Any = model
    with learning() if adaptation_steps else nullcontext():
        support, labels, query, query_labels = _task(batch, shots, _device(model, features))
        if adaptation_steps:  # under inference_mode, the batch cannot join a graph
            support, labels = support.clone(), labels.clone()
        inputs = support if features is None else features(support)
        for _ in range(adaptation_steps):
            learner.fit_(inputs, labels)
            error = loss(learner(inputs), _targets(labels, learner.classes_))
            learner.adapt(error, allow_unused=True, allow_nograd=True)
    learner.fit_(inputs, labels)
    logits, targets = learner(query if features is None else features(query)), _targets(query_labels, learner.classes_)
    return loss(logits, targets), (logits.argmax(1) == targets).float().mean()


def adaptable(head: Head) -> Head:
    """`head` with a linear map of its maps ahead of it, which starts as the identity: ANIL's inner loop adapts that."""
    aligned(head)
    return head


def _device(model: nn.Module, features: object) -> torch.device | None:
    owners = [owner for owner in (getattr(features, "__self__", features), model) if isinstance(owner, nn.Module)]
    return next((tensor.device for owner in owners for tensor in chain(owner.parameters(), owner.buffers())), None)


def _task(batch: Sequence[Tensor], shots: int | None, device: torch.device | None) -> Sequence[Tensor]:
    if len(batch) not in (2, 4):
        raise ValueError("batch must be (images, labels) or (support, support labels, query, query labels).")
    device = device or torch.as_tensor(batch[0]).device
    tensors = [torch.as_tensor(part).to(device) for part in batch]
    if len(tensors) == 4:
        return tensors
    if shots is None:
        raise ValueError("Give shots, the number of support images per class in this batch.")
    return split_task(tensors[0], tensors[1], shots)


def _targets(labels: Tensor, classes: Tensor) -> Tensor:
    matches = labels[:, None] == classes
    if not matches.any(1).all():
        raise ValueError("A query's label is not among the support's. Every class needs a support image.")
    return matches.int().argmax(1)


def __getattr__(name: str) -> Any:
    """The Lightning modules extend learn2learn's, so they are imported on first use."""
    if name not in _LIGHTNING:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import_learn2learn()
    try:
        import_module("pytorch_lightning")
    except ImportError as error:
        raise ImportError(f"learn2learn's Lightning modules need: pip install pytorch-lightning ({error})") from error
    return getattr(import_module("gemd_plugin.adapters.learn2learn_lightning"), name)
