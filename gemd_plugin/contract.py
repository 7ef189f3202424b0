"""What a head is: a descriptor of single images, and a classifier fitted on one episode's descriptions."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gemd_plugin.abilities import Abilities, Stage
from gemd_plugin.errors import NonFiniteError, NotFittedError
from gemd_plugin.maths.precision import full_precision

State = dict[str, Tensor]
"""All that a classifier learned from one support set."""

Maps = Tensor | Sequence[Tensor]
"""Feature maps [N, C, H, W], or one such batch per stage."""

MAX_SUPPORT = 20_000
"""Several classifiers hold a Gram matrix of the support: 1.6 GB at this size."""


class Support(NamedTuple):
    """One episode's descriptions [N, ...], whose `targets` [N] take every value from 0 to ways - 1."""

    descriptions: Tensor
    targets: Tensor
    ways: int


class Classifier(nn.Module):
    """Fits on descriptions and returns what it learned as a value, so one module serves any number of episodes."""

    def fit(self, support: Tensor, targets: Tensor, ways: int) -> State:
        """Learn from descriptions [N, ...] whose `targets` [N] take every value from 0 to ways - 1."""
        raise NotImplementedError

    def score(self, state: State, query: Tensor) -> Tensor:
        """Logits [Q, ways] of descriptions [Q, ...]. Unless transductive, each row depends on its query alone."""
        raise NotImplementedError

    def fit_unlabelled(self, support: Tensor, targets: Tensor, ways: int, pool: Tensor) -> State:
        """`fit`, helped by descriptions [M, ...] of unlabelled images. For a head that declares `unlabelled`."""
        raise NotImplementedError

    def fit_roughly(self, support: Tensor, targets: Tensor, ways: int) -> State:
        """`fit` without steps that cost much and change little. Cross-validation calls it for each fold."""
        return self.fit(support, targets, ways)

    def fit_batch(self, episodes: Sequence[Support]) -> Iterable[State]:
        """`fit` for episodes of any ways and shots, without gradients. No state may depend on another episode."""
        for _, group in groupby(episodes, lambda episode: episodes[1:] and episode.targets.tolist()):
            supports, targets, ways = zip(*group, strict=True)
            yield from self.fit_many(torch.stack(supports) if supports[1:] else supports[0][None], targets[0], ways[0])

    def score_batch(self, states: Iterable[State], queries: Iterable[Tensor]) -> Iterable[Tensor]:
        """`score` for each episode's state and queries."""
        return (self.score(state, query) for state, query in zip(states, queries, strict=True))

    def fit_many(self, supports: Tensor, targets: Tensor, ways: int) -> Iterable[State]:
        """`fit` for episodes [E, N, ...] that share their targets, without gradients."""
        return (self.fit(support, targets, ways) for support in supports)

    def start(self, support: Tensor, targets: Tensor, ways: int) -> State | None:
        """A state to train along with the backbone, for `score` to read; `None` if the classifier must refit.

        Fine-tuning trains each of its floating-point tensors.
        """
        return None

    def flow(self, first: Tensor, second: Tensor) -> Tensor:
        """The mass [n, m] that goes between two images' nodes [n, C] and [m, C]. For a head that declares `flows`."""
        return self.metric.flow(first, second)  # type: ignore[union-attr, operator]

    def check_support(self, count: int, ways: int) -> None:
        """Raise ValueError, naming the remedy, if `count` images of `ways` classes are more than it can fit."""

    def work(self, count: int, ways: int, queries: int, shape: Sequence[int]) -> float:
        """Roughly the multiply-adds of one episode whose descriptions have `shape`, or 0 if they are few."""
        return 0.0

    def forward(self, state: State, query: Tensor) -> Tensor:
        return self.score(state, query)


