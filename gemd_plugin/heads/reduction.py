"""The 1x1 convolution that narrows maps before a quadratic descriptor."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

from gemd_plugin.errors import check_choice, check_integer

ReductionKind = Literal["orthogonal", "conv_bn", "conv_bn_relu"]


class Projection(nn.Module):
    """A fixed semi-orthogonal map, scaled to keep norms on average. It needs no training."""

    weight: Tensor

    def __init__(self, in_channels: int, dim: int) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(in_channels, dim, generator=generator, dtype=torch.float64, device="cpu")
        basis, triangle = torch.linalg.qr(noise)
        basis = basis * triangle.diagonal().sign()  # QR's signs differ between LAPACK builds
        self.register_buffer("weight", (basis.T * math.sqrt(in_channels / dim)).float().contiguous())

    def forward(self, maps: Tensor) -> Tensor:
        """[N, C, H, W] to [N, dim, H, W], channels last. Neither memory layout is copied first."""
        weight, features = self.weight.to(maps).T, maps.flatten(2).mT
        reduced = (
            features @ weight if features.is_contiguous() else features.bmm(weight.expand(len(maps), -1, -1))
        )
        return reduced.mT.unflatten(2, maps.shape[2:])


def make_reduction(in_channels: int, dim: int | None, kind: ReductionKind = "orthogonal") -> nn.Module:
    """ "orthogonal" suits a frozen backbone and never widens; the others are to be trained, as in the papers."""
    check_choice("reduction", kind, ("orthogonal", "conv_bn", "conv_bn_relu"))
    if dim is None:
        return nn.Identity()
    check_integer("dim", dim)
    if kind == "orthogonal":
        return Projection(in_channels, dim) if dim < in_channels else nn.Identity()
    convolution = nn.Conv2d(in_channels, dim, 1, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
    return nn.Sequential(convolution, nn.BatchNorm2d(dim), *([nn.ReLU()] if kind == "conv_bn_relu" else []))
