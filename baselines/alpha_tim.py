"""alpha-TIM trains the prototypes on the queries too, so it is transductive.

Veilleux, Boudiaf, Piantanida and Ben Ayed, "Realistic Evaluation of Transductive Few-Shot Learning", NeurIPS 2021.
On features x of unit length, the probabilities are p = softmax_k(-scale |x - w_k|^2 / 2). The prototypes w start at
the class means, and Adam minimises

    the support's cross-entropy + the mean of H(p) over the queries - H(the queries' mean p),

with the Tsallis entropy H(p) = (1 - sum_k p_k^alpha) / (alpha - 1).
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from gemd_plugin.abilities import declares
from gemd_plugin.budgets import in_groups
from gemd_plugin.contract import Classifier, Head, State
from gemd_plugin.errors import check_choice, check_integer, check_number
from gemd_plugin.heads.descriptors import MeanPool
from gemd_plugin.maths.moments import one_hot, unit_norm

_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8  # torch's defaults for Adam


@declares(
    pooled=True,
    transductive=True,
    metatrainable=False,
    batches=True,
    exportable=False,
    tunable={"centre": (False, True), "scale": (4.0, 8.0, 15.0, 30.0), "alpha": (1.1, 2.0, None, 3.0, 5.0, 10.0)},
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

    The paper gives alpha for one shot and for five. Between them, it rises linearly here.

    Args:
        alpha: The order of the entropy, above 1. Larger values suit queries that are spread unevenly over the classes.
            None means 2 at one shot, rising to 7 at five shots.
        scale: A factor on the logits, which are minus half the squared distances to the prototypes.
        steps: The number of Adam's steps. With 0, and without `centre`, the head is inductive.
        lr: Adam's learning rate.
        centre: Whether to subtract the episode's mean feature first.
    """
    classifier = InformationMaximiser(alpha, scale, steps, lr, centre)
    return Head(in_channels, MeanPool(), classifier, transductive=bool(steps or centre))


class InformationMaximiser(Classifier):
    """`fit` only keeps the support set, because training needs the queries.

    The private methods work on E episodes at once. `labels` [E, ways, N] are the support's, one-hot. `features`
    [E, N + Q, C] hold the support and then the queries. `weight` [E, ways, C] holds the prototypes.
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
        self.alpha = alpha
        self.scale = scale
        self.steps = steps
        self.lr = lr
        self.centre = centre

    def fit(self, support: Tensor, targets: Tensor, ways: int) -> State:
        return {"support": support.detach(), "members": one_hot(targets, ways, support)}

    def score(self, state: State, query: Tensor) -> Tensor:
        return self.score_batch([state], [query])[0]

    def score_batch(self, states: Iterable[State], queries: Iterable[Tensor]) -> list[Tensor]:
        episodes = list(zip(states, queries, strict=True))
        return in_groups(self._score_alike, episodes, key=_shapes)

    def _score_alike(self, episodes: list[tuple[State, Tensor]]) -> Tensor:
        """Return the logits [E, Q, ways] of episodes that have the same shapes."""
        labels = torch.stack([state["members"] for state, _ in episodes])
        features = torch.stack([torch.cat([state["support"], query]) for state, query in episodes])
        if self.centre:
            features = features - features.mean(1, keepdim=True)
        features = unit_norm(features)
        weight = self._train(labels, features.detach())
        return self._logits(weight, features[:, labels.shape[2] :]).mT

    def _logits(self, weight: Tensor, features: Tensor) -> Tensor:
        """Return z_k = scale (w_k . x - |w_k|^2 / 2), [E, ways, images]. |x|^2 would add the same to every class."""
        return weight.square().sum(2, keepdim=True).baddbmm(weight, features.mT, beta=-self.scale / 2, alpha=self.scale)

    def _train(self, labels: Tensor, features: Tensor) -> Tensor:
        # The gradient and Adam are written out, because autograd with torch.optim.Adam took 4.7 times as long on one
        # episode, and 1.4 times as long on 64.
        _, ways, count = labels.shape
        alpha = self.alpha or _default_alpha(shots=count / ways)
        weight = labels @ features[:, :count] / labels.sum(2, keepdim=True)
        first_moment, second_moment = torch.zeros_like(weight), torch.zeros_like(weight)
        for step in range(1, self.steps + 1):
            gradient = self._gradient(weight, labels, features, alpha)
            first_moment.lerp_(gradient, 1 - _BETA1)
            second_moment.lerp_(gradient.square_(), 1 - _BETA2)
            denominator = (second_moment / (1 - _BETA2**step)).sqrt_().add_(_EPSILON)
            weight.addcdiv_(first_moment, denominator, value=-self.lr / (1 - _BETA1**step))
        return weight

    def _gradient(self, weight: Tensor, labels: Tensor, features: Tensor, alpha: float) -> Tensor:
        """Return the gradient of the loss L for the prototypes, by the chain rule through the logits z."""
        count = labels.shape[2]
        support_p, query_p = self._logits(weight, features).softmax(1).tensor_split([count], 2)

        # For a support image, dL/dz = (p - label) / N.
        support_slopes = (support_p - labels) / count

        # For a query, g = dL/dp = alpha / (alpha - 1) * (mean(p)^(alpha - 1) - p^(alpha - 1)) / Q.
        # Through the softmax, dL/dz = p g - p sum_k(p_k g_k).
        powers = query_p.mean(2, keepdim=True).pow(alpha - 1) - query_p.pow(alpha - 1)
        p_times_g = query_p * powers * (alpha / (alpha - 1) / query_p.shape[2])
        query_slopes = p_times_g - query_p * p_times_g.sum(1, keepdim=True)

        # dz_k/dw_k = scale (x - w_k), so dL/dw = scale (slopes @ x - sum(slopes) w).
        slopes = torch.cat([support_slopes, query_slopes], 2)
        return (weight * slopes.sum(2, keepdim=True)).baddbmm_(slopes, features, beta=-self.scale, alpha=self.scale)


def _default_alpha(shots: float) -> float:
    """The paper takes 2 at one shot and 7 from five shots. In between, we interpolate."""
    return min(7.0, 2 + 1.25 * (shots - 1))


def _shapes(episode: tuple[State, Tensor]) -> tuple[torch.Size, torch.Size]:
    state, query = episode
    return state["members"].shape, query.shape
