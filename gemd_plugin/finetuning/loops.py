"""The two training loops of fine-tuning: SGD on the model's layers, and TSA's training of adapters.

Both get a frozen model, and settings whose defaults are filled in. Both raise a `NonFiniteError` if they diverge.
"""

import math
import warnings
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import parametrize

from gemd_plugin.contract import Head, State
from gemd_plugin.errors import ModelWarning, NonFiniteError
from gemd_plugin.finetuning.settings import FineTuning
from gemd_plugin.finetuning.task_adapters import CentreTap, block_convolutions, ensure_alignment
from gemd_plugin.maths.moments import class_means
from gemd_plugin.maths.precision import full_precision

_TSA_SCALE = 10.0


class BackboneAndHead(Protocol):
    """What fine-tuning needs of a `FewShotModel`, which lies in a higher layer."""

    @property
    def backbone(self) -> nn.Module: ...

    @property
    def head(self) -> Head: ...

    def describe(self, images: Tensor) -> Tensor: ...


def train_layers(
    model: BackboneAndHead, images: Tensor, targets: Tensor, ways: int, settings: FineTuning
) -> State | None:
    """Run SGD on the cross-entropy of the head's logits, for the strategies "all" and "second_conv".

    If the head offers a state to start from, that state is trained too, and returned. Otherwise the head is fitted
    again at every step, on the whole support set, and the result is `None`.
    """
    assert settings.steps and settings.lr
    head = model.head
    parameters = _all_parameters(model) if settings.strategy == "all" else _second_convolutions(model.backbone)
    # This comes second, so that BatchNorm is in the same mode as during the steps.
    state = head.start(model.describe(images), targets, ways)
    batches = 1
    if state is not None:
        state = {name: value.detach().clone() for name, value in state.items()}
        parameters += [value for value in state.values() if value.is_floating_point()]
        batches = math.ceil(len(images) / (settings.batch_size or len(images)))
    optimizer = torch.optim.SGD(
        [parameter.requires_grad_() for parameter in parameters],
        lr=settings.lr,
        momentum=settings.momentum or 0.0,
        weight_decay=settings.weight_decay or 0.0,
    )

    # Sorting the images by their content makes batches and dropout independent of their labels and their order.
    order = images.flatten(1).square().sum(1, dtype=torch.float64).argsort(stable=True)
    generator = torch.Generator(images.device).manual_seed(0)
    for _ in range(settings.steps):
        shuffled = order[torch.randperm(len(order), generator=generator, device=images.device)]
        for batch in shuffled.tensor_split(batches):
            descriptions = model.describe(images[batch])
            fitted = head.fit(descriptions, targets[batch], ways) if state is None else state
            if settings.dropout:  # F.dropout takes no generator
                kept = torch.empty_like(descriptions).bernoulli_(1 - settings.dropout, generator=generator)
                descriptions = descriptions * kept / (1 - settings.dropout)
            _step(optimizer, F.cross_entropy(head.score(fitted, descriptions), targets[batch]), settings.strategy)
    return None if state is None else {name: value.detach() for name, value in state.items()}


def _all_parameters(model: BackboneAndHead) -> list[Tensor]:
    """Return every parameter, and let BatchNorm update its statistics. Dropout and the like stay off."""
    whole = nn.ModuleList([model.backbone, model.head])
    for module in whole.modules():
        module.training = isinstance(module, _BatchNorm)
    return list(whole.parameters())


def _second_convolutions(backbone: nn.Module) -> list[Tensor]:
    """Return the parameters of each block's second convolution. In a transformer or ConvNeXt, of its MLP's second."""
    layers = [module for name, module in backbone.named_modules() if f".{name}".endswith((".conv2", ".mlp.fc2"))]
    if not layers:
        raise ValueError(
            "The strategy second_conv trains the layers named conv2 or mlp.fc2, but the backbone has none. "
            "Use the strategy all or tsa."
        )
    return [parameter for layer in layers for parameter in layer.parameters()]


def train_adapters(model: BackboneAndHead, images: Tensor, targets: Tensor, ways: int, settings: FineTuning) -> None:
    """Run TSA: Adadelta on the cross-entropy of the logits 10 cos(an image's vector, its class's mean vector).

    Afterwards the adapters are merged into the backbone's kernels, and the alignment stays in the head.
    """
    assert settings.steps
    convolutions = block_convolutions(model.backbone)
    if not convolutions:
        message = "The backbone has no 3x3 convolutions to adapt, so tsa trains its alignment only."
        warnings.warn(message, ModelWarning, stacklevel=2)
    adapters = [CentreTap(convolution.weight) for convolution in convolutions]
    for convolution, adapter in zip(convolutions, adapters, strict=True):
        parametrize.register_parametrization(convolution, "weight", adapter)
    alignment = ensure_alignment(model.head).to(images.device, torch.promote_types(images.dtype, torch.float32))
    groups = [
        {"params": [adapter.weight for adapter in adapters], "lr": settings.lr},
        {"params": list(alignment.requires_grad_().parameters()), "lr": settings.alignment_lr},
    ]
    optimizer = torch.optim.Adadelta(groups, rho=0.9, eps=1e-6)

    for _ in range(settings.steps):
        vectors = model.head.vector(model.describe(images))
        with full_precision(images.device):
            cosines = F.normalize(vectors) @ F.normalize(class_means(vectors, targets, ways)).T
        _step(optimizer, F.cross_entropy(_TSA_SCALE * cosines, targets), settings.strategy)

    for convolution in convolutions:
        parametrize.remove_parametrizations(convolution, "weight")  # this keeps the sum of kernel and adapter


def _step(optimizer: torch.optim.Optimizer, loss: Tensor, strategy: str) -> None:
    if not loss.requires_grad:
        raise ValueError(
            f"This head passes no gradient, so the strategy {strategy} cannot train it. "
            "Use the strategy frozen, or another head."
        )
    if not loss.isfinite():
        raise NonFiniteError("The loss on the support set is not finite.")
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    torch.clear_autocast_cache()  # otherwise a caller's autocast would keep using its casts of the old weights
