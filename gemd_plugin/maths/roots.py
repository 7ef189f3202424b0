"""Matrix square roots: the truncated Newton-Schulz iteration, and the exact root. The input may be singular."""

from typing import Any

import torch
from torch import Tensor

from gemd_plugin.maths.precision import in_float64

MAX_ITERATIONS = 20
"""Rounding gives a singular matrix tiny negative eigenvalues, and those overflow float32 near 30 iterations."""

MAX_FLOAT32_ITERATIONS = 15
"""With more iterations, float32 loses about a percent on a singular matrix."""


def safe_sqrt(values: Tensor) -> Tensor:
    """Like `sqrt`, but the value and the gradient are 0 where the input is (almost) 0."""
    positive = values > torch.finfo(values.dtype).tiny ** 0.75
    return torch.where(positive, values, 1).sqrt() * positive


def safe_divisor(scale: Tensor) -> Tensor:
    """Replace the entries of `scale` that are (almost) 0 by 1, so that 0 / 0 gives 0."""
    return torch.where(scale > torch.finfo(scale.dtype).tiny ** 0.375, scale, 1)


def trace(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=-2, dim2=-1).sum(-1)


def matrix_root(matrices: Tensor, iterations: int | None) -> Tensor:
    """Return the roots of positive semidefinite matrices [B, p, p], by Newton-Schulz. `None` gives the exact roots."""
    if iterations is None:
        return _ExactRoot.apply(in_float64(matrices)).to(matrices)
    return newton_schulz(matrices, iterations)


def covariance_root(factors: Tensor, iterations: int | None) -> Tensor:
    """Return `matrix_root` of X'X, [B, p, p], for factors X [B, n, p].

    Newton-Schulz computes A z(A) for a polynomial z, and X'X z(X'X) = X' z(XX') X. So where n < p, the iteration runs
    on the smaller matrix XX' and gives the same root.
    """
    if iterations is None:
        precise = in_float64(factors)
        return matrix_root(precise.mT @ precise, None).to(factors)
    count, width = factors.shape[-2:]
    if count >= width:
        return newton_schulz(factors.mT @ factors, iterations)
    gram = factors @ factors.mT
    scale = trace(gram)[:, None, None]
    inverse = _inverse_root(gram / safe_divisor(scale), iterations) / safe_divisor(safe_sqrt(scale))
    return factors.mT @ (inverse @ factors)


def root_trace(eigenvalues: Tensor, iterations: int | None) -> Tensor:
    """Return the trace of `matrix_root`, given the matrix's eigenvalues [..., p]. The iteration acts on each alone."""
    if iterations is None:
        return safe_sqrt(_without_rounding_noise(eigenvalues)).sum(-1)
    scale = eigenvalues.sum(-1, keepdim=True)
    unit = eigenvalues.clamp_min(0) / safe_divisor(scale)
    inverse = torch.ones_like(unit)
    for _ in range(iterations):
        inverse = inverse * (1.5 - 0.5 * unit * inverse.square())
    return (unit * inverse * safe_sqrt(scale)).sum(-1)


def newton_schulz(matrices: Tensor, iterations: int) -> Tensor:
    """Approximate the roots of matrices A [B, p, p], which may also be products of two covariances.

    Start from Y = A / tr A and Z = I. Each iteration takes T = (3I - ZY) / 2, Y <- YT and Z <- TZ. The root is then
    Y sqrt(tr A). Few iterations leave small eigenvalues well below their roots, and the papers rely on that.
    """
    if iterations > MAX_FLOAT32_ITERATIONS and matrices.dtype != torch.float64:
        return newton_schulz(in_float64(matrices), iterations).to(matrices)
    scale = trace(matrices)[:, None, None]
    unit = matrices / safe_divisor(scale)
    return unit @ _inverse_root(unit, iterations) * safe_sqrt(scale)


def _inverse_root(unit: Tensor, iterations: int) -> Tensor:
    """Return the last Z of `newton_schulz`, for matrices of trace 1. The last Y is `unit @ Z`.

    Y itself is not needed: a step turns the product ZY into T ZY T.
    """
    product = unit
    step = inverse = _newton_step(product)
    for _ in range(iterations - 1):
        product = torch.bmm(step, torch.bmm(product, step))
        step = _newton_step(product)
        inverse = torch.bmm(step, inverse)
    return inverse


def _newton_step(product: Tensor) -> Tensor:
    """Return T = (3I - ZY) / 2, given ZY."""
    step = product * -0.5
    if torch.compiler.is_compiling():  # a traced graph cannot write through a view
        return step + 1.5 * torch.eye(step.shape[1], dtype=step.dtype, device=step.device)
    step.diagonal(dim1=1, dim2=2).add_(1.5)
    return step


def _without_rounding_noise(eigenvalues: Tensor) -> Tensor:
    """Set the eigenvalues [..., p] that are only rounding errors to 0. A square root would magnify them."""
    floor = eigenvalues.detach().amax(-1, keepdim=True) * eigenvalues.shape[-1] * torch.finfo(eigenvalues.dtype).eps
    return eigenvalues * (eigenvalues > floor)


class _ExactRoot(torch.autograd.Function):
    """The root by eigenvalues. The gradient of `eigh` would divide by their gaps, which are 0 in a singular matrix."""

    @staticmethod
    def forward(ctx: Any, matrices: Tensor) -> Tensor:
        eigenvalues, vectors = torch.linalg.eigh(matrices)
        roots = _without_rounding_noise(eigenvalues).sqrt()
        ctx.save_for_backward(roots, vectors)
        return vectors * roots[..., None, :] @ vectors.mT

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        # For the root S, this solves S X + X S = gradient outside the null space of S.
        roots, vectors = ctx.saved_tensors
        sums = roots[..., :, None] + roots[..., None, :]
        in_eigenbasis = vectors.mT @ gradient @ vectors
        return vectors @ (in_eigenbasis * (sums > 0) / safe_divisor(sums)) @ vectors.mT
