"""Discrete optimal transport, batched: costs [B, n, m] from 0 to 2, and weights [B, n] and [B, m] of equal totals."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gemd_plugin.maths.precision import full_precision, in_float64

MIN_REGULARISATION = 0.003
"""Below this, exp(-cost / regularisation) underflows float64."""

FLOAT32_REGULARISATION = 0.025
"""Below this, it underflows float32."""


def _kernel(cost: Tensor, regularisation: float, least_in_float32: float) -> Tensor:
    """exp(-cost / regularisation), times a constant that the scalings absorb and that centres its range on 1."""
    if regularisation < least_in_float32:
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
    kernel = _kernel(cost, regularisation, FLOAT32_REGULARISATION)
    source, target = _as_rows(source, kernel), _as_rows(target, kernel)
    problem = kernel, source, target, torch.ones_like(source) if start is None else _as_rows(start, kernel), iterations
    if kernel.requires_grad or source.requires_grad or target.requires_grad:
        rows, columns = (side[:, -1:] for side in _Scalings.apply(*problem))
    else:
        ((rows, columns),) = deque(_scalings(*problem), maxlen=1)
    return (rows.mT * kernel).mul_(columns).to(cost), (rows / rows.amax(2, keepdim=True))[:, 0].to(cost)


def _scalings(kernel: Tensor, a: Tensor, b: Tensor, u: Tensor, iterations: int) -> Iterator[tuple[Tensor, Tensor]]:
    transposed = kernel.mT
    for _ in range(iterations):
        v = b / torch.bmm(u, kernel)
        u = a / torch.bmm(v, transposed)
        yield u, v


class _Scalings(torch.autograd.Function):
    """Every step's u [B, T, n] and v [B, T, m], with the gradient of the steps as they were taken.

    Autograd would add an outer product to K's gradient at each half step, and would square the scalings, which
    overflows float32. Here u = a / Kv hands Kv the gradient p = -(g u)(u / a), v likewise hands K'u a gradient q, and
    one product sums p v' + u q' over the steps.
    """

    @staticmethod
    def forward(kernel: Tensor, a: Tensor, b: Tensor, start: Tensor, iterations: int) -> tuple[Tensor, Tensor]:
        rows, columns = zip(*_scalings(kernel, a, b, start, iterations), strict=True)
        return torch.cat(rows, 1), torch.cat(columns, 1)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*inputs[:4], *output)

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        kernel, a, b, start, rows, columns = ctx.saved_tensors
        steps = (side.split(1, 1)[::-1] for side in (*given, rows, columns, -rows / a, -columns / b))
        for_log_u, for_log_v, q = [], [], torch.zeros_like(b)
        with full_precision(kernel.device):
            for for_u, for_v, u, v, u_over_a, v_over_b in zip(*steps, strict=True):
                for_log_u.append((for_u + torch.bmm(q, kernel.mT)) * u)
                for_log_v.append((for_v + torch.bmm(for_log_u[-1] * u_over_a, kernel)) * v)
                q = for_log_v[-1] * v_over_b
            for_a, for_b = torch.cat(for_log_u[::-1], 1) / a, torch.cat(for_log_v[::-1], 1) / b
            earlier = torch.cat([start, rows[:, :-1]], 1)
            for_kernel = -((for_a * rows).mT @ columns + earlier.mT @ (for_b * columns))
        return for_kernel, for_a.sum(1, keepdim=True), for_b.sum(1, keepdim=True), None, None


def ipot(cost: Tensor, source: Tensor, target: Tensor, regularisation: float, iterations: int) -> Tensor:
    """The inexact proximal point plan: Q = P * exp(-cost / beta), u = a/Qv, v = b/Q'u, P = diag(u) Q diag(v)."""
    kernel = _kernel(cost, regularisation, 0.1)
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
