"""The prototype classifier: one summary per class, a metric to it, and optionally a structured layer."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from gemd_plugin.budgets import chunk_size
from gemd_plugin.contract import Classifier, State, Support
from gemd_plugin.errors import check_choice, check_number
from gemd_plugin.heads.structured import Gradients, Group, StructuredLayer
from gemd_plugin.maths.chunks import in_chunks
from gemd_plugin.maths.moments import class_means, squared_distances, unit_norm

_GPU_CHUNKS_IN_GROUP = 4  # a layer's steps are many and small, so a GPU gives their groups more room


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

    def work(self, ways: int, shape: Sequence[int]) -> float:
        """Rough multiply-adds to score one description of this shape, or 0 if they are few."""
        return 0.0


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


class PrototypeClassifier(Classifier):
    """Nearest prototype under `metric`."""

    def __init__(self, metric: Metric) -> None:
        super().__init__()
        self.metric = metric

    def fit(self, support: Tensor, targets: Tensor, ways: int) -> State:
        return self.metric.prototypes(support, targets, ways)

    def fit_batch(self, episodes: Sequence[Support]) -> Iterator[State]:
        return (self.fit(*episode) for episode in episodes)  # a few operations each: padding would add as many

    def start(self, support: Tensor, targets: Tensor, ways: int) -> State | None:
        return self.metric.trainable(self.metric.prototypes(support, targets, ways))

    def score(self, state: State, query: Tensor) -> Tensor:
        return self.metric(state, query)

    def work(self, count: int, ways: int, queries: int, shape: Sequence[int]) -> float:
        return queries * self.metric.work(ways, shape)


class StructuredClassifier(PrototypeClassifier):
    """Nearest prototype, once `layer` has trained them. Gradients reach the support through the plain prototypes."""

    def __init__(self, metric: Metric, layer: StructuredLayer) -> None:
        super().__init__(metric)
        self.layer = layer

    def work(self, count: int, ways: int, queries: int, shape: Sequence[int]) -> float:
        visits = count * self.layer.epochs * self.layer.applies(count, ways)  # each about as dear as a query
        return super().work(count, ways, queries + visits, shape)

    def layer_start(self, episode: Support) -> State:
        """The prototypes in the form that the layer trains."""
        return self.metric.prototypes(*episode)

    def layer_end(self, trained: State) -> State:
        """The trained prototypes in the metric's own form."""
        return trained

    def gradients(self, group: Group) -> Gradients:
        raise NotImplementedError

    def step_cost(self, episode: Support) -> int:
        """The elements that one of the episode's steps holds."""
        raise NotImplementedError

    def fit(self, support: Tensor, targets: Tensor, ways: int) -> State:
        if not self.layer.applies(len(support), ways):
            return self.fit_roughly(support, targets, ways)
        (refined,) = self._refined([Support(support, targets, ways)])
        if not support.requires_grad:
            return refined
        prototypes = self.fit_roughly(support, targets, ways)
        return {name: refined[name] + (plain - plain.detach()) for name, plain in prototypes.items()}

    def fit_roughly(self, support: Tensor, targets: Tensor, ways: int) -> State:
        return self.metric.prototypes(support, targets, ways)

    def fit_many(self, supports: Tensor, targets: Tensor, ways: int) -> Iterator[State]:
        return self.fit_batch([Support(support, targets, ways) for support in supports])

    def fit_batch(self, episodes: Sequence[Support]) -> Iterator[State]:
        states: dict[int, State] = {}
        for group in self._groups(episodes):
            states.update(zip(group, self._refined([episodes[index] for index in group]), strict=True))
        return (states.get(index) or self.fit_roughly(*episode) for index, episode in enumerate(episodes))

    def _groups(self, episodes: Sequence[Support]) -> Iterator[list[int]]:
        """The episodes that the layer trains, as many together as fit. Those of like cost meet, so little is padded."""
        shapes = [tuple(episode.descriptions.shape[1:]) for episode in episodes]
        waiting = [index for index, each in enumerate(episodes) if self.layer.applies(len(each.targets), each.ways)]
        waiting.sort(key=lambda index: self.step_cost(episodes[index]), reverse=True)
        while waiting:
            dearest = episodes[waiting[0]]
            room = 1 if dearest.descriptions.is_cpu else _GPU_CHUNKS_IN_GROUP
            size = chunk_size(dearest.descriptions.device, self.step_cost(dearest) // room)
            group = [index for index in waiting if shapes[index] == shapes[waiting[0]]][:size]
            waiting = [index for index in waiting if index not in group]
            yield sorted(group, key=lambda index: -len(episodes[index].targets))

    @torch.no_grad()
    def _refined(self, episodes: Sequence[Support]) -> list[State]:
        group, starts = Group(episodes), [self.layer_start(episode) for episode in episodes]
        trained = self.layer_end(self.layer.train(starts, self.gradients(group), self.layer.batches(group)))
        return [
            {name: value[place, : episode.ways] for name, value in trained.items()}
            for place, episode in enumerate(episodes)
        ]
