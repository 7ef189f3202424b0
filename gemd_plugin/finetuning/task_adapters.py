"""TSA (Li et al. 2022): adapters beside a backbone's convolutions, and an alignment of its maps."""

from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gemd_plugin.contract import Head, Maps


class CentreTap(nn.Module):
    """A 1x1 convolution in parallel with a 3x3 one, which is the same as adding to the kernel's centre."""

    def __init__(self, kernel: Tensor) -> None:
        super().__init__()
        identity = torch.eye(*kernel.shape[:2], dtype=kernel.dtype, device=kernel.device)
        self.weight = nn.Parameter(1e-4 * identity[:, :, None, None])

    def forward(self, kernel: Tensor) -> Tensor:
        return kernel + F.pad(self.weight, [1] * 4)


class Alignment(nn.Module):
    """x -> Wx at every position of each stage's maps, from W = I. It commutes with average pooling."""

    def __init__(self, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.matrices = nn.ParameterList(torch.eye(width, device="cpu") for width in widths)

    def forward(self, maps: Maps) -> Maps:
        stages = [maps] if isinstance(maps, Tensor) else maps
        moved = [F.conv2d(x, w.to(x)[:, :, None, None]) for x, w in zip(stages, self.matrices, strict=True)]
        return moved[0] if isinstance(maps, Tensor) else moved


def block_convolutions(backbone: nn.Module) -> list[nn.Conv2d]:
    """The 3x3 convolutions, except the stem's."""
    return [
        module
        for name, module in getattr(backbone, "network", backbone).named_modules()
        if isinstance(module, nn.Conv2d)
        and module.kernel_size == (3, 3)
        and not name.startswith(("conv1", "conv_stem", "stem"))
    ]


def has_alignment(head: Head) -> bool:
    return isinstance(next(head.reduction.children(), None), Alignment)


def own_reduction(head: Head) -> nn.Module:
    """The head's reduction without the alignment that may stand ahead of it."""
    return list(head.reduction.children())[1] if has_alignment(head) else head.reduction


def aligned(head: Head) -> nn.Module:
    """The alignment ahead of the head's reduction, which is put there if it is missing."""
    if not has_alignment(head):
        widths = head.in_channels if isinstance(head.in_channels, tuple) else (head.in_channels,)
        like = next(chain(head.reduction.parameters(), head.reduction.buffers()), torch.zeros(0, device="cpu"))
        head.reduction = nn.Sequential(Alignment(widths).to(like), head.reduction)
    return next(head.reduction.children())
