"""GEMD-multi's classifier: ridge regression with one linear kernel for each part of a description."""

import math
from collections.abc import Iterable, Sequence
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from gemd_plugin import budgets
from gemd_plugin.contract import Classifier, State, Support
from gemd_plugin.errors import check_number
from gemd_plugin.heads.part_weights import Weighting
from gemd_plugin.maths import ridge
from gemd_plugin.maths.moments import gram, one_hot
from gemd_plugin.maths.precision import in_float64
from gemd_plugin.maths.self_training import deviation, related, self_train

# The number of unlabelled images that are self-trained together. These change the answers, unlike the budgets.
_SHARE_SIZE = 512
_SHARE_PER_CLASS = 32
_LARGEST_SHARE = 4096

# A larger support chooses its weights on this many images. Where it can, it takes at least so many from each class.
_WEIGHTING_IMAGES, _WEIGHTING_SHOTS = 256, 4


class WeightedRidge(Classifier):
    """Ridge regression on one-hot labels. It has a closed form, so gradients pass through the whole fit.

    The state is `weight` [ways, D], `bias` [ways] and `part_weights` [P], with or without unlabelled images.

    Args:
        sizes: The number of entries of each of the P parts of a description.
    """

    def __init__(self, sizes: list[int], weighting: Weighting, penalty: float, scale: float) -> None:
        super().__init__()
        check_number("penalty", penalty)
        check_number("scale", scale)
        self.sizes = sizes
        self.weighting = weighting
        self.penalty = penalty
        self.scale = scale

    def fit(self, support: Tensor, targets: Tensor, ways: int) -> State:
        return self._fit_group([Support(support, targets, ways)])[0]

    def fit_batch(self, episodes: Sequence[Support]) -> list[State]:
        def cost(episode: Support) -> int:
            return 8 * len(self.sizes) * len(episode.targets) ** 2  # the solver holds several copies of the kernels

        budget = budgets.CHUNK_ELEMENTS.on(episodes[0].descriptions.device)
        return budgets.in_groups(self._fit_group, episodes, cost=cost, budget=budget)

    def score(self, state: State, query: Tensor) -> Tensor:
        return _linear_logits(state, query)

    def feature_weights(self, state: State) -> Tensor:
        weights = state["part_weights"]
        return torch.cat([weight.expand(size) for weight, size in zip(weights, self.sizes, strict=True)])

    # Fitting the labelled images.

    def _fit_group(self, episodes: Sequence[Support]) -> list[State]:
        samples = [self._weighting_sample(episode) for episode in episodes]
        kernels, members = _padded(samples, (self._part_kernels(sample.descriptions) for sample in samples))
        weights = self.weighting.start(kernels, members)
        if any(len(sample.targets) > sample.ways for sample in samples):
            weights = self.weighting.informed(kernels, weights, members, self.penalty)

        if all(sample is episode for sample, episode in zip(samples, episodes, strict=True)):
            kernel = ridge.combined(kernels, weights)
        else:
            whole = (self._weighted_kernel(own, each.descriptions) for own, each in zip(weights, episodes, strict=True))
            kernels, members = _padded(episodes, (each[None] for each in whole))
            kernel = kernels[:, 0]
        coefficients, offsets = self._regress(kernel, members)

        like = episodes[0].descriptions
        coefficients, offsets, weights = coefficients.to(like), offsets.to(like), weights.to(like)
        states = []
        for index, (support, _, ways) in enumerate(episodes):
            part_weights = weights[index]
            weight, bias = self._as_linear_layer(support, coefficients[index, : len(support), :ways], part_weights)
            states.append({"weight": weight, "bias": bias + offsets[index, :ways], "part_weights": part_weights})
        return states

    def _weighting_sample(self, episode: Support) -> Support:
        """Return the images on which the weights are chosen. Leave-one-out takes cubic time for each candidate."""
        if len(episode.targets) <= _WEIGHTING_IMAGES or not self.weighting.leave_one_out:
            return episode
        rows_of: dict[int, list[int]] = {}
        for row, target in enumerate(episode.targets.tolist()):
            rows_of.setdefault(target, []).append(row)
        shots = max(_WEIGHTING_SHOTS, _WEIGHTING_IMAGES // episode.ways)
        classes = sorted((rows[:shots] for rows in rows_of.values()), key=len, reverse=True)
        chosen = [(row, target) for target, rows in enumerate(classes) for row in rows][:_WEIGHTING_IMAGES]
        rows, targets = episode.targets.new_tensor(chosen).unbind(1)
        return Support(episode.descriptions[rows], targets, chosen[-1][1] + 1)

    def _regress(self, kernel: Tensor, members: Tensor) -> tuple[Tensor, Tensor]:
        """Return the coefficients [E, N, ways] and the logits' offsets [E, ways], corrected for unequal shots."""
        system = ridge.regularised(kernel, members, self.penalty)
        coefficients = torch.linalg.solve_ex(system, ridge.centred_labels(members)).result
        coefficients = coefficients - coefficients.sum(1, keepdim=True) / members.sum((1, 2), keepdim=True)
        gain, offset = ridge.common_scale(members.sum(1), ridge.class_similarity(kernel, members), self.penalty)
        return self.scale * gain[:, None] * coefficients, self.scale * offset

    def _weighted_kernel(self, part_weights: Tensor, descriptions: Tensor) -> Tensor:
        """Return the kernel [N, N] in float64. It is not centred."""
        parts = zip(in_float64(part_weights), descriptions.split(self.sizes, 1), strict=True)
        return reduce(torch.add, (weight * in_float64(gram(part)) for weight, part in parts))

    def _part_kernels(self, descriptions: Tensor) -> Tensor:
        return in_float64(torch.stack([gram(part) for part in descriptions.split(self.sizes, 1)]))

    def _as_linear_layer(self, images: Tensor, coefficients: Tensor, part_weights: Tensor) -> tuple[Tensor, Tensor]:
        """Turn a kernel classifier on the descriptions `images` [N, D] into a weight [ways, D] and a bias [ways].

        Its logits are a new image's centred kernel row times `coefficients` [N, ways], whose columns sum to 0.
        """
        # An extra row of 1 / N gives the mean description in the same product.
        sums = F.pad(coefficients.T, (0, 0, 0, 1), value=1 / len(images)) @ images
        weight = sums[:-1] * self.feature_weights({"part_weights": part_weights})
        return weight, -(weight @ sums[-1])

    # Learning from unlabelled images.

    def fit_unlabelled(self, support: Tensor, targets: Tensor, ways: int, pool: Tensor) -> State:
        """Average the plain fit and a self-trained one. That limits the harm if the pool shows other classes."""
        state = self.fit(support, targets, ways)
        if ways == 1:
            return state
        members = in_float64(one_hot(targets, ways, support).T)
        weight_sum, bias_sum = torch.zeros_like(state["weight"]), torch.zeros_like(state["bias"])
        used = 0
        for share in _shares(len(pool), len(support), ways):
            images = torch.cat([support, pool[share]])
            kernel = self._weighted_kernel(state["part_weights"], images)
            kept = related(kernel, members)
            if len(kept) == len(support):
                continue
            images = images[kept.to(images.device)]
            logits = _linear_logits(state, images[len(support) :])
            trained = self_train(kernel[kept[:, None], kept], members, in_float64(logits), strangers=True)
            # Return to the scale of the plain logits, and weight each share by its number of images.
            coefficients = trained.coefficients.to(pool) * deviation(logits) * len(logits)
            weight, bias = self._as_linear_layer(images, coefficients, state["part_weights"])
            weight_sum, bias_sum = weight_sum + weight, bias_sum + bias
            used += len(logits)
        if used == 0:
            return state
        weight = (state["weight"] + weight_sum / used) / 2
        bias = (state["bias"] + bias_sum / used) / 2
        return state | {"weight": weight, "bias": bias}


class TransductiveRidge(WeightedRidge):
    """`WeightedRidge`, self-trained on the queries that are scored together. Its state also holds the support."""

    def _fit_group(self, episodes: Sequence[Support]) -> list[State]:
        states = super()._fit_group(episodes)
        for state, (support, targets, _) in zip(states, episodes, strict=True):
            state.update(support=support, targets=targets)
        return states

    def score(self, state: State, query: Tensor) -> Tensor:
        logits = _linear_logits(state, query)
        ways = logits.shape[1]
        if len(query) < 2 or ways < 2:
            return logits
        support = state["support"]
        members = in_float64(one_hot(state["targets"], ways, query).T)
        improved = torch.empty_like(logits)
        for share in _shares(len(query), len(support), ways):
            kernel = self._weighted_kernel(state["part_weights"], torch.cat([support, query[share]]))
            improved[share] = self_train(kernel, members, in_float64(logits[share]), strangers=False).logits.to(logits)
        return improved * deviation(logits)


def _padded(episodes: Sequence[Support], kernels: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """Stack each episode's kernels [P, n, n]. Return them centred, [E, P, N, N], and one-hot labels [E, N, ways]."""
    most_images = max(len(episode.targets) for episode in episodes)
    most_ways = max(episode.ways for episode in episodes)
    padded, labels = [], []
    for (support, targets, ways), own_kernels in zip(episodes, kernels, strict=True):
        missing = most_images - len(support)
        padded.append(F.pad(own_kernels, (0, missing, 0, missing)))
        labels.append(F.pad(one_hot(targets, ways, support).T, (0, most_ways - ways, 0, missing)))
    members = in_float64(torch.stack(labels))
    stacked = torch.stack(padded)
    del padded, own_kernels  # a large support's kernels take gigabytes
    return ridge.centred(stacked, members.sum(2)[:, None]), members


def _linear_logits(state: State, query: Tensor) -> Tensor:
    return query @ state["weight"].T + state["bias"]


def _shares(unlabelled: int, labelled: int, ways: int) -> list[slice]:
    """Split the unlabelled images into equal shares, because self-training takes cubic time in their number.

    A share takes every k-th image and not a run of images, because folders list their images class by class.
    """
    largest = min(max(_SHARE_SIZE, _SHARE_PER_CLASS * ways, labelled), _LARGEST_SHARE)
    count = math.ceil(unlabelled / largest)
    return [slice(first, None, count) for first in range(count)]
