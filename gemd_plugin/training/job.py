"""What the three training commands share: settings, data, processes, and running one stage."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import torch

from gemd_plugin.devices import choose_device, launch
from gemd_plugin.errors import DataError
from gemd_plugin.files import PathLike
from gemd_plugin.models.few_shot import FewShotModel
from gemd_plugin.storage.checkpoints import FINAL_FILE, checkpoint_file, load_checkpoint, model_from_parts
from gemd_plugin.storage.tensor_files import tensors_digest
from gemd_plugin.training import inputs
from gemd_plugin.training.batches import ClassFeed, Feed, TrainingImages, derived_seed
from gemd_plugin.training.engine import Stage
from gemd_plugin.training.objectives import Objective
from gemd_plugin.training.recipe import BACKBONE_SETTINGS, Recipe, Runtime
from gemd_plugin.training.recipe_files import checked_settings, load_recipe
from gemd_plugin.training.run import Run
from gemd_plugin.version import __version__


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
        machine = {each.name: settings.pop(each.name) for each in fields(Runtime) if each.name in settings}
        runtime = Runtime(**checked_settings(machine, Runtime))
        loaded = load_recipe(recipe, **settings)
        self.recipes: dict[str, Recipe] = {command: getattr(loaded, command)}
        if command == "pretrain" and loaded.distill.generations:
            self.recipes["distill"] = loaded.distill

        self.checkpoint = None if checkpoint is None else checkpoint_file(checkpoint)
        self.start = None if self.checkpoint is None else load_checkpoint(self.checkpoint)
        if self.start is not None:
            overruled = (*BACKBONE_SETTINGS, "head") if command == "distill" else BACKBONE_SETTINGS
            inputs.note_ignored(self.start, checked_settings(settings, Recipe), overruled)

        self.sets = [] if data is None else inputs.open_sets(data, "train", split_file)
        if not self.sets and (data is not None or command != "metatrain"):
            raise ValueError("Give at least one dataset to train on.")
        self.fingerprints = {images.name: images.fingerprint() for images in self.sets}
        self.validation = [] if validation is None else inputs.open_sets(validation, "valid", split_file)
        if validation is None and any(each.validations for each in self.recipes.values()):
            self.validation = inputs.validation_sets(data, self.sets, split_file)

        fabric = launch(runtime.device, runtime.devices, runtime.nodes, _precision(runtime))
        self.run = Run(Path(out).expanduser(), fabric, runtime)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Hold the run's folder. Afterwards torch's generators and settings are as they were."""
        identity = {
            "command": self.command,
            "recipe": {name: asdict(recipe) for name, recipe in self.recipes.items()},
            "datasets": list(self.fingerprints),
            "fingerprints": self.fingerprints,
            "validation": {images.name: images.fingerprint() for images in self.validation},
            "checkpoint": self.start and tensors_digest(self.start.state_dict()),
        }
        device, cudnn = self.run.fabric.device, torch.backends.cudnn
        tuned, cudnn.benchmark = cudnn.benchmark, self.command != "metatrain"  # episodes may vary in size
        try:
            with torch.random.fork_rng([device] if device.type == "cuda" else []), self.run.opened(identity):
                yield
        finally:
            cudnn.benchmark = tuned

    def first_model(self, recipe: Recipe) -> FewShotModel:
        return inputs.new_model(recipe) if self.start is None else inputs.with_head(self.start, recipe)

    def class_feed(self, stage: str, model: FewShotModel, recipe: Recipe) -> ClassFeed:
        names = list(self.fingerprints)
        if absent := [name for name in recipe.batch_weights if name not in names]:
            warnings.warn(f"batch_weights names {absent[0]}, but the datasets are {names}.", stacklevel=2)
        images = TrainingImages(self.sets, recipe, model.preprocessing)
        feed = ClassFeed(images, recipe, derived_seed(recipe.seed, stage))
        if feed.classes < 2:
            raise DataError(f"{names[0]} has one class, and training needs two or more.")
        return feed

    def train(self, stage: str, objective: Objective, feed: Feed) -> None:
        model, recipe, run = objective.model, objective.recipe, self.run
        model.metadata = self._metadata(stage, model.metadata, recipe)
        shots = recipe.shots if stage == "metatrain" else None
        validate = inputs.validator(self.validation, recipe, run.fabric, model, shots)
        if run.resumed is not None and run.fabric.is_global_zero:
            place = f"at step {run.position.step} of {feed.steps} of {stage}"
            if run.position.validated == feed.steps:
                place = f"after {stage}, which is complete"
            print(f"Resuming {run.folder} {place}.", file=sys.stderr)
        Stage(stage, objective, feed, run, validate).train()
        run.finish_stage(stage)

    def result(self) -> FewShotModel:
        return model_from_parts(*self.run.read(FINAL_FILE))

    def _metadata(self, stage: str, earlier: dict[str, Any], recipe: Recipe) -> dict[str, Any]:
        """All data that the weights have ever seen, and how this stage trained them."""
        classes = dict(earlier.get("training_classes", {}))
        for images in self.sets:
            classes[images.name] = list(dict.fromkeys([*images.class_names, *classes.get(images.name, [])]))
        strokes = (images.omniglot_strokes for images in self.sets)
        return {
            "training_data": list(dict.fromkeys([*earlier.get("training_data", []), *self.fingerprints])),
            "training_classes": classes,
            "data_fingerprints": earlier.get("data_fingerprints", {}) | self.fingerprints,
            "omniglot_strokes": next(filter(None, strokes), earlier.get("omniglot_strokes")),
            "softmax_data": [] if stage == "metatrain" else list(self.fingerprints),
            "stage": stage,
            "recipe": asdict(recipe),
            "version": __version__,
        }


def _precision(runtime: Runtime) -> str:
    if runtime.precision != "auto":
        return runtime.precision
    device = choose_device(runtime.device)
    if device.type != "cuda":
        return "32-true"
    return "bf16-mixed" if torch.cuda.get_device_capability(device)[0] >= 8 else "16-mixed"
