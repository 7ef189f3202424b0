"""The landing algorithm (Ablin and Peyré, 2022), which descends on orthogonal matrices, and its form in blocks.

GEMD-T's logits depend on M_k = U W_k alone. With G_k the gradient of M_k and skew(X) = (X - X') / 2, a landing step
multiplies U, and with it each M_k, by I + T, where the turn T is -lr sum_k skew(G_k M_k') after momentum. Turns are
small, so they can be found from a descent that leaves them out, and summed over a few blocks of steps.
docs/gemd-t.md derives the equations.
"""

from functools import lru_cache

import torch
import torch.nn.functional as F
from scipy.linalg import helmert
from torch import Tensor

from gemd_plugin.maths.roots import safe_divisor
from gemd_plugin.maths.span import Sgd, delayed
from gemd_plugin.maths.symmetric import from_triangle, to_triangle, triangle_side

_ATTRACTION = 1.0  # lambda
_SAFE_DISTANCE = 0.5  # epsilon

_STEP_POWER = 0.6  # set on real maps: 0 gives blocks of equal length, and 1 blocks of equal summed gradient
_UNPACKED_SUPPORT = 64  # up to here, unpacking the roots once costs less than unpacking every sum of them


def relative_gradient(matrix: Tensor, gradient: Tensor) -> Tensor:
    """psi = (G U' - U G') / 2, for [..., p, p]."""
    product = gradient @ matrix.mT
    return (product - product.mT) / 2


def landing_step(matrix: Tensor, direction: Tensor, lr: float) -> Tensor:
    """U - eta (B + lambda (UU' - I)) U, where B is the relative gradient or its momentum.

    eta is `lr`, cut where needed to keep |UU' - I| below epsilon.
    """
    identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    deviation = matrix @ matrix.mT - identity
    field = (direction + _ATTRACTION * deviation) @ matrix
    distance = torch.linalg.matrix_norm(deviation, keepdim=True)
    speed = torch.linalg.matrix_norm(field, keepdim=True).square()
    pull = _ATTRACTION * distance * (1 - distance)
    safe = (pull + (pull.square() + (speed * (_SAFE_DISTANCE - distance)).clamp_min(0)).sqrt()) / (speed + 1e-7)
    return matrix - safe.nan_to_num(0).clamp_max(min(lr, 1 / (2 * _ATTRACTION))) * field


def by_rotation(matrices: Tensor, rotations: int) -> Tensor:
    """[ways, p, p] as [rotations, -1, p]. Classes that share a U are stacked, so that one product serves them all."""
    return matrices.reshape(rotations, -1, matrices.shape[-1])


def summarise_blocks(gram: Tensor, residuals: Tensor, sgd: Sgd, blocks: int) -> tuple[Tensor, Tensor]:
    """Split a descent's steps into blocks, given its residuals R [steps, E, ways, N].

    Returns, as coefficients of the support [E, blocks, 3, ways, N], each block's summed gradient G, the mean weights
    M that those gradients met, and the mean weights L that its turn acts on. Also returns the share of each block's
    change that has reached the weights before each step and after the last, [E, blocks, steps + 1].
    """
    shape, residuals = residuals.shape[2:], residuals.flatten(2).transpose(0, 1)
    influence, horizon = sgd.influence(gram), 1 / (1 - sgd.momentum)
    powers = sgd.momentum ** torch.arange(sgd.steps, dtype=gram.dtype, device=gram.device)
    momentum = delayed(powers * (powers > 1e-7))  # subnormal numbers are slow

    # Step t has the weight |R_t|^0.6. Each block holds the same total, and a step may straddle two.
    sizes = residuals.norm(dim=2)[:, None].pow(_STEP_POWER) + 1e-12
    sizes = sizes * (blocks / sizes.sum(2, keepdim=True))
    ends = sizes.cumsum(2) - torch.arange(blocks, device=gram.device)[:, None]
    weights = ends.clamp(0, 1).diff(dim=2, prepend=torch.zeros_like(ends[..., :1]))
    timing = F.normalize(weights @ momentum, p=1, dim=2)  # when U makes the block's turn: it has momentum too

    # A turn acts on the velocity as well, and so on the point to which momentum is carrying the weights.
    before, after = influence[:, :-1], influence[:, 1:]
    ahead = before.lerp(after, horizon)
    of_steps = [weights / sizes * momentum.sum(1), weights @ before.T, timing @ ahead.T]
    sums = (torch.stack(of_steps, 2).flatten(1, 2) @ residuals).unflatten(1, (blocks, 3)).unflatten(3, shape)

    # Measured along L, the weights' part of a change shows at once, and the velocity's part as momentum plays out.
    along = (sums[:, :, 2].flatten(1, 2) @ gram).view(len(gram), blocks, -1) @ residuals.mT
    whole, at_once = timing * (along @ ahead), timing * (along @ after)
    shares = (whole.cumsum(2) - (whole - at_once) @ momentum) / safe_divisor(whole.sum(2, keepdim=True))
    decay = (-sgd.lr * sgd.weight_decay * horizon * shares.abs().cumsum(2)).exp()
    return sums, F.pad((shares * decay).clamp(-2, 2), (1, 0))  # an oscillating descent can give any share


