"""learn2learn's four Lightning modules, with `head=`. Import them from `gemd_plugin.adapters.learn2learn`.

With a head, they differ from the originals in two ways. They warn about an argument that has no effect, and they
leave BatchNorm in evaluation mode while validating and testing.
"""

import inspect
import warnings
from typing import Any

import torch
from learn2learn.algorithms import lightning as originals
from pytorch_lightning import Trainer
from torch import Tensor, nn

from gemd_plugin.adapters.learn2learn import adaptable, fast_adapt
from gemd_plugin.contract import Head, learning
from gemd_plugin.errors import ModelWarning, unknown
from gemd_plugin.models.few_shot import FewShotModel
from gemd_plugin.plugins import head_options
from gemd_plugin.specs import parse_spec

# The arguments that all four of learn2learn's modules take.
_COMMON_ARGUMENTS = (
    *("train_ways", "train_shots", "train_queries", "test_ways", "test_shots", "test_queries"),
    *("lr", "scheduler_step", "scheduler_decay", "data_parallel"),
)
# learn2learn's example passes all of its flags to the module. These are meant for the script or for the Trainer.
_SCRIPT_FLAGS = ("algorithm", "dataset", "root", "meta_batch_size", "seed", "gpus")
_TRAINER_FLAGS = tuple(inspect.signature(Trainer).parameters)
# The arguments that set up learn2learn's classifiers, and the option of a head that means the same.
_EQUIVALENT_OPTIONS = {"distance_metric": "similarity", "svm_C_reg": "c", "svm_max_iters": "steps"}


class _WithHead:
    """What the four modules share: making the model, and warning about arguments that have no effect."""

    hparams: Any
    loss: Any
    training: bool
    _algorithm_arguments: tuple[str, ...]  # what the original takes besides the common arguments
    _stages_warned: tuple[str, ...] = ()

    def _build_model(
        self, network: str | nn.Module, head: Any, image_size: int | None, arguments: dict[str, Any]
    ) -> tuple[FewShotModel, dict[str, Any]]:
        """Return the model, and the hyperparameters from which `load_from_checkpoint` makes the same head.

        `data_parallel` is removed from `arguments`, so that the caller can pass them on to the original.
        """
        if arguments.pop("data_parallel", False):
            _warn_ignored("data_parallel", "It is not supported with a head. Use Trainer(devices=...).")
        if isinstance(network, FewShotModel):
            if network.finetune is not None:
                _warn_ignored("The model's finetune", "Only its backbone and its head are used.")
            head = network.head if head is None else head
            network = network.backbone

        options = self._head_options(head, arguments)
        translated = self._translated_options(head, arguments)
        try:
            model = FewShotModel(network, head, image_size=image_size, **(options | translated))
        except ValueError as error:
            if "similarity" not in translated:
                raise
            del translated["similarity"]
            # learn2learn takes any distance_metric, even a function. If the fault lies elsewhere, this raises again.
            model = FewShotModel(network, head, image_size=image_size, **(options | translated))
            _warn_ignored("distance_metric", str(error))
        if not isinstance(head, str):
            return model, {}
        return model, {"head": head, "image_size": image_size, **options}

    def _head_options(self, head: Any, arguments: dict[str, Any]) -> dict[str, Any]:
        """Pick the arguments that are options of the head, and warn about those that nothing takes."""
        module_arguments = (*_COMMON_ARGUMENTS, *self._algorithm_arguments)
        option_names = _option_names(head)
        options = {}
        for name, value in arguments.items():
            if name in (*module_arguments, *_SCRIPT_FLAGS, *_TRAINER_FLAGS):
                continue
            if name in option_names:
                options[name] = value
            else:
                error = unknown(f"argument of {type(self).__name__}", name, [*module_arguments, "head", *option_names])
                _warn_ignored(name, str(error), stacklevel=5)
        return options

    def _translated_options(self, head: Any, arguments: dict[str, Any]) -> dict[str, Any]:
        """Turn the arguments of learn2learn's classifier, such as `distance_metric`, into options of the head."""
        options = {}
        for name, option in _EQUIVALENT_OPTIONS.items():
            if name not in arguments or name not in self._algorithm_arguments:
                continue
            value, default = arguments[name], getattr(self, name)
            if value == default:  # scripts pass on the default of every flag, whatever the head
                continue
            if option not in _option_names(head):
                label = f"the head {head}" if isinstance(head, str) else "a head that is already made"
                _warn_ignored(f"{name}={value!r}", f"It has no effect with {label}. Remove it.", stacklevel=5)
            elif parse_spec(head).options.get(option, value) != value:
                _warn_ignored(f"{name}={value!r}", f"The head {head} sets {option}. Remove one of them.", stacklevel=5)
            else:
                if arguments.get(option, value) != value:
                    _warn_ignored(option, f"{name}={value!r} sets the same option. Remove one of them.", stacklevel=5)
                options[option] = value
        return options

    def _warn_of_wrong_counts(self, batch: Any, ways: int, shots: int, queries: int) -> None:
        """Warn, once for training and once for testing, if a task does not have the ways or queries that were set.

        The labels split a task, so a count that was left at learn2learn's default does not have to be right.
        """
        stage = "train" if self.training else "test"
        if len(batch) != 2 or stage in self._stages_warned:
            return
        _, class_sizes = torch.as_tensor(batch[1]).unique(return_counts=True)
        defaults = originals.LightningEpisodicModule
        wrong = []
        if ways not in (len(class_sizes), defaults.train_ways):
            wrong.append(f"{stage}_ways")
        if queries != defaults.train_queries and (class_sizes != shots + queries).any():
            wrong.append(f"{stage}_queries")
        for name in wrong:
            _warn_ignored(
                name,
                f"The module was told {ways} ways with {shots} shots and {queries} queries, but a task has "
                f"{len(class_sizes)} classes of {class_sizes.min().item()} images. Make the counts match the task set.",
            )
        if wrong:
            self._stages_warned += (stage,)


