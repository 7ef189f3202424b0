"""GEMD-multi, this project's own head: covariance roots of several stages under kernel ridge regression."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from gemd_plugin.abilities import declares
from gemd_plugin.contract import Head
from gemd_plugin.errors import check_choice, check_integer
from gemd_plugin.heads.descriptors import check_iterations, root_triangles
from gemd_plugin.heads.reduction import make_reduction
from gemd_plugin.heads.weighted_ridge import SpreadRule, TransductiveRidge, WeightedRidge
from gemd_plugin.maths.chunks import in_chunks
from gemd_plugin.maths.moments import local_features, unit_norm
from gemd_plugin.maths.roots import safe_divisor, safe_sqrt
from gemd_plugin.maths.symmetric import triangle_size

_WINDOW = 0.6  # the standard deviation of the centre's weight, in half-sides of the map

# Chosen on training and validation classes, with ResNet-18 at three image sizes and with DINOv2.
_POOLED_RULE = SpreadRule(whole=1.0, pivot=1.7, power=8.0, least=1.0)
_TOKEN_RULE = SpreadRule(whole=1.5, pivot=0.8, power=3.0, least=0.5)


@declares(
    stages=(-2, -1, "token"),
    class_token=True,
    local_features=True,
    unlabelled=True,
    batches=True,
    sharpness=25.0,
    tunable={"penalty": (0.002, 0.01, 0.05, 0.25, 1.0), "weighting_steps": (0, 3, 10)},
)
def gemd_multi(
    in_channels: int | Sequence[int],
    *,
    dim: int | None = 256,
    iterations: int | None = 7,
    penalty: float = 0.05,
    weighting_steps: int = 3,
    scale: float = 10.0,
    class_token: bool = False,
    transductive: bool = False,
) -> Head:
    """GEMD-multi (ours): covariance roots of two stages, weighted per episode, under ridge regression.

    dim: the last stage's width after reduction; earlier stages get three quarters of it.
    weighting_steps: how far the parts' weights follow the support's marginal likelihood; 0 ignores the labels.
    class_token: the last of the stages is a ViT's class token. A model sets this.
    transductive: learn from the queries that are scored together. They should cover most of the classes.
    """
    check_choice("transductive", transductive, (False, True))
    widths = list(in_channels) if isinstance(in_channels, Sequence) else [in_channels]
    parts = StageParts(widths, dim, iterations, class_token)
    rule = _TOKEN_RULE if class_token else _POOLED_RULE
    classifier = (TransductiveRidge if transductive else WeightedRidge)(
        parts.sizes, rule, penalty, weighting_steps, scale
    )
    return Head(
        in_channels,
        parts,
        classifier,
        transductive=bool(transductive),
        linear=not transductive,
        exportable=iterations is not None and not transductive,
    )


class StageParts(nn.Module):
    """Vectors of unit length, joined: each stage's covariance root, then one global part.

    The global part is the class token, or else the last stage's mean and root mean square. Earlier stages
    respond to clutter too, so their positions are weighted by the last stage's response and by centrality.
    """

    def __init__(self, widths: list[int], dim: int | None, iterations: int | None, class_token: bool) -> None:
        super().__init__()
        check_iterations(iterations)
        if dim is not None:
            check_integer("dim", dim, 2)
        self.iterations, self.class_token = iterations, class_token
        spatial = widths[:-1] if class_token else widths
        if not spatial:
            raise ValueError("gemd_multi needs a stage of maps beside the class token.")
        dims = [dim and dim * 3 // 4] * (len(spatial) - 1) + [dim]
        self.reductions = nn.ModuleList(map(make_reduction, spatial, dims))
        self.sizes = [triangle_size(min(width, kept or width)) for width, kept in zip(spatial, dims, strict=True)]
        self.sizes.append(widths[-1] if class_token else 2 * widths[-1])

    def forward(self, maps: Tensor | list[Tensor]) -> Tensor:
        stages = [maps] if isinstance(maps, Tensor) else maps
        # In chunks, or a large pool is held several times over. Autograd keeps far more than the result.
        return in_chunks(self._describe, *stages, cost=sum(self.sizes) * (8 if stages[-1].requires_grad else 1))

    def _describe(self, *stages: Tensor) -> Tensor:
        last = stages[len(self.reductions) - 1]
        energy = last.square()
        response = safe_sqrt(energy.sum(1, keepdim=True))
        parts = []
        for number, reduction in enumerate(self.reductions, 1):
            reduced = reduction(stages[number - 1])
            weights = torch.ones_like(response) if number == len(self.reductions) else _focus(response, reduced)
            weights = local_features(weights / safe_divisor(weights.sum((2, 3), keepdim=True)))
            features = local_features(reduced)
            factors = (features - (weights * features).sum(1, keepdim=True)) * safe_sqrt(weights)
            root = root_triangles(factors, self.iterations)
            # A constant map leaves only rounding, which must not be blown up to unit length.
            parts.append(
                root / (root.norm(dim=1, keepdim=True) + 1e-5 * features.mean(1).norm(dim=1, keepdim=True) + 1e-12)
            )
        pooled = [stages[-1].mean((2, 3))] + ([] if self.class_token else [safe_sqrt(energy.mean((2, 3)))])
        parts += [unit_norm(vector) / len(pooled) ** 0.5 for vector in pooled]
        return torch.cat(parts, 1)


def _focus(response: Tensor, maps: Tensor) -> Tensor:
    """The last stage's `response` at the size of `maps`, times a Gaussian window: [N, 1, H, W]."""
    rows, columns = (
        (2 * torch.arange(side, dtype=maps.dtype, device=maps.device) + 1) / side - 1 for side in maps.shape[2:]
    )
    window = (-(rows[:, None].square() + columns.square()) / (2 * _WINDOW**2)).exp()
    return nn.functional.interpolate(response, maps.shape[2:], mode="bilinear") * window
