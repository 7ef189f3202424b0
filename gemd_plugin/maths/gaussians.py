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
    """Return the EMD [Q, K] between Q images' Gaussians (mu, C) and K others (mu_k, C_k): the GEMD paper's Eq. 4.

        |mu - mu_k|^2 + tr C + tr C_k - 2 tr (C C_k)^1/2

    Args:
        features: The images' local features, [Q, n, p].
        means: [K, p], or [Q, K, p] if each image is compared with other Gaussians.
        covariances: [K, p, p], or [Q, K, p, p].
        iterations: The Newton-Schulz iterations for the root of the product. `None` gives the exact root.
    """
    mean, factor = mean_and_factor(features)
    variance = factor.square().sum((1, 2))[:, None]  # tr C
    size = safe_sqrt(variance)
    unit_factor = factor / safe_divisor(size)[..., None]  # or the product would overflow long before its root does
    cross = _trace_of_product_root(unit_factor, covariances, iterations)
    return (mean[:, None] - means).square().sum(2) + variance + trace(covariances) - 2 * size * cross.to(size)


def _trace_of_product_root(factor: Tensor, covariances: Tensor, iterations: int | None) -> Tensor:
    """Return tr (X'X C_k)^1/2, [Q, K], for factors X [Q, n, p].

    X'X C_k has the same eigenvalues as the symmetric X C_k X', and the trace depends on nothing else. On a CPU it is
    faster to iterate on the eigenvalues than on the matrices. Training and export iterate on the matrices, because
    eigenvalues have no stable second derivatives and ONNX cannot compute them.
    """
    side_by_side = covariances.flatten(-3, -2).mT  # [p, K p], so that one product serves all K
    if iterations is None:
        factor, side_by_side = in_float64(factor), in_float64(side_by_side)
    needs_graph = torch.is_grad_enabled() and (factor.requires_grad or covariances.requires_grad)
    by_eigenvalues = iterations is None or (factor.is_cpu and not needs_graph and not torch.compiler.is_compiling())
    if by_eigenvalues and factor.shape[1] > factor.shape[2]:
        # A square factor of the same X'X gives smaller matrices. QR has no gradient if the rank is deficient.
        factor = covariance_root(factor, None) if needs_graph else torch.linalg.qr(factor, mode="r").R

    queries, count, width = factor.shape
    if count > width:
        products = (factor.mT @ factor @ side_by_side).unflatten(2, (-1, width))  # X'X C_k
    else:
        products = ((factor @ side_by_side).view(queries, -1, width) @ factor.mT).unflatten(1, (count, -1))  # X C_k X'
    products = products.transpose(1, 2)  # [Q, K, side, side]
    if iterations is None or by_eigenvalues:
        return root_trace(torch.linalg.eigvalsh(products.mT), iterations)  # transposed, since LAPACK reads columns
    return trace(newton_schulz(products.flatten(0, 1), iterations)).view(queries, -1)


