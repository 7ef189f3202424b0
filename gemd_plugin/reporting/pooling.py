"""Preparing rows for a table: display names, training seeds that become one row, and features of one dataset."""

import json
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from gemd_plugin.evaluation.records import Result
from gemd_plugin.files import digest


def prepared(runs: Sequence[Result]) -> list[Result]:
    return _with_training_seeds_pooled(_with_display_names(_with_features_aligned(runs)))


def _with_features_aligned(runs: Sequence[Result]) -> list[Result]:
    """The features of two models differ, but they are of one dataset if its classes and their sizes are the same.

    Their episodes then draw the same classes, so they are paired too.
    """
    groups: dict[object, list[Result]] = {}
    for run in runs:
        groups.setdefault((run.dataset, run.split, run.classes_fingerprint), []).append(run)
    aligned = []
    for run in runs:
        group = groups[run.dataset, run.split, run.classes_fingerprint]
        of_pictures = {other.data_fingerprint for other in group if other.preprocessing is not None}
        has_several = len({other.data_fingerprint for other in group}) > 1
        if run.classes_fingerprint and has_several and len(of_pictures) <= 1:
            episodes = digest(run.dataset, run.classes_fingerprint, run.protocol and run.protocol.recorded(), run.seed)
            run = replace(
                _told_apart(run, group),
                data_fingerprint=run.classes_fingerprint,
                episodes_fingerprint=episodes,
                episode_keys="",
                former_episodes_fingerprint=None,
            )
        aligned.append(run)
    return aligned


def _told_apart(run: Result, group: list[Result]) -> Result:
    """If the features do not name their model, its results file stands for it, or else the features' own hash."""
    rivals = [each for each in group if each.backbone == run.backbone and each.data_fingerprint != run.data_fingerprint]
    if not rivals or run.weights:
        return run
    if not run.name and all(rival.origin != run.origin for rival in rivals):
        return replace(run, backbone=f"the features of {run.origin}")
    return replace(run, weights=run.data_fingerprint)


def _with_display_names(runs: Sequence[Result]) -> list[Result]:
    """The rows of one name and one head are one method, even if each dataset has a checkpoint of its own."""
    named = []
    for run in runs:
        if run.name:
            namesakes = [other for other in runs if other.name == run.name]
            label = run.name if all(other.head == run.head for other in namesakes) else f"{run.name} ({run.head})"
            backbone = " and ".join(dict.fromkeys(_architecture(each) for each in namesakes if each.head == run.head))
            run = replace(run, head=label, backbone=backbone, weights=None, training_run=run.weights)
        named.append(run)
    return named


def _with_training_seeds_pooled(runs: Sequence[Result]) -> list[Result]:
    """Turn the rows of models that differ only in their training seed into one row, of each episode's mean."""
    seeds: dict[str | None, dict[object, str | None]] = {}  # for each recipe, the weights that each seed gave
    for run in runs:
        seeds.setdefault(_recipe(run), {}).setdefault(_training_seed(run), run.weights)

    groups: list[list[Result]] = []
    for run in runs:
        weights = seeds[_recipe(run)]
        is_one_of_several = len(set(weights.values())) > 1 and weights[_training_seed(run)] == run.weights
        if not run.name and _has_whole_history(run) and is_one_of_several:
            run = replace(run, backbone=_architecture(run), weights=_recipe(run), training_run=run.weights)
        group = next((group for group in groups if _is_another_seed(run, group)), None)
        if group is None:
            groups.append([run])
        else:
            group.append(run)
    return [group[0] if len(group) == 1 else _mean_of(group) for group in groups]


def _is_another_seed(run: Result, group: list[Result]) -> bool:
    is_new = run.training_run is not None and all(other.training_run not in (None, run.training_run) for other in group)
    return is_new and _all_but_seed(run) == _all_but_seed(group[0]) and run.same_episodes(group[0])


def _all_but_seed(run: Result) -> object:
    model = run.backbone, run.backbone_config, run.pretrained_weights, run.weights, _recipe(run), run.preprocessing
    options = run.tuning or run.options  # each seed is tuned by itself
    head = run.head, run.finetune, run.views, run.newer_options, options
    return model, head, run.dataset, run.split, len(run.accuracies)


def _has_whole_history(run: Result) -> bool:
    """Checkpoints of earlier releases record their last stage only."""
    metadata = run.checkpoint or {}
    return _recipe(run) is not None and ("stage_recipes" in metadata or metadata.get("stage") == "pretrain")


def _mean_of(group: list[Result]) -> Result:
    accuracies = [fmean(episode) for episode in zip(*(run.accuracies for run in group), strict=True)]
    seed_means = {str(run.training_run): run.mean for run in group}
    # The row counts as tuned if tuning changed the options of any seed.
    first = next((run for run in group if run.tuning_record and run.tuning_record.chosen), group[0])
    return replace(first, accuracies=accuracies, seed_means=seed_means, training_run=digest(sorted(seed_means)))


def _procedure(run: Result) -> dict[str, Any]:
    """The checkpoint's metadata. If validation kept the weights that a run was given, that run still counts."""
    metadata = dict(run.checkpoint or {})
    lost_stage = metadata.get("compared_with")
    return metadata | lost_stage if isinstance(lost_stage, dict) else metadata


def _recipe(run: Result) -> str | None:
    """A hash of how the checkpoint was trained, apart from the seed."""
    metadata = _procedure(run)
    if not isinstance(metadata.get("recipe"), dict):
        return None
    recipe = {key: value for key, value in metadata["recipe"].items() if key != "seed"}
    stages = metadata.get("stage_recipes")
    stages = stages if isinstance(stages, dict) else {str(metadata.get("stage")): None}
    # Validation may choose another generation of distillation for each seed.
    stages = {name.rstrip("0123456789"): each for name, each in stages.items()}
    data = metadata.get("data_fingerprints"), metadata.get("pretrained_weights")
    return digest(recipe, stages, data, run.backbone_config)


def _training_seed(run: Result) -> str:
    recipe = _procedure(run).get("recipe")
    return json.dumps(recipe.get("seed") if isinstance(recipe, dict) else None)


def _architecture(run: Result) -> str:
    """A checkpoint is named after its file, which differs from seed to seed."""
    config = run.backbone_config or {}
    if run.checkpoint is None:
        return run.backbone or "unrecorded backbone"
    return str(run.checkpoint.get("pretrained_weights") or config.get("name") or "own network")
