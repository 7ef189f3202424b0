"""Distances between Gaussians, and the optimal transport from one to another."""

from typing import NamedTuple

import torch
from torch import Tensor

from gemd_plugin.maths.moments import by_class, mean_and_factor
from gemd_plugin.maths.precision import in_float64
from gemd_plugin.maths.roots import (
    MAX_ITERATIONS,
    covariance_root,
    matrix_root,
    newton_schulz,
    root_trace,
    safe_divisor,
    safe_sqrt,
    trace,
)


def gaussian_emd(features: Tensor, means: Tensor, covariances: Tensor, iterations: int | None) -> Tensor:
    """GEMD's Eq. 4, [Q, K]: |mu - mu_k|^2 + tr(S + S_k - 2 (S S_k)^1/2).

    With S = X'X, the product S S_k has the eigenvalues of the symmetric X S_k X'. A CPU iterates on those, which is
    faster than on the matrices and gives the same value. They have no second derivatives, so training does not.

    Args:
        features: [Q, n, p], whose mean is mu and covariance S.
        means, covariances: [K, p] and [K, p, p], or [Q, K, ...] where each image has its own K Gaussians.
        iterations: Newton-Schulz steps on the product, or None for the exact root.
    """
    mean, factor = mean_and_factor(features)
    spread = factor.square().sum((1, 2))[:, None]
    size = safe_sqrt(spread)
    factor = factor / safe_divisor(size)[..., None]  # or the product would overflow long before its root does
    others = covariances.flatten(-3, -2).mT
    if iterations is None:
        factor, others = in_float64(factor), in_float64(others)
    recorded = torch.is_grad_enabled() and (factor.requires_grad or covariances.requires_grad)
    spectral = iterations is None or (factor.is_cpu and not recorded and not torch.compiler.is_compiling())
    count, width = factor.shape[1:]
    if count > width and spectral:  # QR has no gradient at deficient rank
        factor = covariance_root(factor, None) if recorded else torch.linalg.qr(factor, mode="r").R
    if factor.shape[1] > width:
        products = (factor.mT @ factor @ others).unflatten(2, (-1, width))
    else:
        products = ((factor @ others).view(len(factor), -1, width) @ factor.mT).unflatten(1, (factor.shape[1], -1))
    products = products.transpose(1, 2)
    if iterations is None or spectral:
        cross = root_trace(torch.linalg.eigvalsh(products.mT), iterations)  # LAPACK reads columns
    else:
        cross = trace(newton_schulz(products.flatten(0, 1), iterations)).view(len(factor), -1)
    return (mean[:, None] - means).square().sum(2) + spread + trace(covariances) - 2 * size * cross.to(size)


