"""Pre-training, distillation and meta-training."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from gemd_plugin.errors import DataError
from gemd_plugin.files import PathLike
from gemd_plugin.models.few_shot import FewShotModel
from gemd_plugin.plugins import head_abilities, list_heads
from gemd_plugin.storage.checkpoints import FORMAT_VERSION, KIND, untrained_model
from gemd_plugin.storage.tensor_files import file_kind, read_tensor_file
from gemd_plugin.training.batches import TrainingImages, derived_seed, seeded
from gemd_plugin.training.episodes import EpisodeFeed, TaskFeed
from gemd_plugin.training.inputs import fix_gain
from gemd_plugin.training.job import Job
from gemd_plugin.training.objectives import (
    SOFTMAX_SCALE,
    SOFTMAX_STATISTICS,
    SOFTMAX_WEIGHT,
    EpisodeObjective,
    SoftmaxObjective,
)
from gemd_plugin.training.recipe import Recipe
from gemd_plugin.training.run import Saved


def pretrain(
    data: Any, recipe: PathLike | None, out: PathLike, *, checkpoint: PathLike | None = None, **settings: Any
) -> FewShotModel:
    """Train under a softmax over all training classes, then distil for the recipe's `generations`.

    Returns the final model, which is also `out`/model.safetensors. The same call again resumes. Pretrained
    weights or a checkpoint are validated first, and are the result unless training does as well.

    Args:
        data: folders, built-in names, `ImageSet`s or labelled torch Datasets; one, or a list.
        recipe: a packaged recipe's name or a YAML file. `None` is the defaults, or "adapt" for a pretrained
            backbone unless `lr` is given.
        checkpoint: weights to start from.
        settings: any field of `Recipe` or `Runtime`; `split_file`; and `validation`, data to validate on in
            place of the validation splits of `data`.
    """
    job = Job("pretrain", data, recipe, out, checkpoint, settings)
    first, later = job.recipes["pretrain"], job.recipes.get("distill")
    with job.running():
        if job.run.position.stage == 0:
            with seeded(derived_seed(first.seed, "pretrain")):
                model, given = job.first_model(first)
                feed = job.class_feed("pretrain", model, first)
                objective = SoftmaxObjective(model, first, feed.classes)
            job.train("pretrain", objective, feed, given)
        if later is not None:
            for generation in range(job.run.position.stage, later.generations + 1):
                _distil(job, generation, *_earlier_generation(job, generation))
    return job.result()


def distill(
    data: Any, recipe: PathLike | None, out: PathLike, *, checkpoint: PathLike, **settings: Any
) -> FewShotModel:
    """Self-distillation: each of `generations` students, at least one, learns from the model before it.

    `checkpoint`, the first teacher, comes from `pretrain` or `distill` on the same data. See `pretrain`.
    """
    job = Job("distill", data, recipe, out, checkpoint, settings)
    chosen, origin = job.recipes["distill"], job.checkpoint
    ours = origin is not None and file_kind(origin)
    teacher: Saved = read_tensor_file(origin, KIND, FORMAT_VERSION) if origin and ours else ({}, {})
    if origin is None or SOFTMAX_WEIGHT not in teacher[0]:
        raise DataError(f"{checkpoint} holds no softmax classifier to learn from. Give a result of pretrain.")
    _check_teacher(job, teacher, origin, chosen)
    with job.running():
        for generation in range(job.run.position.stage + 1, max(1, chosen.generations) + 1):
            if generation > 1:
                teacher, origin = _earlier_generation(job, generation)
            _distil(job, generation, teacher, origin)
    return job.result()


def metatrain(
    data: Any, recipe: PathLike | None, out: PathLike, *, checkpoint: PathLike | None = None, **settings: Any
) -> FewShotModel:
    """Train a backbone through a head's fit on episodes, usually from a pre-trained `checkpoint`.

    `data` may also be a learn2learn `Taskset`, whose tasks `shots` splits. See `pretrain` for the rest.
    """
    tasks = data if hasattr(data, "sample") else None
    job = Job("metatrain", data if tasks is None else None, recipe, out, checkpoint, settings)
    chosen = job.recipes["metatrain"]
    chosen = replace(chosen, episodes_per_step=chosen.episodes_per_step or job.run.fabric.world_size)
    job.recipes["metatrain"], seed = chosen, derived_seed(chosen.seed, "metatrain")
    with job.running():
        with seeded(seed):
            model, given = job.first_model(chosen)
        if not model.head.abilities.metatrainable:
            able = ", ".join(name for name in list_heads() if head_abilities(name).metatrainable)
            raise ValueError(
                f"{model.head.name} passes no gradient through its fit, so it cannot be meta-trained. Train for it "
                f"with gemd pretrain, or give --head one of: {able}."
            )
        images = TrainingImages(job.sets, chosen, model.preprocessing)
        feed = EpisodeFeed(images, chosen, seed) if tasks is None else TaskFeed(tasks, images, chosen, seed)
        job.train("metatrain", EpisodeObjective(model, chosen), feed, given)
    return job.result()


def _earlier_generation(job: Job, generation: int) -> tuple[Saved, Path]:
    name = f"distill{generation - 1}.safetensors" if generation > 1 else "pretrain.safetensors"
    return job.run.read(name), job.run.folder / name


def _distil(job: Job, generation: int, teacher: Saved, origin: Path) -> None:
    name, (tensors, description) = f"distill{generation}", teacher
    scale = tensors[SOFTMAX_SCALE].item() if SOFTMAX_SCALE in tensors else None
    recipe = replace(job.recipes["distill"], standardise=SOFTMAX_STATISTICS in tensors, cosine_scale=scale)
    with seeded(derived_seed(recipe.seed, name)):
        models = [fix_gain(untrained_model(description, origin), recipe) for _ in range(2)]
        feed = job.class_feed(name, models[0], recipe)
        student, guide = (SoftmaxObjective(model, recipe, feed.classes) for model in models)
    guide.load_saved(tensors, origin)
    if recipe.student == "teacher":
        student.load_saved(tensors, origin)
    guide.to(job.run.fabric.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    student.learn_from(guide)
    softmax = {key: tensor for key, tensor in tensors.items() if key.startswith("softmax.")}
    job.train(name, student, feed, (guide.model, softmax) if job.run.position.stage == 0 else None)


def _check_teacher(job: Job, teacher: Saved, origin: Path, recipe: Recipe) -> None:
    """The rows of its softmax must stand for the same classes as the student's."""
    tensors, metadata = teacher[0], teacher[1]["metadata"]
    taught, known = metadata.get("softmax_data", []), metadata.get("training_classes", {})
    wanted = [list(images.class_names) for images in job.sets]
    same = [known.get(name, [])[: len(names)] for name, names in zip(taught, wanted, strict=False)] == wanted
    if not same or len(tensors[SOFTMAX_WEIGHT]) != recipe.symmetries * sum(map(len, wanted)):
        raise DataError(
            f"The teacher {origin} knows other classes than these. Give the data that it was trained on "
            f"({', '.join(taught)}), in that order and with the same symmetries."
        )
