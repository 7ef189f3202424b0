"""FRN (Wertheimer et al., 2021): how well a class's local features rebuild the query's."""

import torch
from torch import Tensor, nn

from gemd_plugin.abilities import declares
from gemd_plugin.contract import Head, State
from gemd_plugin.heads.descriptors import LocalFeatures
from gemd_plugin.heads.prototypes import Metric, PrototypeClassifier
from gemd_plugin.heads.reduction import ReductionKind, reduction_for
from gemd_plugin.maths.chunks import in_chunks
from gemd_plugin.maths.gaussians import class_scatters
from gemd_plugin.maths.moments import one_hot
from gemd_plugin.maths.precision import in_float64
from gemd_plugin.maths.roots import trace


@declares(local_features=True, shared_reduction=True, tunable={"normalise": (True, False)})
def frn(
    in_channels: int, *, dim: int | None = None, normalise: bool = True, reduction: ReductionKind = "orthogonal"
) -> Head:
    """FRN: the error of rebuilding the query's local features from a class's, by ridge regression.

    normalise: divide features by the root of their width, as the paper does for ResNets.
    """
    classifier = PrototypeClassifier(Reconstruction(normalise))
    return Head(in_channels, LocalFeatures(), classifier, reduction=reduction_for(frn, in_channels, dim, reduction))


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
        _, count, width = support.shape
        alpha, beta = in_float64(self.alpha).exp(), in_float64(self.beta).exp()
        scatters = class_scatters(support, targets, ways, precise=True)
        identity = torch.eye(width, dtype=torch.float64, device=scatters.device)

        def errors(scatters: Tensor, shots: Tensor) -> Tensor:
            # S'S and lambda are both divided by k. On huge features rounding would lose a fixed ridge.
            scatters = scatters / (width if self.normalise else 1)
            ridge = torch.maximum(count / width * alpha + 1e-6 / shots, 1e-12 * trace(scatters).detach())[:, None, None]
            hat = identity - ridge * torch.cholesky_inverse(torch.linalg.cholesky_ex(scatters + ridge * identity).L)
            error = (beta * hat - identity).to(support)
            return error @ error

        shots = in_float64(one_hot(targets, ways, support).sum(1))
        return {"errors": in_chunks(errors, scatters, shots, cost=4 * width**2)}

    def trainable(self, prototypes: State) -> None:
        return None

    def forward(self, prototypes: State, query: Tensor) -> Tensor:
        _, count, width = query.shape
        errors = prototypes["errors"].flatten(1).T
        totals = in_chunks(lambda chunk: (chunk.mT @ chunk).flatten(1) @ errors, query, cost=width**2 // 8)
        return -self.gamma * totals / (count * (width if self.normalise else 1))
