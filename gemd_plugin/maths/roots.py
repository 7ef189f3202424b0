"""Matrix square roots: the truncated Newton-Schulz iteration, and the exact root. Singular input is fine."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gemd_plugin.maths.precision import in_float64

MAX_ITERATIONS = 20
"""Rounding leaves singular matrices tiny negative eigenvalues, which overflow float32 near 30 iterations."""


def safe_sqrt(values: Tensor) -> Tensor:
    """sqrt, with value and gradient 0 where the input vanishes."""
    positive = values > torch.finfo(values.dtype).tiny ** 0.75
    return torch.where(positive, values, 1).sqrt() * positive


def safe_divisor(scale: Tensor) -> Tensor:
    """`scale`, or 1 where it vanishes, so that dividing by it leaves vanishing quantities as they are."""
    return torch.where(scale > torch.finfo(scale.dtype).tiny ** 0.375, scale, 1)


def trace(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=-2, dim2=-1).sum(-1)


def _inverse_root(matrices: Tensor, iterations: int) -> Tensor:
    """Z of: Y = A, Z = I; repeat T = (3I - ZY)/2, Y <- YT, Z <- TZ. For A [B, p, p] of unit trace; Y = AZ.

    All of these commute, so M = ZY follows M <- MT^2 and Z is the product of the T's. Taking them in pairs
    saves one product in six.
    """
    odd = iterations % 2
    step = inverse = _plus_identity(matrices * -0.5, 1.5) if odd else _two_steps(matrices)
    for _ in range((iterations - 1) // 2):
        matrices = torch.bmm(step, torch.bmm(matrices, step))
        step = _two_steps(matrices)
        inverse = torch.bmm(step, inverse)
    return inverse


def _two_steps(m: Tensor) -> Tensor:
    """Two successive T's multiplied: (M^4 - 9M^3 + 27M^2 - 39M + 36)/16, by completing the square."""
    quadratic = _plus_identity(torch.baddbmm(m, m, m, beta=-9 / 2), 27 / 8)
    return _plus_identity(torch.baddbmm(m, quadratic, quadratic, beta=-69 / 128, alpha=1 / 16), 1575 / 1024)


def _plus_identity(matrices: Tensor, amount: float) -> Tensor:
    if torch.compiler.is_compiling():  # a trace cannot write through a view
        return matrices + amount * torch.eye(matrices.shape[1], dtype=matrices.dtype, device=matrices.device)
    matrices.diagonal(dim1=1, dim2=2).add_(amount)
    return matrices


def newton_schulz(matrices: Tensor, iterations: int) -> Tensor:
    """The root of [B, p, p] after `iterations` steps on A / tr A. A may be a product of two covariances."""
    if iterations > 15 and matrices.dtype != torch.float64:  # float32 would lose a percent on singular input
        return newton_schulz(in_float64(matrices), iterations).to(matrices)
    scale = trace(matrices)[:, None, None]
    unit = matrices / safe_divisor(scale)
    return unit @ _inverse_root(unit, iterations) * safe_sqrt(scale)


def _significant(eigenvalues: Tensor) -> Tensor:
    """Eigenvalues [..., p] with those at the level of rounding set to 0: their roots would be far above it."""
    floor = eigenvalues.detach().amax(-1, keepdim=True) * eigenvalues.shape[-1] * torch.finfo(eigenvalues.dtype).eps
    return eigenvalues * (eigenvalues > floor)


class _ExactRoot(torch.autograd.Function):
    """eigh's own gradient divides by the gaps between eigenvalues, and singular covariances have none."""

    @staticmethod
    def forward(ctx: Any, matrices: Tensor) -> Tensor:
        eigenvalues, vectors = torch.linalg.eigh(matrices)
        roots = _significant(eigenvalues).sqrt()
        ctx.save_for_backward(roots, vectors)
        return vectors * roots[..., None, :] @ vectors.mT

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        # Solves S X + X S = gradient outside the null space.
        roots, vectors = ctx.saved_tensors
        sums = roots[..., :, None] + roots[..., None, :]
        return vectors @ ((vectors.mT @ gradient @ vectors) * (sums > 0) / safe_divisor(sums)) @ vectors.mT


def matrix_root(matrices: Tensor, iterations: int | None) -> Tensor:
    """The root of positive semidefinite [B, p, p]: by Newton-Schulz, or exact if `iterations` is None."""
    if iterations is None:
        return _ExactRoot.apply(in_float64(matrices)).to(matrices)
    return newton_schulz(matrices, iterations)


def covariance_root(factors: Tensor, iterations: int | None) -> Tensor:
    """The root [B, p, p] of X'X, for X [B, n, p].

    The iteration is a polynomial, so for n < p it runs on the smaller XX', and the root is X'ZX.
    """
    if iterations is None:
        precise = in_float64(factors)
        return matrix_root(precise.mT @ precise, None).to(factors)
    count, width = factors.shape[-2:]
    if count >= width:
        return newton_schulz(factors.mT @ factors, iterations)
    factors = aligned_rows(factors)
    gram = factors @ factors.mT
    scale = trace(gram)[:, None, None]
    inverse = _inverse_root(gram / safe_divisor(scale), iterations) / safe_divisor(safe_sqrt(scale))
    return factors.mT @ (inverse @ factors)


def aligned_rows(factors: Tensor) -> Tensor:
    """X [..., n, p] with zero rows up to a multiple of 8. X'X is unchanged, and products are a third faster."""
    missing = -factors.shape[-2] % 8
    return F.pad(factors, (0, 0, 0, missing)) if missing else factors


def root_trace(eigenvalues: Tensor, iterations: int | None) -> Tensor:
    """tr of `matrix_root` from the matrix's eigenvalues [..., p]: the iteration acts on each alone."""
    if iterations is None:
        return safe_sqrt(_significant(eigenvalues)).sum(-1)
    scale = eigenvalues.sum(-1, keepdim=True)
    unit = eigenvalues.clamp_min(0) / safe_divisor(scale)
    inverse = torch.ones_like(unit)
    for _ in range(iterations):
        inverse = inverse * (1.5 - 0.5 * unit * inverse.square())
    return (unit * inverse * safe_sqrt(scale)).sum(-1)
