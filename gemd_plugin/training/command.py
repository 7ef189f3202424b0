"""What the three training commands share: their settings, data and processes, and running one stage.

Here a stage is a part of a run, and not an output of a backbone. It has a name, such as "distill2", and a kind:
"pretrain", "distill" or "metatrain".
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, fields, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemd_plugin.backbones.functions import function_spec
from gemd_plugin.backbones.names import is_function
from gemd_plugin.backbones.stock_networks import check_file_may_name, is_learn2learn_network
from gemd_plugin.data.leaks import warn_of_leaks
from gemd_plugin.data.read_options import OPTION_NAMES, ReadOptions
from gemd_plugin.data.source import EmptySplitError, ImageSet
from gemd_plugin.devices import choose_device, launch
from gemd_plugin.errors import DataError, DataWarning, ModelWarning, ResultWarning
from gemd_plugin.evaluation.forecast import Forecast
from gemd_plugin.evaluation.seeding import derived_seed, restoring_generators
from gemd_plugin.evaluation.sets import listed, open_other_split, open_sets, open_validation_split
from gemd_plugin.files import PathLike, digest, user_path
from gemd_plugin.models.few_shot import FewShotModel
from gemd_plugin.printing import note, plain_text
from gemd_plugin.storage.checkpoints import FINAL_FILE, LATEST_FILE, checkpoint_file, model_from_parts, untrained_model
from gemd_plugin.training import starting_model
from gemd_plugin.training.batches import ClassFeed, Feed
from gemd_plugin.training.engine import TrainingLoop
from gemd_plugin.training.frozen import training_images
from gemd_plugin.training.loader import check_script_has_guard
from gemd_plugin.training.objectives import Objective
from gemd_plugin.training.pace import StepTimer
from gemd_plugin.training.ready_features import check_start_suits, ready_features, stand_in_for
from gemd_plugin.training.recipe import ADDED_SETTINGS, BACKBONE_SETTINGS, DEFAULTS, Recipe, Runtime
from gemd_plugin.training.recipe_files import default_recipe, load_recipe, starts_pretrained
from gemd_plugin.training.run import Run
from gemd_plugin.training.run_folder import RunIdentity, stored_record
from gemd_plugin.training.validation import Validator, make_validator
from gemd_plugin.training.values import checked_settings
from gemd_plugin.version import __version__

_STALE_AFTER_TRAINING = ("source", "step", "validation_accuracy", "compared_with")  # keys of a checkpoint's metadata


class ModelToBeat(NamedTuple):
    """A trained model that a run starts from. It stays the run's result unless training reaches its accuracy.

    It may share its backbone with the model to train, so it must be validated and saved before the first step.

    Attributes:
        softmax: The tensors of its softmax layer, if it is a teacher.
    """

    model: FewShotModel
    softmax: dict[str, Tensor]


class TrainingCommand:
    """One call of `pretrain`, `distill` or `metatrain`. See `pretrain` in stages.py for the arguments.

    Args:
        announce: Say what was read and how long the run will take, even without `progress`.

    Attributes:
        recipes: The recipe of each kind of stage that the command runs.
        function: The "package.module:function" that makes the user's own network, if she has named one.
        start: What the checkpoint holds, if there is one.
        sets: The data to train on.
        features: The first of those, if they hold ready features.
        validation_sets: The data to validate on.
    """

    def __init__(
        self,
        name: str,
        data: Any,
        recipe: PathLike | None,
        out: PathLike,
        checkpoint: PathLike | None,
        /,
        *,
        validation: Any = None,
        split_file: PathLike | None = None,
        announce: bool = False,
        **settings: Any,
    ) -> None:
        check_script_has_guard()
        self.name = name
        reading = ReadOptions(**{key: settings.pop(key) for key in OPTION_NAMES if key in settings})
        runtime_settings = {key.name: settings.pop(key.name) for key in fields(Runtime) if key.name in settings}
        runtime = Runtime(**checked_settings(runtime_settings, Runtime))
        settings = checked_settings(settings, Recipe)
        self.checkpoint = None if checkpoint is None else checkpoint_file(checkpoint)
        # Without a recipe, published weights get one with a low learning rate. A checkpoint is usually a run of ours
        # that is to go on, so it keeps the default rate. If that does harm, the checkpoint stays the result.
        chosen_recipe = recipe or (None if checkpoint else default_recipe(settings))
        self.recipes = _stage_recipes(name, chosen_recipe, settings)
        self.function = _allowed_function(self.recipes[name], settings.get("backbone"), recipe)
        if self.function is not None and settings.get("pretrained") is False:
            message = f"pretrained=false does not make the weights random, because {self.function} decides them."
            warnings.warn(message, ModelWarning, stacklevel=2)
        backbone_path = self.recipes[name].backbone.removeprefix("local-dir:")  # the name may be a path
        self._names_backbone = self.recipes[name].backbone != DEFAULTS["backbone"] or "backbone" in settings
        self._input_files = [self.checkpoint, recipe, split_file, backbone_path]  # the run must not overwrite these

        self.start = None
        if self.checkpoint is not None:
            self.start = starting_model.load_start(self.checkpoint, settings.get("backbone"))
            overruled = (*BACKBONE_SETTINGS, "head") if name == "distill" else BACKBONE_SETTINGS
            starting_model.warn_of_overruled_settings(self.start, settings, overruled)

        self.sets = [] if data is None else open_sets(data, "train", split_file, reading)
        self.features = ready_features(name, self.sets, self.recipes[name], settings)
        has_tasks = name == "metatrain" and data is None  # `metatrain` passes no data if it trains on a Taskset
        if not self.sets and not has_tasks:
            raise ValueError("Give at least one dataset to train on.")
        if validation is None:
            self.validation_sets = self._validation_splits(data, split_file, reading)
        else:
            self.validation_sets = open_sets(validation, "valid", split_file, reading)

        fabric = launch(runtime.device, runtime.devices, runtime.nodes, _precision(runtime))
        self.run = Run(user_path(out), fabric, runtime)
        self._announces = (runtime.progress or announce) and fabric.is_global_zero
        stored = self.run.on_first_process(lambda: stored_record(self.run.folder))
        begun_by_first_release = stored is not None and stored["format_version"] == 1
        if begun_by_first_release:
            self.recipes = _stage_recipes(name, recipe, settings, first_release=True)
        for images in (*self.sets, *self.validation_sets):
            self._announce(images.summary())
        if fabric.is_global_zero and stored is None:
            self._warn_of_leaks(data, split_file, reading)
        if chosen_recipe != recipe and not begun_by_first_release:
            reason = "The weights are pretrained and no --recipe or --lr is given"
            self._announce(f"{reason}, so the recipe is {chosen_recipe}.")

    @contextmanager
    def running(self) -> Iterator[None]:
        """Hold the run's folder for a block. Afterwards, torch's generators are as they were."""
        start_digest = None
        if self.start is not None and self.checkpoint is not None:
            start_digest = starting_model.start_digest(self.start, self.checkpoint)
        identity = RunIdentity(self.name, self.recipes, self.sets, self.validation_sets, start_digest)
        with restoring_generators(self.run.fabric.device), self.run.opened(identity, self._input_files):
            yield

    def first_model(self, recipe: Recipe) -> tuple[FewShotModel, ModelToBeat | None]:
        """Return the model to train. A new run from a checkpoint or pretrained weights also gets a model to beat."""
        if self.run.resumed is not None:
            # Take the architecture from the saved file, because a backbone's name may mean another network in this
            # release. `TrainingLoop` then loads the weights.
            return untrained_model(self.run.resumed.description, self.run.folder / LATEST_FILE, self.function), None
        if self.start is None and self.features is not None and not self._names_backbone:
            return starting_model.trainable_model(stand_in_for(self.features), recipe), None
        if self.start is None:
            loaded = starting_model.new_backbone(recipe)
            origin = "its pretrained weights" if recipe.pretrained else "random weights"
            if self.function is not None and not is_learn2learn_network(self.function):  # those start random
                origin = "the weights that the function gives"
        else:
            loaded = self.start
            origin = f"the weights in {self.checkpoint}"
        if recipe.freeze_backbone and origin == "random weights":
            raise ValueError(
                f"freeze_backbone would keep the random weights of {loaded.backbone.name}. Give a --checkpoint, or a "
                "pretrained --backbone such as resnet18.a1_in1k."
            )
        if self.features is not None:
            check_start_suits(loaded, self.features)
        if recipe.freeze_backbone:
            self._announce(plain_text(f"Training only the head, on {loaded.backbone.name} with {origin}."))
            if recipe.augmentation != "none" and self.features is None:
                self._announce(
                    "With --augmentation none, each image passes the backbone only once. That is far faster."
                )
        else:
            self._announce(plain_text(f"Training {loaded.backbone.name} from {origin}."))
        model = starting_model.trainable_model(loaded, recipe)
        if self.start is None and not recipe.pretrained:
            return model, None
        return model, ModelToBeat(starting_model.assemble_quietly(loaded, recipe.head), softmax={})

    @property
    def uses_training_logits(self) -> bool:
        """False for a stopped run of a release that had no `Head.score_for_training`, so that its loss stays."""
        return self.run.resumed is None or bool(self.run.resumed.description["metadata"].get("training_logits"))

    def class_feed(self, stage: str, model: FewShotModel, recipe: Recipe) -> ClassFeed:
        names = [images.name for images in self.sets]
        absent = [name for name in recipe.batch_weights if name not in names]
        if absent:
            warnings.warn(f"batch_weights names {absent[0]}, but the datasets are {names}.", DataWarning, stacklevel=2)
        images = training_images(self.sets, recipe, model)
        feed = ClassFeed(images, recipe, derived_seed(recipe.seed, stage))
        if feed.classes < 2:
            raise DataError(f"{names[0]} has one class, and training needs two or more.")
        return feed

    def train(self, stage: str, objective: Objective, feed: Feed, to_beat: ModelToBeat | None = None) -> None:
        """Run one stage. The model `to_beat` is validated first."""
        model, recipe, run = objective.model, objective.recipe, self.run
        model.metadata = self._metadata(stage, model, recipe)
        if run.resumed is not None:
            to_beat = None  # it was validated before the run stopped
            self._say_where_it_resumes(stage, feed)
        has_trained_start = to_beat is not None or run.position.to_beat is not None
        validate = self._validator(stage, model, recipe, has_trained_start=has_trained_start)
        if to_beat is not None and validate is not None:
            run.say("Validating the given weights first.")
            accuracy = validate(to_beat.model)
            run.log_validation(stage, accuracy)
            run.save_start(to_beat.model, to_beat.softmax, accuracy, rival=model.metadata)
        validations = recipe.validations if self.validation_sets else 1  # on training classes, only at the end
        loop = TrainingLoop(stage, objective, feed, run, validate, validations)
        loop.train(self._step_timer(feed) if self._announces else None)
        run.finish_stage(stage)

    def result(self) -> FewShotModel:
        tensors, description = self.run.read(FINAL_FILE)
        return model_from_parts(tensors, description, backbone=self.function)

    def _announce(self, line: str) -> None:
        if self._announces:
            note(line)

    def _say_where_it_resumes(self, stage: str, feed: Feed) -> None:
        position = self.run.position
        steps = position.steps or feed.steps
        if position.validated == steps:
            place = f"after {stage}, which is complete"
        else:
            place = f"at step {position.step} of {steps} of {stage}"
        self._announce(f"Resuming {self.run.folder} {place}.")

    def _validation_splits(self, data: Any, split_file: PathLike | None, reading: ReadOptions) -> list[ImageSet]:
        if not self.sets or not any(recipe.validations for recipe in self.recipes.values()):
            return []
        pairs = zip(listed(data), self.sets, strict=True)
        try:
            splits = [open_validation_split(source, images, split_file, reading) for source, images in pairs]
        except EmptySplitError as error:
            raise DataError(f"{error} To train without validation, set validations to 0.") from error
        return [images for images in splits if images is not None]

    def _warn_of_leaks(self, data: Any, split_file: PathLike | None, reading: ReadOptions) -> None:
        held_out = list(self.validation_sets)
        for source, images in zip(listed(data), self.sets, strict=False):  # with a Taskset, there are no sets
            held_out += open_other_split(source, images, "test", split_file, reading)
        warn_of_leaks(self.sets, held_out)

    def _validator(
        self, stage: str, model: FewShotModel, recipe: Recipe, *, has_trained_start: bool
    ) -> Validator | None:
        if not recipe.validations:
            return None
        shots = recipe.shots if stage == "metatrain" else None
        if self.validation_sets:
            return make_validator(self.validation_sets, recipe, self.run.fabric, model, shots)

        # Training classes cannot show that the model has improved, but they do show if it was ruined.
        validate = None
        if has_trained_start and self.sets:
            with suppress(DataError):  # the classes may be too few or too small for episodes
                validate = make_validator(self.sets, recipe, self.run.fabric, model, shots)
        if self.run.position.finished_stages == 0:
            message = "No classes are set apart for validation, so the last weights are kept"
            if validate is not None:
                message += ", unless they do worse than the first weights on the training classes"
            warnings.warn(f"{message}.", ResultWarning, stacklevel=2)
        return validate

    def _step_timer(self, feed: Feed) -> StepTimer:
        position = self.run.position
        steps = feed.steps - position.step
        remedies = ["lower --epochs or --steps"]
        distillation = self.recipes.get("distill")
        if distillation is not None:
            # Later generations are assumed to run at this stage's speed.
            stages_before_distilling = 1 if self.name == "pretrain" else 0
            current_generation = position.finished_stages + 1 - stages_before_distilling
            later_generations = distillation.generations - current_generation
            if later_generations > 0:
                steps += later_generations * ClassFeed(feed.images, distillation, seed=0).steps
                remedies.append("lower --generations")
        if self.start is None:
            remedies.append("choose a smaller --image-size or --backbone")
        return StepTimer(Forecast(remedies, on_cpu=self.run.fabric.device.type == "cpu", resumes=True), steps)

    def _metadata(self, stage: str, model: FewShotModel, recipe: Recipe) -> dict[str, Any]:
        """Record all data that the weights have ever seen, and how this stage trains them. The user's keys stay."""
        earlier = model.provenance
        fingerprints = {images.name: images.fingerprint() for images in self.sets}
        classes = dict(earlier.training_classes)
        for images in self.sets:  # this stage's classes come first: `distill` reads them as the rows of the softmax
            classes[images.name] = list(dict.fromkeys([*images.class_names, *classes.get(images.name, [])]))
        unofficial = [images.name for images in self.sets if images.unofficial_split]
        skipped_rows = {images.name: images.skipped_rows for images in self.sets if images.skipped_rows}
        strokes = [images.omniglot_strokes for images in self.sets if images.omniglot_strokes is not None]
        recipe_hash = digest(asdict(recipe) | {"seed": None})
        if self.start is not None and stage in self.start.provenance.stage_recipes:  # the weights repeat this stage
            recipe_hash = digest(self.start.provenance.stage_recipes[stage], recipe_hash)
        kept = {key: value for key, value in model.metadata.items() if key not in _STALE_AFTER_TRAINING}
        return kept | {
            "training_data": list(dict.fromkeys([*earlier.training_data, *fingerprints])),
            "training_classes": classes,
            "data_fingerprints": {**earlier.data_fingerprints, **fingerprints},
            "skipped_rows": {**earlier.skipped_rows, **skipped_rows},
            "omniglot_strokes": strokes[0] if strokes else earlier.omniglot_strokes,
            "pretrained_weights": earlier.pretrained_weights or model.backbone.pretrained_weights,
            "unofficial_splits": list(dict.fromkeys([*earlier.unofficial_splits, *unofficial])),
            "feature_model": earlier.feature_model if self.features is None else self.features.origin.name,
            "softmax_data": [] if stage == "metatrain" else list(fingerprints),
            "stage_recipes": {**earlier.stage_recipes, stage: recipe_hash},
            "training_logits": self.uses_training_logits,
            "stage": stage,
            "recipe": asdict(recipe),
            "version": __version__,
        }


