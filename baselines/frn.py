"""FRN scores a class by how well its local features reconstruct those of the query.

Wertheimer, Tang and Hariharan, "Few-Shot Classification with Feature Map Reconstruction Networks", CVPR 2021.
S [kn, C] holds the local features of a class's k images, and Q [n, C] those of the query. By ridge regression,

    H     = (S'S + lambda I)^-1 S'S, with lambda = e^alpha kn / C + 1e-6
    logit = -gamma |e^beta QH - Q|^2 / n

Meta-training learns alpha, beta and gamma.
"""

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
    """FRN: the error of reconstructing the query's local features from those of a class, by ridge regression.

    Args:
        normalise: Whether to divide the features by the root of the number of channels, as the paper does for ResNets.
        dim: The number of channels after the 1x1 reduction. None means no reduction.
        reduction: Its kind. "orthogonal" and "groups" are fixed; "conv_bn" and "conv_bn_relu" must be trained.
    """
    classifier = PrototypeClassifier(FeatureReconstruction(normalise))
    return Head(in_channels, LocalFeatures(), classifier, reduction=reduction_for(frn, in_channels, dim, reduction))


class FeatureReconstruction(Metric):
    """The squared error is the inner product of Q'Q and (e^beta H - I)^2.

    So each class is summarised by the second matrix, and one product scores all queries against all classes.
    """

    def __init__(self, normalise: bool) -> None:
        super().__init__()
        self.normalise = normalise
        self.alpha = nn.Parameter(torch.zeros(()))
        self.beta = nn.Parameter(torch.zeros(()))
        self.gamma = nn.Parameter(torch.ones(()))

    def prototypes(self, support: Tensor, targets: Tensor, ways: int) -> State:
        _, positions, width = support.shape
        exp_alpha, exp_beta = in_float64(self.alpha).exp(), in_float64(self.beta).exp()
        scatters = class_scatters(support, targets, ways, precise=True)  # S'S / k
        shots = in_float64(one_hot(targets, ways, support).sum(1))
        identity = torch.eye(width, dtype=torch.float64, device=scatters.device)

        def error_matrices(scatters: Tensor, shots: Tensor) -> Tensor:
            if self.normalise:
                scatters = scatters / width
            ridge = positions / width * exp_alpha + 1e-6 / shots  # lambda / k
            ridge = torch.maximum(ridge, 1e-12 * trace(scatters).detach())  # rounding would lose a smaller one
            ridge = ridge[:, None, None]
            inverse = torch.cholesky_inverse(torch.linalg.cholesky_ex(scatters + ridge * identity).L)
            hat = identity - ridge * inverse  # H
            error = (exp_beta * hat - identity).to(support)
            return error @ error

        return {"errors": in_chunks(error_matrices, scatters, shots, cost=4 * width**2)}

    def trainable(self, prototypes: State) -> None:
        return None  # after a gradient step, the matrices would no longer be those of a ridge regression

    def forward(self, prototypes: State, query: Tensor) -> Tensor:
        _, positions, width = query.shape
        error_matrices = prototypes["errors"].flatten(1).T  # [C x C, ways]
        errors = in_chunks(lambda chunk: (chunk.mT @ chunk).flatten(1) @ error_matrices, query, cost=width**2 // 8)
        divisor = positions * width if self.normalise else positions
        return -self.gamma * errors / divisor
