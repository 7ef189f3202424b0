"""Kernel ridge regression on a weighted sum of kernels [P, N, N], each centred on the support."""

import torch
from torch import Tensor

from gemd_plugin.maths.roots import trace


def centred(kernels: Tensor) -> Tensor:
    """The Gram matrices of the same vectors less their mean."""
    rows = kernels.mean(-1, keepdim=True)
    return kernels - rows - rows.mT + rows.mean(-2, keepdim=True)


def regularised(kernels: Tensor, weights: Tensor, penalty: float) -> Tensor:
    """K + lambda I, for K = sum_p w_p K_p and lambda = `penalty` times K's mean diagonal."""
    kernel = (weights[:, None, None] * kernels).sum(0)
    count = len(kernel)
    # The floor stands above the kernels' rounding, for a support of identical images.
    ridge = penalty * trace(kernel) / count + 1e-6 * count**0.5
    return kernel + ridge * torch.eye(count, dtype=kernel.dtype, device=kernel.device)


def evidence_weights(kernels: Tensor, targets: Tensor, weights: Tensor, penalty: float, steps: int) -> Tensor:
    """Move `weights` [P] towards those under which a Gaussian process finds `targets` [N, ways] most likely.

    The marginal likelihood is stationary where tr(A'K_p A) / tr(H K_p) is the same for every p, with
    H = (K + lambda I)^-1 and A = H targets. Each step multiplies w_p by that ratio. A few steps keep
    something of the starting weights, which matters with few images.
    """
    for _ in range(steps):
        inverse = torch.linalg.inv(regularised(kernels, weights, penalty))
        coefficients = inverse @ targets
        explained = (kernels * (coefficients @ coefficients.T)).sum((1, 2)).clamp_min(0)
        weights = weights * (explained + 1e-9) / ((kernels * inverse).sum((1, 2)).clamp_min(0) + 1e-6)
        weights = weights / weights.sum()
    return weights
