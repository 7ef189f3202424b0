"""Solvers for batches of discrete optimal transport problems.

Each takes costs [B, n, m] between 0 and 2, and the weights `source` [B, n] and `target` [B, m], which have equal sums.
"""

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
"""Below this, Sinkhorn underflows float32, and so it runs in float64."""

_IPOT_FLOAT32_REGULARISATION = 0.1  # the same for IPOT, which multiplies by the kernel again in every step


def _gibbs_kernel(cost: Tensor, regularisation: float, least_in_float32: float) -> Tensor:
    """Return K = exp((1 - cost) / regularisation). The 1 changes no plan, and centres K in the range of floats."""
    if regularisation < least_in_float32:
        cost = in_float64(cost)
    return torch.rsub(cost, 1 / regularisation, alpha=1 / regularisation).exp_()


def _as_rows(weights: Tensor, kernel: Tensor) -> Tensor:
    """Return weights [B, n] as contiguous rows [B, 1, n]. With other strides, `bmm` would copy them one by one."""
    return weights.contiguous()[:, None].to(kernel.device).to(kernel.dtype)


def sinkhorn(
    cost: Tensor, source: Tensor, target: Tensor, regularisation: float, iterations: int, start: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Solve entropic transport by Sinkhorn's iteration (Cuturi, 2013).

    With K = exp(-cost / regularisation), it repeats v = target / K'u and u = source / Kv. The first u is `start`, or 1.

    Returns:
        The plan diag(u) K diag(v), [B, n, m]. Also u [B, n], scaled to a maximum of 1, to be the `start` of a similar
        problem.
    """
    kernel = _gibbs_kernel(cost, regularisation, FLOAT32_REGULARISATION)
    a, b = _as_rows(source, kernel), _as_rows(target, kernel)
    first_u = torch.ones_like(a) if start is None else _as_rows(start, kernel)
    if kernel.requires_grad or a.requires_grad or b.requires_grad:
        every_u, every_v = _Scalings.apply(kernel, a, b, first_u, iterations)
        u, v = every_u[:, -1:], every_v[:, -1:]
    else:
        u, v = deque(_scalings(kernel, a, b, first_u, iterations), maxlen=1).pop()  # keeps only the last step
    plan = (u.mT * kernel).mul_(v)
    return plan.to(cost), (u / u.amax(2, keepdim=True))[:, 0].to(cost)


def _scalings(kernel: Tensor, a: Tensor, b: Tensor, u: Tensor, iterations: int) -> Iterator[tuple[Tensor, Tensor]]:
    transposed = kernel.mT
    for _ in range(iterations):
        v = b / torch.bmm(u, kernel)
        u = a / torch.bmm(v, transposed)
        yield u, v


class _Scalings(torch.autograd.Function):
    """The u [B, T, n] and v [B, T, m] of all T steps, with the exact gradient of those steps.

    Autograd would add an outer product to K's gradient in every half step. It would also square the scalings, which
    overflows float32. Here, if u has the gradient g, then u = a / Kv gives Kv the gradient p = -(g u)(u / a). In the
    same way v gives K'u a gradient q. K's gradient is the sum of p v' + u q' over the steps, which takes two products.
    """

    @staticmethod
    def forward(kernel: Tensor, a: Tensor, b: Tensor, start: Tensor, iterations: int) -> tuple[Tensor, Tensor]:
        every_u, every_v = zip(*_scalings(kernel, a, b, start, iterations), strict=True)
        return torch.cat(every_u, 1), torch.cat(every_v, 1)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*inputs[:4], *output)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        kernel, a, b, start, every_u, every_v = ctx.saved_tensors
        by_step = [tensor.split(1, 1) for tensor in (*gradients, every_u, every_v, -every_u / a, -every_v / b)]
        steps = list(zip(*by_step, strict=True))
        log_u_gradients, log_v_gradients = [], []
        q = torch.zeros_like(b)
        with full_precision(kernel.device):
            for u_gradient, v_gradient, u, v, minus_u_over_a, minus_v_over_b in reversed(steps):
                log_u_gradients.append((u_gradient + torch.bmm(q, kernel.mT)) * u)
                p = log_u_gradients[-1] * minus_u_over_a
                log_v_gradients.append((v_gradient + torch.bmm(p, kernel)) * v)
                q = log_v_gradients[-1] * minus_v_over_b
            a_gradients = torch.cat(log_u_gradients[::-1], 1) / a
            b_gradients = torch.cat(log_v_gradients[::-1], 1) / b
            previous_u = torch.cat([start, every_u[:, :-1]], 1)
            kernel_gradient = -((a_gradients * every_u).mT @ every_v + previous_u.mT @ (b_gradients * every_v))
        return kernel_gradient, a_gradients.sum(1, keepdim=True), b_gradients.sum(1, keepdim=True), None, None


def ipot(cost: Tensor, source: Tensor, target: Tensor, regularisation: float, iterations: int) -> Tensor:
    """Return the plan P [B, n, m] of the inexact proximal point method (IPOT; Xie et al., 2020).

    It repeats Q = P * exp(-cost / regularisation), u = source / Qv, v = target / Q'u and P = diag(u) Q diag(v).
    """
    kernel = _gibbs_kernel(cost, regularisation, _IPOT_FLOAT32_REGULARISATION)
    a, b = _as_rows(source, kernel), _as_rows(target, kernel)
    plan, v = torch.ones_like(kernel), torch.ones_like(b)
    # Entries off the optimal plan shrink geometrically, and subnormal numbers are very slow on a CPU.
    floor = torch.finfo(kernel.dtype).tiny ** 0.6
    for _ in range(iterations):
        proximal = plan * kernel
        u = a / torch.bmm(v, proximal.mT)
        v = b / torch.bmm(u, proximal)
        plan = (u.mT * proximal * v).clamp_min(floor)
    return plan.to(cost)


def network_simplex(cost: Tensor, source: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Solve the problems exactly, with POT on the CPU.

    Returns:
        The plan [B, n, m] and the dual potentials [B, n] and [B, m]. Autograd sees them as constants. They are the
        gradients of the optimal cost for `cost`, `source` and `target`.
    """
    import ot  # slow to import

    costs, sources, targets = (value.detach().cpu().double().contiguous().numpy() for value in (cost, source, target))
    plans, rows, columns = np.empty_like(costs), np.empty_like(sources), np.empty_like(targets)
    for index, (pair_cost, a, b) in enumerate(zip(costs, sources, targets, strict=True)):
        balanced = b * (a.sum() / b.sum())  # POT refuses sums that differ by rounding
        plans[index], log = ot.emd(a, balanced, pair_cost, numItermax=10**7, log=True)
        rows[index], columns[index] = log["u"], log["v"]
    return (torch.from_numpy(plans).to(cost), torch.from_numpy(rows).to(cost), torch.from_numpy(columns).to(cost))
