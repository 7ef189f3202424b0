"""LaplacianShot pulls queries that lie close together towards one label, so it is transductive.

Ziko, Dolz, Granger and Ben Ayed, "Laplacian Regularized Few-Shot Learning", ICML 2020. On features of unit length,
with the prototypes m_k, it repeats for every query q:

    logit_k(q) = -|q - m_k|^2 + lambda * the sum of softmax(logits(p))_k over the nearest other queries p
"""

import torch
from torch import Tensor

from gemd_plugin.abilities import declares
from gemd_plugin.contract import Classifier, Head, State
from gemd_plugin.errors import check_choice, check_integer, check_number
from gemd_plugin.heads.descriptors import MeanPool
from gemd_plugin.maths.chunks import in_chunks
from gemd_plugin.maths.moments import one_hot, squared_distances, unit_norm


@declares(
    pooled=True,
    transductive=True,
    standardised_training=True,
    exportable=False,
    tunable={
        "centre": (False, True),
        "smoothing": (0.1, 0.3, 0.7, 1.0, 1.5),
        "neighbours": (1, 3, 5, 10),
        "rectify": (False, True),
    },
)
def laplacianshot(
    in_channels: int,
    *,
    smoothing: float = 0.7,
    neighbours: int = 3,
    steps: int = 20,
    rectify: bool = True,
    centre: bool = False,
) -> Head:
    """LaplacianShot (transductive): the nearest prototype, with neighbouring queries pulled to one label.

    Departures from the paper: all `steps` are always taken. A head does not know the training classes, so it cannot
    subtract their mean. The probabilities equal easyfsl's with knn = neighbours + 1.

    Args:
        smoothing: The strength of that pull. The paper calls it lambda.
        neighbours: The number of other queries that pull on each query.
        steps: How often the labels are updated. With 0, and without `rectify` and `centre`, the head is inductive.
        rectify: Whether the queries first correct the prototypes.
        centre: Whether to subtract the episode's mean feature. The paper subtracts the mean of the training classes.
    """
    classifier = LaplacianInference(smoothing, neighbours, steps, rectify, centre)
    return Head(in_channels, MeanPool(), classifier, transductive=bool((steps and smoothing) or rectify or centre))


class LaplacianInference(Classifier):
    """`fit` only keeps the support set, because even the prototypes may depend on the queries."""

    def __init__(self, smoothing: float, neighbours: int, steps: int, rectify: bool, centre: bool) -> None:
        super().__init__()
        check_number("smoothing", smoothing, zero=True)
        check_integer("neighbours", neighbours)
        check_integer("steps", steps, 0, 100_000)
        check_choice("rectify", rectify, (False, True))
        check_choice("centre", centre, (False, True))
        self.smoothing = smoothing
        self.neighbours = neighbours
        self.steps = steps
        self.rectify = rectify
        self.centre = centre

    def fit(self, support: Tensor, targets: Tensor, ways: int) -> State:
        return {"support": support, "members": one_hot(targets, ways, support)}

    def score(self, state: State, query: Tensor) -> Tensor:
        support, labels = state["support"], state["members"]
        if self.centre:
            mean = torch.cat([support, query]).mean(0)
            support, query = support - mean, query - mean
        support, query = unit_norm(support), unit_norm(query)

        prototypes = labels @ support / labels.sum(1, keepdim=True)
        if self.rectify and len(query) > 1:
            prototypes = _rectified(prototypes, support, labels, query)

        unary = -squared_distances(query, prototypes)
        nearest = _nearest_others(query.detach(), self.neighbours)
        logits = unary
        for _ in range(self.steps):
            logits = unary + self.smoothing * logits.softmax(1)[nearest].sum(1)
        return logits


def _rectified(prototypes: Tensor, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
    """Correct the prototypes with the queries, as Liu, Song and Qin (2020) do. `labels` is one-hot, [ways, N].

    The queries are shifted onto the support's mean, and each joins its nearest class. The new prototype is a mean of
    the class's images, weighted by exp(cosine to the old prototype).
    """
    features = torch.cat([support, query + support.mean(0) - query.mean(0)])
    cosines = unit_norm(prototypes) @ unit_norm(features).T  # [ways, N + Q]
    guesses = one_hot(cosines[:, len(support) :].argmax(0), len(prototypes), labels)
    weights = torch.cat([labels, guesses], 1) * cosines.exp()
    return weights @ features / weights.sum(1, keepdim=True)


def _nearest_others(query: Tensor, neighbours: int) -> Tensor:
    """Return the indices [Q, up to `neighbours`] of the nearest other queries, for queries of unit length."""
    count = min(neighbours + 1, len(query))  # the nearest is the query itself, which is dropped
    return in_chunks(lambda chunk: (chunk @ query.T).topk(count).indices[:, 1:], query, cost=len(query))
