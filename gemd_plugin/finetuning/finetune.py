"""Fine-tuning a model on one episode's support set: train it, freeze it, and fit its head."""

import warnings
from collections.abc import Sequence

from torch import Tensor

from gemd_plugin.contract import Head, State, encode_labels
from gemd_plugin.errors import GemdError, ModelWarning, NonFiniteError
from gemd_plugin.finetuning.loops import BackboneAndHead, train_adapters, train_layers
from gemd_plugin.finetuning.settings import FineTuning

_LEAST_RECALL = 0.75


def finetune_(
    model: BackboneAndHead,
    images: Tensor,
    labels: Tensor | Sequence[int],
    settings: FineTuning,
    unlabelled: Tensor | None = None,
) -> None:
    """Train `model` in place on a support set, and leave it fitted and frozen.

    Args:
        images: The support images, [N, 3, H, W].
        labels: Any integers, [N].
        unlabelled: Further images [M, 3, H, W]. Only the head's final fit uses them.

    Raises:
        GemdError: If the training diverges.
    """
    head = model.head
    settings = settings.for_head(head)
    _freeze(model)
    images = images.detach().clone()  # autograd cannot use a tensor that was made in inference mode
    classes, targets = encode_labels(labels, len(images), images.device)
    head.check_support(len(images), len(classes))

    state = None
    try:
        if settings.strategy == "tsa":
            train_adapters(model, images, targets, len(classes), settings)
        elif settings.strategy != "frozen":
            state = train_layers(model, images, targets, len(classes), settings)
        _freeze(model)
        support = model.describe(images)
    except NonFiniteError as error:
        if settings.lr is None or not images.isfinite().all():  # then training is not the cause
            raise
        lower = f"{settings.strategy}:lr={settings.lr / 10:g}"
        raise GemdError(
            f"Fine-tuning diverged at the learning rate {settings.lr:g}. Lower it, as in {lower}."
        ) from error

    if unlabelled is not None:  # the trained state has not seen these images, so the head is fitted again
        head.fit_described_(support, classes[targets], unlabelled=model.describe(unlabelled.detach().clone()))
        return
    if state is not None:
        state = _refitted_if_collapsed(head, state, support, targets)
    head.fit_described_(support, classes[targets], state)


def _freeze(model: BackboneAndHead) -> None:
    for module in (model.backbone, model.head):
        module.eval().requires_grad_(False).zero_grad()


def _refitted_if_collapsed(head: Head, trained: State, support: Tensor, targets: Tensor) -> State:
    """Return the trained state, unless it gets much of the support set wrong and a new fit does better.

    With unequal shots, a few small steps from zero learn little but the sizes of the classes. The large classes then
    take even the support images of the small ones.
    """
    shots = targets.bincount()
    if shots.min() == shots.max():
        return trained

    def mean_recall(state: State) -> Tensor:
        correct = head.score(state, support).argmax(1) == targets
        return (correct.float() / shots[targets]).sum() / len(shots)

    trained_recall = mean_recall(trained)
    if trained_recall > _LEAST_RECALL:
        return trained
    refitted = head.fit(support, targets, len(shots))
    if mean_recall(refitted) <= trained_recall:
        return trained
    warnings.warn(
        "Fine-tuning left the classifier wrong on much of the support set, so the head was fitted again on the "
        "fine-tuned backbone. To train the classifier too, give more steps or a higher lr.",
        ModelWarning,
        stacklevel=2,
    )
    return refitted