class Head(nn.Module):
    """maps -> reduction -> descriptor -> classifier -> logits.

    Args:
        in_channels: the width of the maps, or of each stage's.
        descriptor: turns maps [N, C, H, W] into one tensor [N, ...], each image on its own. It gets a list of
            maps if `in_channels` is a sequence. For pre-training it may define `vector(descriptions)`, [N, D].
        classifier: see `Classifier`.
        reduction: narrows the maps first. Checkpoints share it between heads.
        views: turns images [N, 3, H, W] into crops [N, V, 3, H, W]. A model then hands the head one node per
            crop, as maps [N, C, V, 1].
        abilities: fields of `Abilities` that follow the head's options, and so overrule what its function declares.

    Attributes:
        stages: which outputs of the backbone a model hands to the head.
        declared: the abilities of its function, which `create_head` sets.
        name, options: what `create_head` was called with, defaults included.
    """

    def __init__(
        self,
        in_channels: int | Sequence[int],
        descriptor: nn.Module,
        classifier: Classifier,
        *,
        reduction: nn.Module | None = None,
        views: nn.Module | None = None,
        **abilities: Any,
    ) -> None:
        super().__init__()
        self.in_channels = tuple(in_channels) if isinstance(in_channels, Sequence) else in_channels
        self.reduction = nn.Identity() if reduction is None else reduction
        self.descriptor = descriptor
        self.classifier = classifier
        self.views = views
        self.stages: tuple[Stage, ...] = tuple(range(-len(self._widths), 0))
        if hasattr(getattr(classifier, "metric", None), "flow"):  # short for declaring flows
            abilities.setdefault("flows", True)
        self.declared, self._own_abilities = Abilities(**abilities), abilities
        self.name: str | None = None
        self.options: dict[str, Any] = {}
        self._episode: State = {}
        self._classes: Tensor | None = None
        self._description_shape: tuple[int, ...] = ()
        self._description_dtype = torch.float32

    @property
    def abilities(self) -> Abilities:
        """What this head needs and offers, with its options."""
        return replace(self.declared, **self._own_abilities)

    @property
    def transductive(self) -> bool:
        """Whether a query's logits depend on the other queries that are scored with it."""
        return self.abilities.transductive

    @property
    def _label(self) -> str:
        return self.name or "This head"

    @property
    def _widths(self) -> tuple[int, ...]:
        return self.in_channels if isinstance(self.in_channels, tuple) else (self.in_channels,)

    @property
    def classes_(self) -> Tensor:
        """The fitted labels, sorted: the columns of the logits."""
        if self._classes is None:
            raise AttributeError("classes_")
        return self._classes

    @property
    def state_(self) -> State:
        """What the classifier learned from the fitted support set."""
        if self._classes is None:
            raise NotFittedError("The head is not fitted. Call fit_(support, labels) before scoring queries.")
        return self._episode

    def describe(self, maps: Maps) -> Tensor:
        """Descriptions [N, ...] of maps [N, C, H, W], in float32 or float64."""
        stages = self._checked(maps)
        self.check_positions(max(stage.shape[2] * stage.shape[3] for stage in stages))
        try:
            with full_precision(stages[0].device):
                reduced = self.reduction(stages if isinstance(self.in_channels, tuple) else stages[0])
                descriptions = self.descriptor(reduced)
        except torch.linalg.LinAlgError:
            _require_finite(*stages)
            raise
        _require_finite(descriptions)  # usually far smaller than the maps
        return descriptions

    def vector(self, descriptions: Tensor) -> Tensor:
        """Descriptions as vectors [N, D], which pre-training puts a linear layer on."""
        custom: Callable[[Tensor], Tensor] | None = getattr(self.descriptor, "vector", None)
        with full_precision(descriptions.device):
            return descriptions.flatten(1) if custom is None else custom(descriptions)

    def check_support(self, count: int, ways: int) -> None:
        """Refuse a support set that is past this head's limits. It needs no images, so call it before any work."""
        check_support_size(count)
        self.classifier.check_support(count, ways)

    def check_positions(self, positions: int) -> None:
        """Refuse maps of more positions (H x W) than this head takes, and warn where a single one defeats it."""
        abilities = self.abilities
        if positions > (abilities.max_positions or positions):
            raise ValueError(
                f"{self._label} takes maps of at most {abilities.max_positions:,} positions, not {positions:,}. "
                "Use a smaller image size."
            )
        if positions == 1 and abilities.local_features:
            warnings.warn(
                f"{self._label} looks at how features vary over an image, but got maps of one position, so it can do "
                "no better than a pooled head. Give it the maps from before the backbone's pooling or flattening, "
                "or larger images; or choose a head such as protonet or rfs.",
                stacklevel=3,
            )

    def work(self, count: int, ways: int, queries: int, shape: Sequence[int]) -> float:
        """The classifier's estimate of an episode's multiply-adds, by which a long run is announced."""
        return self.classifier.work(count, ways, queries, shape)

    def check_unlabelled(self) -> None:
        """Refuse a pool of unlabelled images, unless this head learns from one."""
        if not self.abilities.unlabelled:
            raise ValueError(
                f"{self._label} makes no use of unlabelled images. Leave them out, or choose a head that does, "
                "such as gemd_multi."
            )

    def fit(
        self, support: Tensor, targets: Tensor, ways: int, unlabelled: Tensor | None = None, *, roughly: bool = False
    ) -> State:
        """What the classifier learns from descriptions [N, ...] with `targets` [N]. The head is unchanged."""
        self.check_support(len(support), ways)
        with full_precision(support.device):
            if unlabelled is None:
                return (self.classifier.fit_roughly if roughly else self.classifier.fit)(support, targets, ways)
            self.check_unlabelled()
            _require_alike(unlabelled, support.shape[1:], "unlabelled images")
            return self.classifier.fit_unlabelled(support, targets, ways, unlabelled.to(support))

    def fit_batch(self, episodes: Sequence[Support]) -> list[State]:
        """`fit` for each of several episodes, of any ways and shots, without gradients."""
        for episode in episodes:
            self.check_support(len(episode.descriptions), episode.ways)
        if not episodes:
            return []
        with torch.no_grad(), full_precision(episodes[0].descriptions.device):
            return list(self.classifier.fit_batch(episodes))

    def score(self, state: State, query: Tensor) -> Tensor:
        """Logits [Q, ways] of descriptions [Q, ...] under a state from `fit`."""
        moved = {  # MPS has no float64, so such tensors stay on the CPU
            name: value if query.is_mps and value.dtype == torch.float64 else value.to(query.device)
            for name, value in state.items()
        }
        with full_precision(query.device):
            return self.classifier.score(moved, query)

    def score_batch(self, states: Sequence[State], queries: Sequence[Tensor]) -> list[Tensor]:
        """`score` for each of several episodes."""
        if not queries:
            return []
        with full_precision(queries[0].device):
            return list(self.classifier.score_batch(states, queries))

    def start(self, support: Tensor, targets: Tensor, ways: int) -> State | None:
        """A state for fine-tuning to train, or `None` if it must refit at each step."""
        with full_precision(support.device):
            return self.classifier.start(support, targets, ways)

    def flow(self, first: Tensor, second: Tensor) -> Tensor:
        """The mass [n, m] that goes between the nodes of two descriptions, if the head declares `flows`."""
        with full_precision(first.device):
            return self.classifier.flow(first, second)

    def fit_(self, support: Maps, labels: Tensor | Sequence[int], unlabelled: Maps | None = None) -> "Head":
        """Fit on maps [N, C, H, W] with any integer labels [N], in any order and any number per class.

        `unlabelled` holds the maps of further images, for a head that learns from them.
        """
        if unlabelled is None:
            return self.fit_described_(self.describe(support), labels)
        self.check_unlabelled()
        return self.fit_described_(self.describe(support), labels, unlabelled=self.describe(unlabelled))

    def fit_described_(
        self,
        support: Tensor,
        labels: Tensor | Sequence[int],
        state: State | None = None,
        unlabelled: Tensor | None = None,
    ) -> "Head":
        """`fit_` on descriptions. A given `state`, from fine-tuning or a file, is adopted as it is."""
        classes, targets = encode_labels(labels, len(support), support.device)
        if state is None:
            state = self.fit(support, targets, len(classes), unlabelled)
        # Rebound, never mutated: learn2learn's clones share these with their original.
        self._episode, self._classes = state, classes
        self._description_shape, self._description_dtype = tuple(support.shape[1:]), support.dtype
        return self

    def forward(self, query: Maps) -> Tensor:
        """Logits [Q, ways] of maps [Q, C, H, W]. The columns follow `classes_`."""
        _ = self.state_
        return self.score_described(self.describe(query))

    def score_described(self, query: Tensor) -> Tensor:
        """`forward` on descriptions."""
        state = self.state_
        _require_alike(query, self._description_shape, "queries")
        return self.score(state, query.to(self._description_dtype))

    def __getstate__(self) -> dict[str, Any]:
        # Tensors that carry a graph cannot be deep-copied.
        return {**self.__dict__, "_episode": {name: value.detach() for name, value in self._episode.items()}}

    def _checked(self, maps: Maps) -> list[Tensor]:
        stages = list(maps) if isinstance(maps, list | tuple) else [maps]
        if len(stages) != len(self._widths):
            raise ValueError(
                f"The head was made with in_channels={self.in_channels}, so it takes {len(self._widths)} "
                f"batch(es) of maps, not {len(stages)}."
            )
        checked = []
        for stage, width in zip(stages, self._widths, strict=True):
            if not isinstance(stage, Tensor) or not stage.is_floating_point():
                found = stage.dtype if isinstance(stage, Tensor) else type(stage).__name__
                raise ValueError(f"Feature maps must be a floating-point tensor, not {found}.")
            if stage.ndim != 4 or stage.shape[1] != width or 0 in stage.shape:
                raise ValueError(
                    f"Feature maps must have shape [N, {width}, H, W] (in_channels={width}) and not be empty; "
                    f"got {list(stage.shape)}. For flat features, pass features[:, :, None, None]."
                )
            checked.append(stage if stage.dtype == torch.float64 else stage.float())
        if len({len(stage) for stage in checked}) > 1:
            raise ValueError(f"The stages hold different numbers of images: {[len(stage) for stage in checked]}.")
        return checked


