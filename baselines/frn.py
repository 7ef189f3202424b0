"""FRN (Wertheimer et al., 2021): how well a class's local features rebuild the query's."""

import torch
from torch import Tensor, nn

from gemd_plugin.abilities import declares
from gemd_plugin.contract import Head, State
from gemd_plugin.heads.descriptors import LocalFeatures
from gemd_plugin.heads.prototypes import Metric, PrototypeClassifier
from gemd_plugin.heads.reduction import ReductionKind, make_reduction
from gemd_plugin.maths.chunks import in_chunks
from gemd_plugin.maths.moments import by_class
from gemd_plugin.maths.roots import trace


@declares(local_features=True)
def frn(
    in_channels: int, *, dim: int | None = None, normalise: bool = True, reduction: ReductionKind = "orthogonal"
) -> Head:
    """FRN: the error of rebuilding the query's local features from a class's, by ridge regression.

    normalise: divide features by the root of their width, as the paper does for ResNets.
    """
    classifier = PrototypeClassifier(Reconstruction(normalise))
    return Head(in_channels, LocalFeatures(), classifier, reduction=make_reduction(in_channels, dim, reduction))


class Reconstruction(Metric):
    """-gamma |Q (e^beta H - I)|^2 / n, with H = (S'S + lambda I)^-1 S'S and lambda = e^alpha kn / C + 1e-6.

    S [kn, C] holds a class's local features and Q [n, C] the query's. The norm is <Q'Q, (e^beta H - I)^2>, so
    one product scores all pairs.
    """

    def __init__(self, normalise: bool) -> None:
        super().__init__()
        self.normalise = normalise
        self.alpha, self.beta = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))
        self.gamma = nn.Parameter(torch.ones(()))

    def prototypes(self, support: Tensor, targets: Tensor, ways: int) -> State:
        width = support.shape[2]
        identity = torch.eye(width, dtype=torch.float64, device=support.device)
        errors = []
        for shots in by_class(support, targets, ways):
            features = shots.flatten(0, 1).double()
            scatter = features.T @ features / (width if self.normalise else 1)
            ridge = len(features) / width * self.alpha.double().exp() + 1e-6
            ridge = torch.maximum(ridge, 1e-12 * trace(scatter).detach())  # or rounding loses it on huge features
            hat = identity - ridge * torch.cholesky_inverse(torch.linalg.cholesky(scatter + ridge * identity))
            error = (self.beta.double().exp() * hat - identity).to(support.dtype)
            errors.append(error @ error)
        return {"errors": torch.stack(errors)}

    def trainable(self, prototypes: State) -> None:
        return None

    def forward(self, prototypes: State, query: Tensor) -> Tensor:
        _, count, width = query.shape
        errors = prototypes["errors"].flatten(1).T
        totals = in_chunks(lambda chunk: (chunk.mT @ chunk).flatten(1) @ errors, query, cost=width**2 // 8)
        return -self.gamma * totals / (count * (width if self.normalise else 1))
