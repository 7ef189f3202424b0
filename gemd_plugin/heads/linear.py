"""Classifiers whose logits are linear in a description vector. Gradients reach the queries only."""

import torch
from torch import Tensor

from gemd_plugin.contract import Classifier, State
from gemd_plugin.errors import check_choice, check_number
from gemd_plugin.maths import span
from gemd_plugin.maths.moments import gram, one_hot


class LinearClassifier(Classifier):
    """The state is `weight` [ways, D] and, optionally, `bias` [ways]. Subclasses say how to find them."""

    has_bias = True

    def solve(self, supports: Tensor, onehot: Tensor) -> State:
        """The states of episodes [E, N, D], stacked. `onehot` is [ways, N]."""
        raise NotImplementedError

    def fit_many(self, supports: Tensor, targets: Tensor, ways: int) -> list[State]:
        with torch.inference_mode():  # the solvers' steps are so small that autograd's bookkeeping shows
            stacked = self.solve(supports.detach(), one_hot(targets, ways, supports))
        return [{name: value[index].clone() for name, value in stacked.items()} for index in range(len(supports))]

    def fit(self, support: Tensor, targets: Tensor, ways: int) -> State:
        return self.fit_many(support[None], targets, ways)[0]

    def start(self, support: Tensor, targets: Tensor, ways: int) -> State:
        weight = support.new_zeros(ways, support.shape[1])
        return {"weight": weight, "bias": support.new_zeros(ways)} if self.has_bias else {"weight": weight}

    def score(self, state: State, query: Tensor) -> Tensor:
        logits = query @ state["weight"].T
        return logits + state["bias"] if "bias" in state else logits


class UnitNormClassifier(LinearClassifier):
    """RFS's and STL DeepBDC's classifiers, on vectors of unit length.

    Args:
        kind: "logistic" (multinomial) and "svm" (squared hinge, one against the rest) minimise
            c * loss + |W|^2 / 2 with a free intercept; "softmax" takes GEMD-T's SGD steps at `lr`.
        c: its value where every class has one image, and its value otherwise.
        epsilon: added to each length before dividing by it.
    """

    def __init__(self, kind: str, c: tuple[float, float], lr: float, epsilon: float = 1e-12) -> None:
        super().__init__()
        check_choice("classifier", kind, ("logistic", "svm", "softmax"))
        for value in c:
            check_number("c", value)
        self.kind, self.c, self.sgd, self.epsilon = kind, c, span.Sgd(lr=lr), epsilon

    def _normalised(self, vectors: Tensor) -> Tensor:
        return vectors / (vectors.norm(dim=-1, keepdim=True) + self.epsilon)

    def score(self, state: State, query: Tensor) -> Tensor:
        return super().score(state, self._normalised(query))

    def solve(self, supports: Tensor, onehot: Tensor) -> State:
        supports = self._normalised(supports)
        if self.kind == "softmax":
            coefficients = span.softmax_descent(gram(supports) + 1, onehot, self.sgd)[0][-1]
            return {"weight": coefficients @ supports, "bias": coefficients.sum(2)}
        centre = supports.mean(1, keepdim=True)
        centred = supports.sub_(centre)
        loss = span.CrossEntropy if self.kind == "logistic" else span.SquaredHinge
        c = self.c[0] if onehot.shape[0] == onehot.shape[1] else self.c[1]
        coefficients, intercept = span.minimise(loss, gram(centred), onehot, c)
        weight = coefficients.to(centred) @ centred
        return {"weight": weight, "bias": intercept.to(weight) - (centre @ weight.mT)[:, 0]}
