"""Distances between Gaussians, and the optimal transport from one to another."""

from typing import NamedTuple

import torch
from torch import Tensor

from gemd_plugin.maths.moments import mean_and_factor
from gemd_plugin.maths.roots import covariance_root, matrix_root, newton_schulz, nonzero, root_trace, safe_sqrt, trace


def gaussian_emd(
    mean_x: Tensor,
    factor_x: Tensor,
    mean_y: Tensor,
    covariance_y: Tensor,
    iterations: int | None,
    *,
    spectral: bool | None = None,
) -> Tensor:
    """GEMD's Eq. 4 for B pairs: |mu_x - mu_y|^2 + tr(S_x + S_y - 2 (S_x S_y)^1/2), with S_x = X'X.

    Args:
        mean_x, mean_y: [B, p].
        factor_x: X, [B, n, p].
        covariance_y: [B, p, p].
        iterations: Newton-Schulz steps on the product, or None for the exact root.
        spectral: take the root's trace from eigenvalues rather than by matrix iterations; both give one value.
            By default it does so where that is faster (on a CPU) and safe (no second derivatives can follow).
    """
    trace_x, trace_y = factor_x.square().sum((-2, -1)), trace(covariance_y)
    # Scaled to unit trace, or the product would overflow long before its root does.
    root_x, root_y = safe_sqrt(trace_x), safe_sqrt(trace_y)
    factor, covariance = (factor_x / nonzero(root_x)[:, None, None], covariance_y / nonzero(trace_y)[:, None, None])
    if iterations is None:
        factor, covariance = factor.double(), covariance.double()
    if spectral is None:
        spectral = factor.device.type == "cpu" and not (factor.requires_grad or covariance.requires_grad)
    if iterations is None or spectral:
        factor = square_factor(factor)
        cross = root_trace(torch.linalg.eigvalsh(factor @ covariance @ factor.mT), iterations)
    elif factor.shape[-2] <= factor.shape[-1]:
        cross = trace(newton_schulz(factor @ covariance @ factor.mT, iterations))
    else:
        cross = trace(newton_schulz(factor.mT @ factor @ covariance, iterations))
    return (mean_x - mean_y).square().sum(-1) + trace_x + trace_y - 2 * root_x * root_y * cross.to(trace_x.dtype)


def square_factor(factors: Tensor) -> Tensor:
    """X [B, n, p] with at most p rows and the same X'X."""
    if factors.shape[-2] <= factors.shape[-1]:
        return factors
    if factors.requires_grad:  # QR has no gradient at deficient rank
        return covariance_root(factors, None)
    return torch.linalg.qr(factors, mode="r").R


def transport_features(source: Tensor, target: Tensor, ridge: float = 1e-3) -> Tensor:
    """Where Proposition 1's optimal flow takes each of the features `source` [n, p], given `target` [m, p].

    x -> mu_y + T (x - mu_x), T = S_x^-1/2 (S_x^1/2 S_y S_x^1/2)^1/2 S_x^-1/2. Both covariances gain `ridge`
    times their mean eigenvalue, since T does not exist for singular ones.
    """
    (mean_x, factor_x), (mean_y, factor_y) = (mean_and_factor(source.double()), mean_and_factor(target.double()))
    covariance_x, covariance_y = factor_x.mT @ factor_x, factor_y.mT @ factor_y
    identity = torch.eye(len(mean_x), dtype=mean_x.dtype, device=mean_x.device)
    floor = ridge * nonzero(trace(covariance_x + covariance_y) / (2 * len(identity))) * identity
    root_x = matrix_root(covariance_x + floor, None)
    middle = matrix_root(root_x @ (covariance_y + floor) @ root_x, None)
    transport = torch.linalg.solve(root_x, torch.linalg.solve(root_x, middle).mT)
    return (mean_y + (source.double() - mean_x) @ transport).to(source.dtype)


class Density(NamedTuple):
    """Gaussians of full rank, in float64: [B, p], [B, p, p], its inverse, and its log-determinant [B]."""

    mean: Tensor
    covariance: Tensor
    precision: Tensor
    log_det: Tensor


def fit_density(features: Tensor, ridge: float) -> Density:
    """The Gaussian of each of [B, n, p], with covariance divisor n - 1, plus `ridge` times the identity."""
    count, width = features.shape[-2:]
    mean, factor = mean_and_factor(features.double())
    scatter = factor.mT @ factor * (count / max(count - 1, 1))
    # On huge features a fixed ridge is lost in rounding.
    floor = (1e-12 * trace(scatter).detach()).clamp_min(ridge)[:, None, None]
    covariance = scatter + floor * torch.eye(width, dtype=mean.dtype, device=mean.device)
    lower = torch.linalg.cholesky(covariance)
    return Density(mean, covariance, torch.cholesky_inverse(lower), _log_det(lower))


def _log_det(lower: Tensor) -> Tensor:
    return 2 * lower.diagonal(dim1=-2, dim2=-1).log().sum(-1)


def kl_divergence(x: Density, y: Density) -> Tensor:
    """KL(x_i || y_k), [Q, K]: (tr(S_y^-1 S_x) + d'S_y^-1 d - p + ln|S_y| - ln|S_x|) / 2, d = mu_y - mu_x."""
    gap = y.mean[:, None] - x.mean
    mahalanobis = (gap @ y.precision * gap).sum(-1).T
    traces = x.covariance.flatten(1) @ y.precision.flatten(1).T
    return (traces + mahalanobis - gap.shape[-1] + y.log_det - x.log_det[:, None]) / 2


def geometric_jsd(x: Density, y: Density, alpha: float, *, dual: bool = False) -> Tensor:
    """Nielsen's G-JSD, [Q, K]: (1 - a) KL(x || m) + a KL(y || m); the dual swaps each KL's arguments.

    m has precision (1 - a) S_x^-1 + a S_y^-1, so its covariance is S_x M^-1 S_y with M = a S_x + (1 - a) S_y:
    one Cholesky factor of M per pair gives every term.
    """
    beta = 1 - alpha
    gap = (y.mean - x.mean[:, None])[..., None]
    lower = torch.linalg.cholesky(alpha * x.covariance[:, None] + beta * y.covariance)
    solved = torch.cholesky_solve(gap, lower)
    log_ratio = _log_det(lower) - alpha * x.log_det[:, None] - beta * y.log_det
    if dual:
        return (alpha * beta * (gap * solved).sum((-2, -1)) + log_ratio) / 2
    traces = x.covariance.flatten(1) @ y.precision.flatten(1).T + x.precision.flatten(1) @ y.covariance.flatten(1).T
    from_x = ((y.precision @ gap) * (x.covariance[:, None] @ solved)).sum((-2, -1))
    from_y = ((x.precision[:, None] @ gap) * (y.covariance @ solved)).sum((-2, -1))
    return (alpha * beta * (traces - 2 * gap.shape[-2] + alpha * from_x + beta * from_y) - log_ratio) / 2
