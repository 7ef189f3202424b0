"""Fine-tuning a model on one episode's support set."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Literal, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import parametrize

from gemd_plugin.contract import Head, State, encode_labels
from gemd_plugin.errors import (
    GemdError,
    ModelWarning,
    NonFiniteError,
    check_choice,
    check_integer,
    check_number,
    unknown,
)
from gemd_plugin.finetuning.task_adapters import CentreTap, aligned, block_convolutions
from gemd_plugin.maths.moments import class_means
from gemd_plugin.maths.precision import full_precision
from gemd_plugin.specs import parse_spec

STRATEGIES = ("frozen", "all", "second_conv", "tsa")
MAX_STEPS = 100_000
_TSA_SCALE = 10.0
_LEAST_RECALL = 0.75
_SGD_ONLY = ("momentum", "weight_decay", "batch_size", "dropout")


class Tunable(Protocol):
    """What fine-tuning needs of a model."""

    @property
    def backbone(self) -> nn.Module: ...

    @property
    def head(self) -> Head: ...

    def describe(self, images: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class FineTuning:
    """What to train on a support set, and how. A setting left as `None` takes the value that the head declares.

    Attributes:
        strategy: "frozen" fits the head alone. "all" trains every layer, and BatchNorm's statistics.
            "second_conv" is GEMD's: each block's second convolution, with BatchNorm frozen. "tsa" trains
            task-specific adapters and a pre-classifier alignment (Li et al. 2022), and then fits the head.
        steps: passes over the support set.
        batch_size: images in one update; linear classifiers take the whole support set by default.
        dropout: on the descriptions.
        alignment_lr: for TSA's alignment; twice `lr` by default.
    """

    strategy: Literal["frozen", "all", "second_conv", "tsa"] = "second_conv"
    steps: int | None = None
    lr: float | None = None
    momentum: float | None = None
    weight_decay: float | None = None
    batch_size: int | None = None
    dropout: float | None = None
    alignment_lr: float | None = None

    def __post_init__(self) -> None:
        check_choice("fine-tuning strategy", self.strategy, STRATEGIES)
        given = {name: value for name, value in vars(self).items() if value is not None and name != "strategy"}
        idle = {"frozen": given, "tsa": _SGD_ONLY}.get(self.strategy, ("alignment_lr",))
        for name, value in given.items():
            if name in idle:
                raise ValueError(f"The fine-tuning strategy {self.strategy} has no use for {name}. Remove it.")
            if name in ("steps", "batch_size"):
                check_integer(name, value, high=MAX_STEPS if name == "steps" else math.inf)
            elif name in ("momentum", "dropout"):
                check_number(name, value, zero=True, below=1)
            else:
                check_number(name, value, zero=name != "lr")

    def for_head(self, head: Head) -> FineTuning:
        """These settings with their defaults: TSA's own, or those that the head declares."""
        defaults: dict[str, Any] = {"momentum": 0.9, "weight_decay": 1e-4} | asdict(head.abilities.finetuning)
        if self.strategy == "frozen":
            return self
        if self.strategy == "tsa":
            defaults = {"steps": 40, "lr": 0.5, "alignment_lr": 2 * (self.lr or 0.5)}
        return replace(self, **{name: value for name, value in defaults.items() if getattr(self, name) is None})


def parse_finetuning(spec: str | FineTuning | None) -> FineTuning | None:
    """Read a spec such as "second_conv:steps=20,lr=0.01". `None` stays `None`."""
    if spec is None or isinstance(spec, FineTuning):
        return spec
    if not isinstance(spec, str):
        raise ValueError(f"finetune must be one of {', '.join(STRATEGIES)}, or a FineTuning, not {spec!r}.")
    strategy, options = parse_spec(spec)
    known = [setting.name for setting in fields(FineTuning)][1:]
    for name in options:
        if name not in known:
            raise unknown("fine-tuning option", name, known)
    return FineTuning(strategy.replace("-", "_"), **options)  # type: ignore[arg-type]


def finetune_(
    model: Tunable,
    images: Tensor,
    labels: Tensor | Sequence[int],
    settings: FineTuning,
    unlabelled: Tensor | None = None,
) -> None:
    """Train `model` itself on images [N, 3, H, W] with any integer labels [N], and leave it fitted and frozen."""
    settings, head = settings.for_head(model.head), model.head
    _freeze(model)
    images = images.detach().clone()
    classes, targets = encode_labels(labels, len(images), images.device)
    head.check_support(len(images), len(classes))
    support = model.describe(images) if settings.strategy == "frozen" else None
    state = None
    if support is None:
        try:
            train = _adapt if settings.strategy == "tsa" else _descend
            state = train(model, images, targets, len(classes), settings)
            _freeze(model)
            support = model.describe(images)
        except NonFiniteError as error:
            if not images.isfinite().all():
                raise
            raise _diverged(settings) from error
    if unlabelled is not None:  # a trained state knows nothing of the pool
        head.fit_described_(support, classes[targets], unlabelled=model.describe(unlabelled.detach().clone()))
    else:
        head.fit_described_(support, classes[targets], state and _unless_collapsed(head, state, support, targets))


