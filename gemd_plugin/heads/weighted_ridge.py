"""GEMD-multi's classifier: ridge regression with one linear kernel for each part of a description."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gemd_plugin.budgets import chunk_size
from gemd_plugin.contract import Classifier, State, Support
from gemd_plugin.errors import check_integer, check_number
from gemd_plugin.maths import ridge
from gemd_plugin.maths.moments import gram, one_hot
from gemd_plugin.maths.precision import in_float64
from gemd_plugin.maths.roots import trace
from gemd_plugin.maths.self_training import deviation, related, self_train

_SHARE_SIZE, _SHARE_PER_CLASS, _LARGEST_SHARE = 512, 32, 4096


class SpreadRule(NamedTuple):
    """The parts' weights before the labels are consulted, relative to the last stage's 1.

    A global part that barely tells the support's images apart is outside the domain that it was trained on, as
    with drawings. The earlier stages then count for more: (their spread / its spread / `pivot`) ^ `power`.
    """

    whole: float
    pivot: float
    power: float
    least: float
    most: float = 8.0

    def weights(self, kernels: Tensor) -> Tensor:
        """[E, P], from centred kernels [E, P, N, N]."""
        spreads = trace(kernels) + 1e-6
        earlier = (spreads[:, :-2] / spreads[:, -1:] / self.pivot).pow(self.power).clamp(self.least, self.most)
        weights = F.pad(F.pad(earlier, (0, 1), value=1.0), (0, 1), value=self.whole)
        return weights / weights.sum(1, keepdim=True)


class WeightedRidge(Classifier):
    """Ridge regression on one-hot labels. Closed-form, so fully differentiable.

    The state is `weight` [ways, D], `bias` [ways] and `part_weights` [P], with or without unlabelled images.
    """

    def __init__(self, sizes: list[int], rule: SpreadRule, penalty: float, steps: int, scale: float) -> None:
        super().__init__()
        check_number("penalty", penalty)
        check_integer("weighting_steps", steps, 0, 1000)
        check_number("scale", scale)
        self.sizes, self.rule, self.penalty, self.steps, self.scale = sizes, rule, penalty, steps, scale

    def fit(self, support: Tensor, targets: Tensor, ways: int) -> State:
        return next(self._fit_padded([Support(support, targets, ways)]))

    def fit_batch(self, episodes: Sequence[Support]) -> Iterator[State]:
        longest = max(len(episode.targets) for episode in episodes)
        size = chunk_size(episodes[0].descriptions.device, 8 * len(self.sizes) * longest**2)
        for first in range(0, len(episodes), size):
            yield from self._fit_padded(episodes[first : first + size])

    def fit_unlabelled(self, support: Tensor, targets: Tensor, ways: int, pool: Tensor) -> State:
        """The mean of the plain fit and a self-trained one, which bounds the harm of a pool of other classes."""
        state = self.fit(support, targets, ways)
        members = in_float64(one_hot(targets, ways, support).T)
        weight, bias, count = torch.zeros_like(state["weight"]), torch.zeros_like(state["bias"]), 0
        for share in _shares(len(pool) * (ways > 1), *members.shape):
            images = torch.cat([support, pool[share]])
            kernel = self._kernel(state, images)
            kept = related(kernel, members)
            if len(kept) == len(support):
                continue
            images = images[kept.to(images.device)]
            logits = WeightedRidge.score(self, state, images[len(support) :])
            trained = self_train(kernel[kept[:, None], kept], members, in_float64(logits), strangers=True)
            coefficients = trained.coefficients.to(pool) * deviation(logits) * len(logits)
            own_weight, own_bias = self._linear(images, coefficients, state["part_weights"])
            weight, bias, count = weight + own_weight, bias + own_bias, count + len(logits)
        if not count:
            return state
        return state | {"weight": (state["weight"] + weight / count) / 2, "bias": (state["bias"] + bias / count) / 2}

    def score(self, state: State, query: Tensor) -> Tensor:
        return query @ state["weight"].T + state["bias"]

    def _kernels(self, descriptions: Tensor) -> Tensor:
        return in_float64(torch.stack([gram(part) for part in descriptions.split(self.sizes, 1)]))

    def _kernel(self, state: State, descriptions: Tensor) -> Tensor:
        return ridge.combined(self._kernels(descriptions), in_float64(state["part_weights"]))

    def _linear(self, descriptions: Tensor, coefficients: Tensor, part_weights: Tensor) -> tuple[Tensor, Tensor]:
        """The weight and bias of: a new image's centred kernel row times `coefficients` [N, ways], which sum to 0."""
        # The extra row gives the mean in the same pass over the descriptions.
        sums = F.pad(coefficients.T, (0, 0, 0, 1), value=1 / len(descriptions)) @ descriptions
        parts = sums[:-1].split(self.sizes, 1)
        weight = torch.cat([share * part for share, part in zip(part_weights, parts, strict=True)], 1)
        return weight, -weight @ sums[-1]

    def _fit_padded(self, episodes: Sequence[Support]) -> Iterator[State]:
        count, ways = max(len(episode.targets) for episode in episodes), max(episode.ways for episode in episodes)
        kernels = torch.stack([_padded(self._kernels(episode.descriptions), count, count) for episode in episodes])
        members = in_float64(torch.stack([_padded(one_hot(y, own, x).T, count, ways) for x, y, own in episodes]))
        present, shots = members.sum(2), members.sum(1)
        kernels = ridge.centred(kernels, present[:, None])
        weights = self.rule.weights(kernels)
        if any(len(episode.targets) > episode.ways for episode in episodes):
            # One image per class says nothing of which part keeps a class together.
            informed = ridge.evidence_weights(kernels, weights, members, self.penalty, self.steps)
            weights = torch.where(shots.amax(1, keepdim=True) > 1, informed, weights)
        system = ridge.regularised(kernels, weights, members, self.penalty)
        coefficients = torch.linalg.solve_ex(system, ridge.centred_labels(members)).result
        coefficients = coefficients - coefficients.sum(1, keepdim=True) / present.sum(1)[:, None, None]
        similarity = ridge.class_similarity(ridge.combined(kernels, weights), members)
        gain, offset = ridge.common_scale(shots, similarity, self.penalty)
        gain, offset, like = self.scale * gain, self.scale * offset, episodes[0].descriptions
        solved = [values.to(like) for values in (gain[:, None] * coefficients, offset, weights)]
        for (support, _, ways), coefficients, offset, weights in zip(episodes, *solved, strict=True):
            weight, bias = self._linear(support, coefficients[: len(support), :ways], weights)
            yield {"weight": weight, "bias": bias + offset[:ways], "part_weights": weights}