def polar_steps(start: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """Newton-Schulz on the singular values s <= 1 of matrices [B, n, p]: x <- x (3 - x^2) / 2, from x = s.

    The iteration on s^2 would give the root s x. Returns the matrices whose singular values are x, and s dx/ds.
    """
    if start.is_cpu and steps <= MAX_ITERATIONS:  # faster there; more steps would magnify the rounding of s^2
        squares, vectors = torch.linalg.eigh(start @ start.mT)
        squares, turned = squares.clamp_min(0)[..., None], vectors.mT @ start
        value = slope = torch.ones_like(squares)  # both divided by s
        for _ in range(steps):
            reached = squares * value.square()
            value, slope = value * (1.5 - 0.5 * reached), slope * (1.5 - 1.5 * reached)
        return vectors @ (value * turned), vectors @ (slope * turned)
    value = slope = start
    for _ in range(steps):
        squares = torch.bmm(value, value.mT)
        value = torch.baddbmm(value, squares, value, beta=1.5, alpha=-0.5)
        slope = torch.baddbmm(slope, squares, slope, beta=1.5, alpha=-1.5)
    return value, slope


def class_scatters(rows: Tensor, targets: Tensor, ways: int, *, precise: bool = False) -> Tensor:
    """[ways, p, p]: the mean of X'X over each class's X, of `rows` [N, n, p]. `precise` takes float64."""
    scatters = []
    for shots in by_class(rows, targets, ways):
        stacked = (in_float64(shots) if precise else shots).flatten(0, 1)
        scatters.append(torch.addmm(stacked[:1], stacked.T, stacked, beta=0, alpha=1 / len(shots)))
    return torch.stack(scatters)


def cholesky(scatters: Tensor, ridge: float = 1e-300) -> tuple[Tensor, Tensor]:
    """L and LL' = X'X + r I, for `scatters` X'X [..., p, p] that were computed in float64.

    r is `ridge`, or 1e-12 of the trace if that is more, since rounding would lose less. So the factor exists, and
    the host need not wait to hear of a failure.
    """
    floor = (1e-12 * trace(scatters).detach())[..., None, None].clamp_min(ridge)
    identity = torch.eye(scatters.shape[-1], dtype=scatters.dtype, device=scatters.device)
    raised = torch.addcmul(scatters, floor, identity)
    return torch.linalg.cholesky_ex(raised).L, raised


def transport_features(source: Tensor, target: Tensor, ridge: float = 1e-3) -> Tensor:
    """Where Proposition 1's optimal flow takes each of the features `source` [n, p], given `target` [m, p].

    x -> mu_y + T (x - mu_x), T = S_x^-1/2 (S_x^1/2 S_y S_x^1/2)^1/2 S_x^-1/2. Both covariances gain `ridge`
    times their mean eigenvalue, since T does not exist for singular ones.
    """
    (mean_x, factor_x), (mean_y, factor_y) = (mean_and_factor(in_float64(side)) for side in (source, target))
    covariance_x, covariance_y = factor_x.mT @ factor_x, factor_y.mT @ factor_y
    identity = torch.eye(len(mean_x), dtype=mean_x.dtype, device=mean_x.device)
    floor = ridge * safe_divisor(trace(covariance_x + covariance_y) / (2 * len(identity))) * identity
    root_x = matrix_root(covariance_x + floor, None)
    middle = matrix_root(root_x @ (covariance_y + floor) @ root_x, None)
    transport = torch.linalg.solve(root_x, torch.linalg.solve(root_x, middle).mT)
    return (mean_y + (in_float64(source) - mean_x) @ transport).to(source)


class Gaussians(NamedTuple):
    """Gaussians of full rank, in float64: [B, p], [B, p, p], its Cholesky factor, and its log-determinant [B]."""

    mean: Tensor
    covariance: Tensor
    lower: Tensor
    log_det: Tensor


class Density(NamedTuple):
    """The same with the covariance's inverse, which a class needs for every query."""

    mean: Tensor
    covariance: Tensor
    precision: Tensor
    log_det: Tensor


def sample_moments(features: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the covariance, with divisor n - 1, of [..., n, p], in float64."""
    count, (mean, factor) = features.shape[-2], mean_and_factor(in_float64(features))
    return mean, factor.mT @ factor * (count / max(count - 1, 1))


def with_ridge(mean: Tensor, scatter: Tensor, ridge: float) -> Gaussians:
    lower, covariance = cholesky(scatter, ridge)
    return Gaussians(mean, covariance, lower, _log_det(lower))


def _log_det(lower: Tensor) -> Tensor:
    return 2 * lower.diagonal(dim1=-2, dim2=-1).log().sum(-1)


def kl_divergence(x: Gaussians, y: Density) -> Tensor:
    """KL(x_i || y_k), [Q, K]: (tr(S_y^-1 S_x) + d'S_y^-1 d - p + ln|S_y| - ln|S_x|) / 2, d = mu_y - mu_x."""
    gap = y.mean[:, None] - x.mean
    mahalanobis = (gap @ y.precision * gap).sum(-1).T
    traces = x.covariance.flatten(1) @ y.precision.flatten(1).T
    return (traces + mahalanobis - gap.shape[-1] + y.log_det - x.log_det[:, None]) / 2


def geometric_jsd(x: Gaussians, y: Density, alpha: float, *, dual: bool = False) -> Tensor:
    """Nielsen's G-JSD, [Q, K]: (1 - a) KL(x || m) + a KL(y || m); the dual swaps each KL's arguments.

    m has precision (1 - a) S_x^-1 + a S_y^-1, so its covariance is S_x M^-1 S_y with M = a S_x + (1 - a) S_y:
    one Cholesky factor of M per pair gives every term.
    """
    beta = 1 - alpha
    gap = (y.mean - x.mean[:, None])[..., None]
    lower = torch.linalg.cholesky_ex(alpha * x.covariance[:, None] + beta * y.covariance).L
    solved = torch.cholesky_solve(gap, lower)
    log_ratio = _log_det(lower) - alpha * x.log_det[:, None] - beta * y.log_det
    if dual:
        return (alpha * beta * (gap * solved).sum((-2, -1)) + log_ratio) / 2
    precision = torch.cholesky_inverse(x.lower)
    traces = x.covariance.flatten(1) @ y.precision.flatten(1).T + precision.flatten(1) @ y.covariance.flatten(1).T
    from_x = ((y.precision @ gap) * (x.covariance[:, None] @ solved)).sum((-2, -1))
    from_y = ((precision[:, None] @ gap) * (y.covariance @ solved)).sum((-2, -1))
    return (alpha * beta * (traces - 2 * gap.shape[-2] + alpha * from_x + beta * from_y) - log_ratio) / 2
