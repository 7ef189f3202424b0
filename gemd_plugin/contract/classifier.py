"""The part of a head that is fitted on one episode. A new method subclasses `Classifier`."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gemd_plugin.budgets import in_groups

State = dict[str, Tensor]
"""Everything that a classifier has learned from one support set."""


class Support(NamedTuple):
    """The support set of one episode, after its images were described.

    Attributes:
        descriptions: One description for each image, [N, ...].
        targets: The images' classes, [N]. Every number from 0 to ways - 1 occurs.
        ways: The number of classes.

    Examples:
        >>> from gemd_plugin.contract import Support
        >>> head = gp.create_head("protonet", 8)
        >>> support = Support(head.describe(torch.rand(4, 8, 3, 3)), torch.tensor([0, 0, 1, 1]), 2)
        >>> len(head.fit_batch([support, support]))
        2
    """

    descriptions: Tensor
    targets: Tensor
    ways: int


class Classifier(nn.Module):
    """Learns from the descriptions of a support set, and scores the descriptions of queries.

    Write `fit` and `score`. Every other method is optional. `fit` returns what it has learned and does not store it,
    so one module serves any number of episodes.

    Examples:
        >>> class NearestMean(gp.Classifier):
        ...     def fit(self, support, targets, ways):
        ...         return {"means": torch.stack([support[targets == k].mean(0) for k in range(ways)])}
        ...
        ...     def score(self, state, query):
        ...         return -torch.cdist(query, state["means"])
        >>> classifier = NearestMean()
        >>> state = classifier.fit(torch.tensor([[0.0], [4.0]]), torch.tensor([0, 1]), 2)
        >>> classifier.score(state, torch.tensor([[3.0]]))
        tensor([[-3., -1.]])
    """

    def fit(self, support: Tensor, targets: Tensor, ways: int) -> State:
        """Learn from one support set.

        Args:
            support: The descriptions of its images, [N, ...].
            targets: Their classes, [N]. Every number from 0 to ways - 1 occurs.
            ways: The number of classes.

        Returns:
            The tensors that `score` needs, by name.
        """
        raise NotImplementedError

    def score(self, state: State, query: Tensor) -> Tensor:
        """Score queries against a fitted support set.

        Args:
            state: What `fit` returned.
            query: The descriptions of the queries, [Q, ...].

        Returns:
            Logits [Q, ways]. Unless the head is transductive, a row must not depend on the other queries.
        """
        raise NotImplementedError

    def forward(self, state: State, query: Tensor) -> Tensor:
        return self.score(state, query)

    # Optional. Each of these serves an ability, which a plugin states as in `@declares(unlabelled=True)`.

    def fit_unlabelled(self, support: Tensor, targets: Tensor, ways: int, pool: Tensor) -> State:
        """Like `fit`, but also learn from `pool`: descriptions [M, ...] of unlabelled images. Declare `unlabelled`."""
        raise NotImplementedError

    def flow(self, first: Tensor, second: Tensor) -> Tensor:
        """Return the mass [n, m] that moves between two images. Declare `flows`.

        `first` [n, D] and `second` [m, D] are the images' descriptions, with one row for each position. If further
        rows follow, the descriptor's `extra_boxes()` gives their (left, top, right, bottom) on the unit square. A head
        that reads crops gives theirs in `views.boxes()`.
        """
        # A classifier may leave this to a sub-module named `metric`, as the prototype classifiers do.
        return self.metric.flow(first, second)  # type: ignore[union-attr, operator]

    def fit_batch(self, episodes: Sequence[Support]) -> Iterable[State]:
        """Fit several episodes of any ways and shots, without gradients. Declare `batches` if this saves time.

        Each state must be the one that `fit` gives for its episode alone. By default, episodes with equal targets are
        stacked and passed to `fit_many`.
        """
        if len(episodes) == 1:  # nothing to group, so no need to copy the descriptions or to wait for a GPU's targets
            descriptions, targets, ways = episodes[0]
            return self.fit_many(descriptions[None], targets, ways)

        def fit_alike(group: list[Support]) -> Iterable[State]:
            supports = torch.stack([episode.descriptions for episode in group])
            return self.fit_many(supports, group[0].targets, group[0].ways)

        return in_groups(fit_alike, episodes, key=lambda episode: tuple(episode.targets.tolist()))

    def fit_many(self, supports: Tensor, targets: Tensor, ways: int) -> Iterable[State]:
        """Fit episodes [E, N, ...] that have the same targets. Override either this or the more general `fit_batch`."""
        return (self.fit(support, targets, ways) for support in supports)

    def score_batch(self, states: Iterable[State], queries: Iterable[Tensor]) -> Iterable[Tensor]:
        """Score each episode's queries against its state."""
        return (self.score(state, query) for state, query in zip(states, queries, strict=True))

    # Optional: training, fine-tuning, cross-validation and limits.

    def auxiliary_loss(self, descriptions: Tensor, targets: Tensor, ways: int) -> Tensor | None:
        """Return a loss that `gemd metatrain` adds to the queries' cross-entropy. It gets all images of the episode."""
        return None

    def start(self, support: Tensor, targets: Tensor, ways: int) -> State | None:
        """Return an initial state. Fine-tuning trains its floating-point tensors together with the backbone.

        `score` must accept this state and be differentiable in it. Once trained, it is kept in place of `fit`'s.
        With `None`, fine-tuning calls `fit` again at each step.
        """
        return None

    def fit_roughly(self, support: Tensor, targets: Tensor, ways: int) -> State:
        """Like `fit`, but it may skip steps that cost much and change little. Cross-validation calls it."""
        return self.fit(support, targets, ways)

    def feature_weights(self, state: State) -> Tensor | None:
        """Return how much each entry of `Head.vector` counts under this fit, [D], or `None` if all count alike.

        `ImageClassifier` compares photos by sum_d weight_d a_d b_d, to find neighbours and photos of unknown classes.
        """
        return None

    def check_support(self, count: int, ways: int) -> None:
        """Raise a ValueError that names the remedy, if `count` images of `ways` classes are too many to fit."""

    def work(self, count: int, ways: int, queries: int, shape: Sequence[int]) -> float:
        """Not used: runs are timed instead. It remains for programs that call it, and returns 0."""
        return 0.0