def _allowed_function(recipe: Recipe, backbone_argument: str | None, recipe_file: PathLike | None) -> str | None:
    """If the argument `backbone` names a function, return it with its options.

    Importing a function runs code. So it is a DataError if only the recipe's file names one.
    """
    if backbone_argument is None:
        check_file_may_name(recipe.backbone, f"The recipe {recipe_file}")
        return None
    return str(function_spec(backbone_argument, recipe.backbone_options)) if is_function(recipe.backbone) else None


def _stage_recipes(
    command: str, recipe: PathLike | None, settings: dict[str, Any], *, first_release: bool = False
) -> dict[str, Recipe]:
    """The recipe of each kind of stage that `command` runs.

    A run that the `first_release` began resumes by that release's rules: a backbone's name never implies pretrained
    weights, and the settings that were added later keep their defaults.
    """
    if first_release:
        settings = {name: DEFAULTS[name] for name in ADDED_SETTINGS} | settings
    loaded = load_recipe(recipe, **settings)
    kinds = [command, "distill"] if command == "pretrain" and loaded.distill.generations else [command]
    recipes = {}
    for kind in kinds:
        resolved: Recipe = getattr(loaded, kind)
        if first_release:
            pretrained = bool(resolved.pretrained)
        else:
            pretrained = starts_pretrained(resolved.backbone, resolved.pretrained)
        recipes[kind] = replace(resolved, pretrained=pretrained)
    return recipes


def _precision(runtime: Runtime) -> str:
    if runtime.precision != "auto":
        return runtime.precision
    device = choose_device(runtime.device)
    if device.type != "cuda":
        return "32-true"
    has_bfloat16 = torch.cuda.get_device_capability(device)[0] >= 8  # from Ampere on
    return "bf16-mixed" if has_bfloat16 else "16-mixed"
