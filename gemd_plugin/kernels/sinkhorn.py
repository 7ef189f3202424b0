"""`maths.transport.sinkhorn` in one launch. Each program solves one pair, reading its costs in blocks of rows."""

# Triton would read annotations as Triton types, so the kernels' arguments have none.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor

WARPS = 8
_BLOCK = 4096  # the entries of a block, which gives each thread 16


@triton.jit
def _block(cost, first, n, m, inverse, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Return a block of K = exp((1 - cost) * inverse), from row `first` on. Also its indices, and which are valid."""
    rows = first + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    inside = (rows < n) & (columns < m)
    places = rows * m + columns
    return tl.where(inside, tl.exp((1 - tl.load(cost + places, inside, 1.0)) * inverse), 0.0), places, inside


@triton.jit
def _scaling(weights, sums):
    """Return weights / sums. Beyond the edges of the matrix both are 0, and so is the result."""
    return weights / tl.where(sums > 0, sums, 1.0)


# A binary must depend only on the sizes that were checked. So it may not depend on where a tensor starts.
@triton.jit(do_not_specialize=["cost", "source", "target", "start", "n", "m", "iterations"])
def solve(
    cost, source, target, start, plan, last, n, m, inverse, iterations, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """u = a / Kv needs only one row of K at a time. So a single pass over K gives both u and the next K'u."""
    pair = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, COLUMNS)
    cost += pair * n * m
    plan += pair * n * m
    source += pair * n
    start += pair * n
    last += pair * n
    b = tl.load(target + pair * m + columns, columns < m, 0.0)
    v = b
    for step in range(iterations):
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in range(0, n, ROWS):
            kernel, _, _ = _block(cost, first, n, m, inverse, ROWS, COLUMNS)
            rows = first + tl.arange(0, ROWS)
            if step == 0:
                u = tl.load(start + rows, rows < n, 0.0)
            else:
                u = _scaling(tl.load(source + rows, rows < n, 0.0), tl.sum(kernel * v[None, :], 1))
            sums += u[:, None] * kernel
        v = _scaling(b, tl.sum(sums, 0))
    for first in range(0, n, ROWS):
        kernel, places, inside = _block(cost, first, n, m, inverse, ROWS, COLUMNS)
        rows = first + tl.arange(0, ROWS)
        u = _scaling(tl.load(source + rows, rows < n, 0.0), tl.sum(kernel * v[None, :], 1))
        tl.store(plan + places, u[:, None] * kernel * v[None, :], inside)
        tl.store(last + rows, u, rows < n)


def block_shape(n: int, m: int) -> dict[str, int]:
    columns = triton.next_power_of_2(m)
    return {"ROWS": min(triton.next_power_of_2(n), max(1, _BLOCK // columns)), "COLUMNS": columns}


def sinkhorn(
    cost: Tensor, source: Tensor, target: Tensor, regularisation: float, iterations: int, start: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    pairs, n, m = cost.shape
    if start is None:
        start = source.new_ones(pairs, n)
    plan, last = cost.new_empty(pairs, n, m), cost.new_empty(pairs, n)
    tensors = [cost.contiguous(), source.contiguous(), target.contiguous(), start.contiguous(), plan, last]
    solve[(pairs,)](*tensors, n, m, 1 / float(regularisation), int(iterations), **block_shape(n, m), num_warps=WARPS)
    return plan, last / last.amax(1, keepdim=True)
