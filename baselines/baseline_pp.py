"""Baseline++ trains a cosine classifier on the support set.

Chen, Liu, Kira, Wang and Huang, "A Closer Look at Few-shot Classification", ICLR 2019.

    logit_k = scale * cos(q, w_k), where SGD trains w on the support's cross-entropy.
"""

import torch
from torch import Tensor

from gemd_plugin.abilities import declares
from gemd_plugin.contract import Classifier, Head, State
from gemd_plugin.errors import check_integer, check_number
from gemd_plugin.heads.descriptors import MeanPool
from gemd_plugin.maths.moments import class_means, one_hot, unit_norm

_MOMENTUM, _WEIGHT_DECAY = 0.9, 1e-3


@declares(
    pooled=True,
    metatrainable=False,
    batches=True,
    tunable={"lr": (0.001, 0.003, 0.01, 0.03, 0.1), "scale": (2.0, 5.0, 10.0, 20.0, 40.0)},
)
def baseline_pp(in_channels: int, *, steps: int = 100, lr: float = 0.01, scale: float = 10.0) -> Head:
    """Baseline++: a cosine classifier, trained on the support.

    Departures from the paper: the fit is not random: it starts at the class means, and has no mini-batches. The scale
    of 10 is ours, and is not learned.

    Args:
        steps: The number of SGD steps. The weights start at the class means, and each step sees the whole support set.
        lr: The learning rate.
        scale: A factor on the cosines.
    """
    return Head(in_channels, MeanPool(), CosineLayer(steps, lr, scale))


class CosineLayer(Classifier):
    def __init__(self, steps: int, lr: float, scale: float) -> None:
        super().__init__()
        check_integer("steps", steps, 0, 100_000)
        check_number("lr", lr)
        check_number("scale", scale)
        self.steps, self.lr, self.scale = steps, lr, scale

    def fit(self, support: Tensor, targets: Tensor, ways: int) -> State:
        return self.fit_many(support[None], targets, ways)[0]

    def fit_many(self, supports: Tensor, targets: Tensor, ways: int) -> list[State]:
        features = unit_norm(supports.detach())  # [E, N, C]
        labels = one_hot(targets, ways, features)  # [ways, N]
        weights = unit_norm(labels @ features)  # [E, ways, C]
        velocity = torch.zeros_like(weights)
        for _ in range(self.steps):
            velocity = _MOMENTUM * velocity + self._gradient(weights, features, labels) + _WEIGHT_DECAY * weights
            weights = weights - self.lr * velocity
        return [{"weight": weight} for weight in weights]

    def _gradient(self, weights: Tensor, features: Tensor, labels: Tensor) -> Tensor:
        """Return the gradient of each episode's mean cross-entropy for its weights."""
        lengths = weights.norm(dim=2, keepdim=True).clamp_min(1e-8)
        directions = weights / lengths
        residuals = (self.scale * directions @ features.mT).softmax(1) - labels
        gradient = residuals @ features * (self.scale / features.shape[1])
        # That is the gradient for w / |w|. For w, drop its part along w, and divide by |w|.
        return (gradient - directions * (directions * gradient).sum(2, keepdim=True)) / lengths

    def start(self, support: Tensor, targets: Tensor, ways: int) -> State:
        return {"weight": unit_norm(class_means(unit_norm(support), targets, ways))}

    def score(self, state: State, query: Tensor) -> Tensor:
        return self.scale * unit_norm(query) @ unit_norm(state["weight"]).T
