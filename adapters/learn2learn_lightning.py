"""learn2learn's four Lightning modules, with `head=`. Import them from gemd_plugin.adapters.learn2learn.

Each takes the original's arguments, `image_size` and the head's options. Unlike the originals, they refuse an
argument that would have no effect, and leave BatchNorm in evaluation mode while validating and testing.
"""

import inspect
import warnings
from typing import Any

from learn2learn.algorithms import lightning as originals
from pytorch_lightning import Trainer
from torch import Tensor, nn

from gemd_plugin.adapters.learn2learn import adaptable, fast_adapt
from gemd_plugin.contract import Head, learning
from gemd_plugin.errors import ModelWarning, unknown
from gemd_plugin.models.few_shot import FewShotModel
from gemd_plugin.plugins import head_options
from gemd_plugin.specs import parse_spec

_SHARED = (
    *(f"{stage}_{count}" for stage in ("train", "test") for count in ("ways", "shots", "queries")),
    *("lr", "scheduler_step", "scheduler_decay", "data_parallel"),
)
_INNER_LOOP = ("adaptation_steps", "adaptation_lr")
# learn2learn's example hands the module all of its flags, those for the Trainer and for the data too.
_FOR_OTHERS = {
    *inspect.signature(Trainer).parameters,
    "algorithm",
    "dataset",
    "root",
    "meta_batch_size",
    "seed",
    "gpus",
}
# The originals' settings of their own classifiers, as options of a head.
_AS_OPTIONS = {"distance_metric": "similarity", "svm_C_reg": "c", "svm_max_iters": "steps"}


class _WithHead:
    """What the four share. `few_shot_model` is the whole model, to evaluate or to give to `save_checkpoint`."""

    hparams: Any
    loss: Any
    own_settings: tuple[str, ...]

    def _assembled(
        self, network: str | nn.Module, head: Any, image_size: int | None, settings: dict[str, Any]
    ) -> tuple[FewShotModel, dict[str, Any]]:
        """The model, and the options of its head that are not among the original's `settings`."""
        if settings.get("data_parallel"):
            raise ValueError("data_parallel is not supported with a head. Use Trainer(devices=...).")
        if isinstance(network, FewShotModel):
            network, head = network.backbone, network.head if head is None else head
        name, typed = parse_spec(head) if isinstance(head, str) else (None, {})
        known = [*head_options(name), "stages"] if name else []
        options = {}
        for key in settings.keys() - {*_SHARED, *self.own_settings, *_FOR_OTHERS}:
            if key not in known:
                raise unknown(f"argument of {type(self).__name__}", key, [*_SHARED, *self.own_settings, "head", *known])
            options[key] = settings[key]
        translated = {}
        for key in _AS_OPTIONS.keys() & settings.keys():
            if settings[key] != getattr(self, key):
                if _AS_OPTIONS[key] not in known or typed.get(_AS_OPTIONS[key], settings[key]) != settings[key]:
                    raise ValueError(f"{key}={settings[key]!r} has no effect with the head {head}. Remove one of them.")
                translated[_AS_OPTIONS[key]] = settings[key]
        model = FewShotModel(network, head, image_size=image_size, **options | translated)
        # As hyperparameters, they let load_from_checkpoint make the same head.
        return model, ({"head": head, "image_size": image_size} | options if name else {})

    def _check_task(self, batch: Any, ways: int, shots: int, queries: int) -> None:
        """The labels split a task, so counts that were left at learn2learn's defaults need not be right."""
        if len(batch) != 2:
            return
        sizes = batch[1].unique(return_counts=True)[1]
        defaults = originals.LightningEpisodicModule
        if ways not in (len(sizes), defaults.train_ways) or (
            queries != defaults.train_queries and (sizes != shots + queries).any()
        ):
            raise ValueError(
                f"The module was told {ways} ways with {shots} shots and {queries} queries, but a task has "
                f"{len(sizes)} classes of {sizes.min().item()} images. Make the counts match the task set."
            )