def _require_alike(descriptions: Tensor, shape: Sequence[int], role: str) -> None:
    if tuple(descriptions.shape[-1:]) != tuple(shape[-1:]):
        raise ValueError(
            f"The {role}' descriptions {tuple(descriptions.shape[1:])} do not match the support's {tuple(shape)}. "
            "Give both the same image size."
        )


def _require_finite(*tensors: Tensor) -> None:
    if torch.compiler.is_compiling():  # a traced graph cannot raise
        return
    if not all(tensor.detach().sum().isfinite() for tensor in tensors):  # one pass, and no mask
        raise NonFiniteError(
            "The feature maps hold NaN, infinite or overflowing values. Check the images' scale and the backbone's "
            "weights; if training diverged, lower the learning rate."
        )


def encode_labels(labels: Tensor | Sequence[int], count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The sorted distinct labels [ways], and each label's index among them [count]."""
    try:
        labels = torch.as_tensor(labels, device=device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"labels must be integers, one per support image: {error}") from error
    if labels.shape != (count,):
        raise ValueError(f"labels must have shape [{count}], one per support image, not {list(labels.shape)}.")
    if labels.is_floating_point() or labels.is_complex():
        raise ValueError(f"labels must be integers, not {labels.dtype}. Convert them with labels.long().")
    check_support_size(count)
    classes, targets = torch.unique(labels.long(), sorted=True, return_inverse=True)
    return classes, targets


def check_support_size(count: int) -> None:
    if count > MAX_SUPPORT:
        raise ValueError(f"A support set holds at most {MAX_SUPPORT:,} images, not {count:,}. Use fewer per class.")


@contextmanager
def learning() -> Iterator[None]:
    """Allow gradients inside `no_grad` or `inference_mode`. Clone a tensor made outside before using it here."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


@contextmanager
def evaluating(*modules: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients. Every sub-module's own mode returns afterwards."""
    modes = {part: part.training for module in modules for part in module.modules()}
    try:
        for module in modules:
            module.eval()
        with torch.no_grad():
            yield
    finally:
        for part, training in modes.items():
            part.training = training
