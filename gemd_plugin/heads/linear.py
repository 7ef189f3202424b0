"""Classifiers whose logits are linear in a description vector."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gemd_plugin.contract import Classifier, State, Support
from gemd_plugin.errors import check_choice, check_number
from gemd_plugin.heads.descent import descend
from gemd_plugin.maths import convex
from gemd_plugin.maths.moments import gram
from gemd_plugin.maths.span import PaddedEpisodes, Sgd, pad_episodes

# Elements that a group of padded episodes may hold. A CPU is fastest inside its cache, a GPU with few launches.
_CPU_GROUP, _GPU_GROUP = 2**22, 2**29

C_CHOICES = (0.1, 1, 3, 10, 100, 1000)


class LinearClassifier(Classifier):
    """The state is `weight` [ways, D] and, optionally, `bias` [ways]. Subclasses say how to find them."""

    sgd = Sgd()

    def solve(self, episodes: Sequence[Support]) -> list[State]:
        """The states of episodes that are fitted together. Gradients must reach the support of a single one."""
        raise NotImplementedError

    def fit(self, support: Tensor, targets: Tensor, ways: int) -> State:
        return self.solve([Support(support, targets, ways)])[0]

    @torch.no_grad()
    def fit_batch(self, episodes: Sequence[Support]) -> list[State]:
        states: dict[int, State] = {}
        for group in self._groups(episodes):
            states.update(zip(group, self.solve([episodes[index] for index in group]), strict=True))
        return [states[index] for index in range(len(episodes))]

    def fit_many(self, supports: Tensor, targets: Tensor, ways: int) -> list[State]:
        return self.fit_batch([Support(support, targets, ways) for support in supports])

    def score(self, state: State, query: Tensor) -> Tensor:
        logits = query @ state["weight"].T
        return logits + state["bias"] if "bias" in state else logits

    def _groups(self, episodes: Sequence[Support]) -> Iterator[list[int]]:
        """Indices of episodes of similar size, which waste little on padding."""
        group: list[int] = []
        count = ways = 0
        for index in sorted(range(len(episodes)), key=lambda at: len(episodes[at].targets) * episodes[at].ways):
            episode = episodes[index]
            count, ways = max(count, len(episode.targets)), max(ways, episode.ways)
            held = (len(group) + 1) * count * (count + ways * self.sgd.steps)
            if group and held > (_CPU_GROUP if episode.targets.is_cpu else _GPU_GROUP):
                yield group
                group, count, ways = [], len(episode.targets), episode.ways
            group.append(index)
        if group:
            yield group


def padded(episodes: Sequence[Support], grams: Sequence[Tensor]) -> PaddedEpisodes:
    return pad_episodes(grams, [episode.targets for episode in episodes], max(episode.ways for episode in episodes))


def with_gradient_of(surrogate: Tensor, value: Tensor) -> Tensor:
    """`value` to the last bit, with the derivatives of `surrogate`."""
    return value.detach() + (surrogate - surrogate.detach())


class SoftmaxClassifier(LinearClassifier):
    """SGD from zero on the support's mean cross-entropy."""

    def __init__(self, sgd: Sgd, bias: bool) -> None:
        super().__init__()
        self.sgd, self.has_bias = sgd, bias

    def solve(self, episodes: Sequence[Support]) -> list[State]:
        return self._states(episodes, descend(self._padded(episodes), self.sgd))

    def start(self, support: Tensor, targets: Tensor, ways: int) -> State:
        return self._state(support.new_zeros(ways, support.shape[1]), support.new_zeros(ways))

    def _padded(self, episodes: Sequence[Support]) -> PaddedEpisodes:
        """The loss is a mean, so the vectors are divided by N: here on one side, and in `_states` on the other."""
        return padded(episodes, [(gram(vectors) + self.has_bias) / len(vectors) for vectors, _, _ in episodes])

    def _states(self, episodes: Sequence[Support], coefficients: Tensor) -> list[State]:
        states = []
        for (vectors, _, ways), found in zip(episodes, coefficients, strict=True):
            own = found[:ways, : len(vectors)] / len(vectors)
            own = own - own.mean(0)  # they sum to zero over the classes, but the softmax never corrects rounding there
            states.append(self._state(own @ vectors, own.sum(1)))
        return states

    def _state(self, weight: Tensor, bias: Tensor) -> State:
        return {"weight": weight, "bias": bias} if self.has_bias else {"weight": weight}


