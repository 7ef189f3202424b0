"""Baseline++ (Chen, Liu, Kira, Wang and Huang, 2019)."""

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

    steps, lr: of SGD on the whole support, from the class means.
    scale: a factor on the cosines.
    """
    return Head(in_channels, MeanPool(), CosineLayer(steps, lr, scale))


class CosineLayer(Classifier):
    """logit_k = scale cos(q, w_k), with w minimising the support's cross-entropy."""

    def __init__(self, steps: int, lr: float, scale: float) -> None:
        super().__init__()
        check_integer("steps", steps, 0, 100_000)
        check_number("lr", lr)
        check_number("scale", scale)
        self.steps, self.lr, self.scale = steps, lr, scale

    def fit_many(self, supports: Tensor, targets: Tensor, ways: int) -> list[State]:
        supports, labels = unit_norm(supports.detach()), one_hot(targets, ways, supports)
        weight = unit_norm(labels @ supports)
        velocity = torch.zeros_like(weight)
        for _ in range(self.steps):
            lengths = weight.norm(dim=2, keepdim=True).clamp_min(1e-8)
            directions = weight / lengths
            errors = (self.scale * directions @ supports.mT).softmax(1) - labels
            gradient = errors @ supports * (self.scale / len(targets))
            gradient = (gradient - directions * (directions * gradient).sum(2, keepdim=True)) / lengths
            velocity = _MOMENTUM * velocity + gradient + _WEIGHT_DECAY * weight
            weight = weight - self.lr * velocity
        return [{"weight": own} for own in weight]

    def fit(self, support: Tensor, targets: Tensor, ways: int) -> State:
        return self.fit_many(support[None], targets, ways)[0]

    def start(self, support: Tensor, targets: Tensor, ways: int) -> State:
        return {"weight": unit_norm(class_means(unit_norm(support), targets, ways))}

    def score(self, state: State, query: Tensor) -> Tensor:
        return self.scale * unit_norm(query) @ unit_norm(state["weight"]).T
