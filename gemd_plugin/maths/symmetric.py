"""Symmetric matrices as vectors of their upper triangle."""

import math
from functools import lru_cache

import torch
from torch import Tensor


def triangle_size(side: int) -> int:
    return side * (side + 1) // 2


def triangle_side(size: int) -> int:
    """Return the side of the largest matrix whose triangle has at most `size` entries."""
    return (math.isqrt(8 * size + 1) - 1) // 2


@lru_cache(maxsize=16)
def _layout(side: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Return the triangle's indices in the flattened matrix, its weights, and the matrix's indices in the triangle."""
    with torch.inference_mode(False):  # a later caller may need these cached tensors in autograd
        rows, columns = torch.triu_indices(side, side, device=device)
        weights = torch.full(rows.shape, math.sqrt(2), dtype=dtype, device=device).masked_fill(rows == columns, 1)
        places = rows.new_empty(side, side)
        places[rows, columns] = places[columns, rows] = torch.arange(len(rows), device=device)
        return rows * side + columns, weights, places.flatten()


def _select(vectors: Tensor, indices: Tensor) -> Tensor:
    """The same as `vectors[..., indices]`, but twice as fast on a CPU."""
    return vectors.reshape(-1, vectors.shape[-1]).index_select(1, indices).view(*vectors.shape[:-1], -1)


def to_triangle(matrices: Tensor, *, isometric: bool = True) -> Tensor:
    """Return the upper triangles [..., p(p+1)/2] of matrices [..., p, p], row by row.

    With `isometric`, entries off the diagonal are multiplied by sqrt(2). The dot product of two triangles is then
    tr(AB), for symmetric A and B.
    """
    entries, weights, _ = _layout(matrices.shape[-1], matrices.dtype, matrices.device)
    triangle = _select(matrices.flatten(-2), entries)
    return triangle * weights if isometric else triangle


def from_triangle(vectors: Tensor) -> Tensor:
    """Return the symmetric matrices [..., p, p] of isometric triangles [..., p(p+1)/2]. It undoes `to_triangle`."""
    side = triangle_side(vectors.shape[-1])
    _, weights, places = _layout(side, vectors.dtype, vectors.device)
    return _select(vectors / weights, places).unflatten(-1, (side, side))
