"""What a head needs and what it can do. Other code reads this record, and never asks which head it holds."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

Stage = int | str
"""One output of a backbone.

-1 is its last feature maps, and -2 is the maps before those. "middle" is the maps after half of a ViT's blocks; for
other networks, a head that declares it gets -3. "token" is a ViT's class token. "vector" is what a user's module
returns after its own pooling or flattening. Those two are given as 1x1 maps.

Of several backbones, these are the stages of the first. Those of the second are "2:-1", "2:token" and so on.
"""

_Factory = TypeVar("_Factory", bound=Callable[..., Any])


def stage_of_backbone(number: int, stage: Stage) -> Stage:
    """The name of a stage of one of several backbones, which are numbered from 1."""
    return stage if number == 1 else f"{number}:{stage}"


def backbone_number(stage: Stage) -> int:
    """The number of the backbone that a stage belongs to."""
    number, colon, _ = str(stage).partition(":")
    return int(number) if colon else 1


def offered_stages(declared: Iterable[Stage], offered: Collection[Stage], number: int = 1) -> list[Stage]:
    """Those of the `declared` stages that backbone `number` has, by their names among all `offered` stages."""
    has_middle = stage_of_backbone(number, "middle") in offered
    names = (stage_of_backbone(number, -3 if stage == "middle" and not has_middle else stage) for stage in declared)
    return [name for name in names if name in offered]


@dataclass(frozen=True)
class Schedule:
    """The default settings of the SGD that fine-tunes a head with its backbone. The defaults are GEMD-M's.

    Attributes:
        steps: The number of passes over the support set.
        lr: The learning rate.
        batch_size: The number of images in one update. `None` means the whole support set.
        dropout: The dropout rate on the descriptions.

    Examples:
        >>> from gemd_plugin.abilities import Schedule
        >>> gp.create_head("gemd_t", 256).abilities.finetuning == Schedule(70, 0.005, None, dropout=0.7)
        True
    """

    steps: int = 50
    lr: float = 1e-4
    batch_size: int | None = 32
    dropout: float = 0.0


class QuickTraining(NamedTuple):
    """Options that make a training step quick, and the number of weights up to which a backbone needs them."""

    options: str
    weights: int


@dataclass(frozen=True)
class Abilities:
    """What a head needs and what it can do. Set it with `@declares`, and read it from `head.abilities`.

    Attributes:
        stages: The backbone's outputs that the head reads, such as (-2, -1). Those that the backbone lacks are left
            out. The head's function then gets a sequence as `in_channels`. With `None`, the head reads the last maps
            and gets one number.
        local_features: The head uses how features vary over an image, so it needs maps larger than 1x1.
        pooled: The head reads one vector for each image. On a user's module, that is the vector the module returns.
        max_positions: The largest H x W of the maps that the head accepts.
        transductive: A query's logits depend on the other queries that are scored with it.
        unlabelled: The head can learn from unlabelled images, in `Classifier.fit_unlabelled`.
        metatrainable: The head is meant to be meta-trained. Gradients flow through `fit`, back to the support images.
        flows: The head matches the patches of two images, in `Classifier.flow`.
        batches: The head is faster when it fits many episodes at once, in `Classifier.fit_batch`.
        linear: The logits are linear in the fitted state, so the states of several fits may be averaged.
        exportable: Describing and scoring can be traced into an ONNX graph.
        finetuning: How the head is fine-tuned by default.
        tunable: The options that `--tune` chooses on validation classes, each with the values to try.
        shortcuts: Options to suggest when a run is slow, such as "refine_steps=20,lr=500". The mildest comes first.
        temperatures: The names of the parameters that train at a recipe's `temperature_lr`.
        sharpness: The first guess of s, when `ImageClassifier` makes probabilities as softmax(s * logits / lead).
            The lead is how far the right class is ahead on the support. Held-out photos correct the guess.
        shared_reduction: The head's options `dim` and `reduction` set the same 1x1 convolution as in the built-in
            heads. Training may then make it trainable, and it passes from a checkpoint to other such heads.
        class_token: The head's function takes the option `class_token`. A model sets that option to whether the last
            of the stages is a ViT's class token.
        several_backbones: The head reads its `stages` from each of a model's backbones. Its function takes the option
            `further_backbones`, which a model sets to (number of stages, class token) for each but the first.
        former_defaults: For options that were added in a later release, the values with which the head works as it
            did before. A stored file that lacks such an option gets this value.
        standardised_training: The logits are too small, or too large, to train through. So while a model is trained,
            an episode's logits are scaled to a fixed spread. See `Head.score_for_training`.
        quick_training: Options to suggest in a user's training loop, if the head would take most of each step.
        training_caveat: For a head that passes gradients but is not `metatrainable`: why not, and what to do instead.
            `gemd metatrain` then warns, where it would otherwise refuse the head.

    Examples:
        >>> abilities = gp.create_head("gemd_t", 256).abilities
        >>> abilities.local_features, abilities.transductive
        (True, False)
    """

    stages: tuple[Stage, ...] | None = None
    local_features: bool = False
    pooled: bool = False
    max_positions: int | None = None
    transductive: bool = False
    unlabelled: bool = False
    metatrainable: bool = True
    flows: bool = False
    batches: bool = False
    linear: bool = False
    exportable: bool = True
    finetuning: Schedule = Schedule()
    tunable: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    shortcuts: tuple[str, ...] = ()
    temperatures: tuple[str, ...] = ()
    sharpness: float = 14.0
    shared_reduction: bool = False
    class_token: bool = False
    standardised_training: bool = False
    quick_training: QuickTraining | None = None
    training_caveat: str = ""
    several_backbones: bool = False
    former_defaults: Mapping[str, Any] = field(default_factory=dict)


def declares(**abilities: Any) -> Callable[[_Factory], _Factory]:
    """Declare the abilities of the head that a function makes.

    If an ability depends on an option, pass it to the head instead: `Head(..., transductive=transductive)`.

    Args:
        **abilities: Fields of `Abilities`.

    Returns:
        A decorator for the head's function.

    Raises:
        TypeError: If a keyword is not a field of `Abilities`.

    Examples:
        >>> @gp.declares(local_features=True, tunable={"temperature": (0.1, 0.3)})
        ... def my_head(in_channels, *, temperature=0.1): ...
        >>> my_head.abilities.local_features
        True
    """
    record = Abilities(**abilities)

    def decorate(factory: _Factory) -> _Factory:
        factory.abilities = record  # type: ignore[attr-defined]
        return factory

    return decorate