def _option_names(head: Any) -> list[str]:
    """A head that is passed as a module is already made, so it takes no options."""
    return [*head_options(parse_spec(head).name), "stages"] if isinstance(head, str) else []


def _warn_ignored(argument: str, reason: str, stacklevel: int = 4) -> None:
    warnings.warn(f"{argument} is ignored. {reason}", ModelWarning, stacklevel=stacklevel)


class LightningPrototypicalNetworks(_WithHead, originals.LightningPrototypicalNetworks):
    """Episodic training, as in Prototypical Networks (Snell et al. 2017), with any head.

    Train it with `pytorch_lightning.Trainer`, like learn2learn's module of the same name.

    Args:
        features: The network: a module, a backbone's name, or a `FewShotModel`.
        loss: A function of logits and class indices. The default is cross-entropy.
        head: A name, a name with options such as "gemd_t:steps=100", or a `Head`. With "protonet", the default,
            a `FewShotModel` keeps the head that it has.
        image_size: The side of the input images, in pixels. See `create_backbone`.
        **kwargs: The options of the head, and the arguments of learn2learn's module: `train_shots`, `test_shots`,
            `lr` and so on. `distance_metric` sets the head's `similarity`. An argument that has no effect gives
            a `ModelWarning`.

    Raises:
        ValueError: If the head is unknown, or one of its options has a bad value.

    Examples:
        >>> from gemd_plugin.adapters.learn2learn import LightningPrototypicalNetworks
        >>> backbone = gp.create_backbone("resnet12", widths=(8, 8, 16, 16), image_size=32)
        >>> module = LightningPrototypicalNetworks(backbone, head="gemd_t", steps=50, train_shots=2)
        >>> module.few_shot_model.head.name, module.few_shot_model.head.options["steps"]
        ('gemd_t', 50)
    """

    _algorithm_arguments: tuple[str, ...] = ("distance_metric",)

    def __init__(
        self,
        features: str | nn.Module,
        loss: Any = None,
        *,
        head: Any = "protonet",
        image_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        if isinstance(features, FewShotModel) and head == "protonet":
            head = features.head
        model, hyperparameters = self._build_model(features, head, image_size, kwargs)
        super().__init__(model.backbone, loss=loss, **kwargs)
        self.classifier = model.head
        self.hparams.update(hyperparameters)

    @property
    def few_shot_model(self) -> FewShotModel:
        """The network and the head as one model, to evaluate or to save. It shares this module's weights."""
        return FewShotModel(self.features, self.classifier)

    def meta_learn(self, batch: Any, batch_idx: int, ways: int, shots: int, queries: int) -> tuple[Tensor, Tensor]:
        """Run one task. learn2learn calls this in every training, validation and test step.

        Args:
            batch: The task, in either form that `fast_adapt` takes.
            batch_idx: Not used.
            ways: The expected number of classes. It is only compared with the task.
            shots: The number of support images per class.
            queries: The expected number of queries per class. It is only compared with the task.

        Returns:
            The loss and the accuracy on the queries.

        Raises:
            ValueError: If a class has no image left for a query.
        """
        self._warn_of_wrong_counts(batch, ways, shots, queries)
        return fast_adapt(self.few_shot_model, batch, shots, loss=self.loss)


class LightningMetaOptNet(LightningPrototypicalNetworks, originals.LightningMetaOptNet):
    """Episodic training, as in MetaOptNet (Lee et al. 2019), with any head. Unlike the original, it needs no qpth.

    Args:
        features: The network: a module, a backbone's name, or a `FewShotModel`.
        loss: A function of logits and class indices. The default is cross-entropy.
        head: A name, a name with options, or a `Head`. The default is "metaoptnet", or the head of a `FewShotModel`.
        **kwargs: As for `LightningPrototypicalNetworks`, including `image_size`. `svm_C_reg` and `svm_max_iters` set
            the head's `c` and `steps`.

    Raises:
        ValueError: If the head is unknown, or one of its options has a bad value.

    Examples:
        >>> from gemd_plugin.adapters.learn2learn import LightningMetaOptNet
        >>> backbone = gp.create_backbone("resnet12", widths=(8, 8, 16, 16), image_size=32)
        >>> head = LightningMetaOptNet(backbone, svm_C_reg=0.5).few_shot_model.head
        >>> head.name, head.options["c"]
        ('metaoptnet', 0.5)
    """

    _algorithm_arguments = ("distance_metric", "svm_C_reg", "svm_max_iters")

    def __init__(self, features: str | nn.Module, loss: Any = None, *, head: Any = None, **kwargs: Any) -> None:
        if head is None and not isinstance(features, FewShotModel):
            head = "metaoptnet"
        super().__init__(features, loss, head=head, **kwargs)
        if loss is not None:  # the original drops this argument
            del self.loss  # torch does not let a plain function replace a sub-module
            self.loss = loss


class LightningMAML(_WithHead, originals.LightningMAML):
    """MAML (Finn et al. 2017) with any head: the inner loop adapts the whole network to the head's loss.

    Args:
        model: The network: a module, a backbone's name, or a `FewShotModel`. If a module has the parts `features`
            and `classifier`, as learn2learn's networks do, the head replaces `classifier`.
        loss: A function of logits and class indices. The default is cross-entropy.
        head: A name, a name with options, or a `Head`. By default a `FewShotModel` keeps its head, and any other
            module runs without one, exactly as in learn2learn.
        image_size: The side of the input images, in pixels. See `create_backbone`.
        **kwargs: The options of the head, and the arguments of learn2learn's module: `adaptation_steps`,
            `adaptation_lr` and so on. With a head, an argument that has no effect gives a `ModelWarning`.

    Raises:
        ValueError: If the head is unknown, or one of its options has a bad value.

    Examples:
        >>> import learn2learn as l2l
        >>> from gemd_plugin.adapters.learn2learn import LightningMAML
        >>> module = LightningMAML(l2l.vision.models.OmniglotCNN(hidden_size=8), head="protonet", adaptation_steps=2)
        >>> task = torch.rand(3, 1, 28, 28).repeat(2, 1, 1, 1), torch.arange(6) % 3  # each query repeats its support
        >>> loss, accuracy = module.meta_learn(task, 0, ways=3, shots=1, queries=1)
        >>> accuracy
        tensor(1.)
    """

    _algorithm_arguments = ("adaptation_steps", "adaptation_lr")

    def __init__(
        self,
        model: str | nn.Module,
        loss: Any = None,
        *,
        head: Any = None,
        image_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        hyperparameters: dict[str, Any] = {}
        if head is not None or isinstance(model, FewShotModel):
            features = getattr(model, "features", None)
            if isinstance(features, nn.Module) and hasattr(model, "classifier"):
                model = features
            model, hyperparameters = self._build_model(model, head, image_size, kwargs)
        super().__init__(model, loss, **kwargs)
        self.hparams.update(hyperparameters)

    @property
    def few_shot_model(self) -> FewShotModel:
        """The network and the head as one model, to evaluate or to save. It shares this module's weights."""
        return self.model.module

    def meta_learn(self, batch: Any, batch_idx: int, ways: int, shots: int, queries: int) -> tuple[Tensor, Tensor]:
        """Adapt a clone of the model to one task. The rest is as in `LightningPrototypicalNetworks.meta_learn`."""
        if not isinstance(self.model.module, FewShotModel):
            return super().meta_learn(batch, batch_idx, ways, shots, queries)
        self._warn_of_wrong_counts(batch, ways, shots, queries)
        with learning():  # Lightning tests under inference_mode, where a clone could not be adapted
            learner = self.model.clone(first_order=not self.training)
        return fast_adapt(learner, batch, shots, loss=self.loss, adaptation_steps=self.adaptation_steps)


class LightningANIL(_WithHead, originals.LightningANIL):
    """ANIL (Raghu et al. 2020) with any head: the inner loop adapts only the head. See `adaptable`.

    Args:
        features: The network: a module, a backbone's name, or a `FewShotModel`.
        classifier: A `Head`, which is the same as `head=`, or a module such as `nn.Linear`. With such a module and
            no head, everything runs exactly as in learn2learn.
        loss: A function of logits and class indices. The default is cross-entropy.
        head: A name, a name with options, or a `Head`. It replaces `classifier`. By default a `FewShotModel` keeps
            its head.
        image_size: The side of the input images, in pixels. See `create_backbone`.
        **kwargs: As for `LightningMAML`.

    Raises:
        ValueError: If there is neither a classifier nor a head, the head is unknown, or an option has a bad value.

    Examples:
        >>> import learn2learn as l2l
        >>> from gemd_plugin.adapters.learn2learn import LightningANIL
        >>> network = l2l.vision.models.CNN4Backbone(8, channels=1)
        >>> module = LightningANIL(network, head="protonet", image_size=28, adaptation_lr=0.05)
        >>> [weight.shape for weight in module.few_shot_model.head.parameters()]  # what the inner loop adapts
        [torch.Size([8, 8])]
    """

    _algorithm_arguments = ("adaptation_steps", "adaptation_lr")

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
        hyperparameters: dict[str, Any] = {}
        if head is None and isinstance(classifier, Head):
            head, classifier = classifier, None
        if head is not None or isinstance(features, FewShotModel):
            if classifier is not None:
                message = "The head takes the place of `classifier`, which is not used."
                warnings.warn(message, ModelWarning, stacklevel=2)
            model, hyperparameters = self._build_model(features, head, image_size, kwargs)
            features, classifier = model.backbone, adaptable(model.head)
        elif classifier is None:
            raise ValueError('Give a classifier, or a head such as head="gemd_t".')
        super().__init__(features, classifier, loss, **kwargs)
        self.hparams.update(hyperparameters)

    @property
    def few_shot_model(self) -> FewShotModel:
        """The network and the head as one model, to evaluate or to save. It shares this module's weights."""
        return FewShotModel(self.features, self.classifier.module)

    def meta_learn(self, batch: Any, batch_idx: int, ways: int, shots: int, queries: int) -> tuple[Tensor, Tensor]:
        """Adapt a clone of the head to one task. The rest is as in `LightningPrototypicalNetworks.meta_learn`."""
        if not isinstance(self.classifier.module, Head):
            return super().meta_learn(batch, batch_idx, ways, shots, queries)
        self._warn_of_wrong_counts(batch, ways, shots, queries)
        with learning():  # Lightning tests under inference_mode, where a clone could not be adapted
            learner = self.classifier.clone(first_order=not self.training)
        features = self.few_shot_model.features
        return fast_adapt(
            learner, batch, shots, loss=self.loss, adaptation_steps=self.adaptation_steps, features=features
        )
