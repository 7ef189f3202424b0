"""The span's softmax descent as heads use it: a Triton kernel on CUDA, and gradients for the Gram matrix."""

import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gemd_plugin.errors import ModelWarning
from gemd_plugin.kernels.dispatch import Kernel
from gemd_plugin.maths.precision import full_precision
from gemd_plugin.maths.span import PaddedEpisodes, Sgd, pad_episodes, softmax_descent


def _first_case(device: torch.device, *, linearised: bool = False) -> tuple[Any, ...]:
    """Two ragged episodes, the larger of more than one tile."""
    vectors = torch.arange(130 * 9, dtype=torch.float32, device=device).square().sin().view(130, 9)
    targets = torch.arange(130, device=device) % 5
    padded = pad_episodes([vectors @ vectors.T / 20, vectors[:3] @ vectors[:3].T], [targets, targets[:3]], 5)
    offsets = padded.onehot * vectors[0, :5, None, None, None]
    given = padded.gram, padded.onehot, offsets if linearised else offsets + padded.mask, Sgd(5, 0.1, 0.9, 0.1), True
    return (*given, (padded.mask - offsets).softmax(2)) if linearised else given


def _suits(gram: Tensor, onehot: Tensor, *_: object) -> bool:
    """The kernel gives an episode one multiprocessor. Past this size, a step's arithmetic outlasts torch's launches."""
    ways, count = onehot.shape[1:]
    return ways <= 128 and max(ways, 16) * count**2 <= 2**22


DESCENT = Kernel(softmax_descent, "gemd_plugin.kernels.descent", _first_case, _suits)
ADJOINT = Kernel(softmax_descent, DESCENT.module, partial(_first_case, linearised=True), _suits)


def descend(episodes: PaddedEpisodes, sgd: Sgd, offsets: Tensor | None = None) -> Tensor:
    """The coefficients [E, ways, N] that `softmax_descent` ends with. `offsets` include the mask and are constants."""
    offsets = episodes.mask.expand(sgd.steps, -1, -1, -1) if offsets is None else offsets
    if torch.is_grad_enabled() and episodes.gram.requires_grad:
        if sgd.can_record(*episodes.onehot.shape[1:]):
            return _Descent.apply(episodes.gram, episodes.onehot, offsets, sgd)[0]
        warnings.warn(
            "The support is too large to differentiate through the descent, so its coefficients count as constants. "
            "Use fewer images or steps; or, if you are not training, fit under torch.no_grad().",
            ModelWarning,
            stacklevel=2,
        )
    return DESCENT(episodes.gram.detach(), episodes.onehot, offsets, sgd, False)[0]


class _Descent(torch.autograd.Function):
    """Its gradient is one more descent, linearised and backwards in time, where autograd would record every operation.

    With A_t = sum_s H[s, t] R_s, step t's logits have the gradient Z_t = softmax'(H[t, T] dA + sum_s H[t, s] Z_s gram),
    and the Gram matrix has the gradient sum_t A_t' Z_t.
    """

    @staticmethod
    def forward(gram: Tensor, onehot: Tensor, offsets: Tensor, sgd: Sgd) -> tuple[Tensor, Tensor]:
        return DESCENT(gram, onehot, offsets, sgd, True)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*inputs[:3], output[1])
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)
        ctx.sgd = inputs[3]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None, None, None, None]:
        if gradient is None:
            return None, None, None, None
        (gram, onehot, offsets, residuals), sgd = ctx.saved_tensors, ctx.sgd
        with full_precision(gram.device):
            if torch.is_grad_enabled():  # a second derivative is wanted, so autograd must see the steps
                residuals = softmax_descent(gram, onehot, offsets, sgd, True)[1]
            influence, residuals = sgd.influence(gram), residuals.flip(0)
            pushes = influence[0, 1:, None, None, None] * gradient
            slopes = ADJOINT(gram, onehot, pushes, sgd, True, residuals + onehot)[1]
            # A stable descent only damps the pushes. One that oscillates amplifies them without bound, and the
            # steps from there back to the start are left out.
            stable = slopes.norm(dim=(2, 3), keepdim=True) <= influence[0].abs().max() * gradient.norm(
                dim=(1, 2), keepdim=True
            )
            slopes = slopes.where(stable.cumprod(0).bool(), 0)
            path = torch.tensordot(influence[:, :-1].flip(0, 1).T, residuals, 1)
            return torch.einsum("tekm,tekn->emn", path, slopes), None, None, None
