"""The 1x1 convolution that reduces the number of channels, since a covariance grows with its square."""

import math
from collections.abc import Callable
from typing import Any, Literal, cast, get_args

import torch
from torch import Tensor, nn

from gemd_plugin.errors import check_choice, check_integer
from gemd_plugin.heads.options import warn_unread
from gemd_plugin.maths.moments import local_features, one_hot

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
    """A fixed reduction that needs no training. Its rows are orthogonal, and scaled to keep norms on average.

    The rows are random. With `groups`, output j is instead the sum of the channels j, j + dim, j + 2 dim and so on.
    Such sums stay non-negative and of similar size, which DeepBDC's distances between channels need.
    """

    weight: Tensor

    def __init__(self, in_channels: int, dim: int, *, groups: bool = False) -> None:
        super().__init__()
        basis = _group_basis(in_channels, dim) if groups else _random_basis(in_channels, dim)
        self.register_buffer("weight", (basis * math.sqrt(in_channels / dim)).float().contiguous())

    def forward(self, maps: Tensor) -> Tensor:
        """Reduce maps [N, C, H, W] to [N, dim, H, W]. The result has its channels last in memory."""
        weight = self.weight.to(maps).T
        features = local_features(maps)
        # Unlike `@`, `bmm` does not copy maps that have their channels first in memory.
        reduced = features @ weight if features.is_contiguous() else features.bmm(weight.expand(len(maps), -1, -1))
        return reduced.mT.unflatten(2, maps.shape[2:])


class _Pointwise(nn.Conv2d):
    """A 1x1 convolution. On CUDA it is a matrix product, because cuDNN would round to TF32 even inside a head."""

    def forward(self, maps: Tensor) -> Tensor:
        if not maps.is_cuda:
            return super().forward(maps)
        return nn.functional.linear(maps.movedim(1, -1), self.weight.flatten(1)).movedim(-1, 1)


class Convolution(nn.Sequential):
    """The papers' trained reduction. Like a backbone, it computes in the dtype of its weights, even after `.half()`."""

    def forward(self, maps: Tensor) -> Tensor:
        return super().forward(maps.to(cast(Tensor, self[0].weight).dtype)).to(maps.dtype)


def make_reduction(in_channels: int, dim: int | None, kind: ReductionKind = "orthogonal") -> nn.Module:
    """Make the reduction to `dim` channels. A fixed `Projection` is left out if the maps are no wider than `dim`."""
    check_choice("reduction", kind, get_args(ReductionKind))
    if dim is None:
        return nn.Identity()
    check_integer("dim", dim)
    if kind in ("orthogonal", "groups"):
        return Projection(in_channels, dim, groups=kind == "groups") if dim < in_channels else nn.Identity()
    check_integer("dim", dim, 1, MAX_TRAINED_DIM)
    convolution = _Pointwise(in_channels, dim, 1, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
    layers = [convolution, nn.BatchNorm2d(dim)]
    if kind == "conv_bn_relu":
        layers.append(nn.ReLU())
    return Convolution(*layers)


def reduction_for(head: Callable[..., Any], in_channels: int, dim: int | None, kind: ReductionKind) -> nn.Module:
    """Call `make_reduction` for the head's function `head`, and warn if its `dim` or `reduction` has no effect."""
    reduction = make_reduction(in_channels, dim, kind)
    if dim is None:
        if kind != "conv_bn_relu":  # older checkpoints store this pair of options, although no user chose it
            warn_unread(head, "with dim=None", reduction=kind)
    elif isinstance(reduction, nn.Identity) and dim > in_channels:
        warn_unread(head, f"on maps of only {in_channels} channels", dim=dim)
    return reduction
