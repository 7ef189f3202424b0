"""Discrete optimal transport, batched: costs [B, n, m] from 0 to 2, and weights [B, n] and [B, m] of equal totals."""

import numpy as np
import torch
from torch import Tensor

from gemd_plugin.maths.precision import in_float64

MIN_REGULARISATION = 0.003
"""Below this, exp(-cost / regularisation) underflows float64."""

FLOAT32_REGULARISATION = 0.025
"""Below this, it underflows float32."""


def _kernel(cost: Tensor, regularisation: float, *, precise: bool) -> Tensor:
    """exp(-cost / regularisation), times a constant that the scalings absorb and that centres its range on 1."""
    if precise or regularisation < FLOAT32_REGULARISATION:
        cost = in_float64(cost)
    return torch.rsub(cost, 1 / regularisation, alpha=1 / regularisation).exp_()


def _as_rows(weights: Tensor, kernel: Tensor) -> Tensor:
    """[B, 1, n]. The scalings inherit these strides, and bmm copies strided rows one by one."""
    return weights.contiguous()[:, None].to(kernel.device).to(kernel.dtype)


def sinkhorn(
    cost: Tensor, source: Tensor, target: Tensor, regularisation: float, iterations: int, start: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The entropic plan diag(u) K diag(v), K = exp(-cost / regularisation), and u [B, n], scaled to a maximum of 1.

    From u = `start`, or 1, it repeats v = b / K'u, u = a / Kv.
    """
    # The backward pass squares the scalings, which overflows float32 at any usual regularisation.
    kernel = _kernel(cost, regularisation, precise=cost.requires_grad or source.requires_grad)
    transposed, source, target = kernel.mT, _as_rows(source, kernel), _as_rows(target, kernel)
    rows, columns = torch.ones_like(source) if start is None else _as_rows(start, kernel), target
    for _ in range(iterations):
        columns = target / torch.bmm(rows, kernel)
        rows = source / torch.bmm(columns, transposed)
    return (rows.mT * kernel).mul_(columns).to(cost), (rows / rows.amax(2, keepdim=True))[:, 0].to(cost)


def ipot(cost: Tensor, source: Tensor, target: Tensor, regularisation: float, iterations: int) -> Tensor:
    """The inexact proximal point plan: Q = P * exp(-cost / beta), u = a/Qv, v = b/Q'u, P = diag(u) Q diag(v)."""
    kernel = _kernel(cost, regularisation, precise=regularisation < 0.1)
    source, target = _as_rows(source, kernel), _as_rows(target, kernel)
    plan, columns = torch.ones_like(kernel), torch.ones_like(target)
    # Entries off the optimal plan shrink geometrically, and subnormal numbers are very slow on a CPU.
    floor = torch.finfo(kernel.dtype).tiny ** 0.6
    for _ in range(iterations):
        proximal = plan * kernel
        rows = source / torch.bmm(columns, proximal.mT)
        columns = target / torch.bmm(rows, proximal)
        plan = (rows.mT * proximal * columns).clamp_min(floor)
    return plan.to(cost)


def network_simplex(cost: Tensor, source: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The exact plan [B, n, m] and its dual potentials [B, n], [B, m], as constants. Solved by POT on the CPU.

    They are the optimal cost's gradients for `cost`, `source` and `target`.
    """
    import ot  # slow to import

    costs, sources, targets = (value.detach().cpu().double().contiguous().numpy() for value in (cost, source, target))
    plans, rows, columns = np.empty_like(costs), np.empty_like(sources), np.empty_like(targets)
    for index, (pair_cost, a, b) in enumerate(zip(costs, sources, targets, strict=True)):
        balanced = b * (a.sum() / b.sum())
        plans[index], log = ot.emd(a, balanced, pair_cost, numItermax=10**7, log=True)
        rows[index], columns[index] = log["u"], log["v"]
    return (torch.from_numpy(plans).to(cost), torch.from_numpy(rows).to(cost), torch.from_numpy(columns).to(cost))
