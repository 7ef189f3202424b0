"""Discrete optimal transport, batched: costs [B, n, m], and weights [B, n] and [B, m] of equal totals."""

import numpy as np
import torch
from torch import Tensor

MIN_REGULARISATION = 0.003
"""Below this, exp(-cost / regularisation) underflows float64 for costs up to 2."""

_FLOAT32_REGULARISATION = 0.025


def sinkhorn(cost: Tensor, source: Tensor, target: Tensor, regularisation: float, iterations: int) -> Tensor:
    """The entropic plan diag(u) K diag(v), K = exp(-cost / regularisation): from u = 1, v = b/K'u, u = a/Kv."""
    # The backward pass squares the scalings, which overflows float32 at any usual regularisation.
    if (regularisation < _FLOAT32_REGULARISATION or cost.requires_grad) and cost.dtype != torch.float64:
        return sinkhorn(cost.double(), source.double(), target.double(), regularisation, iterations).to(
            cost.dtype
        )
    # v absorbs a shift of each column, which keeps the kernel's entries away from underflow.
    kernel = (cost.detach().amin(-2, keepdim=True) - cost).div_(regularisation).exp_()
    transposed = kernel.mT.contiguous()  # row vector times matrix is the fast product
    source, target = source[:, None], target[:, None]
    rows, columns = torch.ones_like(source), target
    for _ in range(iterations):
        columns = target / torch.bmm(rows, kernel)
        rows = source / torch.bmm(columns, transposed)
    return rows.mT * kernel * columns


def ipot(cost: Tensor, source: Tensor, target: Tensor, regularisation: float, iterations: int) -> Tensor:
    """The inexact proximal point plan: Q = P * exp(-cost / beta), u = a/Qv, v = b/Q'u, P = diag(u) Q diag(v)."""
    if regularisation < _FLOAT32_REGULARISATION and cost.dtype != torch.float64:
        return ipot(cost.double(), source.double(), target.double(), regularisation, iterations).to(
            cost.dtype
        )
    kernel = (cost.detach().amin(-1, keepdim=True) - cost).div_(regularisation).exp_()
    source, target = source[:, None], target[:, None]
    plan, columns = torch.ones_like(cost), torch.ones_like(target)
    # Entries off the optimal plan shrink geometrically, and subnormal numbers are very slow on a CPU.
    floor = torch.finfo(cost.dtype).tiny ** 0.6
    for _ in range(iterations):
        proximal = plan * kernel
        rows = source / torch.bmm(columns, proximal.mT)
        columns = target / torch.bmm(rows, proximal)
        plan = (rows.mT * proximal * columns).clamp_min(floor)
    return plan


def network_simplex(cost: Tensor, source: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The exact plan [B, n, m] and its dual potentials [B, n], [B, m], as constants. Solved by POT on the CPU.

    They are the optimal cost's gradients for `cost`, `source` and `target`.
    """
    import ot  # slow to import

    costs, sources, targets = (
        value.detach().double().cpu().contiguous().numpy() for value in (cost, source, target)
    )
    plans, rows, columns = np.empty_like(costs), np.empty_like(sources), np.empty_like(targets)
    for index, (pair_cost, a, b) in enumerate(zip(costs, sources, targets, strict=True)):
        balanced = b * (a.sum() / b.sum())
        plans[index], log = ot.emd(a, balanced, pair_cost, numItermax=10**7, log=True)
        rows[index], columns[index] = log["u"], log["v"]
    return (
        torch.from_numpy(plans).to(cost),
        torch.from_numpy(rows).to(cost),
        torch.from_numpy(columns).to(cost),
    )
