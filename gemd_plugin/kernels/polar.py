"""`maths.gaussians.polar_steps`, which skips matrices of zeros without the CPU having to know which they are."""

# Triton would read annotations as Triton types, so the kernels' arguments have none.
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

WARPS = 4
TILE = {"SIDE": 64, "DEPTH": 16}


@triton.jit
def _product(left, right, row_stride, column_stride, n, m, depth, SIDE: tl.constexpr, DEPTH: tl.constexpr):
    """Return this program's tile of left [n, depth] times right [depth, m], its indices, and which are valid."""
    rows = tl.program_id(1) * SIDE + tl.arange(0, SIDE)[:, None]
    columns = tl.program_id(2) * SIDE + tl.arange(0, SIDE)[None, :]
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for first in range(0, depth, DEPTH):
        across = first + tl.arange(0, DEPTH)[None, :]
        down = first + tl.arange(0, DEPTH)[:, None]
        a = tl.load(left + rows * depth + across, (rows < n) & (across < depth), 0.0)
        b = tl.load(right + down * row_stride + columns * column_stride, (down < depth) & (columns < m), 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    return total, rows * m + columns, (rows < n) & (columns < m)


@triton.jit
def square(live, value, squares, n, p, SIDE: tl.constexpr, DEPTH: tl.constexpr):
    """Compute squares = value value', for the matrices that `live` marks as not zero."""
    pair = tl.program_id(0).to(tl.int64)
    if tl.load(live + pair) != 0:
        value += pair * n * p
        total, places, inside = _product(value, value, 1, p, n, n, p, SIDE, DEPTH)
        tl.store(squares + pair * n * n + places, total, inside)


@triton.jit
def advance(live, squares, old, new, weight, n, p, SIDE: tl.constexpr, DEPTH: tl.constexpr):
    """Compute new = 1.5 old - weight * squares old, for the matrices that `live` marks as not zero."""
    pair = tl.program_id(0).to(tl.int64)
    if tl.load(live + pair) != 0:
        old += pair * n * p
        total, places, inside = _product(squares + pair * n * n, old, p, 1, n, p, n, SIDE, DEPTH)
        tl.store(new + pair * n * p + places, 1.5 * tl.load(old + places, inside) - weight * total, inside)


def polar_steps(start: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    count, n, p = start.shape
    value = slope = start = start.contiguous()
    live = start.flatten(1).any(1).to(torch.int32)
    squares = start.new_empty(count, n, n)
    # A step reads one slot and writes the other. Views of one tensor could start unaligned, and get another binary.
    slots = [(torch.zeros_like(start), torch.zeros_like(start)) for _ in range(2)]
    down, across = triton.cdiv(n, TILE["SIDE"]), triton.cdiv(p, TILE["SIDE"])
    for step in range(steps):
        new_value, new_slope = slots[step % 2]
        square[count, down, down](live, value, squares, n, p, **TILE, num_warps=WARPS)
        advance[count, down, across](live, squares, value, new_value, 0.5, n, p, **TILE, num_warps=WARPS)
        advance[count, down, across](live, squares, slope, new_slope, 1.5, n, p, **TILE, num_warps=WARPS)
        value, slope = new_value, new_slope
    return value, slope
