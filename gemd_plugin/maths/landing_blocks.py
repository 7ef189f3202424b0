"""Learning GEMD-T's orthogonal matrix in a few blocks of steps, beside SGD in the span of the support.

With M_k = U W_k, a landing step turns U, and with it M_k and its velocity, by -lr sum_k skew(G_k M_k'), where G_k
is M_k's gradient. These turns are small. So the descent first runs without them; its steps are grouped into
blocks of equal progress; each block gives one turn from its summed gradients and mean weights; and the descent
runs again with what the turns add to the support's logits.

Arrays over time have the steps first, as `softmax_descent` records them.
"""

from functools import lru_cache, partial
from itertools import pairwise
from typing import NamedTuple

import torch
from scipy.linalg import helmert
from torch import Tensor

from gemd_plugin.maths.chunks import in_chunks
from gemd_plugin.maths.roots import nonzero
from gemd_plugin.maths.span import Sgd, softmax_descent
from gemd_plugin.maths.symmetric import from_triangle, to_triangle, triangle_side

MAX_RECORD = 2**28
"""Steps x ways x support size. Up to three arrays of this size are held: 3 GB."""

# These bear only on how closely few blocks follow the step-for-step iteration. They were set on real maps.
_PROGRESS_POWER = 0.6  # between blocks of equal length (0) and blocks of equal summed gradient (1)
_FELT_POWER = 0.5  # how much more a step with a large gradient counts within its block
_LAG_SHARE = 0.6  # how well the last turn stands for its neighbours

_UNPACKED_SUPPORT = 64  # up to here, unpacking the roots once costs less than unpacking every sum of them


class Blocks(NamedTuple):
    """What each block's turn is made of, and its timing.

    `coefficients` [E, blocks, 3, ways, N] give three sets of matrices in the span of the support:
    the summed gradient, each step weighted by how far momentum will still carry it; the weights that the gradients
    met; and those that the turn acts on, which are later ones, since U has momentum too, and include the velocity.
    """

    coefficients: Tensor
    ramps: Tensor  # [E, steps + 1, blocks]: how much of the block's turn has reached the logits before each step
    lags: Tensor  # [E, blocks]: the turns that the block's gradients met, less the finished ones, in units of the last


def summed_products(first: Tensor, second: Tensor, shared: bool) -> Tensor:
    """A_k' B_k for [E, ways, p, p], summed over the classes if they share one U."""
    return (first.flatten(1, 2).mT @ second.flatten(1, 2))[:, None] if shared else first.mT @ second


def times_transpose(matrices: Tensor, rotations: Tensor) -> Tensor:
    """A_k U' for [E, ways, p, p] and U [E, 1 or ways, p, p]."""
    if rotations.shape[1] > 1:
        return matrices @ rotations.mT
    return (matrices.flatten(1, 2) @ rotations[:, 0].mT).view_as(matrices)


