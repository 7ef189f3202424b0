"""The checks of what a head is given: maps, descriptions and labels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gemd_plugin.errors import NonFiniteError

MAX_SUPPORT = 20_000
"""Several classifiers hold a Gram matrix of the support, which takes 1.6 GB at this size."""


def checked_maps(maps: object, width: int | None) -> Tensor:
    """Return maps [N, width, H, W] in float32, or in float64 if they are in float64. `None` allows any width."""
    if not isinstance(maps, Tensor) or not maps.is_floating_point():
        found = maps.dtype if isinstance(maps, Tensor) else type(maps).__name__
        raise ValueError(f"Feature maps must be a floating-point tensor, not {found}.")
    if maps.ndim != 4 or 0 in maps.shape or width not in (None, maps.shape[1]):
        raise ValueError(
            f"Feature maps must have shape [N, {width or 'C'}, H, W] (in_channels={width}) and not be empty; "
            f"got {list(maps.shape)}. For flat features, pass features[:, :, None, None]."
        )
    return maps if maps.dtype == torch.float64 else maps.float()


def check_finite(*tensors: Tensor) -> None:
    if torch.compiler.is_compiling():  # a traced graph cannot raise
        return
    if not all(tensor.detach().sum().isfinite() for tensor in tensors):  # a sum needs no mask as large as the tensor
        raise NonFiniteError(
            "The feature maps hold NaN, infinite or overflowing values. Check the images' scale and the backbone's "
            "weights; if training diverged, lower the learning rate."
        )


def check_same_width(descriptions: Tensor, support_shape: Sequence[int], role: str) -> None:
    """Require descriptions that can be compared with the support's. Only their last dimension must match."""
    if tuple(descriptions.shape[-1:]) != tuple(support_shape[-1:]):
        raise ValueError(
            f"The {role}' descriptions {tuple(descriptions.shape[1:])} do not match the support's "
            f"{tuple(support_shape)}. Give both the same image size."
        )


def check_support_size(count: int) -> None:
    if count > MAX_SUPPORT:
        raise ValueError(f"A support set holds at most {MAX_SUPPORT:,} images, not {count:,}. Use fewer per class.")


def encode_labels(labels: Tensor | Sequence[int], count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the sorted distinct labels [ways], and the targets [count]: each label's index among those."""
    try:
        labels = torch.as_tensor(labels, device=device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"labels must be integers, one per support image: {error}") from error
    if labels.shape != (count,):
        raise ValueError(f"labels must have shape [{count}], one per support image, not {list(labels.shape)}.")
    if labels.is_floating_point() or labels.is_complex():
        raise ValueError(f"labels must be integers, not {labels.dtype}. Convert them with labels.long().")
    check_support_size(count)
    classes, targets = torch.unique(labels.long(), sorted=True, return_inverse=True)
    return classes, targets
