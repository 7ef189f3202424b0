"""Collecting the settings and the rows of a results file, while an evaluation runs."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from gemd_plugin.assembly import LoadedBackbone
from gemd_plugin.data.features import FeatureSet
from gemd_plugin.describing.fingerprints import weights_fingerprint
from gemd_plugin.evaluation.jobs import EvaluationJob
from gemd_plugin.evaluation.journal import EpisodeResult
from gemd_plugin.evaluation.records import KEY_LENGTH, BackboneRecord, ResultRow, RunRecord, TuningRecord
from gemd_plugin.evaluation.results import mean_and_interval
from gemd_plugin.evaluation.settings import Sampling
from gemd_plugin.files import PathLike, digest
from gemd_plugin.schemas import as_entries
from gemd_plugin.version import __version__


def backbone_record(loaded: LoadedBackbone, checkpoint: PathLike | None) -> BackboneRecord:
    metadata = {key: value for key, value in loaded.metadata.items() if key != "training_classes"}
    return BackboneRecord(
        backbone=loaded.backbone.name if checkpoint is None else Path(checkpoint).name,
        backbone_config=loaded.backbone.config,
        weights=weights_fingerprint(loaded.backbone),
        checkpoint=None if checkpoint is None else metadata,
        pretrained_weights=loaded.backbone.pretrained_weights,
        image_size=loaded.backbone.preprocessing.size,
    )


class Recorder:
    """Holds the `settings` and the `rows` of a results file, as JSON values."""

    def __init__(
        self, jobs: Sequence[EvaluationJob], backbone: BackboneRecord, sampling: Sampling, device: torch.device
    ) -> None:
        strategies = sorted({job.entrant.finetune.strategy for job in jobs if job.entrant.finetune})
        run = RunRecord(
            split=sampling.split,
            episodes=sampling.episodes,
            seed=sampling.seed,
            images_per_class=sampling.images_per_class,
            finetune={"strategies": strategies} if strategies else None,
            device=torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            version=__version__,
        )
        self.settings = as_entries(backbone) | _shared_counts(jobs) | as_entries(run)
        self.rows: list[dict[str, Any]] = []
        # A fingerprint of records reads files that no episode may draw. If one is damaged, fail before the work.
        self._fingerprints = {
            dataset: (dataset.images.fingerprint(), dataset.images.released_fingerprint())
            for dataset in dict.fromkeys(job.dataset for job in jobs)
        }

    @property
    def data_fingerprints(self) -> dict[tuple[str, str], str]:
        """The fingerprint of each (dataset, split)."""
        return {(each.images.name, each.images.split): hashes[0] for each, hashes in self._fingerprints.items()}

    def add_row(self, job: EvaluationJob, results: Sequence[EpisodeResult], tuning: TuningRecord | None) -> None:
        accuracies = [result.accuracy for result in results]
        mean, interval = mean_and_interval(accuracies)
        timed = [result for result in results if not result.overlapped] or results
        images, sampler = job.dataset.images, job.sampler
        fingerprint, former_fingerprint = self._fingerprints[job.dataset]
        sampling = (images.name, images.split, sampler.protocol.recorded(), sampler.seed)
        former_defaults = job.head.abilities.former_defaults
        row = ResultRow(
            **job.conditions(),
            stated_mean=mean,
            ci95=interval,
            skipped_rows=images.skipped_rows,
            unofficial_split=images.unofficial_split,
            classes_fingerprint=digest(list(images.class_names), list(map(int, images.class_sizes))),
            untrained_weights=list(job.head.untrained_weights),
            newer_options=[name for name, old in former_defaults.items() if job.head.options.get(name, old) != old],
            tuning_record=tuning,
            data_fingerprint=fingerprint,
            episodes_fingerprint=digest(fingerprint, *sampling),
            former_episodes_fingerprint=digest(former_fingerprint, *sampling),
            episode_keys="".join(result.content[:KEY_LENGTH] for result in results),
            copied_queries=sum(result.copies for result in results),
            seconds_per_episode=fmean(result.seconds for result in timed),
            accuracies=accuracies,
        )
        entries = as_entries(row)
        if isinstance(job.dataset.whole, FeatureSet):  # the run's backbone did not make these features
            entries |= as_entries(BackboneRecord(backbone=job.dataset.source.name))
        self.rows.append(entries)


def _shared_counts(jobs: Sequence[EvaluationJob]) -> dict[str, Any]:
    """If all jobs have the same protocol, the settings repeat its counts."""
    protocols = {job.sampler.protocol for job in jobs}
    if len(protocols) > 1:
        return {}
    (protocol,) = protocols
    return {"ways": protocol.ways, "shots": protocol.shots, "queries": protocol.queries}
