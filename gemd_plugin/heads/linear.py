"""Classifiers whose logits are linear in a description vector."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from gemd_plugin import budgets
from gemd_plugin.contract import Classifier, State, Support
from gemd_plugin.errors import ModelWarning, check_choice, check_number
from gemd_plugin.heads.descent import descend
from gemd_plugin.maths import convex
from gemd_plugin.maths.moments import gram
from gemd_plugin.maths.span import PaddedEpisodes, Sgd, pad_episodes

C_CHOICES = (0.1, 1, 3, 10, 100, 1000)
"""The values of `c` that tuning tries."""


class LinearClassifier(Classifier):
    """The state is `weight` [ways, D], and may have `bias` [ways]. A subclass finds them, in `solve`."""

    sgd = Sgd()  # its number of steps sets the size of a group, for solvers without SGD too

    def solve(self, episodes: Sequence[Support]) -> list[State]:
        """Fit a group of episodes together. If there is only one, gradients must reach its support."""
        raise NotImplementedError

    def fit(self, support: Tensor, targets: Tensor, ways: int) -> State:
        return self.solve([Support(support, targets, ways)])[0]

    @torch.no_grad()
    def fit_batch(self, episodes: Sequence[Support]) -> list[State]:
        def shape(episode: Support) -> tuple[int, int]:
            count = len(episode.targets)
            return count, count + episode.ways * self.sgd.steps  # the Gram matrix, and the residuals of every step

        budget = budgets.DESCENT_ELEMENTS.on(episodes[0].descriptions.device)
        return budgets.in_groups(self.solve, episodes, cost=shape, budget=budget)

    def score(self, state: State, query: Tensor) -> Tensor:
        logits = query @ state["weight"].T
        return logits + state["bias"] if "bias" in state else logits


def with_gradients_of(surrogate: State, state: State) -> State:
    """Return the exact values of `state`. Each tensor gets the derivatives of the one of its name in `surrogate`."""
    return state | {name: state[name].detach() + (value - value.detach()) for name, value in surrogate.items()}


def _pad(episodes: Sequence[Support], grams: Sequence[Tensor]) -> PaddedEpisodes:
    return pad_episodes(grams, [episode.targets for episode in episodes], max(episode.ways for episode in episodes))


class SoftmaxClassifier(LinearClassifier):
    """A linear layer that starts at zero, and is trained by SGD on the support's mean cross-entropy.

    For support vectors F [N, D], the weights are A F / N, and SGD runs on the coefficients A. See maths/span.py.

    Attributes:
        chosen_options: The options of this SGD that the user has changed. Fine-tuning replaces it, and says so.
    """

    chosen_options: Sequence[str] = ()

    def __init__(self, sgd: Sgd, bias: bool) -> None:
        super().__init__()
        self.sgd = sgd
        self.has_bias = bias

    def solve(self, episodes: Sequence[Support]) -> list[State]:
        return self.states_from(descend(self.pad(episodes), self.sgd), episodes)

    def start(self, support: Tensor, targets: Tensor, ways: int) -> State:
        if self.chosen_options:
            warnings.warn(
                "These options have no effect, because this fine-tuning trains the classifier together with the "
                f"backbone: {', '.join(self.chosen_options)}. Give options to the fine-tuning, as in all:lr=0.01.",
                ModelWarning,
                stacklevel=2,
            )
        return self.make_state(support.new_zeros(ways, support.shape[1]), support.new_zeros(ways))

    def pad(self, episodes: Sequence[Support]) -> PaddedEpisodes:
        """Pad the episodes, with FF' / N as their Gram matrices."""
        constant = 1 if self.has_bias else 0  # a bias is the weight of one more feature, which is always 1
        return _pad(episodes, [(gram(support) + constant) / len(support) for support, _, _ in episodes])

    def states_from(self, padded_coefficients: Tensor, episodes: Sequence[Support]) -> list[State]:
        """Turn the coefficients A [E, ways, N] into each episode's weights."""
        states = []
        for (support, _, ways), padded in zip(episodes, padded_coefficients, strict=True):
            coefficients = padded[:ways, : len(support)] / len(support)
            # They should sum to zero over the classes. The softmax cannot see that sum, so rounding errors pile up.
            coefficients = coefficients - coefficients.mean(0)
            states.append(self.make_state(coefficients @ support, coefficients.sum(1)))
        return states

    def make_state(self, weight: Tensor, bias: Tensor) -> State:
        return {"weight": weight, "bias": bias} if self.has_bias else {"weight": weight}


