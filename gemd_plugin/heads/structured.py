"""The structured layer of DeepEMD and GEMD-M, which trains the prototypes by SGD on the support set.

Several episodes take their steps together, because on a GPU one episode's step is too small to be worth a launch.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from gemd_plugin.contract import State, Support
from gemd_plugin.errors import check_integer, check_number
from gemd_plugin.maths.moments import one_hot
from gemd_plugin.maths.precision import in_float64
from gemd_plugin.maths.span import MAX_STEPS


class Group:
    """E episodes that are trained together. Each is padded to K classes, the most that any of them has.

    Args:
        episodes: They must be sorted by their number of images, the largest first.

    Attributes:
        descriptions: The support images of all episodes, one episode after another, [T, ...].
        onehot: The images' classes, [T, K].
        present: Whether an episode has a class, [E, 1, K].
    """

    def __init__(self, episodes: Sequence[Support]) -> None:
        self.episodes = episodes
        descriptions, targets, ways = zip(*episodes, strict=True)
        self.descriptions = descriptions[0] if len(episodes) == 1 else torch.cat(descriptions)  # `cat` would copy
        self.onehot = one_hot(torch.cat(targets), max(ways), self.descriptions).T.contiguous()
        device = self.descriptions.device
        self.present = torch.arange(max(ways), device=device) < torch.tensor(ways, device=device)[:, None, None]


class Batch(NamedTuple):
    """The images of one step, for the first A episodes of a group. The other episodes have finished this epoch.

    Attributes:
        images: Rows of the group's descriptions, [A, b]. A short batch is filled with repeats of its last image.
        shares: Each image's weight in its episode's loss, [A, b, 1]. It is 1 / the batch's size, or 0 for a repeat.
        sizes: The size of each episode's batch, without the repeats.
        epoch: The number of the epoch, from 0.
    """

    images: Tensor
    shares: Tensor
    sizes: list[int]
    epoch: int


class Epoch(NamedTuple):
    """One shuffled pass over the support of some episodes, the largest first.

    It has one slot for each image of the group's largest episode. Smaller episodes repeat their last image.

    Attributes:
        images, shares: As in `Batch`, for all slots: [E, slots] and [E, slots, 1].
        counts: The number of images of each episode.
    """

    images: Tensor
    shares: Tensor
    counts: list[int]
    batch_size: int
    number: int

    def batches(self) -> Iterator[Batch]:
        for start in range(0, self.counts[0], self.batch_size):
            sizes = [min(self.batch_size, count - start) for count in self.counts if count > start]
            active, end = len(sizes), start + self.batch_size
            yield Batch(self.images[:active, start:end], self.shares[:active, start:end], sizes, self.number)

    def only(self, episodes: list[int]) -> "Epoch":
        counts = [self.counts[index] for index in episodes]
        return self._replace(images=self.images[episodes], shares=self.shares[episodes], counts=counts)


Gradients = Callable[[State, Batch], Sequence[Tensor]]
"""Takes the prototypes [A, K, ...] of a batch's episodes, and returns the gradients of their cross-entropies."""


@dataclass(frozen=True)
class StructuredLayer:
    """SGD for `epochs` shuffled passes over each episode's support, with the settings of `torch.optim.SGD`.

    Attributes:
        at_one_shot: Whether to train where every class has only one image.
    """

    epochs: int
    batch_size: int
    lr: float
    momentum: float = 0.9
    dampening: float = 0.0
    weight_decay: float = 0.0
    at_one_shot: bool = True

    def __post_init__(self) -> None:
        check_integer("refine_steps", self.epochs, 0, MAX_STEPS)
        check_integer("batch_size", self.batch_size)
        check_number("lr", self.lr)
        check_number("weight_decay", self.weight_decay, zero=True)

    def applies(self, count: int, ways: int) -> bool:
        """Whether an episode of `count` support images is trained at all."""
        return self.epochs > 0 and (count > ways or self.at_one_shot)

    def batches(self, group: Group) -> Iterator[Batch]:
        """Yield the batches of all epochs."""
        for epoch in self.shuffled_epochs(group):
            yield from epoch.batches()

    def shuffled_epochs(self, group: Group) -> Iterator[Epoch]:
        """An episode gets the same order in any group."""
        like = group.descriptions
        counts = [len(episode.targets) for episode in group.episodes]
        first_rows = [0, *accumulate(counts[:-1])]
        size = min(self.batch_size, counts[0])
        orders = [row + _content_order(episode) for row, episode in zip(first_rows, group.episodes, strict=True)]
        order = torch.cat(orders).to(like.device)

        slots = torch.arange(counts[0], device="cpu")
        ends = torch.tensor(counts, device="cpu")[:, None]
        rows = torch.minimum(slots, ends - 1) + torch.tensor(first_rows, device="cpu")[:, None]
        batch_sizes = (ends - slots // size * size).clamp(1, size)
        shares = ((slots < ends).double() / batch_sizes).to(like.dtype).to(like.device)[:, :, None]

        generators = [torch.Generator().manual_seed(0) for _ in counts]
        for epoch in range(self.epochs):
            shuffles = [
                first_row + torch.randperm(count, generator=generator, device="cpu")
                for first_row, count, generator in zip(first_rows, counts, generators, strict=True)
            ]
            images = order[torch.cat(shuffles)[rows].to(like.device, non_blocking=like.is_cuda)]
            yield Epoch(images, shares, counts, size, epoch)

    def take_steps_(self, state: State, velocities: State, gradients_of: Gradients, batches: Iterable[Batch]) -> None:
        """Change the prototypes [E, K, ...] and their velocities in place. Before the first step, there are none."""
        for batch in batches:
            active = {name: value[: len(batch.sizes)] for name, value in state.items()}
            for (name, value), gradient in zip(active.items(), gradients_of(active, batch), strict=True):
                if self.weight_decay:
                    gradient.add_(value, alpha=self.weight_decay)
                if name in velocities:
                    velocity = velocities[name][: len(value)]
                    velocity.mul_(self.momentum).add_(gradient, alpha=1 - self.dampening)
                else:  # as in torch, the first step is not dampened
                    velocity = velocities[name] = gradient
                value.sub_(velocity, alpha=self.lr)


def _content_order(episode: Support) -> Tensor:
    """Sort the images by their norm, so that the shuffles depend on neither the labels nor the order of the support."""
    return in_float64(episode.descriptions.flatten(1).square()).sum(1).argsort(stable=True)
