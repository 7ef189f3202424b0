"""What a head is: a descriptor of single images, and a classifier fitted on one episode's descriptions."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn

from gemd_plugin.errors import NotFittedError
from gemd_plugin.maths.precision import full_precision

State = dict[str, Tensor]
"""All that a classifier learned from one support set."""

Maps = Tensor | Sequence[Tensor]
"""Feature maps [N, C, H, W], or one such batch per stage."""

Stage = int | Literal["token"]
"""A backbone's output: -1 is its last map, -2 the one before, "token" a ViT's class token as a 1x1 map."""

MAX_SUPPORT = 20_000
"""Several classifiers hold a Gram matrix of the support: 1.6 GB at this size."""


class Classifier(nn.Module):
    """Fits on descriptions and returns what it learned as a value, so one module serves any number of episodes."""

    def fit(self, support: Tensor, targets: Tensor, ways: int) -> State:
        """Learn from descriptions [N, ...] whose `targets` [N] take every value from 0 to ways - 1."""
        raise NotImplementedError

    def score(self, state: State, query: Tensor) -> Tensor:
        """Logits [Q, ways] of descriptions [Q, ...]. Each row depends on its own query alone."""
        raise NotImplementedError

    def fit_many(self, supports: Tensor, targets: Tensor, ways: int) -> Iterable[State]:
        """`fit` for episodes [E, N, ...] that share their targets, without gradients. Solvers may batch them."""
        return (self.fit(support, targets, ways) for support in supports)

    def start(self, support: Tensor, targets: Tensor, ways: int) -> State | None:
        """A state to train along with the backbone, for `score` to read; `None` if the classifier must refit.

        Fine-tuning trains each of its floating-point tensors.
        """
        return None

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

    Attributes:
        stages: which outputs of the backbone a model hands to the head.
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
    ) -> None:
        super().__init__()
        self.in_channels = tuple(in_channels) if isinstance(in_channels, Sequence) else in_channels
        self.reduction = nn.Identity() if reduction is None else reduction
        self.descriptor = descriptor
        self.classifier = classifier
        self.views = views
        self.stages: tuple[Stage, ...] = tuple(range(-len(self._widths), 0))
        self.name: str | None = None
        self.options: dict[str, Any] = {}
        self._episode: State = {}
        self._classes: Tensor | None = None
        self._description_shape: tuple[int, ...] = ()
        self._description_dtype = torch.float32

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

    def fit_(self, support: Maps, labels: Tensor | Sequence[int]) -> "Head":
        """Fit on maps [N, C, H, W] with any integer labels [N], in any order and any number per class."""
        return self.fit_described_(self.describe(support), labels)

    def fit_described_(self, support: Tensor, labels: Tensor | Sequence[int], state: State | None = None) -> "Head":
        """`fit_` on descriptions. A given `state`, from fine-tuning or a file, is adopted as it is."""
        classes, targets = encode_labels(labels, len(support), support.device)
        if state is None:
            with full_precision(support.device):
                state = self.classifier.fit(support, targets, len(classes))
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
        state = {name: value.to(query.device) for name, value in self.state_.items()}
        if query.shape[-1:] != self._description_shape[-1:]:
            raise ValueError(
                f"The queries' descriptions {tuple(query.shape[1:])} do not match the support's "
                f"{self._description_shape}. Give both the same image size."
            )
        with full_precision(query.device):
            return self.classifier.score(state, query.to(self._description_dtype))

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


def _require_finite(*tensors: Tensor) -> None:
    if not all(tensor.detach().sum().isfinite() for tensor in tensors):  # one pass, and no mask
        raise ValueError(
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
