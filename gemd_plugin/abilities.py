"""What a head can do, declared in one record, so that nothing outside a head needs to know which head it is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

Stage = int | Literal["token", "vector"]
"""A backbone's output: -1 is its last map and -2 the one before. As 1x1 maps, "token" is a ViT's class token and
"vector" is what a module returns after its own pooling or flattening."""

_Factory = TypeVar("_Factory", bound=Callable[..., Any])


@dataclass(frozen=True)
class Schedule:
    """The SGD that fine-tunes a head with its backbone, unless the user says otherwise. These are GEMD-M's values.

    Attributes:
        steps: passes over the support set.
        batch_size: images in one update; `None` is the whole support set.
        dropout: on the descriptions.
    """

    steps: int = 50
    lr: float = 1e-4
    batch_size: int | None = 32
    dropout: float = 0.0


@dataclass(frozen=True)
class Abilities:
    """What a head needs and offers. `@declares` puts it on the head's function, and `head.abilities` holds it.

    Attributes:
        stages: the backbone's outputs that it reads, where the backbone has them. Its function then takes a
            sequence as `in_channels`. `None` is the last map alone, with one number as `in_channels`.
        local_features: it looks at how features vary over positions, so 1x1 maps defeat it.
        pooled: it reads one vector an image. On a user's own module it takes the vector that the module returns.
        max_positions: the largest map, H x W, that it takes.
        transductive: a query's logits depend on the other queries that are scored with it.
        unlabelled: it learns from a pool of unlabelled images, through `Classifier.fit_unlabelled`.
        metatrainable: gradients reach the support through its fit.
        flows: it matches two images' patches, through `Classifier.flow`.
        batches: it is faster when given many episodes at once, through `Classifier.fit_batch`.
        linear: its logits are linear in its state, so the states of several fits may be averaged.
        exportable: its description and scoring can be traced into an ONNX graph.
        finetuning: how it is fine-tuned by default.
        tunable: the options worth choosing on validation classes, each with the values to try.
        shortcuts: options that shorten a long run, mildest first, such as "refine_steps=20,lr=500".
        temperatures: the names of its parameters that train at a recipe's `temperature_lr`.
        sharpness: the usual s in the calibrated probabilities softmax(s * logits / their lead on the support).
            It is a prior, which held-out photos overrule.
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


def declares(**abilities: Any) -> Callable[[_Factory], _Factory]:
    """Decorate a head's function with fields of `Abilities`: `@declares(local_features=True)`.

    An ability that follows an option is given to the head instead: `Head(..., transductive=transductive)`.
    """
    record = Abilities(**abilities)

    def decorate(factory: _Factory) -> _Factory:
        factory.abilities = record  # type: ignore[attr-defined]
        return factory

    return decorate
