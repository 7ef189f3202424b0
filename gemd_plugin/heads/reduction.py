"""The 1x1 convolution that narrows maps before a quadratic descriptor."""

import math
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from gemd_plugin.errors import check_choice, check_integer
from gemd_plugin.maths.moments import one_hot

ReductionKind = Literal["orthogonal", "groups", "conv_bn", "conv_bn_relu"]


def _random_basis(in_channels: int, dim: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(in_channels, dim, generator=generator, dtype=torch.float64, device="cpu")
    basis, triangle = torch.linalg.qr(noise)
    return (basis * triangle.diagonal().sign()).T  # QR's signs differ between LAPACK builds


def _group_basis(in_channels: int, dim: int) -> Tensor:
    groups = torch.arange(in_channels, device="cpu") % dim
    return nn.functional.normalize(one_hot(groups, dim, groups.double()))


class Projection(nn.Module):
    """A fixed semi-orthogonal map that needs no training, scaled to keep norms on average.

    It is random, or with `groups` it sums every dim-th channel. Sums keep features non-negative and on one
    level, which distances between channels rely on.
    """

    weight: Tensor

    def __init__(self, in_channels: int, dim: int, *, groups: bool = False) -> None:
        super().__init__()
        basis = (_group_basis if groups else _random_basis)(in_channels, dim)
        self.register_buffer("weight", (basis * math.sqrt(in_channels / dim)).float().contiguous())

    def forward(self, maps: Tensor) -> Tensor:
        """[N, C, H, W] to [N, dim, H, W], channels last. Neither memory layout is copied first."""
        weight, features = self.weight.to(maps).T, maps.flatten(2).mT
        reduced = features @ weight if features.is_contiguous() else features.bmm(weight.expand(len(maps), -1, -1))
        return reduced.mT.unflatten(2, maps.shape[2:])


def make_reduction(in_channels: int, dim: int | None, kind: ReductionKind = "orthogonal") -> nn.Module:
    """A `Projection` for a frozen backbone, which never widens; or the papers' convolution, to be trained."""
    check_choice("reduction", kind, get_args(ReductionKind))
    if dim is None:
        return nn.Identity()
    check_integer("dim", dim)
    if kind in ("orthogonal", "groups"):
        return Projection(in_channels, dim, groups=kind == "groups") if dim < in_channels else nn.Identity()
    convolution = nn.Conv2d(in_channels, dim, 1, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
    return nn.Sequential(convolution, nn.BatchNorm2d(dim), *([nn.ReLU()] if kind == "conv_bn_relu" else []))