class _Optimum(LinearClassifier):
    """The minimum of c * loss + |W|^2 / 2, with a free intercept. It centres its support in place, to save a copy.

    Args:
        c: its value where every class has one image, and its value otherwise.
    """

    def __init__(self, loss: convex.LossAt, c: tuple[float, float]) -> None:
        super().__init__()
        self.loss, self.c = loss, c

    def solve(self, episodes: Sequence[Support]) -> list[State]:
        centres = [episode.descriptions.mean(0) for episode in episodes]
        centred = [episode.descriptions.sub_(centre) for episode, centre in zip(episodes, centres, strict=True)]
        batch = padded(episodes, [gram(vectors) for vectors in centred])
        single_shots = batch.counts == batch.classes.sum(1, keepdim=True)
        c = torch.full_like(batch.counts, self.c[1]).masked_fill(single_shots, self.c[0])
        # The solver's steps are so small that autograd's bookkeeping shows. torch.func cannot take inference mode.
        with torch.no_grad() if batch.gram.requires_grad else torch.inference_mode():
            optimum = convex.minimise(self.loss, batch, c, max(self.c))
        with torch.no_grad():
            states = self._states(episodes, centres, centred, *optimum)
        if batch.gram.requires_grad:
            optimum = convex.differentiable_optimum(self.loss, batch, c, max(self.c), optimum[1])
            (tracked,) = self._states(episodes, centres, centred, *optimum)
            return [{name: with_gradient_of(tracked[name], value) for name, value in states[0].items()}]
        return states

    @staticmethod
    def _states(
        episodes: Sequence[Support], centres: list[Tensor], centred: list[Tensor], coefficients: Tensor, logits: Tensor
    ) -> list[State]:
        states, coefficients, logits = [], coefficients.to(centres[0]), logits.to(centres[0])
        for index, (vectors, _, ways) in enumerate(episodes):
            weight = coefficients[index, :ways, : len(vectors)] @ centred[index]
            bias = logits[index, :ways, : len(vectors)].mean(1) - weight @ centres[index]
            states.append({"weight": weight, "bias": bias})
        return states


class UnitNormClassifier(LinearClassifier):
    """RFS's and STL DeepBDC's classifiers, on vectors of unit length.

    Args:
        kind: "logistic" (multinomial) and "svm" (squared hinge, one against the rest) read `c`, as
            `_Optimum` does. "softmax" takes GEMD-T's SGD steps at `lr`.
        epsilon: added to each length before dividing by it.
    """

    def __init__(self, kind: str, c: tuple[float, float], lr: float, epsilon: float = 1e-12) -> None:
        super().__init__()
        solvers = {
            "logistic": _Optimum(convex.CrossEntropy, c),
            "svm": _Optimum(convex.SquaredHinge, c),
            "softmax": SoftmaxClassifier(Sgd(lr=lr), bias=True),
        }
        check_choice("classifier", kind, solvers)
        for value in c:
            check_number("c", value)
        self.solver, self.epsilon = solvers[kind], epsilon
        self.tunable = {"lr": (0.1, 0.3, 1, 3, 10)} if kind == "softmax" else {"c": C_CHOICES}

    def solve(self, episodes: Sequence[Support]) -> list[State]:
        return self.solver.solve([Support(self._unit(vectors), targets, ways) for vectors, targets, ways in episodes])

    @torch.no_grad()
    def start(self, support: Tensor, targets: Tensor, ways: int) -> State:
        """The fit itself. From zero, fine-tuning's small steps on unit vectors would learn only the classes' sizes."""
        return self.fit(support, targets, ways)

    def score(self, state: State, query: Tensor) -> Tensor:
        return super().score(state, self._unit(query))

    def _unit(self, vectors: Tensor) -> Tensor:
        return vectors / (vectors.norm(dim=-1, keepdim=True) + self.epsilon)
