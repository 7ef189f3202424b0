"""alpha-TIM (Veilleux, Boudiaf, Piantanida and Ben Ayed, 2021). Transductive."""

from collections.abc import Iterable, Iterator
from itertools import groupby

import torch
from torch import Tensor

from gemd_plugin.abilities import declares
from gemd_plugin.contract import Classifier, Head, State
from gemd_plugin.errors import check_choice, check_integer, check_number
from gemd_plugin.heads.descriptors import MeanPool
from gemd_plugin.maths.moments import one_hot, unit_norm


@declares(
    pooled=True,
    transductive=True,
    metatrainable=False,
    batches=True,
    exportable=False,
    tunable={"centre": (False, True), "scale": (4.0, 8.0, 15.0, 30.0), "alpha": (None, 3.0, 5.0, 10.0)},
    shortcuts=("steps=200,lr=5e-4",),
)
def alpha_tim(
    in_channels: int,
    *,
    alpha: float | None = None,
    scale: float = 15.0,
    steps: int = 1000,
    lr: float = 1e-4,
    centre: bool = False,
) -> Head:
    """alpha-TIM (transductive): prototypes, trained so that the queries' labels are confident and varied.

    alpha: above 1; larger values tolerate more uneven queries. By default 2 at one shot, rising to 7 at five.
    steps, lr: of Adam.
    centre: subtract the episode's mean feature first.
    """
    return Head(in_channels, MeanPool(), InformationMaximiser(alpha, scale, steps, lr, centre))


class InformationMaximiser(Classifier):
    """p = softmax(-scale |x - w_k|^2 / 2) on features of unit length. From the class means, w minimises

    the support's cross-entropy + the queries' mean H(p) - H(their mean p), with H(p) = (1 - sum p^alpha) / (alpha - 1).
    """

    def __init__(self, alpha: float | None, scale: float, steps: int, lr: float, centre: bool) -> None:
        super().__init__()
        if alpha is not None:
            check_number("alpha", alpha)
            if alpha <= 1:
                raise ValueError(f"alpha must be above 1, not {alpha!r}.")
        check_number("scale", scale)
        check_integer("steps", steps, 0, 100_000)
        check_number("lr", lr)
        check_choice("centre", centre, (False, True))
        self.alpha, self.scale, self.steps, self.lr, self.centre = alpha, scale, steps, lr, centre

    def fit(self, support: Tensor, targets: Tensor, ways: int) -> State:
        return {"support": support.detach(), "members": one_hot(targets, ways, support)}

    def score(self, state: State, query: Tensor) -> Tensor:
        return next(self.score_batch([state], [query]))

    def score_batch(self, states: Iterable[State], queries: Iterable[Tensor]) -> Iterator[Tensor]:
        episodes = (
            (state["members"], torch.cat([state["support"], query]))
            for state, query in zip(states, queries, strict=True)
        )
        for _, alike in groupby(episodes, lambda episode: [tensor.shape for tensor in episode]):
            members, features = map(torch.stack, zip(*alike, strict=True))
            features = unit_norm(features - features.mean(1, keepdim=True) if self.centre else features)
            yield from self._logits(self._trained(members, features.detach()), features[:, members.shape[2] :]).mT

    def _logits(self, weight: Tensor, features: Tensor) -> Tensor:
        """[E, ways, images]. The features' own squared length is the same for every class, and is left out."""
        return weight.square().sum(2, keepdim=True).baddbmm(weight, features.mT, beta=-self.scale / 2, alpha=self.scale)

    def _trained(self, members: Tensor, features: Tensor) -> Tensor:
        """w [E, ways, C], for one-hot `members` [E, ways, N] and `features` [E, N + Q, C]."""
        _, ways, count = members.shape
        alpha = self.alpha or min(7.0, 0.75 + 1.25 * count / ways)
        weight = members @ features[:, :count] / members.sum(2, keepdim=True)
        mean, square = torch.zeros_like(weight), torch.zeros_like(weight)
        for step in range(1, self.steps + 1):
            known, p = self._logits(weight, features).softmax(1).tensor_split([count], 2)
            slopes = (
                p * (p.mean(2, keepdim=True).pow(alpha - 1) - p.pow(alpha - 1)) * (alpha / (alpha - 1) / p.shape[2])
            )
            errors = torch.cat([(known - members) / count, slopes - p * slopes.sum(1, keepdim=True)], 2)
            gradient = (weight * errors.sum(2, keepdim=True)).baddbmm_(
                errors, features, beta=-self.scale, alpha=self.scale
            )
            mean.lerp_(gradient, 0.1)
            square.lerp_(gradient.square_(), 0.001)
            weight.addcdiv_(mean, (square / (1 - 0.999**step)).sqrt_().add_(1e-8), value=-self.lr / (1 - 0.9**step))
        return weight