def descend_in_blocks(
    gram: Tensor, roots: Tensor, onehot: Tensor, sgd: Sgd, count: int, shared: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Fit E episodes whose support has covariance roots [E, N, p(p+1)/2].

    Returns the coefficients [E, ways, N], the part of the weights outside their span [E, ways, p(p+1)/2], and U.
    """
    episodes, ways, side = len(gram), len(onehot), triangle_side(roots.shape[2])
    if sgd.steps * max(onehot.numel(), sgd.steps) > MAX_RECORD:
        raise ValueError(
            f"{ways} classes, {onehot.shape[1]} support images and {sgd.steps} steps are too many to learn U from. "
            "Set rotation=None, which changes the logits very little, or use fewer images."
        )
    rotations = torch.eye(side, dtype=gram.dtype, device=gram.device).repeat(episodes, 1 if shared else ways, 1, 1)
    # Gradients and weights sum to 0 over the classes, so under one U, ways - 1 orthonormal contrasts stand for them.
    basis = (torch.from_numpy(helmert(ways)) if shared and ways > 1 else torch.eye(ways, device="cpu")).to(gram)
    outside, change = gram.new_zeros(2, episodes, len(basis), side, side)
    effects = gram.new_zeros(episodes, count, onehot.numel())  # of each block's turn on the support's logits
    ramps = gram.new_zeros(episodes, sgd.steps + 1, count)

    def offsets() -> Tensor:
        return (ramps[:, :-1] @ effects).unflatten(2, onehot.shape).transpose(0, 1)

    # The later half of the blocks follows the descent as the earlier turns have changed it.
    for start, stop in pairwise(sorted({0, count // 2, count})):
        path, residuals = softmax_descent(gram, onehot, sgd, offsets() if start else None, record=True)
        if not start:
            shares = _shares(residuals, count)
        blocks, half = _summarise(gram, path, residuals, shares, sgd), slice(start, stop)
        del path, residuals
        ramps[..., half] = blocks.ramps[..., half]
        # The descent is fastest on many episodes at once, the turns on few enough to stay in the cache.
        given = roots, (basis @ blocks.coefficients[:, half]).flatten(2, 3), blocks.lags[:, half], ramps[:, -1, half]
        found = in_chunks(partial(_turn, sgd.lr), *given, rotations, outside, change, cost=4 * ways * side**2)
        effects[:, half] = (basis.T @ found).flatten(2)
    coefficients = softmax_descent(gram, onehot, sgd, offsets())[0][-1]
    return coefficients, basis.T / 2 @ to_triangle(outside + outside.mT), rotations


def _turn(
    lr: float,
    roots: Tensor,
    coefficients: Tensor,
    lags: Tensor,
    arrived: Tensor,
    rotations: Tensor,
    outside: Tensor,
    last_change: Tensor,
) -> Tensor:
    """Take the given blocks' turns, and return their effects on the support's logits, [E, blocks, ways, N].

    Updates in place `rotations` (U), `outside` (M_k', less its part in the span) and `last_change` (of M_k').
    """
    packed = roots.shape[1] > _UNPACKED_SUPPORT
    roots = roots if packed else from_triangle(roots).flatten(2)
    change, changes = last_change, []
    for block in range(coefficients.shape[1]):
        sums = coefficients[:, block] @ roots
        gradient, weights, turned = (from_triangle(sums) if packed else sums.unflatten(2, change.shape[2:])).chunk(3, 1)
        weights.add_(outside).addcmul_(change, lags[:, block, None, None, None], value=_LAG_SHARE)
        pull = summed_products(gradient, weights, rotations.shape[1] == 1)
        skew = (pull.mT - pull).mul_(lr / 2).nan_to_num_(0, 0, 0)
        skew /= torch.linalg.matrix_norm(skew, keepdim=True).clamp_min(1)  # as landing bounds its step
        turn = skew + skew @ skew / 2  # many small landing steps compose to exp(skew)
        rotations += turn @ rotations
        change = times_transpose(turned.add_(outside), turn)
        outside.addcmul_(change, arrived[:, block, None, None, None])
        changes.append(to_triangle(change + change.mT).div_(2) if packed else change.flatten(2))
    last_change.copy_(change)
    return (torch.cat(changes, 1) @ roots.mT).unflatten(1, (len(changes), -1))


def _shares(residuals: Tensor, count: int) -> Tensor:
    """[E, blocks, steps]: the share of each step that falls in each block."""
    progress = residuals.flatten(2).norm(dim=2).T.pow(_PROGRESS_POWER).add_(1e-12).double()[:, None]
    progress *= count / progress.sum(2, keepdim=True)
    ends = progress.cumsum(2) - torch.arange(count, device=progress.device)[:, None]
    return ((ends.clamp(0, 1) - (ends - progress).clamp(0, 1)) / progress).to(residuals.dtype)


@lru_cache(maxsize=2)
def _carry(sgd: Sgd, dtype: torch.dtype, device: torch.device) -> Tensor:
    """[steps, steps]: how much of the row's gradient is in the column's velocity."""
    steps = torch.arange(sgd.steps, dtype=dtype, device=device)
    carry = (sgd.momentum ** (steps - steps[:, None]).clamp_min(0)).triu()
    return carry * (carry > 1e-7)  # subnormal numbers are slow


def _summarise(gram: Tensor, path: Tensor, residuals: Tensor, shares: Tensor, sgd: Sgd) -> Blocks:
    carry = _carry(sgd, gram.dtype, gram.device)
    shape, pending = path.shape[2:], 1 / (1 - sgd.momentum)
    path, residuals = path.flatten(2).transpose(0, 1), residuals.flatten(2).transpose(0, 1)
    before, after = path[:, :-1], path[:, 1:]

    felt = shares * residuals.norm(dim=2)[:, None] ** _FELT_POWER
    felt /= nonzero(felt.sum(2, keepdim=True))
    acting = felt @ carry
    acting /= nonzero(acting.sum(2, keepdim=True))
    gradient = (shares * carry.sum(1) / shape[1]) @ residuals
    turned = torch.lerp(acting @ before, acting @ after, pending)

    # A turn of the weights shows in the logits at once, a turn of their velocity as momentum plays out.
    sizes = (turned.unflatten(2, shape).flatten(1, 2) @ gram).view_as(turned) @ path.mT
    whole, at_once = acting * torch.lerp(sizes[..., :-1], sizes[..., 1:], pending), acting * sizes[..., 1:]
    arrived = (whole.cumsum(2) - (whole - at_once) @ carry) / nonzero(whole.sum(2, keepdim=True))
    decayed = arrived * (-sgd.lr * sgd.weight_decay * pending * arrived.abs().cumsum(2)).exp()
    ramps = torch.nn.functional.pad(decayed.clamp(-2, 2), (1, 0)).mT
    coefficients = torch.stack([gradient, felt @ before, turned], 2).unflatten(3, shape)
    met = felt @ ramps[:, :-1]
    lags = (met - ramps[:, -1:]).tril(-1).sum(2) + met.diagonal(dim1=1, dim2=2) / 2
    return Blocks(coefficients, ramps, lags)
