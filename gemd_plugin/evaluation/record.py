"""What a results file records of a run and of each job."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from gemd_plugin.assembly import LoadedBackbone
from gemd_plugin.data.features import FeatureSet
from gemd_plugin.describing.fingerprints import weights_fingerprint
from gemd_plugin.evaluation.jobs import Job
from gemd_plugin.evaluation.journal import Outcome
from gemd_plugin.evaluation.results import KEY_LENGTH, mean_and_interval
from gemd_plugin.evaluation.settings import Sampling
from gemd_plugin.files import PathLike, digest
from gemd_plugin.version import __version__

_NO_BACKBONE = dict.fromkeys(("backbone", "backbone_config", "weights", "checkpoint", "image_size"))


def model_settings(base: LoadedBackbone | None, checkpoint: PathLike | None) -> dict[str, Any]:
    if base is None:
        return _NO_BACKBONE
    metadata = {key: value for key, value in base.metadata.items() if key != "training_classes"}
    return {
        "backbone": base.backbone.name if checkpoint is None else Path(checkpoint).name,
        "backbone_config": base.backbone.config,
        "weights": weights_fingerprint(base.backbone),
        "checkpoint": None if checkpoint is None else metadata,
        "image_size": base.backbone.preprocessing.size,
    }


def run_settings(jobs: Sequence[Job], sampling: Sampling, device: torch.device) -> dict[str, Any]:
    protocols = {job.sampler.protocol for job in jobs}
    strategies = sorted({job.entrant.finetune.strategy for job in jobs if job.entrant.finetune})
    return {
        **{key: getattr(jobs[0].sampler.protocol, key) for key in ("ways", "shots", "queries") if len(protocols) == 1},
        "split": sampling.split,
        "episodes": sampling.episodes,
        "seed": sampling.seed,
        "images_per_class": sampling.images_per_class,
        "finetune": {"strategies": strategies} if strategies else None,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "version": __version__,
    }


def row(job: Job, outcomes: Sequence[Outcome], tuning: dict[str, Any] | None) -> dict[str, Any]:
    accuracies = [outcome.accuracy for outcome in outcomes]
    mean, interval = mean_and_interval(accuracies)
    images, whole, conditions = job.dataset.images, job.dataset.whole, job.conditions()
    drawn = images.name, images.split, conditions["protocol"], job.sampler.seed
    data, former = job.dataset.fingerprints
    return {
        "dataset": images.name,
        "head": job.entrant.label,
        "mean": mean,
        "ci95": interval,
        **conditions,
        **(_NO_BACKBONE | {"backbone": whole.origin.name} if isinstance(whole, FeatureSet) else {}),
        "tuning": tuning,
        "data_fingerprint": data,
        "episodes_fingerprint": digest(data, *drawn),
        "former_episodes_fingerprint": digest(former, *drawn),
        "episode_keys": "".join(outcome.content[:KEY_LENGTH] for outcome in outcomes),
        "copied_queries": sum(outcome.copies for outcome in outcomes),
        "seconds_per_episode": fmean(outcome.seconds for outcome in outcomes),
        "accuracies": accuracies,
    }