class _ConvexClassifier(LinearClassifier):
    """Minimises c * loss + |W|^2 / 2, with a free intercept. To save a copy, it centres the support in place.

    Args:
        c: Two values. The first applies where every class has one image, and the second everywhere else.
    """

    def __init__(self, loss: convex.LossAt, c: tuple[float, float]) -> None:
        super().__init__()
        self.loss = loss
        self.c = c

    def solve(self, episodes: Sequence[Support]) -> list[State]:
        centres = [episode.descriptions.mean(0) for episode in episodes]
        for episode, centre in zip(episodes, centres, strict=True):
            episode.descriptions.sub_(centre)
        padded = _pad(episodes, [gram(episode.descriptions) for episode in episodes])
        one_shot = padded.counts == padded.classes.sum(1, keepdim=True)
        c = torch.full_like(padded.counts, self.c[1]).masked_fill(one_shot, self.c[0])
        needs_gradients = padded.gram.requires_grad

        # The solver's operations are so small that inference mode is clearly faster. torch.func does not allow it.
        with torch.no_grad() if needs_gradients else torch.inference_mode():
            coefficients, logits = convex.minimise(self.loss, padded, c, max(self.c))
        with torch.no_grad():
            states = self._states(episodes, centres, coefficients, logits)
        if not needs_gradients:
            return states
        coefficients, logits = convex.differentiable_optimum(self.loss, padded, c, max(self.c), logits)
        (differentiable,) = self._states(episodes, centres, coefficients, logits)
        return [with_gradients_of(differentiable, states[0])]

    @staticmethod
    def _states(centred: Sequence[Support], centres: list[Tensor], coefficients: Tensor, logits: Tensor) -> list[State]:
        coefficients, logits = coefficients.to(centres[0]), logits.to(centres[0])
        states = []
        for index, (support, _, ways) in enumerate(centred):
            weight = coefficients[index, :ways, : len(support)] @ support
            bias = logits[index, :ways, : len(support)].mean(1) - weight @ centres[index]
            states.append({"weight": weight, "bias": bias})
        return states


class UnitNormClassifier(LinearClassifier):
    """The classifier of RFS and STL DeepBDC, which first scales every vector to length 1.

    Args:
        kind: "logistic" is multinomial logistic regression. "svm" is an SVM with the squared hinge loss, for each
            class against the rest. "softmax" is a linear layer that is trained with GEMD-T's SGD.
        c: The weight of the loss for "logistic" and "svm": where every class has one image, and everywhere else.
        lr: The learning rate for "softmax".
        epsilon: It is added to each length before the division.

    Attributes:
        tunable: The option that this `kind` reads, and the values to try. Pass it to `Head(..., tunable=)`.
    """

    def __init__(self, kind: str, c: tuple[float, float], lr: float, epsilon: float = 1e-12) -> None:
        super().__init__()
        solvers = {
            "logistic": _ConvexClassifier(convex.CrossEntropy, c),
            "svm": _ConvexClassifier(convex.SquaredHinge, c),
            "softmax": SoftmaxClassifier(Sgd(lr=lr), bias=True),
        }
        check_choice("classifier", kind, solvers)
        for value in c:
            check_number("c", value)
        self.solver = solvers[kind]
        self.epsilon = epsilon
        self.tunable = {"lr": (0.1, 0.3, 1, 3, 10)} if kind == "softmax" else {"c": C_CHOICES}

    def solve(self, episodes: Sequence[Support]) -> list[State]:
        return self.solver.solve([Support(self._unit(support), targets, ways) for support, targets, ways in episodes])

    @torch.no_grad()
    def start(self, support: Tensor, targets: Tensor, ways: int) -> State:
        """Start fine-tuning from the full fit. From zero, its small steps would learn only the sizes of the classes."""
        return self.fit(support, targets, ways)

    def score(self, state: State, query: Tensor) -> Tensor:
        return super().score(state, self._unit(query))

    def _unit(self, vectors: Tensor) -> Tensor:
        return vectors / (vectors.norm(dim=-1, keepdim=True) + self.epsilon)
