"""Classifiers that summarise each class by a prototype, and give a query the class of the nearest one."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from gemd_plugin import budgets
from gemd_plugin.contract import Classifier, State, Support
from gemd_plugin.errors import check_choice, check_number
from gemd_plugin.heads.linear import with_gradients_of
from gemd_plugin.heads.structured import Group, StructuredLayer
from gemd_plugin.maths.chunks import in_chunks
from gemd_plugin.maths.moments import class_means, squared_distances, unit_norm


class Metric(nn.Module):
    """Says how a class is summarised, and how near a query is to that summary."""

    def prototypes(self, support: Tensor, targets: Tensor, ways: int) -> State:
        """Summarise the classes, as tensors [ways, ...]. By default, a prototype is the mean description."""
        return {"prototypes": class_means(support, targets, ways)}

    def forward(self, prototypes: State, query: Tensor) -> Tensor:
        """Return the logits [Q, ways] of descriptions [Q, ...]."""
        raise NotImplementedError

    def trainable(self, prototypes: State) -> State | None:
        """Return the prototypes in a form that fine-tuning may train and `forward` accepts, or `None` if none does."""
        return prototypes


class VectorMetric(Metric):
    """Compares a vector with each class's mean: `scale` times the negative squared distance, dot product or cosine."""

    def __init__(self, similarity: str = "euclidean", scale: float = 1.0) -> None:
        super().__init__()
        check_choice("similarity", similarity, ("euclidean", "inner", "cosine"))
        check_number("scale", scale)
        self.similarity = similarity
        self.scale = scale

    def forward(self, prototypes: State, query: Tensor) -> Tensor:
        means = prototypes["prototypes"]
        if self.similarity == "inner":
            return self.scale * (query @ means.T)
        if self.similarity == "cosine":
            return self.scale * (query @ unit_norm(means).T) / query.norm(dim=1, keepdim=True).clamp_min(1e-8)
        # Every chunk centres the means again. That costs little if a chunk holds at least `ways` queries.
        cost = min(query.shape[1], budgets.CHUNK_ELEMENTS.cpu // len(means))
        return -self.scale * in_chunks(lambda chunk: squared_distances(chunk, means), query, cost=cost)


class PrototypeClassifier(Classifier):
    """Scores a query by how near it is to each class's prototype, under `metric`."""

    def __init__(self, metric: Metric) -> None:
        super().__init__()
        self.metric = metric

    def fit(self, support: Tensor, targets: Tensor, ways: int) -> State:
        return self.metric.prototypes(support, targets, ways)

    def fit_batch(self, episodes: Sequence[Support]) -> list[State]:
        return [self.fit(*episode) for episode in episodes]  # a fit is so cheap that grouping would only add work

    def start(self, support: Tensor, targets: Tensor, ways: int) -> State | None:
        return self.metric.trainable(self.metric.prototypes(support, targets, ways))

    def score(self, state: State, query: Tensor) -> Tensor:
        return self.metric(state, query)


class StructuredClassifier(PrototypeClassifier):
    """A prototype classifier whose prototypes are first trained on the support, by `layer`.

    A subclass writes `train_` and `step_cost`. In meta-training, the support gets the gradients that it would get
    from the untrained prototypes.
    """

    def __init__(self, metric: Metric, layer: StructuredLayer) -> None:
        super().__init__(metric)
        self.layer = layer

    def train_(self, prototypes: State, group: Group) -> None:
        """Run the layer on the group's prototypes [E, ways, ...], in place."""
        raise NotImplementedError

    def group_key(self, episode: Support) -> Hashable:
        """Only episodes with equal keys are trained together."""
        return episode.descriptions.shape[1:]

    def step_cost(self, episode: Support) -> int:
        """Return the number of elements that one step of this episode holds."""
        raise NotImplementedError

    def layer_start(self, episode: Support) -> State:
        """Return the episode's first prototypes, in the form that the layer trains."""
        return self.metric.prototypes(*episode)

    def layer_end(self, trained: State) -> State:
        """Turn trained prototypes [E, ways, ...] into the form that `Metric.prototypes` gives."""
        return trained

    def fit(self, support: Tensor, targets: Tensor, ways: int) -> State:
        if not self.layer.applies(len(support), ways):
            return self.metric.prototypes(support, targets, ways)
        (trained,) = self._train_together([Support(support, targets, ways)])
        if support.requires_grad:
            return with_gradients_of(self.metric.prototypes(support, targets, ways), trained)
        return trained

    def fit_roughly(self, support: Tensor, targets: Tensor, ways: int) -> State:
        return self.metric.prototypes(support, targets, ways)

    def fit_batch(self, episodes: Sequence[Support]) -> list[State]:
        def needs_training(episode: Support) -> bool:
            return self.layer.applies(len(episode.targets), episode.ways)

        def fit_group(group: list[Support]) -> list[State]:
            if needs_training(group[0]):
                return self._train_together(group)
            return [self.metric.prototypes(*episode) for episode in group]

        return budgets.in_groups(
            fit_group,
            episodes,
            key=lambda episode: (needs_training(episode), self.group_key(episode)),
            cost=self.step_cost,
            budget=budgets.LAYER_ELEMENTS.on(episodes[0].descriptions.device),
        )

    @torch.no_grad()
    def _train_together(self, episodes: Sequence[Support]) -> list[State]:
        largest_first = sorted(range(len(episodes)), key=lambda index: -len(episodes[index].targets))
        group = Group([episodes[index] for index in largest_first])
        starts = [self.layer_start(episode) for episode in group.episodes]
        prototypes = {name: pad_sequence([start[name] for start in starts], batch_first=True) for name in starts[0]}
        self.train_(prototypes, group)
        trained = self.layer_end(prototypes)
        states = []
        for index, episode in enumerate(episodes):
            row = largest_first.index(index)
            states.append({name: value[row, : episode.ways] for name, value in trained.items()})
        return states
