"""The structured layer: prototypes as parameters, trained by SGD on the support, for several episodes in step."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from gemd_plugin.contract import State, Support
from gemd_plugin.errors import check_integer, check_number
from gemd_plugin.maths.moments import one_hot
from gemd_plugin.maths.precision import in_float64

MAX_STEPS = 100_000
"""The most epochs of a layer, or steps of a solver."""


class Group:
    """Episodes that train in step, the one with most images first. Their classes are padded to the most, K.

    Attributes:
        descriptions: [T, ...], all their support images in turn.
        onehot: [T, K], each image's class.
        present: [E, 1, K], whether an episode has that class.
    """

    def __init__(self, episodes: Sequence[Support]) -> None:
        self.episodes = episodes
        descriptions, targets, ways = zip(*episodes, strict=True)
        self.descriptions = torch.cat(descriptions) if episodes[1:] else descriptions[0]
        self.onehot = one_hot(torch.cat(targets), max(ways), self.descriptions).T.contiguous()
        device = self.descriptions.device
        self.present = torch.arange(max(ways), device=device) < torch.tensor(ways, device=device)[:, None, None]


class Batch(NamedTuple):
    """One step's images, for the group's first A episodes. The others have finished this epoch.

    Attributes:
        images: [A, b], rows of the group's descriptions. A short batch repeats its last image.
        shares: [A, b, 1], each image's weight in its episode's loss: 1 / the batch's size, or 0 for a repeat.
        sizes: the A batches' sizes.
    """

    images: Tensor
    shares: Tensor
    sizes: list[int]
    epoch: int


Gradients = Callable[[State, Batch], Sequence[Tensor]]
"""(the first A episodes' prototypes [A, K, ...], a batch) -> the gradients of each episode's cross-entropy."""


@dataclass(frozen=True)
class StructuredLayer:
    """SGD for `epochs` shuffled passes over each episode's support."""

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
        return self.epochs > 0 and (count > ways or self.at_one_shot)

    def batches(self, group: Group) -> Iterator[Batch]:
        """Seeded shuffles of an order that follows each episode's content, not its labels, listing or neighbours."""
        counts, like = [len(episode.targets) for episode in group.episodes], group.descriptions
        firsts, size = [0, *accumulate(counts[:-1])], min(self.batch_size, counts[0])
        orders = (
            in_float64(each.descriptions.flatten(1).square()).sum(1).argsort(stable=True) for each in group.episodes
        )
        order = torch.cat([order + first for order, first in zip(orders, firsts, strict=True)]).to(like.device)

        places, ends = torch.arange(counts[0], device="cpu"), torch.tensor(counts, device="cpu")[:, None]
        shares = (places < ends).double() / (ends - places // size * size).clamp(1, size)
        shares = shares.to(like.dtype).to(like.device)[:, :, None]
        places = torch.minimum(places, ends - 1) + torch.tensor(firsts, device="cpu")[:, None]
        generators = [torch.Generator().manual_seed(0) for _ in counts]
        for epoch in range(self.epochs):
            shuffles = [
                first + torch.randperm(count, generator=generator, device="cpu")
                for first, count, generator in zip(firsts, counts, generators, strict=True)
            ]
            images = order[torch.cat(shuffles)[places].to(like.device, non_blocking=like.is_cuda)]
            for start in range(0, counts[0], size):
                sizes = [min(size, count - start) for count in counts if count > start]
                window = slice(len(sizes)), slice(start, start + size)
                yield Batch(images[window], shares[window], sizes, epoch)

    def train(self, starts: Sequence[State], gradients_of: Gradients, batches: Iterable[Batch]) -> State:
        """torch.optim.SGD's update, from each episode's prototypes. The result is padded, [E, K, ...]."""
        state = {name: pad_sequence([start[name] for start in starts], batch_first=True) for name in starts[0]}
        velocities: State = {}
        for batch in batches:
            active = {name: value[: len(batch.sizes)] for name, value in state.items()}
            for (name, value), gradient in zip(active.items(), gradients_of(active, batch), strict=True):
                if self.weight_decay:
                    gradient.add_(value, alpha=self.weight_decay)
                velocity = velocities.setdefault(name, gradient)
                if velocity is not gradient:  # the first step is not damped
                    velocity = velocity[: len(value)].mul_(self.momentum).add_(gradient, alpha=1 - self.dampening)
                value.sub_(velocity, alpha=self.lr)
        return state
