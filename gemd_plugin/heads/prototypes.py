"""The prototype classifier: one summary per class, a metric to it, and optionally a structured layer."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gemd_plugin.contract import Classifier, State, learning
from gemd_plugin.errors import check_choice, check_integer, check_number
from gemd_plugin.maths.chunks import in_chunks
from gemd_plugin.maths.moments import class_means, squared_distances, unit_norm

Gradients = Callable[[State, Tensor], Sequence[Tensor]]
"""(trainable prototypes, indices of a batch of the support) -> the gradients of that batch's cross-entropy."""


class Metric(nn.Module):
    """How a class is summarised, and how near a query is to that summary."""

    def prototypes(self, support: Tensor, targets: Tensor, ways: int) -> State:
        return {"prototypes": class_means(support, targets, ways)}

    def forward(self, prototypes: State, query: Tensor) -> Tensor:
        """Logits [Q, ways]."""
        raise NotImplementedError

    def trainable(self, prototypes: State) -> State | None:
        """The prototypes in a form that stays valid under gradient steps and that `forward` reads, if any."""
        return prototypes

    def settled(self, trainable: State) -> State:
        """The inverse of `trainable`."""
        return trainable

    def gradients(self, support: Tensor, targets: Tensor, ways: int) -> Gradients:
        """What a structured layer descends along. A metric may know a faster way."""
        return lambda trainable, batch: torch.autograd.grad(
            F.cross_entropy(self(trainable, support[batch]), targets[batch]), list(trainable.values())
        )


class VectorMetric(Metric):
    """`scale` times the negative squared distance, the inner product or the cosine to the class's mean vector."""

    def __init__(self, similarity: str = "euclidean", scale: float = 1.0) -> None:
        super().__init__()
        check_choice("similarity", similarity, ("euclidean", "inner", "cosine"))
        check_number("scale", scale)
        self.similarity, self.scale = similarity, scale

    def forward(self, prototypes: State, query: Tensor) -> Tensor:
        means = prototypes["prototypes"]
        if self.similarity == "inner":
            return self.scale * (query @ means.T)
        if self.similarity == "cosine":
            return self.scale * (query @ unit_norm(means).T) / query.norm(dim=1, keepdim=True).clamp_min(1e-8)
        # Chunks of at least `ways` queries, so that centring the prototypes again stays a minor cost.
        cost = min(query.shape[1], 2**20 // len(means))
        return -self.scale * in_chunks(lambda chunk: squared_distances(chunk, means), query, cost=cost)


@dataclass(frozen=True)
class StructuredLayer:
    """Prototypes as parameters, trained by SGD for `epochs` shuffled passes over the support."""

    epochs: int
    batch_size: int
    lr: float
    momentum: float = 0.9
    dampening: float = 0.0
    weight_decay: float = 0.0
    at_one_shot: bool = True

    def __post_init__(self) -> None:
        check_integer("refine_steps", self.epochs, 0)
        check_integer("batch_size", self.batch_size)
        check_number("lr", self.lr)
        check_number("weight_decay", self.weight_decay, zero=True)

    def applies(self, count: int, ways: int) -> bool:
        return self.epochs > 0 and (count > ways or self.at_one_shot)

    def batches(self, support: Tensor) -> Iterator[Tensor]:
        """Seeded shuffles of an order that follows the images' content, not their labels or their listing."""
        order = support.flatten(1).square().sum(1, dtype=torch.float64).argsort(stable=True)
        generator = torch.Generator().manual_seed(0)
        shuffles = [torch.randperm(len(order), generator=generator, device="cpu") for _ in range(self.epochs)]
        for epoch in order[torch.stack(shuffles).to(order.device)]:
            yield from epoch.split(self.batch_size)

    def train(self, start: State, gradients_of: Gradients, batches: Iterable[Tensor]) -> State:
        """torch.optim.SGD's update, without touching any `.grad`."""
        state = {name: value.detach().clone().requires_grad_() for name, value in start.items()}
        velocities: State = {}
        for batch in batches:
            gradients = gradients_of(state, batch)
            with torch.no_grad():
                for (name, value), gradient in zip(state.items(), gradients, strict=True):
                    if self.weight_decay:
                        gradient = gradient.add(value, alpha=self.weight_decay)
                    if name in velocities:
                        velocities[name].mul_(self.momentum).add_(gradient, alpha=1 - self.dampening)
                    else:
                        velocities[name] = gradient.clone()
                    value.sub_(velocities[name], alpha=self.lr)
        return {name: value.detach() for name, value in state.items()}


class PrototypeClassifier(Classifier):
    """Nearest prototype under `metric`. Gradients reach the support through the plain prototypes."""

    def __init__(self, metric: Metric, layer: StructuredLayer | None = None) -> None:
        super().__init__()
        self.metric, self.layer = metric, layer

    def fit(self, support: Tensor, targets: Tensor, ways: int) -> State:
        prototypes = self.metric.prototypes(support, targets, ways)
        layer = self.layer
        if layer is None or not layer.applies(len(support), ways):
            return prototypes
        with learning():
            support, targets = support.detach().clone(), targets.clone()
            start = self.metric.trainable({name: value.detach().clone() for name, value in prototypes.items()})
            if start is None:
                return prototypes
            trained = layer.train(start, self.metric.gradients(support, targets, ways), layer.batches(support))
        refined = self.metric.settled(trained)
        return {name: refined[name] + (plain - plain.detach()) for name, plain in prototypes.items()}

    def fit_roughly(self, support: Tensor, targets: Tensor, ways: int) -> State:
        return self.metric.prototypes(support, targets, ways)

    def start(self, support: Tensor, targets: Tensor, ways: int) -> State | None:
        return self.metric.trainable(self.metric.prototypes(support, targets, ways))

    def score(self, state: State, query: Tensor) -> Tensor:
        return self.metric(state, query)