def _unless_collapsed(head: Head, trained: State, support: Tensor, targets: Tensor) -> State:
    """The trained state, or the head's own fit if the large classes have swallowed the small ones' support.

    A few small steps from zero learn little but the class sizes.
    """
    shots = targets.bincount()

    def recall(state: State) -> Tensor:
        return ((head.score(state, support).argmax(1) == targets) / shots[targets]).sum() / len(shots)

    if shots.min() == shots.max() or (kept := recall(trained)) > _LEAST_RECALL:
        return trained
    refitted = head.fit(support, targets, len(shots))
    if recall(refitted) <= kept:
        return trained
    warnings.warn(
        "Fine-tuning left the classifier wrong on much of its own support, so the head was fitted afresh on the "
        "tuned backbone. More steps or a higher lr would train it.",
        ModelWarning,
        stacklevel=2,
    )
    return refitted


def _freeze(model: Tunable) -> None:
    for module in (model.backbone, model.head):
        module.eval().requires_grad_(False).zero_grad()


def _descend(model: Tunable, images: Tensor, targets: Tensor, ways: int, settings: Any) -> State | None:
    """SGD on the head's own cross-entropy. Its state trains too, unless it must be refitted at every step."""
    head = model.head
    trained: list[Tensor] = [*_unfreeze(model, settings.strategy)]
    descriptions = model.describe(images)  # BatchNorm is in its training mode by now, so the start suits the steps
    start = head.start(descriptions, targets, ways)
    state = None if start is None else {name: value.detach().clone() for name, value in start.items()}
    trained += [value for value in (state or {}).values() if value.is_floating_point()]
    optimizer = torch.optim.SGD(
        [tensor.requires_grad_() for tensor in trained],
        lr=settings.lr,
        momentum=settings.momentum,
        weight_decay=settings.weight_decay,
    )
    # Batches and dropout follow the images' content, so that neither labels nor listing order matter.
    order = images.flatten(1).square().sum(1, dtype=torch.float64).argsort(stable=True)
    batches = 1 if state is None else -(-len(images) // (settings.batch_size or len(images)))
    generator = torch.Generator(images.device).manual_seed(0)
    for _ in range(settings.steps):
        shuffled = order[torch.randperm(len(order), generator=generator, device=images.device)]
        for batch in shuffled.tensor_split(batches):
            descriptions = model.describe(images[batch])
            fitted = head.fit(descriptions, targets[batch], ways) if state is None else state
            if settings.dropout:
                kept = torch.empty_like(descriptions).bernoulli_(1 - settings.dropout, generator=generator)
                descriptions = descriptions * kept / (1 - settings.dropout)
            _update(optimizer, F.cross_entropy(head.score(fitted, descriptions), targets[batch]), settings)
    return None if state is None else {name: value.detach() for name, value in state.items()}


def _unfreeze(model: Tunable, strategy: str) -> list[nn.Parameter]:
    if strategy == "all":
        parts = nn.ModuleList([model.backbone, model.head])
        for module in parts.modules():
            module.training = isinstance(module, _BatchNorm)
        return list(parts.parameters())
    # In a transformer or ConvNeXt block, the second layer of the MLP stands in for it.
    second = [m for name, m in model.backbone.named_modules() if f".{name}".endswith((".conv2", ".mlp.fc2"))]
    if not second:
        raise ValueError("The backbone's blocks have no conv2 or mlp.fc2 for second_conv to train. Use all or tsa.")
    return [parameter for module in second for parameter in module.parameters()]


def _adapt(model: Tunable, images: Tensor, targets: Tensor, ways: int, settings: Any) -> None:
    """TSA: Adadelta on the cross-entropy of 10 cos(image, class mean), over the head's descriptor vectors."""
    convolutions = block_convolutions(model.backbone)
    if not convolutions:
        warnings.warn(
            "The backbone has no 3x3 convolutions to adapt, so tsa trains its alignment only.",
            ModelWarning,
            stacklevel=2,
        )
    taps = [CentreTap(convolution.weight) for convolution in convolutions]
    for convolution, tap in zip(convolutions, taps, strict=True):
        parametrize.register_parametrization(convolution, "weight", tap)
    alignment = aligned(model.head).to(images.device, torch.promote_types(images.dtype, torch.float32))
    groups = [
        {"params": [tap.weight for tap in taps], "lr": settings.lr},
        {"params": list(alignment.requires_grad_().parameters()), "lr": settings.alignment_lr},
    ]
    optimizer = torch.optim.Adadelta(groups, rho=0.9, eps=1e-6)
    for _ in range(settings.steps):
        vectors = model.head.vector(model.describe(images))
        with full_precision(images.device):
            cosines = F.normalize(vectors) @ F.normalize(class_means(vectors, targets, ways)).T
        _update(optimizer, F.cross_entropy(_TSA_SCALE * cosines, targets), settings)
    for convolution in convolutions:
        parametrize.remove_parametrizations(convolution, "weight")  # which adds the adapter into the kernel


def _update(optimizer: torch.optim.Optimizer, loss: Tensor, settings: FineTuning) -> None:
    if not loss.requires_grad:
        raise ValueError(f"This head's scores have no gradient, so {settings.strategy} cannot train it.")
    if not loss.isfinite():
        raise _diverged(settings)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    torch.clear_autocast_cache()  # or a caller's autocast would keep using its casts of the old weights


def _diverged(settings: FineTuning) -> GemdError:
    lower = f"{settings.strategy}:lr={(settings.lr or 0) / 10:g}"
    return GemdError(f"Fine-tuning diverged at the learning rate {settings.lr:g}. Lower it, as in {lower}.")
