"""The 1x1 convolution that narrows maps before a quadratic descriptor."""

import math
from collections.abc import Callable
from typing import Any, Literal, cast, get_args

import torch
from torch import Tensor, nn

from gemd_plugin.errors import check_choice, check_integer
from gemd_plugin.heads.options import warn_unread
from gemd_plugin.maths.moments import one_hot

ReductionKind = Literal["orthogonal", "groups", "conv_bn", "conv_bn_relu"]
MAX_TRAINED_DIM = 4096
"""At this width one image's covariance root takes 34 MB."""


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


class Convolution(nn.Sequential):
    """The papers' reduction. Like a backbone, it computes in its weights' dtype, which `.half()` may have changed."""

    def forward(self, maps: Tensor) -> Tensor:
        return super().forward(maps.to(cast(Tensor, self[0].weight).dtype)).to(maps.dtype)


def make_reduction(in_channels: int, dim: int | None, kind: ReductionKind = "orthogonal") -> nn.Module:
    """A `Projection` for a frozen backbone, which never widens; or the papers' convolution, to be trained."""
    check_choice("reduction", kind, get_args(ReductionKind))
    if dim is None:
        return nn.Identity()
    check_integer("dim", dim)
    if kind in ("orthogonal", "groups"):
        return Projection(in_channels, dim, groups=kind == "groups") if dim < in_channels else nn.Identity()
    check_integer("dim", dim, 1, MAX_TRAINED_DIM)
    convolution = nn.Conv2d(in_channels, dim, 1, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
    return Convolution(convolution, nn.BatchNorm2d(dim), *([nn.ReLU()] if kind == "conv_bn_relu" else []))


def reduction_for(head: Callable[..., Any], in_channels: int, dim: int | None, kind: ReductionKind) -> nn.Module:
    """`make_reduction` for a head's function, with a warning where its `dim` or `reduction` has no effect."""
    reduction = make_reduction(in_channels, dim, kind)
    if dim is None and kind != "conv_bn_relu":  # older checkpoints hold that pair, which their users never chose
        warn_unread(head, "with dim=None", reduction=kind)
    elif isinstance(reduction, nn.Identity) and (dim or 0) > in_channels:
        warn_unread(head, f"on maps of only {in_channels} channels", dim=dim)
    return reduction