def polar_steps(start: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """Run Newton-Schulz on the singular values s <= 1 of matrices [B, n, p]: x <- x (3 - x^2) / 2, from x = s.

    This is the iteration for the root of s^2, whose result is s x.

    Returns:
        Two batches [B, n, p] with the singular vectors of `start`. The first has the singular values x, and the second
        has s dx/ds.
    """
    if start.is_cpu and steps <= MAX_ITERATIONS:  # more steps would magnify the rounding of s^2
        return _polar_steps_by_eigenvalues(start, steps)
    value = slope = start
    for _ in range(steps):
        squares = torch.bmm(value, value.mT)
        value = torch.baddbmm(value, squares, value, beta=1.5, alpha=-0.5)
        slope = torch.baddbmm(slope, squares, slope, beta=1.5, alpha=-1.5)
    return value, slope


def _polar_steps_by_eigenvalues(start: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """The same result, which a CPU computes faster this way."""
    squares, vectors = torch.linalg.eigh(start @ start.mT)
    squares = squares.clamp_min(0)[..., None]  # s^2
    value = slope = torch.ones_like(squares)  # x / s and dx/ds
    for _ in range(steps):
        x_squared = squares * value.square()
        value = value * (1.5 - 0.5 * x_squared)
        slope = slope * (1.5 - 1.5 * x_squared)
    in_eigenbasis = vectors.mT @ start
    return vectors @ (value * in_eigenbasis), vectors @ (slope * in_eigenbasis)


def class_scatters(rows: Tensor, targets: Tensor, ways: int, *, precise: bool = False) -> Tensor:
    """Average X'X within each class, for one X for each image in `rows` [N, n, p]. The result is [ways, p, p].

    With `precise`, it is computed and returned in float64.
    """
    scatters = []
    for shots in by_class(rows, targets, ways):
        stacked = (in_float64(shots) if precise else shots).flatten(0, 1)
        # With beta=0, addmm ignores its first argument and scales the product at no cost.
        scatters.append(torch.addmm(stacked[:1], stacked.T, stacked, beta=0, alpha=1 / len(shots)))
    return torch.stack(scatters)


def cholesky(scatters: Tensor, ridge: float = 1e-300) -> tuple[Tensor, Tensor]:
    """Return the Cholesky factor L of A + rI, and A + rI itself, for scatter matrices A [..., p, p] in float64.

    r is `ridge`, but at least 1e-12 tr A, which is more than A's rounding error. So the factor always exists, and the
    CPU need not wait for a GPU to report a failure.
    """
    floor = (1e-12 * trace(scatters).detach())[..., None, None].clamp_min(ridge)
    identity = torch.eye(scatters.shape[-1], dtype=scatters.dtype, device=scatters.device)
    raised = torch.addcmul(scatters, floor, identity)
    return torch.linalg.cholesky_ex(raised).L, raised


def transport_features(source: Tensor, target: Tensor, ridge: float = 1e-3) -> Tensor:
    """Move the features `source` [n, p] along the optimal flow to the Gaussian of `target` [m, p] (Proposition 1).

        x -> mu_y + T (x - mu_x),    T = C_x^-1/2 (C_x^1/2 C_y C_x^1/2)^1/2 C_x^-1/2

    T does not exist for singular covariances, so `ridge` times their mean eigenvalue is added to both diagonals.
    """
    mean_x, factor_x = mean_and_factor(in_float64(source))
    mean_y, factor_y = mean_and_factor(in_float64(target))
    covariance_x, covariance_y = factor_x.mT @ factor_x, factor_y.mT @ factor_y
    identity = torch.eye(len(mean_x), dtype=mean_x.dtype, device=mean_x.device)
    floor = ridge * safe_divisor(trace(covariance_x + covariance_y) / (2 * len(identity))) * identity
    root_x = matrix_root(covariance_x + floor, None)
    middle = matrix_root(root_x @ (covariance_y + floor) @ root_x, None)
    transport = torch.linalg.solve(root_x, torch.linalg.solve(root_x, middle).mT)
    return (mean_y + (in_float64(source) - mean_x) @ transport).to(source)


class Gaussians(NamedTuple):
    """Gaussians of full rank, in float64.

    Attributes:
        mean: [B, p].
        covariance: [B, p, p].
        lower: The covariance's Cholesky factor, [B, p, p].
        log_det: The logarithm of the covariance's determinant, [B].
    """

    mean: Tensor
    covariance: Tensor
    lower: Tensor
    log_det: Tensor


class Density(NamedTuple):
    """Like `Gaussians`, with the inverse covariance in place of the factor. A class needs that for every query."""

    mean: Tensor
    covariance: Tensor
    precision: Tensor
    log_det: Tensor


def sample_moments(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the covariance (with divisor n - 1) of features [..., n, p], in float64."""
    count = features.shape[-2]
    mean, factor = mean_and_factor(in_float64(features))
    return mean, factor.mT @ factor * (count / max(count - 1, 1))


def with_ridge(mean: Tensor, scatter: Tensor, ridge: float) -> Gaussians:
    """Make Gaussians of full rank, whose covariance is `scatter` plus `ridge` times the identity."""
    lower, covariance = cholesky(scatter, ridge)
    return Gaussians(mean, covariance, lower, _log_det(lower))


def _log_det(lower: Tensor) -> Tensor:
    return 2 * lower.diagonal(dim1=-2, dim2=-1).log().sum(-1)


def kl_divergence(x: Gaussians, y: Density) -> Tensor:
    """Return KL(x || y), [Q, K], for Q Gaussians x and K Gaussians y.

    With d = mu_y - mu_x, it is (tr(C_y^-1 C_x) + d' C_y^-1 d - p + ln|C_y| - ln|C_x|) / 2.
    """
    gap = y.mean[:, None] - x.mean
    mahalanobis = (gap @ y.precision * gap).sum(-1).T
    traces = x.covariance.flatten(1) @ y.precision.flatten(1).T
    return (traces + mahalanobis - gap.shape[-1] + y.log_det - x.log_det[:, None]) / 2


def geometric_jsd(x: Gaussians, y: Density, alpha: float, *, dual: bool = False) -> Tensor:
    """Return Nielsen's geometric Jensen-Shannon divergence [Q, K]: (1 - a) KL(x || m) + a KL(y || m), a = `alpha`.

    m is the Gaussian with the precision (1 - a) C_x^-1 + a C_y^-1. So its covariance is C_x M^-1 C_y, where
    M = a C_x + (1 - a) C_y, and one Cholesky factor of M for each pair gives every term. `dual` swaps the arguments
    of both KL divergences.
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
