"""The settings of fine-tuning, their defaults, and how they are read from text."""

from __future__ import annotations

from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Literal

from gemd_plugin.contract import Head
from gemd_plugin.errors import check_choice, check_integer, check_number, unknown
from gemd_plugin.specs import parse_spec

_MAX_STEPS = 100_000
_SGD_OPTIONS = ("steps", "lr", "momentum", "weight_decay", "batch_size", "dropout")
_OPTIONS_OF_STRATEGY = {
    "frozen": (),
    "all": _SGD_OPTIONS,
    "second_conv": _SGD_OPTIONS,
    "tsa": ("steps", "lr", "alignment_lr"),
}


@dataclass(frozen=True)
class FineTuning:
    """What to train on a support set, and how. A setting that is `None` takes its default; see `for_head`.

    Attributes:
        strategy: "frozen" only fits the head. "all" trains every layer, and BatchNorm's statistics. "second_conv"
            trains the second convolution of each block, as the GEMD paper does. "tsa" trains task-specific adapters
            and an alignment of the maps (Li et al., 2022), and then fits the head.
        steps: The number of passes over the support set.
        lr: The learning rate.
        momentum: The momentum of SGD.
        weight_decay: The weight decay of SGD.
        batch_size: The number of images in one update. A head without `Classifier.start` always takes all images.
        dropout: The dropout rate on the descriptions.
        alignment_lr: The learning rate of TSA's alignment. It is twice `lr` by default.
    """

    strategy: Literal["frozen", "all", "second_conv", "tsa"] = "second_conv"
    steps: int | None = None
    lr: float | None = None
    momentum: float | None = None
    weight_decay: float | None = None
    batch_size: int | None = None
    dropout: float | None = None
    alignment_lr: float | None = None

    def __post_init__(self) -> None:
        check_choice("fine-tuning strategy", self.strategy, _OPTIONS_OF_STRATEGY)
        for name in _option_names():
            value = getattr(self, name)
            if value is None:
                continue
            if name not in _OPTIONS_OF_STRATEGY[self.strategy]:
                raise ValueError(f"The fine-tuning strategy {self.strategy} has no use for {name}. Remove it.")
            _check_option(name, value)

    def for_head(self, head: Head) -> FineTuning:
        """Fill in the defaults. They are the paper's for "tsa", and otherwise those that the head declares."""
        if self.strategy == "frozen":
            return self
        defaults: dict[str, Any]
        if self.strategy == "tsa":
            lr = self.lr or 0.5
            defaults = {"steps": 40, "lr": lr, "alignment_lr": 2 * lr}
        else:
            defaults = {"momentum": 0.9, "weight_decay": 1e-4, **asdict(head.abilities.finetuning)}
        return replace(self, **{name: value for name, value in defaults.items() if getattr(self, name) is None})


def parse_finetuning(spec: str | FineTuning | None) -> FineTuning | None:
    """Read text such as "second_conv:steps=20,lr=0.01". A `FineTuning` or `None` is returned as it is."""
    if spec is None or isinstance(spec, FineTuning):
        return spec
    if not isinstance(spec, str):
        raise ValueError(f"finetune must be one of {', '.join(_OPTIONS_OF_STRATEGY)}, or a FineTuning, not {spec!r}.")
    strategy, options = parse_spec(spec)
    for name in options:
        if name not in _option_names():
            raise unknown("fine-tuning option", name, _option_names())
    return FineTuning(strategy.replace("-", "_"), **options)  # type: ignore[arg-type]


def _option_names() -> list[str]:
    return [field.name for field in fields(FineTuning) if field.name != "strategy"]


def _check_option(name: str, value: object) -> None:
    if name == "steps":
        check_integer(name, value, high=_MAX_STEPS)
    elif name == "batch_size":
        check_integer(name, value)
    elif name == "lr":
        check_number(name, value)
    elif name in ("momentum", "dropout"):
        check_number(name, value, zero=True, below=1)
    else:
        check_number(name, value, zero=True)