def take_turns(roots: Tensor, sums: Tensor, shares: Tensor, lr: float, shared: bool) -> tuple[Tensor, Tensor, Tensor]:
    """One episode's turns, from its roots [N, p(p+1)/2], its blocks' sums and their last shares [blocks].

    Block by block, with D = 0 at first: T = -lr sum_k skew(G_k (M_k + D_k)'), and D_k gains share * T (L_k + D_k).
    Returns what each block adds to the support's logits [blocks, ways, N], the triangles of D's symmetric part
    [ways, p(p+1)/2], and U [1 or ways, p, p].
    """
    ways, side, packed = sums.shape[2], triangle_side(roots.shape[1]), len(roots) > _UNPACKED_SUPPORT
    basis, rotations = _class_basis(ways, shared, roots.dtype, roots.device), 1 if shared else ways
    roots = roots if packed else from_triangle(roots).flatten(1)
    # The matrices are held transposed, which leaves the symmetric G, M and L as they are.
    moved, total, effects = roots.new_zeros(len(basis), side, side), roots.new_zeros(rotations, side, side), []
    for coefficients, share in zip(basis @ sums, shares, strict=True):
        matrices = coefficients @ roots
        matrices = from_triangle(matrices) if packed else matrices.unflatten(2, (side, side))
        matrices[1:].add_(moved)
        gradient, met, acted_on = (by_rotation(part, rotations) for part in matrices)
        product = gradient.mT @ met
        turn = (product.mT - product).mul_(lr / 2).nan_to_num_(0, 0, 0)
        turn /= torch.linalg.matrix_norm(turn, keepdim=True).clamp_min(1)  # as landing bounds its step
        change = (acted_on @ turn.mT).view_as(moved)
        moved.addcmul_(change, share)
        total += turn
        effects.append((to_triangle(change + change.mT) / 2 if packed else change.flatten(1)) @ roots.T)
    # Many small turns compose to exp(total), the fourth power of exp(total / 4).
    identity = torch.eye(side, dtype=roots.dtype, device=roots.device)
    rotation = torch.baddbmm(identity + total / 4, total, total, alpha=1 / 32).matrix_power(4)
    return basis.T @ torch.stack(effects), basis.T / 2 @ to_triangle(moved + moved.mT), rotation


@lru_cache(maxsize=128)
def _class_basis(ways: int, shared: bool, dtype: torch.dtype, device: torch.device) -> Tensor:
    """G, M and L sum to 0 over the classes. So under one U, ways - 1 orthonormal contrasts stand for the classes."""
    basis = torch.from_numpy(helmert(ways)) if shared and ways > 1 else torch.eye(ways, device="cpu")
    return basis.to(device, dtype)
