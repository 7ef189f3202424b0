"""GEMD-multi, this project's own head: covariance roots of several stages under kernel ridge regression."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from gemd_plugin.contract import Classifier, Head, State
from gemd_plugin.errors import check_integer, check_number
from gemd_plugin.heads.descriptors import check_iterations, root_triangles
from gemd_plugin.heads.reduction import make_reduction
from gemd_plugin.maths import ridge
from gemd_plugin.maths.moments import gram, local_features, one_hot, unit_norm
from gemd_plugin.maths.roots import nonzero, safe_sqrt
from gemd_plugin.maths.symmetric import triangle_size

_WINDOW = 0.6  # the standard deviation of the centre's weight, in half-sides of the map


def gemd_multi(
    in_channels: int | Sequence[int],
    *,
    dim: int | None = 256,
    iterations: int | None = 7,
    penalty: float = 0.05,
    weighting_steps: int = 3,
    scale: float = 10.0,
    class_token: bool = False,
) -> Head:
    """GEMD-multi (ours): covariance roots of two stages, weighted per episode, under ridge regression.

    dim: the last stage's width after reduction; earlier stages get three quarters of it.
    weighting_steps: how far the parts' weights follow the support's marginal likelihood; 0 keeps them fixed.
    class_token: the last of the stages is a ViT's class token. A model sets this.
    """
    widths = list(in_channels) if isinstance(in_channels, Sequence) else [in_channels]
    parts = StageParts(widths, dim, iterations, class_token)
    return Head(in_channels, parts, WeightedRidge(parts.sizes, parts.priors, penalty, weighting_steps, scale))


gemd_multi.stages = (-2, -1, "token")  # type: ignore[attr-defined]


class StageParts(nn.Module):
    """Vectors of unit length, joined: each stage's covariance root, then one global part.

    The global part is the class token, or else the last stage's root mean square per channel. Earlier stages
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
        self.sizes.append(widths[-1])
        earlier, whole = (1.0, 1.0) if class_token else (2.0, 0.3)
        self.priors = [earlier] * (len(spatial) - 1) + [1.0, whole]

    def forward(self, maps: Tensor | list[Tensor]) -> Tensor:
        stages = [maps] if isinstance(maps, Tensor) else maps
        last = stages[len(self.reductions) - 1]
        energy = last.square()
        response = safe_sqrt(energy.sum(1, keepdim=True))
        parts = []
        for number, reduction in enumerate(self.reductions, 1):
            reduced = reduction(stages[number - 1])
            weights = torch.ones_like(response) if number == len(self.reductions) else _focus(response, reduced)
            weights = local_features(weights / nonzero(weights.sum((2, 3), keepdim=True)))
            features = local_features(reduced)
            factors = (features - (weights * features).sum(1, keepdim=True)) * safe_sqrt(weights)
            root = root_triangles(factors, self.iterations)
            # A constant map leaves only rounding, which must not be blown up to unit length.
            parts.append(
                root / (root.norm(dim=1, keepdim=True) + 1e-5 * features.mean(1).norm(dim=1, keepdim=True) + 1e-12)
            )
        flat = self.class_token or last.shape[2:] == (1, 1)  # signs matter where there is one position
        parts.append(unit_norm(stages[-1].mean((2, 3)) if flat else safe_sqrt(energy.mean((2, 3)))))
        return torch.cat(parts, 1)


def _focus(response: Tensor, maps: Tensor) -> Tensor:
    """The last stage's `response` at the size of `maps`, times a Gaussian window: [N, 1, H, W]."""
    rows, columns = (
        (2 * torch.arange(side, dtype=maps.dtype, device=maps.device) + 1) / side - 1 for side in maps.shape[2:]
    )
    window = (-(rows[:, None].square() + columns.square()) / (2 * _WINDOW**2)).exp()
    return nn.functional.interpolate(response, maps.shape[2:], mode="bilinear") * window


class WeightedRidge(Classifier):
    """Ridge regression on one-hot labels with one linear kernel per part. Closed-form, so fully differentiable."""

    def __init__(self, sizes: list[int], priors: list[float], penalty: float, steps: int, scale: float) -> None:
        super().__init__()
        check_number("penalty", penalty)
        check_integer("weighting_steps", steps, 0)
        check_number("scale", scale)
        self.sizes, self.priors, self.penalty, self.steps, self.scale = sizes, priors, penalty, steps, scale

    def fit(self, support: Tensor, targets: Tensor, ways: int) -> State:
        parts = support.split(self.sizes, 1)
        kernels = ridge.centred(torch.stack([gram(part) for part in parts]).double())
        labels = one_hot(targets, ways, kernels).T
        labels = labels - labels.mean(0)
        weights = kernels.new_tensor(self.priors) / sum(self.priors)
        if len(support) > ways:  # one image per class says nothing of which part keeps a class together
            weights = ridge.evidence_weights(kernels, labels, weights, self.penalty, self.steps)
        coefficients = torch.linalg.solve(ridge.regularised(kernels, weights, self.penalty), labels).T
        # The extra row gives the support's mean in the same pass over the descriptions.
        rows = torch.cat(
            [
                self.scale * (coefficients - coefficients.mean(1, keepdim=True)),
                torch.full_like(labels.T[:1], 1 / len(support)),
            ]
        )
        combined = rows.to(support.dtype) @ support
        by_part = combined[:-1].split(self.sizes, 1)
        weight = torch.cat([share * part for share, part in zip(weights, by_part, strict=True)], 1)
        return {"weight": weight, "bias": -weight @ combined[-1], "part_weights": weights.to(support.dtype)}

    def score(self, state: State, query: Tensor) -> Tensor:
        return query @ state["weight"].T + state["bias"]
