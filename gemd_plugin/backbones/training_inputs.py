"""Noticing that a backbone was trained on tensors that the user prepared, in a way that we do not know."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn


@dataclass
class TrainingInputs:
    """The image sizes that a backbone saw in training. Clones of a model share this record, as they share weights."""

    stored_sizes: set[int] = field(default_factory=set)
    _sizes: set[int] = field(default_factory=set)
    _weights_before: Tensor | None = None

    def note(self, backbone: nn.Module, size: int) -> None:
        """Record a pass in training mode with gradients."""
        if not self._sizes:
            self._weights_before = _sum_of_weights(backbone)
        self._sizes.add(size)

    def sizes(self, backbone: nn.Module) -> set[int]:
        """The sizes from its checkpoint, and those of the noted passes if training has really followed them."""
        if self._weights_before is None:
            return self.stored_sizes
        trainable = [weight for weight in backbone.parameters() if weight.requires_grad]
        has_gradients = any(weight.is_leaf and weight.grad is not None for weight in trainable)
        has_changed = _sum_of_weights(backbone).item() != self._weights_before.item()
        only_head_trains = not trainable
        return (
            self.stored_sizes | self._sizes if has_gradients or has_changed or only_head_trains else self.stored_sizes
        )


def _sum_of_weights(backbone: nn.Module) -> Tensor:
    return torch.as_tensor(sum(weight.detach().float().abs().sum() for weight in backbone.parameters()))
