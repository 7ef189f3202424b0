"""GEMD-multi, which is this project's method and not the GEMD paper's. docs/methods.md says how it was chosen.

1. An image is described by several parts of length 1: the covariance root of each stage, and one global part. That
   is `StageParts`, below.
2. Each part gives a linear kernel. The kernels get weights that depend on the episode's support set.
3. The logits come from ridge regression on the weighted sum of the kernels.
4. Unlabelled images, or the queries themselves, can improve that regression by self-training.

Steps 2 to 4 are in weighted_ridge.py.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from gemd_plugin.abilities import declares
from gemd_plugin.contract import Head
from gemd_plugin.errors import check_choice, check_integer
from gemd_plugin.heads.descriptors import check_iterations, in_root_chunks
from gemd_plugin.heads.reduction import make_reduction
from gemd_plugin.heads.weighted_ridge import SpreadRule, TransductiveRidge, WeightedRidge
from gemd_plugin.maths.chunks import in_chunks
from gemd_plugin.maths.moments import local_features, unit_norm
from gemd_plugin.maths.roots import covariance_root, safe_divisor, safe_sqrt
from gemd_plugin.maths.symmetric import to_triangle, triangle_size

_WINDOW = 0.6  # the standard deviation of the Gaussian window, on a map that reaches from -1 to 1

# Chosen on training and validation classes, with ResNet-18 at three image sizes and with DINOv2.
_POOLED_RULE = SpreadRule(global_weight=1.0, pivot=1.7, power=8.0, least=1.0)
_TOKEN_RULE = SpreadRule(global_weight=1.5, pivot=0.8, power=3.0, least=0.5)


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

    This is our extension of GEMD-T, and has no paper. It joins the covariance roots of the backbone's last two stages
    and one global vector, and weights these three parts for each support set. It can learn from unlabelled images.

    Args:
        dim: The number of channels of the last stage after a fixed projection. Earlier stages keep three quarters as
            many. None keeps all channels.
        iterations: The Newton-Schulz iterations for the roots, from 1 to 20. None gives the exact roots.
        penalty: The ridge penalty, as a share of the mean of the kernel's diagonal.
        weighting_steps: How many steps move the parts' weights towards those that explain the support's labels best.
            With 0, the weights do not depend on the labels.
        scale: A factor on the logits.
        class_token: Whether the last of the stages is a ViT's class token. A model sets this option for you.
        transductive: Whether to learn from the queries that are scored together. They should cover most classes.

    Examples:
        >>> stages = [torch.rand(4, 8, 10, 10), torch.rand(4, 16, 5, 5)]
        >>> head = gp.create_head("gemd_multi", (8, 16)).fit_(stages, [0, 1, 2, 3])
        >>> head(stages).argmax(1), head.state_["part_weights"].shape
        (tensor([0, 1, 2, 3]), torch.Size([3]))
    """
    check_choice("transductive", transductive, (False, True))
    widths = list(in_channels) if isinstance(in_channels, Sequence) else [in_channels]
    parts = StageParts(widths, dim, iterations, class_token)
    rule = _TOKEN_RULE if class_token else _POOLED_RULE
    ridge_class = TransductiveRidge if transductive else WeightedRidge
    return Head(
        in_channels,
        parts,
        ridge_class(parts.sizes, rule, penalty, weighting_steps, scale),
        transductive=bool(transductive),
        linear=not transductive,
        exportable=iterations is not None and not transductive,
    )


class StageParts(nn.Module):
    """Describes an image by parts of length 1, joined into one vector: each stage's covariance root, and a global part.

    The global part is the class token. Without one, it is the mean and the root mean square of the last stage.

    Attributes:
        sizes: The number of entries of each part.
    """

    def __init__(self, widths: list[int], dim: int | None, iterations: int | None, class_token: bool) -> None:
        super().__init__()
        check_iterations(iterations)
        if dim is not None:
            check_integer("dim", dim, 2)
        map_widths = widths[:-1] if class_token else widths
        if not map_widths:
            raise ValueError("gemd_multi needs a stage of maps beside the class token, as in stages=[-1,token].")
        self.iterations = iterations
        self.class_token = class_token

        earlier_dim = None if dim is None else dim * 3 // 4
        dims = [earlier_dim] * (len(map_widths) - 1) + [dim]
        self.reductions = nn.ModuleList()
        self.sizes: list[int] = []
        for width, stage_dim in zip(map_widths, dims, strict=True):
            self.reductions.append(make_reduction(width, stage_dim))
            self.sizes.append(triangle_size(width if stage_dim is None else min(width, stage_dim)))
        self.sizes.append(widths[-1] if class_token else 2 * widths[-1])

    def forward(self, maps: Tensor | list[Tensor]) -> Tensor:
        stages = [maps] if isinstance(maps, Tensor) else maps
        # Without chunks, the descriptions of many unlabelled images would be held several times over.
        copies = 8 if stages[-1].requires_grad else 1  # autograd keeps far more than the result
        return in_chunks(self._describe, *stages, cost=copies * sum(self.sizes))

    def _describe(self, *stages: Tensor) -> Tensor:
        last = len(self.reductions) - 1
        squares = stages[last].square()
        response = safe_sqrt(squares.sum(1, keepdim=True))  # the length of the feature at each position

        parts = []
        for index, reduction in enumerate(self.reductions):
            maps = reduction(stages[index])
            weights = torch.ones_like(response) if index == last else _object_weights(response, maps)
            parts.append(_unit_root(maps, weights, self.iterations))

        if self.class_token:
            parts.append(unit_norm(stages[-1].mean((2, 3))))
        else:
            mean, root_mean_square = stages[last].mean((2, 3)), safe_sqrt(squares.mean((2, 3)))
            parts += [unit_norm(mean) / 2**0.5, unit_norm(root_mean_square) / 2**0.5]
        return torch.cat(parts, 1)


def _object_weights(response: Tensor, maps: Tensor) -> Tensor:
    """Weight the positions of an earlier stage's `maps` by how likely they are to show the object: [N, 1, H, W].

    Earlier stages respond to the background too. The weight is the last stage's `response` times a Gaussian window.
    """

    def centres(side: int) -> Tensor:
        return (2 * torch.arange(side, dtype=maps.dtype, device=maps.device) + 1) / side - 1

    height, width = maps.shape[2:]
    window = (-(centres(height)[:, None].square() + centres(width).square()) / (2 * _WINDOW**2)).exp()
    return nn.functional.interpolate(response, (height, width), mode="bilinear") * window


def _unit_root(maps: Tensor, weights: Tensor, iterations: int | None) -> Tensor:
    """Return the root of the maps' covariance under the positions' `weights`, as a triangle of length 1."""
    weights = local_features(weights / safe_divisor(weights.sum((2, 3), keepdim=True)))
    features = local_features(maps)
    factors = (features - (weights * features).sum(1, keepdim=True)) * safe_sqrt(weights)
    root = in_root_chunks(lambda chunk: to_triangle(covariance_root(chunk, iterations)), factors)
    # The root of a constant map is only rounding error, which must not be scaled up to length 1.
    rounding = 1e-5 * features.mean(1).norm(dim=1, keepdim=True)
    return root / (root.norm(dim=1, keepdim=True) + rounding + 1e-12)
