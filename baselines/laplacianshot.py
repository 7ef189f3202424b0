"""LaplacianShot (Ziko, Dolz, Granger and Ben Ayed, 2020). Transductive."""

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

    smoothing: the strength of that pull, the paper's lambda.
    neighbours: how many of the other queries pull on each.
    rectify: let the queries correct the prototypes first.
    centre: subtract the episode's mean feature, in place of the training classes' mean that the paper subtracts.
    """
    return Head(in_channels, MeanPool(), LaplacianInference(smoothing, neighbours, steps, rectify, centre))


class LaplacianInference(Classifier):
    """On unit features, repeat: logit_qk = -|q - m_k|^2 + lambda * sum of softmax(logit_p)_k over p near q."""

    def __init__(self, smoothing: float, neighbours: int, steps: int, rectify: bool, centre: bool) -> None:
        super().__init__()
        check_number("smoothing", smoothing, zero=True)
        check_integer("neighbours", neighbours)
        check_integer("steps", steps, 0, 100_000)
        check_choice("rectify", rectify, (False, True))
        check_choice("centre", centre, (False, True))
        self.smoothing, self.neighbours, self.steps = smoothing, neighbours, steps
        self.rectify, self.centre = rectify, centre

    def fit(self, support: Tensor, targets: Tensor, ways: int) -> State:
        return {"support": support, "members": one_hot(targets, ways, support)}

    def score(self, state: State, query: Tensor) -> Tensor:
        support, members = state["support"], state["members"]
        origin = torch.cat([support, query]).mean(0) if self.centre else 0
        support, query = unit_norm(support - origin), unit_norm(query - origin)
        prototypes = members @ support / members.sum(1, keepdim=True)
        if self.rectify and len(query) > 1:
            prototypes = _rectified(prototypes, support, members, query)
        logits = unary = -squared_distances(query, prototypes)
        units, count = query.detach(), min(self.neighbours + 1, len(query))
        nearest = in_chunks(lambda chunk: (chunk @ units.T).topk(count).indices[:, 1:], units, cost=len(units))
        for _ in range(self.steps):
            logits = unary + self.smoothing * logits.softmax(1)[nearest].sum(1)
        return logits


def _rectified(prototypes: Tensor, support: Tensor, members: Tensor, query: Tensor) -> Tensor:
    """Liu, Song and Qin (2020): shift the queries onto the support's mean, and add each to its nearest class.

    An image's weight in its class's mean is exp(its cosine to the first prototype).
    """
    images = torch.cat([support, query + support.mean(0) - query.mean(0)])
    cosines = unit_norm(prototypes) @ unit_norm(images).T
    guesses = one_hot(cosines[:, len(support) :].argmax(0), len(members), members)
    weights = torch.cat([members, guesses], 1) * cosines.exp()
    return weights @ images / weights.sum(1, keepdim=True)
