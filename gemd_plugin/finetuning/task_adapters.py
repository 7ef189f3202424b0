"""The layers that task-specific adaptation (TSA; Li et al., 2022) adds to a model.

An adapter stands beside each 3x3 convolution of the backbone. The alignment stands before the head's reduction:
`head.reduction` then becomes `Sequential(alignment, reduction)`.
"""

from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gemd_plugin.contract import Head, Maps


class CentreTap(nn.Module):
    """An adapter: a 1x1 convolution in parallel with a 3x3 one. That is the same as adding to the kernel's centre."""

    def __init__(self, kernel: Tensor) -> None:
        super().__init__()
        identity = torch.eye(*kernel.shape[:2], dtype=kernel.dtype, device=kernel.device)
        self.weight = nn.Parameter(1e-4 * identity[:, :, None, None])

    def forward(self, kernel: Tensor) -> Tensor:
        return kernel + F.pad(self.weight, [1] * 4)


class Alignment(nn.Module):
    """Multiplies the features at every position by a square matrix, which starts as the identity.

    Each stage has one matrix. The paper aligns pooled features, which gives the same after average pooling.
    """

    def __init__(self, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.matrices = nn.ParameterList(torch.eye(width, device="cpu") for width in widths)

    def forward(self, maps: Maps) -> Maps:
        stages = [maps] if isinstance(maps, Tensor) else maps
        outputs = [
            F.conv2d(stage, matrix.to(stage)[:, :, None, None])
            for stage, matrix in zip(stages, self.matrices, strict=True)
        ]
        return outputs[0] if isinstance(maps, Tensor) else outputs


def block_convolutions(backbone: nn.Module) -> list[nn.Conv2d]:
    """List the 3x3 convolutions that get an adapter: all but those of the stem."""
    return [
        module
        for name, module in getattr(backbone, "network", backbone).named_modules()
        if isinstance(module, nn.Conv2d)
        and module.kernel_size == (3, 3)
        and not name.startswith(("conv1", "conv_stem", "stem"))
    ]


def has_alignment(head: Head) -> bool:
    return isinstance(next(head.reduction.children(), None), Alignment)


def reduction_without_alignment(head: Head) -> nn.Module:
    """Return the head's reduction without the alignment, if there is one."""
    return list(head.reduction.children())[1] if has_alignment(head) else head.reduction


def ensure_alignment(head: Head) -> nn.Module:
    """Return the head's alignment. If the head has none, add one first."""
    if not has_alignment(head):
        widths = head.in_channels if isinstance(head.in_channels, tuple) else (head.in_channels,)
        weights = chain(head.reduction.parameters(), head.reduction.buffers())
        like = next(weights, torch.zeros(0, device="cpu"))  # gives the device and the dtype
        head.reduction = nn.Sequential(Alignment(widths).to(like), head.reduction)
    return next(head.reduction.children())
