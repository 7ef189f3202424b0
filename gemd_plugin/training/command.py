"""What the three training commands share: settings, data, processes, and running one stage."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, fields, replace
from typing import Any

import torch
from torch import Tensor

from gemd_plugin.assembly import assemble
from gemd_plugin.devices import choose_device, launch
from gemd_plugin.errors import DataError, ModelWarning
from gemd_plugin.files import PathLike, user_path
from gemd_plugin.models.few_shot import FewShotModel
from gemd_plugin.printing import note, plain_text
from gemd_plugin.storage.checkpoints import (
    FINAL_FILE,
    LATEST_FILE,
    checkpoint_file,
    model_from_parts,
    untrained_model,
)
from gemd_plugin.storage.tensor_files import tensors_digest
from gemd_plugin.training import inputs
from gemd_plugin.training.batches import ClassFeed, Feed, TrainingImages, derived_seed
from gemd_plugin.training.engine import Stage
from gemd_plugin.training.objectives import Objective
from gemd_plugin.training.pace import Pace
from gemd_plugin.training.recipe import ADDED_SETTINGS, BACKBONE_SETTINGS, DEFAULTS, Recipe, Runtime
from gemd_plugin.training.recipe_files import default_recipe, load_recipe, starts_pretrained
from gemd_plugin.training.run import Run
from gemd_plugin.training.run_folder import Identity, stored_record
from gemd_plugin.training.values import checked_settings
from gemd_plugin.version import __version__

Given = tuple[FewShotModel, dict[str, Tensor]]
"""A trained model that a run starts from, and the tensors of its softmax, if that should stay with it."""


class Job:
    """One call of `pretrain`, `distill` or `metatrain`. `recipes` holds the kinds of stage that it runs."""

    def __init__(
        self,
        command: str,
        data: Any,
        recipe: PathLike | None,
        out: PathLike,
        checkpoint: PathLike | None,
        settings: dict[str, Any],
    ) -> None:
        self.command = command
        validation, split_file = settings.pop("validation", None), settings.pop("split_file", None)
        announce = settings.pop("announce", False)
        machine = {each.name: settings.pop(each.name) for each in fields(Runtime) if each.name in settings}
        runtime, settings = Runtime(**checked_settings(machine, Runtime)), checked_settings(settings, Recipe)
        self.checkpoint = None if checkpoint is None else checkpoint_file(checkpoint)
        chosen = recipe or (None if checkpoint else default_recipe(settings))
        self.recipes = _stage_recipes(command, chosen, settings)
        self.files = [self.checkpoint, recipe, split_file, self.recipes[command].backbone.removeprefix("local-dir:")]

        self.start = None if self.checkpoint is None else inputs.open_start(self.checkpoint, settings.get("backbone"))
        if self.start is not None:
            overruled = (*BACKBONE_SETTINGS, "head") if command == "distill" else BACKBONE_SETTINGS
            inputs.note_ignored(self.start, settings, overruled)

        self.sets = [] if data is None else inputs.open_sets(data, "train", split_file)
        if not self.sets and (data is not None or command != "metatrain"):
            raise ValueError("Give at least one dataset to train on.")
        self.validation = [] if validation is None else inputs.open_sets(validation, "valid", split_file)
        if validation is None and any(each.validations for each in self.recipes.values()):
            self.validation = inputs.validation_sets(data, self.sets, split_file)

        fabric = launch(runtime.device, runtime.devices, runtime.nodes, _precision(runtime))
        self.run = Run(user_path(out), fabric, runtime)
        self.announces = (runtime.progress or announce) and fabric.is_global_zero
        stored = self.run.on_first(lambda: stored_record(self.run.folder))
        if stored is not None and stored["format_version"] == 1:
            chosen, self.recipes = recipe, _stage_recipes(command, recipe, settings, first_release=True)
        for images in (*self.sets, *self.validation):
            self._announce(images.summary())
        if chosen != recipe:
            self._announce(f"The weights are pretrained and no --recipe or --lr is given, so the recipe is {chosen}.")

    @contextmanager
    def running(self) -> Iterator[None]:
        """Hold the run's folder. Afterwards torch's generators are as they were."""
        digest = None if self.start is None else tensors_digest(assemble(self.start).state_dict())
        identity = Identity(self.command, self.recipes, self.sets, self.validation, digest)
        device = self.run.fabric.device
        forked = torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
        with forked, self.run.opened(identity, self.files):
            yield

    def first_model(self, recipe: Recipe) -> tuple[FewShotModel, Given | None]:
        """The model to train, and the same backbone as `gemd eval` would use it, unless its weights are random."""
        if self.run.resumed is not None:  # as it was described then, whatever its name means today
            return untrained_model(self.run.resumed[1], self.run.folder / LATEST_FILE), None
        if self.start is not None:
            base, origin = self.start, f"the weights in {self.checkpoint}"
        else:
            base, origin = inputs.new_base(recipe), "its pretrained weights" if recipe.pretrained else "random weights"
        self._announce(plain_text(f"Training {base.backbone.name} from {origin}."))
        model = inputs.trainable_model(base, recipe)
        return model, (assemble(base, recipe.head), {}) if self.start or recipe.pretrained else None

    def class_feed(self, stage: str, model: FewShotModel, recipe: Recipe) -> ClassFeed:
        names = [images.name for images in self.sets]
        if absent := [name for name in recipe.batch_weights if name not in names]:
            warnings.warn(f"batch_weights names {absent[0]}, but the datasets are {names}.", ModelWarning, stacklevel=2)
        images = TrainingImages(self.sets, recipe, model.preprocessing)
        feed = ClassFeed(images, recipe, derived_seed(recipe.seed, stage))
        if feed.classes < 2:
            raise DataError(f"{names[0]} has one class, and training needs two or more.")
        return feed

    def train(self, stage: str, objective: Objective, feed: Feed, given: Given | None = None) -> None:
        """Run one stage. What the run was `given` is validated first, and stays the result unless it is matched."""
        model, recipe, run = objective.model, objective.recipe, self.run
        model.metadata = self._metadata(stage, model, recipe)
        if run.resumed is not None:
            given, place = None, f"at step {run.position.step} of {run.position.steps or feed.steps} of {stage}"
            if run.position.validated == (run.position.steps or feed.steps):
                place = f"after {stage}, which is complete"
            if run.fabric.is_global_zero:
                note(f"Resuming {run.folder} {place}.")
        validate = self._validator(stage, model, recipe, guarded=bool(given) or run.position.to_beat is not None)
        if given is not None and validate is not None:
            run.say("Validating the given weights first.")
            run.log_validation(stage, accuracy := validate(given[0]))
            run.save_start(*given, accuracy)
        engine = Stage(stage, objective, feed, run, validate, recipe.validations if self.validation else 1)
        engine.train(self._pace(stage, feed))
        run.finish_stage(stage)

    def result(self) -> FewShotModel:
        return model_from_parts(*self.run.read(FINAL_FILE))

    def _announce(self, line: str) -> None:
        if self.announces:
            note(line)

    def _validator(
        self, stage: str, model: FewShotModel, recipe: Recipe, *, guarded: bool
    ) -> Callable[[FewShotModel], float] | None:
        shots, fabric = recipe.shots if stage == "metatrain" else None, self.run.fabric
        if self.validation or not recipe.validations:
            return inputs.validator(self.validation, recipe, fabric, model, shots)
        validate, outcome = None, "the last weights are kept"
        with suppress(DataError):  # the classes may be too few or too small for episodes
            # Training classes cannot show a gain, but they do show ruin.
            if guarded and (validate := inputs.validator(self.sets, recipe, fabric, model, shots)):
                outcome += ", unless they do worse than the first on the training classes"
        if self.run.position.stage == 0:
            warnings.warn(f"No classes are set apart for validation, so {outcome}.", ModelWarning, stacklevel=2)
        return validate

    def _pace(self, stage: str, feed: Feed) -> Pace:
        steps, flags = feed.steps - self.run.position.step, ["fewer --epochs or --steps"]
        if (later := self.recipes.get("distill")) is not None:
            # Generations that are still to come, each at this stage's pace.
            remaining = later.generations - self.run.position.stage - (self.command == "distill")
            if remaining > 0:
                steps += remaining * ClassFeed(feed.images, later, 0).steps
                flags.append("fewer --generations")
        flags += [] if self.start else ["a smaller --image-size or --backbone"]
        flags.append("--device cuda" if self.run.fabric.device.type == "cpu" else "more --devices")
        return Pace(steps, self.run.say if self.run.talks else self._announce, ", or ".join(flags))

    def _metadata(self, stage: str, model: FewShotModel, recipe: Recipe) -> dict[str, Any]:
        """All data that the weights have ever seen, and how this stage trained them."""
        earlier, fingerprints = model.provenance, {images.name: images.fingerprint() for images in self.sets}
        classes = dict(earlier.training_classes)
        for images in self.sets:
            classes[images.name] = list(dict.fromkeys([*images.class_names, *classes.get(images.name, [])]))
        strokes = (images.omniglot_strokes for images in self.sets)
        return {
            "training_data": list(dict.fromkeys([*earlier.training_data, *fingerprints])),
            "training_classes": classes,
            "data_fingerprints": {**earlier.data_fingerprints, **fingerprints},
            "omniglot_strokes": next(filter(None, strokes), earlier.omniglot_strokes),
            "softmax_data": [] if stage == "metatrain" else list(fingerprints),
            "stage": stage,
            "recipe": asdict(recipe),
            "version": __version__,
        }


def _stage_recipes(
    command: str, recipe: PathLike | None, settings: dict[str, Any], *, first_release: bool = False
) -> dict[str, Recipe]:
    """The recipe of each kind of stage that `command` runs.

    A run that the `first_release` began goes on by its rules: no name picks weights, and later settings are off.
    """
    loaded = load_recipe(recipe, **{name: DEFAULTS[name] for name in ADDED_SETTINGS if first_release} | settings)
    stages = [command, "distill"] if command == "pretrain" and loaded.distill.generations else [command]
    recipes: dict[str, Recipe] = {stage: getattr(loaded, stage) for stage in stages}
    return {
        stage: replace(each, pretrained=starts_pretrained("" if first_release else each.backbone, each.pretrained))
        for stage, each in recipes.items()
    }


def _precision(runtime: Runtime) -> str:
    if runtime.precision != "auto":
        return runtime.precision
    device = choose_device(runtime.device)
    if device.type != "cuda":
        return "32-true"
    return "bf16-mixed" if torch.cuda.get_device_capability(device)[0] >= 8 else "16-mixed"
