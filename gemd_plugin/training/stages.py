"""Pre-training, distillation and meta-training."""

import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import torch

from gemd_plugin.data.source import ImageSet
from gemd_plugin.errors import DataError
from gemd_plugin.files import PathLike
from gemd_plugin.heads.linear import LinearClassifier
from gemd_plugin.models import checkpoints
from gemd_plugin.models.devices import choose_device, launch
from gemd_plugin.models.few_shot import FewShotModel
from gemd_plugin.models.tensor_files import file_kind, read_tensor_file, tensors_digest
from gemd_plugin.training import inputs
from gemd_plugin.training.batches import ClassFeed, Feed, TrainingImages, derived_seed, seeded
from gemd_plugin.training.engine import Stage
from gemd_plugin.training.episodes import EpisodeFeed, TaskFeed
from gemd_plugin.training.objectives import EpisodeObjective, Objective, SoftmaxObjective
from gemd_plugin.training.recipe import Recipe, Runtime
from gemd_plugin.training.recipe_files import checked_settings, load_recipe
from gemd_plugin.training.run import Run, Saved
from gemd_plugin.version import __version__

_BACKBONE_SETTINGS = ("backbone", "backbone_options", "pretrained", "image_size", "preprocessing")


def pretrain(
    data: Any, recipe: PathLike | None, out: PathLike, *, checkpoint: PathLike | None = None, **settings: Any
) -> FewShotModel:
    """Train under a softmax over all training classes, then distil for the recipe's `generations`.

    Returns the final model, which is also `out`/model.safetensors. The same call again resumes.

    Args:
        data: folders, built-in names, `ImageSet`s or labelled torch Datasets; one, or a list.
        recipe: a packaged recipe's name or a YAML file.
        checkpoint: weights to start from.
        settings: any field of `Recipe` or `Runtime`; `split_file`; and `validation`, data to validate on in
            place of the validation splits of `data`.
    """
    job = _Job("pretrain", data, recipe, out, checkpoint, settings)
    first, later = job.recipes.pretrain, job.recipes.distill
    with job.running({"pretrain": first} | ({"distill": later} if first.generations else {})):
        if job.run.position.stage == 0:
            with seeded(derived_seed(first.seed, "pretrain")):
                model = job.first_model(first)
                feed = job.class_feed("pretrain", model, first)
                objective = SoftmaxObjective(model, first, feed.classes)
            job.train("pretrain", objective, feed)
        for generation in range(max(1, job.run.position.stage), first.generations + 1):
            teacher = f"distill{generation - 1}.safetensors" if generation > 1 else "pretrain.safetensors"
            job.distil(generation, later, job.run.read(teacher), job.run.folder / teacher)
    return job.result()


def distill(
    data: Any, recipe: PathLike | None, out: PathLike, *, checkpoint: PathLike, **settings: Any
) -> FewShotModel:
    """Self-distillation: each of `generations` students, at least one, learns from the model before it.

    `checkpoint`, the first teacher, comes from `pretrain` or `distill` on the same data. See `pretrain`.
    """
    job = _Job("distill", data, recipe, out, checkpoint, settings)
    chosen, origin = job.recipes.distill, job.checkpoint
    teacher = (
        read_tensor_file(origin, checkpoints.KIND, checkpoints.FORMAT_VERSION)
        if origin and file_kind(origin)
        else None
    )
    if origin is None or teacher is None or "softmax.2.weight" not in teacher[0]:
        raise DataError(
            f"{checkpoint} holds no softmax classifier to learn from. Give the result of gemd pretrain."
        )
    job.check_teacher(teacher, chosen, origin)
    with job.running({"distill": chosen}):
        for generation in range(job.run.position.stage + 1, max(1, chosen.generations) + 1):
            if generation > 1:
                origin = job.run.folder / f"distill{generation - 1}.safetensors"
                teacher = job.run.read(origin.name)
            job.distil(generation, chosen, teacher, origin)
    return job.result()


def metatrain(
    data: Any, recipe: PathLike | None, out: PathLike, *, checkpoint: PathLike | None = None, **settings: Any
) -> FewShotModel:
    """Train a backbone and a metric head on episodes, usually from a pre-trained `checkpoint`.

    `data` may also be a learn2learn `Taskset`, whose tasks `shots` splits. See `pretrain` for the rest.
    """
    tasks = data if hasattr(data, "sample") else None
    job = _Job("metatrain", data if tasks is None else None, recipe, out, checkpoint, settings)
    chosen, processes = job.recipes.metatrain, job.run.fabric.world_size
    chosen = replace(chosen, episodes_per_step=chosen.episodes_per_step or processes)
    seed = derived_seed(chosen.seed, "metatrain")
    with seeded(seed):
        model = job.first_model(chosen)
    if isinstance(model.head.classifier, LinearClassifier):
        raise ValueError(
            f"{model.head.name} fits a linear classifier on each episode and is not meta-trained. Choose a metric "
            "head, as with --head gemd_m:refine_steps=0."
        )
    images = TrainingImages(job.sets, chosen, model.preprocessing)
    feed = EpisodeFeed(images, chosen, seed) if tasks is None else TaskFeed(tasks, images, chosen, seed)
    with job.running({"metatrain": chosen}):
        job.train("metatrain", EpisodeObjective(model, chosen), feed)
    return job.result()


