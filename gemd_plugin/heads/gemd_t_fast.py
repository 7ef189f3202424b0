"""The fast way to fit GEMD-T, which is the default. Read gemd_t.py first.

It gives the same answer as the plain code for three reasons:

1. The root is a polynomial of the covariance, so it can be computed on the n x n side where an image has fewer
   positions than channels (`maths.roots.covariance_root`). This is exact.
2. While U = I, the weights stay combinations of the N support vectors. So SGD can run on N coefficients for each
   class, and needs no p x p matrices (maths/span.py). This is exact too, and it is all that `FixedRotation` does.
3. The logits depend only on M_k = U W_k. A landing step multiplies U, and so each M_k, by I + T. The "turn" T is
   -lr sum_k skew(G_k M_k') after momentum, where G_k is the gradient of M_k and skew(X) = (X - X') / 2. Turns are
   small, so `LandingInBlocks` computes them from a descent with U = I, and sums them over a few blocks of steps.
   This is the one approximation. Each episode gets as many blocks as it needs to keep the error small.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from gemd_plugin.contract import State, Support
from gemd_plugin.heads.descent import DESCENT, descend
from gemd_plugin.heads.descriptors import root_side
from gemd_plugin.heads.linear import SoftmaxClassifier
from gemd_plugin.maths.roots import safe_divisor
from gemd_plugin.maths.span import Sgd, delayed
from gemd_plugin.maths.symmetric import from_triangle, to_triangle, triangle_side
from gemd_plugin.maths.threads import on_threads

TOLERANCE = 5e-4
"""The error that the chosen blocks aim to stay below: the norm of the error of the logits, over their norm."""

_BLOCK_COUNTS = (2, 4, 6, 8, 12, 16, 32)  # few, so that episodes share the summary of their blocks
_STEP_POWER = 0.6  # chosen on real maps: 0 gives blocks of equal length, and 1 gives blocks of equal summed gradient
_MAX_UNPACKED_ROOTS = 64  # for so few images, unpacking each root once is faster than unpacking every sum of roots


class FixedRotation(SoftmaxClassifier):
    """GEMD-T with U = I, which is plain SGD on a linear layer."""

    def solve(self, episodes: Sequence[Support]) -> list[State]:
        like = episodes[0].descriptions
        identity = torch.eye(root_side(like), dtype=like.dtype, device=like.device)
        return [state | {"rotation": identity[None]} for state in super().solve(episodes)]


class Turns(NamedTuple):
    """What learning U changes in one episode.

    Attributes:
        logit_changes: What each block's turn adds to the support's logits, [blocks, ways, N].
        shares: How much of each of those has arrived before each step, and after the last, [blocks, steps + 1].
        weight_change: What all turns add to each M_k, as the triangle of its symmetric part, [ways, p(p+1)/2].
        rotation: U, [1, p, p] or [ways, p, p].
    """

    logit_changes: Tensor
    shares: Tensor
    weight_change: Tensor
    rotation: Tensor


class LandingInBlocks(SoftmaxClassifier):
    """GEMD-T in three passes. Gradients for the support go through the last pass, and treat the turns as constants.

    With `blocks=None`, each episode tries two blocks, and takes more if their effect shows that it needs them.
    """

    def __init__(self, sgd: Sgd, bias: bool, shared: bool, blocks: int | None) -> None:
        super().__init__(sgd, bias)
        self.shared = shared
        self.blocks = blocks

    def check_support(self, count: int, ways: int) -> None:
        if not self.sgd.can_record(count, ways):
            raise ValueError(
                f"{ways:,} classes, {count:,} support images and {self.sgd.steps:,} steps are too many for gemd_t to "
                "learn its rotation. Set rotation=None, which changes the logits very little, or use fewer images."
            )

    def solve(self, episodes: Sequence[Support]) -> list[State]:
        padded, sgd = self.pad(episodes), self.sgd
        p = root_side(episodes[0].descriptions)

        # First, descend with U = I.
        gram = padded.gram.detach()
        coefficients, residuals = DESCENT(gram, padded.onehot, padded.mask.expand(sgd.steps, -1, -1, -1), sgd, True)

        # Second, take one turn for each block.
        all_turns = self._turns(episodes, gram, residuals, self.blocks or _BLOCK_COUNTS[0])
        if self.blocks is None:
            needed = blocks_needed(episodes, all_turns, support_logits=coefficients @ gram)
            for blocks in set(needed) - {_BLOCK_COUNTS[0]}:
                places = [place for place, count in enumerate(needed) if count == blocks]
                finer = self._turns([episodes[place] for place in places], gram[places], residuals[:, places], blocks)
                for place, turns in zip(places, finer, strict=True):
                    all_turns[place] = turns
        del residuals  # up to a gigabyte

        # Third, descend again, with the turns' effects added to the logits of each step.
        offsets = _logit_offsets(padded.mask, all_turns)
        states = self.states_from(descend(padded, sgd, offsets), episodes)
        for state, turns in zip(states, all_turns, strict=True):
            state["weight"] = state["weight"] + F.pad(turns.weight_change, (0, p))  # U does not act on v
            state["rotation"] = turns.rotation
        return states

    def _turns(self, episodes: Sequence[Support], gram: Tensor, residuals: Tensor, blocks: int) -> list[Turns]:
        summaries, shares = summarise_blocks(gram, residuals, self.sgd, blocks)

        def turn_episode(index: int) -> Turns:
            support, _, ways = episodes[index]
            summary = summaries[index, ..., :ways, : len(support)] / len(support)
            roots = support.detach()[:, : -root_side(support)]
            return take_turns(roots, summary, shares[index], self.sgd.lr, self.shared)

        return on_threads(turn_episode, range(len(episodes)), gram.device)


def blocks_needed(episodes: Sequence[Support], two_blocks: Sequence[Turns], support_logits: Tensor) -> list[int]:
    """Estimate how many blocks keep the error of each episode's queries below `TOLERANCE`.

    The "effect" of U is how much two blocks change the support's logits [E, ways, N], as a share of their norm.
    With b blocks, the error is rarely above effect (0.35 + 7 / N + 1 / shots^2) (2 / b)^1.2. That was fitted on
    episodes of 2 to 20 ways, from training classes of four image sets and from EuroSAT. It can fail if SGD oscillates.
    A small support needs more blocks, because the logits of queries are then much smaller than its own.
    """
    changes = torch.stack([turns.logit_changes.norm(dim=(1, 2)) for turns in two_blocks]).sum(1)
    effects = (changes / safe_divisor(support_logits.norm(dim=(1, 2)))).cpu()  # a GPU is waited for once
    needed = []
    for (support, _, ways), effect in zip(episodes, effects, strict=True):
        error_of_two = float(effect) * (0.35 + 7 / len(support) + (ways / len(support)) ** 2)
        enough = [blocks for blocks in _BLOCK_COUNTS if error_of_two * (2 / blocks) ** 1.2 <= TOLERANCE]
        needed.append(min(enough, default=_BLOCK_COUNTS[-1]))
    return needed


def summarise_blocks(gram: Tensor, residuals: Tensor, sgd: Sgd, blocks: int) -> tuple[Tensor, Tensor]:
    """Divide the steps of a descent into blocks, and summarise each block.

    Args:
        gram: [E, N, N].
        residuals: The residual R_t of each step, [steps, E, ways, N].

    Returns:
        The summaries [E, blocks, 3, ways, N]. Those are three matrices for each block and class, as coefficients of
        the support's roots: the summed gradient G, the mean M of the weights at which those gradients were taken, and
        the mean L of the weights that the block's turn acts on.

        Also the shares [E, blocks, steps + 1]: how much of a block's change has reached the weights before each step,
        and after the last one.
    """
    ways, count = residuals.shape[2:]
    residuals = residuals.flatten(2).transpose(0, 1)  # [E, steps, ways * N]
    horizon = 1 / (1 - sgd.momentum)  # the number of steps for which momentum repeats a gradient
    powers = sgd.momentum ** torch.arange(sgd.steps, dtype=gram.dtype, device=gram.device)
    momentum = delayed(powers * (powers > 1e-7))  # subnormal numbers are slow

    # Step t has the size |R_t|^0.6. The sizes in each block add up to 1, and a step may belong to two blocks.
    sizes = residuals.norm(dim=2)[:, None].pow(_STEP_POWER) + 1e-12
    sizes = sizes * (blocks / sizes.sum(2, keepdim=True))
    filled = (sizes.cumsum(2) - torch.arange(blocks, device=gram.device)[:, None]).clamp(0, 1)
    in_block = filled.diff(dim=2, prepend=torch.zeros_like(filled[..., :1]))  # [E, blocks, steps]
    turn_timing = F.normalize(in_block @ momentum, p=1, dim=2)  # U has momentum too, so it turns later

    # These matrices map the residuals to the weights before each step and after it. A turn also acts on the
    # velocity, and so on the point ahead, to which momentum is carrying the weights.
    influence = sgd.influence(gram)
    before, after = influence[:, :-1], influence[:, 1:]
    ahead = before.lerp(after, horizon)
    for_g = in_block / sizes * momentum.sum(1)
    for_m = in_block @ before.T
    for_l = turn_timing @ ahead.T
    summaries = torch.stack([for_g, for_m, for_l], 2).flatten(1, 2) @ residuals
    summaries = summaries.view(len(gram), blocks, 3, ways, count)

    # A turn changes the weights at once, but its change of the velocity reaches the weights only over the next steps.
    # Both parts are measured along L.
    along_l = (summaries[:, :, 2].flatten(1, 2) @ gram).view(len(gram), blocks, -1) @ residuals.mT
    in_the_end = turn_timing * (along_l @ ahead)
    at_once = turn_timing * (along_l @ after)
    arrived = in_the_end.cumsum(2) - (in_the_end - at_once) @ momentum
    shares = arrived / safe_divisor(in_the_end.sum(2, keepdim=True))
    decay = (-sgd.lr * sgd.weight_decay * horizon * shares.abs().cumsum(2)).exp()
    shares = (shares * decay).clamp(-2, 2)  # a descent that oscillates can give any share
    return summaries, F.pad(shares, (1, 0))


def take_turns(roots: Tensor, summary: Tensor, shares: Tensor, lr: float, shared: bool) -> Turns:
    """Take one episode's turns, block by block.

    D_k starts at 0 and collects what the turns have added to M_k. Each block takes the turn
    T = -lr sum_k skew(G_k (M_k + D_k)'), and D_k gains share * T (L_k + D_k).

    Args:
        roots: The support's roots as triangles, [N, p(p+1)/2].
        summary: The episode's G, M and L from `summarise_blocks`, [blocks, 3, ways, N].
        shares: The episode's shares from `summarise_blocks`, [blocks, steps + 1]. Those after the last step count here.
        shared: Whether all classes have one U. Otherwise each class takes a separate turn, with no sum over k.
    """
    ways, p = summary.shape[2], triangle_side(roots.shape[1])
    rotations = 1 if shared else ways
    basis = _class_basis(ways, shared, roots.dtype, roots.device)
    as_triangles = len(roots) > _MAX_UNPACKED_ROOTS
    if not as_triangles:
        roots = from_triangle(roots).flatten(1)

    # D is held transposed, so that one product turns all classes that share a U. G, M and L are symmetric.
    drift = roots.new_zeros(len(basis), p, p)
    total_turn = roots.new_zeros(rotations, p, p)
    logit_changes = []
    for coefficients, share in zip(basis @ summary, shares[:, -1], strict=True):
        matrices = coefficients @ roots
        matrices = from_triangle(matrices) if as_triangles else matrices.unflatten(2, (p, p))
        matrices[1:].add_(drift)
        gradient, weights, turned_weights = matrices.reshape(3, rotations, -1, p)  # G, M + D and L + D
        product = gradient.mT @ weights
        turn = (product.mT - product).mul_(lr / 2).nan_to_num_(0, 0, 0)
        turn /= torch.linalg.matrix_norm(turn, keepdim=True).clamp_min(1)  # the landing algorithm bounds its step too
        change = (turned_weights @ turn.mT).view_as(drift)
        drift.addcmul_(change, share)
        total_turn += turn
        flat_change = to_triangle(change + change.mT) / 2 if as_triangles else change.flatten(1)
        logit_changes.append(flat_change @ roots.T)

    # Many small turns add up to U = exp(total), which is exp(total / 4)^4. Three terms of that series are enough.
    identity = torch.eye(p, dtype=roots.dtype, device=roots.device)
    rotation = torch.baddbmm(identity + total_turn / 4, total_turn, total_turn, alpha=1 / 32).matrix_power(4)
    return Turns(basis.T @ torch.stack(logit_changes), shares, basis.T / 2 @ to_triangle(drift + drift.mT), rotation)


@lru_cache(maxsize=128)
def _class_basis(ways: int, shared: bool, dtype: torch.dtype, device: torch.device) -> Tensor:
    """G, M and L sum to 0 over the classes. So with one U, ways - 1 orthonormal combinations can replace them."""
    from scipy.linalg import helmert  # slow to import

    basis = torch.from_numpy(helmert(ways)) if shared and ways > 1 else torch.eye(ways, device="cpu")
    return basis.to(device, dtype)


def _logit_offsets(mask: Tensor, all_turns: Sequence[Turns]) -> Tensor:
    """Return each step's offsets [steps, E, ways, N]: the mask, plus the share of each block's changes of logits."""
    ways, count = mask.shape[1:]
    changes = [turns.logit_changes for turns in all_turns]
    changes = [F.pad(change, (0, count - change.shape[2], 0, ways - change.shape[1])) for change in changes]
    shares = pad_sequence([turns.shares[:, :-1] for turns in all_turns], batch_first=True)
    offsets = torch.baddbmm(mask.flatten(1)[:, None], shares.mT, pad_sequence(changes, batch_first=True).flatten(2))
    return offsets.unflatten(2, (ways, count)).transpose(0, 1)