class LightningPrototypicalNetworks(_WithHead, originals.LightningPrototypicalNetworks):
    """learn2learn's module of this name, with `head=`. `features` is a backbone's name or a module."""

    own_settings: tuple[str, ...] = ("distance_metric",)

    def __init__(
        self,
        features: str | nn.Module,
        loss: Any = None,
        *,
        head: Any = "protonet",
        image_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        own_head = isinstance(features, FewShotModel) and head == "protonet"
        model, remembered = self._assembled(features, None if own_head else head, image_size, kwargs)
        super().__init__(model.backbone, loss=loss, **kwargs)
        self.classifier = model.head
        self.hparams.update(remembered)

    @property
    def few_shot_model(self) -> FewShotModel:
        return FewShotModel(self.features, self.classifier)

    def meta_learn(self, batch: Any, batch_idx: int, ways: int, shots: int, queries: int) -> tuple[Tensor, Tensor]:
        self._check_task(batch, ways, shots, queries)
        return fast_adapt(self.few_shot_model, batch, shots, loss=self.loss)


class LightningMetaOptNet(LightningPrototypicalNetworks, originals.LightningMetaOptNet):
    """learn2learn's module of this name, with `head=`. Its default head, ours, needs no qpth."""

    own_settings = ("distance_metric", "svm_C_reg", "svm_max_iters")

    def __init__(self, features: str | nn.Module, loss: Any = None, *, head: Any = None, **kwargs: Any) -> None:
        if head is None and not isinstance(features, FewShotModel):
            head = "metaoptnet"
        super().__init__(features, loss, head=head, **kwargs)
        if loss is not None:  # which the original drops
            del self.loss
            self.loss = loss


class LightningMAML(_WithHead, originals.LightningMAML):
    """learn2learn's module of this name. With `head=`, or on a `FewShotModel`, the head replaces the classifier."""

    own_settings = _INNER_LOOP

    def __init__(
        self,
        model: str | nn.Module,
        loss: Any = None,
        *,
        head: Any = None,
        image_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        remembered: dict[str, Any] = {}
        if head is not None or isinstance(model, FewShotModel):
            whole = hasattr(model, "classifier") and isinstance(getattr(model, "features", None), nn.Module)
            model, remembered = self._assembled(model.features if whole else model, head, image_size, kwargs)  # type: ignore[union-attr, arg-type]
        super().__init__(model, loss, **kwargs)
        self.hparams.update(remembered)

    @property
    def few_shot_model(self) -> FewShotModel:
        return self.model.module

    def meta_learn(self, batch: Any, batch_idx: int, ways: int, shots: int, queries: int) -> tuple[Tensor, Tensor]:
        if not isinstance(self.model.module, FewShotModel):
            return super().meta_learn(batch, batch_idx, ways, shots, queries)
        self._check_task(batch, ways, shots, queries)
        with learning():
            learner = self.model.clone(first_order=not self.training)
        return fast_adapt(learner, batch, shots, loss=self.loss, adaptation_steps=self.adaptation_steps)


class LightningANIL(_WithHead, originals.LightningANIL):
    """learn2learn's module of this name. With `head=`, the inner loop adapts the head: see `adaptable`."""

    own_settings = _INNER_LOOP

    def __init__(
        self,
        features: str | nn.Module,
        classifier: nn.Module | None = None,
        loss: Any = None,
        *,
        head: Any = None,
        image_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        remembered: dict[str, Any] = {}
        if head is None and isinstance(classifier, Head):
            head, classifier = classifier, None
        if head is not None or isinstance(features, FewShotModel):
            if classifier is not None:
                warnings.warn(
                    "The head takes the place of `classifier`, which is not used.", ModelWarning, stacklevel=2
                )
            model, remembered = self._assembled(features, head, image_size, kwargs)
            features, classifier = model.backbone, adaptable(model.head)
        elif classifier is None:
            raise ValueError('Give a classifier, or a head such as head="gemd_t".')
        super().__init__(features, classifier, loss, **kwargs)
        self.hparams.update(remembered)

    @property
    def few_shot_model(self) -> FewShotModel:
        return FewShotModel(self.features, self.classifier.module)

    def meta_learn(self, batch: Any, batch_idx: int, ways: int, shots: int, queries: int) -> tuple[Tensor, Tensor]:
        if not isinstance(self.classifier.module, Head):
            return super().meta_learn(batch, batch_idx, ways, shots, queries)
        self._check_task(batch, ways, shots, queries)
        with learning():
            learner = self.classifier.clone(first_order=not self.training)
        features, steps = self.few_shot_model.features, self.adaptation_steps
        return fast_adapt(learner, batch, shots, loss=self.loss, adaptation_steps=steps, features=features)