class TransductiveRidge(WeightedRidge):
    """`WeightedRidge`, self-trained on the queries that are scored together. The state also holds the support."""

    def _fit_padded(self, episodes: Sequence[Support]) -> Iterator[State]:
        for (support, targets, _), state in zip(episodes, super()._fit_padded(episodes), strict=True):
            yield state | {"support": support, "targets": targets}

    def score(self, state: State, query: Tensor) -> Tensor:
        logits = super().score(state, query)
        if len(query) < 2 or logits.shape[1] < 2:
            return logits
        support, members = state["support"], in_float64(one_hot(state["targets"], logits.shape[1], query).T)
        improved = torch.empty_like(logits)
        for share in _shares(len(query), *members.shape):
            kernel = self._kernel(state, torch.cat([support, query[share]]))
            improved[share] = self_train(kernel, members, in_float64(logits[share]), strangers=False).logits.to(logits)
        return improved * deviation(logits)


def _shares(count: int, labelled: int, ways: int) -> list[slice]:
    """Self-training is cubic, so it takes `count` unlabelled images in shares, and its time is then linear in them.

    A share holds every k-th image, because folders list their images class by class.
    """
    step = -(-count // min(max(_SHARE_SIZE, _SHARE_PER_CLASS * ways, labelled), _LARGEST_SHARE))
    return [slice(first, None, step) for first in range(step)]


def _padded(matrices: Tensor, rows: int, columns: int) -> Tensor:
    return F.pad(matrices, (0, columns - matrices.shape[-1], 0, rows - matrices.shape[-2]))
