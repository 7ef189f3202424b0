"""The settings of one stage of training: the one schema behind recipe files, flags and Python keywords."""

# ruff: noqa: RUF009

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from gemd_plugin.errors import check_integer, check_number

BACKBONE_SETTINGS = ("backbone", "backbone_options", "pretrained", "image_size", "preprocessing")
"""What a checkpoint decides, whatever the recipe says."""

_RANGES = {
    "image_size": (1, 2048),
    "epochs": (1, 10**5),
    "steps": (1, 10**8),
    "seed": (0, 2**64 - 1),
    "batch_size": (1, 10**5),
    "generations": (0, 100),
    "ways": (2, 10**4),
    "shots": (1, 10**4),
    "queries": (1, 10**4),
    "episodes_per_epoch": (1, 10**7),
    "episodes_per_step": (1, 10**4),
    "validations": (0, 10**5),
    "validation_episodes": (1, 10**5),
    "validation_images": (2, 10**9),
    "validation_ways": (2, 10**4),
    "validation_shots": (1, 10**4),
    "validation_queries": (1, 10**4),
}


def _setting(default: Any, group: str, summary: str) -> Any:
    metadata = {"group": group, "help": summary}
    if isinstance(default, dict | list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Recipe:
    """What decides a stage's result. Devices, workers and saving do not, and are `Runtime`'s.

    A stopped run that lacks a setting takes its default, so a new setting's default must change nothing.
    """

    backbone: str = _setting("resnet12", "model", "resnet12, resnet18_meta_dataset, a timm name or local weights")
    backbone_options: dict[str, Any] = _setting({}, "model", "such as '{widths: [16, 32, 64, 128]}'")
    pretrained: bool | None = _setting(None, "model", "start from its weights; null: where its name picks some")
    head: str = _setting("gemd_t", "model", "a head with its options, such as gemd_t:dim=128")
    reduction: Literal["conv_bn_relu", "conv_bn", "fixed"] = _setting(
        "conv_bn_relu", "model", "what narrows the maps, unless the head names that; fixed: the head's default"
    )
    reduction_gain: float | None = _setting(None, "model", "fix the reduction's output at this deviation")
    image_size: int | None = _setting(None, "model", "pixels a side; null: the backbone's")
    preprocessing: dict[str, Any] = _setting({}, "model", "resize, crop_fraction, interpolation, mean, std")

    epochs: int | None = _setting(None, "schedule", "length in passes over the data")
    steps: int | None = _setting(None, "schedule", "length in steps, in place of epochs")
    optimizer: Literal["sgd", "adamw"] = _setting("sgd", "schedule", "adamw's rates suit any backbone's scale")
    lr: float = _setting(0.05, "schedule", "the highest learning rate")
    temperature_lr: float | None = _setting(None, "schedule", "the same for a head's temperatures; null: lr")
    schedule: Literal["step", "cosine", "linear"] = _setting("step", "schedule", "how the rate falls")
    milestones: list[float] = _setting([], "schedule", "when 'step' divides it by 10, as '[40, 80]'")
    warmup: float = _setting(0.0, "schedule", "the share of the run over which the rate first rises")
    momentum: float = _setting(0.9, "schedule", "SGD's momentum, or AdamW's first beta")
    nesterov: bool = _setting(False, "schedule", "use Nesterov's momentum")
    weight_decay: float = _setting(5e-4, "schedule", "on every parameter")
    freeze_batchnorm: bool = _setting(False, "schedule", "normalise with the stored statistics")
    seed: int = _setting(0, "schedule", "decides the first weights, the batches and the augmentation")

    augmentation: Literal["none", "meta_dataset", "resized_crop", "mild_crop", "shift", "affine"] = _setting(
        "resized_crop", "data", "how images are varied"
    )
    symmetries: Literal[1, 4, 8] = _setting(1, "data", "4: quarter turns are new classes; 8: mirror images too")

    batch_size: int = _setting(64, "softmax", "images of each dataset in a step, over all devices")
    batch_weights: dict[str, int] = _setting({}, "softmax", "multiples of that, as '{ilsvrc_2012: 7}'")
    standardise: bool = _setting(False, "softmax", "centre and scale the vectors first, as BatchNorm does")
    cosine_scale: float | None = _setting(
        None, "softmax", "give the centred vectors this length, and start the layer at the classes' means"
    )
    dropout: float = _setting(0.5, "softmax", "before the linear layer")
    label_smoothing: float = _setting(0.0, "softmax", "of the cross-entropy")

    generations: int = _setting(0, "distillation", "rounds of self-distillation")
    student: Literal["fresh", "teacher"] = _setting("fresh", "distillation", "the student's first weights")
    teacher_mode: Literal["eval", "train"] = _setting("eval", "distillation", "train: dropout, batch statistics")
    distill_weight: float = _setting(0.5, "distillation", "the teacher's share of the loss")
    distill_temperature: float = _setting(4.0, "distillation", "softens both models' probabilities")

    sampler: Literal["auto", "official", "fixed", "learn2learn"] = _setting(
        "auto", "episodes", "what draws training episodes"
    )
    ways: int | None = _setting(None, "episodes", "classes in an episode; null: the sampler's")
    shots: int | None = _setting(None, "episodes", "support images per class")
    queries: int | None = _setting(None, "episodes", "query images per class")
    episodes_per_epoch: int = _setting(1000, "episodes", "what an epoch means")
    episodes_per_step: int | None = _setting(None, "episodes", "over all devices; null: one for each")

    validations: int = _setting(10, "validation", "how many times a stage is validated; 0 keeps its last weights")
    blends: list[float] = _setting([], "validation", "at the end, also try these shares of the way from the start")
    validation_episodes: int = _setting(200, "validation", "episodes of each dataset")
    validation_images: int | None = _setting(None, "validation", "use at most so many of each class; null: all")
    validation_head: str | None = _setting(None, "validation", "null: the model's own")
    validation_sampler: Literal["auto", "official", "fixed"] = _setting("auto", "validation", "as in gemd eval")
    validation_ways: int | None = _setting(None, "validation", "null: the sampler's")
    validation_shots: int | None = _setting(None, "validation", "null: the sampler's, or meta-training's")
    validation_queries: int | None = _setting(None, "validation", "null: the sampler's")

    def __post_init__(self) -> None:
        if (self.epochs is None) == (self.steps is None):
            raise ValueError("Give the length of training as either epochs or steps.")
        for name, bounds in _RANGES.items():
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), *bounds)
        for name, weight in self.batch_weights.items():
            check_integer(f"batch_weights of {name}", weight, 1, 1000)
        for name in ("warmup", "momentum", "dropout", "label_smoothing"):
            check_number(name, getattr(self, name), zero=True, below=1)
        for milestone in self.milestones:
            check_number("each of milestones", milestone)
        for share in self.blends:
            check_number("each of blends", share, below=1)
        check_number("lr", self.lr, below=10**6)
        for name in ("reduction_gain", "cosine_scale"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name))
        if self.standardise and self.cosine_scale is not None:
            raise ValueError("standardise and cosine_scale both scale the vectors. Set one to false or null.")
        check_number("temperature_lr", self.temperature_lr or 0, zero=True)
        check_number("weight_decay", self.weight_decay, zero=True)
        check_number("distill_temperature", self.distill_temperature)
        if not 0 <= self.distill_weight <= 1:
            raise ValueError(f"distill_weight must be a number from 0 to 1, not {self.distill_weight!r}.")

    @property
    def length(self) -> int:
        """The epochs or the steps, whichever is given: the unit of `milestones`."""
        return self.epochs or self.steps or 0


DEFAULTS = asdict(Recipe(steps=1)) | {"steps": None}
ADDED_SETTINGS = ("reduction", "optimizer", "cosine_scale", "blends", "validation_images")
"""Those that the first release lacked."""


@dataclass(frozen=True)
class Runtime:
    """Where and how a run executes. These may change when it resumes."""

    device: str = _setting("auto", "runtime", "auto (CUDA if there is one), cpu, cuda, cuda:N or mps")
    devices: int = _setting(1, "runtime", "processes on each machine, one per GPU")
    nodes: int = _setting(1, "runtime", "machines")
    precision: Literal["auto", "32-true", "bf16-mixed", "16-mixed"] = _setting(
        "auto", "runtime", "auto: mixed on CUDA, float32 elsewhere"
    )
    workers: int | None = _setting(None, "runtime", "loader processes per device; null: up to 16 on CUDA, else 0")
    save_every: float = _setting(120.0, "runtime", "seconds between saves")
    progress: bool = _setting(True, "runtime", "show progress on standard error")

    def __post_init__(self) -> None:
        check_integer("devices", self.devices)
        check_integer("nodes", self.nodes)
        check_integer("workers", self.workers or 0, 0, 256)
        check_number("save_every", self.save_every, zero=True)
