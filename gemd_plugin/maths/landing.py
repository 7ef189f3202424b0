"""The landing algorithm (Ablin and Peyré, 2022): descent on orthogonal matrices without a retraction."""

import torch
from torch import Tensor

_ATTRACTION = 1.0  # lambda
_SAFE_DISTANCE = 0.5  # epsilon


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
