"""Runs `maths.span.softmax_descent` for the heads: as a Triton kernel on CUDA, and with a cheap backward pass."""

import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gemd_plugin.errors import ModelWarning
from gemd_plugin.kernels.dispatch import Kernel
from gemd_plugin.maths.precision import full_precision
from gemd_plugin.maths.span import PaddedEpisodes, Sgd, pad_episodes, softmax_descent


def _ways(gram: Tensor, onehot: Tensor, *_: object) -> tuple[int]:
    return (onehot.shape[1],)


def _test_case(device: torch.device, ways: int, *, linearised: bool = False) -> tuple[Any, ...]:
    """Two episodes of different sizes. The larger one needs more than one tile of the kernel."""
    vectors = torch.arange(130 * 9, dtype=torch.float32, device=device).square().sin().view(130, 9)
    targets = torch.arange(130, device=device) % ways
    padded = pad_episodes([vectors @ vectors.T / 20, vectors[:3] @ vectors[:3].T], [targets, targets[:3]], ways)
    sgd = Sgd(steps=5, lr=0.1, momentum=0.9, weight_decay=0.1)
    offsets = padded.onehot * vectors[0, : sgd.steps, None, None, None]
    if linearised:
        return padded.gram, padded.onehot, offsets, sgd, True, (padded.mask - offsets).softmax(2)
    return padded.gram, padded.onehot, offsets + padded.mask, sgd, True


def _suits(gram: Tensor, onehot: Tensor, *_: object) -> bool:
    """The kernel gives each episode one multiprocessor. By a count of operations, torch is faster for larger ones."""
    ways, count = onehot.shape[1:]
    return ways <= 128 and max(ways, 16) * count**2 <= 2**22


DESCENT = Kernel(softmax_descent, "gemd_plugin.kernels.descent", _ways, _test_case, _suits)
ADJOINT = Kernel(softmax_descent, DESCENT.module, _ways, partial(_test_case, linearised=True), _suits)
"""The backward pass. Triton compiles it separately, so it needs a separate check."""


def descend(episodes: PaddedEpisodes, sgd: Sgd, offsets: Tensor | None = None) -> Tensor:
    """Return the last coefficients [E, ways, N] of `softmax_descent`, with gradients for the Gram matrices.

    `offsets` must include the padding's mask, which is their default. They get no gradients.
    """
    if offsets is None:
        offsets = episodes.mask.expand(sgd.steps, -1, -1, -1)
    if torch.is_grad_enabled() and episodes.gram.requires_grad:
        ways, count = episodes.onehot.shape[1:]
        if sgd.can_record(count, ways):
            return _Descent.apply(episodes.gram, episodes.onehot, offsets, sgd)[0]
        warnings.warn(
            "The support set is too large to differentiate through the classifier's SGD, so its gradients are only "
            "approximate. Use fewer images or steps. If you are not training, fit under torch.no_grad().",
            ModelWarning,
            stacklevel=2,
        )
    return DESCENT(episodes.gram.detach(), episodes.onehot, offsets, sgd, False)[0]


class _Descent(torch.autograd.Function):
    """The descent, without a graph of its steps. The backward pass is one more descent, linearised and in reverse.

    The coefficients before step t are A_t = sum_s H[s, t] R_s, where H is `Sgd.influence` and R holds the residuals.
    Let dA be the gradient of the last coefficients, and J_t the Jacobian of the softmax in step t. The logits of that
    step then have the gradient Z_t = J_t (H[t, end] dA + sum_s H[t, s] Z_s gram), and `gram` has sum_t A_t' Z_t.
    """

    @staticmethod
    def forward(gram: Tensor, onehot: Tensor, offsets: Tensor, sgd: Sgd) -> tuple[Tensor, Tensor]:
        return DESCENT(gram, onehot, offsets, sgd, True)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        gram, onehot, offsets, ctx.sgd = inputs
        _, residuals = output
        ctx.save_for_backward(gram, onehot, offsets, residuals)
        ctx.mark_non_differentiable(residuals)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None, None, None, None]:
        if gradient is None:
            return None, None, None, None
        gram, onehot, offsets, residuals = ctx.saved_tensors
        with full_precision(gram.device):
            if torch.is_grad_enabled():  # a second derivative is wanted, so autograd must see the steps
                residuals = softmax_descent(gram, onehot, offsets, ctx.sgd, True)[1]
            influence = ctx.sgd.influence(gram)

            # From here on, the last step comes first.
            residuals = residuals.flip(0)
            direct = influence[0, 1:, None, None, None] * gradient  # H[t, end] dA
            logit_gradients = ADJOINT(gram, onehot, direct, ctx.sgd, True, residuals + onehot)[1]  # Z

            # In a stable descent, Z never exceeds the largest direct term. If SGD oscillated, Z grows without bound,
            # so the first step that exceeds the bound is left out, and all steps after it in this order.
            bound = influence[0].abs().max() * gradient.norm(dim=(1, 2), keepdim=True)
            stable = logit_gradients.norm(dim=(2, 3), keepdim=True) <= bound
            logit_gradients = logit_gradients.where(stable.cumprod(0).bool(), 0)

            coefficients = torch.tensordot(influence[:, :-1].flip(0, 1).T, residuals, 1)  # A
            return torch.einsum("tekm,tekn->emn", coefficients, logit_gradients), None, None, None