class _Job:
    """What the three commands share."""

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
        self.recipes = load_recipe(recipe, **settings)
        self.checkpoint = None if checkpoint is None else checkpoints.checkpoint_file(checkpoint)
        self.start = None if self.checkpoint is None else checkpoints.load_checkpoint(self.checkpoint)
        if self.start is not None:
            overruled = (*_BACKBONE_SETTINGS, "head") if command == "distill" else _BACKBONE_SETTINGS
            inputs.note_ignored(self.start, checked_settings(settings, Recipe), overruled)
        self.sets = [] if data is None else inputs.open_sets(data, "train", split_file)
        if data is not None and not self.sets:
            raise ValueError("Give at least one dataset to train on.")
        self.validation: Sequence[ImageSet] = []
        if validation is not None:
            self.validation = inputs.open_sets(validation, "valid", split_file)
        elif any(getattr(self.recipes, name).validations for name in self._stages()):
            self.validation = inputs.validation_sets(data, self.sets, split_file)
        fabric = launch(runtime.device, runtime.devices, runtime.nodes, _precision(runtime))
        self.run = Run(Path(out).expanduser(), fabric, runtime)

    def _stages(self) -> list[str]:
        distils = self.command == "pretrain" and self.recipes.pretrain.generations
        return [self.command, "distill"] if distils else [self.command]

    @contextmanager
    def running(self, recipes: dict[str, Recipe]) -> Iterator[None]:
        identity = {
            "command": self.command,
            "recipe": {name: asdict(recipe) for name, recipe in recipes.items()},
            "data": {images.name: images.fingerprint() for images in self.sets},
            "data_order": [images.name for images in self.sets],
            "validation_data": {images.name: images.fingerprint() for images in self.validation},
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

    def class_feed(self, name: str, model: FewShotModel, recipe: Recipe) -> ClassFeed:
        names = [images.name for images in self.sets]
        if absent := [each for each in recipe.batch_weights if each not in names]:
            warnings.warn(
                f"batch_weights names {absent[0]}, which is not among the datasets {names}.", stacklevel=2
            )
        images = TrainingImages(self.sets, recipe, model.preprocessing)
        feed = ClassFeed(images, recipe, derived_seed(recipe.seed, name))
        if feed.classes < 2:
            raise DataError(f"{names[0]} has one class, and training needs two or more.")
        return feed

    def check_teacher(self, teacher: Saved, recipe: Recipe, origin: Path) -> None:
        taught = teacher[1]["metadata"].get("softmax_data", [])
        known = teacher[1]["metadata"].get("training_classes", {})
        same = len(taught) == len(self.sets) and all(
            known[name][: len(images.class_names)] == list(images.class_names)
            for name, images in zip(taught, self.sets, strict=True)
        )
        classes = recipe.symmetries * sum(len(images.class_names) for images in self.sets)
        if not same or len(teacher[0]["softmax.2.weight"]) != classes:
            raise DataError(
                f"The teacher {origin} knows other classes than these. Give the data that it was trained on "
                f"({', '.join(taught)}), in that order and with the same symmetries."
            )

    def distil(self, generation: int, recipe: Recipe, saved: Saved, origin: Path) -> None:
        name, (tensors, description) = f"distill{generation}", saved
        self.check_teacher(saved, recipe, origin)
        recipe = replace(recipe, standardise="softmax.0.running_mean" in tensors)
        with seeded(derived_seed(recipe.seed, name)):
            student, teacher = (
                inputs.fix_gain(checkpoints.untrained_model(description, origin), recipe) for _ in "st"
            )
            feed = self.class_feed(name, student, recipe)
            objective, guide = (SoftmaxObjective(model, recipe, feed.classes) for model in (student, teacher))
        for taught in (guide, objective) if recipe.student == "teacher" else (guide,):
            taught.load_saved(tensors, origin)
        objective.learn_from(guide.to(self.run.fabric.device, memory_format=torch.channels_last))  # type: ignore[call-overload]
        self.train(name, objective, feed)

    def train(self, name: str, objective: Objective, feed: Feed) -> None:
        model, recipe, run = objective.model, objective.recipe, self.run
        model.metadata = self._metadata(name, model.metadata, recipe)
        shots = recipe.shots if name == "metatrain" else None
        validate = inputs.validator(self.validation, recipe, run.fabric, model, shots)
        if run.resumed is not None and run.fabric.is_global_zero:
            done = run.position.validated == feed.steps
            place = (
                f"after {name}, which is complete"
                if done
                else f"at step {run.position.step} of {feed.steps} of {name}"
            )
            print(f"Resuming {run.folder} {place}.", file=sys.stderr)
        Stage(name, objective, feed, run, validate).train()
        run.finish_stage(name)

    def _metadata(self, stage: str, earlier: dict[str, Any], recipe: Recipe) -> dict[str, Any]:
        """All data that the weights have ever seen, and how this stage trained them."""
        classes = dict(earlier.get("training_classes", {}))
        for images in self.sets:
            classes[images.name] = list(dict.fromkeys([*images.class_names, *classes.get(images.name, [])]))
        names = [images.name for images in self.sets]
        return {
            "training_data": list(dict.fromkeys([*earlier.get("training_data", []), *names])),
            "training_classes": classes,
            "data_fingerprints": earlier.get("data_fingerprints", {})
            | {each.name: each.fingerprint() for each in self.sets},
            "softmax_data": [] if stage == "metatrain" else names,
            "stage": stage,
            "recipe": asdict(recipe),
            "version": __version__,
        }

    def result(self) -> FewShotModel:
        return checkpoints.model_from_parts(*self.run.read(checkpoints.FINAL_FILE))


def _precision(runtime: Runtime) -> str:
    if runtime.precision != "auto":
        return runtime.precision
    device = choose_device(runtime.device)
    if device.type != "cuda":
        return "32-true"
    return "bf16-mixed" if torch.cuda.get_device_capability(device)[0] >= 8 else "16-mixed"
